// SPDX-License-Identifier: GPL-2.0

//! The pending sends and the unread records of one file, and the limits on both.
//!
//! A write takes an entry, and its response or failure later becomes a record in that same entry.
//! So what a caller is owed needs no memory when it comes, and is never dropped.

use crate::abi::RecordHeader;
use kernel::prelude::*;
use mad_proto::{
    store::{hash, Handle, Lane, List, Slot, Table},
    wire::{Header, Qp},
    Millis,
};
use rdma::{
    agent::{Discard, Received},
    os::{cgroup::Cgroup, clock, memory::Kmalloc},
};

/// The most writes whose outcome is pending or unread.
const MAX_OWED: u32 = 1 << 18;
/// Writes are refused while pending sends and unread responses occupy more than this.
const MAX_OWED_BYTES: usize = 256 << 20;
/// Peers choose the size of responses. Past this, one of several packets becomes `ENOBUFS`.
const MAX_RESPONSE_BYTES: usize = 384 << 20;
/// Each budget may hold this much that no cgroup pays for, so a reader that keeps up pays nothing.
const UNCHARGED_BYTES: usize = 256 << 10;
/// Requests are dropped while the file's cgroup is over its limit by more than this.
const MAX_OVERDRAFT: usize = 8 << 20;
/// Requests are dropped while unread ones occupy more than this, on QP0 and on QP1.
const MAX_UNSOLICITED_BYTES: [usize; 2] = [16 << 20, 64 << 20];
/// What the MAD layer and this module keep beside the bytes of a packet, roughly.
const PACKET_OVERHEAD: usize = 208;
/// An empty mailbox keeps this many entries.
const KEPT_ENTRIES: u32 = 1024;

const HEAP: Kmalloc = Kmalloc(GFP_KERNEL_ACCOUNT);

/// What a read returns after the header.
pub(crate) enum Body {
    Received(Received),
    /// The header of a send that failed.
    Failed(Header),
}

enum Content {
    /// The write of a MAD with this header has not yet completed.
    Pending {
        tid: u64,
        class: u8,
        is_response: bool,
    },
    Unread(Body),
    /// A reader has taken the body, and may yet put it back.
    Reading,
}

/// Which limit an entry counts against.
#[derive(Clone, Copy)]
enum Budget {
    Owed,
    Unsolicited(Qp),
}

struct Entry {
    header: RecordHeader,
    content: Content,
    budget: Budget,
    bytes: u32,
    /// When it became unread, in milliseconds that wrap.
    published: u32,
}

/// A record that a reader has taken. Give it back with [`Mailbox::finish`] or [`Mailbox::put_back`].
pub(crate) struct Record {
    pub(crate) handle: Handle,
    pub(crate) header: RecordHeader,
    pub(crate) body: Body,
}

/// The entries of one file.
pub(crate) struct Mailbox {
    /// Pending sends are keyed by TID and class.
    entries: Table<Entry, Kmalloc, { 4096 / size_of::<Slot<Entry>>() }>,
    unread: List,
    unread_count: u32,
    owed: u32,
    owed_bytes: usize,
    unsolicited_bytes: [usize; 2],
    seed: u64,
    /// Pays for what is unread.
    cgroup: Option<Cgroup>,
}

impl Mailbox {
    pub(crate) fn new(seed: u64, cgroup: Option<Cgroup>) -> Self {
        Self {
            entries: Table::new(),
            unread: List::EMPTY,
            unread_count: 0,
            owed: 0,
            owed_bytes: 0,
            unsolicited_bytes: [0; 2],
            seed,
            cgroup,
        }
    }

    #[inline]
    pub(crate) fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    /// How many records are unread, and for how long the oldest has been.
    pub(crate) fn backlog(&self) -> (u32, Millis) {
        let oldest = self
            .unread
            .front()
            .and_then(|index| self.entries.get(index));
        let age = oldest.map_or(0, |entry| {
            (clock::now() as u32).wrapping_sub(entry.published)
        });
        (self.unread_count, age.into())
    }

    /// Takes the entry for a write of `len` bytes, whose MAD has the header `mad`.
    ///
    /// Unless it `may_repeat`, it is refused with `EEXIST` beside a pending send that a response
    /// could not be told apart from.
    #[inline]
    pub(crate) fn begin(
        &mut self,
        header: &RecordHeader,
        mad: &Header,
        len: usize,
        may_repeat: bool,
    ) -> Result<Handle> {
        let (tid, class, is_response) = (mad.tid.get(), mad.class, mad.is_response());
        let key = hash(self.seed, tid, class.into());
        let is_twin = |entry: &Entry| {
            matches!(entry.content, Content::Pending { tid: t, class: c, is_response: r }
                if (t, c, r) == (tid, class, is_response))
                && (!is_response || entry.header.has_peer_of(header))
        };
        if !may_repeat && self.entries.find(key, is_twin).is_some() {
            return Err(EEXIST);
        } else if self.owed >= MAX_OWED || self.owed_bytes > MAX_OWED_BYTES {
            return Err(ENOBUFS);
        }
        let content = Content::Pending {
            tid,
            class,
            is_response,
        };
        let index = self.add(
            header,
            content,
            Budget::Owed,
            len.saturating_add(PACKET_OVERHEAD),
        )?;
        self.entries.set_key(index, key);
        Ok(self.entries.handle(index))
    }

    /// Ends a write that leaves nothing to read, unless its response has come.
    #[inline]
    pub(crate) fn end(&mut self, handle: Handle) {
        if let Some(index) = self.pending(handle) {
            self.remove(index);
        }
    }

    /// Ends a write with a record of its `error`, unless its response has come.
    pub(crate) fn fail(&mut self, handle: Handle, mad: &Header, error: Error) {
        let Some(index) = self.pending(handle) else {
            return;
        };
        if let Some(entry) = self.entries.get_mut(index) {
            entry.header.status = error.to_errno().unsigned_abs();
        }
        self.publish(index, Body::Failed(*mad), 0);
    }

    /// Queues a received message: in the entry of its `request` if it has one, and otherwise within
    /// the budget of its QP. Each packet lies in a `buffer` of the size of its port's largest MAD.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        header: &RecordHeader,
        mad: Received,
        request: Option<Handle>,
        buffer: usize,
    ) -> Result<(), Discard> {
        let packet = mad.packet_size();
        // Segments repeat up to 64 bytes of headers.
        let packets = match mad.size() > packet {
            true => mad.size().div_ceil(packet.saturating_sub(64).max(1)),
            false => 1,
        };
        let bytes = packets
            .saturating_mul(buffer.saturating_add(PACKET_OVERHEAD))
            .saturating_add(size_of::<Entry>());
        let index = match request.and_then(|handle| self.pending(handle)) {
            Some(index) => {
                if self.owed_bytes.saturating_add(bytes) > UNCHARGED_BYTES {
                    self.pay_for_response(index, &mad, packets)?;
                }
                self.entries
                    .get_mut(index)
                    .into_iter()
                    .for_each(|entry| entry.header = *header);
                index
            }
            None => {
                let qp = Qp::of(mad.mad().header.class);
                if self.used(Budget::Unsolicited(qp)).saturating_add(bytes) > UNCHARGED_BYTES {
                    self.pay_for_request(qp, &mad)?;
                }
                (self.add(header, Content::Reading, Budget::Unsolicited(qp), 0))
                    .map_err(|_| Discard::NoMemory)?
            }
        };
        self.publish(index, Body::Received(mad), bytes);
        Ok(())
    }

    /// Charges a response, or ends its write with `ENOBUFS` if there is no room for it.
    #[inline(never)]
    fn pay_for_response(
        &mut self,
        index: u32,
        mad: &Received,
        packets: usize,
    ) -> Result<(), Discard> {
        if packets > 1 && self.owed_bytes > MAX_RESPONSE_BYTES {
            self.fail(self.entries.handle(index), &mad.mad().header, ENOBUFS);
            return Err(Discard::UnreadLimit);
        }
        self.cgroup.iter().for_each(|cgroup| mad.charge_to(cgroup));
        Ok(())
    }

    /// Charges a request, unless the file or its cgroup is full.
    #[inline(never)]
    fn pay_for_request(&mut self, qp: Qp, mad: &Received) -> Result<(), Discard> {
        let limit = MAX_UNSOLICITED_BYTES.get(qp as usize).copied().unwrap_or(0);
        let is_overdrawn = |cgroup: &Cgroup| cgroup.is_over_by(MAX_OVERDRAFT);
        if *self.used(Budget::Unsolicited(qp)) >= limit || self.cgroup.iter().any(is_overdrawn) {
            return Err(Discard::UnreadLimit);
        }
        self.cgroup.iter().for_each(|cgroup| mad.charge_to(cgroup));
        Ok(())
    }

    /// Takes the first unread record.
    #[inline]
    pub(crate) fn take(&mut self) -> Option<Record> {
        let index = self.entries.pop_front(&mut self.unread, Lane::Queue)?;
        self.unread_count = self.unread_count.wrapping_sub(1);
        let handle = self.entries.handle(index);
        let entry = self.entries.get_mut(index)?;
        let Content::Unread(body) = core::mem::replace(&mut entry.content, Content::Reading) else {
            return None;
        };
        let header = entry.header;
        Some(Record {
            handle,
            header,
            body,
        })
    }

    /// Frees the entry of a record that has been read.
    #[inline]
    pub(crate) fn finish(&mut self, handle: Handle) {
        if let Some(index) = self.entries.index(handle) {
            self.remove(index);
        }
    }

    /// Makes a record that could not be read the first again.
    pub(crate) fn put_back(&mut self, record: Record) -> Option<()> {
        let index = self.entries.index(record.handle)?;
        self.entries.get_mut(index)?.content = Content::Unread(record.body);
        self.unread_count = self.unread_count.wrapping_add(1);
        self.entries
            .push_front(&mut self.unread, Lane::Queue, index);
        Some(())
    }

    #[inline]
    fn pending(&self, handle: Handle) -> Option<u32> {
        let index = self.entries.index(handle)?;
        matches!(self.entries.get(index)?.content, Content::Pending { .. }).then_some(index)
    }

    #[inline]
    fn used(&mut self, budget: Budget) -> &mut usize {
        let [smi, gsi] = &mut self.unsolicited_bytes;
        match budget {
            Budget::Owed => &mut self.owed_bytes,
            Budget::Unsolicited(Qp::Smi) => smi,
            Budget::Unsolicited(Qp::Gsi) => gsi,
        }
    }

    #[inline(always)]
    fn add(
        &mut self,
        header: &RecordHeader,
        content: Content,
        budget: Budget,
        bytes: usize,
    ) -> Result<u32> {
        self.entries.reserve(&HEAP).map_err(|_| ENOMEM)?;
        let entry = Entry {
            header: *header,
            content,
            budget,
            bytes: bytes.try_into()?,
            published: 0,
        };
        let index = self.entries.insert(entry).map_err(|_| ENOMEM)?;
        self.owed = self
            .owed
            .saturating_add(matches!(budget, Budget::Owed).into());
        let used = self.used(budget);
        *used = used.saturating_add(bytes);
        Ok(index)
    }

    /// Makes an entry the last unread record, which occupies `bytes`.
    #[inline]
    fn publish(&mut self, index: u32, body: Body, bytes: usize) -> Option<()> {
        self.entries.clear_key(index);
        let entry = self.entries.get_mut(index)?;
        entry.content = Content::Unread(body);
        entry.published = clock::now() as u32;
        self.unread_count = self.unread_count.wrapping_add(1);
        let before = core::mem::replace(&mut entry.bytes, bytes as u32) as usize;
        let budget = entry.budget;
        let used = self.used(budget);
        *used = used.saturating_sub(before).saturating_add(bytes);
        self.entries.push_back(&mut self.unread, Lane::Queue, index);
        Some(())
    }

    #[inline]
    fn remove(&mut self, index: u32) -> Option<()> {
        let Entry { budget, bytes, .. } = self.entries.remove(index)?;
        self.owed = self
            .owed
            .saturating_sub(matches!(budget, Budget::Owed).into());
        let used = self.used(budget);
        *used = used.saturating_sub(bytes as usize);
        if self.entries.capacity() > KEPT_ENTRIES {
            self.entries.take_pages();
        }
        Some(())
    }
}
