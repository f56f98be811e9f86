// SPDX-License-Identifier: GPL-2.0

//! The receiver of an RMPP transfer.

use crate::{client, query, server, CLIENT, SERVER};
use mad_proto::{
    address::Gids,
    engine::Outcome,
    rmpp::{kind, Usage, MAX_PAYLOAD},
    stats::Reason,
    wire::{class, method},
};
use mad_sim::{claim, mad, pattern, Node, Packet, Post, FOOTPRINT, HOST_MEMORY};

const STOP: (u8, u8, u32, u32) = (kind::STOP, 1, 0, 0);

fn request(tid: u64, segments: usize) -> Post {
    Post::new(SERVER, mad(class::SA, method::GET_TABLE, tid)).carrying(pattern(tid, segments * 200))
}

fn segment(from: u32, post: &Post, number: u32) -> Packet {
    Packet::new(from, post.to, post.segment(number))
}

/// Gives `node` these segments, and returns the segment and window of each ACK.
fn feed(node: &mut Node, post: &Post, numbers: impl IntoIterator<Item = u32>) -> Vec<(u32, u32)> {
    numbers
        .into_iter()
        .for_each(|number| node.receive(&segment(9, post, number)));
    let replies = node.drain().into_iter().map(|packet| packet.rmpp());
    replies
        .inspect(|reply| assert_eq!(reply.0, kind::ACK))
        .map(|reply| (reply.2, reply.3))
        .collect()
}

/// A client that waits 100 ms for a table, and that table.
fn asking(segments: usize) -> (Node, Post) {
    let (mut node, agent) = client();
    node.post(agent, query(agent, 1).waiting(100, 0));
    let table = Post::new(CLIENT, node.drain()[0].response(0).mad);
    (node, table.carrying(pattern(1, segments * 200)))
}

#[test]
fn r5_the_first_segment_each_window_and_the_last_are_acknowledged() {
    let (mut node, post) = (server().0, request(1, 140));
    assert_eq!(
        feed(&mut node, &post, 1..=140),
        [(1, 65), (65, 129), (129, 193), (140, 193)]
    );
    assert_eq!(Some(&node.inbox[0].message.payload), post.payload.as_ref());
}

#[test]
fn r5_duplicates_and_strays_are_dropped_for_their_reasons() {
    let (mut node, post) = (server().0, request(1, 140));
    assert_eq!(feed(&mut node, &post, [2, 1, 2, 2, 66]), [(1, 65)]);
    assert_eq!(feed(&mut node, &post, [1]), [(2, 65)]);
    let reasons = [
        Reason::RmppUnknown,
        Reason::RmppDuplicate,
        Reason::RmppWindow,
    ];
    assert_eq!(reasons.map(|reason| node.drops(reason)), [1, 2, 1]);
}

#[test]
fn each_gap_is_reported_once_by_a_repeated_ack() {
    let (mut node, post) = (server().0, request(1, 9));
    assert_eq!(
        feed(&mut node, &post, [1, 2, 4, 5, 7, 8]),
        [(1, 65), (2, 65), (2, 65)]
    );
    assert_eq!(feed(&mut node, &post, [3]), [(5, 65), (5, 65)]);
    assert_eq!(feed(&mut node, &post, [6, 9]), [(9, 65)]);
}

#[test]
fn r6_a_finished_transfer_absorbs_duplicates_for_10_s() {
    let (mut node, post) = (server().0, request(1, 1));
    for (now, delivered) in [(0, 1), (9999, 1), (10_000, 2)] {
        node.run_until(now);
        assert_eq!(feed(&mut node, &post, [1]), [(1, 1)]);
        assert_eq!(node.inbox.len(), delivered);
    }
}

#[test]
fn r9_the_length_comes_from_the_last_segment() {
    for (length, payload) in [(21, 201), (220, 400), (221, 400), (u32::MAX, 400), (0, 180)] {
        let (mut node, post) = (server().0, request(1, 2));
        let mut last = segment(9, &post, 2);
        last.mad.rmpp.length_or_window.set(length);
        feed(&mut node, &post, [1]);
        node.receive(&last);
        assert_eq!(node.inbox[0].message.payload.len(), payload);
    }
}

#[test]
fn r4_transfers_with_one_tid_are_kept_apart_by_lid_qp_and_gid() {
    let mut node = server().0;
    let sources = [
        (8, 1, None),
        (9, 1, None),
        (9, 2, None),
        (0, 1, Some(1)),
        (0, 1, Some(2)),
    ];
    for number in 1..=3 {
        for (seed, (lid, qp, gid)) in (0..).zip(sources) {
            let mut packet = segment(lid, &request(1, 3).carrying(pattern(seed, 600)), number);
            packet.source.qp = qp;
            packet.source.gids = gid.map(|gid| Gids {
                local: [7; 16],
                remote: [gid; 16],
            });
            node.receive(&packet);
        }
    }
    let payloads = Vec::from_iter(node.inbox.into_iter().map(|d| d.message.payload));
    assert_eq!(
        payloads,
        Vec::from_iter((0..5).map(|seed| pattern(seed, 600)))
    );
}

#[test]
fn f11_the_last_segment_at_the_total_timeout_has_one_outcome() {
    for (now, timer_first, arrives) in [
        (39_999, true, true),
        (40_000, false, true),
        (40_000, true, false),
        (40_001, true, false),
    ] {
        let (mut node, post) = (server().0, request(1, 2));
        feed(&mut node, &post, [1]);
        node.now = now;
        if timer_first {
            node.expire();
        }
        node.receive(&segment(9, &post, 2));
        let [(_, reply)] = node.run_until(100_000).try_into().unwrap();
        let expected = if arrives {
            (kind::ACK, 0, 2, 65)
        } else {
            (kind::ABORT, 118, 0, 0)
        };
        assert_eq!((reply.rmpp(), node.inbox.len()), (expected, arrives.into()));
        node.assert_finished();
    }
}

#[test]
fn f12_a_table_after_the_timeout_leaves_no_state() {
    for early in [0, 2] {
        let (mut node, table) = asking(5);
        feed(&mut node, &table, 1..=early);
        node.run_until(100);
        assert_eq!(feed(&mut node, &table, early + 1..=5), []);
        assert_eq!((node.reassembler.remembered(), node.inbox.len()), (0, 0));
        assert_eq!(node.outcomes(), [Outcome::TimedOut]);
    }
}

#[test]
fn a_table_that_makes_progress_may_outlast_the_timeout() {
    let (mut node, table) = asking(200);
    for number in 1..=200 {
        node.run_until(u64::from(number) * 5);
        feed(&mut node, &table, [number]);
    }
    assert_eq!(node.outcomes(), [Outcome::Success]);
    assert_eq!(feed(&mut node, &table, [200, 1]), [(200, 257); 2]);
}

#[test]
fn f13_segments_shuffled_and_doubled_in_the_largest_window_give_the_same_bytes() {
    let mut random = fastrand::Rng::with_seed(13);
    let mut node = Node::with_depths(SERVER, 128, 8192);
    node.agent(Some(claim(class::SA, &[method::GET_TABLE])));
    let post = request(1, 1 + 3 * 1024);
    feed(&mut node, &post, [1]);
    for start in [2, 1026, 2050] {
        let mut numbers = Vec::from_iter(start..start + 1024).repeat(2);
        random.shuffle(&mut numbers);
        feed(&mut node, &post, numbers);
    }
    let [delivery] = &node.inbox[..] else {
        panic!("{} messages", node.inbox.len())
    };
    assert!(Some(&delivery.message.payload) == post.payload.as_ref());
}

#[test]
fn f10_unregister_forgets_a_half_done_transfer() {
    let (mut node, agent) = server();
    feed(&mut node, &request(1, 5), [1, 2, 4]);
    node.unregister(agent);
    assert_eq!(
        (node.reassembler.remembered(), node.next_deadline()),
        (0, None)
    );
}

#[test]
fn a_failed_allocation_stops_the_transfer_and_leaves_nothing() {
    // Two allocations make the arenas, and a third holds early segments.
    for allowed in 0..3 {
        let (mut node, post) = (server().0, request(1, 3));
        node.heap.left.set(Some(allowed));
        [1, 3]
            .iter()
            .for_each(|&number| node.receive(&segment(9, &post, number)));
        assert_eq!(node.drain().last().unwrap().rmpp(), STOP);
        assert_eq!(
            (node.drops(Reason::NoMemory), node.reassembler.remembered()),
            (1, 0)
        );
        node.heap.left.set(None);
        feed(&mut node, &post, [1, 3, 2]);
        assert_eq!(node.inbox.len(), 1);
    }
}

/// Starts `count` transfers from `peers` ports in turn, and gives the number that were stopped.
fn start_many(node: &mut Node, count: usize, peers: usize) -> usize {
    let mut first = segment(0, &request(0, 2), 1);
    let stopped = (0..count).filter(|&tid| {
        first.mad.header.tid.set(tid as u64);
        first.source.lid = 100 + (tid % peers) as u32;
        node.receive(&first);
        node.take_sent().iter().any(|reply| reply.rmpp() == STOP)
    });
    stopped.count()
}

#[test]
fn transfers_that_never_finish_keep_nobody_out() {
    for peers in [1, 1000] {
        let (mut node, limit, post) = (server().0, Usage::QP.transfers, request(1, 3));
        assert_eq!(start_many(&mut node, 10 * limit, peers), 9 * limit);
        for number in 1..=3 {
            node.receive(&segment(9, &post, number));
        }
        assert_eq!(node.inbox.len(), 1);
        node.drain();
        assert_eq!(node.run_until(40_000).len(), limit - 1);
        assert_eq!(start_many(&mut node, limit, 1), 0);
    }
}

/// Sends the segments of `post` up to `last`, and tells whether it has been stopped.
fn is_stopped(node: &mut Node, from: u32, post: &Post, last: u32) -> bool {
    (1..=last).for_each(|number| node.receive(&segment(from, post, number)));
    let is_own = |reply: &Packet| reply.mad.header.tid == post.mad.header.tid;
    (node.drain().iter()).any(|reply| is_own(reply) && reply.rmpp() == STOP)
}

#[test]
fn stalled_transfers_give_their_memory_to_one_that_grows() {
    const MEMORY: usize = 4000 * FOOTPRINT;
    HOST_MEMORY.set(MEMORY);
    let mut node = server().0;
    for peer in 100..200 {
        assert!(!is_stopped(&mut node, peer, &request(peer.into(), 30), 29));
    }
    assert!((MEMORY / 2 - 50 * FOOTPRINT..MEMORY * 6 / 10).contains(&HOST_MEMORY.get()));
    node.run_until(1000);
    assert!(!is_stopped(&mut node, 9, &request(1, 1500), 1500));
    assert_eq!(node.inbox.len(), 1);
    drop(node);
    assert_eq!(HOST_MEMORY.get(), MEMORY);
}

#[test]
fn an_endless_transfer_loses_before_small_ones_that_grow() {
    HOST_MEMORY.set(4000 * FOOTPRINT);
    let (mut node, small) = (server().0, request(1, 3));
    feed(&mut node, &small, [1, 2]);
    assert!(is_stopped(&mut node, 100, &request(2, 4000), 3999));
    feed(&mut node, &small, [3]);
    assert_eq!(node.inbox.len(), 1);
}

#[test]
fn the_qps_of_a_host_share_its_memory_and_leave_room_for_each_other() {
    HOST_MEMORY.set(4000 * FOOTPRINT);
    let mut nodes = [(); 4].map(|()| server().0);
    let (last, flooded) = nodes.split_last_mut().unwrap();
    for node in flooded {
        (0..200).for_each(|tid| _ = is_stopped(node, 100, &request(tid, 30), 29));
    }
    assert!(HOST_MEMORY.get() < 600 * FOOTPRINT);
    assert!(!is_stopped(last, 9, &request(1, 100), 100));
    assert_eq!(last.inbox.len(), 1);
}

#[test]
fn requests_at_ten_times_the_limit_leave_room_for_responses() {
    let ((mut node, table), limit) = (asking(2), Usage::QP.transfers);
    node.agent(Some(claim(class::SA, &[method::GET_TABLE])));
    assert_eq!(start_many(&mut node, 10 * limit, 1000), 9 * limit);
    assert_eq!(node.reassembler.take_evicted() as usize, 9 * limit);
    feed(&mut node, &table, [1, 2]);
    assert_eq!(node.outcomes(), [Outcome::Success]);
}

#[test]
fn finished_transfers_are_forgotten_early_at_the_limit() {
    let (mut node, mut only) = (server().0, segment(9, &request(0, 1), 1));
    for tid in 0..10 * Usage::FINISHED {
        only.mad.header.tid.set(tid.into());
        node.receive(&only);
        assert!(node.inbox.pop().is_some() && node.engine.wire.sent.pop().is_some());
    }
    assert_eq!(node.reassembler.remembered(), Usage::FINISHED);
}

/// Sends `transfers` messages without end side by side, and gives the round that is stopped first.
fn rounds_until_stop(transfers: u64) -> usize {
    let (mut node, post) = (server().0, request(0, 3));
    let mut packets = [1, 2].map(|number| segment(9, &post, number));
    let stopped = (1..).find(|&round| {
        let packet = &mut packets[usize::from(round > 1)];
        packet.mad.rmpp.segment.set(round);
        (0..transfers).any(|tid| {
            packet.mad.header.tid.set(tid);
            node.receive(packet);
            (node.engine.wire.sent.drain(..)).any(|reply| reply.rmpp() == STOP)
        })
    });
    assert_eq!(u64::from(node.reassembler.remembered()), transfers - 1);
    stopped.unwrap() as usize
}

#[test]
fn an_endless_message_is_stopped_past_the_largest_payload() {
    assert_eq!(rounds_until_stop(1), MAX_PAYLOAD.div_ceil(200) + 1);
}

#[test]
fn the_messages_of_a_qp_share_a_limit_in_bytes() {
    assert_eq!(rounds_until_stop(8), Usage::QP.bytes / FOOTPRINT / 8 + 1);
}

#[test]
fn a_peer_that_repeats_a_segment_cannot_keep_a_request_waiting_for_ever() {
    let (mut node, table) = asking(200);
    for now in (0..60_000).step_by(50) {
        node.run_until(now);
        node.receive(&segment(9, &table, 1));
    }
    assert_eq!(node.outcomes(), [Outcome::TimedOut]);
    assert!(node.done[0].at <= 40_200);
}
