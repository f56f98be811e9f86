// SPDX-License-Identifier: GPL-2.0

//! How long requests take, by class and by whose time it is.

use crate::{
    ctl::{self, Subject, BUCKETS},
    store::{Heap, NoMemory},
    wire::{class, Header},
    Millis,
};

/// A time in microseconds, on a clock that wraps.
pub type Micros = u32;

/// The number of histograms, and of slow peers, that a QP keeps.
pub const HISTOGRAMS: usize = ctl::Latency::CLASSES.len() * STAGES;
/// See [`HISTOGRAMS`].
pub const SLOWEST: usize = 16;

const STAGES: usize = ctl::Latency::STAGES.len();
/// How long a slow response is remembered.
const SLOW_LIFE: Millis = 900_000;
/// How many requests to this node's servers are timed at once, and for how long at most.
const SERVED: usize = 16;
const SERVED_LIFE: Millis = 30_000;

/// Whose time it is, in the order of [`ctl::Latency::STAGES`].
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Stage {
    /// From a request's post until it goes to the device.
    Queue,
    /// From then until its response: the fabric, the peer and any retries.
    Wire,
    /// This node's driver and firmware, answering a request.
    Firmware,
    /// From a request's delivery to an agent of this node until that posts the response.
    Server,
}

/// The bucket of a duration. Each power of two is cut in four.
pub fn bucket(micros: Micros) -> usize {
    let shift = micros.checked_ilog2().unwrap_or(0).saturating_sub(2);
    let index = shift
        .wrapping_mul(4)
        .wrapping_add(micros.wrapping_shr(shift));
    (index as usize).min(BUCKETS - 1)
}

/// The least duration that lies beyond a bucket. The last bucket has those too.
pub fn bucket_end(bucket: usize) -> u64 {
    let next = (bucket as u64).saturating_add(1);
    match (next / 4).checked_sub(1) {
        None => next,
        Some(shift) => (4 | (next % 4)).wrapping_shl(shift as u32),
    }
}

/// The index in [`ctl::Latency::CLASSES`].
pub fn class_group(class: u8) -> usize {
    match class {
        class::SM | class::SM_DIRECTED => 0,
        class::SA => 1,
        class::PERFORMANCE => 2,
        class::CM => 3,
        _ => 4,
    }
}

#[derive(Default)]
struct Slow {
    record: ctl::Slow,
    until: Millis,
}

/// A request that an agent of this node has yet to answer.
#[derive(Clone, Copy, Default)]
struct Served {
    tid: u64,
    class: u8,
    since: Micros,
    until: Millis,
}

/// The histograms of one QP, and its slowest peers.
pub struct Latencies<H: Heap> {
    histograms: H::Box<[ctl::Latency; HISTOGRAMS]>,
    slowest: H::Box<[Slow; SLOWEST]>,
    /// No shorter wait enters `slowest` before that time.
    floor: (Micros, Millis),
    served: H::Box<[Served; SERVED]>,
}

impl<H: Heap> Latencies<H> {
    /// Allocates all that it will ever use.
    pub fn new(heap: &H) -> Result<Self, NoMemory> {
        Ok(Self {
            histograms: heap.array()?,
            slowest: heap.array()?,
            floor: (0, 0),
            served: heap.array()?,
        })
    }

    /// Counts a duration.
    #[inline]
    pub fn count(&mut self, class: u8, stage: Stage, micros: Micros) {
        let index = class_group(class)
            .wrapping_mul(STAGES)
            .wrapping_add(stage as usize);
        if let Some(histogram) = self.histograms.get_mut(index) {
            histogram.sum_us = histogram.sum_us.wrapping_add(micros.into());
            if let Some(count) = histogram.buckets.get_mut(bucket(micros)) {
                *count = count.wrapping_add(1);
            }
        }
    }

    /// Whether a response that took so long is one for [`Self::note_slow`].
    #[inline]
    pub fn is_slow(&self, micros: Micros, now: Millis) -> bool {
        micros > self.floor.0 || now >= self.floor.1
    }

    /// Keeps the longest recent wait for each of the slowest peers and classes.
    #[cold]
    pub fn note_slow(&mut self, record: &ctl::Slow, now: Millis) {
        let weight = |slow: &Slow| {
            if now < slow.until {
                slow.record.micros
            } else {
                0
            }
        };
        let is_same = |slow: &Slow| slow.record.subject.has_peer_and_class_of(&record.subject);
        let own = self.slowest.iter().position(is_same);
        let lightest = || {
            (0..)
                .zip(self.slowest.iter())
                .min_by_key(|(_, slow)| weight(slow))
        };
        let at = own.or_else(|| Some(lightest()?.0));
        if let Some(slow) = at.and_then(|at| self.slowest.get_mut(at)) {
            if record.micros > weight(slow) {
                *slow = Slow {
                    record: *record,
                    until: now.saturating_add(SLOW_LIFE),
                };
            } else if now < self.floor.1 {
                return;
            }
        }
        let least = self.slowest.iter().map(weight).min().unwrap_or(0);
        let ends = self
            .slowest
            .iter()
            .map(|slow| slow.until)
            .filter(|&until| now < until);
        self.floor = (least, ends.min().unwrap_or(0));
    }

    /// A request goes to an agent. It is timed, unless one that is still open has its place.
    #[inline]
    pub fn begin_serving(&mut self, header: &Header, clock: impl FnOnce() -> Micros, now: Millis) {
        let (tid, class) = (header.tid.get(), header.class);
        if let Some(slot) = self.slot(tid).filter(|slot| slot.until <= now) {
            *slot = Served {
                tid,
                class,
                since: clock(),
                until: now.saturating_add(SERVED_LIFE),
            };
        }
    }

    /// An agent posts a response.
    #[inline]
    pub fn end_serving(&mut self, header: &Header, clock: impl FnOnce() -> Micros) {
        let (tid, class) = (header.tid.get(), header.class);
        let is_its = |slot: &&mut Served| slot.until != 0 && (slot.tid, slot.class) == (tid, class);
        if let Some(slot) = self.slot(tid).filter(is_its) {
            slot.until = 0;
            let micros = clock().wrapping_sub(slot.since);
            self.count(class, Stage::Server, micros);
        }
    }

    #[inline]
    fn slot(&mut self, tid: u64) -> Option<&mut Served> {
        let mixed = tid.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        self.served.get_mut(mixed as usize % SERVED)
    }

    /// One of the [`HISTOGRAMS`].
    pub fn histogram(&self, index: usize) -> Option<ctl::Latency> {
        let (class, stage) = ((index / STAGES) as u32, (index % STAGES) as u32);
        (self.histograms.get(index)).map(|histogram| ctl::Latency {
            class,
            stage,
            ..*histogram
        })
    }

    /// The peer in one of the [`SLOWEST`] places, if there is one.
    pub fn slow(&self, index: usize, now: Millis) -> Option<ctl::Slow> {
        let slow = self.slowest.get(index)?;
        (now < slow.until).then_some(slow.record)
    }
}

impl Subject {
    fn has_peer_and_class_of(&self, other: &Self) -> bool {
        let key = |this: &Self| (this.peer.lid, this.peer.gid, this.mgmt_class, this.hops);
        key(self) == key(other) && self.path == other.path
    }
}
