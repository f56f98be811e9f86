// SPDX-License-Identifier: GPL-2.0

//! The hooks for the tracepoints of `trace.c`.

use crate::{
    abi::RecordHeader,
    file::Shared,
    mailbox::{Content, Entry},
};
use kernel::prelude::*;
use mad_proto::wire::Header;

/// `trace.c` has the same numbers.
#[repr(u32)]
enum Event {
    Written,
    ReadReceived,
    ReadFailed,
}

extern "C" {
    /// The `atomic_t` that counts enabled tracepoints.
    static ib_umad_observers: c_int;

    fn ib_umad_trace(event: Event, device: u32, port: u32, record: *const u8, mad: *const u8);
}

/// Whether anyone is tracing.
#[inline(always)]
pub(crate) fn is_on() -> bool {
    // SAFETY: This is `READ_ONCE` of an aligned word.
    unsafe { (&raw const ib_umad_observers).read_volatile() != 0 }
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
        let (record, mad) = (record.as_bytes().as_ptr(), mad.as_bytes().as_ptr());
        // SAFETY: The function reads a `struct ib_user_mad_hdr` and a MAD header.
        unsafe { ib_umad_trace(event, self.origin.0, self.origin.1, record, mad) }
    }
}
