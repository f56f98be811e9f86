// SPDX-License-Identifier: GPL-2.0

//! One transfer that is being received.

use super::{budget::Account, flag, message_len, Control, Message, MAX_PAYLOAD};
use crate::{
    address::{Peer, Source},
    invariant::Tally,
    stats::Reason,
    store::{hash, Heap},
    wire::{class, Header},
    Millis,
};

/// The most that a window grows by, and so the most segments that can be early.
pub(super) const MAX_WINDOW: usize = 1024;

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) struct Key {
    tid: u64,
    pub(super) peer: Peer,
    qp: u32,
    /// Base version, class, class version and method.
    kind: [u8; 4],
}

impl Key {
    #[inline]
    pub(super) fn new(header: &Header, source: &Source) -> Self {
        let (class, method) = (header.class, header.method);
        Self {
            tid: header.tid.get(),
            peer: source.peer(),
            qp: source.qp,
            kind: [header.base_version, class, header.class_version, method],
        }
    }

    #[inline]
    pub(super) fn hash(&self, seed: u64) -> u32 {
        let rest = (u64::from(self.qp) << 32) | u64::from(u32::from_ne_bytes(self.kind));
        hash(seed, self.tid, self.peer.digest().rotate_left(16) ^ rest)
    }
}

pub(super) struct Transfer<M, H: Heap> {
    pub(super) key: Key,
    /// As in [`super::Segment`].
    pub(super) agent: u32,
    pub(super) account: Account,
    /// The segments received in order, until the message is delivered.
    pub(super) message: Option<M>,
    /// Segments that came early, at their number modulo the length. Allocated at the first gap.
    pub(super) early: Option<H::Box<[Option<M>; MAX_WINDOW]>>,
    pub(super) early_count: u32,
    pub(super) received: u32,
    pub(super) acked: u32,
    pub(super) window: u32,
    /// The peer has been told of the gap after `received`.
    pub(super) gap_told: bool,
    pub(super) bytes: usize,
    /// When the message last grew.
    pub(super) progressed: Millis,
    pub(super) expires: Millis,
}

impl<M: Message, H: Heap> Transfer<M, H> {
    #[inline]
    pub(super) fn is_unfinished(&self) -> bool {
        self.message.is_some() || self.received == 0
    }

    /// The memory that a new segment needs, with the place of an early one.
    pub(super) fn cost(&self, packet: &M, is_next: bool) -> Result<usize, Reason> {
        let mad = packet.mad();
        let room = (packet.mad_size()).saturating_sub(class::data_offset(mad.header.class));
        let before = room.saturating_mul(mad.rmpp.segment.get().saturating_sub(1) as usize);
        if before >= MAX_PAYLOAD {
            return Err(Reason::RmppLimit);
        }
        Ok(match (&self.message, &self.early) {
            (Some(message), _) if is_next => message.footprint(),
            (_, None) if !is_next => {
                (packet.footprint()).saturating_add(size_of::<[Option<M>; MAX_WINDOW]>())
            }
            _ => packet.footprint(),
        })
    }

    pub(super) fn ack(&mut self) -> Control {
        self.acked = self.received;
        Control::Ack {
            segment: self.received,
            window: self.window,
        }
    }

    pub(super) fn early_slot(&mut self, number: u32) -> Option<&mut Option<M>> {
        self.early.as_mut()?.get_mut(number as usize % MAX_WINDOW)
    }

    pub(super) fn has(&mut self, number: u32) -> bool {
        number <= self.received || self.early_slot(number).is_some_and(|slot| slot.is_some())
    }

    /// Adds the next segment and the early ones that follow it, and tells whether that was all.
    #[inline]
    pub(super) fn extend(&mut self, segment: M) -> bool {
        let mut next = Some(segment);
        while let Some(segment) = next {
            self.received.raise(1);
            let is_last = segment.mad().rmpp.flags & flag::LAST != 0;
            let len = is_last.then(|| message_len(segment.mad(), segment.mad_size()));
            match &mut self.message {
                Some(message) => message.append(segment),
                None => self.message = Some(segment),
            }
            if let Some((message, len)) = self.message.as_mut().zip(len) {
                message.set_len(len);
                return true;
            }
            next = (self.early_slot(self.received.saturating_add(1))).and_then(Option::take);
            self.early_count.lower(next.is_some().into());
        }
        false
    }
}
