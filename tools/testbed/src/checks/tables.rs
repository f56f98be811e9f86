// SPDX-License-Identifier: GPL-2.0

//! The SA's tables.

use super::{address, end_ports, links, same, switches};
use crate::{
    dump::{field, number, parse, records},
    mad::{RMPP_DATA, SA},
    Cluster,
};
use harness::{Context, Result};
use std::{collections::BTreeSet, fs};
use tavor::Kind;

/// A table that matched the fabric.
pub struct Table {
    /// What `saquery` printed.
    pub text: String,
    /// The number of entries compared.
    pub entries: usize,
    /// The number of different RMPP segments that crossed the wire.
    pub segments: usize,
}

/// Fetches a table to an HCA, and has `compare` check it and count its entries.
fn fetch(
    c: &mut Cluster,
    hca: usize,
    name: &str,
    compare: impl FnOnce(&Cluster, &[&str]) -> Result<usize>,
) -> Result<Table> {
    c.emu.start_recording();
    // A table can run to megabytes, which cross to the host fastest as one file.
    let query = format!("saquery {name} >/tmp/table; cp /tmp/table /out/{name}.txt");
    c.diag(hca, &query)?;
    let to = Some(c.emu.tavor(hca));
    let segments: BTreeSet<_> = (c.emu.stop_recording().iter())
        .filter(|r| r.to == to && r.class() == Some(SA) && r.rmpp_type() == Some(RMPP_DATA))
        .map(|record| record.bytes[28..32].to_vec())
        .collect();
    let bytes = fs::read(c.on(hca).logs().join(format!("{name}.txt")))?;
    let text = String::from_utf8_lossy(&bytes).into_owned();
    Ok(Table {
        entries: compare(c, &records(&text))?,
        segments: segments.len(),
        text,
    })
}

/// The diagnostics show only printable ASCII of a description, and at most 63 bytes.
fn shown(description: &str) -> String {
    let printable = |byte: u8| {
        if byte.is_ascii_graphic() {
            byte.into()
        } else {
            ' '
        }
    };
    let text: String = description.bytes().take(63).map(printable).collect();
    text.trim_start_matches('.').trim().into()
}

/// Each end port's LID, GUIDs and description.
pub fn node_records(c: &mut Cluster, hca: usize) -> Result<Table> {
    fetch(c, hca, "NodeRecord", |c, records| {
        let read = |record: &&str| {
            let numbers = ["lid", "node_guid", "port_guid", "sys_guid"];
            let numbers: Result<Vec<_>> = numbers.iter().map(|name| number(record, name)).collect();
            Ok((numbers?, shown(field(record, "NodeDescription")?)))
        };
        let mut actual = Vec::new();
        for node in &c.emu.snapshot().nodes {
            actual.extend(end_ports(node).map(|port| {
                let numbers = vec![port.lid.into(), node.guid, port.guid, node.system_guid];
                (numbers, shown(&node.description))
            }));
        }
        let reported = records.iter().map(read).collect::<Result<_>>()?;
        same("NodeRecords", reported, actual)
    })
}

/// Each port's LID, number, and whether its link is down.
pub fn port_records(c: &mut Cluster, hca: usize) -> Result<Table> {
    fetch(c, hca, "PortInfoRecord", |c, records| {
        let read = |record: &&str| {
            let down = field(record, "LinkState")? == "Down";
            Ok((
                number(record, "EndPortLid")?,
                number(record, "PortNum")?,
                down,
            ))
        };
        let mut actual = Vec::new();
        for node in &c.emu.snapshot().nodes {
            for port in &node.ports {
                let down = port.state == 1;
                if node.kind == Kind::Switch || !down {
                    actual.push((address(node, port).0, port.number.into(), down));
                }
            }
        }
        let reported = records.iter().map(read).collect::<Result<_>>()?;
        same("PortInfoRecords", reported, actual)
    })
}

/// Each link, in both directions.
pub fn link_records(c: &mut Cluster, hca: usize) -> Result<Table> {
    fetch(c, hca, "LinkRecord", |c, records| {
        let read = |record: &&str| {
            let names = ["FromLID", "FromPort", "ToLID", "ToPort"];
            names.iter().map(|name| number(record, name)).collect()
        };
        let actual = links(&c.emu.snapshot()).into_iter();
        let actual = actual.map(|[a, b]| vec![a.0, a.2, b.0, b.2]).collect();
        let reported = records.iter().map(read).collect::<Result<_>>()?;
        same("LinkRecords", reported, actual)
    })
}

/// Each switch's port for each LID.
pub fn forwarding_records(c: &mut Cluster, hca: usize) -> Result<Table> {
    fetch(c, hca, "LFTRecord", |c, records| {
        let mut reported = Vec::new();
        for record in records {
            let switch = number(record, "LID")?;
            let (_, rows) = record.split_once("Port Number").context("no rows")?;
            let cells: Vec<_> = rows.split_whitespace().map(parse).collect::<Result<_>>()?;
            let routed = cells.chunks_exact(2).filter(|row| row[1] != 255);
            reported.extend(routed.map(|row| (switch, row[0], row[1])));
        }
        let mut actual = Vec::new();
        for switch in switches(&c.emu.snapshot()) {
            let routed = (0..)
                .zip(&switch.forwarding)
                .filter(|(_, &port)| port != 255);
            actual
                .extend(routed.map(|(lid, &port)| (switch.ports[0].lid.into(), lid, port.into())));
        }
        same("forwarding entries", reported, actual)
    })
}
