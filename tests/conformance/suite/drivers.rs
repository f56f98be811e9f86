// SPDX-License-Identifier: GPL-2.0

//! What mthca, mlx4_ib, mlx5_ib and hfi1 take for granted, acted out by the kernel agent.

use crate::rig::*;

fn send_only(rig: &Rig, qp: u32) -> Agent {
    Agent::register(rig, Registration::client(qp), option::NO_RECV_HANDLER).unwrap()
}

/// How mthca and mlx4 forward a trap: under their lock, with an AH that may go right afterwards.
const FORWARDING: Post = Post {
    context: Context::Locked,
    drop_ah: true,
    ..Post::ONE_WAY
};

/// D10, D12, K15.
fn mlx4_may_destroy_the_ah_of_a_trap_once_post_returns() {
    let rig = Rig::shaped(shape::MLX4);
    for class in [class::SM, class::PERF] {
        let agent = send_only(&rig, class::qp(class));
        let trap = Mad::new(class, method::TRAP).with_tid(0xabcd_0000_0000_0001);
        let stall = rig.stall();
        let buffer = agent.send(&trap, FORWARDING);
        assert_eq!(
            buffer.pristine, 1,
            "mlx4 destroys whatever context[0] points to"
        );
        let sent = rig
            .sent_within(Duration::ZERO)
            .expect("the trap reaches the device inside post");
        assert_eq!((sent.meta.dlid, sent.mad), (PEER.into(), trap));
        drop(stall);
        assert_completes(&agent, buffer, status::SUCCESS);
    }
}

/// D10, K21: a TrapRepress has the HCA's TID, whose upper half may be a send-only agent's.
fn a_response_for_a_send_only_agent_is_dropped() {
    let rig = Rig::new();
    let agent = send_only(&rig, 1);
    let request = agent.send(&get(agent.tid(1)), Post::REQUEST);
    assert_eq!(rig.answers_to(&rig.sent().mad.response()), []);
    assert_idle(&agent);
    agent.cancel(request).unwrap();
    assert_completes(&agent, request, status::WR_FLUSH_ERR);
}

/// D10, S5.
fn a_local_reply_for_a_send_only_agent_is_dropped() {
    let rig = Rig::new();
    let agent = send_only(&rig, 0);
    let buffer = agent.send(
        &Mad::directed(&[]).with_attr(attr::NODE_INFO),
        Post::ONE_WAY,
    );
    assert_completes(&agent, buffer, status::SUCCESS);
}

/// D7: on RoCE ports its `process_mad` gives -EINVAL for everything.
fn mlx4_may_fail_process_mad_for_all_cm_traffic() {
    let rig = Rig::shaped(shape::NO_QP0 | shape::GRH_REQUIRED);
    rig.force(-EINVAL as u32);
    let agent = Agent::new(&rig, Registration::server(class::CM, &[method::SEND]));
    let mad = Mad::new(class::CM, method::SEND).with_attr(FORCED);
    rig.inject_routed(
        Meta {
            slid: 0,
            ..Meta::from_peer(&mad)
        },
        Some(grh(PEER_GID, rig.gid(0))),
        &mad,
    );
    assert_eq!(agent.received().mads, [mad]);
}

/// D13: its GSI ring has exactly the size that was asked for, and the rig counts overruns.
fn mlx5_never_gets_more_sends_than_its_ring_holds() {
    let rig = Rig::shaped(shape::MLX5 | shape::NO_QP0);
    let (umad, id) = open_with(&rig, Registration::client(1));
    let agent = Agent::new(&rig, Registration::client(1));
    let stall = rig.stall();
    // The core's own refusals share the ring with both kinds of agent.
    for tid in 0..u64::from(SEND_DEPTH) {
        umad.send(id.to(PEER, 1), &get(tid));
        agent.send(&get(tid), Post::ONE_WAY);
        rig.inject(&get(tid));
    }
    assert!(rig.qp(1).unwrap().sends <= SEND_DEPTH);
    drop(stall);
    let refusals = (0..3 * SEND_DEPTH).filter(|_| rig.sent().mad.status() == UNSUPPORTED);
    assert_eq!(refusals.count() as u32, SEND_DEPTH);
}

/// K6, D10, D11.
fn hfi1_sends_opa_traps_from_a_timer_in_small_buffers() {
    let rig = Rig::shaped(shape::OPA | shape::LIMITED_FIRST);
    let agent = send_only(&rig, 0);
    let trap = Mad::new(class::SM, method::TRAP)
        .with_base_version(OPA)
        .with_version(OPA)
        .with_tid(1);
    let how = Post {
        context: Context::Timer,
        base_version: Some(1),
        pkey_index: 1,
        ..Post::ONE_WAY
    };
    // It repeats a trap with the same TID until it is repressed.
    for _ in 0..2 {
        assert_completes(&agent, agent.send(&trap, how), status::SUCCESS);
        let sent = rig.sent();
        assert_eq!((sent.meta.pkey_index, &sent.mad), (1, &trap));
    }
    let repress = trap.with_method(method::TRAP_REPRESS).with_len(96);
    assert_eq!(rig.answers_to(&repress), []);
    assert_eq!(rig.processed()[0].meta.len, 96);
}

/// D6, D10, S4: it does so when an SMP has a bad M_Key.
fn hfi1_sleeps_and_sends_a_trap_inside_process_mad() {
    let rig = Rig::shaped(shape::TRAPPING);
    rig.set(Reg::SmLid, PEER);
    rig.force(HANDLED | REPLY);
    let methods = |sent: Vec<Captured>| Vec::from_iter(sent.iter().map(|it| it.mad.method()));
    rig.inject(&Mad::new(class::SM, method::GET).with_attr(FORCED));
    assert_eq!(methods(rig.settle(0)), [method::TRAP, method::GET_RESP]);

    let (umad, id) = open_with(&rig, Registration::client(0));
    umad.send(id.to(PERMISSIVE, 0), &Mad::directed(&[]).with_attr(FORCED));
    assert_eq!(umad.receive().mad.method(), method::GET_RESP);
    assert_eq!(methods(rig.settle(0)), [method::TRAP]);
}

cases![
    mlx4_may_destroy_the_ah_of_a_trap_once_post_returns,
    a_response_for_a_send_only_agent_is_dropped,
    a_local_reply_for_a_send_only_agent_is_dropped,
    mlx4_may_fail_process_mad_for_all_cm_traffic,
    mlx5_never_gets_more_sends_than_its_ring_holds,
    hfi1_sends_opa_traps_from_a_timer_in_small_buffers,
    hfi1_sleeps_and_sends_a_trap_inside_process_mad,
];
