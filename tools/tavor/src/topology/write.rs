// SPDX-License-Identifier: GPL-2.0

//! Prints a topology in the format of `ibnetdiscover`.

use super::{cables, Cable, End, Kind, NodeSpec, Topology};
use std::fmt::{self, Formatter};

/// The word that starts a node's line, and the setting for its GUID.
fn words(node: &NodeSpec) -> (&'static str, &'static str) {
    match node.kind {
        Kind::Ca => ("Ca", "caguid"),
        Kind::Switch => ("Switch", "switchguid"),
        Kind::Router => ("Rt", "rtguid"),
    }
}

fn name(node: &NodeSpec) -> String {
    format!("\"{}-{:016x}\"", node.kind.letter(), node.guid)
}

fn description(node: &NodeSpec) -> String {
    format!("\"{}\"", node.description.replace(char::is_control, " "))
}

impl Topology {
    fn write_node(f: &mut Formatter<'_>, node: &NodeSpec) -> fmt::Result {
        let ((keyword, setting), own) = (words(node), node.addresses[0]);
        writeln!(f, "\nvendid={:#x}\ndevid={:#x}", node.vendor, node.device)?;
        write!(
            f,
            "sysimgguid={:#x}\n{setting}={:#x}",
            node.system_guid, node.guid
        )?;
        if node.is_switch() {
            write!(f, "({:x})", own.guid)?;
        }
        write!(
            f,
            "\n{keyword}\t{} {}\t\t# {}",
            node.ports(),
            name(node),
            description(node)
        )?;
        if node.is_switch() {
            let port0 = if node.enhanced_port0 {
                "enhanced"
            } else {
                "base"
            };
            write!(f, " {port0} port 0 lid {} lmc {}", own.lid, own.lmc)?;
        }
        writeln!(f)
    }

    fn port_text(&self, end: End) -> String {
        let node = &self.nodes[end.node];
        if node.is_switch() {
            return format!("[{}]", end.port);
        }
        format!(
            "[{}]({:x})",
            end.port,
            node.addresses[usize::from(end.port)].guid
        )
    }

    fn write_cable(&self, f: &mut Formatter<'_>, node: usize, cable: &Cable) -> fmt::Result {
        let (own, peer) = (&self.nodes[node], &self.nodes[cable.peer.node]);
        let port = self.port_text(End {
            node,
            port: cable.port,
        });
        write!(
            f,
            "{port}\t{}{}\t\t# ",
            name(peer),
            self.port_text(cable.peer)
        )?;
        if !own.is_switch() {
            let address = own.addresses[usize::from(cable.port)];
            write!(f, "lid {} lmc {} ", address.lid, address.lmc)?;
        }
        let address = peer.addresses[if peer.is_switch() {
            0
        } else {
            cable.peer.port.into()
        }];
        writeln!(
            f,
            "{} lid {} {}",
            description(peer),
            address.lid,
            cable.rate
        )
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let built = self.built();
        let first = &built.nodes[built.hcas[0].end.node];
        writeln!(
            f,
            "# Initiated from node {:016x} port {:016x}",
            first.guid, first.addresses[1].guid
        )?;
        for (index, cables) in cables(built.nodes.len(), &built.links).iter().enumerate() {
            Self::write_node(f, &built.nodes[index])?;
            cables
                .iter()
                .try_for_each(|cable| built.write_cable(f, index, cable))?;
        }
        Ok(())
    }
}
