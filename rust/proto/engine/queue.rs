// SPDX-License-Identifier: GPL-2.0

//! The way out: posting, flow control, the send queue, and completion.

use super::{
    transaction::{State, Transaction, Transfer},
    Completion, Engine, Environment, Outcome, Request, Transmission, Wire,
};
use crate::{
    stats::Event,
    store::{hash, Handle, Lane},
    Millis,
};

/// A timeout below this starts from a prompt send completion. A longer one can afford a late one.
const SHORT_TIMEOUT: u32 = 64;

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

type WireError<E> = <<E as Environment>::Wire as Wire<<E as Environment>::Buffer>>::Error;
type Posted<E> = Result<Handle, (<E as Environment>::Buffer, PostError<WireError<E>>)>;

impl<E: Environment> Engine<E> {
    /// Sends `buffer`, now or when its turn comes.
    #[inline]
    pub fn post(
        &mut self,
        agent: Handle,
        buffer: E::Buffer,
        request: &Request<'_>,
        now: Millis,
    ) -> Posted<E> {
        let index = self.open(agent, buffer, request, now)?;
        if let Some(layout) = request.layout {
            let window = self.grants.window(request, now);
            if let Some(transaction) = self.transactions.get_mut(index) {
                transaction.transfer = Some(Transfer::new(layout, window));
            }
        }
        if request.timeout_ms != 0 || request.layout.is_some() {
            let key = self.key(request.header.tid.get(), request.header.class);
            self.transactions.set_key(index, key);
        }
        if !request.policy.is_plain() {
            self.stop_timer(index);
        }
        if let Some(Err(error)) = self.start(index) {
            self.finish(index, Outcome::Refused);
            self.transactions.unlink(&mut self.done, Lane::Queue, index);
            if let Some(completion) = self.complete(index) {
                return Err((completion.buffer, PostError::Wire(error)));
            }
        }
        Ok(self.transactions.handle(index))
    }

    /// Queues the successful completion of a buffer that the caller has dealt with itself.
    pub fn post_done(
        &mut self,
        agent: Handle,
        buffer: E::Buffer,
        request: &Request<'_>,
        now: Millis,
    ) -> Posted<E> {
        let index = self.open(agent, buffer, request, now)?;
        if let Some(transaction) = self.transactions.get_mut(index) {
            transaction.state = State::Ended(Outcome::Success);
        }
        (self.transactions).push_back(&mut self.done, Lane::Queue, index);
        Ok(self.transactions.handle(index))
    }

    /// Takes the device's completion of one packet: [`Outcome::Success`] or [`Outcome::Failed`].
    ///
    /// Call [`Self::pump`] after a batch of these.
    #[inline]
    pub fn sent(&mut self, handle: Handle, outcome: Outcome, now: Millis) -> Option<()> {
        let index = self.transactions.index(handle)?;
        let transaction = self.transactions.get_mut(index)?;
        transaction.in_flight = transaction.in_flight.checked_sub(1)?;
        self.in_flight = self.in_flight.saturating_sub(1);
        self.hurried &= self.in_flight != 0;
        let is_bulk = transaction.transfer.is_some();
        self.bulk_in_flight = self.bulk_in_flight.saturating_sub(is_bulk.into());

        let agent = transaction.agent;
        match transaction.state {
            _ if transaction.in_flight != 0 => {}
            State::Ended(_) => (self.transactions).push_back(&mut self.done, Lane::Queue, index),
            // For a send that waits for its peer, a failure is one more way to lose a packet.
            State::Active if is_bulk || transaction.timeout_ms != 0 => _ = self.wait(index, now),
            State::Active => self.finish(index, outcome)?,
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
        let index = self.transactions.pop_front(&mut self.done, Lane::Queue)?;
        self.complete(index)
    }

    /// How many packets the device has.
    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    /// Whether something waits for the device's send completions.
    ///
    /// If not, the caller can save an interrupt, and collect them within a few milliseconds.
    #[inline]
    pub fn is_hurried(&self) -> bool {
        self.hurried
    }

    /// Holds back all packets while the QP is being reset, or lets them go again.
    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        self.pump();
    }

    /// Fills the send queue with what has been waiting for it.
    #[inline]
    pub fn pump(&mut self) {
        if !self.turns.is_empty() || !self.bulk.is_empty() {
            while self.pump_agent().is_some() | self.pump_bulk().is_some() {}
            self.hurried |= self.in_flight != 0 && !(self.turns.is_empty() && self.bulk.is_empty());
        }
    }

    #[inline]
    pub(super) fn key(&self, tid: u64, class: u8) -> u32 {
        hash(self.config.seed, tid, class.into())
    }

    #[inline(always)]
    fn open(
        &mut self,
        agent: Handle,
        buffer: E::Buffer,
        request: &Request<'_>,
        now: Millis,
    ) -> Result<u32, (E::Buffer, PostError<WireError<E>>)> {
        let found = (self.agents.index(agent)).and_then(|i| Some((i, self.agents.get_mut(i)?)));
        let Some((agent_index, agent)) = found.filter(|(_, agent)| !agent.closing) else {
            return Err((buffer, PostError::Closed));
        };
        let transaction = Transaction::new(buffer, agent_index, request, now);
        let index = (self.transactions.insert(transaction))
            .map_err(|transaction| (transaction.buffer, PostError::NoRoom))?;
        agent.outstanding = agent.outstanding.saturating_add(1);
        Ok(index)
    }

    /// Sends a transaction that holds no credit, if there is one for it.
    #[inline]
    pub(super) fn start(&mut self, index: u32) -> Option<Result<(), WireError<E>>> {
        let transaction = self.transactions.get_mut(index)?;
        if transaction.needs_credit {
            let agent = self.agents.get_mut(transaction.agent)?;
            let Some(credits) = agent.credits.checked_sub(1) else {
                transaction.state = State::Backlog;
                (self.transactions).push_back(&mut agent.backlog, Lane::Queue, index);
                return None;
            };
            agent.credits = credits;
        }
        self.send(index)
    }

    /// Sends an active transaction, or queues it. Only a packet sent at once has a result.
    #[inline]
    pub(super) fn send(&mut self, index: u32) -> Option<Result<(), WireError<E>>> {
        let has_room = self.has_room() && self.turns.is_empty();
        let transaction = self.transactions.get_mut(index)?;
        if let Some(transfer) = &mut transaction.transfer {
            // The first packet of a transfer goes at once too, so that a refusal reaches the post.
            let is_new = transaction.in_flight == 0 && transfer.sender.acked() == 0;
            let direct = has_room && is_new && self.bulk.is_empty();
            let result = direct.then(|| self.transmit(index)).flatten();
            if !matches!(result, Some(Err(_))) {
                self.queue_transfer(index);
            }
            return result;
        }
        if has_room {
            return self.transmit(index);
        }
        transaction.state = State::Queued;
        let agent_index = transaction.agent;
        let agent = self.agents.get_mut(agent_index)?;
        let is_first = agent.ready.is_empty();
        (self.transactions).push_back(&mut agent.ready, Lane::Queue, index);
        if is_first {
            (self.agents).push_back(&mut self.turns, Lane::Queue, agent_index);
        }
        self.hurried = true;
        None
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
                (self.transactions).push_back(&mut self.bulk, Lane::Queue, index);
            }
            State::Queued if !has_more => {
                transaction.state = State::Active;
                (self.transactions).unlink(&mut self.bulk, Lane::Queue, index);
            }
            _ => {}
        }
        self.pump();
        Some(())
    }

    /// Decides the outcome, unless it is decided.
    #[inline]
    pub(super) fn finish(&mut self, index: u32, outcome: Outcome) -> Option<()> {
        let transaction = self.transactions.get(index).filter(|t| !t.has_ended())?;
        let (agent, is_idle) = (transaction.agent, transaction.in_flight == 0);
        let has_credit = transaction.needs_credit && transaction.state != State::Backlog;
        self.dequeue(index);
        self.timers.cancel(&mut self.transactions, index);
        self.transactions.clear_key(index);
        self.transactions.get_mut(index)?.state = State::Ended(outcome);
        match is_idle {
            true => (self.transactions).push_back(&mut self.done, Lane::Queue, index),
            false => self.hurried = true,
        }
        if has_credit {
            self.return_credit(agent);
        }
        Some(())
    }

    /// Takes a transaction out of whichever queue it waits in.
    #[inline]
    fn dequeue(&mut self, index: u32) -> Option<()> {
        let transaction = self.transactions.get(index)?;
        let agent_index = transaction.agent;
        match transaction.state {
            State::Active | State::Ended(_) => {}
            State::Queued if transaction.transfer.is_some() => {
                (self.transactions).unlink(&mut self.bulk, Lane::Queue, index);
            }
            State::Queued => {
                let agent = self.agents.get_mut(agent_index)?;
                (self.transactions).unlink(&mut agent.ready, Lane::Queue, index);
                if agent.ready.is_empty() {
                    (self.agents).unlink(&mut self.turns, Lane::Queue, agent_index);
                }
            }
            State::Backlog => {
                let agent = self.agents.get_mut(agent_index)?;
                (self.transactions).unlink(&mut agent.backlog, Lane::Queue, index);
            }
        }
        Some(())
    }

    /// Passes a credit to the head of the agent's backlog, or keeps it for the next post.
    #[inline]
    pub(super) fn return_credit(&mut self, agent_index: u32) -> Option<()> {
        loop {
            let agent = self.agents.get_mut(agent_index)?;
            let Some(index) = agent.backlog.front().filter(|_| !agent.closing) else {
                agent.credits = agent.credits.saturating_add(1);
                return Some(());
            };
            (self.transactions).unlink(&mut agent.backlog, Lane::Queue, index);
            self.transactions.get_mut(index)?.state = State::Active;
            if !matches!(self.send(index), Some(Err(_))) {
                return Some(());
            }
            self.refuse_without_credit(index);
        }
    }

    /// Ends a transaction that the device refused, and leaves its credit with the caller. Passing
    /// it on from here would recurse once for each entry of the backlog.
    #[cold]
    #[inline(never)]
    fn refuse_without_credit(&mut self, index: u32) -> Option<()> {
        self.transactions.get_mut(index)?.needs_credit = false;
        self.finish(index, Outcome::Refused)
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.in_flight < self.config.send_depth && !self.paused
    }

    /// Sends one MAD of the agent whose turn it is.
    fn pump_agent(&mut self) -> Option<()> {
        let agent_index = self.turns.front().filter(|_| self.has_room())?;
        (self.agents).unlink(&mut self.turns, Lane::Queue, agent_index);
        let agent = self.agents.get_mut(agent_index)?;
        let index = self.transactions.pop_front(&mut agent.ready, Lane::Queue)?;
        if !agent.ready.is_empty() {
            (self.agents).push_back(&mut self.turns, Lane::Queue, agent_index);
        }
        self.transactions.get_mut(index)?.state = State::Active;
        if self.transmit(index)?.is_err() {
            self.finish(index, Outcome::Refused);
        }
        Some(())
    }

    /// Sends one segment of the transfer whose turn it is. Transfers get half of the send queue.
    fn pump_bulk(&mut self) -> Option<()> {
        let has_room = self.has_room() && self.bulk_in_flight < self.config.send_depth / 2;
        let index = self.bulk.front().filter(|_| has_room)?;
        let result = self.transmit(index);
        (self.transactions).unlink(&mut self.bulk, Lane::Queue, index);
        let transaction = self.transactions.get_mut(index)?;
        transaction.state = State::Active;
        if let Some(Err(_)) = result {
            return self.finish(index, Outcome::Refused);
        }
        if transaction.transfer.as_ref()?.sender.has_more() {
            transaction.state = State::Queued;
            (self.transactions).push_back(&mut self.bulk, Lane::Queue, index);
        }
        Some(())
    }

    /// Hands the transaction's next packet to the device, which has room.
    #[inline]
    fn transmit(&mut self, index: u32) -> Option<Result<(), WireError<E>>> {
        let handle = self.transactions.handle(index);
        let transaction = self.transactions.get_mut(index)?;
        let segment = match &mut transaction.transfer {
            Some(transfer) => Some((transfer.layout, transfer.sender.next_segment()?)),
            None => None,
        };
        let packet = Transmission {
            handle,
            segment,
            redirected: transaction.hops != 0,
        };
        let agent = self.agents.get_mut(transaction.agent)?;
        if let Err(error) = self.wire.transmit(&transaction.buffer, packet) {
            agent.counters.count(Event::SendError, 1);
            self.counters.count(Event::SendError, 1);
            return Some(Err(error));
        }
        agent.counters.count(Event::Sent, 1);
        self.counters.count(Event::Sent, 1);
        transaction.in_flight = transaction.in_flight.saturating_add(1);
        self.in_flight = self.in_flight.saturating_add(1);
        self.bulk_in_flight = (self.bulk_in_flight).saturating_add(segment.is_some().into());
        self.hurried |= self.in_flight > self.config.send_depth / 2
            || match transaction.timeout_ms {
                0 => !agent.lazy && segment.is_none(),
                timeout => timeout < SHORT_TIMEOUT,
            };
        Some(Ok(()))
    }

    /// Removes an ended transaction that is in no list.
    #[inline(always)]
    fn complete(&mut self, index: u32) -> Option<Completion<E>> {
        let transaction = self.transactions.remove(index)?;
        if let Some(agent) = self.agents.get_mut(transaction.agent) {
            agent.outstanding = agent.outstanding.saturating_sub(1);
            if agent.closing && agent.outstanding == 0 {
                self.agents.remove(transaction.agent);
            }
        }
        Some(Completion {
            buffer: transaction.buffer,
            outcome: match transaction.state {
                State::Ended(outcome) => outcome,
                _ => Outcome::Cancelled,
            },
            retries: transaction.retries_used,
        })
    }
}
