// SPDX-License-Identifier: GPL-2.0

//! The way of a posted MAD: past the checks, and then to the wire or to this node's own firmware.

use super::{local, overhear};
use crate::{
    buffer::Recipient,
    observe::log,
    qp::{Agent, Posted},
};
use kernel::prelude::*;
use mad_proto::{
    smi::{self, Outbound},
    wire::{class, Mad},
};
use rdma::{address::Datagram, os::lease::Lease};

/// Posts a buffer. A client's works in any context, unless it is an SMP that stays on this node.
pub(crate) fn post(mut buffer: Posted) -> Result {
    // The buffer, and with it its lease, may be freed as soon as it is posted.
    let (agent, header) = (buffer.agent().clone(), buffer.mad().header);
    agent.check_post(&header, buffer.pkey_index())?;
    overhear::request(&agent, &header);
    if header.class == class::SM_DIRECTED {
        let (node, port) = (agent.qp.port().node(), buffer.exit_port());
        let route = smi::outbound(buffer.mad_mut(), &node, port).map_err(|_| {
            (agent.qp).complain(fmt!(
                "Invalid directed route from {}",
                log::Named(&agent.program)
            ));
            EINVAL
        })?;
        if let Outbound::Local { slid } = route {
            return local::post(&agent, buffer, slid);
        }
    }
    agent.qp.post(&agent, buffer)
}

/// Posts a copy of `mad`, whose end `agent` does not hear of. May sleep.
///
/// Nobody is charged for the copy, so it is refused with `EAGAIN` if it would have to wait. So is
/// one that may need more than `to` can say.
pub(crate) fn send_datagram(agent: &Lease<Agent>, to: &Datagram, mad: &Mad) -> Result {
    let (qp, port) = (&agent.qp, agent.qp.port());
    if port.is_opa() || is_local(agent, mad) || !qp.can_send_at_once() {
        return Err(EAGAIN);
    }
    let to = Recipient {
        ah: qp.pair.ah(&to.address())?,
        qp: to.qp,
        pkey_index: to.pkey_index,
        exit_port: port.number(),
    };
    post(Posted::own(agent, to, mad.as_bytes())?)
}

/// Whether `mad` is a directed SMP that would not reach the wire.
fn is_local(agent: &Agent, mad: &Mad) -> bool {
    let port = agent.qp.port();
    mad.header.class == class::SM_DIRECTED
        && !matches!(
            smi::outbound(&mut mad.clone(), &port.node(), port.number()),
            Ok(Outbound::Wire)
        )
}
