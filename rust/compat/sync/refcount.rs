// SPDX-License-Identifier: GPL-2.0

//! Reference counts.

use crate::{bindings, types::Opaque};

/// A `refcount_t`, which saturates and warns where a plain count would wrap around.
#[repr(transparent)]
pub struct Refcount(Opaque<bindings::refcount_t>);

// SAFETY: The count is atomic, and belongs to no thread.
unsafe impl Send for Refcount {}
// SAFETY: As above.
unsafe impl Sync for Refcount {}

impl Refcount {
    /// Makes one.
    #[inline]
    pub fn new(count: i32) -> Self {
        // SAFETY: The function only builds a value.
        Self(Opaque::new(unsafe { bindings::REFCOUNT_INIT(count) }))
    }

    /// Counts one more.
    #[inline]
    pub fn inc(&self) {
        // SAFETY: `new` initialised the count.
        unsafe { bindings::refcount_inc(self.0.get()) }
    }

    /// Counts one less, and says whether that was the last.
    #[inline]
    #[must_use]
    pub fn dec_and_test(&self) -> bool {
        // SAFETY: `new` initialised the count.
        unsafe { bindings::refcount_dec_and_test(self.0.get()) }
    }
}
