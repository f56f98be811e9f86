// SPDX-License-Identifier: GPL-2.0

//! Copies for listeners. Each listener runs from its own work item, so a slow one delays only itself.

use crate::{
    abi::{Packet, SharedPacket},
    agent::Agent,
};
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};
use mad_proto::{
    notice::Notice,
    sa::DEFAULT_PKEY,
    stats::Reason,
    wire::{MAD_SIZE, PERMISSIVE_LID},
    Millis,
};
use rdma::{
    address::Arrival,
    os::{
        fifo::{Fifo, Place},
        lease::Lease,
        memory::Pool,
        task,
        work::Chore,
    },
};
use zerocopy::IntoBytes;

/// The most memory that may wait for one listener, unless it is a single message.
const MAX_BYTES: usize = 16 << 20;
/// When to try again if there is no memory for a gap notice.
const RETRY: Millis = 100;

/// What waits for all listeners of the host.
static WAITING: Pool = Pool::part_of_memory(32);

/// A message that listeners wait for. It counts once, however many they are.
pub(crate) struct Message(SharedPacket);

impl Message {
    /// With its own allocation.
    fn memory(packet: &Packet) -> usize {
        packet.memory().saturating_add(size_of::<[usize; 2]>())
    }

    /// May sleep.
    pub(crate) fn new(packet: &SharedPacket) -> Result<Arc<Self>, Reason> {
        if !WAITING.take(Self::memory(packet), 0) {
            return Err(Reason::ListenerFull);
        }
        Arc::new(Self(packet.clone()), GFP_KERNEL).map_err(|_| Reason::NoMemory)
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        WAITING.give_back(Self::memory(&self.0));
    }
}

/// One listener's hold on a message.
struct Ticket(Arc<Message>);

impl Ticket {
    const SIZE: usize = Place::<Self>::SIZE;

    /// A listener that is behind leaves as much of the pool free as it holds.
    fn new(message: &Arc<Message>, waiting: usize) -> Option<Self> {
        let fits = waiting == 0 || waiting.saturating_add(message.0.memory()) <= MAX_BYTES;
        (fits && WAITING.take(Self::SIZE, waiting)).then(|| Self(message.clone()))
    }

    fn packet(&self) -> &SharedPacket {
        &self.0 .0
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        WAITING.give_back(Self::SIZE);
    }
}

#[derive(Default)]
struct Queue {
    tickets: Fifo<Ticket>,
    turn: u64,
    bytes: usize,
    /// The listener, from the first thing that it is due until it closes.
    listener: Option<Lease<Agent>>,
    is_closed: bool,
}

/// What a listener has not yet been given.
#[pin_data]
pub(crate) struct Inbox {
    #[pin]
    queue: SpinLockIrq<Queue>,
    /// Whether the listener is told of a loss, by a gap notice.
    hears_notices: bool,
}

impl Inbox {
    pub(crate) fn new(hears_notices: bool) -> impl PinInit<Self> {
        pin_init!(Self {
            queue <- new_spinlock_irq!(Queue::default()),
            hears_notices,
        })
    }

    /// Discards what is waiting, and takes no more.
    pub(crate) fn close(&self) {
        let closed = Queue {
            is_closed: true,
            ..Queue::default()
        };
        let waiting = core::mem::replace(&mut *self.queue.lock(), closed);
        drop(waiting);
    }

    /// Takes the next message, or `None` for a gap notice.
    fn pop(&self) -> Option<(Lease<Agent>, Option<Ticket>)> {
        let mut queue = self.queue.lock();
        let listener = queue.listener.clone()?;
        if core::mem::take(&mut queue.tickets.losses) != 0 {
            return Some((listener, None));
        }
        let (_, ticket) = queue.tickets.pop()?;
        queue.bytes = queue.bytes.wrapping_sub(ticket.packet().memory());
        Some((listener, Some(ticket)))
    }
}

impl Chore for Inbox {
    fn run(&self) -> Option<Millis> {
        while let Some((listener, ticket)) = self.pop() {
            let packet = ticket.map(|ticket| ticket.packet().clone());
            let packet = packet.or_else(|| gap_notice(&listener).ok().map(Into::into));
            if !packet.is_some_and(|packet| listener.c.deliver(packet, None)) {
                self.queue.lock().tickets.losses = self.hears_notices.into();
                return Some(RETRY);
            }
            task::yield_if_needed();
        }
        None
    }
}

fn gap_notice(listener: &Agent) -> Result<Packet> {
    let (qp, port) = (&listener.qp.pair, listener.qp.port());
    let pkey_index = port.pkey_index(DEFAULT_PKEY).unwrap_or(0);
    let arrival = Arrival::local(qp, port.number(), PERMISSIVE_LID, pkey_index, MAD_SIZE);
    Packet::new(port, &arrival, Notice::gap_report().as_bytes())
}

/// Changes the queue of a listener that has not closed, and has it run.
fn with_queue<R>(listener: &Lease<Agent>, change: impl FnOnce(&mut Queue) -> R) -> Option<R> {
    let inbox = listener.inbox.as_deref()?;
    let mut queue = inbox.queue.lock();
    if queue.is_closed {
        return None;
    }
    queue.listener.get_or_insert_with(|| listener.clone());
    let result = change(&mut queue);
    drop(queue);
    inbox.schedule(0);
    Some(result)
}

/// Queues a gap notice behind what waits for `listener`, if it hears notices. Works in any context.
pub(crate) fn give_gap(listener: &Lease<Agent>) {
    if (listener.inbox.as_ref()).is_some_and(|inbox| inbox.hears_notices) {
        with_queue(listener, |queue| queue.tickets.lose(1));
    }
}

/// Queues `message` for `listener`, or a gap notice if either has no room. May sleep.
pub(crate) fn give_copy(listener: &Lease<Agent>, message: &Result<Arc<Message>, Reason>) {
    let push = || {
        let message = message.as_ref().map_err(|&reason| reason)?;
        let place = Place::new(GFP_KERNEL).map_err(|_| Reason::NoMemory)?;
        let result = with_queue(listener, |queue| {
            let ticket = Ticket::new(message, queue.bytes).ok_or(Reason::ListenerFull)?;
            queue.bytes = queue.bytes.wrapping_add(ticket.packet().memory());
            queue.turn = queue.turn.wrapping_add(1);
            queue.tickets.push(place, queue.turn, ticket);
            Ok(())
        });
        result.unwrap_or(Ok(()))
    };
    if let Err(reason) = push() {
        listener.qp.count_drop(listener.id(), reason);
        give_gap(listener);
    }
}
