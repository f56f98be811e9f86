// SPDX-License-Identifier: GPL-2.0

//! Requests that block until their response or their deadline.

use super::{
    exchange::{set_deadline, Exchange},
    Request, Response, Target,
};
use crate::{
    agent::{self, Agent, Registration},
    device::Port,
    sys,
};
use kernel::{prelude::*, sync::Arc, time::Delta};
use mad_proto::{
    rmpp,
    sa::Attribute,
    wire::{class, method, Qp},
};

/// Makes requests from QP1 of a port, for any number of threads. Dropping it unregisters it.
///
/// Its requests follow redirects and back off, unless the C MAD layer is loaded. They sleep, and so
/// must not be made in a [`agent::Handler`].
///
/// # Examples
///
/// ```
/// use kernel::time::Delta;
/// use mad_proto::sa::Attribute;
/// use rdma::device::Port;
/// use rdma::ulp::{Request, Requester, Response, Target};
///
/// const DEADLINE: Delta = Delta::from_secs(10);
///
/// /// Gives the peer with LID 8 the same value as the one with LID 7 has.
/// fn copy<A: Attribute>(port: &Port) -> Result<A> {
///     let requester = Requester::new(port, c"mine")?;
///     let value: A = requester.get(&Target::lid(7), 0, DEADLINE)?;
///     requester.set(&Target::lid(8), 0, &value, DEADLINE)
/// }
///
/// fn ask_own_port(requester: &Requester, request: &Request<'_>) -> Result<Response> {
///     let lid = requester.port().status()?.lid.try_into()?;
///     requester.call(&Target::lid(lid), request, DEADLINE)
/// }
///
/// struct Session(kernel::sync::Arc<Requester>);
///
/// impl Drop for Session {
///     fn drop(&mut self) {
///         self.0.cancel();
///     }
/// }
/// ```
pub struct Requester {
    // An agent serves either the classes that have RMPP or the others.
    plain: Agent<Arc<Exchange>>,
    rmpp: Agent<Arc<Exchange>>,
}

impl Requester {
    /// Registers on `port`. Administrators see `name`.
    pub fn new(port: &Port, name: &CStr) -> Result<Self> {
        let exchange = Exchange::new()?;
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
    /// by the deadline this is `ETIMEDOUT`; [`agent::Completed::result`] lists the other errors.
    pub fn call(&self, to: &Target, request: &Request<'_>, deadline: Delta) -> Result<Response> {
        if request.header.is_response() || class::is_smp(request.header.class) {
            return Err(EINVAL);
        }
        let agent = match class::has_rmpp(request.header.class) {
            true => self.rmpp.endpoint(),
            false => self.plain.endpoint(),
        };
        let place = (Qp::Gsi as u32, self.port().pkey_index(to.pkey)?);
        let mut message = request.encode(agent, place, request.is_long())?;
        let policy = set_deadline(&mut message, deadline)?;
        if agent::features() & sys::IB_MAD_FEATURE_BACKOFF != 0 {
            message.set_policy(&policy)?;
        }
        self.plain.handler().call(agent, message, &to.address)
    }

    /// Ends every call, present and future, with `ECANCELED`. Do this before waiting for a thread
    /// that makes them.
    pub fn cancel(&self) {
        self.plain.handler().cancel();
    }
}
