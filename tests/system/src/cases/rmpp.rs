// SPDX-License-Identifier: GPL-2.0

//! SA tables over a wire that misbehaves.

use crate::{
    checks,
    mad::{RMPP_ACK, RMPP_DATA, SA},
    Cluster,
};
use harness::{ensure, Result};
use tavor::{Action, Fault, Filter};

/// Applies `action` to every `every`th SA packet of one RMPP type, at most `limit` times.
fn fault(action: Action, rmpp_type: u8, every: u32, limit: Option<u32>) -> Fault {
    let filter = Filter {
        class: Some(SA),
        rmpp_type: Some(rmpp_type),
        ..Filter::default()
    };
    Fault {
        action,
        every,
        limit,
        filter,
    }
}

/// The port table must arrive whole at `client`, and each fault must have struck.
fn survives(c: &mut Cluster, client: usize, faults: &[Fault]) -> Result<()> {
    let mut ids = Vec::new();
    for fault in faults {
        ids.push(c.emu.add_fault(*fault)?);
    }
    checks::port_records(c, client)?;
    for (id, fault) in ids.into_iter().zip(faults) {
        ensure!(c.emu.fault_hits(id)? > 0, "{fault:?} never struck");
    }
    c.emu.clear_faults();
    Ok(())
}

/// Loss and doubling in one transfer.
pub fn survives_a_bad_wire(c: &mut Cluster, client: usize) -> Result<()> {
    let faults = [
        fault(Action::Drop, RMPP_DATA, 5, Some(1)),
        fault(Action::Double, RMPP_ACK, 1, None),
    ];
    survives(c, client, &faults)
}

pub fn survives_lost_segments(c: &mut Cluster) -> Result<()> {
    survives(c, 1, &[fault(Action::Drop, RMPP_DATA, 1, Some(1))])?;
    survives(c, 1, &[fault(Action::Drop, RMPP_DATA, 4, Some(2))])
}

pub fn survives_lost_acks(c: &mut Cluster) -> Result<()> {
    survives(c, 1, &[fault(Action::Drop, RMPP_ACK, 1, Some(1))])
}

pub fn survives_doubled_packets(c: &mut Cluster) -> Result<()> {
    let both = [RMPP_DATA, RMPP_ACK].map(|kind| fault(Action::Double, kind, 1, None));
    survives(c, 1, &both)
}

pub fn survives_reordered_segments(c: &mut Cluster) -> Result<()> {
    survives(c, 1, &[fault(Action::Reorder, RMPP_DATA, 3, Some(3))])
}

/// The SA sends its first segment again as often as it asked to, and is then told of the failure.
pub fn gives_up_without_acks(c: &mut Cluster) -> Result<()> {
    c.emu.start_recording();
    c.emu.add_fault(fault(Action::Drop, RMPP_ACK, 1, None))?;
    let query = format!("exec {}", c.diag_command(1, "saquery NodeRecord"));
    let client = c.on(1).spawn("saquery", &query)?;
    c.sm(0)?
        .wait_for_log("timed out MAD (class=0x3 method=0x92 attr=0x11")?;
    let mut sent = c.emu.recorded();
    sent.retain(|mad| mad.class() == Some(SA) && mad.rmpp_type() == Some(RMPP_DATA));
    let numbers: Vec<_> = sent.iter().map(|mad| mad.bytes[31]).collect();
    ensure!(
        numbers == [1; 4],
        "with 3 retries, the SA sent segments {numbers:?}"
    );
    c.on(1).stop(&client)?;
    c.emu.clear_faults();
    checks::node_records(c, 1).map(drop)
}

/// Each guest sends the other a message while every 20th packet is lost and every 19th doubled.
/// Ours sends 1 MiB. C waits two seconds for each loss, so it sends 6 KiB.
pub fn a_message_crosses_a_lossy_wire_each_way(c: &mut Cluster) -> Result<()> {
    const TRANSFER: &str = "exec build/cargo/debug/transfer";
    const VENDOR: u8 = 0x30;

    for (from, to) in [(0, 1), (1, 0)] {
        let mut faults = Vec::new();
        for (action, every) in [(Action::Drop, 20), (Action::Double, 19)] {
            let mut fault = fault(action, 0, every, None);
            (fault.filter.class, fault.filter.rmpp_type) = (Some(VENDOR), None);
            faults.push(c.emu.add_fault(fault)?);
        }
        let ours = c.on(from).stack().rust_core();
        let (len, lid) = (if ours { 1 << 20 } else { 6 << 10 }, c.lid(to));
        let receiver = c.on(to).spawn("receiver", &format!("{TRANSFER} {len}"))?;
        receiver.wait_for_log("listening")?;
        let send = format!("{TRANSFER} {len} {lid}");
        let sender = c.on(from).spawn("sender", &send)?;
        receiver.wait_for_log("intact")?;
        for id in faults {
            ensure!(c.emu.fault_hits(id)? > 0, "a fault never struck");
        }
        c.emu.clear_faults();
        c.on(from).stop(&sender)?;
        c.on(to).stop(&receiver)?;
    }
    Ok(())
}
