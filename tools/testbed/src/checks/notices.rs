// SPDX-License-Identifier: GPL-2.0

//! Processes that share a subscription, by way of `samples/print_notices.c`.

use crate::{cluster::ACTIVE, Cluster};
use harness::{ensure, wait_for, Daemon, Result};
use std::net::Ipv6Addr;
use tavor::{Kind, PortId};

/// The HCA on which the subscribers run.
pub const SUBSCRIBER: usize = 1;

/// Whether the guest's stack offers the extensions to userspace.
pub fn has_extensions(c: &mut Cluster) -> bool {
    let stack = c.on(SUBSCRIBER).stack();
    stack.rust_core() && stack.rust_umad()
}

/// A CA's port that can leave the subnet without harm to the HCAs, and its GID.
///
/// A port remembers Reports for 30 seconds, and may give a gap notice for one that looks like an
/// earlier one. So tests that share a boot each choose their own `nth` such port.
pub fn bystander(c: &Cluster, nth: usize) -> Option<(PortId, Ipv6Addr)> {
    let fabric = c.emu.snapshot();
    let passive =
        (fabric.nodes.iter()).filter(|node| node.kind == Kind::Ca && node.tavor.is_none());
    let mut ports = passive.filter_map(|node| {
        let port = node.ports.iter().find(|port| port.state == ACTIVE)?;
        let id = PortId {
            node: node.guid,
            port: port.number,
        };
        Some((id, ((0xfe80 << 112) | u128::from(port.guid)).into()))
    });
    ports.nth(nth)
}

/// A running `print_notices`.
pub struct Printer(pub Daemon);

impl Printer {
    /// The command that subscribes to these traps, or that only listens.
    pub fn command(c: &Cluster, traps: &str) -> String {
        format!(
            "build/samples/print_notices {} 1 {traps}",
            c.device(SUBSCRIBER)
        )
    }

    /// Starts one, and waits until it would hear a notice.
    pub fn start(c: &mut Cluster, name: &str, traps: &str) -> Result<Self> {
        let script = format!("exec {}", Self::command(c, traps));
        let daemon = c.on(SUBSCRIBER).spawn(name, &script)?;
        daemon.wait_for_log(if traps.is_empty() {
            "listening"
        } else {
            "subscribed"
        })?;
        Ok(Self(daemon))
    }

    /// How often it has printed `text`.
    pub fn count(&self, text: &str) -> Result<usize> {
        Ok(self.0.log()?.matches(text).count())
    }

    /// Waits until it has printed `text` more than so many times.
    pub fn wait_for_more(&self, text: &str, than: usize) -> Result<()> {
        wait_for(&format!("another {text:?}"), || {
            Ok((self.count(text)? > than).then_some(()))
        })
    }
}

/// Takes a port out of the subnet and back in. Each printer must hear once that it left.
pub fn leave_and_return(
    c: &mut Cluster,
    (port, gid): (PortId, Ipv6Addr),
    printers: &[&Printer],
) -> Result<()> {
    let [back, gone] = [64, 65].map(|trap| format!("trap {trap} about GID {gid}\n"));
    let counts = |text: &str| {
        printers
            .iter()
            .map(|printer| printer.count(text))
            .collect::<Result<Vec<_>>>()
    };
    let await_all = |text: &str, before: &[usize]| {
        (printers.iter().zip(before))
            .try_for_each(|(printer, &count)| printer.wait_for_more(text, count))
    };
    let departures = counts(&gone)?;
    c.emu.pull(port)?;
    await_all(&gone, &departures)?;
    let returns = counts(&back)?;
    c.emu.plug(port)?;
    await_all(&back, &returns)?;
    let now = counts(&gone)?;
    let once = now
        .iter()
        .zip(&departures)
        .all(|(now, before)| *now == before + 1);
    ensure!(
        once,
        "the counts of trap 65 went from {departures:?} to {now:?}"
    );
    Ok(())
}
