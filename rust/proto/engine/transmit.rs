// SPDX-License-Identifier: GPL-2.0

//! Sharing the send queue, and handing packets to it.

use super::{
    queue::WireError, transaction::State, Engine, Environment, Outcome, Transmission, Wire,
};
use crate::{stats::Event, store::ListKind, Millis};

/// The most segments that a transfer sends in one turn.
const BURST: u32 = 16;
/// The most turns that one call of [`Engine::pump`] or [`Engine::shed`] serves.
const MAX_TURNS: usize = 64;

impl<E: Environment> Engine<E> {
    /// Gives the send queue some of what has been waiting for it.
    pub fn pump(&mut self) {
        for _ in 0..MAX_TURNS {
            if self.pump_agent().is_none() & self.pump_bulk().is_none() {
                break;
            }
        }
    }

    /// Whether [`Self::pump`] has work.
    pub fn can_pump(&self) -> bool {
        let has_bulk = !self.bulk.is_empty() && self.bulk_room() != 0;
        self.has_room() && (has_bulk || !self.turns.is_empty())
    }

    /// Whether any packet waits for the send queue.
    pub fn has_queued(&self) -> bool {
        !self.turns.is_empty() || !self.bulk.is_empty()
    }

    /// Treats some of the packets that wait for the send queue as lost, because the device has
    /// stopped sending. Their posts then time out or fail, instead of waiting for ever.
    pub fn shed(&mut self, now: Millis) {
        for _ in 0..MAX_TURNS {
            let Some(index) = self.next_turn().or_else(|| self.next_transfer()) else {
                break;
            };
            self.lose(index, now);
        }
    }

    /// Goes on as if the next packets of an active transaction had been lost on the wire.
    fn lose(&mut self, index: u32, now: Millis) -> Option<()> {
        self.account(index, 0, true);
        let transaction = self.transactions.get_mut(index)?;
        match &mut transaction.transfer {
            Some(transfer) => {
                (0..BURST).for_each(|_| _ = transfer.sender.next_segment());
                self.requeue_transfer(index);
            }
            None if transaction.timeout_ms == 0 => return self.finish(index, Outcome::Refused),
            None => {}
        }
        self.wait_if_idle(index, now)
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

    /// How many more segments the device may have. Transfers get half of the send queue.
    fn bulk_room(&self) -> u32 {
        let depth = self.config.send_depth;
        let share = (depth / 2).saturating_sub(self.bulk_in_flight);
        share.min(depth.saturating_sub(self.in_flight))
    }

    /// Takes the next MAD of the agent whose turn it is, and makes it active.
    fn next_turn(&mut self) -> Option<u32> {
        let agent_index = self.agents.pop_front(&mut self.turns, ListKind::Queue)?;
        let agent = self.agents.get_mut(agent_index)?;
        let index = self
            .transactions
            .pop_front(&mut agent.ready, ListKind::Queue)?;
        if !agent.ready.is_empty() {
            (self.agents).push_back(&mut self.turns, ListKind::Queue, agent_index);
        }
        self.transactions.get_mut(index)?.state = State::Active;
        Some(index)
    }

    /// Takes the transfer whose turn it is, and makes it active.
    fn next_transfer(&mut self) -> Option<u32> {
        let index = self
            .transactions
            .pop_front(&mut self.bulk, ListKind::Queue)?;
        self.transactions.get_mut(index)?.state = State::Active;
        Some(index)
    }

    /// Gives a transfer another turn, if it has more segments to send.
    fn requeue_transfer(&mut self, index: u32) -> Option<()> {
        let transaction = self.transactions.get_mut(index)?;
        if transaction.transfer.as_ref()?.sender.has_more() {
            transaction.state = State::Queued;
            (self.transactions).push_back(&mut self.bulk, ListKind::Queue, index);
        }
        Some(())
    }

    /// Sends one MAD of the agent whose turn it is.
    fn pump_agent(&mut self) -> Option<()> {
        let index = self.has_room().then(|| self.next_turn())??;
        if self.transmit(index)?.is_err() {
            self.finish(index, Outcome::Refused);
        }
        Some(())
    }

    /// Sends some segments of the transfer whose turn it is.
    fn pump_bulk(&mut self) -> Option<()> {
        let room = self.bulk_room();
        let index = (room != 0 && !self.paused).then(|| self.next_transfer())??;
        let turn = if self.turns.is_empty() { BURST } else { 1 };
        match self.transmit_segments(index, turn.min(room)) {
            Some(Err(_)) => self.finish(index, Outcome::Refused),
            _ => self.requeue_transfer(index),
        }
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
            result = self.wire.transmit(&transaction.buffer, packet);
            count = count.wrapping_add(result.is_ok().into());
        }
        self.bulk_in_flight = self.bulk_in_flight.wrapping_add(count);
        self.account(index, count, result.is_err());
        Some(result)
    }

    /// Notes that the device has taken `count` packets of a transaction, and perhaps refused one.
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
        if count != 0 {
            self.time_transmission(index);
        }
        Some(())
    }
}
