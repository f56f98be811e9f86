// SPDX-License-Identifier: GPL-2.0

//! The receiving side of every transfer on one QP.

use super::{
    budget::{Account, Budgets, Shortage, Usage},
    code,
    transfer::{Key, Transfer, MAX_WINDOW},
    Control,
};
use crate::{
    address::{Peer, Source},
    invariant::Tally,
    stats::Reason,
    store::{Arena, ArenaSlot, Heap, List, ListKind, NoMemory},
    sure,
    wire::{Header, Mad},
    Millis,
};

/// A transfer has this long from its first segment.
pub(crate) const TOTAL_TIME: Millis = 40_000;
/// A finished transfer answers duplicates for this long.
const LINGER_TIME: Millis = 10_000;
/// A transfer that has not grown for this long is the first to make room for others.
const STALL_TIME: Millis = 200;
const PAGE_OF_TRANSFERS: usize = 16;
/// How many transfers one call of [`Reassembler::forget_agent`] forgets.
const FORGET_BATCH: usize = 64;

/// A received packet that can gather the packets after it.
pub trait Message {
    /// The first packet.
    fn mad(&self) -> &Mad;
    /// The size of a full packet of this kind.
    fn mad_size(&self) -> usize;
    /// The memory that one more packet adds to it. For a lone packet, that is its own.
    fn footprint(&self) -> usize;
    /// Takes `bytes` of the memory that the host's reassemblies share, if `spare` bytes stay free.
    fn reserve(bytes: usize, spare: usize) -> bool;
    /// Gives them back.
    fn unreserve(bytes: usize);
    /// Adds the next segment.
    fn append(&mut self, segment: Self);
    /// Records the length of the whole message.
    fn set_len(&mut self, len: usize);
}

/// For whom a segment is reassembled.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Segment {
    /// The id of the agent, or 0 if only listeners want the message.
    pub agent: u32,
    /// It is part of a response that no request waits for, or not any more.
    pub orphan: bool,
}

/// What became of a segment.
pub enum SegmentFate<M> {
    /// It is part of an unfinished message.
    Kept,
    /// It finished this message.
    Complete(M),
    /// It was not needed.
    Dropped(Reason),
}

/// An unfinished transfer, for administrators.
#[derive(Clone, Copy, Debug)]
pub struct Reassembly {
    /// As in [`Segment`].
    pub agent: u32,
    /// The sender.
    pub peer: Peer,
    /// The header of the first segment.
    pub header: Header,
    /// The payload length that the first segment announced.
    pub announced: u32,
    /// The last segment received in order.
    pub received: u32,
    /// The segments held beyond a gap.
    pub early: u32,
    /// The last segment of the window.
    pub window: u32,
    /// When the first segment came.
    pub started: Millis,
}

/// Puts messages together from their segments, within [`Usage`]. At a limit it makes room by
/// stopping another transfer, so those that never finish keep nobody out.
///
/// Unlike [`crate::engine::Engine`] it allocates as it goes, so its caller must be able to sleep.
/// Packets for the peer are passed to a `reply` function, with the packet that they answer.
pub struct Reassembler<M: Message, H: Heap> {
    transfers: Arena<Transfer<M, H>, H, PAGE_OF_TRANSFERS>,
    /// For each agent that has transfers, their list. Keyed by its id.
    agents: Arena<List, H, PAGE_OF_TRANSFERS>,
    /// What is reserved for `transfers` itself.
    arena_bytes: usize,
    /// Both lists are in order of expiry, because each has one fixed lifetime.
    unfinished: List,
    finished: List,
    finished_count: u32,
    budgets: Budgets<H>,
    evicted: u32,
    window_step: u32,
    seed: u64,
}

impl<M: Message, H: Heap> Reassembler<M, H> {
    /// The memory that a page of `transfers` takes.
    const PAGE_BYTES: usize =
        size_of::<[ArenaSlot<Transfer<M, H>>; PAGE_OF_TRANSFERS]>().next_power_of_two();

    /// Makes one for a QP with `receive_depth` receives posted. `seed` should be secret.
    pub fn new(heap: &H, receive_depth: u32, seed: u64) -> Result<Self, NoMemory> {
        Ok(Self {
            transfers: Arena::new(),
            agents: Arena::new(),
            arena_bytes: 0,
            unfinished: List::EMPTY,
            finished: List::EMPTY,
            finished_count: 0,
            budgets: Budgets::new(heap)?,
            evicted: 0,
            window_step: (receive_depth / 8).clamp(1, MAX_WINDOW as u32),
            seed,
        })
    }

    /// Takes a packet that [`crate::engine::Engine::receive`] found to be a segment.
    pub fn receive(
        &mut self,
        heap: &H,
        packet: M,
        source: &Source,
        segment: Segment,
        now: Millis,
        reply: &mut impl FnMut(&M, Control),
    ) -> SegmentFate<M> {
        let key = Key::new(&packet.mad().header, source);
        let mut found = self.transfers.find(key.hash(self.seed), |t| {
            t.key == key && t.agent == segment.agent
        });
        let is_first = packet.mad().rmpp.segment.get() == 1;
        if is_first && !segment.orphan && packet.mad().header.is_response() {
            // A request that outlived a finished response, such as a Busy, is owed a new one.
            if let Some(index) = found.take_if(|index| !self.is_unfinished(*index)) {
                self.forget(index);
            }
        }
        let result = match found {
            None if segment.orphan => Err(Reason::Unmatched),
            None if !is_first => Err(Reason::RmppUnknown),
            None => (self.start(heap, &packet, source, segment.agent, now, reply))
                .inspect_err(|_| reply(&packet, Control::Stop)),
            Some(index) if segment.orphan && self.is_unfinished(index) => {
                self.forget(index);
                Err(Reason::Unmatched)
            }
            Some(index) => Ok(index),
        };
        result
            .and_then(|index| self.add(heap, index, packet, now, reply))
            .unwrap_or_else(SegmentFate::Dropped)
    }

    /// How many transfers have been stopped to make room since the last call.
    pub fn take_evicted(&mut self) -> u32 {
        core::mem::take(&mut self.evicted)
    }

    /// When [`Self::expire`] next has work.
    pub fn next_deadline(&self) -> Option<Millis> {
        let fronts = [self.unfinished, self.finished].into_iter();
        let transfers = fronts.filter_map(|list| self.transfers.get(list.front()?));
        transfers.map(|transfer| transfer.expires).min()
    }

    /// Ends one transfer whose time is up. If it was unfinished, gives the id of its agent.
    pub fn expire(&mut self, now: Millis, reply: &mut impl FnMut(&M, Control)) -> Option<u32> {
        let due = |&index: &u32| self.transfers.get(index).is_some_and(|t| t.expires <= now);
        let fronts = [self.unfinished.front(), self.finished.front()];
        let transfer = self.forget(fronts.into_iter().flatten().find(due)?)?;
        reply(&transfer.message?, Control::Abort(code::TOO_LONG));
        Some(transfer.agent)
    }

    /// Forgets some transfers of an agent that is gone, and tells whether to call it again.
    #[must_use]
    pub fn forget_agent(&mut self, agent: u32) -> bool {
        for _ in 0..FORGET_BATCH {
            let Some(entry) = self.agents.find(agent, |_| true) else {
                return false;
            };
            self.forget(sure!(self.agents.get(entry).and_then(List::front)));
        }
        true
    }

    /// The number of transfers, finished or not, that are remembered.
    pub fn remembered(&self) -> u32 {
        self.transfers.len()
    }

    /// One more than the largest index for [`Self::describe`].
    pub fn slots(&self) -> u32 {
        self.transfers.slots()
    }

    /// The unfinished transfer at `index`, if there is one.
    pub fn describe(&self, index: u32) -> Option<Reassembly> {
        let transfer = self.transfers.get(index)?;
        let first = transfer.message.as_ref()?.mad();
        Some(Reassembly {
            agent: transfer.agent,
            peer: transfer.key.peer,
            header: first.header,
            announced: first.rmpp.length_or_window.get(),
            received: transfer.received,
            early: transfer.early_count,
            window: transfer.window,
            started: transfer.expires.saturating_sub(TOTAL_TIME),
        })
    }

    fn is_unfinished(&self, index: u32) -> bool {
        (self.transfers.get(index)).is_some_and(Transfer::is_unfinished)
    }

    fn start(
        &mut self,
        heap: &H,
        first: &M,
        source: &Source,
        agent: u32,
        now: Millis,
        reply: &mut impl FnMut(&M, Control),
    ) -> Result<u32, Reason> {
        let key = Key::new(&first.mad().header, source);
        let account = Account::new(first.mad().header.is_response(), key.peer, self.seed);
        let one = Usage {
            transfers: 1,
            bytes: 0,
        };
        while let Err(shortage) = self.budgets.charge::<M>(account, one) {
            self.evict(account, shortage, None, now, reply)?;
        }
        (self.find_slot(heap, account, now, reply))
            .and_then(|()| self.agents.reserve(heap).map_err(|_| Reason::NoMemory))
            .inspect_err(|_| self.budgets.refund::<M>(account, one))?;
        let transfer = Transfer {
            key,
            agent,
            account,
            message: None,
            early: None,
            early_count: 0,
            received: 0,
            acked: 0,
            window: 1,
            gap_told: false,
            bytes: 0,
            progressed: now,
            expires: now.saturating_add(TOTAL_TIME),
        };
        let index = sure!(
            self.transfers.insert(transfer).ok(),
            Err(Reason::RmppUnknown)
        );
        self.edit_transfers_of(agent, |transfers, list| {
            transfers.push_back(list, ListKind::Owner, index)
        });
        self.transfers.set_key(index, key.hash(self.seed));
        (self.transfers).push_back(&mut self.unfinished, ListKind::Queue, index);
        let by_progress = &mut self.budgets.of(account).by_progress;
        self.transfers
            .push_back(by_progress, ListKind::Timer, index);
        Ok(index)
    }

    /// Makes sure that the arena has room for a transfer.
    fn find_slot(
        &mut self,
        heap: &H,
        account: Account,
        now: Millis,
        reply: &mut impl FnMut(&M, Control),
    ) -> Result<(), Reason> {
        let page = Self::PAGE_BYTES;
        while !self.transfers.has_room() {
            // Nearly all of the memory is left for segments.
            if M::reserve(page, self.arena_bytes.saturating_mul(8)) {
                let result = self.transfers.reserve(heap);
                result
                    .map_err(|_| Reason::NoMemory)
                    .inspect_err(|_| M::unreserve(page))?;
                self.arena_bytes.raise(page);
            } else if let Some(oldest) = self.finished.front() {
                self.forget(oldest);
            } else {
                self.evict(account, Shortage::Host, None, now, reply)?;
            }
        }
        Ok(())
    }

    /// Stops a transfer to make room in `account`. Fails if there is none, or if the one to go is
    /// the one that `wants` the room.
    #[cold]
    fn evict(
        &mut self,
        account: Account,
        shortage: Shortage,
        wants: Option<u32>,
        now: Millis,
        reply: &mut impl FnMut(&M, Control),
    ) -> Result<(), Reason> {
        let is_stalled = |index| {
            (self.transfers.get(index))
                .is_some_and(|t| now.saturating_sub(t.progressed) >= STALL_TIME)
        };
        let loser = self.budgets.loser(account, shortage, is_stalled);
        let loser = loser.filter(|&loser| Some(loser) != wants);
        let transfer = loser.and_then(|loser| self.forget(loser));
        if let Some(first) = &transfer.ok_or(Reason::RmppLimit)?.message {
            reply(first, Control::Stop);
        }
        self.evicted.raise(1);
        Ok(())
    }

    /// Charges a new segment, and makes sure that an early one has a place.
    fn make_room(
        &mut self,
        heap: &H,
        index: u32,
        (packet, is_next): (&M, bool),
        now: Millis,
        reply: &mut impl FnMut(&M, Control),
    ) -> Result<(), Reason> {
        let transfer = sure!(self.transfers.get_mut(index), Err(Reason::RmppUnknown));
        let (account, transfers, bytes) = (transfer.account, 0, transfer.cost(packet, is_next)?);
        if is_next {
            transfer.progressed = now;
            let by_progress = &mut self.budgets.of(account).by_progress;
            self.transfers.unlink(by_progress, ListKind::Timer, index);
            self.transfers
                .push_back(by_progress, ListKind::Timer, index);
        }
        while let Err(shortage) = self
            .budgets
            .charge::<M>(account, Usage { transfers, bytes })
        {
            self.evict(account, shortage, Some(index), now, reply)?;
        }
        let transfer = sure!(self.transfers.get_mut(index), Err(Reason::RmppUnknown));
        transfer.bytes.raise(bytes);
        if !is_next && transfer.early.is_none() {
            transfer.early = Some(heap.array().map_err(|_| Reason::NoMemory)?);
        }
        Ok(())
    }

    #[inline]
    fn add(
        &mut self,
        heap: &H,
        index: u32,
        packet: M,
        now: Millis,
        reply: &mut impl FnMut(&M, Control),
    ) -> Result<SegmentFate<M>, Reason> {
        let number = packet.mad().rmpp.segment.get();
        let transfer = sure!(self.transfers.get_mut(index), Err(Reason::RmppUnknown));
        if number > transfer.window {
            return Err(Reason::RmppWindow);
        }
        if number <= transfer.acked || !transfer.is_unfinished() {
            reply(&packet, transfer.ack());
            return Err(Reason::RmppDuplicate);
        }
        if transfer.has(number) {
            return Err(Reason::RmppDuplicate);
        }
        let is_next = number == transfer.received.saturating_add(1);
        if let Err(reason) = self.make_room(heap, index, (&packet, is_next), now, reply) {
            reply(&packet, Control::Stop);
            self.forget(index);
            return Err(reason);
        }

        let transfer = sure!(self.transfers.get_mut(index), Err(Reason::RmppUnknown));
        let mut acks = 0;
        if is_next {
            transfer.gap_told = false;
            if transfer.extend(packet) {
                return Ok(SegmentFate::Complete(sure!(
                    self.finish(index, now, reply),
                    Err(Reason::RmppUnknown)
                )));
            }
            if transfer.received == transfer.window {
                transfer.window = transfer.window.saturating_add(self.window_step);
                acks = 1;
            }
        } else if let Some(slot) = transfer.early_slot(number) {
            *slot = Some(packet);
            transfer.early_count.raise(1);
        }
        if transfer.early_count != 0 && !transfer.gap_told {
            // The sender knows a gap by an ACK that it has seen before.
            transfer.gap_told = true;
            acks = 1u8.saturating_add((transfer.acked != transfer.received).into());
        }
        for _ in 0..acks {
            let ack = transfer.ack();
            transfer.message.iter().for_each(|first| reply(first, ack));
        }
        Ok(SegmentFate::Kept)
    }

    fn finish(
        &mut self,
        index: u32,
        now: Millis,
        reply: &mut impl FnMut(&M, Control),
    ) -> Option<M> {
        self.release(index);
        let transfer = sure!(self.transfers.get_mut(index));
        let message = sure!(transfer.message.take());
        reply(&message, transfer.ack());
        transfer.early = None;
        transfer.expires = now.saturating_add(LINGER_TIME);
        (self.transfers).push_back(&mut self.finished, ListKind::Queue, index);
        self.finished_count.raise(1);
        if self.finished_count > Usage::FINISHED {
            self.forget(sure!(self.finished.front()));
        }
        Some(message)
    }

    fn forget(&mut self, index: u32) -> Option<Transfer<M, H>> {
        if self.is_unfinished(index) {
            self.release(index);
        } else {
            (self.transfers).unlink(&mut self.finished, ListKind::Queue, index);
            self.finished_count.lower(1);
        }
        let agent = sure!(self.transfers.get(index)).agent;
        self.edit_transfers_of(agent, |transfers, list| {
            transfers.unlink(list, ListKind::Owner, index)
        });
        let transfer = self.transfers.remove(index);

        self.transfers.trim(index);
        self.transfers.take_pages();
        let pages = self.transfers.capacity() as usize / PAGE_OF_TRANSFERS;
        while self.arena_bytes > pages.saturating_mul(Self::PAGE_BYTES) {
            self.arena_bytes.lower(Self::PAGE_BYTES);
            M::unreserve(Self::PAGE_BYTES);
        }
        transfer
    }

    /// Changes the list of an agent's transfers, which exists while it has any. For its first,
    /// there must be room in `agents`.
    fn edit_transfers_of(
        &mut self,
        agent: u32,
        edit: impl FnOnce(&mut Arena<Transfer<M, H>, H, PAGE_OF_TRANSFERS>, &mut List),
    ) {
        let known = self.agents.find(agent, |_| true);
        let entry = sure!(known.or_else(|| self.agents.insert(List::EMPTY).ok()));
        self.agents.set_key(entry, agent);
        let list = sure!(self.agents.get_mut(entry));
        edit(&mut self.transfers, list);
        if list.is_empty() {
            self.agents.remove(entry);
            self.agents.trim(entry);
        }
    }

    /// Takes an unfinished transfer out of its list and its budgets.
    fn release(&mut self, index: u32) {
        (self.transfers).unlink(&mut self.unfinished, ListKind::Queue, index);
        let transfer = sure!(self.transfers.get(index));
        let held = Usage {
            transfers: 1,
            bytes: transfer.bytes,
        };
        let account = transfer.account;
        self.budgets.refund::<M>(account, held);
        let by_progress = &mut self.budgets.of(account).by_progress;
        self.transfers.unlink(by_progress, ListKind::Timer, index);
    }
}

impl<M: Message, H: Heap> Drop for Reassembler<M, H> {
    fn drop(&mut self) {
        M::unreserve(self.budgets.bytes().wrapping_add(self.arena_bytes));
    }
}
