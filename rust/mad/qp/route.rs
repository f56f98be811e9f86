// SPDX-License-Identifier: GPL-2.0

//! The steps of the receive path that need the engine or the reassembler.

use super::{
    state::{ended, Registered},
    Agent, MadQp,
};
use crate::{
    agent::{events, AgentQp, EarlyRequest},
    buffer::{Packet, Reroute},
    fifo::Place,
    HEAP,
};
use mad_proto::{
    address::Source,
    engine::Verdict,
    receive::Routing,
    rmpp::{Control, Segment, SegmentFate},
    stats::Reason,
    store::Handle,
    sure,
    wire::Mad,
    Millis,
};
use rdma::os::{clock, lease::Lease};

/// The most unfinished messages that are given up at a time.
const EXPIRY_BATCH: usize = 64;

impl MadQp {
    /// Asks the engine what `packet` is for. The response to a request is given to its agent here,
    /// and anything else comes back with its verdict. Only for the loop. May sleep.
    ///
    /// A request that has been answered must get its response. So the memory in which that may wait
    /// is allocated before asking, and is kept in `spare` if it is not needed.
    pub(crate) fn route(
        &self,
        packet: Packet,
        routing: &Routing,
        spare: &mut Option<events::Place<Self>>,
    ) -> Option<(Packet, Verdict<Registered>)> {
        let Ok(place) = spare.take().map_or_else(Place::new, Ok) else {
            self.count_drop_of(0, Reason::NoMemory, packet.subject());
            return None;
        };
        let mut state = self.state.lock();
        let (agent, request) = match routing.ask(&mut state.engine, packet.mad(), clock::now()) {
            Verdict::Response {
                agent,
                request: Some(request),
            } => (agent, request),
            verdict => {
                *spare = Some(place);
                return Some((packet, verdict));
            }
        };
        if let Some(completion) = state.engine.take_completion(request) {
            drop(state);
            *spare = events::respond(packet, ended(completion), place);
        } else {
            // SAFETY: The post's completion cannot be taken while the lock is held. So it joins the
            // agent's queue behind this response, and the buffer stays posted until it gets there.
            let request = unsafe { EarlyRequest::new(sure!(state.engine.buffer(request))) };
            events::queue_early(&agent, packet, request, place);
        }
        None
    }

    /// Passes a packet to the loop, which goes on with its `routing`. May sleep.
    pub(crate) fn hand_over(&self, packet: Packet, routing: Routing) {
        match Place::new() {
            Ok(place) => self.handed_over.lock().push(place, (packet, routing)),
            Err(_) => self.count_drop_of(0, Reason::NoMemory, packet.subject()),
        }
        self.waker.wake();
    }

    /// Whether as many packets wait after [`Self::hand_over`] as the receive queue holds.
    pub(crate) fn is_behind(&self) -> bool {
        self.handed_over.lock().len() >= self.pair.depths().receive.into()
    }

    /// Tells whether anyone listens to the class of the request `mad`. Only for the loop.
    pub(crate) fn find_listeners(&self, mad: &Mad) -> bool {
        self.state.lock().engine.find_listeners(mad)
    }

    /// Passes the next few of those listeners to `give`, with interrupts off, and tells whether
    /// there are more. `give` tells whether its listener gets a copy.
    pub(crate) fn visit_listeners(
        &self,
        mad: &Mad,
        pkey_index: u16,
        mut give: impl FnMut(&Lease<Agent>) -> bool,
    ) -> bool {
        (self.state.lock().engine).visit_listeners(mad, pkey_index, |listener| give(listener))
    }

    /// Sends the request with `handle` again, to another address. May sleep.
    pub(crate) fn redirect(&self, handle: Handle, to: Reroute) {
        // Whichever address is left over is dropped after unlocking.
        let mut reroute = Some(to);
        let mut state = self.state.lock();
        (state.engine).redirect(handle, |buffer| buffer.swap_reroute(&mut reroute));
        state.follow_up(&self.waker, clock::now());
    }

    /// Adds a packet to its RMPP message, and gives that if it is now whole. `reply` sends the
    /// answer to a packet. May sleep.
    pub(crate) fn reassemble(
        &self,
        packet: Packet,
        source: &Source,
        segment: Segment,
        mut reply: impl FnMut(&Packet, Control),
    ) -> Option<Packet> {
        let subject = packet.subject();
        let mut reassembler = self.reassembler.lock();
        let fate = reassembler.receive(&HEAP, packet, source, segment, clock::now(), &mut reply);
        (0..reassembler.take_evicted()).for_each(|_| self.count_drop(0, Reason::RmppLimit));
        match fate {
            SegmentFate::Kept => {}
            SegmentFate::Complete(message) => return Some(message),
            SegmentFate::Dropped(reason) => self.count_drop_of(segment.agent, reason, subject),
        }
        None
    }

    /// Gives up some of the messages whose time is up, and tells when to call this again.
    pub(super) fn expire_transfers(
        &self,
        now: Millis,
        mut reply: impl FnMut(&Packet, Control),
    ) -> Option<Millis> {
        let mut reassembler = self.reassembler.lock();
        for _ in 0..EXPIRY_BATCH {
            if reassembler.next_deadline()? > now {
                break;
            }
            if let Some(agent) = reassembler.expire(now, &mut reply) {
                self.count_drop(agent, Reason::RmppExpired);
            }
        }
        reassembler.next_deadline()
    }
}
