// SPDX-License-Identifier: GPL-2.0

//! Turns the lines of a topology file into nodes and links, and checks that they agree.

use super::line::{self, excerpt, Line, NodeLine, PortLine, Preamble};
use super::{cables, hops, End, LinkSpec, NodeSpec, Topology};
use crate::{mad::Block, Error, Result};
use std::collections::HashMap;

/// Nodes that a hand-written file gives no GUID are numbered from here.
const LOCAL_GUIDS: u64 = 0x0200_0000_0000_0000;

/// One end's account of a link.
struct Claim<'a> {
    line: usize,
    end: End,
    text: PortLine<'a>,
}

#[derive(Default)]
struct Parser<'a> {
    nodes: Vec<NodeSpec>,
    node_lines: Vec<usize>,
    by_name: HashMap<String, usize>,
    by_guid: HashMap<u64, usize>,
    ports: usize,
    claims: Vec<Claim<'a>>,
    by_end: HashMap<End, usize>,
    initiator: Option<u64>,
    preamble: Preamble,
    /// The first setting that no node has taken yet.
    preamble_line: Option<usize>,
}

pub fn parse(text: &str) -> Result<Topology> {
    let mut parser = Parser::default();
    let lines = text.trim_start_matches('\u{feff}').lines();
    let mut last = 0;
    for (number, text) in (1..).zip(lines.flat_map(|line| line.split('\r'))) {
        parser
            .line(number, text)
            .map_err(|message| Error::at_line(number, message))?;
        last = number;
    }
    if let Some(line) = parser.preamble_line {
        return Err(Error::at_line(
            line,
            "no node follows this setting: is the file cut short?",
        ));
    }
    if parser.nodes.is_empty() {
        return Err(Error::new("no nodes: expected the output of ibnetdiscover"));
    }
    let links = parser.links((!text.ends_with(['\n', '\r'])).then_some(last))?;
    parser.check_reachable(&links)?;
    parser.check_port_guids()?;
    let initiator = parser
        .initiator
        .and_then(|guid| parser.by_guid.get(&guid).copied());
    Topology::with_tavors(parser.nodes, links, initiator)
}

impl<'a> Parser<'a> {
    fn line(&mut self, number: usize, text: &'a str) -> std::result::Result<(), String> {
        match line::parse(text, &mut self.preamble)? {
            Line::Nothing => {}
            Line::Initiator(guid) => self.initiator = Some(guid),
            Line::Setting => self.preamble_line = self.preamble_line.or(Some(number)),
            Line::Node(node) => self.node(number, &node)?,
            Line::Port(port) => self.port(number, port)?,
        }
        Ok(())
    }

    fn node(&mut self, number: usize, text: &NodeLine<'_>) -> std::result::Result<(), String> {
        let index = self.nodes.len();
        self.ports += usize::from(text.ports);
        Topology::check_size(index + 1, self.ports)?;

        let preamble = std::mem::take(&mut self.preamble);
        self.preamble_line = None;
        let guid = (preamble.guid.or_else(|| guid_in_name(text.name)))
            .unwrap_or(LOCAL_GUIDS + ((index as u64) << 8));
        let twice =
            |what, other: usize| format!("{what} is already on line {}", self.node_lines[other]);
        if let Some(other) = self.by_name.insert(name_key(text.name), index) {
            return Err(twice(format!("node {}", excerpt(text.name)), other));
        }
        if let Some(other) = self.by_guid.insert(guid, index) {
            return Err(twice(format!("node GUID {guid:#x}"), other));
        }

        let description = text.description.unwrap_or(text.name);
        if description.len() > size_of::<Block>() {
            return Err("the description is longer than the 64 bytes that a node holds".into());
        }
        let mut node = NodeSpec::new(text.kind, guid, text.ports, description.into());
        node.vendor = preamble.vendor.unwrap_or(node.vendor);
        node.device = preamble.device.unwrap_or_default();
        node.system_guid = preamble.system_guid.unwrap_or(guid);
        if node.is_switch() {
            node.enhanced_port0 = text.enhanced_port0;
            let address = &mut node.addresses[0];
            address.guid = preamble.port_guid.unwrap_or(guid);
            (address.lid, address.lmc) = text.lid;
        }
        self.nodes.push(node);
        self.node_lines.push(number);
        Ok(())
    }

    fn port(&mut self, line: usize, text: PortLine<'a>) -> std::result::Result<(), String> {
        let (count, port) = (self.nodes.len(), text.port);
        let node = self
            .nodes
            .last_mut()
            .filter(|_| self.preamble_line.is_none());
        let node = node.ok_or("a port with no Switch, Ca or Rt line above it")?;
        if port > node.ports() {
            return Err(format!(
                "port {port} is beyond the node's last, {}",
                node.ports()
            ));
        }
        if !node.is_switch() {
            let address = &mut node.addresses[usize::from(port)];
            address.guid = text.guid.unwrap_or(address.guid);
            (address.lid, address.lmc) = text.lid;
        }
        let end = End {
            node: count - 1,
            port,
        };
        if let Some(other) = self.by_end.insert(end, self.claims.len()) {
            return Err(format!(
                "port {port} is already on line {}",
                self.claims[other].line
            ));
        }
        self.claims.push(Claim { line, end, text });
        Ok(())
    }

    /// Pairs the claims up. `unterminated` is the last line, if no line end follows it.
    fn links(&self, unterminated: Option<usize>) -> Result<Vec<LinkSpec>> {
        let mut links = Vec::new();
        for claim in &self.claims {
            let other = self
                .other_end(claim)
                .map_err(|message| Error::at_line(claim.line, message))?;
            if unterminated == Some(claim.line)
                && claim.text.rate.is_none()
                && other.text.rate.is_some()
            {
                return Err(Error::at_line(
                    claim.line,
                    "the file ends before this link's rate: is it cut short?",
                ));
            }
            if claim.line < other.line {
                let rate = claim.text.rate.or(other.text.rate).unwrap_or_default();
                links.push(LinkSpec {
                    ends: [claim.end, other.end],
                    rate,
                });
            }
        }
        Ok(links)
    }

    fn peer(&self, claim: &Claim<'_>) -> Option<End> {
        let node = *self.by_name.get(&name_key(claim.text.peer))?;
        Some(End {
            node,
            port: claim.text.peer_port,
        })
    }

    fn other_end(&self, claim: &Claim<'_>) -> std::result::Result<&Claim<'a>, String> {
        let name = || excerpt(claim.text.peer);
        let peer = self
            .peer(claim)
            .ok_or_else(|| format!("node {} is not in the file: is it cut short?", name()))?;
        let port = || format!("port {} of {}", peer.port, name());
        let Some(other) = self.by_end.get(&peer).map(|&index| &self.claims[index]) else {
            let line = self.node_lines[peer.node];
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
        if claim
            .text
            .peer_guid
            .zip(other.text.guid)
            .is_some_and(|(a, b)| a != b)
        {
            return Err(format!("line {line} gives {} another GUID", port()));
        }
        match claim.text.rate.zip(other.text.rate) {
            Some((here, there)) if here != there => Err(format!(
                "the link is {here} here but {there} on line {line}"
            )),
            _ => Ok(other),
        }
    }

    fn check_reachable(&self, links: &[LinkSpec]) -> Result<()> {
        let hops = hops(&cables(self.nodes.len(), links), 0);
        hops.iter()
            .position(Option::is_none)
            .map_or(Ok(()), |node| {
                let message = format!(
                    "no cables lead from this node to the one on line {}",
                    self.node_lines[0]
                );
                Err(Error::at_line(self.node_lines[node], message))
            })
    }

    fn check_port_guids(&self) -> Result<()> {
        let switches = (self.nodes.iter().zip(&self.node_lines))
            .filter(|(node, _)| node.is_switch())
            .map(|(node, &line)| (node.addresses[0].guid, line));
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

/// The GUID in a name such as `S-0002c90200000001`.
fn guid_in_name(name: &str) -> Option<u64> {
    line::hex(
        name.strip_prefix(['S', 'H', 'R', 's', 'h', 'r'])?
            .strip_prefix('-')?,
    )
}

/// A name without its letter case and its GUID's leading zeros.
fn name_key(name: &str) -> String {
    let name = name.to_lowercase();
    guid_in_name(&name).map_or(name.clone(), |guid| format!("{}{guid:x}", &name[..2]))
}
