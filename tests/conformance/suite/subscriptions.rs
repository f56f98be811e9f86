// SPDX-License-Identifier: GPL-2.0

//! Subscriptions to notices, with the test as the SA.

use crate::extended::*;

const INFORM_INFO: u16 = 3;
const GAP: u16 = 0xffff;
/// Port active, LID change, P_Key change, SM change and client re-register.
const EVENTS: [u32; 5] = [9, 11, 12, 13, 17];

fn to(traps: &[u16]) -> RequestExt {
    reports(LISTEN).subscribed(traps)
}

/// A port whose SM is at [`PEER`].
fn rig() -> Option<Rig> {
    rig_for(shape::SA, to(&[64])).inspect(|rig| rig.set(Reg::SmLid, PEER))
}

fn word(mad: &Mad, at: usize) -> u16 {
    u16::from_be_bytes([mad[at], mad[at + 1]])
}

/// The SA, which tells new requests from the repeats that a slow host causes.
struct Sa<'a>(&'a Rig, Vec<u64>);

impl Sa<'_> {
    /// Answers the next InformInfo with a status. It must be for this LID, trap and direction.
    #[track_caller]
    fn answer(&mut self, expected: (u16, u16, bool), status: u16) {
        let is_new =
            |sent: &Captured| sent.mad.attr() == INFORM_INFO && !self.1.contains(&sent.mad.tid());
        let Captured { meta, mad, .. } = std::iter::repeat_with(|| self.0.sent())
            .find(is_new)
            .unwrap();
        assert_eq!((meta.dlid as u16, word(&mad, 82), mad[79] == 1), expected);
        assert_eq!(
            (mad.class(), mad.version(), mad.method()),
            (class::SA, 2, method::SET)
        );
        self.1.push(mad.tid());
        self.0.inject(&mad.response().with_status(status));
    }

    #[track_caller]
    fn accept(&mut self, trap: u16, subscribe: bool) {
        self.answer((PEER, trap, subscribe), 0);
    }
}

#[track_caller]
fn assert_gap(file: &Umad) {
    let record = file.receive();
    assert_eq!(
        (record.header.lid.get(), record.mad),
        (0xffff, report(0, GAP))
    );
}

fn are_counted_and_end_with_the_last_client() {
    let Some(rig) = rig() else { return };
    let mut sa = Sa(&rig, Vec::new());
    let first = open_ext(&rig, to(&[64, 65]));
    sa.accept(64, true);
    assert!(first.receive_within(GLANCE).is_none());
    sa.accept(65, true);
    assert_gap(&first);
    let second = open_ext(&rig, to(&[65]));
    assert_gap(&second);

    drop(first);
    sa.accept(64, false);
    rig.inject(&report(1, 65));
    assert_eq!(second.receive().mad, report(1, 65));
    drop(second);
    sa.accept(65, false);
}

fn bring_only_their_traps_and_ranges() {
    let Some(rig) = rig() else { return };
    let mut sa = Sa(&rig, Vec::new());
    let file = open_ext(
        &rig,
        RequestExt {
            lids: [5, 6],
            gids: [PEER_GID; 2],
            ..to(&[65, 144])
        },
    );
    sa.accept(65, true);
    sa.accept(144, true);
    assert_gap(&file);
    let about_gid = |tid, gid: [u8; 16]| report(tid, 65).with_bytes(72, &gid);
    let about_lid = |tid, lid| report(tid, 144).with_bytes(68, &[0, lid]);
    let unwanted = [
        report(1, 64),
        report(2, GAP),
        about_gid(3, OTHER_GID),
        about_lid(4, 7),
    ];
    let wanted = [about_gid(5, PEER_GID), about_lid(6, 6)];
    for report in unwanted.iter().chain(&wanted) {
        assert!(rig.answers_to(report).contains(&report.response()));
    }
    assert_eq!([file.receive().mad, file.receive().mad], wanted);
}

fn are_renewed_after_events_and_for_a_new_sm() {
    let Some(rig) = rig() else { return };
    let mut sa = Sa(&rig, Vec::new());
    let file = open_ext(&rig, to(&[65]));
    sa.accept(65, true);
    assert_gap(&file);
    for event in EVENTS {
        rig.set(Reg::Event, event);
        sa.accept(65, true);
        assert_gap(&file);
    }
    rig.set(Reg::SmLid, 9u16);
    sa.answer((9, 65, true), 0);
    assert_gap(&file);
}

fn wait_for_an_sm_and_outlast_a_refusal() {
    let Some(rig) = rig() else { return };
    let mut sa = Sa(&rig, Vec::new());
    rig.set(Reg::SmLid, 0u16);
    let file = open_ext(&rig, to(&[65]));
    assert!(file.receive_within(GLANCE).is_none());
    rig.set(Reg::SmLid, PEER);
    sa.answer((PEER, 65, true), 0x0200);
    assert!(file.receive_within(GLANCE).is_none());
    sa.accept(65, true);
    assert_gap(&file);
}

fn do_not_hold_up_the_removal_of_the_device() {
    let Some(rig) = rig() else { return };
    let file = open_ext(&rig, to(&[65]));
    while rig.sent().mad.attr() != INFORM_INFO {}
    rig.remove();
    assert_ne!(file.poll(libc::POLLIN, PATIENCE) & libc::POLLERR, 0);
}

fn are_refused_with_a_precise_errno() {
    let Some(rig) = rig() else { return };
    let umad = Umad::open(&rig);
    for (request, expected) in [
        (to(&[64, 256]), libc::ENOKEY),
        (to(&[GAP]), EINVAL),
        (reports(0).subscribed(&[64]), EINVAL),
        (get_server().with_flags(LISTEN).subscribed(&[64]), EINVAL),
        (Registration::client(1).subscribed(&[64]), EINVAL),
        (
            RequestExt {
                lids: [2, 1],
                ..to(&[64])
            },
            EINVAL,
        ),
        (
            RequestExt {
                lids: [1, 2],
                ..to(&[])
            },
            EINVAL,
        ),
    ] {
        assert_eq!(errno(umad.register_ext(request)), expected, "{request:?}");
    }
    for first in [0, 16, 32, 48] {
        umad.register_ext(to(&Vec::from_iter(first..first + 16)))
            .unwrap();
    }
    assert_eq!(errno(umad.register_ext(to(&[1, 64]))), ENOSPC);
    assert_eq!(umad.register_ext(to(&[1])).unwrap(), AgentId(4));

    let without_sa = Rig::new();
    assert_eq!(
        errno(Umad::open(&without_sa).register_ext(to(&[64]))),
        EOPNOTSUPP
    );
}

cases![
    are_counted_and_end_with_the_last_client,
    bring_only_their_traps_and_ranges,
    are_renewed_after_events_and_for_a_new_sm,
    wait_for_an_sm_and_outlast_a_refusal,
    do_not_hold_up_the_removal_of_the_device,
    are_refused_with_a_precise_errno,
];
