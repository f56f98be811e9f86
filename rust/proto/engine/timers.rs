// SPDX-License-Identifier: GPL-2.0

//! Waiting: timeouts, retries, back-off, and changing or cancelling a wait.

use super::{flow::WINDOW_TIME, transaction::State, Engine, Environment, Outcome};
use crate::{
    rmpp::TOTAL_TIME,
    stats::Event,
    store::{hash, Handle},
    sure,
    wire::class,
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
        let deadlines = [self.timers.earliest(), self.ceiling_deadline()];
        deadlines.into_iter().flatten().min()
    }

    /// Handles a batch of the timers that are due at `now`.
    #[inline]
    pub fn expire(&mut self, now: Millis) {
        self.expire_ceiling(now);
        for _ in 0..EXPIRY_BATCH {
            if self.timers.earliest().is_none_or(|deadline| deadline > now) {
                break;
            }
            if let Some(index) = self.timers.step(&mut self.transactions, now) {
                self.time_out(index, now);
            }
        }
    }

    /// Gives a post a new timeout, counted from now, or cancels it with 0.
    ///
    /// Tells whether that worked, which it does unless the post has ended.
    pub fn modify(&mut self, handle: Handle, timeout_ms: u32, now: Millis) -> bool {
        let Some(transaction) = self
            .transactions
            .resolve_mut(handle)
            .filter(|t| !t.has_ended())
        else {
            return false;
        };
        let index = handle.index();
        if timeout_ms == 0 {
            // The CM cancels a request when its answer has come, which is not a response.
            if transaction.class == class::CM {
                self.time_answer(index, now);
            }
            self.finish(index, Outcome::Cancelled);
            return true;
        }
        transaction.timeout_ms = timeout_ms;
        if let Some(transfer) = &mut transaction.transfer {
            transfer.ack_due = 0;
        }
        self.expect_answer(index);
        self.wait_if_idle(index, now);
        true
    }

    /// Starts the wait again, if the transaction has nothing else to do.
    pub(super) fn wait_if_idle(&mut self, index: u32, now: Millis) {
        let transaction = sure!(self.transactions.get(index));
        if transaction.state == State::Active && transaction.in_flight == 0 {
            self.wait(index, now);
        }
    }

    /// Waits again because a response is arriving, but for no longer than a transfer may take.
    pub(super) fn prolong(&mut self, index: u32, now: Millis) {
        let transaction = sure!(self.transactions.get(index));
        let attempts = Millis::from(transaction.retries_used).saturating_add(1);
        let waited = attempts.saturating_mul(transaction.timeout_ms.into());
        if now.saturating_sub(transaction.posted) < waited.saturating_add(TOTAL_TIME) {
            self.wait_if_idle(index, now);
        }
    }

    /// Starts to wait for an ACK or a response, unless a pause after a Busy is running.
    pub(super) fn wait(&mut self, index: u32, now: Millis) {
        let transaction = sure!(self.transactions.get_mut(index));
        if transaction.deferred {
            return;
        }
        let (posted, ack_wait) = (transaction.posted, transaction.ack_wait());
        let credit_wait = transaction.credit.map(|_| WINDOW_TIME);
        let wait = if let Some(transfer) = transaction.open_transfer() {
            let age = u32::try_from(now.saturating_sub(posted)).unwrap_or(u32::MAX);
            if transfer.ack_due == 0 {
                transfer.ack_due = age.saturating_add(ack_wait);
            }
            let left = Millis::from(transfer.ack_due.saturating_sub(age));
            let sooner = transfer.sender.probe_wait().or(credit_wait);
            sooner.map_or(left, |sooner| sooner.min(left))
        } else if transaction.policy.back_off {
            let (timeout, attempt) = (transaction.timeout_ms, transaction.retries_used);
            self.back_off(timeout, attempt)
        } else {
            transaction.timeout_ms.into()
        };
        self.set_timer(index, now.saturating_add(wait));
    }

    /// `base` doubled for each `attempt`, and up to half as much again so that clients drift apart.
    pub(super) fn back_off(&mut self, base: u32, attempt: u32) -> Millis {
        let wait = Millis::from(base).wrapping_shl(attempt.min(MAX_DOUBLINGS));
        self.random = self.random.wrapping_add(1);
        let random = Millis::from(hash(self.config.seed, self.random, 1));
        let jitter = random.checked_rem((wait / 2).saturating_add(1));
        wait.saturating_add(sure!(jitter, wait))
    }

    #[inline]
    pub(super) fn set_timer(&mut self, index: u32, at: Millis) {
        let deadline = sure!(self.transactions.get(index)).deadline();
        let at = deadline.map_or(at, |deadline| deadline.min(at));
        self.timers.set(&mut self.transactions, index, at);
    }

    /// Stops the wait. An overall deadline keeps running.
    pub(super) fn stop_timer(&mut self, index: u32) {
        match sure!(self.transactions.get(index)).deadline() {
            Some(deadline) => self.timers.set(&mut self.transactions, index, deadline),
            None => self.timers.cancel(&mut self.transactions, index),
        }
    }

    /// Sees to a transfer whose ACK is late, but may come for another `left` milliseconds.
    fn miss_ack(&mut self, index: u32, left: Millis, now: Millis) {
        let transaction = sure!(self.transactions.get_mut(index));
        let silence = Millis::from(transaction.ack_wait()).saturating_sub(left);
        let sender = &mut sure!(transaction.transfer.as_mut()).sender;
        if sender.probe_wait().is_some() {
            sender.probe();
            self.stop_timer(index);
            self.enqueue(index);
        }
        if silence >= WINDOW_TIME {
            self.return_credit(index);
        }
        self.wait_if_idle(index, now);
    }

    fn time_out(&mut self, index: u32, now: Millis) {
        let transaction = sure!(self.transactions.get_mut(index));
        let (agent, age) = (transaction.agent, now.saturating_sub(transaction.posted));
        let in_time = transaction.deadline().is_none_or(|deadline| now < deadline);
        let ack_due: Millis = transaction.open_transfer().map_or(0, |t| t.ack_due.into());
        if in_time && age < ack_due {
            return self.miss_ack(index, ack_due.saturating_sub(age), now);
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
            (transfer.ack_due, transfer.streak) = (0, 0);
        }
        self.count(agent, Event::Retry);
        self.stop_timer(index);

        // A retry goes behind those that have been waiting for a credit.
        self.return_credit(index);
        self.restart(index);
    }
}
