// SPDX-License-Identifier: GPL-2.0

//! One request: its timeout, its retries, its response and its end.

use crate::{client, query, times, SERVER};
use mad_proto::{
    address::{Destination, Gids, Source},
    engine::{Outcome, Phase, PostError},
    stats::Reason,
    wire::{class, method},
};
use mad_sim::{Post, DENIED_PKEY};

const FAILED: Outcome = Outcome::Failed {
    status: 2,
    vendor: 7,
};

#[test]
fn k11_a_send_without_timeout_ends_as_the_device_says() {
    let (mut node, agent) = client();
    for outcome in [Outcome::Success, FAILED] {
        node.post(agent, query(agent, 1));
        node.complete(1, outcome);
    }
    assert_eq!(node.outcomes(), [Outcome::Success, FAILED]);
    node.take_sent();
    node.assert_finished();
}

#[test]
fn k12_each_attempt_is_timed_from_its_send_completion() {
    let (mut node, agent) = client();
    node.post(agent, query(agent, 1).waiting(100, 2));
    node.now = 30;
    assert_eq!(times(&node.run_until(1000)), [30, 130, 230]);
    let done = node.done[0];
    assert_eq!(
        (done.outcome, done.retries, done.at),
        (Outcome::TimedOut, 2, 330)
    );
    node.assert_finished();
}

#[test]
fn k11_a_device_error_counts_as_a_lost_request() {
    let (mut node, agent) = client();
    node.post(agent, query(agent, 1).waiting(100, 1));
    node.complete(1, FAILED);
    node.take_sent();
    let log = node.run_until(150);
    assert_eq!(times(&log), [100]);
    node.receive(&log[0].1.response(0));
    assert_eq!(
        (node.done[0].outcome, node.done[0].retries),
        (Outcome::Success, 1)
    );
}

#[test]
fn k10_an_early_response_is_delivered_once_and_the_completion_waits_for_the_device() {
    let (mut node, agent) = client();
    node.post(agent, query(agent, 1).waiting(100, 0));
    let response = node.take_sent()[0].response(0);
    node.receive(&response);
    node.receive(&response);
    assert_eq!((node.inbox.len(), node.inbox[0].answers), (1, Some(0)));
    assert_eq!(node.drops(Reason::Unmatched), 1);
    assert!(node.done.is_empty());
    node.complete(1, FAILED);
    assert_eq!(node.outcomes(), [Outcome::Success]);
}

#[test]
fn k13_modify_restarts_the_wait_and_applies_to_retries() {
    let (mut node, agent) = client();
    let post = node.post(agent, query(agent, 1).waiting(100, 1));
    node.run_until(60);
    assert!(node.modify(post, 500));
    assert_eq!(node.engine.request_at(0).unwrap().deadline, Some(560));
    assert_eq!(times(&node.run_until(5000)), [560]);
    assert_eq!(node.done[0].at, 1060);
    assert!(!node.modify(post, 500));
}

#[test]
fn k13_cancel_works_once_and_waits_for_the_device() {
    let (mut node, agent) = client();
    let post = node.post(agent, query(agent, 1).waiting(100, 3));
    assert!(node.modify(post, 0));
    assert!(!node.modify(post, 0) && !node.modify(post, 10));
    assert_eq!(node.engine.request_at(0).unwrap().phase, Phase::Ending);
    let request = node.drain().remove(0);
    node.receive(&request.response(0));
    assert!(node.inbox.is_empty());
    assert_eq!(node.outcomes(), [Outcome::Cancelled]);

    // The next post takes the same slot.
    node.post(agent, query(agent, 2).waiting(100, 3));
    assert!(!node.modify(post, 0));
}

#[test]
fn k12_the_longest_timeout_does_not_wrap() {
    let (mut node, agent) = client();
    node.now = 1 << 36;
    node.post(agent, query(agent, 1).waiting(u32::MAX, 0));
    node.run_until(1 << 37);
    assert_eq!(node.done[0].at, (1 << 36) + u64::from(u32::MAX));
}

#[test]
fn k9_a_refused_post_has_no_completion() {
    let (mut node, agent) = client();
    node.engine.wire.refuses = true;
    let plain = query(agent, 1).waiting(100, 1).with_policy(true, true, 0);
    for post in [plain.clone(), plain.carrying(vec![1; 500])] {
        assert_eq!(node.try_post(agent, post), Err(PostError::Wire(())));
    }
    node.assert_finished();
    assert!(node.done.is_empty());
}

#[test]
fn k11_a_refused_retry_ends_the_request() {
    let (mut node, agent) = client();
    node.post(agent, query(agent, 1).waiting(100, 3));
    node.drain();
    node.engine.wire.refuses = true;
    node.run_until(100);
    assert_eq!(node.outcomes(), [Outcome::Refused]);
}

#[test]
fn k18_unregister_cancels_every_send_and_spares_other_agents() {
    let (mut node, agent) = client();
    let other = node.agent(None);
    node.post(other, query(other, 0).waiting(100, 0));
    for number in 0..1000 {
        node.post(agent, query(agent, number).waiting(100, 3));
    }
    node.unregister(agent);
    assert_eq!(
        node.try_post(agent, query(agent, 0)),
        Err(PostError::Closed)
    );
    let sent = node.drain();
    assert_eq!(node.outcomes(), [Outcome::Cancelled; 1000]);
    sent.iter()
        .for_each(|request| node.receive(&request.response(0)));
    assert_eq!((node.inbox.len(), node.inbox[0].answers), (1, Some(0)));
    assert!(node.engine.agent_at(0).is_none());
    node.assert_finished();
}

#[test]
fn k24_a_response_needs_the_tid_and_class_but_may_come_from_anywhere() {
    let (mut node, agent) = client();
    node.post(agent, query(agent, 1).waiting(100, 0));
    let good = node.drain()[0].response(0);
    let mut bad = [(); 5].map(|()| good.clone());
    bad[0].mad.header.tid += 1;
    bad[1].mad.header.set_agent_id(9);
    bad[2].mad.header.class = class::PERFORMANCE;
    bad[3].source.path_bits = 1;
    bad[4].source.gids = Some(Gids {
        local: [1; 16],
        remote: [2; 16],
    });
    node.engine.wire.lmc = 1;
    bad.iter().for_each(|packet| node.receive(packet));
    assert_eq!(node.drops(Reason::Unmatched), 5);

    let mut elsewhere = good;
    (elsewhere.source.lid, elsewhere.source.path_bits) = (77, 2);
    node.receive(&elsewhere);
    assert_eq!(node.outcomes(), [Outcome::Success]);
}

#[test]
fn k24_with_a_grh_the_response_must_come_to_our_gid() {
    let gids = |local, remote| Gids {
        local: [local; 16],
        remote: [remote; 16],
    };
    let answers = |gids| {
        Destination::Global(Gids {
            local: [1; 16],
            remote: [2; 16],
        })
        .is_answered_by(
            &Source {
                gids,
                ..Source::default()
            },
            || 0,
        )
    };
    assert!(answers(Some(gids(1, 9))));
    assert!(!answers(Some(gids(9, 2))) && !answers(None));
}

#[test]
fn k24_a_directed_response_needs_no_address() {
    let (mut node, agent) = client();
    let smp = agent.request(class::SM_DIRECTED, method::GET, 1);
    node.post(agent, Post::new(SERVER, smp).waiting(100, 0));
    let mut response = node.drain()[0].response(0x8000);
    (response.source.path_bits, node.engine.wire.lmc) = (0x7f, 7);
    node.receive(&response);
    assert_eq!(node.outcomes(), [Outcome::Success]);
}

#[test]
fn f20_a_denied_response_leaves_the_request_waiting() {
    let (mut node, agent) = client();
    node.post(agent, query(agent, 1).waiting(100, 0));
    let mut response = node.drain()[0].response(0);
    response.source.pkey_index = DENIED_PKEY;
    node.receive(&response);
    node.run_until(100);
    assert_eq!(node.drops(Reason::Security), 1);
    assert_eq!(node.outcomes(), [Outcome::TimedOut]);
}
