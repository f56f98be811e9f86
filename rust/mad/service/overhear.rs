// SPDX-License-Identifier: GPL-2.0

//! Noticing the subscriptions that programs make at the SA by themselves. Each makes the SA send the
//! port one more Report of an event, which listeners are not to hear twice.

use crate::{
    agent::Handlers,
    buffer::Packet,
    qp::{Agent, MadQp},
};
use kernel::prelude::*;
use mad_proto::{
    inform::{Home, SaRoute},
    sa::{InformInfo, DEFAULT_PKEY},
    wire::{attribute, class, method, Header},
};
use rdma::{address::Arrival, os::clock};

fn is_inform_info(header: &Header, method: u8) -> bool {
    (header.attribute.get(), header.class, header.method)
        == (attribute::INFORM_INFO, class::SA, method)
}

pub(super) fn route_of(arrival: &Arrival) -> SaRoute {
    SaRoute {
        pkey_index: arrival.pkey_index(),
        sl: arrival.sl(),
    }
}

/// Takes note if an agent is about to subscribe by itself. Works in any context.
pub(super) fn request(agent: &Agent, header: &Header) {
    if is_inform_info(header, method::SET) && matches!(agent.c.handlers, Handlers::Module(_)) {
        (agent.qp.records.lock()).requested(header.tid.get(), clock::now());
    }
}

/// Whether a packet is the SA's answer to such a request.
pub(crate) fn is_answer(qp: &MadQp, header: &Header) -> bool {
    is_inform_info(header, method::GET_RESPONSE) && qp.records.lock().awaits(header.tid.get())
}

/// Takes note of that answer. May wait for the firmware.
pub(crate) fn answer(qp: &MadQp, packet: &Packet) {
    let (header, port) = (&packet.mad().header, qp.port());
    let home = Home {
        lid: port.status().map_or(0, |status| status.lid),
        pkey_index: port.pkey_index(DEFAULT_PKEY).unwrap_or(0),
    };
    let data = packet.bytes().get(class::data_offset(class::SA)..);
    let info = data.and_then(|data| Some(InformInfo::read_from_prefix(data).ok()?.0));
    let accepted = info.filter(|_| header.status.get() == 0);
    let origin = (home, route_of(packet.arrival()));
    (qp.records.lock()).answered(header.tid.get(), accepted.as_ref(), origin, clock::now());
}
