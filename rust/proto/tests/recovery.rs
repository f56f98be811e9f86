// SPDX-License-Identifier: GPL-2.0

//! A device that stalls, fails or refuses.

use crate::{client, query};
use mad_proto::{
    engine::Outcome,
    recovery::{Outage, Progress, STALL_TIME},
};

#[test]
fn v1_only_a_poll_that_began_after_the_deadline_shows_a_stall() {
    let mut progress = Progress::Idle;
    assert!(!progress.found_none(5 * STALL_TIME));
    progress.holds_sends(100);
    progress.holds_sends(200);
    assert!(!progress.found_none(STALL_TIME + 99));
    assert!(progress.found_none(STALL_TIME + 100));
    progress.holds_sends(STALL_TIME + 200);
    assert!(!progress.found_none(5 * STALL_TIME), "a second report");
    assert_eq!((progress, progress.deadline()), (Progress::Stalled, None));
}

#[test]
fn f28_an_outage_begins_once_and_its_repairs_grow_rare() {
    let mut outage = Outage::default();
    let attempts = [(); 7].map(|()| {
        let (is_first, now) = (outage.begin(), outage.next_repair());
        outage.attempted(now);
        (is_first, now / 1000)
    });
    assert_eq!(attempts.map(|it| it.1), [0, 1, 3, 7, 15, 31, 47]);
    assert_eq!(attempts.iter().rposition(|it| it.0), Some(0));
    outage.end();
    assert!(outage.begin());
}

#[test]
fn f6_posts_end_on_time_while_the_device_keeps_their_slots() {
    let (mut node, agent) = client();
    (0..200).for_each(|number| _ = node.post(agent, query(agent, number)));
    node.post(agent, query(agent, 200).waiting(100, 2));
    let message = query(agent, 201).carrying(vec![0; 20_000]);
    node.post(agent, message.waiting(150, 0));
    for now in 0..1000 {
        node.now = now;
        node.expire();
        node.give_up_sends();
    }
    assert_eq!(node.outcomes()[..200], [Outcome::Refused; 200]);
    let ends = Vec::from_iter(node.done[200..].iter().map(|it| (it.outcome, it.at)));
    assert_eq!(ends, [(Outcome::TimedOut, 150), (Outcome::TimedOut, 300)]);
    assert_eq!(node.take_sent().len(), 128);

    node.post(agent, query(agent, 202));
    assert!(node.take_sent().is_empty(), "no slot is free");
    node.wake_device();
    assert_eq!(node.drain().len(), 1);
    node.assert_finished();
}

#[test]
fn v18_refused_posts_are_ended_a_few_at_a_time() {
    // The first wait for the send queue, and the others for flow control.
    for timeout_ms in [0, 100] {
        let (mut node, agent) = client();
        node.engine.set_paused(true);
        (0..10_000).for_each(|n| _ = node.post(agent, query(agent, n).waiting(timeout_ms, 0)));
        node.engine.wire.refuses = true;
        let mut ended = 0;
        node.engine.set_paused(false);
        while ended < 10_000 {
            node.engine.pump();
            let batch = std::iter::from_fn(|| node.engine.next_completion()).count();
            assert!((1..=128).contains(&batch), "{batch} at once");
            ended += batch;
        }
    }
}
