// SPDX-License-Identifier: GPL-2.0

//! Event queues and completion queues.

use super::memory::{Buffer, GuestMemory};
use super::{pci::Interrupt, receive::Received, work::Syndrome, Engine};
use crate::bytes::{Fields, LOW_24};
use std::sync::atomic::{fence, Ordering};

/// An entry of either kind of queue. Its last byte says who owns it, and an event has its type in byte 1.
pub type Entry = Vec<u8>;

/// How a model writes its entries.
pub struct Format {
    /// The bit of an entry's last byte that is set on every second lap of the ring, if there is one.
    pub owner_bit: u8,
    pub completion: fn(&Completion) -> Entry,
    pub event: fn(Event) -> Entry,
}

#[derive(Clone, Copy)]
pub enum Completed {
    Send { opcode: u8 },
    Receive(Received),
}

#[derive(Clone, Copy)]
pub struct Completion {
    pub qp: u32,
    /// The request's `id`.
    pub id: u32,
    pub of: Completed,
    /// The length that it moved, or why it failed.
    pub outcome: Result<usize, Syndrome>,
}

/// The events that the engine raises, each about a CQ or a QP. A model makes its own for commands and ports.
#[derive(Clone, Copy)]
pub enum Event {
    Completion(u32),
    /// The CQ, and 1 for an overrun or 2 for an access violation.
    CqFailed(u32, u8),
    Established(u32),
    Drained(u32),
    QpFailed(u32),
    AccessError(u32),
}

impl Event {
    /// The event's type, which is the same in every model, and the number of its queue.
    pub fn parts(self) -> (u8, u32) {
        match self {
            Self::Completion(cq) => (0x00, cq),
            Self::Established(qp) => (0x02, qp),
            Self::Drained(qp) => (0x03, qp),
            Self::CqFailed(cq, _) => (0x04, cq),
            Self::QpFailed(qp) => (0x05, qp),
            Self::AccessError(qp) => (0x11, qp),
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum RingFault {
    Overrun = 1,
    AccessViolation = 2,
}

pub struct Ring {
    buffer: Buffer,
    size: u32,
    /// Unused bytes before each entry.
    padding: usize,
    producer: u32,
    consumer: u32,
}

impl Ring {
    pub fn new(buffer: Buffer, log_entries: u8) -> Self {
        Self {
            buffer,
            size: 1 << log_entries.min(24),
            padding: 0,
            producer: 0,
            consumer: 0,
        }
    }

    pub fn padded(self, padding: usize) -> Self {
        Self { padding, ..self }
    }

    fn used(&self) -> u32 {
        self.producer.wrapping_sub(self.consumer)
    }

    /// The latest position, up to the producer's, whose bits in `mask` are those of `index`.
    fn position(&self, index: u32, mask: u32) -> u32 {
        self.producer
            .wrapping_sub(self.producer.wrapping_sub(index) & mask)
    }

    /// Writes an entry so that the driver, which may be polling, never sees half of it.
    fn push(
        &mut self,
        memory: &GuestMemory,
        format: &Format,
        mut entry: Entry,
    ) -> Result<(), RingFault> {
        if self.used() >= self.size {
            return Err(RingFault::Overrun);
        }
        let (last, stride) = (entry.len() - 1, (self.padding + entry.len()) as u64);
        let offset = u64::from(self.producer % self.size) * stride + self.padding as u64;
        if self.producer & self.size != 0 {
            entry[last] |= format.owner_bit;
        }
        self.producer = self.producer.wrapping_add(1);
        let body = self.buffer.write(memory, offset, &entry[..last]);
        fence(Ordering::Release);
        body.and_then(|()| {
            self.buffer
                .write(memory, offset + last as u64, &entry[last..])
        })
        .ok_or(RingFault::AccessViolation)
    }
}

/// How a driver says how far it has read.
#[derive(Clone, Copy)]
pub enum Consumed {
    /// The low 24 bits of the count of entries.
    Count(u32),
    /// The place in the ring.
    Slot(u32),
    /// So many more entries.
    More(u32),
}

impl Ring {
    fn consume(&mut self, consumed: Consumed) {
        self.consumer = match consumed {
            Consumed::Count(count) => self.position(count, LOW_24),
            Consumed::Slot(slot) => self.position(slot, self.size - 1),
            Consumed::More(more) => self.consumer.wrapping_add(more),
        };
    }
}

pub struct EventQueue {
    ring: Ring,
    interrupt: Interrupt,
    armed: bool,
}

impl EventQueue {
    pub fn new(ring: Ring, interrupt: Interrupt, armed: bool) -> Self {
        Self {
            ring,
            interrupt,
            armed,
        }
    }
}

/// The completions for which a CQ is armed.
#[derive(Clone, Copy)]
pub enum Armed {
    ForSolicited,
    ForAny,
}

pub struct CompletionQueue {
    ring: Ring,
    pub eq: u32,
    /// The address of the word in which the driver counts the entries that it has read, if it does.
    record: Option<u64>,
    /// What raises an event, and the position after which it counts.
    armed: Option<(Armed, u32)>,
    /// The producer's position after the last solicited or failed completion.
    solicited: u32,
}

impl CompletionQueue {
    pub fn new(ring: Ring, eq: u32, record: Option<u64>) -> Self {
        Self {
            ring,
            eq,
            record,
            armed: None,
            solicited: 0,
        }
    }

    pub fn consume(&mut self, consumed: Consumed) {
        self.ring.consume(consumed);
    }

    fn should_notify(&self) -> bool {
        self.armed.is_some_and(|(armed, from)| {
            let unseen = self.ring.producer.wrapping_sub(from);
            match armed {
                Armed::ForSolicited => (1..=unseen).contains(&self.solicited.wrapping_sub(from)),
                Armed::ForAny => unseen > 0,
            }
        })
    }
}

impl Engine {
    /// Sends the types of event in `mask` to an EQ, or to none.
    pub(super) fn map_events(&mut self, mask: u64, eq: Option<u32>) {
        for kind in (0..64).filter(|kind| (mask >> kind) & 1 != 0) {
            match eq {
                Some(eq) => self.resources.event_map.insert(kind, eq),
                None => self.resources.event_map.remove(&kind),
            };
        }
    }

    /// Reports an event on the EQ to which the driver has mapped its type.
    pub(super) fn report(&mut self, entry: Entry) {
        if let Some(&eq) = self.resources.event_map.get(&entry[1]) {
            self.push_event(eq, entry);
        }
    }

    pub(super) fn raise(&mut self, event: Event) {
        self.report((self.format.event)(event));
    }

    fn push_event(&mut self, number: u32, entry: Entry) {
        let eq = self.resources.eqs.get_mut(&number);
        if let Some(Err(fault)) = eq.map(|eq| eq.ring.push(&self.memory, self.format, entry)) {
            self.refuse(format_args!("EQ {number:#x}: {fault:?}"));
        }
        self.interrupt_if_due(number);
    }

    /// Arming a queue that is not empty fires at once; the drivers count on that.
    fn interrupt_if_due(&mut self, number: u32) {
        let eq = self.resources.eqs.get_mut(&number);
        if let Some(eq) = eq.filter(|eq| eq.armed && eq.ring.used() > 0) {
            eq.armed = false;
            self.interrupts.raise(eq.interrupt, number);
        }
    }

    /// Takes an EQ's doorbell. An interrupt that was on its way may ring for an EQ that has gone.
    pub(super) fn update_eq(&mut self, number: u32, consumed: Option<Consumed>, arm: bool) {
        if let Some(eq) = self.resources.eqs.get_mut(&number) {
            consumed.inspect(|&consumed| eq.ring.consume(consumed));
            eq.armed |= arm;
        }
        self.interrupt_if_due(number);
    }

    pub(super) fn push_completion(&mut self, number: u32, completion: &Completion) {
        let Some(cq) = self.resources.cqs.get_mut(&number) else {
            return self.refuse(format_args!(
                "a completion for CQ {number:#x}, which does not exist"
            ));
        };
        if let Some(record) = cq.record.and_then(|record| self.memory.load::<4>(record)) {
            cq.consume(Consumed::Count(record.be24(0)));
        }
        let entry = (self.format.completion)(completion);
        let pushed = cq.ring.push(&self.memory, self.format, entry);
        let solicited = matches!(completion.of, Completed::Receive(received) if received.solicited);
        if solicited || completion.outcome.is_err() {
            cq.solicited = cq.ring.producer;
        }
        if let Err(fault) = pushed {
            self.refuse(format_args!("CQ {number:#x}: {fault:?}"));
            self.raise(Event::CqFailed(number, fault as u8));
        }
        self.notify_if_due(number);
    }

    fn notify_if_due(&mut self, number: u32) {
        let cq = self.resources.cqs.get_mut(&number);
        if let Some(cq) = cq.filter(|cq| cq.should_notify()) {
            cq.armed = None;
            let eq = cq.eq;
            self.push_event(eq, (self.format.event)(Event::Completion(number)));
        }
    }

    /// Asks for an event about the entries after the first `seen`, or else after those that the driver has consumed.
    pub(super) fn arm_cq(&mut self, number: u32, armed: Armed, seen: Option<u32>) {
        let Some(cq) = self.resources.cqs.get_mut(&number) else {
            return self.refuse(format_args!(
                "a doorbell for CQ {number:#x}, which does not exist"
            ));
        };
        let from = seen.map_or(cq.ring.consumer, |seen| cq.ring.position(seen, LOW_24));
        cq.armed = Some((armed, from));
        self.notify_if_due(number);
    }
}
