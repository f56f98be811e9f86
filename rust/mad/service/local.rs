// SPDX-License-Identifier: GPL-2.0

//! Directed SMPs whose path ends where it starts.

use super::firmware;
use crate::{
    agent::{events, AgentQp},
    buffer::{Ended, Packet},
    fifo::Place,
    observe::{self, trace},
    qp::{Agent, Posted},
};
use kernel::prelude::*;
use mad_proto::{engine::Outcome, receive::Processed, stats::Reason, trap, wire::PERMISSIVE_LID};
use rdma::os::lease::Lease;

/// Lets the driver process the SMP, and queues what follows for the agents. May sleep.
pub(super) fn post(sender: &Agent, buffer: Posted, slid: u16) -> Result {
    let qp = &sender.qp;
    if events::is_closed(sender) {
        return Err(ENODEV);
    }
    if observe::is_on() {
        trace::local(
            &qp.pair,
            Some(sender.id()),
            buffer.pkey_index(),
            buffer.bytes(),
        );
    }
    let is_own_trap =
        qp.port().raises_local_traps() && trap::is_local(&buffer.mad().header, slid.into());
    let delivery = if is_own_trap {
        // The driver would post it again, under a lock that its caller may hold.
        qp.count_drop(sender.id(), Reason::TrapDirected);
        None
    } else {
        process(sender, &buffer, slid)?
    };
    let ended = Ended::new(buffer, Outcome::Success, 0);
    match delivery {
        Some((to, packet)) => events::queue_caused(&to, packet, ended, Place::new()?),
        None => events::queue_end(ended),
    }
    Ok(())
}

/// Gives the packet that the SMP brings about, if any, and the agent that it is for.
fn process(sender: &Agent, buffer: &Posted, slid: u16) -> Result<Option<(Lease<Agent>, Packet)>> {
    let (qp, port, sent) = (&sender.qp, sender.qp.port(), buffer.bytes());
    let arrival =
        (qp.pair).local_arrival(buffer.exit_port(), slid, buffer.pkey_index(), sent.len());
    let smp = Packet::new(port, &arrival, sent)?;
    let (done, reply) = firmware::ask(qp, buffer.exit_port(), &smp)?;
    let (to, mut packet, len) = match done.result {
        _ if done.is_unclear => return Err(EINVAL),
        Processed::Failed => return Err(EINVAL),
        Processed::Consumed => return Ok(None),
        Processed::Replied => {
            if observe::is_on() {
                let bytes = reply.bytes().get(..done.len).unwrap_or(reply.bytes());
                trace::local(&qp.pair, None, buffer.pkey_index(), bytes);
            }
            let is_wanted = reply.mad().header.is_response() && sender.c.handlers.receives();
            (is_wanted.then(|| buffer.agent().clone()), reply, done.len)
        }
        Processed::Passed => (qp.local_recipient(smp.mad()), smp, sent.len()),
    };
    let Some(to) = to else {
        qp.count_drop(0, Reason::NoAgent);
        return Ok(None);
    };
    let pkey_index = match port.is_opa() {
        true => done.pkey_index,
        false => buffer.pkey_index(),
    };
    packet.readdress(
        &(qp.pair).local_arrival(port.number(), PERMISSIVE_LID, pkey_index, len),
        len,
    );
    Ok(Some((to, packet)))
}
