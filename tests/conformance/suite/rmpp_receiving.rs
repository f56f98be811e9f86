// SPDX-License-Identifier: GPL-2.0

//! The receiving side of RMPP, with the test as the sender.

use crate::rig::*;

/// How far the window opens each time.
const WINDOW: u32 = RECV_DEPTH / 8;

fn server() -> (Rig, Umad) {
    let rig = Rig::new();
    let methods = [method::SET, method::GET_MULTI];
    let (umad, _) = open_with(&rig, Registration::server(class::SA, &methods).with_rmpp());
    (rig, umad)
}

fn message(len: usize) -> Mad {
    Mad::new(class::SA, method::SET)
        .with_tid(7)
        .with_bytes(36, &[0x5a; 20])
        .with_rmpp_data(len)
}

/// R5, R6, R9.
fn the_first_segment_each_window_and_the_last_are_acknowledged() {
    let (rig, umad) = server();
    let count = 2 * WINDOW + 10;
    let mad = message(count as usize * SEGMENT - 77);
    mad.segments()
        .iter()
        .for_each(|segment| rig.inject(segment));
    let acks: Vec<_> = rig.settle(1).into_iter().map(|packet| packet.mad).collect();
    let [one, two, three] = [1, 2, 3].map(|windows| 1 + windows * WINDOW);
    let expected = [(1, one), (one, two), (two, three), (count, three)];
    assert_eq!(
        acks,
        expected.map(|(segment, window)| mad.ack(segment, window))
    );
    assert_eq!(umad.receive().mad.data(), mad.data());
    assert!(umad.try_receive().is_none());
}

/// K17, R9.
fn a_kernel_agent_gets_each_segment_whole() {
    let rig = Rig::new();
    let agent = Agent::new(
        &rig,
        Registration::server(class::SA, &[method::SET]).with_rmpp(),
    );
    for len in [0, 1, 200, 201, 950] {
        let segments = message(len).with_tid(len as u64).segments();
        segments.iter().for_each(|segment| rig.inject(segment));
        let event = agent.received();
        assert_eq!(
            (event.report.mad_len as usize, event.report.seg_size),
            (56 + len, 256)
        );
        assert_eq!(event.mads, segments);
    }
}

/// R9.
fn a_last_length_out_of_range_means_no_padding() {
    let (rig, umad) = server();
    for (tid, claimed) in (0..).zip([221, 0x7fff_0000, u32::MAX]) {
        let [first, last] = &message(250).with_tid(tid).segments()[..] else {
            unreachable!()
        };
        // The total in the first segment is not believed either.
        rig.inject(&first.clone().with_payload_len(1));
        rig.inject(&last.clone().with_payload_len(claimed));
        assert_eq!(umad.receive().mad.len(), 56 + 2 * SEGMENT);
    }
}

/// R5.
fn early_segments_are_kept_and_a_gap_is_reported() {
    let (rig, umad) = server();
    let mad = message(5 * SEGMENT);
    let segments = mad.segments();
    rig.answers_to(&segments[0]);
    rig.answers_to(&segments[1]);
    let repeats = if rust_core() { 2 } else { 0 };
    assert_eq!(
        rig.answers_to(&segments[4]),
        vec![mad.ack(2, 1 + WINDOW); repeats]
    );
    rig.answers_to(&segments[3]);
    assert!(umad.try_receive().is_none());
    assert_eq!(rig.answers_to(&segments[2]), [mad.ack(5, 1 + WINDOW)]);
    assert_eq!(umad.receive().mad.data(), mad.data());
}

/// R5.
fn segments_beyond_the_window_or_of_no_transfer_are_dropped() {
    let (rig, umad) = server();
    let mad = message((WINDOW as usize + 2) * SEGMENT);
    let segments = mad.segments();
    let (last, before) = segments.split_last().unwrap();
    assert_eq!(rig.answers_to(&segments[1]), []);
    rig.answers_to(&segments[0]);
    assert_eq!(rig.answers_to(last), []);
    before[1..].iter().for_each(|segment| rig.inject(segment));
    rig.settle(1);
    assert!(umad.try_receive().is_none());
    rig.inject(last);
    assert_eq!(umad.receive().mad.data(), mad.data());
}

/// R5, R6.
fn duplicates_are_acknowledged_again_and_delivered_once() {
    let (rig, umad) = server();
    let mad = message(2 * SEGMENT);
    let segments = mad.segments();
    for (index, acknowledged) in [(0, 1), (0, 1), (1, 2), (1, 2), (0, 2)] {
        assert_eq!(
            rig.answers_to(&segments[index]),
            [mad.ack(acknowledged, 1 + WINDOW)]
        );
    }
    assert_eq!(umad.receive().mad.data(), mad.data());
    assert!(umad.try_receive().is_none());
}

/// R4.
fn transfers_that_differ_in_one_key_stay_apart() {
    let (rig, umad) = server();
    let (mad, meta) = (message(300), Meta::from_peer(&message(0)));
    let mut transfers = [
        (mad.clone(), meta),
        (mad.clone().with_tid(8), meta),
        (mad.clone().with_method(method::GET_MULTI), meta),
        (mad.clone(), Meta { slid: 5, ..meta }),
        (mad.clone(), Meta { src_qp: 5, ..meta }),
    ];
    (0..)
        .zip(&mut transfers)
        .for_each(|(mark, (mad, _))| mad[300] = mark);
    for index in 0..2 {
        transfers
            .iter()
            .for_each(|(mad, meta)| rig.inject_as(*meta, &mad.segments()[index]));
    }
    // Different peers take turns (U9). The marks put their messages back in order.
    let mut received = Vec::from_iter(transfers.iter().map(|_| umad.receive().mad));
    received.sort_by_key(|mad| mad[300]);
    for (received, (sent, _)) in received.iter().zip(&transfers) {
        assert_eq!(received.data(), sent.data());
    }
}

/// R4: on RoCE every source LID is 0.
fn transfers_from_different_gids_stay_apart() {
    let (rig, umad) = server();
    let single = message(10).segments().remove(0);
    for gid in [PEER_GID, OTHER_GID] {
        rig.inject_routed(
            Meta::from_peer(&single),
            Some(grh(gid, rig.gid(0))),
            &single,
        );
    }
    rig.settle(1);
    assert_eq!(
        std::iter::from_fn(|| umad.try_receive()).count(),
        if rust_core() { 2 } else { 1 }
    );
}

/// R8, R9.
fn bad_data_is_aborted_and_control_packets_are_never_delivered() {
    let (rig, umad) = server();
    let [first, last] = &message(300).segments()[..] else {
        unreachable!()
    };
    for (bad, code) in [
        (first.clone().with_rmpp_flags(rmpp::ACTIVE), 120),
        (
            last.clone().with_rmpp_flags(rmpp::ACTIVE | rmpp::FIRST),
            120,
        ),
        (first.clone().with_rmpp_type(0), 121),
        (first.clone().with_rmpp_status(1), 124),
        (first.clone().with_rmpp_version(2), 125),
    ] {
        assert_eq!(rig.answers_to(&bad), [bad.control(rmpp::ABORT, code)]);
    }
    let ours = first.clone().with_method(method::SET | method::RESPONSE);
    for control in [
        ours.ack(1, 1),
        ours.control(rmpp::STOP, 1),
        ours.control(rmpp::ABORT, 118),
    ] {
        assert_eq!(rig.answers_to(&control), []);
    }
    assert!(umad.try_receive().is_none());
}

/// R1.
fn a_packet_without_the_active_flag_passes_through() {
    let (rig, umad) = server();
    let mad = message(200).with_bytes(24, &[9, 9, rmpp::FIRST, 9]);
    assert_eq!(rig.answers_to(&mad), []);
    assert_eq!(umad.receive().mad, mad);
}

/// R6. This is the suite's one wait for these timers.
fn a_finished_transfer_is_forgotten_and_a_stuck_one_aborted() {
    let (rig, umad) = server();
    let start = Instant::now();
    let stuck = message(300).with_tid(1).segments().remove(0);
    let single = message(10).segments().remove(0);
    rig.answers_to(&stuck);
    rig.answers_to(&single);
    umad.receive();

    let abort = rig
        .sent_within(Duration::from_secs(40) + PATIENCE)
        .expect("an ABORT");
    assert_eq!(abort.mad, stuck.control(rmpp::ABORT, 118));
    assert!(start.elapsed() > Duration::from_secs(39));
    rig.inject(&single);
    assert_eq!(umad.receive().mad.tid(), single.tid());
}

/// A client that has asked for a table, and the segments of the answer.
fn ask_for_table(
    rig: &Rig,
    wanted: Registration,
    how: Post,
    count: usize,
) -> (Agent, Buffer, Vec<Mad>) {
    let agent = Agent::new(rig, wanted);
    let request = agent.send(
        &Mad::new(class::SA, method::GET_TABLE).with_tid(agent.tid(1)),
        how,
    );
    (
        agent,
        request,
        rig.sent()
            .mad
            .response()
            .with_rmpp_data(count * SEGMENT)
            .segments(),
    )
}

/// R4, R6.
fn response_data_needs_a_request() {
    let rig = Rig::new();
    let (agent, request, table) =
        ask_for_table(&rig, Registration::client(1).with_rmpp(), Post::REQUEST, 2);
    assert_eq!(rig.answers_to(&table[0].clone().with_tid(agent.tid(2))), []);
    assert_eq!(rig.answers_to(&table[0]), [table[0].ack(1, 1 + WINDOW)]);
    let last_ack = table[0].ack(2, 1 + WINDOW);
    assert_eq!(rig.answers_to(&table[1]), [last_ack.clone()]);
    assert_eq!(assert_answered(&agent, request), table);
    // As if that ACK was lost.
    assert_eq!(
        rig.answers_to(&table[1]),
        Vec::from_iter(rust_core().then_some(last_ack))
    );
    assert_idle(&agent);
}

/// K12.
fn a_request_waits_for_as_long_as_its_response_makes_progress() {
    let rig = Rig::new();
    let how = Post::waiting(1500, 0);
    let (agent, request, table) = ask_for_table(&rig, Registration::client(1).with_rmpp(), how, 65);
    for segment in &table {
        rig.inject(segment);
        std::thread::sleep(Duration::from_millis(30));
    }
    if rust_core() {
        assert_answered(&agent, request);
    } else {
        assert_completes(&agent, request, status::RESP_TIMEOUT_ERR);
    }
}

/// R10.
fn an_agent_without_kernel_rmpp_gets_raw_segments() {
    let own = Registration {
        flags: Registration::USER_RMPP,
        ..Registration::server(class::SA, &[]).with_rmpp()
    };
    for wanted in [Registration::client(1), own] {
        let rig = Rig::new();
        let (agent, request, table) = ask_for_table(&rig, wanted, Post::REQUEST, 2);
        assert_eq!(rig.answers_to(&table[0]), []);
        assert_eq!(assert_answered(&agent, request), table[..1]);
        assert_eq!(rig.answers_to(&table[1]), []);
        let event = agent.received();
        assert_eq!((event.report.id, &event.mads[..]), (0, &table[1..]));
        assert_eq!(rig.answers_to(&table[1].clone().with_rmpp_flags(0)), []);
        assert_idle(&agent);
    }
}

cases![
    the_first_segment_each_window_and_the_last_are_acknowledged,
    a_kernel_agent_gets_each_segment_whole,
    a_last_length_out_of_range_means_no_padding,
    early_segments_are_kept_and_a_gap_is_reported,
    segments_beyond_the_window_or_of_no_transfer_are_dropped,
    duplicates_are_acknowledged_again_and_delivered_once,
    transfers_that_differ_in_one_key_stay_apart,
    transfers_from_different_gids_stay_apart,
    bad_data_is_aborted_and_control_packets_are_never_delivered,
    a_packet_without_the_active_flag_passes_through,
    a_finished_transfer_is_forgotten_and_a_stuck_one_aborted,
    response_data_needs_a_request,
    a_request_waits_for_as_long_as_its_response_makes_progress,
    an_agent_without_kernel_rmpp_gets_raw_segments,
];
