// SPDX-License-Identifier: GPL-2.0

//! Writing a MAD or an RMPP message.

use crate::{
    abi::{RecordHeader, LONG_HEADER, SHORT_HEADER},
    file::{Postman, Shared, State, MAX_AGENTS},
};
use core::mem::MaybeUninit;
use kernel::{
    prelude::*,
    sync::{Arc, MutexGuard},
    uaccess::{UserSlice, UserSliceReader},
};
use mad_proto::{
    rmpp::MAX_PAYLOAD,
    store::Handle,
    wire::{class, Mad, RmppHeader, HEADER_SIZE, MAD_SIZE, RMPP_HEADER_SIZE},
};
use rdma::{
    address::{Ah, Datagram},
    agent::{Agent, Discard, Outgoing, Shape},
    os::{get_nospec, lease::Lease, user::read_padded},
};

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
    agent: Lease<Agent<Postman>>,
    has_rmpp: bool,
    ah: Option<Arc<Ah>>,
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
    #[inline(always)]
    fn sign(&mut self, agent: &Agent<Postman>) {
        if !self.mad.header.is_response() {
            self.mad.header.set_agent_id(agent.endpoint().id());
        }
    }
}

impl Shared {
    /// Sends one record.
    pub(crate) fn write(&self, from: UserPtr, count: usize) -> Result<usize> {
        let header_size = self.header_size();
        let len = count
            .checked_sub(header_size)
            .filter(|&len| len >= RMPP_HEADER_SIZE);
        let len = len.ok_or(EINVAL)?;
        let mut place = MaybeUninit::uninit();
        let write: &mut Write = read_padded(from, count, &mut place)?;
        if header_size != LONG_HEADER {
            write.widen_header();
        }
        if write.header.id as usize >= MAX_AGENTS {
            return Err(EINVAL);
        }
        match self.send_datagram(write, len) {
            Some(result) => result?,
            None => self.post(
                write,
                UserSlice::new(from.wrapping_byte_add(header_size), len).reader(),
            )?,
        }
        Ok(count)
    }

    /// Sends a MAD whose end nobody would hear of, if the MAD layer can do so without a buffer.
    #[inline(always)]
    fn send_datagram(&self, write: &mut Write, len: usize) -> Option<Result> {
        let (header, class) = (&write.header, write.mad.header.class);
        if header.timeout_ms != 0
            || !(class::data_offset(class)..=MAD_SIZE).contains(&len)
            || write.mad.is_rmpp()
            || crate::observe::is_on()
        {
            return None;
        }
        let to = Datagram::to(&header.address(), header.qp.get(), header.pkey_index)?;
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let registered = get_nospec(&mut state.agents, header.id as usize)?.as_ref()?;
        write.sign(&registered.agent);
        if state.reports_send_errors || state.mailbox.has_twin(&write.header, &write.mad.header) {
            return None;
        }
        if registered.has_rmpp && class::has_rmpp(class) {
            write.mad.rmpp = RmppHeader::default();
        }
        let agent = registered.agent.clone();
        drop(guard);
        let result = agent.endpoint().send_datagram(&to, &write.mad);
        result
    }

    /// Posts the MAD or message that `from` has whole.
    #[inline(never)]
    fn post(&self, write: &mut Write, from: UserSliceReader) -> Result {
        let admission = self.admit(write, from.len())?;
        if crate::observe::is_on() {
            self.trace_write(&write.header, &write.mad.header);
        }
        let entry = admission.entry;
        (self.send(write, admission, from)).inspect_err(|_| self.state.lock().mailbox.end(entry))
    }

    /// Finds the write's agent, completes its TID, and takes its entry in the mailbox.
    #[inline(always)]
    fn admit(&self, write: &mut Write, len: usize) -> Result<Admission> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let registered = get_nospec(&mut state.agents, write.header.id as usize);
        let registered = registered.and_then(|slot| slot.as_ref()).ok_or(EIO)?;
        let (agent, has_rmpp) = (registered.agent.clone(), registered.has_rmpp);
        let ah = registered.handles.get(&write.header.address());
        if len > MAX_PAYLOAD.wrapping_add(class::data_offset(write.mad.header.class)) {
            let is_message = has_rmpp && write.mad.is_rmpp();
            return Err(if is_message { EMSGSIZE } else { EINVAL });
        }
        write.sign(&agent);
        let (header, mad) = (&write.header, &write.mad);
        // The packets of a transfer that userspace runs all have one TID.
        if (has_rmpp || !mad.is_rmpp()) && state.mailbox.has_twin(header, &mad.header) {
            drop(guard);
            guard = self.outwait_twin(write, &agent)?;
        }
        let entry = guard.mailbox.begin(header, &mad.header, len);
        drop(guard);
        if entry == Err(ENOBUFS) {
            agent.endpoint().count_discard(Discard::SendLimit);
        }
        Ok(Admission {
            entry: entry?,
            agent,
            has_rmpp,
            ah,
        })
    }

    /// The twin of a write may be long gone, with only its completion outstanding.
    #[cold]
    fn outwait_twin(&self, write: &Write, agent: &Agent<Postman>) -> Result<MutexGuard<'_, State>> {
        agent.flush_completions();
        let state = self.state.lock();
        match state.mailbox.has_twin(&write.header, &write.mad.header) {
            true => Err(EINVAL),
            false => Ok(state),
        }
    }

    #[inline(always)]
    fn send(&self, write: &mut Write, admission: Admission, from: UserSliceReader) -> Result {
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
        match Mad::mut_from_bytes(bytes) {
            Ok(mad) => mad.copy_from(&write.mad),
            Err(_) => fill(&mut message, &write.mad, from)?,
        }
        message.set_timeout(write.header.timeout_ms, write.header.retries);
        message.post(ah, admission.entry.into())
    }

    #[cold]
    fn make_ah(&self, write: &Write, agent: &Lease<Agent<Postman>>) -> Result<Arc<Ah>> {
        let address = write.header.address();
        let ah = agent.endpoint().ah(&address)?;
        // The id is still this agent's or nobody's: unregistering waits for our lease.
        let mut state = self.state.lock();
        let registered =
            get_nospec(&mut state.agents, write.header.id as usize).and_then(Option::as_mut);
        let replaced = registered.map(|registered| registered.handles.put(&address, &ah));
        drop(state);
        drop(replaced);
        Ok(ah)
    }
}

/// Fills a message of another size than a plain MAD: from its `start`, and then from the user.
#[inline(never)]
fn fill(message: &mut Outgoing<'_>, start: &Mad, mut from: UserSliceReader) -> Result {
    let bytes = message.bytes();
    let known = bytes.len().min(MAD_SIZE);
    let (first, rest) = bytes.split_at_mut_checked(known).ok_or(EINVAL)?;
    first.copy_from_slice(start.as_bytes().get(..known).ok_or(EINVAL)?);
    from.skip(known)?;
    from.read_slice(rest)?;
    match from.is_empty() {
        true => Ok(()),
        false => message.fill_segments(|segment| from.read_slice(segment)),
    }
}
