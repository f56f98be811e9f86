// SPDX-License-Identifier: GPL-2.0

//! A MAD or a whole RMPP message that has arrived.

use super::Endpoint;
use crate::{
    address::{Address, Arrival},
    device::Port,
    os::{cgroup::Cgroup, task},
    sys,
};
use core::ptr::NonNull;
use kernel::{container_of, prelude::*, sync::atomic::Atomic};
use mad_proto::wire::{class, Mad};

/// A received message. It may be kept after its agent and its device have gone.
///
/// # Invariants
///
/// This owns the receive. Its list links at least one buffer, each of `mad_seg_size` bytes, which
/// is at least the size of a [`Mad`]. Other agents may be reading it too. If `is_shareable`, it is the
/// start of an `ib_mad_shared_recv`. If `has_grh`, its completion and its GRH live as long as it does.
///
/// # Examples
///
/// ```
/// use rdma::agent::Received;
///
/// fn bytes_of(message: &Received) -> Result<KVVec<u8>> {
///     let mut bytes = KVVec::with_capacity(message.size(), GFP_KERNEL)?;
///     for piece in message.pieces() {
///         bytes.extend_from_slice(piece, GFP_KERNEL)?;
///     }
///     Ok(bytes)
/// }
///
/// fn describe(message: &Received) {
///     pr_info!("{:?}, in {} bytes of memory\n", message.mad().header, message.memory());
///     pr_info!("{} of {} bytes at first\n", message.first_packet().len(), message.packet_size());
/// }
/// ```
pub struct Received {
    raw: NonNull<sys::ib_mad_recv_wc>,
    memory: u32,
    is_shareable: bool,
    has_grh: bool,
}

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
    /// `raw` must be the argument of a receive handler of `agent` that is still running.
    pub(super) unsafe fn from_raw(
        raw: *mut sys::ib_mad_recv_wc,
        agent: Endpoint<'_>,
    ) -> (Self, Arrival) {
        let is_shareable = agent.extensions.is_some();
        // SAFETY: During the handler the completion is valid, and the GRH is null or valid. With the
        // extensions, every agent registers with `IB_MAD_SHARED_RECV`.
        unsafe {
            let grh = (*raw).recv_buf.grh.cast::<[u8; 40]>().as_ref();
            let arrival = Arrival::new(agent.port, &*(*raw).wc, grh);
            let memory = match is_shareable {
                true => (*raw.cast::<sys::ib_mad_shared_recv>()).memory,
                false => memory_on_c(&*raw, agent.port.mad_size()),
            };
            let raw = NonNull::new_unchecked(raw);
            (
                Self {
                    raw,
                    memory,
                    is_shareable,
                    has_grh: grh.is_some() && arrival.grh().is_some(),
                },
                arrival,
            )
        }
    }

    /// The C receive, which must not be written to.
    #[inline]
    #[doc(hidden)]
    pub fn as_raw(&self) -> *mut sys::ib_mad_recv_wc {
        self.raw.as_ptr()
    }

    #[inline]
    fn raw(&self) -> &sys::ib_mad_recv_wc {
        // SAFETY: By the invariant the receive is ours.
        unsafe { self.raw.as_ref() }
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

    /// [`Arrival::reply_address`], for a message with a GRH that came to `port`, at any later time.
    /// May sleep.
    #[doc(hidden)]
    pub fn routed_reply_address(&self, port: &Port) -> Result<Address> {
        if !self.has_grh {
            return Err(EINVAL);
        }
        // SAFETY: By the invariant both are alive: only a local SMP's completion is on the stack.
        let (wc, grh) = unsafe { (&*self.raw().wc, &*self.raw().recv_buf.grh.cast()) };
        Arrival::new(port, wc, Some(grh)).reply_address(port)
    }

    /// The kernel memory that it occupies.
    #[inline]
    pub fn memory(&self) -> usize {
        self.memory as usize
    }

    /// A count that is zero at first, and is the same for all agents that have this message.
    #[doc(hidden)]
    pub fn holders(&self) -> Option<&Atomic<i32>> {
        let shared = self.as_raw().cast::<sys::ib_mad_shared_recv>();
        // SAFETY: By the invariant the field exists, and everyone uses it as an atomic `int`.
        (self.is_shareable).then(|| unsafe { &*(&raw const (*shared).holders).cast() })
    }

    /// Charges its memory to `cgroup` until it is dropped, if that has room to spare. May sleep. The
    /// C MAD layer allocates from caches that cannot be charged, so there this does nothing.
    #[doc(hidden)]
    pub fn charge_to(&self, cgroup: &Cgroup) {
        if !cgroup.has_room_for(self.memory()) {
            return;
        }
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

/// The C MAD layer allocates each packet by itself, with a head and a `buffer` for the largest MAD.
fn memory_on_c(raw: &sys::ib_mad_recv_wc, buffer: usize) -> u32 {
    // Segments repeat up to 64 bytes of headers.
    let data = raw.mad_seg_size.saturating_sub(64).max(1);
    let packets = (raw.mad_len as c_uint as usize)
        .saturating_sub(64)
        .div_ceil(data)
        .max(1);
    let bytes = packets.saturating_mul(buffer.saturating_add(1).next_power_of_two());
    bytes.try_into().unwrap_or(u32::MAX)
}

impl Drop for Received {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: By the invariant the receive is ours.
        unsafe { sys::ib_free_recv_mad(self.as_raw()) }
    }
}
