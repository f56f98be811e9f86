// SPDX-License-Identifier: GPL-2.0

//! Room in the engine for every send buffer that exists, so that a post never needs memory.

use super::{Kernel, MadQp};
use crate::agent::AgentQp;
use kernel::{alloc::Flags, prelude::*};
use mad_proto::{
    engine::{Engine, TransactionPage},
    invariant::Tally,
    stats::{Event, Reason},
    Millis,
};
use rdma::{os::memory::Kmalloc, verbs::QueuePair};

/// An idle QP may keep room for this many posts.
const KEPT: u32 = 1024;
/// The least time between two attempts to give room back.
const PAUSE: Millis = 1000;

#[derive(Default)]
pub(super) struct Room {
    buffers: u32,
    is_shrinking: bool,
    next_attempt: Millis,
}

impl Room {
    /// When to call [`Self::shrink`], if a burst has left memory behind.
    pub(super) fn deadline(&self, engine: &Engine<Kernel>) -> Option<Millis> {
        let is_wasteful = engine.capacity() > KEPT.saturating_add(self.buffers.saturating_mul(2));
        (is_wasteful || self.is_shrinking).then_some(self.next_attempt)
    }

    /// Frees a little of that memory, if it is time to.
    pub(super) fn shrink(&mut self, engine: &mut Engine<Kernel>, now: Millis) {
        if self.deadline(engine).is_some_and(|at| at <= now) {
            self.is_shrinking = engine.shrink(self.buffers);
            if !self.is_shrinking {
                self.next_attempt = now.saturating_add(PAUSE);
            }
        }
    }
}

impl AgentQp for MadQp {
    fn pair(&self) -> &QueuePair {
        &self.pair
    }

    fn count_drop(&self, id: u32, reason: Reason) {
        self.state.lock().engine.count_drop(id, reason);
    }

    fn reserve(&self, flags: Flags) -> Result {
        let mut state = self.state.lock();
        while state.room.buffers >= state.engine.capacity() {
            let capacity = state.engine.capacity();
            drop(state);
            let page = TransactionPage::after(&Kmalloc(flags), capacity).map_err(|_| ENOMEM)?;
            state = self.state.lock();
            // The page suits only the capacity that it was made for.
            if state.engine.capacity() == capacity && state.engine.grow(page).is_err() {
                state.engine.counters.count(Event::SendRefused, 1);
                return Err(ENOMEM);
            }
        }
        state.room.buffers.raise(1);
        Ok(())
    }

    fn unreserve(&self) {
        let mut state = self.state.lock();
        state.room.buffers.lower(1);
        let deadline = state.room.deadline(&state.engine);
        state.set_alarm(&self.waker, deadline);
    }
}
