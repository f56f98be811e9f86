// SPDX-License-Identifier: GPL-2.0

//! The writes of one file whose outcome is not yet known.
//!
//! A write allocates a record, and its response or failure later takes over that record. So an
//! outcome needs no memory when it comes, and is never dropped.

use crate::{
    abi::RecordHeader,
    record::{Content, Record, RecordNode, RecordTree},
};
use mad_proto::{address::Peer, store::hash, wire::Header};

/// Names a pending write. The upper half is a hash of its [`WriteId`], so that duplicates are
/// neighbours, and the lower half is a serial number.
pub(crate) type Cookie = u64;

/// What no two pending writes may share (U8).
#[derive(PartialEq)]
struct WriteId {
    tid: u64,
    class: u8,
    /// Where a response goes. Requests have none.
    requester: Option<Peer>,
}

impl WriteId {
    fn of(header: &RecordHeader, mad: &Header) -> Self {
        let peer = || match header.grh_present {
            0 => Peer::Local(header.lid.get().into()),
            _ => Peer::Global(header.gid),
        };
        Self {
            tid: mad.tid.get(),
            class: mad.class,
            requester: mad.is_response().then(peer),
        }
    }

    fn cookie(&self, seed: u64, serial: u32) -> Cookie {
        let peer = self.requester.map_or(u64::MAX, |peer| peer.digest());
        let hash = hash(seed, self.tid, peer.rotate_left(8) ^ u64::from(self.class));
        (u64::from(hash) << 32) | u64::from(serial)
    }
}

pub(crate) struct PendingWrites {
    /// Keyed by the cookie, and 0.
    records: RecordTree,
    serial: u32,
    seed: u64,
}

impl PendingWrites {
    pub(crate) fn new() -> Self {
        Self {
            records: RecordTree::new(),
            serial: 0,
            seed: rdma::os::random(),
        }
    }

    /// Whether a write of `mad` would be the duplicate of a pending one.
    pub(crate) fn has_duplicate(&mut self, header: &RecordHeader, mad: &Header) -> bool {
        let id = WriteId::of(header, mad);
        let mut from = (id.cookie(self.seed, 0), 0);
        while let Some(cursor) = self.records.cursor_lower_bound(&from) {
            let (&(cookie, _), record) = cursor.current();
            if cookie >> 32 != from.0 >> 32 {
                break;
            }
            if matches!(&record.content, Content::Written(other) if WriteId::of(&record.header, other) == id)
            {
                return true;
            }
            from = (cookie, 1);
        }
        false
    }

    /// Adds the record of a write of `mad`.
    pub(crate) fn add(&mut self, node: RecordNode, record: Record, mad: &Header) -> Cookie {
        self.serial = self.serial.wrapping_add(1);
        let cookie = WriteId::of(&record.header, mad).cookie(self.seed, self.serial);
        self.records.insert(node.into_node((cookie, 0), record));
        cookie
    }

    /// Takes out a write, unless it has ended already.
    pub(crate) fn take(&mut self, cookie: Cookie) -> Option<(RecordNode, Record)> {
        let mut entry = self.records.find_mut(&(cookie, 0))?;
        let record = core::mem::take(entry.get_mut());
        Some((entry.remove_node().into_reservation(), record))
    }
}
