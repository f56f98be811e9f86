// SPDX-License-Identifier: GPL-2.0

//! Subscribers and the samples, beside an OpenSM whose settings change.

use super::{
    events::wait_for_sweep,
    extensions::{wait_for_subscriptions, Module},
};
use crate::{
    checks::{self, Printer, MADCTL, SUBSCRIBER},
    Cluster,
};
use harness::{ensure, wait_for, Context, Result};

const GAP: &str = "subscribed";
const PLAIN: &str = "Default=0x7fff : ALL=full ;";

/// Brings the subnet up under an SM whose partition file the tests can change.
pub fn with_partition_file(mut c: Cluster) -> Result<Cluster> {
    std::fs::write(c.on(0).logs().join("partitions.conf"), PLAIN)?;
    c.bring_up("partition_config_file /out/partitions.conf")?;
    Ok(c)
}

/// The umad node of the subscribers' port.
pub fn umad(c: &mut Cluster) -> Result<String> {
    let device = c.device(SUBSCRIBER);
    let script = format!("grep -lx {device} /sys/class/infiniband_mad/umad*/ibdev | cut -d/ -f5");
    Ok(format!(
        "/dev/infiniband/{}",
        c.on(SUBSCRIBER).sh(&script)?.trim()
    ))
}

/// Makes the `nth` passive port leave the subnet and return twice. The printer must hear exactly that.
fn expect_each_once(c: &mut Cluster, printer: &Printer, nth: usize) -> Result<()> {
    let node = checks::bystander(c, nth).context("no passive node")?;
    let counts = || Result::<_>::Ok((printer.count("trap 65")?, printer.count(GAP)?));
    let (departures, gaps) = counts()?;
    for _ in 0..2 {
        checks::leave_and_return(c, node, &[printer])?;
    }
    let now = counts()?;
    ensure!(
        now == (departures + 2, gaps),
        "it heard:\n{}",
        printer.0.log()?
    );
    Ok(())
}

/// Has the SM read a new partition file, and waits until the subscribers' port has this first entry.
fn repartition(c: &mut Cluster, partitions: &str, first: &str) -> Result<()> {
    let (pid, device) = (c.sm(0)?.pid, c.device(SUBSCRIBER));
    std::fs::write(
        c.on(0).logs().join("partitions.conf"),
        format!("{partitions}\n"),
    )?;
    c.on(0).sh(&format!("kill -HUP {pid}"))?;
    let table = format!("/sys/class/infiniband/{device}/ports/1/pkeys");
    c.on(SUBSCRIBER)
        .wait_until(&format!("grep -x {first} {table}/0"))?;
    wait_for_sweep(c, 0)
}

pub fn f49_another_program_subscribes_to_the_same_trap(c: &mut Cluster) -> Result<()> {
    let subscribe = format!(
        "build/cargo/debug/sa-client subscribe {} {} 65",
        umad(c)?,
        c.lid(0)
    );
    c.on(SUBSCRIBER).sh(&format!("{subscribe} 1"))?;
    let printer = Printer::start(c, "printer", "64 65")?;
    let listener = Printer::start(c, "listener", "")?;
    wait_for_subscriptions(c, 2)?;
    expect_each_once(c, &printer, 0)?;
    // A plain listener hears each record's Report.
    listener.wait_for_more("trap 65", 3)?;

    c.on(SUBSCRIBER).sh(&format!("{subscribe} 0"))?;
    c.on(SUBSCRIBER).stop(&listener.0)?;
    c.on(SUBSCRIBER).stop(&printer.0)?;
    wait_for_subscriptions(c, 0)
}

pub fn f48_the_default_partition_moves(c: &mut Cluster) -> Result<()> {
    let printer = Printer::start(c, "printer", "64 65")?;
    repartition(
        c,
        &format!("{PLAIN}\nFirst=0x1, indx0 : ALL=full ;"),
        "0x8001",
    )?;
    // One gap for the new record, and one after the old one has been ended.
    printer.wait_for_more(GAP, 2)?;
    wait_for_subscriptions(c, 1)?;
    expect_each_once(c, &printer, 1)?;
    c.on(SUBSCRIBER).stop(&printer.0)?;
    wait_for_subscriptions(c, 0)?;
    repartition(c, "Default=0x7fff, indx0 : ALL=full ;", "0xffff")
}

pub fn f55_the_srp_sample_looks_in_each_partition(c: &mut Cluster) -> Result<()> {
    let storage = "Storage=0x2 : ALL=full ;";
    repartition(
        c,
        &format!("Default=0x7fff : ALL=limited, SELF=full ;\n{storage}"),
        "0x7fff",
    )?;
    c.on(0).sh("modprobe -a ib_srpt scsi_mod")?;
    // Both ports are targets in the storage partition, and the SM's also in the default one.
    let node = umad(c)?;
    let listed = c.on(SUBSCRIBER).wait_until(&format!(
        "ibsrpdm -c -d {node} >/tmp/targets
        test $(grep -c pkey=8002 /tmp/targets) = 2 && cat /tmp/targets"
    ))?;
    let mut targets: Vec<_> = listed.lines().collect();
    targets.sort_unstable();
    ensure!(targets.len() == 3, "{listed}");
    let module = Module::load(c)?;
    module.wait_for_targets(c, &targets)?;

    c.on(0).sh("rmmod ib_srpt")?;
    module.wait_for_targets(c, &[])?;
    let said = module.lines(c)?.join("\n");
    ensure!(!said.contains("EOPNOTSUPP"), "{said}");
    module.unload(c)?;
    repartition(c, PLAIN, "0xffff")?;
    checks::wait_for_represses(c)
}

pub fn f57_an_override_checks_the_sa_key(c: &mut Cluster) -> Result<()> {
    let script = format!(
        r"printf '# sa_key 1\r\n sa_key\t0x1234 \r\n' >/tmp/keyed.conf
        exec build/samples/serve_service {} 1 keyed /tmp/keyed.conf",
        c.device(0)
    );
    let server = c.on(0).spawn("serve_service", &script)?;
    server.wait_for_log("serving")?;
    for key in ["0", "0x1234"] {
        let records = c.diag(1, &format!("saquery --smkey {key} ServiceRecord"))?;
        ensure!(records.contains("keyed"), "key {key} gave {records:?}");
    }
    let wrong = format!("saquery -C {} -t 500 --smkey 1 ServiceRecord", c.device(1));
    let records = c.on(1).run(&wrong)?.stdout;
    server.wait_for_log("with a wrong SM_Key")?;
    ensure!(!records.contains("keyed"), "a wrong key gave {records:?}");
    c.on(0).stop(&server)
}

pub fn f56_subscribers_wait_while_no_sm_runs(c: &mut Cluster) -> Result<()> {
    c.stop_sm(0, "KILL")?;
    let (start, device) = (c.on(SUBSCRIBER).kernel_log()?.len(), c.device(SUBSCRIBER));
    let script = format!("exec {MADCTL} notice watch --link {device} --trap 65");
    let watcher = c.on(SUBSCRIBER).spawn("watch", &script)?;
    watcher.wait_for_log("waiting for an SA to report trap 65")?;
    let guest = c.on(SUBSCRIBER);
    let log = wait_for("the kernel to say that it waits", || {
        let log = guest.kernel_log()?.split_off(start);
        Ok(log.contains("subscriptions wait for an SA").then_some(log))
    })?;
    ensure!(!log.contains("refuses"), "{log}");
    guest.sh(&format!("{MADCTL} notice show | grep 'state waiting'"))?;

    c.bring_up("")?;
    watcher.wait_for_log("event subscribed")?;
    c.on(SUBSCRIBER)
        .wait_until(&format!("{MADCTL} notice show | grep 'state in-force'"))?;
    c.on(SUBSCRIBER).stop(&watcher)
}

pub fn f47_opensm_restarts_without_client_reregister(c: &mut Cluster) -> Result<()> {
    let printer = Printer::start(c, "printer", "64 65")?;
    c.stop_sm(0, "KILL")?;
    c.bring_up("no_clients_rereg TRUE")?;
    printer.wait_for_more(GAP, 1)?;
    wait_for_subscriptions(c, 1)?;
    let node = checks::bystander(c, 2).context("no passive node")?;
    checks::leave_and_return(c, node, &[&printer])?;
    c.on(SUBSCRIBER).stop(&printer.0)
}
