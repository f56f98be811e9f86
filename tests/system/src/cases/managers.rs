// SPDX-License-Identifier: GPL-2.0

//! Two subnet managers.

use super::{diagnostics::ping_server, events::wait_for_sweep, rmpp::survives_a_bad_wire};
use crate::{
    checks,
    mad::{M_KEY, SA, SET},
    Cluster,
};
use harness::{ensure, wait_for, Result};
use tavor::Record;

const KEY: u64 = 0x1122_3344_5566_7788;

/// A unicast LID that no port has.
const NOBODY: u16 = 0x4000;

/// Waits until the SM on an HCA, asked at zero hops, is in a state such as `STANDBY`.
fn wait_for_state(c: &mut Cluster, hca: usize, state: &str) -> Result<()> {
    let sminfo = format!("sminfo -C {} -y {KEY:#x} -D 0", c.device(hca));
    let script = format!("[[ $({sminfo}) == *SMINFO_{state}* ]]");
    c.on(hca).wait_until(&script).map(drop)
}

/// Waits until the SM on this HCA is master, and the other stands by.
pub fn wait_for_roles(c: &mut Cluster, master: usize) -> Result<()> {
    wait_for_state(c, master, "MASTER")?;
    wait_for_state(c, 1 - master, "STANDBY")?;
    c.wait_for_master(master)
}

/// The SM on this HCA gets the other's traps, and serves it tables.
fn expect_service(c: &mut Cluster, sm: usize) -> Result<()> {
    checks::node_records(c, 1 - sm)?;
    survives_a_bad_wire(c, 1 - sm)?;
    checks::forwarded_trap(c, 1 - sm, sm, 0).map(drop)
}

/// Each guest in turn is the master, so RMPP and traps cross in both directions.
pub fn handover_and_failover(c: &mut Cluster) -> Result<()> {
    c.start_sm(1, "sm_priority 5")?;
    wait_for_roles(c, 1)?;
    expect_service(c, 1)?;

    c.stop_sm(1, "KILL")?;
    wait_for_state(c, 0, "MASTER")?;
    c.wait_for_master(0)?;
    expect_service(c, 0)
}

pub fn f23_m_keys_and_ten_priority_swaps(c: &mut Cluster) -> Result<()> {
    // A new master first waits for its own trap 144 to time out, as the HCA takes the TrapRepress.
    let settings = |priority: usize| {
        format!("m_key {KEY:#x}\nsm_priority {priority}\ntransaction_timeout 400")
    };
    c.bring_up(&settings(1))?;
    c.start_sm(1, &settings(0))?;
    wait_for_roles(c, 0)?;
    for swap in 1..=10 {
        let master = swap % 2;
        c.configure_sm(master, &settings(1 + swap))?;
        let reload = format!("kill -HUP {}", c.sm(master)?.pid);
        c.on(master).sh(&reload)?;
        wait_for_roles(c, master)?;
    }

    let trap = checks::forwarded_trap(c, 1, 0, 1)?;
    let key = &trap.repress.bytes[M_KEY];
    ensure!(
        key == KEY.to_be_bytes(),
        "the TrapRepress has the M_Key {key:02x?}"
    );
    checks::node_records(c, 1).map(drop)
}

fn wait_for_mad(c: &Cluster, what: &str, wanted: impl Fn(&Record) -> bool) -> Result<()> {
    wait_for(what, || {
        Ok(c.emu.recorded().iter().any(&wanted).then_some(()))
    })
}

/// All on HCA 0, which loses its SM, then its link, then its PCI device.
pub fn f24_failover_link_bounce_and_unplug(c: &mut Cluster) -> Result<()> {
    c.start_sm(1, "")?;
    wait_for_roles(c, 0)?;
    c.on(0).sh("modprobe ib_ipoib; ip link set ib0 up")?;

    // The kernel's SA client joins IPoIB's group again, at the new SM; saquery follows too.
    let (port, new_sm) = (c.emu.tavor(0), c.lid(1));
    let join = |mad: &Record| {
        (mad.from, mad.dlid, mad.class(), mad.method()) == (port, new_sm, Some(SA), Some(SET))
    };
    c.emu.start_recording();
    c.stop_sm(0, "KILL")?;
    wait_for_mad(c, "a join at the new SM", join)?;
    wait_for_sweep(c, 1)?;

    let device = c.device(0);
    let folder = format!("/sys/class/infiniband/{device}");
    c.emu.pull(port)?;
    c.on(0)
        .wait_until(&format!("grep DOWN {folder}/ports/1/state"))?;
    c.emu.start_recording();
    c.emu.plug(port)?;
    wait_for_mad(c, "a join after the link came back", join)?;
    wait_for_sweep(c, 1)?;

    let server = ping_server(c, 0)?;
    c.emu.start_recording();
    let query = format!("exec smpquery -C {device} -t 1000000 nodeinfo {NOBODY}");
    let client = c.on(0).spawn("smpquery", &query)?;
    wait_for_mad(c, "the request", |mad| mad.dlid == NOBODY)?;
    c.on(0).sh(&format!("echo 1 >{folder}/device/remove"))?;
    c.on(0).join(&client)?;
    c.on(0).join(&server)?;

    c.stop_sm(1, "TERM")?;
    c.on(0).sh("rmmod ib_ipoib")?;
    c.unload_driver(0)?;
    c.on(0).sh("echo 1 >/sys/bus/pci/rescan")?;
    c.load_drivers()?;
    c.bring_up("")
}
