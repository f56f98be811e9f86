// SPDX-License-Identifier: GPL-2.0

//! Checks that the demo and the tests share. Each runs a tool, and compares its output with the fabric.

mod capture;
mod log;
mod notices;
mod srp;
mod tables;
mod tools;
mod traps;

pub use capture::{dissect, Capture, MADCTL};
pub use log::explain_a_timeout;
pub use notices::{bystander, has_extensions, leave_and_return, Printer, SUBSCRIBER};
pub use srp::{wait_for_represses, Srp};
pub use tables::{forwarding_records, link_records, node_records, port_records, Table};
pub use tools::{discover, perfquery, ports, routes};
pub use traps::{forwarded_trap, watch_driver, DriverWatch, Forwarded, TRAP_NUMBER};

use harness::{ensure, Result};
use std::{collections::HashMap, fmt::Debug};
use tavor::{Kind, NodeView, PortId, PortView, Snapshot};

/// A node's ports that have a LID of their own: a switch's port 0, and the others' cabled ports.
pub fn end_ports(node: &NodeView) -> impl Iterator<Item = &PortView> {
    node.ports.iter().filter(|port| match node.kind {
        Kind::Switch => port.number == 0,
        _ => port.state > 1,
    })
}

/// The switches.
pub fn switches(fabric: &Snapshot) -> impl Iterator<Item = &NodeView> {
    fabric.nodes.iter().filter(|node| node.kind == Kind::Switch)
}

/// The LID and GUID under which a port is known. A switch's ports share those of its port 0.
fn address(node: &NodeView, port: &PortView) -> (u64, u64) {
    let owner = match node.kind {
        Kind::Switch => &node.ports[0],
        _ => port,
    };
    (owner.lid.into(), owner.guid)
}

/// LID, GUID and port number.
type End = (u64, u64, u64);

/// Every link that is up, once in each direction.
fn links(fabric: &Snapshot) -> Vec<[End; 2]> {
    let mut ends = HashMap::new();
    for node in &fabric.nodes {
        for port in &node.ports {
            let (lid, guid) = address(node, port);
            ends.insert((node.guid, port.number), (lid, guid, port.number.into()));
        }
    }
    let end = |id: PortId| ends[&(id.node, id.port)];
    let up = fabric.links.iter().filter(|link| link.up);
    up.map(|link| link.ends.map(end))
        .flat_map(|[a, b]| [[a, b], [b, a]])
        .collect()
}

/// Fails unless a tool reported the same items as the fabric has, in any order. Returns how many.
pub fn same<T: Ord + Debug>(what: &str, mut reported: Vec<T>, mut actual: Vec<T>) -> Result<usize> {
    reported.sort();
    actual.sort();
    let at = reported
        .iter()
        .zip(&actual)
        .take_while(|(a, b)| a == b)
        .count();
    ensure!(
        reported == actual,
        "{what}: {} reported and {} in the fabric; the first to differ are {:x?} and {:x?}",
        reported.len(),
        actual.len(),
        reported.get(at),
        actual.get(at),
    );
    ensure!(!actual.is_empty(), "{what}: there are none to compare");
    Ok(actual.len())
}
