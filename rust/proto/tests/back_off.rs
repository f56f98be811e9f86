// SPDX-License-Identifier: GPL-2.0

//! Busy answers, growing waits and the overall deadline.

use crate::{client, query, times, CLIENT, SERVER};
use mad_proto::{
    engine::{Outcome, Phase},
    wire::{class, method, status},
};
use mad_sim::{claim, pattern, Node, Packet, Post};
use std::collections::{HashSet, VecDeque};

/// A client whose request is with the device, and that request.
fn asking(deadline_ms: u32) -> (Node, Packet) {
    let (mut node, agent) = client();
    node.post(
        agent,
        query(agent, 1)
            .waiting(100, 0)
            .with_policy(false, true, deadline_ms),
    );
    let request = node.take_sent().remove(0);
    (node, request)
}

#[test]
fn waits_double_with_jitter_until_the_deadline() {
    let (mut node, _) = asking(20_000);
    let mut sent = vec![0];
    sent.extend(times(&node.run_until(30_000)));
    assert!(sent.len() >= 7);
    for (attempt, pair) in sent.windows(2).enumerate() {
        let least = 100 << attempt.min(6);
        assert!(
            (least..=least * 3 / 2).contains(&(pair[1] - pair[0])),
            "{sent:?}"
        );
    }
    assert_eq!(
        (node.done[0].outcome, node.done[0].at),
        (Outcome::TimedOut, 20_000)
    );
}

#[test]
fn busy_brings_a_retry_even_if_it_beats_the_send_completion() {
    for early in [false, true] {
        let (mut node, request) = asking(0);
        if !early {
            node.settle();
        }
        node.receive(&request.response(status::BUSY));
        node.settle();
        assert_eq!(node.engine.request_at(0).unwrap().phase, Phase::Busy);
        let [(at, again)] = node.run_until(50).try_into().unwrap();
        assert!((25..=37).contains(&at));
        node.receive(&again.response(0));
        assert_eq!(
            (node.inbox.len(), node.outcomes()),
            (1, vec![Outcome::Success])
        );
    }
}

#[test]
fn the_last_busy_is_delivered() {
    let (mut node, request) = asking(1000);
    let mut sent = vec![(0, request)];
    while node.done.is_empty() {
        sent.iter()
            .for_each(|(_, request)| node.receive(&request.response(status::BUSY)));
        sent = node.run_until(node.now + 1);
    }
    assert_eq!(
        node.inbox[0].message.first.mad.header.status.get(),
        status::BUSY
    );
    assert!(node.done[0].retries >= 4 && node.done[0].at < 1000);
}

#[test]
fn a_busy_that_came_by_rmpp_does_not_absorb_the_table() {
    let (mut node, request) = asking(1000);
    for (status, len) in [(status::BUSY, 0), (0, 400)] {
        node.run_until(node.now + 50);
        let response = Post::new(CLIENT, request.response(status).mad).carrying(pattern(1, len));
        for number in 1..=response.layout().unwrap().count() {
            node.receive(&Packet::new(SERVER, CLIENT, response.segment(number)));
        }
    }
    assert_eq!(node.outcomes(), [Outcome::Success]);
    assert_eq!(node.inbox[0].message.payload, pattern(1, 400));
}

#[test]
fn busy_is_delivered_without_the_policy_and_for_cm_and_smps() {
    for (class, back_off) in [(class::SA, false), (class::CM, true), (class::SM, true)] {
        let (mut node, agent) = client();
        let post = Post::new(SERVER, agent.request(class, method::GET, 1)).waiting(100, 3);
        node.post(agent, post.with_policy(false, back_off, 5000));
        let request = node.drain().remove(0);
        let mut response = request.response(status::BUSY);
        // The CM's class has no other attribute that can be got.
        let attribute = mad_proto::wire::attribute::CLASS_PORT_INFO;
        response.mad.header.attribute.set(attribute);
        node.receive(&response);
        assert_eq!(node.outcomes(), [Outcome::Success]);
    }
}

#[test]
fn the_deadline_holds_in_every_phase() {
    let mut node = Node::with_depths(CLIENT, 4, 96);
    let agent = node.agent(Some(claim(class::SA, &[])));
    let post = |number| {
        query(agent, number)
            .waiting(1000, 0)
            .with_policy(false, true, 800)
    };
    let busy = node.post(agent, post(0));
    node.post(agent, post(1));
    let request = node.drain().remove(0);
    node.receive(&request.response(status::BUSY));
    node.modify(busy, 60_000);
    node.post(agent, post(2).carrying(vec![0; 900]));
    node.engine.set_paused(true);
    (3..5).for_each(|number| _ = node.post(agent, post(number)));
    let phases = [0, 1, 2, 3, 4].map(|index| node.engine.request_at(index).unwrap().phase);
    assert_eq!(
        phases,
        [
            Phase::Busy,
            Phase::Waiting,
            Phase::Sending,
            Phase::Queued,
            Phase::Backlog
        ]
    );
    node.now = 799;
    node.expire();
    assert!(node.done.is_empty());
    node.now = 800;
    node.expire();
    node.settle();
    assert_eq!(node.outcomes(), [Outcome::TimedOut; 5]);
}

#[derive(Debug, Default)]
struct Storm {
    sent: usize,
    answered: usize,
    /// Queries that the SA served although it had served them before.
    duplicates: usize,
    last_end: u64,
    sent_each_second: [usize; 10],
}

/// 64 clients each post 64 queries at once, with a timeout of 100 ms and 10 s in all. The SA serves
/// one a millisecond from a queue of 512, and drops the rest.
fn storm(back_off: bool) -> Storm {
    let mut clients = Vec::from_iter((0..64).map(|n| Node::new(10 + n)));
    for node in &mut clients {
        let agent = node.agent(Some(claim(class::SA, &[])));
        for number in 0..64 {
            node.post(
                agent,
                query(agent, number)
                    .waiting(100, 99)
                    .with_policy(false, back_off, 0),
            );
        }
    }
    let (mut queue, mut served, mut storm) = (VecDeque::new(), HashSet::new(), Storm::default());
    let mut random = fastrand::Rng::with_seed(5);
    for now in 0..60_000 {
        let mut arrivals = Vec::from_iter(clients.iter_mut().flat_map(|node| node.run_until(now)));
        random.shuffle(&mut arrivals);
        storm.sent += arrivals.len();
        storm.sent_each_second[(now as usize / 1000).min(9)] += arrivals.len();
        queue.extend(arrivals.into_iter().take(512 - queue.len()));
        if let Some((_, request)) = queue.pop_front() {
            let is_new = served.insert((request.source.lid, request.mad.header.tid.get()));
            storm.duplicates += usize::from(!is_new);
            clients[request.source.lid as usize - 10].receive(&request.response(0));
        } else if clients.iter().all(|node| node.engine.outstanding() == 0) {
            break;
        }
    }
    for node in &mut clients {
        storm.answered += node.inbox.len();
        storm.last_end = storm.last_end.max(node.done.last().unwrap().at);
        node.assert_finished();
    }
    storm
}

#[test]
fn f5_back_off_tapers_a_storm_and_keeps_each_deadline() {
    let (plain, gentle) = (storm(false), storm(true));
    for (name, storm) in [("plain", &plain), ("back-off", &gentle)] {
        let goodput = storm.answered as u64 * 1000 / storm.last_end;
        println!("{name}: {goodput} answers/s, {storm:?}");
    }
    assert!(gentle.last_end <= 10_000);
    assert!(gentle.sent * 2 < plain.sent);
    assert!(gentle.sent_each_second[4] * 2 < gentle.sent_each_second[0]);
}
