// SPDX-License-Identifier: GPL-2.0

//! Waiting: timeouts, retries, back-off, and changing or cancelling a wait.

use super::{transaction::State, Engine, Environment, Outcome};
use crate::{
    rmpp::TOTAL_TIME,
    stats::Event,
    store::{hash, Handle},
    Millis,
};

/// How many timers one call of [`Engine::expire`] handles.
const EXPIRY_BATCH: usize = 64;
/// A back-off wait doubles at most this often.
const MAX_DOUBLINGS: u32 = 6;

impl<E: Environment> Engine<E> {
    /// When [`Self::expire`] should next be called.
    #[inline]
    pub fn next_deadline(&self) -> Option<Millis> {
        self.timers.earliest()
    }

    /// Handles a batch of the timers that are due at `now`.
    #[inline]
    pub fn expire(&mut self, now: Millis) {
        for _ in 0..EXPIRY_BATCH {
            if self.next_deadline().is_none_or(|deadline| deadline > now) {
                break;
            }
            if let Some(index) = self.timers.step(&mut self.transactions, now) {
                self.time_out(index, now);
            }
        }
    }

    /// Gives a post a new timeout, counted from now, or cancels it with 0.
    ///
    /// Fails if the post has ended.
    #[inline]
    pub fn modify(&mut self, handle: Handle, timeout_ms: u32, now: Millis) -> Option<()> {
        let index = self.transactions.index(handle)?;
        if timeout_ms == 0 {
            self.time_cancel(index, now);
            return self.finish(index, Outcome::Cancelled);
        }
        let transaction = (self.transactions.get_mut(index)).filter(|t| !t.has_ended())?;
        transaction.timeout_ms = timeout_ms;
        if let Some(transfer) = &mut transaction.transfer {
            transfer.ack_due = 0;
        }
        let (tid, class) = (transaction.tid, transaction.class);
        self.transactions.set_key(index, self.key(tid, class));
        self.wait_if_idle(index, now);
        Some(())
    }

    /// Starts the wait again, if the transaction has nothing else to do.
    pub(super) fn wait_if_idle(&mut self, index: u32, now: Millis) -> Option<()> {
        let transaction = self.transactions.get(index)?;
        match transaction.state == State::Active && transaction.in_flight == 0 {
            true => self.wait(index, now),
            false => None,
        }
    }

    /// Waits again because a response is arriving, but for no longer than a transfer may take.
    pub(super) fn prolong(&mut self, index: u32, now: Millis) -> Option<()> {
        let transaction = self.transactions.get(index)?;
        let attempts = Millis::from(transaction.retries_used).saturating_add(1);
        let waited = attempts.saturating_mul(transaction.timeout_ms.into());
        match now.saturating_sub(transaction.posted) < waited.saturating_add(TOTAL_TIME) {
            true => self.wait_if_idle(index, now),
            false => None,
        }
    }

    /// Starts to wait for an ACK or a response, unless a pause after a Busy is running.
    #[inline(always)]
    pub(super) fn wait(&mut self, index: u32, now: Millis) -> Option<()> {
        let transaction = self.transactions.get(index)?;
        if transaction.transfer.is_some() || !transaction.policy.is_plain() {
            return self.wait_adaptively(index, now);
        }
        let at = now.saturating_add(transaction.timeout_ms.into());
        self.timers.set(&mut self.transactions, index, at)
    }

    #[inline(never)]
    fn wait_adaptively(&mut self, index: u32, now: Millis) -> Option<()> {
        let transaction = self.transactions.get_mut(index).filter(|t| !t.deferred)?;
        let (posted, ack_wait) = (transaction.posted, transaction.ack_wait());
        let wait = if let Some(transfer) = transaction.open_transfer() {
            let age = u32::try_from(now.saturating_sub(posted)).unwrap_or(u32::MAX);
            if transfer.ack_due == 0 {
                transfer.ack_due = age.saturating_add(ack_wait);
            }
            let left = Millis::from(transfer.ack_due.saturating_sub(age));
            (transfer.sender.probe_wait()).map_or(left, |probe| probe.min(left))
        } else if transaction.policy.back_off {
            let (timeout, attempt) = (transaction.timeout_ms, transaction.retries_used);
            self.back_off(timeout, attempt)
        } else {
            transaction.timeout_ms.into()
        };
        self.set_timer(index, now.saturating_add(wait))
    }

    /// `base` doubled for each `attempt`, and up to half as much again so that clients drift apart.
    pub(super) fn back_off(&mut self, base: u32, attempt: u32) -> Millis {
        let wait = Millis::from(base).wrapping_shl(attempt.min(MAX_DOUBLINGS));
        self.random = self.random.wrapping_add(1);
        let random = Millis::from(hash(self.config.seed, self.random, 1));
        wait.saturating_add(
            random
                .checked_rem((wait / 2).saturating_add(1))
                .unwrap_or(0),
        )
    }

    #[inline]
    pub(super) fn set_timer(&mut self, index: u32, at: Millis) -> Option<()> {
        let deadline = self.transactions.get(index)?.deadline();
        let at = deadline.map_or(at, |deadline| deadline.min(at));
        self.timers.set(&mut self.transactions, index, at)
    }

    /// Stops the wait. An overall deadline keeps running.
    pub(super) fn stop_timer(&mut self, index: u32) -> Option<()> {
        match self.transactions.get(index)?.deadline() {
            Some(deadline) => self.timers.set(&mut self.transactions, index, deadline),
            None => self.timers.cancel(&mut self.transactions, index),
        }
    }

    fn time_out(&mut self, index: u32, now: Millis) -> Option<()> {
        let transaction = self.transactions.get_mut(index)?;
        let (agent, age) = (transaction.agent, now.saturating_sub(transaction.posted));
        let in_time = transaction.deadline().is_none_or(|deadline| now < deadline);
        if let Some(transfer) = transaction.open_transfer() {
            if in_time && age < transfer.ack_due.into() {
                transfer.sender.probe();
                self.stop_timer(index);
                return self.queue_transfer(index);
            }
        }

        // A request that RMPP has delivered is not sent again: the peer would only absorb it.
        let delivered = transaction.transfer.is_some() && transaction.open_transfer().is_none();
        // Silence at a redirected address sends the request back to its own destination.
        let was_redirected = !core::mem::take(&mut transaction.deferred) && transaction.hops != 0;
        if was_redirected {
            transaction.hops = 0;
            transaction.restart_transfer();
        }
        let may_retry = transaction.retries_left != 0 || transaction.policy.back_off;
        if !in_time || !(was_redirected || (may_retry && !delivered)) {
            self.count(agent, Event::Timeout);
            return self.finish(index, Outcome::TimedOut);
        }
        transaction.retries_left = transaction.retries_left.saturating_sub(1);
        transaction.retries_used = transaction.retries_used.saturating_add(1);
        if let Some(transfer) = &mut transaction.transfer {
            transfer.sender.rewind();
            transfer.ack_due = 0;
        }
        let needs_credit = transaction.needs_credit;
        self.count(agent, Event::Retry);
        self.stop_timer(index);

        // A retry goes behind the requests that have been waiting for a credit.
        if needs_credit {
            self.return_credit(agent);
        }
        if let Some(Err(_)) = self.start(index) {
            self.finish(index, Outcome::Refused);
        }
        Some(())
    }
}
