// SPDX-License-Identifier: GPL-2.0

//! A MAD or a whole RMPP message that has arrived.

use crate::{
    address::Arrival,
    device::Port,
    os::{cgroup::Cgroup, task},
    sys,
};
use core::ptr::NonNull;
use kernel::{container_of, ffi::c_uint};
use mad_proto::wire::{class, Mad};

/// A received message. It may be kept after its agent and its device have gone.
///
/// # Invariants
///
/// This owns the receive. Its list links at least one buffer, each of `mad_seg_size` bytes, which
/// is at least the size of a [`Mad`].
pub struct Received(NonNull<sys::ib_mad_recv_wc>);

// SAFETY: A receive may be read and freed from any thread.
unsafe impl Send for Received {}
// SAFETY: It never changes.
unsafe impl Sync for Received {}

impl Received {
    /// Takes over a receive. Its completion is copied at once: the C MAD layer keeps that of a
    /// local SMP on its stack.
    ///
    /// # Safety
    ///
    /// `raw` must be the argument of a receive handler that is still running.
    pub(super) unsafe fn from_raw(raw: *mut sys::ib_mad_recv_wc, port: &Port) -> (Self, Arrival) {
        // SAFETY: During the handler the completion is valid, and the GRH is null or valid.
        unsafe {
            let grh = (*raw).recv_buf.grh.cast::<[u8; 40]>().as_ref();
            let arrival = Arrival::new(port, &*(*raw).wc, grh);
            (Self(NonNull::new_unchecked(raw)), arrival)
        }
    }

    /// The C receive.
    #[inline]
    pub fn as_raw(&self) -> *mut sys::ib_mad_recv_wc {
        self.0.as_ptr()
    }

    #[inline]
    fn raw(&self) -> &sys::ib_mad_recv_wc {
        // SAFETY: By the invariant the receive is ours.
        unsafe { self.0.as_ref() }
    }

    /// The first packet, or the first 256 bytes of it.
    #[inline]
    pub fn mad(&self) -> &Mad {
        // SAFETY: By the invariant the buffer is large enough, and any bytes are a valid `Mad`.
        unsafe { &*self.raw().recv_buf.__bindgen_anon_1.mad.cast() }
    }

    /// The first packet, as far as it is part of the message.
    #[inline]
    pub fn first_packet(&self) -> &[u8] {
        let len = self.size().min(self.packet_size());
        // SAFETY: By the invariant the buffer has `packet_size` bytes.
        unsafe { core::slice::from_raw_parts(self.raw().recv_buf.__bindgen_anon_1.mad.cast(), len) }
    }

    /// The length of the message, with its headers counted once.
    #[inline]
    pub fn size(&self) -> usize {
        self.raw().mad_len as c_uint as usize
    }

    /// The size of one packet.
    #[inline]
    pub fn packet_size(&self) -> usize {
        self.raw().mad_seg_size
    }

    /// Charges its memory to `cgroup` until it is dropped. May sleep. The C MAD layer allocates
    /// from caches that cannot be charged, so there this does nothing.
    pub fn charge_to(&self, cgroup: &Cgroup) {
        for piece in self.pieces() {
            // SAFETY: By the invariant the piece is ours. Both layers keep packets in slab objects.
            unsafe { cgroup.charge(piece.as_ptr().cast()) };
            task::yield_if_needed();
        }
    }

    /// The message in pieces: the first packet whole, and then the data of each other one.
    #[inline]
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let (head, size) = (&raw const self.raw().rmpp_list, self.packet_size());
        let headers = class::data_offset(self.mad().header.class);
        let (mut link, mut skip, mut left) = (self.raw().rmpp_list.next, 0, self.size());
        core::iter::from_fn(move || {
            if left == 0 || core::ptr::eq(link, head) {
                return None;
            }
            // SAFETY: By the invariant, every link but the head is in a buffer of `size` bytes.
            let packet = unsafe {
                let buffer = container_of!(link, sys::ib_mad_recv_buf, list);
                link = (*link).next;
                core::slice::from_raw_parts((*buffer).__bindgen_anon_1.mad.cast::<u8>(), size)
            };
            let piece = packet.get(core::mem::replace(&mut skip, headers)..)?;
            let piece = piece.get(..left).unwrap_or(piece);
            left = left.saturating_sub(piece.len());
            Some(piece)
        })
    }
}

impl Drop for Received {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: By the invariant the receive is ours.
        unsafe { sys::ib_free_recv_mad(self.as_raw()) }
    }
}
