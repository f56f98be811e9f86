// SPDX-License-Identifier: GPL-2.0

//! A model of what OpenSM does with subscriptions.

use mad_proto::{inform::SaRoute, notice::Notice, sa::InformInfo, wire::Mad, Millis};
use zerocopy::IntoBytes;

/// Where a request came from. With its InformInfo, this is the key of a record.
#[derive(Clone, Copy, PartialEq)]
pub struct Sender {
    pub lid: u32,
    pub qp: u32,
    pub route: SaRoute,
}

/// A Report that has not been answered.
pub struct Unanswered {
    pub report: Mad,
    pub to: Sender,
    pub due: Millis,
    pub attempts: u32,
}

#[derive(Default)]
pub struct Sa {
    pub records: Vec<(Sender, InformInfo)>,
    pub reports: Vec<Unanswered>,
    /// It answers nothing before then.
    pub starts: Millis,
    last_tid: u64,
}

/// A Report of a trap about one of many ports.
pub fn report(trap: u16, about: u32) -> Mad {
    let mut report = Notice::gap_report();
    report.as_mut_bytes()[60..62].copy_from_slice(&trap.to_be_bytes());
    report.as_mut_bytes()[84..88].copy_from_slice(&about.to_be_bytes());
    report
}

/// The InformInfo of a program that subscribes by itself.
pub fn foreign(trap: u16, response_time: u8, subscribe: bool) -> InformInfo {
    let mut info = InformInfo::new(trap, subscribe);
    info.as_mut_bytes()[31] = response_time;
    info
}

impl Sa {
    /// A new process takes over. Its agent has a new id, and it numbers its Reports from the start.
    pub fn restart(&mut self, starts: Millis) {
        let last_tid = (self.last_tid | 0xffff_ffff) + 1;
        *self = Self {
            starts,
            last_tid,
            ..Self::default()
        };
    }

    /// Takes a Set, and tells whether it is accepted.
    pub fn set(&mut self, from: Sender, info: &InformInfo) -> bool {
        let (record, before) = ((from, info.key()), self.records.len());
        self.records.retain(|other| *other != record);
        if info.subscribes() {
            self.records.insert(0, record);
        }
        info.subscribes() || self.records.len() != before
    }

    /// The port's records, as a query without the SM_Key gets them.
    pub fn table(&self) -> Vec<InformInfo> {
        self.records.iter().map(|record| record.1).collect()
    }

    /// Makes a Report for each record that asks for the event.
    pub fn raise(&mut self, mut report: Mad, now: Millis) {
        let notice = Notice::of(&report).unwrap();
        for &(to, _) in self
            .records
            .iter()
            .filter(|record| record.1.covers(&notice))
        {
            self.last_tid += 1;
            report.header.tid.set(self.last_tid);
            self.reports.push(Unanswered {
                report: report.clone(),
                to,
                due: now,
                attempts: 0,
            });
        }
    }
}
