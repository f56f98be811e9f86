// SPDX-License-Identifier: GPL-2.0

//! The limits of `Documentation/safety.md`, each at ten times its value, and all at once.
//! Only our stack has them.

use crate::{extended::*, flood::*, tenants::*, user_memory::long_record};
use conformance::umad::HEADER_LEN;
use libc::{EMSGSIZE, ENOBUFS, ETIMEDOUT};

/// The data in a segment of the SA class on OPA, where few packets make many bytes.
const OPA_SEGMENT: usize = OPA_MAD_LEN - 56;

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
    let rig = unrecorded(0);
    let (umad, id) = open_with(&rig, Registration::client(1).with_rmpp());
    let record = long_record(id.to(PEER, 1), 960 << 20);
    assert_eq!(errno(umad.write(record)), EMSGSIZE);
    assert_serves(&rig);
}

fn from(slid: u32) -> Meta {
    Meta {
        slid,
        ..Meta::from_peer(&get(0))
    }
}

/// Asserts that a transfer from another peer arrives.
fn assert_others_may_send(rig: &Rig, umad: &Umad) {
    let message = Mad::new(class::SA, method::SET).with_rmpp_data(40 * SEGMENT);
    (message.segments().iter()).for_each(|it| rig.inject_as(from(2), it));
    assert_eq!(umad.receive().mad.data(), message.data());
}

/// Starts `count` transfers from `peers` peers, and gives how many are kept.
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
    assert_eq!(start_transfers(&rig, 10 * 16_384, 1), 16_384);
    assert_others_may_send(&rig, &umad);
}

fn unfinished_transfers_of_a_qp() {
    let rig = unrecorded(0);
    let (umad, id) = open_with(&rig, sa_server());
    let growth = Growth::start();
    assert_eq!(start_transfers(&rig, 10 * 16_384, 1000), 16_384);
    growth.assert_below(32);
    assert_serves(&rig);
    assert_others_may_send(&rig, &umad);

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

/// The requests of one QP get half of the eighth that all reassemblies share.
fn the_bytes_of_unfinished_transfers() {
    const MIB: usize = 8;
    let (rig, limit) = (unrecorded(shape::OPA), memory_mib() / 16);
    let (umad, _) = open_with(&rig, sa_server());
    let growth = Growth::start();
    for tid in 0..10 * limit / MIB as u64 {
        send_unending(&rig, 100 + tid as u32, tid, MIB);
        growth.assert_below(limit as i64 + 8);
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

/// What one process may hold of writes and their outcomes.
fn process_mib() -> u64 {
    memory_mib() * 3 / 16
}

/// Writes ten times what a file takes, and gives how many it has taken.
fn overfill(rig: &Rig, umad: &Umad, record: &mut [u8], about: u64) -> u32 {
    let [(0, taken), (ENOBUFS, refused)] = write_many(umad, record, 0..10 * about as u32)[..]
    else {
        panic!("some writes are taken, and the rest refused");
    };
    assert!(
        (about * 8 / 10..=about).contains(&taken.into()),
        "{taken} of {about}"
    );
    rig.assert_counted("refused_sends", refused.into());
    assert_serves(rig);
    taken
}

fn the_writes_of_a_process() {
    let rig = unrecorded(0);
    // A process that has its share cannot register either, and this one has yet to.
    let umad = open_as_another(&rig, 1).remove(0);
    let id = umad.agent(Registration::client(1));
    let mut record = id.to(PEER, 1).waiting(NEVER_MS, 0).record(&get(0));
    let growth = Growth::start();
    overfill(&rig, &umad, &mut record, process_mib() << 10);
    growth.assert_below(process_mib() as i64);
    umad.unregister(id).unwrap();
    umad.agent(Registration::client(1));
    assert_eq!(write_many(&umad, &mut record, 0..1), [(0, 1)]);
}

fn the_unread_timeouts_of_a_file() {
    const OWED: u32 = 1 << 18;
    let rig = unrecorded(0);
    let (umad, id) = open_with(&rig, Registration::client(1));
    let mut record = id.to(PEER, 1).waiting(1, 0).record(&get(0));
    // A write that has timed out holds less memory, so that it is their number that meets a limit.
    for first in (0..OWED).step_by(1 << 16) {
        assert_eq!(
            write_many(&umad, &mut record, first..first + (1 << 16)),
            [(0, 1 << 16)]
        );
        let all = u64::from(first) + (1 << 16);
        wait_until("they time out", || counter(&rig, "timeouts") == all);
    }
    assert_eq!(
        write_many(&umad, &mut record, 0..9 * OWED),
        [(ENOBUFS, 9 * OWED)]
    );
    assert_serves(&rig);
    let mut buffer = [0; HEADER_LEN + OPA_MAD_LEN];
    (0..OWED).for_each(|_| assert_eq!(next_status(&umad, &mut buffer), ETIMEDOUT));
    assert_eq!(write_many(&umad, &mut record, 0..1), [(0, 1)]);
}

fn the_bytes_of_the_writes_of_a_process() {
    let rig = unrecorded(0);
    let (umad, id) = open_with(&rig, Registration::client(1).with_rmpp());
    let message = with_mib(Mad::new(class::SA, method::SET), 8);
    let mut record = id.to(PEER, 1).waiting(NEVER_MS, 1000).record(&message);
    overfill(&rig, &umad, &mut record, process_mib() / 8);
}

fn the_bytes_of_unread_responses() {
    const MIB: usize = 16;
    const REQUESTS: usize = 10 * 192 / MIB;
    let [a, b] = Rig::pair(shape::OPA, 0);
    let (client, id) = open_with(&a, Registration::client(1).with_rmpp());
    let server = Cgroup::new().within(|| open_as_another(&b, 1).remove(0));
    let sa = server.agent(sa_server());
    let query = Mad::new(class::SA, method::GET_TABLE).with_base_version(OPA);
    let mut record = id.to(b.lid(), 1).waiting(NEVER_MS, 0).record(&query);
    let mut table = (sa.to(a.lid(), 1).waiting(0, 10)).record(&with_mib(query.response(), MIB));
    let results = write_many(&client, &mut record, 0..REQUESTS as u32);
    assert_eq!(results, [(0, REQUESTS as u32)]);
    let growth = Growth::start();
    for _ in 0..REQUESTS {
        table[HEADER_LEN + 8..][..8].copy_from_slice(&server.receive().mad.tid().to_be_bytes());
        let target = a.get(Reg::Received) + ((MIB << 20) / OPA_SEGMENT) as u32;
        wait_until("the table before has gone", || server.write(&table).is_ok());
        wait_until("the table is sent", || a.get(Reg::Received) > target);
    }
    growth.assert_below(memory_mib() as i64 / 4);
    let statuses = [(); REQUESTS].map(|()| client.receive().header.status as i32);
    let whole = statuses.iter().take_while(|&&status| status == 0).count();
    assert!((7..=10).contains(&whole), "{whole} tables");
    assert!(statuses[whole..].iter().all(|&status| status == ENOBUFS));
    a.assert_counted("drop_unread_limit", (REQUESTS - whole) as u64);
}

/// Registers until a limit refuses, then tries nine times as often again. Gives how many it took.
fn overfill_agents(wanted: impl Fn(usize) -> RequestExt) -> usize {
    let rig = unrecorded(0);
    let (server, _) = open_with(&rig, get_server());
    let files = open_as_another(&rig, 1600);
    let taken = fill_with(&files, &wanted);
    let last = files.last().unwrap();
    (taken..10 * taken).for_each(|n| assert_eq!(errno(last.register_ext(wanted(n))), ENOSPC));
    rig.assert_counted("refused_agents", 9 * taken as u64 + 1);
    rig.inject(&get(1));
    assert_eq!(server.receive().mad, get(1));
    assert_serves(&rig);
    taken
}

fn agents() {
    let client = Registration::client(1).only(&[]);
    assert_eq!(overfill_agents(|_| client), 49_152);
}

fn owners() {
    let owner = |n| Registration::server(class::DEVICE, &[method::GET]).only(&[n as u16]);
    assert_eq!(overfill_agents(owner), 6144);
}

fn listeners() {
    let listener = get_server().with_flags(LISTEN).only(&[]);
    assert_eq!(overfill_agents(|_| listener), 6144);
}

/// F53, V20. Every limit is met at once, on four ports, with files that are never read.
fn the_product_of_all_limits_fits_the_machine() {
    let rigs = [(); 4].map(|()| unrecorded(shape::OPA));
    let (memory, growth) = (memory_mib(), Growth::start());
    // Each port is offered half of what the host keeps of a kind.
    let half = |part: u64| ((memory << 20) / part / 2 / OPA_MAD_LEN as u64) as u32;
    let (smp, trap) = (
        Mad::new(class::SM, method::GET),
        Mad::new(class::PERF, method::TRAP),
    );
    let listener = Registration::server(class::PERF, &[method::TRAP]).with_flags(LISTEN);
    let wanted = [
        get_server(),
        Registration::server(class::SM, &[method::GET]),
        sa_server(),
        listener,
        listener,
    ];
    let files = rigs
        .each_ref()
        .map(|rig| wanted.map(|wanted| open_with(rig, wanted)));
    let slow = rigs
        .each_ref()
        .map(|rig| Agent::register(rig, listener, option::EXTENDED | option::SLOW).unwrap());
    for rig in &rigs {
        for (mad, part) in [(&get(1), 8), (&smp, 64), (&trap, 32)] {
            rig.flood(mad, half(part));
        }
    }
    let message = with_mib(Mad::new(class::SA, method::SET), 1);
    let writers = rigs.each_ref().map(|rig| {
        let umad = Cgroup::new().within(|| open_as_another(rig, 1).remove(0));
        let id = umad.agent(Registration::client(1).with_rmpp());
        let mut record = id.to(PEER, 1).waiting(NEVER_MS, 1000).record(&message);
        assert_eq!(
            write_many(&umad, &mut record, 0..300).last().unwrap().0,
            ENOBUFS
        );
        umad
    });
    for rig in &rigs {
        (0..memory / 64).for_each(|tid| send_unending(rig, 100 + tid as u32, tid, 4));
    }
    // All parts but that of captures.
    growth.assert_below(memory as i64 * 37 / 64);
    assert!(growth.mib() > memory as i64 * 2 / 5);
    assert_eq!(figure("/proc/vmstat", "oom_kill"), 0);
    drop(writers);
    for (rig, files) in rigs.iter().zip(&files) {
        assert_serves(rig);
        assert_others_may_send(rig, &files[2].0);
    }
    drop((files, slow));
    wait_until("the memory is back", || growth.mib() < 32);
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
    the_writes_of_a_process,
    the_unread_timeouts_of_a_file,
    the_bytes_of_the_writes_of_a_process,
    the_bytes_of_unread_responses,
    agents,
    owners,
    listeners,
    the_product_of_all_limits_fits_the_machine,
];
