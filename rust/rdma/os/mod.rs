// SPDX-License-Identifier: GPL-2.0

//! Kernel services that the `kernel` crate does not yet offer.

pub mod cdev;
pub mod cgroup;
pub mod clock;
pub mod fops;
pub mod memory;
pub mod misc;
pub mod netns;
pub mod ratelimit;
pub mod sysfs;
pub mod task;
pub mod trace;
pub mod user;
pub mod work;
#[doc(hidden)]
pub mod worker;

use crate::sys;

/// Shared ownership that ends when one owner says so.
pub mod lease {
    pub use crate::lease::{Lease, Owner};
}

/// A secret random number.
pub fn random() -> u64 {
    // SAFETY: `get_random_u64` may be called in any context.
    unsafe { sys::rdma_helper_random() }
}

/// The element that a user-supplied `index` names, also under speculation.
#[inline]
pub fn get_nospec<T>(slice: &mut [T], index: usize) -> Option<&mut T> {
    slice.get(index)?;
    // SAFETY: `array_index_nospec` only computes on its arguments.
    slice.get_mut(unsafe { sys::rdma_helper_index_nospec(index, slice.len()) })
}
