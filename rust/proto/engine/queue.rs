// SPDX-License-Identifier: GPL-2.0

//! The way out: posting, queueing, and completion.

use super::{
    transaction::{OutgoingTransfer, State, Transaction},
    Completion, Engine, Environment, Outcome, Outgoing, Wire,
};
use crate::{
    invariant::Tally,
    stats::Event,
    store::{hash, Handle, ListKind},
    sure, Millis,
};

/// Why [`Engine::post`] gave a buffer back. No completion follows.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum PostError<E> {
    /// The agent is unregistering.
    Closed,
    /// The caller made no room with [`Engine::grow`].
    NoRoom,
    /// The device refused the packet.
    Wire(E),
}

pub(super) type WireError<E> =
    <<E as Environment>::Wire as Wire<<E as Environment>::Buffer>>::Error;
type Posted<E> = Result<Handle, (<E as Environment>::Buffer, PostError<WireError<E>>)>;

impl<E: Environment> Engine<E> {
    /// Sends `buffer`, now or when its turn comes.
    pub fn post(
        &mut self,
        agent: Handle,
        buffer: E::Buffer,
        post: &Outgoing<'_>,
        now: Millis,
    ) -> Posted<E> {
        let handle = self.open(agent, buffer, post, now)?;
        let index = handle.index();
        self.prepare(index, post, now);
        self.time_response(post.header);
        if let Err(error) = self.start(index) {
            self.finish(index, Outcome::Refused);
            (self.transactions).unlink(&mut self.done, ListKind::Queue, index);
            let completion = sure!(self.complete(index), Ok(handle));
            return Err((completion.buffer, PostError::Wire(error)));
        }
        self.time_post(index);
        Ok(handle)
    }

    /// Takes the device's completion of one packet: [`Outcome::Success`] or [`Outcome::Failed`].
    pub fn sent(&mut self, handle: Handle, outcome: Outcome, now: Millis) {
        self.release(handle, outcome, now);
        self.free_slot();
    }

    /// Treats a packet that a stalled device still holds as lost. Its place in the send queue stays
    /// taken until [`Self::free_slot`].
    pub fn abandon(&mut self, handle: Handle, now: Millis) {
        self.release(handle, Outcome::Refused, now);
    }

    /// Takes the device's completion of a packet that belongs to no post.
    pub fn free_slot(&mut self) {
        self.in_flight.lower(1);
    }

    /// Whether [`Self::next_completion`] has one.
    #[inline]
    pub fn has_completions(&self) -> bool {
        !self.done.is_empty()
    }

    /// The next post that has ended.
    #[inline]
    pub fn next_completion(&mut self) -> Option<Completion<E>> {
        let index = (self.transactions).pop_front(&mut self.done, ListKind::Queue)?;
        self.complete(index)
    }

    /// Takes the completion of one post out of turn, if it is due.
    #[inline]
    pub fn take_completion(&mut self, handle: Handle) -> Option<Completion<E>> {
        (self.transactions.resolve(handle)).filter(|t| t.has_ended() && t.in_flight == 0)?;
        (self.transactions).unlink(&mut self.done, ListKind::Queue, handle.index());
        self.complete(handle.index())
    }

    /// How many packets the device has.
    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    /// Holds back all packets while the QP is being repaired, or lets them go again.
    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
    }

    /// The key of the transactions with this TID and class. Many peers may choose one TID, so the
    /// responses to them are told apart by the digest of their destination, which is 0 for others.
    #[inline]
    pub(super) fn key(&self, tid: u64, class: u8, destination: u64) -> u32 {
        hash(
            self.config.seed,
            tid,
            destination.rotate_left(8) ^ u64::from(class),
        )
    }

    /// Lets answers find a transaction.
    pub(super) fn expect_answer(&mut self, index: u32) {
        let transaction = sure!(self.transactions.get(index));
        let destination = transaction
            .is_response
            .then(|| transaction.destination.digest());
        let key = self.key(transaction.tid, transaction.class, destination.unwrap_or(0));
        self.transactions.set_key(index, key);
    }

    /// Makes an active transaction.
    #[inline]
    fn open(
        &mut self,
        handle: Handle,
        buffer: E::Buffer,
        post: &Outgoing<'_>,
        now: Millis,
    ) -> Posted<E> {
        let has_room = self.outstanding() < self.capacity();
        let agent = match self
            .agents
            .resolve_mut(handle)
            .filter(|agent| !agent.closing)
        {
            None => return Err((buffer, PostError::Closed)),
            Some(_) if !has_room => return Err((buffer, PostError::NoRoom)),
            Some(agent) => agent,
        };
        let transaction = Transaction::new(buffer, handle.index(), post, now);
        let index =
            (self.transactions.insert(transaction)).map_err(|t| (t.buffer, PostError::NoRoom))?;
        agent.outstanding.raise(1);
        (self.transactions).push_back(&mut agent.unended, ListKind::Owner, index);
        Ok(self.transactions.handle(index))
    }

    /// Gives a new transaction what it needs to wait for its peer, if it is to.
    fn prepare(&mut self, index: u32, post: &Outgoing<'_>, now: Millis) {
        if post.timeout_ms == 0 && post.layout.is_none() {
            return;
        }
        let transaction = sure!(self.transactions.get_mut(index));
        transaction.transfer = (post.layout)
            .map(|layout| OutgoingTransfer::new(layout, self.grants.window(post, now)));
        if !post.policy.is_plain() {
            transaction.adopt(post.policy);
            self.stop_timer(index);
        }
        self.expect_answer(index);
        self.join_flow(index, post, now);
    }

    /// Lets a post go on that has been waiting for the device to finish with one of its packets.
    fn release(&mut self, handle: Handle, outcome: Outcome, now: Millis) {
        let (index, transaction) = (handle.index(), sure!(self.transactions.resolve_mut(handle)));
        transaction.in_flight.lower(1);
        let is_bulk = transaction.transfer.is_some();
        self.bulk_in_flight.lower(is_bulk.into());

        let agent = transaction.agent;
        match transaction.state {
            _ if transaction.in_flight != 0 => {}
            // For a send that waits for its peer, a failure is one more way to lose a packet.
            State::Active if is_bulk || transaction.timeout_ms != 0 => self.wait(index, now),
            State::Active => self.finish(index, outcome),
            State::Ended => (self.transactions).push_back(&mut self.done, ListKind::Queue, index),
            State::Backlog | State::Queued => {}
        }
        if outcome != Outcome::Success {
            self.count(agent, Event::SendError);
        }
    }

    /// Sends the next packet of an active transaction at once if that overtakes nothing, and
    /// otherwise queues it. Only a packet that is sent at once can fail.
    fn start(&mut self, index: u32) -> Result<(), WireError<E>> {
        if !self.take_credit(index) {
            return Ok(());
        }
        let transaction = sure!(self.transactions.get(index), Ok(()));
        // The first segment of a transfer goes at once too, so that a refusal reaches the post.
        let is_first = |transfer: &OutgoingTransfer| {
            self.bulk.is_empty() && transaction.in_flight == 0 && transfer.sender.acked() == 0
        };
        if self.is_open() && transaction.transfer.as_ref().is_none_or(is_first) {
            return self.transmit(index, 1);
        }
        self.enqueue(index);
        Ok(())
    }

    /// As [`Self::start`], when nobody is there to take an error.
    pub(super) fn restart(&mut self, index: u32) {
        if self.start(index).is_err() {
            self.finish(index, Outcome::Refused);
        }
    }

    /// Makes a transaction that is in no queue wait for its turn at the send queue.
    pub(super) fn enqueue(&mut self, index: u32) {
        let transaction = sure!(self.transactions.get_mut(index));
        transaction.state = State::Queued;
        if transaction.transfer.is_some() {
            return (self.transactions).push_back(&mut self.bulk, ListKind::Queue, index);
        }
        let agent_index = transaction.agent;
        let agent = sure!(self.agents.get_mut(agent_index));
        let is_first = agent.ready.is_empty();
        (self.transactions).push_back(&mut agent.ready, ListKind::Queue, index);
        if is_first {
            (self.agents).push_back(&mut self.turns, ListKind::Queue, agent_index);
        }
    }

    /// Takes a transaction that has not ended out of whichever queue it waits in, and makes it active.
    pub(super) fn dequeue(&mut self, index: u32) {
        let transaction = sure!(self.transactions.get_mut(index));
        let agent_index = transaction.agent;
        match core::mem::replace(&mut transaction.state, State::Active) {
            State::Active | State::Ended => {}
            State::Backlog => self.leave_backlog(index),
            State::Queued if transaction.transfer.is_some() => {
                (self.transactions).unlink(&mut self.bulk, ListKind::Queue, index);
            }
            State::Queued => {
                let agent = sure!(self.agents.get_mut(agent_index));
                (self.transactions).unlink(&mut agent.ready, ListKind::Queue, index);
                if agent.ready.is_empty() {
                    (self.agents).unlink(&mut self.turns, ListKind::Queue, agent_index);
                }
            }
        }
    }

    /// Decides the outcome of a transaction that has not ended.
    pub(super) fn finish(&mut self, index: u32, outcome: Outcome) {
        let transaction = sure!(self.transactions.get(index).filter(|t| !t.has_ended()));
        let has_flow = transaction.flow.is_some();
        if transaction.state != State::Active {
            self.dequeue(index);
        }
        if has_flow {
            self.leave_flow(index);
        }
        self.timers.cancel(&mut self.transactions, index);
        self.transactions.clear_key(index);
        let transaction = sure!(self.transactions.get_mut(index));
        (transaction.state, transaction.outcome) = (State::Ended, outcome);
        let agent = sure!(self.agents.get_mut(transaction.agent));
        if transaction.in_flight == 0 {
            (self.transactions).push_back(&mut self.done, ListKind::Queue, index);
        }
        (self.transactions).unlink(&mut agent.unended, ListKind::Owner, index);
        if !matches!(outcome, Outcome::Success | Outcome::Cancelled) {
            self.note_failure(index, outcome);
        }
    }

    /// Removes an ended transaction that is in no list.
    #[inline]
    fn complete(&mut self, index: u32) -> Option<Completion<E>> {
        let transaction = sure!(self.transactions.remove(index));
        sure!(self.agents.get_mut(transaction.agent))
            .outstanding
            .lower(1);
        self.remove_if_finished(transaction.agent);
        Some(Completion {
            buffer: transaction.buffer,
            outcome: transaction.outcome,
            retries: transaction.retries_used,
        })
    }
}
