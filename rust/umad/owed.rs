// SPDX-License-Identifier: GPL-2.0

//! The writes of one file whose outcome is pending or unread.
//!
//! A write takes an entry, and its response or failure later becomes a record in that same entry.
//! So what a caller is owed needs no memory when it comes, and is never dropped.

use crate::{
    abi::RecordHeader,
    mailbox::Stamp,
    quota::{Charge, Quota},
};
use kernel::{prelude::*, sync::Arc};
use mad_proto::{
    store::{hash, Arena, ArenaSlot, Handle, List, ListKind, Spare},
    wire::Header,
};
use rdma::{
    agent::Received,
    os::memory::{Kmalloc, NEVER_FAIL},
};

const PAGE_BYTES: usize = 4096;
const PAGE_OF_ENTRIES: usize = PAGE_BYTES / size_of::<ArenaSlot<Entry>>();
/// An idle file keeps this many entries.
const KEPT_ENTRIES: u32 = 128;

pub(crate) enum Content {
    /// The write of a MAD with this header has not yet completed.
    Pending(Header),
    Answered(Received),
    /// The header of a send that failed.
    Failed(Header),
}

/// A pending send, or a record for a reader.
pub(crate) struct Entry {
    pub(crate) header: RecordHeader,
    pub(crate) content: Content,
    pub(crate) stamp: Stamp,
    pub(crate) charge: Charge,
}

/// More entries, allocated while no lock is held: that may wait for the writer's cgroup.
pub(crate) struct Page {
    spare: Spare<ArenaSlot<Entry>, Kmalloc, PAGE_OF_ENTRIES>,
    after: u32,
}

impl Page {
    pub(crate) fn new(after: u32) -> Result<Self> {
        let spare = Spare::after(&Kmalloc(GFP_KERNEL_ACCOUNT), after).map_err(|_| ENOMEM)?;
        Ok(Self { spare, after })
    }
}

pub(crate) struct Owed {
    /// Pending sends are keyed by TID and class.
    entries: Arena<Entry, Kmalloc, PAGE_OF_ENTRIES>,
    pages: Charge,
    unread: List,
    unread_count: u32,
    seed: u64,
}

impl Owed {
    pub(crate) fn new(quota: &Arc<Quota>, seed: u64) -> Self {
        Self {
            entries: Arena::new(),
            pages: Charge::empty(quota),
            unread: List::EMPTY,
            unread_count: 0,
            seed,
        }
    }

    pub(crate) fn unread(&self) -> u32 {
        self.unread_count
    }

    /// The stamp of the first unread record.
    pub(crate) fn first(&self) -> Option<Stamp> {
        Some(self.entries.get(self.unread.front()?)?.stamp)
    }

    fn key(&self, mad: &Header) -> u32 {
        hash(self.seed, mad.tid.get(), mad.class.into())
    }

    /// Whether a send is pending that a response could not tell apart from a write of `mad`.
    pub(crate) fn has_twin(&self, header: &RecordHeader, mad: &Header) -> bool {
        let identity = |mad: &Header| (mad.tid.get(), mad.class, mad.is_response());
        let is_twin = |entry: &Entry| {
            matches!(&entry.content, Content::Pending(other) if identity(other) == identity(mad))
                && (!mad.is_response() || entry.header.has_peer_of(header))
        };
        self.entries.find(self.key(mad), is_twin).is_some()
    }

    /// If [`Self::begin`] needs a [`Page`] first, the number of entries that it will come after.
    pub(crate) fn lacks_room(&self) -> Option<u32> {
        (!self.entries.has_room()).then(|| self.entries.capacity())
    }

    /// Adds a page, unless another writer has been quicker.
    pub(crate) fn grow(&mut self, page: Page) -> Result {
        if self.lacks_room() == Some(page.after) {
            let pages = (page.after as usize / PAGE_OF_ENTRIES).saturating_add(1);
            if !self.pages.resize(pages.saturating_mul(PAGE_BYTES)) {
                return Err(ENOBUFS);
            }
            self.entries.grow(page.spare).map_err(|_| ENOMEM)?;
        }
        Ok(())
    }

    /// Takes the entry for a write of a MAD with the header `mad`.
    pub(crate) fn begin(
        &mut self,
        header: &RecordHeader,
        mad: &Header,
        charge: Charge,
    ) -> Result<Handle> {
        let entry = Entry {
            header: *header,
            content: Content::Pending(*mad),
            stamp: Stamp::default(),
            charge,
        };
        let index = self.entries.insert(entry).map_err(|_| ENOMEM)?;
        self.entries.set_key(index, self.key(mad));
        Ok(self.entries.handle(index))
    }

    /// The entry of a write, unless its outcome has come.
    pub(crate) fn pending(&mut self, handle: Handle) -> Option<&mut Entry> {
        (self.entries.resolve_mut(handle))
            .filter(|entry| matches!(entry.content, Content::Pending(_)))
    }

    /// Ends a pending write that leaves nothing to read.
    pub(crate) fn end(&mut self, handle: Handle) {
        if self.pending(handle).is_some() {
            self.remove(handle.index());
        }
    }

    /// Turns a pending write into the last unread record.
    pub(crate) fn settle(&mut self, handle: Handle, content: Content, stamp: Stamp) {
        if let Some(entry) = self.pending(handle) {
            (entry.content, entry.stamp) = (content, stamp);
            self.entries.clear_key(handle.index());
            self.entries
                .push_back(&mut self.unread, ListKind::Queue, handle.index());
            self.unread_count = self.unread_count.wrapping_add(1);
        }
    }

    /// Takes the first unread record.
    pub(crate) fn take(&mut self) -> Option<Entry> {
        let index = self.entries.pop_front(&mut self.unread, ListKind::Queue)?;
        self.unread_count = self.unread_count.wrapping_sub(1);
        self.remove(index)
    }

    /// Makes a record that could not be read the first again.
    pub(crate) fn put_back(&mut self, entry: Entry) {
        // Another entry has seldom taken its room, and then it must not be lost for want of a page.
        let _ = self.entries.reserve(&Kmalloc(GFP_KERNEL | NEVER_FAIL));
        if let Ok(index) = self.entries.insert(entry) {
            self.unread_count = self.unread_count.wrapping_add(1);
            self.entries
                .push_front(&mut self.unread, ListKind::Queue, index);
        }
    }

    /// Also frees the pages that a burst has left behind.
    fn remove(&mut self, index: u32) -> Option<Entry> {
        let entry = self.entries.remove(index);
        if self.entries.capacity() > KEPT_ENTRIES && self.entries.take_pages().is_some() {
            self.pages.resize(0);
        }
        entry
    }
}
