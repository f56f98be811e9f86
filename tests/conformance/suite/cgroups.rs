// SPDX-License-Identifier: GPL-2.0

//! Who pays for what a file holds, and how much one process or one cgroup may take.

use crate::{extended::*, flood::*, madctl::assert_logged, tenants::*};
use libc::ENOBUFS;
use serde_json::json;
use std::{fs, hint::black_box};

/// Floods a server in `cgroup` with 18 MiB. Then it needs memory of its own, and reads them all.
fn assert_keeps_a_flood(cgroup: &Cgroup, rig: &Rig) {
    const FLOOD: u32 = 8000;
    let (umad, _) = cgroup.within(|| open_with(rig, get_server()));
    flood_in_steps(rig, &get(1), FLOOD);
    cgroup.within(|| drop(black_box(vec![1_u8; 2 << 20])));
    assert_eq!(unread(&umad), u64::from(FLOOD));
    assert_eq!(cgroup.figure("memory.events", "oom"), 0);
}

fn f54_a_flood_gets_no_process_killed() {
    let (cgroup, rig) = (Cgroup::new(), unrecorded(shape::OPA));
    cgroup.limit(4 << 10);
    assert_keeps_a_flood(&cgroup, &rig);
}

fn f34_a_cgroup_full_of_page_cache_keeps_every_request() {
    let (cgroup, rig) = (Cgroup::new(), unrecorded(shape::OPA));
    let mut files = fs::read_dir("/usr/bin").unwrap();
    while cgroup.figure("memory.stat", "file") < 6 << 20 {
        let path = files
            .next()
            .expect("files to fill the cache")
            .unwrap()
            .path();
        cgroup.within(|| drop(fs::read(path)));
    }
    cgroup.limit(cgroup.kib());
    assert_keeps_a_flood(&cgroup, &rig);
}

/// Has a client in `cgroup` ask for a table, and leaves the table unread.
fn ask_for_table(cgroup: &Cgroup, [a, b]: &[Rig; 2], mib: usize) -> (Umad, Mad) {
    let (client, id) = cgroup.within(|| open_with(a, Registration::client(1).with_rmpp()));
    let (server, sa) = open_with(b, sa_server());
    let query = Mad::new(class::SA, method::GET_TABLE);
    client.send(id.to(b.lid(), 1).waiting(NEVER_MS, 0), &query);
    let table = with_mib(server.receive().mad.response(), mib);
    server.send(sa.to(a.lid(), 1).waiting(0, 10), &table);
    assert_ne!(client.poll(libc::POLLIN, PATIENCE), 0);
    (client, table)
}

fn an_unread_table_is_charged() {
    let (cgroup, pair) = (Cgroup::new(), Rig::pair(0, 0));
    let (client, _) = ask_for_table(&cgroup, &pair, 1);
    assert!(cgroup.kib() > 1536, "{} KiB", cgroup.kib());
    client.receive();
    wait_until("the charge is returned", || cgroup.kib() < 1024);
}

fn f54_a_response_too_large_for_its_cgroup_gets_no_process_killed() {
    let (cgroup, pair) = (Cgroup::new(), Rig::pair(0, 0));
    cgroup.limit(4 << 10);
    let (client, table) = ask_for_table(&cgroup, &pair, 3);
    cgroup.within(|| drop(black_box(vec![1_u8; 2 << 20])));
    assert_eq!(cgroup.figure("memory.events", "oom"), 0);
    assert!(client.receive().mad.data() == table.data());
}

/// Listeners are the scarcest kind of agent: 256 are a 32nd of them.
fn no_process_or_cgroup_takes_all_agents() {
    let (rig, listener) = (unrecorded(0), get_server().with_flags(LISTEN).only(&[]));
    let fill = |files| {
        let files = open_as_another(&rig, files);
        (fill_with(&files, |_| listener), files)
    };
    let [greedy, other] = [(); 2].map(|()| Cgroup::new());
    let held = [
        with_capabilities(0, || greedy.within(|| fill(200))),
        with_capabilities(0, || greedy.within(|| fill(20))),
        with_capabilities(0, || other.within(|| fill(20))),
        other.within(|| fill(20)),
    ];
    assert_eq!(
        held.each_ref().map(|(agents, _)| *agents),
        [24 * 256, 2 * 256, 2 * 256, 2 * 256]
    );
    rig.assert_counted("refused_agents", 4);
    assert_logged(
        &rig,
        json!({"event": "refused", "reason": "limit", "pid": std::process::id()}),
    );
    Agent::register(&rig, get_server().with_flags(LISTEN), option::EXTENDED).unwrap();
}

fn no_process_or_cgroup_takes_all_room_for_sends() {
    let rig = unrecorded(0);
    let message = with_mib(Mad::new(class::SA, method::SET), 1);
    let fill = || {
        let umad = open_as_another(&rig, 1).remove(0);
        let id = umad.agent(Registration::client(1).with_rmpp());
        let mut record = id.to(PEER, 1).waiting(NEVER_MS, 1000).record(&message);
        let [(0, mib), (ENOBUFS, _)] = write_many(&umad, &mut record, 0..400)[..] else {
            panic!("some writes are taken, and the rest refused");
        };
        (u64::from(mib), umad)
    };
    let [greedy, other] = [(); 2].map(|()| Cgroup::new());
    let held = [
        with_capabilities(0, || greedy.within(fill)),
        with_capabilities(0, || greedy.within(fill)),
        with_capabilities(0, || other.within(fill)),
        other.within(fill),
    ];
    for ((mib, _), share) in held.iter().zip([24, 2, 2, 2]) {
        let limit = memory_mib() / 4 * share / 32;
        assert!(
            (limit * 8 / 10..=limit + 1).contains(mib),
            "{mib} of {limit} MiB"
        );
    }
    assert_logged(
        &rig,
        json!({"event": "send-error", "reason": "limit", "pid": std::process::id()}),
    );
    let module = Agent::new(&rig, Registration::client(1));
    let buffer = module.send(&get(1), Post::waiting(0, 0));
    assert_completes(&module, buffer, status::SUCCESS);
}

cases![
    f54_a_flood_gets_no_process_killed,
    f34_a_cgroup_full_of_page_cache_keeps_every_request,
    an_unread_table_is_charged,
    f54_a_response_too_large_for_its_cgroup_gets_no_process_killed,
    no_process_or_cgroup_takes_all_agents,
    no_process_or_cgroup_takes_all_room_for_sends,
];
