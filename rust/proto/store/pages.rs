// SPDX-License-Identifier: GPL-2.0

//! An array that grows a page at a time and never moves its entries.

use super::{Heap, NoMemory};
use core::num::NonZero;

const NEAR_PAGES: usize = 16;
const GROUPS: usize = 128;
const PAGES_PER_GROUP: usize = 256;

type Page<T, H, const N: usize> = <H as Heap>::Box<[T; N]>;
type Group<T, H, const N: usize> = <H as Heap>::Box<[Option<Page<T, H, N>>; PAGES_PER_GROUP]>;
type Directory<T, H, const N: usize> = <H as Heap>::Box<[Option<Group<T, H, N>>; GROUPS]>;

/// The memory for one step of growth, allocated while no lock is held.
pub struct Spare<T, H: Heap, const N: usize> {
    page: Page<T, H, N>,
    group: Option<Group<T, H, N>>,
    directory: Option<Directory<T, H, N>>,
}

impl<T: Default, H: Heap, const N: usize> Spare<T, H, N> {
    /// Allocates what an array of any size may need.
    pub fn new(heap: &H) -> Result<Self, NoMemory> {
        Self::for_page(heap, NEAR_PAGES)
    }

    /// Allocates only what an array of `len` entries needs.
    pub fn after(heap: &H, len: u32) -> Result<Self, NoMemory> {
        Self::for_page(heap, split::<N>(len).0)
    }

    fn for_page(heap: &H, page: usize) -> Result<Self, NoMemory> {
        let is_first = page == NEAR_PAGES;
        let starts_group = is_first || (page > NEAR_PAGES && page % PAGES_PER_GROUP == 0);
        Ok(Self {
            page: heap.array()?,
            group: starts_group.then(|| heap.array()).transpose()?,
            directory: is_first.then(|| heap.array()).transpose()?,
        })
    }
}

/// The page and entry numbers of `index`.
#[inline(always)]
fn split<const N: usize>(index: u32) -> (usize, usize) {
    let size = NonZero::new(N as u32).unwrap_or(NonZero::<u32>::MIN);
    ((index / size) as usize, (index % size) as usize)
}

/// Pages of `N` entries. No allocation is larger than one of them, or than a group of pointers.
pub(super) struct Pages<T, H: Heap, const N: usize> {
    /// Most arrays never outgrow these, which are reached in one step.
    near: [Option<Page<T, H, N>>; NEAR_PAGES],
    far: Option<Directory<T, H, N>>,
    len: u32,
}

impl<T, H: Heap, const N: usize> Pages<T, H, N> {
    pub(super) const fn new() -> Self {
        Self {
            near: [const { None }; NEAR_PAGES],
            far: None,
            len: 0,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> u32 {
        self.len
    }

    #[inline(always)]
    pub(super) fn get(&self, index: u32) -> Option<&T> {
        let (page, entry) = split::<N>(index);
        match self.near.get(page) {
            Some(near) => near.as_ref()?.get(entry),
            None => {
                unlikely();
                let group = self.far.as_ref()?.get(page / PAGES_PER_GROUP)?.as_ref()?;
                group.get(page % PAGES_PER_GROUP)?.as_ref()?.get(entry)
            }
        }
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        let (page, entry) = split::<N>(index);
        match self.near.get_mut(page) {
            Some(near) => near.as_mut()?.get_mut(entry),
            None => {
                unlikely();
                let group = self.far.as_mut()?.get_mut(page / PAGES_PER_GROUP)?;
                let page = group.as_mut()?.get_mut(page % PAGES_PER_GROUP)?;
                page.as_mut()?.get_mut(entry)
            }
        }
    }

    /// Adds `N` entries, and gives them. Fails if the spare was made for another length, and lacks a part.
    pub(super) fn grow(&mut self, spare: Spare<T, H, N>) -> Result<&mut [T; N], NoMemory> {
        let (page, _) = split::<N>(self.len);
        let place = match self.near.get_mut(page) {
            Some(near) => near,
            None => {
                let far = fill(&mut self.far, spare.directory)?;
                let group = far.get_mut(page / PAGES_PER_GROUP).ok_or(NoMemory)?;
                let group = fill(group, spare.group)?;
                group.get_mut(page % PAGES_PER_GROUP).ok_or(NoMemory)?
            }
        };
        self.len = self.len.saturating_add(N as u32);
        Ok(place.insert(spare.page))
    }
}

fn fill<T>(place: &mut Option<T>, spare: Option<T>) -> Result<&mut T, NoMemory> {
    *place = place.take().or(spare);
    place.as_mut().ok_or(NoMemory)
}

/// Moves the branch that calls it out of the straight path.
#[cold]
#[inline(always)]
fn unlikely() {}
