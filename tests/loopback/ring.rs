// SPDX-License-Identifier: GPL-2.0

//! A queue of fixed size, which never allocates after it is made.

use kernel::{alloc::VVec, prelude::*};

pub(crate) struct Ring<T> {
    slots: VVec<Option<T>>,
    head: usize,
    len: usize,
}

/// Makes `count` empty slots. `kmalloc` would round their size up to a power of two, and so charge a
/// MAD layer more for two small CQs than for a large one.
pub(crate) fn slots<T>(count: usize) -> Result<VVec<Option<T>>> {
    let mut slots = VVec::with_capacity(count, GFP_KERNEL)?;
    for _ in 0..count {
        slots.push(None, GFP_KERNEL)?;
    }
    Ok(slots)
}

impl<T> Ring<T> {
    pub(crate) fn new(capacity: usize) -> Result<Self> {
        Ok(Self {
            slots: slots(capacity)?,
            head: 0,
            len: 0,
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    fn wrap(&self, index: usize) -> usize {
        index.checked_sub(self.slots.len()).unwrap_or(index)
    }

    /// Returns false, and drops `item`, if the ring is full.
    pub(crate) fn push(&mut self, item: T) -> bool {
        let tail = self.wrap(self.head + self.len);
        let Some(slot @ None) = self.slots.get_mut(tail) else {
            return false;
        };
        *slot = Some(item);
        self.len += 1;
        true
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        let item = self.slots.get_mut(self.head)?.take()?;
        self.head = self.wrap(self.head + 1);
        self.len -= 1;
        Some(item)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len).filter_map(|n| self.slots[self.wrap(self.head + n)].as_ref())
    }

    pub(crate) fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        for _ in 0..self.len {
            if let Some(item) = self.pop().filter(&keep) {
                self.push(item);
            }
        }
    }
}
