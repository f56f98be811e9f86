// SPDX-License-Identifier: GPL-2.0

//! Writing a MAD or an RMPP message.

use crate::{
    abi::{RecordHeader, LONG_HEADER, SHORT_HEADER},
    file::{Postman, Shared, MAX_AGENTS},
};
use kernel::{prelude::*, sync::Arc, uaccess::UserSliceReader};
use mad_proto::{
    rmpp::MAX_PAYLOAD,
    store::Handle,
    wire::{class, Header, RmppHeader, HEADER_SIZE, RMPP_HEADER_SIZE},
};
use rdma::{
    address::Ah,
    agent::{Agent, Discard, Shape},
    os::{get_nospec, lease::Lease},
};
use zerocopy::FromZeros;
use zerocopy_derive::Immutable;

/// The part of a write that decides what becomes of it.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C, packed)]
struct Start {
    header: RecordHeader,
    mad: Header,
    rmpp: RmppHeader,
}

/// A write that has been accepted so far.
struct Write {
    header: RecordHeader,
    mad: Header,
    rmpp: RmppHeader,
    /// The length of the whole MAD or message.
    len: usize,
}

/// What a write needs from its file.
struct Admission {
    entry: Handle,
    agent: Lease<Agent<Postman>>,
    has_rmpp: bool,
    ah: Option<Arc<Ah>>,
}

impl Write {
    #[inline]
    fn read(from: &mut UserSliceReader, header_size: usize) -> Result<Self> {
        let len = from
            .len()
            .checked_sub(header_size)
            .filter(|&len| len >= RMPP_HEADER_SIZE)
            .ok_or(EINVAL)?;
        let mut start = Start::new_zeroed();
        if header_size == LONG_HEADER {
            start = zerocopy::transmute!(from.read::<[u8; size_of::<Start>()]>()?);
        } else {
            let bytes = start.as_mut_bytes();
            from.read_slice(bytes.get_mut(..SHORT_HEADER).ok_or(EINVAL)?)?;
            from.read_slice(bytes.get_mut(LONG_HEADER..).ok_or(EINVAL)?)?;
        }
        let Start { header, mad, rmpp } = start;
        match header.id as usize {
            0..MAX_AGENTS => Ok(Self {
                header,
                mad,
                rmpp,
                len,
            }),
            _ => Err(EINVAL),
        }
    }

    #[inline]
    fn is_rmpp(&self) -> bool {
        self.rmpp.is_active() && class::has_rmpp(self.mad.class)
    }
}

impl Shared {
    /// Sends one record.
    #[inline]
    pub(crate) fn write(&self, mut from: UserSliceReader) -> Result<usize> {
        let count = from.len();
        let mut write = Write::read(&mut from, self.header_size())?;
        let admission = self.admit(&mut write)?;
        if crate::observe::is_on() {
            self.trace_write(&write.header, &write.mad);
        }
        let entry = admission.entry;
        (self.send(&write, admission, from))
            .inspect_err(|_| self.state.lock().mailbox.end(entry))?;
        Ok(count)
    }

    /// Finds the write's agent, completes its TID, and takes its entry in the mailbox.
    #[inline]
    fn admit(&self, write: &mut Write) -> Result<Admission> {
        let mut is_flushed = false;
        loop {
            let mut guard = self.state.lock();
            let state = &mut *guard;
            let registered = get_nospec(&mut state.agents, write.header.id as usize);
            let registered = registered.and_then(|slot| slot.as_ref()).ok_or(EIO)?;
            let (agent, has_rmpp) = (registered.agent.clone(), registered.has_rmpp);
            if write.len > MAX_PAYLOAD.saturating_add(class::data_offset(write.mad.class)) {
                return Err(if has_rmpp && write.is_rmpp() {
                    EMSGSIZE
                } else {
                    EINVAL
                });
            }
            if !write.mad.is_response() {
                write.mad.set_agent_id(agent.endpoint().id());
            }
            // The packets of a transfer that userspace runs all have one TID.
            let may_repeat = write.is_rmpp() && !has_rmpp;
            match state
                .mailbox
                .begin(&write.header, &write.mad, write.len, may_repeat)
            {
                Ok(entry) => {
                    let ah = registered.handles.get(&write.header.address());
                    return Ok(Admission {
                        entry,
                        agent,
                        has_rmpp,
                        ah,
                    });
                }
                Err(error) if error == ENOBUFS => {
                    drop(guard);
                    agent.endpoint().count_discard(Discard::SendLimit);
                    return Err(error);
                }
                Err(error) if error != EEXIST => return Err(error),
                Err(_) if is_flushed => return Err(EINVAL),
                Err(_) => {
                    // The earlier send may be long gone, with only its completion outstanding.
                    drop(guard);
                    agent.flush_completions();
                    is_flushed = true;
                }
            }
        }
    }

    #[inline]
    fn send(&self, write: &Write, admission: Admission, mut from: UserSliceReader) -> Result {
        let ah = admission
            .ah
            .map_or_else(|| self.make_ah(write, &admission.agent), Ok)?;
        let header_len = class::data_offset(write.mad.class);
        // With kernel RMPP the RMPP header is the MAD layer's to fill, or stays zero.
        let owns_rmpp_header = admission.has_rmpp && class::has_rmpp(write.mad.class);
        let mut message = admission.agent.endpoint().create(&Shape {
            qp: write.header.qp.get(),
            pkey_index: write.header.pkey_index,
            base_version: write.mad.base_version,
            rmpp: owns_rmpp_header && write.is_rmpp(),
            header_len,
            data_len: write.len.checked_sub(header_len).ok_or(EINVAL)?,
            accounted: true,
        })?;
        *message.header() = write.mad;
        let (start, rest) = message
            .bytes()
            .split_at_mut_checked(RMPP_HEADER_SIZE)
            .ok_or(EINVAL)?;
        if !owns_rmpp_header {
            start
                .get_mut(HEADER_SIZE..)
                .ok_or(EINVAL)?
                .copy_from_slice(write.rmpp.as_bytes());
        }
        from.read_slice(rest)?;
        if !from.is_empty() {
            message.fill_segments(|segment| from.read_slice(segment))?;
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
