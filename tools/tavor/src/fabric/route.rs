// SPDX-License-Identifier: GPL-2.0

//! How a packet finds its way: by LID, by directed route (IBA 14.2.2), by both, or to a multicast group.

use super::counters::Counter::{self, *};
use super::{port::State, Fabric};
use crate::bytes::Fields;
use crate::mad::{at, Packet, PERMISSIVE_LID, RETURNING};
use crate::topology::End;
use std::collections::HashSet;

/// A packet that passes more switches than this is in a forwarding loop.
const MAX_HOPS: usize = 255;
const MAX_DIRECTED_HOPS: u8 = 63;

/// What is on the wire, as far as links care.
#[derive(Clone, Copy, Default)]
struct Load {
    /// SMPs pass links that are not yet Active.
    smp: bool,
    /// Only datagrams can be lost to a fault. A connection would send its packets again.
    datagram: bool,
    multicast: bool,
    sl: u8,
    packets: u64,
    bytes: u64,
}

impl Load {
    fn of(packet: &Packet) -> Self {
        Self {
            smp: packet.is_smp(),
            datagram: true,
            multicast: packet.is_multicast(),
            sl: packet.sl & 0xf,
            packets: 1,
            bytes: packet.wire_size() as u64,
        }
    }
}

/// What a node's SMI does with a directed SMP.
enum Step {
    Deliver,
    Out(u8),
    ByLid(u16),
}

impl Fabric {
    /// Carries a unicast datagram to its end, and returns the port by which it came in there.
    pub(super) fn transit(&mut self, from: End, packet: &mut Packet, by_host: bool) -> Option<End> {
        let load = Load::of(packet);
        let mut here = from;
        if by_host && packet.dlid == PERMISSIVE_LID {
            here = self.cross(from, load).filter(|_| load.smp)?;
        } else if packet.dlid != PERMISSIVE_LID {
            here = self.follow(from, packet.dlid, load)?;
        } else if !packet.is_directed() {
            // The reply to a LID-routed SMP from a neighbour that has no LID yet.
            return self.cross(from, load).filter(|_| load.smp);
        }
        // An HCA gets an SMP as it came. Each step moves the hop pointer one way, so this ends.
        let mut leaving = !by_host && packet.dlid == PERMISSIVE_LID;
        while packet.is_directed() && (std::mem::take(&mut leaving) || self.hca_at(here).is_none())
        {
            let step = directed_step(&mut packet.payload, here.port)?;
            let may_forward = self.nodes[here.node].spec.is_switch() || here == from;
            here = match step {
                Step::Deliver => break,
                _ if !may_forward => return None,
                Step::Out(port) => {
                    (packet.slid, packet.dlid) = (PERMISSIVE_LID, PERMISSIVE_LID);
                    self.cross(End { port, ..here }, load)?
                }
                Step::ByLid(dlid) => {
                    (packet.slid, packet.dlid) = (self.port(self.agent(here)).lid(), dlid);
                    self.follow(here, dlid, load)?
                }
            };
        }
        Some(here)
    }

    /// Carries connected traffic to `dlid`, and returns the port that has that LID.
    pub fn carry(&mut self, from: End, dlid: u16, packets: u64, bytes: u64) -> Option<End> {
        let load = Load {
            packets,
            bytes,
            ..Load::default()
        };
        self.follow(from, dlid, load)
    }

    /// Where the forwarding tables lead an SMP for `dlid`. No counter moves.
    pub fn trace(&mut self, from: End, dlid: u16) -> Option<End> {
        self.follow(
            from,
            dlid,
            Load {
                smp: true,
                ..Load::default()
            },
        )
    }

    fn follow(&mut self, from: End, dlid: u16, load: Load) -> Option<End> {
        let mut here = from;
        for hop in 0..=MAX_HOPS {
            let node = &self.nodes[here.node];
            if self.port(self.agent(here)).has_lid(dlid) {
                return Some(here);
            }
            let port = match node.spec.is_switch() {
                true => node.forward(dlid),
                false if hop == 0 => here.port,
                false => return None,
            };
            if !(1..=node.spec.ports()).contains(&port) {
                self.count(
                    here,
                    &[PortRcvSwitchRelayErrors, PortDLIDMappingErrors],
                    load.packets,
                );
                return None;
            }
            here = self.cross(End { port, ..here }, load)?;
        }
        None
    }

    /// Sends over the cable at `from`, if there is such a port and its state allows it.
    fn cross(&mut self, from: End, load: Load) -> Option<End> {
        let state = self.nodes[from.node]
            .ports
            .get(usize::from(from.port))?
            .state;
        let open =
            |to: &End| load.smp || (state == State::Active && self.port(*to).state >= State::Armed);
        let Some(to) = self.peer(from).filter(open) else {
            self.count(
                from,
                &[PortXmitDiscards, PortInactiveDiscards],
                load.packets,
            );
            return None;
        };
        let (words, lane) = (load.bytes / 4, if load.smp { 15 } else { 0 });
        let (sent, received) = match load.multicast {
            true => (PortMulticastXmitPkts, PortMulticastRcvPkts),
            false => (PortUnicastXmitPkts, PortUnicastRcvPkts),
        };
        // The counters of each SL leave out VL15.
        let data_words = if load.smp { 0 } else { words };
        self.count(from, &[PortXmitPkts, sent], load.packets);
        self.count(from, &[PortXmitData], words);
        (self.port_mut(from).counters).add_at((XmtDataSL, load.sl), data_words);
        if load.datagram && self.faults.loses([from, to]) {
            self.count(to, &[PortRcvErrors, PortLocalPhysicalErrors], 1);
            return None;
        }
        self.count(to, &[PortRcvPkts, received, PortOpRcvPkts], load.packets);
        self.count(to, &[PortRcvData, PortOpRcvData], words);
        let counters = &mut self.port_mut(to).counters;
        counters.add_at((RcvDataSL, load.sl), data_words);
        counters.add_at((PortVLOpPackets, lane), load.packets);
        counters.add_at((PortVLOpData, lane), words);
        Some(to)
    }

    fn count(&mut self, end: End, counters: &[Counter], amount: u64) {
        for &counter in counters {
            self.port_mut(end).counters.add(counter, amount);
        }
    }

    /// The Tavors that a multicast reaches. The sender is one: an HCA loops multicasts back to its own QPs.
    pub(super) fn flood(&mut self, from: End, packet: &Packet) -> Vec<End> {
        let mut reached = vec![from];
        let mut seen = HashSet::from([from]);
        let mut exits = vec![from];
        while let Some(exit) = exits.pop() {
            let Some(here) = self
                .cross(exit, Load::of(packet))
                .filter(|&here| seen.insert(self.agent(here)))
            else {
                continue;
            };
            let node = &self.nodes[here.node];
            if self.hca_at(here).is_some() {
                reached.push(here);
            }
            let ports = node.multicast_ports(packet.dlid).into_iter();
            exits.extend(
                ports
                    .filter(|&port| port != 0 && port != here.port)
                    .map(|port| End { port, ..here }),
            );
        }
        reached
    }
}

/// Takes the last step of a directed SMP, and returns whether its way ends at the node that it entered by `in_port`.
pub(super) fn arrive(smp: &mut [u8], in_port: u8) -> bool {
    matches!(directed_step(smp, in_port), Some(Step::Deliver))
}

/// Advances a directed SMP that is at a node, which it entered by `in_port`. `None` discards it.
fn directed_step(smp: &mut [u8], in_port: u8) -> Option<Step> {
    let (pointer, count) = (smp[at::HOP_POINTER], smp[at::HOP_COUNT]);
    if count > MAX_DIRECTED_HOPS || pointer > count + 1 {
        return None;
    }
    let returning = smp.be16(at::STATUS) & RETURNING != 0;
    let (last, path, lid) = match returning {
        false => (count + 1, at::INITIAL_PATH, at::DR_DLID),
        true => (0, at::RETURN_PATH, at::DR_SLID),
    };
    // The directed part is behind it, and a LID-routed part has brought it here.
    if pointer == last {
        return Some(Step::Deliver);
    }
    if !returning && pointer > 0 {
        smp[at::RETURN_PATH + usize::from(pointer)] = in_port;
    }
    let next = if returning { pointer - 1 } else { pointer + 1 };
    smp[at::HOP_POINTER] = next;
    Some(match smp.be16(lid) {
        _ if next != last => Step::Out(smp[path + usize::from(next)]),
        PERMISSIVE_LID => Step::Deliver,
        lid => Step::ByLid(lid),
    })
}
