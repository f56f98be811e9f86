// SPDX-License-Identifier: GPL-2.0

//! Facts about the calling task.

use kernel::{bindings, prelude::*, task::Task};

/// Whether it has `CAP_NET_ADMIN` in the initial user namespace.
pub fn may_administer() -> bool {
    capable(bindings::CAP_NET_ADMIN)
}

/// The same, for a task that asks for nothing by it: a refusal is not audited.
pub fn is_administrator() -> bool {
    // SAFETY: The helper takes any valid capability number.
    unsafe { crate::sys::rdma_helper_capable_noaudit(bindings::CAP_NET_ADMIN as c_int) }
}

/// Whether it has `CAP_NET_RAW` in the initial user namespace.
pub fn may_capture() -> bool {
    capable(bindings::CAP_NET_RAW)
}

fn capable(capability: u32) -> bool {
    // SAFETY: `capable` takes any valid capability number.
    unsafe { bindings::capable(capability as c_int) }
}

/// Its process id in the initial namespace, and its name padded with zeros.
pub fn identity() -> (u32, [u8; 16]) {
    // SAFETY: The current task is alive. Another thread may be renaming it, which can only mix the
    // bytes of two names.
    let name = unsafe { (&raw const (*Task::current_raw()).comm).read_volatile() };
    (current!().tgid() as u32, name)
}

/// Lets other tasks run, if they are due to.
#[inline]
pub fn yield_if_needed() {
    // SAFETY: `cond_resched` only needs a context that can sleep, as all sleeping functions do.
    unsafe { crate::sys::rdma_helper_cond_resched() }
}
