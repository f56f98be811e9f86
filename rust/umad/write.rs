// SPDX-License-Identifier: GPL-2.0

//! Writing a MAD or an RMPP message.

use crate::{
    abi::{RecordHeader, LONG_HEADER, SHORT_HEADER},
    file::{OpenFile, MAX_AGENTS},
    handler::FileHandler,
    observe::Event,
    pending::Cookie,
    quota::{Charge, Resource},
    record::{Content, Record, RecordNode},
};
use kernel::{prelude::*, sync::Arc, uaccess::UserSliceReader};
use mad_proto::{
    rmpp::MAX_PAYLOAD,
    wire::{class, Mad, RmppHeader, HEADER_SIZE, MAD_SIZE, RMPP_HEADER_SIZE},
};
use rdma::{
    address::Ah,
    agent::{Agent, Discard, Outgoing, Shape},
    os::{lease::Lease, user},
};
use zerocopy::FromZeros;

/// What is kept beside the bytes of a write, or of a response of one packet: its record, and in the
/// MAD layer a buffer, a transaction and an address handle.
const OVERHEAD: usize = Record::SIZE + 640;
/// How often the pages of a write are brought in before they are taken not to fit in memory.
const MAX_FAULTS: usize = 16;

/// The start of a write, padded with zeros. That is all of it, but for RMPP and OPA.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Write {
    header: RecordHeader,
    mad: Mad,
}

/// What a write needs of its agent.
struct Writer {
    agent: Lease<Agent<FileHandler>>,
    /// The address handle, if the agent's last write went to the same port.
    ah: Option<Arc<Ah>>,
    has_rmpp: bool,
}

impl Write {
    /// Makes room for the fields that a short header lacks.
    #[cold]
    fn widen_header(&mut self) {
        let bytes = self.as_mut_bytes();
        bytes.copy_within(SHORT_HEADER..const { SHORT_HEADER + MAD_SIZE }, LONG_HEADER);
        (self.header.pkey_index, self.header.reserved) = (0, [0; 6]);
    }
}

impl OpenFile {
    /// Sends one record.
    pub(crate) fn write(&self, mut from: UserSliceReader) -> Result<usize> {
        let (count, header_size) = (from.len(), self.header_size());
        if count < header_size.saturating_add(RMPP_HEADER_SIZE) {
            return Err(EINVAL);
        }
        let mut write = Write::new_zeroed();
        let start = write
            .as_mut_bytes()
            .get_mut(..count.min(size_of::<Write>()));
        from.clone_reader().read_slice(start.ok_or(EINVAL)?)?;
        from.skip(header_size)?;
        if header_size != LONG_HEADER {
            write.widen_header();
        }
        if write.header.id as usize >= MAX_AGENTS {
            return Err(EINVAL);
        }
        // Removing a device waits for its agents, and a page fault can last for ever. So the message
        // is read with faults turned off, and its pages are brought in while no agent is held.
        for _ in 0..MAX_FAULTS {
            match self.send(&mut write, from.clone_reader()) {
                Err(error) if error == EFAULT => user::fault_in(from.clone_reader())?,
                result => return result.map(|()| count),
            }
        }
        Err(ENOMEM)
    }

    /// Sends the MAD or message that `from` has whole, and of which `write` has the start.
    fn send(&self, write: &mut Write, from: UserSliceReader) -> Result {
        let (writer, class) = (self.writer(&write.header)?, write.mad.header.class);
        if from.len() > MAX_PAYLOAD.wrapping_add(class::data_offset(class)) {
            let is_message = writer.has_rmpp && write.mad.is_rmpp();
            return Err(if is_message { EMSGSIZE } else { EINVAL });
        }
        if !write.mad.header.is_response() {
            write.mad.header.set_agent_id(writer.agent.endpoint().id());
        }
        let cookie = self.add_pending(&writer, write, from.len())?;
        let result = self.post(writer, write, from, cookie);
        result.inspect_err(|_| drop(self.with_state(|state| state.pending.take(cookie))))
    }

    fn writer(&self, header: &RecordHeader) -> Result<Writer> {
        let find = || {
            self.with_state(|state| {
                state.agent(header.id).map(|found| Writer {
                    agent: found.agent.clone(),
                    ah: found.handles.get(&header.address()),
                    has_rmpp: found.has_rmpp,
                })
            })?
        };
        // An agent's first request can be read before its registration has returned.
        let after_registration = || {
            drop(self.registering.lock());
            find()
        };
        find().or_else(after_registration).ok_or(EIO)
    }

    /// Charges a write of `len` bytes, and allocates the record for its outcome.
    fn add_pending(&self, writer: &Writer, write: &Write, len: usize) -> Result<Cookie> {
        let (endpoint, mad) = (writer.agent.endpoint(), &write.mad.header);
        let bytes = len.saturating_add(len / 32).max(endpoint.port().mad_size());
        let mut record = Record::new(write.header, Content::Written(*mad));
        record.charge = Charge::new(
            &self.quota,
            Resource::Writes,
            bytes.saturating_add(OVERHEAD),
        );
        if record.charge.is_none() {
            endpoint.count_discard(Discard::SendLimit);
            return Err(ENOBUFS);
        }
        let node = RecordNode::new(GFP_KERNEL_ACCOUNT)?;
        // The packets of a transfer that userspace runs all have one TID.
        let must_be_unique = writer.has_rmpp || !write.mad.is_rmpp();
        let mut has_flushed = false;
        loop {
            let mut state = self.state.lock();
            let pending = &mut (*state).as_mut().ok_or(EIO)?.pending;
            if !(must_be_unique && pending.has_duplicate(&write.header, mad)) {
                return Ok(pending.add(node, record, mad));
            } else if core::mem::replace(&mut has_flushed, true) {
                return Err(EINVAL);
            }
            // The other write may have been sent long ago, with only its completion outstanding.
            drop(state);
            writer.agent.flush_completions();
        }
    }

    fn post(
        &self,
        writer: Writer,
        write: &mut Write,
        from: UserSliceReader,
        cookie: Cookie,
    ) -> Result {
        let ah = (writer.ah).map_or_else(|| self.make_ah(&writer.agent, &write.header), Ok)?;
        let header_len = class::data_offset(write.mad.header.class);
        let mut message = writer.agent.endpoint().create(&Shape {
            qp: write.header.qp.get(),
            pkey_index: write.header.pkey_index,
            base_version: write.mad.header.base_version,
            rmpp: writer.has_rmpp && write.mad.is_rmpp(),
            header_len,
            data_len: from.len().checked_sub(header_len).ok_or(EINVAL)?,
            accounted: true,
        })?;
        // With kernel RMPP the RMPP header is the MAD layer's to fill, or stays zero.
        if writer.has_rmpp && class::has_rmpp(write.mad.header.class) {
            let rest = message.bytes().get(HEADER_SIZE..).ok_or(EINVAL)?;
            (write.mad.rmpp, _) = RmppHeader::read_from_prefix(rest).map_err(|_| EINVAL)?;
        }
        fill(&mut message, &write.mad, from)?;
        self.trace(Event::Written, &write.header, &write.mad.header);
        message.set_timeout(write.header.timeout_ms, write.header.retries);
        message.post(ah, cookie).map(drop)
    }

    fn make_ah(&self, agent: &Agent<FileHandler>, header: &RecordHeader) -> Result<Arc<Ah>> {
        let address = header.address();
        agent.destroy_unused_handles();
        let ah = agent.endpoint().ah(&address)?;
        // The id is still this agent's or nobody's: unregistering waits for our lease. The handle
        // that this replaces is destroyed after the lock is released.
        drop(self.with_state(|state| Some(state.agent(header.id)?.handles.put(&address, &ah))));
        Ok(ah)
    }
}

/// Fills a message from its `start`, and then from those of the user's pages that are in memory.
fn fill(message: &mut Outgoing<'_>, start: &Mad, mut from: UserSliceReader) -> Result {
    let bytes = message.bytes();
    let known = bytes.len().min(MAD_SIZE);
    let (first, rest) = bytes.split_at_mut_checked(known).ok_or(EINVAL)?;
    first.copy_from_slice(start.as_bytes().get(..known).ok_or(EINVAL)?);
    from.skip(known)?;
    if from.is_empty() {
        return Ok(());
    }
    user::read_resident(&mut from, rest)?;
    message.fill_segments(|segment| user::read_resident(&mut from, segment))
}
