// SPDX-License-Identifier: GPL-2.0

//! One QP: an engine and a reassembler, joined as the kernel joins them.

use crate::{mad, Packet, Post, Segments, TestHeap};
use mad_proto::{
    address::Destination,
    engine::{
        AgentRef, Completion, Config, Engine, Environment, Outcome, Outgoing, PostError, Profile,
        Refusal, TransactionPage, Transmission, Verdict, Wire,
    },
    receive::{AfterDriver, Entrance, Processed, Processing, Routing, Screened},
    redirect::Redirect,
    registration::Claim,
    rmpp::{Control, Message, Reassembler, Segment, SegmentFate},
    smi,
    stats::Reason,
    store::Handle,
    wire::{Mad, Qp, MAD_SIZE},
    Millis,
};
use std::collections::VecDeque;

/// The partition in which no agent may receive.
pub const DENIED_PKEY: u16 = 13;

const ADAPTER: smi::Node = smi::Node {
    is_switch: false,
    last_port: 1,
    has_sma: true,
    is_opa: false,
};

const PASSED: Processing = Processing {
    result: Processed::Passed,
    is_unclear: false,
    len: MAD_SIZE,
    pkey_index: 0,
};

/// A registered agent.
#[derive(Clone, Copy, Debug)]
pub struct Agent {
    pub id: u32,
    pub handle: Handle,
}

impl Agent {
    /// A request whose TID has the agent's id, and `number` in its lower half.
    pub fn request(&self, class: u8, method: u8, number: u32) -> Mad {
        mad(
            class,
            method,
            (u64::from(self.id) << 32) | u64::from(number),
        )
    }
}

/// An agent's id.
#[derive(Clone)]
pub struct Id(pub u32);

impl AgentRef for Id {
    fn may_receive(&self, pkey_index: u16) -> bool {
        pkey_index != DENIED_PKEY
    }
}

/// A send queue. A packet is on the wire at once, and completes when the test says so.
#[derive(Default)]
pub struct Device {
    pub refuses: bool,
    pub lmc: u8,
    /// What has been sent, and not yet carried anywhere.
    pub sent: Vec<Packet>,
    lid: u32,
    depth: usize,
    /// The packets that have not completed, each with the serial of its post and whether it was
    /// redirected.
    pending: VecDeque<(Handle, usize, bool)>,
    /// How many more it holds that belong to no post.
    abandoned: usize,
}

impl Device {
    fn reply(&mut self, to: &Segments, control: Control) {
        let packet = Packet::new(self.lid, to.first.source.lid, control.answer(to.mad()));
        self.sent.push(packet);
    }
}

impl Wire<Post> for Device {
    type Error = ();

    fn transmit(&mut self, post: &Post, packet: Transmission) -> Result<(), ()> {
        assert!(
            self.pending.len() + self.abandoned < self.depth,
            "the send queue overflows"
        );
        if self.refuses {
            return Err(());
        }
        let mad = match packet.segment {
            Some((_, number)) => post.segment(number),
            None => post.mad.clone(),
        };
        let to = if packet.redirected {
            post.redirected_to
        } else {
            post.to
        };
        self.sent.push(Packet::new(self.lid, to, mad));
        self.pending
            .push_back((packet.handle, post.serial, packet.redirected));
        Ok(())
    }

    fn first_mad<'a>(&self, post: &'a Post) -> &'a Mad {
        &post.mad
    }

    fn lmc(&self) -> u8 {
        self.lmc
    }
}

/// A message that reached a receive handler.
#[derive(Debug)]
pub struct Delivery {
    pub agents: Vec<u32>,
    pub message: Segments,
    /// The serial of the post that it answers.
    pub answers: Option<usize>,
}

/// A post that reached its send handler.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Done {
    pub serial: usize,
    pub outcome: Outcome,
    pub retries: u32,
    pub at: Millis,
}

/// A port with one QP.
pub struct Node {
    pub lid: u32,
    pub now: Millis,
    pub heap: TestHeap,
    pub engine: Engine<Node>,
    pub reassembler: Reassembler<Segments, TestHeap>,
    pub inbox: Vec<Delivery>,
    pub done: Vec<Done>,
    /// The replies to requests that no agent owned.
    pub own_replies: Vec<Mad>,
    /// For each accepted post, whether it has completed.
    completed: Vec<bool>,
    last_id: u32,
}

impl Environment for Node {
    type Heap = TestHeap;
    type AgentRef = Id;
    type Buffer = Post;
    type Wire = Device;
}

impl Node {
    /// A node with the kernel's default queue sizes.
    pub fn new(lid: u32) -> Self {
        Self::with_depths(lid, 128, 512)
    }

    pub fn with_depths(lid: u32, send_depth: u32, receive_depth: u32) -> Self {
        let heap = TestHeap::default();
        let seed = u64::from(lid).wrapping_mul(0x2545_f491_4f6c_dd1d);
        let device = Device {
            lid,
            depth: send_depth as usize,
            ..Device::default()
        };
        let config = Config {
            send_depth,
            receive_depth,
            seed,
        };
        Self {
            lid,
            now: 0,
            engine: Engine::new(&heap, device, config).unwrap(),
            reassembler: Reassembler::new(&heap, receive_depth, seed).unwrap(),
            heap,
            inbox: Vec::new(),
            done: Vec::new(),
            own_replies: Vec::new(),
            completed: Vec::new(),
            last_id: 0,
        }
    }

    /// Registers an agent with a receive handler, for which the engine runs RMPP.
    pub fn agent(&mut self, claim: Option<Claim>) -> Agent {
        let profile = Profile {
            claim,
            receives: true,
            rmpp: true,
            ..Profile::default()
        };
        self.register(profile).unwrap()
    }

    /// Registers an agent under the next id.
    pub fn register(&mut self, mut profile: Profile) -> Result<Agent, Refusal> {
        self.last_id += 1;
        let id = self.last_id;
        profile.id = id;
        let pages = Engine::agent_pages(&self.heap).unwrap();
        let handle = self.engine.register(Id(id), &profile, pages)?;
        Ok(Agent { id, handle })
    }

    pub fn unregister(&mut self, agent: Agent) {
        self.engine.close(agent.handle);
        while self.engine.cancel_oldest(agent.handle).is_some() {}
        while self.reassembler.forget_agent(agent.id) {}
        self.collect();
    }

    pub fn post(&mut self, agent: Agent, post: Post) -> Handle {
        self.try_post(agent, post).unwrap()
    }

    pub fn try_post(&mut self, agent: Agent, mut post: Post) -> Result<Handle, PostError<()>> {
        if self.engine.outstanding() == self.engine.capacity() {
            self.engine
                .grow(TransactionPage::after(&self.heap, self.engine.capacity()).unwrap())
                .unwrap();
        }
        post.serial = self.completed.len();
        let header = post.mad.header;
        let request = Outgoing {
            header: &header,
            destination: Destination::Local {
                lid: post.to,
                path_bits: 0,
            },
            timeout_ms: post.timeout_ms,
            retries: post.retries,
            layout: post.layout(),
            is_rmpp: post.payload.is_some() || post.mad.is_rmpp(),
            policy: post.policy,
        };
        let result = self.engine.post(agent.handle, post, &request, self.now);
        self.completed.extend(result.is_ok().then_some(false));
        self.collect();
        result.map_err(|(_, error)| error)
    }

    /// Changes the timeout of a post, or cancels it, and tells whether that worked.
    pub fn modify(&mut self, post: Handle, timeout_ms: u32) -> bool {
        let result = self.engine.modify(post, timeout_ms, self.now);
        self.collect();
        result
    }

    /// Holds back all packets, or lets them go again, as the kernel does around a repair.
    pub fn set_paused(&mut self, paused: bool) {
        self.engine.set_paused(paused);
        self.collect();
    }

    /// Lets the device finish its `count` oldest packets.
    pub fn complete(&mut self, count: usize, outcome: Outcome) {
        for _ in 0..count.min(self.engine.wire.pending.len()) {
            let (handle, ..) = self.engine.wire.pending.pop_front().unwrap();
            self.engine.sent(handle, outcome, self.now);
        }
        self.collect();
    }

    /// Gives up on all that a stalled device holds or has no room for, as the kernel does.
    pub fn give_up_sends(&mut self) {
        while let Some((handle, ..)) = self.engine.wire.pending.pop_front() {
            self.engine.wire.abandoned += 1;
            self.engine.abandon(handle, self.now);
        }
        while self.engine.has_queued() {
            self.engine.shed(self.now);
        }
        self.collect();
    }

    /// Lets the device finish the packets that were given up on.
    pub fn wake_device(&mut self) {
        for _ in 0..std::mem::take(&mut self.engine.wire.abandoned) {
            self.engine.free_slot();
        }
        self.collect();
    }

    /// Takes what is on the wire, and completes nothing.
    pub fn take_sent(&mut self) -> Vec<Packet> {
        std::mem::take(&mut self.engine.wire.sent)
    }

    /// Completes sends until the device is idle.
    pub fn settle(&mut self) {
        while self.engine.in_flight() != 0 {
            self.complete(usize::MAX, Outcome::Success);
        }
    }

    /// Settles, and takes what is on the wire.
    pub fn drain(&mut self) -> Vec<Packet> {
        self.settle();
        self.take_sent()
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        let deadlines = [
            self.engine.next_deadline(),
            self.reassembler.next_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Runs the timers that are due.
    pub fn expire(&mut self) {
        while self.next_deadline().is_some_and(|at| at <= self.now) {
            self.engine.expire(self.now);
            let reply = &mut |to: &_, control| self.engine.wire.reply(to, control);
            if let Some(id) = self.reassembler.expire(self.now, reply) {
                self.engine.count_drop(id, Reason::RmppExpired);
            }
        }
        self.collect();
    }

    /// Lets time pass, with punctual timers and a prompt device. Gives what was sent, and when.
    pub fn run_until(&mut self, end: Millis) -> Vec<(Millis, Packet)> {
        let mut log = Vec::new();
        loop {
            self.expire();
            log.extend(self.drain().into_iter().map(|packet| (self.now, packet)));
            if self.now >= end {
                return log;
            }
            self.now = self.next_deadline().unwrap_or(end).clamp(self.now, end);
        }
    }

    pub fn receive(&mut self, packet: &Packet) {
        if let Err(reason) = self.admit(packet.clone()) {
            self.engine.count_drop(0, reason);
        }
        self.collect();
    }

    pub fn outcomes(&self) -> Vec<Outcome> {
        self.done.iter().map(|done| done.outcome).collect()
    }

    pub fn drops(&self, reason: Reason) -> u64 {
        self.engine.counters.drops(reason)
    }

    /// Checks that each post has completed, and that nothing is left once duplicates are forgotten.
    pub fn assert_finished(&mut self) {
        assert_eq!(self.completed.iter().position(|done| !done), None);
        assert_eq!((self.engine.outstanding(), self.engine.in_flight()), (0, 0));
        assert!(self.run_until(self.now + 10_000).is_empty());
        assert_eq!(self.reassembler.remembered(), 0);
        self.now += 1 << 33;
        self.expire();
        assert_eq!(self.next_deadline(), None);
    }

    /// The node is an adapter whose driver passes everything on, and has whichever QP a packet needs.
    fn admit(&mut self, mut packet: Packet) -> Result<(), Reason> {
        let entrance = Entrance {
            qp: Qp::of(packet.mad.header.class),
            node: ADAPTER,
            raises_local_traps: false,
            is_ethernet: false,
        };
        let screened = entrance.screen(&mut packet.mad, MAD_SIZE, &packet.source, 1)?;
        assert!(matches!(
            screened,
            Screened::ForDriver | Screened::ForFirmware
        ));
        let AfterDriver::Route(routing) =
            entrance.after_driver(&packet.source, &PASSED, &packet.mad)
        else {
            panic!("the driver has passed the packet on");
        };
        self.route(packet.into(), routing);
        Ok(())
    }

    fn route(&mut self, message: Segments, routing: Routing) {
        match routing.ask(&mut self.engine, message.mad(), self.now) {
            Verdict::Request(owner) => {
                let mut agents = Vec::from_iter(owner.as_ref().map(|id| id.0));
                let pkey_index = routing.source().pkey_index;
                let mut has_more = self.engine.find_listeners(message.mad());
                while has_more {
                    has_more = (self.engine).visit_listeners(message.mad(), pkey_index, |id| {
                        agents.push(id.0);
                        true
                    });
                }
                let (mut reply, is_heard) = (message.mad().clone(), !agents.is_empty());
                if owner.is_none()
                    && routing
                        .answer_unowned(&mut reply, MAD_SIZE, is_heard)
                        .is_some()
                {
                    self.own_replies.push(reply);
                }
                self.deliver(agents, message, None);
            }
            Verdict::Response { agent, request } => {
                let answers = request.map(|handle| self.engine.buffer(handle).unwrap().serial);
                self.deliver(vec![agent.0], message, answers);
                if let Some(completion) = request.and_then(|it| self.engine.take_completion(it)) {
                    self.note(completion);
                }
            }
            Verdict::Segment(segment) => self.reassemble(message, segment, routing),
            Verdict::Redirect(handle) => match Redirect::parse(message.mad()) {
                Some(redirect) => {
                    let lid = redirect.lid.map_or(message.first.source.lid, u32::from);
                    self.redirect(handle, lid);
                }
                None => self.route(message, routing.not_redirected()),
            },
            Verdict::Reply(control) => self.engine.wire.reply(&message, control),
            Verdict::Stray => self.engine.count_drop(0, Reason::Unmatched),
            Verdict::Consumed => {}
        }
    }

    fn redirect(&mut self, handle: Handle, lid: u32) {
        let mut pending = self.engine.wire.pending.iter();
        let in_use = pending.any(|&(other, _, redirected)| other == handle && redirected);
        self.engine.redirect(handle, |post| {
            assert!(!in_use, "the device still uses the address");
            post.redirected_to = lid;
        });
    }

    fn reassemble(&mut self, message: Segments, segment: Segment, routing: Routing) {
        let source = message.first.source;
        let reply = &mut |to: &_, control| self.engine.wire.reply(to, control);
        match (self.reassembler).receive(&self.heap, message, &source, segment, self.now, reply) {
            SegmentFate::Kept => {}
            SegmentFate::Complete(message) => {
                let routing = routing.reassembled(message.first.source);
                self.route(message, routing);
            }
            SegmentFate::Dropped(reason) => self.engine.count_drop(segment.agent, reason),
        }
    }

    fn deliver(&mut self, agents: Vec<u32>, message: Segments, answers: Option<usize>) {
        if agents.is_empty() {
            return self.engine.count_drop(0, Reason::NoAgent);
        }
        assert!(!answers.is_some_and(|serial| self.completed[serial]));
        self.inbox.push(Delivery {
            agents,
            message,
            answers,
        });
    }

    fn note(&mut self, completion: Completion<Self>) {
        let serial = completion.buffer.serial;
        let mut pending = self.engine.wire.pending.iter();
        assert!(
            pending.all(|&(_, other, _)| other != serial),
            "the device has the buffer"
        );
        assert!(
            !std::mem::replace(&mut self.completed[serial], true),
            "a second completion"
        );
        self.done.push(Done {
            serial,
            outcome: completion.outcome,
            retries: completion.retries,
            at: self.now,
        });
    }

    fn collect(&mut self) {
        while self.engine.can_pump() {
            self.engine.pump();
        }
        while let Some(completion) = self.engine.next_completion() {
            self.note(completion);
        }
        assert_eq!(
            self.engine.in_flight() as usize,
            self.engine.wire.pending.len() + self.engine.wire.abandoned
        );
    }
}
