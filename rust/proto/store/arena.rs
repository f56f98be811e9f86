// SPDX-License-Identifier: GPL-2.0

//! An arena with a hash index.

use super::{
    list::Link,
    pages::{first_entry, locate, Pages, BUCKETS},
    Heap, List, ListKind, NoMemory, Spare,
};
use crate::{invariant::Tally, sure};

/// How many pages one call of [`Arena::shrink`] looks at.
const SHRINK_BATCH: usize = 8;

/// Names an entry. Unlike its index, a handle does not go on to name the slot's next entry.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Handle {
    index: u32,
    /// Never 0 for an entry, so the default handle names none.
    generation: u32,
}

impl From<Handle> for u64 {
    #[inline]
    fn from(handle: Handle) -> u64 {
        (u64::from(handle.generation) << 32) | u64::from(handle.index)
    }
}

impl From<u64> for Handle {
    #[inline]
    fn from(bits: u64) -> Self {
        Self {
            index: bits as u32,
            generation: (bits >> 32) as u32,
        }
    }
}

impl Handle {
    /// The index of the entry, for as long as it stays.
    #[inline]
    pub fn index(self) -> u32 {
        self.index
    }
}

/// The room for one entry.
pub struct ArenaSlot<T> {
    pub(super) value: Option<T>,
    generation: u32,
    key: u32,
    pub(super) links: [Link; ListKind::COUNT],
}

impl<T> Default for ArenaSlot<T> {
    fn default() -> Self {
        Self {
            value: None,
            generation: 0,
            key: 0,
            links: [Link::UNLINKED; ListKind::COUNT],
        }
    }
}

/// Entries in pages of `N` slots, found by index, by [`Handle`] or by key.
///
/// The index is a linear hash table. It grows with the pages, a few buckets at a time, so there is
/// never a pause to rehash. A bucket holds each key once, so many entries with one key slow down no
/// other key.
pub struct Arena<T, H: Heap, const N: usize> {
    pub(super) pages: Pages<ArenaSlot<T>, H, N>,
    len: u32,
    generation: u32,
    /// The shelves that [`Self::shrink`] has yet to look at.
    unswept: u32,
}

impl<T, H: Heap, const N: usize> Default for Arena<T, H, N> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T, H: Heap, const N: usize> Arena<T, H, N> {
    /// Makes an arena without room.
    pub const fn new() -> Self {
        Self {
            pages: Pages::new(),
            len: 0,
            generation: 0,
            unswept: 0,
        }
    }

    /// The number of entries.
    #[inline]
    pub fn len(&self) -> u32 {
        self.len
    }

    /// Whether there is no entry.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many entries there is room for.
    #[inline]
    pub fn capacity(&self) -> u32 {
        self.pages.capacity
    }

    /// One more than the largest index.
    pub fn slots(&self) -> u32 {
        first_entry::<N>(self.pages.shelves)
    }

    /// Whether [`Self::insert`] would succeed.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.pages.has_room()
    }

    /// Makes sure of room for one more entry.
    pub fn reserve(&mut self, heap: &H) -> Result<(), NoMemory> {
        match self.has_room() {
            true => Ok(()),
            false => self.grow(Spare::after(heap, self.capacity())?),
        }
    }

    /// Adds `N` slots.
    pub fn grow(&mut self, spare: Spare<ArenaSlot<T>, H, N>) -> Result<(), NoMemory> {
        let old_buckets = self.buckets();
        self.pages.add(spare)?;
        if old_buckets != 0 {
            (old_buckets..self.buckets()).for_each(|bucket| self.split(bucket));
        }
        Ok(())
    }

    /// Frees the page of slot `index` if it is empty, and as much room again is left.
    pub fn trim(&mut self, index: u32) {
        let keep = self.len.saturating_add(N as u32);
        self.free_page(locate::<N>(index).0, keep);
    }

    /// Frees some empty pages, but keeps a capacity of `keep`. Tells whether to call it again.
    pub fn shrink(&mut self, keep: u32) -> bool {
        if self.unswept == 0 {
            self.unswept = self.pages.shelves;
        }
        for shelf in (0..self.unswept).rev().take(SHRINK_BATCH) {
            self.free_page(shelf, keep);
            self.unswept = shelf;
        }
        self.unswept != 0
    }

    /// Gives up the pages of an empty arena, to be freed when the caller likes.
    pub fn take_pages(&mut self) -> Option<Self> {
        let generation = self.generation;
        let empty = || Self {
            generation,
            ..Self::new()
        };
        self.is_empty().then(|| core::mem::replace(self, empty()))
    }

    /// Stores `value`, and gives its index; or gives it back if there is no room.
    #[inline]
    pub fn insert(&mut self, value: T) -> Result<u32, T> {
        let Some((index, slot)) = self.pages.occupy() else {
            return Err(value);
        };
        self.generation = self.generation.wrapping_add(1).max(1);
        (slot.value, slot.generation) = (Some(value), self.generation);
        self.len.raise(1);
        Ok(index)
    }

    /// Takes an entry out. It must have left the caller's lists.
    #[inline]
    pub fn remove(&mut self, index: u32) -> Option<T> {
        let slot = self.pages.get_mut(index)?;
        let (value, [_, twins, ..]) = (slot.value.take()?, slot.links);
        if twins.is_linked() {
            self.clear_key(index);
        }
        self.pages.release(index);
        self.len.lower(1);
        Some(value)
    }

    /// The entry at `index`.
    #[inline]
    pub fn get(&self, index: u32) -> Option<&T> {
        self.pages.get(index)?.value.as_ref()
    }

    /// The entry at `index`.
    #[inline]
    pub fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        self.pages.get_mut(index)?.value.as_mut()
    }

    /// The handle of the entry at `index`.
    #[inline]
    pub fn handle(&self, index: u32) -> Handle {
        let generation = sure!(self.pages.get(index)).generation;
        Handle { index, generation }
    }

    /// The entry that `handle` names, if it is still there.
    #[inline]
    pub fn resolve(&self, handle: Handle) -> Option<&T> {
        let slot = self.pages.get(handle.index)?;
        (slot.value.as_ref()).filter(|_| slot.generation == handle.generation)
    }

    /// The entry that `handle` names, if it is still there.
    #[inline]
    pub fn resolve_mut(&mut self, handle: Handle) -> Option<&mut T> {
        let slot = self.pages.get_mut(handle.index)?;
        (slot.value.as_mut()).filter(|_| slot.generation == handle.generation)
    }

    /// The index of the entry that `handle` names, if it is still there.
    #[inline]
    pub fn index(&self, handle: Handle) -> Option<u32> {
        self.resolve(handle).map(|_| handle.index)
    }

    /// Lets [`Self::find`] find the entry under `key`, unless it has a key already.
    pub fn set_key(&mut self, index: u32, key: u32) {
        if sure!(self.link_mut(index, ListKind::Twins)).is_linked() {
            return;
        }
        sure!(self.pages.get_mut(index)).key = key;
        let mut twins = self.twins(key);
        if twins.is_empty() {
            self.edit_bucket(key, |arena, chain| {
                arena.push_back(chain, ListKind::Chain, index)
            });
        }
        self.push_back(&mut twins, ListKind::Twins, index);
    }

    /// Takes the entry out of the index, if it is there.
    pub fn clear_key(&mut self, index: u32) {
        let slot = sure!(self.pages.get(index));
        let (key, [chain, twins, ..]) = (slot.key, slot.links);
        if !twins.is_linked() {
            return;
        }
        let mut twins = List(index);
        self.unlink(&mut twins, ListKind::Twins, index);
        if chain.is_linked() {
            self.edit_bucket(key, |arena, chain| {
                arena.unlink(chain, ListKind::Chain, index);
                if let Some(heir) = twins.front() {
                    arena.push_back(chain, ListKind::Chain, heir);
                }
            });
        }
    }

    /// The entries that have `key`, oldest first.
    #[inline]
    pub fn candidates(&self, key: u32) -> impl Iterator<Item = (u32, &T)> {
        self.entries(self.twins(key), ListKind::Twins)
    }

    /// The next entry that has the key of the one at `index`.
    pub fn next_twin(&self, index: u32) -> Option<u32> {
        let [_, twins, ..] = sure!(self.pages.get(index)).links;
        // The list is circular, and only its oldest entry is in a bucket.
        let [chain, ..] = sure!(self.pages.get(twins.next)).links;
        (!chain.is_linked()).then_some(twins.next)
    }

    /// The index of the oldest entry under `key` that `matches`.
    #[inline]
    pub fn find(&self, key: u32, mut matches: impl FnMut(&T) -> bool) -> Option<u32> {
        let found = self.candidates(key).find(|(_, value)| matches(value));
        found.map(|(index, _)| index)
    }

    /// The list of the entries that have `key`.
    #[inline]
    fn twins(&self, key: u32) -> List {
        if self.buckets() == 0 {
            return List::EMPTY;
        }
        let chain = sure!(self.pages.bucket(self.bucket_of(key)));
        let mut cursor = chain.front();
        while let Some(index) = cursor {
            let slot = sure!(self.pages.get(index));
            if slot.key == key {
                return List(index);
            }
            let [link, ..] = slot.links;
            cursor = Some(link.next).filter(|&next| next != chain.0);
        }
        List::EMPTY
    }

    #[inline]
    fn buckets(&self) -> u32 {
        self.pages.shelves.wrapping_mul(BUCKETS)
    }

    /// As many low bits of the key as number a bucket that exists.
    #[inline]
    fn bucket_of(&self, key: u32) -> u32 {
        let mask = u32::MAX.checked_shr(self.buckets().leading_zeros());
        match mask.map(|mask| (key & mask, key & (mask >> 1))) {
            Some((long, _)) if long < self.buckets() => long,
            Some((_, short)) => short,
            None => 0,
        }
    }

    /// Fills a new bucket from the one that has had its entries: its number less the top bit.
    fn split(&mut self, new: u32) {
        let old = new ^ 1u32.wrapping_shl(sure!(new.checked_ilog2()));
        let mut chain = sure!(self.pages.bucket(old));
        self.pages.set_bucket(old, List::EMPTY);
        while let Some(index) = self.pop_front(&mut chain, ListKind::Chain) {
            let key = sure!(self.pages.get(index)).key;
            self.edit_bucket(key, |arena, chain| {
                arena.push_back(chain, ListKind::Chain, index)
            });
        }
    }

    fn free_page(&mut self, shelf: u32, keep: u32) {
        let is_surplus = self.capacity() >= keep.saturating_add(N as u32);
        if is_surplus && self.pages.is_unused(shelf) {
            self.pages.free(shelf);
        }
    }

    #[inline]
    fn edit_bucket(&mut self, key: u32, edit: impl FnOnce(&mut Self, &mut List)) {
        let bucket = self.bucket_of(key);
        let mut chain = sure!(self.pages.bucket(bucket));
        edit(self, &mut chain);
        self.pages.set_bucket(bucket, chain);
    }
}
