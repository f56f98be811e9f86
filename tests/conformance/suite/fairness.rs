// SPDX-License-Identifier: GPL-2.0

//! How a server's unread requests are shared among peers (U9).

use crate::{flood::*, madctl::assert_logged, rig::*};
use conformance::umad::HEADER_LEN;
use serde_json::json;

const OTHER: u16 = 9;

fn inject_from(rig: &Rig, lid: u16, mad: &Mad) {
    let meta = Meta {
        slid: lid.into(),
        ..Meta::from_peer(mad)
    };
    rig.inject_as(meta, mad);
}

/// The sender and the TID of the next request.
fn next(umad: &Umad) -> (u16, u64) {
    let Record { header, mad } = umad.receive();
    (header.lid.get(), mad.tid())
}

fn peers_with_one_request_each_are_read_in_order_of_arrival() {
    let rig = Rig::new();
    let (umad, _) = open_with(&rig, get_server());
    let lids = [5, 900, 3, 77, 4];
    lids.iter().for_each(|&lid| inject_from(&rig, lid, &get(1)));
    rig.settle(1);
    assert_eq!(lids.map(|_| next(&umad).0), lids);
}

fn a_request_passes_another_peers_backlog() {
    let rig = Rig::new();
    let (umad, _) = open_with(&rig, get_server());
    (0..300).for_each(|tid| rig.inject(&get(tid)));
    assert_eq!([next(&umad), next(&umad)], [(PEER, 0), (PEER, 1)]);
    for tid in 2..100 {
        inject_from(&rig, OTHER, &get(tid));
        rig.settle(1);
        assert_eq!([next(&umad), next(&umad)], [(OTHER, tid), (PEER, tid)]);
    }
}

fn peers_with_backlogs_take_turns_and_each_keeps_its_order() {
    let rig = Rig::new();
    let (umad, _) = open_with(&rig, get_server());
    // This one waits behind nothing, and so counts against nobody.
    inject_from(&rig, 1, &get(0));
    for lid in [PEER, OTHER] {
        (0..50).for_each(|tid| inject_from(&rig, lid, &get(tid)));
    }
    rig.settle(1);
    assert_eq!(next(&umad), (1, 0));
    for tid in 0..50 {
        assert_eq!([next(&umad), next(&umad)], [(PEER, tid), (OTHER, tid)]);
    }
}

fn a_stream_of_newcomers_does_not_starve_a_backlog() {
    let rig = Rig::new();
    let (umad, _) = open_with(&rig, get_server());
    (0..20).for_each(|tid| rig.inject(&get(tid)));
    let senders = (100..160).map(|lid| {
        inject_from(&rig, lid, &get(0));
        rig.settle(1);
        next(&umad).0
    });
    let served = senders.filter(|&lid| lid == PEER).count();
    assert!(served >= 4, "{served} of the backlog");
}

/// U10.
fn a_record_that_did_not_fit_stays_ahead_of_newcomers() {
    let rig = Rig::new();
    let (umad, _) = open_with(&rig, get_server());
    (0..10).for_each(|tid| rig.inject(&get(tid)));
    rig.settle(1);
    (0..5).for_each(|tid| assert_eq!(next(&umad), (PEER, tid)));
    assert_eq!(errno(umad.read(&mut [0; HEADER_LEN + 100])), EINVAL);
    inject_from(&rig, OTHER, &get(0));
    rig.settle(1);
    assert_eq!([next(&umad), next(&umad)], [(PEER, 5), (OTHER, 0)]);
}

/// Has [`PEER`] overfill a file that keeps at most `mib` of `request`, and then another peer ask.
fn assert_only_the_flooder_loses(request: &Mad, mib: u32) {
    const QUERIES: u64 = 200;
    let (rig, qp) = (unrecorded(shape::OPA), class::qp(request.class()));
    let (umad, _) = open_with(&rig, Registration::server(request.class(), &[method::GET]));
    let flood = (mib << 20) / OPA_MAD_LEN as u32;
    rig.flood(request, flood);
    wait_until("the file is full", || {
        counter(&rig, "drop_unread_limit") > 0
    });
    for tid in 0..QUERIES {
        inject_from(&rig, OTHER, &request.clone().with_tid(tid));
        rig.flood(request, 3);
    }
    drain_qp(&rig, qp);

    let early = (0..2 * QUERIES + 2).map(|_| next(&umad));
    let others = early.filter(|&(lid, _)| lid == OTHER).map(|(_, tid)| tid);
    assert_eq!(Vec::from_iter(others), Vec::from_iter(0..QUERIES));
    let read = 2 * QUERIES + 2 + unread(&umad);
    let lost = u64::from(flood) + 4 * QUERIES - read;
    rig.assert_counted("drop_unread_limit", lost);
    assert_logged(
        &rig,
        json!({"reason": "unread_limit", "lid": PEER, "count": lost}),
    );
}

fn a_full_file_loses_only_the_heaviest_senders_requests() {
    assert_only_the_flooder_loses(&Mad::new(class::BOARD, method::GET), 64);
}

/// In a guest of up to 1 GiB, the host's limit for QP0 comes before the file's.
fn a_full_host_loses_only_the_heaviest_senders_requests() {
    assert_only_the_flooder_loses(&Mad::new(class::SM, method::GET), 16);
}

fn a_flood_on_qp1_does_not_delay_an_smp() {
    let rig = Rig::new();
    let (umad, _) = open_with(&rig, get_server());
    let smi = umad.agent(Registration::server(class::SM, &[method::GET]));
    rig.flood(&get(1), 300);
    rig.settle(1);
    assert_eq!([next(&umad), next(&umad)], [(PEER, 1); 2]);
    rig.inject(&Mad::new(class::SM, method::GET));
    rig.settle(0);
    assert_eq!(umad.receive().header.id, smi.0);
}

cases![
    peers_with_one_request_each_are_read_in_order_of_arrival,
    a_request_passes_another_peers_backlog,
    peers_with_backlogs_take_turns_and_each_keeps_its_order,
    a_stream_of_newcomers_does_not_starve_a_backlog,
    a_record_that_did_not_fit_stays_ahead_of_newcomers,
    a_full_file_loses_only_the_heaviest_senders_requests,
    a_full_host_loses_only_the_heaviest_senders_requests,
    a_flood_on_qp1_does_not_delay_an_smp,
];
