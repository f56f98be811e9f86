// SPDX-License-Identifier: GPL-2.0

//! `make demo` and `make shell`.

use harness::{bail, Context, Result, Stack};
use std::{env, path::PathBuf, process::ExitCode};
use system::demo;
use tavor::Topology;

fn topology() -> Result<Topology> {
    let Some(file) = env::var_os("TOPOLOGY").filter(|file| !file.is_empty()) else {
        return Ok(Topology::default());
    };
    Topology::read(&PathBuf::from(file)).context("cannot use TOPOLOGY")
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
