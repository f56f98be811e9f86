// SPDX-License-Identifier: GPL-2.0

//! The way in: matching responses and RMPP control packets, and routing requests.

use super::{
    transaction::{State, Transaction},
    Client, Engine, Environment, Outcome, Request, Wire,
};
use crate::{
    address::{Destination, Peer, Source},
    rmpp::{Acked, Control, Packet, Segment},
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
    #[inline]
    pub fn receive(&mut self, packet: &Incoming<'_>, now: Millis) -> Verdict<E::Client> {
        let mad = packet.mad;
        let is_response = mad.header.is_response();
        let rmpp = (mad.is_rmpp() && !packet.reassembled).then(|| mad.rmpp.parse());

        let (agent, transaction) = if is_response {
            let agent = self.requester(mad);
            (agent, self.find(packet, |t| Some(t.agent) == agent))
        } else {
            // An ACK for a response looks like a request. It reaches the transfer whichever
            // methods the sender has registered.
            let is_control = rmpp.is_some_and(|p| !matches!(p, Packet::Data | Packet::BadData(_)));
            let transfer = is_control.then(|| self.find(packet, |t| t.transfer.is_some()));
            let transfer = transfer.flatten();
            let sender = transfer.and_then(|index| Some(self.transactions.get(index)?.agent));
            (sender.or_else(|| self.owner(mad)), transfer)
        };

        let Some((index, agent)) = agent.and_then(|i| Some((i, self.agents.get(i)?))) else {
            return match rmpp {
                _ if is_response => self.drop(0, Reason::Unmatched),
                Some(Packet::Data) if self.has_rmpp_listener(mad, packet.source.pkey_index) => {
                    Verdict::Segment(Segment {
                        agent: 0,
                        orphan: false,
                    })
                }
                _ => Verdict::Request(None),
            };
        };
        let id = agent.id;
        if !agent.client.may_receive(packet.source.pkey_index) {
            return self.drop(id, Reason::Security);
        }
        let verdict = match (rmpp, transaction) {
            (Some(rmpp), _) if agent.rmpp => self.receive_rmpp(id, rmpp, packet, transaction, now),
            _ if !is_response => Some(Verdict::Request(self.deliver_to(index))),
            (_, Some(transaction)) => self.answer(transaction, packet, now),
            (Some(_), None) => (self.deliver_to(index)).map(|agent| Verdict::Response {
                agent,
                request: None,
            }),
            (None, None) => Some(self.drop(id, Reason::Unmatched)),
        };
        verdict.unwrap_or(Verdict::Consumed)
    }

    /// The buffer of a post whose completion has not been taken.
    #[inline]
    pub fn buffer(&self, handle: Handle) -> Option<&E::Buffer> {
        let index = self.transactions.index(handle)?;
        Some(&self.transactions.get(index)?.buffer)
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

    fn drop(&mut self, id: u32, reason: Reason) -> Verdict<E::Client> {
        self.count_drop(id, reason);
        Verdict::Consumed
    }

    #[inline]
    fn find(
        &self,
        packet: &Incoming<'_>,
        accept: impl Fn(&Transaction<E::Buffer>) -> bool,
    ) -> Option<u32> {
        let key = self.key(packet.mad.header.tid.get(), packet.mad.header.class);
        (self.transactions).find(key, |t| t.matches(packet, || self.wire.lmc()) && accept(t))
    }

    /// Takes the response to a request.
    #[inline]
    fn answer(
        &mut self,
        index: u32,
        packet: &Incoming<'_>,
        now: Millis,
    ) -> Option<Verdict<E::Client>> {
        let transaction = self.transactions.get(index)?;
        let (agent, policy) = (transaction.agent, transaction.policy);
        let status = packet.mad.header.status.get();
        if policy.redirect && status & status::REDIRECT != 0 && !packet.is_final {
            if transaction.hops < MAX_REDIRECTS {
                return Some(Verdict::Redirect(self.transactions.handle(index)));
            }
            self.finish(index, Outcome::RedirectLoop);
            return None;
        }
        if policy.back_off && status & status::BUSY != 0 && self.defer(index, now).is_some() {
            self.count(agent, Event::Busy);
            return None;
        }
        self.finish(index, Outcome::Success);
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

    /// Takes an RMPP packet for the agent with `id`, whose transfers the engine runs.
    fn receive_rmpp(
        &mut self,
        id: u32,
        rmpp: Packet,
        packet: &Incoming<'_>,
        transaction: Option<u32>,
        now: Millis,
    ) -> Option<Verdict<E::Client>> {
        let header = &packet.mad.header;
        let sending = transaction.filter(|&index| {
            (self.transactions.get_mut(index)).is_some_and(|t| t.open_transfer().is_some())
        });
        match (rmpp, transaction, sending) {
            (Packet::Data, ..) => {
                // A table may take longer to arrive than its request waits. Now and then is enough.
                if packet.mad.rmpp.segment.get() % 16 == 1 {
                    transaction.and_then(|index| self.prolong(index, now));
                }
                Some(Verdict::Segment(Segment {
                    agent: id,
                    orphan: header.is_response() && transaction.is_none(),
                }))
            }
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
            (Packet::Ack { .. } | Packet::End(_), ..) => Some(self.drop(id, Reason::RmppUnknown)),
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
    ) -> Option<Verdict<E::Client>> {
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
