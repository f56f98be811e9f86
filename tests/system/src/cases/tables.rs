// SPDX-License-Identifier: GPL-2.0

//! The SA's tables hold what the fabric has.

use crate::{
    checks::{self, end_ports, switches},
    dump::{number, records},
    mad::{recorded_as, Mad, GET_RESP, SA, SET},
    Cluster,
};
use harness::{ensure, quote, wait_for, Context, Result};
use tavor::{PortView, Topology};

/// A fabric with enough ports for a PortInfoRecord table of over 1,000 segments.
pub fn large_fabric() -> Result<Topology> {
    Ok(Topology::fat_tree(48, 24, 6)?)
}

pub fn nodes_match_the_fabric(c: &mut Cluster) -> Result<()> {
    // On HCA 0 the SA and its client share a port.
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
    // A record holds 32 P_Keys.
    let pkeys = format!("ls /sys/class/infiniband/{}/ports/1/pkeys", c.device(0));
    let pkey_blocks = c.on(0).sh(&pkeys)?.lines().count().div_ceil(32);
    for (table, expected) in [
        ("PathRecord".to_owned(), ends * ends),
        ("SwitchInfoRecord".into(), switches(&fabric).count()),
        ("SMInfoRecord".into(), 1),
        (format!("GUIDInfoRecord {lid}"), 1),
        (format!("--smkey 1 PKeyTableRecord {lid}"), pkey_blocks),
        (format!("SL2VLTableRecord {lid}"), 1),
        (format!("VLArbitrationTableRecord {lid}"), 4),
        ("MCMemberRecord".into(), 1), // IPoIB's broadcast group
    ] {
        let text = c.diag(1, &format!("saquery {table}"))?;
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

/// Has a passive node's port send the SA a Set, and waits for it to be accepted.
fn set(c: &Cluster, from: &PortView, attribute: u16, mask: u64, record: &[&[u8]]) -> Result<()> {
    let request = Mad::new(SA, SET, attribute)
        .with(2, &[2])
        .with(48, &mask.to_be_bytes())
        .with(56, &record.concat());
    request.inject(c, 0, 1, from.lid)?;
    let answer = wait_for("the SA's answer", || {
        Ok(recorded_as(c, request.tid, GET_RESP).pop())
    })?;
    let status = &answer.bytes[4..6];
    ensure!(
        status == [0, 0],
        "Set({attribute:#x}) got status {status:x?}"
    );
    Ok(())
}

/// These tables are empty until a node registers, subscribes or joins.
pub fn services_subscriptions_and_groups_are_listed(c: &mut Cluster) -> Result<()> {
    const BROADCAST: u128 = 0xff12_401b_ffff_0000_0000_0000_ffff_ffff;
    let fabric = c.emu.snapshot();
    let mut passive = (fabric.nodes.iter()).filter(|n| n.tavor.is_none() && n.ports.len() == 1);
    let first = passive.next().context("no passive node")?.ports[0];
    let last = passive.last().context("one passive node")?.ports[0];
    let gid = |port: &PortView| ((0xfe80 << 112) | u128::from(port.guid)).to_be_bytes();

    c.emu.start_recording();
    let (p_key_and_lease, key) = ([0xff, 0xff, 0, 0, 0xff, 0xff, 0xff, 0xff], [0; 16]);
    let service = [
        b"an id 64",
        &gid(&first)[..],
        &p_key_and_lease,
        &key,
        b"listed",
    ];
    set(c, &first, 0x31, 0x57, &service)?;
    // Any issuer, generic, subscribe, any type, trap 131, QP1, any producer.
    let trap_131 = [
        0xff, 0xff, 0, 0, 0, 0, 1, 1, 0xff, 0xff, 0, 131, 0, 0, 1, 18, 0, 0xff, 0xff, 0xff,
    ];
    set(c, &first, 0x03, 0, &[&[0; 16], &trap_131])?;
    for port in [&first, &last] {
        let full_member = [&BROADCAST.to_be_bytes()[..], &gid(port), &[0; 16], &[1]];
        set(c, port, 0x38, 0x1_0003, &full_member)?;
    }

    for (table, pattern) in [
        ("ServiceRecord", r"ServiceName\.*listed"),
        ("InformInfoRecord", r"trap_num\.*131"),
        ("MFTRecord", r"0xc000\s*0x0*[1-9a-f]"),
    ] {
        let query = c.diag_command(1, &format!("saquery --smkey 1 {table}"));
        let script = format!("{query} >/tmp/table; grep -i {} /tmp/table", quote(pattern));
        c.on(1).wait_until(&script)?;
    }
    Ok(())
}
