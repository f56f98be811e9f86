// SPDX-License-Identifier: GPL-2.0

//! Circular lists through the slots of an [`Arena`].

use super::{Arena, Heap};
use crate::{invariant::broken, sure};

/// The index of no slot.
pub(super) const NONE: u32 = u32::MAX;

/// A slot's neighbours in one list.
#[derive(Clone, Copy)]
pub(super) struct Link {
    previous: u32,
    pub(super) next: u32,
}

impl Link {
    pub(super) const UNLINKED: Self = Self::both(NONE);

    const fn both(index: u32) -> Self {
        Self {
            previous: index,
            next: index,
        }
    }

    #[inline]
    pub(super) fn is_linked(&self) -> bool {
        self.next != NONE
    }
}

/// Which of a slot's links a list runs through. A slot can be in one list of each kind.
#[derive(Clone, Copy)]
pub enum ListKind {
    /// The arena's own: the oldest entry of each key in a hash bucket.
    Chain,
    /// The arena's own: the entries that have one key.
    Twins,
    /// Entries that wait for something.
    Queue,
    /// Entries in order of time, as in a [`super::Wheel`].
    Timer,
    /// The entries of one owner.
    Owner,
}

impl ListKind {
    pub(super) const COUNT: usize = Self::Owner as usize + 1;
}

/// A first-in, first-out list of slots. Its owner keeps track of which list a slot is in.
#[derive(Clone, Copy)]
pub struct List(pub(super) u32);

impl Default for List {
    #[inline]
    fn default() -> Self {
        Self::EMPTY
    }
}

impl List {
    /// The list without entries.
    pub const EMPTY: Self = Self(NONE);

    /// The index of the first entry.
    #[inline]
    pub fn front(&self) -> Option<u32> {
        (!self.is_empty()).then_some(self.0)
    }

    /// Whether there is no entry.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0 == NONE
    }
}

impl<T, H: Heap, const N: usize> Arena<T, H, N> {
    /// Adds slot `index`, which is in no list of this kind, at the end of `list`.
    #[inline]
    pub fn push_back(&mut self, list: &mut List, kind: ListKind, index: u32) {
        let own = sure!(self.link_mut(index, kind));
        if own.is_linked() {
            return broken();
        }
        let Some(next) = list.front() else {
            (*own, *list) = (Link::both(index), List(index));
            return;
        };
        let previous = core::mem::replace(&mut sure!(self.link_mut(next, kind)).previous, index);
        sure!(self.link_mut(previous, kind)).next = index;
        *sure!(self.link_mut(index, kind)) = Link { previous, next };
    }

    /// Adds it at the start.
    #[inline]
    pub fn push_front(&mut self, list: &mut List, kind: ListKind, index: u32) {
        self.push_back(list, kind, index);
        *list = List(index);
    }

    /// Takes slot `index` out of `list`, if it is in a list of this kind.
    #[inline]
    pub fn unlink(&mut self, list: &mut List, kind: ListKind, index: u32) {
        let own = sure!(self.link_mut(index, kind));
        let Link { previous, next } = core::mem::replace(own, Link::UNLINKED);
        if next == index {
            *list = List::EMPTY;
        } else if next != NONE {
            sure!(self.link_mut(previous, kind)).next = next;
            sure!(self.link_mut(next, kind)).previous = previous;
            if list.0 == index {
                *list = List(next);
            }
        }
    }

    /// Takes the first slot out of `list`.
    #[inline]
    pub fn pop_front(&mut self, list: &mut List, kind: ListKind) -> Option<u32> {
        let index = list.front()?;
        self.unlink(list, kind, index);
        Some(index)
    }

    /// The entries of `list` with their indexes, in order.
    #[inline]
    pub fn entries(&self, list: List, kind: ListKind) -> impl Iterator<Item = (u32, &T)> {
        let mut cursor = list.front();
        core::iter::from_fn(move || {
            let index = cursor?;
            let slot = sure!(self.pages.get(index));
            cursor = Some(sure!(slot.links.get(kind as usize)).next).filter(|&next| next != list.0);
            Some((index, sure!(slot.value.as_ref())))
        })
    }

    #[inline(always)]
    pub(super) fn link_mut(&mut self, index: u32, kind: ListKind) -> Option<&mut Link> {
        self.pages.get_mut(index)?.links.get_mut(kind as usize)
    }
}
