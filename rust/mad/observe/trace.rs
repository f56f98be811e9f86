// SPDX-License-Identifier: GPL-2.0

//! The hooks for capture and for the tracepoints of `trace.c`.
//!
//! The paths of packets test [`super::is_on`], and call these only then. All of them work in any context.

use super::{capture, place};
use crate::sys;
use kernel::{bindings, prelude::*};
use mad_proto::{
    ctl::{Address, Packet, Place},
    keys,
    stats::Reason,
    wire::{Header, Mad, OPA_MAD_SIZE, PERMISSIVE_LID},
};
use rdma::{
    address::Arrival,
    verbs::{QueuePair, Target},
};
use zerocopy::FromZeros;

/// What happens to an agent. `trace.c` has the same numbers.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum AgentEvent {
    Created,
    Unregistered,
    Received,
}

// `trace.c` defines these. The safe functions only read their arguments.
unsafe extern "C" {
    safe fn ib_mad_trace_packet(packet: &Packet, mad: &Mad);
    safe fn ib_mad_trace_agent(event: AgentEvent, place: &Place, id: u32, class: u8, version: u8);
    safe fn ib_mad_trace_done(place: &Place, id: u32, header: &Header, status: u32, retries: u32);
    fn ib_mad_trace_drop(place: &Place, id: u32, reason: *const u8, len: usize);
}

fn show(qp: &QueuePair, mut packet: Packet, pkey_index: u16, mad: &[u8]) {
    let (port, mad) = (qp.port(), mad.get(..OPA_MAD_SIZE).unwrap_or(mad));
    // Tracepoints get the start of the packet, padded and without its keys.
    let mut start = Mad::new_zeroed();
    (start.as_mut_bytes().iter_mut().zip(mad)).for_each(|(to, from)| *to = *from);
    keys::mask(start.as_mut_bytes());
    (packet.header_size, packet.length) = (size_of::<Packet>() as u16, mad.len() as u16);
    packet.place = place(qp);
    // SAFETY: The device is alive, and the P_Key is valid to write.
    unsafe {
        packet.time_ns = bindings::ktime_get_real() as u64;
        let pkey = &raw mut packet.pkey;
        sys::ib_get_cached_pkey(port.raw_device(), port.number(), pkey_index.into(), pkey);
    }
    ib_mad_trace_packet(&packet, &start);
    capture::offer(port, &packet, &start.header, mad);
}

/// A packet has come from the device.
#[cold]
pub(crate) fn received(qp: &QueuePair, arrival: &Arrival, mad: &[u8]) {
    let mut packet = Packet {
        peer_qp: arrival.qp(),
        sl: arrival.sl(),
        path_bits: arrival.path_bits(),
        ..Packet::default()
    };
    (packet.peer.flags, packet.peer.lid) = (Address::HAS_LID, arrival.lid());
    if let Some(gids) = arrival.source().gids {
        packet.peer.flags |= Address::HAS_GID;
        (packet.peer.gid, packet.local_gid) = (gids.remote, gids.local);
    }
    show(qp, packet, arrival.pkey_index(), mad);
}

/// A packet of the agent with `id` is going to the device.
///
/// # Safety
///
/// The target's address handle must be valid.
#[cold]
pub(crate) unsafe fn sent(qp: &QueuePair, id: u32, target: Target, mad: &[u8]) {
    let mut packet = Packet {
        flags: Packet::SENT,
        agent: id,
        peer_qp: target.qp,
        ..Packet::default()
    };
    let mut route: sys::rdma_ah_attr = pin_init::zeroed();
    // SAFETY: The caller vouches for the handle, which holds its source GID. Every member of the
    // unions is plain data that was zeroed above.
    unsafe {
        route.type_ = (*target.ah).type_;
        if sys::rdma_query_ah(target.ah, &raw mut route) == 0 {
            let link = route.__bindgen_anon_1;
            (packet.peer.lid, packet.path_bits) = match route.type_ {
                sys::RDMA_AH_ATTR_TYPE_IB => (link.ib.dlid.into(), link.ib.src_path_bits),
                sys::RDMA_AH_ATTR_TYPE_OPA => (link.opa.dlid, link.opa.src_path_bits),
                _ => (0, 0),
            };
            (packet.peer.flags, packet.sl) = (Address::HAS_LID, route.sl);
            if let Some(source) = (*target.ah).sgid_attr.as_ref() {
                packet.peer.flags |= Address::HAS_GID;
                (packet.peer.gid, packet.local_gid) = (route.grh.dgid.raw, source.gid.raw);
            }
        }
    }
    show(qp, packet, target.pkey_index, mad);
}

/// The agent with the id `sender` has posted a directed SMP that stays on this node. Without a
/// sender, the driver has answered one.
#[cold]
pub(crate) fn local(qp: &QueuePair, sender: Option<u32>, pkey_index: u16, mad: &[u8]) {
    let mut packet = Packet {
        flags: Packet::LOCAL,
        peer: mad_proto::address::Peer::Local(PERMISSIVE_LID.into()).into(),
        ..Packet::default()
    };
    if let Some(id) = sender {
        (packet.flags, packet.agent) = (Packet::LOCAL | Packet::SENT, id);
    }
    show(qp, packet, pkey_index, mad);
}

/// Something has happened to the agent with `id`, which takes requests of this class and version.
#[cold]
pub(crate) fn agent(event: AgentEvent, qp: &QueuePair, id: u32, (class, version): (u8, u8)) {
    ib_mad_trace_agent(event, &place(qp), id, class, version)
}

/// A post of the agent with `id` has ended with this `ib_wc_status`.
#[cold]
pub(crate) fn completed(qp: &QueuePair, id: u32, header: &Header, status: u32, retries: u32) {
    ib_mad_trace_done(&place(qp), id, header, status, retries)
}

/// A packet for the agent with `id`, or for nobody, has been dropped.
#[cold]
pub(crate) fn dropped(qp: &QueuePair, id: u32, reason: Reason) {
    // SAFETY: The function reads that many bytes of the name.
    unsafe { ib_mad_trace_drop(&place(qp), id, reason.name().as_ptr(), reason.name().len()) }
}
