// SPDX-License-Identifier: GPL-2.0

//! Event queues and completion queues.

use super::memory::{Pointer, Right};
use super::Hca;
use crate::bytes::Fields;
use std::sync::atomic::{fence, Ordering};

/// An entry of either kind of queue. Its last byte is zero once it belongs to the driver.
pub type Entry = [u8; 32];

/// The context of either kind of queue, as the driver hands it over.
pub type QueueContext = [u8; 64];

pub mod event {
    pub const COMPLETION: u8 = 0x00;
    pub const COMMUNICATION_ESTABLISHED: u8 = 0x02;
    pub const SEND_QUEUE_DRAINED: u8 = 0x03;
    pub const CQ_ERROR: u8 = 0x04;
    pub const PORT_CHANGE: u8 = 0x09;
    pub const COMMAND: u8 = 0x0a;
    pub const ACCESS_ERROR: u8 = 0x11;
}

/// Doorbell commands.
const ADVANCE: u32 = 1;
const ARM: u32 = 2;
const ARM_SOLICITED: u32 = 3;
const SET_CONSUMER: u32 = 4;

struct Ring {
    base: Pointer,
    size: u32,
    producer: u32,
    consumer: u32,
}

impl Ring {
    fn new(context: &QueueContext, pd_at: usize) -> Self {
        let base = Pointer {
            key: context.be32(28),
            pd: context.be24(pd_at),
            address: context.be64(4),
        };
        Self {
            base,
            size: 1 << (context[12] & 0x1f),
            producer: 0,
            consumer: 0,
        }
    }

    fn used(&self) -> u32 {
        self.producer.wrapping_sub(self.consumer)
    }

    /// Takes the next slot, unless the ring is full.
    fn produce(&mut self) -> Option<Pointer> {
        let slot = self
            .base
            .offset(u64::from(self.producer % self.size) * size_of::<Entry>() as u64);
        (self.used() < self.size).then(|| {
            self.producer = self.producer.wrapping_add(1);
            slot
        })
    }

    /// Moves the consumer to `index`, which the driver gives modulo the size.
    fn consume_to(&mut self, index: u32) {
        self.consumer = self
            .producer
            .wrapping_sub(self.producer.wrapping_sub(index) % self.size);
    }
}

pub struct EventQueue {
    ring: Ring,
    interrupt: u8,
    armed: bool,
}

impl EventQueue {
    pub fn new(context: &QueueContext) -> Self {
        Self {
            ring: Ring::new(context, 16),
            interrupt: context[23],
            armed: true,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Armed {
    No,
    ForSolicited,
    ForAny,
}

pub struct CompletionQueue {
    ring: Ring,
    eq: u32,
    armed: Armed,
    /// The producer index after the last solicited or failed completion.
    solicited: u32,
}

impl CompletionQueue {
    pub fn new(context: &QueueContext) -> Self {
        Self {
            ring: Ring::new(context, 24),
            eq: context.be32(20),
            armed: Armed::No,
            solicited: 0,
        }
    }

    fn should_notify(&self) -> bool {
        match self.armed {
            Armed::No => false,
            Armed::ForSolicited => {
                (1..=self.ring.used()).contains(&self.solicited.wrapping_sub(self.ring.consumer))
            }
            Armed::ForAny => self.ring.used() > 0,
        }
    }
}

/// An event about the CQ or QP `number`.
pub fn event_about(kind: u8, number: u32) -> Entry {
    let mut entry = Entry::default();
    entry[1] = kind;
    entry.put32(4, number);
    entry
}

impl Hca {
    /// Writes an entry so that the driver, which may be polling, never sees half of it.
    fn publish(&self, slot: Pointer, entry: &Entry) -> Option<()> {
        let (body, owner) = entry.split_at(entry.len() - 1);
        self.write(slot, body, Right::Local)?;
        fence(Ordering::Release);
        self.write(slot.offset(body.len() as u64), owner, Right::Local)
    }

    /// Reports an event on the EQ to which the driver has mapped its type.
    pub(super) fn report(&mut self, entry: &Entry) {
        if let Some(&eq) = self.context.event_map.get(&entry[1]) {
            self.push_event(eq, entry);
        }
    }

    pub fn report_port_change(&mut self, active: bool) {
        let mut entry = event_about(event::PORT_CHANGE, 0);
        entry[3] = if active { 4 } else { 1 };
        entry[12] = self.port.port << 4;
        self.report(&entry);
    }

    fn push_event(&mut self, number: u32, entry: &Entry) {
        if let Some(slot) = self
            .context
            .eqs
            .get_mut(&number)
            .and_then(|eq| eq.ring.produce())
        {
            self.publish(slot, entry);
            self.interrupt_if_due(number);
        }
    }

    /// Arming a queue that is not empty fires at once; the driver counts on that.
    fn interrupt_if_due(&mut self, number: u32) {
        if let Some(eq) = self
            .context
            .eqs
            .get_mut(&number)
            .filter(|eq| eq.armed && eq.ring.used() > 0)
        {
            eq.armed = false;
            self.interrupts.raise(eq.interrupt, number);
        }
    }

    pub(super) fn ring_eq(&mut self, number: u32, command: u32, value: u32) {
        match (self.context.eqs.get_mut(&number), command) {
            (Some(eq), ARM) => eq.armed = true,
            (Some(eq), SET_CONSUMER) => eq.ring.consume_to(value),
            _ => return,
        }
        self.interrupt_if_due(number);
    }

    pub(super) fn push_completion(&mut self, number: u32, entry: &Entry, solicited: bool) {
        let Some(cq) = self.context.cqs.get_mut(&number) else {
            return;
        };
        let slot = cq.ring.produce();
        if solicited {
            cq.solicited = cq.ring.producer;
        }
        if slot.and_then(|slot| self.publish(slot, entry)).is_none() {
            let (overrun, access_violation) = (1, 2);
            let mut error = event_about(event::CQ_ERROR, number);
            error[15] = if slot.is_none() {
                overrun
            } else {
                access_violation
            };
            self.report(&error);
        }
        self.notify_if_due(number);
    }

    fn notify_if_due(&mut self, number: u32) {
        if let Some(cq) = self
            .context
            .cqs
            .get_mut(&number)
            .filter(|cq| cq.should_notify())
        {
            cq.armed = Armed::No;
            let eq = cq.eq;
            self.push_event(eq, &event_about(event::COMPLETION, number));
        }
    }

    pub(super) fn ring_cq(&mut self, number: u32, command: u32, value: u32) {
        match (self.context.cqs.get_mut(&number), command) {
            (Some(cq), ADVANCE) => {
                cq.ring.consumer = cq.ring.consumer.wrapping_add(value).wrapping_add(1)
            }
            (Some(cq), ARM) => cq.armed = Armed::ForAny,
            (Some(cq), ARM_SOLICITED) => cq.armed = Armed::ForSolicited,
            _ => return,
        }
        self.notify_if_due(number);
    }
}
