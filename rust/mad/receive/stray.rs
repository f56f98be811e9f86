// SPDX-License-Identifier: GPL-2.0

//! Responses that arrive on another port than their agent's.
//!
//! A response goes to the agent that its TID names, wherever it arrives. Stock tools rely on that:
//! without `-C`, `ibportstate` may ask through one adapter and give the LID of another to answer to.

use crate::{
    agent::id,
    buffer::Packet,
    layer::OPEN_QPS,
    qp::{MadQp, QpLease},
};
use kernel::prelude::*;
use mad_proto::{receive::Routing, stats::Reason};

/// Gives a response that no agent of `from` takes to the loop of its agent's QP. May sleep.
#[cold]
pub(super) fn pass_on(from: &MadQp, packet: Packet) {
    let routing = Routing::new(packet.arrival().source());
    match find_qp(from, packet.mad().header.agent_id()) {
        Some(qp) if !qp.is_behind() => qp.hand_over(packet, routing),
        _ => from.count_drop_of(0, Reason::Unmatched, packet.subject()),
    }
}

/// The QP of the agent with `id`, if that takes a response that has come to `from`.
fn find_qp(from: &MadQp, id: u32) -> Option<QpLease> {
    let (port, qps) = (from.port(), id::is_taken(id).then(|| OPEN_QPS.lock())?);
    let mut reachable = (qps.iter().map(|open| &open.qp))
        .filter(|qp| qp.port().shares_namespace_with(port) && qp.port().is_opa() == port.is_opa());
    let (qp, receives) = reachable
        .find_map(|qp| qp.inspect(|engine| Some((qp, engine.client(id)?.c.handlers.receives()))))?;
    if !receives {
        qp.complain(fmt!("No receive handler for client {}", id));
    }
    receives.then(|| qp.clone())
}
