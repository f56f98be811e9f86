// SPDX-License-Identifier: GPL-2.0

//! The hooks for the tracepoints of `trace.c`.

use crate::{abi::RecordHeader, file::OpenFile};
use mad_proto::wire::Header;
use rdma::os::trace::Observers;

/// `trace.c` has the same numbers.
#[repr(u32)]
pub(crate) enum Event {
    Written,
    ReadReceived,
    ReadFailed,
}

// `trace.c` defines an `atomic_t`, and a function that only reads these two headers.
unsafe extern "C" {
    /// Counts enabled tracepoints.
    safe static ib_umad_observers: Observers;

    safe fn ib_umad_trace(
        event: Event,
        device: u32,
        port: u32,
        record: &RecordHeader,
        mad: &Header,
    );
}

impl OpenFile {
    pub(crate) fn trace(&self, event: Event, record: &RecordHeader, mad: &Header) {
        if ib_umad_observers.any() {
            ib_umad_trace(event, self.origin.0, self.origin.1, record, mad)
        }
    }
}
