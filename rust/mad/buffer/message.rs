// SPDX-License-Identifier: GPL-2.0

//! The RMPP segments that `rmpp_list` links behind a received packet.
//!
//! A segment of a short message stays in the packet that it came in. Those of a long one are copied
//! into blocks, which saves a third of the memory and nearly every allocation.

use super::{packet::Head, Packet};
use crate::sys;
use core::{mem::offset_of, ptr::NonNull};
use kernel::{bindings, container_of, prelude::*};
use mad_proto::{
    rmpp::Message,
    wire::{Mad, MAD_SIZE},
};
use rdma::os::memory::{Cache, Pool};

/// A segment after the first. It lies in a block, or takes the place of the start of a [`Head`].
///
/// # Invariants
///
/// The bytes that `buffer` points to are as many as the first packet's, and lie in the same
/// allocation. That has `room` more unused places of a block right behind this one.
#[repr(C)]
struct Follower {
    room: u32,
    starts_allocation: bool,
    buffer: sys::ib_mad_recv_buf,
}

static_assert!(offset_of!(Follower, buffer) == offset_of!(Head, public.recv_buf));

#[repr(C)]
struct Place {
    follower: Follower,
    mad: Mad,
}

const PLACES_PER_BLOCK: u32 = 13;
/// From this many segments on, a block that stays nearly empty is a small part of the message.
const LONG: u32 = 32;
/// What a place occupies, with its part of what the slab allocator adds to a block.
const PLACE_BYTES: usize = size_of::<[Place; PLACES_PER_BLOCK as usize]>()
    .next_power_of_two()
    .div_ceil(PLACES_PER_BLOCK as usize);

/// What the unfinished messages of all QPs occupy.
static REASSEMBLY: Pool = Pool::part_of_memory(8);

pub(super) static BLOCKS: Cache = Cache::new();

pub(super) fn create_cache() -> Result {
    let size = size_of::<[Place; PLACES_PER_BLOCK as usize]>();
    BLOCKS.create(c"ib_mad_segments", size, 0..size)
}

impl Packet {
    /// The memory that the whole message occupies.
    pub(crate) fn memory(&self) -> usize {
        self.head().memory as usize
    }

    /// Whether the next segment belongs in a block.
    fn is_long(&self) -> bool {
        self.head().count >= LONG && self.bytes().len() == MAD_SIZE
    }

    /// Copies the whole message. May sleep.
    pub(crate) fn try_clone(&self) -> Result<Self> {
        let clone = |bytes| Self::allocate(self.bytes().len(), self.arrival(), bytes);
        let mut copy = clone(self.bytes())?;
        for packet in self.later_packets() {
            copy.append(clone(packet)?);
        }
        copy.set_len(self.head().public.mad_len as usize);
        Ok(copy)
    }

    /// Copies what follows the first `headers` bytes of each packet, without the padding. May sleep.
    pub(crate) fn data(&self, headers: usize) -> Result<KVVec<u8>> {
        let len = (self.head().public.mad_len as usize).saturating_sub(headers);
        let mut data = KVVec::with_capacity(len, GFP_KERNEL)?;
        for packet in Iterator::chain(core::iter::once(self.first()), self.later_packets()) {
            let rest = packet
                .iter()
                .skip(headers)
                .take(len.saturating_sub(data.len()));
            for &byte in rest {
                data.push_within_capacity(byte)?;
            }
        }
        Ok(data)
    }

    fn later_packets(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: By its invariant a follower has so many bytes, which last as long as `self`.
        self.followers().map(|follower| unsafe {
            let bytes = (*follower).buffer.__bindgen_anon_1.mad.cast();
            core::slice::from_raw_parts(bytes, self.mad_size())
        })
    }

    /// Nothing of a follower is read once it has been yielded.
    fn followers(&self) -> impl Iterator<Item = *mut Follower> + '_ {
        let public = &self.head().public;
        let (end, mut link) = (&raw const public.rmpp_list, public.recv_buf.list.next);
        core::iter::from_fn(move || {
            // SAFETY: By the invariant of `Packet`, any other link is that of a follower of ours.
            (!core::ptr::eq(link, end)).then(|| unsafe {
                let follower = follower_of(link);
                link = (*link).next;
                follower
            })
        })
    }

    /// # Safety
    ///
    /// `follower` must be in no list, and otherwise keep its invariant. The packet takes it over.
    unsafe fn link(&mut self, follower: *mut Follower, memory: usize) {
        let head = self.0.as_ptr();
        // SAFETY: The head and all that it links are ours, and the caller gives up the follower.
        unsafe {
            let list = &raw mut (*head).public.rmpp_list;
            let link = &raw mut (*follower).buffer.list;
            let prev = core::mem::replace(&mut (*list).prev, link);
            link.write(bindings::list_head { next: list, prev });
            (*prev).next = link;
            (*head).count = (*head).count.saturating_add(1);
            (*head).memory = (*head).memory.saturating_add(memory as u32);
        }
    }

    /// # Safety
    ///
    /// This must be the last reference, and its list must not be used again.
    pub(super) unsafe fn free_followers(&mut self) {
        if self.head().count == 1 {
            return;
        }
        // An allocation is freed once the walk has left it.
        let mut current = core::ptr::null_mut();
        for follower in self.followers() {
            // SAFETY: The follower is ours, and `kfree` takes any slab object, or null.
            unsafe {
                if (*follower).starts_allocation {
                    bindings::kfree(core::mem::replace(&mut current, follower).cast());
                }
            }
        }
        // SAFETY: Likewise.
        unsafe { bindings::kfree(current.cast()) };
    }
}

/// # Safety
///
/// `link` must be that of a follower.
unsafe fn follower_of(link: *mut bindings::list_head) -> *mut Follower {
    // SAFETY: The caller vouches for what contains the link.
    unsafe {
        container_of!(
            container_of!(link, sys::ib_mad_recv_buf, list),
            Follower,
            buffer
        )
    }
}

impl Packet {
    /// Copies the next segment of a long message into a block, and tells whether it has.
    fn append_copy(&mut self, mad: &Mad) -> bool {
        let head = self.head();
        if !self.is_long() {
            return false;
        }
        // SAFETY: With more than one packet, the last link is a follower's. By its invariant any
        // room behind it is ours, as is a new block. Every field of the place is written.
        unsafe {
            let last = follower_of(head.public.rmpp_list.prev);
            let (place, room) = match (*last).room.checked_sub(1) {
                Some(room) => (last.cast::<Place>().add(1), room),
                None => match BLOCKS.allocate().map(NonNull::cast) {
                    Ok(block) => (block.as_ptr(), const { PLACES_PER_BLOCK - 1 }),
                    Err(_) => return false,
                },
            };
            let (follower, bytes) = (&raw mut (*place).follower, &raw mut (*place).mad);
            bytes.copy_from_nonoverlapping(mad, 1);
            (&raw mut (*follower).room).write(room);
            (&raw mut (*follower).starts_allocation).write((*last).room == 0);
            (&raw mut (*follower).buffer.grh).write(head.public.recv_buf.grh);
            (&raw mut (*follower).buffer.__bindgen_anon_1.mad).write(bytes.cast());
            self.link(place.cast(), PLACE_BYTES);
        }
        true
    }
}

impl Message for Packet {
    fn mad(&self) -> &Mad {
        Packet::mad(self)
    }

    fn mad_size(&self) -> usize {
        Packet::mad_size(self)
    }

    fn footprint(&self) -> usize {
        match self.is_long() {
            true => PLACE_BYTES,
            false => size_of::<Head>().wrapping_add(self.bytes().len()),
        }
    }

    fn reserve(bytes: usize, spare: usize) -> bool {
        REASSEMBLY.take(bytes, spare)
    }

    fn unreserve(bytes: usize) {
        REASSEMBLY.give_back(bytes);
    }

    fn append(&mut self, segment: Self) {
        // Readers of the list take every buffer to be as large as the first.
        let fits = segment.head().count == 1 && segment.bytes().len() >= self.mad_size();
        if fits && !self.append_copy(segment.mad()) {
            let (memory, follower) = (segment.memory(), segment.into_raw().cast::<Follower>());
            // SAFETY: The head is ours, and links no other. Nothing reads it as a head again.
            unsafe {
                (&raw mut (*follower).room).write(0);
                (&raw mut (*follower).starts_allocation).write(true);
                self.link(follower, memory);
            }
        }
    }

    fn set_len(&mut self, len: usize) {
        // SAFETY: By the invariant the head is ours.
        unsafe { (*self.0.as_ptr()).public.mad_len = len as c_int };
    }
}
