// SPDX-License-Identifier: GPL-2.0

//! What the words of a command stand for.

use super::{AnyPorts, OnePort};
use crate::fabric::counters::{self, Slot};
use crate::fabric::{sma, Fabric};
use crate::mad::{class, CLASS_PORT_INFO, FIRST_MULTICAST_LID};
use crate::topology::{find_node, guid_with_prefix, hex, named_guid, End, PartialRate};
use crate::{Error, Result};

const CLASSES: [(&str, u8); 4] = [
    ("sm", class::SM),
    ("sa", class::ADMINISTRATION),
    ("perf", class::PERFORMANCE),
    ("cc", class::CONGESTION),
];

/// Each attribute's name, the class that the name implies, and its ID.
#[rustfmt::skip]
const ATTRIBUTES: [(&str, Option<u8>, u16); 13] = [
    ("ClassPortInfo", None, CLASS_PORT_INFO),
    ("NodeDescription", Some(class::SM), sma::NODE_DESCRIPTION),
    ("NodeInfo", Some(class::SM), sma::NODE_INFO),
    ("SwitchInfo", Some(class::SM), sma::SWITCH_INFO),
    ("GUIDInfo", Some(class::SM), sma::GUID_INFO),
    ("PortInfo", Some(class::SM), sma::PORT_INFO),
    ("PKeyTable", Some(class::SM), sma::PKEY_TABLE),
    ("SLtoVLMappingTable", Some(class::SM), sma::SL_TO_VL_TABLE),
    ("VLArbitrationTable", Some(class::SM), sma::VL_ARBITRATION_TABLE),
    ("LinearForwardingTable", Some(class::SM), sma::LINEAR_TABLE),
    ("MulticastForwardingTable", Some(class::SM), sma::MULTICAST_TABLE),
    ("PortCounters", Some(class::PERFORMANCE), counters::PORT_COUNTERS),
    ("PortCountersExtended", Some(class::PERFORMANCE), counters::PORT_COUNTERS_EXTENDED),
];

fn expected(what: impl std::fmt::Display) -> Error {
    Error::new(format!("expected {what}"))
}

/// A number in decimal or, after `0x`, in hexadecimal.
pub fn number<T: TryFrom<u64>>(word: &str) -> Result<T> {
    let number = word.parse().ok().or_else(|| guid_with_prefix(word));
    (number.and_then(|number| number.try_into().ok()))
        .ok_or_else(|| expected(format!("a number of up to {} bits", 8 * size_of::<T>())))
}

pub fn guid(word: &str) -> Result<u64> {
    hex(word).ok_or_else(|| expected("a GUID in hexadecimal"))
}

pub fn lid(word: &str) -> Result<u16> {
    (number(word).ok().filter(|lid| *lid < FIRST_MULTICAST_LID))
        .ok_or_else(|| expected(format!("a LID below {FIRST_MULTICAST_LID}")))
}

pub fn rate(word: &str) -> Result<PartialRate> {
    PartialRate::parse(word).ok_or_else(|| expected("a rate such as 4xEDR, 1x or QDR"))
}

/// Turns a percentage into a share of 1.
pub fn share(word: &str) -> Result<f64> {
    let percent = word.trim_end_matches('%').parse::<f64>().ok();
    let percent = percent.filter(|percent| (0.0..=100.0).contains(percent));
    Ok(percent.ok_or_else(|| expected("a percentage from 0 to 100"))? / 100.0)
}

pub fn per_second(word: &str) -> Result<f64> {
    let rate = word.parse::<f64>().ok();
    (rate.filter(|rate| rate.is_finite() && *rate > 0.0))
        .ok_or_else(|| expected("a number above 0"))
}

pub fn class(word: &str) -> Result<u8> {
    let known = (CLASSES.iter()).find(|known| known.0.eq_ignore_ascii_case(word));
    let class = known.map(|known| known.1).or(number(word).ok());
    let class = class.ok_or_else(|| expected("sm, sa, perf, cc or a number"))?;
    Ok(if class::is_sm(class) {
        class::SM
    } else {
        class
    })
}

pub fn attribute(word: &str) -> Result<(Option<u8>, u16)> {
    match (ATTRIBUTES.iter()).find(|known| known.0.eq_ignore_ascii_case(word)) {
        Some(&(_, class, id)) => Ok((class, id)),
        None => number(word).map(|id| (None, id)).map_err(|_| {
            let names = ATTRIBUTES.map(|known| known.0).join(", ");
            expected(format!("a number, or one of {names}"))
        }),
    }
}

pub fn counter(word: &str) -> Result<Slot> {
    let known = counters::names().find(|known| known.0.eq_ignore_ascii_case(word));
    (known.map(|known| known.1))
        .ok_or_else(|| expected("a name that \"tavor counter list\" prints"))
}

impl Fabric {
    /// The one node with this name.
    pub(super) fn node_named(&self, name: &str) -> Result<usize> {
        let (guid, lid) = (named_guid(name), lid_in_name(name));
        let hca = name.strip_prefix("hca").and_then(|hca| hca.parse().ok());
        let has_address = |index: usize| {
            let node = &self.nodes[index];
            hca.is_some() && node.tavor == hca
                || node.agents().any(|(_, port)| {
                    port.link.is_some() && Some(port.guid) == guid
                        || lid.is_some_and(|lid| port.has_lid(lid))
                })
        };
        let nodes = self.present().map(|(index, node)| (index, &node.spec));
        find_node(name, &Vec::from_iter(nodes), has_address)?.ok_or_else(|| {
            Error::new(format!(
                "there is no node {name:?}: \"tavor show\" lists them"
            ))
        })
    }

    pub(super) fn port_of(&self, node: usize, port: u8) -> Result<End> {
        let numbers = self.nodes[node].port_numbers();
        if numbers.contains(&port) {
            return Ok(End { node, port });
        }
        let (name, last) = (&self.nodes[node].spec.description, numbers.end());
        Err(Error::new(format!(
            "{name:?} has no port {port}: its ports are {} to {last}",
            numbers.start()
        )))
    }

    pub(super) fn port_named(&self, at: &OnePort) -> Result<End> {
        self.port_of(self.node_named(&at.node)?, at.port)
    }

    /// The port that holds a node's address: the one with the LID in the name, or else the first with a cable.
    pub(super) fn agent_named(&self, name: &str, port: Option<u8>) -> Result<End> {
        let (node, lid) = (self.node_named(name)?, lid_in_name(name));
        let best = self.nodes[node].agents().min_by_key(|(_, port)| {
            (
                !lid.is_some_and(|lid| port.has_lid(lid)),
                port.link.is_none(),
            )
        });
        let port = port.or(best.map(|best| best.0)).unwrap_or_default();
        Ok(self.agent(self.port_of(node, port)?))
    }

    /// The named port, which must have a cable, or all the node's ports that have one.
    pub(super) fn cabled_ports(&self, at: &AnyPorts) -> Result<Vec<End>> {
        let node = self.node_named(&at.node)?;
        match at.port {
            Some(port) => Ok(vec![self.cabled(self.port_of(node, port)?)?]),
            None => Ok(self.cabled_ends(node)),
        }
    }

    pub(super) fn cabled(&self, end: End) -> Result<End> {
        (self.port(end).link.map(|_| end))
            .ok_or_else(|| Error::new(format!("{} has no cable", self.label(end))))
    }

    /// A port as messages name it.
    pub(super) fn label(&self, end: End) -> String {
        let name = &self.nodes[end.node].spec.description;
        format!("{name:?} port {}", end.port)
    }
}

pub fn lid_in_name(name: &str) -> Option<u16> {
    lid(name.strip_prefix("lid:")?).ok()
}
