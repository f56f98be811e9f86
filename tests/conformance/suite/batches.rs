// SPDX-License-Identifier: GPL-2.0

//! The ioctls that move many records in one call. The C `ib_umad` refuses them.

use crate::rig::*;
use conformance::batch::{Vector, MAX, RECEIVE, SEND};
use libc::{E2BIG, ENOTTY};
use std::os::fd::AsRawFd;

const RECORD_LEN: usize = umad::HEADER_LEN + MAD_LEN;

/// Whether the file takes batches. Asserts that it does on our `ib_umad`, and only there.
fn has_batches(umad: &Umad) -> bool {
    for command in [SEND, RECEIVE] {
        let expected = if rust_umad() { 0 } else { ENOTTY };
        assert_eq!(errno(umad.batch(command, &mut [])), expected);
    }
    rust_umad()
}

fn lend(buffers: &mut [Vec<u8>]) -> Vec<Vector<'_>> {
    buffers.iter_mut().map(|bytes| Vector::new(bytes)).collect()
}

/// Receives a batch into buffers of these sizes.
fn receive(umad: &Umad, sizes: &[usize]) -> std::io::Result<Vec<Record>> {
    let mut buffers: Vec<_> = sizes.iter().map(|&size| vec![0; size]).collect();
    let count = umad.batch(RECEIVE, &mut lend(&mut buffers))?;
    let record = |bytes: &Vec<u8>| {
        let len = Record::parse(bytes).header.length as usize;
        Record::parse(&bytes[..len])
    };
    Ok(buffers[..count].iter().map(record).collect())
}

fn mads(records: std::io::Result<Vec<Record>>) -> Vec<Mad> {
    records.unwrap().into_iter().map(|it| it.mad).collect()
}

fn gets(id: AgentId, count: u64) -> Vec<Vec<u8>> {
    let record = |tid| id.to(PEER, 1).record(&get(tid));
    (0..count).map(record).collect()
}

#[track_caller]
fn assert_sent(rig: &Rig, tids: std::ops::Range<u32>) {
    for tid in tids {
        assert_eq!(rig.sent().mad.tid() as u32, tid);
    }
    rig.assert_quiet(1);
}

fn a_batch_is_sent_in_order() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, Registration::client(1));
    if has_batches(&umad) {
        assert_eq!(
            umad.batch(SEND, &mut lend(&mut gets(id, 150))).unwrap(),
            150
        );
        assert_sent(&rig, 0..150);
    }
}

fn sending_stops_at_the_first_bad_record() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, Registration::client(1));
    if has_batches(&umad) {
        let mut records = gets(id, 20);
        records[17] = gets(AgentId(id.0 + 1), 1).remove(0);
        let mut vectors = lend(&mut records);
        assert_eq!(umad.batch(SEND, &mut vectors).unwrap(), 17);
        assert_eq!(errno(umad.batch(SEND, &mut vectors[17..])), EIO);
        assert_sent(&rig, 0..17);
    }
}

fn receiving_takes_what_is_there_in_order() {
    let rig = Rig::new();
    let (umad, _) = open_with(&rig, get_server());
    if has_batches(&umad) {
        let requests: Vec<_> = (0..25).map(get).collect();
        requests.iter().for_each(|request| rig.inject(request));
        rig.assert_quiet(1);
        assert_eq!(mads(receive(&umad, &[RECORD_LEN; 20])), requests[..20]);
        assert_eq!(mads(receive(&umad, &[RECORD_LEN; MAX])), requests[20..]);
        assert_eq!(errno(receive(&umad, &[RECORD_LEN])), EAGAIN);
    }
}

fn receiving_blocks_for_the_first_record_only() {
    let rig = Rig::new();
    let umad = std::sync::Arc::new(Umad::open_plain(&rig, 0));
    umad.agent(get_server());
    if has_batches(&umad) {
        let start = || {
            let umad = umad.clone();
            Blocked::start(move || receive(&umad, &[RECORD_LEN; 8]))
        };
        assert_eq!(errno(start().interrupt()), EINTR);
        let call = start();
        call.assert_waiting();
        rig.inject(&get(1));
        assert_eq!(mads(call.finish()), [get(1)]);
    }
}

fn a_record_that_does_not_fit_stays_queued() {
    let rig = Rig::new();
    let server = Registration::server(class::SA, &[method::SET]).with_rmpp();
    let (umad, _) = open_with(&rig, server);
    if has_batches(&umad) {
        let small = Mad::new(class::SA, method::SET).with_tid(1);
        let large = small.clone().with_tid(2).with_rmpp_data(3 * SEGMENT);
        rig.inject(&small);
        large.segments().iter().for_each(|mad| rig.inject(mad));
        rig.inject(&small);
        rig.settle(1);

        assert_eq!(mads(receive(&umad, &[RECORD_LEN; 3])), [small.clone()]);
        let mut buffer = [vec![0; RECORD_LEN]];
        assert_eq!(errno(umad.batch(RECEIVE, &mut lend(&mut buffer))), ENOSPC);
        let needed = Record::parse(&buffer[0]).header.length as usize;
        let rest = mads(receive(&umad, &[needed, RECORD_LEN]));
        assert_eq!((rest[0].data(), &rest[1]), (large.data(), &small));
    }
}

fn a_bad_batch_is_refused_and_loses_nothing() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, get_server());
    if !has_batches(&umad) {
        return;
    }
    rig.inject(&get(1));
    rig.assert_quiet(1);
    let mut records = gets(id, MAX as u64 + 1);
    let mut vectors = lend(&mut records);
    vectors[1].reserved = 1;
    vectors[2] = Vector::unmapped(RECORD_LEN as u32);
    for command in [SEND, RECEIVE] {
        assert_eq!(errno(umad.batch(command, &mut vectors)), E2BIG);
        assert_eq!(errno(umad.batch(command, &mut vectors[1..2])), EINVAL);
        assert_eq!(errno(umad.batch(command, &mut vectors[2..3])), EFAULT);
        let good = &mut vectors[..1];
        assert_eq!(errno(umad.batch_sized(command, good, 8, 0)), EINVAL);
        assert_eq!(errno(umad.batch_sized(command, good, 24, 1)), E2BIG);
    }
    rig.assert_quiet(1);

    // A newer caller's struct is taken if what it adds is zero.
    let one = &mut vectors[..1];
    assert_eq!(umad.batch_sized(RECEIVE, one, 24, 0).unwrap(), 1);
    assert_eq!(Record::parse(one[0].bytes()).mad, get(1));
}

/// Moves `vectors` to the end of a page that has none after it, and claims that there are 16.
fn batch_into_a_hole(umad: &Umad, command: u32, vectors: &[Vector<'_>]) -> i32 {
    /// The largest page that a guest has.
    const PAGE: usize = 16384;
    let (access, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
    );
    // SAFETY: The vectors are copied into the first page of a new mapping, and their buffers are
    // borrowed during the call. The words are a `struct ib_user_mad_batch`.
    unsafe {
        let end = libc::mmap(std::ptr::null_mut(), 2 * PAGE, access, flags, -1, 0).byte_add(PAGE);
        assert_eq!(libc::mprotect(end, PAGE, libc::PROT_NONE), 0);
        let array = end.cast::<Vector<'_>>().sub(vectors.len());
        array.copy_from_nonoverlapping(vectors.as_ptr(), vectors.len());
        libc::ioctl(
            umad.0.as_raw_fd(),
            command.into(),
            &[16 | (16 << 32), array as u64],
        )
    }
}

fn f32_the_records_before_a_fault_in_the_array_are_moved_and_counted() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, get_server());
    if has_batches(&umad) {
        let mut records = gets(id, 3);
        assert_eq!(batch_into_a_hole(&umad, SEND, &lend(&mut records)), 3);
        assert_sent(&rig, 0..3);
        (10..14).for_each(|tid| rig.inject(&get(tid)));
        rig.assert_quiet(1);
        assert_eq!(batch_into_a_hole(&umad, RECEIVE, &lend(&mut records)), 3);
        assert_eq!(Record::parse(&records[2]).mad, get(12));
        assert_eq!(umad.receive().mad, get(13));
    }
}

cases![
    f32_the_records_before_a_fault_in_the_array_are_moved_and_counted,
    a_batch_is_sent_in_order,
    sending_stops_at_the_first_bad_record,
    receiving_takes_what_is_there_in_order,
    receiving_blocks_for_the_first_record_only,
    a_record_that_does_not_fit_stays_queued,
    a_bad_batch_is_refused_and_loses_nothing,
];
