// SPDX-License-Identifier: GPL-2.0

//! The data of an RMPP message that is to be sent.

use core::cell::UnsafeCell;
use kernel::{alloc::Flags, prelude::*};
use mad_proto::rmpp::{self, Layout};

/// The unit in which segments are allocated, and the most units in one group.
const CHUNK: usize = 4096;
const GROUP: usize = 512;

/// The data of an RMPP message. However long it is, no allocation is larger than a few pages.
pub(super) struct Segments {
    pub(super) layout: Layout,
    /// The data bytes in each segment.
    pub(super) size: usize,
    per_chunk: usize,
    groups: KVec<KVec<KVec<UnsafeCell<u8>>>>,
}

impl Segments {
    pub(super) fn new(
        mad_size: usize,
        headers: usize,
        data: usize,
        flags: Flags,
    ) -> Result<KBox<Self>> {
        let error = if data > rmpp::MAX_PAYLOAD {
            EMSGSIZE
        } else {
            EINVAL
        };
        let layout = Layout::new(mad_size, headers, data).ok_or(error)?;
        let size = mad_size.saturating_sub(headers);
        let per_chunk = const { CHUNK - 1 }.checked_div(size).ok_or(EINVAL)?;
        let (mut groups, mut left) = (KVec::new(), layout.count() as usize);
        while left != 0 {
            let chunks = left.div_ceil(per_chunk).min(GROUP);
            let mut group = KVec::with_capacity(chunks, flags)?;
            for _ in 0..chunks {
                let count = left.min(per_chunk);
                left = left.saturating_sub(count);
                // The spare byte keeps two chunks from looking like one to `fill_segments`.
                let len = count.saturating_mul(size).saturating_add(1);
                group.push_within_capacity(KVec::zeroed(len, flags)?)?;
            }
            groups.push(group, flags)?;
        }
        let this = Self {
            layout,
            size,
            per_chunk,
            groups,
        };
        Ok(KBox::new(this, flags)?)
    }

    /// The `size` bytes of segment `number`, counted from 1.
    pub(super) fn get(&self, number: u32) -> Option<*mut u8> {
        let index = number.checked_sub(1)? as usize;
        let chunk = index.checked_div(self.per_chunk)?;
        let offset = index.checked_rem(self.per_chunk)?.checked_mul(self.size)?;
        let bytes = self
            .groups
            .get(chunk / GROUP)?
            .get(chunk % GROUP)?
            .get(offset..)?;
        Some(UnsafeCell::raw_get(bytes.get(..self.size)?.as_ptr()))
    }
}
