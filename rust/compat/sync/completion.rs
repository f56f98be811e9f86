// SPDX-License-Identifier: GPL-2.0

//! Waiting for an event.

use crate::{bindings, prelude::*, sys, types::Opaque};

/// A `struct completion`.
#[pin_data]
pub struct Completion {
    #[pin]
    raw: Opaque<bindings::completion>,
}

// SAFETY: A completion has its own lock, and belongs to no thread.
unsafe impl Send for Completion {}
// SAFETY: As above.
unsafe impl Sync for Completion {}

impl Completion {
    /// Makes one that has not happened.
    pub fn new() -> impl PinInit<Self> {
        // SAFETY: `ffi_init` passes a place that is valid to write, and pinned.
        let init = |raw| unsafe { sys::compat_init_completion(raw) };
        pin_init!(Self { raw <- Opaque::ffi_init(init) })
    }

    /// Ends every wait, now and later.
    pub fn complete_all(&self) {
        // SAFETY: `new` initialised the completion.
        unsafe { bindings::complete_all(self.raw.get()) }
    }

    /// Sleeps until it has happened.
    pub fn wait_for_completion(&self) {
        // SAFETY: `new` initialised the completion.
        unsafe { bindings::wait_for_completion(self.raw.get()) }
    }
}
