// SPDX-License-Identifier: GPL-2.0

//! What readers have yet to read: how much it takes, who loses when it is too much, and what the
//! loser hears of that.

use crate::{extended::*, flood::*};
use conformance::umad::HEADER_LEN;

const GAP: u16 = 0xffff;

/// V20.
fn f53_memory_grows_with_a_message_and_not_with_its_listeners() {
    let [a, b] = Rig::pair(0, 0);
    let wanted = Registration::server(class::VENDOR, &[method::SEND]).with_rmpp();
    let listeners = [(); 256].map(|()| open_with(&b, wanted.with_flags(LISTEN)).0);
    let (owner, _) = open_with(&b, wanted);
    let (sender, id) = open_with(&a, Registration::client(1).with_rmpp());
    let message = with_mib(Mad::new(class::VENDOR, method::SEND), 4);
    let growth = Growth::start();
    sender.send(id.to(b.lid(), 1).waiting(0, 10), &message);
    for file in &listeners {
        assert_ne!(file.poll(libc::POLLIN, PATIENCE), 0);
    }
    growth.assert_below(16);
    for file in [&listeners[0], &owner, &listeners[255]] {
        assert!(file.receive().mad.data() == message.data());
    }
    drop(listeners);
    wait_until("the message is freed", || growth.mib() < 3);
}

/// Floods `rig` with Reports whose TIDs count up from `first`, and gives the next one.
fn flood_reports(rig: &Rig, first: u64, count: u64) -> u64 {
    let mut mad = report(0, 64);
    for tid in first..first + count {
        mad = mad.with_tid(tid);
        rig.inject(&mad);
    }
    drain(rig);
    first + count
}

/// Follows the notices of [`flood_reports`].
struct Follower {
    next: u64,
    has_gap: bool,
    heard: u64,
}

impl Follower {
    fn from(next: u64) -> Self {
        let (has_gap, heard) = (false, 0);
        Self {
            next,
            has_gap,
            heard,
        }
    }

    /// Asserts that a gap notice stands exactly where notices are missing.
    #[track_caller]
    fn hear(&mut self, mad: &[u8]) {
        if mad[..MAD_LEN] == report(0, GAP)[..] {
            self.has_gap = true;
            return;
        }
        let tid = u64::from_be_bytes(*mad[8..].first_chunk().unwrap());
        assert!(tid >= self.next, "notice {tid} again");
        assert_eq!(tid > self.next, self.has_gap, "at notice {tid}");
        (self.next, self.has_gap, self.heard) = (tid + 1, false, self.heard + 1);
    }

    /// Reads until it has been told of everything before `end`, in one way or the other.
    #[track_caller]
    fn catch_up(&mut self, file: &Umad, end: u64) {
        let mut buffer = [0; HEADER_LEN + OPA_MAD_LEN];
        while (self.next < end && !self.has_gap) || file.poll(libc::POLLIN, GLANCE) != 0 {
            next_status(file, &mut buffer);
            self.hear(&buffer[HEADER_LEN..]);
        }
    }
}

/// More than the host keeps for listeners, in the buffers of an OPA port.
fn too_many_copies() -> u64 {
    (memory_mib() << 20) / 32 / OPA_MAD_LEN as u64
}

fn f46_a_loss_in_a_file_is_followed_by_a_gap_notice() {
    let rig = unrecorded(shape::OPA);
    let (file, _) = open_with(&rig, reports(LISTEN));
    let end = flood_reports(&rig, 1, too_many_copies());
    let mut follower = Follower::from(1);
    follower.catch_up(&file, end);
    assert!(follower.has_gap && follower.heard > too_many_copies() / 2);

    let end = flood_reports(&rig, end, 1);
    follower.catch_up(&file, end);
    assert_eq!(follower.next, end);
    assert_eq!(
        follower.heard + counter(&rig, "drop_unread_limit") + counter(&rig, "drop_listener_full"),
        end - 1
    );
}

fn f46_the_file_that_holds_most_loses_first_and_hears_of_it() {
    let [full, other] = [(); 2].map(|()| unrecorded(shape::OPA));
    let [(hoarder, _), (modest, _)] = [&full, &other].map(|rig| open_with(rig, reports(LISTEN)));
    let end = flood_reports(&full, 1, too_many_copies());
    wait_until("the host is full", || {
        counter(&full, "drop_unread_limit") > 0
    });
    flood_reports(&other, 1, 1000);
    let mut follower = Follower::from(1);
    follower.catch_up(&modest, 1001);
    assert_eq!((follower.heard, follower.has_gap), (1000, false));

    // It has lost its oldest to the other file, and its newest for want of room.
    let first = hoarder.receive();
    assert_eq!(
        (first.header.lid.get(), &first.mad),
        (0xffff, &report(0, GAP))
    );
    let mut follower = Follower::from(1);
    follower.hear(&first.mad);
    follower.catch_up(&hoarder, end);
    assert!(follower.has_gap && follower.heard > too_many_copies() / 2);
}

fn f46_a_loss_in_the_core_is_followed_by_a_gap_notice() {
    let [a, b] = Rig::pair(shape::OPA, 0);
    let (file, _) = open_with(&b, reports(LISTEN).with_rmpp());
    let (sender, id) = open_with(&a, Registration::client(1).with_rmpp());
    let too_long = with_mib(
        report(1, 64).with_base_version(OPA),
        memory_mib() as usize / 32 + 1,
    );
    sender.send(id.to(b.lid(), 1).waiting(0, 10), &too_long);
    assert_eq!(file.receive().mad, report(0, GAP));
    b.assert_counted("drop_listener_full", 1);
}

fn listeners_that_never_read_cost_a_server_nothing() {
    let rig = unrecorded(shape::OPA);
    let _listeners = [(); 2].map(|()| open_with(&rig, get_server().with_flags(LISTEN)));
    let (server, _) = open_with(&rig, get_server());
    flood_in_steps(&rig, &get(1), too_many_copies() as u32);
    assert_eq!(unread(&server), too_many_copies());
}

cases![
    f53_memory_grows_with_a_message_and_not_with_its_listeners,
    f46_a_loss_in_a_file_is_followed_by_a_gap_notice,
    f46_the_file_that_holds_most_loses_first_and_hears_of_it,
    f46_a_loss_in_the_core_is_followed_by_a_gap_notice,
    listeners_that_never_read_cost_a_server_nothing,
];
