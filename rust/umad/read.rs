// SPDX-License-Identifier: GPL-2.0

//! Reading records.

use crate::{
    file::Shared,
    mailbox::{Body, Record},
};
use kernel::{prelude::*, uaccess::UserSliceWriter};
use mad_proto::{store::Handle, wire::MAD_SIZE};

impl Shared {
    /// Reads one record.
    #[inline]
    pub(crate) fn read(&self, to: UserSliceWriter, may_block: bool) -> Result<usize> {
        let mut last = None;
        let result = self.read_next(to, may_block, &mut last);
        self.finish_read(last);
        result
    }

    /// Reads one record of several. `last` names the one before, and then this one: its entry is
    /// freed by the next call, or by [`Self::finish_read`].
    #[inline]
    pub(crate) fn read_next(
        &self,
        to: UserSliceWriter,
        may_block: bool,
        last: &mut Option<Handle>,
    ) -> Result<usize> {
        if to.len() < self.header_size() {
            return Err(EINVAL);
        }
        let mut state = self.state.lock();
        last.take()
            .into_iter()
            .for_each(|handle| state.mailbox.finish(handle));
        let record = loop {
            if state.is_shut {
                return Err(EIO);
            } else if let Some(record) = state.mailbox.take() {
                break record;
            } else if !may_block {
                return Err(EAGAIN);
            } else if self.readable.wait_interruptible(&mut state) {
                return Err(ERESTARTSYS);
            }
        };
        drop(state);
        let result = copy_out(&record, self.header_size(), to);
        if crate::observe::is_on() && result.is_ok() {
            self.trace_read(&record);
        }
        match result {
            Ok(_) => *last = Some(record.handle),
            Err(_) => drop(self.with_mailbox(|state| state.mailbox.put_back(record))),
        }
        result
    }

    #[inline]
    pub(crate) fn finish_read(&self, last: Option<Handle>) {
        if let Some(handle) = last {
            self.state.lock().mailbox.finish(handle);
        }
    }
}

/// Copies a record to the user. If only its first packet fits, copies that and gives `ENOSPC`: the
/// header's length then tells the reader how much room to come back with.
#[inline]
fn copy_out(record: &Record, header_size: usize, mut to: UserSliceWriter) -> Result<usize> {
    let (len, first) = match &record.body {
        Body::Failed(mad) => (size_of_val(mad), size_of_val(mad)),
        Body::Received(mad) => (mad.size(), mad.size().min(mad.packet_size())),
    };
    let room = to
        .len()
        .checked_sub(header_size)
        .filter(|&room| room >= first)
        .ok_or(EINVAL)?;
    let header = record.header.as_bytes();
    write(&mut to, header.get(..header_size).unwrap_or(header))?;
    match &record.body {
        Body::Failed(mad) => to.write_slice(mad.as_bytes())?,
        Body::Received(mad) => {
            for piece in mad.pieces() {
                write(&mut to, piece)?;
                if room < len {
                    return Err(ENOSPC);
                }
            }
        }
    }
    Ok(header_size.saturating_add(len))
}

/// A copy of a size known at build time is spared the run-time check of the object's bounds.
#[inline(always)]
fn write(to: &mut UserSliceWriter, bytes: &[u8]) -> Result {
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
