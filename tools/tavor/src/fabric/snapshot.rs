// SPDX-License-Identifier: GPL-2.0

//! The fabric's own account of itself, to check an SM's tables against.

use super::{node::Node, pma::Counter, Fabric, PortId};
use crate::Kind;
use serde::{Deserialize, Serialize};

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

impl Fabric {
    pub fn snapshot(&self) -> Snapshot {
        let links = self.links.iter().map(|link| LinkView {
            ends: link.ends.map(|end| self.id(end)),
            up: link.up,
        });
        Snapshot {
            nodes: self.nodes.iter().map(Node::view).collect(),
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
                .get(Counter::LinkDowned)
                .try_into()
                .unwrap_or(u8::MAX),
            packets_sent: port.counters.get(Counter::PacketsSent),
            packets_received: port.counters.get(Counter::PacketsReceived),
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
