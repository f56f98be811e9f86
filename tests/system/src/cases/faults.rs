// SPDX-License-Identifier: GPL-2.0

//! Each fault of the emulated fabric, and the stock tool that is meant to find it.

use crate::{dump::number, Cluster};
use harness::{ensure, wait_for, Context, Result};
use tavor::{NodeView, Topology};

/// Two leaves, one an InfiniScale III. HCA 1 has two ports, and the other hosts are also on a second subnet.
pub fn test_bed() -> Result<Topology> {
    Ok(Topology::parse(
        r#"Switch 8 "leaf-a"
        [1] "left"[1]
        [2] "store-1"[1] 4xEDR
        [3] "gateway"[1]
        [7] "leaf-b"[7] 4xEDR
        [8] "leaf-b"[8] 4xEDR
        devid=0xb924
        Switch 8 "leaf-b"
        [1] "right"[1]
        [2] "store-2"[1] 4xEDR
        [3] "right"[2]
        [7] "leaf-a"[7]
        [8] "leaf-a"[8]
        Switch 3 "plane-2"
        [3] "left"[2]
        [1] "store-1"[2]
        [2] "store-2"[2]
        Rt 1 "gateway"
        [1] "leaf-a"[3]
        Ca 2 "left"
        [1] "leaf-a"[1]
        [2] "plane-2"[3]
        Ca 2 "right"
        [1] "leaf-b"[1]
        [2] "leaf-b"[3]
        Ca 2 "store-1"
        [1] "leaf-a"[2]
        [2] "plane-2"[1]
        Ca 2 "store-2"
        [1] "leaf-b"[2]
        [2] "plane-2"[2]"#,
    )?)
}

pub fn node(c: &Cluster, name: &str) -> Result<NodeView> {
    let mut nodes = c.emu.snapshot().nodes.into_iter();
    (nodes.find(|node| node.description == name)).with_context(|| format!("no node {name}"))
}

pub fn lid(c: &Cluster, name: &str) -> Result<u16> {
    Ok(node(c, name)?.ports[0].lid)
}

/// Runs a diagnostic, whatever its exit status, and fails unless one line of its output has all these parts.
pub fn expect_line(c: &mut Cluster, command: &str, parts: &[&str]) -> Result<()> {
    let command = c.diag_command(1, command);
    let text = c.on(1).run(&format!("{command} 2>&1"))?.stdout;
    let found = (text.lines()).any(|line| parts.iter().all(|part| line.contains(part)));
    ensure!(found, "`{command}` has no line with {parts:?}:\n{text}");
    Ok(())
}

/// Whether a node answers a query of `smpquery` within a fifth of a second.
fn answers_soon(c: &mut Cluster, query: &str) -> Result<bool> {
    let command = format!("smpquery -C {} -t 200 {query}", c.device(1));
    Ok(c.on(1).run(&command)?.success())
}

/// Makes OpenSM read its settings again, and look at the whole subnet.
fn sweep(c: &mut Cluster) -> Result<()> {
    let pid = c.sm(0)?.pid;
    c.on(0).sh(&format!("kill -HUP {pid}")).map(drop)
}

/// Does something, and waits for OpenSM to log this text after it.
fn logged(c: &mut Cluster, text: &str, act: impl FnOnce(&mut Cluster) -> Result<()>) -> Result<()> {
    let before = c.sm(0)?.log()?.matches(text).count();
    act(c)?;
    wait_for(&format!("OpenSM to log {text:?}"), || {
        Ok((c.sm(0)?.log()?.matches(text).count() > before).then_some(()))
    })
}

/// Ends the faults, and waits until the subnet is whole.
fn repair(c: &mut Cluster) -> Result<()> {
    c.emu.command("fault clear")?;
    logged(c, "SUBNET UP", sweep)?;
    c.wait_for_master(0)
}

pub fn ibqueryerrors_finds_a_counter_that_was_set(c: &mut Cluster) -> Result<()> {
    c.emu
        .command("counter set leaf-a 7 SymbolErrorCounter 1234")?;
    let parts = ["port 7:", "[SymbolErrorCounter == 1234"];
    expect_line(c, "ibqueryerrors --clear-errors", &parts)?;
    let text = c.diag(1, &format!("perfquery {} 7", lid(c, "leaf-a")?))?;
    ensure!(number(&text, "SymbolErrorCounter")? == 0, "{text}");
    Ok(())
}

pub fn perfquery_sees_a_counter_rise(c: &mut Cluster) -> Result<()> {
    let query = format!("perfquery {} 1", lid(c, "store-1")?);
    let read = |c: &mut Cluster| number(&c.diag(1, &query)?, "PortXmitWait");
    let fault = c.emu.command("counter rise store-1 1 PortXmitWait 1000")?;
    let first = read(c)?;
    wait_for("a rise", || Ok((read(c)? > first).then_some(())))?;
    c.emu.command("fault clear")?;
    let (shown, added) = (read(c)?, c.emu.fault_hits(fault.trim().parse()?)?);
    ensure!(shown == u64::from(added), "it shows {shown} of {added}");
    Ok(())
}

pub fn iblinkinfo_finds_a_slow_link(c: &mut Cluster) -> Result<()> {
    c.emu.command("link slow leaf-a 8 1xFDR")?;
    let parts = ["1X", "14.0625 Gbps", "Could be 4X", "Could be 25.78125"];
    expect_line(c, "iblinkinfo", &parts)?;
    repair(c)
}

pub fn opensm_and_ibqueryerrors_see_a_link_flap(c: &mut Cluster) -> Result<()> {
    logged(c, "num:128", |c| {
        let flap = "link flap store-2 1 --down-ms 200 --up-ms 200 --times 3";
        Ok(c.emu.command(flap).map(drop)?)
    })?;
    wait_for("the last flap", || {
        Ok(c.emu.command("fault list")?.is_empty().then_some(()))
    })?;
    repair(c)?;
    expect_line(c, "ibqueryerrors", &["port 2: [LinkDownedCounter == 3"])
}

pub fn ibping_and_ibqueryerrors_see_lost_packets(c: &mut Cluster) -> Result<()> {
    let fault = c.emu.command("link lose store-1 1 50")?.trim().parse()?;
    let (device, target) = (c.device(1), lid(c, "store-1")?);
    let text = (c.on(1)).sh(&format!("ibping -C {device} -t 100 -f -c 20 {target}"))?;
    c.emu.command("fault clear")?;
    ensure!(text.contains("20 packets transmitted"), "{text}");
    ensure!(!text.contains("20 received"), "{text}");
    let ends = [format!("{target} 1"), format!("{} 2", lid(c, "leaf-a")?)];
    let mut errors = 0;
    for end in ends {
        errors += number(&c.diag(1, &format!("perfquery {end}"))?, "PortRcvErrors")?;
    }
    let lost = c.emu.fault_hits(fault)?;
    ensure!(
        errors == u64::from(lost),
        "{errors} errors for {lost} losses"
    );
    expect_line(c, "ibqueryerrors", &["port 2:", "[PortRcvErrors == "])
}

pub fn opensm_logs_a_mute_attribute(c: &mut Cluster) -> Result<()> {
    let target = lid(c, "store-2")?;
    c.emu.command("node mute store-2 --attribute PortInfo")?;
    ensure!(
        !answers_soon(c, &format!("portinfo {target}"))?,
        "PortInfo came"
    );
    expect_line(c, &format!("smpquery nodedesc {target}"), &["store-2"])?;
    logged(c, "(IB_TIMEOUT): SubnGet(PortInfo)", sweep)?;
    repair(c)
}

pub fn ibnetdiscover_misses_a_mute_node(c: &mut Cluster) -> Result<()> {
    c.emu.command("node mute store-2")?;
    let command = format!("ibnetdiscover -C {} -t 1000 2>&1", c.device(1));
    let text = c.on(1).run(&command)?.stdout;
    // Its warnings are among the output, as in a file that a user has saved.
    let found = Topology::parse(&text)?.to_string();
    let missed = text.contains("Attr 0x11") && !found.contains("store-2");
    ensure!(missed && found.contains("store-1"), "{text}");
    repair(c)
}

pub fn smpquery_times_out_on_a_slow_node(c: &mut Cluster) -> Result<()> {
    let query = format!("nodedesc {}", lid(c, "store-1")?);
    c.emu
        .command("node delay store-1 5000 --attribute NodeDescription")?;
    ensure!(!answers_soon(c, &query)?, "the answer was not late");
    expect_line(c, &format!("smpquery {query}"), &["store-1"])
}

pub fn the_sa_learns_of_nodes_that_come_and_go(c: &mut Cluster) -> Result<()> {
    for command in [
        "node add switch leaf-c 4",
        "node add ca newcomer 1",
        "link add leaf-c 1 newcomer 1 --rate 4xHDR",
        "link add leaf-c 4 leaf-b 4",
    ] {
        c.emu.command(command)?;
    }
    let nodes = c.diag_command(1, "saquery NR");
    c.on(1)
        .wait_until(&format!("[[ $({nodes}) == *newcomer* ]]"))?;
    c.wait_for_master(0)?;
    // After a restart it has no LID, so only the SM can have brought it back.
    c.emu.command("node reset leaf-c")?;
    c.wait_for_master(0)?;
    expect_line(c, "iblinkinfo", &["newcomer", "53.125 Gbps Active"])?;
    c.emu.command("node remove leaf-c")?;
    c.emu.command("node remove newcomer")?;
    c.on(1).wait_until(&format!(
        "[[ $({nodes}) == *store-2* && $({nodes}) != *newcomer* ]]"
    ))?;
    repair(c)
}

pub fn ibidsverify_finds_a_duplicate_lid(c: &mut Cluster) -> Result<()> {
    let taken = lid(c, "store-1")?;
    c.emu.command(&format!("node lid store-2 {taken}"))?;
    let text = {
        let command = format!("ibidsverify -R -C {} -P 1", c.device(1));
        c.on(1).run(&command)?.stdout
    };
    ensure!(text.contains(&format!("LID {taken} ")), "{text}");
    repair(c)?;
    ensure!(lid(c, "store-1")? != lid(c, "store-2")?, "OpenSM left it");
    Ok(())
}

pub fn opensm_logs_a_duplicate_guid(c: &mut Cluster) -> Result<()> {
    c.configure_sm(0, "exit_on_fatal FALSE")?;
    repair(c)?;
    let original = node(c, "store-1")?;
    let (node_guid, port_guid) = (original.guid, original.ports[0].guid);
    c.emu
        .command(&format!("node guid store-2 {node_guid:#x}"))?;
    c.emu
        .command(&format!("node guid store-2 {port_guid:#x} --port 1"))?;
    logged(c, "Found duplicated node GUID", sweep)?;
    repair(c)
}
