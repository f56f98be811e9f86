// SPDX-License-Identifier: GPL-2.0

//! What a test does to MADs in flight: record, drop, double, reorder and delay them.

use super::{faults::Verdict, Arrival, PortId};
use crate::bytes::Fields;
use crate::mad::{at, class, Packet};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, collections::VecDeque, time::Duration};

/// How long a reordered MAD waits for another to pass it.
pub const HOLD: Duration = Duration::from_millis(100);

/// A delayed MAD is lost if this many are waiting already.
const MAX_DELAYED: usize = 1 << 18;

/// A recording ends by itself at this many MADs.
const MAX_RECORDS: usize = 1 << 20;

/// A MAD as its sender put it on the wire.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// The time since the emulator started.
    pub micros: u64,
    pub from: PortId,
    /// `None` if it was lost: to a fault, a link that is down, or a missing route.
    pub to: Option<PortId>,
    pub slid: u16,
    pub dlid: u16,
    pub sl: u8,
    pub pkey: u16,
    pub source_qp: u32,
    pub dest_qp: u32,
    pub bytes: Vec<u8>,
}

impl Record {
    pub(super) fn new(now: Duration, from: PortId, packet: &Packet) -> Self {
        Self {
            micros: now.as_micros() as u64,
            from,
            to: None,
            slid: packet.slid,
            dlid: packet.dlid,
            sl: packet.sl,
            pkey: packet.pkey,
            source_qp: packet.source_qp,
            dest_qp: packet.dest_qp,
            bytes: packet.payload.clone(),
        }
    }

    pub fn class(&self) -> Option<u8> {
        self.bytes.get(at::CLASS).copied()
    }

    /// The method, with its response bit.
    pub fn method(&self) -> Option<u8> {
        self.bytes.get(at::METHOD).copied()
    }

    pub fn tid(&self) -> Option<u64> {
        Some(self.bytes.get(at::TID..at::TID + 8)?.be64(0))
    }

    pub fn attribute(&self) -> Option<u16> {
        Some(self.bytes.get(at::ATTRIBUTE..at::ATTRIBUTE + 2)?.be16(0))
    }

    /// 1 for DATA, 2 for ACK, 3 for STOP and 4 for ABORT; `None` outside an RMPP transfer.
    pub fn rmpp_type(&self) -> Option<u8> {
        let active = class::has_rmpp(self.class()?) && self.bytes.get(at::RMPP_FLAGS)? & 1 != 0;
        active.then(|| self.bytes[at::RMPP_TYPE])
    }
}

/// Selects the MADs that match every field that is set.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Filter {
    pub from: Option<PortId>,
    pub to: Option<PortId>,
    pub class: Option<u8>,
    pub method: Option<u8>,
    pub attribute: Option<u16>,
    pub rmpp_type: Option<u8>,
}

impl Filter {
    pub fn matches(&self, record: &Record) -> bool {
        fn allows<T: PartialEq>(wanted: Option<T>, found: Option<T>) -> bool {
            wanted.is_none() || wanted == found
        }
        allows(self.from, Some(record.from))
            && allows(self.to, record.to)
            && allows(self.class, record.class())
            && allows(self.method, record.method())
            && allows(self.attribute, record.attribute())
            && allows(self.rmpp_type, record.rmpp_type())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Drop,
    /// Deliver it twice.
    Double,
    /// Deliver it after the next MAD that matches the filter, or after 100 ms.
    Reorder,
}

/// A rule that disturbs MADs. Where several are due for one MAD, the oldest acts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fault {
    pub action: Action,
    /// Act on every Nth MAD that matches; 1 acts on all.
    pub every: u32,
    /// Stop after acting this many times.
    pub limit: Option<u32>,
    #[serde(default)]
    pub filter: Filter,
}

/// A reordered MAD.
struct Held {
    filter: Filter,
    until: Duration,
    arrival: Arrival,
}

#[derive(Default)]
pub struct Wire {
    held: Vec<Held>,
    /// By the time at which they arrive, and then in the order in which they were sent.
    delayed: BTreeMap<(Duration, u64), Arrival>,
    delays: u64,
    recording: Option<Vec<Record>>,
}

impl Wire {
    pub fn start_recording(&mut self) {
        self.recording = Some(Vec::new());
    }

    pub fn recorded(&self) -> Vec<Record> {
        self.recording.clone().unwrap_or_default()
    }

    pub fn stop_recording(&mut self) -> Vec<Record> {
        self.recording.take().unwrap_or_default()
    }

    /// Records a MAD, and queues as many copies of it as the faults allow.
    pub(super) fn pass(
        &mut self,
        now: Duration,
        mut record: Record,
        judged: Option<(Arrival, Verdict)>,
        out: &mut VecDeque<Arrival>,
    ) {
        if let Some((arrival, verdict)) = judged {
            let passed = self.take_held(|held| held.filter.matches(&record));
            let delayed = !verdict.delay.is_zero();
            match verdict.rule {
                _ if verdict.muted || delayed && self.delayed.len() == MAX_DELAYED => {
                    record.to = None
                }
                Some(Fault {
                    action: Action::Drop,
                    ..
                }) => record.to = None,
                _ if delayed => {
                    self.delays += 1;
                    self.delayed
                        .insert((now + verdict.delay, self.delays), arrival);
                }
                None => out.push_back(arrival),
                Some(Fault {
                    action: Action::Double,
                    ..
                }) => out.extend([arrival.clone(), arrival]),
                Some(Fault {
                    action: Action::Reorder,
                    filter,
                    ..
                }) if passed.is_empty() => {
                    self.held.push(Held {
                        filter,
                        until: now + HOLD,
                        arrival,
                    });
                }
                // It is out of order already, by passing the one that was held.
                Some(_) => out.push_back(arrival),
            }
            out.extend(passed);
        }
        if let Some(records) = self
            .recording
            .as_mut()
            .filter(|records| records.len() < MAX_RECORDS)
        {
            records.push(record);
        }
    }

    /// Queues the held MADs that nothing has passed in time, and the delayed ones that are due.
    pub(super) fn release(&mut self, now: Duration, out: &mut VecDeque<Arrival>) {
        out.extend(self.take_held(|held| held.until <= now));
        while let Some(first) = (self.delayed.first_entry()).filter(|first| first.key().0 <= now) {
            out.push_back(first.remove());
        }
    }

    fn take_held(&mut self, wanted: impl Fn(&Held) -> bool) -> Vec<Arrival> {
        let (taken, kept): (Vec<_>, _) = self.held.drain(..).partition(wanted);
        self.held = kept;
        taken.into_iter().map(|held| held.arrival).collect()
    }
}
