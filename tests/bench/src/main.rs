// SPDX-License-Identifier: GPL-2.0

//! `make bench` and `make profile`. `Documentation/performance.md` describes the method.

mod cases;
mod chart;
mod fabric;
mod history;
mod machine;
mod measure;
mod profile;
mod report;

use cases::{Case, Kind, CASES};
use harness::{bail, ensure, Context, Result, Stack};
use report::Results;
use std::{env, fs};

const USAGE: &str = "usage: bench [--profile] [--large] [--count-only] [--update-docs] [CASE]...";
const OUTPUT: &str = "build/bench";
const PAGE: &str = "Documentation/performance.md";
const CHART: &str = "Documentation/performance.svg";
const BEGIN: &str = "<!-- make bench: begin -->\n";
const END: &str = "\n<!-- make bench: end -->";

pub struct Options {
    cases: Vec<Case>,
    /// Run C's largest cases too.
    large: bool,
    /// Take no wall times.
    count_only: bool,
}

fn main() -> Result<()> {
    let mut args = pico_args::Arguments::from_env();
    let [check, profiling, large, count_only, update_docs] = [
        "--check",
        "--profile",
        "--large",
        "--count-only",
        "--update-docs",
    ]
    .map(|flag| args.contains(flag));
    let names = args.finish().join(" ".as_ref());
    let mut cases = choose(&names.to_string_lossy())?;
    let stacks = match env::var("STACK").unwrap_or_default().trim() {
        "" if !profiling => vec![Stack::C, Stack::Rust],
        _ => vec![Stack::from_env()?],
    };
    if profiling {
        if names.is_empty() {
            cases = choose("request")?;
        }
        let counted = cases.iter().all(|case| case.kind == Kind::Cost);
        ensure!(
            counted,
            "only a case that counts instructions has a profile"
        );
    } else {
        let plain = |stack: &Stack| matches!(stack, Stack::C | Stack::Rust);
        ensure!(
            stacks.iter().all(plain),
            "the benchmark's STACK is rust or c"
        );
    }
    let whole = names.is_empty() && stacks.len() == 2 && !count_only;
    ensure!(
        whole || !update_docs,
        "only a run of every case on both stacks can update the page"
    );
    if check {
        return Ok(());
    } else if profiling {
        return profile::run(stacks[0], &cases);
    }

    let options = Options {
        cases,
        large,
        count_only,
    };
    let mut results = Results::default();
    // What was measured before a failure is still reported.
    let run = |&stack| measure::run(stack, &options, &mut results);
    let outcomes: Vec<_> = stacks.iter().map(run).collect();
    let outcome: Result<()> = outcomes.into_iter().collect();
    publish(&results, update_docs && outcome.is_ok())?;
    outcome
}

/// The named cases, or all.
fn choose(names: &str) -> Result<Vec<Case>> {
    let names = names.to_lowercase().replace(',', " ");
    let names: Vec<_> = names.split_whitespace().collect();
    let known: Vec<_> = CASES.iter().map(|case| case.name).collect();
    if let Some(name) = names.iter().find(|name| !known.contains(name)) {
        bail!(
            "there is no case {name:?}. The cases are: {}\n{USAGE}",
            known.join(" ")
        );
    }
    let wanted = |case: &Case| names.is_empty() || names.contains(&case.name);
    Ok(CASES.iter().copied().filter(wanted).collect())
}

fn publish(results: &Results, update_docs: bool) -> Result<()> {
    let (tables, chart) = (results.tables(), chart::svg(results));
    println!("{tables}");
    fs::create_dir_all(OUTPUT)?;
    fs::write(
        format!("{OUTPUT}/results.json"),
        serde_json::to_string_pretty(results)? + "\n",
    )?;
    fs::write(format!("{OUTPUT}/chart.svg"), &chart)?;
    println!("The rounds and the chart are in {OUTPUT}/");
    if update_docs {
        let page = fs::read_to_string(PAGE)?;
        let parts = page.split_once(BEGIN).zip(page.split_once(END));
        let ((before, _), (_, after)) = parts.context("the page has lost its markers")?;
        fs::write(PAGE, [before, BEGIN, &tables, END, after].concat())?;
        fs::write(CHART, chart)?;
        println!("Updated {PAGE} and {CHART}");
    }
    Ok(())
}
