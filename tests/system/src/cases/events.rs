// SPDX-License-Identifier: GPL-2.0

//! Cables and drivers come and go.

use super::diagnostics::uplink;
use crate::{
    checks,
    mad::{recorded_as, SMP_DATA, TRAP, TRAP_REPRESS},
    Cluster,
};
use harness::{ensure, wait_for, Result};
use tavor::PortId;

const LINK_STATE_CHANGE: [u8; 2] = 128u16.to_be_bytes();

/// Waits until the SA's view of the links has caught up with the fabric.
pub fn wait_for_sweep(c: &mut Cluster, sm: usize) -> Result<()> {
    c.wait_for_master(sm)?;
    let mut last = Ok(());
    let waited = wait_for("the SA to have the fabric's links", || {
        last = checks::link_records(c, 1 - sm).map(drop);
        Ok(last.is_ok().then_some(()))
    });
    last.and(waited)
}

/// Pulls a cable between the switches, and plugs it in again.
pub fn a_pulled_cable_is_routed_around(c: &mut Cluster) -> Result<()> {
    // Of the two cables between the switches, pull the one that the SA's answers take.
    let (switch, _) = uplink(c, 0)?;
    let port = switch.forwarding[usize::from(c.lid(1))];
    let cable = PortId {
        node: switch.guid,
        port,
    };
    c.emu.start_recording();
    c.emu.pull(cable)?;
    wait_for("trap 128 and its TrapRepress", || {
        let records = c.emu.recorded();
        let mut traps = records.iter().filter(|mad| {
            mad.method() == Some(TRAP) && mad.bytes[SMP_DATA + 4..][..2] == LINK_STATE_CHANGE
        });
        let repressed = |tid| !recorded_as(c, tid, TRAP_REPRESS).is_empty();
        Ok(traps
            .any(|trap| trap.tid().is_some_and(repressed))
            .then_some(()))
    })?;
    wait_for_sweep(c, 0)?;
    checks::discover(c, 1)?;
    checks::routes(c, 1)?;

    let command = c.diag_command(1, "ibqueryerrors");
    let errors = c.on(1).run(&command)?.stdout;
    let line = format!(
        "GUID {:#x} port {port}: [LinkDownedCounter == 1]",
        switch.guid
    );
    ensure!(
        errors.contains(&line),
        "ibqueryerrors lacks {line:?}:\n{errors}"
    );
    // Other ports may show discards, of packets sent before the SM had new routes.
    let downed = errors.matches(&format!("port {port}: [LinkDowned")).count();
    ensure!(
        downed == 2,
        "{downed} ends of the cable went down:\n{errors}"
    );
    let nodes = format!("{} nodes checked", c.emu.snapshot().nodes.len());
    ensure!(
        errors.contains(&nodes),
        "ibqueryerrors lacks {nodes:?}:\n{errors}"
    );

    c.emu.plug(cable)?;
    wait_for_sweep(c, 0)
}

/// Unloads the driver under a running SM, then the whole stack, and brings the subnet up again.
pub fn the_driver_and_the_stack_reload(c: &mut Cluster) -> Result<()> {
    // First under a running SM, which still has its files open.
    c.unload_driver(0)?;
    let left = c
        .on(0)
        .sh("ls /sys/class/infiniband /sys/class/infiniband_mad")?;
    ensure!(
        !left.contains(c.driver(0).prefix) && !left.contains("umad"),
        "still there:\n{left}"
    );
    c.stop_sm(0, "KILL")?;
    c.load_drivers()?;

    // Earlier tests leave modules loaded, some of which use each other. Each pass removes more.
    c.on(0)
        .wait_until("rmmod $(ls /sys/module/ib_core/holders) ib_core")?;
    c.on(0).load_stack()?;
    c.load_drivers()?;
    c.bring_up("")?;
    checks::node_records(c, 1)?;
    checks::forwarded_trap(c, 1, 0, 0).map(drop)
}
