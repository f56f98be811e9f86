// SPDX-License-Identifier: GPL-2.0

//! The diagnostics that ask the nodes themselves.

use super::{links, same, switches, End};
use crate::{
    cluster::ACTIVE,
    dump::{number, parse},
    Cluster,
};
use harness::{ensure, Context, Result};

/// `ibstat` of an HCA's port: its GUID, state and LIDs. Returns the output.
pub fn ports(c: &mut Cluster, hca: usize) -> Result<String> {
    let command = format!("ibstat {}", c.device(hca));
    let text = c.on(hca).sh(&command)?;
    let port = c.port(hca);
    let state = if port.state == ACTIVE {
        "Active"
    } else {
        "Initializing"
    };
    for line in [
        format!("CA type: {}", c.driver(hca).ca_type),
        format!("State: {state}"),
        format!("Base lid: {}", port.lid),
        format!("SM lid: {}", port.sm_lid),
        format!("Port GUID: {:#018x}", port.guid),
    ] {
        let shown = text.lines().any(|shown| shown.trim() == line);
        ensure!(shown, "ibstat does not show {line:?}:\n{text}");
    }
    Ok(text)
}

/// `ibnetdiscover`: both ends of every link. Returns the output, and the number of links.
pub fn discover(c: &mut Cluster, hca: usize) -> Result<(String, usize)> {
    let text = c.diag(hca, "ibnetdiscover --ports")?;
    // TYPE LID PORT GUID WIDTH SPEED - TYPE LID PORT GUID ( 'NAME' - 'NAME' )
    let end = |text: &str| -> Result<End> {
        let words: Vec<_> = text.split_whitespace().skip(1).take(3).collect();
        ensure!(words.len() == 3, "cannot read {text:?}");
        Ok((parse(words[0])?, parse(words[2])?, parse(words[1])?))
    };
    let reported = text
        .lines()
        .filter_map(|line| line.split('\'').next()?.split_once(" - "))
        .map(|(near, far)| Ok([end(near)?, end(far)?]))
        .collect::<Result<_>>()?;
    let ends = same("links", reported, links(&c.emu.snapshot()))?;
    Ok((text, ends / 2))
}

/// `ibroute` of every switch.
pub fn routes(c: &mut Cluster, hca: usize) -> Result<()> {
    for switch in switches(&c.emu.snapshot()) {
        let text = c.diag(hca, &format!("ibroute -n {}", switch.ports[0].lid))?;
        let row = |line: &str| {
            let (lid, port) = line.split_once(' ').context("no port")?;
            Ok((parse(lid)?, parse(port.trim())?))
        };
        let rows = text.lines().filter(|line| line.starts_with("0x"));
        let actual = (0..)
            .zip(&switch.forwarding)
            .filter(|(_, &port)| port != 255);
        let actual = actual.map(|(lid, &port)| (lid, port.into())).collect();
        same("routes", rows.map(row).collect::<Result<_>>()?, actual)?;
    }
    Ok(())
}

/// `perfquery` of the other HCA: its packet counts lie between the fabric's before and after. Returns the output.
pub fn perfquery(c: &mut Cluster, hca: usize) -> Result<String> {
    let before = c.port(1 - hca);
    let text = c.diag(hca, &format!("perfquery {} 1", before.lid))?;
    let after = c.port(1 - hca);
    for (name, range) in [
        ("PortXmitPkts", before.packets_sent..=after.packets_sent),
        (
            "PortRcvPkts",
            before.packets_received..=after.packets_received,
        ),
    ] {
        let count = number(&text, name)?;
        ensure!(
            count > 0 && range.contains(&count),
            "{name} is {count}, not in {range:?}"
        );
    }
    Ok(text)
}
