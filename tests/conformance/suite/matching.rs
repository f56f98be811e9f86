// SPDX-License-Identifier: GPL-2.0

//! Which packet counts as the response to a request.

use crate::rig::*;

/// Posts a request, and returns it with the response that a peer would give.
fn ask(rig: &Rig, agent: &Agent, mad: Mad, how: Post) -> (Buffer, Mad) {
    let request = agent.send(&mad.with_tid(agent.tid(1)), how);
    (request, rig.sent().mad.response())
}

/// K10, K22.
fn a_response_reaches_the_handler_before_its_request_completes() {
    let rig = Rig::new();
    let agent = Agent::register(&rig, Registration::client(1), option::SLOW).unwrap();
    let (request, response) = ask(&rig, &agent, get(0), Post::REQUEST);
    assert_eq!(response.tid(), agent.tid(1));
    rig.inject(&response);
    assert_eq!(assert_answered(&agent, request), [response]);
}

/// K10.
fn an_answered_request_still_waits_for_the_hardware() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    let stall = rig.stall();
    let (request, response) = ask(&rig, &agent, get(0), Post::REQUEST);
    rig.inject(&response);
    assert_eq!(agent.received().report.id, request.id);
    rig.inject(&response);
    rig.assert_quiet(1);
    assert_idle(&agent);
    drop(stall);
    assert_completes(&agent, request, status::SUCCESS);
}

/// K10, K25.
fn a_second_response_is_dropped() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    let (request, response) = ask(&rig, &agent, get(0), Post::REQUEST);
    (0..2).for_each(|_| rig.inject(&response));
    assert_answered(&agent, request);
    rig.assert_quiet(1);
    assert_idle(&agent);
    rig.assert_counted("drop_unmatched", 1);
}

/// K12, K25.
fn a_send_without_a_timeout_gets_no_response() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    let stall = rig.stall();
    let (send, response) = ask(&rig, &agent, get(0), Post::ONE_WAY);
    assert_eq!(rig.answers_to(&response), []);
    drop(stall);
    assert_completes(&agent, send, status::SUCCESS);
}

/// K24.
fn a_response_needs_the_tid_and_class_but_not_the_responders_address() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    let (request, response) = ask(&rig, &agent, get(0), Post::REQUEST);
    rig.inject(&response.clone().with_tid(agent.tid(2)));
    rig.inject(&response.clone().with_tid(response.tid() | (1 << 60)));
    rig.inject(&response.clone().with_class(class::DEVICE));
    rig.inject_routed(
        Meta::from_peer(&response),
        Some(grh(PEER_GID, rig.gid(0))),
        &response,
    );
    rig.assert_quiet(1);
    assert_idle(&agent);

    let elsewhere = Meta {
        slid: 0x123,
        src_qp: 77,
        ..Meta::from_peer(&response)
    };
    rig.inject_as(
        elsewhere,
        &response.with_version(9).with_attr(9).with_method(0x86),
    );
    assert_answered(&agent, request);
}

/// K24.
fn a_response_must_come_to_the_lid_that_asked() {
    let rig = Rig::with_ports(0, 1, 2);
    let agent = Agent::new(&rig, Registration::client(1));
    let (request, response) = ask(
        &rig,
        &agent,
        get(0),
        Post {
            path_bits: 2,
            ..Post::REQUEST
        },
    );
    let to = |path_bits| Meta {
        path_bits,
        ..Meta::from_peer(&response)
    };
    rig.inject_as(to(1), &response);
    rig.assert_quiet(1);
    assert_idle(&agent);
    // Bits above the LMC do not count.
    rig.inject_as(to(6), &response);
    assert_answered(&agent, request);
}

/// K24.
fn a_global_response_must_come_to_the_gid_that_asked() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    let (request, response) = ask(
        &rig,
        &agent,
        get(0),
        Post {
            dgid: Some(PEER_GID),
            ..Post::REQUEST
        },
    );
    let meta = Meta::from_peer(&response);
    rig.inject(&response);
    rig.inject_routed(meta, Some(grh(PEER_GID, rig.gid(1))), &response);
    rig.assert_quiet(1);
    assert_idle(&agent);
    rig.inject_routed(meta, Some(grh(OTHER_GID, rig.gid(0))), &response);
    assert_answered(&agent, request);
}

/// K24.
fn a_directed_response_needs_no_address() {
    let rig = Rig::with_ports(0, 1, 2);
    let agent = Agent::new(&rig, Registration::client(0));
    let (request, response) = ask(&rig, &agent, Mad::directed(&[1]), Post::REQUEST);
    rig.inject_as(
        Meta {
            path_bits: 3,
            ..Meta::from_peer(&response)
        },
        &response,
    );
    assert_answered(&agent, request);
}

/// K21.
fn trap_repress_and_board_management_responses_route_by_tid() {
    let rig = Rig::shaped(shape::NO_PROCESS_MAD);
    let agent = Agent::new(&rig, Registration::client(1));
    let (trap, response) = ask(
        &rig,
        &agent,
        Mad::new(class::PERF, method::TRAP),
        Post::REQUEST,
    );
    rig.inject(&response.with_method(method::TRAP_REPRESS));
    assert_answered(&agent, trap);

    let (send, response) = ask(
        &rig,
        &agent,
        Mad::new(class::BOARD, method::SEND),
        Post::REQUEST,
    );
    rig.inject(&response.with_method(method::SEND).with_modifier(1));
    assert_answered(&agent, send);
}

/// K21, K24.
fn a_request_with_an_agents_tid_is_no_response() {
    let rig = Rig::new();
    let [client, server] = [Registration::client(1), get_server()].map(|it| Agent::new(&rig, it));
    ask(&rig, &client, get(0), Post::REQUEST);
    rig.inject(&get(client.tid(1)));
    assert_eq!(server.received().report.id, 0);
    assert_idle(&client);
}

/// K10, K24.
fn responses_find_their_requests_in_any_order() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    let requests: Vec<_> = (0..300)
        .map(|i| agent.send(&get(agent.tid(i)), Post::REQUEST))
        .collect();
    for i in (0..300).map(|i| i * 7 % 300) {
        rig.inject(&get(agent.tid(i)).response());
        assert_answered(&agent, requests[i as usize]);
    }
}

/// K25.
fn matching_works_without_query_ah() {
    let rig = Rig::shaped(shape::NO_QUERY_AH);
    let agent = Agent::new(&rig, Registration::client(1));
    let (request, response) = ask(&rig, &agent, get(0), Post::REQUEST);
    assert_eq!(rig.answers_to(&response), []);
    if rust_core() {
        assert_answered(&agent, request);
    }
    assert_idle(&agent);
}

/// K21, F25.
fn f25_a_response_may_come_on_any_port_and_qp() {
    let (rig, other) = (Rig::with_ports(0, 2, 0), Rig::new());
    let ways = [
        (rig.device.port(2), class::PERF),
        (rig.device.port(1), class::SM),
        (other.device.port(1), class::PERF),
    ];
    for (port, class) in ways {
        let agent = Agent::new(&rig, Registration::client(1));
        let (request, response) = ask(&rig, &agent, Mad::new(class, method::GET), Post::REQUEST);
        port.inject(&response);
        assert_eq!(assert_answered(&agent, request), [response]);
    }
}

/// K21, F25: this is how `ibportstate` asks a switch, with the other adapter's LID as its source.
fn f25_a_directed_response_may_come_on_another_adapter() {
    let (asking, answered) = (Rig::new(), Rig::new());
    let (umad, id) = open_with(&asking, Registration::client(0));
    umad.send(
        id.to(PERMISSIVE, 0).waiting(NEVER_MS, 0),
        &Mad::directed(&[1]),
    );
    let response = asking.sent().mad.response();
    answered.inject(&response);
    let record = umad.receive();
    assert_eq!(
        (record.header.status, record.mad.tid()),
        (0, response.tid())
    );
    answered.assert_counted("drop_unmatched", 0);
}

/// K21, R4, F25.
fn f25_a_table_may_come_on_another_adapter() {
    let (asking, answered) = (Rig::new(), Rig::new());
    let agent = Agent::new(&asking, Registration::client(1).with_rmpp());
    let (request, response) = ask(
        &asking,
        &agent,
        Mad::new(class::SA, method::GET),
        Post::REQUEST,
    );
    let segments = response.with_rmpp_data(3 * SEGMENT).segments();
    segments.iter().for_each(|segment| answered.inject(segment));
    assert_eq!(assert_answered(&agent, request).len(), 3);
}

cases![
    a_response_reaches_the_handler_before_its_request_completes,
    an_answered_request_still_waits_for_the_hardware,
    a_second_response_is_dropped,
    a_send_without_a_timeout_gets_no_response,
    a_response_needs_the_tid_and_class_but_not_the_responders_address,
    a_response_must_come_to_the_lid_that_asked,
    a_global_response_must_come_to_the_gid_that_asked,
    a_directed_response_needs_no_address,
    trap_repress_and_board_management_responses_route_by_tid,
    a_request_with_an_agents_tid_is_no_response,
    responses_find_their_requests_in_any_order,
    matching_works_without_query_ah,
    f25_a_response_may_come_on_any_port_and_qp,
    f25_a_directed_response_may_come_on_another_adapter,
    f25_a_table_may_come_on_another_adapter,
];
