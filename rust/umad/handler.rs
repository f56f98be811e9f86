// SPDX-License-Identifier: GPL-2.0

//! From an agent's handlers to its file's mailbox.
//!
//! These run in the loop that serves the whole QP, so they wait for nothing: they take only
//! spinlocks, and allocate without reclaim.

use crate::{
    file::OpenFile,
    pending::Cookie,
    ranking::rank_of,
    record::{Content, Record, RecordNode},
    unsolicited::{Intake, Kind, Unsolicited},
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};
use mad_proto::Millis;
use rdma::{
    address::Arrival,
    agent::{Completed, Discard, Endpoint, Handler, Received},
    os::memory::NEVER_WAIT,
};

/// Responses are charged to a cgroup once more than this many are unread, or if they are long. So
/// a reader that keeps up pays nothing.
const UNCHARGED_RESPONSES: u32 = 256;

/// The handlers of a file's agent number `id`.
pub(crate) struct FileHandler {
    pub(crate) file: Arc<OpenFile>,
    pub(crate) id: u32,
    pub(crate) intake: Intake,
}

/// A message that is not kept, and why.
type Dropped = (Discard, Received);

impl FileHandler {
    /// Ends a pending write with its response. The write has paid for one packet. If its quota has
    /// no room for a longer response, it ends with `ENOBUFS`.
    fn answer(&self, write: Cookie, mut record: Record, mad: Received) -> Result<(), Dropped> {
        let (file, is_long) = (&self.file, mad.size() > mad.packet_size());
        if let Some(cgroup) = &file.cgroup {
            let unread = || file.with_state(|state| state.mailbox.unread_outcomes());
            if is_long || unread() >= Some(UNCHARGED_RESPONSES) {
                mad.charge_to(cgroup);
            }
        }
        let result = file.with_state(|state| {
            let Some((node, mut write)) = state.pending.take(write) else {
                return Err((Discard::UnreadLimit, mad));
            };
            if is_long && !write.charge_for(mad.memory()) {
                write.fail(&mad.mad().header, ENOBUFS);
                state.mailbox.push_outcome(node, write);
                return Err((Discard::UnreadLimit, mad));
            }
            (record.content, record.charge) = (Content::Response(mad), write.charge);
            state.mailbox.push_outcome(node, record);
            Ok(())
        });
        result.unwrap_or(Ok(()))
    }

    /// Queues a message that no write waits for. If the file or the host is full, room is made at
    /// the cost of a fuller file, or else of a peer that has more unread in this one.
    fn keep(&self, mut record: Record, mut mad: Received, sender: u64) -> Result<(), Dropped> {
        let (file, kind) = (&self.file, self.intake.kind);
        loop {
            let mut guard = file.state.lock();
            let Some(mailbox) = (*guard).as_mut().map(|state| &mut state.mailbox) else {
                return Ok(());
            };
            let has_room = mailbox.bytes(kind) < kind.file_limit();
            let total = mailbox.bytes(kind).saturating_add(Unsolicited::cost(&mad));
            if has_room {
                let Ok(node) = RecordNode::new(NEVER_WAIT) else {
                    return Err((Discard::NoMemory, mad));
                };
                match Unsolicited::new(mad, self.intake) {
                    Ok(message) => {
                        let was_empty = !mailbox.has_unread();
                        record.content = Content::Unsolicited(message);
                        mailbox.push_unsolicited(node, record, sender);
                        let has_risen = rank_of(total) > file.ranks.of(kind).load(Relaxed);
                        drop(guard);
                        if was_empty {
                            file.readable.notify_all();
                        }
                        if has_risen {
                            file.ranking.update(file, kind);
                        }
                        return Ok(());
                    }
                    Err(refused) => mad = refused,
                }
            }
            drop(guard);
            let has_evicted = (has_room && file.ranking.make_room(kind, total))
                || file.evict(|mailbox| mailbox.evict_for(kind, sender, &mad));
            if !has_evicted {
                return Err((Discard::UnreadLimit, mad));
            }
        }
    }
}

impl Handler for FileHandler {
    fn received(
        &self,
        agent: Endpoint<'_>,
        mad: Received,
        arrival: &Arrival,
        request: Option<Cookie>,
    ) {
        let mut record = Record::default();
        let header = &mut record.header;
        (header.id, header.length) = (self.id, self.file.record_size(mad.size()) as u32);
        (header.qp, header.pkey_index) = (arrival.qp().into(), arrival.pkey_index());
        // On RoCE the address for a reply can take a second to resolve, so the reader does that. On
        // InfiniBand it is only a search of the GID table.
        record.lacks_address = agent.port().is_ethernet();
        let address = (!record.lacks_address).then(|| arrival.reply_address(agent.port()));
        if let Some(Ok(address)) = &address {
            record.header.set_address(address);
        }
        let result = match (request, address) {
            // A response is owed to its caller even if it could not be replied to.
            (Some(write), _) => self.answer(write, record, mad),
            (None, Some(Err(_))) => Err((Discard::BadAddress, mad)),
            // A listener hears everything in the order of its arrival, as if from one sender.
            (None, _) if self.intake.kind == Kind::Copies => self.keep(record, mad, 0),
            (None, _) => self.keep(record, mad, arrival.source().peer().digest()),
        };
        if let Err((why, mad)) = result {
            agent.count_discard_of(why, &mad);
            if self.intake.hears_notices && request.is_none() {
                let subscriber = 1u32.wrapping_shl(self.id);
                (self.file).with_state(|state| state.mailbox.push_gap(subscriber));
            }
        }
    }

    fn completed(&self, _agent: Endpoint<'_>, end: Completed<'_>) {
        self.file.with_state(|state| {
            let Some((node, mut write)) = state.pending.take(end.cookie) else {
                return;
            };
            let is_awaited = write.header.timeout_ms != 0 && !end.header.is_response();
            let error = match end.result {
                // Only an agent that follows redirects can meet ELOOP, and it must hear of it.
                Err(error) if state.reports_send_errors || [ETIMEDOUT, ELOOP].contains(&error) => {
                    error
                }
                // Its writer waits for a response or a timeout, and knows of no other end.
                Err(error) if is_awaited && error != ECANCELED => ETIMEDOUT,
                _ => return,
            };
            write.fail(end.header, error);
            state.mailbox.push_outcome(node, write);
        });
    }

    fn backlog(&self) -> Option<(u32, Millis)> {
        self.file.with_state(|state| state.mailbox.unread_and_age())
    }
}
