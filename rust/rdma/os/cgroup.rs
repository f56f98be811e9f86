// SPDX-License-Identifier: GPL-2.0

//! Charging memory to a cgroup from a thread outside it.

use crate::sys;
use core::ptr::NonNull;
use kernel::prelude::*;

/// A memory cgroup other than the root.
///
/// # Invariants
///
/// This holds a reference to the `struct mem_cgroup`.
pub struct Cgroup(NonNull<c_void>);

// SAFETY: The reference may be used and put from any thread.
unsafe impl Send for Cgroup {}
// SAFETY: A cgroup's counters are atomic.
unsafe impl Sync for Cgroup {}

impl Cgroup {
    /// That of the calling task, unless nothing is charged there.
    pub fn current() -> Option<Self> {
        // SAFETY: The helper only looks at the calling task, and gives null or a reference.
        NonNull::new(unsafe { sys::rdma_helper_memcg_get() }).map(Self)
    }

    /// Whether it, or a cgroup above it, is more than `bytes` over its limit.
    pub fn is_over_by(&self, bytes: usize) -> bool {
        // SAFETY: By the invariant the cgroup is alive, and so are those above it.
        unsafe { sys::rdma_helper_memcg_is_over_by(self.0.as_ptr(), bytes) }
    }

    /// Charges `object` until it is freed, even past the limit. It never reclaims or waits, so a
    /// full cgroup cannot hold up the caller.
    ///
    /// # Safety
    ///
    /// `object` must point into a slab object that the caller owns.
    pub(crate) unsafe fn charge(&self, object: *const c_void) {
        // SAFETY: By the invariant the cgroup is alive, and the caller vouches for the object.
        unsafe { sys::rdma_helper_memcg_charge(self.0.as_ptr(), object.cast_mut()) }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // SAFETY: By the invariant this holds a reference.
        unsafe { sys::rdma_helper_memcg_put(self.0.as_ptr()) }
    }
}
