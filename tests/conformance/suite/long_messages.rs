// SPDX-License-Identifier: GPL-2.0

//! RMPP messages of many segments. The Rust core posts those in chains, and keeps them in blocks.

use crate::extended::*;

fn server() -> Registration {
    Registration::server(class::SA, &[method::SET]).with_rmpp()
}

fn message(segments: usize) -> Mad {
    Mad::new(class::SA, method::SET)
        .with_tid(segments as u64)
        .with_rmpp_data(segments * SEGMENT - 9)
}

/// K17, R9. The lengths lie around the start and the end of the first block.
fn every_segment_is_linked_whole() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, server());
    for count in [32, 33, 34, 45, 46, 47] {
        let segments = message(count).segments();
        segments.iter().for_each(|segment| rig.inject(segment));
        assert_eq!(agent.received().mads, segments);
    }
}

/// R5.
fn segments_out_of_order_fall_into_place() {
    let rig = Rig::new();
    let (umad, _) = open_with(&rig, server());
    let mut segments = message(62).segments();
    segments[35..50].reverse();
    segments.insert(55, segments[52].clone());
    segments.iter().for_each(|segment| rig.inject(segment));
    assert_eq!(umad.receive().mad.data(), message(62).data());
}

fn a_listener_gets_its_own_copy() {
    let listener = server().with_flags(LISTEN);
    let Some(rig) = rig_for(0, listener.only(&[])) else {
        return;
    };
    let files = [server(), listener].map(|wanted| open_with(&rig, wanted).0);
    (message(60).segments().iter()).for_each(|segment| rig.inject(segment));
    for file in files {
        assert_eq!(file.receive().mad.data(), message(60).data());
    }
}

/// D13, K11. The C core posts one segment at a time.
fn a_refusal_within_a_window_ends_the_transfer_and_frees_its_slots() {
    if !rust_core() {
        return;
    }
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1).with_rmpp());
    // Together, more segments are refused than the send queue has slots.
    for tid in 0..SEND_DEPTH / 8 {
        let mad = message(40).with_tid(agent.tid(tid));
        let (buffer, segments) = (agent.send(&mad, Post::waiting(0, 100)), mad.segments());
        assert_eq!(rig.sent().mad, segments[0]);
        rig.set(Reg::FailPost, 4_u32);
        rig.inject(&segments[0].ack(1, 40));
        assert_completes(&agent, buffer, status::LOC_QP_OP_ERR);
        let sent: Vec<_> = rig.settle(1).into_iter().map(|sent| sent.mad).collect();
        assert_eq!(sent, segments[1..4]);
    }
}

cases![
    every_segment_is_linked_whole,
    segments_out_of_order_fall_into_place,
    a_listener_gets_its_own_copy,
    a_refusal_within_a_window_ends_the_transfer_and_frees_its_slots,
];
