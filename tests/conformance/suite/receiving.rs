// SPDX-License-Identifier: GPL-2.0

//! What happens to a packet before it reaches an agent: checks, the driver, and the core's reply.

use crate::rig::*;

fn forced(method: u8) -> Mad {
    Mad::new(class::PERF, method)
        .with_attr(FORCED)
        .with_data(232)
}

/// D5.
fn malformed_mads_are_dropped_and_counted() {
    let rig = Rig::new();
    let cm = Mad::new(class::CM, method::GET);
    for (qp, mad, counter, count) in [
        (1, get(1).with_base_version(0), "drop_bad_version", 1),
        (1, get(1).with_base_version(2), "drop_bad_version", 2),
        (1, get(1).with_base_version(OPA), "drop_bad_version", 3),
        (0, get(1), "drop_wrong_qp", 1),
        (1, Mad::new(class::SM, method::GET), "drop_wrong_qp", 2),
        (
            1,
            Mad::directed(&[1]).with_hop_pointer(1),
            "drop_wrong_qp",
            3,
        ),
        (1, cm.clone(), "drop_bad_cm", 1),
    ] {
        rig.inject_as(
            Meta {
                dest_qp: qp,
                ..Meta::from_peer(&mad)
            },
            &mad,
        );
        rig.assert_quiet(qp);
        assert!(rig.processed().is_empty(), "the driver saw {mad:?}");
        rig.assert_counted(counter, count);
    }

    let agent = Agent::new(
        &rig,
        Registration::server(class::CM, &[method::GET, method::SEND]),
    );
    for mad in [
        cm.clone().with_method(method::SEND),
        cm.with_attr(attr::CLASS_PORT_INFO),
    ] {
        rig.inject(&mad);
        assert_eq!(agent.received().mads, [mad]);
    }
}

/// D4.
fn a_short_packet_shows_nothing_of_an_earlier_one() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, get_server());
    // Leave this packet in every receive buffer, and in every output of `process_mad`.
    rig.force(HANDLED | CONSUMED);
    (0..RECV_DEPTH + 10).for_each(|_| rig.inject(&forced(method::SEND)));
    rig.inject(&get(1).with_len(30));
    let padded = agent.received().mads == [get(1)];
    assert_eq!(padded, rust_core());
}

/// D5.
fn a_packet_shorter_than_the_common_header_is_dropped() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, get_server());
    assert_eq!(rig.answers_to(&get(1).with_len(23)), []);
    assert_eq!(agent.event_within(Duration::ZERO).is_none(), rust_core());
    rig.assert_counted("drop_short", 1);
    rig.inject(&get(2).with_len(24));
    assert_eq!(agent.received().mads, [get(2)]);
}

/// D5: no byte of a header, in any class, can stop the port.
fn the_port_survives_arbitrary_headers() {
    let rig = Rig::shaped(shape::OPA);
    let umad = Umad::open(&rig);
    let classes = [
        class::SM,
        class::DIRECTED,
        class::SA,
        class::CM,
        class::VENDOR,
    ];
    for class in classes {
        let rmpp = u8::from(class::data_offset(class) > 24);
        umad.agent(Registration {
            rmpp,
            methods: u128::MAX,
            ..Registration::server(class, &[])
        });
    }
    let mut state = 0x2545_f491_4f6c_dd1d_u64;
    let mut random = |below: usize| {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (state >> 33) as usize % below
    };
    for round in 0..3000 {
        let class = classes[random(classes.len())];
        let mut mad = Mad::new(class, method::GET).with_bytes(24, &[1, 1, 3, 0, 0, 0, 0, 1]);
        for _ in 0..4 {
            mad[random(44)] = [0, 1, 2, 3, 7, 0x3f, 0x40, 0x80, 0x81, 0xff][random(10)];
        }
        let len = [random(300), MAD_LEN, MAD_LEN, OPA_MAD_LEN][random(4)];
        let meta = Meta::from_peer(&Mad::new(class, 0));
        // The C core takes an OPA length of under 24 bytes on trust.
        rig.inject_as(
            meta,
            &mad.with_len(if rust_core() { len } else { len.max(MAD_LEN) }),
        );
        if round % 100 == 0 {
            (0..2).for_each(|qp| _ = rig.settle(qp));
            while umad.try_receive().is_some() {}
        }
    }
    assert_eq!(
        rig.answers_to(&get(1)).pop(),
        Some(get(1).response().with_status(UNSUPPORTED))
    );
}

/// D6.
fn the_driver_sees_requests_and_responses_first() {
    let rig = Rig::with_ports(0, 2, 0);
    let port = rig.device.port(2);
    let header = grh(PEER_GID, port.gid(0));
    for mad in [get(1).with_method(method::SEND), get(2).response()] {
        let meta = Meta {
            sl: 4,
            src_qp: 7,
            pkey_index: 3,
            path_bits: 1,
            ..Meta::from_peer(&mad)
        };
        port.inject_routed(meta, Some(header), &mad);
        port.settle(1);
        let [call] = &port.processed()[..] else {
            panic!("not one call")
        };
        let expected = Meta {
            port_num: 2,
            wc_flags: WITH_GRH,
            len: 256,
            out_size: 256,
            ..meta
        };
        assert_eq!((call.meta, call.grh, &call.mad), (expected, header, &mad));
    }
}

/// D6: the driver has written to its output in the call before.
fn the_driver_always_gets_a_zeroed_output() {
    let rig = Rig::new();
    for result in [0, HANDLED, HANDLED | REPLY, HANDLED | CONSUMED] {
        rig.force(result);
        (0..3).for_each(|_| _ = rig.answers_to(&forced(method::GET)));
        let marks: Vec<_> = rig.processed().iter().map(|call| call.meta.marks).collect();
        assert_eq!(marks, [0; 3], "result {result}");
    }
}

/// D7.
fn the_drivers_result_decides_who_gets_a_request() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, get_server());
    let mad = forced(method::GET);
    for (result, replied, delivered) in [
        (HANDLED | CONSUMED, false, false),
        (HANDLED | CONSUMED | REPLY, false, false),
        (HANDLED | REPLY, true, false),
        (HANDLED, false, true),
        (0, false, true),
        (REPLY, false, true),
        (CONSUMED, false, true),
        (-EINVAL as u32, false, true),
    ] {
        rig.force(result);
        assert_eq!(
            rig.answers_to(&mad),
            Vec::from_iter(replied.then(|| mad.response())),
            "{result}"
        );
        assert_eq!(
            agent.event_within(Duration::ZERO).is_some(),
            delivered,
            "result {result}"
        );
    }
}

/// D8.
fn only_an_unclaimed_get_or_set_is_refused() {
    for flags in [0, shape::NO_PROCESS_MAD] {
        let rig = Rig::shaped(flags);
        for mad in [
            get(1),
            get(2).with_method(method::SET),
            Mad::new(class::SM, method::GET),
        ] {
            let mad = mad.with_data(232);
            assert_eq!(
                rig.answers_to(&mad),
                [mad.response().with_status(UNSUPPORTED)]
            );
        }
        for mad in [
            get(1).with_version(0xff),
            get(1).with_class(0),
            get(1).with_class(0xff),
        ] {
            assert_eq!(
                rig.answers_to(&mad),
                [mad.response().with_status(UNSUPPORTED)]
            );
        }
        for method in [
            method::SEND,
            method::TRAP,
            method::REPORT,
            method::GET_TABLE,
            method::GET_RESP,
        ] {
            assert_eq!(rig.answers_to(&get(1).with_method(method)), []);
        }
    }
}

/// D8.
fn a_request_that_the_driver_failed_gets_no_refusal() {
    let rig = Rig::new();
    rig.force(0);
    assert_eq!(rig.answers_to(&forced(method::GET)), []);
}

/// D9.
fn replies_retrace_the_request() {
    let rig = Rig::with_ports(0, 1, 2);
    rig.force(HANDLED | REPLY);
    rig.set(Reg::ReplyPkeyIndex, 1_u32);
    for mad in [get(1), forced(method::GET)] {
        let meta = Meta {
            src_qp: 0x1234,
            sl: 6,
            path_bits: 2,
            pkey_index: 3,
            ..Meta::from_peer(&mad)
        };
        rig.inject_routed(meta, Some(grh(PEER_GID, rig.gid(1))), &mad);
        let Captured { meta: it, grh, .. } = rig.sent();
        assert_eq!(
            (it.src_qp, it.dest_qp, it.dlid, it.sl),
            (1, 0x1234, PEER.into(), 6)
        );
        assert_eq!((it.path_bits, it.pkey_index, it.wc_flags), (2, 3, WITH_GRH));
        assert_eq!((&grh[8..24], &grh[24..]), (&rig.gid(1)[..], &PEER_GID[..]));
    }
}

/// D9: each reply needs an address handle of its own, whatever the one before had.
fn replies_to_many_peers_each_go_to_their_own() {
    let rig = Rig::with_ports(0, 1, 1);
    let peer = |i: u32| (1 + i % 37, i % 3, i % 2);
    for (slid, sl, path_bits) in (0..300).map(peer) {
        rig.inject_as(
            Meta {
                slid,
                sl,
                path_bits,
                ..Meta::from_peer(&get(1))
            },
            &get(1),
        );
        let it = rig.sent().meta;
        assert_eq!((it.dlid, it.sl, it.path_bits), (slid, sl, path_bits));
    }
}

/// Our core's counters.
fn traffic_is_counted() {
    let rig = Rig::new();
    rig.inject(&get(1).with_method(method::SEND));
    rig.assert_quiet(1);
    rig.await_completions(1);
    rig.assert_counted("rx", 2);
    rig.assert_counted("tx", 1);
}

cases![
    malformed_mads_are_dropped_and_counted,
    a_short_packet_shows_nothing_of_an_earlier_one,
    a_packet_shorter_than_the_common_header_is_dropped,
    the_port_survives_arbitrary_headers,
    the_driver_sees_requests_and_responses_first,
    the_driver_always_gets_a_zeroed_output,
    the_drivers_result_decides_who_gets_a_request,
    only_an_unclaimed_get_or_set_is_refused,
    a_request_that_the_driver_failed_gets_no_refusal,
    replies_retrace_the_request,
    replies_to_many_peers_each_go_to_their_own,
    traffic_is_counted,
];
