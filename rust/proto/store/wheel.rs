// SPDX-License-Identifier: GPL-2.0

//! A hierarchical timer wheel: setting and cancelling cost the same however many timers run.

use super::{Arena, Heap, List, ListKind, NoMemory};
use crate::{sure, Millis};

/// Each level divides one bucket of the level above into 64.
const BITS: u32 = 6;
const LEVELS: usize = 7;
/// The latest time that the levels cover: 139 years.
const HORIZON: Millis = (1 << (BITS * LEVELS as u32)) - 1;

/// The timer of one entry.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timer {
    at: Millis,
    /// Its level and bucket, while it runs.
    place: Option<(u8, u8)>,
}

impl Timer {
    /// When it expires, if it runs.
    #[inline]
    pub fn deadline(&self) -> Option<Millis> {
        self.place.map(|_| self.at)
    }
}

/// An entry with a timer.
pub trait Timed {
    /// The timer.
    fn timer(&mut self) -> &mut Timer;
}

struct Level {
    occupied: u64,
    buckets: [List; 1 << BITS],
}

impl Default for Level {
    fn default() -> Self {
        Self {
            occupied: 0,
            buckets: [List::EMPTY; 1 << BITS],
        }
    }
}

/// The timers of the entries of one arena.
///
/// A timer is filed by the highest bits in which its time differs from `elapsed`, and moves down
/// when `elapsed` reaches its bucket. That happens one timer per [`Self::step`].
pub struct Wheel<H: Heap> {
    levels: H::Box<[Level; LEVELS]>,
    elapsed: Millis,
    /// No timer expires before this.
    earliest: Option<Millis>,
}

impl<H: Heap> Wheel<H> {
    /// Makes a wheel without timers.
    pub fn new(heap: &H) -> Result<Self, NoMemory> {
        Ok(Self {
            levels: heap.array()?,
            elapsed: 0,
            earliest: None,
        })
    }

    /// When [`Self::step`] next has work. It may turn out to have none.
    #[inline]
    pub fn earliest(&self) -> Option<Millis> {
        self.earliest
    }

    /// Starts or restarts the timer of entry `index`.
    pub fn set<T: Timed, const N: usize>(
        &mut self,
        arena: &mut Arena<T, H, N>,
        index: u32,
        at: Millis,
    ) {
        self.cancel(arena, index);
        let at = at.max(self.elapsed).min(HORIZON);
        let level = ((at ^ self.elapsed) | 1).ilog2() / BITS;
        let bucket = at.wrapping_shr(level.wrapping_mul(BITS)) as u8 % (1 << BITS);
        let Level { occupied, buckets } = sure!(self.levels.get_mut(level as usize));
        *sure!(arena.get_mut(index)).timer() = Timer {
            at,
            place: Some((level as u8, bucket)),
        };
        *occupied |= 1u64.wrapping_shl(bucket.into());
        let list = sure!(buckets.get_mut(usize::from(bucket)));
        arena.push_back(list, ListKind::Timer, index);
        self.earliest = Some(self.earliest.map_or(at, |earliest| earliest.min(at)));
    }

    /// Stops the timer of entry `index`, if it runs.
    #[inline]
    pub fn cancel<T: Timed, const N: usize>(&mut self, arena: &mut Arena<T, H, N>, index: u32) {
        let Some((level, bucket)) = sure!(arena.get_mut(index)).timer().place.take() else {
            return;
        };
        let Level { occupied, buckets } = sure!(self.levels.get_mut(usize::from(level)));
        let list = sure!(buckets.get_mut(usize::from(bucket)));
        arena.unlink(list, ListKind::Timer, index);
        if list.is_empty() {
            *occupied &= !1u64.wrapping_shl(bucket.into());
        }
    }

    /// Does a constant amount of work towards `now`, and gives the entry that expired, if one did.
    pub fn step<T: Timed, const N: usize>(
        &mut self,
        arena: &mut Arena<T, H, N>,
        now: Millis,
    ) -> Option<u32> {
        let first = self.first_bucket();
        self.earliest = first.map(|(start, _)| start);
        let Some((start, list)) = first.filter(|&(start, _)| start <= now) else {
            self.elapsed = self.elapsed.max(now);
            return None;
        };
        self.elapsed = self.elapsed.max(start);
        let index = sure!(list.front());
        let at = sure!(arena.get_mut(index)).timer().at;
        if at > self.elapsed {
            self.set(arena, index, at);
            return None;
        }
        self.cancel(arena, index);
        Some(index)
    }

    /// The occupied bucket that starts first, and its start. On a tie the coarser one wins, since
    /// it may hold earlier timers than the finer one's neighbours.
    fn first_bucket(&self) -> Option<(Millis, List)> {
        let levels = self.levels.iter().enumerate().rev();
        let firsts = levels.filter_map(|(number, level)| {
            let bucket = level.occupied.trailing_zeros();
            let list = *level.buckets.get(bucket as usize)?;
            let shift = (number as u32).wrapping_mul(BITS);
            let above = self.elapsed.wrapping_shr(shift) & !((1 << BITS) - 1);
            Some(((above | u64::from(bucket)).wrapping_shl(shift), list))
        });
        firsts.min_by_key(|&(start, _)| start)
    }
}
