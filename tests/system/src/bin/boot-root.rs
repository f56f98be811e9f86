// SPDX-License-Identifier: GPL-2.0

//! `boot-root ROOT NAME SCRIPT` boots another tree, with a Tavor and no module loaded, and runs a script in it.

use harness::{bail, ensure, Config, Result, Stack};
use std::{env, time::Duration};
use tavor::{Emulator, Topology};

const LIMIT: Duration = Duration::from_secs(30 * 60);

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [root, name, script] = &arguments[..] else {
        bail!("usage: boot-root ROOT NAME SCRIPT");
    };
    let sockets = tempfile::tempdir()?;
    let _fabric = Emulator::start(&Topology::default(), sockets.path())?;
    let mut config = Config::new(name)?;
    config.root = root.into();
    config.stack = Stack::C; // So the harness replaces no file: the tree decides what modprobe finds.
    config.load_stack = false;
    config.tavors.push(sockets.path().join("hca0.sock"));

    let mut guest = config.boot()?;
    let output = guest.run_for(script, LIMIT)?;
    ensure!(output.success(), "{}{}", output.stdout, output.stderr);
    guest.check()
}
