// SPDX-License-Identifier: GPL-2.0

//! Captures by `madctl` in the guest, read by tshark on the host.

use crate::Cluster;
use harness::{ensure, Context, Daemon, Result};
use std::{
    path::{Path, PathBuf},
    process::Command,
};

/// Where a guest finds `madctl`.
pub const MADCTL: &str = "/src/build/cargo/debug/madctl";

/// A capture of every MAD of the first guest.
pub struct Capture {
    monitor: Daemon,
    file: PathBuf,
}

impl Capture {
    /// Starts one.
    pub fn start(c: &mut Cluster) -> Result<Self> {
        let guest = c.on(0);
        let script = format!("exec {MADCTL} monitor --buffer 32768 -w /out/mads.pcapng");
        let monitor = guest.spawn("monitor", &script)?;
        monitor.wait_for_log("capturing")?;
        let file = guest.logs().join("mads.pcapng");
        Ok(Self { monitor, file })
    }

    /// Ends it. Gives the file, and how many MADs `madctl` says that it has captured and lost.
    pub fn finish(self, c: &mut Cluster) -> Result<(PathBuf, usize, usize)> {
        c.on(0).stop(&self.monitor)?;
        let log = self.monitor.log()?;
        let mut numbers = log.split(' ').filter_map(|word| word.parse().ok());
        let (captured, lost) = (numbers.next().zip(numbers.next())).context(log.clone())?;
        Ok((self.file, captured, lost))
    }
}

/// What tshark makes of a file: these fields of each packet. Fails if it calls one malformed.
pub fn dissect<const N: usize>(file: &Path, fields: [&str; N]) -> Result<Vec<[String; N]>> {
    let mut tshark = Command::new("tshark");
    tshark
        .args(["-n", "-T", "fields", "-e", "_ws.malformed", "-r"])
        .arg(file);
    let output = tshark
        .args(fields.map(|field| format!("-e{field}")))
        .output()?;
    ensure!(
        output.status.success(),
        "tshark: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    let packet = |line: &str| {
        let mut values = line.split('\t');
        ensure!(values.next() == Some(""), "tshark: {line}");
        Ok(fields.map(|_| values.next().unwrap_or_default().into()))
    };
    String::from_utf8_lossy(&output.stdout)
        .lines()
        .map(packet)
        .collect()
}
