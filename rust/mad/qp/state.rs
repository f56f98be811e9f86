// SPDX-License-Identifier: GPL-2.0

//! What posting needs, and so lies under a QP's spinlock.

use super::{room::Room, wire::Wire, Agent, Posted};
use crate::{buffer::Ended, sys};
use mad_proto::{
    engine::{AgentRef, Completion, Engine, Environment, Outcome},
    journal::Program,
    recovery::Progress,
    Millis,
};
use rdma::{
    os::{lease::Lease, memory::Kmalloc, worker::Waker},
    verbs::{SendDone, SendQueue},
};

/// The engine's types in the kernel.
pub(crate) enum Kernel {}

impl Environment for Kernel {
    type Heap = Kmalloc;
    type AgentRef = Registered;
    type Buffer = Posted;
    type Wire = Wire;
}

/// An agent, as the engine holds it.
#[derive(Clone)]
pub(crate) struct Registered(pub(crate) Lease<Agent>);

impl core::ops::Deref for Registered {
    type Target = Lease<Agent>;

    fn deref(&self) -> &Lease<Agent> {
        &self.0
    }
}

impl AgentRef for Registered {
    fn program(&self) -> Program {
        self.program
    }

    fn may_receive(&self, pkey_index: u16) -> bool {
        self.c.check_security(pkey_index).is_ok()
    }
}

pub(super) fn ended(completion: Completion<Kernel>) -> Ended<Agent> {
    Ended::new(completion.buffer, completion.outcome, completion.retries)
}

pub(super) struct State {
    pub(super) engine: Engine<Kernel>,
    pub(super) room: Room,
    /// By when the loop will run by itself.
    pub(super) alarm: Millis,
    pub(super) progress: Progress,
    /// The QP has failed or is closed, so that nothing goes to the device.
    pub(super) is_down: bool,
    /// Count the calls of [`super::MadQp::flush_completions`], and those that the loop has served.
    pub(super) flushes_wanted: u64,
    pub(super) flushes_done: u64,
}

impl State {
    pub(super) fn new(engine: Engine<Kernel>) -> Self {
        Self {
            engine,
            room: Room::default(),
            alarm: Millis::MAX,
            progress: Progress::Idle,
            is_down: false,
            flushes_wanted: 0,
            flushes_done: 0,
        }
    }

    /// Whether the device cannot be counted on to send anything for now.
    pub(super) fn is_stuck(&self) -> bool {
        self.is_down || self.progress == Progress::Stalled
    }

    /// Whether the loop has something to do that no interrupt or alarm will remind it of.
    pub(super) fn has_work(&self) -> bool {
        let engine = &self.engine;
        engine.has_completions() || engine.can_pump() || (self.is_stuck() && engine.has_queued())
    }

    /// When the loop has to look whether the send queue has stalled.
    pub(super) fn stall_deadline(&mut self, now: Millis) -> Option<Millis> {
        if self.engine.in_flight() != 0 && !self.is_down {
            self.progress.holds_sends(now);
        }
        self.progress.deadline()
    }

    /// Makes sure that the loop will see to whatever a caller has just done to the engine.
    pub(super) fn follow_up(&mut self, waker: &Waker, now: Millis) {
        if self.has_work() || (self.is_stuck() && self.engine.outstanding() != 0) {
            waker.wake();
        }
        let deadlines = [self.stall_deadline(now), self.engine.next_deadline()];
        self.set_alarm(waker, deadlines.into_iter().flatten().min());
    }

    /// Makes the loop run just after `time`, unless it will anyway.
    pub(super) fn set_alarm(&mut self, waker: &Waker, time: Option<Millis>) {
        if let Some(time) = time.filter(|&time| time < self.alarm) {
            self.alarm = time;
            waker.set_alarm(time);
        }
    }

    /// Tells the engine of a packet that has left the send queue.
    pub(super) fn report(&mut self, done: SendDone, now: Millis) {
        let outcome = match done.status {
            sys::IB_WC_SUCCESS => Outcome::Success,
            status => Outcome::Failed {
                status: status as u8,
                vendor: done.vendor,
            },
        };
        match done.tag {
            Some(tag) => self.engine.sent(tag.into(), outcome, now),
            None => self.engine.free_slot(),
        }
        self.progress = Progress::Idle;
    }

    /// The send queue, unless the driver has no QP.
    pub(super) fn queue(&mut self) -> Option<&mut SendQueue> {
        self.engine.wire.queue.as_mut()
    }
}
