// SPDX-License-Identifier: GPL-2.0

//! `make demo` and `make shell`.

use harness::{bail, Context, Result, Stack};
use std::{env, fs, process::ExitCode};
use system::demo;
use tavor::Topology;

fn topology() -> Result<Topology> {
    let Some(file) = env::var_os("TOPOLOGY").filter(|file| !file.is_empty()) else {
        return Ok(Topology::default());
    };
    // The folder is the build environment's, not the user's, so keep it out of messages.
    let file = fs::canonicalize(file)?;
    let folder = file.parent().context("TOPOLOGY is not a file")?;
    let checkout = env::current_dir()?;
    env::set_current_dir(folder)?;
    let topology = Topology::read(file.strip_prefix(folder)?).context("cannot use TOPOLOGY");
    env::set_current_dir(checkout)?;
    topology
}

fn run() -> Result<()> {
    Stack::from_env()?;
    let topology = topology()?;
    match env::args().nth(1).as_deref() {
        None => demo::run(&topology),
        Some("--shell") => demo::shell(&topology),
        Some("--check") => Ok(()),
        Some(_) => bail!("usage: demo [--shell | --check]"),
    }
}

fn main() -> ExitCode {
    let result = run().inspect_err(|error| eprintln!("ib-mad-rs: {error:#}"));
    ExitCode::from(u8::from(result.is_err()))
}
