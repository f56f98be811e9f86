// SPDX-License-Identifier: GPL-2.0

//! Nodes that run `mad_proto` on a virtual clock, for its tests and fuzz targets.

pub mod chaos;
mod heap;
mod node;
mod packet;

pub use heap::{TestHeap, HEAP_BYTES, HEAP_VISITS};
pub use node::{Agent, Delivery, Device, Done, Node, DENIED_PKEY};
pub use packet::{mad, pattern, Packet, Post, Segments, FOOTPRINT, HOST_MEMORY};

use mad_proto::registration::Claim;

/// An owner's claim on `methods` in version 1 of `class`.
pub fn claim(class: u8, methods: &[u8]) -> Claim {
    Claim {
        class,
        version: 1,
        methods: methods.iter().fold(0, |mask, method| mask | (1 << method)),
        ..Claim::default()
    }
}

/// Carries packets between two nodes until neither has any, and gives those that were sent.
///
/// A packet arrives if `passes` says so. No time goes by.
pub fn exchange(nodes: [&mut Node; 2], mut passes: impl FnMut(&Packet) -> bool) -> Vec<Packet> {
    let [a, b] = nodes;
    let mut log = Vec::new();
    loop {
        let packets = [a.drain(), b.drain()].concat();
        if packets.is_empty() {
            return log;
        }
        for packet in packets.iter().filter(|packet| passes(packet)) {
            match packet.to == a.lid {
                true => a.receive(packet),
                false => b.receive(packet),
            }
        }
        log.extend(packets);
    }
}
