// SPDX-License-Identifier: GPL-2.0

//! Times rounds of work, and prints the nanoseconds per operation of each.

#[path = "../plugin/marks.rs"]
mod marks;

use std::time::{Duration, Instant};
use std::{arch::asm, fs, thread};

/// Long enough for work that a stack puts off, such as reaping sends, to be done and counted.
const SETTLE: Duration = Duration::from_millis(30);

/// How long something may take before it counts as never done.
pub const LIMIT: Duration = Duration::from_secs(10);

pub struct Meter {
    /// Count the time for which CPU 0 runs tasks, not the time that passes.
    pub busy: bool,
    pub rounds: u32,
    /// The operations in a round.
    pub ops: u32,
}

impl Meter {
    /// Measures `work`, which does as many operations as it is told.
    pub fn repeat(&self, mut work: impl FnMut(u32)) {
        self.repeat_with(|| (), |(), ops| work(ops));
    }

    /// The same, with a fresh state for each round, whose making and dropping is not counted.
    pub fn repeat_with<T>(&self, mut make: impl FnMut() -> T, mut work: impl FnMut(&mut T, u32)) {
        work(&mut make(), self.ops.div_ceil(4).min(1000)); // This warms the caches.
        for _ in 0..self.rounds {
            let mut state = make();
            let nanos = self.time(|| work(&mut state, self.ops));
            println!("{}", nanos as f64 / f64::from(self.ops));
        }
    }

    fn time(&self, work: impl FnOnce()) -> u64 {
        thread::sleep(SETTLE);
        let (busy, start) = (busy_nanos(), Instant::now());
        mark::<{ marks::START }>();
        work();
        let passed = start.elapsed();
        thread::sleep(SETTLE);
        mark::<{ marks::STOP }>();
        if self.busy {
            busy_nanos() - busy
        } else {
            passed.as_nanos() as u64
        }
    }
}

/// The scheduler adds to this sum at each switch, so it is exact just after a sleep.
fn busy_nanos() -> u64 {
    let text = fs::read_to_string("/proc/schedstat").unwrap();
    let (_, fields) = text.split_once("cpu0 ").unwrap();
    fields.split(' ').nth(6).unwrap().parse().unwrap()
}

fn mark<const MARK: u64>() {
    // SAFETY: It only sets a register that is declared as overwritten.
    unsafe { asm!("movabs rax, {}", const MARK, out("rax") _, options(nostack)) };
}
