// SPDX-License-Identifier: GPL-2.0

//! The fields of commands and contexts, which the driver's `mlx5_ifc.h` gives in bits.

use crate::bytes::Fields;

/// An offset from the top bit of the first word, and a width. A field lies within one word.
#[derive(Clone, Copy)]
pub struct Field(pub usize, pub usize);

impl Field {
    /// The offset of the word, and the shift and mask of the field in it.
    fn place(self) -> (usize, usize, u32) {
        let Self(offset, width) = self;
        (
            offset / 32 * 4,
            32 - offset % 32 - width,
            u32::MAX >> (32 - width),
        )
    }

    pub fn get(self, bytes: &[u8]) -> u32 {
        let (at, shift, mask) = self.place();
        (bytes.be32(at) >> shift) & mask
    }

    pub fn set(self, bytes: &mut [u8], value: u32) {
        let (at, shift, mask) = self.place();
        bytes.put32(
            at,
            bytes.be32(at) & !(mask << shift) | ((value & mask) << shift),
        );
    }
}
