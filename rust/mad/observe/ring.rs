// SPDX-License-Identifier: GPL-2.0

//! A queue of bytes, of fixed capacity.

use kernel::prelude::*;
use rdma::os::memory::Pool;

/// What the rings of all captures occupy.
static RINGS: Pool = Pool::part_of_memory(16);

pub(super) struct Ring {
    bytes: KVVec<u8>,
    start: usize,
    len: usize,
}

impl Drop for Ring {
    fn drop(&mut self) {
        RINGS.give_back(self.bytes.len());
    }
}

impl Ring {
    pub(super) fn new(capacity: usize) -> Result<Self> {
        if !RINGS.take(capacity, 0) {
            return Err(ENOMEM);
        }
        let bytes = KVVec::zeroed(capacity, GFP_KERNEL_ACCOUNT);
        Ok(Self {
            bytes: bytes.inspect_err(|_| RINGS.give_back(capacity))?,
            start: 0,
            len: 0,
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn room(&self) -> usize {
        self.bytes.len().saturating_sub(self.len)
    }

    /// The `len` bytes that lie `offset` after the first, in two pieces.
    fn span(&mut self, offset: usize, len: usize) -> Option<(&mut [u8], &mut [u8])> {
        let at = (self.start.checked_add(offset)?).checked_rem(self.bytes.len())?;
        let (wrapped, straight) = self.bytes.split_at_mut_checked(at)?;
        let first = len.min(straight.len());
        Some((
            straight.get_mut(..first)?,
            wrapped.get_mut(..len.checked_sub(first)?)?,
        ))
    }

    /// Appends `bytes`, if there is room.
    pub(super) fn push(&mut self, bytes: &[u8]) -> Option<()> {
        self.room().checked_sub(bytes.len())?;
        let (first, second) = self.span(self.len, bytes.len())?;
        let (head, tail) = bytes.split_at_checked(first.len())?;
        first.copy_from_slice(head);
        second.copy_from_slice(tail);
        self.len = self.len.checked_add(bytes.len())?;
        Some(())
    }

    /// Fills `to` from the front, if there is that much.
    pub(super) fn pop(&mut self, to: &mut [u8]) -> Option<()> {
        let rest = self.len.checked_sub(to.len())?;
        let (first, second) = self.span(0, to.len())?;
        let (head, tail) = to.split_at_mut_checked(first.len())?;
        head.copy_from_slice(first);
        tail.copy_from_slice(second);
        self.start = (self.start.checked_add(to.len())?).checked_rem(self.bytes.len())?;
        self.len = rest;
        Some(())
    }
}
