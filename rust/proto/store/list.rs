// SPDX-License-Identifier: GPL-2.0

//! Lists through the slots of a [`Arena`].

use super::{Arena, Heap};

/// The index of no slot.
pub(super) const NONE: u32 = u32::MAX;

/// A slot's neighbours in one list. Nothing reads or updates `previous` of the first entry, so that
/// taking it out touches no other slot.
#[derive(Clone, Copy)]
pub(super) struct Link {
    pub(super) previous: u32,
    pub(super) next: u32,
}

impl Link {
    pub(super) const UNLINKED: Self = Self {
        previous: NONE,
        next: NONE - 1,
    };
    /// The link of the only entry of a list.
    pub(super) const ALONE: Self = Self {
        previous: NONE,
        next: NONE,
    };

    #[inline(always)]
    pub(super) fn is_linked(&self) -> bool {
        self.next != Self::UNLINKED.next
    }
}

/// Which of a slot's links a list runs through. A slot can be in one list of each lane.
#[derive(Clone, Copy)]
pub enum ListKind {
    /// The table's own hash chains.
    Chain,
    /// Any other use.
    Queue,
    /// A [`super::Wheel`]. A table with two lanes lacks it.
    Timer,
}

/// A first-in, first-out list of slots. Its owner keeps track of which list a slot is in.
#[derive(Clone, Copy)]
pub struct List {
    head: u32,
    tail: u32,
}

impl Default for List {
    #[inline]
    fn default() -> Self {
        Self::EMPTY
    }
}

impl List {
    /// The list without entries.
    pub const EMPTY: Self = Self::of(NONE);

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

    /// The list of one slot.
    #[inline(always)]
    pub(super) const fn of(index: u32) -> Self {
        Self {
            head: index,
            tail: index,
        }
    }

    /// Makes `index` the last entry, and gives the one before. The caller sets their links.
    #[inline(always)]
    pub(super) fn extend(&mut self, index: u32) -> u32 {
        if self.is_empty() {
            self.head = index;
        }
        core::mem::replace(&mut self.tail, index)
    }

    #[inline(always)]
    pub(super) fn has_several(&self) -> bool {
        self.head != self.tail
    }
}

impl<T, H: Heap, const N: usize, const L: usize> Arena<T, H, N, L> {
    /// Adds slot `index` at the end of `list`.
    #[inline(always)]
    pub fn push_back(&mut self, list: &mut List, lane: ListKind, index: u32) {
        let previous = core::mem::replace(&mut list.tail, index);
        if let Some(own) = self.link_mut(index, lane) {
            (own.previous, own.next) = (previous, NONE);
        }
        if previous == NONE {
            list.head = index;
        } else if let Some(tail) = self.link_mut(previous, lane) {
            tail.next = index;
        }
    }

    /// Adds slot `index` at the start of `list`.
    pub fn push_front(&mut self, list: &mut List, lane: ListKind, index: u32) {
        let next = core::mem::replace(&mut list.head, index);
        if let Some(own) = self.link_mut(index, lane) {
            own.next = next;
        }
        match self.link_mut(next, lane) {
            Some(head) => head.previous = index,
            None => list.tail = index,
        }
    }

    /// Takes slot `index` out of `list`, if it is in a list of this lane.
    #[inline(always)]
    pub fn unlink(&mut self, list: &mut List, lane: ListKind, index: u32) {
        if let Some(own) = self.link_mut(index, lane).filter(|own| own.is_linked()) {
            let link = core::mem::replace(own, Link::UNLINKED);
            self.close_gap(list, lane, index, link);
        }
    }

    /// Joins the neighbours that slot `index` had by `link`.
    #[inline(always)]
    pub(super) fn close_gap(&mut self, list: &mut List, lane: ListKind, index: u32, link: Link) {
        let Link { previous, next } = link;
        if list.head == index {
            list.head = next;
            if next == NONE {
                list.tail = NONE;
            }
            return;
        }
        if let Some(before) = self.link_mut(previous, lane) {
            before.next = next;
        }
        if next == NONE {
            list.tail = previous;
        } else if let Some(after) = self.link_mut(next, lane) {
            after.previous = previous;
        }
    }

    /// Takes the first slot out of `list`.
    #[inline(always)]
    pub fn pop_front(&mut self, list: &mut List, lane: ListKind) -> Option<u32> {
        let index = list.front()?;
        self.unlink(list, lane, index);
        Some(index)
    }

    /// The entries of `list` with their indexes, in order.
    #[inline]
    pub fn entries(&self, list: List, lane: ListKind) -> impl Iterator<Item = (u32, &T)> {
        let mut cursor = list.head;
        core::iter::from_fn(move || {
            let index = Some(cursor).filter(|&index| index != NONE)?;
            let (value, link) = self.linked(index, lane)?;
            cursor = link.next;
            Some((index, value))
        })
    }
}
