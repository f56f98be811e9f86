// SPDX-License-Identifier: GPL-2.0

//! Stock programs that use verbs beside MADs, on two ConnectX-5s.

use crate::{checks::Srp, dump::number, mad::SA, Cluster};
use harness::{ensure, wait_for, Result};
use tavor::Record;

const PATH_RECORD: u16 = 0x35;
const GET_TABLE_RESP: u8 = 0x92;
const REPORT_RESP: u8 = 0x86;

pub fn ibv_devinfo_shows_each_port(c: &mut Cluster) -> Result<()> {
    c.on(0).sh("modprobe ib_uverbs")?;
    for hca in 0..2 {
        let (command, port) = (format!("ibv_devinfo -v -d {}", c.device(hca)), c.port(hca));
        let text = c.on(hca).sh(&command)?;
        let lids = [number(&text, "port_lid")?, number(&text, "sm_lid")?];
        ensure!(lids == [port.lid, port.sm_lid].map(u64::from), "{text}");
        for expected in ["PORT_ACTIVE", "4096", "25.0 Gbps", "InfiniBand"] {
            ensure!(text.contains(expected), "no {expected:?} in:\n{text}");
        }
        let gid = format!("{:016x}", port.guid);
        ensure!(text.replace(':', "").contains(&gid), "no GID in:\n{text}");
    }
    Ok(())
}

/// A program's queues, doorbells and memory regions, beside the CM's MADs. Each HCA has a network namespace.
pub fn rping_runs_on_one_port_and_between_two(c: &mut Cluster) -> Result<()> {
    c.on(0).sh("modprobe -a ib_ipoib ib_uverbs rdma_ucm")?;
    for hca in 0..2 {
        let script = format!(
            "interface=$(ls /sys/class/infiniband/{}/device/net)
            ip netns add hca{hca}
            ip link set $interface netns hca{hca}
            ip -n hca{hca} address add 192.0.2.1{hca}/24 dev $interface
            ip -n hca{hca} link set lo up
            ip -n hca{hca} link set $interface up",
            c.device(hca)
        );
        c.on(hca).sh(&script)?;
    }
    c.on(1)
        .wait_until("ip netns exec hca1 ping -c 1 192.0.2.10")?;
    let messages =
        |c: &Cluster| Result::<_>::Ok(c.emu.counts(0)?.rc_messages + c.emu.counts(1)?.rc_messages);
    for client in 0..2 {
        let (before, guest) = (messages(c)?, c.on(0));
        let rping = "rping -a 192.0.2.10 -C 3 -S 60000 -V";
        let server = guest.spawn("rping", &format!("exec ip netns exec hca0 {rping} -s"))?;
        guest.wait_until("[[ $(ip netns exec hca0 rdma resource show cm_id) == *LISTEN* ]]")?;
        guest.sh(&format!("ip netns exec hca{client} {rping} -c"))?;
        guest.join(&server)?;
        // Each round has a read, a write, and a send before and after each.
        let carried = messages(c)? - before;
        ensure!(carried == 18, "the cards have carried {carried} messages");
    }
    c.on(0)
        .sh("rmmod rdma_ucm ib_ipoib; ip -all netns delete")
        .map(drop)
}

/// Its providers find each other by multicast on QPs of their own, and then ask the SA through `ib_umad`.
pub fn ibacm_resolves_a_path(c: &mut Cluster) -> Result<()> {
    let script = format!(
        "modprobe ib_uverbs
        printf '%s\\n' 'left {} 1 default' 'right {} 1 default' >/run/ibacm.addresses
        printf '%s\\n' 'log_file stdout' 'log_level 1' 'server_mode unix' 'route_prot sa' \\
            'loopback_prot none' 'timeout 10000' >/run/ibacm.options
        exec ibacm -P -A /run/ibacm.addresses -O /run/ibacm.options",
        c.device(0),
        c.device(1)
    );
    let before = c.emu.counts(1)?.ud_sent;
    c.emu.start_recording();
    let daemon = c.on(0).spawn("ibacm", &script)?;
    let path = c.on(0).wait_until(
        "path=$(ib_acme -f n -s right -d left); [[ $path == *dlid* ]]; echo \"$path\"",
    )?;
    let lids = [number(&path, "slid")?, number(&path, "dlid")?];
    ensure!(lids == [c.lid(1), c.lid(0)].map(u64::from), "{path}");
    ensure!(c.emu.counts(1)?.ud_sent > before, "it sent no datagram");
    let asked = c.emu.stop_recording().iter().any(|mad| {
        (mad.from, mad.class(), mad.attribute()) == (c.emu.tavor(1), Some(SA), Some(PATH_RECORD))
    });
    ensure!(asked, "it did not ask the SA");
    c.on(0).stop(&daemon)
}

/// The daemon has the SA's reports sent to a QP of its own. It is given no time at which to look again by itself.
pub fn srp_daemon_logs_in_to_a_target_that_comes_later(c: &mut Cluster) -> Result<()> {
    let gid = format!("fe80000000000000{:016x}", c.port(0).guid);
    let script = Srp::daemon(&c.device(1), &gid);
    let before = c.emu.counts(1)?.ud_received;
    c.emu.start_recording();
    let daemon = c.on(1).spawn("srp_daemon", &script)?;
    let wait_for_mad = |c: &Cluster, what: &str, from: usize, method: u8| {
        let wanted = |mad: &Record| {
            (mad.from, mad.class(), mad.method()) == (c.emu.tavor(from), Some(SA), Some(method))
        };
        wait_for(what, || {
            Ok(c.emu.recorded().iter().any(wanted).then_some(()))
        })
    };
    wait_for("the answers to its two subscriptions", || {
        Ok((c.emu.counts(1)?.ud_received >= before + 2).then_some(()))
    })?;
    wait_for_mad(c, "its first look at the ports", 0, GET_TABLE_RESP)?;
    // ib_srpt announces itself before it has a disk, and the daemon tries each target only once.
    c.on(1).sh(&format!("kill -STOP -- -{}", daemon.pid))?;
    let srp = Srp::serve(c, 0)?;
    c.on(1).sh(&format!("kill -CONT -- -{}", daemon.pid))?;
    wait_for_mad(c, "it to acknowledge a report", 1, REPORT_RESP)?;
    let disk = srp.wait_for_disk(c)?;
    c.on(1).stop(&daemon)?;
    srp.finish(c, &disk)
}
