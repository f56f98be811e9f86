// SPDX-License-Identifier: GPL-2.0

//! Bitmaps.

use crate::{
    alloc::{AllocError, Flags},
    prelude::*,
};

/// A small set of numbers below a limit. Numbers past the limit are ignored.
pub struct BitmapVec(KVec<bool>);

impl BitmapVec {
    /// Makes `len` clear bits.
    pub fn new(len: usize, flags: Flags) -> Result<Self, AllocError> {
        KVec::from_elem(false, len, flags).map(Self)
    }

    /// The first clear bit from `start` on.
    pub fn next_zero_bit(&self, start: usize) -> Option<usize> {
        (start..self.0.len()).find(|&index| self.0.get(index) == Some(&false))
    }

    /// Sets a bit.
    pub fn set_bit(&mut self, index: usize) {
        self.put(index, true);
    }

    /// Clears a bit.
    pub fn clear_bit(&mut self, index: usize) {
        self.put(index, false);
    }

    fn put(&mut self, index: usize, value: bool) {
        if let Some(bit) = self.0.get_mut(index) {
            *bit = value;
        }
    }
}
