// SPDX-License-Identifier: GPL-2.0

//! Answering requests on QP1, with RMPP in both directions.

use super::{Request, Response};
use crate::{
    address::Arrival,
    agent::{Agent, Completed, Discard, Endpoint, Handler, Received, Registration},
    device::Port,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use mad_proto::{
    address::Gid,
    registration::{Claim, Role},
    rmpp,
    wire::{class, status, Header, Qp},
};

/// The most responses of one MAD that wait for the device.
const MAX_MADS: usize = 4096;
/// The most responses by RMPP that wait for their ACKs, in all and from one port.
const MAX_TRANSFERS: usize = 256;
const MAX_TRANSFERS_TO_PEER: usize = 64;
/// How often a window is sent again.
const RETRIES: u32 = 3;
/// The cookie of a response of one MAD. Transfers are numbered from 1.
const ONE_MAD: u64 = 0;

/// What a [`Server`] calls.
///
/// # Examples
///
/// ```
/// use rdma::ulp::{Request, Responder, Service};
///
/// struct Echo;
///
/// impl Service for Echo {
///     fn serve(&self, request: &Request<'_>, responder: Responder<'_>) -> Result {
///         responder.send(request.data)
///     }
/// }
/// ```
pub trait Service: Send + Sync + 'static {
    /// Deals with a whole request. Dropping `responder` leaves it unanswered, and so does an
    /// error. A peer repeats a request whose response was lost, so one may come more than once.
    ///
    /// This is called from a [`Handler`], whose rules apply.
    fn serve(&self, request: &Request<'_>, responder: Responder<'_>) -> Result;
}

/// A response that is on its way by RMPP.
struct Transfer {
    cookie: u64,
    peer: (u32, Option<Gid>),
    tid: u64,
}

fn peer_of(arrival: &Arrival) -> (u32, Option<Gid>) {
    (arrival.lid(), arrival.source().gids.map(|gids| gids.remote))
}

/// The responses that have been posted and have not ended.
#[derive(Default)]
struct Sending {
    mads: usize,
    transfers: KVec<Transfer>,
    last_cookie: u64,
}

impl Sending {
    /// The TIDs of the transfers to one port.
    fn tids<'a>(&'a self, to: &Arrival) -> impl Iterator<Item = u64> + 'a {
        let peer = peer_of(to);
        let is_theirs = move |transfer: &&Transfer| transfer.peer == peer;
        self.transfers
            .iter()
            .filter(is_theirs)
            .map(|transfer| transfer.tid)
    }

    /// Counts a response and gives its cookie, unless there are too many of its kind.
    fn begin(&mut self, to: &Arrival, header: &Header, is_rmpp: bool) -> Result<Option<u64>> {
        if !is_rmpp {
            self.mads = self.mads.wrapping_add(1);
            return Ok(Some(ONE_MAD));
        }
        if self.transfers.len() >= MAX_TRANSFERS || self.tids(to).count() >= MAX_TRANSFERS_TO_PEER {
            return Ok(None);
        }
        self.last_cookie = self.last_cookie.wrapping_add(1);
        let transfer = Transfer {
            cookie: self.last_cookie,
            peer: peer_of(to),
            tid: header.tid.get(),
        };
        self.transfers.push(transfer, GFP_KERNEL)?;
        Ok(Some(self.last_cookie))
    }

    fn end(&mut self, cookie: u64) {
        match cookie {
            ONE_MAD => self.mads = self.mads.wrapping_sub(1),
            _ => self.transfers.retain(|transfer| transfer.cookie != cookie),
        }
    }
}

/// The means to answer one request. The response goes back by the way and in the partition that the
/// request came by. Its class header is zeros, but for a vendor's OUI.
///
/// # Examples
///
/// ```
/// use mad_proto::{sa::{NodeRecord, SaHeader}, wire::status};
/// use rdma::ulp::Responder;
/// use zerocopy::IntoBytes;
///
/// /// Answers with an SA table of records, each padded to 112 bytes, in the first partition only.
/// fn send_table(responder: Responder<'_>, records: &[u8]) -> Result {
///     if responder.arrival().pkey_index() != 0 {
///         return responder.refuse(status::INVALID);
///     }
///     let mut header = SaHeader::default();
///     header.attribute_offset.set(size_of::<NodeRecord>().div_ceil(8) as u16);
///     responder.with_class_header(header.as_bytes()).send_rmpp(records)
/// }
/// ```
pub struct Responder<'a> {
    agent: Endpoint<'a>,
    arrival: &'a Arrival,
    sending: &'a Mutex<Sending>,
    header: Header,
    class_header: &'a [u8],
}

impl<'a> Responder<'a> {
    /// Who has asked, and in which partition.
    pub fn arrival(&self) -> &'a Arrival {
        self.arrival
    }

    /// Gives the response another class header, such as the SA's.
    pub fn with_class_header(self, class_header: &'a [u8]) -> Self {
        Self {
            class_header,
            ..self
        }
    }

    /// Responds with a status and no data.
    pub fn refuse(mut self, status: u16) -> Result {
        self.header.status.set(status);
        self.post(&[], false)
    }

    /// Responds with one MAD padded with zeros, or by RMPP if that is too small.
    pub fn send(self, data: &[u8]) -> Result {
        let is_long = self.response(data).is_long();
        self.post(data, is_long)
    }

    /// Responds by RMPP, which tells the peer the exact length. In a class without RMPP this is
    /// `EMSGSIZE`.
    pub fn send_rmpp(self, data: &[u8]) -> Result {
        self.post(data, true)
    }

    fn response<'r>(&'r self, data: &'r [u8]) -> Request<'r> {
        Request {
            header: self.header,
            class_header: self.class_header,
            data,
        }
    }

    fn post(self, data: &[u8], is_rmpp: bool) -> Result {
        let cookie = self
            .sending
            .lock()
            .begin(self.arrival, &self.header, is_rmpp)?;
        let Some(cookie) = cookie else {
            return self.refuse(status::BUSY);
        };
        let place = (self.arrival.qp(), self.arrival.pkey_index());
        let message = self.response(data).encode(self.agent, place, is_rmpp);
        let posted = message.and_then(|mut message| {
            message.set_timeout(0, RETRIES);
            message.post(self.agent.reply_ah(self.arrival)?, cookie)
        });
        posted.inspect_err(|_| self.sending.lock().end(cookie))
    }
}

struct Serving<S> {
    service: S,
    sending: Arc<Mutex<Sending>>,
}

impl<S: Service> Serving<S> {
    fn answer(&self, agent: Endpoint<'_>, received: Received, arrival: &Arrival) -> Result {
        let header = received.mad().header;
        let sending = self.sending.lock();
        if sending.mads >= MAX_MADS {
            return Err(ENOBUFS);
        }
        // RMPP itself repeats what the peer has missed of a response.
        if sending.tids(arrival).any(|tid| tid == header.tid.get()) {
            return Ok(());
        }
        drop(sending);

        let (oui, whole) = (
            received.mad().oui().to_be_bytes(),
            Response::new(&received)?,
        );
        drop(received);
        let request = Request {
            header,
            class_header: whole.class_header(),
            data: whole.data(),
        };
        let responder = Responder {
            agent,
            arrival,
            sending: &self.sending,
            header: header.response(),
            class_header: if class::has_oui(header.class) {
                &oui
            } else {
                &[]
            },
        };
        self.service.serve(&request, responder)
    }
}

impl<S: Service> Handler for Serving<S> {
    fn received(&self, agent: Endpoint<'_>, mad: Received, arrival: &Arrival, _: Option<u64>) {
        // A peer can send a response with this agent's id, although it has asked for nothing.
        if mad.mad().header.is_response() {
            return;
        }
        match self.answer(agent, mad, arrival) {
            Err(error) if error == ENOMEM => agent.count_discard(Discard::NoMemory),
            Err(error) if error == ENOBUFS => agent.count_discard(Discard::SendLimit),
            _ => {}
        }
    }

    fn completed(&self, _: Endpoint<'_>, end: Completed<'_>) {
        self.sending.lock().end(end.cookie);
    }
}

/// Serves the requests of a [`Claim`] on QP1. Dropping it cancels its responses, and waits for its
/// service.
///
/// A response by RMPP takes memory until the peer has acknowledged it. So a server has at most 256
/// of them on their way, and 64 to one port. It answers Busy in place of another.
///
/// # Examples
///
/// ```
/// use mad_proto::{registration::Claim, wire::method};
/// use rdma::device::Port;
/// use rdma::ulp::{Server, Service};
///
/// fn start<S: Service + core::fmt::Debug>(port: &Port, service: S) -> Result<Server<S>> {
///     let methods = 1 << method::GET;
///     let claim = Claim { class: 0x40, version: 1, oui: 0x1405, methods, ..Claim::default() };
///     let server = Server::new(port, c"mine", claim, service)?;
///     pr_info!("serving {:?}\n", server.service());
///     Ok(server)
/// }
/// ```
pub struct Server<S: Service>(Agent<Serving<S>>);

impl<S: Service> Server<S> {
    /// Registers on `port`. Administrators see `name`. A listener cannot respond, and is `EINVAL`.
    pub fn new(port: &Port, name: &CStr, claim: Claim, service: S) -> Result<Self> {
        if claim.role == Role::Listener {
            return Err(EINVAL);
        }
        let registration = Registration {
            claim: Some(claim),
            rmpp_version: if class::has_rmpp(claim.class) {
                rmpp::VERSION
            } else {
                0
            },
            ..Registration::new(Qp::Gsi, name.to_bytes())
        };
        let sending = Arc::pin_init(new_mutex!(Sending::default()), GFP_KERNEL)?;
        Agent::register(port, &registration, Serving { service, sending }).map(Self)
    }

    /// The service.
    pub fn service(&self) -> &S {
        &self.0.handler().service
    }
}
