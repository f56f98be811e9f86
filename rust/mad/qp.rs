// SPDX-License-Identifier: GPL-2.0

//! What the agents of one QP share with its thread.
//!
//! Locks are taken in the order of the fields of [`MadQp`]. None is held while a handler runs.

use crate::{
    abi::{OwnAgent, Packet, Posted, Wire},
    agent::Member,
    log,
    subscription::Service,
    sys, HEAP,
};
use kernel::{
    alloc::Flags,
    new_condvar, new_mutex,
    prelude::*,
    sync::{
        atomic::{Atomic, AtomicFlag, Full, Relaxed},
        new_spinlock_irq, Arc, CondVar, Mutex, SpinLockIrq,
    },
};
use mad_proto::{
    engine::{Config, Engine, Environment, Outcome, TransactionPage, PAGE_OF_TRANSACTIONS},
    inform::Records,
    peers::Peers,
    recovery::Progress,
    rmpp::Reassembler,
    stats::{Event, Reason},
    wire::Qp,
    Millis,
};
use rdma::{
    address::Address,
    device::Port,
    os::{memory::Kmalloc, random, ratelimit::RateLimit, thread::Waker},
    verbs::{QueuePair, SendDone, SendQueue, Sender},
};

/// An idle QP keeps room for this many transactions.
const KEPT_CAPACITY: u32 = 1024;

/// The engine's types in the kernel.
pub(crate) enum Kernel {}

impl Environment for Kernel {
    type Heap = Kmalloc;
    type AgentRef = Member;
    type Buffer = Posted;
    type Wire = Wire;
}

/// The state that posting needs, and so that lies under a spinlock.
pub(crate) struct State {
    pub(crate) engine: Engine<Kernel>,
    /// By when the thread will wake by itself.
    pub(crate) alarm: Millis,
    pub(crate) progress: Progress,
    /// The QP has failed or is closed, so that nothing goes to the device.
    pub(crate) is_down: bool,
    /// The latest call of [`MadQp::flush_completions`] that the thread has served.
    pub(crate) flushes_done: u64,
}

/// QP0 or QP1 of a port.
#[pin_data]
pub(crate) struct MadQp {
    /// `None` until an agent subscribes to notices.
    #[pin]
    pub(crate) subscriptions: Mutex<Option<Service>>,
    #[pin]
    pub(crate) reassembler: Mutex<Reassembler<Packet, Kmalloc>>,
    /// `None` while the port opens and closes.
    #[pin]
    pub(crate) replier: Mutex<Option<OwnAgent>>,
    /// The responses for its agents that have arrived on other QPs.
    #[pin]
    pub(crate) strays: Mutex<KVec<Packet>>,
    #[pin]
    pub(crate) state: SpinLockIrq<State>,
    #[pin]
    pub(crate) records: SpinLockIrq<Records>,
    #[pin]
    pub(crate) flushed: CondVar,
    /// Limits the log's lines about packets. Those about registrations have a limit of their own, so
    /// that no peer can crowd them out.
    #[pin]
    packet_lines: RateLimit,
    #[pin]
    pub(crate) refusal_lines: RateLimit,
    /// Counts the calls of [`Self::flush_completions`].
    pub(crate) flushes_wanted: Atomic<u64>,
    /// The driver's QP is to be destroyed, and not to be created again until this is cleared.
    pub(crate) is_closed: AtomicFlag,
    /// The engine's capacity, less the send buffers that exist. So a post always finds room.
    room: Atomic<u32>,
    pub(crate) peers: Peers<Kmalloc>,
    pub(crate) pair: Arc<QueuePair>,
    pub(crate) kind: Qp,
    pub(crate) waker: Arc<Waker>,
}

impl MadQp {
    #[inline(never)]
    pub(crate) fn new(pair: Arc<QueuePair>) -> Result<Arc<Self>> {
        let depths = pair.depths();
        let config = Config {
            send_depth: depths.send,
            receive_depth: depths.receive,
            seed: random(),
        };
        let this = try_pin_init!(Self {
            subscriptions <- new_mutex!(None),
            reassembler <- new_mutex!(Reassembler::new(depths.receive, random())),
            replier <- new_mutex!(None),
            strays <- new_mutex!(KVec::new()),
            packet_lines <- RateLimit::new(),
            refusal_lines <- RateLimit::new(),
            state <- new_spinlock_irq!(State {
                engine: Engine::new(&HEAP, Wire::new(pair.clone()), config).map_err(|_| ENOMEM)?,
                alarm: Millis::MAX,
                progress: Progress::Idle,
                is_down: false,
                flushes_done: 0,
            }),
            records <- new_spinlock_irq!(Records::default()),
            flushed <- new_condvar!(),
            flushes_wanted: Atomic::new(0),
            is_closed: AtomicFlag::new(false),
            room: Atomic::new(0),
            peers: Peers::new(&HEAP).map_err(|_| ENOMEM)?,
            kind: pair.kind(),
            waker: Waker::new()?,
            pair,
        });
        Arc::try_pin_init(this, GFP_KERNEL)
    }

    #[inline]
    pub(crate) fn port(&self) -> &Port {
        self.pair.port()
    }

    /// Counts a dropped packet, also against the agent with `id` unless that is 0.
    #[cold]
    pub(crate) fn count_drop(&self, id: u32, reason: Reason) {
        self.state.lock().engine.count_drop(id, reason);
    }

    #[cold]
    pub(crate) fn count(&self, event: Event) {
        self.state.lock().engine.counters.count(event, 1);
    }

    /// Logs an error about one packet, unless there have been too many. Works in any context.
    #[cold]
    pub(crate) fn complain(&self, message: kernel::fmt::Arguments<'_>) {
        if self.packet_lines.allows() {
            log::error(&self.pair, message);
        }
    }

    /// Takes the room for one send buffer.
    #[inline]
    pub(crate) fn reserve(&self, flags: Flags) -> Result {
        let mut room = self.room.load(Relaxed);
        loop {
            let Some(rest) = room.checked_sub(1) else {
                return self.grow(flags);
            };
            match self.room.cmpxchg(room, rest, Relaxed) {
                Ok(_) => return Ok(()),
                Err(actual) => room = actual,
            }
        }
    }

    /// Gives back the room of a send buffer.
    #[inline]
    pub(crate) fn unreserve(&self) {
        self.room.add(1, Relaxed);
    }

    /// Adds a page of room, of which the caller takes one place.
    #[cold]
    fn grow(&self, flags: Flags) -> Result {
        let mut capacity = self.state.lock().engine.capacity();
        loop {
            let page = TransactionPage::after(&Kmalloc(flags), capacity).map_err(|_| ENOMEM)?;
            let mut state = self.state.lock();
            // The page suits only the capacity that it was made for.
            if core::mem::replace(&mut capacity, state.engine.capacity()) == capacity {
                if state.engine.grow(page).is_err() {
                    state.engine.counters.count(Event::SendRefused, 1);
                    return Err(ENOMEM);
                }
                self.room
                    .add(const { PAGE_OF_TRANSACTIONS as u32 - 1 }, Relaxed);
                return Ok(());
            }
        }
    }

    /// Gives the send queue an address handle for datagrams. May sleep.
    #[cold]
    pub(crate) fn add_route(&self, address: &Address) -> Result {
        let ah = self.pair.ah(address)?;
        let left_over = match &mut self.state.lock().engine.wire.queue {
            Some(queue) => queue.add_route(address, ah),
            None => Some(ah),
        };
        drop(left_over);
        Ok(())
    }

    /// Takes away the memory that a burst has left behind, if no send buffer exists.
    #[inline]
    pub(crate) fn shrink(&self, state: &mut State) {
        let capacity = state.engine.capacity();
        let is_unused = capacity > KEPT_CAPACITY
            && state.engine.outstanding() == 0
            && self.room.cmpxchg(capacity, 0, Relaxed).is_ok();
        while is_unused && state.engine.shrink(0) {}
    }

    /// Makes sure that the thread will see to whatever a caller has just done to the engine.
    #[inline]
    pub(crate) fn follow_up(&self, state: &mut State, now: Millis) {
        if state.has_work() || (state.is_stuck() && state.engine.outstanding() != 0) {
            self.waker.wake();
        }
        let deadlines = state.deadlines(now);
        self.set_alarm(state, deadlines);
    }

    /// Makes the thread wake just after the earliest of `times`, unless it will anyway.
    #[inline]
    pub(crate) fn set_alarm<const N: usize>(&self, state: &mut State, times: [Option<Millis>; N]) {
        let time = (times.into_iter()).fold(Millis::MAX, |min, time| min.min(time.unwrap_or(min)));
        if time < state.alarm {
            state.alarm = time;
            self.waker.set_alarm(time);
        }
    }

    /// Waits until the thread has delivered the completions that the device has reported so far.
    pub(crate) fn flush_completions(&self) {
        let ticket = self.flushes_wanted.fetch_add(1, Full);
        self.waker.wake();
        let mut state = self.state.lock();
        while state.flushes_done <= ticket {
            self.flushed.wait(&mut state);
        }
    }

    /// Has the thread destroy the driver's QP, or create it again, and waits for that.
    pub(crate) fn set_closed(&self, is_closed: bool) {
        self.is_closed.store(is_closed, Relaxed);
        self.flush_completions();
    }
}

impl State {
    /// Whether the device cannot be counted on to send anything for now.
    pub(crate) fn is_stuck(&self) -> bool {
        self.is_down || self.progress == Progress::Stalled
    }

    /// Whether the thread has something to do that no interrupt or alarm will remind it of.
    pub(crate) fn has_work(&self) -> bool {
        let engine = &self.engine;
        engine.has_completions() || engine.can_pump() || (self.is_stuck() && engine.has_queued())
    }

    /// When the thread has to look at the send queue, and when at the timers.
    pub(crate) fn deadlines(&mut self, now: Millis) -> [Option<Millis>; 2] {
        if self.engine.in_flight() != 0 && !self.is_down {
            self.progress.holds_sends(now);
        }
        [self.progress.deadline(), self.engine.next_deadline()]
    }

    /// Tells the engine of a packet that has left the send queue.
    pub(crate) fn report(&mut self, done: SendDone, now: Millis) {
        let outcome = match done.status {
            sys::IB_WC_SUCCESS => Outcome::Success,
            status => Outcome::Failed {
                status: status as u8,
                vendor: done.vendor,
            },
        };
        match done.sender {
            Sender::Post(tag) => self.engine.sent(tag.into(), outcome, now),
            Sender::Datagram(tag) => self.engine.datagram_sent(tag.into(), outcome),
            Sender::Nobody => self.engine.free_slot(),
        }
        self.progress = Progress::Idle;
    }

    /// The send queue, unless the driver has no QP.
    pub(crate) fn queue(&mut self) -> Option<&mut SendQueue> {
        self.engine.wire.queue.as_mut()
    }
}
