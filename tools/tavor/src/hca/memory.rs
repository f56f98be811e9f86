// SPDX-License-Identifier: GPL-2.0

//! The guest's RAM, and the memory regions through which the HCA reaches it.

use super::Hca;
use crate::bytes::Fields;
use std::collections::{BTreeMap, HashMap};
use std::{fs::File, io};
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

/// A use of a region; the value is the flag that allows it.
#[derive(Clone, Copy)]
pub enum Right {
    /// The HCA's own queues, and the sources of sends. Every region allows this.
    Local = 0,
    LocalWrite = 1 << 11,
    RemoteRead = 1 << 12,
    RemoteWrite = 1 << 13,
}

/// An address in a region, with the protection domain of whoever names it.
#[derive(Clone, Copy)]
pub struct Pointer {
    pub key: u32,
    pub pd: u32,
    pub address: u64,
}

impl Pointer {
    pub fn offset(self, bytes: u64) -> Self {
        Self {
            address: self.address.wrapping_add(bytes),
            ..self
        }
    }
}

const PHYSICAL: u32 = 1 << 9;
const PAGE_PRESENT: u64 = 1;

struct Region {
    flags: u32,
    page_size: u64,
    pd: u32,
    start: u64,
    length: u64,
    /// Where its list of pages starts, in the card's memory.
    pages: u64,
}

/// The protection table (MPT) and the translation table (MTT).
#[derive(Default)]
pub struct Regions {
    by_key: HashMap<u32, Region>,
    key_of_index: HashMap<u32, u32>,
    pages: HashMap<u64, u64>,
}

impl Regions {
    pub fn add(&mut self, index: u32, entry: &[u8; 64]) {
        self.remove(index);
        let region = Region {
            flags: entry.be32(0),
            page_size: 4096 << (entry.be32(4) & 0x1f),
            pd: entry.be24(12),
            start: entry.be64(16),
            length: entry.be64(24),
            pages: entry.be64(44),
        };
        self.key_of_index.insert(index, entry.be32(8));
        self.by_key.insert(entry.be32(8), region);
    }

    pub fn remove(&mut self, index: u32) -> Option<()> {
        self.by_key
            .remove(&self.key_of_index.remove(&index)?)
            .map(drop)
    }

    /// Stores the eight-byte `entries` from `address` on.
    pub fn set_pages(&mut self, address: u64, entries: &[u8]) {
        for (index, entry) in (0..).zip(entries.chunks_exact(8)) {
            // The driver pads an odd count with an entry that is not present.
            if entry.be64(0) & PAGE_PRESENT != 0 {
                self.pages.insert(
                    address.wrapping_add(8 * index),
                    entry.be64(0) & !PAGE_PRESENT,
                );
            }
        }
    }

    /// Calls `visit` with each run of guest addresses, and the part of the `length` bytes that lies there.
    fn walk(
        &self,
        at: Pointer,
        length: usize,
        right: Right,
        mut visit: impl FnMut(u64, std::ops::Range<usize>) -> Option<()>,
    ) -> Option<()> {
        // An empty transfer needs no valid key.
        if length == 0 {
            return Some(());
        }
        let region = self.by_key.get(&at.key)?;
        let offset = at.address.checked_sub(region.start)?;
        let allowed = region.pd == at.pd && region.flags & right as u32 == right as u32;
        if !allowed || offset.checked_add(length as u64)? > region.length {
            return None;
        }
        if region.flags & PHYSICAL != 0 {
            return visit(at.address, 0..length);
        }
        let mut done = 0;
        while done < length {
            let position = (region.start % region.page_size).checked_add(offset + done as u64)?;
            let (index, within) = (position / region.page_size, position % region.page_size);
            let page = self.pages.get(&region.pages.wrapping_add(8 * index))?;
            let end = length.min(done + (region.page_size - within) as usize);
            visit(page.checked_add(within)?, done..end)?;
            done = end;
        }
        Some(())
    }
}

impl Hca {
    pub(super) fn read(&self, at: Pointer, length: usize, right: Right) -> Option<Vec<u8>> {
        let mut data = vec![0; length];
        self.context
            .regions
            .walk(at, length, right, |address, part| {
                self.memory.read(address, &mut data[part])
            })?;
        Some(data)
    }

    pub(super) fn write(&self, at: Pointer, data: &[u8], right: Right) -> Option<()> {
        self.context
            .regions
            .walk(at, data.len(), right, |address, part| {
                self.memory.write(address, &data[part])
            })
    }
}
