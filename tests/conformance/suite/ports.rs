// SPDX-License-Identifier: GPL-2.0

//! How ports of each shape are opened, and how their queues are kept.

use crate::rig::*;

const RTS: u32 = 3;
const QP1_QKEY: u32 = 0x8001_0000;

/// K1, K2.
fn the_core_exports_the_agent_api() {
    let symbols = text("/proc/kallsyms");
    for name in [
        "ib_register_mad_agent",
        "ib_unregister_mad_agent",
        "ib_create_send_mad",
        "ib_post_send_mad",
        "ib_modify_mad",
        "ib_free_send_mad",
        "ib_free_recv_mad",
        "ib_get_rmpp_segment",
        "ib_response_mad",
        "ib_get_mad_data_offset",
        "ib_is_mad_class_rmpp",
        "ib_mad_kernel_rmpp_agent",
    ] {
        assert!(
            symbols.contains(&format!(" T {name}\t[ib_core]")),
            "{name} is not exported"
        );
    }
    let from_umad = |line: &&str| line.ends_with("[ib_umad]") && line.contains(" __ksymtab_");
    assert_eq!(symbols.lines().find(from_umad), None);
}

/// K2: the kernel's SA client registers when the device comes, and unregisters when it goes.
fn ports_open_before_the_sa_client_and_close_after_it() {
    let rig = Rig::shaped(shape::SA);
    let first = Agent::new(&rig, Registration::client(1)).hi_tid;
    let plain = Rig::new();
    let second = Agent::new(&plain, Registration::client(1)).hi_tid;
    let with_sa = Rig::shaped(shape::SA);
    let third = Agent::new(&with_sa, Registration::client(1)).hi_tid;
    assert_eq!(
        third - second,
        second - first + 1,
        "the SA client has an agent"
    );
}

/// D2, D3.
fn both_qps_are_ready_with_their_receives_posted() {
    let rig = Rig::new();
    let qps = [0, 1].map(|qpn| rig.qp(qpn).unwrap());
    for (qp, qkey) in qps.iter().zip([0, QP1_QKEY]) {
        assert_eq!((qp.state, qp.qkey, qp.pkey_index), (RTS, qkey, 0));
        assert_eq!((qp.send_depth, qp.recv_depth), (SEND_DEPTH, RECV_DEPTH));
        assert_eq!(qp.receives, RECV_DEPTH);
    }
    assert_eq!(
        qps[0].recv_cq != qps[1].recv_cq,
        rust_core(),
        "a CQ for each QP"
    );
}

/// D2.
fn qps_take_the_index_of_the_default_p_key() {
    let rig = Rig::shaped(shape::LIMITED_FIRST);
    assert_eq!([0, 1].map(|qpn| rig.qp(qpn).unwrap().pkey_index), [2, 2]);
}

/// D1, K19, U1.
fn a_port_with_one_qp_serves_only_that_one() {
    for (flags, qp) in [(shape::NO_QP1, 0), (shape::NO_QP0, 1)] {
        let rig = Rig::shaped(flags);
        assert_eq!(errno(rig.qp(1 - qp)), libc::ENOENT);
        let umad = Umad::open(&rig);
        assert_eq!(
            errno(umad.register(Registration::client(1 - qp))),
            EPROTONOSUPPORT
        );
        assert_eq!(umad::node_name(&rig, "issm").is_some(), qp == 0);

        let request = Mad::new([class::SM, class::PERF][qp as usize], method::GET);
        let id = umad.agent(Registration::client(qp));
        umad.send(id.to(PEER, qp).waiting(NEVER_MS, 0), &request);
        let response = rig.sent().mad.response();
        rig.inject(&response);
        assert_eq!(umad.receive().mad, response);
    }
}

/// D1, K19, U1.
fn a_port_without_mad_service_is_left_alone() {
    let rig = Rig::with_ports(shape::LAST_PORT_MUTE, 2, 0);
    let mute = rig.device.port(2);
    assert_eq!([0, 1].map(|qpn| errno(mute.qp(qpn))), [libc::ENOENT; 2]);
    assert_eq!(
        errno(Agent::register(&mute, Registration::client(1), 0)),
        EPROTONOSUPPORT
    );
    assert_eq!(umad::node_name(&mute, "umad"), None);
    rig.assert_quiet(1);

    let none = Rig::shaped(shape::LAST_PORT_MUTE);
    assert_eq!(umad::node_name(&none, "umad"), None);
}

/// D1, K20.
fn ports_and_devices_have_their_own_agents() {
    let network = Network::new();
    let rigs = [(); 2].map(|()| Rig::on(&network, 0, 2, 0));
    let ports: Vec<_> = rigs
        .iter()
        .flat_map(|rig| [1, 2].map(|n| rig.device.port(n)))
        .collect();
    let agents: Vec<_> = ports
        .iter()
        .map(|port| Agent::new(port, get_server()))
        .collect();
    for (tid, port) in (0..).zip(&ports) {
        port.inject(&get(tid));
        assert!(port.settle(1).is_empty());
    }
    for (tid, agent) in (0..).zip(&agents) {
        assert_eq!(agent.received().mads, [get(tid)]);
        assert_idle(agent);
    }
}

/// D2, K15.
fn a_send_goes_where_its_header_says() {
    let rig = Rig::with_ports(0, 1, 2);
    let (umad, id) = open_with(&rig, Registration::client(1));
    let header = Header {
        sl: 5,
        path_bits: 3,
        pkey_index: 2,
        qkey: 7.into(),
        ..id.to(PEER, 9)
    };
    umad.send(header, &get(1));
    let expected = Meta {
        src_qp: 1,
        dest_qp: 9,
        slid: u32::from(rig.lid()) + 3,
        dlid: PEER.into(),
        sl: 5,
        path_bits: 3,
        pkey_index: 2,
        qkey: QP1_QKEY,
        len: 256,
        ..Meta::default()
    };
    assert_eq!(
        Meta {
            port_num: 0,
            ..rig.sent().meta
        },
        expected
    );
}

/// K24, U9.
fn lmc_and_p_key_indexes_survive_a_round_trip() {
    let [a, b] = Rig::pair(0, 2);
    b.set(Reg::Pkey1, 0x8003_u32);
    let (client, id) = open_with(&a, Registration::client(1));
    let (server, _) = open_with(&b, get_server());
    let header = Header {
        path_bits: 1,
        pkey_index: 3,
        ..id.to(b.lid() + 2, 1)
    };
    client.send(header.waiting(NEVER_MS, 0), &get(5));

    let Record { header, mad } = server.receive();
    assert_eq!(
        (header.lid.get(), header.path_bits, header.pkey_index),
        (a.lid() + 1, 2, 1)
    );
    server.send(header, &mad.response());
    let Record { header, .. } = client.receive();
    assert_eq!(
        (header.lid.get(), header.path_bits, header.pkey_index),
        (b.lid() + 2, 1, 3)
    );
}

/// D4.
fn a_port_that_needs_a_grh_refuses_sends_without_one() {
    let [a, b] = Rig::pair(shape::GRH_REQUIRED, 0);
    let (umad, id) = open_with(&a, Registration::client(1));
    let local = id.to(b.lid(), 1).waiting(NEVER_MS, 0);
    assert_eq!(errno(umad.try_send(local, &get(1))), EINVAL);

    umad.send(
        Header {
            grh_present: 1,
            gid: b.gid(1),
            hop_limit: 1,
            ..local
        },
        &get(1),
    );
    let refusal = umad.receive();
    assert_eq!(
        (refusal.mad.status(), refusal.header.gid),
        (UNSUPPORTED, b.gid(1))
    );
}

/// K8, D4.
fn receives_arrive_in_order_and_are_posted_again() {
    let rig = Rig::new();
    let (umad, _) = open_with(&rig, get_server());
    let tids = 0..u64::from(2 * RECV_DEPTH + 50);
    tids.clone().for_each(|tid| rig.inject(&get(tid)));
    tids.for_each(|tid| assert_eq!(umad.receive().mad, get(tid)));
    wait_until("the queue is refilled", || {
        rig.qp(1).unwrap().receives > RECV_DEPTH * 3 / 4
    });
}

/// D13.
fn sends_beyond_the_queue_depth_wait_in_order() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    let stall = rig.stall();
    let tids = 0..u64::from(2 * SEND_DEPTH + 10);
    let buffers: Vec<_> = tids
        .clone()
        .map(|tid| agent.send(&get(tid), Post::ONE_WAY))
        .collect();
    assert_eq!(rig.get(Reg::Sent), SEND_DEPTH);
    assert_idle(&agent);

    drop(stall);
    tids.for_each(|tid| assert_eq!(rig.sent().mad, get(tid)));
    buffers
        .into_iter()
        .for_each(|buffer| assert_completes(&agent, buffer, status::SUCCESS));
}

/// D13.
fn agents_take_turns_at_a_full_send_queue() {
    let rig = Rig::new();
    let [busy, other] = [(); 2].map(|()| Agent::new(&rig, Registration::client(1)));
    let stall = rig.stall();
    let count = SEND_DEPTH + 100;
    (0..count).for_each(|_| _ = busy.send(&get(1), Post::ONE_WAY));
    other.send(&get(2), Post::ONE_WAY);

    drop(stall);
    let place = (0..=count).find(|_| rig.sent().mad.tid() == 2).unwrap();
    if rust_core() {
        assert!(
            place < SEND_DEPTH + 50,
            "the other agent's send left as number {place}"
        );
    } else {
        assert_eq!(place, count);
    }
}

/// K11.
fn a_waiting_send_that_the_device_refuses_fails_alone() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    let stall = rig.stall();
    let count = SEND_DEPTH as usize + 2;
    let buffers: Vec<_> = (0..count)
        .map(|_| agent.send(&get(1), Post::ONE_WAY))
        .collect();
    rig.set(Reg::FailPost, 1_u32);

    drop(stall);
    let failures = (0..count)
        .map(|_| agent.completed())
        .filter(|it| it.status != status::SUCCESS);
    let failures: Vec<_> = failures.map(|it| (it.id, it.status)).collect();
    assert_eq!(failures, [(buffers[count - 2].id, status::LOC_QP_OP_ERR)]);
}

/// D14, K11.
fn a_send_error_fails_that_send_and_those_behind_it_are_sent_again() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    let stall = rig.stall();
    rig.set(Reg::FailSend, 2_u32);
    let buffers = [0, 1, 2, 3].map(|tid| agent.send(&get(tid), Post::ONE_WAY));

    drop(stall);
    for (i, buffer) in buffers.into_iter().enumerate() {
        let expected = if i == 1 {
            status::LOC_PROT_ERR
        } else {
            status::SUCCESS
        };
        assert_completes(&agent, buffer, expected);
    }
    let sent: Vec<_> = rig
        .settle(1)
        .iter()
        .map(|packet| packet.mad.tid())
        .collect();
    assert_eq!(sent, [0, 2, 3]);
}

/// K11, K12.
fn a_send_error_on_a_request_counts_as_a_lost_packet() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    rig.set(Reg::FailSend, 1_u32);
    let request = agent.send(&get(agent.tid(1)), Post::waiting(50, 1));
    assert_completes(&agent, request, status::RESP_TIMEOUT_ERR);
    assert_eq!(rig.settle(1).len(), 1, "only the retry was sent");
}

/// D14.
fn failed_receives_are_posted_again() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, get_server());
    let failed = Meta {
        status: status::LOC_PROT_ERR,
        ..Meta::from_peer(&get(1))
    };
    let count = RECV_DEPTH / 2;
    (0..count).for_each(|_| rig.inject_as(failed, &get(1)));
    rig.assert_quiet(1);
    assert_idle(&agent);
    if rust_core() {
        wait_until("the queue is refilled", || {
            rig.qp(1).unwrap().receives > RECV_DEPTH * 3 / 4
        });
    } else {
        assert!(rig.qp(1).unwrap().receives <= RECV_DEPTH - count);
    }
}

/// D1.
fn port_events_leave_outstanding_requests_alone() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    let request = agent.send(&get(agent.tid(1)), Post::REQUEST);
    // Port error, port active, LID, P_Key and SM change, and client re-register.
    [10_u32, 9, 11, 12, 13, 17]
        .into_iter()
        .for_each(|event| rig.set(Reg::Event, event));
    rig.inject(&rig.sent().mad.response());
    assert_answered(&agent, request);
}

/// K18, U13.
fn devices_come_and_go_under_traffic() {
    for _ in 0..5 {
        let [a, b] = Rig::pair(0, 0);
        let _server = Agent::register(&b, get_server(), option::ECHO).unwrap();
        let (umad, id) = open_with(&a, Registration::client(1));
        let header = id.to(b.lid(), 1).waiting(4, 2);
        std::thread::scope(|scope| {
            let sender = scope.spawn(|| {
                (0..)
                    .map(|tid| errno(umad.try_send(header, &get(tid))))
                    .find(|&errno| errno != 0)
            });
            wait_until("traffic flows", || a.get(Reg::Received) > 20);
            b.remove();
            a.remove();
            assert_eq!(sender.join().unwrap(), Some(EIO));
        });
    }
}

cases![
    the_core_exports_the_agent_api,
    ports_open_before_the_sa_client_and_close_after_it,
    both_qps_are_ready_with_their_receives_posted,
    qps_take_the_index_of_the_default_p_key,
    a_port_with_one_qp_serves_only_that_one,
    a_port_without_mad_service_is_left_alone,
    ports_and_devices_have_their_own_agents,
    a_send_goes_where_its_header_says,
    lmc_and_p_key_indexes_survive_a_round_trip,
    a_port_that_needs_a_grh_refuses_sends_without_one,
    receives_arrive_in_order_and_are_posted_again,
    sends_beyond_the_queue_depth_wait_in_order,
    agents_take_turns_at_a_full_send_queue,
    a_waiting_send_that_the_device_refuses_fails_alone,
    a_send_error_fails_that_send_and_those_behind_it_are_sent_again,
    a_send_error_on_a_request_counts_as_a_lost_packet,
    failed_receives_are_posted_again,
    port_events_leave_outstanding_requests_alone,
    devices_come_and_go_under_traffic,
];
