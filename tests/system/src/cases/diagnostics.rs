// SPDX-License-Identifier: GPL-2.0

//! The tools of infiniband-diags.

use crate::{
    checks::{self, switches},
    dump::{field, number},
    Cluster,
};
use harness::{ensure, Context, Daemon, Result};
use tavor::{NodeView, PortId};

pub fn ibstat(c: &mut Cluster) -> Result<()> {
    (0..2).try_for_each(|hca| checks::ports(c, hca).map(drop))
}

pub fn ibnetdiscover(c: &mut Cluster) -> Result<()> {
    (0..2).try_for_each(|hca| checks::discover(c, hca).map(drop))
}

pub fn ibroute(c: &mut Cluster) -> Result<()> {
    checks::routes(c, 1)
}

pub fn perfquery(c: &mut Cluster) -> Result<()> {
    (0..2).try_for_each(|hca| checks::perfquery(c, hca).map(drop))
}

/// Starts `ibping`'s server on an HCA, and waits until the other gets an answer from it.
pub fn ping_server(c: &mut Cluster, hca: usize) -> Result<Daemon> {
    let serve = format!("exec ibping -C {} -S", c.device(hca));
    let server = c.on(hca).spawn("ibping", &serve)?;
    let ping = format!(
        "ibping -C {} -t 500 -f -c 1 {}",
        c.device(1 - hca),
        c.lid(hca)
    );
    c.on(1 - hca)
        .wait_until(&format!("[[ $({ping}) == *' 1 received'* ]]"))?;
    Ok(server)
}

pub fn ibping(c: &mut Cluster) -> Result<()> {
    for hca in 0..2 {
        let server = ping_server(c, hca)?;
        let text = c.diag(1 - hca, &format!("ibping -f -c 50 {}", c.lid(hca)))?;
        ensure!(
            text.contains("50 packets transmitted, 50 received"),
            "{text}"
        );
        c.on(hca).stop(&server)?;
    }
    Ok(())
}

/// The switch that an HCA is cabled to, and its port.
pub fn uplink(c: &Cluster, hca: usize) -> Result<(NodeView, PortId)> {
    let (fabric, near) = (c.emu.snapshot(), c.emu.tavor(hca));
    let link = fabric.links.iter().find(|link| link.ends.contains(&near));
    let far = link.and_then(|link| link.ends.into_iter().find(|&end| end != near));
    let far = far.context("the HCA has no cable")?;
    let switch = switches(&fabric).find(|node| node.guid == far.node);
    Ok((switch.context("its cable leads to no switch")?.clone(), far))
}

pub fn ibtracert(c: &mut Cluster) -> Result<()> {
    let target = c.port(1);
    let text = c.diag(1, &format!("ibtracert -n {} {}", c.lid(0), target.lid))?;
    let ((near, entry), (far, _)) = (uplink(c, 0)?, uplink(c, 1)?);
    let out = |switch: &NodeView| switch.forwarding[usize::from(target.lid)];
    let expected = [
        format!("[1] -> {{{:#018x}}}[{}]", near.guid, entry.port),
        format!("[{}] -> {{{:#018x}}}", out(&near), far.guid),
        format!("[{}] -> {{{:#018x}}}[1]", out(&far), target.guid),
    ];
    let hops: Vec<_> = text.lines().filter(|line| line.contains("->")).collect();
    let right = hops.len() == 3
        && hops
            .iter()
            .zip(&expected)
            .all(|(hop, e)| hop.starts_with(e));
    ensure!(right, "the hops are not {expected:?}:\n{text}");
    Ok(())
}

pub fn iblinkinfo_of_one_switch(c: &mut Cluster) -> Result<()> {
    let (switch, _) = uplink(c, 0)?;
    let text = c.diag(1, &format!("iblinkinfo -S {:#x}", switch.guid))?;
    let shown: Vec<_> = (text.lines().filter(|line| line.contains("==")))
        .map(|line| line.contains("Active/"))
        .collect();
    let actual: Vec<_> = switch.ports[1..]
        .iter()
        .map(|port| port.state > 1)
        .collect();
    ensure!(
        shown == actual,
        "the ports that are up are {actual:?}:\n{text}"
    );
    Ok(())
}

pub fn smpquery_by_a_combined_route(c: &mut Cluster) -> Result<()> {
    // By LID to the far switch, then one directed hop: to a passive node, and into the other HCA's core.
    let (switch, to_hca) = uplink(c, 0)?;
    let fabric = c.emu.snapshot();
    for port in [to_hca.port + 1, to_hca.port] {
        let near = PortId {
            node: switch.guid,
            port,
        };
        let link = fabric.links.iter().find(|link| link.ends.contains(&near));
        let ends = link.context("no cable there")?.ends;
        let expected = ends[usize::from(ends[0] == near)].node;
        let query = format!("smpquery -c nodeinfo {} 0,{port}", switch.ports[0].lid);
        let guid = number(&c.diag(1, &query)?, "Guid")?;
        ensure!(
            guid == expected,
            "{query} reached {guid:#x}, not {expected:#x}"
        );
    }
    Ok(())
}

pub fn sminfo_at_zero_hops_and_by_lid(c: &mut Cluster) -> Result<()> {
    let guid = format!("sm guid {:#x},", c.port(0).guid);
    for (hca, command) in [(0, "sminfo -D 0"), (0, "sminfo"), (1, "sminfo")] {
        let text = c.diag(hca, command)?;
        let right = text.contains(&guid) && text.contains("SMINFO_MASTER");
        ensure!(right, "`{command}` on HCA {hca}: {text}");
    }
    Ok(())
}

/// Told no HCA, the tool asks the switch's neighbour from one HCA, and is answered on the other.
pub fn f25_ibportstate_needs_no_choice_of_hca(c: &mut Cluster) -> Result<()> {
    for hca in 0..2 {
        let (switch, _) = uplink(c, hca)?;
        let lid = switch.ports[0].lid;
        let text = c.on(0).sh(&format!("ibportstate -t 20000 {lid} 2 query"))?;
        let peer = text.split_once("Peer PortInfo").context(text.clone())?.1;
        ensure!(field(peer, "LinkState")? == "Active", "{text}");
    }
    Ok(())
}

pub fn f26_a_second_ping_server_is_refused_in_the_log(c: &mut Cluster) -> Result<()> {
    let server = ping_server(c, 1)?;
    let before = c.counter(1, "refused_agents")?;
    let start = c.on(1).kernel_log()?.len();
    let command = format!("ibping -C {} -S", c.device(1));
    ensure!(!c.on(1).run(&command)?.success(), "it was not refused");
    let log = c.on(1).kernel_log()?.split_off(start);
    let line = log.lines().find(|line| line.contains("already in use"));
    let line = line.with_context(|| format!("the log gives no cause:\n{log}"))?;
    if c.on(1).stack().rust_core() {
        // The stock ib_umad does not tell the core which program an agent belongs to.
        let owner = if c.on(1).stack().rust_umad() {
            "ibping"
        } else {
            "module ib_umad"
        };
        let names_all = line.contains(&c.device(1)) && line.matches(owner).count() == 2;
        ensure!(names_all, "it lacks the device or a program: {line}");
    }
    c.expect_rise(1, "refused_agents", before, 1)?;
    c.on(1).stop(&server)
}
