// SPDX-License-Identifier: GPL-2.0

//! Boots guests in QEMU and runs tests in them. It runs inside `scripts/in-env`.
//!
//! ```no_run
//! # fn main() -> harness::Result<()> {
//! let mut guest = harness::Config::new("example")?.boot()?;
//! guest.sh("modprobe rdma_rxe")?;
//! guest.wait_until("test -d /sys/module/rdma_rxe")?;
//! guest.check()
//! # }
//! ```

mod arch;
mod config;
mod console;
mod guest;
mod kernel;
mod libtest;
mod runner;
mod stack;

pub use anyhow::{anyhow, bail, ensure, Context, Error, Result};
pub use arch::Arch;
pub use config::Config;
pub use guest::{Daemon, Guest, Output};
pub use libtest::run_guest_binary;
pub use runner::{Fixture, Runner};
pub use stack::Stack;

use std::time::{Duration, Instant};

/// A script that loads the loopback HCA and the kernel agent.
pub const LOAD_TEST_MODULES: &str =
    "for m in ib_loopback ib_mad_kagent; do insmod /modules/tests/$m.ko; done";

/// How long a command or a condition may take. It is far above the need, so that only a hang reaches it.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// Polls until `probe` gives a value, and fails after [`PATIENCE`].
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = probe()? {
            return Ok(value);
        }
        let waited = start.elapsed();
        ensure!(waited < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep((waited / 4).clamp(Duration::from_millis(2), Duration::from_secs(1)));
    }
}

/// Quotes `text` as one word for the guest's shell.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
