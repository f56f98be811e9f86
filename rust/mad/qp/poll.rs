// SPDX-License-Identifier: GPL-2.0

//! The loop of one QP. It polls the CQ, expires timers, and passes on packets and completions.
//!
//! Every agent of the QP depends on it, so it waits for nothing slow: not for firmware, nor for the
//! resolution of an address, nor for a handler that may block.

use super::{
    recovery::{Recovery, Upkeep},
    state::{ended, State},
    Agent, MadQp,
};
use crate::{
    agent::{events, AgentQp},
    buffer::{Chain, Packet},
    observe::log,
    sys,
};
use kernel::{prelude::*, sync::Arc};
use mad_proto::{
    journal::Fact,
    receive::Routing,
    recovery::STALL_TIME,
    rmpp::Control,
    stats::{Event, Reason},
    Millis,
};
use rdma::{
    os::{
        clock, task,
        worker::{Job, Worker},
    },
    verbs::{NoPacket, Reception, BATCH},
};

/// The most turns in a row. Then other QPs' loops, which may share the thread, get theirs.
const TURNS: usize = 4;
/// The most completions, and the most packets that have been handed over, in one step.
const STEP: usize = 64;

/// What a [`Loop`] passes packets to. None of it may wait for anything slow.
pub(crate) trait Receiver: Send + 'static {
    /// Takes a packet from the wire.
    fn receive(&mut self, reception: Reception<'_>);
    /// Takes one from [`MadQp::hand_over`].
    fn route(&mut self, packet: Packet, routing: Routing);
    /// Sends the answer to an RMPP packet.
    fn answer(&self, packet: &Packet, control: Control);
}

/// The calls of [`MadQp::flush_completions`] that the loop is serving.
#[derive(Clone, Copy, Default)]
struct Flush {
    /// How many there had been when it began.
    ticket: u64,
    /// How many of the entries that the CQ had then may still be in it. Under a flood the CQ is
    /// never empty, so that cannot be waited for.
    unpolled: usize,
}

pub(crate) struct Loop<R> {
    qp: Arc<MadQp>,
    upkeep: Upkeep,
    receiver: R,
    flush: Flush,
}

impl<R: Receiver> Job for Loop<R> {
    fn run(&mut self) -> bool {
        (0..TURNS).all(|_| {
            let has_more = self.turn();
            task::yield_if_needed();
            has_more
        })
    }
}

impl<R: Receiver> Loop<R> {
    /// Runs the loop of the QP that `upkeep` keeps, until the result is dropped.
    pub(crate) fn start(qp: &Arc<MadQp>, upkeep: Upkeep, receiver: R) -> Result<Worker<Self>> {
        let this = Self {
            qp: qp.clone(),
            upkeep,
            receiver,
            flush: Flush::default(),
        };
        Worker::start(&qp.waker, this)
    }

    /// Does a bounded amount of each kind of work, and tells whether there is more.
    fn turn(&mut self) -> bool {
        let (qp, receiver) = (&*self.qp, &mut self.receiver);
        // Whatever is judged by the clock is judged as of this poll, since the thread may lose its
        // CPU afterwards while completions and responses collect in the CQ.
        let start = clock::now();
        let mut device = self.upkeep.device();
        let receives = device.as_mut().and_then(|device| device.receives.as_mut());
        let polled = receives.map_or(0, |receives| receives.poll());
        self.flush.unpolled = match polled {
            BATCH => self.flush.unpolled.saturating_sub(BATCH),
            _ => 0,
        };
        if let Some(device) = &mut device {
            device.check_alert();
            // Sends come first, so that a request is known to be sent before its response is seen.
            deliver(take_sends(qp, device, start, polled < BATCH));
            take_receives(qp, device, receiver);
        }
        let handed_over = core::iter::from_fn(|| qp.handed_over.lock().pop()).take(STEP);
        let routed = handed_over
            .map(|(packet, routing)| receiver.route(packet, routing))
            .count();

        // The clock lags by up to a tick, and no timer may expire early.
        let passed = start.saturating_sub(clock::TICK);
        let transfers =
            qp.expire_transfers(passed, |packet, control| receiver.answer(packet, control));
        let repair = device.as_ref().and_then(|device| device.next_repair());
        let (completions, has_more) = settle(
            qp,
            &mut self.flush,
            passed,
            [transfers, repair],
            device.is_some(),
        );
        deliver(completions);
        let has_more = has_more || polled == BATCH || routed == STEP;
        match device {
            Some(mut device) => {
                let has_more = has_more || device.arm();
                self.upkeep.mend_if_due(device);
                has_more
            }
            None => has_more,
        }
    }
}

/// Tells the engine which sends the device has finished, by a poll that began at `start`.
fn take_sends(qp: &MadQp, device: &mut Recovery, start: Millis, is_cq_empty: bool) -> Chain<Agent> {
    let Some(receives) = &mut device.receives else {
        return Chain::new();
    };
    let (mut state, now) = (qp.state.lock(), clock::now());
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
    }
    let has_stalled = !is_halted && is_cq_empty && state.progress.found_none(start);
    state.engine.pump();
    let completions = take_completions(&mut state);
    drop(state);
    if is_halted {
        device.halt(trouble);
    } else if has_sent {
        device.note_traffic();
    } else if has_stalled {
        report_stall(qp);
    }
    completions
}

#[cold]
fn report_stall(qp: &MadQp) {
    let (values, seconds) = ([qp.kind() as u32, 0], STALL_TIME / 1000);
    log::error(
        &qp.pair,
        fmt!(
            "stalled: the device has completed no send for {} s",
            seconds
        ),
    );
    qp.record(
        Event::Stall,
        &Fact {
            values,
            ..Fact::new("stall", "")
        },
    );
}

fn take_receives(qp: &MadQp, device: &mut Recovery, receiver: &mut impl Receiver) {
    let Some(receives) = &mut device.receives else {
        return;
    };
    let (mut has_received, mut is_flushed) = (false, false);
    while let Some(reception) = receives.next_reception() {
        match reception {
            Ok(reception) => {
                has_received = true;
                receiver.receive(reception);
            }
            Err(NoPacket::Flushed) => is_flushed = true,
            Err(NoPacket::Failed) => qp.count_drop(0, Reason::ReceiveError),
        }
    }
    match receives.refill() {
        _ if is_flushed => device.fail(fmt!("its receives are flushed")),
        Err(error) => device.fail(fmt!("ib_post_recv failed: {:?}", error)),
        Ok(()) if has_received => device.note_traffic(),
        Ok(()) => {}
    }
}

/// Expires the timers that were due at `passed`, and sets the alarm, for two other deadlines too.
/// Gives the completions, and tells whether there is more to do at once.
fn settle(
    qp: &MadQp,
    flush: &mut Flush,
    passed: Millis,
    [transfers, repair]: [Option<Millis>; 2],
    has_polled: bool,
) -> (Chain<Agent>, bool) {
    let (mut guard, now) = (qp.state.lock(), clock::now());
    let state = &mut *guard;
    flush.advance(qp, state);
    state.engine.expire(passed);
    state.engine.pump();
    if state.is_stuck() {
        give_up_sends(state, now);
    }
    let completions = take_completions(state);
    state.room.shrink(&mut state.engine, passed);

    if !qp.waker.has_alarm() {
        state.alarm = Millis::MAX;
    }
    // Only a poll can tell a stall.
    let stall = state.stall_deadline(now).filter(|_| has_polled);
    let (timers, room) = (
        state.engine.next_deadline(),
        state.room.deadline(&state.engine),
    );
    let next = [stall, timers, room, transfers, repair]
        .into_iter()
        .flatten()
        .min();
    state.set_alarm(&qp.waker, next);
    let has_more = state.has_work()
        || state.flushes_done != state.flushes_wanted
        || next.is_some_and(|at| at <= now.saturating_sub(clock::TICK));
    (completions, has_more)
}

impl Flush {
    /// Ends the flush that is being served, once it can be, and begins the next.
    fn advance(&mut self, qp: &MadQp, state: &mut State) {
        if state.flushes_done == state.flushes_wanted || self.unpolled != 0 {
            return;
        }
        if state.flushes_done == self.ticket {
            let depths = qp.pair.depths();
            self.ticket = state.flushes_wanted;
            self.unpolled = depths.send.saturating_add(depths.receive) as usize;
        } else if !state.engine.has_completions() {
            state.flushes_done = self.ticket;
            qp.flushed.notify_all();
        }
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

/// Takes some completions from the engine, to be delivered after unlocking.
fn take_completions(state: &mut State) -> Chain<Agent> {
    let mut chain = Chain::new();
    let completions = core::iter::from_fn(|| state.engine.next_completion());
    (completions.take(STEP)).for_each(|completion| chain.push(ended(completion), 0));
    chain
}

fn deliver(mut completions: Chain<Agent>) {
    core::iter::from_fn(|| completions.pop()).for_each(events::end);
}
