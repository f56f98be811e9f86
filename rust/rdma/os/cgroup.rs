// SPDX-License-Identifier: GPL-2.0

//! Telling cgroups apart, and charging memory to one from a thread outside it.

use crate::sys;
use core::ptr::NonNull;
use kernel::prelude::*;

/// The id of the calling task's cgroup in the unified hierarchy.
pub fn id() -> u64 {
    // SAFETY: The helper only looks at the calling task.
    unsafe { sys::rdma_helper_cgroup_id() }
}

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

    /// Whether it and those above it would stay within half their limits with `bytes` more. A charge
    /// that took it further could get one of its processes killed.
    pub(crate) fn has_room_for(&self, bytes: usize) -> bool {
        // SAFETY: By the invariant the cgroup is alive, and so are those above it.
        unsafe { sys::rdma_helper_memcg_has_room(self.0.as_ptr(), bytes) }
    }

    /// Charges `object` until it is freed, unless the cgroup is full. It never reclaims or waits.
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
