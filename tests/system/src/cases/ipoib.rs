// SPDX-License-Identifier: GPL-2.0

//! IP over InfiniBand between two guests: multicast joins and path queries by the kernel's SA client.

use crate::{
    checks,
    cluster::{ACTIVE, PARTITIONS},
    Cluster,
};
use harness::{ensure, wait_for, Result};
use tavor::Record;

/// The group that OpenSM creates first, which is IPoIB's broadcast group.
const BROADCAST_LID: u16 = 0xc000;
/// The first three bytes of the addresses on the default partition.
const NETWORK: &str = "192.0.2";

/// How many switches forward the broadcast group to their HCA, which is on port 1.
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

/// Gives an HCA's interface an address in `NETWORK.0/24`, and brings it up.
fn raise(c: &mut Cluster, hca: usize, interface: &str, network: &str) -> Result<()> {
    let script = format!(
        "ip address add {network}.{}/24 dev {interface}; ip link set {interface} up",
        hca + 1
    );
    c.on(hca).sh(&script).map(drop)
}

/// Loads IPoIB in both guests, and waits until they have joined the default partition's group.
fn start(c: &mut Cluster) -> Result<()> {
    ensure!(members(c) == 0, "the group has members already");
    for hca in 0..2 {
        c.on(hca).sh("modprobe ib_ipoib")?;
        raise(c, hca, "ib0", NETWORK)?;
    }
    wait_for_members(c, 2)
}

fn finish(c: &mut Cluster) -> Result<()> {
    for hca in 0..2 {
        c.on(hca).sh("rmmod ib_ipoib")?;
    }
    wait_for_members(c, 0)
}

/// Pings the other guest, and checks that the answers came over the fabric and in by `interface`.
fn ping(c: &mut Cluster, hca: usize, interface: &str, network: &str) -> Result<()> {
    let peer = format!("{network}.{}", 2 - hca);
    let counts = |c: &mut Cluster| -> Result<[u64; 2]> {
        let file = format!("/sys/class/net/{interface}/statistics/rx_packets");
        Ok([
            c.emu.counts(hca)?.ud_received,
            c.on(hca).read(&file)?.parse()?,
        ])
    };
    c.on(hca).wait_until(&format!("ping -c 1 {peer}"))?;
    // Each of these takes three datagrams, and ping compares the bytes that come back.
    let before = counts(c)?;
    let text = c
        .on(hca)
        .sh(&format!("ping -A -c 5 -w 120 -s 5000 -p a55a {peer}"))?;
    ensure!(
        !text.contains("wrong data") && !text.contains("DUP"),
        "{text}"
    );
    for (after, before) in counts(c)?.into_iter().zip(before) {
        ensure!(
            after - before >= 15,
            "only {} datagrams came back",
            after - before
        );
    }
    Ok(())
}

pub fn joins_and_pings(c: &mut Cluster) -> Result<()> {
    c.emu.start_recording();
    start(c)?;
    (0..2).try_for_each(|hca| ping(c, hca, "ib0", NETWORK))?;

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
            "the SA never answered {what} from HCA {hca}"
        );
    }
    finish(c)
}

/// Has the SM apply these partitions, and waits until each host has `second` in its P_Key table.
fn set_partitions(c: &mut Cluster, others: &str, second: u16) -> Result<()> {
    let script = format!(
        "echo 'Default=0x7fff,ipoib:ALL=full; {others}' >{PARTITIONS}; kill -HUP {}",
        c.sm(0)?.pid
    );
    c.on(0).sh(&script)?;
    for hca in 0..2 {
        let file = format!("/sys/class/infiniband/{}/ports/1/pkeys/1", c.device(hca));
        c.on(hca)
            .wait_until(&format!("grep -x {second:#06x} {file}"))?;
    }
    Ok(())
}

/// The partition is made while the hosts run, so they must learn of it from their cards or drivers.
pub fn carries_traffic_on_two_partitions(c: &mut Cluster) -> Result<()> {
    const SECOND_NETWORK: &str = "198.51.100";
    start(c)?;
    for hca in 0..2 {
        c.on(hca)
            .sh("ip link add link ib0 name ib0.8001 type ipoib pkey 0x8001")?;
        raise(c, hca, "ib0.8001", SECOND_NETWORK)?;
    }
    let early = c.on(0).run(&format!("ping -c 1 -W 1 {SECOND_NETWORK}.2"))?;
    ensure!(
        !early.success(),
        "a partition that does not exist carried a ping"
    );

    set_partitions(c, "Second=0x1,ipoib:ALL=full;", 0x8001)?;
    for hca in 0..2 {
        ping(c, hca, "ib0.8001", SECOND_NETWORK)?;
        ping(c, hca, "ib0", NETWORK)?;
    }
    finish(c)?;
    set_partitions(c, "", 0)
}

/// HCA 1 loses its driver amid pings and MADs in both directions, and then carries both again.
pub fn the_driver_is_unloaded_and_loaded_under_traffic(c: &mut Cluster) -> Result<()> {
    start(c)?;
    let mut traffic = Vec::new();
    for hca in 0..2 {
        let (device, lid) = (c.device(hca), c.lid(1 - hca));
        let script = format!(
            "ping -i 0.1 {NETWORK}.{} &
            while :; do
                perfquery -C {device} {lid} && saquery -C {device} NodeRecord || true
                sleep 0.2
            done",
            2 - hca
        );
        traffic.push(c.on(hca).spawn("traffic", &script)?);
    }
    for daemon in &traffic {
        daemon.wait_for_log("bytes from")?;
        daemon.wait_for_log("NodeRecord dump")?;
    }

    c.unload_driver(1)?;
    let left = c.on(1).sh("ls /sys/class/infiniband /sys/class/net")?;
    ensure!(
        !left.contains(&c.device(1)) && !left.contains("ib0"),
        "still there:\n{left}"
    );
    wait_for("the link to go down", || {
        Ok((c.port(1).state != ACTIVE).then_some(()))
    })?;
    // An emulated link trains at once. mlx4_ib would miss the events of an SM that is so quick.
    let port = c.emu.tavor(1);
    c.emu.pull(port)?;
    c.load_drivers()?;
    c.emu.plug(port)?;
    c.wait_for_master(0)?;

    raise(c, 1, "ib0", NETWORK)?;
    for (hca, daemon) in traffic.iter().enumerate() {
        c.on(hca).stop(daemon)?;
    }
    // The interface's address holds a QP number, which may be another one now.
    c.on(0).sh("ip neighbour flush dev ib0")?;
    (0..2).try_for_each(|hca| ping(c, hca, "ib0", NETWORK))?;
    checks::node_records(c, 1)?;
    finish(c)
}
