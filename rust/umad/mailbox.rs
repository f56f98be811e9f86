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
    os::{
        cgroup::Cgroup,
        clock,
        memory::{Kmalloc, NEVER_FAIL},
    },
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

/// What an entry is, and the memory in `bytes` that it counts for.
pub(crate) enum Content {
    /// The write of a MAD with this header has not yet completed.
    Pending {
        tid: u64,
        class: u8,
        is_response: bool,
        bytes: u32,
    },
    Received {
        mad: Received,
        budget: Budget,
        bytes: u32,
        since: Since,
    },
    /// The header of a send that failed.
    Failed { mad: Header, since: Since },
}

/// When a record became unread, in milliseconds that wrap.
type Since = u32;

/// Which limit an entry counts against.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Budget {
    /// Requests on QP0.
    Smi,
    /// Requests on QP1.
    Gsi,
    Owed,
}

impl Content {
    #[inline(always)]
    fn cost(&self) -> (Budget, u32) {
        match *self {
            Self::Pending { bytes, .. } => (Budget::Owed, bytes),
            Self::Received { budget, bytes, .. } => (budget, bytes),
            Self::Failed { .. } => (Budget::Owed, 0),
        }
    }
}

/// A pending send, or a record for a reader.
pub(crate) struct Entry {
    pub(crate) header: RecordHeader,
    pub(crate) content: Content,
}

const PAGE_OF_ENTRIES: usize = 32;
static_assert!(size_of::<[Slot<Entry, 2>; PAGE_OF_ENTRIES]>() == 4096);

/// What the entries of each budget occupy.
#[derive(Default)]
struct Usage {
    bytes: [usize; 3],
    owed: u32,
}

impl Usage {
    #[inline(always)]
    fn of(&mut self, budget: Budget) -> &mut usize {
        #[expect(clippy::indexing_slicing, reason = "there is one for each budget")]
        &mut self.bytes[budget as usize]
    }

    // Each entry is added once and subtracted once, so nothing wraps.
    #[inline(always)]
    fn add(&mut self, (budget, bytes): (Budget, u32)) {
        self.owed = self.owed.wrapping_add((budget == Budget::Owed).into());
        *self.of(budget) = self.of(budget).wrapping_add(bytes as usize);
    }

    #[inline(always)]
    fn subtract(&mut self, (budget, bytes): (Budget, u32)) {
        self.owed = self.owed.wrapping_sub((budget == Budget::Owed).into());
        *self.of(budget) = self.of(budget).wrapping_sub(bytes as usize);
    }
}

/// The entries of one file.
pub(crate) struct Mailbox {
    /// Pending sends are keyed by TID and class.
    entries: Table<Entry, Kmalloc, PAGE_OF_ENTRIES, 2>,
    unread: List,
    unread_count: u32,
    usage: Usage,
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
            usage: Usage::default(),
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
        let oldest = (self.unread.front()).and_then(|index| self.entries.get(index));
        let age = match oldest.map(|entry| &entry.content) {
            Some(Content::Received { since, .. } | Content::Failed { since, .. }) => {
                (clock::now() as Since).wrapping_sub(*since)
            }
            _ => 0,
        };
        (self.unread_count, age.into())
    }

    #[inline(always)]
    fn key(&self, mad: &Header) -> u32 {
        hash(self.seed, mad.tid.get(), mad.class.into())
    }

    /// Whether a send is pending that a response could not tell apart from a write of `mad`.
    #[inline(always)]
    pub(crate) fn has_twin(&self, header: &RecordHeader, mad: &Header) -> bool {
        let is_twin = |entry: &Entry| {
            matches!(entry.content, Content::Pending { tid, class, is_response, .. }
                if tid == mad.tid.get()
                    && (class, is_response) == (mad.class, mad.is_response())
                    && (!is_response || entry.header.has_peer_of(header)))
        };
        self.usage.owed != 0 && self.entries.find(self.key(mad), is_twin).is_some()
    }

    /// Takes the entry for a write of `len` bytes, whose MAD has the header `mad`.
    #[inline(always)]
    pub(crate) fn begin(
        &mut self,
        header: &RecordHeader,
        mad: &Header,
        len: usize,
    ) -> Result<Handle> {
        if self.usage.owed >= MAX_OWED || *self.usage.of(Budget::Owed) > MAX_OWED_BYTES {
            return Err(ENOBUFS);
        }
        let content = Content::Pending {
            tid: mad.tid.get(),
            class: mad.class,
            is_response: mad.is_response(),
            bytes: len.saturating_add(PACKET_OVERHEAD).try_into()?,
        };
        let handle = self.add(&HEAP, header, content).ok_or(ENOMEM)?;
        self.entries.set_key(handle.index(), self.key(mad));
        Ok(handle)
    }

    /// Ends a write that leaves nothing to read, unless its response has come.
    pub(crate) fn end(&mut self, handle: Handle) {
        if self.is_pending(handle) {
            self.remove(handle.index());
        }
    }

    /// Ends a write with a record of its `error`, unless its response has come.
    pub(crate) fn fail(&mut self, handle: Handle, mad: &Header, error: Error) {
        let (mad, since) = (*mad, clock::now() as Since);
        if self.is_pending(handle) {
            self.settle(handle.index(), Content::Failed { mad, since }, |header| {
                header.status = error.to_errno().unsigned_abs();
            });
        }
    }

    /// Queues a received message: in the entry of its `request` if it has one, and otherwise within
    /// the budget of its QP. Each packet lies in a `buffer` of the size of its port's largest MAD.
    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        header: &RecordHeader,
        mad: Received,
        request: Option<Handle>,
        buffer: usize,
    ) -> Result<(), Discard> {
        let request = request.filter(|&handle| self.is_pending(handle));
        let budget = match request {
            Some(_) => Budget::Owed,
            None if Qp::of(mad.mad().header.class) == Qp::Smi => Budget::Smi,
            None => Budget::Gsi,
        };
        let (bytes, since) = (footprint(&mad, buffer), clock::now() as Since);
        if self.usage.of(budget).wrapping_add(bytes as usize) > UNCHARGED_BYTES {
            self.pay(budget, &mad, request)?;
        }
        let content = Content::Received {
            mad,
            budget,
            bytes,
            since,
        };
        match request {
            Some(request) => self.settle(request.index(), content, |old| *old = *header),
            None => {
                let handle = self.add(&HEAP, header, content).ok_or(Discard::NoMemory)?;
                self.publish(handle.index());
            }
        }
        Ok(())
    }

    /// Charges a message, unless there is no room for it. Then its `request` ends with `ENOBUFS`.
    #[inline(never)]
    fn pay(
        &mut self,
        budget: Budget,
        mad: &Received,
        request: Option<Handle>,
    ) -> Result<(), Discard> {
        let used = *self.usage.of(budget);
        let is_full = match MAX_UNSOLICITED_BYTES.get(budget as usize) {
            Some(&limit) => {
                used >= limit || (self.cgroup.iter()).any(|cgroup| cgroup.is_over_by(MAX_OVERDRAFT))
            }
            None => mad.size() > mad.packet_size() && used > MAX_RESPONSE_BYTES,
        };
        if is_full {
            request.inspect(|&request| self.fail(request, &mad.mad().header, ENOBUFS));
            return Err(Discard::UnreadLimit);
        }
        self.cgroup.iter().for_each(|cgroup| mad.charge_to(cgroup));
        Ok(())
    }

    /// Takes the first unread record.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Option<Entry> {
        let index = self.entries.pop_front(&mut self.unread, Lane::Queue)?;
        self.unread_count = self.unread_count.wrapping_sub(1);
        self.remove(index)
    }

    /// Makes a record that could not be read the first again.
    #[cold]
    pub(crate) fn put_back(&mut self, record: Entry) {
        // Another entry has seldom taken its room, and then it must not be lost for want of a page.
        let heap = Kmalloc(HEAP.0 | NEVER_FAIL);
        if let Some(handle) = self.add(&heap, &record.header, record.content) {
            self.unread_count = self.unread_count.wrapping_add(1);
            (self.entries).push_front(&mut self.unread, Lane::Queue, handle.index());
        }
    }

    #[inline(always)]
    fn is_pending(&self, handle: Handle) -> bool {
        (self.entries.resolve(handle)).is_some_and(|e| matches!(e.content, Content::Pending { .. }))
    }

    #[inline(always)]
    fn add(&mut self, heap: &Kmalloc, header: &RecordHeader, content: Content) -> Option<Handle> {
        self.entries.reserve(heap).ok()?;
        let cost = content.cost();
        let build = |content| Entry {
            header: *header,
            content,
        };
        let handle = self.entries.insert_with(content, build).ok()?;
        self.usage.add(cost);
        Some(handle)
    }

    /// Turns a pending send into the last unread record.
    #[inline(always)]
    fn settle(&mut self, index: u32, content: Content, amend: impl FnOnce(&mut RecordHeader)) {
        if let Some(entry) = self.entries.get_mut(index) {
            self.usage.subtract(entry.content.cost());
            self.usage.add(content.cost());
            entry.content = content;
            amend(&mut entry.header);
            self.entries.clear_key(index);
            self.publish(index);
        }
    }

    #[inline(always)]
    fn publish(&mut self, index: u32) {
        self.unread_count = self.unread_count.wrapping_add(1);
        self.entries.push_back(&mut self.unread, Lane::Queue, index);
    }

    #[inline(always)]
    fn remove(&mut self, index: u32) -> Option<Entry> {
        self.usage.subtract(self.entries.get(index)?.content.cost());
        match self.entries.capacity() > KEPT_ENTRIES && self.entries.len() == 1 {
            true => self.remove_last(index),
            false => self.entries.remove(index),
        }
    }

    /// Also frees the pages that a burst has left behind.
    #[cold]
    fn remove_last(&mut self, index: u32) -> Option<Entry> {
        let entry = self.entries.remove(index);
        self.entries.take_pages();
        entry
    }
}

/// The memory that a message and its entry occupy, roughly.
#[inline(always)]
fn footprint(mad: &Received, buffer: usize) -> u32 {
    let packet = mad.packet_size();
    let mut bytes = buffer.wrapping_add(PACKET_OVERHEAD);
    if mad.size() > packet {
        // Segments repeat up to 64 bytes of headers.
        bytes = bytes.saturating_mul(mad.size().div_ceil(packet.saturating_sub(64).max(1)));
    }
    bytes.wrapping_add(size_of::<Entry>()) as u32
}
