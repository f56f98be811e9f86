// SPDX-License-Identifier: GPL-2.0

//! An arena with a hash index.

use super::{
    list::{Link, NONE},
    pages::Pages,
    Heap, List, ListKind, NoMemory, Spare,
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

impl Handle {
    /// The index of the entry, for as long as it stays.
    #[inline]
    pub fn index(self) -> u32 {
        self.index
    }
}

/// The room for one entry, with `L` lanes, and for one hash bucket.
pub struct ArenaSlot<T, const L: usize = 3> {
    value: Option<T>,
    generation: u32,
    /// The entry's key; or, while the slot is free, the next free one.
    key: u32,
    bucket: List,
    links: [Link; L],
}

impl<T, const L: usize> Default for ArenaSlot<T, L> {
    fn default() -> Self {
        Self {
            value: None,
            generation: 0,
            key: NONE,
            bucket: List::EMPTY,
            links: [Link::UNLINKED; L],
        }
    }
}

/// Entries in pages of `N` slots, found by index, by [`Handle`] or by hash.
/// Finding one is quickest if `N` is a power of two. Without timers, two lanes are enough.
///
/// The index is a linear hash table with a bucket in every slot. Each new page splits as many
/// buckets as it brings, so there is never a pause to rehash.
pub struct Arena<T, H: Heap, const N: usize, const L: usize = 3> {
    slots: Pages<ArenaSlot<T, L>, H, N>,
    free: u32,
    len: u32,
    generation: u32,
    /// The smallest run of low bits that covers every bucket number.
    mask: u32,
}

impl<T, H: Heap, const N: usize, const L: usize> Default for Arena<T, H, N, L> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T, H: Heap, const N: usize, const L: usize> Arena<T, H, N, L> {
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
            false => self.grow_from(heap),
        }
    }

    #[cold]
    fn grow_from(&mut self, heap: &H) -> Result<(), NoMemory> {
        self.grow(Spare::after(heap, self.capacity())?)
    }

    /// Adds `N` slots.
    #[cold]
    pub fn grow(&mut self, spare: Spare<ArenaSlot<T, L>, H, N>) -> Result<(), NoMemory> {
        let old = self.capacity();
        let page = self.slots.grow(spare)?;
        let last = old.saturating_add(const { N as u32 - 1 });
        for (slot, index) in page.iter_mut().rev().zip((0..=last).rev()) {
            slot.key = core::mem::replace(&mut self.free, index);
        }
        self.mask = u32::MAX.checked_shr(last.leading_zeros()).unwrap_or(0);
        for bucket in (old..=last).filter(|_| old != 0) {
            self.split(bucket);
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
        self.insert_with(value, |value| value).map(Handle::index)
    }

    /// Builds an entry from `part` right in its slot; or gives `part` back if there is no room.
    #[inline(always)]
    pub fn insert_with<P>(&mut self, part: P, build: impl FnOnce(P) -> T) -> Result<Handle, P> {
        let index = self.free;
        let Some(slot) = self.slots.get_mut(index) else {
            return Err(part);
        };
        // A free slot holds nothing, so there is nothing to drop.
        core::mem::forget(slot.value.replace(build(part)));
        let generation = self.generation.wrapping_add(1).max(1);
        (self.generation, slot.generation) = (generation, generation);
        self.free = slot.key;
        self.len = self.len.wrapping_add(1);
        Ok(Handle { index, generation })
    }

    /// Takes an entry out. It must have left the caller's lists.
    #[inline(always)]
    pub fn remove(&mut self, index: u32) -> Option<T> {
        self.clear_key(index);
        let slot = self.slots.get_mut(index)?;
        slot.value.as_ref()?;
        slot.generation = 0;
        slot.key = core::mem::replace(&mut self.free, index);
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

    /// The entry that `handle` names, if it is still there.
    #[inline(always)]
    pub fn resolve(&self, handle: Handle) -> Option<&T> {
        let slot = self.slots.get(handle.index)?;
        (slot.value.as_ref()).filter(|_| slot.generation == handle.generation)
    }

    /// The entry that `handle` names, if it is still there.
    #[inline(always)]
    pub fn resolve_mut(&mut self, handle: Handle) -> Option<&mut T> {
        let slot = self.slots.get_mut(handle.index)?;
        (slot.value.as_mut()).filter(|_| slot.generation == handle.generation)
    }

    /// The index of the entry that `handle` names, if it is still there.
    #[inline]
    pub fn index(&self, handle: Handle) -> Option<u32> {
        self.resolve(handle).map(|_| handle.index)
    }

    /// Lets [`Self::find`] find the entry under `key`, unless it has a key already.
    #[inline(always)]
    pub fn set_key(&mut self, index: u32, key: u32) -> Option<()> {
        let slot = self.slots.get_mut(index)?;
        let link = slot.links.first_mut().filter(|link| !link.is_linked())?;
        (slot.key, *link) = (key, Link::ALONE);
        // Most chains have one entry, which is then linked already.
        match self.bucket_mut(key)? {
            bucket if bucket.is_empty() => *bucket = List::of(index),
            &mut bucket => self.lengthen_chain(bucket, key, index)?,
        }
        Some(())
    }

    #[inline(never)]
    fn lengthen_chain(&mut self, mut chain: List, key: u32, index: u32) -> Option<()> {
        self.push_back(&mut chain, ListKind::Chain, index);
        *self.bucket_mut(key)? = chain;
        Some(())
    }

    /// Takes the entry out of the index.
    #[inline(always)]
    pub fn clear_key(&mut self, index: u32) -> Option<()> {
        let slot = self.slots.get_mut(index)?;
        let link = slot.links.first_mut().filter(|link| link.is_linked())?;
        let (link, key) = (core::mem::replace(link, Link::UNLINKED), slot.key);
        match self.bucket_mut(key)? {
            &mut bucket if bucket.has_several() => self.shorten_chain(bucket, key, index, link)?,
            bucket => *bucket = List::EMPTY,
        }
        Some(())
    }

    #[inline(never)]
    fn shorten_chain(&mut self, mut chain: List, key: u32, index: u32, link: Link) -> Option<()> {
        self.close_gap(&mut chain, ListKind::Chain, index, link);
        *self.bucket_mut(key)? = chain;
        Some(())
    }

    /// The entries that may have `key`, oldest first.
    #[inline(always)]
    pub fn candidates(&self, key: u32) -> impl Iterator<Item = (u32, &T)> {
        let bucket = self.slots.get(self.bucket_of(key));
        self.entries(
            bucket.map_or(List::EMPTY, |slot| slot.bucket),
            ListKind::Chain,
        )
    }

    /// The index of the oldest entry under `key` that `matches`.
    #[inline(always)]
    pub fn find(&self, key: u32, mut matches: impl FnMut(&T) -> bool) -> Option<u32> {
        let mut index = self.slots.get(self.bucket_of(key))?.bucket.front()?;
        loop {
            let slot = self.slots.get(index)?;
            if slot.key == key && matches(slot.value.as_ref()?) {
                return Some(index);
            }
            index = Some(slot.links.first()?.next).filter(|&next| next != NONE)?;
        }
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

    /// Fills a new bucket from the one that has had its entries: its number less the top bit.
    fn split(&mut self, new: u32) -> Option<()> {
        let old = new ^ 0x8000_0000u32.wrapping_shr(new.leading_zeros());
        let mut index = self.slots.get(old)?.bucket.front()?;
        let mask = u32::MAX.wrapping_shr(new.leading_zeros());
        let [mut kept, mut moved] = [List::EMPTY; 2];
        while index != NONE {
            let slot = self.slots.get_mut(index)?;
            let list = if slot.key & mask == new {
                &mut moved
            } else {
                &mut kept
            };
            let previous = list.extend(index);
            let link = Link {
                previous,
                next: NONE,
            };
            let next = core::mem::replace(slot.links.first_mut()?, link).next;
            if previous != NONE {
                self.link_mut(previous, ListKind::Chain)?.next = index;
            }
            index = next;
        }
        if !moved.is_empty() {
            self.slots.get_mut(old)?.bucket = kept;
            self.slots.get_mut(new)?.bucket = moved;
        }
        Some(())
    }

    #[inline(always)]
    pub(super) fn link_mut(&mut self, index: u32, lane: ListKind) -> Option<&mut Link> {
        self.slots.get_mut(index)?.links.get_mut(lane as usize)
    }

    #[inline(always)]
    pub(super) fn linked(&self, index: u32, lane: ListKind) -> Option<(&T, &Link)> {
        let slot = self.slots.get(index)?;
        Some((slot.value.as_ref()?, slot.links.get(lane as usize)?))
    }
}
