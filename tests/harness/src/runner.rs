// SPDX-License-Identifier: GPL-2.0

//! Runs groups of tests that share a boot, and reports in the form of `cargo test`.

use crate::{anyhow, Guest, Result};
use std::{
    env,
    panic::{catch_unwind, AssertUnwindSafe},
    process::ExitCode,
    time::Instant,
};

/// What the tests of a group share: one or more guests, and whatever they are cabled to.
pub trait Fixture {
    /// Whether it can serve the next test after one has failed, provided that it passes its check.
    const SURVIVES_FAILURE: bool = false;

    /// Runs after each test. An error fails the test, and the next one gets a new fixture.
    fn check(&mut self) -> Result<()>;

    /// Runs after the last test, and counts as one more unless it gives `None`.
    fn find_leaks(&mut self) -> Option<Result<()>> {
        None
    }
}

impl Fixture for Guest {
    const SURVIVES_FAILURE: bool = true;

    fn check(&mut self) -> Result<()> {
        Guest::check(self)
    }

    fn find_leaks(&mut self) -> Option<Result<()>> {
        Guest::find_leaks(self)
    }
}

/// Selects, runs and counts tests.
#[derive(Default)]
pub struct Runner {
    patterns: Vec<String>,
    skipped: Vec<String>,
    passed: usize,
    failed: Vec<String>,
}

impl Runner {
    /// Runs the tests whose `GROUP::NAME` contains a word of `TESTS`, or all if it has none.
    pub fn from_env() -> Self {
        let patterns = env::var("TESTS").unwrap_or_default();
        Self {
            patterns: patterns.split_whitespace().map(Into::into).collect(),
            ..Self::default()
        }
    }

    /// Leaves out the tests whose `GROUP::NAME` contains one of these words.
    pub fn skipping(mut self, words: &[String]) -> Self {
        self.skipped = words.into();
        self
    }

    /// Whether this test is to run. One that is asked for and left out is reported as skipped.
    fn selects(&self, name: &str) -> bool {
        let has = |words: &[String]| words.iter().any(|word| name.contains(word));
        let is_wanted = self.patterns.is_empty() || has(&self.patterns);
        if is_wanted && has(&self.skipped) {
            println!("test {name} ... skipped");
            return false;
        }
        is_wanted
    }

    /// Runs tests in order. `boot` is called for the first selected one, and again after a wreck.
    /// A test fails by an error or a panic.
    pub fn group<F: Fixture>(
        &mut self,
        group: &str,
        mut boot: impl FnMut() -> Result<F>,
        tests: &[(impl AsRef<str>, impl Fn(&mut F) -> Result<()>)],
    ) {
        let mut kept = None;
        let mut cannot_boot = false;
        for (name, test) in tests {
            let name = format!("{group}::{}", name.as_ref());
            if !self.selects(&name) {
                continue;
            }
            let fixture = match kept.take() {
                Some(fixture) => Ok(fixture),
                None if cannot_boot => Err(anyhow!("the group's set-up failed")),
                None => caught(&mut boot),
            };
            cannot_boot = fixture.is_err();
            let start = Instant::now();
            let result = fixture.and_then(|mut fixture| {
                let result = caught(|| test(&mut fixture));
                let health = fixture.check();
                if health.is_ok() && (result.is_ok() || F::SURVIVES_FAILURE) {
                    kept = Some(fixture);
                }
                match (result, health) {
                    (Err(error), Err(fault)) => Err(anyhow!("{error:#}\n{fault:#}")),
                    (result, health) => result.and(health),
                }
            });
            self.record(name, result, start);
        }
        let start = Instant::now();
        if let Some(result) = kept.as_mut().and_then(F::find_leaks) {
            self.record(format!("{group}::nothing_has_leaked"), result, start);
        }
    }

    pub(crate) fn record(&mut self, name: String, result: Result<()>, start: Instant) {
        let seconds = start.elapsed().as_secs_f32();
        match result {
            Ok(()) => {
                println!("test {name} ... ok ({seconds:.1} s)");
                self.passed += 1;
            }
            Err(error) => {
                let error = format!("{error:#}").trim_end().replace('\n', "\n    ");
                println!("test {name} ... FAILED ({seconds:.1} s)\n    {error}");
                self.failed.push(name);
            }
        }
    }

    /// Adds the results of a runner that worked beside this one.
    pub fn merge(&mut self, other: Self) {
        self.passed += other.passed;
        self.failed.extend(other.failed);
    }

    /// Prints the totals, and gives the program's exit status.
    pub fn finish(self) -> ExitCode {
        let (passed, failed) = (self.passed, self.failed.len());
        for name in &self.failed {
            println!("failed: {name}");
        }
        let verdict = if failed == 0 { "ok" } else { "FAILED" };
        println!("test result: {verdict}. {passed} passed; {failed} failed;");
        ExitCode::from(u8::from(failed != 0))
    }
}

fn caught<T>(run: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| Err(anyhow!("it panicked: see above")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{bail, ensure};

    struct Fake {
        wrecked: bool,
    }

    impl Fixture for Fake {
        fn check(&mut self) -> Result<()> {
            ensure!(!self.wrecked, "wrecked");
            Ok(())
        }
    }

    type Test = (&'static str, fn(&mut Fake) -> Result<()>);

    const TESTS: [Test; 5] = [
        ("first", |_| Ok(())),
        ("wrecks", |fake| {
            fake.wrecked = true;
            Ok(())
        }),
        ("errs", |_| bail!("no")),
        ("panics", |_| panic!("no")),
        ("last", |_| Ok(())),
    ];

    fn boots(runner: &mut Runner) -> usize {
        let mut boots = 0;
        let boot = || {
            boots += 1;
            Ok(Fake { wrecked: false })
        };
        runner.group("g", boot, &TESTS);
        boots
    }

    #[test]
    fn each_kind_of_failure_counts_and_brings_a_new_fixture() {
        let mut runner = Runner::default();
        assert_eq!(boots(&mut runner), 4);
        assert_eq!(runner.passed, 2);
        assert_eq!(runner.failed, ["g::wrecks", "g::errs", "g::panics"]);
    }

    #[test]
    fn a_group_with_no_selected_test_does_not_boot() {
        let mut runner = Runner::default();
        runner.patterns.push("other".into());
        assert_eq!(boots(&mut runner), 0);
    }

    #[test]
    fn skipped_tests_do_not_run() {
        let mut runner = Runner::default().skipping(&["cks".into(), "g::errs".into()]);
        boots(&mut runner);
        assert_eq!(runner.passed, 2);
        assert_eq!(runner.failed, ["g::panics"]);
    }

    #[test]
    fn a_failed_boot_fails_every_test() {
        let mut runner = Runner::default();
        runner.group("g", || bail!("no"), &TESTS);
        assert_eq!((runner.passed, runner.failed.len()), (0, TESTS.len()));
    }
}
