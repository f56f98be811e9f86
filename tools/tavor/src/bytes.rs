// SPDX-License-Identifier: GPL-2.0

//! Big-endian fields at fixed offsets. Callers check a buffer's length once, before they use these.

pub trait Fields {
    fn array<const N: usize>(&self, at: usize) -> [u8; N];
    fn put(&mut self, at: usize, bytes: &[u8]);

    fn be16(&self, at: usize) -> u16 {
        u16::from_be_bytes(self.array(at))
    }

    fn be32(&self, at: usize) -> u32 {
        u32::from_be_bytes(self.array(at))
    }

    /// The low three bytes of the word at `at`: a queue number or a PSN.
    fn be24(&self, at: usize) -> u32 {
        self.be32(at) & LOW_24
    }

    fn be64(&self, at: usize) -> u64 {
        u64::from_be_bytes(self.array(at))
    }

    fn put16(&mut self, at: usize, value: u16) {
        self.put(at, &value.to_be_bytes());
    }

    fn put32(&mut self, at: usize, value: u32) {
        self.put(at, &value.to_be_bytes());
    }

    fn put64(&mut self, at: usize, value: u64) {
        self.put(at, &value.to_be_bytes());
    }
}

pub const LOW_24: u32 = 0xff_ffff;

impl Fields for [u8] {
    fn array<const N: usize>(&self, at: usize) -> [u8; N] {
        std::array::from_fn(|i| self[at + i])
    }

    fn put(&mut self, at: usize, bytes: &[u8]) {
        self[at..at + bytes.len()].copy_from_slice(bytes);
    }
}

/// Copies the bits of `mask` from `new` to `old`.
pub fn merge(old: &mut u8, new: u8, mask: u8) {
    *old = *old & !mask | new & mask;
}
