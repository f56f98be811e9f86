// SPDX-License-Identifier: GPL-2.0

//! The sender of an RMPP transfer.

use crate::{ack, client, control, query, server, times, CLIENT};
use mad_proto::{
    engine::{Outcome, Profile},
    rmpp::{kind, Control},
    wire::{class, method},
};
use mad_sim::{exchange, mad, pattern, Node, Packet, Post};

/// A client that has sent the first of ten segments.
fn sending(timeout_ms: u32, retries: u32) -> (Node, Packet) {
    let (mut node, agent) = client();
    node.post(
        agent,
        query(agent, 1)
            .waiting(timeout_ms, retries)
            .carrying(pattern(1, 2000)),
    );
    let [first] = node.drain().try_into().unwrap();
    (node, first)
}

/// The segments that an ACK brings out.
fn after_ack(node: &mut Node, first: &Packet, segment: u32, window: u32) -> Vec<u32> {
    node.receive(&ack(first, segment, window));
    node.drain().iter().map(|packet| packet.rmpp().2).collect()
}

fn table_response() -> Post {
    Post::new(CLIENT, mad(class::SA, 0x92, 0x77_0000_0001)).carrying(pattern(2, 2000))
}

#[test]
fn r3_the_window_is_obeyed_and_the_final_ack_completes() {
    let (mut node, first) = sending(0, 0);
    assert_eq!(after_ack(&mut node, &first, 1, 4), [2, 3, 4]);
    assert_eq!(after_ack(&mut node, &first, 3, 4), []);
    assert_eq!(after_ack(&mut node, &first, 4, 99), [5, 6, 7, 8, 9, 10]);
    assert!(node.done.is_empty());
    assert_eq!(after_ack(&mut node, &first, 10, 99), []);
    assert_eq!(node.outcomes(), [Outcome::Success]);
    node.assert_finished();
}

#[test]
fn r3_missing_acks_end_in_a_timeout_after_waits_of_at_most_2_s() {
    for (timeout, wait) in [(0, 2000), (1, 1), (100, 100), (2000, 2000), (9000, 2000)] {
        let (mut node, _) = sending(timeout, 2);
        assert_eq!(times(&node.run_until(60_000)), [wait, 2 * wait]);
        assert_eq!(
            (node.done[0].outcome, node.done[0].at),
            (Outcome::TimedOut, 3 * wait)
        );
    }
}

#[test]
fn r3_expiry_resends_from_the_last_ack_and_progress_refills_the_retries() {
    let (mut node, first) = sending(100, 1);
    assert_eq!(node.run_until(100).len(), 1);
    assert_eq!(after_ack(&mut node, &first, 1, 3), [2, 3]);
    let resent = node
        .run_until(299)
        .into_iter()
        .map(|(_, packet)| packet.rmpp().2);
    assert_eq!(Vec::from_iter(resent), [2, 3]);
    node.run_until(300);
    assert_eq!(node.outcomes(), [Outcome::TimedOut]);
}

#[test]
fn r3_a_window_that_stays_shut_ends_in_a_timeout() {
    let (mut node, first) = sending(100, 2);
    assert_eq!(after_ack(&mut node, &first, 1, 1), []);
    assert_eq!(times(&node.run_until(60_000)), [100, 200]);
    assert_eq!(node.outcomes(), [Outcome::TimedOut]);
}

#[test]
fn a_repeated_ack_brings_the_missing_segment_and_a_probe_once() {
    let (mut node, first) = sending(0, 0);
    after_ack(&mut node, &first, 1, 10);
    assert_eq!(after_ack(&mut node, &first, 4, 10), []);
    assert_eq!(after_ack(&mut node, &first, 4, 10), [5, 4]);
    assert_eq!(after_ack(&mut node, &first, 4, 10), []);
}

#[test]
fn r8_stale_acks_are_ignored() {
    let (mut node, first) = sending(0, 0);
    after_ack(&mut node, &first, 1, 4);
    after_ack(&mut node, &first, 4, 8);
    for (segment, window) in [(1, 4), (3, 10), (6, 7)] {
        assert_eq!(after_ack(&mut node, &first, segment, window), []);
    }
    assert_eq!(
        node.engine.request_at(0).unwrap().transfer.unwrap().acked(),
        4
    );
}

#[test]
fn r8_a_faulty_control_packet_is_aborted_and_ends_the_send() {
    // Version, type, status, segment and window.
    for (fields, code) in [
        ((1, 5, 0, 1, 4), 121),
        ((1, kind::ACK, 0, 1, 0), 122),
        ((1, kind::ACK, 0, 2, 4), 123),
        ((1, kind::ACK, 0, 11, 11), 123),
        ((1, kind::ACK, 1, 1, 4), 124),
        ((1, kind::STOP, 2, 0, 0), 124),
        ((1, kind::ABORT, 117, 0, 0), 124),
        ((1, kind::ABORT, 128, 0, 0), 124),
        ((2, kind::ACK, 0, 1, 4), 125),
    ] {
        let (mut node, first) = sending(0, 0);
        let mut packet = ack(&first, fields.3, fields.4);
        let rmpp = &mut packet.mad.rmpp;
        (rmpp.version, rmpp.kind, rmpp.status) = (fields.0, fields.1, fields.2);
        node.receive(&packet);
        assert_eq!(node.drain()[0].rmpp(), (kind::ABORT, code, 0, 0));
        assert_eq!(node.outcomes(), [Outcome::Aborted(code)]);
        assert!(node.inbox.is_empty());
    }
}

#[test]
fn r8_stop_and_abort_end_the_send_in_silence() {
    for (end, code) in [
        (Control::Stop, 1),
        (Control::Abort(118), 118),
        (Control::Abort(127), 127),
    ] {
        let (mut node, first) = sending(100, 3);
        node.receive(&control(&first, end));
        assert_eq!(node.outcomes(), [Outcome::Aborted(code)]);
        node.assert_finished();
    }
}

#[test]
fn r8_faulty_data_is_aborted_but_spares_the_send() {
    for (segment, flags, status, code) in [(1, 1, 0, 120), (2, 3, 0, 120), (1, 3, 9, 124)] {
        let (mut node, first) = sending(100, 0);
        let mut data = ack(&first, segment, 0);
        (
            data.mad.rmpp.kind,
            data.mad.rmpp.flags,
            data.mad.rmpp.status,
        ) = (kind::DATA, flags, status);
        node.receive(&data);
        assert_eq!(node.drain()[0].rmpp(), (kind::ABORT, code, 0, 0));
        assert!(node.done.is_empty());
    }
}

#[test]
fn r6_a_response_gets_its_acks_with_no_method_registered_and_only_from_its_peer() {
    let (mut node, _) = server();
    let sender = node.agent(None);
    node.post(sender, table_response());
    let first = node.drain().remove(0);
    let mut stranger = ack(&first, 1, 10);
    stranger.source.lid = 9;
    node.receive(&stranger);
    assert!(node.drain().is_empty());
    assert_eq!(after_ack(&mut node, &first, 1, 10).len(), 9);
    after_ack(&mut node, &first, 10, 10);
    assert_eq!(node.outcomes(), [Outcome::Success]);
    assert!(node.inbox.is_empty());
}

#[test]
fn r7_a_delivered_request_turns_around_and_is_not_retried() {
    let (mut node, first) = sending(5000, 3);
    after_ack(&mut node, &first, 1, 10);
    for _ in 0..2 {
        node.receive(&ack(&first, 10, 10));
        let [turn] = node.drain().try_into().unwrap();
        assert_eq!(
            (turn.mad.header.method, turn.rmpp()),
            (method::GET_TABLE, (kind::ACK, 0, 0, 1))
        );
    }
    assert!(node.run_until(60_000).is_empty());
    assert_eq!(
        (node.done[0].outcome, node.done[0].at),
        (Outcome::TimedOut, 5000)
    );
}

#[test]
fn r7_a_turn_around_is_not_answered_by_another() {
    let (mut node, first) = sending(5000, 3);
    after_ack(&mut node, &first, 1, 10);
    after_ack(&mut node, &first, 10, 10);
    assert_eq!(after_ack(&mut node, &first, 0, 1), []);
}

#[test]
fn r7_the_turn_around_sets_the_first_window_of_the_response() {
    let (mut node, agent) = server();
    let response = table_response();
    node.receive(&ack(
        &Packet::new(node.lid, CLIENT, response.segment(1)),
        0,
        4,
    ));
    node.post(agent, response);
    assert_eq!(node.drain().len(), 4);
}

#[test]
fn f15_a_dual_sided_transfer_finishes_with_and_without_the_turn_around() {
    for turns in [true, false] {
        let ((mut client, asker), (mut server, sa)) = (client(), server());
        let passes = |packet: &Packet| turns || packet.rmpp().2 != 0;
        client.post(
            asker,
            query(asker, 1).waiting(100, 0).carrying(pattern(1, 30_000)),
        );
        exchange([&mut client, &mut server], passes);
        let request = server.inbox.remove(0).message;
        assert_eq!(request.payload, pattern(1, 30_000));
        let response = Post::new(CLIENT, request.first.response(0).mad);
        server.post(sa, response.carrying(pattern(2, 50_001)));
        exchange([&mut client, &mut server], passes);
        assert_eq!(client.inbox[0].message.payload, pattern(2, 50_001));
        for node in [&mut client, &mut server] {
            assert_eq!(node.outcomes(), [Outcome::Success]);
            node.assert_finished();
        }
    }
}

#[test]
fn r10_an_agent_without_rmpp_gets_raw_packets_even_unmatched() {
    let mut node = Node::new(CLIENT);
    let agent = node
        .register(Profile {
            receives: true,
            ..Profile::default()
        })
        .unwrap();
    node.post(agent, query(agent, 1).waiting(100, 0));
    let table = Post::new(CLIENT, node.drain()[0].response(0).mad).carrying(vec![0; 400]);
    (1..=2).for_each(|number| node.receive(&Packet::new(2, CLIENT, table.segment(number))));
    assert_eq!(
        Vec::from_iter(node.inbox.iter().map(|d| d.answers)),
        [Some(0), None]
    );
    assert!(node.drain().is_empty());
}
