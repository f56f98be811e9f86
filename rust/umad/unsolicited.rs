// SPDX-License-Identifier: GPL-2.0

//! The memory of messages that answer no write, from their arrival until they are read.
//!
//! No process is charged for them, since none can keep them from coming. They are bounded for each
//! file, and for the host by a part of its memory.

use crate::record::Record;
use kernel::sync::atomic::{Atomic, Full, Relaxed};
use rdma::{agent::Received, os::memory::Pool};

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

impl Kind {
    pub(crate) const ALL: [Self; 3] = [Self::Smi, Self::Gsi, Self::Copies];

    /// A file is full once it holds this many bytes.
    pub(crate) fn file_limit(self) -> usize {
        match self {
            Self::Smi => 16 << 20,
            Self::Gsi | Self::Copies => 64 << 20,
        }
    }

    fn host_pool(self) -> &'static Pool {
        static POOLS: PerKind<Pool> = PerKind([
            Pool::part_of_memory(64),
            Pool::part_of_memory(8),
            Pool::part_of_memory(32),
        ]);
        POOLS.of(self)
    }
}

/// One value for each [`Kind`].
#[derive(Default)]
pub(crate) struct PerKind<T>(pub(crate) [T; Kind::ALL.len()]);

#[expect(clippy::indexing_slicing, reason = "there is one for each kind")]
impl<T> PerKind<T> {
    pub(crate) fn of(&self, kind: Kind) -> &T {
        &self.0[kind as usize]
    }

    pub(crate) fn of_mut(&mut self, kind: Kind) -> &mut T {
        &mut self.0[kind as usize]
    }
}

/// How an agent gets the messages that it has not asked for.
#[derive(Clone, Copy)]
pub(crate) struct Intake {
    pub(crate) kind: Kind,
    pub(crate) hides_keys: bool,
    /// A loss is followed by a gap notice.
    pub(crate) hears_notices: bool,
}

/// A message for one reader. It counts against the host's limit for as long as it exists.
pub(crate) struct Unsolicited {
    pub(crate) mad: Received,
    pub(crate) intake: Intake,
}

impl Unsolicited {
    /// What a message adds to a file, which counts all of one that it shares.
    pub(crate) fn cost(mad: &Received) -> usize {
        mad.memory().saturating_add(Record::SIZE)
    }

    /// The number of listeners that hold `mad`. The host counts it once for all of them.
    fn sharers(mad: &Received, kind: Kind) -> Option<&Atomic<i32>> {
        mad.holders().filter(|_| kind == Kind::Copies)
    }

    /// Counts a message, or gives it back if the host has no room.
    pub(crate) fn new(mad: Received, intake: Intake) -> Result<Self, Received> {
        let pool = intake.kind.host_pool();
        let sharers = Self::sharers(&mad, intake.kind);
        if !pool.take(Record::SIZE, 0) {
            return Err(mad);
        }
        // The message is in the pool whenever it has sharers.
        if !sharers.is_some_and(increment_unless_zero) {
            if !pool.take(mad.memory(), 0) {
                pool.give_back(Record::SIZE);
                return Err(mad);
            } else if sharers.is_some_and(|sharers| sharers.fetch_add(1, Full) != 0) {
                pool.give_back(mad.memory());
            }
        }
        Ok(Self { mad, intake })
    }
}

fn increment_unless_zero(count: &Atomic<i32>) -> bool {
    let mut seen = count.load(Relaxed);
    while seen != 0 {
        match count.cmpxchg(seen, seen.wrapping_add(1), Full) {
            Ok(_) => return true,
            Err(actual) => seen = actual,
        }
    }
    false
}

impl Drop for Unsolicited {
    fn drop(&mut self) {
        let kind = self.intake.kind;
        let bytes = match Self::sharers(&self.mad, kind) {
            Some(sharers) if sharers.fetch_sub(1, Full) != 1 => Record::SIZE,
            _ => Self::cost(&self.mad),
        };
        kind.host_pool().give_back(bytes);
    }
}
