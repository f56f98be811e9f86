// SPDX-License-Identifier: GPL-2.0

//! A MAD or an RMPP message on its way out.

use super::{
    posted::{Keep, Posted, Sent},
    registration::policy_flags,
    Endpoint,
};
use crate::{address::Ah, sys};
use core::{
    mem::ManuallyDrop,
    ptr::{null_mut, NonNull},
};
use kernel::{
    bindings,
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::Arc,
};
use mad_proto::{
    engine::Policy,
    wire::{Header, HEADER_SIZE},
};

/// The size and the receiver of a message.
///
/// # Examples
///
/// ```
/// use mad_proto::wire::{BASE_VERSION, HEADER_SIZE, MAD_SIZE};
/// use rdma::agent::{Endpoint, Outgoing, Shape};
///
/// const ONE_MAD: Shape = Shape {
///     qp: 1,
///     pkey_index: 0,
///     base_version: BASE_VERSION,
///     rmpp: false,
///     header_len: HEADER_SIZE,
///     data_len: MAD_SIZE - HEADER_SIZE,
///     accounted: false,
/// };
///
/// fn one_mad(agent: Endpoint<'_>, may_sleep: bool) -> Result<Outgoing<'_>> {
///     match may_sleep {
///         true => agent.create(&ONE_MAD),
///         false => agent.create_atomic(&ONE_MAD),
///     }
/// }
/// ```
#[derive(Clone, Copy)]
pub struct Shape {
    /// The remote QP.
    pub qp: u32,
    /// The partition.
    pub pkey_index: u16,
    /// The base version, which on an OPA port decides the size of a MAD.
    pub base_version: u8,
    /// Whether to send it by RMPP.
    pub rmpp: bool,
    /// The length of the headers. RMPP repeats these in every segment.
    pub header_len: usize,
    /// The length of the data after them.
    pub data_len: usize,
    /// Whether its memory counts against the calling task's cgroup.
    pub accounted: bool,
}

/// A zeroed message to fill and to post.
///
/// # Invariants
///
/// `raw` is an unposted buffer of the endpoint's agent, whose `mad` holds at least `len` bytes, and
/// `len` is at least the size of a [`Header`].
///
/// # Examples
///
/// ```
/// use kernel::sync::Arc;
/// use mad_proto::{engine::Policy, wire::Header};
/// use rdma::address::Ah;
/// use rdma::agent::{Endpoint, Outgoing, Posted};
///
/// /// Makes a request that follows redirects, and ends within 5 seconds.
/// fn ask(agent: Endpoint<'_>, mut mad: Outgoing<'_>, to: Arc<Ah>, cookie: u64) -> Result<Posted> {
///     mad.header().set_agent_id(agent.id());
///     mad.set_timeout(1000, 3);
///     mad.set_policy(&Policy { redirect: true, back_off: true, deadline_ms: 5000 })?;
///     mad.post_tracked(to, cookie)
/// }
///
/// /// Sends a vendor's RMPP message of ones, which expects no response.
/// fn tell(mut message: Outgoing<'_>, header: Header, oui: u32, to: Arc<Ah>) -> Result {
///     *message.header() = header;
///     message.bytes().get_mut(36..40).ok_or(EINVAL)?.copy_from_slice(&oui.to_be_bytes());
///     message.fill_segments(|piece| {
///         piece.fill(1);
///         Ok(())
///     })?;
///     message.post(to, 0)
/// }
/// ```
pub struct Outgoing<'a> {
    raw: NonNull<sys::ib_mad_send_buf>,
    len: usize,
    endpoint: Endpoint<'a>,
}

impl<'a> Endpoint<'a> {
    /// Allocates a message. May sleep.
    #[inline]
    pub fn create(self, shape: &Shape) -> Result<Outgoing<'a>> {
        self.allocate(shape, bindings::GFP_KERNEL)
    }

    /// Allocates a message without sleeping, as under a spinlock.
    pub fn create_atomic(self, shape: &Shape) -> Result<Outgoing<'a>> {
        self.allocate(shape, bindings::GFP_ATOMIC)
    }

    #[inline]
    fn allocate(self, shape: &Shape, mut gfp: bindings::gfp_t) -> Result<Outgoing<'a>> {
        if shape.header_len < HEADER_SIZE {
            return Err(EINVAL);
        }
        if shape.accounted {
            gfp |= bindings::GFP_KERNEL_ACCOUNT & !bindings::GFP_KERNEL;
        }
        let len = shape.header_len.saturating_add(shape.data_len);
        // The C MAD layer trusts these two to be sane.
        if shape.header_len >= mad_proto::wire::MAD_SIZE || len > c_int::MAX as usize / 2 {
            return Err(EINVAL);
        }
        // SAFETY: The agent is alive for `'a`, and so outlives the buffer unless that is posted.
        let raw = from_err_ptr(unsafe {
            sys::ib_create_send_mad(
                self.raw.as_ptr(),
                shape.qp,
                shape.pkey_index,
                shape.rmpp.into(),
                shape.header_len as c_int,
                shape.data_len as c_int,
                gfp,
                shape.base_version,
            )
        })?;
        // INVARIANT: Creation fails unless a plain MAD holds both headers and data.
        Ok(Outgoing {
            raw: NonNull::new(raw).ok_or(ENOMEM)?,
            len: if shape.rmpp { shape.header_len } else { len },
            endpoint: self,
        })
    }
}

impl Outgoing<'_> {
    #[inline]
    fn as_raw(&self) -> *mut sys::ib_mad_send_buf {
        self.raw.as_ptr()
    }

    /// The whole of a plain MAD, or the headers of an RMPP message.
    #[inline]
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: By the invariant `mad` holds `len` bytes, which are zeroed and ours until posted.
        unsafe { core::slice::from_raw_parts_mut((*self.as_raw()).mad.cast(), self.len) }
    }

    /// The common header.
    #[inline]
    pub fn header(&mut self) -> &mut Header {
        // SAFETY: As in `bytes`, and a header has no alignment and no invalid values.
        unsafe { &mut *(*self.as_raw()).mad.cast() }
    }

    /// Passes the data of an RMPP message to `fill`, a piece at a time. May sleep.
    pub fn fill_segments(&mut self, mut fill: impl FnMut(&mut [u8]) -> Result) -> Result {
        // SAFETY: By the invariant the buffer is ours.
        let (count, size, mut left) = unsafe {
            let raw = self.raw.as_ref();
            (raw.seg_count, raw.seg_size as usize, raw.data_len as usize)
        };
        // Our MAD layer keeps segments in zeroed blocks, with a gap after each block. The C one
        // allocates each segment by itself, and leaves it uninitialised.
        let is_ours = self.endpoint.extensions.is_some();
        // SAFETY: The function only looks the segment up, and each one asked for exists.
        let segment = |n: c_int| unsafe { sys::ib_get_rmpp_segment(self.as_raw(), n) }.cast::<u8>();
        let follows = |start: *mut u8, first: c_int, more: c_int| {
            let (last, offset) = (
                first.saturating_add(more),
                size.saturating_mul(more as usize),
            );
            is_ours && last <= count && segment(last) == start.wrapping_add(offset)
        };
        let (mut first, mut more): (c_int, c_int) = (1, 0);
        while first <= count {
            let start = segment(first);
            // Nearly every block has as many segments as the one before.
            if more == 0 || !follows(start, first, more) {
                more = 0;
                while follows(start, first, more.saturating_add(1)) {
                    more = more.saturating_add(1);
                }
            }
            first = first.saturating_add(more).saturating_add(1);
            let len = size.saturating_mul((more as usize).saturating_add(1));
            let len = len.min(left);
            left = left.saturating_sub(len);
            // SAFETY: The bytes lie in one allocation, and are ours until the buffer is posted.
            fill(unsafe {
                if !is_ours {
                    start.write_bytes(0, len);
                }
                core::slice::from_raw_parts_mut(start, len)
            })?;
            crate::os::task::yield_if_needed();
        }
        Ok(())
    }

    /// Waits `timeout_ms` for a response to each of 1 + `retries` attempts. The default is to
    /// expect none. For RMPP, `retries` also counts the attempts at each window.
    #[inline]
    pub fn set_timeout(&mut self, timeout_ms: u32, retries: u32) {
        // SAFETY: By the invariant the buffer is ours.
        let raw = unsafe { self.raw.as_mut() };
        raw.timeout_ms = timeout_ms.try_into().unwrap_or(c_int::MAX);
        raw.retries = retries.try_into().unwrap_or(c_int::MAX);
    }

    /// Replaces the agent's policy for this request. The C MAD layer gives `EOPNOTSUPP`.
    pub fn set_policy(&mut self, policy: &Policy) -> Result {
        let set = self.endpoint.extensions.and_then(|ops| ops.set_send_policy);
        // SAFETY: By the invariant the buffer is unposted.
        to_result(unsafe {
            set.ok_or(EOPNOTSUPP)?(self.as_raw(), policy_flags(policy), policy.deadline_ms)
        })
    }

    /// Sends the message to `ah`. On success, the handler hears of its end exactly once, with
    /// `cookie`. It may sleep for a directed SMP, and if it fails with the last reference to `ah`.
    #[inline]
    pub fn post(self, ah: Arc<Ah>, cookie: u64) -> Result {
        let raw_ah = self.usable(&ah)?;
        self.submit(raw_ah, Keep::Ah(ah), cookie)
    }

    /// Like [`Self::post`], but allocates a handle by which the post can be changed. May sleep.
    pub fn post_tracked(self, ah: Arc<Ah>, cookie: u64) -> Result<Posted> {
        let raw_ah = self.usable(&ah)?;
        let posted = Posted::new(self.as_raw(), ah)?;
        self.submit(raw_ah, posted.keep(), cookie).map(|()| posted)
    }

    #[inline]
    fn usable(&self, ah: &Ah) -> Result<*mut sys::ib_ah> {
        (ah.is_for(self.endpoint.port).then(|| ah.as_raw())).ok_or(EINVAL)
    }

    #[inline]
    fn submit(self, ah: *mut sys::ib_ah, keep: Keep, cookie: u64) -> Result {
        let raw = ManuallyDrop::new(self).as_raw();
        // SAFETY: The buffer is ours until the post succeeds. Both callers have put `ah` in `keep`,
        // which holds it until `Sent` frees the buffer.
        unsafe {
            (*raw).ah = ah;
            (*raw).context = keep.into_context(cookie);
            to_result(sys::ib_post_send_mad(raw, null_mut()))
                .inspect_err(|_| Sent::new(raw).free(drop))
        }
    }
}

impl Drop for Outgoing<'_> {
    fn drop(&mut self) {
        // SAFETY: By the invariant the buffer is unposted.
        unsafe { sys::ib_free_send_mad(self.as_raw()) }
    }
}
