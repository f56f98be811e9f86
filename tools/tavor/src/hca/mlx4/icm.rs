// SPDX-License-Identifier: GPL-2.0

//! The card's own address space (ICM), which the driver backs with guest memory.
//!
//! The driver writes its translation table (MTT) straight into that memory. Contexts would be kept there too: the
//! model holds them itself, but insists that their places are mapped.

use crate::bytes::Fields;
use crate::hca::mailbox::{Failure, Outcome, PAGE_PRESENT};
use crate::hca::memory::{Buffer, GuestMemory};
use std::collections::BTreeMap;

const PAGE: u64 = 4096;

/// The address of a page, from its entry in a list.
pub fn page_at(memory: &GuestMemory, address: u64) -> Option<u64> {
    let entry = u64::from_be_bytes(memory.load(address)?);
    (entry & PAGE_PRESENT != 0).then_some(entry & !PAGE_PRESENT)
}

/// The guest address and the size of each piece, by its address in the ICM.
#[derive(Default)]
pub struct Icm(BTreeMap<u64, (u64, u64)>);

impl Icm {
    /// Adds the pieces of a `MAP_ICM` command.
    pub fn map(&mut self, entries: &[u8]) -> Outcome {
        for entry in entries.chunks_exact(16) {
            let (start, address) = (entry.be64(0), entry.be64(8));
            let size = PAGE << (address & 0x1f);
            let end = start.checked_add(size).ok_or(Failure::BadParameter)?;
            let before = self.0.range(..end).next_back();
            if before.is_some_and(|(other, (_, size))| other + size > start) {
                return Err(Failure::ResourceInUse);
            }
            self.0.insert(start, (address & !(PAGE - 1), size));
        }
        Ok(())
    }

    /// Removes the pieces that start in these pages. The driver names a whole chunk even if it mapped only a part.
    pub fn unmap(&mut self, start: u64, pages: u32) -> Outcome {
        if !self.0.contains_key(&start) {
            return Err(Failure::NotMapped);
        }
        let range = start..start.saturating_add(u64::from(pages) * PAGE);
        self.0.retain(|start, _| !range.contains(start));
        Ok(())
    }

    fn find(&self, address: u64) -> Option<u64> {
        let (start, (guest, size)) = self.0.range(..=address).next_back()?;
        (address - start < *size).then(|| guest.wrapping_add(address - start))
    }
}

/// A table of contexts in the ICM.
#[derive(Clone, Copy)]
pub struct Table {
    pub base: u64,
    pub log_entries: u8,
    pub entry_size: u16,
}

impl Table {
    /// Reads the word of `INIT_HCA` that has a table's base, with its size in the low bits.
    pub fn new(word: u64, entry_size: u16) -> Self {
        Self {
            base: word & !0x1f,
            log_entries: (word & 0x1f) as u8,
            entry_size,
        }
    }

    /// Fails unless the context with this number has memory behind it.
    pub fn check(self, icm: &Icm, number: u32) -> Outcome {
        let index = u64::from(number) % (1 << self.log_entries);
        let address = self.base.wrapping_add(index * u64::from(self.entry_size));
        icm.find(address).map(drop).ok_or(Failure::NotMapped)
    }
}

/// The translation table.
pub struct Pages<'a> {
    pub memory: &'a GuestMemory,
    pub icm: &'a Icm,
    pub base: u64,
}

impl Pages<'_> {
    /// A page of the list that starts at `offset` in the table.
    pub fn get(&self, offset: u64, index: u64) -> Option<u64> {
        let address = self.base.checked_add(offset)?.checked_add(8 * index)?;
        page_at(self.memory, self.icm.find(address)?)
    }

    /// The buffer of a queue. `word` is from its context: the size of its pages on top, and their list below.
    pub fn queue(&self, word: u64, size: u64) -> Result<Buffer, Failure> {
        let (page_size, offset) = (PAGE << ((word >> 56) & 0x1f), word & 0xff_ffff_ffff);
        let pages = (0..size.div_ceil(page_size)).map(|index| self.get(offset, index));
        let pages = pages.collect::<Option<_>>().ok_or(Failure::NotMapped)?;
        Ok(Buffer::paged(page_size, pages, 0))
    }
}
