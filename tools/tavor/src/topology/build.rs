// SPDX-License-Identifier: GPL-2.0

//! Turns the nodes and ports of a topology file into a fabric, and checks that they agree.

use super::cursor::{self, excerpt};
use super::line::{guid_in_name, NodeLine, PortLine, Preamble, RateWords};
use super::notes::{Notes, Topic};
use super::{cables, hops, End, LinkSpec, NodeSpec, Rate, Topology};
use crate::mad::{Block, PERMISSIVE_LID};
use crate::{Error, Result};
use std::collections::HashMap;

/// Nodes that a hand-written file gives no GUID are numbered from here.
///
/// They do not start with 0x02: `ib_srpt` listens on a node's GUID as its service ID, and the CM reserves that range.
const LOCAL_GUIDS: u64 = 0x0600_0000_0000_0000;

pub const LONG_DESCRIPTION: &str = "the description is longer than the 64 bytes that a node holds";

/// One end's account of a link.
struct Claim {
    line: usize,
    end: End,
    guid: Option<u64>,
    /// An index into [`Builder::names`].
    peer: usize,
    peer_port: u8,
    peer_guid: Option<u64>,
    rate: RateWords,
}

/// A name that a line has used, perhaps ahead of its node.
struct Name {
    excerpt: String,
    node: Option<usize>,
}

/// Where a node is in the file.
struct Place {
    line: usize,
    /// Its claims start here, and run to the next node's.
    first_claim: usize,
}

#[derive(Default)]
pub struct Builder {
    pub notes: Notes,
    nodes: Vec<NodeSpec>,
    places: Vec<Place>,
    names: Vec<Name>,
    by_name: HashMap<String, usize>,
    by_guid: HashMap<u64, usize>,
    ports: usize,
    claims: Vec<Claim>,
}

impl Builder {
    pub fn has_nodes(&self) -> bool {
        !self.nodes.is_empty()
    }

    fn name(&mut self, name: &str) -> cursor::Result<usize> {
        let index = *self.by_name.entry(name_key(name)).or_insert_with(|| {
            self.names.push(Name {
                excerpt: excerpt(name),
                node: None,
            });
            self.names.len() - 1
        });
        Topology::check_size(self.names.len(), 0).map(|()| index)
    }

    fn lid(&mut self, line: usize, (lid, lmc): (u16, u8)) -> (u16, u8) {
        if lid != PERMISSIVE_LID {
            return (lid, lmc);
        }
        let note = "the port has no LID yet, so it starts with LID 0";
        self.notes.at_line(line, Topic::NoLid, note);
        (0, lmc)
    }

    pub fn note_unknown(&mut self, line: usize, word: Option<&str>) {
        if let Some(word) = word.map(excerpt) {
            let note = format!("skipped {word}, which is no known width or speed");
            self.notes.at_line(line, Topic::SkippedWord, note);
        }
    }

    pub fn node(
        &mut self,
        line: usize,
        preamble: Preamble,
        text: &NodeLine<'_>,
    ) -> cursor::Result<()> {
        let index = self.nodes.len();
        self.ports += usize::from(text.ports);
        Topology::check_size(index + 1, self.ports)?;

        let guid = (preamble.guid.or_else(|| guid_in_name(text.name)))
            .unwrap_or(LOCAL_GUIDS + ((index as u64) << 8));
        let name = self.name(text.name)?;
        let twice =
            |what, other: usize| format!("{what} is already on line {}", self.places[other].line);
        if let Some(other) = self.names[name].node.replace(index) {
            return Err(twice(format!("node {}", excerpt(text.name)), other));
        }
        if let Some(other) = self.by_guid.insert(guid, index) {
            return Err(twice(format!("node GUID {guid:#x}"), other));
        }

        let description = text.description.unwrap_or(text.name);
        if description.len() > size_of::<Block>() {
            return Err(LONG_DESCRIPTION.into());
        }
        let mut node = NodeSpec::new(text.kind, guid, text.ports, description.into());
        node.vendor = preamble.vendor.unwrap_or(node.vendor);
        node.device = preamble.device.unwrap_or_default();
        node.system_guid = preamble.system_guid.unwrap_or(guid);
        if node.is_switch() {
            node.enhanced_port0 = text.enhanced_port0;
            let address = &mut node.addresses[0];
            address.guid = preamble.port_guid.unwrap_or(guid);
            (address.lid, address.lmc) = self.lid(line, text.lid);
        }
        self.nodes.push(node);
        self.places.push(Place {
            line,
            first_claim: self.claims.len(),
        });
        Ok(())
    }

    /// Adds a port to the last node, which must exist.
    pub fn port(&mut self, line: usize, text: &PortLine<'_>) -> cursor::Result<()> {
        let (node, port) = (self.nodes.len() - 1, text.port);
        let (end, last) = (End { node, port }, self.nodes[node].ports());
        if port > last {
            return Err(format!("port {port} is beyond the node's last, {last}"));
        }
        if let Some(other) = self.claim(end) {
            return Err(format!("port {port} is already on line {}", other.line));
        }
        if !self.nodes[node].is_switch() {
            let lid = self.lid(line, text.lid);
            let address = &mut self.nodes[node].addresses[usize::from(port)];
            address.guid = text.guid.unwrap_or(address.guid);
            (address.lid, address.lmc) = lid;
        }
        self.note_unknown(line, text.unknown);
        let peer = self.name(text.peer)?;
        self.claims.push(Claim {
            line,
            end,
            guid: text.guid,
            peer,
            peer_port: text.peer_port,
            peer_guid: text.peer_guid,
            rate: text.rate,
        });
        Ok(())
    }

    fn claim(&self, end: End) -> Option<&Claim> {
        self.claims[self.places[end.node].first_claim..]
            .iter()
            .take_while(|claim| claim.end.node == end.node)
            .find(|claim| claim.end == end)
    }

    /// `initiator` is the GUID of the node that made the file. `unterminated` is the last line, if no line end follows it.
    pub fn finish(
        mut self,
        initiator: Option<u64>,
        unterminated: Option<usize>,
    ) -> Result<Topology> {
        let mut notes = std::mem::take(&mut self.notes);
        let links = self.links(unterminated, &mut notes)?;
        self.check_reachable(&links)?;
        self.check_port_guids()?;
        drop(self.claims);
        let initiator = initiator.and_then(|guid| self.by_guid.get(&guid).copied());
        Topology::new(self.nodes, links, initiator, notes)
    }

    /// Pairs the claims up.
    fn links(&self, unterminated: Option<usize>, notes: &mut Notes) -> Result<Vec<LinkSpec>> {
        let mut links = Vec::with_capacity(self.claims.len() / 2);
        for claim in &self.claims {
            let other =
                (self.other_end(claim)).map_err(|message| Error::at_line(claim.line, message))?;
            if unterminated == Some(claim.line)
                && other
                    .rate
                    .active
                    .is_some_and(|rate| is_cut(claim.rate.active, rate))
            {
                return Err(Error::at_line(
                    claim.line,
                    "the file ends before this link's rate: is it cut short?",
                ));
            }
            if (claim.end.node, claim.line) < (other.end.node, other.line) {
                links.push(LinkSpec {
                    ends: [claim.end, other.end],
                    rate: rate(claim, other, notes),
                });
            }
        }
        Ok(links)
    }

    fn peer(&self, claim: &Claim) -> Option<End> {
        Some(End {
            node: self.names[claim.peer].node?,
            port: claim.peer_port,
        })
    }

    fn other_end(&self, claim: &Claim) -> cursor::Result<&Claim> {
        let name = &self.names[claim.peer].excerpt;
        let peer = (self.peer(claim))
            .ok_or_else(|| format!("node {name} is not in the file: is it cut short?"))?;
        let port = || format!("port {} of {name}", peer.port);
        let Some(other) = self.claim(peer) else {
            let line = self.places[peer.node].line;
            return Err(format!(
                "{} is not listed under line {line}: is the file cut short?",
                port()
            ));
        };
        let line = other.line;
        if peer == claim.end {
            return Err("a port is cabled to itself".into());
        }
        if self.peer(other) != Some(claim.end) {
            return Err(format!("line {line} cables {} to another port", port()));
        }
        if claim.peer_guid.zip(other.guid).is_some_and(|(a, b)| a != b) {
            return Err(format!("line {line} gives {} another GUID", port()));
        }
        Ok(other)
    }

    fn check_reachable(&self, links: &[LinkSpec]) -> Result<()> {
        let hops = hops(&cables(self.nodes.len(), links), 0);
        let Some(node) = hops.iter().position(Option::is_none) else {
            return Ok(());
        };
        let message = format!(
            "no cables lead from this node to the one on line {}: \
             the file holds separate subnets, and each needs a file of its own",
            self.places[0].line
        );
        Err(Error::at_line(self.places[node].line, message))
    }

    fn check_port_guids(&self) -> Result<()> {
        let switches = (self.nodes.iter().zip(&self.places))
            .filter(|(node, _)| node.is_switch())
            .map(|(node, place)| (node.addresses[0].guid, place.line));
        let others = self.claims.iter().filter_map(|Claim { line, end, .. }| {
            let node = &self.nodes[end.node];
            (!node.is_switch()).then(|| (node.addresses[usize::from(end.port)].guid, *line))
        });
        let mut seen = HashMap::new();
        for (guid, line) in switches.chain(others) {
            if let Some(other) = seen.insert(guid, line) {
                return Err(Error::at_line(
                    line,
                    format!("port GUID {guid:#x} is also on line {other}"),
                ));
            }
        }
        Ok(())
    }
}

/// Whether a line that names the rate `here` may be the start of one that names `whole`, as FDR is of FDR10.
fn is_cut(here: Option<Rate>, whole: Rate) -> bool {
    here.is_none_or(|here| here != whole && whole.to_string().starts_with(&here.to_string()))
}

/// The rate of a link: the one that an end names in full, or else the best that both offer.
///
/// The ends may name different rates, because a link can train again while `ibnetdiscover` runs.
fn rate(here: &Claim, there: &Claim, notes: &mut Notes) -> Rate {
    let [mine, theirs] = [(here.rate, there.rate), (there.rate, here.rate)].map(|(own, other)| {
        let other = (other.active).unwrap_or(other.offered.unwrap_or(Rate::default()));
        own.active.unwrap_or(own.offered.unwrap_or(other))
    });
    let rate = match (here.rate.active, there.rate.active) {
        (Some(rate), None) | (None, Some(rate)) => rate,
        _ => mine.lower(theirs),
    };
    if mine != theirs {
        let line = there.line;
        let note =
            format!("the link is {mine} here but {theirs} on line {line}, and runs at {rate}");
        notes.at_line(here.line, Topic::Rate, note);
    }
    if rate.shown() != rate {
        let shown = rate.shown();
        let note = format!("the {rate} link runs at {shown}");
        notes.at_line(here.line, Topic::Rate, note);
    }
    rate
}

/// A name without its letter case and its GUID's leading zeros.
fn name_key(name: &str) -> String {
    let name = name.to_lowercase();
    match guid_in_name(&name) {
        Some(guid) => format!("{}{guid:x}", &name[..2]),
        None => name,
    }
}
