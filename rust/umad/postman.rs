// SPDX-License-Identifier: GPL-2.0

//! From an agent's handlers to its file's mailbox.

use crate::{
    abi::RecordHeader,
    file::Shared,
    unasked::{Treatment, Unasked},
};
use kernel::{prelude::*, sync::Arc};
use mad_proto::Millis;
use rdma::{
    address::Arrival,
    agent::{Completed, Discard, Endpoint, Handler, Received},
    os::fifo::Place,
};

/// Takes the packets of agent number `id` to its file.
pub(crate) struct Postman {
    pub(crate) shared: Arc<Shared>,
    pub(crate) id: u32,
    pub(crate) treatment: Treatment,
}

impl Postman {
    /// Queues a message that no write waits for, within the file's limit and the host's.
    fn keep(&self, header: &RecordHeader, mut mad: Received) -> Result<(), Discard> {
        let (shared, kind) = (&self.shared, self.treatment.kind);
        let message = loop {
            mad = match Unasked::new(header, mad, self.treatment) {
                Ok(message) => break message,
                Err(mad) => mad,
            };
            let mut state = shared.state.lock();
            let backlog = state.mailbox.of(kind);
            let (is_full, wants) = (
                backlog.is_full(kind),
                backlog.bytes.saturating_add(Unasked::cost(&mad)),
            );
            drop(state);
            if is_full || !shared.host.make_room(kind, wants) {
                return Err(Discard::UnreadLimit);
            }
        };
        let place = Place::new(GFP_KERNEL).map_err(|_| Discard::NoMemory)?;
        shared.with_mailbox(|state| {
            if state.mailbox.of(kind).is_full(kind) {
                return Err(Discard::UnreadLimit);
            }
            state.mailbox.push(place, message);
            Ok(())
        })
    }
}

impl Handler for Postman {
    fn received(
        &self,
        agent: Endpoint<'_>,
        mad: Received,
        arrival: &Arrival,
        request: Option<u64>,
    ) {
        let mut header = self.shared.header_for(self.id, mad.size());
        (header.qp, header.pkey_index) = (arrival.qp().into(), arrival.pkey_index());
        let address = arrival.reply_address(agent.port());
        address
            .iter()
            .for_each(|address| header.set_address(address));
        let result = match request {
            // A response is owed to its caller even if it could not be replied to.
            Some(write) => {
                (self.shared).with_mailbox(|it| it.mailbox.answer(write.into(), &header, mad))
            }
            None if address.is_ok() => self.keep(&header, mad),
            None => Err(Discard::BadAddress),
        };
        if let Err(why) = result {
            agent.count_discard(why);
            let readers = self.treatment.readers(self.id);
            if readers != 0 && request.is_none() {
                let kind = self.treatment.kind;
                (self.shared).with_mailbox(|state| state.mailbox.of(kind).messages.lose(readers));
            }
        }
    }

    fn backlog(&self) -> Option<(u32, Millis)> {
        Some(self.shared.state.lock().mailbox.backlog())
    }

    fn completed(&self, _agent: Endpoint<'_>, end: Completed<'_>) {
        let write = end.cookie.into();
        self.shared.with_mailbox(|state| {
            let Some(entry) = state.mailbox.owed.pending(write) else {
                return;
            };
            let is_awaited = entry.header.timeout_ms != 0 && !end.header.is_response();
            match end.result {
                // Only an agent that follows redirects can meet ELOOP, and it must hear of it.
                Err(error) if state.reports_send_errors || error == ETIMEDOUT || error == ELOOP => {
                    state.mailbox.fail(write, end.header, error);
                }
                // Its writer waits for a response or a timeout, and knows of no other end.
                Err(error) if is_awaited && error != ECANCELED => {
                    state.mailbox.fail(write, end.header, ETIMEDOUT);
                }
                _ => state.mailbox.owed.end(write),
            }
        });
    }
}
