// SPDX-License-Identifier: GPL-2.0

//! Reading, writing and polling umad.

use crate::rig::*;
use conformance::umad::HEADER_LEN;
use std::io::{IoSlice, Seek, Write};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread;

fn client() -> (Rig, Umad, Header) {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, Registration::client(1));
    (rig, umad, id.to(PEER, 1))
}

fn blocking_server(rig: &Rig) -> Arc<Umad> {
    let umad = Umad::open_plain(rig, 0);
    umad.agent(get_server());
    Arc::new(umad)
}

fn start_reading(umad: &Arc<Umad>) -> Blocked<i32> {
    let umad = umad.clone();
    Blocked::start(move || errno(umad.read(&mut [0; 512])))
}

/// U7.
fn bad_writes_are_refused() {
    let (rig, umad, to) = client();
    let sa = Mad::new(class::SA, method::GET);
    for (header, mad, error) in [
        (to, get(1).with_len(0), EINVAL),
        (to, get(1).with_len(35), EINVAL),
        (to, sa.clone().with_len(55), EINVAL),
        (to, get(1).with_len(257), EINVAL),
        (to, sa.with_rmpp_data(201), EINVAL),
        (Header { id: 32, ..to }, get(1), EINVAL),
        (Header { id: 31, ..to }, get(1), EIO),
        (
            Header {
                grh_present: 1,
                gid_index: 9,
                ..to
            },
            get(1),
            EINVAL,
        ),
    ] {
        assert_eq!(
            errno(umad.try_send(header, &mad)),
            error,
            "{header:?} {mad:?}"
        );
    }
    assert_eq!(errno(umad.write(&[0; 10])), EINVAL);
    // SAFETY: The kernel only reads the buffer, and finds that it cannot.
    let written = unsafe { libc::write(umad.0.as_raw_fd(), std::ptr::null(), 320) };
    assert_eq!(
        (written, std::io::Error::last_os_error().raw_os_error()),
        (-1, Some(EFAULT))
    );
    rig.assert_quiet(1);
}

/// U7, K23.
fn errors_of_the_post_pass_through() {
    let (rig, umad, to) = client();
    let rmpp = umad.agent(Registration::client(1).with_rmpp());
    assert_eq!(errno(umad.try_send(rmpp.to(PEER, 1), &get(1))), EINVAL);
    rig.set(Reg::FailPost, 1_u32);
    assert_eq!(errno(umad.try_send(to.waiting(NEVER_MS, 0), &get(1))), EIO);
    // It left nothing behind that would make this a duplicate.
    umad.send(to.waiting(NEVER_MS, 0), &get(1));
}

/// U7, U8.
fn a_short_request_is_padded_and_gets_the_agents_tid() {
    let (rig, umad, to) = client();
    let other = umad.agent(Registration::client(1)).to(PEER, 1);
    let mad = get(0xaaaa_bbbb_1234_5678).with_data(12);
    let high = [to, other].map(|header| {
        umad.send(
            Header {
                length: 1,
                status: 9,
                ..header
            },
            &mad,
        );
        let sent = rig.sent().mad;
        assert_eq!(
            sent,
            mad.clone()
                .with_len(MAD_LEN)
                .with_tid((sent.tid() >> 32 << 32) | 0x1234_5678)
        );
        rig.await_completions(1);
        sent.tid() >> 32
    });
    assert!(
        high[0] != high[1] && high.iter().all(|id| (1..1 << 24).contains(id)),
        "{high:x?}"
    );

    let response = mad.response().with_len(MAD_LEN);
    umad.send(to, &response);
    assert_eq!(rig.sent().mad, response);
}

/// U7.
fn a_send_with_a_grh_uses_all_its_fields() {
    let (rig, umad, to) = client();
    let (gid, flow_label) = (PEER_GID, 0x12345.into());
    umad.send(
        Header {
            grh_present: 1,
            gid_index: 1,
            hop_limit: 9,
            traffic_class: 0xab,
            gid,
            flow_label,
            ..to
        },
        &get(1),
    );
    let grh = rig.sent().grh;
    assert_eq!((&grh[..4], grh[7]), (&[0x6a, 0xb1, 0x23, 0x45][..], 9));
    assert_eq!((&grh[8..24], &grh[24..]), (&rig.gid(1)[..], &PEER_GID[..]));
}

/// U7.
fn kernel_rmpp_takes_only_the_active_flag_from_the_writer() {
    let (rig, umad, _) = client();
    let to = umad.agent(Registration::client(1).with_rmpp()).to(PEER, 1);
    let mad = Mad::new(class::SA, method::GET_RESP)
        .with_data(100)
        .with_bytes(24, &[0xfe; 12]);
    umad.send(to, &mad);
    assert_eq!(
        rig.sent().mad,
        mad.clone().with_bytes(24, &[0; 12]).with_len(MAD_LEN)
    );
    let mad = mad.with_tid(1).with_rmpp_flags(0xff);
    umad.send(to, &mad);
    assert_eq!(
        rig.sent().mad,
        mad.with_bytes(24, &[1, rmpp::DATA, 0, 0]).segments()[0]
    );
}

/// U7.
fn writev_sends_one_mad_for_each_element() {
    let (rig, umad, to) = client();
    let mads = [1, 2, 3].map(|tid| get(tid).response());
    let records = mads.each_ref().map(|mad| to.record(mad));
    let written = (&umad.0).write_vectored(&records.each_ref().map(|record| IoSlice::new(record)));
    assert_eq!(written.unwrap(), 3 * (HEADER_LEN + MAD_LEN));
    assert_eq!([(); 3].map(|()| rig.sent().mad), mads);
}

/// U8.
fn a_duplicate_of_a_pending_send_is_refused() {
    let (rig, umad, to) = client();
    let to = to.waiting(NEVER_MS, 0);
    let (elsewhere, global) = (
        Header {
            lid: 5.into(),
            ..to
        },
        Header {
            grh_present: 1,
            gid: PEER_GID,
            ..to
        },
    );
    umad.send(to, &get(1));
    let request = rig.sent().mad;
    let segment = Mad::new(class::SA, method::SET).with_rmpp_data(SEGMENT);
    for (header, mad, error) in [
        (
            elsewhere,
            get((1 << 40) | 1).with_method(method::SET),
            EINVAL,
        ),
        (to, get(1).with_class(class::BOARD), 0),
        (to, request.response(), 0),
        (to, request.response(), EINVAL),
        (elsewhere, request.response(), 0),
        (global, request.response(), 0),
        (
            Header {
                lid: 6.into(),
                ..global
            },
            request.response(),
            EINVAL,
        ),
        (
            Header {
                gid: OTHER_GID,
                ..global
            },
            request.response(),
            0,
        ),
        // The agent has no kernel RMPP, so these are its own segments.
        (to, segment.clone(), 0),
        (to, segment, 0),
    ] {
        assert_eq!(
            errno(umad.try_send(header, &mad)),
            error,
            "{header:?} {mad:?}"
        );
    }
}

/// U9.
fn a_record_says_where_its_mad_came_from() {
    let rig = Rig::new();
    let umad = Umad::open(&rig);
    umad.agent(Registration::client(1));
    let id = umad.agent(get_server());
    let meta = Meta {
        src_qp: 0x1234,
        sl: 7,
        path_bits: 3,
        pkey_index: 2,
        ..Meta::from_peer(&get(1))
    };
    let local = Header {
        length: 320,
        sl: 7,
        path_bits: 3,
        pkey_index: 2,
        ..id.to(PEER, 0x1234)
    };
    rig.inject_as(meta, &get(1));
    assert_eq!(umad.receive().header, local);

    let mut header = grh(PEER_GID, rig.gid(1));
    header[..4].copy_from_slice(&[0x6a, 0xb1, 0x23, 0x45]);
    rig.inject_routed(meta, Some(header), &get(1));
    let (gid, flow_label) = (PEER_GID, 0x12345.into());
    let global = Header {
        grh_present: 1,
        gid_index: 1,
        hop_limit: 0xff,
        traffic_class: 0xab,
        gid,
        flow_label,
        ..local
    };
    assert_eq!(umad.receive().header, global);

    // No reply could be addressed to this one.
    rig.inject_routed(meta, Some(grh(PEER_GID, OTHER_GID)), &get(1));
    rig.settle(1);
    assert!(umad.try_receive().is_none());
}

/// U3, U9.
fn an_empty_read_blocks_until_a_mad_or_a_signal_comes() {
    let rig = Rig::new();
    assert_eq!(errno(Umad::open(&rig).read(&mut [0; 512])), EAGAIN);
    let umad = blocking_server(&rig);
    assert_eq!(errno((&umad.0).rewind()), libc::ESPIPE);
    assert_eq!(start_reading(&umad).interrupt(), EINTR);
    let read = start_reading(&umad);
    read.assert_waiting();
    rig.inject(&get(1));
    assert_eq!(read.finish(), 0);
}

/// U10, U16.
fn a_record_that_does_not_fit_stays_first() {
    let rig = Rig::new();
    let (umad, _) = open_with(
        &rig,
        Registration::server(class::SA, &[method::SET]).with_rmpp(),
    );
    let long = Mad::new(class::SA, method::SET).with_rmpp_data(500);
    let plain = Mad::new(class::SA, method::SET);
    long.segments()
        .iter()
        .chain([&plain])
        .for_each(|mad| rig.inject(mad));
    rig.settle(1);

    let whole = HEADER_LEN + long.len();
    for (len, error) in [
        (0, EINVAL),
        (63, EINVAL),
        (319, EINVAL),
        (320, ENOSPC),
        (whole - 1, ENOSPC),
    ] {
        let mut buffer = vec![0; len];
        assert_eq!(errno(umad.read(&mut buffer)), error, "{len} bytes");
        if error == ENOSPC {
            let Record { header, mad } = Record::parse(&buffer[..320]);
            assert_eq!((header.length as usize, &mad), (whole, &long.segments()[0]));
        }
    }
    // SAFETY: Nothing is mapped at address 0, so the kernel writes nothing.
    let read = unsafe { libc::read(umad.0.as_raw_fd(), std::ptr::null_mut(), whole) };
    assert_eq!(
        (read, std::io::Error::last_os_error().raw_os_error()),
        (-1, Some(EFAULT))
    );
    assert_eq!(umad.read(&mut vec![0; whole]).unwrap(), whole);

    assert_eq!(errno(umad.read(&mut [0; 319])), EINVAL);
    assert_eq!(umad.receive().mad, plain);
}

/// U11, U17.
fn a_timeout_returns_the_header_and_frees_the_tid() {
    let (rig, umad, to) = client();
    let header = Header {
        sl: 2,
        pkey_index: 1,
        length: 77,
        qkey: 5.into(),
        ..to.waiting(10, 1)
    };
    for _ in 0..10 {
        umad.send(header, &get(1).with_data(232));
        umad.poll(libc::POLLIN, PATIENCE);
        assert_eq!(errno(umad.read(&mut [0; HEADER_LEN + 23])), EINVAL);
        let record = umad.receive();
        assert_eq!(
            record.header,
            Header {
                status: libc::ETIMEDOUT as u32,
                ..header
            }
        );
        assert_eq!(record.mad, rig.sent().mad.with_len(24));
    }
}

/// U11.
fn other_completions_are_silent() {
    let (rig, umad, to) = client();
    umad.send(to, &get(1));
    rig.sent();
    rig.set(Reg::FailSend, 1_u32);
    umad.send(to, &get(2));
    umad.send(to.waiting(NEVER_MS, 0), &get(3));
    rig.inject(&rig.sent().mad.response());
    assert_eq!(umad.receive().mad.tid() as u32, 3);
    assert!(umad.receive_within(GLANCE).is_none());
}

/// U12.
fn poll_tells_whether_there_is_a_record() {
    let rig = Rig::new();
    let (umad, _) = open_with(&rig, get_server());
    let writable = libc::POLLOUT | libc::POLLWRNORM;
    let readable = libc::POLLIN | libc::POLLRDNORM;
    let state = || umad.poll(readable | writable, Duration::ZERO);
    assert_eq!(state(), writable);
    rig.answers_to(&get(1));
    assert_eq!(state(), readable | writable);
    umad.receive();
    assert_eq!(state(), writable);
}

/// U12.
fn unread_requests_are_limited_but_timeouts_still_arrive() {
    const C_LIMIT: u64 = 200_001;
    const FLOOD: u32 = 270_000;
    let (rig, umad, to) = client();
    umad.agent(get_server());
    rig.set(Reg::Capture, false);
    rig.flood(&get(1), FLOOD);
    rig.set(Reg::Capture, true);
    rig.settle(1);
    umad.send(to.waiting(1, 0), &get(1));
    wait_until("the request has timed out", || {
        umad.try_send(to, &get(1)).is_ok()
    });

    let mut buffer = [0; 512];
    let mut read = || {
        umad.read(&mut buffer).unwrap_or_else(|_| {
            umad.poll(libc::POLLIN, PATIENCE);
            umad.read(&mut buffer).expect("the timeout's record")
        })
    };
    let kept = (0..).take_while(|_| read() == HEADER_LEN + MAD_LEN).count() as u64;
    assert!(
        kept > 50_000 && kept <= (64 << 20) / 256,
        "{kept} were kept"
    );
    assert_eq!(kept == C_LIMIT, !rust_umad(), "{kept} were kept");
}

/// U16.
fn one_thread_reads_while_another_writes() {
    const COUNT: u64 = 2000;
    let [a, b] = Rig::pair(0, 0);
    let (umad, id) = open_with(&a, Registration::server(class::DIRECTED, &[]));
    // Like OpenSM, it sends LID-routed SMPs on its directed-route agent.
    let to = id.to(b.lid(), 0).waiting(NEVER_MS, 0);
    let mad = |tid| {
        Mad::new(class::SM, method::GET)
            .with_attr(attr::NODE_INFO)
            .with_tid(tid)
    };
    thread::scope(|scope| {
        scope.spawn(|| (0..COUNT).for_each(|tid| umad.send(to, &mad(tid))));
        (0..COUNT).for_each(|tid| assert_eq!(umad.receive().mad.tid() as u32, tid as u32));
    });
}

/// U6, U12, U13.
fn removal_does_not_wait_for_open_files() {
    let (rig, umad, to) = client();
    umad.agent(get_server());
    umad.send(to.waiting(NEVER_MS, 0), &get(1));
    rig.answers_to(&get(2));
    let idle = Umad::open(&rig);
    let poll = Blocked::start(move || idle.poll(libc::POLLIN, PATIENCE * 2));
    rig.remove();

    assert_eq!(poll.finish(), libc::POLLERR);
    assert_eq!(
        umad.poll(libc::POLLIN | libc::POLLOUT, Duration::ZERO),
        libc::POLLERR
    );
    assert_eq!(errno(umad.read(&mut [0; 512])), EIO);
    assert_eq!(errno(umad.try_send(to, &get(3))), EIO);
    assert_eq!(
        [umad.register(get_server()), umad.register_old(get_server())].map(errno),
        [libc::EPIPE; 2]
    );
    assert_eq!(errno(umad.unregister(AgentId(to.id))), EINVAL);
}

/// U13.
fn removal_wakes_a_blocked_read() {
    let rig = Rig::new();
    let read = start_reading(&blocking_server(&rig));
    rig.remove();
    if rust_umad() {
        assert_eq!(read.finish(), EIO);
    } else {
        read.assert_waiting();
        assert_eq!(read.interrupt(), EINTR);
    }
}

cases![
    bad_writes_are_refused,
    errors_of_the_post_pass_through,
    a_short_request_is_padded_and_gets_the_agents_tid,
    a_send_with_a_grh_uses_all_its_fields,
    kernel_rmpp_takes_only_the_active_flag_from_the_writer,
    writev_sends_one_mad_for_each_element,
    a_duplicate_of_a_pending_send_is_refused,
    a_record_says_where_its_mad_came_from,
    an_empty_read_blocks_until_a_mad_or_a_signal_comes,
    a_record_that_does_not_fit_stays_first,
    a_timeout_returns_the_header_and_frees_the_tid,
    other_completions_are_silent,
    poll_tells_whether_there_is_a_record,
    unread_requests_are_limited_but_timeouts_still_arrive,
    one_thread_reads_while_another_writes,
    removal_does_not_wait_for_open_files,
    removal_wakes_a_blocked_read,
];
