// SPDX-License-Identifier: GPL-2.0

//! The order in which an agent's handlers are called, on which the kernel's own agents rely.

use crate::rig::*;
use std::collections::HashMap;

/// Long enough for other events to fall due while a handler runs.
const NAP: Duration = Duration::from_millis(5);

/// K8.
fn an_agents_handlers_take_turns() {
    const ROUNDS: u32 = 10;
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::server(class::SM, &[method::GET]));
    agent.pause(NAP);
    let smp = Mad::new(class::SM, method::GET);
    for round in 0..ROUNDS {
        let tid = |low| agent.tid(8 * round + low);
        let send = |low, how| agent.send(&smp.clone().with_tid(tid(low)), how);
        // One request goes straight to its owner, and one by way of the firmware.
        rig.inject(&smp);
        rig.inject(&smp.clone().with_attr(DECLINED));
        send(0, Post::REQUEST);
        rig.inject(&smp.response().with_tid(tid(0)));
        send(1, Post::waiting(1, 0));
        send(2, Post::ONE_WAY);
        agent.cancel(send(3, Post::REQUEST)).unwrap();
        let local = Mad::directed(&[]).with_attr(attr::NODE_INFO);
        agent.send(&local.with_tid(tid(4)), Post::REQUEST);
    }
    // Each round has four receives and five completions.
    let reports = (0..9 * ROUNDS).map(|_| agent.event_within(PATIENCE).unwrap().report);
    for report in reports {
        if rust_core() {
            assert_eq!((report.sends_running, report.receives_running), (0, 0));
        } else if report.is_receive == 1 {
            // The C core has one thread for the wire, and one for local SMPs and timeouts.
            assert!(report.sends_running + report.receives_running <= 1);
        }
    }
    assert_idle(&agent);
}

/// K9, K10, K11: the responses come around the time at which their requests expire.
fn a_request_succeeds_after_its_response_or_times_out_without_one() {
    const REQUESTS: u32 = 60;
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    agent.pause(NAP);
    let mut answered = HashMap::new();
    for low in 0..REQUESTS {
        let how = [Post::waiting(1, 0), Post::waiting(20, 0), Post::REQUEST][low as usize % 3];
        answered.insert(agent.send(&get(agent.tid(low)), how).id, false);
    }
    (0..REQUESTS).for_each(|_| rig.inject(&rig.sent().mad.response()));
    while !answered.is_empty() {
        let report = agent.event_within(PATIENCE).unwrap().report;
        if report.is_receive == 1 {
            assert_eq!(answered.insert(report.id, true), Some(false));
        } else {
            let expected = match answered.remove(&report.id).expect("one completion") {
                true => status::SUCCESS,
                false => status::RESP_TIMEOUT_ERR,
            };
            assert_eq!(report.status, expected);
        }
    }
    rig.assert_quiet(1);
    assert_idle(&agent);
}

/// Has three peers send requests of three attributes, over one of which the firmware dawdles.
/// Asserts that `next`, which gives a request's source and the request, keeps each stream in order.
fn assert_streams_in_order(rig: &Rig, class: u8, mut next: impl FnMut() -> (u32, Mad)) {
    const REQUESTS: u64 = 180;
    rig.force(HANDLED);
    rig.set(Reg::ForcedDelay, 1_u32);
    for tid in 0..REQUESTS {
        let attr = [FORCED, DECLINED, attr::SM_INFO][tid as usize % 3];
        let mad = Mad::new(class, method::GET).with_attr(attr).with_tid(tid);
        let slid = 1 + (tid as u32 / 7) % 3;
        rig.inject_as(
            Meta {
                slid,
                ..Meta::from_peer(&mad)
            },
            &mad,
        );
    }
    let mut latest = HashMap::new();
    for (slid, mad) in (0..REQUESTS).map(|_| next()) {
        let before = latest.insert((slid, mad.attr()), mad.tid());
        assert!(before < Some(mad.tid()), "{mad:?} after {before:?}");
    }
}

/// K8, U9.
fn a_peers_requests_of_one_class_and_attribute_keep_their_order() {
    let rig = Rig::new();
    for class in [class::SM, class::PERF] {
        let wanted = Registration::server(class, &[method::GET]);
        let agent = Agent::new(&rig, wanted);
        assert_streams_in_order(&rig, class, || {
            let mut event = agent.received();
            (event.report.slid, event.mads.remove(0))
        });
        drop(agent);
        let (umad, _) = open_with(&rig, wanted);
        assert_streams_in_order(&rig, class, || {
            let record = umad.receive();
            (record.header.lid.get().into(), record.mad)
        });
    }
}

/// K8: a REJ must not pass its REQ, nor a DREQ its RTU.
fn a_peers_cm_messages_keep_their_order_across_attributes() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::server(class::CM, &[method::SEND]));
    agent.pause(NAP);
    let attrs = (0x10..=0x16).cycle().take(28);
    let messages = Vec::from_iter(attrs.map(|it| Mad::new(class::CM, method::SEND).with_attr(it)));
    messages.iter().for_each(|message| rig.inject(message));
    for message in messages {
        assert_eq!(agent.received().mads, [message]);
    }
}

/// D6: a Get must see the Set before it, however long that takes.
fn firmware_answers_in_the_order_of_arrival() {
    let rig = Rig::new();
    rig.force(HANDLED | REPLY);
    rig.set(Reg::ForcedDelay, 2_u32);
    let kinds = [(method::SET, FORCED), (method::GET, attr::PORT_INFO)];
    for (tid, (method, attr)) in (0..40).zip(kinds.into_iter().cycle()) {
        rig.inject(&Mad::new(class::SM, method).with_attr(attr).with_tid(tid));
    }
    (0..40).for_each(|tid| assert_eq!(rig.sent().mad.tid(), tid));
}

cases![
    an_agents_handlers_take_turns,
    a_request_succeeds_after_its_response_or_times_out_without_one,
    a_peers_requests_of_one_class_and_attribute_keep_their_order,
    a_peers_cm_messages_keep_their_order_across_attributes,
    firmware_answers_in_the_order_of_arrival,
];
