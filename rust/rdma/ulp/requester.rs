// SPDX-License-Identifier: GPL-2.0

//! Requests that block until their response or their deadline.

use crate::{
    address::{Address, Arrival},
    agent::{self, Agent, Completed, Endpoint, Handler, Outgoing, Received, Registration, Shape},
    device::Port,
    sys,
};
use kernel::{
    new_condvar, new_mutex,
    prelude::*,
    sync::{Arc, CondVar, Mutex},
    time::Delta,
};
use mad_proto::{
    engine::Policy,
    rmpp,
    sa::{self, Attribute},
    wire::{class, method, status, Header, Qp, BASE_VERSION, MAD_SIZE, RMPP_HEADER_SIZE},
};

/// Into how many attempts a deadline is divided.
const ATTEMPTS: u32 = 4;

/// QP1 of another port.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The port.
    pub address: Address,
    /// The partition to reach it in.
    pub pkey: u16,
}

impl Target {
    /// The port with this LID, in the default partition.
    pub fn lid(lid: u16) -> Self {
        Self {
            address: Address {
                lid,
                ..Address::default()
            },
            pkey: sa::DEFAULT_PKEY,
        }
    }
}

/// A request of any size.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// The common header. Its TID is filled in.
    pub header: Header,
    /// What lies between the RMPP header and the data, such as an SA header or an OUI.
    pub class_header: &'a [u8],
    /// The attribute. RMPP carries it if one MAD cannot.
    pub data: &'a [u8],
}

impl<'a> Request<'a> {
    /// A request about attribute `A`.
    pub fn new<A: Attribute>(method: u8, modifier: u32, data: &'a [u8]) -> Self {
        let header = Header {
            base_version: BASE_VERSION,
            class: A::CLASS,
            class_version: A::VERSION,
            method,
            attribute: A::ID.into(),
            modifier: modifier.into(),
            ..Header::default()
        };
        Self {
            header,
            class_header: &[],
            data,
        }
    }

    fn encode<'e>(&self, agent: Endpoint<'e>, pkey_index: u16) -> Result<Outgoing<'e>> {
        let header_len = class::attribute_offset(self.header.class);
        let rmpp = header_len.saturating_add(self.data.len()) > MAD_SIZE;
        if rmpp && !class::has_rmpp(self.header.class) {
            return Err(EMSGSIZE);
        }
        let mut message = agent.create(&Shape {
            qp: Qp::Gsi as u32,
            pkey_index,
            base_version: BASE_VERSION,
            rmpp,
            header_len,
            data_len: self.data.len(),
            accounted: false,
        })?;
        *message.header() = self.header;
        let (headers, data) = (message.bytes().split_at_mut_checked(header_len)).ok_or(EINVAL)?;
        let place = headers.get_mut(RMPP_HEADER_SIZE..).unwrap_or_default();
        (place.get_mut(..self.class_header.len()).ok_or(EINVAL)?)
            .copy_from_slice(self.class_header);

        let mut rest = self.data;
        let mut fill = |to: &mut [u8]| {
            to.copy_from_slice(rest.get(..to.len()).ok_or(EINVAL)?);
            rest = rest.get(to.len()..).ok_or(EINVAL)?;
            Ok(())
        };
        match rmpp {
            true => message.fill_segments(fill)?,
            false => fill(data)?,
        }
        Ok(message)
    }
}

/// A whole response, however many packets carried it.
pub struct Response {
    /// The common header.
    pub header: Header,
    bytes: KVVec<u8>,
}

impl Response {
    fn new(received: &Received) -> Result<Self> {
        let mut bytes = KVVec::with_capacity(received.size(), GFP_KERNEL)?;
        for piece in received.pieces() {
            bytes.extend_from_slice(piece, GFP_KERNEL)?;
        }
        let header = received.mad().header;
        Ok(Self { header, bytes })
    }

    /// What lies between the RMPP header and the data.
    pub fn class_header(&self) -> &[u8] {
        let end = class::attribute_offset(self.header.class);
        self.bytes.get(RMPP_HEADER_SIZE..end).unwrap_or(&[])
    }

    /// What follows the headers.
    pub fn data(&self) -> &[u8] {
        let start = class::attribute_offset(self.header.class);
        self.bytes.get(start..).unwrap_or(&[])
    }

    /// Turns a status into an error: `EBUSY`, `EOPNOTSUPP` for a version, method or attribute that
    /// the peer lacks, `ENOENT` if the SA has no such record, and otherwise `EREMOTEIO`.
    pub fn check(self) -> Result<Self> {
        match self.header.status.get() {
            0 => Ok(self),
            code if code & status::BUSY != 0 => Err(EBUSY),
            0x04 | 0x08 | status::UNSUPPORTED => Err(EOPNOTSUPP),
            sa::NO_RECORDS if self.header.class == class::SA => Err(ENOENT),
            _ => Err(EREMOTEIO),
        }
    }

    /// The attribute, after [`Self::check`]. Another or a shorter one is `EBADMSG`.
    pub fn attribute<A: Attribute>(self) -> Result<A> {
        let this = self.check()?;
        match A::read_from_prefix(this.data()) {
            Ok((value, _)) if this.header.attribute.get() == A::ID => Ok(value),
            _ => Err(EBADMSG),
        }
    }
}

/// A request whose caller is waiting.
struct Call {
    number: u32,
    response: Option<Received>,
    end: Option<Result>,
}

#[derive(Default)]
struct Calls {
    waiting: KVec<Call>,
    last_number: u32,
    is_cancelled: bool,
}

impl Calls {
    fn find(&mut self, cookie: u64) -> Option<&mut Call> {
        (self.waiting.iter_mut()).find(|call| u64::from(call.number) == cookie)
    }
}

#[pin_data]
struct Exchange {
    #[pin]
    calls: Mutex<Calls>,
    #[pin]
    changed: CondVar,
}

impl Exchange {
    fn begin(&self) -> Result<u32> {
        let mut calls = self.calls.lock();
        if calls.is_cancelled {
            return Err(ECANCELED);
        }
        calls.last_number = calls.last_number.wrapping_add(1);
        let number = calls.last_number;
        let call = Call {
            number,
            response: None,
            end: None,
        };
        calls.waiting.push(call, GFP_KERNEL)?;
        Ok(number)
    }

    /// Forgets a call, after waiting for its end if it was `posted`.
    fn finish(&self, number: u32, posted: Result) -> Result<Received> {
        let mut calls = self.calls.lock();
        let result = posted.and_then(|()| loop {
            let is_cancelled = calls.is_cancelled;
            let call = calls.find(number.into()).ok_or(EINVAL)?;
            match call.end {
                Some(end) => break end.and_then(|()| call.response.take().ok_or(EBADMSG)),
                None if is_cancelled => break Err(ECANCELED),
                None => self.changed.wait(&mut calls),
            }
        });
        calls.waiting.retain(|call| call.number != number);
        result
    }
}

impl Handler for Arc<Exchange> {
    fn received(&self, _: Endpoint<'_>, mad: Received, _: &Arrival, request: Option<u64>) {
        let mut calls = self.calls.lock();
        if let Some(call) = request.and_then(|cookie| calls.find(cookie)) {
            call.response = Some(mad);
        }
    }

    fn completed(&self, _: Endpoint<'_>, end: Completed<'_>) {
        if let Some(call) = self.calls.lock().find(end.cookie) {
            call.end = Some(end.result);
        }
        self.changed.notify_all();
    }
}

/// Makes requests from QP1 of a port, for any number of threads. Dropping it unregisters it.
///
/// Its requests follow redirects and back off, unless the C MAD layer is loaded. They sleep, and so
/// must not be made in a [`Handler`].
pub struct Requester {
    // An agent serves either the classes that have RMPP or the others.
    plain: Agent<Arc<Exchange>>,
    rmpp: Agent<Arc<Exchange>>,
}

impl Requester {
    /// Registers on `port`. Administrators see `name`.
    pub fn new(port: &Port, name: &CStr) -> Result<Self> {
        let exchange = pin_init!(Exchange {
            calls <- new_mutex!(Calls::default()),
            changed <- new_condvar!(),
        });
        let exchange = Arc::pin_init(exchange, GFP_KERNEL)?;
        let register = |rmpp_version| {
            let registration = Registration {
                rmpp_version,
                ..Registration::new(Qp::Gsi, name.to_bytes())
            };
            Agent::register(port, &registration, exchange.clone())
        };
        Ok(Self {
            plain: register(0)?,
            rmpp: register(rmpp::VERSION)?,
        })
    }

    /// The port.
    pub fn port(&self) -> &Port {
        self.plain.endpoint().port()
    }

    /// Reads an attribute. For the errors see [`Self::call`] and [`Response::attribute`].
    pub fn get<A: Attribute>(&self, from: &Target, modifier: u32, deadline: Delta) -> Result<A> {
        let request = Request::new::<A>(method::GET, modifier, &[]);
        self.call(from, &request, deadline)?.attribute()
    }

    /// Writes an attribute, and gives what the peer made of it.
    pub fn set<A: Attribute>(
        &self,
        at: &Target,
        modifier: u32,
        value: &A,
        deadline: Delta,
    ) -> Result<A> {
        let request = Request::new::<A>(method::SET, modifier, value.as_bytes());
        self.call(at, &request, deadline)?.attribute()
    }

    /// Sends a request, again if need be, and gives the response whatever its status. Without one
    /// by the deadline this is `ETIMEDOUT`; [`Completed::result`] lists the other errors.
    pub fn call(&self, to: &Target, request: &Request<'_>, deadline: Delta) -> Result<Response> {
        let deadline_ms = u32::try_from(i32::try_from(deadline.as_millis())?)?;
        if deadline_ms == 0 || request.header.is_response() {
            return Err(EINVAL);
        }
        let agent = match class::has_rmpp(request.header.class) {
            true => self.rmpp.endpoint(),
            false => self.plain.endpoint(),
        };
        let mut message = request.encode(agent, self.port().pkey_index(to.pkey)?)?;
        message.set_timeout(deadline_ms.div_ceil(ATTEMPTS), ATTEMPTS - 1);
        if agent::features() & sys::IB_MAD_FEATURE_BACKOFF != 0 {
            message.set_policy(&Policy {
                redirect: true,
                back_off: true,
                deadline_ms,
            })?;
        }
        let (ah, exchange) = (agent.ah(&to.address)?, self.plain.handler());
        let number = exchange.begin()?;
        message.header().tid.set(number.into());
        message.header().set_agent_id(agent.id());
        Response::new(&exchange.finish(number, message.post(ah, number.into()))?)
    }

    /// Ends every call, present and future, with `ECANCELED`. Do this before waiting for a thread
    /// that makes them.
    pub fn cancel(&self) {
        let exchange = self.plain.handler();
        exchange.calls.lock().is_cancelled = true;
        exchange.changed.notify_all();
    }
}
