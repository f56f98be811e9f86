// SPDX-License-Identifier: GPL-2.0

//! A value that is set at most once.

use core::{
    cell::UnsafeCell,
    sync::atomic::{AtomicBool, Ordering::*},
};

/// A value that is set at most once, and read without a lock.
///
/// # Invariants
///
/// Only the thread that set `is_claimed` writes `value`, and it does so before it sets `is_ready`.
pub struct SetOnce<T> {
    is_claimed: AtomicBool,
    is_ready: AtomicBool,
    value: UnsafeCell<Option<T>>,
}

// SAFETY: One thread moves the value in, and others get shared references only afterwards.
unsafe impl<T: Send + Sync> Sync for SetOnce<T> {}

impl<T> Default for SetOnce<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> SetOnce<T> {
    /// Makes an empty one.
    pub const fn new() -> Self {
        Self {
            is_claimed: AtomicBool::new(false),
            is_ready: AtomicBool::new(false),
            value: UnsafeCell::new(None),
        }
    }

    /// The value, if it has been set.
    #[inline]
    pub fn as_ref(&self) -> Option<&T> {
        // SAFETY: By the invariant, nothing writes the value once `is_ready` is set.
        (self.is_ready.load(Acquire)).then(|| unsafe { &*self.value.get() }.as_ref())?
    }

    /// Sets the value, and says whether this was the first call. A later call drops its value.
    pub fn populate(&self, value: T) -> bool {
        let is_first = !self.is_claimed.swap(true, Relaxed);
        if is_first {
            // SAFETY: This thread has the claim, and nothing reads before `is_ready` is set.
            unsafe { *self.value.get() = Some(value) };
            self.is_ready.store(true, Release);
        }
        is_first
    }
}
