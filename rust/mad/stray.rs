// SPDX-License-Identifier: GPL-2.0

//! Responses that arrive on another port than their agent's.
//!
//! A response goes to the agent that its TID names, wherever it arrives. Stock tools rely on that:
//! without `-C`, `ibportstate` may ask through one adapter and give the LID of another to answer to.

use crate::{
    abi::{Packet, LAYER},
    qp::MadQp,
};
use kernel::prelude::*;
use mad_proto::{ctl::Subject, stats::Reason};

/// Gives a response that no agent of `from` takes to the thread of its agent's QP. May sleep.
#[cold]
pub(crate) fn pass_on(from: &MadQp, packet: Packet) {
    let subject = Subject::of(packet.mad(), Some(packet.arrival().source().peer()));
    if let Err(reason) = try_pass_on(from, packet) {
        from.state.lock().engine.count_drop_of(0, reason, subject);
    }
}

fn try_pass_on(from: &MadQp, packet: Packet) -> Result<(), Reason> {
    let (id, port) = (packet.mad().header.agent_id(), from.port());
    let layer = LAYER.lock();
    if !layer.ids.is_taken(id) {
        return Err(Reason::Unmatched);
    }
    let mut reachable = (layer.qps.iter())
        .filter(|qp| qp.port().shares_namespace_with(port) && qp.port().is_opa() == port.is_opa());
    let home = reachable.find_map(|qp| {
        let receives = qp.state.lock().engine.client(id)?.c.handlers().receives();
        Some((qp.clone(), receives))
    });
    drop(layer);
    let (home, receives) = home.ok_or(Reason::Unmatched)?;
    if !receives {
        home.complain(fmt!("No receive handler for client {}", id));
        return Err(Reason::Unmatched);
    }
    let mut strays = home.strays.lock();
    if strays.len() >= home.pair.depths().receive as usize {
        return Err(Reason::Unmatched);
    }
    (strays.push(packet, GFP_KERNEL)).map_err(|_| Reason::NoMemory)?;
    home.waker.wake();
    Ok(())
}
