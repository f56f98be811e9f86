// SPDX-License-Identifier: GPL-2.0

//! A queue that remembers where it has lost something, and whose memory shrinks with it.

use kernel::{
    alloc::Flags,
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
};

/// Up to 32 readers of one queue, a bit for each.
pub type Readers = u32;

struct Item<T> {
    value: T,
    /// Who has lost something between this item and the next.
    losses: Readers,
}

/// The memory for one item, which can be allocated before a lock is taken.
pub struct Place<T>(RBTreeNodeReservation<u64, Item<T>>);

impl<T> Place<T> {
    /// What a place occupies, or a little more: three words link it, and one is its turn.
    pub const SIZE: usize = size_of::<([u64; 4], Item<T>)>().next_power_of_two();

    /// Allocates one.
    pub fn new(flags: Flags) -> Result<Self> {
        RBTreeNodeReservation::new(flags).map(Self)
    }
}

/// Items in the order of their turns. Noting a loss needs no memory, so it cannot fail.
pub struct Fifo<T> {
    items: RBTree<u64, Item<T>>,
    /// The turn of the last item, while there is one.
    last: u64,
    /// Who has lost something that lay before every item. The caller clears those that it tells.
    pub losses: Readers,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self {
            items: RBTree::new(),
            last: 0,
            losses: 0,
        }
    }
}

impl<T> Fifo<T> {
    /// The first item and its turn.
    pub fn front(&self) -> Option<(u64, &T)> {
        let (turn, item) = self.items.iter().next()?;
        Some((*turn, &item.value))
    }

    /// Adds an item, whose `turn` must be later than all before.
    pub fn push(&mut self, place: Place<T>, turn: u64, value: T) {
        self.insert(place, turn, Item { value, losses: 0 });
    }

    /// Takes the first item. The losses that followed it are then due.
    pub fn pop(&mut self) -> Option<(u64, T)> {
        let (turn, _) = self.front()?;
        let item = self.items.remove(&turn)?;
        self.losses |= item.losses;
        Some((turn, item.value))
    }

    /// Undoes [`Self::pop`].
    pub fn put_back(&mut self, place: Place<T>, turn: u64, value: T) {
        let losses = core::mem::take(&mut self.losses);
        self.insert(place, turn, Item { value, losses });
    }

    /// Notes that `readers` have lost what would have been the last item.
    pub fn lose(&mut self, readers: Readers) {
        match self.items.get_mut(&self.last) {
            Some(last) => last.losses |= readers,
            None => self.losses |= readers,
        }
    }

    fn insert(&mut self, place: Place<T>, turn: u64, item: Item<T>) {
        if turn > self.last || self.front().is_none() {
            self.last = turn;
        }
        self.items.insert(place.0.into_node(turn, item));
    }
}
