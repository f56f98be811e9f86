// SPDX-License-Identifier: GPL-2.0

//! What a fabric is made of, before it runs.

mod build;
mod cursor;
mod generate;
mod hosts;
mod line;
mod names;
mod notes;
mod parse;
mod ports;
mod rate;
mod source;
#[cfg(test)]
mod tests;
mod write;

use crate::{Error, Model, Result};
pub(crate) use cursor::hex;
pub use hosts::Hosts;
pub(crate) use hosts::CARD_PORTS;
pub(crate) use names::{find_node, guid_with_prefix, named_guid};
pub(crate) use rate::{PartialRate, Rate, Speed, Width};
use serde::{Deserialize, Serialize};
use std::{collections::VecDeque, fs::File, io::Read, path::Path};

pub(crate) const MELLANOX: u32 = 0x2c9;
pub(crate) const TAVOR_DEVICE: u16 = 0x5a44;
const MAX_NODE_PORTS: u8 = 254;

/// The type of a node; the value is NodeInfo's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Ca = 1,
    Switch = 2,
    Router = 3,
}

impl Kind {
    /// The start of the name that `ibnetdiscover` gives such a node.
    fn letter(self) -> char {
        match self {
            Self::Ca => 'H',
            Self::Switch => 'S',
            Self::Router => 'R',
        }
    }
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
    /// `None` unless a guest drives the node.
    pub model: Option<Model>,
    /// By port number. A switch uses only the first, and other nodes all but the first.
    pub addresses: Vec<Address>,
}

impl NodeSpec {
    pub fn new(kind: Kind, guid: u64, ports: u8, description: String) -> Self {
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
            model: None,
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

/// Nodes and cables, and the CAs that emulated HCAs are to replace.
///
/// It prints as `ibnetdiscover` would list it, with the HCAs in place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    pub(crate) nodes: Vec<NodeSpec>,
    pub(crate) links: Vec<LinkSpec>,
    pub(crate) hcas: Vec<hosts::Place>,
    /// How many links an SM on the first HCA cannot reach.
    links_out_of_reach: usize,
    notes: notes::Notes,
}

impl Topology {
    /// The most nodes in a fabric. A full subnet has 49,151 LIDs.
    pub const MAX_NODES: usize = 1 << 16;
    /// The most ports in a fabric, cabled or not.
    pub const MAX_PORTS: usize = 1 << 20;
    /// The most emulated HCAs in a fabric.
    pub const MAX_HCAS: usize = 8;
    /// The size of the largest file.
    pub const MAX_BYTES: u64 = 256 << 20;

    /// Reads a file of `ibnetdiscover` output.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let limit = Self::MAX_BYTES >> 20;
            let too_large = Error::new(format!("larger than the limit of {limit} MiB"));
            let file = File::open(path).map_err(Error::new)?;
            if file.metadata().map_err(Error::new)?.len() > Self::MAX_BYTES {
                return Err(too_large);
            }
            // A pipe has no length until it has been read.
            let mut file = file.take(Self::MAX_BYTES + 1);
            let topology = parse::parse(&mut file);
            (file.limit() > 0).then_some(topology).ok_or(too_large)?
        };
        read().map_err(|error| Error::at_path(path, error))
    }

    /// Parses `ibnetdiscover` output, and chooses two of its CAs for Tavors.
    pub fn parse(text: &str) -> Result<Self> {
        parse::parse(text.as_bytes())
    }

    /// How many nodes are of this kind.
    pub fn count(&self, kind: Kind) -> usize {
        self.nodes.iter().filter(|node| node.kind == kind).count()
    }

    /// How many cables there are.
    pub fn link_count(&self) -> usize {
        self.links.len()
    }

    /// The node GUID and description of each CA that an HCA replaces.
    pub fn replaced(&self) -> Vec<(u64, &str)> {
        let nodes = self.hcas.iter().map(|hca| &self.nodes[hca.end.node]);
        nodes.map(|node| (node.guid, &*node.description)).collect()
    }

    /// Whether an SM on the first HCA reaches every cable. Hosts with several ports may join separate subnets.
    pub fn is_one_subnet(&self) -> bool {
        self.links_out_of_reach == 0
    }

    /// What was skipped in the file or changed on the way from it, as sentences for the user.
    pub fn notes(&self) -> Vec<String> {
        [self.notes.sentences(), self.notes_on_hcas()].concat()
    }
}

/// A link as one of its nodes sees it.
#[derive(Clone, Copy)]
struct Cable {
    /// The index of the link.
    link: usize,
    port: u8,
    peer: End,
    rate: Rate,
}

/// Each node's cables, in port order.
fn cables(nodes: usize, links: &[LinkSpec]) -> Vec<Vec<Cable>> {
    let mut cables = vec![Vec::new(); nodes];
    for (link, &LinkSpec { ends: [a, b], rate }) in links.iter().enumerate() {
        for (end, peer) in [(a, b), (b, a)] {
            cables[end.node].push(Cable {
                link,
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

/// For each link, whether packets from the cable `start` reach it. Only switches pass them on.
fn subnet(nodes: &[NodeSpec], cables: &[Vec<Cable>], start: Cable) -> Vec<bool> {
    let mut reached = vec![false; cables.iter().map(Vec::len).sum::<usize>() / 2];
    let mut seen = vec![false; nodes.len()];
    let mut pending = vec![start];
    while let Some(Cable { link, peer, .. }) = pending.pop() {
        reached[link] = true;
        if nodes[peer.node].is_switch() && !std::mem::replace(&mut seen[peer.node], true) {
            pending.extend(&cables[peer.node]);
        }
    }
    reached
}
