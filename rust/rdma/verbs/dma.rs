// SPDX-License-Identifier: GPL-2.0

//! Packet buffers that stay mapped for DMA.

use crate::{device::Port, sys};
use core::{cell::UnsafeCell, ptr::NonNull};
use kernel::{bindings::dma_data_direction, error::to_result, prelude::*};

pub(super) const TO_DEVICE: c_int = dma_data_direction::DMA_TO_DEVICE.0 as c_int;
pub(super) const FROM_DEVICE: c_int = dma_data_direction::DMA_FROM_DEVICE.0 as c_int;

/// The unit of allocation and of mapping. `kmalloc` aligns it to its size.
const CHUNK: usize = 4096;

struct Chunk {
    memory: KBox<UnsafeCell<[u8; CHUNK]>>,
    dma: u64,
}

/// One packet's buffer. It shares no cache line with another.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub(super) cpu: NonNull<u8>,
    pub(super) dma: u64,
}

/// The buffers of one queue.
///
/// # Invariants
///
/// Every chunk is mapped on `port` in `direction`, and every slot is `size` initialised bytes of one.
pub(super) struct Slots {
    slots: KVec<Slot>,
    chunks: KVec<Chunk>,
    size: usize,
    direction: c_int,
    /// Most machines keep DMA coherent, and bounce nothing.
    needs_sync: bool,
    port: Port,
}

impl Slots {
    pub(super) fn new(port: &Port, count: u32, size: usize, direction: c_int) -> Result<Self> {
        let count = usize::from(u16::try_from(count)?);
        // SAFETY: The helper only reads constants.
        let alignment = unsafe { sys::rdma_helper_dma_alignment() };
        let stride = size.checked_next_multiple_of(alignment).ok_or(EINVAL)?;
        let per_chunk = CHUNK
            .checked_div(stride)
            .filter(|&n| n != 0)
            .ok_or(EINVAL)?;
        let mut this = Self {
            slots: KVec::with_capacity(count, GFP_KERNEL)?,
            chunks: KVec::with_capacity(count.div_ceil(per_chunk), GFP_KERNEL)?,
            size,
            direction,
            needs_sync: false,
            port: port.clone(),
        };
        while this.slots.len() < count {
            let memory = KBox::<UnsafeCell<[u8; CHUNK]>>::zeroed(GFP_KERNEL)?;
            let (cpu, mut dma) = (NonNull::from(&*memory).cast::<u8>(), 0);
            // SAFETY: The port is alive, and the chunk is `kmalloc` memory that `drop` unmaps.
            to_result(unsafe {
                sys::rdma_helper_dma_map(
                    port.raw_device(),
                    cpu.as_ptr().cast(),
                    CHUNK,
                    direction,
                    &raw mut dma,
                )
            })?;
            this.chunks.push_within_capacity(Chunk { memory, dma })?;
            // SAFETY: The port is alive, and the address is mapped on it.
            this.needs_sync |= unsafe { sys::rdma_helper_dma_need_sync(port.raw_device(), dma) };
            let wanted = count.saturating_sub(this.slots.len()).min(per_chunk);
            for offset in (0..CHUNK).step_by(stride).take(wanted) {
                this.slots.push_within_capacity(Slot {
                    // SAFETY: `offset` is below `CHUNK`.
                    cpu: unsafe { cpu.add(offset) },
                    dma: dma.wrapping_add(offset as u64),
                })?;
            }
        }
        Ok(this)
    }

    #[inline]
    pub(super) fn count(&self) -> u16 {
        self.slots.len() as u16
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub(super) fn get(&self, index: u16) -> Option<Slot> {
        self.slots.get(usize::from(index)).copied()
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
}

impl Drop for Slots {
    fn drop(&mut self) {
        for Chunk { memory, dma } in self.chunks.drain_all() {
            // SAFETY: By the invariant it is mapped, and its QP is destroyed or was never made.
            unsafe {
                sys::rdma_helper_dma_unmap(self.port.raw_device(), dma, CHUNK, self.direction)
            };
            drop(memory);
        }
    }
}
