// SPDX-License-Identifier: GPL-2.0

//! Runs a test program inside a guest, one test at a time.

use crate::{ensure, quote, Guest, Result, Runner, PATIENCE};
use std::{process::Command, time::Instant};

/// Runs the selected tests of `program`, each in a process of its own, in the guest that `boot` gives.
///
/// `PROGRAM --list GROUP` runs on the host, and prints `NAME: test` for each test.
/// `PROGRAM --exact NAME` runs in the guest, and must exit with 0 after it prints the end marker,
/// `test result: ok. 1 passed`.
pub fn run_guest_binary(
    runner: &mut Runner,
    group: &str,
    program: &str,
    boot: impl FnMut() -> Result<Guest>,
) {
    let names = match list(program, group) {
        Ok(names) => names,
        Err(error) => return runner.record(format!("{group}::list"), Err(error), Instant::now()),
    };
    // The tests wait for conditions with limits of their own. This one only catches a hang.
    let limit = 5 * PATIENCE;
    let test = |name: &String| {
        let command = format!("{} --exact {}", quote(program), quote(name));
        move |guest: &mut Guest| {
            let output = guest.sh_for(&command, limit)?;
            let ended = output.contains("test result: ok. 1 passed");
            ensure!(ended, "the end marker is missing:\n{output}");
            Ok(())
        }
    };
    let tests: Vec<_> = names.iter().map(|name| (name, test(name))).collect();
    runner.group(group, boot, &tests);
}

fn list(program: &str, group: &str) -> Result<Vec<String>> {
    let output = Command::new(program).args(["--list", group]).output()?;
    let names: Vec<_> = String::from_utf8(output.stdout)?
        .lines()
        .filter_map(|line| Some(line.strip_suffix(": test")?.to_owned()))
        .collect();
    ensure!(
        output.status.success() && !names.is_empty(),
        "{program} lists no tests"
    );
    Ok(names)
}
