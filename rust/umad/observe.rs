// SPDX-License-Identifier: GPL-2.0

//! The hooks for the tracepoints of `trace.c`.

use crate::{
    abi::RecordHeader,
    file::Shared,
    mailbox::{Content, Entry},
};
use mad_proto::wire::Header;
use rdma::os::trace::Observers;

/// `trace.c` has the same numbers.
#[repr(u32)]
enum Event {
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

/// Whether anyone is tracing.
#[inline(always)]
pub(crate) fn is_on() -> bool {
    ib_umad_observers.any()
}

impl Shared {
    #[cold]
    pub(crate) fn trace_write(&self, record: &RecordHeader, mad: &Header) {
        self.trace(Event::Written, record, mad);
    }

    #[cold]
    pub(crate) fn trace_read(&self, record: &Entry) {
        match &record.content {
            Content::Received { mad, .. } => {
                self.trace(Event::ReadReceived, &record.header, &mad.mad().header)
            }
            Content::Failed { mad, .. } => self.trace(Event::ReadFailed, &record.header, mad),
            Content::Pending { .. } => {}
        }
    }

    fn trace(&self, event: Event, record: &RecordHeader, mad: &Header) {
        ib_umad_trace(event, self.origin.0, self.origin.1, record, mad)
    }
}
