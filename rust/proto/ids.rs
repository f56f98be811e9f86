// SPDX-License-Identifier: GPL-2.0

//! Agent ids: the upper half of the TIDs that an agent's requests carry.

use crate::store::{hash, Arena, Heap, NoMemory};

/// The largest id. The top byte is left to mlx4, which marks virtual functions with it.
pub const MAX_ID: u32 = 0x00ff_ffff;

/// Hands out ids in a cycle, so that a late response seldom finds a new agent under an old id.
pub struct Ids<H: Heap> {
    used: Arena<u32, H, 16>,
    last: u32,
}

impl<H: Heap> Ids<H> {
    /// Starts the cycle after `last`.
    pub const fn after(last: u32) -> Self {
        Self {
            used: Arena::new(),
            last,
        }
    }

    /// Takes the next id that is not in use.
    pub fn take(&mut self, heap: &H) -> Result<u32, NoMemory> {
        // The arena holds fewer entries than there are ids, so the search ends.
        self.used.reserve(heap)?;
        loop {
            let id = (self.last % MAX_ID).wrapping_add(1);
            self.last = id;
            if self.find(id).is_none() {
                let index = self.used.insert(id).map_err(|_| NoMemory)?;
                self.used.set_key(index, hash(0, id.into(), 0));
                return Ok(id);
            }
        }
    }

    /// Gives an id back.
    pub fn release(&mut self, id: u32) {
        if let Some(index) = self.find(id) {
            self.used.remove(index);
            self.used.trim(index);
        }
        self.used.take_pages();
    }

    /// Whether some agent has `id`.
    pub fn is_taken(&self, id: u32) -> bool {
        self.find(id).is_some()
    }

    fn find(&self, id: u32) -> Option<u32> {
        self.used.find(hash(0, id.into(), 0), |&used| used == id)
    }
}
