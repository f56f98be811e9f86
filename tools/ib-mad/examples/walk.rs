// SPDX-License-Identifier: GPL-2.0

//! `walk [PORT]` lists a fabric's nodes and links by directed routes. It needs no subnet manager.

use ib_mad::smp::{NodeInfo, PortInfo};
use ib_mad::{wire::class, Agent, Port, Registration, Route};
use std::collections::HashSet;
use std::io::{stdout, BufWriter, Write};

fn main() -> anyhow::Result<()> {
    let port = Port::find(&std::env::args().nth(1).unwrap_or_default())?;
    let mut agent = Agent::register(&port, Registration::client(class::SM))?;
    let (mut out, mut errors) = (BufWriter::new(stdout()), Vec::new());
    let (mut nodes, mut cabled) = (HashSet::new(), HashSet::new());
    // Each route of one length, with the node and port of its last hop.
    let mut frontier = vec![(Route::default(), None)];
    while !frontier.is_empty() {
        let infos = agent.get_all::<NodeInfo>(frontier.iter().map(|(route, _)| (route, 0)))?;
        let mut exits = Vec::new();
        for ((route, from), info) in std::mem::take(&mut frontier).into_iter().zip(infos) {
            let Ok(node) = info.map_err(|e| errors.push(format!("{route}: {e}"))) else {
                continue;
            };
            let (guid, entry) = (node.node_guid.get(), node.local_port);
            if nodes.insert(guid) {
                writeln!(out, "node {guid:#018x} with {} ports", node.ports)?;
                let is_exit = |&n: &u8| node.is_switch() || (from.is_none() && n == entry);
                let ports = (1..=node.ports).filter(is_exit);
                exits.extend(ports.map(|n| (route.clone(), (guid, n))));
            }
            if let Some((peer, exit)) = from.filter(|&end| cabled.insert(end)) {
                cabled.insert((guid, entry));
                writeln!(out, "link {peer:#018x} {exit} {guid:#018x} {entry}")?;
            }
        }
        exits.retain(|(_, end)| !cabled.contains(end));
        let asked = exits.iter().map(|(route, end)| (route, end.1.into()));
        for (info, (route, end)) in agent.get_all::<PortInfo>(asked)?.iter().zip(exits) {
            match info {
                Ok(info) if info.is_up() => frontier.push((route.then(end.1)?, Some(end))),
                Ok(_) => {}
                Err(e) => errors.push(format!("{route}, port {}: {e}", end.1)),
            }
        }
    }
    out.flush()?;
    anyhow::ensure!(errors.is_empty(), "not reached:\n{}", errors.join("\n"));
    Ok(())
}
