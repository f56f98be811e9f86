// SPDX-License-Identifier: GPL-2.0

//! Directed routes on a channel adapter, and SMPs that never leave the port.

use crate::rig::*;

const TO_ANYONE: Post = Post {
    dlid: PERMISSIVE,
    ..Post::ONE_WAY
};

fn sm() -> Registration {
    Registration::server(class::DIRECTED, &[method::GET])
}

/// A request of `hops` hops that all leave by port 1, with its pointer at `pointer`.
fn outbound(hops: usize, pointer: u8) -> Mad {
    Mad::directed(&vec![1; hops]).with_hop_pointer(pointer)
}

/// The same on its way back, having come in by port 1 each time.
fn returning(hops: usize, pointer: u8) -> Mad {
    outbound(hops, pointer)
        .response()
        .with_bytes(193, &vec![1; hops])
}

/// S1.
fn a_send_moves_the_hop_pointer() {
    // With no `process_mad`, nothing stays local.
    let rig = Rig::shaped(shape::NO_PROCESS_MAD);
    let agent = Agent::new(&rig, Registration::client(0));
    for (mad, pointer) in [
        (outbound(2, 0), 1),
        (outbound(63, 0), 1),
        (outbound(0, 0), 1),
        (outbound(2, 2), 3),
        (outbound(2, 3), 3),
        (returning(2, 3), 2),
        (returning(2, 1), 0),
        (returning(2, 0), 0),
        // The route starts with a LID-routed part, so no rule applies yet.
        (outbound(2, 1).with_dr_slid(5), 1),
        (returning(2, 2).with_dr_dlid(5), 2),
    ] {
        agent.send(&mad, TO_ANYONE);
        assert_eq!(rig.sent().mad, mad.with_hop_pointer(pointer));
    }
}

/// S1.
fn a_send_with_a_bad_route_is_refused() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, Registration::client(0));
    for mad in [
        Mad::directed(&[2]),
        outbound(1, 0).with_hop_count(64),
        outbound(3, 1),
        outbound(2, 2).with_dr_dlid(5),
        outbound(2, 4),
        returning(2, 3).with_bytes(194, &[2]),
        returning(2, 2),
        returning(2, 1).with_dr_slid(5),
        returning(2, 4),
    ] {
        assert_eq!(
            errno(umad.try_send(id.to(PERMISSIVE, 0), &mad)),
            EINVAL,
            "{mad:?}"
        );
    }
    rig.assert_quiet(0);
}

/// S2.
fn a_request_at_the_end_of_its_route_is_delivered() {
    let rig = Rig::with_ports(0, 2, 0);
    let port = rig.device.port(2);
    let agent = Agent::new(&port, sm());
    for (mad, delivered) in [
        (outbound(3, 3), outbound(3, 4).with_bytes(195, &[2])),
        (outbound(63, 63), outbound(63, 64).with_bytes(255, &[2])),
        (outbound(0, 0), outbound(0, 1)),
        (outbound(3, 4), outbound(3, 4)),
    ] {
        port.inject(&mad);
        assert_eq!(agent.received().mads, [delivered]);
    }
}

/// S2, S3.
fn a_received_smp_with_a_bad_route_is_dropped() {
    let rig = Rig::new();
    let bad = [
        outbound(2, 0),
        outbound(2, 1),
        outbound(2, 2).with_dr_dlid(5),
        outbound(2, 4),
        outbound(1, 64).with_hop_count(64),
        returning(2, 1).with_dr_slid(5),
        returning(2, 2),
        returning(2, 3).with_bytes(194, &[2]),
        returning(2, 4),
    ];
    for mad in &bad {
        assert_eq!(rig.answers_to(mad), []);
        assert!(rig.processed().is_empty(), "the driver saw {mad:?}");
    }
    rig.assert_counted("drop_bad_route", bad.len() as u64);
}

/// S2.
fn without_process_mad_no_directed_request_is_delivered() {
    let rig = Rig::shaped(shape::NO_PROCESS_MAD);
    let agent = Agent::new(&rig, sm());
    assert_eq!(rig.answers_to(&outbound(1, 1)), []);
    assert_idle(&agent);
}

/// S3.
fn a_returning_smp_is_delivered_with_its_pointer_at_zero() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(0));
    for pointer in [1, 0] {
        let request = agent.send(&outbound(2, 0).with_tid(agent.tid(1)), Post::REQUEST);
        rig.inject(&returning(2, pointer).with_tid(agent.tid(1)));
        assert_eq!(
            assert_answered(&agent, request),
            [returning(2, 0).with_tid(agent.tid(1))]
        );
    }
}

/// S1, S2, D8.
fn a_directed_refusal_goes_back_along_the_route() {
    let rig = Rig::new();
    let refusal = returning(1, 1).with_status(RETURNING | UNSUPPORTED);
    assert_eq!(rig.answers_to(&outbound(1, 1)), [refusal]);
}

/// S1, S2, S3, D7.
fn the_neighbours_sma_answers_over_one_hop() {
    let [a, b] = Rig::pair(0, 0);
    let (umad, id) = open_with(&a, Registration::client(0));
    umad.send(
        id.to(PERMISSIVE, 0).waiting(NEVER_MS, 0),
        &outbound(1, 0).with_attr(attr::PORT_INFO),
    );
    let Record { header, mad } = umad.receive();
    assert_eq!(
        (header.lid.get(), mad.status(), mad.hop_pointer()),
        (PERMISSIVE, RETURNING, 0)
    );
    assert_eq!(
        (&mad[80..82], mad.return_path()[1]),
        (&b.lid().to_be_bytes()[..], 1)
    );
}

/// S4, S5.
fn a_zero_hop_request_is_answered_by_the_driver() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(0));
    // The TID is not the agent's: a local reply needs no matching.
    let mad = outbound(0, 0).with_attr(attr::PORT_INFO).with_tid(7);
    let request = agent.send(
        &mad,
        Post {
            pkey_index: 2,
            ..Post::REQUEST
        },
    );

    let [call] = &rig.processed()[..] else {
        panic!("not one call inside the post")
    };
    let (slid, marks) = (PERMISSIVE.into(), mark::NULL_GRH);
    let expected = Meta {
        slid,
        pkey_index: 2,
        port_num: 1,
        len: 256,
        out_size: 256,
        marks,
        ..Meta::default()
    };
    assert_eq!((call.meta, &call.mad), (expected, &mad.with_hop_pointer(1)));

    let event = agent.received();
    let it = event.report;
    assert_eq!(
        (it.id, it.slid, it.has_grh, it.mad_len, it.pkey_index),
        (request.id, slid, 0, 256, 2)
    );
    assert_eq!(event.mads[0][80..82], rig.lid().to_be_bytes());
    assert_completes(&agent, request, status::SUCCESS);
    rig.assert_quiet(0);
}

/// S4.
fn the_driver_sees_a_local_smps_dr_slid_as_its_source() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(0));
    agent.send(&outbound(0, 1).with_dr_slid(0x1234), TO_ANYONE);
    assert_eq!(rig.processed()[0].meta.slid, 0x1234);
}

/// S5.
fn the_drivers_result_decides_the_fate_of_a_local_smp() {
    let rig = Rig::new();
    let [client, server] = [Registration::client(0), sm()].map(|it| Agent::new(&rig, it));
    let mad = outbound(0, 0).with_attr(FORCED);
    for result in [0, REPLY, HANDLED | REPLY | CONSUMED, -EIO as u32] {
        rig.force(result);
        assert_eq!(
            errno(client.try_send(&mad, Post::REQUEST)),
            EINVAL,
            "result {result}"
        );
    }

    rig.force(HANDLED | CONSUMED);
    assert_completes(&client, client.send(&mad, Post::REQUEST), status::SUCCESS);
    assert_idle(&server);

    rig.force(HANDLED);
    assert_completes(&client, client.send(&mad, Post::REQUEST), status::SUCCESS);
    let event = server.received();
    assert_eq!(event.mads, [mad.clone().with_hop_pointer(1)]);
    assert_eq!(
        (event.report.slid, event.report.has_grh),
        (PERMISSIVE.into(), 0)
    );
    assert_eq!(event.report.id, u32::MAX, "the sender's buffer");

    // With no taker there is no refusal, and no timeout.
    server.unregister();
    assert_completes(&client, client.send(&mad, Post::REQUEST), status::SUCCESS);
    rig.assert_quiet(0);
    assert_idle(&client);
}

/// S5: this is `sminfo -D 0` beside OpenSM.
fn an_sm_on_the_same_port_can_answer_a_zero_hop_query() {
    let rig = Rig::new();
    let (client, id) = open_with(&rig, Registration::client(0));
    let (server, _) = open_with(&rig, sm());
    client.send(
        id.to(PERMISSIVE, 0).waiting(NEVER_MS, 0),
        &outbound(0, 0).with_tid(9),
    );
    let Record { header, mad } = server.receive();
    server.send(header, &mad.response());
    assert_eq!(client.receive().mad, mad.response().with_hop_pointer(0));
    rig.assert_quiet(0);
}

cases![
    a_send_moves_the_hop_pointer,
    a_send_with_a_bad_route_is_refused,
    a_request_at_the_end_of_its_route_is_delivered,
    a_received_smp_with_a_bad_route_is_dropped,
    without_process_mad_no_directed_request_is_delivered,
    a_returning_smp_is_delivered_with_its_pointer_at_zero,
    a_directed_refusal_goes_back_along_the_route,
    the_neighbours_sma_answers_over_one_hop,
    a_zero_hop_request_is_answered_by_the_driver,
    the_driver_sees_a_local_smps_dr_slid_as_its_source,
    the_drivers_result_decides_the_fate_of_a_local_smp,
    an_sm_on_the_same_port_can_answer_a_zero_hop_query,
];
