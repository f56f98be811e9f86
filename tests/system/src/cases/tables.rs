// SPDX-License-Identifier: GPL-2.0

//! The SA's tables hold what the fabric has.

use crate::{
    checks::{self, end_ports, switches},
    dump::{number, records},
    Cluster,
};
use harness::{ensure, Result};
use tavor::Topology;

/// A fabric with enough ports for a PortInfoRecord table of over 1,000 segments.
pub fn large_fabric() -> Result<Topology> {
    Ok(Topology::fat_tree(48, 24, 6)?)
}

pub fn nodes_match_the_fabric(c: &mut Cluster) -> Result<()> {
    // On Tavor 0 the SA and its client share a port.
    for hca in 0..2 {
        let table = checks::node_records(c, hca)?;
        let segments = (table.entries * 112).div_ceil(200);
        ensure!(
            table.segments == segments,
            "{} segments, not {segments}",
            table.segments
        );
    }
    Ok(())
}

pub fn ports_match_the_fabric(c: &mut Cluster) -> Result<()> {
    checks::port_records(c, 1).map(drop)
}

pub fn links_match_the_fabric(c: &mut Cluster) -> Result<()> {
    checks::link_records(c, 1).map(drop)
}

pub fn forwarding_matches_the_fabric(c: &mut Cluster) -> Result<()> {
    checks::forwarding_records(c, 1).map(drop)
}

pub fn a_table_of_over_1000_segments_arrives_whole(c: &mut Cluster) -> Result<()> {
    let segments = checks::port_records(c, 1)?.segments;
    ensure!(segments > 1000, "only {segments} segments");
    Ok(())
}

pub fn every_other_table_has_its_records(c: &mut Cluster) -> Result<()> {
    let fabric = c.emu.snapshot();
    let ends = fabric.nodes.iter().flat_map(end_ports).count();
    let lid = c.lid(0);
    for (table, expected) in [
        ("PathRecord".to_owned(), ends * ends),
        ("SwitchInfoRecord".into(), switches(&fabric).count()),
        ("SMInfoRecord".into(), 1),
        (format!("GUIDInfoRecord {lid}"), 1),
        (format!("PKeyTableRecord {lid}"), 1),
        (format!("SL2VLTableRecord {lid}"), 1),
        (format!("VLArbitrationTableRecord {lid}"), 4),
        ("MCMemberRecord".into(), 1), // IPoIB's broadcast group
        ("ServiceRecord".into(), 0),
        ("InformInfoRecord".into(), 0),
        ("MFTRecord".into(), 0),
    ] {
        let text = c.diag(1, &format!("saquery --smkey 1 {table}"))?;
        let found = records(&text).len();
        ensure!(
            found == expected,
            "{table}: {found} records, not {expected}:\n{text}"
        );
    }
    let info = c.diag(1, "saquery ClassPortInfo")?;
    ensure!(
        number(&info, "Class version")? == 2,
        "not the SA's ClassPortInfo:\n{info}"
    );
    Ok(())
}
