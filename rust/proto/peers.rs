// SPDX-License-Identifier: GPL-2.0

//! Who sends the most, in a table of fixed size.
//!
//! A sender and class map to one set of four entries. A newcomer replaces the lightest of them and
//! makes the others lighter, so a flood stays in the table and one that has ended fades out.
//!
//! One thread counts and any may read, without a lock. The atomics order nothing: at worst a reader
//! mixes two senders in an entry that is just being replaced.

use crate::{
    address::Peer,
    store::{Heap, NoMemory},
};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

const SET_BITS: u32 = 6;
const SETS: usize = 1 << SET_BITS;
const WAYS: usize = 4;
/// The number of entries.
pub const CAPACITY: usize = SETS * WAYS;

/// Set in the key of a sender that is known by its GID.
const GLOBAL: u64 = 1 << 63;

#[derive(Default)]
struct Talker {
    /// The digest of the address, above the class.
    key: AtomicU64,
    packets: AtomicU64,
    gid: [AtomicU64; 2],
}

/// The table. Each of its two arrays is a power of two in size, which wastes no memory.
pub struct Peers<H: Heap> {
    entries: H::Box<[[Talker; WAYS]; SETS]>,
    /// For each entry, the packets that no longer add to its weight.
    faded: H::Box<[[AtomicU64; WAYS]; SETS]>,
}

impl<H: Heap> Peers<H> {
    /// Makes an empty table.
    pub fn new(heap: &H) -> Result<Self, NoMemory> {
        Ok(Self {
            entries: heap.array()?,
            faded: heap.array()?,
        })
    }

    /// Counts a packet.
    #[inline]
    pub fn count(&self, peer: Peer, class: u8) {
        let key = u64::from(class)
            | match peer {
                Peer::Local(lid) => u64::from(lid) << 8,
                Peer::Global(_) => {
                    let digest = peer.digest();
                    ((digest ^ (digest >> 32)) << 8) | GLOBAL
                }
            };
        let index = key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SET_BITS);
        let Some((set, faded)) =
            (self.entries.get(index as usize)).zip(self.faded.get(index as usize))
        else {
            return;
        };
        match set.iter().find(|entry| entry.key.load(Relaxed) == key) {
            Some(Talker { packets, .. }) => {
                packets.store(packets.load(Relaxed).wrapping_add(1), Relaxed)
            }
            None => match peer {
                Peer::Local(_) => admit(set, faded, key, 0),
                Peer::Global(gid) => admit(set, faded, key, u128::from_ne_bytes(gid)),
            },
        }
    }

    /// The sender and class at `index`, and its packets since it entered the table.
    pub fn get(&self, index: usize) -> Option<(Peer, u8, u64)> {
        let entry = self.entries.as_flattened().get(index)?;
        let (key, packets) = (entry.key.load(Relaxed), entry.packets.load(Relaxed));
        let [low, high] = entry.gid.each_ref().map(|half| half.load(Relaxed));
        let peer = match key & GLOBAL {
            0 => Peer::Local((key >> 8) as u32),
            _ => Peer::Global(((u128::from(high) << 64) | u128::from(low)).to_ne_bytes()),
        };
        (packets != 0).then_some((peer, key as u8, packets))
    }
}

#[cold]
fn admit(set: &[Talker; WAYS], faded: &[AtomicU64; WAYS], key: u64, gid: u128) {
    let weight = |(entry, faded): &(&Talker, &AtomicU64)| {
        (entry.packets.load(Relaxed)).saturating_sub(faded.load(Relaxed))
    };
    let Some((lightest, its_faded)) = set.iter().zip(faded).min_by_key(weight) else {
        return;
    };
    for way @ (_, faded) in set.iter().zip(faded) {
        faded.store(
            faded.load(Relaxed).saturating_add(weight(&way) / 16),
            Relaxed,
        );
    }
    let [low, high] = &lightest.gid;
    low.store(gid as u64, Relaxed);
    high.store((gid >> 64) as u64, Relaxed);
    lightest.packets.store(1, Relaxed);
    its_faded.store(0, Relaxed);
    lightest.key.store(key, Relaxed);
}
