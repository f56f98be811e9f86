// SPDX-License-Identifier: GPL-2.0

//! Where the MAD layer's work runs, in guests with two CPUs.

use crate::rig::*;
use std::{fs, mem};

const MASK: &str = "/sys/devices/virtual/workqueue/cpumask";
const TRACING: &str = "/sys/kernel/tracing";
const WORK: &str = "workqueue/workqueue_execute_start";
const TIMERS: [&str; 2] = ["timer/hrtimer_expire_entry", "timer/timer_expire_entry"];

fn move_to(cpu: usize) {
    // SAFETY: A zeroed set is valid, and the call reads only the stated size of it.
    unsafe {
        let mut set = mem::zeroed();
        libc::CPU_SET(cpu, &mut set);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&set), &set), 0);
    }
}

/// Causes each kind of work from one CPU. Gives the mask of those that call the driver or a handler.
fn exercise(rig: &Rig, from: usize) -> u32 {
    move_to(from);
    rig.set(Reg::Cpus, 0_u32);
    let agent = Agent::new(rig, get_server());
    let (umad, id) = open_with(rig, Registration::client(1));
    let mut cpus = 0;
    for low in 0..10 {
        rig.inject(&get(0));
        cpus |= 1 << agent.received().report.cpu;
        agent.send(&get(agent.tid(low)), Post::waiting(5, 1));
        cpus |= 1 << agent.completed().cpu;
        umad.send(id.to(PEER, 1).waiting(5, 0), &get(0));
        // The kernel moves an idle CPU's timers elsewhere by itself, so keep this one busy.
        let start = Instant::now();
        while umad.try_receive().is_none() {
            assert!(start.elapsed() < PATIENCE, "no timeout");
        }
        // No firmware wants this one.
        rig.inject(&Mad::new(class::SA, method::SEND));
        (0..2).for_each(|qp| _ = rig.settle(qp));
    }
    cpus | rig.get(Reg::Cpus)
}

fn f39_work_follows_the_workqueues_cpumask() {
    let (rig, usual) = (Rig::new(), text(MASK));
    let used = [0, 1].map(|allowed| {
        fs::write(MASK, (1 << allowed).to_string()).unwrap();
        exercise(&rig, 1 - allowed)
    });
    fs::write(MASK, usual).unwrap();
    assert_eq!(used, [0b01, 0b10]);
}

/// The program runs on CPU 1, which the kernel's command line reserves.
fn f39_work_and_timers_keep_off_a_nohz_full_cpu() {
    assert_eq!(text("/sys/devices/system/cpu/nohz_full"), "1");
    // The newest kernels no longer take such a CPU from the workqueues, the C layer's included.
    if text(MASK) == "3" {
        fs::write(MASK, "1").unwrap();
    }
    let rig = Rig::new();
    let trace = |on| {
        for event in TIMERS.into_iter().chain([WORK]) {
            fs::write(format!("{TRACING}/events/{event}/enable"), on).unwrap();
        }
    };
    trace("1");
    let used = exercise(&rig, 1);
    trace("0");
    let [on_housekeeper, on_reserved] = [0, 1].map(|cpu| {
        let trace = text(format!("{TRACING}/per_cpu/cpu{cpu}/trace"));
        let is_ours = |line: &&str| line.contains("[ib_core]") || line.contains("[ib_umad]");
        Vec::from_iter(trace.lines().filter(is_ours).map(str::to_owned))
    });
    assert_eq!(used, 0b01);
    assert!(
        !on_housekeeper.is_empty() && on_reserved.is_empty(),
        "{on_reserved:#?}"
    );
}

cases![f39_work_follows_the_workqueues_cpumask];

/// The tests for a guest with `nohz_full=1`.
pub mod tickless {
    use super::f39_work_and_timers_keep_off_a_nohz_full_cpu;

    cases![f39_work_and_timers_keep_off_a_nohz_full_cpu];
}
