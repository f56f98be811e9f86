// SPDX-License-Identifier: GPL-2.0

//! An array that grows a page at a time and never moves its entries.

use super::{Heap, NoMemory};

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
    /// Most arrays never outgrow this, and reach it in one step.
    first: Option<Page<T, H, N>>,
    groups: Option<Directory<T, H, N>>,
    len: u32,
}

impl<T, H: Heap, const N: usize> Pages<T, H, N> {
    pub(super) const fn new() -> Self {
        Self {
            first: None,
            groups: None,
            len: 0,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> u32 {
        self.len
    }

    /// The group, page and entry numbers of `index`.
    #[inline(always)]
    fn split(index: u32) -> Option<(usize, usize, usize)> {
        let page = index.checked_div(N as u32)? as usize;
        let entry = index.checked_rem(N as u32)? as usize;
        Some((page / PAGES_PER_GROUP, page % PAGES_PER_GROUP, entry))
    }

    #[inline(always)]
    pub(super) fn get(&self, index: u32) -> Option<&T> {
        if (index as usize) < N {
            return self.first.as_ref()?.get(index as usize);
        }
        let (group, page, entry) = Self::split(index)?;
        let group = self.groups.as_ref()?.get(group)?.as_ref()?;
        group.get(page)?.as_ref()?.get(entry)
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        if (index as usize) < N {
            return self.first.as_mut()?.get_mut(index as usize);
        }
        let (group, page, entry) = Self::split(index)?;
        let group = self.groups.as_mut()?.get_mut(group)?.as_mut()?;
        group.get_mut(page)?.as_mut()?.get_mut(entry)
    }

    /// Adds `N` entries.
    pub(super) fn grow(&mut self, spare: Spare<T, H, N>) -> Result<(), NoMemory> {
        let place = if self.len == 0 {
            &mut self.first
        } else {
            let (group, page, _) = Self::split(self.len).ok_or(NoMemory)?;
            let groups = self.groups.get_or_insert(spare.directory);
            let group = groups.get_mut(group).ok_or(NoMemory)?;
            let group = group.get_or_insert(spare.group);
            group.get_mut(page).ok_or(NoMemory)?
        };
        *place = Some(spare.page);
        self.len = self.len.saturating_add(N as u32);
        Ok(())
    }
}
