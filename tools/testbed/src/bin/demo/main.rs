// SPDX-License-Identifier: GPL-2.0

//! `make demo`, `make shell` and `make run`.

mod script;
mod steps;

use harness::{bail, ensure, Context, Result, Stack};
use script::Script;
use std::{env, fs, process::ExitCode};
use tavor::Topology;
use testbed::Cards;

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

fn run() -> Result<u8> {
    Stack::from_env()?;
    let cards = Cards::from_env()?.unwrap_or_default();
    let topology = topology()?;
    let words: Vec<_> = env::args().skip(1).collect();
    if words.first().is_some_and(|word| word == "--check") {
        for note in topology.notes() {
            eprintln!("ib-mad-rs: TOPOLOGY: {note}");
        }
    }
    ensure!(
        topology.is_one_subnet() || words.iter().any(|word| word != "--check"),
        "TOPOLOGY holds separate subnets, and the demo checks the whole of one: use \"make shell\" or \"make run\""
    );
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => steps::run(cards, &topology)?,
        ["--shell"] => steps::shell(cards, &topology)?,
        ["--run"] => return Script::from_env()?.run(cards, &topology),
        ["--check", "--run"] => drop(Script::from_env()?),
        ["--check"] | ["--check", "--shell"] => {}
        _ => bail!("usage: demo [--check] [--shell | --run]"),
    }
    Ok(0)
}

fn main() -> ExitCode {
    let result = run().inspect_err(|error| eprintln!("ib-mad-rs: {error:#}"));
    ExitCode::from(result.unwrap_or(1))
}
