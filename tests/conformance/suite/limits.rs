// SPDX-License-Identifier: GPL-2.0

//! The limits of `Documentation/safety.md`, each at ten times its value. Only our stack has them.

use crate::{extended::*, flood::*};
use conformance::umad::HEADER_LEN;
use libc::{EMSGSIZE, ENOBUFS, ETIMEDOUT};

/// The data in a segment of the SA class on OPA, where few packets make many bytes.
const OPA_SEGMENT: usize = OPA_MAD_LEN - 56;
/// The most writes of a file whose outcome is pending or unread.
const OWED: u32 = 1 << 18;

fn unread(umad: &Umad) -> u64 {
    let mut buffer = [0; HEADER_LEN + OPA_MAD_LEN];
    std::iter::from_fn(|| umad.read(&mut buffer).ok()).count() as u64
}

fn a_table_of_64_mib_arrives_whole() {
    let [a, b] = Rig::pair(0, 0);
    let (client, id) = open_with(&a, Registration::client(1).with_rmpp());
    let (server, sa) = open_with(&b, sa_server());
    let query = Mad::new(class::SA, method::GET_TABLE);
    client.send(id.to(b.lid(), 1).waiting(NEVER_MS, 0), &query);
    let table = with_mib(server.receive().mad.response(), 64);
    server.send(sa.to(a.lid(), 1).waiting(0, 10), &table);
    let record = client.receive_within(2 * PATIENCE).expect("the table");
    assert!(record.mad.data() == table.data(), "the bytes differ");
}

fn a_write_of_960_mib_is_refused() {
    const LEN: usize = 960 << 20;
    let rig = unrecorded(0);
    let (umad, id) = open_with(&rig, Registration::client(1).with_rmpp());
    let start = (id.to(PEER, 1)).record(&Mad::new(class::SA, method::SET).with_rmpp_data(0));
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: The mapping is new, zeroed and never unmapped.
    let record = unsafe {
        let memory = libc::mmap(std::ptr::null_mut(), LEN, access, flags, -1, 0);
        assert_ne!(memory, libc::MAP_FAILED);
        std::slice::from_raw_parts_mut(memory.cast::<u8>(), LEN)
    };
    record[..start.len()].copy_from_slice(&start);
    assert_eq!(errno(umad.write(record)), EMSGSIZE);
    assert_serves(&rig);
}

fn from(slid: u32) -> Meta {
    Meta {
        slid,
        ..Meta::from_peer(&get(0))
    }
}

/// Asserts that a transfer from one of some other peers arrives. A peer shares a full budget by a
/// chance of 1 in 64.
fn assert_others_may_send(rig: &Rig, umad: &Umad) {
    let message = Mad::new(class::SA, method::SET).with_rmpp_data(2 * SEGMENT);
    let has_arrived = |slid| {
        (message.segments().iter()).for_each(|it| rig.inject_as(from(slid), it));
        drain(rig);
        umad.try_receive().is_some()
    };
    assert!((2..10).any(has_arrived));
}

/// Starts `count` transfers from `peers` peers, and gives how many were accepted.
fn start_transfers(rig: &Rig, count: u64, peers: u64) -> u64 {
    let message = Mad::new(class::SA, method::SET).with_rmpp_data(2 * SEGMENT);
    let mut first = message.segments().remove(0);
    for tid in 0..count {
        first = first.with_tid(tid);
        rig.inject_as(from(100 + (tid % peers) as u32), &first);
    }
    drain(rig);
    count - counter(rig, "drop_rmpp_limit")
}

fn unfinished_transfers_of_a_peer() {
    let rig = unrecorded(0);
    let (umad, _) = open_with(&rig, sa_server());
    assert_eq!(start_transfers(&rig, 10 * 4096, 1), 4096);
    assert_others_may_send(&rig, &umad);
}

fn unfinished_transfers_of_a_qp() {
    let rig = unrecorded(0);
    let (umad, id) = open_with(&rig, sa_server());
    let growth = Growth::start();
    assert_eq!(start_transfers(&rig, 10 * 16_384, 1000), 16_384);
    growth.assert_below(32);
    assert_serves(&rig);

    // A table that the node has asked for still comes.
    rig.await_completions(1);
    rig.set(Reg::Capture, true);
    let query = Mad::new(class::SA, method::GET_TABLE);
    umad.send(id.to(PEER, 1).waiting(NEVER_MS, 0), &query);
    let table = rig.sent().mad.response().with_rmpp_data(2 * SEGMENT);
    table.segments().iter().for_each(|it| rig.inject(it));
    assert_eq!(umad.receive().mad.data(), table.data());
}

/// Sends `mib` of a transfer that never ends.
fn send_unending(rig: &Rig, slid: u32, tid: u64, mib: usize) {
    let message = Mad::new(class::SA, method::SET).with_base_version(OPA);
    let message = message.with_tid(tid).with_rmpp_data(3 * OPA_SEGMENT);
    let [first, mut next, _] = message.segments().try_into().unwrap();
    rig.inject_as(from(slid), &first.with_payload_len(0));
    for number in 2..((mib << 20) / OPA_SEGMENT) as u32 {
        next = next.with_segment(number);
        rig.inject_as(from(slid), &next);
    }
    drain(rig);
}

fn the_size_of_a_transfer() {
    let rig = unrecorded(shape::OPA);
    let (umad, _) = open_with(&rig, sa_server());
    let growth = Growth::start();
    send_unending(&rig, 1, 1, 10 * 96);
    assert_eq!(counter(&rig, "drop_rmpp_limit"), 1);
    growth.assert_below(16);
    assert!(umad.try_receive().is_none());
    assert_others_may_send(&rig, &umad);
}

/// One peer fills its own budget, and then others fill the QP's.
fn the_bytes_of_unfinished_transfers() {
    const MIB: usize = 72;
    let rig = unrecorded(shape::OPA);
    let (umad, _) = open_with(&rig, sa_server());
    let growth = Growth::start();
    for tid in 0..(10 * 288 / MIB) as u64 {
        send_unending(&rig, 100 + tid.saturating_sub(19) as u32, tid, MIB);
        growth.assert_below(300);
    }
    assert!(counter(&rig, "drop_rmpp_limit") > 20);
    assert_others_may_send(&rig, &umad);
    assert_serves(&rig);
}

fn finished_transfers() {
    let rig = unrecorded(0);
    let (umad, _) = open_with(&rig, sa_server());
    let mut only = (Mad::new(class::SA, method::SET)
        .with_rmpp_data(1)
        .segments())
    .remove(0);
    let growth = Growth::start();
    for round in 0..10 * 65_536 / 256 {
        for tid in round * 256..(round + 1) * 256 {
            only = only.with_tid(tid);
            rig.inject(&only);
        }
        drain(&rig);
        assert_eq!(unread(&umad), 256);
    }
    growth.assert_below(32);
}

fn the_cores_own_replies() {
    const PENDING: u32 = 8192 + SEND_DEPTH;
    let rig = unrecorded(0);
    let (growth, stall) = (Growth::start(), rig.stall());
    rig.flood(&get(1), 10 * PENDING);
    drain(&rig);
    growth.assert_below(16);
    rig.assert_counted("drop_reply_failed", (9 * PENDING).into());
    assert_serves(&rig);
    drop(stall);
    wait_until("the rest are sent", || rig.get(Reg::Sent) == PENDING);
}

/// F2 fills the budget of QP1.
fn unread_requests_from_qp0() {
    const FLOOD: u32 = 10 * (16 << 20) / OPA_MAD_LEN as u32;
    let rig = unrecorded(shape::OPA);
    let (umad, _) = open_with(&rig, Registration::server(class::SM, &[method::GET]));
    umad.agent(get_server());
    let growth = Growth::start();
    rig.flood(&Mad::new(class::SM, method::GET), FLOOD);
    drain_qp(&rig, 0);
    growth.assert_below(24);
    let dropped = counter(&rig, "drop_unread_limit");
    rig.inject(&get(1));
    drain(&rig);
    assert_eq!(unread(&umad) + dropped, u64::from(FLOOD) + 1);
    rig.assert_counted("drop_unread_limit", dropped);
}

fn copies_for_a_slow_listener() {
    const FLOOD: u32 = 10 * (16 << 20) / OPA_MAD_LEN as u32;
    let rig = unrecorded(shape::OPA);
    let wanted = get_server().with_flags(LISTEN);
    let slow = Agent::register(&rig, wanted, option::EXTENDED | option::SLOW).unwrap();
    let growth = Growth::start();
    rig.flood(&get(1), FLOOD);
    drain(&rig);
    growth.assert_below(24);
    assert!(counter(&rig, "drop_listener_full") > u64::from(FLOOD) * 8 / 10);
    assert_serves(&rig);
    assert_eq!(slow.received().mads[0].tid(), 1);
}

fn the_writes_of_a_file() {
    let rig = unrecorded(0);
    let (umad, id) = open_with(&rig, Registration::client(1));
    let mut record = id.to(PEER, 1).waiting(1, 0).record(&get(0));
    let results = write_many(&umad, &mut record, 0..10 * OWED);
    assert_eq!(results, [(0, OWED), (ENOBUFS, 9 * OWED)]);
    rig.assert_counted("refused_sends", (9 * OWED).into());
    assert_serves(&rig);
    let mut buffer = [0; HEADER_LEN + OPA_MAD_LEN];
    (0..OWED).for_each(|_| assert_eq!(next_status(&umad, &mut buffer), ETIMEDOUT));
    assert_eq!(write_many(&umad, &mut record, 0..1), [(0, 1)]);
}

fn the_bytes_of_a_files_writes() {
    let rig = unrecorded(0);
    let (umad, id) = open_with(&rig, Registration::client(1).with_rmpp());
    let message = with_mib(Mad::new(class::SA, method::SET), 16);
    let mut record = id.to(PEER, 1).waiting(NEVER_MS, 1000).record(&message);
    let results = write_many(&umad, &mut record, 0..160);
    assert_eq!(results, [(0, 16), (ENOBUFS, 144)]);
    assert_serves(&rig);
}

fn the_bytes_of_unread_responses() {
    const MIB: usize = 16;
    const REQUESTS: usize = 10 * 384 / MIB;
    let [a, b] = Rig::pair(shape::OPA, 0);
    let (client, id) = open_with(&a, Registration::client(1).with_rmpp());
    let (server, sa) = open_with(&b, sa_server());
    let query = Mad::new(class::SA, method::GET_TABLE).with_base_version(OPA);
    let mut record = id.to(b.lid(), 1).waiting(NEVER_MS, 0).record(&query);
    let mut table = (sa.to(a.lid(), 1).waiting(0, 10)).record(&with_mib(query.response(), MIB));
    let results = write_many(&client, &mut record, 0..REQUESTS as u32);
    assert_eq!(results, [(0, REQUESTS as u32)]);
    let growth = Growth::start();
    for _ in 0..REQUESTS {
        table[HEADER_LEN + 8..][..8].copy_from_slice(&server.receive().mad.tid().to_be_bytes());
        let target = a.get(Reg::Received) + ((MIB << 20) / OPA_SEGMENT) as u32;
        server.write(&table).unwrap();
        wait_until("the table is sent", || a.get(Reg::Received) > target);
    }
    growth.assert_below(480);
    let statuses = [(); REQUESTS].map(|()| client.receive().header.status as i32);
    let whole = statuses.iter().take_while(|&&status| status == 0).count();
    assert!((17..=24).contains(&whole), "{whole} tables");
    assert!(statuses[whole..].iter().all(|&status| status == ENOBUFS));
    a.assert_counted("drop_unread_limit", (REQUESTS - whole) as u64);
}

fn the_send_buffers_of_a_qp() {
    const BUFFERS: u32 = 2 * OWED;
    let rig = unrecorded(0);
    let fill = |count| {
        let (umad, id) = open_with(&rig, Registration::client(1));
        let mut record = id.to(PEER, 1).waiting(NEVER_MS, 0).record(&get(0));
        (write_many(&umad, &mut record, 0..count), umad)
    };
    let [(first, file), (second, _file), (third, _)] = [OWED, OWED, 9 * BUFFERS].map(fill);
    assert_eq!([first, second], [[(0, OWED)]; 2]);
    assert_eq!(third, [(ENOMEM, 9 * BUFFERS)]);
    rig.assert_counted("refused_sends", (9 * BUFFERS).into());
    assert_serves(&rig);
    drop(file);
    assert_eq!(fill(1).0, [(0, 1)]);
}

/// Registers until the QP refuses, then tries nine times as often again. Gives how many it took.
fn fill_with(rig: &Rig, wanted: impl Fn(usize) -> RequestExt) -> usize {
    let limit = libc::rlimit {
        rlim_cur: 4096,
        rlim_max: 4096,
    };
    // SAFETY: The call only reads `limit`.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
    let (server, _) = open_with(rig, get_server());
    let path = umad::node(rig, "umad");
    let mut files = Vec::new();
    let is_taken = |&count: &usize| {
        if count % 32 == 0 {
            files.push(Umad(umad::open_node(&path, 0).unwrap()));
        }
        files[count / 32].register_ext(wanted(count)).is_ok()
    };
    let taken = (0..).take_while(is_taken).count();
    let last = files.last().unwrap();
    (taken..10 * taken).for_each(|n| assert_eq!(errno(last.register_ext(wanted(n))), ENOSPC));
    rig.assert_counted("refused_agents", 9 * taken as u64 + 1);
    rig.inject(&get(1));
    assert_eq!(server.receive().mad, get(1));
    drop(files);
    assert_serves(rig);
    taken
}

fn agents() {
    // The core has an agent of its own, and so has the server.
    let client = Registration::client(1).only(&[]);
    assert_eq!(fill_with(&unrecorded(0), |_| client), 65_536 - 2);
}

fn owners() {
    let owner = |n| Registration::server(class::BOARD, &[method::GET]).only(&[n as u16]);
    assert_eq!(fill_with(&unrecorded(0), owner), 4096 - 1);
}

fn listeners() {
    let listener = get_server().with_flags(LISTEN).only(&[]);
    assert_eq!(fill_with(&unrecorded(0), |_| listener), 4096);
}

cases![
    a_table_of_64_mib_arrives_whole,
    a_write_of_960_mib_is_refused,
    unfinished_transfers_of_a_peer,
    unfinished_transfers_of_a_qp,
    the_size_of_a_transfer,
    the_bytes_of_unfinished_transfers,
    finished_transfers,
    the_cores_own_replies,
    unread_requests_from_qp0,
    copies_for_a_slow_listener,
    the_writes_of_a_file,
    the_bytes_of_a_files_writes,
    the_bytes_of_unread_responses,
    the_send_buffers_of_a_qp,
    agents,
    owners,
    listeners,
];
