// SPDX-License-Identifier: GPL-2.0

//! Whole jobs of OpenSM and the diagnostics on a large emulated fabric, by the guest's clock.

use crate::{cases::Case, machine};
use harness::{bail, wait_for, Context, Guest, Result, Stack};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{thread, time::Duration};
use testbed::{Cards, Cluster};

const ROUNDS: u32 = 3;
const PERFORMANCE: u8 = 0x04;
/// How long the SM's adapter takes over each Get of its counters, and how many programs ask.
const FIRMWARE_MS: u32 = 20;
const POLLERS: u32 = 2;
/// Prints the time of day as OpenSM's log has it.
const NOW: &str = "date '+%T %6N'";
const DAY: f64 = 86_400e9;

/// A subnet under OpenSM on HCA 0.
pub struct Subnet {
    cluster: Cluster,
    bring_up: f64,
}

impl Subnet {
    pub fn start(stack: Stack) -> Result<Self> {
        // The emulator keeps the host's time, so this guest cannot skip the time for which it idles.
        let config = machine::config("bench-fabric", stack)?.with_steady_clock();
        let topology = system::cases::large_fabric()?;
        let mut cluster = Cluster::unmanaged(vec![config], Cards::default(), &topology)?;
        // The first start of a program reads it from the host.
        let programs = "opensm --version; saquery -V; perfquery -V";
        (cluster.on(0)).sh(&format!("{}; {programs}", machine::COPY_CLIENT))?;
        let start = cluster.on(0).sh(NOW)?;
        // Only the benchmark starts sweeps.
        cluster.bring_up("sweep_interval 0")?;
        let bring_up = between(&start, &sweep_ends(&cluster.sm(0)?.log()?)[0])?;
        Ok(Self { cluster, bring_up })
    }

    /// Gives the nanoseconds of each round.
    pub fn run(&mut self, case: &Case) -> Result<Vec<f64>> {
        let sm = self.cluster.sm(0)?.clone();
        match case.work {
            "bring-up" => Ok(vec![self.bring_up]),
            "paths" => {
                let work = format!("paths {}", self.cluster.lid(0));
                machine::client(self.cluster.on(1), &work, case.ops, false, ROUNDS)
            }
            "sweep" => self.while_polled(|guest| {
                let before = sweep_ends(&sm.log()?).len();
                let start = guest.sh(&format!("{NOW}; kill -HUP -- -{}", sm.pid))?;
                let end = wait_for("a sweep", || {
                    Ok(sweep_ends(&sm.log()?).get(before).cloned())
                })?;
                between(&start, &end)
            }),
            "table" => {
                let query = self.cluster.diag_command(1, "saquery PortInfoRecord");
                self.while_polled(|guest| {
                    let times = guest.sh(&format!("{NOW}; {query} >/tmp/table; {NOW}"))?;
                    guest.sh("grep -q PortInfoRecord /tmp/table")?;
                    let (start, end) = times.split_once('\n').context("two times")?;
                    between(start, end)
                })
            }
            other => bail!("no such job: {other}"),
        }
    }

    /// Does the rounds of a job while `perfquery` keeps the firmware of the SM's adapter busy.
    fn while_polled(&mut self, mut job: impl FnMut(&mut Guest) -> Result<f64>) -> Result<Vec<f64>> {
        let poll = (self.cluster).diag_command(1, &format!("perfquery {}", self.cluster.lid(0)));
        let Cluster { guests, emu, .. } = &mut self.cluster;
        let (guest, is_done) = (&mut guests[0], AtomicBool::new(false));
        let mut rounds = || {
            let script = format!(
                "for _ in {{1..{POLLERS}}}; do while {poll} >/dev/null; do :; done & done; wait -n"
            );
            let pollers = guest.spawn("perfquery", &script)?;
            let rounds = (0..ROUNDS).map(|_| job(guest)).collect();
            // This fails if a poller has given up.
            guest.sh(&format!("kill -0 {}", pollers.pid))?;
            guest.stop(&pollers)?;
            rounds
        };
        thread::scope(|scope| {
            // The control applies to one command, which lasts much longer than this sleep.
            scope.spawn(|| {
                while !is_done.load(Relaxed)
                    && emu.slow_command(0, PERFORMANCE, FIRMWARE_MS).is_ok()
                {
                    thread::sleep(Duration::from_millis(2));
                }
            });
            let rounds = rounds();
            is_done.store(true, Relaxed);
            rounds
        })
    }
}

/// The times at which OpenSM has logged the end of a sweep.
fn sweep_ends(log: &str) -> Vec<String> {
    let lines = log.lines().filter(|line| line.ends_with("-> SUBNET UP"));
    let time = |line: &str| Vec::from_iter(line.split_whitespace().skip(2).take(2)).join(" ");
    lines.map(time).collect()
}

/// The nanoseconds between two times of the form `23:59:59 999999`.
fn between(start: &str, end: &str) -> Result<f64> {
    let nanos = |time: &str| -> Result<f64> {
        let parts = time.trim().split([':', ' ']).zip([3600e9, 60e9, 1e9, 1e3]);
        parts
            .map(|(part, unit)| Ok(part.parse::<f64>()? * unit))
            .sum()
    };
    Ok((nanos(end)? - nanos(start)?).rem_euclid(DAY))
}

#[test]
fn a_sweep_is_timed_by_the_log_even_across_midnight() {
    let log = "SUBNET UP\nJan 02 00:00:01 000250 [8D7FA6C0] 0x02 -> SUBNET UP\n";
    let [end] = &sweep_ends(log)[..] else {
        panic!("not one sweep")
    };
    assert_eq!(between("23:59:59 500000\n", end).unwrap(), 1_500_250e3);
}
