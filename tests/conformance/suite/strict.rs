// SPDX-License-Identifier: GPL-2.0

//! What the pickiest drivers need. Every rig checks that the loopback HCA has refused nothing, so
//! these tests only have to make the MAD layer do the thing in question.

use crate::{flood::*, rig::*};

/// V6, V10: the device has two completion vectors, and refuses the second.
fn v6_v10_each_qp_has_one_cq_on_the_first_vector() {
    let rig = Rig::new();
    (0..2).for_each(|qp| rig.assert_quiet(qp));
    assert_eq!(
        [Reg::QpsCreated, Reg::Violations].map(|it| rig.get(it)),
        [2, 0]
    );
}

/// V7.
fn v7_a_window_of_segments_is_posted_one_at_a_time() {
    let [a, b] = Rig::pair(0, 0);
    let (client, id) = open_with(&a, Registration::client(1).with_rmpp());
    let (server, _) = open_with(&b, sa_server());
    let message = Mad::new(class::SA, method::SET).with_rmpp_data(100 * SEGMENT);
    client.send(id.to(b.lid(), 1), &message);
    assert_eq!(server.receive().mad.data(), message.data());
    assert_eq!(a.get(Reg::Violations), 0);
}

/// V8: bnxt_re adds an entry to the send queue's CQ for each receive, so that CQ must be polled even
/// when nothing is sent. The device insists that it is the receive queue's.
fn v8_a_long_run_of_receives_overruns_no_cq() {
    let rig = unrecorded(0);
    rig.flood(&get(1).with_method(method::SEND), 4 * RECV_DEPTH);
    drain(&rig);
    let counts = [Reg::Received, Reg::Sent, Reg::Overruns, Reg::Violations];
    assert_eq!(counts.map(|it| rig.get(it)), [4 * RECV_DEPTH, 0, 0, 0]);
}

/// D4, V9.
fn v9_a_mad_is_whole_if_the_byte_count_leaves_out_the_grh() {
    let rig = Rig::shaped(shape::SHORT_COUNT);
    let agent = Agent::new(&rig, get_server());
    let mut mad = get(1);
    mad.0[24..].fill(0x5a);
    rig.inject(&mad);
    assert_eq!(agent.received().mads, [mad]);
}

/// V11: a failed send on QP1 of mlx5 has our core destroy the QP, whose receives are still posted.
fn v11_a_qp_that_cannot_be_destroyed_keeps_its_buffers() {
    let (rig, mut log) = (Rig::shaped(shape::MLX5), KernelLog::start());
    let agent = Agent::new(&rig, Registration::client(1));
    rig.set(Reg::FailDestroy, rust_core());
    rig.set(Reg::FailSend, 1_u32);
    assert_completes(
        &agent,
        agent.send(&get(1), Post::ONE_WAY),
        status::LOC_PROT_ERR,
    );
    if !rust_core() {
        return;
    }
    wait_until("the refusal is logged", || {
        !log.lines_with("port 1 QP1: Couldn't destroy the QP")
            .is_empty()
    });
    rig.set(Reg::FailDestroy, false);
    // If the buffers had been freed, this port's would now be in their place.
    let other = Rig::new();
    let server = Agent::new(&other, get_server());
    let mut marked = get(2);
    marked.0[24..].fill(0xff);
    rig.flood(&marked, RECV_DEPTH);
    for _ in 0..RECV_DEPTH {
        other.inject(&get(1).with_len(24));
        assert_eq!(server.received().mads, [get(1)]);
    }
    assert_eq!(rig.device.remove().unwrap(), 3, "the QP, its CQ and the PD");
}

/// K24, V13: these GIDs put what passes for an IPv4 header, checksum and all, in the GRH's second half.
fn v13_gids_on_infiniband_are_never_taken_for_ipv4() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    let (mut peer, own) = (PEER_GID, rig.gid(0));
    peer[12..].copy_from_slice(&[0x45, 0, 0, 0]);
    let words = [&peer[12..], &own[..]].concat();
    let sum = (words.chunks(2)).fold(0, |sum, it| sum + u32::from(it[0]) * 256 + u32::from(it[1]));
    // Modulo 0xffff, the words of a valid header add up to nothing.
    peer[14..].copy_from_slice(&((0xffff - sum % 0xffff) as u16).to_be_bytes());

    let how = Post {
        dgid: Some(peer),
        ..Post::REQUEST
    };
    let request = agent.send(&get(agent.tid(1)), how);
    let response = rig.sent().mad.response();
    rig.inject_routed(Meta::from_peer(&response), Some(grh(peer, own)), &response);
    assert_answered(&agent, request);
}

/// V14: hfi1 keeps the MTU in an address handle, and the fabric manager may change it.
fn v14_each_send_on_opa_has_a_new_address_handle() {
    let rig = Rig::shaped(shape::OPA);
    let (umad, id) = open_with(&rig, Registration::client(1));
    for tid in 0..3 {
        umad.send(id.to(PEER, 1).waiting(NEVER_MS, 0), &get(tid));
        umad.send(id.to(PEER, 1), &get(tid).response());
        rig.settle(1);
    }
    assert_eq!(rig.get(Reg::AhsCreated), 9);
}

/// D4, V15: the device writes only the second half of the GRH's place, as for RoCE over IPv4.
fn v15_an_ipv4_packet_shows_nothing_of_an_earlier_grh() {
    let rig = Rig::new();
    let (unwanted, wanted) = (get(1).with_method(method::SEND), get(2));
    for _ in 0..RECV_DEPTH + 10 {
        rig.inject_routed(Meta::from_peer(&unwanted), Some([0xff; GRH_LEN]), &unwanted);
    }
    let agent = Agent::new(&rig, get_server());
    let mut header = [0; GRH_LEN];
    header[20..].fill(0x45);
    rig.inject_routed(Meta::from_peer(&wanted), Some(header), &wanted);
    assert_eq!(agent.received().report.grh, header);
}

cases![
    v6_v10_each_qp_has_one_cq_on_the_first_vector,
    v7_a_window_of_segments_is_posted_one_at_a_time,
    v8_a_long_run_of_receives_overruns_no_cq,
    v9_a_mad_is_whole_if_the_byte_count_leaves_out_the_grh,
    v11_a_qp_that_cannot_be_destroyed_keeps_its_buffers,
    v13_gids_on_infiniband_are_never_taken_for_ipv4,
    v14_each_send_on_opa_has_a_new_address_handle,
    v15_an_ipv4_packet_shows_nothing_of_an_earlier_grh,
];
