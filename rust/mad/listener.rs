// SPDX-License-Identifier: GPL-2.0

//! Copies for listeners. Each listener runs from its own work item, so a slow one delays only itself.

use crate::{abi::Packet, agent::Agent, HEAP};
use kernel::{new_mutex, prelude::*, sync::Mutex};
use mad_proto::{
    stats::Reason,
    store::{Lane, List, Table},
    Millis,
};
use rdma::os::{
    lease::Lease,
    memory::Kmalloc,
    task,
    work::{Chore, Work},
};

/// The most memory that may wait for one listener, unless it is a single message.
const MAX_BYTES: usize = 16 << 20;

#[derive(Default)]
struct Queue {
    copies: Table<(Lease<Agent>, Packet), Kmalloc, 64>,
    order: List,
    bytes: usize,
    is_closed: bool,
}

/// The copies that a listener has not yet been given.
#[pin_data]
pub(crate) struct Inbox {
    #[pin]
    queue: Mutex<Queue>,
}

impl Inbox {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            queue <- new_mutex!(Queue::default()),
        })
    }

    /// Discards what is waiting, and takes no more.
    pub(crate) fn close(&self) {
        *self.queue.lock() = Queue {
            is_closed: true,
            ..Queue::default()
        };
    }

    fn push(&self, listener: Lease<Agent>, packet: &Packet) -> Result<(), Reason> {
        let mut guard = self.queue.lock();
        let queue = &mut *guard;
        let bytes = queue.bytes.saturating_add(packet.memory());
        if queue.is_closed {
            return Ok(());
        } else if bytes > MAX_BYTES && !queue.order.is_empty() {
            return Err(Reason::ListenerFull);
        }
        queue.copies.reserve(&HEAP).map_err(|_| Reason::NoMemory)?;
        let copy = packet.try_clone().map_err(|_| Reason::NoMemory)?;
        let index = (queue.copies.insert((listener, copy))).map_err(|_| Reason::NoMemory)?;
        queue.copies.push_back(&mut queue.order, Lane::Queue, index);
        queue.bytes = bytes;
        Ok(())
    }

    fn pop(&self) -> Option<(Lease<Agent>, Packet)> {
        let mut guard = self.queue.lock();
        let queue = &mut *guard;
        let index = queue.copies.pop_front(&mut queue.order, Lane::Queue)?;
        let (listener, packet) = queue.copies.remove(index)?;
        queue.bytes = queue.bytes.saturating_sub(packet.memory());
        queue.copies.take_pages();
        Some((listener, packet))
    }
}

impl Chore for Inbox {
    fn run(&self) -> Option<Millis> {
        while let Some((listener, packet)) = self.pop() {
            listener.c.deliver(packet, None);
            task::yield_if_needed();
        }
        None
    }
}

/// Queues a copy of `packet` for `listener`. May sleep.
pub(crate) fn give_copy(listener: &Lease<Agent>, packet: &Packet) {
    let Some(inbox): Option<&Work<Inbox>> = listener.inbox.as_deref() else {
        return;
    };
    match inbox.push(listener.clone(), packet) {
        Ok(()) => inbox.schedule(0),
        Err(reason) => listener.qp.count_drop(listener.id(), reason),
    }
}
