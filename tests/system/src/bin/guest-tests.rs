// SPDX-License-Identifier: GPL-2.0

//! `guest-tests [GROUP...]` runs groups of guest tests on the stack that `STACK` names.
//! The default is every group but `mixed`. `TESTS` selects among their tests.

use harness::{bail, run_guest_binary, Config, Result, Runner, Stack};
use std::{env, process::ExitCode};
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

fn run_group(runner: &mut Runner, group: &str, stack: Stack) -> Result<()> {
    let guest = || Config::new(group)?.boot();
    let default = Topology::default();
    let unmanaged = || Cluster::unmanaged(vec![Config::new(group)?], &default);
    match group {
        "conformance" => {
            run_guest_binary(runner, group, "/src/build/cargo/debug/conformance", guest)
        }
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
            cases::PAIR,
        ),
        "unmanaged" => runner.group(group, unmanaged, cases::UNMANAGED),
        "large" => runner.group(
            group,
            || Cluster::single(group, &cases::large_fabric()?),
            cases::LARGE,
        ),
        _ => bail!("there is no group {group:?}, only mixed and {DEFAULT:?}"),
    }
    Ok(())
}

fn main() -> Result<ExitCode> {
    let stack = Stack::from_env()?;
    let mut groups: Vec<_> = env::args().skip(1).collect();
    if groups.is_empty() {
        groups.extend(DEFAULT.map(Into::into));
    }
    let mut runner = Runner::from_env();
    for group in groups {
        run_group(&mut runner, &group, stack)?;
    }
    Ok(runner.finish())
}
