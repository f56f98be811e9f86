// SPDX-License-Identifier: GPL-2.0

//! The way in: matching responses, and routing requests.

use super::{
    transaction::{State, Transaction},
    AgentRef, Engine, Environment, Outcome, Wire,
};
use crate::{
    address::{Destination, Source},
    ctl::Subject,
    invariant::Tally,
    rmpp::{Control, Segment},
    stats::{Event, Reason},
    store::Handle,
    sure,
    wire::{class, status, Mad},
    Millis,
};

/// The most redirects that a request follows in a row.
pub const MAX_REDIRECTS: u8 = 4;
/// Of the sends that share a TID and a class, a packet is compared with this many, oldest first.
/// Only an agent that runs its own RMPP has more than one, and the oldest is then the one answered.
const MAX_TWINS: usize = 32;

/// A packet that the driver has passed on.
#[derive(Clone, Copy)]
pub struct Incoming<'a> {
    /// The packet.
    pub mad: &'a Mad,
    /// How it arrived.
    pub source: &'a Source,
    /// It heads a message that [`crate::rmpp::Reassembler`] has completed.
    pub reassembled: bool,
    /// Deliver it even if it redirects: its address has turned out to be unusable.
    pub is_final: bool,
}

/// What to do with a packet.
pub enum Verdict<C> {
    /// Give this request to its owner, if it has one, and copies to any listeners.
    Request(Option<C>),
    /// Give this response to the agent.
    Response {
        /// The agent.
        agent: C,
        /// The request, which stays until its completion is taken. Raw RMPP packets may have none.
        request: Option<Handle>,
    },
    /// It is a response for no agent of this QP. Pass it to the agent's QP, or count it as unmatched.
    Stray,
    /// Reassemble it.
    Segment(Segment),
    /// Work out the address that it names, and call [`Engine::redirect`] for this request.
    Redirect(Handle),
    /// Answer it with this packet.
    Reply(Control),
    /// Nothing more. If it was dropped, that has been counted.
    Consumed,
}

impl<B> Transaction<B> {
    /// Whether `packet` belongs to this transaction.
    #[inline]
    fn matches(&self, packet: &Incoming<'_>, lmc: impl FnOnce() -> u8) -> bool {
        let header = &packet.mad.header;
        (self.tid, self.class) == (header.tid.get(), header.class)
            && match (self.is_response, header.is_response()) {
                // Directed SMPs have no addresses to compare.
                _ if self.class == class::SM_DIRECTED => true,
                (false, true) => self.destination.is_answered_by(packet.source, lmc),
                (true, false) => self.destination.reaches(packet.source.peer()),
                _ => false,
            }
    }
}

impl<E: Environment> Engine<E> {
    /// Decides what a packet is for.
    #[inline]
    pub fn receive(&mut self, packet: &Incoming<'_>, now: Millis) -> Verdict<E::AgentRef> {
        let verdict = if packet.mad.is_rmpp() && !packet.reassembled {
            self.receive_rmpp(packet, now)
        } else if packet.mad.header.is_response() {
            self.receive_response(packet, now)
        } else {
            self.receive_request(packet, now)
        };
        verdict.unwrap_or(Verdict::Consumed)
    }

    /// The buffer of a post whose completion has not been taken.
    #[inline]
    pub fn buffer(&self, handle: Handle) -> Option<&E::Buffer> {
        Some(&self.transactions.resolve(handle)?.buffer)
    }

    /// Sends a request again after [`Verdict::Redirect`]. `readdress` stores the new address in the
    /// buffer, and is called only while the device is not using the one stored before.
    pub fn redirect(&mut self, handle: Handle, readdress: impl FnOnce(&mut E::Buffer)) {
        let (index, Some(transaction)) = (handle.index(), self.transactions.resolve_mut(handle))
        else {
            return;
        };
        // A response can beat the send completion, but a packet that goes to the request's own
        // destination does not use the stored address. Any other attempt brings its own answer.
        let uses_address = transaction.in_flight != 0 && transaction.hops != 0;
        if transaction.state != State::Active || uses_address {
            return;
        }
        readdress(&mut transaction.buffer);
        transaction.hops.raise(1);
        transaction.destination = Destination::Unknown;
        transaction.deferred = false;
        transaction.restart_transfer();
        let agent = transaction.agent;
        self.count(agent, Event::Redirect);
        self.stop_timer(index);
        self.restart(index);
    }

    #[cold]
    pub(super) fn drop<T>(&mut self, id: u32, reason: Reason, packet: &Incoming<'_>) -> Option<T> {
        self.count_drop_of(
            id,
            reason,
            Subject::of(packet.mad, Some(packet.source.peer())),
        );
        None
    }

    /// The id of the agent at `index`, and whether the engine runs its RMPP. The packet is dropped
    /// if the security policy keeps it from that agent.
    #[inline]
    pub(super) fn admit_to(&mut self, index: u32, packet: &Incoming<'_>) -> Option<(u32, bool)> {
        let agent = sure!(self.agents.get(index));
        match agent.client.may_receive(packet.source.pkey_index) {
            true => Some((agent.id, agent.rmpp)),
            false => self.drop(agent.id, Reason::Security, packet),
        }
    }

    #[inline]
    pub(super) fn find(
        &self,
        packet: &Incoming<'_>,
        accept: impl Fn(&Transaction<E::Buffer>) -> bool,
    ) -> Option<u32> {
        let header = &packet.mad.header;
        let sent_to = |destination| {
            let key = self.key(header.tid.get(), header.class, destination);
            let mut twins = self.transactions.candidates(key).take(MAX_TWINS);
            twins.find(|(_, t)| t.matches(packet, || self.wire.lmc()) && accept(t))
        };
        let response = (!header.is_response()).then(|| sent_to(packet.source.peer().digest()));
        response
            .flatten()
            .or_else(|| sent_to(0))
            .map(|(index, _)| index)
    }

    #[inline]
    fn receive_request(
        &mut self,
        packet: &Incoming<'_>,
        now: Millis,
    ) -> Option<Verdict<E::AgentRef>> {
        if !self.is_within_limits(&packet.mad.header, packet.source.peer(), now) {
            return self.drop(0, Reason::RateLimit, packet);
        }
        let Some(owner) = self.owner(packet.mad) else {
            return Some(Verdict::Request(None));
        };
        self.admit_to(owner, packet)?;
        self.time_delivery(&packet.mad.header, now);
        Some(Verdict::Request(self.deliver_to(owner)))
    }

    #[inline]
    pub(super) fn receive_response(
        &mut self,
        packet: &Incoming<'_>,
        now: Millis,
    ) -> Option<Verdict<E::AgentRef>> {
        let id = packet.mad.header.agent_id();
        let is_awaited =
            |t: &Transaction<_>| sure!(self.agents.get(t.agent)).takes_responses_to(id);
        match self.find(packet, is_awaited) {
            Some(index) => self.answer(index, packet, now),
            None => self.receive_stray(packet),
        }
    }

    /// Takes a response that no request waits for. Only an agent that runs its own RMPP wants one.
    #[cold]
    fn receive_stray(&mut self, packet: &Incoming<'_>) -> Option<Verdict<E::AgentRef>> {
        let Some(index) = self.requester(packet.mad) else {
            return Some(Verdict::Stray);
        };
        let (id, _) = self.admit_to(index, packet)?;
        if !packet.mad.is_rmpp() || packet.reassembled {
            return self.drop(id, Reason::Unmatched, packet);
        }
        Some(Verdict::Response {
            agent: self.deliver_to(index)?,
            request: None,
        })
    }

    /// Takes the response to a request.
    #[inline]
    fn answer(
        &mut self,
        index: u32,
        packet: &Incoming<'_>,
        now: Millis,
    ) -> Option<Verdict<E::AgentRef>> {
        let transaction = sure!(self.transactions.get(index));
        let (agent, policy, hops) = (transaction.agent, transaction.policy, transaction.hops);
        self.admit_to(agent, packet)?;
        if !policy.is_plain() {
            let status = packet.mad.header.status.get();
            if policy.redirect && status & status::REDIRECT != 0 && !packet.is_final {
                if hops < MAX_REDIRECTS {
                    return Some(Verdict::Redirect(self.transactions.handle(index)));
                }
                self.finish(index, Outcome::RedirectLoop);
                return None;
            }
            if policy.back_off && status & status::BUSY != 0 && self.defer(index, now) {
                self.count(agent, Event::Busy);
                return None;
            }
        }
        self.time_answer(index, now);
        self.finish(index, Outcome::Success);
        Some(Verdict::Response {
            agent: self.deliver_to(agent)?,
            request: Some(self.transactions.handle(index)),
        })
    }

    /// Arranges for a request to be sent again after a Busy, and tells whether it has: its deadline
    /// may leave no time.
    fn defer(&mut self, index: u32, now: Millis) -> bool {
        let transaction = sure!(self.transactions.get(index));
        if transaction.transfer.is_some() {
            // The peer would take a second copy for a duplicate of the finished transfer.
            return false;
        }
        let (deadline, timeout) = (sure!(transaction.deadline()), transaction.timeout_ms);
        let is_active = transaction.state == State::Active;
        let at = now.saturating_add(self.back_off(timeout.div_ceil(4), transaction.retries_used));
        // The next answer is likely to take as long as a fraction of the timeout to come.
        let has_time = at.saturating_add((timeout / 4).into()) < deadline;
        if has_time && is_active {
            sure!(self.transactions.get_mut(index)).deferred = true;
            self.set_timer(index, at);
        }
        has_time
    }
}
