// SPDX-License-Identifier: GPL-2.0

//! An array that grows a page at a time and never moves its entries.

use super::{Heap, NoMemory};

const NEAR_PAGES: usize = 8;
const GROUPS: usize = 128;
const PAGES_PER_GROUP: usize = 256;

type Page<T, H, const N: usize> = <H as Heap>::Box<[T; N]>;
type Group<T, H, const N: usize> = <H as Heap>::Box<[Option<Page<T, H, N>>; PAGES_PER_GROUP]>;
type Directory<T, H, const N: usize> = <H as Heap>::Box<[Option<Group<T, H, N>>; GROUPS]>;

/// The memory for one step of growth, allocated while no lock is held.
pub struct Spare<T, H: Heap, const N: usize> {
    page: Page<T, H, N>,
    group: Group<T, H, N>,
    directory: Directory<T, H, N>,
}

impl<T: Default, H: Heap, const N: usize> Spare<T, H, N> {
    /// Allocates it.
    pub fn new(heap: &H) -> Result<Self, NoMemory> {
        Ok(Self {
            page: heap.array()?,
            group: heap.array()?,
            directory: heap.array()?,
        })
    }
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

    /// The page and entry numbers of `index`.
    #[inline(always)]
    fn split(index: u32) -> Option<(usize, usize)> {
        let page = index.checked_div(N as u32)?;
        Some((page as usize, index.checked_rem(N as u32)? as usize))
    }

    #[inline(always)]
    pub(super) fn get(&self, index: u32) -> Option<&T> {
        let (page, entry) = Self::split(index)?;
        let page = match self.near.get(page) {
            Some(near) => near,
            None => {
                let group = self.far.as_ref()?.get(page / PAGES_PER_GROUP)?;
                group.as_ref()?.get(page % PAGES_PER_GROUP)?
            }
        };
        page.as_ref()?.get(entry)
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        let (page, entry) = Self::split(index)?;
        self.page_mut(page)?.as_mut()?.get_mut(entry)
    }

    #[inline(always)]
    fn page_mut(&mut self, page: usize) -> Option<&mut Option<Page<T, H, N>>> {
        match self.near.get_mut(page) {
            Some(near) => Some(near),
            None => {
                let group = self.far.as_mut()?.get_mut(page / PAGES_PER_GROUP)?;
                group.as_mut()?.get_mut(page % PAGES_PER_GROUP)
            }
        }
    }

    /// Adds `N` entries.
    pub(super) fn grow(&mut self, spare: Spare<T, H, N>) -> Result<(), NoMemory> {
        let (page, _) = Self::split(self.len).ok_or(NoMemory)?;
        if page >= NEAR_PAGES {
            let far = self.far.get_or_insert(spare.directory);
            let group = far.get_mut(page / PAGES_PER_GROUP).ok_or(NoMemory)?;
            group.get_or_insert(spare.group);
        }
        *self.page_mut(page).ok_or(NoMemory)? = Some(spare.page);
        self.len = self.len.saturating_add(N as u32);
        Ok(())
    }
}
