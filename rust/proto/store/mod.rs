// SPDX-License-Identifier: GPL-2.0

//! Containers that neither scan nor allocate while in use.
//!
//! Entries live in a paged arena and refer to each other by index. Pages are allocated beforehand,
//! so the containers work under a spinlock.

mod arena;
mod list;
mod pages;
mod wheel;

pub use arena::{Arena, ArenaSlot, Handle};
pub use list::{List, ListKind};
pub use pages::Spare;
pub use wheel::{Timed, Timer, Wheel};

use core::ops::DerefMut;

/// A source of memory.
pub trait Heap {
    /// An owning pointer.
    type Box<T>: DerefMut<Target = T>;

    /// Allocates a default value.
    fn value<T: Default>(&self) -> Result<Self::Box<T>, NoMemory>;

    /// Allocates an array of default values.
    fn array<T: Default, const N: usize>(&self) -> Result<Self::Box<[T; N]>, NoMemory>;
}

/// The heap is exhausted, or the container is at its largest.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct NoMemory;

/// Hashes two words. With a secret `seed`, a peer cannot choose keys that collide.
#[inline]
pub fn hash(seed: u64, a: u64, b: u64) -> u32 {
    let fold = |x: u64, y: u64| {
        let product = u128::from(x).wrapping_mul(y.into());
        product as u64 ^ (product >> 64) as u64
    };
    let mixed = fold(a ^ seed, b ^ seed.rotate_left(29) ^ 0x9e37_79b9_7f4a_7c15);
    fold(mixed, 0xd6e8_feb8_6659_fd93) as u32
}
