// SPDX-License-Identifier: GPL-2.0

//! The listings.

use crate::{
    cli::{At, Peers},
    kernel::{Control, Qp},
    names, notice,
    output::{padded, Row},
    sysfs,
};
use anyhow::Result;
use mad_proto::{
    ctl::{self, Agent, Listed},
    engine::Phase,
    subscription::Status,
    wire::class,
};
use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    rc::Rc,
    thread,
    time::{Duration, Instant},
};
use zerocopy::IntoBytes;

/// The QPs that a command is about.
struct Scope {
    control: Control,
    qps: Vec<Rc<Qp>>,
}

impl Scope {
    fn new(at: &At) -> Result<Self> {
        let control = Control::open("CAP_NET_ADMIN")?;
        let qps = control.qps(at.link.as_ref())?;
        let qps = qps.into_iter().map(Rc::new).collect();
        Ok(Self { control, qps })
    }

    /// The records of every QP.
    fn list<T: Listed + Copy>(&self) -> Result<Vec<(Rc<Qp>, T)>> {
        let mut all = Vec::new();
        for qp in &self.qps {
            let records = self.control.list(qp.record.place)?;
            all.extend(records.into_iter().map(|record| (qp.clone(), record)));
        }
        Ok(all)
    }
}

/// Starts a row with an agent and whom it serves.
fn agent_row(qp: &Qp, agent: &Agent) -> Row {
    let mut row = qp.row();
    row.number("qp", qp.record.place.qp)
        .number("agent", agent.id);
    row.program(agent.pid, &agent.name);
    row
}

impl Row {
    fn backlog(&mut self, agent: &Agent) {
        if agent.flags & Agent::HAS_BACKLOG != 0 {
            self.number("unread", agent.unread)
                .millis("oldest", agent.oldest_ms);
        }
    }

    fn claim(&mut self, agent: &Agent) {
        self.text("class", names::class(agent.mgmt_class))
            .number("version", agent.mgmt_class_version);
        if class::has_oui(agent.mgmt_class) {
            self.text("oui", format_args!("{:#08x}", agent.oui));
        }
        let has =
            |method: &u8| (agent.method_mask[usize::from(method / 64)] >> (method % 64)) & 1 != 0;
        let attributes = agent.attrs.iter().take(agent.num_attrs.into());
        let role = match agent.flags {
            flags if flags & Agent::LISTENS != 0 => "listener",
            flags if flags & Agent::OVERRIDES != 0 => "override",
            _ if agent.method_mask == [0; 2] => "client",
            _ => "owner",
        };
        let traps = agent.traps.iter().take(agent.num_traps as usize);
        self.text("role", role)
            .list("methods", (0..128).filter(has).map(names::method))
            .list("traps", traps.map(u16::to_string))
            .list(
                "attrs",
                attributes.map(|&id| names::attribute(agent.mgmt_class, id)),
            );
    }

    /// Every event, and the reasons for which something was dropped.
    fn counters(&mut self, counters: &[ctl::Counter]) {
        let named = counters.iter().map(|c| (padded(&c.name), c.value));
        let (drops, events): (Vec<_>, _) = named.partition(|(name, _)| name.starts_with("drop_"));
        for (name, value) in events {
            self.number(name.into_owned(), value);
        }
        self.number("drops", drops.iter().map(|drop| drop.1).sum::<u64>());
        for (name, value) in drops.into_iter().filter(|drop| drop.1 != 0) {
            self.number(name.into_owned(), value);
        }
    }
}

pub fn agents(at: &At) -> Result<Vec<Row>> {
    let scope = Scope::new(at)?;
    let (agents, managers) = (scope.list::<Agent>()?, sysfs::managers());
    let (subscriptions, mut rows) = (notice::subscriptions(&scope.control)?, Vec::new());
    for (qp, agent) in &agents {
        let mut row = agent_row(qp, agent);
        match agent.mgmt_class {
            0 => _ = row.text("role", "client"),
            _ => row.claim(agent),
        }
        if let Some(traps @ [_, ..]) = agent.traps.get(..agent.num_traps as usize) {
            let has =
                |state| !notice::traps_in(&subscriptions, &qp.link(), traps, state).is_empty();
            let worst = [Status::Waiting, Status::Refused]
                .into_iter()
                .find(|&state| has(state));
            let state = worst.unwrap_or(Status::InForce);
            row.text("subscription", ctl::Subscription::STATES[state as usize]);
        }
        let is_manager = (managers.iter()).any(|sm| sm.pid == agent.pid && sm.link == qp.link());
        row.flag("rmpp", agent.flags & Agent::RMPP != 0)
            .flag("redirect", agent.flags & Agent::REDIRECTS != 0)
            .flag("backoff", agent.flags & Agent::BACKS_OFF != 0)
            .flag("issm", is_manager);
        rows.push(row);
    }
    // A process can hold IsSM without having an agent.
    let serving: HashSet<_> = agents.iter().map(|(qp, a)| (qp.link(), a.pid)).collect();
    for sm in managers {
        let qp = scope.qps.iter().find(|qp| qp.link() == sm.link);
        if let Some(qp) = qp.filter(|_| !serving.contains(&(sm.link, sm.pid))) {
            let mut row = qp.row();
            row.number("pid", sm.pid).text("comm", sm.name);
            row.flag("issm", true);
            rows.push(row);
        }
    }
    Ok(rows)
}

pub fn statistics(at: &At) -> Result<Vec<Row>> {
    let (Scope { control, qps }, mut rows) = (Scope::new(at)?, Vec::new());
    for qp in qps {
        let place = qp.record.place;
        let counters = control.list::<ctl::Counter>(place)?;
        let counters: HashMap<_, _> = (counters.chunk_by(|a, b| a.agent == b.agent))
            .map(|counters| (counters[0].agent, counters))
            .collect();
        let mut row = qp.row();
        row.number("qp", place.qp)
            .number("outstanding", qp.record.outstanding)
            .number("send_queue", qp.record.in_flight);
        let mut owners = vec![(0, row)];
        for agent in control.list::<Agent>(place)? {
            let mut row = agent_row(&qp, &agent);
            row.number("outstanding", agent.outstanding).backlog(&agent);
            owners.push((agent.id, row));
        }
        rows.extend(owners.into_iter().filter_map(|(id, mut row)| {
            row.counters(counters.get(&id)?);
            Some(row)
        }));
    }
    Ok(rows)
}

fn state(request: &ctl::Request) -> &'static str {
    (ctl::Request::STATES.get(request.state as usize)).unwrap_or(&"unknown")
}

pub fn requests(at: &At) -> Result<impl Iterator<Item = Row>> {
    let mut requests = Scope::new(at)?.list::<ctl::Request>()?;
    requests.sort_by_key(|(_, request)| Reverse(request.age_ms));
    Ok(requests.into_iter().map(|(qp, request)| {
        let mut row = qp.row();
        row.number("agent", request.agent)
            .address(&request.peer)
            .header(&request.header)
            .path(&request.header, &request.path)
            .text("state", state(&request))
            .millis("age", request.age_ms)
            .millis("timeout", request.timeout_ms)
            .number("retried", request.retries_used)
            .number("retries", request.retries);
        row
    }))
}

pub fn transfers(at: &At) -> Result<Vec<Row>> {
    let (scope, mut rows) = (Scope::new(at)?, Vec::new());
    let sends = scope.list::<ctl::Request>()?.into_iter();
    for (qp, send) in sends.filter(|(_, send)| send.acked < send.segments) {
        let state = match send.state == Phase::Waiting as u32 {
            true if send.acked == send.window => "window-closed",
            true => "no-ack",
            false => state(&send),
        };
        let mut row = qp.row();
        row.number("agent", send.agent).text("dir", "tx");
        row.address(&send.peer)
            .header(&send.header)
            .text("state", state)
            .number("acked", send.acked)
            .number("segments", send.segments)
            .number("window", send.window)
            .number("retried", send.retries_used)
            .millis("idle", send.idle_ms)
            .millis("age", send.age_ms);
        rows.push(row);
    }
    for (qp, receive) in scope.list::<ctl::Reassembly>()? {
        let mut row = qp.row();
        row.number("agent", receive.agent).text("dir", "rx");
        row.address(&receive.peer)
            .header(&receive.header)
            .text("state", if receive.early == 0 { "no-data" } else { "gap" })
            .number("received", receive.received)
            .number("early", receive.early)
            .number("segments", receive.segments)
            .number("window", receive.window)
            .millis("age", receive.age_ms);
        rows.push(row);
    }
    Ok(rows)
}

pub fn peers(options: &Peers) -> Result<Vec<Row>> {
    let scope = Scope::new(&options.at)?;
    let key = |qp: &Qp, peer: &ctl::Peer| {
        let sender = ctl::Peer {
            packets: 0,
            ..*peer
        };
        [qp.record.place.as_bytes(), sender.as_bytes()].concat()
    };
    let start = Instant::now();
    let before: HashMap<_, _> = (scope.list()?.iter())
        .map(|(qp, peer)| (key(qp, peer), peer.packets))
        .collect();
    thread::sleep(Duration::from_secs(options.interval));
    let seconds = start.elapsed().as_secs_f64();

    // A count that has fallen is that of a sender which left the table and came back.
    let growth = |qp: &Qp, peer: &ctl::Peer| {
        let before = before.get(&key(qp, peer)).filter(|&&n| n <= peer.packets);
        peer.packets - before.unwrap_or(&0)
    };
    let mut peers = scope.list::<ctl::Peer>()?;
    peers.sort_by_cached_key(|(qp, peer)| Reverse((growth(qp, peer), peer.packets)));
    let mut rows = Vec::new();
    for (qp, peer) in peers.iter().take(options.count) {
        let mut row = qp.row();
        row.address(&peer.peer)
            .text("class", names::class(peer.mgmt_class as u8))
            .number(
                "rx_per_s",
                (growth(qp, peer) as f64 / seconds).ceil() as u64,
            )
            .number("rx", peer.packets);
        rows.push(row);
    }
    for (qp, agent) in scope.list::<Agent>()? {
        if agent.unread != 0 {
            let mut row = agent_row(&qp, &agent);
            row.backlog(&agent);
            rows.push(row);
        }
    }
    Ok(rows)
}
