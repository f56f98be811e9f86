// SPDX-License-Identifier: GPL-2.0

//! The events that wait for one agent, in order.
//!
//! Only what the agent did not ask for is ever dropped. Each of the others holds a send buffer, and
//! so the agent itself bounds their number.

use super::{copies::Ticket, EarlyRequest};
use crate::{
    buffer::{Chain, Ended, Packet, Sender, SharedPacket},
    fifo::{Fifo, Place},
};
use mad_proto::invariant::Tally;

/// The most memory that may wait unasked for one agent, unless it is a single message.
const MAX_BYTES: usize = 16 << 20;

pub(super) enum Event<A: Sender> {
    /// A packet that answers no request of the agent.
    Unasked(SharedPacket),
    /// A listener's copy of such a packet.
    Copy(Ticket),
    /// A listener has missed something here.
    Gap,
    /// A packet and the post that brought it about, which completes when the packet is delivered.
    /// The post is another agent's if that has sent this one a local SMP.
    Caused(Packet, Ended<A>),
    /// A response whose request's completion comes later in this queue.
    Early(Packet, EarlyRequest),
    End(Ended<A>),
}

impl<A: Sender> Event<A> {
    /// The memory that counts against [`MAX_BYTES`].
    fn unasked_bytes(&self) -> usize {
        match self {
            Self::Unasked(packet) => packet.memory(),
            Self::Copy(ticket) => ticket.packet().memory(),
            _ => 0,
        }
    }

    /// Whether an agent that is unregistering need not hear of it.
    pub(super) fn is_unasked(&self) -> bool {
        matches!(self, Self::Unasked(_) | Self::Copy(_) | Self::Gap)
    }
}

/// An event that needs memory to wait in.
pub(crate) struct Waiting<A: Sender> {
    event: Event<A>,
    is_before_gap: bool,
}

/// Completions and gaps need no memory, so queueing them cannot fail.
pub(super) struct Queue<A: Sender> {
    receives: Fifo<Waiting<A>>,
    /// Each is marked with the turn of the receive that it follows.
    ends: Chain<A>,
    starts_with_gap: bool,
    /// What waits unasked.
    bytes: usize,
    /// How many receives and completions have been queued, and how many have been taken.
    pub(super) queued: u64,
    pub(super) taken: u64,
}

impl<A: Sender> Queue<A> {
    pub(super) fn new() -> Self {
        Self {
            receives: Fifo::new(),
            ends: Chain::new(),
            starts_with_gap: false,
            bytes: 0,
            queued: 0,
            taken: 0,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queued == self.taken && !self.starts_with_gap
    }

    /// How much waits unasked, if there is room for `packet` beside it.
    pub(super) fn room_for(&self, packet: &Packet) -> Option<usize> {
        let fits = self.bytes == 0 || self.bytes.saturating_add(packet.memory()) <= MAX_BYTES;
        fits.then_some(self.bytes)
    }

    pub(super) fn push(&mut self, place: Place<Waiting<A>>, event: Event<A>) {
        self.bytes.raise(event.unasked_bytes());
        self.queued.raise(1);
        let is_before_gap = false;
        self.receives.push(
            place,
            Waiting {
                event,
                is_before_gap,
            },
        );
    }

    pub(super) fn push_end(&mut self, ended: Ended<A>) {
        self.queued.raise(1);
        self.ends.push(ended, self.receives.pushed());
    }

    pub(super) fn push_gap(&mut self) {
        match self.receives.back_mut() {
            Some(last) => last.is_before_gap = true,
            None => self.push_gap_first(),
        }
    }

    pub(super) fn push_gap_first(&mut self) {
        self.starts_with_gap = true;
    }

    pub(super) fn pop(&mut self) -> Option<Event<A>> {
        if core::mem::take(&mut self.starts_with_gap) {
            return Some(Event::Gap);
        }
        let event = if self.ends.first_mark() == Some(self.receives.popped()) {
            Event::End(self.ends.pop()?)
        } else {
            let waiting = self.receives.pop()?;
            self.starts_with_gap = waiting.is_before_gap;
            waiting.event
        };
        self.bytes.lower(event.unasked_bytes());
        self.taken.raise(1);
        Some(event)
    }
}
