// SPDX-License-Identifier: GPL-2.0

//! Received RMPP packets: whom a segment is for, and what a control packet does to a send.

use super::{
    flow::MAX_STREAK, transaction::State, Engine, Environment, Incoming, Outcome, Outgoing, Verdict,
};
use crate::{
    address::Peer,
    rmpp::{Acked, Control, RmppPacket, Segment},
    stats::Reason,
    store::{Heap, NoMemory},
    sure,
    wire::Header,
    Millis,
};

/// How long a requester's turn-around ACK counts.
const GRANT_TIME: Millis = 10_000;
/// One in this many segments of a response starts its request's wait again.
const PROLONGING: u32 = 16;

/// The latest first windows that requesters have granted for their responses.
///
/// Only windows above the default of 1 are kept, and forgetting one costs a single round trip.
pub(super) struct Grants<H: Heap>(H::Box<[Option<Grant>; 8]>);

#[derive(Clone, Copy)]
struct Grant {
    tid: u64,
    class: u8,
    peer: Peer,
    window: u32,
    until: Millis,
}

impl<H: Heap> Grants<H> {
    pub(super) fn new(heap: &H) -> Result<Self, NoMemory> {
        heap.array().map(Self)
    }

    fn record(&mut self, header: &Header, peer: Peer, window: u32, now: Millis) {
        self.0.rotate_right(1);
        let [newest, ..] = &mut *self.0;
        *newest = Some(Grant {
            tid: header.tid.get(),
            class: header.class,
            peer,
            window,
            until: now.saturating_add(GRANT_TIME),
        });
    }

    /// The first window of an RMPP send.
    pub(super) fn window(&self, send: &Outgoing<'_>, now: Millis) -> u32 {
        let grant = self.0.iter().flatten().find(|grant| {
            (grant.tid, grant.class) == (send.header.tid.get(), send.header.class)
                && send.header.is_response()
                && send.destination.reaches(grant.peer)
                && now < grant.until
        });
        grant.map_or(1, |grant| grant.window)
    }
}

impl<E: Environment> Engine<E> {
    /// Takes a packet whose RMPP header is active.
    pub(super) fn receive_rmpp(
        &mut self,
        packet: &Incoming<'_>,
        now: Millis,
    ) -> Option<Verdict<E::AgentRef>> {
        let (mad, rmpp) = (packet.mad, packet.mad.rmpp.parse());
        let is_response = mad.header.is_response();
        let (agent, transaction) = if is_response {
            let agent = self.requester(mad);
            (agent, self.find(packet, |t| Some(t.agent) == agent))
        } else if matches!(rmpp, RmppPacket::Data | RmppPacket::BadData(_)) {
            (self.owner(mad), None)
        } else {
            // An ACK for a response looks like a request. It reaches the transfer whichever
            // methods the sender has registered.
            let transfer = self.find(packet, |t| t.transfer.is_some());
            let sender = transfer.and_then(|index| Some(sure!(self.transactions.get(index)).agent));
            (sender.or_else(|| self.owner(mad)), transfer)
        };
        let Some(agent) = agent else {
            return match rmpp {
                _ if is_response => Some(Verdict::Stray),
                RmppPacket::Data if self.has_rmpp_listener(mad, packet.source.pkey_index) => {
                    Some(Verdict::Segment(Segment {
                        agent: 0,
                        orphan: false,
                    }))
                }
                _ => Some(Verdict::Request(None)),
            };
        };
        match self.admit_to(agent, packet)? {
            (id, true) if rmpp == RmppPacket::Data => {
                // A table may take longer to arrive than its request waits.
                if let Some(index) =
                    transaction.filter(|_| mad.rmpp.segment.get() % PROLONGING == 1)
                {
                    self.prolong(index, now);
                }
                Some(Verdict::Segment(Segment {
                    agent: id,
                    orphan: is_response && transaction.is_none(),
                }))
            }
            (id, true) => self.receive_control(id, rmpp, packet, transaction, now),
            (_, false) if is_response => self.receive_response(packet, now),
            (_, false) => Some(Verdict::Request(self.deliver_to(agent))),
        }
    }

    /// Takes an RMPP packet other than a good segment, for the agent with `id`.
    fn receive_control(
        &mut self,
        id: u32,
        rmpp: RmppPacket,
        packet: &Incoming<'_>,
        transaction: Option<u32>,
        now: Millis,
    ) -> Option<Verdict<E::AgentRef>> {
        let header = &packet.mad.header;
        let sending = transaction.filter(|&index| {
            sure!(self.transactions.get_mut(index))
                .open_transfer()
                .is_some()
        });
        match (rmpp, transaction, sending) {
            (RmppPacket::Ack { segment, window }, _, Some(index)) => {
                self.acknowledge(index, segment, window, now)
            }
            (RmppPacket::Ack { segment: 1.., .. }, Some(index), None) => {
                // The peer repeats its last ACK, so it may have missed the turn-around.
                sure!(self.transactions.get(index)).transfer.as_ref()?;
                Some(Verdict::Reply(Control::TURN_AROUND))
            }
            (RmppPacket::Ack { segment: 0, window }, None, _) if !header.is_response() => {
                if window > 1 {
                    (self.grants).record(header, packet.source.peer(), window, now);
                }
                None
            }
            (RmppPacket::End(code), _, Some(index)) => {
                self.finish(index, Outcome::Aborted(code));
                None
            }
            (RmppPacket::Ack { .. } | RmppPacket::End(_) | RmppPacket::Data, ..) => {
                self.drop(id, Reason::RmppUnknown, packet)
            }
            (RmppPacket::BadControl(code) | RmppPacket::BadData(code), ..) => {
                if let (RmppPacket::BadControl(_), Some(index)) = (rmpp, sending) {
                    self.finish(index, Outcome::Aborted(code));
                }
                self.drop::<()>(id, Reason::RmppInvalid, packet);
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
    ) -> Option<Verdict<E::AgentRef>> {
        let transaction = sure!(self.transactions.get_mut(index));
        let transfer = sure!(transaction.transfer.as_mut());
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
                transfer.streak = transfer.streak.wrapping_add(1) % MAX_STREAK;
                transaction.retries_left = transaction.retries;
            }
            Acked::Repeated => {}
        }
        let (state, has_segments) = (transaction.state, transaction.has_segments());
        self.stop_timer(index);
        // Each step forward gives the credit back, and the next needs a new one.
        let is_forward = acked != Acked::Repeated;
        if is_forward {
            self.return_credit(index);
        }
        if !has_segments {
            self.dequeue(index);
        } else if state == State::Active || (state == State::Queued && is_forward) {
            self.dequeue(index);
            self.restart(index);
        }
        self.wait_if_idle(index, now);
        (acked == Acked::Complete).then_some(Verdict::Reply(Control::TURN_AROUND))
    }
}
