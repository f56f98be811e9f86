// SPDX-License-Identifier: GPL-2.0

//! Subscriptions to notices, with the test as the SA.

use crate::{
    extended::*,
    madctl::{only, MADCTL},
};
use serde_json::{json, Value};
use std::process::Command;

const INFORM_INFO: u16 = 3;
const INFORM_INFO_RECORD: u16 = 0xf3;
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
struct Sa<'a> {
    rig: &'a Rig,
    answered: Vec<u64>,
    /// The InformInfo of each record, and the partition that it was made in.
    records: Vec<(u32, Vec<u8>)>,
}

impl<'a> Sa<'a> {
    fn new(rig: &'a Rig) -> Self {
        Self {
            rig,
            answered: Vec::new(),
            records: Vec::new(),
        }
    }

    /// The next request for an attribute, within `wait` of the packet before.
    #[track_caller]
    fn next(&mut self, attribute: u16, wait: Duration) -> Captured {
        loop {
            let sent = self.rig.sent_within(wait).expect("a request for the SA");
            if sent.mad.attr() == attribute && !self.answered.contains(&sent.mad.tid()) {
                self.answered.push(sent.mad.tid());
                return sent;
            }
        }
    }

    /// Answers the next InformInfo with a status, and gives its partition. It must be for this LID,
    /// trap and direction.
    #[track_caller]
    fn answer(&mut self, expected: (u16, u16, bool), status: u16) -> u32 {
        let Captured { meta, mad, .. } = self.next(INFORM_INFO, PATIENCE);
        assert_eq!((meta.dlid as u16, word(&mad, 82), mad[79] == 1), expected);
        assert_eq!(
            (mad.class(), mad.version(), mad.method()),
            (class::SA, 2, method::SET)
        );
        if status == 0 {
            let record = (
                meta.pkey_index,
                mad.clone().with_bytes(79, &[1])[56..92].to_vec(),
            );
            self.records.retain(|other| *other != record);
            self.records.extend(expected.2.then_some(record));
        }
        let response = mad.response().with_status(status);
        let arrival = Meta {
            pkey_index: meta.pkey_index,
            ..Meta::from_peer(&response)
        };
        self.rig.inject_as(arrival, &response);
        meta.pkey_index
    }

    #[track_caller]
    fn accept(&mut self, trap: u16, subscribe: bool) -> u32 {
        self.answer((PEER, trap, subscribe), 0)
    }

    /// Answers the next query for the port's records, of which one MAD holds three.
    #[track_caller]
    fn list_within(&mut self, wait: Duration) {
        let (query, gid) = (self.next(INFORM_INFO_RECORD, wait).mad, self.rig.gid(0));
        assert_eq!(
            (query.method(), query[55], &query[56..72]),
            (method::GET_TABLE, 1, &gid[..])
        );
        let mut table = query
            .response()
            .with_bytes(44, &[0, 8])
            .with_bytes(56, &[0; 200]);
        for (at, (_, info)) in (56..).step_by(64).zip(&self.records) {
            table = table.with_bytes(at, &gid).with_bytes(at + 24, info);
        }
        self.rig.inject(&table);
    }

    /// Asserts the gap notice that follows the last acceptance, and answers the check after it.
    #[track_caller]
    fn conclude(&mut self, file: &Umad) {
        self.list_within(PATIENCE);
        assert_gap(file);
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
    let mut sa = Sa::new(&rig);
    let first = open_ext(&rig, to(&[64, 65]));
    sa.accept(64, true);
    assert!(first.receive_within(GLANCE).is_none());
    sa.accept(65, true);
    sa.conclude(&first);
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
    let mut sa = Sa::new(&rig);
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
    sa.conclude(&file);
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
    let mut sa = Sa::new(&rig);
    let file = open_ext(&rig, to(&[65]));
    sa.accept(65, true);
    sa.conclude(&file);
    for event in EVENTS {
        rig.set(Reg::Event, event);
        sa.accept(65, true);
        sa.conclude(&file);
    }
    rig.set(Reg::SmLid, 9u16);
    sa.answer((9, 65, true), 0);
    sa.conclude(&file);
}

fn wait_for_an_sm_and_outlast_a_refusal() {
    let Some(rig) = rig() else { return };
    let mut sa = Sa::new(&rig);
    rig.set(Reg::SmLid, 0u16);
    let file = open_ext(&rig, to(&[65]));
    assert!(file.receive_within(GLANCE).is_none());
    rig.set(Reg::SmLid, PEER);
    sa.answer((PEER, 65, true), 0x0200);
    assert!(file.receive_within(GLANCE).is_none());
    sa.accept(65, true);
    sa.conclude(&file);
}

/// Asserts that of these Reports, each with a TID of its own, the subscriber hears the first of
/// every `copies`.
#[track_caller]
fn assert_heard_once(rig: &Rig, file: &Umad, about: u8, copies: usize) {
    let tids = (0..2 * copies as u64).map(|n| u64::from(about) * 100 + n);
    let reports: Vec<_> = tids
        .map(|tid| report(tid, 65).with_bytes(87, &[about]))
        .collect();
    reports.iter().for_each(|report| rig.inject(report));
    for report in reports.iter().step_by(copies) {
        assert_eq!(&file.receive().mad, report);
    }
    assert!(file.receive_within(GLANCE).is_none());
}

/// A subscriber to trap 65, on a port that knows what the SA has.
fn settled(rig: &Rig) -> (Sa<'_>, Umad) {
    let (mut sa, file) = (Sa::new(rig), open_ext(rig, to(&[65])));
    sa.accept(65, true);
    sa.conclude(&file);
    await_check(&mut sa);
    (sa, file)
}

/// Waits until the port has taken in the last table, which it does before its next request.
fn await_check(sa: &mut Sa<'_>) {
    let other = open_ext(sa.rig, to(&[1]));
    sa.accept(1, true);
    sa.conclude(&other);
    drop(other);
    sa.accept(1, false);
}

fn f47_a_silent_loss_is_found_and_told() {
    let Some(rig) = rig() else { return };
    let (mut sa, file) = settled(&rig);
    assert!(file.receive_within(GLANCE).is_none());
    sa.records.clear();
    sa.list_within(Duration::from_secs(120));
    sa.accept(65, true);
    assert_gap(&file);
}

fn f48_the_record_of_a_moved_partition_is_removed() {
    let Some(rig) = rig() else { return };
    let (mut sa, file) = settled(&rig);
    rig.set(Reg::Pkey0, 0x8001u16);
    rig.set(Reg::Pkey1, 0xffffu16);
    rig.set(Reg::Event, 12u32);
    assert_eq!(sa.accept(65, true), 1);
    sa.conclude(&file);
    assert_eq!(sa.accept(65, false), 0);
    assert_eq!(sa.accept(65, true), 1);
    sa.conclude(&file);
    assert_eq!(sa.records.len(), 1);
}

fn f49_another_programs_record_doubles_nothing() {
    let Some(rig) = rig() else { return };
    let (mut sa, file) = settled(&rig);
    assert_heard_once(&rig, &file, 1, 1);

    let (other, id) = open_with(&rig, Registration::client(1));
    let mut set = Mad::new(class::SA, method::SET)
        .with_version(2)
        .with_attr(INFORM_INFO);
    set = set.with_bytes(56, &sa.records[0].1).with_bytes(87, &[18]);
    let set = set.with_tid(1).with_bytes(79, &[1]);
    other.send(id.to(PEER, 1).waiting(NEVER_MS, 0), &set);
    sa.accept(65, true);
    other.receive();
    sa.list_within(PATIENCE);
    assert_heard_once(&rig, &file, 2, 2);
}

fn f56_madctl_tells_waiting_from_refused_and_in_force() {
    let Some(rig) = rig() else { return };
    let (mut sa, file) = (Sa::new(&rig), open_ext(&rig, to(&[65])));
    let show = |object| -> Vec<Value> {
        let words = ["-j", object, "show", "-l", rig.device.name()];
        serde_json::from_slice(&Command::new(MADCTL).args(words).output().unwrap().stdout).unwrap()
    };
    // A port where no SA runs answers "unsupported".
    for (status, state) in [
        (UNSUPPORTED, "waiting"),
        (0x0200, "refused"),
        (0, "in-force"),
    ] {
        wait_until(state, || {
            sa.answer((PEER, 65, true), status);
            if status == 0 {
                sa.conclude(&file);
            }
            only(&show("notice"), json!({"trap": 65, "clients": 1}))["state"] == state
                && only(&show("agent"), json!({"traps": ["65"]}))["subscription"] == state
        });
    }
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
    f47_a_silent_loss_is_found_and_told,
    f48_the_record_of_a_moved_partition_is_removed,
    f49_another_programs_record_doubles_nothing,
    f56_madctl_tells_waiting_from_refused_and_in_force,
    do_not_hold_up_the_removal_of_the_device,
    are_refused_with_a_precise_errno,
];
