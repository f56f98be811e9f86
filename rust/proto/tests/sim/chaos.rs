// SPDX-License-Identifier: GPL-2.0

//! Three nodes that query each other while a script decides everything that can go wrong.
//!
//! Whatever the script, each post completes once, what is delivered is what was sent, no send queue
//! overflows, and no state is left. [`Node`] checks some of that as it goes.

use crate::{claim, pattern, Agent, Delivery, Node, Packet, Post};
use mad_proto::{
    engine::Outcome,
    store::Handle,
    wire::{class, method, status, Header},
};
use std::collections::BTreeSet;
use zerocopy::IntoBytes;

const NODES: usize = 3;
/// Small queues are soon full: this gives windows of 8, and each SA agent 2 credits.
const SEND_DEPTH: u32 = 6;
const RECEIVE_DEPTH: u32 = 64;
const CREDITS: u32 = RECEIVE_DEPTH / 32;

/// What happened in a run.
#[derive(Debug, Default)]
pub struct Tally {
    pub outcomes: Vec<Outcome>,
    /// The messages of several segments whose bytes were compared.
    pub long_messages: usize,
}

struct Host {
    node: Node,
    agent: Agent,
    /// Each accepted post by its serial, and whether it waits for a response.
    posts: Vec<(Handle, bool)>,
    answered: BTreeSet<usize>,
}

struct World<'a> {
    script: std::slice::Iter<'a, u8>,
    hosts: Vec<Host>,
    wire: Vec<Packet>,
    /// The TIDs of packets that were tampered with, whose messages may be anything.
    forged: BTreeSet<u64>,
    requests: u32,
    tally: Tally,
}

/// Plays `script`, lets the fabric heal, and panics if an invariant is broken.
pub fn run(script: &[u8]) -> Tally {
    let mut world = World {
        script: script.iter(),
        hosts: (1..=NODES as u32).map(Host::new).collect(),
        wire: Vec::new(),
        forged: BTreeSet::new(),
        requests: 0,
        tally: Tally::default(),
    };
    while world.script.len() != 0 {
        world.act();
        world.serve();
    }
    world.heal();
    for host in &mut world.hosts {
        host.check_end();
        world.tally.outcomes.extend(host.node.outcomes());
    }
    world.tally
}

/// The payload of the RMPP message with `header`. Copies of a message are all alike.
fn payload(header: &Header) -> Vec<u8> {
    let seed = header.tid.get() * 2 + u64::from(header.is_response());
    pattern(seed, [0, 1, 200, 201, 777, 1800, 6001][seed as usize % 7])
}

fn register(node: &mut Node) -> Agent {
    node.agent(Some(claim(class::SA, &[method::GET_TABLE])))
}

impl Host {
    fn new(lid: u32) -> Self {
        let mut node = Node::with_depths(lid, SEND_DEPTH, RECEIVE_DEPTH);
        Self {
            agent: register(&mut node),
            node,
            posts: Vec::new(),
            answered: BTreeSet::new(),
        }
    }

    fn post(&mut self, post: Post) {
        let waits = post.timeout_ms != 0 && !post.mad.header.is_response();
        if let Ok(handle) = self.node.try_post(self.agent, post) {
            self.posts.push((handle, waits));
        }
    }

    fn check_end(&mut self) {
        for done in &self.node.done {
            let (answered, succeeded) = (
                self.answered.contains(&done.serial),
                done.outcome == Outcome::Success,
            );
            assert!(!answered || succeeded, "answered, yet {done:?}");
            assert!(
                answered || !succeeded || !self.posts[done.serial].1,
                "unanswered {done:?}"
            );
        }
        self.node.assert_finished();

        // No credit has been lost or gained.
        let before = self.node.done.len();
        for number in 0..=CREDITS {
            let request = self.agent.request(class::SA, method::GET, number);
            self.node
                .post(self.agent, Post::new(1, request).waiting(1, 0));
        }
        assert_eq!(self.node.drain().len(), CREDITS as usize);
        self.node.unregister(self.agent);
        self.node.assert_finished();
        self.node.done.truncate(before);
        let engine = &self.node.engine;
        assert!((0..engine.agent_slots()).all(|index| engine.agent_at(index).is_none()));
    }
}

impl World<'_> {
    /// The script's next choice among `count`, or 0 once it has ended.
    fn choose(&mut self, count: usize) -> usize {
        self.script
            .next()
            .map_or(0, |&byte| usize::from(byte) % count)
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.choose(options.len())]
    }

    fn act(&mut self) {
        let (action, at, amount) = (self.choose(64), self.choose(NODES), self.choose(256));
        let host = &mut self.hosts[at];
        match action {
            0..=4 => self.request(at),
            5..=18 => host.node.complete(1 + amount % 8, Outcome::Success),
            19 => host.node.complete(
                1,
                Outcome::Failed {
                    status: 2,
                    vendor: 0,
                },
            ),
            20..=23 => self.pass_time(amount as u64 % 16),
            24 => self.pass_time(if amount < 250 { amount as u64 } else { 9000 }),
            25 | 26 => {
                if let Some((handle, _)) = host.posts.iter().rev().nth(amount % 8) {
                    host.node
                        .modify(*handle, if action == 25 { 0 } else { amount as u32 });
                }
            }
            27 if amount < 64 => {
                host.node.unregister(host.agent);
                host.agent = register(&mut host.node);
            }
            28 => host.node.engine.wire.refuses = amount < 24,
            29 => host.node.set_paused(amount < 24),
            _ if self.wire.is_empty() => {}
            30 | 31 => drop(self.wire.remove(amount % self.wire.len())),
            32 | 33 => self.wire.push(self.wire[amount % self.wire.len()].clone()),
            34 => self.forge(amount % self.wire.len()),
            35..=39 => self.carry(amount % self.wire.len()),
            _ => (0..self.wire.len().min(1 + amount % 8)).for_each(|_| self.carry(0)),
        }
    }

    fn request(&mut self, at: usize) {
        self.requests += 1;
        let mad = (self.hosts[at].agent).request(class::SA, method::GET_TABLE, self.requests);
        let mut post = Post::new(1 + self.choose(NODES) as u32, mad)
            .waiting(self.pick(&[0, 10, 100, 3000]), self.pick(&[0, 1, 3]))
            .with_policy(
                self.choose(3) == 1,
                self.choose(3) == 1,
                self.pick(&[0, 50, 5000]),
            );
        post.payload = (self.choose(2) == 1).then(|| payload(&post.mad.header));
        self.hosts[at].post(post);
    }

    /// Changes the RMPP header of a packet on the wire.
    fn forge(&mut self, index: usize) {
        let (offset, value) = (
            self.pick(&[0, 1, 2, 3, 4, 7, 8, 11]),
            self.choose(256) as u8,
        );
        let mad = &mut self.wire[index].mad;
        self.forged.insert(mad.header.tid.get());
        mad.rmpp.as_mut_bytes()[offset] = if value < 192 { value % 12 } else { value };
    }

    fn carry(&mut self, index: usize) {
        let packet = self.wire.remove(index);
        if let Some(host) = self
            .hosts
            .iter_mut()
            .find(|host| host.node.lid == packet.to)
        {
            host.node.receive(&packet);
        }
    }

    fn pass_time(&mut self, time: u64) {
        for host in &mut self.hosts {
            host.node.now += time;
            host.node.expire();
        }
    }

    /// Runs the receive handlers, and puts what has been sent on the wire.
    fn serve(&mut self) {
        for at in 0..NODES {
            for delivery in std::mem::take(&mut self.hosts[at].node.inbox) {
                self.handle(at, &delivery);
            }
            self.wire.extend(self.hosts[at].node.take_sent());
        }
    }

    fn handle(&mut self, at: usize, delivery: &Delivery) {
        let packet = &delivery.message.first;
        let header = &packet.mad.header;
        if packet.mad.is_rmpp() && !self.forged.contains(&header.tid.get()) {
            assert!(
                delivery.message.payload == payload(header),
                "wrong bytes in {header:?}"
            );
            self.tally.long_messages += usize::from(delivery.message.payload.len() > 200);
        }
        if let Some(serial) = delivery.answers {
            assert!(self.hosts[at].answered.insert(serial), "a second response");
        } else if !packet.mad.is_rmpp() || packet.rmpp().2 == 1 {
            self.respond(at, packet);
        }
    }

    fn respond(&mut self, at: usize, request: &Packet) {
        let status = self.pick(&[0, 0, 0, 0, status::BUSY, status::REDIRECT]);
        let mut post = Post::new(request.source.lid, request.response(status).mad);
        if status == status::REDIRECT {
            // The LID, which may be nobody's, and the QP of an SA's ClassPortInfo.
            post.mad.as_mut_bytes()[85] = self.choose(NODES + 2) as u8;
            post.mad.as_mut_bytes()[91] = 1;
        } else if status == 0 && self.choose(3) != 0 {
            post.payload = Some(payload(&post.mad.header));
            post = post.waiting(self.pick(&[0, 0, 100]), self.pick(&[0, 3]));
        }
        self.hosts[at].post(post);
    }

    /// Runs without faults until all is quiet.
    fn heal(&mut self) {
        for host in &mut self.hosts {
            host.node.engine.wire.refuses = false;
            host.node.set_paused(false);
        }
        for _ in 0..100_000 {
            self.hosts.iter_mut().for_each(|host| host.node.settle());
            self.serve();
            if !self.wire.is_empty() || self.hosts.iter().any(|h| h.node.engine.in_flight() != 0) {
                (0..self.wire.len()).for_each(|_| self.carry(0));
                continue;
            }
            let deadlines = self
                .hosts
                .iter()
                .filter_map(|host| host.node.next_deadline());
            match deadlines.min() {
                Some(at) => self.pass_time(at.saturating_sub(self.hosts[0].node.now)),
                None => return,
            }
        }
        panic!("the nodes never fall quiet");
    }
}
