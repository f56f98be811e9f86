// SPDX-License-Identifier: GPL-2.0

//! Flow control: what may be sent without overrunning a receive queue, the peer's or our own.
//!
//! A *flow* is the requests of one agent to one destination, or all the RMPP transfers to one
//! destination. A request needs a *credit* of its flow for each attempt, and a transfer for each
//! window. Those that find none wait in order, so a dead destination holds up only its own flows.
//!
//! Each credit stands for one answer that will come to this QP, so the QP has a [`Ceiling`] on them
//! all. Flows take turns at it.

use super::{transaction::State, Engine, Environment, Outcome, Outgoing, Wire};
use crate::{
    ctl::Subject,
    invariant::Tally,
    store::{hash, List, ListKind},
    sure,
    wire::{attribute, class},
    Millis,
};

/// How long an unanswered credit counts against the ceiling, once others wait for that.
const CEILING_TIME: Millis = 10;
/// How long an unacknowledged window keeps its credit. By then the peer has emptied its receive
/// queue, and more likely than not will never answer.
pub(super) const WINDOW_TIME: Millis = 500;
/// The receive queue that a peer is taken to have, unless ours is smaller.
const DEFAULT_DEPTH: u32 = 512;
/// How many full RMPP windows, each an eighth of its receive queue, a peer is sent at once.
const WINDOWS: u32 = 3;
/// For this many windows in a row, a transfer goes ahead of those that have not begun. Otherwise all
/// of a long burst would be unfinished at once, and meet the receiver's limits on time and memory.
pub(super) const MAX_STREAK: u8 = 64;

pub(super) struct Flow {
    /// Credits are given while `used` is below `limit`. Both count packets.
    limit: u32,
    used: u32,
    /// The transactions that belong to it. It ends with the last.
    members: u32,
    /// Those of them that wait for a credit.
    backlog: List,
    /// Whether it is in [`Ceiling::turns`].
    has_turn: bool,
}

/// What a transaction holds of its flow, and of the ceiling.
#[derive(Clone, Copy)]
pub(super) struct Credit {
    packets: u32,
    period: u32,
}

/// The limit on the answers that a QP expects soon.
///
/// When it is met, it counts afresh every [`CEILING_TIME`]. So destinations that have stopped
/// answering yield to those that have not, however many there are.
#[derive(Default)]
pub(super) struct Ceiling {
    /// The credits of this period that have not come back.
    used: u32,
    period: u32,
    period_end: Millis,
    /// The flows that have a backlog, and room for it.
    turns: List,
}

impl Outgoing<'_> {
    /// Whether it is a request that flow control applies to.
    fn is_limited(&self) -> bool {
        let is_limited = match self.header.class {
            // A REP waits for its RTU, but it is also what ends the peer's REQ. If REPs waited
            // behind REQs, two nodes that connect to each other would starve each other.
            class::CM => self.header.attribute.get() != attribute::CM_REP,
            class => class == class::SA || class::is_smp(class),
        };
        is_limited && self.timeout_ms != 0 && !self.is_rmpp
    }
}

impl<E: Environment> Engine<E> {
    /// The size of each flow of requests, for an agent that has registered `class`.
    pub(super) fn request_limit(&self, class: Option<u8>) -> Option<u32> {
        let depth = self.config.receive_depth;
        let limit = match class {
            None | Some(class::CM) => depth / 4,
            Some(class::SA) => depth / 32,
            Some(class::SM | class::SM_DIRECTED) => depth.min(DEFAULT_DEPTH) / 4,
            Some(_) => return None,
        };
        Some(limit.max(1))
    }

    /// The segments of a full RMPP window.
    fn full_window(&self) -> u32 {
        (self.config.receive_depth.min(DEFAULT_DEPTH) / 8).max(1)
    }

    /// Adds a new transaction to its flow, if flow control applies to it.
    pub(super) fn join_flow(&mut self, index: u32, post: &Outgoing<'_>, now: Millis) {
        if post.layout.is_none() && !post.is_limited() {
            return;
        }
        let transaction = sure!(self.transactions.get_mut(index));
        let agent = sure!(self.agents.get(transaction.agent));
        let destination = match post.header.class {
            class::SM_DIRECTED => {
                Subject::of(self.wire.first_mad(&transaction.buffer), None).path_digest()
            }
            _ => post.destination.digest(),
        };
        let (owner, limit) = match (post.layout, agent.request_limit) {
            (Some(_), _) => (0, self.full_window().saturating_mul(WINDOWS)),
            (None, Some(limit)) => (agent.id, limit),
            (None, None) => return,
        };
        // The rare flows whose keys are equal become one, which only slows them.
        let key = hash(self.config.seed, destination, owner.into());
        let flow = sure!(self
            .flows
            .find(key, |_| true)
            .or_else(|| self.add_flow(key, limit)));
        sure!(self.flows.get_mut(flow)).members.raise(1);
        sure!(self.transactions.get_mut(index)).flow = Some(flow);
        if self.ceiling.used == 0 {
            self.ceiling.period_end = now.saturating_add(CEILING_TIME);
        }
    }

    /// There is room for as many flows as transactions.
    fn add_flow(&mut self, key: u32, limit: u32) -> Option<u32> {
        let flow = Flow {
            limit,
            used: 0,
            members: 0,
            backlog: List::EMPTY,
            has_turn: false,
        };
        let index = self.flows.insert(flow).ok()?;
        self.flows.set_key(index, key);
        Some(index)
    }

    /// Takes a transaction that has ended, and is in no backlog, out of its flow.
    pub(super) fn leave_flow(&mut self, index: u32) {
        self.return_credit(index);
        if let Some(flow) = sure!(self.transactions.get_mut(index)).flow.take() {
            let members = &mut sure!(self.flows.get_mut(flow)).members;
            members.lower(1);
            if *members == 0 {
                self.flows.remove(flow);
            }
        }
    }

    /// Tells whether an active transaction may send. If not, it joins its flow's backlog.
    pub(super) fn take_credit(&mut self, index: u32) -> bool {
        let is_next = self.is_below_ceiling() && self.ceiling.turns.is_empty();
        let transaction = sure!(self.transactions.get_mut(index));
        let Some(flow_index) = transaction.flow.filter(|_| transaction.credit.is_none()) else {
            return true;
        };
        let flow = sure!(self.flows.get_mut(flow_index));
        if is_next && flow.used < flow.limit {
            self.give_credit(flow_index, index);
            return true;
        }
        transaction.state = State::Backlog;
        match transaction.transfer.as_ref().is_some_and(|t| t.streak != 0) {
            true => (self.transactions).push_front(&mut flow.backlog, ListKind::Queue, index),
            false => (self.transactions).push_back(&mut flow.backlog, ListKind::Queue, index),
        }
        self.review(flow_index);
        false
    }

    fn give_credit(&mut self, flow: u32, index: u32) {
        let (full_window, period) = (self.full_window(), self.ceiling.period);
        let transaction = sure!(self.transactions.get_mut(index));
        // A peer that grants larger windows has a larger queue.
        let packets = (transaction.transfer.as_ref())
            .map_or(1, |transfer| transfer.sender.allowed().min(full_window));
        transaction.credit = Some(Credit { packets, period });
        sure!(self.flows.get_mut(flow)).used.raise(packets);
        self.ceiling.used.raise(1);
    }

    /// Gives back the credit of a transaction, if it holds one.
    pub(super) fn return_credit(&mut self, index: u32) {
        let transaction = sure!(self.transactions.get_mut(index));
        if let Some((flow, credit)) = transaction.flow.zip(transaction.credit.take()) {
            sure!(self.flows.get_mut(flow)).used.lower(credit.packets);
            (self.ceiling.used).lower((credit.period == self.ceiling.period).into());
            self.review(flow);
        }
    }

    /// Takes a transaction out of the backlog that it is in.
    pub(super) fn leave_backlog(&mut self, index: u32) {
        let flow = sure!(sure!(self.transactions.get(index)).flow);
        let backlog = &mut sure!(self.flows.get_mut(flow)).backlog;
        self.transactions.unlink(backlog, ListKind::Queue, index);
        self.review(flow);
    }

    /// Gives a flow a turn at the ceiling if it can use one, and otherwise takes that away.
    fn review(&mut self, index: u32) {
        let flow = sure!(self.flows.get_mut(index));
        let wants_turn = !flow.backlog.is_empty() && flow.used < flow.limit;
        let turns = &mut self.ceiling.turns;
        match (
            core::mem::replace(&mut flow.has_turn, wants_turn),
            wants_turn,
        ) {
            (false, true) => self.flows.push_back(turns, ListKind::Queue, index),
            (true, false) => self.flows.unlink(turns, ListKind::Queue, index),
            _ => {}
        }
    }

    fn is_below_ceiling(&self) -> bool {
        self.ceiling.used < self.config.receive_depth.div_ceil(2)
    }

    /// Whether there is a credit for some backlog.
    pub(super) fn can_admit(&self) -> bool {
        !self.ceiling.turns.is_empty() && self.is_below_ceiling()
    }

    /// Gives that credit to the flow whose turn it is, whose first transaction then waits for the
    /// send queue.
    pub(super) fn admit(&mut self) {
        let flow_index = sure!(self
            .flows
            .pop_front(&mut self.ceiling.turns, ListKind::Queue));
        let flow = sure!(self.flows.get_mut(flow_index));
        flow.has_turn = false;
        let index = sure!(flow.backlog.front());
        let agent = sure!(self.transactions.get(index)).agent;
        if sure!(self.agents.get(agent)).closing {
            return self.finish(index, Outcome::Cancelled);
        }
        self.give_credit(flow_index, index);
        self.leave_backlog(index);
        self.enqueue(index);
    }

    /// When the ceiling next counts afresh.
    pub(super) fn ceiling_deadline(&self) -> Option<Millis> {
        let is_in_the_way = !self.ceiling.turns.is_empty() && !self.is_below_ceiling();
        is_in_the_way.then_some(self.ceiling.period_end)
    }

    pub(super) fn expire_ceiling(&mut self, now: Millis) {
        if self.ceiling_deadline().is_some_and(|at| at <= now) {
            self.ceiling.used = 0;
            // Long before it comes round, every credit of the same number has gone.
            self.ceiling.period = self.ceiling.period.wrapping_add(1);
            self.ceiling.period_end = now.saturating_add(CEILING_TIME);
        }
    }
}
