// SPDX-License-Identifier: GPL-2.0

//! A send buffer between the end of its post and its send handler.

use super::{Posted, SendBuffer, Sender};
use crate::{fifo::Turn, sys};
use core::{mem::ManuallyDrop, ops::Deref, ptr::NonNull};
use kernel::prelude::*;
use mad_proto::engine::Outcome;

/// A post whose outcome is known, and which the device has finished with.
pub(crate) struct Ended<A: Sender>(Posted<A>);

impl<A: Sender> Deref for Ended<A> {
    type Target = Posted<A>;

    fn deref(&self) -> &Posted<A> {
        &self.0
    }
}

impl<A: Sender> Ended<A> {
    pub(crate) fn new(mut posted: Posted<A>, outcome: Outcome, retries: u32) -> Self {
        let extras = posted.extras_mut();
        extras.retries = retries;
        extras.status = match outcome {
            Outcome::Success => (sys::IB_WC_SUCCESS, 0),
            Outcome::TimedOut => (sys::IB_WC_RESP_TIMEOUT_ERR, 0),
            Outcome::Cancelled => (sys::IB_WC_WR_FLUSH_ERR, 0),
            Outcome::Aborted(code) => (sys::IB_WC_REM_ABORT_ERR, code.into()),
            Outcome::Refused => (sys::IB_WC_LOC_QP_OP_ERR, 0),
            Outcome::RedirectLoop => (sys::IB_WC_REM_INV_REQ_ERR, 0),
            Outcome::Failed { status, vendor } => (status.into(), vendor),
        };
        Self(posted)
    }

    /// Its `ib_wc_status`.
    pub(crate) fn status(&self) -> u32 {
        self.extras().status.0
    }

    /// How many times it was sent again.
    pub(crate) fn retries(&self) -> u32 {
        self.extras().retries
    }

    /// Gives a client's buffer up for its completion, or frees one of the layer's own. May sleep.
    pub(crate) fn hand_back(mut self) -> Option<sys::ib_mad_send_wc> {
        self.0.extras_mut().reroute = None;
        let (send_buf, (status, vendor_err)) = (self.as_raw(), self.extras().status);
        // SAFETY: By the invariant of `Posted`, the client does not yet touch the buffer.
        unsafe { (*send_buf).retries = self.retries() as c_int };
        self.buffer()
            .own_ah
            .is_none()
            .then_some(sys::ib_mad_send_wc {
                send_buf,
                status,
                vendor_err,
            })
    }
}

/// A queue of ended posts, each with a mark. It runs through the buffers, so adding one cannot fail.
///
/// # Invariants
///
/// It owns the [`Ended`] of `first`, and of each `next` from there. `last` is the final one.
pub(crate) struct Chain<A: Sender> {
    first: Option<NonNull<SendBuffer<A>>>,
    last: Option<NonNull<SendBuffer<A>>>,
}

// SAFETY: By the invariant it owns only `Ended`s, which are `Send`.
unsafe impl<A: Sender> Send for Chain<A> {}

impl<A: Sender> Chain<A> {
    pub(crate) fn new() -> Self {
        Self {
            first: None,
            last: None,
        }
    }

    /// The mark of the first.
    pub(crate) fn first_mark(&self) -> Option<Turn> {
        // SAFETY: By the invariant the buffer and its extras are ours.
        (self.first).map(|first| unsafe { (*first.as_ref().extras.get()).mark })
    }

    pub(crate) fn push(&mut self, ended: Ended<A>, mark: Turn) {
        let mut posted = ManuallyDrop::new(ended.0);
        (posted.extras_mut().mark, posted.extras_mut().next) = (mark, None);
        match self.last.replace(posted.0) {
            // SAFETY: By the invariant that buffer and its extras are ours.
            Some(last) => unsafe { (*last.as_ref().extras.get()).next = Some(posted.0) },
            None => self.first = Some(posted.0),
        }
    }

    pub(crate) fn pop(&mut self) -> Option<Ended<A>> {
        // INVARIANT: The chain passes on the hold that `push` was given.
        let posted = Posted(self.first?);
        self.first = posted.extras().next;
        self.last = self.last.filter(|_| self.first.is_some());
        Some(Ended(posted))
    }
}
