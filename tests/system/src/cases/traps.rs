// SPDX-License-Identifier: GPL-2.0

//! An HCA's own traps, and those that it hands to its QP0 or QP1 with source LID 0.

use super::diagnostics::uplink;
use crate::{
    checks::{forwarded_trap, watch_driver, TRAP_NUMBER},
    mad::*,
    Cluster,
};
use harness::{ensure, wait_for, Result};
use tavor::Trap;

/// A generic, urgent notice from a CA.
fn notice(class: u8, issuer: u16) -> Mad {
    Mad::new(class, TRAP, NOTICE)
        .with(SMP_DATA, &[0x81, 0, 0, 1])
        .with(SMP_DATA + 4, &TRAP_NUMBER.to_be_bytes())
        .with(SMP_DATA + 6, &issuer.to_be_bytes())
}

pub fn reach_a_remote_sm(c: &mut Cluster) -> Result<()> {
    forwarded_trap(c, 1, 0, 0).map(drop)
}

pub fn reach_a_local_sm(c: &mut Cluster) -> Result<()> {
    forwarded_trap(c, 0, 0, 0).map(drop)
}

pub fn repeat_until_repressed(c: &mut Cluster) -> Result<()> {
    forwarded_trap(c, 1, 0, 2).map(drop)
}

/// Injects a trap on HCA 1, and checks that it goes once, byte for byte, to that QP of the SM.
fn expect_forwarded(c: &mut Cluster, trap: &Mad, qp: u32) -> Result<()> {
    c.emu.start_recording();
    let before = c.counter(1, "traps_forwarded")?;
    trap.inject(c, 1, qp, 0)?;
    round_trip(c, 1, qp)?;
    let copies = recorded_as(c, trap.tid, TRAP);
    ensure!(copies.len() == 1, "{} copies on the wire", copies.len());
    let copy = &copies[0];
    ensure!(
        copy.bytes == trap.bytes,
        "it was changed: {:02x?}",
        copy.bytes
    );
    let path = (copy.to, copy.source_qp, copy.dest_qp);
    ensure!(path == (Some(c.emu.tavor(0)), qp, qp), "it went {path:?}");
    c.expect_rise(1, "traps_forwarded", before, 1)
}

pub fn are_forwarded_unchanged(c: &mut Cluster) -> Result<()> {
    let trap = notice(SUBNET, c.lid(1))
        .with(M_KEY.start, b"an M_Key")
        .with(248, b"the tail");
    expect_forwarded(c, &trap, 0)
}

pub fn of_other_classes_go_to_qp1(c: &mut Cluster) -> Result<()> {
    let trap = notice(PERFORMANCE, c.lid(1));
    expect_forwarded(c, &trap, 1)
}

pub fn from_other_nodes_are_not_forwarded(c: &mut Cluster) -> Result<()> {
    c.emu.start_recording();
    let trap = notice(SUBNET, c.lid(0));
    trap.inject(c, 1, 0, c.lid(0))?;
    round_trip(c, 1, 0)?;
    ensure!(recorded(c, trap.tid).is_empty(), "it was passed on");
    Ok(())
}

/// The C core hands such a trap to the driver, which then sends it to itself under its own lock.
pub fn of_the_directed_class_are_dropped(c: &mut Cluster) -> Result<()> {
    c.emu.start_recording();
    let before = c.counter(1, "drop_trap_directed")?;
    let watch = watch_driver(c, 1)?;
    let trap = notice(DIRECTED, c.lid(1)).permissive();
    trap.inject(c, 1, 0, 0)?;
    round_trip(c, 1, 0)?;
    ensure!(watch.finish(c.on(1))? == 0, "the driver got it");
    ensure!(recorded(c, trap.tid).is_empty(), "it reached the wire");
    c.expect_rise(1, "drop_trap_directed", before, 1)
}

/// Neither mthca nor mlx4 raises an event when the SM changes, so the core must ask the port each time.
pub fn follow_the_sm_lid_of_the_port(c: &mut Cluster) -> Result<()> {
    let switch = uplink(c, 1)?.0.ports[0].lid;
    c.emu.start_recording();
    for lid in [switch, c.lid(0)] {
        // A sweep may put the real SM's LID back at any time, and the trap then goes there.
        wait_for("a trap between sweeps", || {
            c.emu.set_sm_lid(1, lid)?;
            let trap = notice(SUBNET, c.lid(1));
            trap.inject(c, 1, 0, 0)?;
            round_trip(c, 1, 0)?;
            if c.port(1).sm_lid != lid {
                return Ok(None);
            }
            let copies = recorded_as(c, trap.tid, TRAP);
            let lids: Vec<_> = copies.iter().map(|copy| copy.dlid).collect();
            ensure!(lids == [lid], "it went to {lids:?}, not to {lid}");
            Ok(Some(()))
        })?;
    }
    Ok(())
}

pub fn wait_for_the_first_sm(c: &mut Cluster) -> Result<()> {
    c.emu.start_recording();
    let before = c.counter(1, "drop_trap_no_sm")?;
    let trap = |repeat| Trap {
        class: SUBNET,
        number: TRAP_NUMBER,
        repeat,
    };
    let tid = c.emu.raise_trap(1, trap(false))?;
    round_trip(c, 1, 0)?;
    ensure!(recorded(c, tid).is_empty(), "it was sent, with no SM known");
    let by_host = c.driver(1).host_sends_traps;
    c.expect_rise(1, "drop_trap_no_sm", before, by_host.into())?;

    // The HCA's repeats carry a trap over to the SM, once there is one.
    let tid = c.emu.raise_trap(1, trap(true))?;
    c.bring_up("")?;
    wait_for("the SM to repress the trap", || {
        let answered = !recorded_as(c, tid, TRAP_REPRESS).is_empty();
        Ok((answered && c.emu.counts(1)?.traps_pending == 0).then_some(()))
    })?;
    c.stop_sm(0, "TERM")
}
