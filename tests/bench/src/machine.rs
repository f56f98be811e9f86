// SPDX-License-Identifier: GPL-2.0

//! The guests that the cases run in.

use crate::cases::Case;
use harness::{Config, Guest, Result, Stack, LOAD_TEST_MODULES};
use std::time::Duration;

/// C's largest cases take minutes.
const LIMIT: Duration = Duration::from_secs(3600);

/// The client runs from memory, so that no page fault waits for the host.
pub const COPY_CLIENT: &str = "cp /src/build/cargo/debug/bench-client /tmp/";

pub fn config(name: &str, stack: Stack) -> Result<Config> {
    let mut config = Config::new(name)?;
    config.stack = stack;
    // Until its generator is seeded, the kernel hashes its whole pool for each new slab's order.
    config.qemu_args = ["-cpu", "qemu64,+rdrand"].map(Into::into).into();
    Ok(config)
}

/// One CPU whose clock moves by a nanosecond for each instruction, and skips idle time.
pub fn counting(name: &str, stack: Stack) -> Result<Config> {
    let mut config = config(name, stack)?;
    config.accel = "tcg,thread=single".into();
    (config.qemu_args).extend(["-icount", "shift=0,sleep=off"].map(Into::into));
    // While the guest waits for the host, its clock races ahead.
    let quiet = "nowatchdog sysctl.kernel.hung_task_timeout_secs=0 tsc=reliable nokaslr";
    config.kernel_args.push(quiet.into());
    Ok(config)
}

pub fn boot(config: &Config) -> Result<Guest> {
    let mut guest = config.boot()?;
    guest.sh(&format!("{COPY_CLIENT}; {LOAD_TEST_MODULES}"))?;
    Ok(guest)
}

/// Two CPUs on two host threads.
pub fn boot_timing(stack: Stack) -> Result<Guest> {
    config("bench-time", stack)?.boot_parallel(&format!("{COPY_CLIENT}; {LOAD_TEST_MODULES}"))
}

/// Runs a case, and returns each round's figure. With `busy`, that leaves idle time out.
pub fn run(guest: &mut Guest, case: &Case, busy: bool, rounds: u32) -> Result<Vec<f64>> {
    let c_work = case.c_work.filter(|_| !guest.stack().rust_umad());
    client(guest, c_work.unwrap_or(case.work), case.ops, busy, rounds)
}

pub fn client(
    guest: &mut Guest,
    work: &str,
    ops: u32,
    busy: bool,
    rounds: u32,
) -> Result<Vec<f64>> {
    let clock = if busy { "--busy" } else { "" };
    let command = format!("/tmp/bench-client {clock} --rounds {rounds} --ops {ops} {work}");
    let output = guest.run_for(&command, LIMIT)?;
    harness::ensure!(output.success(), "`{command}` failed:\n{}", output.stderr);
    guest.check()?;
    output
        .stdout
        .lines()
        .map(|line| Ok(line.parse()?))
        .collect()
}
