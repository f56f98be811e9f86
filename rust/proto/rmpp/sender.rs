// SPDX-License-Identifier: GPL-2.0

//! The sending side of one transfer.
//!
//! IBA recovers from loss only by the ACK timer. Two things go faster, with ordinary packets:
//!
//! - A repeated ACK names a gap, so the segment after it is sent again at once.
//! - A *probe* is a copy of the last acknowledged segment. Every receiver answers a duplicate with
//!   an ACK of what it has, so a probe finds the next gap even in a receiver that reports none.
//!
//! A transfer that has lost nothing sends neither.

use super::code;
use crate::{invariant::Tally, sure, Millis};

/// The first wait before a probe. It doubles while probes go unanswered.
const FIRST_PROBE: u16 = 4;
/// With fewer segments to go, resending them all is as cheap as probing.
const WORTH_PROBING: u32 = 16;

/// What an ACK did.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Acked {
    /// Nothing.
    Stale,
    /// It named a gap, or opened the window, but acknowledged nothing new.
    Repeated,
    /// It acknowledged more.
    Progress,
    /// Every segment is acknowledged.
    Complete,
    /// It is impossible, and ends the transfer with this status.
    Abort(u8),
}

/// Which segments to send next.
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    count: u32,
    acked: u32,
    window: u32,
    /// The last segment sent in order.
    sent: u32,
    /// The gap after `acked` has been answered.
    repaired: bool,
    owes_repair: bool,
    owes_probe: bool,
    /// The wait before the next probe, or 0 while nothing has been lost.
    probe_wait: u16,
}

impl Sender {
    /// Starts to send `count` segments, of which the peer has allowed `window`.
    pub fn new(count: u32, window: u32) -> Self {
        Self {
            count,
            acked: 0,
            window: window.max(1),
            sent: 0,
            repaired: false,
            owes_repair: false,
            owes_probe: false,
            probe_wait: 0,
        }
    }

    /// The number of segments.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// The last acknowledged segment.
    pub fn acked(&self) -> u32 {
        self.acked
    }

    /// The last segment that may be sent.
    pub fn window(&self) -> u32 {
        self.window
    }

    /// How many segments the window lets be unacknowledged.
    pub fn allowed(&self) -> u32 {
        sure!(self.window.min(self.count).checked_sub(self.acked))
    }

    /// Whether every segment is acknowledged.
    #[inline]
    pub fn is_complete(&self) -> bool {
        self.acked == self.count
    }

    /// Whether [`Self::next_segment`] has one.
    #[inline]
    pub fn has_more(&self) -> bool {
        self.owes_repair || self.owes_probe || self.sent < self.window.min(self.count)
    }

    /// The number of the segment to send now.
    #[inline]
    pub fn next_segment(&mut self) -> Option<u32> {
        if core::mem::take(&mut self.owes_repair) {
            self.acked.checked_add(1)
        } else if self.sent < self.window.min(self.count) {
            self.sent.raise(1);
            Some(self.sent)
        } else {
            core::mem::take(&mut self.owes_probe).then_some(self.acked)
        }
    }

    /// Takes an ACK of `segment` that ends the window at `window`.
    pub fn ack(&mut self, segment: u32, window: u32) -> Acked {
        if segment > self.count || segment > self.window {
            return Acked::Abort(code::SEGMENT_TOO_BIG);
        }
        if segment < self.acked || window < self.window {
            return Acked::Stale;
        }
        let (progress, opened) = (segment > self.acked, window > self.window);
        (self.acked, self.window) = (segment, window);
        self.sent = self.sent.max(segment);
        if progress {
            (self.repaired, self.owes_repair, self.owes_probe) = (false, false, false);
        }
        // A receiver may acknowledge part of a window of its own accord, so until something has
        // been lost only a repeated ACK is believed to name a gap.
        let lossy = self.probe_wait != 0;
        let gap = (1..self.sent).contains(&segment) && !opened && (lossy || !progress);
        let repair = gap && !self.repaired;
        if repair {
            (self.repaired, self.owes_repair, self.owes_probe) = (true, true, true);
        }
        if (repair && !lossy) || (progress && lossy) {
            self.probe_wait = FIRST_PROBE;
        }
        match () {
            () if self.is_complete() => Acked::Complete,
            () if progress => Acked::Progress,
            () if repair || opened => Acked::Repeated,
            () => Acked::Stale,
        }
    }

    /// How long to wait in silence before [`Self::probe`], if at all.
    #[inline]
    pub fn probe_wait(&self) -> Option<Millis> {
        (self.probe_wait != 0 && self.acked != 0).then_some(self.probe_wait.into())
    }

    /// Asks the peer what it has.
    pub fn probe(&mut self) {
        (self.repaired, self.owes_probe) = (false, true);
        self.probe_wait = self.probe_wait.saturating_mul(2);
    }

    /// Goes back to the last ACK, because the ACK timer expired.
    pub fn rewind(&mut self) {
        self.sent = self.acked;
        (self.repaired, self.owes_repair) = (false, false);
        // A shut window leaves nothing to resend, and only a packet starts the timer again.
        self.owes_probe = self.acked == self.window && !self.is_complete();
        if self.count.saturating_sub(self.acked) > WORTH_PROBING {
            self.probe_wait = FIRST_PROBE;
        }
    }
}
