// SPDX-License-Identifier: GPL-2.0

//! The thread of one QP. It polls the CQ, expires timers, and runs every handler but listeners'.
//!
//! Because it alone takes completions from the engine, a request stays alive while its response is
//! delivered, and its send handler runs after that.

use crate::{
    abi,
    dispatch::Dispatcher,
    log,
    qp::{Kernel, MadQp, State},
    recovery::Recovery,
    sys,
};
use kernel::{
    prelude::*,
    sync::{atomic::Acquire, Arc},
};
use mad_proto::{
    engine::Completion,
    recovery::STALL_TIME,
    stats::{Event, Reason},
    Millis,
};
use rdma::{
    os::{clock, thread::Job},
    verbs::{NoPacket, ReceiveQueue, BATCH},
};

/// The most completions that are taken from the engine at a time.
const COMPLETION_BATCH: usize = 64;

/// The calls of [`MadQp::flush_completions`] that the thread is serving.
#[derive(Clone, Copy, Default)]
struct Flush {
    /// How many there had been when it began.
    ticket: u64,
    /// How many of the entries that the CQ had then may still be in it. Under a flood the CQ is
    /// never empty, so that cannot be waited for.
    unpolled: usize,
}

/// The state that only the thread touches.
pub(crate) struct Worker {
    qp: Arc<MadQp>,
    recovery: Recovery,
    dispatcher: Dispatcher,
    /// Taken from the engine under its lock, and delivered after it.
    completions: KVec<Completion<Kernel>>,
    flush: Flush,
}

impl Job for Worker {
    fn run(&mut self) -> bool {
        self.begin_flush();
        // Whatever is judged by the clock is judged as of this poll. A handler or the driver may
        // sleep for a minute after it, while completions and responses collect in the CQ.
        let start = clock::now();
        let polled = (self.recovery.receives.as_mut()).map_or(0, ReceiveQueue::poll);
        self.flush.unpolled = match polled {
            BATCH => self.flush.unpolled.saturating_sub(BATCH),
            _ => 0,
        };
        self.recovery.check_alert();
        // Sends come first, so that a request is known to be sent before its response is looked at.
        self.take_sends(start, polled < BATCH);
        self.deliver();
        self.take_receives();
        self.dispatcher.receive_strays();
        let repair = self.recovery.tend();
        let has_more = self.settle(start, repair);
        self.deliver();
        has_more || polled == BATCH || self.arm()
    }
}

impl Worker {
    /// Creates the driver's QP.
    pub(crate) fn new(qp: Arc<MadQp>) -> Result<Self> {
        Ok(Self {
            dispatcher: Dispatcher::new(qp.clone())?,
            completions: KVec::with_capacity(COMPLETION_BATCH, GFP_KERNEL)?,
            flush: Flush::default(),
            recovery: Recovery::new(qp.clone())?,
            qp,
        })
    }

    fn begin_flush(&mut self) {
        let (ticket, depths) = (self.qp.flushes_wanted.load(Acquire), self.qp.pair.depths());
        if ticket != self.flush.ticket && self.flush.unpolled == 0 {
            let unpolled = depths.send.saturating_add(depths.receive) as usize;
            self.flush = Flush { ticket, unpolled };
        }
    }

    /// Tells the engine which sends the device has finished, by a poll that began at `start`.
    fn take_sends(&mut self, start: Millis, is_cq_empty: bool) {
        let Some(receives) = &mut self.recovery.receives else {
            return;
        };
        let (mut state, now) = (self.qp.state.lock(), clock::now());
        (state.engine.counters).count(Event::Received, receives.polled_receives() as u64);
        let mut has_sent = false;
        while let Some(done) = state.queue().and_then(|queue| queue.next_done(receives)) {
            has_sent |= done.status == sys::IB_WC_SUCCESS;
            state.report(done, now);
        }
        let trouble = state.queue().and_then(|queue| queue.take_trouble());
        let is_halted = trouble.is_some() || state.queue().is_some_and(|queue| queue.has_flushed());
        if is_halted {
            state.engine.set_paused(true);
        } else if is_cq_empty && state.progress.found_none(start) {
            state.engine.counters.count(Event::Stall, 1);
            let seconds = STALL_TIME / 1000;
            log::error(
                &self.qp.pair,
                fmt!(
                    "stalled: the device has completed no send for {} s",
                    seconds
                ),
            );
        }
        state.engine.pump();
        take_completions(&mut state, &mut self.completions);
        drop(state);
        if is_halted {
            self.recovery.resume(trouble);
        } else if has_sent {
            self.recovery.note_traffic();
        }
    }

    fn take_receives(&mut self) {
        let Some(receives) = &mut self.recovery.receives else {
            return;
        };
        let (mut has_received, mut is_flushed) = (false, false);
        while let Some(reception) = receives.next_reception() {
            match reception {
                Ok(reception) => {
                    has_received = true;
                    self.dispatcher.receive(reception);
                }
                Err(NoPacket::Flushed) => is_flushed = true,
                Err(NoPacket::Failed) => self.qp.count_drop(0, Reason::ReceiveError),
            }
        }
        match receives.refill() {
            _ if is_flushed => self.recovery.fail(fmt!("its receives are flushed")),
            Err(error) => self.recovery.fail(fmt!("ib_post_recv failed: {:?}", error)),
            Ok(()) if has_received => self.recovery.note_traffic(),
            Ok(()) => {}
        }
    }

    /// Expires the timers that were due at `start`, takes completions, and sets the alarm. Tells
    /// whether there is more to do at once.
    fn settle(&mut self, start: Millis, repair: Option<Millis>) -> bool {
        // The clock lags by up to a tick, and no timer may expire early.
        let passed = start.saturating_sub(clock::TICK);
        if (self.dispatcher.reassembly_deadline).is_some_and(|at| at <= passed) {
            self.dispatcher.expire(passed);
        }

        let (qp, reassembly) = (&self.qp, self.dispatcher.reassembly_deadline);
        let (mut guard, now) = (qp.state.lock(), clock::now());
        let state = &mut *guard;
        let is_flushed = self.flush.unpolled == 0 && !state.engine.has_completions();
        if is_flushed && state.flushes_done != self.flush.ticket {
            state.flushes_done = self.flush.ticket;
            qp.flushed.notify_all();
        }
        state.engine.expire(passed);
        state.engine.pump();
        if state.is_stuck() {
            give_up_sends(state, now);
        }
        take_completions(state, &mut self.completions);

        if !qp.waker.has_alarm() {
            state.alarm = Millis::MAX;
        }
        let [stall, timers] = state.deadlines(now);
        let deadlines = [stall, timers, reassembly, repair];
        qp.set_alarm(state, deadlines);
        let has_more = state.has_work()
            || state.flushes_done != qp.flushes_wanted.load(Acquire)
            || (deadlines.iter().flatten()).any(|&at| at <= now.saturating_sub(clock::TICK));
        qp.shrink(state);
        drop(guard);
        has_more
    }

    fn deliver(&mut self) {
        for completion in self.completions.drain_all() {
            abi::complete(&completion.buffer.agent().clone(), completion);
        }
    }

    /// Asks for a wake-up at the next completion, and tells whether to go on at once.
    fn arm(&mut self) -> bool {
        let missed = self.recovery.receives.as_ref().map(ReceiveQueue::arm);
        missed.unwrap_or(Ok(false)).unwrap_or_else(|error| {
            let was_down = self.recovery.is_repair_due();
            (self.recovery).fail(fmt!(
                "Failed to request completion notification: {:?}",
                error
            ));
            self.recovery.is_repair_due() && !was_down
        })
    }
}

/// Treats the packets that a stuck device holds, or has no room for, as lost. Their posts then end
/// on time, and their agents can leave.
#[cold]
fn give_up_sends(state: &mut State, now: Millis) {
    if !state.engine.can_pump() {
        state.engine.shed(now);
    }
    let mut slot = 0;
    while let Some(tag) = state.queue().and_then(|queue| queue.abandon(&mut slot)) {
        state.engine.abandon(tag.into(), now);
    }
}

fn take_completions(state: &mut State, into: &mut KVec<Completion<Kernel>>) {
    while into.len() < COMPLETION_BATCH && state.engine.has_completions() {
        if let Some(completion) = state.engine.next_completion() {
            // The capacity is `COMPLETION_BATCH`.
            let _ = into.push_within_capacity(completion);
        }
    }
}
