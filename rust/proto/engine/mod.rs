// SPDX-License-Identifier: GPL-2.0

//! The agents and the transactions of one QP.
//!
//! The caller keeps an [`Engine`] under one lock. No method sleeps or allocates, and each does a
//! bounded amount of work. In go:
//!
//! - what agents ask for: [`Engine::register`], [`Engine::post`], [`Engine::modify`];
//! - what the device reports: [`Engine::sent`], [`Engine::receive`];
//! - the time: [`Engine::expire`], when [`Engine::next_deadline`] has passed.
//!
//! After any of them the caller calls [`Engine::pump`] for as long as [`Engine::can_pump`].
//!
//! Out come packets, through [`Wire`]; a [`Verdict`] on each received packet; and, from
//! [`Engine::next_completion`], exactly one [`Completion`] for each accepted post. The caller runs
//! handlers after unlocking, and acts on a verdict before it takes other posts' completions.

mod agents;
mod claims;
mod flow;
mod inspect;
mod queue;
mod receive;
mod record;
mod timers;
mod transaction;
mod transfers;
mod transmit;

pub use agents::{AgentPages, Profile, Refusal, MAX_AGENTS, MAX_LISTENERS, MAX_OWNERS};
pub use claims::LISTENER_BATCH;
pub use inspect::{AgentView, Phase, RequestView};
pub use queue::PostError;
pub use receive::{Incoming, Verdict, MAX_REDIRECTS};
pub use transaction::{Outcome, Outgoing, Policy};

use crate::{
    journal::{Journal, Program},
    latency::{Latencies, Micros},
    limit::RateLimits,
    rmpp::Layout,
    stats::{Counters, Event, Reason},
    store::{Arena, ArenaSlot, Handle, Heap, List, NoMemory, Spare, Wheel},
    sure,
    wire::Mad,
};
use agents::{Agent, Census, PAGE_OF_AGENTS};
use claims::PAGE_OF_CLAIMS;
use flow::{Ceiling, Flow};
use transaction::Transaction;
use transfers::Grants;

/// The most send buffers that may exist on one QP.
pub const MAX_BUFFERS: u32 = 1 << 19;
/// The transactions in one page of memory.
pub const PAGE_OF_TRANSACTIONS: usize = 16;

/// The types that an [`Engine`] works with.
pub trait Environment {
    /// Where its arenas get memory.
    type Heap: Heap;
    /// An agent.
    type AgentRef: AgentRef;
    /// A posted MAD or RMPP message. The engine holds it, but never looks inside.
    type Buffer;
    /// The send queue.
    type Wire: Wire<Self::Buffer>;
}

/// An agent, as its owner knows it.
pub trait AgentRef: Clone {
    /// Whether the security policy lets it receive in this partition.
    fn may_receive(&self, pkey_index: u16) -> bool;

    /// Whom it serves.
    fn program(&self) -> Program {
        Program::default()
    }
}

/// One packet of a posted buffer.
#[derive(Clone, Copy, Debug)]
pub struct Transmission {
    /// To be passed to [`Engine::sent`] when the device has finished.
    pub handle: Handle,
    /// For an RMPP message, how it is cut and which segment this is.
    pub segment: Option<(Layout, u32)>,
    /// It goes to the address of the last [`Engine::redirect`].
    pub redirected: bool,
}

/// A device's send queue. The engine never has more packets in it than its depth.
pub trait Wire<B> {
    /// Why the device refused a packet.
    type Error;

    /// Hands one packet to the device.
    fn transmit(&mut self, buffer: &B, packet: Transmission) -> Result<(), Self::Error>;

    /// How many low bits of the port's LID select a path.
    fn lmc(&self) -> u8;

    /// The MAD in a buffer, or the first of its message.
    fn first_mad<'a>(&self, buffer: &'a B) -> &'a Mad;

    /// A fine clock, for histograms.
    fn micros(&self) -> Micros {
        0
    }

    /// The time of day in nanoseconds since 1970, for the journal.
    fn wall_time(&self) -> u64 {
        0
    }

    /// Hears of each dropped packet, with the id of its agent or 0.
    fn dropped(&self, _id: u32, _reason: Reason) {}
}

/// The end of a post.
pub struct Completion<E: Environment> {
    /// What was posted. The device no longer needs it.
    pub buffer: E::Buffer,
    /// How it ended.
    pub outcome: Outcome,
    /// How many times it was sent again.
    pub retries: u32,
}

/// Fixed properties of a QP.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The size of the send queue.
    pub send_depth: u32,
    /// The size of the receive queue, which flow control keeps responses from overrunning.
    pub receive_depth: u32,
    /// A secret for hashing and jitter.
    pub seed: u64,
}

/// Memory for more transactions, and for as many flows.
pub struct TransactionPage<E: Environment> {
    transactions: Spare<ArenaSlot<Transaction<E::Buffer>>, E::Heap, PAGE_OF_TRANSACTIONS>,
    flows: Spare<ArenaSlot<Flow>, E::Heap, PAGE_OF_TRANSACTIONS>,
}

impl<E: Environment> TransactionPage<E> {
    /// Allocates it, for an engine that has this [`Engine::capacity`].
    pub fn after(heap: &E::Heap, capacity: u32) -> Result<Self, NoMemory> {
        Ok(Self {
            transactions: Spare::after(heap, capacity)?,
            flows: Spare::after(heap, capacity)?,
        })
    }
}

/// The protocol state of one QP.
pub struct Engine<E: Environment> {
    /// The send queue.
    pub wire: E::Wire,
    /// What has happened on the QP.
    pub counters: <E::Heap as Heap>::Box<Counters>,
    /// What has gone wrong on it.
    pub journal: Journal<E::Heap>,
    /// How long its requests have taken.
    pub latencies: Latencies<E::Heap>,
    /// The administrator's limits, if there are any.
    pub limits: Option<RateLimits<E::Heap>>,
    config: Config,
    random: u64,

    /// Keyed by id.
    agents: Arena<Agent<E::AgentRef>, E::Heap, PAGE_OF_AGENTS>,
    /// The indexes of agents, keyed by what they claim.
    claims: Arena<u32, E::Heap, PAGE_OF_CLAIMS>,
    /// The claim that [`Self::visit_listeners`] looks at next.
    next_listener: Option<u32>,
    census: Census,

    /// Those that can be answered are keyed by TID and class, and responses by destination too.
    transactions: Arena<Transaction<E::Buffer>, E::Heap, PAGE_OF_TRANSACTIONS>,
    timers: Wheel<E::Heap>,
    grants: Grants<E::Heap>,
    /// Keyed by agent and destination.
    flows: Arena<Flow, E::Heap, PAGE_OF_TRANSACTIONS>,
    ceiling: Ceiling,
    /// Whether [`Self::shrink`] has been through `transactions`, and through `flows`.
    swept: [bool; 2],

    /// The agents that have MADs waiting for the send queue. They take turns.
    turns: List,
    /// The RMPP transfers that have segments waiting. They take turns too.
    bulk: List,
    /// The transactions whose completion is due.
    done: List,
    /// The places in the send queue that are taken.
    in_flight: u32,
    bulk_in_flight: u32,
    paused: bool,
}

impl<E: Environment> Engine<E> {
    /// Makes an engine without agents, and without room for transactions.
    #[inline(never)] // Its parts would crowd the caller's frame.
    pub fn new(heap: &E::Heap, wire: E::Wire, config: Config) -> Result<Self, NoMemory> {
        Ok(Self {
            wire,
            counters: heap.value()?,
            journal: Journal::new(heap, config.seed)?,
            latencies: Latencies::new(heap)?,
            limits: None,
            config,
            random: config.seed,
            agents: Arena::new(),
            claims: Arena::new(),
            next_listener: None,
            census: Census::default(),
            transactions: Arena::new(),
            timers: Wheel::new(heap)?,
            grants: Grants::new(heap)?,
            flows: Arena::new(),
            ceiling: Ceiling::default(),
            swept: [false; 2],
            turns: List::EMPTY,
            bulk: List::EMPTY,
            done: List::EMPTY,
            in_flight: 0,
            bulk_in_flight: 0,
            paused: false,
        })
    }

    /// How many transactions there is room for.
    pub fn capacity(&self) -> u32 {
        self.transactions.capacity().min(self.flows.capacity())
    }

    /// How many posts have not yet completed.
    #[inline]
    pub fn outstanding(&self) -> u32 {
        self.transactions.len()
    }

    /// Makes room for [`PAGE_OF_TRANSACTIONS`] more, up to [`MAX_BUFFERS`].
    pub fn grow(&mut self, page: TransactionPage<E>) -> Result<(), NoMemory> {
        let capacity = self.capacity();
        if capacity >= MAX_BUFFERS {
            return Err(NoMemory);
        }
        // Shrinking may have left one of them with more room than the other.
        if self.transactions.capacity() == capacity {
            self.transactions.grow(page.transactions)?;
        }
        if self.flows.capacity() == capacity {
            self.flows.grow(page.flows)?;
        }
        Ok(())
    }

    /// Frees some of the room that a burst has left behind, but keeps a [`Self::capacity`] of
    /// `keep`. Tells whether to call it again.
    #[must_use]
    pub fn shrink(&mut self, keep: u32) -> bool {
        let keep = keep.max(self.outstanding());
        let [transactions, flows] = &mut self.swept;
        *transactions = *transactions || !self.transactions.shrink(keep);
        *flows = *flows || !self.flows.shrink(keep);
        let is_done = self.swept == [true; 2];
        if is_done {
            self.swept = [false; 2];
        }
        !is_done
    }

    /// Counts `event` for the QP and for the agent at `index`.
    #[inline]
    fn count(&mut self, index: u32, event: Event) {
        self.counters.count(event, 1);
        sure!(self.agents.get_mut(index)).counters.count(event, 1);
    }
}
