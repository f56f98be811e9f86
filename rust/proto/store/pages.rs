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
    /// A bit for each unused entry of the page.
    unused: u32,
    /// Its neighbours among the shelves that have unused entries. While it has no page, `next` is
    /// the next shelf that has none.
    previous: u32,
    next: u32,
    buckets: [List; BUCKETS as usize],
}

impl<T, H: Heap, const N: usize> Shelf<T, H, N> {
    const VACANT: Self = Self {
        page: None,
        unused: 0,
        previous: NONE,
        next: NONE,
        buckets: [List::EMPTY; BUCKETS as usize],
    };
}

impl<T, H: Heap, const N: usize> Default for Shelf<T, H, N> {
    fn default() -> Self {
        Self::VACANT
    }
}

type Near<T, H, const N: usize> = <H as Heap>::Box<[Shelf<T, H, N>; NEAR_SHELVES]>;
type Group<T, H, const N: usize> = <H as Heap>::Box<[Shelf<T, H, N>; SHELVES_PER_GROUP]>;
type Directory<T, H, const N: usize> = <H as Heap>::Box<[Option<Group<T, H, N>>; GROUPS]>;

/// The memory for one step of growth, allocated while no lock is held.
pub struct Spare<T, H: Heap, const N: usize> {
    page: H::Box<[T; N]>,
    near: Option<Near<T, H, N>>,
    group: Option<Group<T, H, N>>,
    directory: Option<Directory<T, H, N>>,
}

impl<T: Default, H: Heap, const N: usize> Spare<T, H, N> {
    /// Allocates what an arena of any size may need.
    pub fn new(heap: &H) -> Result<Self, NoMemory> {
        Ok(Self {
            near: Some(heap.array()?),
            ..Self::for_shelf(heap, NEAR_SHELVES)?
        })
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
            near: (shelf == 0).then(|| heap.array()).transpose()?,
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

/// The index of the first entry on a shelf. There are at most 2^15 shelves, so it does not wrap.
#[inline]
pub(super) fn first_entry<const N: usize>(shelf: u32) -> u32 {
    shelf.wrapping_mul(N as u32)
}

/// Pages of `N` entries, on numbered shelves. No allocation is larger than a page or than 4 KiB.
pub(super) struct Pages<T, H: Heap, const N: usize> {
    /// Most arrays never outgrow these, and so need no directory.
    near: Option<Near<T, H, N>>,
    far: Option<Directory<T, H, N>>,
    /// The shelves that are or have been in use.
    pub(super) shelves: u32,
    /// The entries in all pages.
    pub(super) capacity: u32,
    first_vacant: u32,
    /// The shelf that has had room most recently is used first, so the pages of a burst stay empty.
    first_roomy: u32,
}

impl<T, H: Heap, const N: usize> Pages<T, H, N> {
    /// A page has at most 32 entries.
    const ALL_UNUSED: u32 = u32::MAX >> (u32::BITS as usize - N);

    pub(super) const fn new() -> Self {
        Self {
            near: None,
            far: None,
            shelves: 0,
            capacity: 0,
            first_vacant: NONE,
            first_roomy: NONE,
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

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.first_roomy != NONE
    }

    /// Takes an unused entry into use, and gives it with its index.
    #[inline]
    pub(super) fn occupy(&mut self) -> Option<(u32, &mut T)> {
        let number = self.first_roomy;
        let shelf = self.shelf_mut(number)?;
        let place = shelf.unused.trailing_zeros();
        shelf.unused ^= 1u32.wrapping_shl(place);
        if shelf.unused == 0 {
            self.unlist(number);
        }
        let index = first_entry::<N>(number).wrapping_add(place);
        Some((index, sure!(self.get_mut(index))))
    }

    /// Undoes [`Self::occupy`].
    #[inline]
    pub(super) fn release(&mut self, index: u32) {
        let (number, place) = locate::<N>(index);
        let shelf = sure!(self.shelf_mut(number));
        let was_full = shelf.unused == 0;
        shelf.unused |= 1u32.wrapping_shl(place as u32);
        if was_full {
            self.enlist(number);
        }
    }

    /// Whether a shelf has a page of which no entry is in use.
    #[inline]
    pub(super) fn is_unused(&self, number: u32) -> bool {
        (self.shelf(number)).is_some_and(|shelf| shelf.unused == Self::ALL_UNUSED)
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

    /// Puts a page on a vacant shelf, or else on a new one.
    ///
    /// Fails if the spare was made for another capacity, and lacks a part.
    pub(super) fn add(&mut self, spare: Spare<T, H, N>) -> Result<(), NoMemory> {
        let number = self.first_vacant.min(self.shelves);
        self.near = self.near.take().or(spare.near);
        if number as usize >= NEAR_SHELVES {
            self.far = self.far.take().or(spare.directory);
            let far = self.far.as_mut().ok_or(NoMemory)?;
            let group = (far.get_mut(number as usize / SHELVES_PER_GROUP)).ok_or(NoMemory)?;
            *group = group.take().or(spare.group);
        }
        let shelf = self.shelf_mut(number).ok_or(NoMemory)?;
        (shelf.page, shelf.unused) = (Some(spare.page), Self::ALL_UNUSED);
        self.first_vacant = shelf.next;
        self.enlist(number);
        self.shelves.raise((number == self.shelves).into());
        self.capacity.raise(N as u32);
        Ok(())
    }

    /// Frees the unused page on a shelf, and with the last page all else.
    pub(super) fn free(&mut self, number: u32) {
        self.unlist(number);
        let next = core::mem::replace(&mut self.first_vacant, number);
        let shelf = sure!(self.shelf_mut(number));
        (shelf.page, shelf.unused, shelf.next) = (None, 0, next);
        self.capacity.lower(N as u32);
        if self.capacity == 0 {
            *self = Self::new();
        }
    }

    /// Makes a shelf the first of those that have unused entries.
    fn enlist(&mut self, number: u32) {
        let next = core::mem::replace(&mut self.first_roomy, number);
        let shelf = sure!(self.shelf_mut(number));
        (shelf.previous, shelf.next) = (NONE, next);
        if let Some(next) = self.shelf_mut(next) {
            next.previous = number;
        }
    }

    fn unlist(&mut self, number: u32) {
        let &Shelf { previous, next, .. } = sure!(self.shelf(number));
        match self.shelf_mut(previous) {
            Some(previous) => previous.next = next,
            None => self.first_roomy = next,
        }
        if let Some(next) = self.shelf_mut(next) {
            next.previous = previous;
        }
    }

    #[inline(always)]
    fn shelf(&self, number: u32) -> Option<&Shelf<T, H, N>> {
        let number = number as usize;
        if number < NEAR_SHELVES {
            return self.near.as_ref()?.get(number);
        }
        let group = self.far.as_ref()?.get(number / SHELVES_PER_GROUP)?;
        group.as_ref()?.get(number % SHELVES_PER_GROUP)
    }

    #[inline(always)]
    fn shelf_mut(&mut self, number: u32) -> Option<&mut Shelf<T, H, N>> {
        let number = number as usize;
        if number < NEAR_SHELVES {
            return self.near.as_mut()?.get_mut(number);
        }
        let group = self.far.as_mut()?.get_mut(number / SHELVES_PER_GROUP)?;
        group.as_mut()?.get_mut(number % SHELVES_PER_GROUP)
    }
}
