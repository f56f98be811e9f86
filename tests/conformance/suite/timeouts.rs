// SPDX-License-Identifier: GPL-2.0

//! Timeouts, retries, modify and cancel. Times are checked only from below: the host may be slow.

use crate::rig::*;

/// How early a wait may end: the kernel counts in ticks.
const TICKS: Duration = Duration::from_millis(20);

#[track_caller]
fn assert_took(start: Instant, ms: u64) {
    assert!(
        start.elapsed() + TICKS >= Duration::from_millis(ms),
        "only {:?}",
        start.elapsed()
    );
}

fn client() -> (Rig, Agent) {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    (rig, agent)
}

/// K11, K12.
fn a_request_is_repeated_unchanged_and_then_times_out() {
    let (rig, agent) = client();
    let (mad, start) = (get(agent.tid(1)).with_data(232), Instant::now());
    let request = agent.send(&mad, Post::waiting(100, 2));
    let report = agent.completed();
    assert_took(start, 300);
    assert_eq!(
        (report.id, report.status, report.retries),
        (request.id, status::RESP_TIMEOUT_ERR, 2)
    );
    assert_eq!(
        rig.answers_to(&mad.response()),
        [mad.clone(), mad.clone(), mad]
    );
    assert_idle(&agent);
    rig.assert_counted("retries", 2);
    rig.assert_counted("timeouts", 1);
}

/// K12.
fn a_completion_tells_how_many_retries_were_used() {
    let (rig, agent) = client();
    agent.send(&get(agent.tid(1)), Post::waiting(50, 1000));
    let [_, retry] = [rig.sent(), rig.sent()];
    rig.inject(&retry.mad.response());
    agent.received();
    let report = agent.completed();
    assert_eq!(
        (report.status, report.retries),
        (status::SUCCESS, 1 + rig.settle(1).len() as u32)
    );
}

/// K12.
fn the_wait_starts_when_the_hardware_has_sent() {
    let (rig, agent) = client();
    let stall = rig.stall();
    let request = agent.send(&get(agent.tid(1)), Post::waiting(100, 0));
    assert!(agent.event_within(Duration::from_millis(300)).is_none());
    let start = Instant::now();
    drop(stall);
    assert_completes(&agent, request, status::RESP_TIMEOUT_ERR);
    assert_took(start, 100);
}

/// K12.
fn short_timeouts_overtake_long_and_negative_ones() {
    let (rig, agent) = client();
    let send = |low, ms| agent.send(&get(agent.tid(low)), Post::waiting(ms, 0));
    let waiting = [send(0, -1), send(1, i32::MAX), send(2, 600_000)];
    assert_completes(&agent, send(3, 20), status::RESP_TIMEOUT_ERR);
    for (low, request) in (0..).zip(waiting) {
        rig.inject(&get(agent.tid(low)).response());
        assert_answered(&agent, request);
    }
}

/// K11, K13: this is how the CM ends a request, as its replies never match.
fn a_cancelled_request_is_flushed_once() {
    let (rig, agent) = client();
    let request = agent.send(
        &get(agent.tid(1)),
        Post {
            keep: true,
            retries: 5,
            ..Post::REQUEST
        },
    );
    rig.await_completions(1);
    agent.cancel(request).unwrap();
    assert_eq!(errno(agent.cancel(request)), EINVAL);
    assert_completes(&agent, request, status::WR_FLUSH_ERR);
    assert_eq!(rig.answers_to(&rig.sent().mad.response()), []);
    assert_idle(&agent);
}

/// K13.
fn a_cancel_waits_for_the_hardware_and_refuses_the_response() {
    let (rig, agent) = client();
    let stall = rig.stall();
    let request = agent.send(&get(agent.tid(1)), Post::REQUEST);
    agent.cancel(request).unwrap();
    assert_eq!(errno(agent.modify(Some(request), 100)), EINVAL);
    assert_eq!(rig.answers_to(&rig.sent().mad.response()), []);
    assert!(agent.event_within(GLANCE).is_none());
    drop(stall);
    assert_completes(&agent, request, status::WR_FLUSH_ERR);
}

/// K11.
fn cancelling_an_answered_request_leaves_it_successful() {
    let (rig, agent) = client();
    let stall = rig.stall();
    let request = agent.send(&get(agent.tid(1)), Post::REQUEST);
    rig.inject(&rig.sent().mad.response());
    agent.received();
    let _ = agent.cancel(request);
    drop(stall);
    let expected = if rust_core() {
        status::SUCCESS
    } else {
        status::WR_FLUSH_ERR
    };
    assert_completes(&agent, request, expected);
}

/// K13.
fn only_a_pending_buffer_can_be_modified() {
    let (rig, agent) = client();
    let keep = Post {
        keep: true,
        ..Post::ONE_WAY
    };
    let unposted = agent.create(&get(1), keep).unwrap();
    let finished = agent.send(&get(2), keep);
    assert_completes(&agent, finished, status::SUCCESS);
    for buffer in [None, Some(unposted), Some(finished)] {
        assert_eq!(
            [0, 100].map(|ms| errno(agent.modify(buffer, ms))),
            [EINVAL; 2],
            "{buffer:?}"
        );
    }

    let smi = Agent::new(&rig, Registration::client(0));
    let local = smi.send(
        &Mad::directed(&[]),
        Post {
            keep: true,
            ..Post::REQUEST
        },
    );
    assert_eq!(errno(smi.cancel(local)), EINVAL);
    assert_completes(&smi, local, status::SUCCESS);
}

/// K13: the CM does this when it gets an MRA.
fn modify_restarts_the_wait_and_applies_to_later_retries() {
    let (rig, agent) = client();
    let request = agent.send(
        &get(agent.tid(1)),
        Post {
            retries: 1,
            ..Post::REQUEST
        },
    );
    rig.await_completions(1);
    let start = Instant::now();
    agent.modify(Some(request), 150).unwrap();
    assert_completes(&agent, request, status::RESP_TIMEOUT_ERR);
    assert_took(start, 300);
    assert_eq!(rig.settle(1).len(), 2);
}

/// K13.
fn modify_can_lengthen_the_wait_of_a_send_in_flight() {
    let (rig, agent) = client();
    let stall = rig.stall();
    let request = agent.send(&get(agent.tid(1)), Post::waiting(10, 0));
    agent.modify(Some(request), NEVER_MS).unwrap();
    drop(stall);
    assert!(agent.event_within(GLANCE).is_none());
    rig.inject(&rig.sent().mad.response());
    assert_answered(&agent, request);
}

/// K12.
fn retries_recover_from_a_lossy_cable() {
    let [a, b] = Rig::pair(0, 0);
    a.set(Reg::DropEvery, 3_u32);
    b.set(Reg::DoubleEvery, 2_u32);
    let _server = Agent::register(&b, get_server(), option::ECHO).unwrap();
    let agent = Agent::new(&a, Registration::client(1));
    for low in 0..12 {
        let request = agent.send(
            &get(agent.tid(low)),
            Post {
                dlid: b.lid(),
                ..Post::waiting(20, 5000)
            },
        );
        assert_eq!(assert_answered(&agent, request)[0].tid(), agent.tid(low));
    }
    assert!(a.get(Reg::Sent) > 12);
}

cases![
    a_request_is_repeated_unchanged_and_then_times_out,
    a_completion_tells_how_many_retries_were_used,
    the_wait_starts_when_the_hardware_has_sent,
    short_timeouts_overtake_long_and_negative_ones,
    a_cancelled_request_is_flushed_once,
    a_cancel_waits_for_the_hardware_and_refuses_the_response,
    cancelling_an_answered_request_leaves_it_successful,
    only_a_pending_buffer_can_be_modified,
    modify_restarts_the_wait_and_applies_to_later_retries,
    modify_can_lengthen_the_wait_of_a_send_in_flight,
    retries_recover_from_a_lossy_cable,
];
