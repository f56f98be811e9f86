// SPDX-License-Identifier: GPL-2.0

//! Reading records.

use crate::{
    file::Shared,
    mailbox::{Content, Entry},
};
use kernel::{prelude::*, uaccess::UserSliceWriter};
use mad_proto::wire::MAD_SIZE;
use rdma::agent::Received;

impl Shared {
    /// Reads one record.
    pub(crate) fn read(&self, to: UserSliceWriter, may_block: bool) -> Result<usize> {
        if to.len() < self.header_size() {
            return Err(EINVAL);
        }
        let mut state = self.state.lock();
        while !state.mailbox.has_unread() && !state.is_shut {
            if !may_block {
                return Err(EAGAIN);
            } else if self.readable.wait_interruptible(&mut state) {
                return Err(ERESTARTSYS);
            }
        }
        if state.is_shut {
            return Err(EIO);
        }
        let record = state.mailbox.take().ok_or(EIO)?;
        drop(state);
        // The first agent may have fixed the size of headers while this waited.
        let result = copy_out(&record, self.header_size(), to);
        if result.is_err() {
            self.with_mailbox(|state| state.mailbox.put_back(record));
        } else if crate::observe::is_on() {
            self.trace_read(&record);
        }
        result
    }
}

/// Copies a record to the user. If only its first packet fits, copies that and gives `ENOSPC`: the
/// header's length then tells the reader how much room to come back with.
#[inline(always)]
fn copy_out(record: &Entry, header_size: usize, mut to: UserSliceWriter) -> Result<usize> {
    let first = match &record.content {
        Content::Received { mad, .. } => mad.first_packet(),
        Content::Failed { mad, .. } => mad.as_bytes(),
        Content::Pending { .. } => return Err(EIO),
    };
    let mut count = header_size.wrapping_add(first.len());
    if to.len() < count {
        return Err(EINVAL);
    }
    let header = record.header.as_bytes();
    write(&mut to, header.get(..header_size).unwrap_or(header))?;
    write(&mut to, first)?;
    if let Content::Received { mad, .. } = &record.content {
        if mad.size() > first.len() {
            copy_rest(mad, to)?;
            count = header_size.saturating_add(mad.size());
        }
    }
    Ok(count)
}

/// Copies what follows the first packet of a message.
#[inline(never)]
fn copy_rest(mad: &Received, mut to: UserSliceWriter) -> Result {
    if to.len() < mad.size().saturating_sub(mad.packet_size()) {
        return Err(ENOSPC);
    }
    mad.pieces()
        .skip(1)
        .try_for_each(|piece| write(&mut to, piece))
}

/// A copy of a size known at build time is spared the run-time check of the object's bounds.
#[inline(always)]
fn write(to: &mut UserSliceWriter, bytes: &[u8]) -> Result {
    #[inline(always)]
    fn exactly<const N: usize>(to: &mut UserSliceWriter, bytes: &[u8]) -> Option<Result> {
        Some(to.write(<&[u8; N]>::try_from(bytes).ok()?))
    }
    // A MAD, a header, and the data of a vendor's segment and of the SA's.
    exactly::<MAD_SIZE>(to, bytes)
        .or_else(|| exactly::<{ crate::abi::LONG_HEADER }>(to, bytes))
        .or_else(|| exactly::<216>(to, bytes))
        .or_else(|| exactly::<200>(to, bytes))
        .unwrap_or_else(|| to.write_slice(bytes))
}
