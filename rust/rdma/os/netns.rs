// SPDX-License-Identifier: GPL-2.0

//! Network namespaces.

use crate::{device::Port, sys};

/// A network namespace.
///
/// # Invariants
///
/// This holds a reference to it, or is null.
pub struct Namespace(*mut sys::net);

// SAFETY: The reference may be dropped from any thread.
unsafe impl Send for Namespace {}
// SAFETY: The pointer is only compared.
unsafe impl Sync for Namespace {}

impl Namespace {
    /// That of the calling task. One that is exiting has none, and the result sees no device.
    pub fn current() -> Self {
        // SAFETY: The helper only looks at the calling task, and gives null or a reference.
        Self(unsafe { sys::rdma_helper_get_current_net() })
    }

    /// Whether it can see the port's device. Works in any context.
    pub fn sees(&self, port: &Port) -> bool {
        // SAFETY: The device and the namespace are alive.
        !self.0.is_null() && unsafe { sys::rdma_dev_access_netns(port.raw_device(), self.0) }
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // SAFETY: By the invariant this holds a reference, and the helper ignores null.
        unsafe { sys::rdma_helper_put_net(self.0) }
    }
}
