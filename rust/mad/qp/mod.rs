// SPDX-License-Identifier: GPL-2.0

//! One QP: its engine, and the loop that polls it. Only this folder touches the engine's state.
//!
//! Locks are taken in the order of the fields of [`MadQp`]. None is held while a handler runs.

mod agents;
mod poll;
mod record;
mod recovery;
mod room;
#[expect(unsafe_code)]
mod route;
mod state;
#[expect(unsafe_code)]
mod wire;

pub(crate) use agents::{register, unregister};
pub(crate) use poll::{Loop, Receiver};
pub(crate) use recovery::Upkeep;
pub(crate) use state::Kernel;

use crate::{agent, buffer, buffer::Packet, fifo::Fifo, HEAP, LOOPS};
use kernel::{
    new_condvar, new_mutex,
    prelude::*,
    sync::{new_spinlock_irq, Arc, CondVar, Mutex, SpinLockIrq},
};
use mad_proto::{
    engine::{Config, Engine},
    inform::Records,
    peers::Peers,
    receive::Routing,
    rmpp::Reassembler,
    wire::Qp,
};
use rdma::{
    device::Port,
    os::{lease::Lease, memory::Kmalloc, random, ratelimit::RateLimit, worker::Waker},
    verbs::QueuePair,
};
use state::State;
use wire::Wire;

pub(crate) type Agent = agent::Agent<MadQp>;
pub(crate) type Posted = buffer::Posted<Agent>;
/// A hold on a QP. Its port does not close while there is one.
pub(crate) type QpLease = Lease<Arc<MadQp>>;

/// QP0 or QP1 of a port.
#[pin_data]
pub(crate) struct MadQp {
    #[pin]
    reassembler: Mutex<Reassembler<Packet, Kmalloc>>,
    /// The packets that come to the loop from a lane, or from another QP.
    #[pin]
    handed_over: SpinLockIrq<Fifo<(Packet, Routing)>>,
    #[pin]
    state: SpinLockIrq<State>,
    /// What the SA keeps for the port. Only subscriptions use it.
    #[pin]
    pub(crate) records: SpinLockIrq<Records>,
    #[pin]
    flushed: CondVar,
    /// Limits the log's lines about packets. Those about registrations have a limit of their own, so
    /// that no peer can crowd them out.
    #[pin]
    packet_lines: RateLimit,
    #[pin]
    refusal_lines: RateLimit,
    pub(crate) peers: Peers<Kmalloc>,
    pub(crate) pair: Arc<QueuePair>,
    /// Runs the loop.
    waker: Arc<Waker>,
}

impl MadQp {
    // Not inlined, to keep the large values that it builds out of its caller's frame.
    #[inline(never)]
    pub(crate) fn new(pair: Arc<QueuePair>) -> Result<Arc<Self>> {
        let depths = pair.depths();
        let config = Config {
            send_depth: depths.send,
            receive_depth: depths.receive,
            seed: random(),
        };
        let this = try_pin_init!(Self {
            reassembler <- new_mutex!(
                Reassembler::new(&HEAP, depths.receive, random()).map_err(|_| ENOMEM)?
            ),
            handed_over <- new_spinlock_irq!(Fifo::new()),
            state <- new_spinlock_irq!(State::new(
                Engine::new(&HEAP, Wire::new(pair.clone()), config).map_err(|_| ENOMEM)?
            )),
            records <- new_spinlock_irq!(Records::default()),
            flushed <- new_condvar!(),
            packet_lines <- RateLimit::new(),
            refusal_lines <- RateLimit::new(),
            peers: Peers::new(&HEAP).map_err(|_| ENOMEM)?,
            waker: Waker::new(&LOOPS)?,
            pair,
        });
        Arc::try_pin_init(this, GFP_KERNEL)
    }

    pub(crate) fn port(&self) -> &Port {
        self.pair.port()
    }

    pub(crate) fn kind(&self) -> Qp {
        self.pair.kind()
    }

    /// Lets `read` look at the engine, with interrupts off.
    pub(crate) fn inspect<R>(&self, read: impl FnOnce(&Engine<Kernel>) -> R) -> R {
        read(&self.state.lock().engine)
    }

    /// Lets `read` look at the unfinished RMPP messages. May sleep.
    pub(crate) fn inspect_transfers<R>(
        &self,
        read: impl FnOnce(&Reassembler<Packet, Kmalloc>) -> R,
    ) -> R {
        read(&self.reassembler.lock())
    }

    /// Waits until the completions that the device has reported so far have gone to their agents.
    pub(crate) fn flush_completions(&self) {
        let mut state = self.state.lock();
        state.flushes_wanted = state.flushes_wanted.wrapping_add(1);
        let ticket = state.flushes_wanted;
        self.waker.wake();
        while state.flushes_done < ticket {
            self.flushed.wait(&mut state);
        }
    }
}
