// SPDX-License-Identifier: GPL-2.0

//! `guest-tests [--skip WORD]... [GROUP]...` runs groups of guest tests, two at a time, on the stack
//! that `STACK` names. The default is the groups of `make test`. `TESTS` selects among their tests.

use harness::{bail, run_guest_binary, Config, Result, Runner, Stack};
use std::{
    process::ExitCode,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};
use system::{cases, Cluster};
use tavor::Topology;

const DEFAULT: [&str; 7] = [
    "conformance",
    "drivers",
    "fabric",
    "events",
    "pair",
    "unmanaged",
    "large",
];

const OTHERS: [&str; 5] = ["mixed", "storms", "connections", "limits", "injection"];
const CONFORMANCE: &str = "/src/build/cargo/debug/conformance";

fn run_group(runner: &mut Runner, group: &str, stack: Stack) -> Result<()> {
    let guest = || Config::new(group)?.boot();
    let steady = || Config::new(group)?.with_steady_clock().boot();
    let default = Topology::default();
    let unmanaged = || Cluster::unmanaged(vec![Config::new(group)?], &default);
    match group {
        "conformance" => run_guest_binary(runner, group, CONFORMANCE, guest),
        "limits" | "injection" if stack != Stack::Rust => {}
        "storms" | "limits" | "injection" => run_guest_binary(runner, group, CONFORMANCE, steady),
        "connections" => runner.group(group, steady, cases::CONNECTIONS),
        "drivers" => runner.group(group, guest, cases::DRIVERS),
        "fabric" => {
            let core: &[_] = if stack.rust_core() {
                cases::RUST_CORE
            } else {
                &[]
            };
            let tests = [cases::SINGLE, core].concat();
            runner.group(group, || Cluster::single(group, &default), &tests);
        }
        "events" => runner.group(group, || Cluster::single(group, &default), cases::EVENTS),
        "pair" => runner.group(group, || Cluster::pair(group, [stack; 2]), cases::PAIR),
        "mixed" => runner.group(
            group,
            || Cluster::pair(group, [stack, Stack::C]),
            &[cases::MIXED, cases::PAIR].concat(),
        ),
        "unmanaged" => runner.group(group, unmanaged, cases::UNMANAGED),
        "large" => runner.group(
            group,
            || Cluster::single(group, &cases::large_fabric()?),
            cases::LARGE,
        ),
        _ => bail!("there is no group {group:?}, only {DEFAULT:?} and {OTHERS:?}"),
    }
    Ok(())
}

fn main() -> Result<ExitCode> {
    let stack = Stack::from_env()?;
    let mut args = pico_args::Arguments::from_env();
    let skipped: Vec<String> = args.values_from_str("--skip")?;
    let mut groups = Vec::new();
    while let Some(group) = args.opt_free_from_str::<String>()? {
        groups.push(group);
    }
    if groups.is_empty() {
        groups.extend(DEFAULT.iter().map(ToString::to_string));
    }

    let next = AtomicUsize::new(0);
    let lane = || -> Result<Runner> {
        let mut runner = Runner::from_env().skipping(&skipped);
        while let Some(group) = groups.get(next.fetch_add(1, Ordering::Relaxed)) {
            run_group(&mut runner, group, stack)?;
        }
        Ok(runner)
    };
    thread::scope(|scope| {
        let second = scope.spawn(lane);
        let mut runner = lane()?;
        runner.merge(second.join().expect("a runner catches its tests' panics")?);
        Ok(runner.finish())
    })
}
