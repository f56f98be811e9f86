// SPDX-License-Identifier: GPL-2.0

//! The thread of one QP. It polls both CQs, expires timers, and runs every handler but listeners'.
//!
//! Because it alone takes completions from the engine, a request stays alive while its response is
//! delivered, and its send handler runs after that.

use crate::{
    abi,
    dispatch::Dispatcher,
    qp::{Kernel, MadQp, State},
    sys,
};
use kernel::{prelude::*, sync::Arc};
use mad_proto::{
    engine::{Completion, Outcome},
    stats::{Event, Reason},
    Millis,
};
use rdma::{
    os::{clock, thread::Job},
    verbs::{NoPacket, ReceiveQueue, SendDone, BATCH},
};

/// The most completions delivered between two polls of the receive CQ.
const COMPLETION_BATCH: usize = 64;
/// While the thread is due to wake within a tick anyway, so many receive buffers may wait to be
/// posted again, and so many datagrams to be reaped. The driver is then called less often.
const CHORE_BATCH: usize = BATCH / 2;
/// A device that holds sends for this long without completing any has stalled.
const STALL_TIME: Millis = 10_000;
/// The least time between two resets.
const RESET_INTERVAL: Millis = 1000;

/// When the thread next has work.
#[derive(Clone, Copy, PartialEq)]
enum Next {
    Now,
    /// Its alarm rings at the next tick.
    Tick,
    Later,
}

/// The state that only the thread touches.
pub(crate) struct Worker {
    qp: Arc<MadQp>,
    receives: ReceiveQueue,
    dispatcher: Dispatcher,
    /// Taken from the engine under its lock, and delivered after it.
    completions: KVec<Completion<Kernel>>,
    /// Since when the device has had sends and completed none.
    quiet_since: Option<Millis>,
    /// The QP is in error, and is to be reset once `next_reset` has come.
    is_broken: bool,
    next_reset: Millis,
}

impl Job for Worker {
    fn run(&mut self) -> bool {
        // Sends are polled after receives, so that a request is known to be sent before its
        // response is looked at. Timers come last, so that they never overtake a response.
        let received = self.receives.poll();
        let (more_sends, flushes) = self.reap(received);
        self.deliver();
        while let Some(reception) = self.receives.next_reception() {
            match reception {
                Ok(reception) => self.dispatcher.receive(reception),
                Err(NoPacket::Flushed) => self.is_broken = true,
                Err(NoPacket::Failed) => self.qp.count_drop(0, Reason::ReceiveError),
            }
        }
        self.is_broken |= self.qp.pair.has_failed();
        if self.is_broken && clock::now() >= self.next_reset {
            self.reset();
        }
        let next = self.settle((!more_sends).then_some(flushes));
        self.deliver();
        let may_wait = next == Next::Tick && received != 0 && self.receives.idle() < CHORE_BATCH;
        if !may_wait && !self.is_broken && self.receives.refill().is_err() {
            self.is_broken = true;
            return true;
        }
        next == Next::Now || more_sends || received == BATCH || self.receives.arm()
    }
}

impl Worker {
    pub(crate) fn new(qp: Arc<MadQp>, receives: ReceiveQueue) -> Result<Self> {
        Ok(Self {
            dispatcher: Dispatcher::new(qp.clone())?,
            completions: KVec::with_capacity(COMPLETION_BATCH, GFP_KERNEL)?,
            quiet_since: None,
            is_broken: false,
            next_reset: 0,
            receives,
            qp,
        })
    }

    /// Tells the engine which sends the device has finished. Gives whether there may be more, and
    /// how many flushes had been asked for by then.
    #[inline(never)]
    fn reap(&mut self, received: usize) -> (bool, u64) {
        let mut guard = self.qp.state.lock();
        let state = &mut *guard;
        let flushes = state.flushes_wanted;
        state
            .engine
            .counters
            .count(Event::Received, received as u64);
        let (now, mut polled) = (clock::now(), BATCH);
        let in_flight = state.engine.in_flight() as usize;
        // With nothing outstanding, the device has only datagrams.
        let may_wait = (state.engine.outstanding(), self.quiet_since) == (0, Some(now))
            && flushes == state.flushes_done
            && !state.send_armed
            && received != 0
            && in_flight < CHORE_BATCH;
        if in_flight == 0 || may_wait {
            return (false, flushes);
        }
        state.send_armed = false;
        for _ in 0..COMPLETION_BATCH / BATCH {
            polled = state.engine.wire.queue.poll();
            while let Some(done) = state.engine.wire.queue.next_done() {
                report(state, done, now);
            }
            self.quiet_since = self.quiet_since.filter(|_| polled == 0);
            if polled < BATCH {
                break;
            }
        }
        let is_halted = state.engine.wire.queue.take_halt();
        let needs_repair = is_halted || state.engine.wire.queue.has_flushed();
        match needs_repair {
            true => state.engine.set_paused(true),
            false => state.engine.pump(),
        }
        if state.engine.has_completions() {
            take_completions(state, &mut self.completions);
        }
        drop(guard);
        if needs_repair {
            self.repair(is_halted);
        }
        (polled == BATCH, flushes)
    }

    /// Expires timers, takes completions, and arranges the next wake-up.
    #[inline(never)]
    fn settle(&mut self, flushes: Option<u64>) -> Next {
        // The clock lags by up to a tick, and no timer may expire early.
        let now = clock::now();
        let passed = now.saturating_sub(clock::TICK);
        if self
            .dispatcher
            .reassembly_deadline
            .is_some_and(|at| at <= passed)
        {
            self.dispatcher.expire(passed);
        }

        let (qp, reassembly) = (&self.qp, self.dispatcher.reassembly_deadline);
        let mut guard = qp.state.lock();
        let state = &mut *guard;
        let mut more = false;
        if let Some(flushes) = flushes.filter(|&flushes| flushes != state.flushes_done) {
            more = state.engine.has_completions();
            if !more {
                state.flushes_done = flushes;
                qp.flushed.notify_all();
            }
        }
        state.engine.expire(passed);
        if state.engine.has_completions() {
            take_completions(state, &mut self.completions);
        }

        // A send that is not finished by the next tick is worth an interrupt after all.
        let (mut poll, busy) = (None, state.engine.in_flight() != 0);
        self.quiet_since = busy.then(|| self.quiet_since.unwrap_or(now));
        if let Some(since) = self.quiet_since {
            let stalls = since.saturating_add(STALL_TIME);
            self.is_broken |= stalls <= now;
            more |= (since < now || state.engine.is_hurried()) && state.arm_send();
            poll = Some(if since < now { stalls } else { now });
        }
        let timers = state.engine.next_deadline();
        more |= state.engine.has_completions()
            || [timers, reassembly]
                .iter()
                .flatten()
                .any(|&at| at <= passed);
        if !qp.waker.has_alarm() {
            state.alarm = Millis::MAX;
        }
        let reset = self.is_broken.then(|| self.next_reset.max(now));
        qp.set_alarm(state, [poll, timers, reassembly, reset]);
        let next = match more {
            true => Next::Now,
            false if state.alarm <= now => Next::Tick,
            false => Next::Later,
        };
        let unused = qp.shrink(state);
        drop(guard);
        drop(unused);
        next
    }

    #[inline(always)]
    fn deliver(&mut self) {
        if !self.completions.is_empty() {
            deliver(&mut self.completions);
        }
    }

    /// Lets the send queue go on after a failed send, with what was flushed behind it first.
    #[cold]
    fn repair(&mut self, is_halted: bool) {
        self.is_broken |= is_halted && self.qp.pair.resume().is_err();
        let mut state = self.qp.state.lock();
        while state.engine.wire.queue.has_flushed() {
            if let Some(done) = state.engine.wire.queue.repost() {
                report(&mut state, done, clock::now());
            }
        }
        state.engine.set_paused(false);
    }

    /// Resets a QP that has failed or stalled. What the device had is lost, as on the wire.
    #[cold]
    fn reset(&mut self) {
        let (qp, port) = (&self.qp, self.qp.port());
        qp.state.lock().engine.set_paused(true);
        let reset = qp.pair.reset();
        let (mut state, mut cursor) = (qp.state.lock(), 0);
        while let Some(done) = state.engine.wire.queue.abandon(&mut cursor) {
            report(&mut state, done, clock::now());
        }
        drop(state);
        let result = reset.and_then(|reset| {
            self.receives.reclaim(&reset);
            qp.state.lock().engine.wire.queue.reclaim(&reset);
            reset.restart()?;
            self.receives.refill()
        });
        // One line for each outage, however many attempts it takes.
        if clock::now() > self.next_reset.saturating_add(STALL_TIME) {
            let (number, kind) = (port.number(), qp.kind as u8);
            dev_notice!(
                port.log(),
                "QP{} of port {} stopped; reset: {:?}\n",
                kind,
                number,
                result
            );
        }
        self.is_broken = result.is_err();
        self.next_reset = clock::now().saturating_add(RESET_INTERVAL);
        self.quiet_since = None;

        let mut state = qp.state.lock();
        state.send_armed = false;
        state.engine.wire.is_dead = self.is_broken;
        state.engine.counters.count(Event::Reset, 1);
        state.engine.set_paused(false);
    }
}

#[inline(always)]
fn report(state: &mut State, done: SendDone, now: Millis) {
    let outcome = match done.status {
        sys::IB_WC_SUCCESS => Outcome::Success,
        status => Outcome::Failed {
            status: status as u8,
            vendor: done.vendor,
        },
    };
    match done.is_datagram {
        true => state.engine.datagram_sent(done.tag.into(), outcome),
        false => drop(state.engine.sent(done.tag.into(), outcome, now)),
    }
}

#[inline(never)]
fn deliver(completions: &mut KVec<Completion<Kernel>>) {
    for completion in completions.drain_all() {
        abi::complete(&completion.buffer.agent().clone(), completion);
    }
}

#[inline(never)]
fn take_completions(state: &mut State, into: &mut KVec<Completion<Kernel>>) {
    while into.len() < COMPLETION_BATCH && state.engine.has_completions() {
        if let Some(completion) = state.engine.next_completion() {
            // The capacity is `COMPLETION_BATCH`.
            let _ = into.push_within_capacity(completion);
        }
    }
}
