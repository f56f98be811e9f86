// SPDX-License-Identifier: GPL-2.0

//! The way out: posting, flow control, and completion.

use super::{
    transaction::{State, Transaction, Transfer},
    Completion, Engine, Environment, Outcome, Outgoing, Wire,
};
use crate::{
    stats::Event,
    store::{hash, Handle, ListKind},
    Millis,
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
    #[inline(never)]
    pub fn post(
        &mut self,
        agent: Handle,
        buffer: E::Buffer,
        request: &Outgoing<'_>,
        now: Millis,
    ) -> Posted<E> {
        let handle = self.open(agent, buffer, request, now)?;
        let index = handle.index();
        if request.timeout_ms != 0 || request.layout.is_some() {
            let key = self.key(request.header.tid.get(), request.header.class);
            self.transactions.set_key(index, key);
        }
        if request.layout.is_some() || !request.policy.is_plain() {
            self.extend(index, request, now);
        }
        self.time_response(request.header);
        if let Some(Err(error)) = self.start(index) {
            return self.withdraw(handle, error);
        }
        self.time_post(index);
        Ok(handle)
    }

    /// Gives a new transaction its RMPP transfer and its policy.
    #[cold]
    fn extend(&mut self, index: u32, request: &Outgoing<'_>, now: Millis) -> Option<()> {
        let transaction = self.transactions.get_mut(index)?;
        transaction.transfer =
            (request.layout).map(|layout| Transfer::new(layout, self.grants.window(request, now)));
        if !request.policy.is_plain() {
            transaction.adopt(request.policy);
        }
        self.stop_timer(index)
    }

    /// Undoes a post that the device has refused.
    #[cold]
    fn withdraw(&mut self, handle: Handle, error: WireError<E>) -> Posted<E> {
        self.finish(handle.index(), Outcome::Refused);
        match self.take_completion(handle) {
            Some(completion) => Err((completion.buffer, PostError::Wire(error))),
            None => Ok(handle),
        }
    }

    /// Queues the successful completion of a buffer that the caller has dealt with itself.
    pub fn post_done(
        &mut self,
        agent: Handle,
        buffer: E::Buffer,
        request: &Outgoing<'_>,
        now: Millis,
    ) -> Posted<E> {
        let handle = self.open(agent, buffer, request, now)?;
        if let Some(transaction) = self.transactions.resolve_mut(handle) {
            transaction.state = State::Ended;
        }
        (self.transactions).push_back(&mut self.done, ListKind::Queue, handle.index());
        Ok(handle)
    }

    /// Takes the device's completion of one packet: [`Outcome::Success`] or [`Outcome::Failed`].
    ///
    /// Call [`Self::pump`] after a batch of these.
    pub fn sent(&mut self, handle: Handle, outcome: Outcome, now: Millis) -> Option<()> {
        self.release(handle, outcome, now)?;
        self.free_slot();
        Some(())
    }

    /// Treats a packet that a stalled device still holds as lost. Its place in the send queue stays
    /// taken until [`Self::free_slot`].
    pub fn abandon(&mut self, handle: Handle, now: Millis) -> Option<()> {
        self.release(handle, Outcome::Refused, now)
    }

    /// Takes the device's completion of a packet that belongs to no post.
    pub fn free_slot(&mut self) {
        self.in_flight = self.in_flight.saturating_sub(1);
    }

    /// Lets a post go on that has been waiting for the device to finish with one of its packets.
    fn release(&mut self, handle: Handle, outcome: Outcome, now: Millis) -> Option<()> {
        let (index, transaction) = (handle.index(), self.transactions.resolve_mut(handle)?);
        transaction.in_flight = transaction.in_flight.checked_sub(1)?;
        let is_bulk = transaction.transfer.is_some();
        self.bulk_in_flight = self.bulk_in_flight.wrapping_sub(is_bulk.into());

        let agent = transaction.agent;
        match transaction.state {
            _ if transaction.in_flight != 0 => {}
            // For a send that waits for its peer, a failure is one more way to lose a packet.
            State::Active if is_bulk || transaction.timeout_ms != 0 => _ = self.wait(index, now),
            State::Active => self.finish(index, outcome)?,
            State::Ended => (self.transactions).push_back(&mut self.done, ListKind::Queue, index),
            State::Backlog | State::Queued => {}
        }
        if outcome != Outcome::Success {
            self.count(agent, Event::SendError);
        }
        Some(())
    }

    /// Whether [`Self::next_completion`] has one.
    #[inline]
    pub fn has_completions(&self) -> bool {
        !self.done.is_empty()
    }

    /// The next post that has ended.
    #[inline]
    pub fn next_completion(&mut self) -> Option<Completion<E>> {
        let index = self
            .transactions
            .pop_front(&mut self.done, ListKind::Queue)?;
        self.complete(index)
    }

    /// Takes the completion of one post out of turn, if it is due.
    #[inline(always)]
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
        self.pump();
    }

    #[inline]
    pub(super) fn key(&self, tid: u64, class: u8) -> u32 {
        hash(self.config.seed, tid, class.into())
    }

    #[inline(always)]
    fn open(
        &mut self,
        handle: Handle,
        buffer: E::Buffer,
        request: &Outgoing<'_>,
        now: Millis,
    ) -> Posted<E> {
        let Some(agent) = (self.agents.resolve_mut(handle)).filter(|agent| !agent.closing) else {
            return Err((buffer, PostError::Closed));
        };
        let build = |buffer| Transaction::new(buffer, handle.index(), request, now);
        let handle = (self.transactions.insert_with(buffer, build))
            .map_err(|buffer| (buffer, PostError::NoRoom))?;
        agent.outstanding = agent.outstanding.wrapping_add(1);
        Ok(handle)
    }

    /// Sends a transaction that holds no credit, if there is one for it.
    #[inline(always)]
    pub(super) fn start(&mut self, index: u32) -> Option<Result<(), WireError<E>>> {
        let is_open = self.is_open();
        let transaction = self.transactions.get_mut(index)?;
        if transaction.needs_credit {
            let agent = self.agents.get_mut(transaction.agent)?;
            let Some(credits) = agent.credits.checked_sub(1) else {
                transaction.state = State::Backlog;
                (self.transactions).push_back(&mut agent.backlog, ListKind::Queue, index);
                return None;
            };
            agent.credits = credits;
        }
        match is_open && transaction.transfer.is_none() {
            true => self.transmit(index),
            false => self.send(index),
        }
    }

    /// Sends an active transaction, or queues it. Only a packet sent at once has a result.
    #[inline(never)]
    pub(super) fn send(&mut self, index: u32) -> Option<Result<(), WireError<E>>> {
        let is_open = self.is_open();
        let transaction = self.transactions.get_mut(index)?;
        if let Some(transfer) = &mut transaction.transfer {
            // The first packet of a transfer goes at once too, so that a refusal reaches the post.
            let is_new = transaction.in_flight == 0 && transfer.sender.acked() == 0;
            let direct = is_open && is_new && self.bulk.is_empty();
            let result = direct.then(|| self.transmit_segments(index, 1)).flatten();
            if !matches!(result, Some(Err(_))) {
                self.queue_transfer(index);
            }
            return result;
        }
        if is_open {
            return self.transmit(index);
        }
        self.enqueue(index);
        None
    }

    /// Makes a plain MAD wait for its agent's turn at the send queue.
    fn enqueue(&mut self, index: u32) -> Option<()> {
        let transaction = self.transactions.get_mut(index)?;
        transaction.state = State::Queued;
        let agent_index = transaction.agent;
        let agent = self.agents.get_mut(agent_index)?;
        let is_first = agent.ready.is_empty();
        (self.transactions).push_back(&mut agent.ready, ListKind::Queue, index);
        if is_first {
            (self.agents).push_back(&mut self.turns, ListKind::Queue, agent_index);
        }
        Some(())
    }

    /// As [`Self::send`], when nobody is there to take an error.
    pub(super) fn send_deferred(&mut self, index: u32) {
        if let Some(Err(_)) = self.send(index) {
            self.finish(index, Outcome::Refused);
        }
    }

    /// Puts a transfer in the bulk list, or takes it out, as it has segments to send or not.
    pub(super) fn queue_transfer(&mut self, index: u32) -> Option<()> {
        let transaction = self.transactions.get_mut(index)?;
        let has_more = transaction.transfer.as_ref()?.sender.has_more();
        match transaction.state {
            State::Active if has_more => {
                transaction.state = State::Queued;
                (self.transactions).push_back(&mut self.bulk, ListKind::Queue, index);
            }
            State::Queued if !has_more => {
                transaction.state = State::Active;
                (self.transactions).unlink(&mut self.bulk, ListKind::Queue, index);
            }
            _ => {}
        }
        self.pump();
        Some(())
    }

    /// Decides the outcome, unless it is decided.
    #[inline(never)]
    pub(super) fn finish(&mut self, index: u32, outcome: Outcome) -> Option<()> {
        self.end(index, outcome)?;
        self.note_end(index, outcome);
        Some(())
    }

    /// The same, inlined for the path of every response.
    #[inline(always)]
    pub(super) fn end(&mut self, index: u32, outcome: Outcome) -> Option<()> {
        let transaction = (self.transactions.get_mut(index)).filter(|t| !t.has_ended())?;
        let state = core::mem::replace(&mut transaction.state, State::Ended);
        transaction.outcome = outcome;
        let (agent, is_idle) = (transaction.agent, transaction.in_flight == 0);
        let has_credit = transaction.needs_credit && state != State::Backlog;
        self.timers.cancel(&mut self.transactions, index);
        self.transactions.clear_key(index);
        if state != State::Active {
            self.dequeue(index, state);
        }
        if is_idle {
            (self.transactions).push_back(&mut self.done, ListKind::Queue, index);
        }
        if has_credit {
            self.return_credit(agent);
        }
        Some(())
    }

    /// Takes a transaction out of whichever queue it waits in.
    #[inline(never)]
    fn dequeue(&mut self, index: u32, state: State) -> Option<()> {
        let transaction = self.transactions.get(index)?;
        let agent_index = transaction.agent;
        match state {
            State::Active | State::Ended => {}
            State::Queued if transaction.transfer.is_some() => {
                (self.transactions).unlink(&mut self.bulk, ListKind::Queue, index);
            }
            State::Queued => {
                let agent = self.agents.get_mut(agent_index)?;
                (self.transactions).unlink(&mut agent.ready, ListKind::Queue, index);
                if agent.ready.is_empty() {
                    (self.agents).unlink(&mut self.turns, ListKind::Queue, agent_index);
                }
            }
            State::Backlog => {
                let agent = self.agents.get_mut(agent_index)?;
                (self.transactions).unlink(&mut agent.backlog, ListKind::Queue, index);
            }
        }
        Some(())
    }

    /// Passes a credit to the head of the agent's backlog, or keeps it for the next post.
    pub(super) fn return_credit(&mut self, agent_index: u32) -> Option<()> {
        let index = self.pass_credit(agent_index)?;
        if let Some(Err(_)) = self.send(index) {
            // A dead device refuses the whole backlog, however long. So this credit is passed on
            // here, and the next request is left to `pump`, which does a bounded amount of work.
            self.transactions.get_mut(index)?.needs_credit = false;
            self.finish(index, Outcome::Refused);
            let next = self.pass_credit(agent_index)?;
            self.enqueue(next);
        }
        Some(())
    }

    /// Gives a credit to the head of the agent's backlog, which it returns, or else to the agent.
    fn pass_credit(&mut self, agent_index: u32) -> Option<u32> {
        let agent = self.agents.get_mut(agent_index)?;
        let Some(index) = agent.backlog.front().filter(|_| !agent.closing) else {
            agent.credits = agent.credits.saturating_add(1);
            return None;
        };
        (self.transactions).unlink(&mut agent.backlog, ListKind::Queue, index);
        self.transactions.get_mut(index)?.state = State::Active;
        Some(index)
    }

    /// Removes an ended transaction that is in no list.
    #[inline(always)]
    fn complete(&mut self, index: u32) -> Option<Completion<E>> {
        let transaction = self.transactions.remove(index)?;
        if let Some(agent) = self.agents.get_mut(transaction.agent) {
            agent.outstanding = agent.outstanding.wrapping_sub(1);
            if agent.closing && agent.outstanding == 0 {
                self.remove_agent(transaction.agent);
            }
        }
        Some(Completion {
            buffer: transaction.buffer,
            outcome: transaction.outcome,
            retries: transaction.retries_used,
        })
    }
}
