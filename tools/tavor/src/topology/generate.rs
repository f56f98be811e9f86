// SPDX-License-Identifier: GPL-2.0

//! Fabrics that need no file.

use super::{notes::Notes, End, Kind, LinkSpec, NodeSpec, Rate, Topology, MAX_NODE_PORTS};
use crate::{Error, Result};

const SWITCH_GUIDS: u64 = 0x0002_c901_0000_0000;
const TAVOR_GUIDS: u64 = 0x0002_c902_0000_0000;
const HOST_GUIDS: u64 = 0x0002_c903_0000_0000;

#[derive(Default)]
struct Builder {
    nodes: Vec<NodeSpec>,
    links: Vec<LinkSpec>,
}

impl Builder {
    fn node(&mut self, kind: Kind, guids: u64, ports: u8, description: String) -> usize {
        let guid = guids + 0x10 * (self.nodes.len() as u64 + 1);
        let mut node = NodeSpec::new(kind, guid, ports, description);
        node.enhanced_port0 = node.is_switch();
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn switch(&mut self, ports: u8, description: String) -> usize {
        self.node(Kind::Switch, SWITCH_GUIDS, ports, description)
    }

    fn cable(&mut self, ends: [(usize, u8); 2]) {
        let ends = ends.map(|(node, port)| End { node, port });
        self.links.push(LinkSpec {
            ends,
            rate: Rate::default(),
        });
    }

    fn host(&mut self, switch: usize, port: u8, number: usize) {
        let host = self.node(Kind::Ca, HOST_GUIDS, 1, format!("node-{number}"));
        self.cable([(switch, port), (host, 1)]);
    }
}

/// Two 8-port switches, joined on ports 7 and 8. Each has a Tavor on port 1, and passive CAs on ports 2 to 4.
impl Default for Topology {
    fn default() -> Self {
        let mut fabric = Builder::default();
        let tavors = [0, 1].map(|n| fabric.node(Kind::Ca, TAVOR_GUIDS, 1, format!("tavor-{n}")));
        let switches = ["switch-a", "switch-b"].map(|name| fabric.switch(8, name.into()));
        for (side, switch) in switches.into_iter().enumerate() {
            fabric.cable([(switch, 1), (tavors[side], 1)]);
            for port in 2..=4 {
                fabric.host(switch, port, 3 * side + usize::from(port) - 1);
            }
        }
        for port in [7, 8] {
            fabric.cable(switches.map(|switch| (switch, port)));
        }
        Self::new(fabric.nodes, fabric.links, None, Notes::default())
            .expect("the default fabric has CAs")
    }
}

impl Topology {
    /// A two-level fat tree, with one cable from each leaf to each spine.
    ///
    /// The Tavors are the first hosts of the first two leaves.
    pub fn fat_tree(leaves: usize, spines: usize, hosts_per_leaf: usize) -> Result<Self> {
        let ports = |count: usize| {
            (u8::try_from(count)
                .ok()
                .filter(|count| (1..=MAX_NODE_PORTS).contains(count)))
            .ok_or_else(|| {
                Error::new(format!(
                    "a switch needs 1 to {MAX_NODE_PORTS} ports, not {count}"
                ))
            })
        };
        let (spine_ports, leaf_ports) = (
            ports(leaves)?,
            ports(hosts_per_leaf.saturating_add(spines))?,
        );
        if spines == 0 && leaves > 1 {
            return Err(Error::new("several leaves need a spine to join them"));
        }
        let hosts = leaves * hosts_per_leaf;
        Self::check_size(leaves + spines + hosts, 2 * (hosts + leaves * spines))
            .map_err(Error::new)?;

        let mut fabric = Builder::default();
        let spines: Vec<_> = (1..=spines)
            .map(|n| fabric.switch(spine_ports, format!("spine-{n}")))
            .collect();
        let mut hosts = 0;
        for number in 1..=spine_ports {
            let leaf = fabric.switch(leaf_ports, format!("leaf-{number}"));
            let mut ports = 1..=leaf_ports;
            for port in ports.by_ref().take(hosts_per_leaf) {
                hosts += 1;
                fabric.host(leaf, port, hosts);
            }
            for (port, &spine) in ports.zip(&spines) {
                fabric.cable([(leaf, port), (spine, number)]);
            }
        }
        Self::new(fabric.nodes, fabric.links, None, Notes::default())
    }

    pub(crate) fn check_size(nodes: usize, ports: usize) -> std::result::Result<(), String> {
        let limits = [
            (nodes, Self::MAX_NODES, "nodes"),
            (ports, Self::MAX_PORTS, "ports"),
        ];
        match limits.into_iter().find(|(count, limit, _)| count > limit) {
            Some((_, limit, what)) => {
                Err(format!("the fabric is past the limit of {limit} {what}"))
            }
            None => Ok(()),
        }
    }
}
