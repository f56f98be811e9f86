// SPDX-License-Identifier: GPL-2.0

//! `make demo`, `make shell` and `make run`.

mod script;
mod steps;

use harness::{bail, ensure, Context, Result, Stack};
use script::Script;
use std::{env, fs, process::ExitCode};
use tavor::{Hosts, Topology};

/// One of the variables that the Makefile passes on with a prefix.
fn variable(name: &str) -> Option<String> {
    let value = env::var(format!("RUN_{name}")).ok();
    value.filter(|value| !value.trim().is_empty())
}

/// The HCAs that `HCA`, `HCAS` and `REPLACE` ask for.
fn hosts() -> Result<Hosts> {
    let count = |text: String| {
        (text.trim().parse().ok()).with_context(|| format!("HCAS is a number, not {text:?}"))
    };
    let names = variable("REPLACE").unwrap_or_default();
    let names = names
        .split(',')
        .map(str::trim)
        .filter(|name| !name.is_empty());
    Ok(Hosts {
        cards: testbed::named_cards()?,
        names: names.map(Into::into).collect(),
        count: variable("HCAS").map(count).transpose()?,
    })
}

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
    let hosts = hosts()?;
    let topology = topology()?.with_hosts(&hosts);
    let topology = topology.context(
        "cannot place the HCAs that HCA, HCAS and REPLACE (names with commas between them) ask for",
    )?;
    let words: Vec<_> = env::args().skip(1).collect();
    if words.first().is_some_and(|word| word == "--check") {
        for note in topology.notes() {
            eprintln!("ib-mad-rs: TOPOLOGY: {note}");
        }
    }
    let is_demo = words.iter().all(|word| word == "--check");
    ensure!(
        topology.cards().len() >= 2 || !is_demo,
        "the demo needs two HCAs: use \"make shell\" or \"make run\""
    );
    ensure!(
        topology.is_one_subnet() || !is_demo,
        "TOPOLOGY holds separate subnets, and the demo checks the whole of one: use \"make shell\" or \"make run\""
    );
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => steps::run(&topology)?,
        ["--shell"] => steps::shell(&topology)?,
        ["--run"] => return Script::from_env()?.run(&topology),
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
