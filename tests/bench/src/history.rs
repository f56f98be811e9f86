// SPDX-License-Identifier: GPL-2.0

//! What the log and the histograms cost. They cannot be turned off, so the cost is read from a profile.

use crate::{cases::Case, profile::Profiler};
use harness::{ensure, Result, Stack};
use std::process::Command;

/// The source files that keep them.
const SOURCES: [&str; 4] = ["/journal.rs", "/latency.rs", "/record.rs", "/history.rs"];
/// The functions that read the clock for them. Every other caller's reads are counted too.
const CLOCK: [&str; 3] = ["ktime_get", "read_tsc", "rdma::os::clock::micros"];

/// The percentage of a case's instructions that come from those files, inlined or not, or read the clock.
pub fn share(case: &Case) -> Result<f64> {
    let mut profiler = Profiler::boot(Stack::Rust)?;
    let text = profiler.guest.read("/sys/module/ib_core/sections/.text")?;
    let text = u64::from_str_radix(text.trim_start_matches("0x"), 16)?;
    let counts = profiler.count(case)?;
    let symbols = profiler.symbols();

    let (mut clock, mut ours) = (0, Vec::new());
    for &(address, runs) in &counts {
        let (module, name) = symbols.at(address);
        if CLOCK.contains(&format!("{:#}", rustc_demangle::demangle(name)).as_str()) {
            clock += runs;
        } else if module == "[ib_core]" && address >= text {
            ours.push((address - text, runs));
        }
    }
    let mut command = Command::new("addr2line");
    command.args(["--addresses", "--inlines", "--section=.text", "--exe"]);
    command.arg(profiler.modules.join("ib_core.ko"));
    command.args(ours.iter().map(|(offset, _)| format!("{offset:#x}")));
    let places = String::from_utf8(command.output()?.stdout)?;
    let kept = in_sources(&places).zip(&ours).filter(|(is_in, _)| *is_in);
    let kept: u64 = kept.map(|(_, (_, runs))| runs).sum();
    ensure!(
        kept != 0,
        "addr2line finds none of {SOURCES:?} in ib_core.ko"
    );
    let total: u64 = counts.iter().map(|(_, runs)| runs).sum();
    Ok(100.0 * (kept + clock) as f64 / total as f64)
}

/// For each address in `addr2line`'s output, whether its code or a caller that it is inlined in counts.
fn in_sources(places: &str) -> impl Iterator<Item = bool> + '_ {
    let records = places.split("\n0x");
    records.map(|record| SOURCES.iter().any(|file| record.contains(file)))
}

#[test]
fn code_counts_where_it_is_inlined() {
    let places = "0x10\n/core/num.rs:7\n/proto/latency.rs:9\n/mad/qp.rs:3\n0x14\n/mad/qp.rs:4\n";
    assert_eq!(Vec::from_iter(in_sources(places)), [true, false]);
}
