// SPDX-License-Identifier: GPL-2.0

//! What only a ConnectX-5 does. HCA 0 is a plain one, and HCA 1 has no SMI, like a virtual function.

use crate::Cluster;
use harness::{ensure, wait_for, Result};

/// The host of HCA 1 could not answer an SMP, and is not asked for its counters either.
pub fn the_card_is_its_own_sma_and_pma(c: &mut Cluster) -> Result<()> {
    let (lid, guid) = (c.lid(1), c.port(1).guid);
    // The host has an exchange of its own with the SA, up to a second after its port becomes active.
    wait_for("two answers in which the host takes no part", || {
        let before = c.emu.counts(1)?;
        let node = c.diag(0, &format!("smpquery NodeInfo {lid}"))?;
        ensure!(node.contains(&format!("{guid:#018x}")), "{node}");
        let counters = c.diag(0, &format!("perfquery {lid}"))?;
        ensure!(counters.contains("PortRcvPkts"), "{counters}");
        let after = c.emu.counts(1)?;
        ensure!(
            after.mad_ifc_calls == before.mad_ifc_calls,
            "the host took part: {before:?} became {after:?}"
        );
        Ok((after.mads_received == before.mads_received).then_some(()))
    })
}

pub fn a_port_with_no_smi_refuses_smps_and_keeps_qp1(c: &mut Cluster) -> Result<()> {
    let (device, lid) = (c.device(1), c.lid(0));
    c.emu.start_recording();
    for target in [format!("{lid}"), "-D 0".into(), "-D 0,1".into()] {
        let query = format!("smpquery -C {device} NodeInfo {target}");
        ensure!(!c.on(1).run(&query)?.success(), "{query} was answered");
    }
    let left = c.emu.recorded().into_iter().find(|mad| {
        mad.from == c.emu.tavor(1) && mad.source_qp == 0 && mad.method() == Some(crate::mad::GET)
    });
    ensure!(left.is_none(), "an SMP has left the port: {left:?}");
    crate::checks::node_records(c, 1)?;
    c.diag(1, &format!("perfquery {lid}"))?;
    let resets = c.counter(1, "resets")?;
    ensure!(resets.unwrap_or(0) == 0, "resets is {resets:?}");
    Ok(())
}

/// The initiator is on the port with no SMI.
pub fn srp_uses_fast_registration(c: &mut Cluster) -> Result<()> {
    let before = c.emu.counts(1)?.fast_registrations;
    super::use_disk(c, 0)?;
    ensure!(
        c.emu.counts(1)?.fast_registrations > before,
        "SRP has registered no memory"
    );
    Ok(())
}

pub fn the_host_sets_the_node_description(c: &mut Cluster) -> Result<()> {
    let file = format!("/sys/class/infiniband/{}/node_desc", c.device(1));
    let (old, lid) = (c.on(1).read(&file)?, c.lid(1));
    for text in ["compute-17 mlx5_1", &old] {
        c.on(1)
            .sh(&format!("printf %s {} >{file}", harness::quote(text)))?;
        let seen = c.diag(0, &format!("smpquery NodeDesc {lid}"))?;
        ensure!(seen.trim_end().ends_with(text), "{seen}");
    }
    Ok(())
}
