// SPDX-License-Identifier: GPL-2.0

//! Whether anyone is watching packets. `trace.c` keeps the count.

use kernel::prelude::*;
use rdma::os::trace::Observers;

// The functions only count.
unsafe extern "C" {
    safe static ib_mad_observers: Observers;
    safe fn ib_mad_observe() -> c_int;
    safe fn ib_mad_unobserve();
}

/// Whether a capture is running, or a tracepoint is enabled.
#[inline]
pub(crate) fn is_on() -> bool {
    ib_mad_observers.any()
}

/// Turns the hooks on, until the matching [`end`].
pub(super) fn begin() {
    ib_mad_observe();
}

pub(super) fn end() {
    ib_mad_unobserve()
}
