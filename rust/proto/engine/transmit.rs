// SPDX-License-Identifier: GPL-2.0

//! Sharing the send queue, and handing packets to it.

use super::{
    queue::WireError, transaction::State, Engine, Environment, Outcome, Transmission, Wire, BURST,
};
use crate::{stats::Event, store::Lane};

/// A timeout below this starts from a prompt send completion. A longer one can afford a late one.
const SHORT_TIMEOUT: u32 = 64;

impl<E: Environment> Engine<E> {
    /// Fills the send queue with what has been waiting for it.
    #[inline]
    pub fn pump(&mut self) {
        if !self.turns.is_empty() || !self.bulk.is_empty() {
            while self.pump_agent().is_some() | self.pump_bulk().is_some() {}
            self.hurried |= self.in_flight != 0 && !(self.turns.is_empty() && self.bulk.is_empty());
        }
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.in_flight < self.config.send_depth && !self.paused
    }

    /// Whether a new MAD may go straight to the device.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.has_room() && self.turns.is_empty()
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

    /// Sends some segments of the transfer whose turn it is. Transfers get half of the send queue.
    fn pump_bulk(&mut self) -> Option<()> {
        let depth = self.config.send_depth;
        let share = (depth / 2).saturating_sub(self.bulk_in_flight);
        let index = (self.bulk.front()).filter(|_| self.has_room() && share != 0)?;
        let turn = if self.turns.is_empty() { BURST } else { 1 };
        let limit = turn.min(share).min(depth.saturating_sub(self.in_flight));
        let result = self.transmit_segments(index, limit);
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

    /// Hands a plain MAD to the device, which has room.
    #[inline(never)]
    pub(super) fn transmit(&mut self, index: u32) -> Option<Result<(), WireError<E>>> {
        let handle = self.transactions.handle(index);
        let transaction = self.transactions.get(index)?;
        let packet = Transmission {
            handle,
            segment: None,
            redirected: transaction.hops != 0,
        };
        let result = self.wire.transmit(&transaction.buffer, packet);
        self.account(index, result.is_ok().into(), result.is_err());
        Some(result)
    }

    /// Hands up to `limit` segments of a transfer to the device, which has room for them.
    pub(super) fn transmit_segments(
        &mut self,
        index: u32,
        limit: u32,
    ) -> Option<Result<(), WireError<E>>> {
        let handle = self.transactions.handle(index);
        let transaction = self.transactions.get_mut(index)?;
        let transfer = (transaction.transfer.as_mut()).filter(|t| t.sender.has_more())?;
        let (mut count, mut result) = (0, Ok(()));
        while count < limit && result.is_ok() {
            let Some(number) = transfer.sender.next_segment() else {
                break;
            };
            let packet = Transmission {
                handle,
                segment: Some((transfer.layout, number)),
                redirected: transaction.hops != 0,
            };
            result = self.wire.stage(&transaction.buffer, packet);
            count = count.wrapping_add(result.is_ok().into());
        }
        if let Err((error, refused)) = self.wire.flush() {
            (count, result) = (count.saturating_sub(refused), Err(error));
        }
        self.bulk_in_flight = self.bulk_in_flight.wrapping_add(count);
        self.account(index, count, result.is_err());
        Some(result)
    }

    /// Notes that the device has taken `count` packets of a transaction, and perhaps refused one.
    #[inline(always)]
    fn account(&mut self, index: u32, count: u32, is_refused: bool) -> Option<()> {
        let transaction = self.transactions.get_mut(index)?;
        let agent = self.agents.get_mut(transaction.agent)?;
        if is_refused {
            agent.counters.count(Event::SendError, 1);
            self.counters.count(Event::SendError, 1);
        }
        agent.counters.count(Event::Sent, count.into());
        self.counters.count(Event::Sent, count.into());
        transaction.in_flight = transaction.in_flight.wrapping_add(count as u16);
        self.in_flight = self.in_flight.wrapping_add(count);
        let is_awaited = match transaction.timeout_ms {
            0 => !agent.lazy && transaction.transfer.is_none(),
            timeout => timeout < SHORT_TIMEOUT,
        };
        self.hurried |= count != 0 && (is_awaited || self.in_flight > self.config.send_depth / 2);
        Some(())
    }
}
