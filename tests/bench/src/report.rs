// SPDX-License-Identifier: GPL-2.0

//! The results, and their tables in Markdown.

use crate::cases::{Case, Kind, Mark, CASES};
use crate::measure::{Sample, Unit};
use harness::Stack;
use serde::Serialize;
use std::collections::BTreeMap;

/// Samples by case, unit and stack.
#[derive(Default, Serialize)]
pub struct Results(BTreeMap<&'static str, BTreeMap<Unit, BTreeMap<&'static str, Sample>>>);

impl Results {
    pub fn add(&mut self, case: &Case, stack: Stack, unit: Unit, sample: Sample) {
        eprintln!("  {:16}{:>24}", case.name, with_spread(&sample, unit));
        let units = self.0.entry(case.name).or_default();
        units.entry(unit).or_default().insert(stack.name(), sample);
    }

    fn get(&self, case: &str, unit: Unit, stack: Stack) -> Option<&Sample> {
        self.0.get(case)?.get(&unit)?.get(stack.name())
    }

    /// C's figure divided by ours.
    pub fn ratio(&self, case: &Case, unit: Unit) -> Option<f64> {
        let [c, ours] = [Stack::C, Stack::Rust].map(|stack| self.get(case.name, unit, stack));
        Some(c?.median / ours?.median).filter(|ratio| ratio.is_finite())
    }

    /// A mark of the case, and whether our stack meets it.
    fn verdict(&self, case: &Case, mark: Mark, unit: Unit) -> String {
        let ours = |name| Some(self.get(name, unit, Stack::Rust)?.median);
        let (mark, met) = match mark {
            Mark::None => return String::new(),
            Mark::Both(first, second) => {
                return [first, second]
                    .map(|&mark| self.verdict(case, mark, unit))
                    .join("; ")
            }
            Mark::Extra(most) => {
                let both = ours(case.name).zip(self.get(case.name, unit, Stack::C));
                let met = both.map(|(own, c)| own - c.median <= most);
                (format!("{} more than C", figure(most, unit)), met)
            }
            Mark::Ratio(least) => {
                let met = self.ratio(case, unit).map(|ratio| ratio >= least);
                (format!("ratio {least}"), met)
            }
            Mark::Below(most) => (figure(most, unit), ours(case.name).map(|own| own <= most)),
            Mark::Within(most, base) => match ours(case.name).zip(ours(base)) {
                Some((own, other)) => {
                    let growth = own / other;
                    let mark = format!("{most} times `{base}`, is {growth:.2}");
                    (mark, Some(growth <= most))
                }
                None => (format!("{most} times `{base}`"), None),
            },
        };
        match met {
            Some(true) => format!("{mark}: met"),
            Some(false) => format!("{mark}: **missed**"),
            None => mark,
        }
    }

    fn row(&self, case: &Case, unit: Unit, marked: bool) -> Option<String> {
        self.0.get(case.name)?.get(&unit)?;
        let cell = |stack| match self.get(case.name, unit, stack) {
            Some(sample) if unit == Unit::Nanoseconds => with_spread(sample, unit),
            Some(sample) => figure(sample.median, unit),
            None if case.kind == Kind::History => "none".into(),
            None => "not run".into(),
        };
        let ratio = self.ratio(case, unit).map(|ratio| match ratio {
            100.0.. => grouped(ratio as u64),
            _ => format!("{ratio:.2}"),
        });
        let mut row = format!(
            "| {:14} | {:43} | {:>16} | {:>16} | {:>6} |",
            case.name,
            case.title,
            cell(Stack::C),
            cell(Stack::Rust),
            ratio.unwrap_or_default()
        );
        if marked {
            row += &format!(" {} |", self.verdict(case, case.mark, unit));
        }
        Some(row + "\n")
    }

    /// A table for each kind of figure that was measured.
    pub fn tables(&self) -> String {
        let tables = [
            (
                "Waiting for others, in guest time",
                Kind::Wait,
                Unit::Nanoseconds,
                true,
            ),
            ("Messages lost", Kind::Loss, Unit::Messages, true),
            (
                "Whole jobs, in guest time",
                Kind::Fabric,
                Unit::Nanoseconds,
                true,
            ),
            (
                "Instructions per operation",
                Kind::Cost,
                Unit::Instructions,
                true,
            ),
            (
                "Wall time per operation",
                Kind::Cost,
                Unit::Nanoseconds,
                false,
            ),
            (
                "Floods and loss, in wall time",
                Kind::Time,
                Unit::Nanoseconds,
                true,
            ),
            ("Memory, in bytes", Kind::Memory, Unit::Bytes, true),
            ("Share of instructions", Kind::History, Unit::Percent, true),
        ];
        let mut text = String::new();
        for (title, kind, unit, marked) in tables {
            let cases = CASES.iter().filter(|case| case.kind == kind);
            let rows: String = cases
                .filter_map(|case| self.row(case, unit, marked))
                .collect();
            let (mark, rule) = if marked {
                (" Mark |", "---|")
            } else {
                ("", "")
            };
            if !rows.is_empty() {
                text += &format!(
                    "\n### {title}\n\n| {:14} | {:43} | {:>16} | {:>16} |  Ratio |{mark}\n\
                     |---|---|--:|--:|--:|{rule}\n{rows}",
                    "Case", "Work", "C", "Rust"
                );
            }
        }
        text
    }
}

fn with_spread(sample: &Sample, unit: Unit) -> String {
    let median = figure(sample.median, unit);
    match sample.spread() {
        spread if spread.is_finite() && sample.rounds.len() > 1 => {
            format!("{median} ({:.0}%)", 100.0 * spread)
        }
        _ => median,
    }
}

fn figure(value: f64, unit: Unit) -> String {
    match (unit, value) {
        (_, f64::INFINITY) => "not in 10 s".into(),
        (Unit::Nanoseconds, 1e9..) => format!("{:.1} s", value / 1e9),
        (Unit::Nanoseconds, 1e6..) => format!("{:.1} ms", value / 1e6),
        (Unit::Nanoseconds, _) => format!("{:.0} µs", value / 1e3),
        (Unit::Percent, _) => format!("{value:.1}%"),
        _ => grouped(value.round() as u64),
    }
}

fn grouped(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), number % 1000),
    }
}

#[test]
fn marks_are_judged_by_the_median() {
    let mut results = Results::default();
    let mut add = |name, stack, rounds: &[f64]| {
        let case = CASES.iter().find(|case| case.name == name).unwrap();
        results.add(case, stack, Unit::Instructions, Sample::new(rounds.into()));
    };
    add("request", Stack::C, &[14_000.0, 90_000.0, 13_000.0]);
    add("request", Stack::Rust, &[10_000.0]);
    add("post-1k", Stack::Rust, &[1000.0]);
    add("post-100k", Stack::Rust, &[1160.0]);
    add("close-400", Stack::Rust, &[10_000.0]);
    add("close-4k", Stack::Rust, &[14_000.0]);
    let text = results.tables().replace(' ', "");
    assert!(
        text.contains("|14,000|10,000|1.40|ratio1.25:met|"),
        "{text}"
    );
    assert!(text.contains("|notrun|1,000||ratio1|"), "{text}");
    let both = "|15,000:met;1.3times`close-400`,is1.40:**missed**|";
    assert!(text.contains(both), "{text}");
    assert!(text.contains("is1.16:**missed**|"), "{text}");
}
