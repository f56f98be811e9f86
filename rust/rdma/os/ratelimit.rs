// SPDX-License-Identifier: GPL-2.0

//! The kernel's limit on how often a message is logged.

use crate::sys;
use kernel::{prelude::*, types::Opaque};

/// Allows ten messages in five seconds. The kernel logs how many it has held back.
#[pin_data]
pub struct RateLimit {
    #[pin]
    state: Opaque<sys::ratelimit_state>,
}

// SAFETY: The state belongs to no thread.
unsafe impl Send for RateLimit {}
// SAFETY: The kernel's function does its own locking.
unsafe impl Sync for RateLimit {}

impl RateLimit {
    /// Makes one that has allowed nothing yet.
    pub fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: `ffi_init` passes the pinned place of the state.
            state <- Opaque::ffi_init(|state| unsafe { sys::rdma_helper_ratelimit_init(state) }),
        })
    }

    /// Whether one more message may be logged now. Works in any context.
    pub fn allows(&self) -> bool {
        // SAFETY: `new` has initialised the state.
        unsafe { sys::rdma_helper_ratelimit(self.state.get()) }
    }
}
