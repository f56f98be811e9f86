// SPDX-License-Identifier: GPL-2.0

//! Thousands of files, listeners or writes, beside which one file must work as if it were alone.

use crate::{extended::*, flood::*, tenants::*};
use conformance::umad::HEADER_LEN;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

/// The benchmark has what this costs.
fn f36_closing_some_of_many_files_leaves_the_others_pending() {
    const FILES: usize = 1000;
    let rig = unrecorded(0);
    let mut files = open_as_another(&rig, FILES);
    for umad in &files {
        let id = umad.agent(Registration::client(1));
        let mut record = id.to(PEER, 1).waiting(NEVER_MS, 0).record(&get(0));
        assert_eq!(write_many(umad, &mut record, 0..4), [(0, 4)]);
    }
    let mut keeps = [false, true, false].into_iter().cycle();
    files.retain(|_| keeps.next().unwrap());
    let pending = crate::madctl::show(&rig, "request");
    assert_eq!(pending.len(), 4 * files.len());
    rig.remove();
    for umad in &files {
        assert_eq!(umad.poll(libc::POLLIN, Duration::ZERO), libc::POLLERR);
    }
}

fn f37_listeners_that_never_read_cost_a_bystander_no_request() {
    let [a, b] = Rig::pair(0, 0);
    let flooded = Registration::server(class::BOARD, &[method::SET]);
    let _owner = open_with(&b, flooded);
    let listeners = [(); 32].map(|()| open_with(&b, flooded.with_flags(LISTEN)).0);
    let _echo = Agent::register(&b, get_server(), option::ECHO).unwrap();
    let [(flooder, flood), (bystander, id)] =
        [(); 2].map(|()| open_with(&a, Registration::client(1)));
    let is_done = AtomicBool::new(false);
    let (to, noise) = (flood.to(b.lid(), 1), Mad::new(class::BOARD, method::SET));
    let answered = thread::scope(|scope| {
        scope.spawn(|| {
            let mut record = to.record(&noise);
            for tid in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                write_many(&flooder, &mut record, tid..tid + 1);
            }
        });
        let is_answered = |tid| {
            bystander.send(id.to(b.lid(), 1).waiting(NEVER_MS, 0), &get(tid));
            bystander.receive_within(PATIENCE).is_some()
        };
        let mut tids = (0..).take_while(|&tid| tid < 50 || b.get(Reg::Received) < 10 * RECV_DEPTH);
        let answered = tids.all(is_answered);
        is_done.store(true, Ordering::Relaxed);
        answered
    });
    assert!(answered);
    assert_eq!(listeners[31].receive().mad.method(), method::SET);
}

fn f38_a_file_gives_back_the_memory_of_a_burst_while_one_write_is_pending() {
    const BURST: u32 = 10_000;
    let (cgroup, rig) = (Cgroup::new(), unrecorded(0));
    let (umad, id) = open_with(&rig, Registration::client(1));
    let mut record = id.to(PEER, 1).waiting(1, 0).record(&get(0));
    cgroup.within(|| {
        assert_eq!(write_many(&umad, &mut record, 1..BURST), [(0, BURST - 1)]);
        umad.send(id.to(PEER, 1).waiting(NEVER_MS, 0), &get(0));
    });
    let slab_kib = || cgroup.figure("memory.stat", "slab_unreclaimable") >> 10;
    wait_until("the records are charged", || slab_kib() > 1500);
    let mut buffer = [0; HEADER_LEN + OPA_MAD_LEN];
    (1..BURST).for_each(|_| assert_eq!(next_status(&umad, &mut buffer), libc::ETIMEDOUT));
    wait_until("the memory is back", || slab_kib() < 500);
}

/// U8.
fn v19_thousands_of_raw_segments_with_one_tid_hide_no_duplicate() {
    let rig = unrecorded(0);
    let (umad, id) = open_with(&rig, Registration::client(1));
    let (to, plain) = (
        id.to(PEER, 1).waiting(NEVER_MS, 0),
        Mad::new(class::SA, method::SET),
    );
    let segment = to.record(&plain.clone().with_rmpp_data(SEGMENT));
    (0..5000).for_each(|_| assert_eq!(errno(umad.write(&segment)), 0));
    assert_eq!(errno(umad.try_send(to, &plain)), EINVAL);
    let mut record = to.record(&get(0));
    assert_eq!(write_many(&umad, &mut record, 0..500), [(0, 500)]);
    assert_eq!(write_many(&umad, &mut record, 0..500), [(EINVAL, 500)]);
}

cases![
    f36_closing_some_of_many_files_leaves_the_others_pending,
    f37_listeners_that_never_read_cost_a_bystander_no_request,
    f38_a_file_gives_back_the_memory_of_a_burst_while_one_write_is_pending,
    v19_thousands_of_raw_segments_with_one_tid_hide_no_duplicate,
];
