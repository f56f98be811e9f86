// SPDX-License-Identifier: GPL-2.0

//! A record: what one read gives, or a write whose outcome will become that.

use crate::{abi::RecordHeader, quota::Charge, unsolicited::Unsolicited};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
};
use mad_proto::wire::Header;
use rdma::agent::Received;

/// The place of a record in a tree. Each tree says what its two parts mean.
pub(crate) type RecordKey = (u64, u64);
pub(crate) type RecordTree = RBTree<RecordKey, Record>;
/// The memory for one record. It moves from tree to tree with the record.
pub(crate) type RecordNode = RBTreeNodeReservation<RecordKey, Record>;

/// Some of a file's agents, with a bit for each id.
pub(crate) type AgentSet = u32;

#[derive(Default)]
pub(crate) enum Content {
    /// The header of a MAD that was written. It is read only if the send fails.
    Written(Header),
    Response(Received),
    Unsolicited(Unsolicited),
    /// Tells a subscriber that it has missed a notice.
    #[default]
    Gap,
}

#[derive(Default)]
pub(crate) struct Record {
    pub(crate) header: RecordHeader,
    pub(crate) content: Content,
    /// What a write and its outcome count against.
    pub(crate) charge: Option<Charge>,
    /// The peer whose share of the mailbox it counts against.
    pub(crate) sender: Option<u64>,
    /// When it became unread, in milliseconds that wrap.
    pub(crate) since: u32,
    /// The subscribers that have lost a notice between this record and the next.
    pub(crate) gaps: AgentSet,
    /// The reader has yet to put the address for a reply into the header.
    pub(crate) lacks_address: bool,
}

// Three words link a node into its tree.
static_assert!(size_of::<([usize; 3], RecordKey, Record)>() <= Record::SIZE);

impl Record {
    /// The memory of a [`RecordNode`].
    pub(crate) const SIZE: usize = 192;

    pub(crate) fn new(header: RecordHeader, content: Content) -> Self {
        Self {
            header,
            content,
            ..Self::default()
        }
    }

    /// The message, if it came from the fabric.
    pub(crate) fn message(&self) -> Option<&Received> {
        match &self.content {
            Content::Response(mad) => Some(mad),
            Content::Unsolicited(message) => Some(&message.mad),
            Content::Written(_) | Content::Gap => None,
        }
    }

    /// Makes a write count for this record and `bytes` more. Tells whether its quota has room.
    pub(crate) fn charge_for(&mut self, bytes: usize) -> bool {
        let charge = self.charge.as_mut();
        charge.is_some_and(|charge| charge.resize(bytes.saturating_add(Self::SIZE)))
    }

    /// Turns a write into the report of its failure.
    pub(crate) fn fail(&mut self, mad: &Header, error: Error) {
        self.header.status = error.to_errno().unsigned_abs();
        self.content = Content::Written(*mad);
        self.charge_for(0);
    }
}
