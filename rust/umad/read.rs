// SPDX-License-Identifier: GPL-2.0

//! Reading records.

use crate::{abi::RecordHeader, file::Shared, mailbox::Record, observe::Event, owed::Content};
use kernel::{prelude::*, uaccess::UserSliceWriter};
use mad_proto::{
    keys::Mask,
    notice::Notice,
    wire::{Header, MAD_SIZE, PERMISSIVE_LID},
};
use rdma::{address::Address, agent::Received, os::task};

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
        (self.copy_out(&record, to))
            .inspect_err(|_| self.with_mailbox(|state| state.mailbox.put_back(record)))
    }

    fn copy_out(&self, record: &Record, to: UserSliceWriter) -> Result<usize> {
        match record {
            Record::Outcome(entry) => match &entry.content {
                Content::Answered(mad) => self.copy_message(&entry.header, mad, None, to),
                Content::Failed(mad) => {
                    self.copy_made_up(Event::ReadFailed, &entry.header, mad.as_bytes(), to)
                }
                Content::Pending(_) => Err(EIO),
            },
            Record::Unasked(_, message) => {
                let mask = (message.treatment.hides_keys).then(|| Mask::of(message.mad.mad()));
                self.copy_message(&message.header, &message.mad, mask.flatten(), to)
            }
            &Record::Gap(id) => {
                let mut header = self.header_for(id, MAD_SIZE);
                header.set_address(&Address {
                    lid: PERMISSIVE_LID,
                    ..Address::default()
                });
                self.copy_made_up(
                    Event::ReadReceived,
                    &header,
                    Notice::gap_report().as_bytes(),
                    to,
                )
            }
        }
    }

    /// Copies a record's header, if there is room for `first` bytes after it, and gives its size.
    fn copy_header(
        &self,
        header: &RecordHeader,
        first: usize,
        to: &mut UserSliceWriter,
    ) -> Result<usize> {
        // The first agent may have fixed the size of headers while the reader waited.
        let header = header.as_bytes().get(..self.header_size()).ok_or(EIO)?;
        if to.len() < header.len().saturating_add(first) {
            return Err(EINVAL);
        }
        to.write_slice(header).map(|()| header.len())
    }

    /// Copies a record that did not come from the fabric.
    fn copy_made_up(
        &self,
        event: Event,
        header: &RecordHeader,
        mad: &[u8],
        mut to: UserSliceWriter,
    ) -> Result<usize> {
        let header_size = self.copy_header(header, mad.len(), &mut to)?;
        to.write_slice(mad)?;
        self.trace(
            event,
            header,
            Header::ref_from_prefix(mad).map_err(|_| EIO)?.0,
        );
        Ok(header_size.saturating_add(mad.len()))
    }

    /// If only the first packet fits, copies that and gives `ENOSPC`: the header's length then tells
    /// the reader how much room to come back with.
    fn copy_message(
        &self,
        header: &RecordHeader,
        mad: &Received,
        mask: Option<Mask>,
        mut to: UserSliceWriter,
    ) -> Result<usize> {
        let header_size = self.copy_header(header, mad.first_packet().len(), &mut to)?;
        let (fits, mut offset) = (to.len() >= mad.size(), 0);
        for (index, piece) in mad.pieces().enumerate() {
            match &mask {
                Some(mask) => copy_masked(mask, offset, piece, &mut to)?,
                None => to.write_slice(piece)?,
            }
            if !fits {
                return Err(ENOSPC);
            } else if index % 256 == 255 {
                task::yield_if_needed();
            }
            offset = offset.wrapping_add(piece.len());
        }
        self.trace(Event::ReadReceived, header, &mad.mad().header);
        Ok(header_size.saturating_add(offset))
    }
}

/// Other readers share the message, so its keys are zeroed on their way out. They never reach the
/// user's memory, where another thread could see them.
fn copy_masked(mask: &Mask, mut offset: usize, piece: &[u8], to: &mut UserSliceWriter) -> Result {
    let mut scratch = [0; MAD_SIZE];
    for chunk in piece.chunks(MAD_SIZE) {
        let masked = scratch.get_mut(..chunk.len()).ok_or(EIO)?;
        masked.copy_from_slice(chunk);
        mask.apply(offset, masked);
        to.write_slice(masked)?;
        offset = offset.wrapping_add(chunk.len());
    }
    Ok(())
}
