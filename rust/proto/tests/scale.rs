// SPDX-License-Identifier: GPL-2.0

//! An operation costs the same among many as among few, and memory returns after a burst.

use crate::{ack, client, query, server, CLIENT, SERVER};
use mad_proto::{
    engine::{Outcome, Profile},
    registration::{Claim, Filter, Role},
    wire::{class, method},
};
use mad_sim::{claim, mad, Agent, Node, Packet, Post, HEAP_BYTES, HEAP_VISITS};

fn cost(work: impl FnOnce()) -> u64 {
    let before = HEAP_VISITS.get();
    work();
    HEAP_VISITS.get() - before
}

/// Checks the cost that `measure` finds among 400 of something against that among 8,000.
#[track_caller]
fn assert_flat(measure: impl Fn(u32) -> u64) {
    let (few, many) = (measure(400), measure(8000));
    assert!(many * 10 <= few * 13, "{few} among few, {many} among many");
}

fn get(agent: Agent, number: u32) -> Post {
    Post::new(
        SERVER,
        agent.request(class::PERFORMANCE, method::GET, number),
    )
    .waiting(1000, 0)
}

fn first_segment(from: u32, mad: &mad_proto::wire::Mad) -> Packet {
    let post = Post::new(CLIENT, mad.clone()).carrying(vec![0; 1000]);
    Packet::new(from, CLIENT, post.segment(1))
}

#[test]
fn f36_closing_an_agent_costs_only_what_it_has() {
    assert_flat(|count| {
        let mut node = Node::new(CLIENT);
        let agents = Vec::from_iter((0..count).map(|_| node.agent(None)));
        for &agent in &agents {
            (1..4).for_each(|number| _ = node.post(agent, get(agent, number)));
            let table = agent.request(class::DEVICE_MANAGEMENT, method::GET, 0);
            node.post(agent, Post::new(SERVER, table).waiting(1000, 0));
            let request = node.drain().pop().unwrap();
            node.receive(&first_segment(SERVER, &request.response(0).mad));
        }
        assert_eq!(node.reassembler.remembered(), count);
        let some = &agents[200..300];
        let cost = cost(|| some.iter().for_each(|&agent| node.unregister(agent)));
        assert_eq!(node.outcomes(), [Outcome::Cancelled; 400]);
        assert_eq!(node.reassembler.remembered(), count - 100);
        cost
    });
}

#[test]
fn f36_finding_an_owner_costs_the_same_among_many_owners_and_listeners() {
    assert_flat(|count| {
        let mut node = Node::new(SERVER);
        let gets = claim(class::PERFORMANCE, &[method::GET]);
        let owner_of = |id: u32| Claim {
            attributes: Filter::new(&[id as u16]).unwrap(),
            ..gets
        };
        let listener = Claim {
            role: Role::Listener,
            ..gets
        };
        for id in 0..count {
            node.agent(Some(listener));
            node.agent(Some(owner_of(id)));
        }
        cost(|| {
            for id in count..count + 100 {
                let agent = node.agent(Some(owner_of(id)));
                let mut request = mad(class::PERFORMANCE, method::GET, 1);
                request.header.attribute.set(id as u16);
                assert_eq!(node.engine.local_recipient(&request).unwrap().0, agent.id);
                node.agent(Some(listener));
            }
        })
    });
}

#[test]
fn v19_sends_that_share_a_tid_slow_nothing_down() {
    assert_flat(|count| {
        let mut node = Node::new(CLIENT);
        let profile = Profile {
            receives: true,
            ..Profile::default()
        };
        let agent = node.register(profile).unwrap();
        let mut raw = query(agent, 1).waiting(1000, 0);
        raw.mad = raw.clone().carrying(vec![0; 1000]).segment(1);
        (0..count).for_each(|_| _ = node.post(agent, raw.clone()));
        let first = node.drain().remove(0);
        let cost = cost(|| {
            for number in 0..100 {
                // The first answers the oldest send. The second looks like a request, and fits none.
                let mut answer = ack(&first, 1, 2);
                node.receive(&answer);
                answer.mad.header.method = method::GET_TABLE;
                node.receive(&answer);
                node.post(agent, get(agent, 2 + number));
            }
        });
        assert!(node.done.iter().map(|done| done.serial).eq(0..100));
        cost
    });
}

#[test]
fn v19_responses_to_many_peers_may_share_a_tid() {
    let (mut node, agent) = server();
    let table = mad(class::SA, method::GET_TABLE | method::RESPONSE, 7);
    (100..300)
        .for_each(|to| _ = node.post(agent, Post::new(to, table.clone()).carrying(vec![0; 10])));
    for segment in node.drain().iter().rev() {
        node.receive(&ack(segment, 1, 1));
    }
    assert_eq!(node.outcomes(), [Outcome::Success; 200]);
}

#[test]
fn v18_no_call_works_through_a_whole_backlog() {
    const BACKLOG: u32 = 100_000;
    for is_closing in [false, true] {
        let (mut node, agent) = client();
        let posts =
            Vec::from_iter((0..BACKLOG).map(|n| node.post(agent, query(agent, n).waiting(100, 0))));
        node.drain();
        let engine = &mut node.engine;
        engine.wire.refuses = true;
        let mut costs = vec![cost(|| assert!(engine.modify(posts[0], 0, 0)))];
        let mut has_more = is_closing;
        if is_closing {
            engine.close(agent.handle);
        }
        while has_more || engine.can_pump() {
            let cancel = || has_more = is_closing && engine.cancel_oldest(agent.handle).is_some();
            costs.push(cost(cancel));
            costs.push(cost(|| engine.pump()));
        }
        assert!(std::iter::from_fn(|| engine.next_completion()).count() > BACKLOG as usize - 128);
        assert!(costs.iter().all(|&cost| cost < u64::from(BACKLOG) / 4));
    }
}

#[test]
fn f38_memory_returns_although_some_requests_stay() {
    let (mut node, agent) = client();
    for _ in 0..2 {
        let post = |n| Post::new(n, query(agent, n).mad).waiting(u32::MAX, 0);
        let posts = Vec::from_iter((0..100_000).map(|n| node.post(agent, post(n))));
        let peak = HEAP_BYTES.get();
        for (_, &post) in (0..).zip(&posts).filter(|(n, _)| n % 33_333 != 0) {
            assert!(node.modify(post, 0));
        }
        node.drain();
        while node.engine.shrink(100) {}
        assert!(node.engine.capacity() >= 100);
        assert!(HEAP_BYTES.get() < peak / 50);
        let engine = &node.engine;
        let listed = (0..engine.request_slots()).filter_map(|index| engine.request_at(index));
        assert_eq!(listed.count(), 4);
        posts
            .iter()
            .step_by(33_333)
            .for_each(|&post| assert!(node.modify(post, 0)));
        node.drain();
    }
    node.assert_finished();
}

#[test]
fn f38_memory_returns_although_an_agent_and_a_transfer_stay() {
    let mut node = Node::new(CLIENT);
    let agents = Vec::from_iter((1..=8000).map(|oui| {
        let agent = node.agent(Some(Claim {
            oui,
            ..claim(0x30, &[method::SET])
        }));
        let mut request = mad(0x30, method::SET, 1);
        request.rest[1..4].copy_from_slice(&oui.to_be_bytes()[1..]);
        request.header.tid.set(oui.into());
        node.receive(&first_segment(SERVER, &request));
        agent
    }));
    assert_eq!(node.reassembler.remembered(), 8000);
    let peak = HEAP_BYTES.get();
    agents[..7999]
        .iter()
        .for_each(|&agent| node.unregister(agent));
    assert_eq!(node.reassembler.remembered(), 1);
    assert!(HEAP_BYTES.get() < peak / 10);
}
