// SPDX-License-Identifier: GPL-2.0

//! The way in: matching responses and RMPP control packets, and routing requests.

use super::{
    transaction::{State, Transaction},
    Client, Completion, Engine, Environment, Outcome, Request, Wire,
};
use crate::{
    address::{Destination, Peer, Source},
    rmpp::{is_checkpoint, Acked, Control, Packet, Segment},
    stats::{Event, Reason},
    store::Handle,
    wire::{class, status, Header, Mad},
    Millis,
};

/// The most redirects that a request follows in a row.
pub const MAX_REDIRECTS: u8 = 4;
/// How long a requester's turn-around ACK counts.
const GRANT_TIME: Millis = 10_000;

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
pub enum Verdict<E: Environment> {
    /// Give this request to its owner, if it has one, and copies to any listeners.
    Request(Option<E::Client>),
    /// Give this response to the agent of this post, and then complete the post.
    Answer(Completion<E>),
    /// Give this response to the agent. The device still has the request, if there is one.
    Response {
        /// The agent.
        agent: E::Client,
        /// The request, which stays until its completion is taken. Raw RMPP packets may have none.
        request: Option<Handle>,
    },
    /// Reassemble it.
    Segment(Segment),
    /// Work out the address that it names, and call [`Engine::redirect`] for this request.
    Redirect(Handle),
    /// Answer it with this packet.
    Reply(Control),
    /// Nothing more. If it was dropped, that has been counted.
    Consumed,
}

/// The latest first windows that requesters have granted for their responses.
///
/// Only windows above the default of 1 are kept, and forgetting one costs a single round trip.
#[derive(Default)]
pub(super) struct Grants([Option<Grant>; 8]);

#[derive(Clone, Copy)]
struct Grant {
    tid: u64,
    class: u8,
    peer: Peer,
    window: u32,
    until: Millis,
}

impl Grants {
    fn record(&mut self, header: &Header, peer: Peer, window: u32, now: Millis) {
        self.0.rotate_right(1);
        let [newest, ..] = &mut self.0;
        *newest = Some(Grant {
            tid: header.tid.get(),
            class: header.class,
            peer,
            window,
            until: now.saturating_add(GRANT_TIME),
        });
    }

    /// The first window of an RMPP send.
    pub(super) fn window(&self, send: &Request<'_>, now: Millis) -> u32 {
        let grant = self.0.iter().flatten().find(|grant| {
            (grant.tid, grant.class) == (send.header.tid.get(), send.header.class)
                && send.header.is_response()
                && send.destination.reaches(grant.peer)
                && now < grant.until
        });
        grant.map_or(1, |grant| grant.window)
    }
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
    #[inline(always)]
    pub fn receive(&mut self, packet: &Incoming<'_>, now: Millis) -> Verdict<E> {
        let verdict = if packet.mad.is_rmpp() && !packet.reassembled {
            self.receive_rmpp(packet, now)
        } else if packet.mad.header.is_response() {
            self.receive_response(packet, now)
        } else {
            self.receive_request(packet)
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
    pub fn redirect(
        &mut self,
        handle: Handle,
        readdress: impl FnOnce(&mut E::Buffer),
    ) -> Option<()> {
        let index = self.transactions.index(handle)?;
        let transaction = self.transactions.get_mut(index)?;
        // A response can beat the send completion, but a packet that goes to the request's own
        // destination does not use the stored address. Any other attempt brings its own answer.
        let uses_address = transaction.in_flight != 0 && transaction.hops != 0;
        if transaction.state != State::Active || uses_address {
            return None;
        }
        readdress(&mut transaction.buffer);
        transaction.hops = transaction.hops.saturating_add(1);
        transaction.destination = Destination::Unknown;
        transaction.deferred = false;
        transaction.restart_transfer();
        let agent = transaction.agent;
        self.count(agent, Event::Redirect);
        self.stop_timer(index);
        self.send_deferred(index);
        Some(())
    }

    #[cold]
    fn drop<T>(&mut self, id: u32, reason: Reason) -> Option<T> {
        self.count_drop(id, reason);
        None
    }

    /// The id of the agent at `index`, and whether the engine runs its RMPP. The packet is dropped
    /// if the security policy keeps it from that agent.
    #[inline(always)]
    fn admit_to(&mut self, index: u32, packet: &Incoming<'_>) -> Option<(u32, bool)> {
        let agent = self.agents.get(index)?;
        match agent.client.may_receive(packet.source.pkey_index) {
            true => Some((agent.id, agent.rmpp)),
            false => self.drop(agent.id, Reason::Security),
        }
    }

    #[inline(always)]
    fn find(
        &self,
        packet: &Incoming<'_>,
        accept: impl Fn(&Transaction<E::Buffer>) -> bool,
    ) -> Option<u32> {
        let key = self.key(packet.mad.header.tid.get(), packet.mad.header.class);
        (self.transactions).find(key, |t| t.matches(packet, || self.wire.lmc()) && accept(t))
    }

    #[inline(always)]
    fn receive_request(&mut self, packet: &Incoming<'_>) -> Option<Verdict<E>> {
        let Some(owner) = self.owner(packet.mad) else {
            return Some(Verdict::Request(None));
        };
        self.admit_to(owner, packet)?;
        Some(Verdict::Request(self.deliver_to(owner)))
    }

    #[inline(always)]
    fn receive_response(&mut self, packet: &Incoming<'_>, now: Millis) -> Option<Verdict<E>> {
        let id = packet.mad.header.agent_id();
        let is_awaited = |t: &Transaction<_>| {
            (self.agents.get(t.agent)).is_some_and(|agent| agent.takes_responses_to(id))
        };
        match self.find(packet, is_awaited) {
            Some(index) => self.answer(index, packet, now),
            None => self.receive_stray(packet),
        }
    }

    /// Takes a response that no request waits for. Only an agent that runs its own RMPP wants one.
    #[cold]
    fn receive_stray(&mut self, packet: &Incoming<'_>) -> Option<Verdict<E>> {
        let Some(index) = self.requester(packet.mad) else {
            return self.drop(0, Reason::Unmatched);
        };
        let (id, _) = self.admit_to(index, packet)?;
        if !packet.mad.is_rmpp() || packet.reassembled {
            return self.drop(id, Reason::Unmatched);
        }
        Some(Verdict::Response {
            agent: self.deliver_to(index)?,
            request: None,
        })
    }

    /// Takes the response to a request.
    #[inline(always)]
    fn answer(&mut self, index: u32, packet: &Incoming<'_>, now: Millis) -> Option<Verdict<E>> {
        let transaction = self.transactions.get(index)?;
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
            if policy.back_off && status & status::BUSY != 0 && self.defer(index, now).is_some() {
                self.count(agent, Event::Busy);
                return None;
            }
        }
        if self.end(index, Outcome::Success, false)? {
            (self.agents.get_mut(agent)?.counters).count(Event::Received, 1);
            return self.complete(index).map(Verdict::Answer);
        }
        Some(Verdict::Response {
            agent: self.deliver_to(agent)?,
            request: Some(self.transactions.handle(index)),
        })
    }

    /// Arranges for a request to be sent again after a Busy, unless its deadline leaves no time.
    fn defer(&mut self, index: u32, now: Millis) -> Option<()> {
        let transaction = self.transactions.get(index)?;
        if transaction.transfer.is_some() {
            // The peer would take a second copy for a duplicate of the finished transfer.
            return None;
        }
        let (deadline, timeout) = (transaction.deadline()?, transaction.timeout_ms);
        let is_active = transaction.state == State::Active;
        let at = now.saturating_add(self.back_off(timeout.div_ceil(4), transaction.retries_used));
        // The next answer is likely to take as long as a fraction of the timeout to come.
        if at.saturating_add((timeout / 4).into()) >= deadline {
            return None;
        }
        if is_active {
            self.transactions.get_mut(index)?.deferred = true;
            self.set_timer(index, at);
        }
        Some(())
    }

    /// Takes a packet whose RMPP header is active.
    #[inline(never)]
    fn receive_rmpp(&mut self, packet: &Incoming<'_>, now: Millis) -> Option<Verdict<E>> {
        let (mad, rmpp) = (packet.mad, packet.mad.rmpp.parse());
        let is_response = mad.header.is_response();
        let (agent, transaction) = if is_response {
            let agent = self.requester(mad);
            (agent, self.find(packet, |t| Some(t.agent) == agent))
        } else if matches!(rmpp, Packet::Data | Packet::BadData(_)) {
            (self.owner(mad), None)
        } else {
            // An ACK for a response looks like a request. It reaches the transfer whichever
            // methods the sender has registered.
            let transfer = self.find(packet, |t| t.transfer.is_some());
            let sender = transfer.and_then(|index| Some(self.transactions.get(index)?.agent));
            (sender.or_else(|| self.owner(mad)), transfer)
        };
        let Some(agent) = agent else {
            return match rmpp {
                _ if is_response => self.drop(0, Reason::Unmatched),
                Packet::Data if self.has_rmpp_listener(mad, packet.source.pkey_index) => {
                    Some(Verdict::Segment(Segment {
                        agent: 0,
                        orphan: false,
                    }))
                }
                _ => Some(Verdict::Request(None)),
            };
        };
        match self.admit_to(agent, packet)? {
            (id, true) if rmpp == Packet::Data => {
                // A table may take longer to arrive than its request waits.
                if is_checkpoint(mad.rmpp.segment.get()) {
                    transaction.and_then(|index| self.prolong(index, now));
                }
                Some(Verdict::Segment(Segment {
                    agent: id,
                    orphan: is_response && transaction.is_none(),
                }))
            }
            (id, true) => self.receive_control(id, rmpp, packet, transaction, now),
            (_, false) if is_response => self.receive_raw_response(packet, now),
            (_, false) => Some(Verdict::Request(self.deliver_to(agent))),
        }
    }

    #[inline(never)]
    fn receive_raw_response(&mut self, packet: &Incoming<'_>, now: Millis) -> Option<Verdict<E>> {
        self.receive_response(packet, now)
    }

    /// Takes an RMPP packet other than a good segment, for the agent with `id`.
    #[inline(never)]
    fn receive_control(
        &mut self,
        id: u32,
        rmpp: Packet,
        packet: &Incoming<'_>,
        transaction: Option<u32>,
        now: Millis,
    ) -> Option<Verdict<E>> {
        let header = &packet.mad.header;
        let sending = transaction.filter(|&index| {
            (self.transactions.get_mut(index)).is_some_and(|t| t.open_transfer().is_some())
        });
        match (rmpp, transaction, sending) {
            (Packet::Ack { segment, window }, _, Some(index)) => {
                self.acknowledge(index, segment, window, now)
            }
            (Packet::Ack { segment: 1.., .. }, Some(index), None) => {
                // The peer repeats its last ACK, so it may have missed the turn-around.
                self.transactions.get(index)?.transfer.as_ref()?;
                Some(Verdict::Reply(Control::TURN_AROUND))
            }
            (Packet::Ack { segment: 0, window }, None, _) if !header.is_response() => {
                if window > 1 {
                    (self.grants).record(header, packet.source.peer(), window, now);
                }
                None
            }
            (Packet::End(code), _, Some(index)) => {
                self.finish(index, Outcome::Aborted(code));
                None
            }
            (Packet::Ack { .. } | Packet::End(_) | Packet::Data, ..) => {
                self.drop(id, Reason::RmppUnknown)
            }
            (Packet::BadControl(code) | Packet::BadData(code), ..) => {
                if let (Packet::BadControl(_), Some(index)) = (rmpp, sending) {
                    self.finish(index, Outcome::Aborted(code));
                }
                self.count_drop(id, Reason::RmppInvalid);
                Some(Verdict::Reply(Control::Abort(code)))
            }
        }
    }

    fn acknowledge(
        &mut self,
        index: u32,
        segment: u32,
        window: u32,
        now: Millis,
    ) -> Option<Verdict<E>> {
        let transaction = self.transactions.get_mut(index)?;
        let transfer = transaction.transfer.as_mut()?;
        let acked = transfer.sender.ack(segment, window);
        match acked {
            Acked::Stale => return None,
            Acked::Abort(code) => {
                self.finish(index, Outcome::Aborted(code));
                return Some(Verdict::Reply(Control::Abort(code)));
            }
            Acked::Complete if transaction.timeout_ms == 0 => {
                self.finish(index, Outcome::Success);
                return None;
            }
            Acked::Progress | Acked::Complete => {
                transfer.ack_due = 0;
                transaction.retries_left = transaction.retries;
            }
            Acked::Repeated => {}
        }
        self.stop_timer(index);
        self.queue_transfer(index);
        self.wait_if_idle(index, now);
        (acked == Acked::Complete).then_some(Verdict::Reply(Control::TURN_AROUND))
    }
}
