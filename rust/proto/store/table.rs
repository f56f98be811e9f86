// SPDX-License-Identifier: GPL-2.0

//! An arena with a hash index.

use super::{
    list::{Link, NONE},
    pages::Pages,
    Heap, Lane, List, NoMemory, Spare,
};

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

/// The room for one entry and for one hash bucket.
pub struct Slot<T> {
    value: Option<T>,
    generation: u32,
    key: u32,
    bucket: List,
    /// The next free slot, while this one is free.
    next_free: u32,
    links: [Link; 3],
}

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self {
            value: None,
            generation: 0,
            key: 0,
            bucket: List::EMPTY,
            next_free: NONE,
            links: [Link::UNLINKED; 3],
        }
    }
}

/// Entries in pages of `N` slots, found by index, by [`Handle`] or by hash.
///
/// The index is a linear hash table with a bucket in every slot. Each new page splits as many
/// buckets as it brings, so there is never a pause to rehash.
pub struct Table<T, H: Heap, const N: usize> {
    slots: Pages<Slot<T>, H, N>,
    free: u32,
    len: u32,
    generation: u32,
    /// The smallest run of low bits that covers every bucket number.
    mask: u32,
}

impl<T, H: Heap, const N: usize> Default for Table<T, H, N> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T, H: Heap, const N: usize> Table<T, H, N> {
    /// Makes a table without room.
    pub const fn new() -> Self {
        Self {
            slots: Pages::new(),
            free: NONE,
            len: 0,
            generation: 0,
            mask: 0,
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

    /// The number of slots. Every index is below it.
    #[inline]
    pub fn capacity(&self) -> u32 {
        self.slots.len()
    }

    /// Whether [`Self::insert`] would succeed.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.free != NONE
    }

    /// Makes sure of room for one more entry.
    #[inline]
    pub fn reserve(&mut self, heap: &H) -> Result<(), NoMemory> {
        match self.has_room() {
            true => Ok(()),
            false => self.grow(Spare::new(heap)?),
        }
    }

    /// Adds `N` slots.
    #[cold]
    pub fn grow(&mut self, spare: Spare<Slot<T>, H, N>) -> Result<(), NoMemory> {
        let old = self.capacity();
        self.slots.grow(spare)?;
        let last = self.capacity().saturating_sub(1);
        self.mask = u32::MAX.checked_shr(last.leading_zeros()).unwrap_or(0);
        for index in (old..=last).rev() {
            if let Some(slot) = self.slots.get_mut(index) {
                slot.next_free = core::mem::replace(&mut self.free, index);
            }
        }
        for bucket in (old..=last).filter(|_| old != 0) {
            // Its entries have so far been in the bucket with the same number less the top bit.
            self.rehash(bucket ^ (0x8000_0000u32.wrapping_shr(bucket.leading_zeros())));
        }
        Ok(())
    }

    /// Gives up the pages of an empty table, to be freed when the caller likes.
    pub fn take_pages(&mut self) -> Option<Self> {
        let empty = Self {
            generation: self.generation,
            ..Self::new()
        };
        self.is_empty().then(|| core::mem::replace(self, empty))
    }

    /// Stores `value`, and gives its index; or gives it back if there is no room.
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Result<u32, T> {
        let index = self.free;
        let Some(slot) = self.slots.get_mut(index) else {
            return Err(value);
        };
        self.free = slot.next_free;
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.len = self.len.wrapping_add(1);
        slot.generation = self.generation;
        // A free slot holds nothing, so there is nothing to drop.
        core::mem::forget(slot.value.replace(value));
        Ok(index)
    }

    /// Takes an entry out. It must have left the caller's lists.
    #[inline(always)]
    pub fn remove(&mut self, index: u32) -> Option<T> {
        self.clear_key(index);
        let slot = self.slots.get_mut(index)?;
        slot.value.as_ref()?;
        slot.generation = 0;
        slot.next_free = core::mem::replace(&mut self.free, index);
        self.len = self.len.wrapping_sub(1);
        slot.value.take()
    }

    /// The entry at `index`.
    #[inline(always)]
    pub fn get(&self, index: u32) -> Option<&T> {
        self.slots.get(index)?.value.as_ref()
    }

    /// The entry at `index`.
    #[inline(always)]
    pub fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        self.slots.get_mut(index)?.value.as_mut()
    }

    /// The handle of the entry at `index`.
    #[inline]
    pub fn handle(&self, index: u32) -> Handle {
        let generation = self.slots.get(index).map_or(0, |slot| slot.generation);
        Handle { index, generation }
    }

    /// The index of the entry that `handle` names, if it is still there.
    #[inline]
    pub fn index(&self, handle: Handle) -> Option<u32> {
        (handle.generation != 0 && self.handle(handle.index) == handle).then_some(handle.index)
    }

    /// Lets [`Self::find`] find the entry under `key`, unless it has a key already.
    #[inline]
    pub fn set_key(&mut self, index: u32, key: u32) {
        match self.slots.get_mut(index) {
            Some(slot) if !slot.has_key() => {
                let [chain, ..] = &mut slot.links;
                (slot.key, *chain) = (key, Link::alone(index));
            }
            _ => return,
        }
        // Most chains have one entry, which is then linked already.
        match self.bucket_mut(key) {
            Some(bucket) if bucket.is_empty() => *bucket = List::of(index),
            Some(&mut mut bucket) => self.push_back(&mut bucket, Lane::Chain, index),
            None => {}
        }
    }

    /// Takes the entry out of the index.
    #[inline]
    pub fn clear_key(&mut self, index: u32) {
        if let Some(slot) = self.slots.get(index).filter(|slot| slot.has_key()) {
            self.unchain(index, slot.key);
        }
    }

    fn unchain(&mut self, index: u32, key: u32) -> Option<()> {
        let rest = self.detach(Lane::Chain, index)?;
        self.bucket_mut(key)?.forget(index, rest);
        Some(())
    }

    /// The entries that may have `key`, oldest first.
    #[inline]
    pub fn candidates(&self, key: u32) -> impl Iterator<Item = (u32, &T)> {
        let bucket = self.slots.get(self.bucket_of(key));
        self.entries(bucket.map_or(List::EMPTY, |slot| slot.bucket), Lane::Chain)
    }

    /// The index of the oldest entry under `key` that `matches`.
    #[inline]
    pub fn find(&self, key: u32, mut matches: impl FnMut(&T) -> bool) -> Option<u32> {
        let found = self.candidates(key).find(|(_, value)| matches(value));
        found.map(|(index, _)| index)
    }

    #[inline(always)]
    fn bucket_of(&self, key: u32) -> u32 {
        match key & self.mask {
            bucket if bucket < self.capacity() => bucket,
            bucket => bucket & (self.mask >> 1),
        }
    }

    #[inline(always)]
    fn bucket_mut(&mut self, key: u32) -> Option<&mut List> {
        Some(&mut self.slots.get_mut(self.bucket_of(key))?.bucket)
    }

    /// Moves the entries of `bucket` to where they belong now.
    fn rehash(&mut self, bucket: u32) {
        let Some(slot) = self.slots.get_mut(bucket) else {
            return;
        };
        let mut chain = core::mem::take(&mut slot.bucket);
        while let Some(index) = self.pop_front(&mut chain, Lane::Chain) {
            if let Some(key) = self.slots.get(index).map(|slot| slot.key) {
                self.set_key(index, key);
            }
        }
    }

    #[inline(always)]
    pub(super) fn link_mut(&mut self, index: u32, lane: Lane) -> Option<&mut Link> {
        self.slots.get_mut(index)?.links.get_mut(lane as usize)
    }

    #[inline(always)]
    pub(super) fn linked(&self, index: u32, lane: Lane) -> Option<(&T, &Link)> {
        let slot = self.slots.get(index)?;
        Some((slot.value.as_ref()?, slot.links.get(lane as usize)?))
    }
}

impl<T> Slot<T> {
    #[inline(always)]
    fn has_key(&self) -> bool {
        let [chain, ..] = self.links;
        chain.next != NONE
    }
}
