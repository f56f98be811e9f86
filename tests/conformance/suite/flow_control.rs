// SPDX-License-Identifier: GPL-2.0

//! The limits on outstanding requests (D15) and on unacknowledged RMPP segments (R11).

use crate::rig::*;

const SA_LIMIT: u32 = RECV_DEPTH / 32;

fn query(agent: &Agent, class: u8, low: u32) -> Mad {
    Mad::new(class, method::GET).with_tid(agent.tid(low))
}

/// An SA agent with as many requests outstanding as it may have.
fn saturated(rig: &Rig) -> (Agent, Vec<Buffer>) {
    let agent = Agent::new(rig, Registration::server(class::SA, &[]));
    let send = |low| agent.send(&query(&agent, class::SA, low), Post::REQUEST);
    let requests = (0..SA_LIMIT).map(send).collect();
    assert_eq!(rig.settle(1).len() as u32, SA_LIMIT);
    (agent, requests)
}

/// D15.
fn the_limit_depends_on_the_registered_and_the_sent_class() {
    const MANY: u32 = RECV_DEPTH / 4 + 10;
    let of_class = |class| Registration::server(class, &[]);
    for (wanted, options, class, limit) in [
        (Registration::client(1), 0, class::SA, RECV_DEPTH / 4),
        (of_class(class::CM), 0, class::CM, RECV_DEPTH / 4),
        (of_class(class::SA), 0, class::SA, SA_LIMIT),
        (of_class(class::SM), 0, class::SM, RECV_DEPTH / 4),
        (of_class(class::DIRECTED), 0, class::SM, RECV_DEPTH / 4),
        (of_class(class::PERF), 0, class::SA, MANY),
        (of_class(class::SA), 0, class::PERF, MANY),
        (
            Registration::client(1),
            option::NO_RECV_HANDLER,
            class::CM,
            MANY,
        ),
    ] {
        let rig = Rig::new();
        let agent = Agent::register(&rig, wanted, options).unwrap();
        (0..MANY).for_each(|low| _ = agent.send(&query(&agent, class, low), Post::REQUEST));
        (0..limit).for_each(|low| assert_eq!(rig.sent().mad.tid(), agent.tid(low)));
        rig.await_completions(wanted.qp);
        assert!(
            rig.settle(wanted.qp).is_empty(),
            "over {limit} of class {class}: {wanted:?}"
        );
    }
}

/// D15.
fn each_ended_request_lets_the_next_one_go() {
    let rig = Rig::new();
    let (agent, requests) = saturated(&rig);
    let excess = [100, 101, 102].map(|low| query(&agent, class::SA, low));
    excess
        .iter()
        .for_each(|mad| _ = agent.send(mad, Post::REQUEST));
    rig.assert_quiet(1);

    rig.inject(&query(&agent, class::SA, 0).response());
    assert_eq!(rig.sent().mad, excess[0]);
    agent.cancel(requests[1]).unwrap();
    assert_eq!(rig.sent().mad, excess[1]);
    agent.modify(Some(requests[2]), 1).unwrap();
    assert_eq!(rig.sent().mad, excess[2]);
}

/// D15.
fn a_held_request_is_not_timed_and_can_be_cancelled() {
    let rig = Rig::new();
    let (agent, _) = saturated(&rig);
    let held = agent.send(&query(&agent, class::SA, 100), Post::waiting(10, 0));
    assert!(agent.event_within(GLANCE).is_none());
    agent.cancel(held).unwrap();
    assert_completes(&agent, held, status::WR_FLUSH_ERR);
    assert_eq!(rig.answers_to(&query(&agent, class::SA, 0).response()), []);
}

/// D15.
fn sends_without_a_timeout_are_not_held() {
    let rig = Rig::new();
    let (agent, _) = saturated(&rig);
    agent.send(&query(&agent, class::SA, 100), Post::REQUEST);
    agent.send(&query(&agent, class::SA, 101), Post::ONE_WAY);
    assert_eq!(rig.sent().mad.tid(), agent.tid(101));
}

/// D15.
fn a_retry_queues_behind_held_requests() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::server(class::SA, &[]));
    let send = |low| {
        agent.send(
            &query(&agent, class::SA, low),
            Post {
                retries: 1,
                ..Post::REQUEST
            },
        )
    };
    let requests: Vec<_> = (0..=SA_LIMIT).map(send).collect();
    rig.settle(1);
    agent.modify(Some(requests[0]), 1).unwrap();
    assert_eq!(rig.sent().mad.tid(), agent.tid(SA_LIMIT));
    rig.assert_quiet(1);
    agent.cancel(requests[1]).unwrap();
    assert_eq!(rig.sent().mad.tid(), agent.tid(0));
}

/// K11, D15.
fn a_held_request_that_the_device_refuses_fails() {
    let rig = Rig::new();
    let (agent, requests) = saturated(&rig);
    let held = agent.send(&query(&agent, class::SA, 100), Post::REQUEST);
    rig.set(Reg::FailPost, 1_u32);
    agent.cancel(requests[0]).unwrap();
    let mut ends = [(); 2]
        .map(|()| agent.completed())
        .map(|it| (it.id, it.status));
    ends.sort_unstable();
    assert_eq!(
        ends,
        [
            (requests[0].id, status::WR_FLUSH_ERR),
            (held.id, status::LOC_QP_OP_ERR)
        ]
    );
}

/// K9, D15.
fn a_chain_goes_on_past_a_held_request() {
    let rig = Rig::new();
    let (agent, _) = saturated(&rig);
    let held = agent
        .create(&query(&agent, class::SA, 100), Post::REQUEST)
        .unwrap();
    let behind = agent.create(&get(1), Post::ONE_WAY).unwrap();
    agent.post(&[held, behind], Context::Process).unwrap();
    assert_eq!(rig.settle(1).len(), usize::from(rust_core()));
    if !rust_core() {
        agent.reclaim(behind);
    }
}

/// D15.
fn a_live_node_does_not_wait_behind_a_dead_one() {
    const DEAD: u16 = 0x999;
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, Registration::server(class::SA, &[]));
    let query = |tid| Mad::new(class::SA, method::GET).with_tid(tid);
    (0..2000).for_each(|tid| umad.send(id.to(DEAD, 1).waiting(NEVER_MS, 0), &query(tid)));
    assert_eq!(rig.settle(1).len() as u32, SA_LIMIT);
    umad.send(id.to(PEER, 1).waiting(NEVER_MS, 0), &query(2000));
    assert_eq!(rig.settle(1).len(), usize::from(rust_core()));
}

/// D15. Together the dead nodes could have four times as many requests as the QP's ceiling.
fn many_dead_nodes_yield_to_a_live_one() {
    if !rust_core() {
        return;
    }
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, Registration::server(class::SA, &[]));
    let send = |to, tid: u16| {
        let query = Mad::new(class::SA, method::GET).with_tid(tid.into());
        umad.send(id.to(to, 1).waiting(NEVER_MS, 0), &query);
    };
    (0..2000).for_each(|tid| send(0x900 + tid % 64, tid));
    send(PEER, 2000);
    let sent = Vec::from_iter((0..=64 * SA_LIMIT).map(|_| rig.sent().mad.tid() as u32));
    assert!(sent.contains(&2000));
    rig.assert_quiet(1);
}

/// R11. The C core overruns the receiver.
fn f35_messages_that_are_sent_at_once_all_arrive() {
    if !rust_core() {
        return;
    }
    for (count, len) in [(100, 64 << 10), (1000, 4 << 10)] {
        let [near, far] = Rig::pair(0, 0);
        let (server, _) = open_with(
            &far,
            Registration::server(class::SA, &[method::SET]).with_rmpp(),
        );
        let (client, id) = open_with(&near, Registration::client(1).with_rmpp());
        let message = Mad::new(class::SA, method::SET).with_rmpp_data(len);
        (0..count).for_each(|tid| client.send(id.to(far.lid(), 1), &message.clone().with_tid(tid)));
        (0..count).for_each(|_| assert_eq!(server.receive().mad.data(), message.data()));
        assert_eq!([&near, &far].map(|port| port.get(Reg::NoBuffer)), [0; 2]);
    }
}

cases![
    a_live_node_does_not_wait_behind_a_dead_one,
    many_dead_nodes_yield_to_a_live_one,
    f35_messages_that_are_sent_at_once_all_arrive,
    the_limit_depends_on_the_registered_and_the_sent_class,
    each_ended_request_lets_the_next_one_go,
    a_held_request_is_not_timed_and_can_be_cancelled,
    sends_without_a_timeout_are_not_held,
    a_retry_queues_behind_held_requests,
    a_held_request_that_the_device_refuses_fails,
    a_chain_goes_on_past_a_held_request,
];
