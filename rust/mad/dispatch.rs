// SPDX-License-Identifier: GPL-2.0

//! The receive path: from a packet to the driver, an agent, a reply, or a counted drop.

use crate::{
    abi::{self, observe, Packet, Reroute, SharedPacket},
    agent::Agent,
    history, listener,
    qp::MadQp,
    reply::ReturnPath,
    stray, subscription, HEAP,
};
use kernel::{prelude::*, sync::Arc};
use mad_proto::{
    address::Source,
    ctl::Subject,
    engine::{Incoming, Verdict},
    redirect::Redirect,
    report::{self, History, Novelty},
    rmpp::{Segment, SegmentFate},
    smi::{self, Inbound, Node},
    stats::Reason,
    store::Handle,
    trap,
    wire::{self, class, method, Mad, MAD_SIZE, OPA_VERSION},
    Millis,
};
use rdma::{
    address::Arrival,
    device::Processed,
    os::{clock, lease::Lease, memory::Kmalloc, task},
    verbs::Reception,
};

/// What earlier steps have found out about a packet.
#[derive(Clone, Copy, Default)]
struct Stage {
    /// The driver failed on it, so it gets no "unsupported" reply.
    driver_failed: bool,
    /// The partition of that reply.
    reply_pkey_index: u16,
    reassembled: bool,
    is_final: bool,
}

/// The receive path of one QP. It runs on the QP's thread.
pub(crate) struct Dispatcher {
    qp: Arc<MadQp>,
    node: Node,
    raises_local_traps: bool,
    /// Where the driver writes its reply.
    reply: KVec<u8>,
    /// Allocated when the first Report meets a listener.
    reports: Option<History<Kmalloc>>,
    /// When the reassembler next has work, or earlier.
    pub(crate) reassembly_deadline: Option<Millis>,
}

impl Dispatcher {
    pub(crate) fn new(qp: Arc<MadQp>) -> Result<Self> {
        Ok(Self {
            node: qp.port().node(),
            raises_local_traps: qp.port().raises_local_traps(),
            reply: KVec::zeroed(qp.port().mad_size(), GFP_KERNEL)?,
            reports: None,
            reassembly_deadline: None,
            qp,
        })
    }

    /// Takes a packet from the wire.
    #[inline]
    pub(crate) fn receive(&mut self, reception: Reception<'_>) {
        let Reception {
            arrival,
            buffer,
            len,
        } = reception;
        if let Err(reason) = self.examine(arrival, buffer, len) {
            self.qp.count_drop_of(0, reason, arrival, buffer);
        }
    }

    /// Takes the responses that other QPs have received for this one's agents.
    pub(crate) fn receive_strays(&mut self) {
        let strays = core::mem::take(&mut *self.qp.strays.lock());
        for packet in strays {
            self.route_again(packet, Stage::default());
        }
    }

    /// Gives up on the reassemblies whose time is up, a batch at a time.
    pub(crate) fn expire(&mut self, now: Millis) {
        let qp = &self.qp;
        let mut reassembler = qp.reassembler.lock();
        for _ in 0..64 {
            let mut reply = |to: &Packet, control| qp.reply_rmpp(to.arrival(), to.mad(), control);
            if let Some(agent) = reassembler.expire(now, &mut reply) {
                qp.count_drop(agent, Reason::RmppExpired);
            }
            self.reassembly_deadline = reassembler.next_deadline();
            if self
                .reassembly_deadline
                .is_none_or(|deadline| deadline > now)
            {
                break;
            }
        }
    }

    /// Takes a packet as far as the driver. It is copied only once it is known to go further.
    #[inline]
    fn examine(&mut self, arrival: &Arrival, buffer: &mut [u8], len: usize) -> Result<(), Reason> {
        let (qp, port) = (&self.qp, self.qp.port());
        if observe::is_on() {
            observe::received(qp, arrival, buffer.get(..len).unwrap_or(buffer));
        }
        let (mad, source) = (first_mad(buffer)?, arrival.source());
        qp.peers.count(source.peer(), mad.header.class);
        wire::validate(&mad.header, len, qp.kind, self.node.is_opa).inspect_err(|&reason| {
            if reason == Reason::BadVersion {
                let (version, lid) = (mad.header.base_version, source.lid);
                qp.complain(fmt!(
                    "MAD received with unsupported base version {} from LID {}",
                    version,
                    lid
                ));
            }
        })?;
        subscription::overhear_response(qp, arrival, mad);
        if self.raises_local_traps && trap::is_local(&mad.header, source.lid) {
            qp.forward_trap(arrival, mad);
            return Ok(());
        }
        if mad.header.class == class::SM_DIRECTED && self.pass_on(arrival, buffer, len)? {
            return Ok(());
        }

        if self.node.has_sma {
            self.reply.fill(0);
        }
        let started = history::start_firmware(&first_mad(buffer)?.header);
        let done = qp
            .pair
            .process_mad(port.number(), arrival, buffer, &mut self.reply);
        qp.time_firmware(started.filter(|_| done.result == Processed::Replied));
        let path = ReturnPath {
            pkey_index: if self.node.is_opa {
                done.pkey_index
            } else {
                source.pkey_index
            },
            ..ReturnPath::new(arrival)
        };
        match done.result {
            Processed::Consumed => {}
            Processed::Replied => qp.reply(path, self.on_the_wire(&self.reply, done.len)?),
            Processed::Passed | Processed::Failed => {
                let mad = first_mad(buffer)?;
                if mad.is_rmpp() && self.resume(mad, &source) {
                    return Ok(());
                }
                let stage = Stage {
                    driver_failed: done.result == Processed::Failed,
                    reply_pkey_index: path.pkey_index,
                    ..Stage::default()
                };
                let packet = Packet::new(port, arrival, buffer.get(..len).unwrap_or(buffer));
                self.route(packet.map_err(|_| Reason::NoMemory)?, &source, stage);
            }
        }
        Ok(())
    }

    /// The packet in `buffer`. Only one of the OPA kind has a `len` of its own.
    fn on_the_wire<'a>(&self, buffer: &'a [u8], len: usize) -> Result<&'a [u8], Reason> {
        let is_opa = self.node.is_opa && buffer.first() == Some(&OPA_VERSION);
        (buffer.get(..if is_opa { len } else { MAD_SIZE })).ok_or(Reason::ReplyFailed)
    }

    /// Moves a directed SMP along its route, and tells whether it has left this node again.
    #[inline(never)]
    fn pass_on(&self, arrival: &Arrival, buffer: &mut [u8], len: usize) -> Result<bool, Reason> {
        let number = match self.node.is_switch {
            true => arrival.switch_port(),
            false => self.qp.port().number(),
        };
        let (mad, _) = Mad::mut_from_prefix(buffer).map_err(|_| Reason::Short)?;
        let route = smi::inbound(mad, &self.node, number).map_err(|_| Reason::BadRoute)?;
        let Inbound::Forward(exit) = route else {
            return Ok(false);
        };
        let path = ReturnPath {
            exit_port: exit.into(),
            ..ReturnPath::new(arrival)
        };
        self.qp.reply(path, self.on_the_wire(buffer, len)?);
        Ok(true)
    }

    #[inline(never)]
    fn resume(&self, mad: &Mad, source: &Source) -> bool {
        self.qp.reassembler.lock().resume(mad, source)
    }

    /// Asks the engine what a packet is for, and does that.
    #[inline]
    fn route(&mut self, packet: Packet, source: &Source, mut stage: Stage) {
        let incoming = Incoming {
            mad: packet.mad(),
            source,
            reassembled: stage.reassembled,
            is_final: stage.is_final,
        };
        let now = clock::now();
        let mut state = self.qp.state.lock();
        match state.engine.receive(&incoming, now) {
            Verdict::Consumed => drop(state),
            Verdict::Stray => {
                drop(state);
                stray::pass_on(&self.qp, packet);
            }
            Verdict::Response { agent, request } => {
                let buffer = request.and_then(|handle| Some(state.engine.buffer(handle)?.share()));
                let completion = request.and_then(|handle| state.engine.take_completion(handle));
                drop(state);
                agent.c.deliver(packet, buffer.as_ref());
                if let Some(completion) = completion {
                    abi::complete(&agent, completion);
                }
            }
            Verdict::Reply(control) => {
                drop(state);
                self.qp.reply_rmpp(packet.arrival(), packet.mad(), control);
            }
            Verdict::Request(owner) => {
                let listeners = state.engine.listener_count();
                drop(state);
                let packet = SharedPacket::from(packet);
                let is_heard =
                    listeners != 0 && self.tell_listeners(&packet, stage, listeners, now);
                match owner {
                    Some(owner) => _ = owner.c.deliver(packet, None),
                    None => self.answer_unowned(packet, is_heard, stage),
                }
            }
            Verdict::Segment(segment) => {
                drop(state);
                if let Some(message) = self.reassemble(packet, source, segment, now) {
                    stage.reassembled = true;
                    self.route_again(message, stage);
                }
            }
            Verdict::Redirect(handle) => {
                let request = state.engine.buffer(handle).map(abi::Posted::share);
                drop(state);
                if request.is_some_and(|request| self.redirect(handle, &request, &packet).is_err())
                {
                    stage.is_final = true;
                    self.route_again(packet, stage);
                }
            }
        }
    }

    /// Each call has a flag more in its `stage`, so there are at most two within each other.
    #[inline(never)]
    fn route_again(&mut self, packet: Packet, stage: Stage) {
        let source = packet.arrival().source();
        self.route(packet, &source, stage);
    }

    #[inline(never)]
    fn reassemble(
        &mut self,
        packet: Packet,
        source: &Source,
        segment: Segment,
        now: Millis,
    ) -> Option<Packet> {
        let qp = &self.qp;
        let mut reply = |to: &Packet, control| qp.reply_rmpp(to.arrival(), to.mad(), control);
        let subject = Subject::of(packet.mad(), Some(source.peer()));
        let is_first = packet.mad().rmpp.segment.get() == 1;
        let mut reassembler = qp.reassembler.lock();
        let step = reassembler.receive(&HEAP, packet, source, segment, now, &mut reply);
        (0..reassembler.take_evicted()).for_each(|_| qp.count_drop(0, Reason::RmppLimit));
        if is_first || !matches!(step, SegmentFate::Kept) {
            self.reassembly_deadline = reassembler.next_deadline();
        }
        match step {
            SegmentFate::Kept => None,
            SegmentFate::Complete(message) => Some(message),
            SegmentFate::Dropped(reason) => {
                (qp.state.lock().engine).count_drop_of(segment.agent, reason, subject);
                None
            }
        }
    }

    #[cold]
    fn redirect(&self, handle: Handle, request: &abi::Shared, response: &Packet) -> Result {
        let to = Redirect::parse(response.mad()).ok_or(EINVAL)?;
        let mut route = Some(Reroute::new(request, response.arrival(), &to)?);
        // Whichever route is left over is dropped after unlocking.
        (self.qp.state.lock().engine).redirect(handle, |buffer| buffer.swap_route(&mut route));
        Ok(())
    }

    /// Gives the listeners their copies, and tells whether there is one for this request.
    #[inline(never)]
    fn tell_listeners(
        &mut self,
        packet: &SharedPacket,
        stage: Stage,
        at_most: u32,
        now: Millis,
    ) -> bool {
        let (qp, mad) = (&self.qp, packet.mad());
        let mut listeners = KVVec::<Lease<Agent>>::new();
        if listeners.reserve(at_most as usize, GFP_KERNEL).is_err() {
            qp.count_drop(0, Reason::NoMemory);
        }
        let is_whole = stage.reassembled || !mad.is_rmpp();
        let is_report = mad.header.method == method::REPORT;
        let pkey_index = packet.arrival().pkey_index();
        if is_report && self.reports.is_none() {
            self.reports = History::new(&HEAP).ok();
        }
        let mut novelty = None;
        let mut judge = || match is_report {
            true => subscription::judge(qp, self.reports.as_mut(), packet, now),
            false => Novelty::New,
        };
        qp.state
            .lock()
            .engine
            .for_each_listener(mad, pkey_index, |listener| {
                // A listener that wants whole messages never sees the packets of a transfer.
                (is_whole || !listener.has_rmpp)
                    && match (*novelty.get_or_insert_with(&mut judge), &listener.interest) {
                        (Novelty::Repeat, _) | (Novelty::Twin, Some(_)) => false,
                        (_, interest) => interest.as_ref().is_none_or(|own| own.wants(mad)),
                    }
                    && (listeners.push_within_capacity(listener.0.clone()))
                        .inspect_err(|_| listener::give_gap(listener))
                        .is_ok()
            });
        if novelty == Some(Novelty::Repeat) {
            qp.count_drop_of(0, Reason::RepeatedReport, packet.arrival(), packet.bytes());
        }
        if !listeners.is_empty() {
            let message = listener::Message::new(packet);
            for listener in listeners {
                match novelty == Some(Novelty::Doubtful) && listener.interest.is_some() {
                    true => listener::give_gap(&listener),
                    false => listener::give_copy(&listener, &message),
                }
                task::yield_if_needed();
            }
        }
        novelty.is_some()
    }

    /// Answers a request that no agent owns, where the protocol wants an answer.
    #[inline(never)]
    fn answer_unowned(&self, packet: SharedPacket, is_heard: bool, stage: Stage) {
        if !is_heard {
            self.qp
                .count_drop_of(0, Reason::NoAgent, packet.arrival(), packet.bytes());
        }
        let Ok(mut packet) = packet.into_first() else {
            return self.qp.count_drop(0, Reason::ReplyFailed);
        };
        let header = &mut packet.mad_mut().header;
        let len = if is_heard && header.method == method::REPORT {
            report::answer(header);
            if stage.reassembled {
                // The answer is one plain packet.
                packet.mad_mut().rmpp = wire::RmppHeader::default();
            }
            Some(packet.first().len())
        } else {
            (!stage.driver_failed)
                .then(|| wire::refuse(header))
                .flatten()
        };
        if let Some(reply) = len.and_then(|len| packet.bytes().get(..len)) {
            let path = ReturnPath {
                pkey_index: stage.reply_pkey_index,
                ..ReturnPath::new(packet.arrival())
            };
            self.qp.reply(path, reply);
        }
    }
}

#[inline]
fn first_mad(buffer: &[u8]) -> Result<&Mad, Reason> {
    Ok(Mad::ref_from_prefix(buffer).map_err(|_| Reason::Short)?.0)
}
