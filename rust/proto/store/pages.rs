// SPDX-License-Identifier: GPL-2.0

//! An array that grows and shrinks a page at a time, and never moves its entries.

use super::{list::NONE, Heap, List, NoMemory};
use crate::{invariant::Tally, sure};
use core::num::NonZero;

/// The hash buckets on each shelf.
pub(super) const BUCKETS: u32 = 8;
const NEAR_SHELVES: usize = 8;
const SHELVES_PER_GROUP: usize = 64;
const GROUPS: usize = 512;

/// The place of one page. Its buckets stay when the page is freed.
struct Shelf<T, H: Heap, const N: usize> {
    page: Option<H::Box<[T; N]>>,
    /// While it has no page, the next shelf that has none.
    next_vacant: u32,
    buckets: [List; BUCKETS as usize],
}

impl<T, H: Heap, const N: usize> Shelf<T, H, N> {
    const VACANT: Self = Self {
        page: None,
        next_vacant: NONE,
        buckets: [List::EMPTY; BUCKETS as usize],
    };
}

impl<T, H: Heap, const N: usize> Default for Shelf<T, H, N> {
    fn default() -> Self {
        Self::VACANT
    }
}

type Group<T, H, const N: usize> = <H as Heap>::Box<[Shelf<T, H, N>; SHELVES_PER_GROUP]>;
type Directory<T, H, const N: usize> = <H as Heap>::Box<[Option<Group<T, H, N>>; GROUPS]>;

/// The memory for one step of growth, allocated while no lock is held.
pub struct Spare<T, H: Heap, const N: usize> {
    page: H::Box<[T; N]>,
    group: Option<Group<T, H, N>>,
    directory: Option<Directory<T, H, N>>,
}

impl<T: Default, H: Heap, const N: usize> Spare<T, H, N> {
    /// Allocates what an arena of any size may need.
    pub fn new(heap: &H) -> Result<Self, NoMemory> {
        Self::for_shelf(heap, NEAR_SHELVES)
    }

    /// Allocates only what an arena with this capacity may need.
    pub fn after(heap: &H, capacity: u32) -> Result<Self, NoMemory> {
        Self::for_shelf(heap, locate::<N>(capacity).0 as usize)
    }

    fn for_shelf(heap: &H, shelf: usize) -> Result<Self, NoMemory> {
        let is_first = shelf == NEAR_SHELVES;
        let starts_group = is_first || (shelf > NEAR_SHELVES && shelf % SHELVES_PER_GROUP == 0);
        Ok(Self {
            page: heap.array()?,
            group: starts_group.then(|| heap.array()).transpose()?,
            directory: is_first.then(|| heap.array()).transpose()?,
        })
    }
}

/// The shelf of entry `index`, and its place in the page.
#[inline]
pub(super) fn locate<const N: usize>(index: u32) -> (u32, usize) {
    #[expect(clippy::unwrap_used)] // It is evaluated by the compiler.
    let size = const { NonZero::new(N as u32).unwrap() };
    (index / size, (index % size) as usize)
}

/// Pages of `N` entries, on numbered shelves. No allocation is larger than a page or than 4 KiB.
pub(super) struct Pages<T, H: Heap, const N: usize> {
    /// Most arrays never outgrow these, and so need no directory.
    near: [Shelf<T, H, N>; NEAR_SHELVES],
    far: Option<Directory<T, H, N>>,
    /// The shelves that are or have been in use.
    pub(super) shelves: u32,
    /// The entries in all pages.
    pub(super) capacity: u32,
    first_vacant: u32,
}

impl<T, H: Heap, const N: usize> Pages<T, H, N> {
    pub(super) const fn new() -> Self {
        Self {
            near: [const { Shelf::VACANT }; NEAR_SHELVES],
            far: None,
            shelves: 0,
            capacity: 0,
            first_vacant: NONE,
        }
    }

    #[inline(always)]
    pub(super) fn get(&self, index: u32) -> Option<&T> {
        let (shelf, place) = locate::<N>(index);
        self.shelf(shelf)?.page.as_ref()?.get(place)
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        let (shelf, place) = locate::<N>(index);
        self.shelf_mut(shelf)?.page.as_mut()?.get_mut(place)
    }

    pub(super) fn page(&self, shelf: u32) -> Option<&[T; N]> {
        self.shelf(shelf)?.page.as_deref()
    }

    #[inline]
    pub(super) fn bucket(&self, number: u32) -> Option<List> {
        let buckets = &self.shelf(number / BUCKETS)?.buckets;
        buckets.get((number % BUCKETS) as usize).copied()
    }

    #[inline]
    pub(super) fn set_bucket(&mut self, number: u32, list: List) {
        let buckets = &mut sure!(self.shelf_mut(number / BUCKETS)).buckets;
        *sure!(buckets.get_mut((number % BUCKETS) as usize)) = list;
    }

    /// Puts a page on a vacant shelf, or else on a new one, and gives the shelf's number.
    ///
    /// Fails if the spare was made for another capacity, and lacks a part.
    pub(super) fn add(&mut self, spare: Spare<T, H, N>) -> Result<u32, NoMemory> {
        let number = self.first_vacant.min(self.shelves);
        if number as usize >= NEAR_SHELVES {
            self.far = self.far.take().or(spare.directory);
            let far = self.far.as_mut().ok_or(NoMemory)?;
            let group = (far.get_mut(number as usize / SHELVES_PER_GROUP)).ok_or(NoMemory)?;
            *group = group.take().or(spare.group);
        }
        let shelf = self.shelf_mut(number).ok_or(NoMemory)?;
        shelf.page = Some(spare.page);
        self.first_vacant = shelf.next_vacant;
        self.shelves.raise((number == self.shelves).into());
        self.capacity.raise(N as u32);
        Ok(number)
    }

    /// Frees the page on a shelf, and with the last page all else.
    pub(super) fn free(&mut self, number: u32) {
        let next_vacant = core::mem::replace(&mut self.first_vacant, number);
        let shelf = sure!(self.shelf_mut(number));
        (shelf.page, shelf.next_vacant) = (None, next_vacant);
        self.capacity.lower(N as u32);
        if self.capacity == 0 {
            *self = Self::new();
        }
    }

    #[inline(always)]
    fn shelf(&self, number: u32) -> Option<&Shelf<T, H, N>> {
        let number = number as usize;
        if number < NEAR_SHELVES {
            return self.near.get(number);
        }
        let group = self.far.as_ref()?.get(number / SHELVES_PER_GROUP)?;
        group.as_ref()?.get(number % SHELVES_PER_GROUP)
    }

    #[inline(always)]
    fn shelf_mut(&mut self, number: u32) -> Option<&mut Shelf<T, H, N>> {
        let number = number as usize;
        if number < NEAR_SHELVES {
            return self.near.get_mut(number);
        }
        let group = self.far.as_mut()?.get_mut(number / SHELVES_PER_GROUP)?;
        group.as_mut()?.get_mut(number % SHELVES_PER_GROUP)
    }
}
