// SPDX-License-Identifier: GPL-2.0

//! Notices, and the subscriptions that bring them.

use mad_proto::{
    inform::Records,
    notice::{trap, BadInterest, Interest, Notice},
    registration::{Claim, Role},
    sa::{self, InformInfo, NodeRecord, PortInfoRecord, SaHeader},
    subscription::{Answer, Full, InformRequest, Status, Step, Subscriptions, MAX_PORT_TRAPS},
    wire::{class, method, Mad},
};
use mad_sim::TestHeap;
use zerocopy::IntoBytes;

const ALL_GIDS: ([u8; 16], [u8; 16]) = ([0; 16], [0; 16]);

fn listener() -> Claim {
    Claim {
        class: class::SA,
        version: sa::VERSION,
        methods: 1 << method::REPORT,
        role: Role::Listener,
        ..Claim::default()
    }
}

fn report(trap: u16, at: usize, details: &[u8]) -> Mad {
    let mut report = Notice::gap_report();
    report.as_mut_bytes()[60..62].copy_from_slice(&trap.to_be_bytes());
    report.as_mut_bytes()[66 + at..][..details.len()].copy_from_slice(details);
    report
}

fn subscriptions() -> Subscriptions<TestHeap> {
    Subscriptions::new(&TestHeap::default(), 0).unwrap()
}

#[track_caller]
fn request(traps: &mut Subscriptions<TestHeap>, now: u64) -> InformRequest {
    match traps.step(&mut Records::default(), now) {
        Step::Send(request) => request,
        other => panic!("{other:?}"),
    }
}

/// Accepts every request that is due, and lists them.
fn accept_all(traps: &mut Subscriptions<TestHeap>, now: u64) -> Vec<(u16, bool)> {
    let next = || match traps.step(&mut Records::default(), now) {
        Step::Send(request) => {
            traps.answered(request, Answer::Accepted, now);
            Some((request.trap, request.subscribe))
        }
        _ => None,
    };
    std::iter::from_fn(next).collect()
}

#[test]
fn attributes_have_their_wire_sizes() {
    assert_eq!(size_of::<Notice>(), 80);
    assert_eq!(size_of::<InformInfo>(), 36);
    assert_eq!(size_of::<sa::InformInfoRecord>(), 60);
    assert_eq!(size_of::<sa::PathRecord>(), 64);
    assert_eq!(size_of::<SaHeader>(), 20);
    assert_eq!(size_of::<NodeRecord>(), 108);
    assert_eq!(size_of::<PortInfoRecord>(), 68);
}

#[test]
fn a_table_is_read_by_its_own_stride() {
    let lids = |words: u16, data: &[u8]| {
        let header = SaHeader {
            attribute_offset: words.into(),
            ..SaHeader::default()
        };
        sa::records::<PortInfoRecord>(&header, data)
            .map(|all| all.map(|port| port.lid.get()).collect::<Vec<_>>())
    };
    let mut data = [0; 80 + 68];
    (data[1], data[81]) = (5, 6);
    assert_eq!(lids(10, &data), Some(vec![5, 6]));
    assert_eq!(lids(10, &data[..147]), Some(vec![5]));
    assert_eq!(lids(0, &[]), Some(vec![]));
    assert_eq!(lids(0, &data), None);
    assert_eq!(lids(8, &data), None);
}

#[test]
fn each_range_limits_the_notices_of_its_kind() {
    let interest = Interest::new(
        Some(&listener()),
        &[65, 128, 144],
        (5, 6),
        ([2; 16], [3; 16]),
    );
    let interest = interest.unwrap().unwrap();
    for (value, wanted) in [(1, false), (2, true), (3, true), (4, false)] {
        assert_eq!(interest.wants(&report(65, 6, &[value; 16])), wanted);
        assert_eq!(interest.wants(&report(128, 0, &[0, value + 3])), wanted);
        assert_eq!(interest.wants(&report(144, 2, &[0, value + 3])), wanted);
    }
    assert!(!interest.wants(&report(64, 6, &[2; 16])));
    assert!(!interest.wants(&report(trap::GAP, 0, &[])));
    let mut vendors = report(65, 6, &[2; 16]);
    vendors.as_mut_bytes()[56] &= 0x7f;
    assert!(!interest.wants(&vendors));
}

#[test]
fn unfit_subscriptions_are_told_apart() {
    let error =
        |claim, traps: &[u16], lids| Interest::new(Some(&claim), traps, lids, ALL_GIDS).err();
    assert_eq!(error(listener(), &[64; 16], (0, 0)), None);
    assert_eq!(
        error(listener(), &[64; 17], (0, 0)),
        Some(BadInterest::TooMany)
    );
    assert_eq!(
        error(listener(), &[64, 259], (0, 0)),
        Some(BadInterest::NeedsKey)
    );
    assert_eq!(
        error(listener(), &[trap::GAP], (0, 0)),
        Some(BadInterest::Invalid)
    );
    assert_eq!(error(listener(), &[64], (2, 1)), Some(BadInterest::Invalid));
    assert_eq!(error(listener(), &[], (1, 2)), Some(BadInterest::Invalid));
    let owner = Claim {
        role: Role::Owner,
        ..listener()
    };
    assert_eq!(error(owner, &[64], (0, 0)), Some(BadInterest::Invalid));
}

#[test]
fn clients_share_a_subscription_until_the_last_leaves() {
    let traps = &mut subscriptions();
    traps.add(&[64, 65]).unwrap();
    traps.add(&[65, 65]).unwrap();
    assert_eq!(traps.epoch(&[65]), None);
    assert_eq!(accept_all(traps, 0), [(64, true), (65, true)]);
    let epoch = traps.epoch(&[65]);
    traps.remove(&[64, 65]);
    assert_eq!(accept_all(traps, 0), [(64, false)]);
    assert!(epoch.is_some() && traps.epoch(&[65]) == epoch);
    traps.remove(&[65, 65]);
    assert_eq!(accept_all(traps, 0), [(65, false)]);
    assert_eq!(traps.step(&mut Records::default(), 0), Step::Done);
}

#[test]
fn an_answer_from_before_a_renewal_does_not_count() {
    let traps = &mut subscriptions();
    traps.add(&[64]).unwrap();
    accept_all(traps, 0);
    let first = traps.epoch(&[64]);
    traps.renew(&mut Records::default());
    let to_old_sa = request(traps, 0);
    traps.renew(&mut Records::default());
    traps.answered(to_old_sa, Answer::Accepted, 0);
    assert_eq!(traps.epoch(&[64]), None);
    assert_eq!(accept_all(traps, 0), [(64, true)]);
    assert!(traps.epoch(&[64]) > first);
}

#[test]
fn clients_may_come_and_go_during_a_request() {
    for answer in [Answer::Accepted, Answer::Refused, Answer::Missing] {
        let traps = &mut subscriptions();
        traps.add(&[64]).unwrap();
        let subscribe = request(traps, 0);
        traps.remove(&[64]);
        traps.answered(subscribe, answer, 0);
        let unsubscribe = request(traps, 0);
        assert!(!unsubscribe.subscribe);
        traps.add(&[64]).unwrap();
        assert_eq!(traps.epoch(&[64]), None);
        traps.answered(unsubscribe, answer, 0);
        assert_eq!(accept_all(traps, 0), [(64, true)]);
    }
}

#[test]
fn a_silent_sa_is_asked_ever_less_often_and_left_after_three_farewells() {
    let traps = &mut subscriptions();
    traps.add(&[64]).unwrap();
    let mut now = 0;
    let mut fail = |traps: &mut Subscriptions<TestHeap>| {
        let request = request(traps, now);
        traps.answered(request, Answer::Missing, now);
        let Step::Wait(until) = traps.step(&mut Records::default(), now) else {
            return None;
        };
        Some(until - std::mem::replace(&mut now, until))
    };
    let pauses: Vec<_> = (0..300).map(|_| fail(traps).unwrap()).collect();
    assert_eq!(pauses[..3], [500, 1000, 2000]);
    assert!(pauses[5..].iter().all(|&pause| pause == 16_000));
    traps.remove(&[64]);
    assert_eq!([(); 3].map(|()| fail(traps)), [Some(500), Some(1000), None]);
}

#[test]
fn a_refused_trap_holds_up_no_other() {
    let traps = &mut subscriptions();
    traps.add(&[1, 64]).unwrap();
    let refused = request(traps, 0);
    assert_eq!(
        traps.answered(refused, Answer::Refused, 0),
        Some(Status::Refused)
    );
    assert_eq!(traps.describe(0), Some((1, 1, Status::Refused)));
    assert_eq!(accept_all(traps, 0), [(64, true)]);
    let partly = traps.epoch(&[1, 64]);
    assert!(partly.is_some() && traps.epoch(&[1]).is_none());
    let again = request(traps, 500);
    assert_eq!(traps.answered(again, Answer::Refused, 500), None);
    assert_eq!(accept_all(traps, 1500), [(1, true)]);
    assert!(traps.epoch(&[1, 64]) > partly);
}

#[test]
fn a_full_port_refuses_a_client_whole() {
    let traps = &mut subscriptions();
    traps
        .add(&Vec::from_iter(1..MAX_PORT_TRAPS as u16))
        .unwrap();
    accept_all(traps, 0);
    assert_eq!(traps.add(&[1, 100, 101]), Err(Full));
    assert_eq!(accept_all(traps, 0), []);
    traps.remove(&[1]);
    assert_eq!(accept_all(traps, 0), [(1, false)]);
}
