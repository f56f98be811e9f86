// SPDX-License-Identifier: GPL-2.0

//! `madctl` beside OpenSM.

use crate::{
    checks::{self, Capture, MADCTL, TRAP_NUMBER},
    mad::SUBNET,
    Cluster,
};
use harness::{ensure, Result};
use tavor::Trap;

/// Tells whether our core is loaded. If not, fails unless `madctl` says so.
fn is_supported(c: &mut Cluster, words: &str) -> Result<bool> {
    let is_ours = c.on(0).stack().rust_core();
    if !is_ours {
        let message = c.on(0).run(&format!("{MADCTL} {words}"))?.stderr;
        ensure!(message.contains("needs the ib_core of"), "{message}");
    }
    Ok(is_ours)
}

pub fn tshark_decodes_a_bring_up_a_trap_and_a_table(c: &mut Cluster) -> Result<()> {
    if !is_supported(c, "monitor")? {
        return Ok(());
    }
    let capture = Capture::start(c)?;
    c.bring_up("")?;
    let trap = checks::forwarded_trap(c, 1, 0, 0)?;
    let table = checks::node_records(c, 1)?;
    let (file, captured, lost) = capture.finish(c)?;
    let (sm, other) = (c.lid(0).to_string(), c.lid(1).to_string());
    let [near, far] = [0, 1].map(|hca| format!("{}/1", c.device(hca)));
    c.stop_sm(0, "TERM")?;

    let packets = checks::dissect(
        &file,
        [
            "frame.interface_name",
            "frame.packet_flags_direction",
            "infiniband.lrh.slid",
            "infiniband.lrh.dlid",
            "infiniband.mad.method",
            "infiniband.mad.transactionid",
            "infiniband.nodeinfo.nodeguid",
            "infiniband.notice.trapnumberdeviceid",
            "infiniband.rmpp.rmpptype",
            "infiniband.rmpp.segmentnumber",
        ],
    )?;
    ensure!(
        (packets.len(), lost) == (captured, 0),
        "{} of {captured}, {lost} lost",
        packets.len()
    );
    // An empty field of the pattern matches anything.
    let expect = |pattern: [&str; 10]| {
        let fits = |packet: &[String; 10]| {
            (pattern.iter().zip(packet)).all(|(p, v)| p.is_empty() || p == v)
        };
        ensure!(
            packets.iter().any(fits),
            "no {pattern:?} in {}",
            file.display()
        );
        Ok(())
    };
    let (inbound, outbound) = ("0x00000001", "0x00000002");
    for node in c.emu.snapshot().nodes {
        let guid = format!("{:#018x}", node.guid);
        expect([&near, inbound, "", "", "0x81", "", &guid, "", "", ""])?;
    }
    let tid = format!("{:#018x}", trap.repress.tid().unwrap_or_default());
    let number = format!("{TRAP_NUMBER:#06x}");
    expect([
        &near, inbound, &other, &sm, "0x05", &tid, "", &number, "", "",
    ])?;
    if c.driver(1).host_sends_traps {
        expect([&far, inbound, "0", "", "0x05", &tid, "", &number, "", ""])?;
        expect([
            &far, outbound, &other, &sm, "0x05", &tid, "", &number, "", "",
        ])?;
    }
    expect([&near, outbound, &sm, &other, "0x07", &tid, "", "", "", ""])?;
    for segment in (1..=table.segments).map(|number| format!("{number:#010x}")) {
        expect([
            &near, outbound, &sm, &other, "0x92", "", "", "", "0x01", &segment,
        ])?;
        expect([
            &far, inbound, &sm, &other, "0x92", "", "", "", "0x01", &segment,
        ])?;
    }
    let last = format!("{:#010x}", table.segments);
    expect([
        &near, inbound, &other, &sm, "0x12", "", "", "", "0x02", &last,
    ])
}

pub fn watches_notices(c: &mut Cluster) -> Result<()> {
    // OpenSM passes this trap on, and starts no heavy sweep for it.
    const REPATH: u16 = 69;
    if !is_supported(c, "notice watch")? {
        return Ok(());
    }
    let device = c.device(1);
    let watch = format!("{MADCTL} notice watch --link {device} --trap {REPATH} --count 1");
    if !c.on(1).stack().rust_umad() {
        let message = c.on(1).run(&watch)?.stderr;
        ensure!(message.contains("needs the ib_umad of"), "{message}");
        return Ok(());
    }
    let watcher = c.on(1).spawn("watch", &format!("exec {watch}"))?;
    watcher.wait_for_log(&format!("link {device}/1 event subscribed"))?;
    let agents = c.on(1).sh(&format!("{MADCTL} agent show"))?;
    let listener =
        format!("comm madctl class sa version 2 role listener methods Report traps {REPATH}");
    ensure!(agents.contains(&listener), "{agents}");
    c.emu.raise_trap(
        1,
        Trap {
            class: SUBNET,
            number: REPATH,
            repeat: true,
        },
    )?;
    watcher.wait_for_log(&format!("link {device}/1 trap {REPATH} "))?;
    c.on(1).join(&watcher)
}

/// Each segment counts its 20 bytes of SA header. The first has the sum, and a middle one has 0.
pub fn f14_tshark_reads_the_payload_lengths_of_sa_messages(c: &mut Cluster) -> Result<()> {
    const TRANSFER: &str = "exec build/cargo/debug/transfer --sa";
    let (capture, lid) = (checks::Capture::start(c)?, c.lid(0));
    for len in [0, 1, 199, 200, 201, 400, 401] {
        let guest = c.on(0);
        let receiver = guest.spawn("receiver", &format!("{TRANSFER} {len}"))?;
        receiver.wait_for_log("listening")?;
        let sender = guest.spawn("sender", &format!("{TRANSFER} {len} {lid}"))?;
        receiver.wait_for_log("intact")?;
        guest.stop(&sender)?;
        guest.stop(&receiver)?;
    }
    let fields = [
        "infiniband.mad.classversion",
        "infiniband.rmpp.rmpptype",
        "infiniband.mad.transactionid",
        "infiniband.rmpp.segmentnumber",
        "infiniband.rmpp.payloadlength",
    ];
    let mut seen = std::collections::HashSet::new();
    let lengths: Vec<_> = (checks::dissect(&capture.finish(c)?.0, fields)?.into_iter())
        .filter(|packet| packet[..2] == ["0x01", "0x01"] && seen.insert(packet.clone()))
        .map(|[.., length]| length)
        .collect();
    let expected = [20, 21, 219, 220, 241, 21, 440, 220, 461, 0, 21].map(|n| format!("{n:#010x}"));
    ensure!(lengths == expected, "{lengths:?}");
    Ok(())
}
