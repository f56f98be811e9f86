// SPDX-License-Identifier: GPL-2.0

//! What the fabric sends unasked, from its arrival until it is read.
//!
//! No process is charged for it, since none can keep it from coming. It is bounded for each file,
//! and for the host by a part of its memory.

use crate::{abi::RecordHeader, mailbox::Stamp};
use kernel::sync::atomic::{Atomic, Full, Relaxed};
use rdma::{
    agent::Received,
    os::{
        fifo::{Fifo, Place, Readers},
        memory::Pool,
    },
};

/// Each kind has limits of its own, so a flood of one costs none of another.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// Requests that the file owns, on QP0.
    Smi,
    /// The same on QP1.
    Gsi,
    /// Copies for its listeners.
    Copies,
}

/// The limits on one kind.
pub(crate) struct Limits {
    host: Pool,
    /// A file takes no more once it holds this much.
    file: usize,
    /// No file holds more than this.
    pub(crate) fullest: Atomic<usize>,
}

impl Kind {
    pub(crate) const ALL: [Self; 3] = [Self::Smi, Self::Gsi, Self::Copies];

    pub(crate) fn limits(self) -> &'static Limits {
        const fn limits(parts: usize, file: usize) -> Limits {
            Limits {
                host: Pool::part_of_memory(parts),
                file,
                fullest: Atomic::new(0),
            }
        }
        static SMI: Limits = limits(64, 16 << 20);
        static GSI: Limits = limits(8, 64 << 20);
        static COPIES: Limits = limits(32, 64 << 20);
        match self {
            Self::Smi => &SMI,
            Self::Gsi => &GSI,
            Self::Copies => &COPIES,
        }
    }
}

/// How an agent gets what it has not asked for.
#[derive(Clone, Copy)]
pub(crate) struct Treatment {
    pub(crate) kind: Kind,
    pub(crate) hides_keys: bool,
    /// A loss is followed by a gap notice.
    pub(crate) hears_notices: bool,
}

impl Treatment {
    /// Who is to be told if agent `id` loses a message.
    pub(crate) fn readers(self, id: u32) -> Readers {
        Readers::from(self.hears_notices).wrapping_shl(id)
    }
}

/// A message for one reader. It counts against the host's limit for as long as it exists.
pub(crate) struct Unasked {
    pub(crate) header: RecordHeader,
    pub(crate) mad: Received,
    pub(crate) treatment: Treatment,
    since: u32,
}

impl Unasked {
    const SIZE: usize = Place::<Self>::SIZE;

    /// What a message adds to a file, which counts all of one that it shares.
    pub(crate) fn cost(mad: &Received) -> usize {
        mad.memory().saturating_add(Self::SIZE)
    }

    /// The files that count `mad` once between them.
    fn sharers(mad: &Received, kind: Kind) -> Option<&Atomic<i32>> {
        mad.holders().filter(|_| kind == Kind::Copies)
    }

    /// Counts a message, or gives it back if the host has no room.
    pub(crate) fn new(
        header: &RecordHeader,
        mad: Received,
        treatment: Treatment,
    ) -> Result<Self, Received> {
        let (pool, sharers) = (
            &treatment.kind.limits().host,
            Self::sharers(&mad, treatment.kind),
        );
        if !pool.take(Self::SIZE, 0) {
            return Err(mad);
        }
        // The message is in the pool whenever it has sharers.
        if !sharers.is_some_and(join_others) {
            if !pool.take(mad.memory(), 0) {
                pool.give_back(Self::SIZE);
                return Err(mad);
            } else if sharers.is_some_and(|sharers| sharers.fetch_add(1, Full) != 0) {
                pool.give_back(mad.memory());
            }
        }
        Ok(Self {
            header: *header,
            mad,
            treatment,
            since: 0,
        })
    }
}

/// Adds one to a count, unless it is zero.
fn join_others(count: &Atomic<i32>) -> bool {
    let mut seen = count.load(Relaxed);
    while seen != 0 {
        match count.cmpxchg(seen, seen.wrapping_add(1), Full) {
            Ok(_) => return true,
            Err(actual) => seen = actual,
        }
    }
    false
}

impl Drop for Unasked {
    fn drop(&mut self) {
        let kind = self.treatment.kind;
        let is_last =
            Self::sharers(&self.mad, kind).is_none_or(|count| count.fetch_sub(1, Full) == 1);
        (kind.limits().host).give_back(if is_last {
            Self::cost(&self.mad)
        } else {
            Self::SIZE
        });
    }
}

/// A file's unread messages of one kind.
#[derive(Default)]
pub(crate) struct Backlog {
    pub(crate) messages: Fifo<Unasked>,
    pub(crate) count: u32,
    pub(crate) bytes: usize,
}

impl Backlog {
    pub(crate) fn is_full(&self, kind: Kind) -> bool {
        self.bytes >= kind.limits().file
    }

    /// The stamp of the first message.
    pub(crate) fn first(&self) -> Option<Stamp> {
        let (turn, Unasked { since, .. }) = self.messages.front()?;
        Some(Stamp {
            turn,
            since: *since,
        })
    }

    pub(crate) fn push(&mut self, place: Place<Unasked>, stamp: Stamp, mut message: Unasked) {
        message.since = stamp.since;
        self.add(&message);
        self.messages.push(place, stamp.turn, message);
    }

    pub(crate) fn put_back(&mut self, place: Place<Unasked>, turn: u64, message: Unasked) {
        self.add(&message);
        self.messages.put_back(place, turn, message);
    }

    pub(crate) fn pop(&mut self) -> Option<(u64, Unasked)> {
        let (turn, message) = self.messages.pop()?;
        self.count = self.count.wrapping_sub(1);
        self.bytes = self.bytes.wrapping_sub(Unasked::cost(&message.mad));
        Some((turn, message))
    }

    /// Takes the oldest message away from its reader, if the file holds more than `level`.
    pub(crate) fn evict(&mut self, level: usize) -> Option<Unasked> {
        let (_, message) = (self.bytes > level).then(|| self.pop())??;
        self.messages.losses |= message.treatment.readers(message.header.id);
        Some(message)
    }

    fn add(&mut self, message: &Unasked) {
        self.count = self.count.wrapping_add(1);
        self.bytes = self.bytes.wrapping_add(Unasked::cost(&message.mad));
        // If two files race here, the one that is forgotten says so again with its next message.
        let fullest = &message.treatment.kind.limits().fullest;
        if self.bytes > fullest.load(Relaxed) {
            fullest.store(self.bytes, Relaxed);
        }
    }
}
