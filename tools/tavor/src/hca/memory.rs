// SPDX-License-Identifier: GPL-2.0

//! The guest's RAM, and the memory regions through which the HCA reaches it.

use super::Engine;
use std::collections::{BTreeMap, HashMap};
use std::{fs::File, io, ops::Range, sync::Arc};
use vm_memory::{FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

/// The shared mappings of guest RAM, by guest address.
#[derive(Default)]
pub struct GuestMemory(BTreeMap<u64, MmapRegion>);

impl GuestMemory {
    pub fn map(&mut self, address: u64, size: u64, file: File, offset: u64) -> io::Result<()> {
        let mapping = MmapRegion::from_file(FileOffset::new(file, offset), size as usize);
        self.0.insert(address, mapping.map_err(io::Error::other)?);
        Ok(())
    }

    pub fn unmap(&mut self, address: u64, size: u64) {
        self.0
            .retain(|&start, _| start < address || start - address >= size);
    }

    /// As much of `length` bytes at `address` as one mapping holds.
    fn slice(&self, address: u64, length: usize) -> Option<VolatileSlice<'_>> {
        let (start, mapping) = self.0.range(..=address).next_back()?;
        let offset = (address - start) as usize;
        let left = mapping.len().checked_sub(offset).filter(|&left| left > 0)?;
        mapping.get_slice(offset, length.min(left)).ok()
    }

    pub fn read(&self, address: u64, data: &mut [u8]) -> Option<()> {
        let mut done = 0;
        while done < data.len() {
            done += self
                .slice(address + done as u64, data.len() - done)?
                .copy_to(&mut data[done..]);
        }
        Some(())
    }

    pub fn load<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut data = [0; N];
        self.read(address, &mut data).map(|()| data)
    }

    pub fn write(&self, address: u64, data: &[u8]) -> Option<()> {
        let mut done = 0;
        while done < data.len() {
            let slice = self.slice(address + done as u64, data.len() - done)?;
            slice.copy_from(&data[done..]);
            done += slice.len();
        }
        Some(())
    }
}

/// Guest memory that the card sees as one run of bytes.
#[derive(Clone)]
pub struct Buffer {
    /// The size and the addresses of its pages, unless it is contiguous.
    pages: Option<(u64, Arc<[u64]>)>,
    /// Where it starts in its pages, or else its address.
    start: u64,
}

impl Buffer {
    pub fn physical(address: u64) -> Self {
        Self {
            pages: None,
            start: address,
        }
    }

    pub fn paged(page_size: u64, pages: Vec<u64>, offset: u64) -> Self {
        Self {
            pages: Some((page_size, pages.into())),
            start: offset,
        }
    }

    /// What is left after the first `bytes`.
    pub fn skip(&self, bytes: u64) -> Self {
        Self {
            pages: self.pages.clone(),
            start: self.start.wrapping_add(bytes),
        }
    }

    /// Calls `visit` with each run of guest addresses, and the part of the `length` bytes that lies there.
    fn walk(
        &self,
        offset: u64,
        length: usize,
        mut visit: impl FnMut(u64, Range<usize>) -> Option<()>,
    ) -> Option<()> {
        let start = self.start.checked_add(offset)?;
        let Some((page_size, pages)) = &self.pages else {
            return visit(start, 0..length);
        };
        let mut done = 0;
        while done < length {
            let position = start.checked_add(done as u64)?;
            let (page, within) = (
                pages.get((position / page_size) as usize)?,
                position % page_size,
            );
            let end = length.min(done + (page_size - within) as usize);
            visit(page.checked_add(within)?, done..end)?;
            done = end;
        }
        Some(())
    }

    pub fn read(&self, memory: &GuestMemory, offset: u64, length: usize) -> Option<Vec<u8>> {
        let mut data = vec![0; length];
        self.walk(offset, length, |address, part| {
            memory.read(address, &mut data[part])
        })?;
        Some(data)
    }

    pub fn write(&self, memory: &GuestMemory, offset: u64, data: &[u8]) -> Option<()> {
        self.walk(offset, data.len(), |address, part| {
            memory.write(address, &data[part])
        })
    }
}

/// A use of a region.
#[derive(Clone, Copy)]
pub enum Right {
    /// The HCA's own queues, and the sources of sends. Every region allows this.
    Local,
    LocalWrite,
    RemoteRead,
    RemoteWrite,
}

#[derive(Clone, Copy)]
pub struct Rights {
    pub local_write: bool,
    pub remote_read: bool,
    pub remote_write: bool,
}

/// An address in a region, with the protection domain of whoever names it.
#[derive(Clone, Copy)]
pub struct Pointer {
    pub key: u32,
    pub pd: u32,
    pub address: u64,
}

#[derive(Clone)]
pub struct Region {
    pub pd: u32,
    pub rights: Rights,
    /// The address by which requests name the first byte of `buffer`.
    pub start: u64,
    pub length: u64,
    pub buffer: Buffer,
}

/// A key that work requests register and invalidate.
struct FastKey {
    pd: u32,
    /// The whole key, while it is registered.
    current: Option<u32>,
}

#[derive(Default)]
pub struct Regions {
    by_key: HashMap<u32, Region>,
    /// By a key's upper three bytes, as the driver changes the last one at each registration.
    fast: HashMap<u32, FastKey>,
}

impl Regions {
    pub fn add(&mut self, key: u32, region: Region) {
        self.by_key.insert(key, region);
    }

    /// Sets a key aside for fast registration.
    pub fn reserve(&mut self, key: u32, pd: u32) {
        self.fast.insert(key >> 8, FastKey { pd, current: None });
    }

    /// Undoes [`Regions::add`] or [`Regions::reserve`].
    pub fn remove(&mut self, key: u32) -> Option<()> {
        match self.fast.remove(&(key >> 8)) {
            Some(fast) => drop(fast.current.and_then(|key| self.by_key.remove(&key))),
            None => drop(self.by_key.remove(&key)?),
        }
        Some(())
    }

    /// Fails unless the key is reserved in the domain `pd`, and is free.
    pub fn register(&mut self, key: u32, pd: u32, region: Region) -> Option<()> {
        let fast = self.fast.get_mut(&(key >> 8));
        fast.filter(|fast| fast.pd == pd && fast.current.is_none())?
            .current = Some(key);
        self.add(key, Region { pd, ..region });
        Some(())
    }

    /// Frees a key that is reserved in the domain `pd`. It may be free already.
    pub fn invalidate(&mut self, key: u32, pd: u32) -> Option<()> {
        let fast = self.fast.get_mut(&(key >> 8));
        fast.filter(|fast| fast.pd == pd && fast.current.is_none_or(|current| current == key))?
            .current = None;
        self.by_key.remove(&key);
        Some(())
    }

    /// Frees a reserved key, whichever domain has it, and gives it to the domain `pd`.
    pub fn hand_over(&mut self, key: u32, pd: u32) -> Option<()> {
        self.invalidate(key, self.fast.get(&(key >> 8))?.pd)?;
        self.reserve(key, pd);
        Some(())
    }

    /// The memory from `at` on, if its region has `length` bytes there and allows this use of them.
    pub fn find(&self, at: Pointer, length: usize, right: Right) -> Option<Buffer> {
        // An empty transfer needs no valid key.
        if length == 0 {
            return Some(Buffer::physical(0));
        }
        let region = self.by_key.get(&at.key)?;
        let offset = at.address.checked_sub(region.start)?;
        let allowed = match right {
            Right::Local => true,
            Right::LocalWrite => region.rights.local_write,
            Right::RemoteRead => region.rights.remote_read,
            Right::RemoteWrite => region.rights.remote_write,
        };
        (allowed && region.pd == at.pd && offset.checked_add(length as u64)? <= region.length)
            .then(|| region.buffer.skip(offset))
    }
}

impl Engine {
    pub(super) fn read(&self, at: Pointer, length: usize, right: Right) -> Option<Vec<u8>> {
        let buffer = self.resources.regions.find(at, length, right)?;
        buffer.read(&self.memory, 0, length)
    }

    pub(super) fn write(&self, at: Pointer, data: &[u8], right: Right) -> Option<()> {
        let buffer = self.resources.regions.find(at, data.len(), right)?;
        buffer.write(&self.memory, 0, data)
    }
}
