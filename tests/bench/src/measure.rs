// SPDX-License-Identifier: GPL-2.0

//! Runs cases on one stack.

use crate::cases::{Case, Kind};
use crate::{fabric::Subnet, history, machine, report::Results, Options};
use harness::{Result, Stack};
use serde::Serialize;

const COUNTED_ROUNDS: u32 = 3;
const TIMED_ROUNDS: u32 = 5;

/// The figures of a case's rounds.
#[derive(Clone, Debug, Serialize)]
pub struct Sample {
    /// Infinite, which is `null` in JSON, if the work never ended.
    pub median: f64,
    pub rounds: Vec<f64>,
}

impl Sample {
    pub fn new(rounds: Vec<f64>) -> Self {
        let mut sorted = rounds.clone();
        sorted.sort_by(f64::total_cmp);
        let median = sorted[sorted.len() / 2];
        Self { median, rounds }
    }

    /// The largest round less the smallest, as a share of the median.
    pub fn spread(&self) -> f64 {
        let extreme =
            |pick: fn(f64, f64) -> f64| self.rounds.iter().copied().fold(self.median, pick);
        (extreme(f64::max) - extreme(f64::min)) / self.median
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Instructions,
    Bytes,
    Nanoseconds,
    Messages,
    Percent,
}

pub fn run(stack: Stack, options: &Options, results: &mut Results) -> Result<()> {
    let select = |wanted: &dyn Fn(&Case) -> bool| -> Vec<_> {
        let affordable = |case: &&Case| !case.large || options.large || stack == Stack::Rust;
        let cases = options.cases.iter().filter(affordable);
        cases.filter(|case| wanted(case)).collect()
    };
    let mut note = |case: &Case, unit, rounds| results.add(case, stack, unit, Sample::new(rounds));

    let counted = select(&|case| {
        matches!(
            case.kind,
            Kind::Cost | Kind::Memory | Kind::Wait | Kind::Loss
        )
    });
    if !counted.is_empty() {
        eprintln!("Counting on {stack}");
        let mut guest = machine::boot(&machine::counting("bench-count", stack)?)?;
        for case in counted {
            let unit = match case.kind {
                Kind::Memory => Unit::Bytes,
                Kind::Wait => Unit::Nanoseconds,
                Kind::Loss => Unit::Messages,
                _ => Unit::Instructions,
            };
            let rounds = case.rounds(COUNTED_ROUNDS);
            note(case, unit, machine::run(&mut guest, case, true, rounds)?);
        }
    }
    for case in select(&|case| case.kind == Kind::History && stack == Stack::Rust) {
        note(case, Unit::Percent, vec![history::share(case)?]);
    }
    if options.count_only {
        return Ok(());
    }

    let timed = select(&|case| matches!(case.kind, Kind::Cost | Kind::Time) && !case.large);
    if !timed.is_empty() {
        eprintln!("Timing {stack} on two CPUs");
        let mut guest = machine::boot_timing(stack)?;
        for case in timed {
            let rounds = machine::run(&mut guest, case, false, case.rounds(TIMED_ROUNDS))?;
            note(case, Unit::Nanoseconds, rounds);
        }
    }

    let whole = select(&|case| case.kind == Kind::Fabric);
    if !whole.is_empty() {
        eprintln!("Timing OpenSM on {stack}");
        let mut subnet = Subnet::start(stack)?;
        for case in whole {
            note(case, Unit::Nanoseconds, subnet.run(case)?);
        }
    }
    Ok(())
}
