// SPDX-License-Identifier: GPL-2.0

//! A message between its post and its end.

use super::Completed;
use crate::{address::Ah, sys};
use kernel::{
    error::to_result,
    new_spinlock,
    prelude::*,
    sync::{Arc, SpinLock},
};

// A buffer's two context pointers hold a [`Keep`] and a 64-bit cookie.
static_assert!(size_of::<*mut c_void>() == size_of::<u64>());

/// A buffer that has not been freed, and its address handle.
pub(super) struct Live {
    raw: *mut sys::ib_mad_send_buf,
    ah: Arc<Ah>,
}

// SAFETY: The pointer is only given to `ib_modify_mad`, which any thread may call.
unsafe impl Send for Live {}

/// It is emptied before its buffer is freed.
type Ticket = SpinLock<Option<Live>>;

/// A post that can be cancelled, or given another timeout. Dropping this leaves the post alone, and
/// it may outlive the agent. Its methods do not sleep, and give `EINVAL` once the post has ended.
///
/// # Examples
///
/// ```
/// use rdma::agent::Posted;
///
/// /// Waits as long as the peer has asked for, or gives up if that is too long.
/// fn peer_needs(request: &Posted, time_ms: u32) -> Result {
///     match time_ms {
///         ..=60_000 => request.set_timeout(time_ms),
///         _ => request.cancel(),
///     }
/// }
/// ```
pub struct Posted(Arc<Ticket>);

impl Posted {
    /// Prepares to track `raw`, whose context must then hold [`Self::keep`].
    pub(super) fn new(raw: *mut sys::ib_mad_send_buf, ah: Arc<Ah>) -> Result<Self> {
        Arc::pin_init(new_spinlock!(Some(Live { raw, ah })), GFP_KERNEL).map(Self)
    }

    pub(super) fn keep(&self) -> Keep {
        Keep::Ticket(self.0.clone())
    }

    /// Ends the post with `ECANCELED`. The handler hears of that later, and not within this call.
    pub fn cancel(&self) -> Result {
        self.modify(0)
    }

    /// Waits this long from now for the response, and as long after each retry that remains.
    pub fn set_timeout(&self, timeout_ms: u32) -> Result {
        self.modify(timeout_ms.clamp(1, c_int::MAX as u32))
    }

    fn modify(&self, timeout_ms: u32) -> Result {
        let ticket = self.0.lock();
        let raw = ticket.as_ref().ok_or(EINVAL)?.raw;
        // SAFETY: `Sent` empties the ticket under this lock before it frees the buffer, which keeps
        // its agent alive. The function neither sleeps nor calls a handler.
        to_result(unsafe { sys::ib_modify_mad(raw, timeout_ms) })
    }
}

/// What a posted buffer keeps alive.
pub(super) enum Keep {
    Ah(Arc<Ah>),
    Ticket(Arc<Ticket>),
}

// Both kinds of pointer are even, which leaves a bit to tell them apart.
static_assert!(align_of::<Ah>() > 1 && align_of::<Ticket>() > 1);

impl Keep {
    /// The context of a buffer, which [`Sent`] takes apart again.
    #[inline]
    pub(super) fn into_context(self, cookie: u64) -> [*mut c_void; 2] {
        let kept: *const c_void = match self {
            Self::Ah(ah) => ah.into_raw().cast(),
            Self::Ticket(ticket) => ticket.into_raw().wrapping_byte_add(1).cast(),
        };
        [kept.cast_mut(), cookie as *mut c_void]
    }
}

/// The cookie of a buffer.
///
/// # Safety
///
/// `raw` must be a live buffer whose context is from [`Keep::into_context`].
#[inline]
pub(super) unsafe fn cookie(raw: *mut sys::ib_mad_send_buf) -> u64 {
    // SAFETY: The caller vouches for the buffer, whose context no longer changes.
    let [_, cookie] = unsafe { (*raw).context };
    cookie as u64
}

/// A buffer that has come back from a post.
///
/// # Invariants
///
/// The buffer's context is from [`Keep::into_context`], and the MAD layer has finished with it.
pub(super) struct Sent(*mut sys::ib_mad_send_buf);

impl Sent {
    /// # Safety
    ///
    /// The invariant must hold, and the buffer must not be used again.
    #[inline]
    pub(super) unsafe fn new(raw: *mut sys::ib_mad_send_buf) -> Self {
        Self(raw)
    }

    #[inline]
    pub(super) fn completed(&self, result: Result, vendor_error: u32) -> Completed<'_> {
        // SAFETY: By the invariant the buffer is ours, and it was made with room for a header.
        unsafe {
            Completed {
                cookie: cookie(self.0),
                header: &*(*self.0).mad.cast(),
                retries: (*self.0).retries as u32,
                result,
                vendor_error,
            }
        }
    }

    /// Frees the buffer, and passes its address handle to `release`.
    #[inline]
    pub(super) fn free(self, release: impl FnOnce(Arc<Ah>)) {
        // SAFETY: By the invariant the buffer is ours, and its first context is a `Keep`. The
        // address handle goes first, while the buffer still keeps the agent and its port open.
        unsafe {
            let [kept, _] = (*self.0).context;
            if kept.addr() & 1 == 0 {
                release(Arc::from_raw(kept.cast::<Ah>()));
            } else {
                let ticket = Arc::from_raw(kept.byte_sub(1).cast::<Ticket>());
                let live = ticket.lock().take();
                // This may sleep, so it comes after the lock's release.
                if let Some(live) = live {
                    release(live.ah);
                }
            }
            sys::ib_free_send_mad(self.0);
        }
    }
}
