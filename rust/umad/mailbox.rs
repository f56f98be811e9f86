// SPDX-License-Identifier: GPL-2.0

//! The records of one file, in the order in which they are read.

use crate::{
    abi::RecordHeader,
    owed::{Content, Entry, Owed},
    quota::Quota,
    unasked::{Backlog, Kind, Unasked},
};
use kernel::{prelude::*, sync::Arc};
use mad_proto::{store::Handle, wire::Header, Millis};
use rdma::{
    agent::{Discard, Received},
    os::{cgroup::Cgroup, clock, fifo::Place, memory::NEVER_FAIL, random},
};

/// Responses are charged to a cgroup once more than this many are unread, or if they are long. So
/// a reader that keeps up pays nothing.
const UNCHARGED_RESPONSES: u32 = 256;

/// When a record became unread.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stamp {
    /// Its place among the records of the file.
    pub(crate) turn: u64,
    /// Milliseconds that wrap.
    pub(crate) since: u32,
}

/// What one read gives.
pub(crate) enum Record {
    Outcome(Entry),
    /// A message and its turn.
    Unasked(u64, Unasked),
    /// A gap notice for the agent with this id.
    Gap(u32),
}

pub(crate) struct Mailbox {
    pub(crate) owed: Owed,
    backlogs: [Backlog; Kind::ALL.len()],
    turn: u64,
    /// Pays for unread responses.
    cgroup: Option<Cgroup>,
}

impl Mailbox {
    pub(crate) fn new(quota: &Arc<Quota>, cgroup: Option<Cgroup>) -> Self {
        Self {
            owed: Owed::new(quota, random()),
            backlogs: Default::default(),
            turn: 0,
            cgroup,
        }
    }

    pub(crate) fn of(&mut self, kind: Kind) -> &mut Backlog {
        #[expect(clippy::indexing_slicing, reason = "there is one for each kind")]
        &mut self.backlogs[kind as usize]
    }

    pub(crate) fn has_unread(&self) -> bool {
        self.owed.unread() != 0
            || (self.backlogs.iter())
                .any(|backlog| backlog.count != 0 || backlog.messages.losses != 0)
    }

    /// The oldest record: its kind, unless it is an outcome, and its stamp.
    fn oldest(&self) -> Option<(Option<Kind>, Stamp)> {
        let backlogs = Kind::ALL.into_iter().zip(&self.backlogs);
        let unread = backlogs.filter(|(_, backlog)| backlog.count != 0);
        let unasked = unread.filter_map(|(kind, backlog)| Some((Some(kind), backlog.first()?)));
        let outcome = self.owed.first().map(|stamp| (None, stamp));
        Iterator::chain(unasked, outcome).min_by_key(|(_, stamp)| stamp.turn)
    }

    /// How many records are unread, and for how long the oldest has been.
    pub(crate) fn backlog(&self) -> (u32, Millis) {
        let counts = self.backlogs.iter().map(|backlog| backlog.count);
        let age = |(_, stamp): (_, Stamp)| (clock::now() as u32).wrapping_sub(stamp.since);
        (
            counts.fold(self.owed.unread(), u32::saturating_add),
            self.oldest().map_or(0, age).into(),
        )
    }

    fn stamp(&mut self) -> Stamp {
        self.turn = self.turn.wrapping_add(1);
        Stamp {
            turn: self.turn,
            since: clock::now() as u32,
        }
    }

    pub(crate) fn push(&mut self, place: Place<Unasked>, message: Unasked) {
        let stamp = self.stamp();
        self.of(message.treatment.kind).push(place, stamp, message);
    }

    /// Ends a pending write with a record of its `error`.
    pub(crate) fn fail(&mut self, write: Handle, mad: &Header, error: Error) {
        if let Some(entry) = self.owed.pending(write) {
            entry.header.status = error.to_errno().unsigned_abs();
            entry.charge.resize(0);
            let stamp = self.stamp();
            self.owed.settle(write, Content::Failed(*mad), stamp);
        }
    }

    /// Ends a pending write with its response. The write has paid for one packet. If its quota has
    /// no room for a longer response, it ends with `ENOBUFS`.
    pub(crate) fn answer(
        &mut self,
        write: Handle,
        header: &RecordHeader,
        mad: Received,
    ) -> Result<(), Discard> {
        let is_long = mad.size() > mad.packet_size();
        let is_charged = is_long || self.owed.unread() >= UNCHARGED_RESPONSES;
        let entry = self.owed.pending(write).ok_or(Discard::UnreadLimit)?;
        if is_long && !entry.charge.resize(mad.memory()) {
            self.fail(write, &mad.mad().header, ENOBUFS);
            return Err(Discard::UnreadLimit);
        }
        entry.header = *header;
        if let Some(cgroup) = self.cgroup.as_ref().filter(|_| is_charged) {
            mad.charge_to(cgroup);
        }
        let stamp = self.stamp();
        self.owed.settle(write, Content::Answered(mad), stamp);
        Ok(())
    }

    /// Takes the first unread record.
    pub(crate) fn take(&mut self) -> Option<Record> {
        let losses = &mut self.of(Kind::Copies).messages.losses;
        if *losses != 0 {
            let id = losses.trailing_zeros();
            *losses &= !1u32.wrapping_shl(id);
            return Some(Record::Gap(id));
        }
        match self.oldest()? {
            (None, _) => self.owed.take().map(Record::Outcome),
            (Some(kind), _) => (self.of(kind).pop()).map(|(turn, it)| Record::Unasked(turn, it)),
        }
    }

    /// Makes a record that could not be read the first again.
    #[cold]
    pub(crate) fn put_back(&mut self, record: Record) {
        match record {
            Record::Outcome(entry) => self.owed.put_back(entry),
            Record::Gap(id) => self.of(Kind::Copies).messages.losses |= 1u32.wrapping_shl(id),
            Record::Unasked(turn, message) => {
                if let Ok(place) = Place::new(GFP_KERNEL | NEVER_FAIL) {
                    self.of(message.treatment.kind)
                        .put_back(place, turn, message);
                }
            }
        }
    }
}
