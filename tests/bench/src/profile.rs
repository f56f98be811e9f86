// SPDX-License-Identifier: GPL-2.0

//! Instructions per operation, by function.

use crate::{cases::Case, machine};
use harness::{Context, Guest, Result, Stack};
use std::collections::{BTreeMap, HashMap};
use std::{fmt::Write, fs, path::PathBuf};

const PLUGIN: &str = "/src/build/cargo/debug/libbench_plugin.so";
const KERNEL_START: u64 = 1 << 63;
/// How many functions are shown. The file has them all.
const SHOWN: usize = 50;

/// Each function's module and name, by its address.
pub struct Symbols<'a>(BTreeMap<u64, (&'a str, &'a str)>);

impl<'a> Symbols<'a> {
    fn parse(kallsyms: &'a str) -> Self {
        let symbol = |line: &'a str| {
            let mut words = line.split_whitespace();
            let address = u64::from_str_radix(words.next()?, 16).ok()?;
            let (kind, name) = (words.next()?, words.next()?);
            let module = words.next().unwrap_or("[kernel]");
            ("tTwW".contains(kind) && address >= KERNEL_START).then_some((address, (module, name)))
        };
        Self(kallsyms.lines().filter_map(symbol).collect())
    }

    pub fn at(&self, address: u64) -> (&'a str, &'a str) {
        let before = self.0.range(..=address).next_back();
        before.map_or(("[user]", "the client"), |(_, symbol)| *symbol)
    }
}

/// A guest whose instructions are counted.
pub struct Profiler {
    pub guest: Guest,
    /// The folder of our modules.
    pub modules: PathBuf,
    kallsyms: String,
}

impl Profiler {
    pub fn boot(stack: Stack) -> Result<Self> {
        let mut config = machine::counting("profile", stack)?;
        let plugin = format!("{PLUGIN},out={}", config.logs().join("counts").display());
        config.qemu_args.extend(["-plugin".into(), plugin]);
        let mut guest = machine::boot(&config)?;
        guest.sh("cat /proc/kallsyms >/tmp/kallsyms; cp /tmp/kallsyms /out/")?;
        Ok(Self {
            kallsyms: fs::read_to_string(guest.logs().join("kallsyms"))?,
            modules: config.our_modules,
            guest,
        })
    }

    pub fn symbols(&self) -> Symbols<'_> {
        Symbols::parse(&self.kallsyms)
    }

    /// Runs a round, and gives the address of each instruction with the number of its runs.
    pub fn count(&mut self, case: &Case) -> Result<Vec<(u64, u64)>> {
        machine::run(&mut self.guest, case, true, 1)?;
        let kept = self.guest.logs().join(format!("{}.counts", case.name));
        fs::rename(self.guest.logs().join("counts"), &kept)?;
        let parse = |line: &str| {
            let (address, runs) = line.split_once(' ').context("a bad line of counts")?;
            Ok((u64::from_str_radix(address, 16)?, runs.parse()?))
        };
        fs::read_to_string(kept)?.lines().map(parse).collect()
    }
}

pub fn run(stack: Stack, cases: &[Case]) -> Result<()> {
    let mut profiler = Profiler::boot(stack)?;
    for case in cases {
        let text = describe(&profiler.count(case)?, &profiler.symbols(), case.ops)?;
        let logs = profiler.guest.logs();
        let file = logs.join(format!("{}.txt", case.name));
        fs::write(&file, &text)?;
        println!("\n{} on {stack}: instructions per operation", case.title);
        text.lines().take(SHOWN).for_each(|line| println!("{line}"));
        println!(
            "The whole list is in {}",
            file.strip_prefix("/src")?.display()
        );
    }
    Ok(())
}

/// The total, then each module, then each function, with the dearest first.
fn describe(counts: &[(u64, u64)], symbols: &Symbols<'_>, ops: u32) -> Result<String> {
    let (mut modules, mut functions) = (HashMap::new(), HashMap::new());
    for &(address, runs) in counts {
        let (module, name) = symbols.at(address);
        let cost = runs as f64 / f64::from(ops);
        let function = format!("{:#} {module}", rustc_demangle::demangle(name));
        *modules.entry(module.to_owned()).or_insert(0.0) += cost;
        *functions.entry(function).or_insert(0.0) += cost;
    }
    let total: f64 = modules.values().sum();
    let mut text = format!("{total:12.1} 100.0% in all\n");
    for costs in [modules, functions] {
        let mut costs = Vec::from_iter(costs);
        costs.sort_by(|a, b| b.1.total_cmp(&a.1));
        for (name, cost) in costs {
            writeln!(text, "{cost:12.1} {:5.1}% {name}", 100.0 * cost / total)?;
        }
        text.push('\n');
    }
    Ok(text)
}

#[test]
fn instructions_add_up_by_function_and_module() {
    let symbols = Symbols::parse(
        "ffffffff81000000 T schedule\nffffffff81000010 d a_variable\n\
         ffffffffc0000000 t _RNvCs1_3mad4post\t[ib_core]\n",
    );
    let counts = [
        (0xffff_ffff_8100_0000, 60),
        (0xffff_ffff_8100_0020, 60),
        (0xffff_ffff_c000_0004, 50),
        (0x5555, 30),
    ];
    let text = describe(&counts, &symbols, 10).unwrap();
    let lines: Vec<_> = text.lines().map(str::trim).collect();
    assert_eq!(lines[..2], ["20.0 100.0% in all", "12.0  60.0% [kernel]"]);
    assert_eq!(lines[6], "5.0  25.0% mad::post [ib_core]");
    assert_eq!(lines[7], "3.0  15.0% the client [user]");
}
