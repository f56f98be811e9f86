// SPDX-License-Identifier: GPL-2.0

//! An HCA's own traps. A Tavor or a ConnectX-3 hands them to its host, with source LID 0.

use crate::{
    mad::{recorded_as, round_trip, SUBNET, TRAP, TRAP_REPRESS},
    Cluster,
};
use harness::{ensure, wait_for, Context, Guest, Result};
use tavor::{Action, Fault, Filter, Record, Trap};

/// "Local link integrity threshold reached", which OpenSM logs and represses.
pub const TRAP_NUMBER: u16 = 129;

/// A kprobe on the driver's `process_mad`, for the traps with source LID 0 that the core hands to the driver.
pub struct DriverWatch(());

/// Starts watching the driver.
pub fn watch_driver(c: &mut Cluster, hca: usize) -> Result<DriverWatch> {
    // The offsets are those of ib_mad_hdr.method and ib_wc.slid. The C stack, where the probe must
    // fire once for each trap, shows that they are right.
    let function = c.driver(hca).process_mad;
    c.on(hca).sh(&format!(
        "cd /sys/kernel/tracing
        echo 'p:mad {function} method=+3($arg6):u8 slid=+40($arg4):u32' >kprobe_events
        echo 'method == 5 && slid == 0' >events/kprobes/mad/filter
        : >trace
        echo 1 >events/kprobes/mad/enable"
    ))?;
    Ok(DriverWatch(()))
}

impl DriverWatch {
    /// Stops watching, and returns how many such traps the driver got.
    pub fn finish(self, guest: &mut Guest) -> Result<usize> {
        let trace = guest.sh("cd /sys/kernel/tracing
            echo 0 >events/kprobes/mad/enable
            cat trace
            : >kprobe_events")?;
        Ok(trace.matches("method=5 ").count())
    }
}

/// A trap that went to the SM and was repressed.
pub struct Forwarded {
    /// Its copies on the wire: one for each time that the HCA raised it.
    pub copies: Vec<Record>,
    /// The SM's first answer to arrive.
    pub repress: Record,
    /// How many times the driver got it: each time that the C core did, and never on ours.
    pub seen_by_driver: usize,
}

/// Has an HCA raise a trap until it is repressed, and loses the first `lost` represses.
/// Checks who forwarded it, where to, and how often.
pub fn forwarded_trap(c: &mut Cluster, hca: usize, sm: usize, lost: u32) -> Result<Forwarded> {
    let wait_until_quiet = |c: &Cluster| {
        wait_for("the HCA's traps to be repressed", || {
            let counts = c.emu.counts(hca)?;
            Ok((counts.traps_pending == 0).then_some(counts))
        })
    };
    c.emu.start_recording();
    let before = wait_until_quiet(c)?;
    round_trip(c, hca, 0)?;
    let forwarded = c.counter(hca, "traps_forwarded")?;
    let watch = watch_driver(c, hca)?;
    if lost > 0 {
        c.emu.add_fault(Fault {
            action: Action::Drop,
            every: 1,
            limit: Some(lost),
            filter: Filter {
                method: Some(TRAP_REPRESS),
                ..Filter::default()
            },
        })?;
    }

    let trap = Trap {
        class: SUBNET,
        number: TRAP_NUMBER,
        repeat: true,
    };
    let tid = c.emu.raise_trap(hca, trap)?;
    let after = wait_until_quiet(c)?;
    round_trip(c, hca, 0)?;
    let seen_by_driver = watch.finish(c.on(hca))?;

    let raised = after.trap_deliveries - before.trap_deliveries;
    let copies = recorded_as(c, tid, TRAP);
    ensure!(raised > lost.into(), "it was raised only {raised} times");
    ensure!(
        copies.len() as u64 == raised,
        "{} copies of {raised} raised",
        copies.len()
    );
    let (from, to) = (c.emu.tavor(hca), Some(c.emu.tavor(sm)));
    let path = (from, to, c.lid(hca), c.lid(sm), 0);
    for copy in &copies {
        let taken = (copy.from, copy.to, copy.slid, copy.dlid, copy.dest_qp);
        ensure!(taken == path, "the trap went {taken:?}, not {path:?}");
    }
    let by_host = if c.driver(hca).host_sends_traps {
        copies.len()
    } else {
        0
    };
    let by_driver = if forwarded.is_some() { 0 } else { by_host };
    ensure!(
        seen_by_driver == by_driver,
        "the driver got it {seen_by_driver} times, not {by_driver}"
    );
    c.expect_rise(hca, "traps_forwarded", forwarded, by_host as u64)?;

    let mut represses = recorded_as(c, tid, TRAP_REPRESS).into_iter();
    let repress = represses.find(|repress| repress.to == Some(from));
    let repress = repress.context("no TrapRepress came back")?;
    Ok(Forwarded {
        copies,
        repress,
        seen_by_driver,
    })
}
