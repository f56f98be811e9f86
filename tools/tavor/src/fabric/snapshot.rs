// SPDX-License-Identifier: GPL-2.0

//! The fabric's own account of itself, to check an SM's tables against.

use super::{counters::Counter, node::Node, Fabric, PortId};
use crate::Kind;
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, HashSet};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub nodes: Vec<NodeView>,
    pub links: Vec<LinkView>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeView {
    #[serde(with = "guid")]
    pub guid: u64,
    #[serde(with = "guid")]
    pub system_guid: u64,
    pub description: String,
    pub kind: Kind,
    pub tavor: Option<usize>,
    /// From port 0 on a switch, and from port 1 on other nodes.
    pub ports: Vec<PortView>,
    /// A switch's output port for each LID up to LinearFDBTop; 255 where it has none.
    pub forwarding: Vec<u8>,
    /// A switch's multicast LIDs, with their ports.
    pub multicast: Vec<(u16, Vec<u8>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortView {
    pub number: u8,
    #[serde(with = "guid")]
    pub guid: u64,
    pub lid: u16,
    pub lmc: u8,
    pub sm_lid: u16,
    /// 1 Down, 2 Init, 3 Armed, 4 Active.
    pub state: u8,
    pub capabilities: u32,
    pub link_downed: u8,
    pub packets_sent: u64,
    pub packets_received: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkView {
    pub ends: [PortId; 2],
    pub up: bool,
}

impl Snapshot {
    /// The part of the fabric to which cables and switches lead from a port, which is all that an SM there can manage.
    #[must_use]
    pub fn subnet(mut self, start: PortId) -> Self {
        let switches = self.nodes.iter().filter(|node| node.kind == Kind::Switch);
        let switches: HashSet<_> = switches.map(|node| node.guid).collect();
        let agent = |id: PortId| PortId {
            port: if switches.contains(&id.node) {
                0
            } else {
                id.port
            },
            ..id
        };
        let mut neighbours: HashMap<_, Vec<_>> = HashMap::new();
        for [a, b] in self.links.iter().map(|link| link.ends.map(agent)) {
            neighbours.entry(a).or_default().push(b);
            neighbours.entry(b).or_default().push(a);
        }
        let (mut reached, mut pending) = (HashSet::new(), vec![agent(start)]);
        while let Some(port) = pending.pop() {
            reached.insert(port);
            pending.extend(neighbours.remove(&port).unwrap_or_default());
        }
        let inside = |id| reached.contains(&agent(id));
        self.links.retain(|link| link.ends.into_iter().all(inside));
        self.nodes.retain_mut(|view| {
            let node = view.guid;
            (view.ports).retain(|port| {
                inside(PortId {
                    node,
                    port: port.number,
                })
            });
            !view.ports.is_empty()
        });
        self
    }
}

impl Fabric {
    pub fn snapshot(&self) -> Snapshot {
        let links = self.links.iter().map(|link| LinkView {
            ends: link.ends.map(|end| self.id(end)),
            up: link.active.is_some(),
        });
        Snapshot {
            nodes: self.present().map(|(_, node)| node.view()).collect(),
            links: links.collect(),
        }
    }
}

impl Node {
    fn view(&self) -> NodeView {
        let lids = (0..=self.linear_top()).filter(|_| self.spec.is_switch());
        let groups = self
            .multicast_lids()
            .map(|lid| (lid, self.multicast_ports(lid)));
        NodeView {
            guid: self.spec.guid,
            system_guid: self.spec.system_guid,
            description: self.spec.description.clone(),
            kind: self.spec.kind,
            tavor: self.tavor,
            ports: self
                .port_numbers()
                .map(|number| self.port_view(number))
                .collect(),
            forwarding: lids.map(|lid| self.forward(lid)).collect(),
            multicast: groups.filter(|(_, ports)| !ports.is_empty()).collect(),
        }
    }

    fn port_view(&self, number: u8) -> PortView {
        let port = &self.ports[usize::from(number)];
        PortView {
            number,
            guid: port.guid,
            lid: port.lid(),
            lmc: port.lmc(),
            sm_lid: port.sm_lid(),
            state: port.state as u8,
            capabilities: port.capabilities(),
            link_downed: port
                .counters
                .get(Counter::LinkDownedCounter)
                .try_into()
                .unwrap_or(u8::MAX),
            packets_sent: port.counters.get(Counter::PortXmitPkts),
            packets_received: port.counters.get(Counter::PortRcvPkts),
        }
    }
}

/// GUIDs are hexadecimal strings in JSON, where many readers would round so large a number.
pub(super) mod guid {
    use serde::{de::Error, Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(guid: &u64, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{guid:#018x}"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
        let text = String::deserialize(deserializer)?;
        crate::topology::hex(&text)
            .ok_or_else(|| D::Error::custom(format!("{text:?} is not a GUID")))
    }
}
