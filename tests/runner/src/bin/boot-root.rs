// SPDX-License-Identifier: GPL-2.0

//! `boot-root ROOT RELEASE NAME SCRIPT KERNEL-ARGUMENTS [QEMU-ARGUMENT...]` boots another tree with its own kernel
//! and initramfs, and runs a script in it. The guest has the card that `HCA` names, or both if it names two models.

use harness::{bail, ensure, Config, Result, Stack};
use std::{env, time::Duration};
use tavor::{Emulator, Topology};
use testbed::Cards;

const LIMIT: Duration = Duration::from_secs(30 * 60);

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [root, release, name, script, kernel_args, qemu_args @ ..] = &arguments[..] else {
        bail!("usage: boot-root ROOT RELEASE NAME SCRIPT KERNEL-ARGUMENTS [QEMU-ARGUMENT...]");
    };
    let sockets = tempfile::tempdir()?;
    let Cards(cards) = Cards::from_env()?.unwrap_or_default();
    let _fabric = Emulator::start(&Topology::default().with_cards(cards), sockets.path())?;
    let mut config = Config::new(name)?;
    config.root = root.into();
    config.kernel = format!("{root}/boot/vmlinuz-{release}").into();
    config.initramfs = Some(format!("{root}/boot/initrd.img-{release}").into());
    config.kernel_modules = format!("/usr/lib/modules/{release}").into();
    config.kernel_args.push(kernel_args.clone());
    config.qemu_args.extend_from_slice(qemu_args);
    config.stack = Stack::C; // So the harness replaces no file: the tree decides what modprobe finds.
    config.load_stack = false;
    config.tavors.push(sockets.path().join("hca0.sock"));
    if cards[0] != cards[1] {
        config.tavors.push(sockets.path().join("hca1.sock"));
    }

    let mut guest = config.boot()?;
    let output = guest.run_for(script, LIMIT)?;
    ensure!(output.success(), "{}{}", output.stdout, output.stderr);
    guest.check()
}
