// SPDX-License-Identifier: GPL-2.0

//! The switch in front of tracepoints that C declares.

use core::cell::UnsafeCell;
use kernel::prelude::*;

/// An `atomic_t` in which C counts those who watch. Declare it as a `safe static`.
///
/// The `kernel` crate's `Atomic` would cost each packet a call.
#[repr(transparent)]
pub struct Observers(UnsafeCell<c_int>);

impl Observers {
    /// Whether there are any.
    #[inline]
    pub fn any(&self) -> bool {
        // SAFETY: This is `READ_ONCE` of an aligned word, which C changes only atomically.
        unsafe { self.0.get().read_volatile() != 0 }
    }
}
