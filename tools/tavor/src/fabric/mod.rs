// SPDX-License-Identifier: GPL-2.0

//! The running fabric: nodes, cables and the packets between them.
//!
//! It does no I/O and reads no clock. Packets come in through [`Fabric::send`], time through [`Fabric::advance`],
//! and whatever a Tavor must act on comes out of [`Fabric::next_event`].

mod agents;
mod congestion;
mod console;
mod counters;
mod faults;
mod link;
mod node;
mod pma;
mod port;
mod route;
mod sma;
mod snapshot;
#[cfg(test)]
pub(crate) mod tests;
mod trap;
mod vendor;
mod wire;

use crate::mad::Packet;
use crate::topology::{End, Topology, CARD_PORTS};
use crate::{Error, Result};
pub(crate) use agents::Origin;
pub use console::Command;
use node::Node;
pub(crate) use port::Port;
pub(crate) use port::Violation;
use serde::{Deserialize, Serialize};
pub use snapshot::{LinkView, NodeView, PortView, Snapshot};
use std::collections::{HashMap, VecDeque};
use std::{fmt, time::Duration};
pub use trap::Trap;
pub use wire::{Action, Fault, Filter, Record};

/// A port, by its node's GUID. MADs to and from a switch name its port 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PortId {
    #[serde(with = "snapshot::guid")]
    pub node: u64,
    pub port: u8,
}

impl fmt::Display for PortId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "port {} of {:#018x}", self.port, self.node)
    }
}

/// Something for a Tavor to act on.
#[derive(Debug)]
pub(crate) enum Event {
    Packet(Packet),
    PortChange(PortChange),
}

/// What has happened to an HCA's port. Each model tells its driver of some of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PortChange {
    Down,
    Init,
    Active,
    Lid,
    /// The SM's LID or SL.
    Master,
    GidPrefix,
    PKeys,
    /// The SM has asked the port's clients to register again.
    Reregister,
}

/// A packet at the end of its way, and the port by which it came in.
#[derive(Clone)]
struct Arrival {
    at: End,
    packet: Packet,
}

pub(crate) struct Fabric {
    nodes: Vec<Node>,
    by_guid: HashMap<u64, usize>,
    links: Vec<link::Link>,
    /// The node of each HCA.
    hcas: Vec<usize>,
    now: Duration,
    traps: trap::Traps,
    pub faults: faults::Faults,
    pub wire: wire::Wire,
    arrivals: VecDeque<Arrival>,
    events: VecDeque<(usize, End, Event)>,
}

impl Fabric {
    /// Powers the fabric on. The Tavors' links stay down until their drivers enable them.
    pub fn new(topology: &Topology) -> Self {
        let topology = topology.built();
        let mut fabric = Self {
            nodes: topology.nodes.iter().map(Node::new).collect(),
            by_guid: topology
                .nodes
                .iter()
                .map(|node| node.guid)
                .zip(0..)
                .collect(),
            links: Vec::new(),
            hcas: topology.hcas.iter().map(|hca| hca.end.node).collect(),
            now: Duration::ZERO,
            traps: trap::Traps::default(),
            faults: faults::Faults::default(),
            wire: wire::Wire::default(),
            arrivals: VecDeque::new(),
            events: VecDeque::new(),
        };
        for (hca, place) in topology.hcas.iter().enumerate() {
            fabric.nodes[place.end.node].tavor = Some(hca);
        }
        topology.links.iter().for_each(|link| fabric.lay(link));
        fabric
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    /// Moves the clock, and sends what has come due.
    pub fn advance(&mut self, now: Duration) {
        self.now = now;
        self.wire.release(now, &mut self.arrivals);
        self.run_faults();
        self.send_due_traps();
    }

    /// Lets the emulated nodes answer what has reached them, until there is something for a port of an HCA.
    pub fn next_event(&mut self) -> Option<(usize, End, Event)> {
        while self.events.is_empty() {
            let Arrival { at, packet } = self.arrivals.pop_front()?;
            let hca = self.hca_at(at);
            match hca {
                Some(_) if self.serve_for_host(at, &packet) => {}
                Some(hca) => self.events.push_back((hca, at, Event::Packet(packet))),
                None => self.serve(at, &packet),
            }
        }
        self.events.pop_front()
    }

    /// Sends a datagram from an HCA's host, or from the agents of an emulated node.
    pub fn send(&mut self, from: End, packet: Packet) {
        self.launch(from, packet, self.hca_at(from).is_some());
    }

    /// Sends a datagram. A host has been its own SMI, and has stepped the hop pointer of a directed SMP.
    fn launch(&mut self, from: End, mut packet: Packet, by_host: bool) {
        if packet.is_multicast() && !packet.is_smp() {
            for at in self.flood(from, &packet) {
                self.arrivals.push_back(Arrival {
                    at,
                    packet: packet.clone(),
                });
            }
            return;
        }
        let record =
            (packet.dest_qp <= 1).then(|| Record::new(self.now, self.agent_id(from), &packet));
        let arrival = self
            .transit(from, &mut packet, by_host)
            .map(|at| Arrival { at, packet });
        match record {
            Some(mut record) => {
                record.to = arrival.as_ref().map(|arrival| self.agent_id(arrival.at));
                let judged = arrival.map(|arrival| {
                    let verdict = self.faults.judge(from, arrival.at, &record);
                    (arrival, verdict)
                });
                self.wire.pass(self.now, record, judged, &mut self.arrivals);
            }
            None => self.arrivals.extend(arrival),
        }
    }

    /// An HCA's first port.
    pub fn tavor(&self, hca: usize) -> End {
        End {
            node: self.hcas[hca],
            port: 1,
        }
    }

    /// The ports that an HCA's driver has.
    pub fn hca_ports(&self, hca: usize) -> Vec<End> {
        let node = self.hcas[hca];
        let ports = 1..=self.nodes[node].spec.ports().min(CARD_PORTS);
        ports.map(|port| End { node, port }).collect()
    }

    /// The HCA whose driver has this port. The emulator itself answers on a replaced CA's other ports.
    pub fn hca_at(&self, end: End) -> Option<usize> {
        self.nodes[end.node]
            .tavor
            .filter(|_| end.port <= CARD_PORTS)
    }

    /// The nodes that have not been removed, with their indices.
    fn present(&self) -> impl Iterator<Item = (usize, &Node)> {
        (self.nodes.iter().enumerate())
            .filter(|(index, node)| self.by_guid.get(&node.spec.guid) == Some(index))
    }

    /// The node GUID and port GUID that a port shows to the subnet. A switch has one GUID for both.
    fn shown_guids(&self, end: End) -> (u64, u64) {
        let (agent, spec) = (self.agent(end), &self.nodes[end.node].spec);
        let (node, port) = self.faults.guids(agent);
        let port = port.or(node.filter(|_| spec.is_switch()));
        (
            node.unwrap_or(spec.guid),
            port.unwrap_or(self.port(agent).guid),
        )
    }

    pub fn port(&self, end: End) -> &Port {
        &self.nodes[end.node].ports[usize::from(end.port)]
    }

    pub fn port_mut(&mut self, end: End) -> &mut Port {
        &mut self.nodes[end.node].ports[usize::from(end.port)]
    }

    pub fn id(&self, end: End) -> PortId {
        PortId {
            node: self.nodes[end.node].spec.guid,
            port: end.port,
        }
    }

    pub fn find(&self, id: PortId) -> Result<End> {
        (self.by_guid.get(&id.node).copied())
            .filter(|&node| self.nodes[node].port_numbers().contains(&id.port))
            .map(|node| End {
                node,
                port: id.port,
            })
            .ok_or_else(|| Error::new(format!("the fabric has no {id}")))
    }

    /// The port that holds the address for `end`: port 0 on a switch.
    fn agent(&self, end: End) -> End {
        let port = if self.nodes[end.node].spec.is_switch() {
            0
        } else {
            end.port
        };
        End { port, ..end }
    }

    pub fn agent_id(&self, end: End) -> PortId {
        self.id(self.agent(end))
    }
}
