// SPDX-License-Identifier: GPL-2.0

//! Packet buffers that stay mapped for DMA.

use crate::{device::Port, sys};
use core::{cell::UnsafeCell, ptr::NonNull};
use kernel::{bindings::dma_data_direction, error::to_result, prelude::*};

pub(super) const TO_DEVICE: c_int = dma_data_direction::DMA_TO_DEVICE.0 as c_int;
pub(super) const BIDIRECTIONAL: c_int = dma_data_direction::DMA_BIDIRECTIONAL.0 as c_int;

/// The largest unit of allocation and of mapping.
const CHUNK: usize = 16384;

struct Chunk {
    memory: KVec<UnsafeCell<u8>>,
    dma: u64,
}

/// One packet's buffer. It shares no cache line with another.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub(super) cpu: NonNull<u8>,
    pub(super) dma: u64,
}

/// The buffers of one queue. A slot's id is the number of its chunk, above its place in that.
///
/// # Invariants
///
/// Every chunk is mapped on `port` in `direction`, and holds a whole number of strides.
pub(super) struct Slots {
    chunks: KVec<Chunk>,
    size: usize,
    stride: usize,
    /// How many low bits of an id are the place.
    shift: u32,
    direction: c_int,
    /// Most machines keep DMA coherent, and bounce nothing.
    needs_sync: bool,
    port: Port,
}

impl Slots {
    pub(super) fn new(port: &Port, count: u32, size: usize, direction: c_int) -> Result<Self> {
        // SAFETY: The helper only reads constants.
        let alignment = unsafe { sys::rdma_helper_dma_alignment() };
        let stride = size.checked_next_multiple_of(alignment).ok_or(EINVAL)?;
        let per_chunk = CHUNK.checked_div(stride).filter(|&n| n != 0);
        let (per_chunk, mut left) = (per_chunk.ok_or(EINVAL)?, count as usize);
        let mut this = Self {
            chunks: KVec::with_capacity(left.div_ceil(per_chunk), GFP_KERNEL)?,
            size,
            stride,
            shift: per_chunk.next_power_of_two().ilog2(),
            direction,
            needs_sync: false,
            port: port.clone(),
        };
        while left != 0 {
            this.add_chunk(left.min(per_chunk).saturating_mul(stride))?;
            left = left.saturating_sub(per_chunk);
        }
        u16::try_from(this.id_limit())?;
        Ok(this)
    }

    /// `kmalloc` aligns the memory to the largest power of two that divides `len`.
    fn add_chunk(&mut self, len: usize) -> Result {
        let (mut memory, mut dma) = (KVec::<UnsafeCell<u8>>::zeroed(len, GFP_KERNEL)?, 0);
        let (device, cpu) = (self.port.raw_device(), memory.as_mut_ptr().cast());
        // SAFETY: The port is alive, and the chunk is `kmalloc` memory that `drop` unmaps.
        unsafe {
            to_result(sys::rdma_helper_dma_map(
                device,
                cpu,
                len,
                self.direction,
                &raw mut dma,
            ))?;
            self.needs_sync |= sys::rdma_helper_dma_need_sync(device, dma);
        }
        Ok(self.chunks.push_within_capacity(Chunk { memory, dma })?)
    }

    /// One more than the largest id.
    pub(super) fn id_limit(&self) -> usize {
        self.chunks.len().wrapping_shl(self.shift)
    }

    /// The id of every slot.
    pub(super) fn ids(&self) -> impl Iterator<Item = u16> + '_ {
        (0..self.id_limit() as u16).filter(|&id| self.get(id).is_some())
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        self.size
    }

    /// The slot has `size` initialised bytes.
    #[inline]
    pub(super) fn get(&self, id: u16) -> Option<Slot> {
        let number = usize::from(id).wrapping_shr(self.shift);
        let offset = (usize::from(id) ^ number.wrapping_shl(self.shift)).wrapping_mul(self.stride);
        let chunk = self.chunks.get(number)?;
        let bytes = chunk.memory.get(offset..).filter(|rest| !rest.is_empty())?;
        Some(Slot {
            cpu: NonNull::from(bytes).cast(),
            dma: chunk.dma.wrapping_add(offset as u64),
        })
    }

    /// Makes what the device wrote to one of these slots visible.
    #[inline]
    pub(super) fn take(&self, slot: Slot) {
        if self.needs_sync {
            let device = self.port.raw_device();
            // SAFETY: By the invariant, the range is mapped on this device in this direction.
            unsafe {
                sys::rdma_helper_dma_sync_for_cpu(device, slot.dma, self.size, self.direction)
            }
        }
    }

    /// Hands one of these slots to the device.
    #[inline]
    pub(super) fn give(&self, slot: Slot) {
        if self.needs_sync {
            let device = self.port.raw_device();
            // SAFETY: By the invariant, the range is mapped on this device in this direction.
            unsafe {
                sys::rdma_helper_dma_sync_for_device(device, slot.dma, self.size, self.direction)
            }
        }
    }

    /// Leaves the memory allocated and mapped for good, because the device may still use it.
    pub(super) fn leak(&mut self) {
        self.chunks.drain_all().for_each(core::mem::forget);
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        for Chunk { memory, dma } in self.chunks.drain_all() {
            // SAFETY: By the invariant it is mapped, and its QP is destroyed or was never made.
            unsafe {
                sys::rdma_helper_dma_unmap(
                    self.port.raw_device(),
                    dma,
                    memory.len(),
                    self.direction,
                )
            };
            drop(memory);
        }
    }
}
