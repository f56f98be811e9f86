// SPDX-License-Identifier: GPL-2.0

//! The log of events that `madctl` prints.

use super::MADCTL;
use crate::Cluster;
use harness::{ensure, Result};

/// Has `smpquery` time out, and gives the lines of the log that tell of it.
pub fn explain_a_timeout(c: &mut Cluster) -> Result<String> {
    let script = format!(
        "(! smpquery -C {} -t 100 nodeinfo 4242 2>&1) | grep 'node info query failed' >/dev/null
        {MADCTL} log --since 10m | grep 'lid 4242 '",
        c.device(1)
    );
    let lines = c.on(1).sh(&script)?;
    ensure!(
        lines.contains("event timeout") && lines.contains("attr NodeInfo"),
        "{lines}"
    );
    Ok(lines)
}
