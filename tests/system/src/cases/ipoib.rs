// SPDX-License-Identifier: GPL-2.0

//! IP over InfiniBand between two guests: multicast joins and path queries by the kernel's SA client.

use crate::{checks, Cluster};
use harness::{ensure, wait_for, Result};
use tavor::Record;

/// The group that OpenSM creates first, which is IPoIB's broadcast group.
const BROADCAST_LID: u16 = 0xc000;

/// How many switches forward the broadcast group to their Tavor, which is on port 1.
fn members(c: &Cluster) -> usize {
    let fabric = c.emu.snapshot();
    let groups = checks::switches(&fabric).flat_map(|switch| &switch.multicast);
    groups
        .filter(|(lid, ports)| *lid == BROADCAST_LID && ports.contains(&1))
        .count()
}

fn wait_for_members(c: &Cluster, count: usize) -> Result<()> {
    wait_for(&format!("{count} members of the broadcast group"), || {
        Ok((members(c) == count).then_some(()))
    })
}

pub fn joins_and_pings(c: &mut Cluster) -> Result<()> {
    ensure!(members(c) == 0, "the group has members already");
    c.emu.start_recording();
    for hca in 0..2 {
        c.on(hca).sh(&format!(
            "modprobe ib_ipoib
            ip address add 192.0.2.{}/24 dev ib0
            ip link set ib0 up",
            hca + 1
        ))?;
    }
    wait_for_members(c, 2)?;

    for hca in 0..2 {
        let peer = format!("192.0.2.{}", 2 - hca);
        c.on(hca).wait_until(&format!("ping -c 1 {peer}"))?;
        // Each of these takes three datagrams, and ping compares the bytes that come back.
        let before = c.emu.counts(hca)?.ud_received;
        let text = c
            .on(hca)
            .sh(&format!("ping -A -c 5 -w 120 -s 5000 -p a55a {peer}"))?;
        ensure!(
            !text.contains("wrong data") && !text.contains("DUP"),
            "{text}"
        );
        let received = c.emu.counts(hca)?.ud_received - before;
        ensure!(received >= 15, "only {received} datagrams came back");
    }

    let wire = c.emu.stop_recording();
    for (hca, (what, attribute)) in
        (0..2).flat_map(|hca| [(hca, ("a join", 0x38)), (hca, ("a path query", 0x35))])
    {
        let granted = |mad: &Record| {
            (mad.to, mad.class(), mad.method(), mad.attribute())
                == (
                    Some(c.emu.tavor(hca)),
                    Some(0x03),
                    Some(0x81),
                    Some(attribute),
                )
                && mad.bytes[4..6] == [0, 0]
        };
        ensure!(
            wire.iter().any(granted),
            "the SA never answered {what} from Tavor {hca}"
        );
    }

    for hca in 0..2 {
        c.on(hca).sh("rmmod ib_ipoib")?;
    }
    wait_for_members(c, 0)
}
