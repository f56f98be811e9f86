// SPDX-License-Identifier: GPL-2.0

//! What has gone wrong on a QP, for an administrator who comes later.
//!
//! A repeat is counted in the entry that it repeats. When the journal is full, the kind of entry
//! that takes the most room loses its oldest, so a flood pushes out only itself.

use crate::{
    ctl::{self, Subject},
    invariant::Tally,
    store::{hash, Heap, NoMemory},
    sure,
};
use core::cmp::Reverse;
use zerocopy::IntoBytes;

/// How many entries a journal holds.
pub const CAPACITY: usize = 256;
/// So many entries fill a page of memory.
const PAGE: usize = 20;
const PAGES: usize = CAPACITY.div_ceil(PAGE);
/// After this many nanoseconds without one, a repeat starts a new entry.
const FOLD_TIME: u64 = 60_000_000_000;

/// Whom an agent serves.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Program {
    /// A process, or 0 for a module.
    pub pid: u32,
    /// Its name, padded with zeros. Empty if it is not known.
    pub name: [u8; 16],
}

/// Something that has happened. It holds no payload, and so no key.
#[derive(Clone, Copy, Default)]
pub struct Fact {
    /// What happened, such as `timeout`.
    pub event: &'static str,
    /// Why, or nothing.
    pub reason: &'static str,
    /// The peer and the MAD.
    pub subject: Subject,
    /// The program that it happened to.
    pub program: Program,
    /// For a change of the port, its LID and the SM's. For an abort, the RMPP status. For a failed
    /// send, the completion status and the device's own code. For a subscription, the trap.
    pub values: [u32; 2],
}

impl Fact {
    /// A fact with no details yet.
    pub fn new(event: &'static str, reason: &'static str) -> Self {
        Self {
            event,
            reason,
            ..Self::default()
        }
    }

    fn is_same(&self, other: &Self) -> bool {
        (self.event, self.reason, self.program, self.values)
            == (other.event, other.reason, other.program, other.values)
            && self.subject.as_bytes() == other.subject.as_bytes()
    }
}

#[derive(Default)]
struct JournalSlot {
    fact: Fact,
    first_ns: u64,
    last_ns: u64,
    count: u64,
}

/// What searches look at, apart from the entries so that it takes few cache lines.
#[derive(Clone, Copy, Default)]
struct Tag {
    /// When the entry last changed, counted from 1. A free one has 0.
    sequence: u64,
    hash: u32,
    group: u8,
}

/// The entries with one event, reason and name of a program.
#[derive(Clone, Copy, Default)]
struct Cause {
    /// A hash of those.
    kind: u32,
    size: u16,
}

/// The entries of one QP.
pub struct Journal<H: Heap> {
    pages: [Option<H::Box<[JournalSlot; PAGE]>>; PAGES],
    tags: H::Box<[Tag; CAPACITY]>,
    groups: H::Box<[Cause; CAPACITY]>,
    latest: usize,
    sequence: u64,
    seed: u64,
}

impl<H: Heap> Journal<H> {
    /// Allocates all that it will ever use. `seed` is a secret.
    pub fn new(heap: &H, seed: u64) -> Result<Self, NoMemory> {
        let mut pages = [const { None }; PAGES];
        for page in &mut pages {
            *page = Some(heap.array()?);
        }
        Ok(Self {
            pages,
            tags: heap.array()?,
            groups: heap.array()?,
            latest: 0,
            sequence: 0,
            seed,
        })
    }

    /// Notes a fact, at a time in nanoseconds since 1970.
    #[cold]
    pub fn note(&mut self, fact: &Fact, time_ns: u64) {
        let kind = [
            fact.event.as_bytes(),
            fact.reason.as_bytes(),
            &fact.program.name,
        ];
        let kind = kind.into_iter().fold(0, |all, bytes| self.mix(all, bytes));
        let details = [
            fact.subject.as_bytes(),
            fact.program.pid.as_bytes(),
            fact.values.as_bytes(),
        ];
        let hash = details
            .into_iter()
            .fold(kind, |all, bytes| self.mix(all, bytes));
        let repeats = |&at: &usize| {
            self.tags
                .get(at)
                .is_some_and(|tag| tag.sequence != 0 && tag.hash == hash)
                && self.entry(at).is_some_and(|entry| {
                    entry.fact.is_same(fact) && time_ns.abs_diff(entry.last_ns) < FOLD_TIME
                })
        };
        let known = [self.latest].into_iter().chain(0..CAPACITY).find(repeats);
        let place = known.and_then(|at| Some((at, self.tags.get(at)?.group)));
        let (at, group) = place.unwrap_or_else(|| self.make_room(kind));
        (self.latest, self.sequence) = (at, self.sequence.wrapping_add(1));
        if let Some(tag) = self.tags.get_mut(at) {
            *tag = Tag {
                sequence: self.sequence,
                hash,
                group,
            };
        }
        let page = self.pages.get_mut(at / PAGE).and_then(Option::as_mut);
        if let Some(entry) = page.and_then(|page| page.get_mut(at % PAGE)) {
            if known.is_none() {
                (entry.fact, entry.first_ns, entry.count) = (*fact, time_ns, 0);
            }
            (entry.last_ns, entry.count) = (time_ns, entry.count.saturating_add(1));
        }
    }

    /// The entry in one of the [`CAPACITY`] places, if there is one.
    pub fn get(&self, at: usize) -> Option<ctl::Entry> {
        let (tag, entry) = (self.tags.get(at)?, self.entry(at)?);
        (tag.sequence != 0).then(|| ctl::Entry {
            sequence: tag.sequence,
            first_ns: entry.first_ns,
            last_ns: entry.last_ns,
            count: entry.count,
            subject: entry.fact.subject,
            event: padded(entry.fact.event),
            reason: padded(entry.fact.reason),
            name: entry.fact.program.name,
            pid: entry.fact.program.pid,
            values: entry.fact.values,
            reserved: 0,
        })
    }

    fn entry(&self, at: usize) -> Option<&JournalSlot> {
        self.pages.get(at / PAGE)?.as_ref()?.get(at % PAGE)
    }

    fn mix(&self, start: u32, bytes: &[u8]) -> u32 {
        let words = bytes.chunks(8).map(|word| {
            word.iter()
                .fold(0, |all, &byte| (all << 8) | u64::from(byte))
        });
        (words.filter(|&word| word != 0)).fold(start, |all, word| hash(self.seed, word, all.into()))
    }

    /// Gives the place for a new entry of a kind, and counts it there.
    fn make_room(&mut self, kind: u32) -> (usize, u8) {
        let free = self.tags.iter().position(|tag| tag.sequence == 0);
        let at = free.unwrap_or_else(|| {
            let size = |tag: &Tag| sure!(self.groups.get(usize::from(tag.group))).size;
            let weakest = (self.tags.iter().enumerate())
                .max_by_key(|(_, tag)| (size(tag), Reverse(tag.sequence)));
            let (at, group) = sure!(weakest.map(|(at, tag)| (at, tag.group)));
            sure!(self.groups.get_mut(usize::from(group)), at)
                .size
                .lower(1);
            at
        });
        // There are as many groups as entries, so one is free.
        let own = self
            .groups
            .iter()
            .position(|group| group.size != 0 && group.kind == kind);
        let index = sure!(own.or_else(|| self.groups.iter().position(|group| group.size == 0)));
        let group = sure!(self.groups.get_mut(index));
        group.kind = kind;
        group.size.raise(1);
        (at, index as u8)
    }
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    core::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
}
