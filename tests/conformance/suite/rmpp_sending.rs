// SPDX-License-Identifier: GPL-2.0

//! The sending side of RMPP, with the test as the receiver.

use crate::rig::*;

/// An agent whose RMPP request of some segments has just had its first one sent.
struct Transfer {
    agent: Agent,
    rig: Rig,
    buffer: Buffer,
    segments: Vec<Mad>,
}

impl Transfer {
    fn start(count: usize, how: Post) -> Self {
        let rig = Rig::new();
        let agent = Agent::new(&rig, Registration::client(1).with_rmpp());
        let mad = Mad::new(class::SA, method::GET_MULTI)
            .with_tid(agent.tid(1))
            .with_rmpp_data(count * SEGMENT);
        let buffer = agent.send(&mad, how);
        let transfer = Self {
            agent,
            rig,
            buffer,
            segments: mad.segments(),
        };
        transfer.expect(1..=1);
        transfer
    }

    fn ack(&self, segment: u32, window: u32) {
        self.rig.inject(&self.segments[0].ack(segment, window));
    }

    #[track_caller]
    fn expect(&self, numbers: std::ops::RangeInclusive<usize>) {
        numbers.for_each(|number| assert_eq!(self.rig.sent().mad, self.segments[number - 1]));
    }

    /// Like `expect`, and then that the sender has stopped.
    #[track_caller]
    fn expect_only(&self, numbers: std::ops::RangeInclusive<usize>) {
        self.expect(numbers);
        self.rig.await_completions(1);
        self.rig.assert_quiet(1);
    }

    #[track_caller]
    fn assert_ends(&self, status: u32) {
        assert_completes(&self.agent, self.buffer, status);
    }
}

/// Enough retries that a slow host's expired ACK timer does not end a transfer.
const STEADY: Post = Post::waiting(0, 100);

/// R1, R2.
fn segments_repeat_the_headers_and_state_their_lengths() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1).with_rmpp());
    for class in [class::SA, class::DEVICE, 0x10, 0x12, class::VENDOR, 0x4f] {
        let offset = class::data_offset(class);
        let room = MAD_LEN - offset;
        for len in [0, 1, room, room + 1, 3 * room] {
            let mad = Mad::new(class, method::SET).with_tid(agent.tid(len as u32));
            let mad = mad
                .with_bytes(36, &vec![0x5a; offset - 36])
                .with_rmpp_data(len);
            let buffer = agent.send(&mad, STEADY);
            for segment in mad.segments() {
                assert_eq!(rig.sent().mad, segment);
                rig.inject(&segment.ack(segment.segment(), segment.segment() + 1));
            }
            assert_completes(&agent, buffer, status::SUCCESS);
        }
    }
}

/// R3.
fn the_sender_keeps_within_the_window() {
    let transfer = Transfer::start(10, STEADY);
    transfer.rig.assert_quiet(1);
    transfer.ack(1, 4);
    transfer.expect_only(2..=4);
    transfer.ack(3, 6);
    transfer.expect_only(5..=6);
    transfer.ack(6, 100);
    transfer.expect_only(7..=10);
    assert_idle(&transfer.agent);
    transfer.ack(10, 100);
    transfer.assert_ends(status::SUCCESS);
    transfer.rig.assert_quiet(1);
}

/// R3.
fn a_whole_window_is_in_flight_at_once() {
    let transfer = Transfer::start(20, STEADY);
    transfer.rig.await_completions(1);
    let _stall = transfer.rig.stall();
    transfer.ack(1, 9);
    assert_eq!(
        transfer.rig.settle(1).len(),
        if rust_core() { 8 } else { 1 }
    );
}

/// R3.
fn a_missing_ack_resends_from_the_last_one_and_progress_refills_the_retries() {
    let start = Instant::now();
    let transfer = Transfer::start(4, Post::waiting(0, 1));
    transfer.expect(1..=1);
    assert!(
        start.elapsed() > Duration::from_millis(1900),
        "no timeout means two seconds"
    );
    transfer.ack(1, 4);
    transfer.expect(2..=4);
    transfer.ack(2, 4);
    transfer.expect(3..=4);
    transfer.ack(4, 4);
    transfer.assert_ends(status::SUCCESS);
}

/// R3.
fn a_transfer_that_is_never_acknowledged_times_out() {
    let transfer = Transfer::start(3, Post::waiting(50, 2));
    transfer.assert_ends(status::RESP_TIMEOUT_ERR);
    transfer.expect(1..=1);
    transfer.expect_only(1..=1);
}

/// R3.
fn a_transfer_with_a_short_timeout_times_out_after_progress_too() {
    let transfer = Transfer::start(3, Post::waiting(700, 1));
    transfer.ack(1, 3);
    if rust_core() {
        transfer.assert_ends(status::RESP_TIMEOUT_ERR);
    } else {
        assert!(transfer
            .agent
            .event_within(Duration::from_secs(3))
            .is_none());
    }
}

/// R8.
fn a_repeated_ack_has_the_missing_segment_resent_at_once() {
    let transfer = Transfer::start(6, STEADY);
    transfer.ack(1, 6);
    transfer.expect_only(2..=6);
    (0..2).for_each(|_| transfer.ack(3, 6));
    let resent = transfer
        .rig
        .settle(1)
        .into_iter()
        .next()
        .map(|packet| packet.mad);
    assert_eq!(resent, rust_core().then(|| transfer.segments[3].clone()));
    transfer.ack(6, 6);
    transfer.assert_ends(status::SUCCESS);
}

/// R8.
fn stale_acks_are_ignored() {
    let transfer = Transfer::start(8, STEADY);
    transfer.ack(1, 4);
    transfer.expect_only(2..=4);
    transfer.ack(4, 6);
    transfer.expect_only(5..=6);
    transfer.ack(2, 8);
    transfer.ack(5, 5);
    transfer.rig.assert_quiet(1);
    transfer.ack(6, 8);
    transfer.expect_only(7..=8);
}

/// K11, R8.
fn a_bad_control_packet_aborts_the_transfer_at_both_ends() {
    type Spoil = fn(&Mad) -> Mad;
    let cases: [(Spoil, u8); 10] = [
        (|first| first.control(9, 0), 121),
        (|first| first.ack(1, 0), 122),
        (|first| first.ack(2, 9), 123),
        (|first| first.ack(9, 9), 123),
        (|first| first.ack(1, 2).with_rmpp_status(1), 124),
        (|first| first.control(rmpp::STOP, 2), 124),
        (|first| first.control(rmpp::ABORT, 117), 124),
        (|first| first.control(rmpp::ABORT, 128), 124),
        (|first| first.ack(1, 2).with_rmpp_version(2), 125),
        (|first| first.ack(1, 2).with_rmpp_version(0), 125),
    ];
    for (spoil, code) in cases {
        let transfer = Transfer::start(3, STEADY);
        let bad = spoil(&transfer.segments[0]);
        assert_eq!(
            transfer.rig.answers_to(&bad),
            [bad.control(rmpp::ABORT, code)]
        );
        let report = transfer.agent.completed();
        assert_eq!(
            (report.status, report.vendor_err),
            (status::REM_ABORT_ERR, code.into())
        );
    }
}

/// K11, R8.
fn stop_and_abort_end_the_transfer_quietly() {
    for (kind, code) in [(rmpp::STOP, 1), (rmpp::ABORT, 118), (rmpp::ABORT, 127)] {
        let transfer = Transfer::start(3, STEADY);
        assert_eq!(
            transfer
                .rig
                .answers_to(&transfer.segments[0].control(kind, code)),
            []
        );
        let report = transfer.agent.completed();
        assert_eq!(
            (report.status, report.vendor_err),
            (status::REM_ABORT_ERR, code.into())
        );
    }
}

/// K13.
fn a_cancelled_transfer_stops() {
    let transfer = Transfer::start(3, STEADY);
    transfer.agent.cancel(transfer.buffer).unwrap();
    transfer.assert_ends(status::WR_FLUSH_ERR);
    transfer.ack(1, 3);
    transfer.rig.assert_quiet(1);
}

/// R7.
fn an_acknowledged_request_turns_the_transfer_round() {
    let transfer = Transfer::start(
        2,
        Post {
            retries: 100,
            ..Post::REQUEST
        },
    );
    transfer.ack(1, 2);
    transfer.expect_only(2..=2);
    let last_ack = transfer.segments[0].ack(2, 2);
    for _ in 0..2 {
        assert_eq!(transfer.rig.answers_to(&last_ack), [last_ack.ack(0, 1)]);
    }
    let response = transfer.segments[0]
        .response()
        .with_rmpp_data(10)
        .segments()
        .remove(0);
    assert_eq!(transfer.rig.answers_to(&response), [response.ack(1, 1)]);
    assert_answered(&transfer.agent, transfer.buffer);
}

/// R7.
fn an_acknowledged_request_waits_without_retrying() {
    let transfer = Transfer::start(
        1,
        Post {
            retries: 5,
            ..Post::REQUEST
        },
    );
    assert_eq!(
        transfer
            .rig
            .answers_to(&transfer.segments[0].ack(1, 1))
            .len(),
        1
    );
    transfer.agent.modify(Some(transfer.buffer), 20).unwrap();
    transfer.assert_ends(status::RESP_TIMEOUT_ERR);
    transfer.rig.assert_quiet(1);
}

cases![
    segments_repeat_the_headers_and_state_their_lengths,
    the_sender_keeps_within_the_window,
    a_whole_window_is_in_flight_at_once,
    a_missing_ack_resends_from_the_last_one_and_progress_refills_the_retries,
    a_transfer_that_is_never_acknowledged_times_out,
    a_transfer_with_a_short_timeout_times_out_after_progress_too,
    a_repeated_ack_has_the_missing_segment_resent_at_once,
    stale_acks_are_ignored,
    a_bad_control_packet_aborts_the_transfer_at_both_ends,
    stop_and_abort_end_the_transfer_quietly,
    a_cancelled_transfer_stops,
    an_acknowledged_request_turns_the_transfer_round,
    an_acknowledged_request_waits_without_retrying,
];
