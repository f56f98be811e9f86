// SPDX-License-Identifier: GPL-2.0

//! Listings. A lock is held for one record at a time, however long the listing is.

use crate::{
    layer::{OpenQp, OPEN_QPS},
    observe,
    qp::{Kernel, MadQp, QpLease},
};
use kernel::prelude::*;
use mad_proto::{
    ctl::{self, Listed},
    engine::Engine,
    journal, latency, limit, peers,
    registration::Role,
    stats::{Event, Reason},
    subscription::MAX_PORT_TRAPS,
    wire::{class, MAD_SIZE, OPA_MAD_SIZE, OPA_VERSION, RMPP_HEADER_SIZE},
    Millis,
};
use rdma::os::{clock, task, user::read_sized};

/// The most records in one page, and the most slots that one call looks at.
const MAX_RECORDS: u32 = 256;
const MAX_SLOTS: u64 = 8192;
const MAX_RECORD_SIZE: u32 = 1024;
/// The counters of a QP or of an agent.
const COUNTERS: u64 = (Event::ALL.len() + Reason::ALL.len()) as u64;

/// The records of one call, gathered in kernel memory.
struct Page {
    bytes: KVVec<u8>,
    record_size: usize,
    count: usize,
    cursor: u64,
}

/// Handles `IB_MAD_CTL_LIST`.
pub(super) fn page(argument: UserPtr) -> Result<usize> {
    let list: ctl::List = read_sized(argument, size_of::<ctl::List>())?;
    let is_open = match list.kind {
        ctl::Qp::KIND => task::may_capture(),
        // The SA shows these to any port.
        kind => kind == ctl::Subscription::KIND,
    };
    if !(is_open || task::may_administer()) {
        return Err(EPERM);
    }
    if list.reserved != 0 || list.count == 0 || !(1..=MAX_RECORD_SIZE).contains(&list.record_size) {
        return Err(EINVAL);
    }
    let size = list.record_size.saturating_mul(list.count.min(MAX_RECORDS));
    let mut page = Page {
        bytes: KVVec::zeroed(size as usize, GFP_KERNEL)?,
        record_size: list.record_size as usize,
        count: 0,
        cursor: list.cursor,
    };
    match list.kind {
        ctl::Qp::KIND => page.list_qps(),
        ctl::Subscription::KIND => page.list_subscriptions(),
        kind => find(&list.place).and_then(|qp| page.list(kind, &qp))?,
    }
    (page.bytes).truncate(page.count.saturating_mul(page.record_size));
    super::write(UserPtr::from_addr(list.records.try_into()?), &page.bytes)?;
    let cursor = argument.wrapping_byte_add(core::mem::offset_of!(ctl::List, cursor));
    super::write(cursor, page.cursor.as_bytes())?;
    Ok(page.count)
}

/// A QP's place in the listing of QPs, which does not change when others come and go. The
/// lowest byte is left for a place among the QP's subscriptions.
fn rank(place: &ctl::Place) -> u64 {
    (u64::from(place.device) << 32) | (u64::from(place.port) << 9) | (u64::from(place.qp) << 8)
}

/// The first QP from `cursor` on that the caller can see.
fn next_qp(cursor: u64) -> Option<(ctl::Place, OpenQp)> {
    let qps = OPEN_QPS.lock();
    let places = qps.iter().map(|open| (observe::place(&open.qp.pair), open));
    let later = places.filter(|(place, open)| rank(place) >= cursor && open.qp.port().is_visible());
    (later.min_by_key(|(place, _)| rank(place))).map(|(place, open)| (place, open.clone()))
}

pub(super) fn find(place: &ctl::Place) -> Result<QpLease> {
    let found = next_qp(rank(place)).filter(|(found, _)| found.as_bytes() == place.as_bytes());
    Ok(found.ok_or(ENODEV)?.1.qp)
}

impl Page {
    fn is_full(&self) -> bool {
        self.count.saturating_mul(self.record_size) >= self.bytes.len()
    }

    fn push(&mut self, record: &impl Listed) {
        let slot = self.bytes.chunks_mut(self.record_size).nth(self.count);
        copy(slot.unwrap_or_default(), record.as_bytes());
        self.count = self.count.saturating_add(1);
    }

    fn list_qps(&mut self) {
        while !self.is_full() {
            let Some((place, OpenQp { qp, .. })) = next_qp(self.cursor) else {
                self.cursor = ctl::END;
                return;
            };
            let (outstanding, in_flight) =
                qp.inspect(|engine| (engine.outstanding(), engine.in_flight()));
            self.push(&ctl::Qp {
                place,
                outstanding,
                in_flight,
                device_name: qp.port().device_name(),
            });
            self.cursor = rank(&place).saturating_add(1);
        }
    }

    fn list_subscriptions(&mut self) {
        while !self.is_full() {
            let Some((place, OpenQp { qp, subscribers })) = next_qp(self.cursor & !0xff) else {
                self.cursor = ctl::END;
                return;
            };
            let first = rank(&place);
            let from = self.cursor.saturating_sub(first) as usize;
            let describe = |at| Some((at as u64, subscribers.describe(at)?));
            let Some((at, (trap, clients, status))) = (from..MAX_PORT_TRAPS).find_map(describe)
            else {
                self.cursor = first.saturating_add(0x100);
                continue;
            };
            self.push(&ctl::Subscription {
                place,
                state: status as u32,
                clients,
                trap: trap.into(),
                device_name: qp.port().device_name(),
            });
            self.cursor = first.saturating_add(at).saturating_add(1);
        }
    }

    fn list(&mut self, kind: u32, qp: &MadQp) -> Result {
        let (agents, requests) =
            qp.inspect(|engine| (engine.agent_slots(), engine.request_slots()));
        match kind {
            ctl::Agent::KIND => self.scan(agents.into(), |at| agent(qp, at)),
            ctl::Counter::KIND => {
                let slots = u64::from(agents).saturating_add(1).saturating_mul(COUNTERS);
                self.scan_engine(qp, slots, counter);
            }
            ctl::Request::KIND => self.scan_engine(qp, requests.into(), request),
            ctl::Reassembly::KIND => {
                let slots = qp.inspect_transfers(|reassembler| reassembler.slots());
                self.scan(slots.into(), |at| reassembly(qp, at));
            }
            ctl::Peer::KIND => self.scan(peers::CAPACITY as u64, |at| peer(qp, at)),
            ctl::Entry::KIND => self.scan_engine(qp, journal::CAPACITY as u64, |engine, at| {
                engine.journal.get(at as usize)
            }),
            ctl::Latency::KIND => self.scan_engine(qp, latency::HISTOGRAMS as u64, |engine, at| {
                engine.latencies.histogram(at as usize)
            }),
            ctl::Slow::KIND => self.scan_engine(qp, latency::SLOWEST as u64, |engine, at| {
                engine.latencies.slow(at as usize, clock::now())
            }),
            ctl::Limit::KIND => self.scan_engine(qp, limit::MAX_LIMITS as u64, |engine, at| {
                engine.limits.as_ref()?.get(at as usize)
            }),
            _ => return Err(EOPNOTSUPP),
        }
        Ok(())
    }

    fn scan_engine<T: Listed>(
        &mut self,
        qp: &MadQp,
        slots: u64,
        read: fn(&Engine<Kernel>, u32) -> Option<T>,
    ) {
        self.scan(slots, |at| qp.inspect(|engine| read(engine, at)));
    }

    /// Goes on through a table of `slots`, of which `read` describes one.
    #[inline(never)]
    fn scan<T: Listed>(&mut self, slots: u64, read: impl Fn(u32) -> Option<T>) {
        let end = slots.min(self.cursor.saturating_add(MAX_SLOTS));
        while self.cursor < end && !self.is_full() {
            if let Some(record) = read(self.cursor as u32) {
                self.push(&record);
            }
            self.cursor = self.cursor.saturating_add(1);
            task::yield_if_needed();
        }
        if self.cursor >= slots {
            self.cursor = ctl::END;
        }
    }
}

/// Copies as much as both have.
fn copy<'a, T: Copy + 'a>(to: &mut [T], from: impl IntoIterator<Item = &'a T>) {
    (to.iter_mut().zip(from)).for_each(|(to, from)| *to = *from);
}

fn since(time: Millis) -> u32 {
    (clock::now().saturating_sub(time).try_into()).unwrap_or(u32::MAX)
}

fn agent(qp: &MadQp, index: u32) -> Option<ctl::Agent> {
    let (agent, outstanding, claim) = qp.inspect(|engine| {
        let view = engine.agent_at(index)?;
        Some((
            view.client.0.clone(),
            view.outstanding,
            view.claim.copied().unwrap_or_default(),
        ))
    })?;
    let backlog = agent.c.backlog();
    let flags = [
        (ctl::Agent::RMPP, agent.has_rmpp),
        (ctl::Agent::LISTENS, claim.role == Role::Listener),
        (ctl::Agent::OVERRIDES, claim.role == Role::Override),
        (ctl::Agent::REDIRECTS, agent.policy.redirect),
        (ctl::Agent::BACKS_OFF, agent.policy.back_off),
        (ctl::Agent::HAS_BACKLOG, backlog.is_some()),
    ];
    let mut record = ctl::Agent {
        id: agent.id(),
        flags: (flags.iter().filter(|flag| flag.1)).fold(0, |all, flag| all | flag.0),
        pid: agent.program.pid,
        name: agent.program.name,
        outstanding,
        unread: backlog.map_or(0, |backlog| backlog.unread),
        oldest_ms: backlog.map_or(0, |backlog| backlog.oldest_ms),
        method_mask: [claim.methods as u64, (claim.methods >> 64) as u64],
        oui: claim.oui,
        mgmt_class: claim.class,
        mgmt_class_version: claim.version,
        num_attrs: claim.attributes.ids().len() as u16,
        ..Default::default()
    };
    if let Some(interest) = &agent.interest {
        record.num_traps = interest.traps().len() as u32;
        copy(&mut record.traps, interest.traps());
    }
    copy(&mut record.attrs, claim.attributes.ids());
    Some(record)
}

/// The QP's counters come first, and then those of each agent's slot.
fn counter(engine: &Engine<Kernel>, index: u32) -> Option<ctl::Counter> {
    let (owner, which) = (u64::from(index) / COUNTERS, u64::from(index) % COUNTERS);
    let (agent, counters) = match owner.checked_sub(1) {
        None => (0, &*engine.counters),
        Some(slot) => (engine.agent_at(slot as u32)).map(|a| (a.client.id(), a.counters))?,
    };
    let events = (Event::ALL.iter()).map(|&event| ("", event.name(), counters.event(event)));
    let drops = (Reason::ALL.iter()).map(|&why| ("drop_", why.name(), counters.drops(why)));
    let (prefix, rest, value) = Iterator::chain(events, drops).nth(which as usize)?;
    let mut name = [0; 36];
    let text = Iterator::chain(prefix.as_bytes().iter(), rest.as_bytes());
    copy(&mut name, text);
    Some(ctl::Counter { value, agent, name })
}

fn request(engine: &Engine<Kernel>, index: u32) -> Option<ctl::Request> {
    let view = engine.request_at(index)?;
    let mad = view.buffer.mad();
    let mut record = ctl::Request {
        agent: view.agent,
        state: view.phase as u32,
        header: mad.header,
        peer: view.peer.map(Into::into).unwrap_or_default(),
        age_ms: since(view.posted),
        timeout_ms: view.timeout_ms,
        retries: view.retries,
        retries_used: view.retries_used,
        idle_ms: view.last_progress.map_or(0, since),
        ..Default::default()
    };
    if let Some(sender) = view.transfer {
        (record.segments, record.acked) = (sender.count(), sender.acked());
        record.window = sender.window();
    }
    if mad.header.class == class::SM_DIRECTED {
        let start = match mad.header.class_version {
            OPA_VERSION => 40,
            _ => 128,
        };
        copy(&mut record.path, mad.as_bytes().get(start..)?);
    }
    Some(record)
}

fn reassembly(qp: &MadQp, index: u32) -> Option<ctl::Reassembly> {
    let transfer = qp.inspect_transfers(|reassembler| reassembler.describe(index))?;
    let size = match transfer.header.base_version {
        OPA_VERSION => OPA_MAD_SIZE - RMPP_HEADER_SIZE,
        _ => MAD_SIZE - RMPP_HEADER_SIZE,
    };
    Some(ctl::Reassembly {
        agent: transfer.agent,
        age_ms: since(transfer.started),
        header: transfer.header,
        peer: transfer.peer.into(),
        segments: transfer.announced.div_ceil(size as u32),
        received: transfer.received,
        early: transfer.early,
        window: transfer.window,
    })
}

fn peer(qp: &MadQp, index: u32) -> Option<ctl::Peer> {
    let (peer, class, packets) = qp.peers.get(index as usize)?;
    Some(ctl::Peer {
        packets,
        peer: peer.into(),
        mgmt_class: class.into(),
        reserved: 0,
    })
}
