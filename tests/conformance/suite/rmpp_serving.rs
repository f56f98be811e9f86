// SPDX-License-Identifier: GPL-2.0

//! RMPP as an SA uses it, and whole transfers between two ports.

use crate::rig::*;

/// A TID that no agent on this host has.
const PEER_TID: u64 = 0x00ab_cdef_0000_0001;

fn sa(methods: &[u8]) -> Registration {
    Registration::server(class::SA, methods).with_rmpp()
}

fn table(count: usize) -> Mad {
    let mad = Mad::new(class::SA, method::GET_TABLE)
        .response()
        .with_tid(PEER_TID);
    mad.with_rmpp_data(count * SEGMENT)
}

/// R6.
fn acks_reach_a_response_whatever_methods_are_registered() {
    for methods in [&[method::GET_TABLE][..], &[method::GET], &[]] {
        let rig = Rig::new();
        let agent = Agent::new(&rig, sa(methods));
        let buffer = agent.send(&table(2), Post::waiting(0, 100));
        let first = rig.sent().mad;
        rig.inject(&first.ack(1, 2));
        if rust_core() || methods == [method::GET_TABLE] {
            assert_eq!(rig.sent().mad, table(2).segments()[1]);
            rig.inject(&first.ack(2, 2));
            assert_completes(&agent, buffer, status::SUCCESS);
        }
        rig.assert_quiet(1);
        assert_idle(&agent);
    }
}

/// R6.
fn acks_pass_by_another_agent_that_owns_their_method() {
    let rig = Rig::new();
    let sender = Agent::new(&rig, sa(&[method::GET]));
    let owner = Agent::new(&rig, Registration::server(class::SA, &[method::GET_TABLE]));
    let buffer = sender.send(&table(1), Post::waiting(0, 100));
    let ack = rig.sent().mad.ack(1, 1);
    rig.inject(&ack);
    if rust_core() {
        assert_completes(&sender, buffer, status::SUCCESS);
        assert_idle(&owner);
    } else {
        assert_eq!(owner.received().mads, [ack]);
    }
}

/// K24.
fn only_the_receivers_acks_count() {
    for dgid in [None, Some(PEER_GID)] {
        let rig = Rig::new();
        let agent = Agent::new(&rig, sa(&[method::GET_TABLE]));
        let buffer = agent.send(
            &table(1),
            Post {
                dgid,
                ..Post::waiting(0, 100)
            },
        );
        let ack = rig.sent().mad.ack(1, 1);
        let (meta, from) = (Meta::from_peer(&ack), |gid| {
            dgid.map(|_| grh(gid, rig.gid(0)))
        });
        let slid = if dgid.is_some() { meta.slid } else { 5 };
        rig.inject_routed(Meta { slid, ..meta }, from(OTHER_GID), &ack);
        rig.settle(1);
        assert_idle(&agent);
        rig.inject_routed(meta, from(PEER_GID), &ack);
        assert_completes(&agent, buffer, status::SUCCESS);
    }
}

/// R3, U11.
fn an_sa_hears_of_a_table_that_was_not_acknowledged() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, sa(&[method::GET_TABLE]));
    umad.send(id.to(PEER, 1), &table(3));
    rig.inject(&rig.sent().mad.ack(1, 3));
    let Record { header, mad } = umad.receive();
    assert_eq!(
        (header.status, mad.tid()),
        (libc::ETIMEDOUT as u32, PEER_TID)
    );
}

/// R3, R7.
fn a_response_starts_with_the_window_that_the_requester_granted() {
    let rig = Rig::new();
    let (umad, _) = open_with(&rig, sa(&[method::GET_MULTI]));
    let request = Mad::new(class::SA, method::GET_MULTI)
        .with_tid(PEER_TID)
        .with_rmpp_data(10);
    let [ack] = &rig.answers_to(&request.segments()[0])[..] else {
        panic!("not one ACK")
    };
    assert_eq!(rig.answers_to(&ack.ack(0, 3)), []);

    let response = request.response().with_rmpp_data(5 * SEGMENT);
    umad.send(umad.receive().header.waiting(0, 100), &response);
    response.segments()[..3]
        .iter()
        .for_each(|segment| assert_eq!(&rig.sent().mad, segment));
    rig.await_completions(1);
    rig.assert_quiet(1);
}

/// Sends a request of `asked` bytes from `a`, and a response of `answered` bytes back from `b`.
fn exchange(a: &Rig, b: &Rig, asked: usize, answered: usize) {
    let (client, id) = open_with(a, Registration::client(1).with_rmpp());
    let (server, _) = open_with(b, sa(&[method::GET_MULTI]));
    let request = Mad::new(class::SA, method::GET_MULTI).with_rmpp_data(asked);
    client.send(id.to(b.lid(), 1).waiting(NEVER_MS, 10), &request);

    let Record { header, mad } = server.receive();
    assert!(mad.data() == request.data(), "the request is damaged");
    let response = mad.response().with_rmpp_data(answered);
    server.send(header.waiting(0, 10), &response);
    assert!(
        client.receive().mad.data() == response.data(),
        "the response is damaged"
    );
}

/// R2, R5, R7, U10.
fn a_dual_sided_transfer_carries_a_mebibyte() {
    let [a, b] = Rig::pair(0, 0);
    exchange(&a, &b, 30_001, 1 << 20);
}

/// R3, R5.
fn a_transfer_survives_lost_and_doubled_packets() {
    let [a, b] = Rig::pair(0, 0);
    b.set(Reg::DropEvery, 20_u32);
    b.set(Reg::DoubleEvery, 19_u32);
    // The C core waits two seconds for each loss.
    exchange(
        &a,
        &b,
        100,
        if rust_core() { 1 << 20 } else { 25 * SEGMENT },
    );
}

/// R4, D13.
fn many_transfers_share_one_port() {
    let [a, b] = Rig::pair(0, 0);
    let (client, id) = open_with(&a, Registration::client(1).with_rmpp());
    let (server, _) = open_with(&b, sa(&[method::SET]));
    let message = |tid| {
        Mad::new(class::SA, method::SET)
            .with_tid(tid)
            .with_rmpp_data(9000 + tid as usize)
    };
    (0..10).for_each(|tid| client.send(id.to(b.lid(), 1).waiting(0, 10), &message(tid)));
    let mut tids = [(); 10].map(|()| {
        let mad = server.receive().mad;
        assert!(
            mad.data() == message(mad.tid() & 0xff).data(),
            "a message is damaged"
        );
        mad.tid() & 0xff
    });
    tids.sort_unstable();
    assert!(tids.into_iter().eq(0..10));
}

/// K18.
fn agents_can_go_in_the_middle_of_transfers() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, sa(&[method::GET_TABLE]));
    let sending = agent.send(&table(3), Post::waiting(0, 100));
    let arriving = table(2)
        .with_method(method::GET_TABLE)
        .with_tid(5)
        .segments();
    rig.answers_to(&arriving[0]);
    agent.unregister();
    assert_completes(&agent, sending, status::WR_FLUSH_ERR);

    let heir = Agent::new(&rig, sa(&[method::GET_TABLE]));
    assert_eq!(rig.answers_to(&arriving[1]), []);
    assert_idle(&heir);
}

cases![
    acks_reach_a_response_whatever_methods_are_registered,
    acks_pass_by_another_agent_that_owns_their_method,
    only_the_receivers_acks_count,
    an_sa_hears_of_a_table_that_was_not_acknowledged,
    a_response_starts_with_the_window_that_the_requester_granted,
    a_dual_sided_transfer_carries_a_mebibyte,
    a_transfer_survives_lost_and_doubled_packets,
    many_transfers_share_one_port,
    agents_can_go_in_the_middle_of_transfers,
];
