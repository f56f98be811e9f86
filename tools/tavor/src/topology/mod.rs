// SPDX-License-Identifier: GPL-2.0

//! What a fabric is made of, before it runs.

mod generate;
mod line;
mod parse;
mod rate;
#[cfg(test)]
mod tests;
mod write;

use crate::{Error, Result, HCAS};
pub(crate) use line::hex;
pub(crate) use rate::Rate;
use serde::{Deserialize, Serialize};
use std::{cmp::Reverse, collections::VecDeque, fs::File, io::Read, path::Path};

pub(crate) const MELLANOX: u32 = 0x2c9;
pub(crate) const TAVOR_DEVICE: u16 = 0x5a44;
const MAX_NODE_PORTS: u8 = 254;

/// The type of a node; the value is NodeInfo's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Ca = 1,
    Switch = 2,
    Router = 3,
}

/// A port, by its node's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct End {
    pub node: usize,
    pub port: u8,
}

/// The address that a port has at power-on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Address {
    pub guid: u64,
    pub lid: u16,
    pub lmc: u8,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct NodeSpec {
    pub kind: Kind,
    pub guid: u64,
    pub system_guid: u64,
    pub vendor: u32,
    pub device: u16,
    pub description: String,
    pub enhanced_port0: bool,
    /// By port number. A switch uses only the first, and other nodes all but the first.
    pub addresses: Vec<Address>,
}

impl NodeSpec {
    fn new(kind: Kind, guid: u64, ports: u8, description: String) -> Self {
        let address = |port| Address {
            guid: guid.wrapping_add(if kind == Kind::Switch { 0 } else { port }),
            ..Address::default()
        };
        Self {
            kind,
            guid,
            system_guid: guid,
            vendor: MELLANOX,
            device: 0,
            description,
            enhanced_port0: false,
            addresses: (0..=ports.into()).map(address).collect(),
        }
    }

    pub fn ports(&self) -> u8 {
        (self.addresses.len() - 1) as u8
    }

    pub fn is_switch(&self) -> bool {
        self.kind == Kind::Switch
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinkSpec {
    pub ends: [End; 2],
    pub rate: Rate,
}

/// Nodes and cables. Two of the CAs are Tavors.
///
/// It prints as `ibnetdiscover` would list it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    pub(crate) nodes: Vec<NodeSpec>,
    pub(crate) links: Vec<LinkSpec>,
    pub(crate) tavors: [usize; HCAS],
}

impl Topology {
    /// The most nodes in a fabric. A full subnet has 49,151 LIDs.
    pub const MAX_NODES: usize = 1 << 16;
    /// The most ports in a fabric, cabled or not.
    pub const MAX_PORTS: usize = 1 << 20;
    /// The size of the largest file.
    pub const MAX_BYTES: u64 = 256 << 20;

    /// Reads a file of `ibnetdiscover` output.
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(Self::MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| Error::at_path(path, error))?;
        if bytes.len() as u64 > Self::MAX_BYTES {
            let limit = Self::MAX_BYTES >> 20;
            return Err(Error::at_path(
                path,
                format!("larger than the limit of {limit} MiB"),
            ));
        }
        Self::parse(&encoding_rs::UTF_8.decode(&bytes).0)
            .map_err(|error| Error::at_path(path, error))
    }

    /// Parses `ibnetdiscover` output, and puts Tavors in place of two of its CAs.
    pub fn parse(text: &str) -> Result<Self> {
        parse::parse(text)
    }

    /// How many nodes are of this kind.
    pub fn count(&self, kind: Kind) -> usize {
        self.nodes.iter().filter(|node| node.kind == kind).count()
    }

    /// How many cables there are.
    pub fn link_count(&self) -> usize {
        self.links.len()
    }

    /// The node GUID and description of each Tavor.
    pub fn tavors(&self) -> [(u64, &str); HCAS] {
        self.tavors
            .map(|node| (self.nodes[node].guid, self.nodes[node].description.as_str()))
    }

    /// Makes Tavors of the CA `initiator`, or else the first, and of the CA farthest from it.
    fn with_tavors(
        nodes: Vec<NodeSpec>,
        links: Vec<LinkSpec>,
        initiator: Option<usize>,
    ) -> Result<Self> {
        let cables = cables(nodes.len(), &links);
        // A Tavor has one port, and is a poor stand-in for an aggregation node inside a switch.
        let misfit = |node: usize| {
            let inside = |cable: &Cable| {
                let peer = &nodes[cable.peer.node];
                peer.is_switch() && peer.system_guid == nodes[node].system_guid
            };
            (cables[node].iter().any(inside), cables[node].len() > 1)
        };
        let cas = || {
            (0..nodes.len())
                .filter(|&node| nodes[node].kind == Kind::Ca && !cables[node].is_empty())
        };
        let too_few = || Error::new("the fabric needs two cabled CAs for the Tavors to replace");

        let first = cas()
            .min_by_key(|&node| (misfit(node), Some(node) != initiator))
            .ok_or_else(too_few)?;
        let hops = hops(&cables, first);
        let second = cas()
            .filter(|&node| node != first)
            .min_by_key(|&node| (misfit(node), Reverse(hops[node])))
            .ok_or_else(too_few)?;

        let mut topology = Self {
            nodes,
            links,
            tavors: [first, second],
        };
        for node in topology.tavors {
            topology.make_tavor(End {
                node,
                port: cables[node][0].port,
            });
        }
        Ok(topology)
    }

    /// Leaves a CA with the one port `kept`, as port 1 and at a Tavor's rate.
    fn make_tavor(&mut self, kept: End) {
        let spec = &mut self.nodes[kept.node];
        (spec.vendor, spec.device) = (MELLANOX, TAVOR_DEVICE);
        spec.addresses = vec![spec.addresses[0], spec.addresses[usize::from(kept.port)]];
        self.links.retain(|link| {
            link.ends
                .iter()
                .all(|end| end.node != kept.node || *end == kept)
        });
        for link in &mut self.links {
            if let Some(end) = link.ends.iter_mut().find(|end| **end == kept) {
                end.port = 1;
                link.rate = Rate::default();
            }
        }
    }
}

/// A link as one of its nodes sees it.
#[derive(Clone, Copy)]
struct Cable {
    port: u8,
    peer: End,
    rate: Rate,
}

/// Each node's cables, in port order.
fn cables(nodes: usize, links: &[LinkSpec]) -> Vec<Vec<Cable>> {
    let mut cables = vec![Vec::new(); nodes];
    for &LinkSpec { ends: [a, b], rate } in links {
        for (end, peer) in [(a, b), (b, a)] {
            cables[end.node].push(Cable {
                port: end.port,
                peer,
                rate,
            });
        }
    }
    cables
        .iter_mut()
        .for_each(|cables| cables.sort_by_key(|cable| cable.port));
    cables
}

/// Each node's distance from `start`, if a chain of cables leads there.
fn hops(cables: &[Vec<Cable>], start: usize) -> Vec<Option<usize>> {
    let mut hops = vec![None; cables.len()];
    hops[start] = Some(0);
    let mut queue = VecDeque::from([(start, 0)]);
    while let Some((node, distance)) = queue.pop_front() {
        for Cable { peer, .. } in &cables[node] {
            if hops[peer.node].is_none() {
                hops[peer.node] = Some(distance + 1);
                queue.push_back((peer.node, distance + 1));
            }
        }
    }
    hops
}
