// SPDX-License-Identifier: GPL-2.0

//! Which agents get a request.

use crate::{registration::gets, CLIENT, SERVER};
use mad_proto::{
    engine::LISTENER_BATCH,
    registration::{Claim, Role},
    stats::Reason,
    wire::{class, method, Mad},
};
use mad_sim::{claim, mad, pattern, Agent, Node, Packet, Post, DENIED_PKEY};

fn get(attribute: u16) -> Mad {
    let mut get = mad(class::SA, method::GET, 1);
    get.header.attribute.set(attribute);
    get
}

/// The ids of the agents that get `mad`, its owner first.
fn recipients(node: &mut Node, mad: Mad) -> Vec<u32> {
    node.receive(&Packet::new(CLIENT, SERVER, mad));
    node.inbox
        .pop()
        .map_or(Vec::new(), |delivery| delivery.agents)
}

#[test]
fn k20_a_request_goes_by_class_version_oui_and_method() {
    let mut node = Node::new(SERVER);
    node.agent(Some(Claim {
        oui: 0x1405,
        ..claim(0x30, &[1, 127])
    }));
    for (class, version, oui, method, taken) in [
        (0x30, 1, 5, 1, true),
        (0x30, 1, 5, 127, true),
        (0x31, 1, 5, 1, false),
        (0x30, 2, 5, 1, false),
        (0x30, 1, 6, 1, false),
        (0x30, 1, 5, 2, false),
        (0x30, 1, 5, 0x81, false),
    ] {
        let mut request = mad(class, method, 0);
        (
            request.header.class_version,
            request.rest[2],
            request.rest[3],
        ) = (version, 0x14, oui);
        assert_eq!(recipients(&mut node, request).len(), taken.into());
    }
}

#[test]
fn an_attribute_owner_goes_before_the_method_owner_whichever_came_first() {
    let claims = [gets(Role::Owner, &[]), gets(Role::Override, &[0x31])];
    for first in [0, 1] {
        let mut node = Node::new(SERVER);
        let agents = [first, 1 - first].map(|index| node.agent(Some(claims[index])));
        let (whole, special) = (agents[first], agents[1 - first]);
        assert_eq!(recipients(&mut node, get(0x31)), [special.id]);
        assert_eq!(recipients(&mut node, get(0x35)), [whole.id]);
        node.unregister(special);
        assert_eq!(recipients(&mut node, get(0x31)), [whole.id]);
    }
}

#[test]
fn listeners_get_copies_of_what_passes_their_filters() {
    let mut node = Node::new(SERVER);
    let all = node.agent(Some(gets(Role::Listener, &[])));
    let some = node.agent(Some(gets(Role::Listener, &[2])));
    assert_eq!(recipients(&mut node, get(2)), [all.id, some.id]);
    let owner = node.agent(Some(gets(Role::Owner, &[])));
    assert_eq!(recipients(&mut node, get(3)), [owner.id, all.id]);
    node.unregister(all);
    assert_eq!(recipients(&mut node, get(2)), [owner.id, some.id]);
}

#[test]
fn v18_listeners_are_visited_a_few_at_a_time_and_may_leave_meanwhile() {
    let mut node = Node::new(SERVER);
    let listen = |_| node.agent(Some(gets(Role::Listener, &[])));
    let listeners: Vec<_> = (0..3 * LISTENER_BATCH).map(listen).collect();
    let mad = get(2);
    let visit = |node: &mut Node| {
        let mut ids = Vec::new();
        let has_more = node.engine.visit_listeners(&mad, 0, |id| {
            ids.push(id.0);
            true
        });
        (ids, has_more)
    };
    let ids = |agents: &[Agent]| Vec::from_iter(agents.iter().map(|agent| agent.id));
    assert!(node.engine.find_listeners(&mad));
    let (first, rest) = listeners.split_at(LISTENER_BATCH);
    assert_eq!(visit(&mut node), (ids(first), true));

    // The oldest leaves, and so do the two whose turn is next.
    for leaver in [first[0], rest[0], rest[1]] {
        node.unregister(leaver);
    }
    let (second, last) = rest[2..].split_at(LISTENER_BATCH);
    assert_eq!(visit(&mut node), (ids(second), true));
    last.iter().for_each(|&leaver| node.unregister(leaver));
    assert_eq!(visit(&mut node), (vec![], false));
}

#[test]
fn a_message_is_reassembled_for_a_listener_alone() {
    let mut node = Node::new(SERVER);
    let listener = node.agent(Some(gets(Role::Listener, &[])));
    let post = Post::new(SERVER, get(2)).carrying(pattern(1, 300));
    assert_eq!(recipients(&mut node, post.segment(1)), []);
    assert_eq!(recipients(&mut node, post.segment(2)), [listener.id]);
    assert_eq!(node.drain().len(), 2);
}

#[test]
fn f20_a_denied_partition_reaches_nobody_and_leaves_no_state() {
    for role in [Role::Owner, Role::Listener] {
        let mut node = Node::new(SERVER);
        node.agent(Some(gets(role, &[])));
        let first = Post::new(SERVER, get(2)).carrying(vec![0; 300]).segment(1);
        for tid in 0..10_000 {
            let mut packet = Packet::new(CLIENT, SERVER, first.clone());
            packet.mad.header.tid.set(tid);
            packet.source.pkey_index = DENIED_PKEY;
            node.receive(&packet);
        }
        assert_eq!(
            node.drops(Reason::Security) + node.drops(Reason::NoAgent),
            10_000
        );
        assert_eq!((node.inbox.len(), node.reassembler.remembered()), (0, 0));
    }
}

#[test]
fn s5_a_local_response_needs_no_request() {
    let mut node = Node::new(SERVER);
    let agent = node.agent(None);
    let response = agent.request(class::SM_DIRECTED, method::GET_RESPONSE, 1);
    assert_eq!(
        node.engine.local_recipient(&response).map(|id| id.0),
        Some(agent.id)
    );
    node.unregister(agent);
    assert!(node.engine.local_recipient(&response).is_none());
}

#[test]
fn d5_d8_what_nobody_serves_is_refused_and_what_is_malformed_is_not() {
    let mut node = Node::new(SERVER);
    let mut malformed = get(2);
    malformed.header.base_version = 9;
    for mad in [malformed, get(2)] {
        node.receive(&Packet::new(CLIENT, SERVER, mad));
    }
    let replies = node.own_replies.iter();
    let replies = Vec::from_iter(replies.map(|it| (it.header.method, it.header.status.get())));
    assert_eq!(replies, [(method::GET_RESPONSE, 0x000c)]);
    assert_eq!(
        [Reason::BadVersion, Reason::NoAgent].map(|it| node.drops(it)),
        [1, 1]
    );
}
