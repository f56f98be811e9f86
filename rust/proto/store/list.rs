// SPDX-License-Identifier: GPL-2.0

//! Circular lists through the slots of a [`Table`].

use super::{Heap, Table};

/// The index of no slot.
pub(super) const NONE: u32 = u32::MAX;

/// A slot's neighbours in one list.
#[derive(Clone, Copy)]
pub(super) struct Link {
    pub(super) previous: u32,
    pub(super) next: u32,
}

impl Link {
    pub(super) const UNLINKED: Self = Self {
        previous: NONE,
        next: NONE,
    };

    /// The link of the only entry of a list.
    #[inline(always)]
    pub(super) fn alone(index: u32) -> Self {
        Self {
            previous: index,
            next: index,
        }
    }
}

/// Which of a slot's links a list runs through. A slot can be in one list of each lane.
#[derive(Clone, Copy)]
pub enum Lane {
    /// The table's own hash chains.
    Chain,
    /// A [`super::Wheel`].
    Timer,
    /// Any other use.
    Queue,
}

/// A first-in, first-out list of slots. Its owner keeps track of which list a slot is in.
#[derive(Clone, Copy)]
pub struct List {
    head: u32,
}

impl Default for List {
    #[inline]
    fn default() -> Self {
        Self::EMPTY
    }
}

impl List {
    /// The list without entries.
    pub const EMPTY: Self = Self { head: NONE };

    /// The index of the first entry.
    #[inline]
    pub fn front(&self) -> Option<u32> {
        (self.head != NONE).then_some(self.head)
    }

    /// Whether there is no entry.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head == NONE
    }

    #[inline(always)]
    pub(super) fn of(head: u32) -> Self {
        Self { head }
    }

    /// Makes sure that the list no longer starts at `index`, after which came the `rest`.
    #[inline(always)]
    pub(super) fn forget(&mut self, index: u32, rest: Self) {
        if self.head == index {
            *self = rest;
        }
    }
}

impl<T, H: Heap, const N: usize> Table<T, H, N> {
    /// Adds slot `index` at the end of `list`.
    #[inline(always)]
    pub fn push_back(&mut self, list: &mut List, lane: Lane, index: u32) {
        let mut link = Link::alone(index);
        match list.front().and_then(|head| self.link_mut(head, lane)) {
            None => list.head = index,
            Some(head) => {
                link.previous = core::mem::replace(&mut head.previous, index);
                link.next = list.head;
                if let Some(tail) = self.link_mut(link.previous, lane) {
                    tail.next = index;
                }
            }
        }
        if let Some(own) = self.link_mut(index, lane) {
            *own = link;
        }
    }

    /// Adds slot `index` at the start of `list`.
    #[inline]
    pub fn push_front(&mut self, list: &mut List, lane: Lane, index: u32) {
        self.push_back(list, lane, index);
        list.head = index;
    }

    /// Takes slot `index` out of `list`, if it is in a list of this lane.
    #[inline(always)]
    pub fn unlink(&mut self, list: &mut List, lane: Lane, index: u32) {
        if let Some(rest) = self.detach(lane, index) {
            list.forget(index, rest);
        }
    }

    /// Joins the neighbours of a linked slot, and gives the list that starts after it.
    #[inline(always)]
    pub(super) fn detach(&mut self, lane: Lane, index: u32) -> Option<List> {
        let link = core::mem::replace(self.link_mut(index, lane)?, Link::UNLINKED);
        if link.next == index {
            return Some(List::EMPTY);
        }
        self.link_mut(link.previous, lane)?.next = link.next;
        self.link_mut(link.next, lane)?.previous = link.previous;
        Some(List::of(link.next))
    }

    /// Takes the first slot out of `list`.
    #[inline(always)]
    pub fn pop_front(&mut self, list: &mut List, lane: Lane) -> Option<u32> {
        let index = list.front()?;
        self.unlink(list, lane, index);
        Some(index)
    }

    /// The entries of `list` with their indexes, in order.
    #[inline]
    pub fn entries(&self, list: List, lane: Lane) -> impl Iterator<Item = (u32, &T)> {
        let mut cursor = list.front();
        core::iter::from_fn(move || {
            let index = cursor?;
            let (value, link) = self.linked(index, lane)?;
            cursor = (link.next != list.head).then_some(link.next);
            Some((index, value))
        })
    }
}
