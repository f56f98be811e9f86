// SPDX-License-Identifier: GPL-2.0

//! The unread records of one file, and the order in which they are read (U9).
//!
//! Peers take turns, by start-time fair queueing. Each unsolicited message gets a round, and lower
//! rounds are read first. A peer with nothing unread joins the round after the current one. Each of
//! its further messages goes [`ROUNDS_PER_PACKET`] later for each packet of the one before. So a
//! newcomer passes the backlog of a flood, and the very last message always belongs to the peer that
//! has most unread.
//!
//! The outcomes of writes have no round. One is read when it is older than the next message.

use crate::{
    record::{AgentSet, Content, Record, RecordKey, RecordNode, RecordTree},
    unsolicited::{Kind, PerKind, Unsolicited},
};
use kernel::rbtree::RBTree;
use mad_proto::{invariant::Tally, wire::MAD_SIZE, Millis};
use rdma::{
    agent::Received,
    os::{clock, memory::NEVER_WAIT},
};

/// With 1, a newcomer would wait for the next message of every peer that has a backlog.
const ROUNDS_PER_PACKET: u64 = 2;
/// The oldest message is the first of some peer, and so is near the front. This many are looked at.
const AGE_SAMPLE: usize = 256;

fn rounds(mad: &Received) -> u64 {
    (mad.size().div_ceil(MAD_SIZE) as u64).wrapping_mul(ROUNDS_PER_PACKET)
}

fn first(records: &RecordTree) -> Option<RecordKey> {
    records.keys().next().copied()
}

fn last(records: &mut RecordTree) -> Option<RecordKey> {
    records.cursor_back().map(|cursor| *cursor.current().0)
}

/// A peer that has messages unread.
struct PeerShare {
    unread: u32,
    /// The earliest round of its next message.
    next_round: u64,
}

/// The unsolicited messages of one kind.
#[derive(Default)]
struct Backlog {
    /// Keyed by round, and then by order of arrival.
    records: RecordTree,
    senders: RBTree<u64, PeerShare>,
    bytes: usize,
}

#[derive(Default)]
pub(crate) struct Mailbox {
    /// Keyed by 0, and then by order of arrival.
    outcomes: RecordTree,
    backlogs: PerKind<Backlog>,
    /// The subscribers whose next record is a gap notice.
    gaps: AgentSet,
    unread: u32,
    unread_outcomes: u32,
    arrivals: u64,
    /// The round of the message that was read last.
    round: u64,
}

impl Mailbox {
    pub(crate) fn has_unread(&self) -> bool {
        self.unread != 0 || self.gaps != 0
    }

    pub(crate) fn unread_outcomes(&self) -> u32 {
        self.unread_outcomes
    }

    /// The memory of its messages of one kind.
    pub(crate) fn bytes(&self, kind: Kind) -> usize {
        self.backlogs.of(kind).bytes
    }

    /// How many records are unread, and for how long the oldest has been.
    pub(crate) fn unread_and_age(&self) -> (u32, Millis) {
        let trees = self.backlogs.0.iter().map(|backlog| &backlog.records);
        let records =
            (trees.chain([&self.outcomes])).flat_map(|tree| tree.values().take(AGE_SAMPLE));
        let now = clock::now() as u32;
        let age = records.map(|record| now.wrapping_sub(record.since)).max();
        (self.unread, age.unwrap_or(0).into())
    }

    /// Adds the response to a write, or the report of its failure.
    pub(crate) fn push_outcome(&mut self, node: RecordNode, record: Record) {
        self.push(node, 0, record);
    }

    /// Adds the `record` of an unsolicited message from `sender`.
    pub(crate) fn push_unsolicited(&mut self, node: RecordNode, mut record: Record, sender: u64) {
        let Content::Unsolicited(message) = &record.content else {
            return mad_proto::invariant::broken();
        };
        let round = self.round_for(message.intake.kind, sender);
        let next_round = round.wrapping_add(rounds(&message.mad));
        let backlog = self.backlogs.of_mut(message.intake.kind);
        if let Some(known) = backlog.senders.get_mut(&sender) {
            known.unread.raise(1);
            (known.next_round, record.sender) = (next_round, Some(sender));
        } else if backlog.bytes != 0 {
            // A message that waits behind no other, or for whose sender there is no memory, counts
            // against nobody. Its sender's next one still comes after it.
            let new = PeerShare {
                unread: 1,
                next_round,
            };
            let result = backlog
                .senders
                .try_create_and_insert(sender, new, NEVER_WAIT);
            record.sender = result.ok().map(|_| sender);
        }
        self.push(node, round, record);
    }

    /// Notes that `subscribers` have lost what would have been the last copy.
    pub(crate) fn push_gap(&mut self, subscribers: AgentSet) {
        let copies = &mut self.backlogs.of_mut(Kind::Copies).records;
        match last(copies).and_then(|key| copies.get_mut(&key)) {
            Some(record) => record.gaps |= subscribers,
            None => self.gaps |= subscribers,
        }
    }

    /// Takes the record that is to be read next.
    pub(crate) fn take(&mut self) -> Option<(RecordKey, Record)> {
        if self.gaps != 0 {
            let mut gap = Record::default();
            gap.header.id = self.gaps.trailing_zeros();
            self.gaps &= !1u32.wrapping_shl(gap.header.id);
            return Some((RecordKey::default(), gap));
        }
        let head = |kind| Some((first(&self.backlogs.of(kind).records)?, kind));
        let message = Kind::ALL
            .into_iter()
            .filter_map(head)
            .min_by_key(|head| head.0);
        let is_older = |outcome: &RecordKey| message.is_none_or(|(key, _)| outcome.1 < key.1);
        if let Some(key) = first(&self.outcomes).filter(is_older) {
            let record = self.outcomes.remove(&key)?;
            self.unread.lower(1);
            self.unread_outcomes.lower(1);
            self.gaps |= record.gaps;
            return Some((key, record));
        }
        let (key, kind) = message?;
        self.round = self.round.max(key.0);
        Some((key, self.remove(kind, key)?))
    }

    /// Makes a record that could not be read the next one again.
    pub(crate) fn put_back(&mut self, node: RecordNode, key: RecordKey, mut record: Record) {
        if let Content::Gap = record.content {
            self.gaps |= 1u32.wrapping_shl(record.header.id);
        } else {
            (record.gaps, record.sender) = (core::mem::take(&mut self.gaps), None);
            self.insert(node, key, record);
        }
    }

    /// Takes a message away from its reader, to make room for another file. A listener loses its
    /// oldest, and a server the newest of its heaviest sender.
    pub(crate) fn evict(&mut self, kind: Kind) -> Option<Record> {
        let backlog = self.backlogs.of_mut(kind);
        let key = match kind {
            Kind::Copies => first(&backlog.records),
            Kind::Smi | Kind::Gsi => last(&mut backlog.records),
        }?;
        let record = self.remove(kind, key)?;
        if matches!(&record.content, Content::Unsolicited(lost) if lost.intake.hears_notices) {
            self.gaps |= 1u32.wrapping_shl(record.header.id);
        }
        let senders = &mut self.backlogs.of_mut(kind).senders;
        let sender = record.sender.filter(|_| kind != Kind::Copies);
        if let Some(sender) = sender.and_then(|sender| senders.get_mut(&sender)) {
            sender.next_round = key.0;
        }
        Some(record)
    }

    /// The same, to make room for `mad`, if another peer has more unread than `sender` would have.
    pub(crate) fn evict_for(&mut self, kind: Kind, sender: u64, mad: &Received) -> Option<Record> {
        let end = self.round_for(kind, sender).wrapping_add(rounds(mad));
        let (round, _) = last(&mut self.backlogs.of_mut(kind).records)?;
        (round >= end).then(|| self.evict(kind))?
    }

    fn round_for(&self, kind: Kind, sender: u64) -> u64 {
        let known = self.backlogs.of(kind).senders.get(&sender);
        let earliest = known.map_or(0, |known| known.next_round);
        earliest.max(self.round.wrapping_add(1))
    }

    fn push(&mut self, node: RecordNode, round: u64, mut record: Record) {
        self.arrivals.raise(1);
        record.since = clock::now() as u32;
        self.insert(node, (round, self.arrivals), record);
    }

    fn insert(&mut self, node: RecordNode, key: RecordKey, record: Record) {
        self.unread.raise(1);
        let records = if let Content::Unsolicited(message) = &record.content {
            let backlog = self.backlogs.of_mut(message.intake.kind);
            backlog.bytes.raise(Unsolicited::cost(&message.mad));
            &mut backlog.records
        } else {
            self.unread_outcomes.raise(1);
            &mut self.outcomes
        };
        records.insert(node.into_node(key, record));
    }

    fn remove(&mut self, kind: Kind, key: RecordKey) -> Option<Record> {
        let backlog = self.backlogs.of_mut(kind);
        let record = backlog.records.remove(&key)?;
        backlog
            .bytes
            .lower(record.message().map_or(0, Unsolicited::cost));
        if let Some(mut sender) = record.sender.and_then(|key| backlog.senders.find_mut(&key)) {
            sender.get_mut().unread.lower(1);
            if sender.get().unread == 0 {
                sender.remove();
            }
        }
        self.unread.lower(1);
        self.gaps |= record.gaps;
        Some(record)
    }
}
