// SPDX-License-Identifier: GPL-2.0

//! A QP's counters, journal, histograms and limits. All of it works in any context.

use super::MadQp;
use crate::observe::log;
use kernel::fmt::Arguments;
use mad_proto::{
    ctl::Subject,
    journal::Fact,
    latency::{Micros, Stage},
    limit::RateLimits,
    stats::{Event, Reason},
    wire::Mad,
};
use rdma::{address::Arrival, os::memory::Kmalloc};
use zerocopy::{FromZeros, IntoBytes};

impl MadQp {
    /// Adds to the journal.
    pub(crate) fn note(&self, fact: &Fact) {
        self.state.lock().engine.note(fact);
    }

    /// Counts `event`, and adds `fact` to the journal.
    pub(crate) fn record(&self, event: Event, fact: &Fact) {
        let mut state = self.state.lock();
        state.engine.counters.count(event, 1);
        state.engine.note(fact);
    }

    /// Counts a dropped packet, also against the agent with `id` unless that is 0.
    pub(crate) fn count_drop_of(&self, id: u32, reason: Reason, subject: Subject) {
        self.state.lock().engine.count_drop_of(id, reason, subject);
    }

    /// Likewise for one of any length that is still in its receive buffer.
    #[cold]
    pub(crate) fn count_drop_in(&self, reason: Reason, arrival: &Arrival, bytes: &[u8]) {
        let mut mad = Mad::new_zeroed();
        (mad.as_mut_bytes().iter_mut().zip(bytes)).for_each(|(to, from)| *to = *from);
        self.count_drop_of(0, reason, Subject::of(&mad, Some(arrival.source().peer())));
    }

    /// Counts the time that the firmware took to answer a request of `class`.
    pub(crate) fn time_firmware(&self, class: u8, micros: Micros) {
        (self.state.lock().engine.latencies).count(class, Stage::Firmware, micros);
    }

    /// Logs an error about one packet, unless there have been too many.
    #[cold]
    pub(crate) fn complain(&self, message: Arguments<'_>) {
        if self.packet_lines.allows() {
            log::error(&self.pair, message);
        }
    }

    /// Lets `change` at the administrator's limits, with interrupts off.
    pub(crate) fn change_limits<R>(
        &self,
        change: impl FnOnce(&mut Option<RateLimits<Kmalloc>>) -> R,
    ) -> R {
        change(&mut self.state.lock().engine.limits)
    }
}
