// SPDX-License-Identifier: GPL-2.0

//! When a QP counts as stalled, and when to repair one that has failed.

use crate::Millis;

/// A device that holds sends for this long without completing any has stalled.
pub const STALL_TIME: Millis = 10_000;
/// The least time between two repairs. It doubles for as long as they do not help.
const FIRST_PAUSE: Millis = 1000;
const LONGEST_PAUSE: Millis = 16_000;

/// Watches a send queue for a stall.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Progress {
    /// The device holds no sends, or has only just completed one.
    #[default]
    Idle,
    /// It has held sends since this time, and completed none.
    Waiting(Millis),
    /// It has done so for [`STALL_TIME`].
    Stalled,
}

impl Progress {
    /// Notes that the device holds sends.
    pub fn holds_sends(&mut self, now: Millis) {
        if *self == Self::Idle {
            *self = Self::Waiting(now);
        }
    }

    /// Notes a poll that began at `start` and emptied the CQ without finding a send. Tells whether
    /// that is the beginning of a stall.
    ///
    /// The clock alone proves nothing: the caller may have gone without a CPU, while the completions
    /// lay in the CQ.
    pub fn found_none(&mut self, start: Millis) -> bool {
        let begins = self.deadline().is_some_and(|deadline| deadline <= start);
        if begins {
            *self = Self::Stalled;
        }
        begins
    }

    /// When to poll the CQ, even if the device has raised no interrupt.
    pub fn deadline(&self) -> Option<Millis> {
        match self {
            Self::Waiting(since) => Some(since.saturating_add(STALL_TIME)),
            Self::Idle | Self::Stalled => None,
        }
    }
}

/// Paces the repairs of a QP. An outage lasts from a failure until a packet has gone in or out
/// again, however many repairs that takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outage {
    /// The wait after the next repair. `None` while the QP works.
    pause: Option<Millis>,
    next_repair: Millis,
}

impl Outage {
    /// Notes a failure, and tells whether it is the first of an outage.
    pub fn begin(&mut self) -> bool {
        let is_first = self.pause.is_none();
        self.pause.get_or_insert(FIRST_PAUSE);
        is_first
    }

    /// The earliest time for the next repair.
    pub fn next_repair(&self) -> Millis {
        self.next_repair
    }

    /// Notes an attempt at a repair, whether or not the driver has accepted it.
    pub fn attempted(&mut self, now: Millis) {
        if let Some(pause) = &mut self.pause {
            self.next_repair = now.saturating_add(*pause);
            *pause = pause.saturating_mul(2).min(LONGEST_PAUSE);
        }
    }

    /// Notes that a packet has gone in or out.
    pub fn end(&mut self) {
        self.pause = None;
    }
}
