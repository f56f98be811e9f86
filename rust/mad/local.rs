// SPDX-License-Identifier: GPL-2.0

//! Directed SMPs whose path ends where it starts.

use crate::{
    abi::{observe, Packet, Posted},
    agent::{post_error, Agent},
};
use kernel::prelude::*;
use mad_proto::{stats::Reason, trap, wire::PERMISSIVE_LID};
use rdma::{
    address::Arrival,
    device::Processed,
    os::{clock, lease::Lease},
};

/// A packet that goes to an agent just before the completion of the SMP that caused it.
pub(crate) struct Delivery {
    pub(crate) to: Lease<Agent>,
    pub(crate) packet: Packet,
}

/// Lets the driver process the SMP, and leaves the handlers to the QP's thread. May sleep.
#[inline(never)]
pub(crate) fn post(sender: &Agent, mut buffer: Posted, slid: u16) -> Result {
    let (qp, header) = (&sender.qp, buffer.mad().header);
    let request = buffer.describe(&header);
    if observe::is_on() {
        observe::local(sender, true, buffer.pkey_index(), buffer.bytes());
    }
    if qp.port().raises_local_traps() && trap::is_local(&header, slid.into()) {
        // The driver would post it again, under a lock that its caller may hold.
        qp.count_drop(sender.id(), Reason::TrapDirected);
    } else if let Some(delivery) = process(sender, &buffer, slid)? {
        buffer.set_delivery(KBox::new(delivery, GFP_KERNEL)?);
    }
    let now = clock::now();
    let mut state = qp.state.lock();
    (state
        .engine
        .post_done(sender.handle(), buffer, &request, now))
    .map_err(post_error)?;
    qp.follow_up(&mut state, now);
    Ok(())
}

fn process(sender: &Agent, buffer: &Posted, slid: u16) -> Result<Option<Delivery>> {
    let (qp, port, sent) = (&sender.qp, sender.qp.port(), buffer.bytes());
    let arrival =
        |slid, number, pkey_index, len| Arrival::local(&qp.pair, number, slid, pkey_index, len);
    let from_sender = arrival(slid, buffer.exit_port(), buffer.pkey_index(), sent.len());
    let smp = Packet::new(port, &from_sender, sent)?;
    let mut reply = Packet::new(port, &from_sender, &[])?;
    let started = crate::history::start_firmware(&smp.mad().header);
    let done = qp.pair.process_mad(
        buffer.exit_port(),
        &from_sender,
        smp.bytes(),
        reply.bytes_mut(),
    );

    let (to, mut packet, len) = match done.result {
        _ if done.is_unclear => return Err(EINVAL),
        Processed::Failed => return Err(EINVAL),
        Processed::Consumed => return Ok(None),
        Processed::Replied => {
            qp.time_firmware(started);
            if observe::is_on() {
                let bytes = reply.bytes().get(..done.len).unwrap_or(reply.bytes());
                observe::local(sender, false, buffer.pkey_index(), bytes);
            }
            let wanted = reply.mad().header.is_response() && sender.c.handlers().receives();
            (wanted.then(|| buffer.agent().clone()), reply, done.len)
        }
        Processed::Passed => {
            let to = qp.state.lock().engine.local_recipient(smp.mad());
            (to.map(|member| member.0), smp, sent.len())
        }
    };
    let Some(to) = to else {
        qp.count_drop(0, Reason::NoAgent);
        return Ok(None);
    };
    let pkey_index = if port.is_opa() {
        done.pkey_index
    } else {
        buffer.pkey_index()
    };
    packet.readdress(
        &arrival(PERMISSIVE_LID, port.number(), pkey_index, len),
        len,
    );
    Ok(Some(Delivery { to, packet }))
}
