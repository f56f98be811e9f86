// SPDX-License-Identifier: GPL-2.0

//! A queue that can be changed under a spinlock, and whose memory shrinks with it.

use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
};

/// Says in which order things were queued. It starts at 1.
pub(crate) type Turn = u64;

/// The memory for one item, which is allocated before the lock is taken.
pub(crate) struct Place<T>(RBTreeNodeReservation<Turn, T>);

impl<T> Place<T> {
    /// What a place occupies, or a little more: three words link it, and one is its turn.
    pub(crate) const SIZE: usize = size_of::<([u64; 4], T)>().next_power_of_two();

    /// Allocates one. May sleep.
    pub(crate) fn new() -> Result<Self> {
        RBTreeNodeReservation::new(GFP_KERNEL).map(Self)
    }
}

/// Items in the order in which they were pushed.
pub(crate) struct Fifo<T> {
    items: RBTree<Turn, T>,
    pushed: Turn,
    popped: Turn,
}

impl<T> Fifo<T> {
    pub(crate) fn new() -> Self {
        Self {
            items: RBTree::new(),
            pushed: 0,
            popped: 0,
        }
    }

    pub(crate) fn len(&self) -> u64 {
        self.pushed.wrapping_sub(self.popped)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The turn of the latest item that was pushed, or 0.
    pub(crate) fn pushed(&self) -> Turn {
        self.pushed
    }

    /// The turn of the latest item that was popped, or 0.
    pub(crate) fn popped(&self) -> Turn {
        self.popped
    }

    pub(crate) fn front(&self) -> Option<&T> {
        self.items.get(&self.popped.wrapping_add(1))
    }

    pub(crate) fn back_mut(&mut self) -> Option<&mut T> {
        self.items.get_mut(&self.pushed)
    }

    pub(crate) fn push(&mut self, place: Place<T>, item: T) {
        self.pushed = self.pushed.wrapping_add(1);
        self.items.insert(place.0.into_node(self.pushed, item));
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        let turn = self.popped.wrapping_add(1);
        self.items.remove(&turn).inspect(|_| self.popped = turn)
    }
}
