// SPDX-License-Identifier: GPL-2.0

//! Sharing the send queue, and handing packets to it.

use super::{queue::WireError, Engine, Environment, Outcome, Transmission, Wire};
use crate::{invariant::Tally, stats::Event, store::ListKind, sure, Millis};

/// The most segments that a transfer sends in one turn.
const BURST: u32 = 16;
/// The most turns that one call of [`Engine::pump`] or [`Engine::shed`] serves.
const MAX_TURNS: usize = 64;

impl<E: Environment> Engine<E> {
    /// Moves on some of what has been waiting for a credit or for the send queue.
    pub fn pump(&mut self) {
        for _ in 0..MAX_TURNS {
            if !self.can_pump() {
                break;
            }
            if self.can_admit() {
                self.admit();
            }
            if self.has_room() {
                self.send_turn(Self::next_mad, 1);
            }
            let burst = if self.turns.is_empty() { BURST } else { 1 };
            match self.bulk_room().min(burst) {
                0 => {}
                room => self.send_turn(Self::next_transfer, room),
            }
        }
    }

    /// Whether [`Self::pump`] has work.
    #[inline]
    pub fn can_pump(&self) -> bool {
        self.can_admit()
            || (!self.turns.is_empty() && self.has_room())
            || (!self.bulk.is_empty() && self.bulk_room() != 0)
    }

    /// Whether any packet waits for the send queue.
    pub fn has_queued(&self) -> bool {
        !self.turns.is_empty() || !self.bulk.is_empty()
    }

    /// Treats some of the packets that wait for the send queue as lost, because the device has
    /// stopped sending. Their posts then time out or fail, instead of waiting for ever.
    pub fn shed(&mut self, now: Millis) {
        for _ in 0..MAX_TURNS {
            let Some(index) = self.next_mad().or_else(|| self.next_transfer()) else {
                break;
            };
            self.lose(index, now);
        }
    }

    /// Goes on as if the next packets of an active transaction had been lost on the wire.
    fn lose(&mut self, index: u32, now: Millis) {
        let transaction = sure!(self.transactions.get_mut(index));
        let agent = transaction.agent;
        if let Some(transfer) = &mut transaction.transfer {
            (0..BURST).for_each(|_| _ = transfer.sender.next_segment());
        }
        if transaction.has_segments() {
            self.enqueue(index);
        } else if transaction.transfer.is_none() && transaction.timeout_ms == 0 {
            self.finish(index, Outcome::Refused);
        }
        self.count(agent, Event::SendError);
        self.wait_if_idle(index, now);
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
        let depth = if self.paused {
            0
        } else {
            self.config.send_depth
        };
        let share = (depth / 2).saturating_sub(self.bulk_in_flight);
        share.min(depth.saturating_sub(self.in_flight))
    }

    /// Takes the next MAD of the agent whose turn it is, and makes it active.
    fn next_mad(&mut self) -> Option<u32> {
        let agent = self.agents.pop_front(&mut self.turns, ListKind::Queue)?;
        (self.agents).push_back(&mut self.turns, ListKind::Queue, agent);
        let index = sure!(sure!(self.agents.get(agent)).ready.front());
        self.dequeue(index);
        Some(index)
    }

    /// Takes the transfer whose turn it is, and makes it active.
    fn next_transfer(&mut self) -> Option<u32> {
        self.bulk.front().inspect(|&index| self.dequeue(index))
    }

    /// Sends up to `limit` packets of the transaction that `next` takes from its queue.
    fn send_turn(&mut self, next: impl FnOnce(&mut Self) -> Option<u32>, limit: u32) {
        if let Some(index) = next(self) {
            if self.transmit(index, limit).is_err() {
                self.finish(index, Outcome::Refused);
            }
        }
    }

    /// Hands the device an active transaction's MAD, or up to `limit` of its segments. The device
    /// has room for them. A transfer that has more to send joins the queue again.
    pub(super) fn transmit(&mut self, index: u32, limit: u32) -> Result<(), WireError<E>> {
        let handle = self.transactions.handle(index);
        let transaction = sure!(self.transactions.get_mut(index), Ok(()));
        let (mut count, mut result) = (0, Ok(()));
        while count < limit && result.is_ok() {
            let segment = match &mut transaction.transfer {
                Some(transfer) => match transfer.sender.next_segment() {
                    Some(number) => Some((transfer.layout, number)),
                    None => break,
                },
                None => None,
            };
            let packet = Transmission {
                handle,
                segment,
                redirected: transaction.hops != 0,
            };
            result = self.wire.transmit(&transaction.buffer, packet);
            count.raise(result.is_ok().into());
        }

        transaction.in_flight.raise(count);
        self.in_flight.raise(count);
        if transaction.transfer.is_some() {
            self.bulk_in_flight.raise(count);
        }
        let (agent, has_segments) = (transaction.agent, transaction.has_segments());
        self.counters.count(Event::Sent, count.into());
        (sure!(self.agents.get_mut(agent), result).counters).count(Event::Sent, count.into());
        if count != 0 {
            self.time_transmission(index);
        }
        match result {
            Err(_) => self.count(agent, Event::SendError),
            Ok(()) if has_segments => self.enqueue(index),
            Ok(()) => {}
        }
        result
    }
}
