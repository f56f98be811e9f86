// SPDX-License-Identifier: GPL-2.0

//! Sharing the send queue, and limiting what is outstanding.

use crate::{ack, client, numbers, query, CLIENT, SERVER};
use mad_proto::{
    engine::{Outcome, Profile},
    wire::{class, method},
};
use mad_sim::{claim, Agent, Node, Post};

fn sa_client() -> (Node, Agent) {
    let mut node = Node::new(CLIENT);
    let agent = node.agent(Some(claim(class::SA, &[])));
    (node, agent)
}

#[test]
fn d13_excess_sends_wait_in_order() {
    let (mut node, agent) = client();
    (0..1000).for_each(|number| _ = node.post(agent, query(agent, number)));
    assert_eq!(node.engine.in_flight(), 128);
    assert_eq!(numbers(&node.drain()), Vec::from_iter(0..1000));
    node.assert_finished();
}

#[test]
fn d13_a_flood_does_not_starve_another_agent() {
    let (mut node, flood) = client();
    let other = node.agent(None);
    (0..1000).for_each(|number| _ = node.post(flood, query(flood, number)));
    node.post(other, query(other, 5000));
    assert_eq!(numbers(&node.drain())[128..131], [128, 5000, 129]);
}

#[test]
fn a_transfer_leaves_half_of_the_send_queue_to_others() {
    let (mut node, agent) = client();
    node.post(agent, query(agent, 1).carrying(vec![0; 200_000]));
    let first = node.drain().remove(0);
    node.receive(&ack(&first, 1, u32::MAX));
    assert_eq!(node.take_sent().len(), 64);
    node.post(agent, query(agent, 2));
    assert_eq!(numbers(&node.take_sent()), [2]);
}

#[test]
fn a_paused_queue_holds_sends_back() {
    let (mut node, agent) = client();
    node.set_paused(true);
    node.post(agent, query(agent, 1));
    node.post(agent, query(agent, 2).carrying(vec![0; 10]));
    assert!(node.run_until(60_000).is_empty());
    node.set_paused(false);
    assert_eq!(numbers(&node.drain()), [1, 2]);
}

#[test]
fn d15_the_registered_class_sets_the_limit() {
    for (registered, receives, sent, limit) in [
        (None, true, class::SA, 256),
        (Some(class::CM), true, class::CM, 256),
        (Some(class::SA), true, class::SA, 32),
        (Some(class::SM), true, class::SM, 128),
        (Some(class::SM_DIRECTED), true, class::SM, 128),
        (Some(class::PERFORMANCE), true, class::SA, 400),
        (Some(class::SA), true, class::PERFORMANCE, 400),
        (None, false, class::CM, 400),
    ] {
        let mut node = Node::with_depths(CLIENT, 128, 1024);
        let claim = registered.map(|class| claim(class, &[]));
        let agent = node
            .register(Profile {
                claim,
                receives,
                ..Profile::default()
            })
            .unwrap();
        for number in 0..400 {
            let request = agent.request(sent, method::GET, number);
            node.post(agent, Post::new(SERVER, request).waiting(100, 0));
        }
        assert_eq!(node.drain().len(), limit, "{registered:?} sending {sent}");
    }
}

#[test]
fn d15_the_backlog_is_untimed_and_retries_queue_behind_it() {
    let (mut node, agent) = sa_client();
    (0..32).for_each(|number| _ = node.post(agent, query(agent, number).waiting(100, 1)));
    let sent = node.run_until(1000).into_iter();
    let sent = Vec::from_iter(sent.map(|(at, packet)| (at, numbers(&[packet])[0])));
    assert_eq!(
        sent,
        Vec::from_iter((0..64).map(|n| (u64::from(n / 16 * 100), n % 32)))
    );
    assert_eq!(node.outcomes(), [Outcome::TimedOut; 32]);
}

#[test]
fn d15_a_refused_backlog_ends_without_recursion() {
    let (mut node, agent) = sa_client();
    let first = node.post(agent, query(agent, 0).waiting(100, 0));
    (1..100_000).for_each(|number| _ = node.post(agent, query(agent, number).waiting(100, 0)));
    node.drain();
    node.engine.wire.refuses = true;
    node.modify(first, 0);
    assert_eq!(node.outcomes()[1..], vec![Outcome::Refused; 100_000 - 16]);
}

/// Linux 6.12's `ib_cm` sends its REPs through the agent that sends its REQs.
#[test]
fn f4_a_cm_reply_does_not_wait_behind_requests() {
    const REQ: u16 = 0x0010;
    let (mut node, agent) = client();
    let send = |node: &mut Node, id, number| {
        let mut mad = agent.request(class::CM, method::SEND, number);
        mad.header.attribute.set(id);
        node.post(agent, Post::new(SERVER, mad).waiting(100, 0));
    };
    (0..1000).for_each(|number| send(&mut node, REQ, number));
    assert_eq!(node.drain().len(), 128);
    (1000..2000).for_each(|number| send(&mut node, mad_proto::wire::attribute::CM_REP, number));
    assert_eq!(numbers(&node.drain()), Vec::from_iter(1000..2000));
}

#[test]
fn f3_the_limit_holds_through_cancels_and_close() {
    let (mut node, agent) = sa_client();
    let posts =
        Vec::from_iter((0..5000).map(|n| node.post(agent, query(agent, n).waiting(100, 0))));
    for &post in posts.iter().skip(16).step_by(2) {
        assert!(node.modify(post, 0));
    }
    for _ in 0..100 {
        let sent = node.drain();
        assert_eq!(sent.len(), 16);
        assert!(numbers(&sent).iter().all(|n| *n < 16 || n % 2 == 1));
        sent.iter()
            .for_each(|request| node.receive(&request.response(0)));
    }
    node.unregister(agent);
    assert_eq!(node.drain().len(), 16);
    assert_eq!((node.inbox.len(), node.done.len()), (1600, 5000));
    node.assert_finished();
}

#[test]
fn f1_a_mass_expiry_is_handled_in_small_batches() {
    let (mut node, agent) = client();
    let get =
        |agent: Agent, n| Post::new(SERVER, agent.request(class::PERFORMANCE, method::GET, n));
    (0..50_000).for_each(|number| _ = node.post(agent, get(agent, number).waiting(1000, 0)));
    node.drain();
    node.now = 1000;
    let other = node.agent(None);
    while node.done.len() - node.inbox.len() < 50_000 {
        let (done, pings) = (node.done.len(), node.inbox.len());
        node.engine.expire(node.now);
        node.post(other, get(other, 0).waiting(1000, 0));
        let ping = node.drain().remove(0);
        node.receive(&ping.response(0));
        assert!(node.done.len() - done <= 65 && node.inbox.len() == pings + 1);
    }
    node.assert_finished();
    while node.engine.shrink(0) {}
    assert_eq!(node.engine.capacity(), 0);
}
