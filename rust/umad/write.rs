// SPDX-License-Identifier: GPL-2.0

//! Writing a MAD or an RMPP message.

use crate::{
    abi::{RecordHeader, LONG_HEADER, SHORT_HEADER},
    file::{Control, Shared, UmadFile, MAX_AGENTS},
    observe::Event,
    owed::Page,
    postman::Postman,
    quota::{Charge, Resource},
};
use kernel::{
    prelude::*,
    sync::{Arc, Mutex},
    uaccess::UserSliceReader,
};
use mad_proto::{
    rmpp::MAX_PAYLOAD,
    store::Handle,
    wire::{class, Mad, RmppHeader, HEADER_SIZE, MAD_SIZE, RMPP_HEADER_SIZE},
};
use rdma::{
    address::{Ah, Datagram},
    agent::{Agent, Discard, Outgoing, Shape},
    os::{lease::Lease, user},
};
use zerocopy::FromZeros;

/// What the MAD layer keeps beside the bytes of a write, or of a response of one packet: a buffer,
/// a transaction and an address handle.
const OVERHEAD: usize = 640;
/// How often the pages of a write are brought in before they are taken not to fit in memory.
const MAX_FAULTS: usize = 16;

/// The start of a write, padded with zeros. That is all of it, but for RMPP and OPA.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Write {
    header: RecordHeader,
    mad: Mad,
}

/// What a write needs from its file.
struct Admission {
    entry: Handle,
    ah: Option<Arc<Ah>>,
    agent: Lease<Agent<Postman>>,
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

    /// Gives a request the TID that brings its response to `agent`.
    fn sign(&mut self, agent: &Agent<Postman>) {
        if !self.mad.header.is_response() {
            self.mad.header.set_agent_id(agent.endpoint().id());
        }
    }
}

impl UmadFile {
    /// Sends one record.
    pub(crate) fn send(&self, mut from: UserSliceReader) -> Result<usize> {
        let (shared, count) = (&self.shared, from.len());
        let header_size = shared.header_size();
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
        if let Some(result) = shared.send_datagram(&mut write, from.len()) {
            return result.map(|()| count);
        }
        (shared.post(&self.control, &mut write, &from)).map(|()| count)
    }
}

impl Shared {
    /// Sends a MAD whose end nobody would hear of, if the MAD layer can do so without a buffer.
    fn send_datagram(&self, write: &mut Write, len: usize) -> Option<Result> {
        let (header, class) = (&write.header, write.mad.header.class);
        if header.timeout_ms != 0
            || !(class::data_offset(class)..=MAD_SIZE).contains(&len)
            || write.mad.is_rmpp()
        {
            return None;
        }
        let to = Datagram::to(&header.address(), header.qp.get(), header.pkey_index)?;
        let mut state = self.state.lock();
        let registered = state.agent(header.id)?;
        let (agent, has_rmpp) = (registered.agent.clone(), registered.has_rmpp);
        write.sign(&agent);
        if state.reports_send_errors
            || state
                .mailbox
                .owed
                .has_twin(&write.header, &write.mad.header)
        {
            return None;
        }
        drop(state);
        if has_rmpp && class::has_rmpp(class) {
            write.mad.rmpp = RmppHeader::default();
        }
        let result = agent.endpoint().send_datagram(&to, &write.mad)?;
        self.trace(Event::Written, &write.header, &write.mad.header);
        Some(result)
    }

    /// Posts the MAD or message that `from` has whole.
    ///
    /// Removing a device waits for its agents, and a page fault can last for ever. So the message is
    /// read with faults turned off, and its pages are brought in while no agent is held.
    fn post(&self, control: &Mutex<Control>, write: &mut Write, from: &UserSliceReader) -> Result {
        for _ in 0..MAX_FAULTS {
            let admission = self.admit(control, write, from.len())?;
            let entry = admission.entry;
            let result = self.fill_and_post(write, admission, from.clone_reader());
            match result.inspect_err(|_| self.state.lock().mailbox.owed.end(entry)) {
                Err(error) if error == EFAULT => user::fault_in(from.clone_reader())?,
                result => return result,
            }
        }
        Err(ENOMEM)
    }

    /// Finds the write's agent, completes its TID, and takes its entry in the mailbox.
    fn admit(&self, control: &Mutex<Control>, write: &mut Write, len: usize) -> Result<Admission> {
        let (mut page, mut has_waited, mut has_flushed) = (None, false, false);
        loop {
            let mut state = self.state.lock();
            let Some(registered) = state.agent(write.header.id) else {
                if core::mem::replace(&mut has_waited, true) {
                    return Err(EIO);
                }
                // An agent's first request can be read before its registration has returned.
                drop(state);
                drop(control.lock());
                continue;
            };
            let (agent, has_rmpp) = (registered.agent.clone(), registered.has_rmpp);
            let ah = registered.handles.get(&write.header.address());
            if len > MAX_PAYLOAD.wrapping_add(class::data_offset(write.mad.header.class)) {
                let is_message = has_rmpp && write.mad.is_rmpp();
                return Err(if is_message { EMSGSIZE } else { EINVAL });
            }
            write.sign(&agent);
            let (header, mad, owed) = (&write.header, &write.mad, &mut state.mailbox.owed);
            // The packets of a transfer that userspace runs all have one TID.
            if (has_rmpp || !mad.is_rmpp()) && owed.has_twin(header, &mad.header) {
                if core::mem::replace(&mut has_flushed, true) {
                    return Err(EINVAL);
                }
                // The twin may be long gone, with only its completion outstanding.
                drop(state);
                agent.flush_completions();
                continue;
            }
            let bytes = len
                .saturating_add(len / 32)
                .max(agent.endpoint().port().mad_size());
            let charge = Charge::new(
                &self.quota,
                Resource::Writes,
                bytes.saturating_add(OVERHEAD),
            );
            let has_grown = page.take().is_none_or(|page| owed.grow(page).is_ok());
            let Some(charge) = charge.filter(|_| has_grown) else {
                drop(state);
                agent.endpoint().count_discard(Discard::SendLimit);
                return Err(ENOBUFS);
            };
            if let Some(capacity) = owed.lacks_room() {
                drop(state);
                drop((ah, agent));
                page = Some(Page::new(capacity)?);
                continue;
            }
            return Ok(Admission {
                entry: owed.begin(header, &mad.header, charge)?,
                agent,
                has_rmpp,
                ah,
            });
        }
    }

    fn fill_and_post(
        &self,
        write: &mut Write,
        admission: Admission,
        from: UserSliceReader,
    ) -> Result {
        let ah = admission
            .ah
            .map_or_else(|| self.make_ah(write, &admission.agent), Ok)?;
        let header_len = class::data_offset(write.mad.header.class);
        let mut message = admission.agent.endpoint().create(&Shape {
            qp: write.header.qp.get(),
            pkey_index: write.header.pkey_index,
            base_version: write.mad.header.base_version,
            rmpp: admission.has_rmpp && write.mad.is_rmpp(),
            header_len,
            data_len: from.len().checked_sub(header_len).ok_or(EINVAL)?,
            accounted: true,
        })?;
        let bytes = message.bytes();
        // With kernel RMPP the RMPP header is the MAD layer's to fill, or stays zero.
        if admission.has_rmpp && class::has_rmpp(write.mad.header.class) {
            write.mad.rmpp = bytes
                .get(HEADER_SIZE..)
                .and_then(|rest| RmppHeader::read_from_prefix(rest).ok())
                .ok_or(EINVAL)?
                .0;
        }
        fill(&mut message, &write.mad, from)?;
        self.trace(Event::Written, &write.header, &write.mad.header);
        message.set_timeout(write.header.timeout_ms, write.header.retries);
        message.post(ah, admission.entry.into())
    }

    #[cold]
    fn make_ah(&self, write: &Write, agent: &Lease<Agent<Postman>>) -> Result<Arc<Ah>> {
        let address = write.header.address();
        let ah = agent.endpoint().ah(&address)?;
        // The id is still this agent's or nobody's: unregistering waits for our lease.
        let mut state = self.state.lock();
        let registered = state.agent(write.header.id);
        let replaced = registered.map(|registered| registered.handles.put(&address, &ah));
        drop(state);
        drop(replaced);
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
