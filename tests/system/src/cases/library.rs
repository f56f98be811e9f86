// SPDX-License-Identifier: GPL-2.0

//! The examples of the crate `ib-mad`, against OpenSM and the diagnostics.

use super::extensions::expect_refusal;
use crate::{
    checks::{self, Printer, SUBSCRIBER},
    dump::parse,
    Cluster,
};
use harness::{ensure, Context, Result};
use std::collections::BTreeSet;

const EXAMPLES: &str = "build/cargo/debug/examples";

/// The ends of a link, each a node's GUID and a port's number.
type Link = [(u64, u64); 2];

/// Puts the ends in order, so that a link is the same from either side.
fn link(mut ends: Link) -> Link {
    ends.sort();
    ends
}

/// The nodes and links in the output of `ibnetdiscover`, which has a paragraph for each node.
fn discovered(text: &str) -> Result<(Vec<u64>, BTreeSet<Link>)> {
    let between = |line: &str, open, close, n| {
        let rest = line.split(open).nth(n).context("a field is missing")?;
        Result::<_>::Ok(rest.split(close).next().unwrap_or(rest).to_owned())
    };
    // A node is named like "S-0002c90000000001".
    let guid = |line| parse(&format!("0x{}", &between(line, '"', '"', 1)?[2..]));
    let port = |line, n| parse(&between(line, '[', ']', n)?);
    let (mut nodes, mut links) = (Vec::new(), BTreeSet::new());
    for line in text.lines() {
        if matches!(line.split('\t').next(), Some("Switch" | "Ca" | "Rt")) {
            nodes.push(guid(line)?);
        } else if line.starts_with('[') {
            let near = (*nodes.last().context("a port of no node")?, port(line, 1)?);
            links.insert(link([near, (guid(line)?, port(line, 2)?)]));
        }
    }
    Ok((nodes, links))
}

pub fn the_walk_finds_what_ibnetdiscover_does(c: &mut Cluster) -> Result<()> {
    let walk = format!("{EXAMPLES}/walk {}", c.device(1));
    let (text, reference) = (c.on(1).sh(&walk)?, c.diag(1, "ibnetdiscover")?);
    let (mut nodes, mut links) = (Vec::new(), Vec::new());
    for line in text.lines() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["node", guid, ..] => nodes.push(parse(guid)?),
            ["link", a, m, b, n] => {
                links.push(link([(parse(a)?, parse(m)?), (parse(b)?, parse(n)?)]))
            }
            _ => harness::bail!("the walk said {line:?}"),
        }
    }
    let expected = discovered(&reference)?;
    let count = checks::same("nodes", nodes, expected.0)?;
    ensure!(count == c.emu.snapshot().nodes.len(), "both miss nodes");
    checks::same("links", links, Vec::from_iter(expected.1)).map(drop)
}

pub fn serves_a_record_beside_opensm(c: &mut Cluster) -> Result<()> {
    let command = format!("{EXAMPLES}/serve {:#x} from-rust", c.port(0).guid);
    if !checks::has_extensions(c) {
        return expect_refusal(c, &command, "unsupported: an attribute filter needs");
    }
    let server = c.on(0).spawn("serve", &format!("exec {command}"))?;
    server.wait_for_log("serving")?;
    for query in ["saquery ServiceRecord", "saquery --smkey 1 ServiceRecord"] {
        let table = c.diag(1, query)?;
        ensure!(table.contains("from-rust"), "`{query}` gave {table:?}");
    }
    checks::node_records(c, 1)?;
    c.on(0).stop(&server)
}

pub fn watches_a_port_leave_and_return(c: &mut Cluster) -> Result<()> {
    let command = format!("{EXAMPLES}/watch {}/1", c.device(SUBSCRIBER));
    if !checks::has_extensions(c) {
        return expect_refusal(c, &command, "unsupported: a subscription needs");
    }
    let node = checks::bystander(c, 1).context("no passive node")?;
    let ports = checks::node_records(c, SUBSCRIBER)?.entries;
    let watcher = c
        .on(SUBSCRIBER)
        .spawn("watch", &format!("exec {command}"))?;
    watcher.wait_for_log(&format!("subscribed, with {ports} ports"))?;
    let printer = Printer(watcher);
    checks::leave_and_return(c, node, &[&printer])?;
    c.on(SUBSCRIBER).stop(&printer.0)?;
    c.wait_for_master(0)
}
