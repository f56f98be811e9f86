// SPDX-License-Identifier: GPL-2.0

//! Reading records.

use crate::{
    abi::RecordHeader,
    file::OpenFile,
    observe::Event,
    record::{Content, Record, RecordKey, RecordNode},
};
use kernel::{prelude::*, uaccess::UserSliceWriter};
use mad_proto::{
    keys::Mask,
    notice::Notice,
    wire::{Header, MAD_SIZE, PERMISSIVE_LID},
};
use rdma::{
    agent::{Discard, Received},
    os::{memory::NEVER_FAIL, task},
};

impl OpenFile {
    /// Reads one record.
    pub(crate) fn read(&self, to: UserSliceWriter, may_block: bool) -> Result<usize> {
        if to.len() < self.header_size() {
            return Err(EINVAL);
        }
        let (key, record) = loop {
            let (key, mut record) = self.next_record(may_block)?;
            // A response is owed to its caller even if it could not be replied to.
            if self.resolve_address(&mut record) || matches!(record.content, Content::Response(_)) {
                break (key, record);
            }
            self.discard(record, Discard::BadAddress);
            if current!().signal_pending() {
                return Err(ERESTARTSYS);
            }
        };
        let result = self.copy_out(&record, to);
        if result.is_err() {
            let node = RecordNode::new(GFP_KERNEL | NEVER_FAIL)?;
            self.with_state(|state| state.mailbox.put_back(node, key, record));
        }
        result
    }

    fn next_record(&self, may_block: bool) -> Result<(RecordKey, Record)> {
        let mut state = self.state.lock();
        loop {
            if let Some(next) = (*state).as_mut().ok_or(EIO)?.mailbox.take() {
                return Ok(next);
            } else if !may_block {
                return Err(EAGAIN);
            } else if self.readable.wait_interruptible(&mut state) {
                return Err(ERESTARTSYS);
            }
        }
    }

    /// Fills in the address for a reply, if the handler has left that to the reader. Tells whether
    /// the record has one.
    fn resolve_address(&self, record: &mut Record) -> bool {
        if !core::mem::take(&mut record.lacks_address) {
            return true;
        }
        let resolve = || record.message()?.routed_reply_address(&self.port()?).ok();
        resolve()
            .map(|address| record.header.set_address(&address))
            .is_some()
    }

    fn copy_out(&self, record: &Record, to: UserSliceWriter) -> Result<usize> {
        let header = &record.header;
        match &record.content {
            Content::Response(mad) => self.copy_message(header, mad, None, to),
            Content::Unsolicited(message) => {
                let mask = (message.intake.hides_keys).then(|| Mask::of(message.mad.mad()));
                self.copy_message(header, &message.mad, mask.flatten(), to)
            }
            Content::Written(mad) => {
                self.copy_made_up(Event::ReadFailed, header, mad.as_bytes(), to)
            }
            Content::Gap => {
                let header = RecordHeader {
                    length: self.record_size(MAD_SIZE) as u32,
                    lid: PERMISSIVE_LID.into(),
                    ..*header
                };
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
