// SPDX-License-Identifier: GPL-2.0

//! Requests of subnet management, by LID or by directed route.

use super::{
    exchange::{set_deadline, Exchange},
    Request,
};
use crate::{
    address::Address,
    agent::{Agent, Registration, Shape},
    device::Port,
};
use kernel::{prelude::*, sync::Arc, time::Delta};
use mad_proto::{
    sa::Attribute,
    smp,
    wire::{class, method, Mad, Qp, BASE_VERSION, HEADER_SIZE, MAD_SIZE, PERMISSIVE_LID},
};
use zerocopy::{FromZeros, IntoBytes};

/// How an SMP reaches its node.
///
/// # Examples
///
/// ```
/// use rdma::ulp::Route;
///
/// /// Out of this adapter's port 1, and then out of port 7 of the switch there.
/// const BEYOND_THE_SWITCH: Route<'_> = Route::Directed(&[1, 7]);
/// ```
#[derive(Clone, Copy, Debug)]
pub enum Route<'a> {
    /// By the switches' tables, once a subnet manager has filled them.
    Lid(u16),
    /// By the port through which it leaves each of up to 63 nodes. With none, it is for this node.
    Directed(&'a [u8]),
}

/// Makes requests from QP0 of an InfiniBand port, for any number of threads. They sleep, and have
/// the errors of a [`super::Requester`]'s. Dropping it unregisters it.
///
/// # Examples
///
/// ```
/// use kernel::time::Delta;
/// use mad_proto::smp::{NodeDescription, NodeInfo};
/// use rdma::device::Port;
/// use rdma::ulp::{Route, SmpRequester};
///
/// const DEADLINE: Delta = Delta::from_secs(2);
///
/// fn neighbour(port: &Port) -> Result<NodeInfo> {
///     let smps = SmpRequester::new(port, c"mine", 0)?;
///     smps.get(Route::Directed(&[port.number().try_into()?]), 0, DEADLINE)
/// }
///
/// /// Renames a node, and stops every other call if that fails.
/// fn rename(smps: &SmpRequester, lid: u16, name: &NodeDescription) -> Result<NodeDescription> {
///     smps.set(Route::Lid(lid), 0, name, DEADLINE).inspect_err(|_| smps.cancel())
/// }
/// ```
pub struct SmpRequester {
    agent: Agent<Arc<Exchange>>,
    m_key: u64,
}

impl SmpRequester {
    /// Registers on `port`. Administrators see `name`. Each request carries `m_key`, which is 0 on
    /// a subnet that does not guard its ports.
    pub fn new(port: &Port, name: &CStr, m_key: u64) -> Result<Self> {
        if !port.has_qp(Qp::Smi) || port.is_opa() {
            return Err(EOPNOTSUPP);
        }
        let registration = Registration::new(Qp::Smi, name.to_bytes());
        let agent = Agent::register(port, &registration, Exchange::new()?)?;
        Ok(Self { agent, m_key })
    }

    /// Reads an attribute.
    pub fn get<A: Attribute>(&self, from: Route<'_>, modifier: u32, deadline: Delta) -> Result<A> {
        self.call(
            from,
            &Request::new::<A>(method::GET, modifier, &[]),
            deadline,
        )
    }

    /// Writes an attribute, and gives what the node made of it.
    pub fn set<A: Attribute>(
        &self,
        at: Route<'_>,
        modifier: u32,
        value: &A,
        deadline: Delta,
    ) -> Result<A> {
        self.call(
            at,
            &Request::new::<A>(method::SET, modifier, value.as_bytes()),
            deadline,
        )
    }

    /// Ends every call, present and future, with `ECANCELED`.
    pub fn cancel(&self) {
        self.agent.handler().cancel();
    }

    fn call<A: Attribute>(
        &self,
        route: Route<'_>,
        request: &Request<'_>,
        deadline: Delta,
    ) -> Result<A> {
        if A::CLASS != class::SM || size_of::<A>() > smp::DATA_SIZE {
            return Err(EINVAL);
        }
        let mut mad = Mad::new_zeroed();
        mad.header = request.header;
        put(&mut mad, HEADER_SIZE, &self.m_key.to_be_bytes());
        put(&mut mad, class::attribute_offset(class::SM), request.data);
        let lid = match route {
            Route::Lid(lid) => lid,
            Route::Directed(ports) => {
                smp::direct(&mut mad, ports).ok_or(EINVAL)?;
                PERMISSIVE_LID
            }
        };
        let agent = self.agent.endpoint();
        let mut message = agent.create(&Shape {
            qp: Qp::Smi as u32,
            pkey_index: 0,
            base_version: BASE_VERSION,
            rmpp: false,
            header_len: HEADER_SIZE,
            data_len: MAD_SIZE - HEADER_SIZE,
            accounted: false,
        })?;
        message.bytes().copy_from_slice(mad.as_bytes());
        set_deadline(&mut message, deadline)?;
        let to = Address {
            lid,
            ..Address::default()
        };
        self.agent.handler().call(agent, message, &to)?.attribute()
    }
}

fn put(mad: &mut Mad, offset: usize, bytes: &[u8]) {
    let place = mad.as_mut_bytes().iter_mut().skip(offset);
    place.zip(bytes).for_each(|(to, from)| *to = *from);
}
