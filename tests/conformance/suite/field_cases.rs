// SPDX-License-Identifier: GPL-2.0

//! Cases of `Documentation/maintainers/field-cases.md`.

use crate::rig::*;
use conformance::umad::{node, open_node, HEADER_LEN, OLD_HEADER_LEN};
use libc::{ENXIO, O_NONBLOCK, POLLERR, POLLIN};
use std::{collections::HashSet, thread};

const IS_SM: u32 = 2;

fn f3_queries_to_a_slow_sa_keep_the_cap_and_complete_once() {
    const QUERIES: u32 = 5000;
    const CAP: usize = RECV_DEPTH as usize / 32;
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::server(class::SA, &[]));
    let query = Mad::new(class::SA, method::GET);
    let send = |low| agent.send(&query.clone().with_tid(agent.tid(low)), Post::REQUEST);
    let queries: Vec<_> = (0..QUERIES).map(send).collect();
    let cancelled = queries[CAP..].iter().step_by(7);
    cancelled.for_each(|&query| agent.cancel(query).unwrap());

    let mut answered = 0;
    for _ in 0..10 {
        let asked = [(); CAP].map(|()| rig.sent().mad);
        rig.assert_quiet(1);
        asked.iter().for_each(|mad| rig.inject(&mad.response()));
        answered += CAP;
    }
    (0..CAP).for_each(|_| _ = rig.sent());
    agent.unregister();

    let events = std::iter::from_fn(|| agent.event_within(Duration::ZERO));
    let ends = events.map(|it| it.report).filter(|it| it.is_receive == 0);
    let (mut ended, mut successes) = (HashSet::new(), 0);
    for end in ends {
        assert!(ended.insert(end.id), "buffer {} completed twice", end.id);
        successes += usize::from(end.status == status::SUCCESS);
    }
    assert_eq!((ended.len(), successes), (QUERIES as usize, answered));
}

/// The CM's REQ and REP both wait for a reply that is no MAD response, and are cancelled by it.
fn f4_two_nodes_start_1000_connections_to_each_other() {
    const CONNECTIONS: u64 = 1000;
    let [a, b] = Rig::pair(0, 0);
    let cm = Registration::server(class::CM, &[method::SEND]);
    let agents = [&a, &b].map(|port| Agent::new(port, cm));
    let (req, rep, rtu) = (0x10, 0x13, 0x14);
    let run = |agent: &Agent, dlid| {
        let send = |attr, tid, how| {
            let mad = Mad::new(class::CM, method::SEND).with_attr(attr);
            agent.send(&mad.with_tid(tid), Post { dlid, ..how })
        };
        let waiting = Post {
            keep: true,
            ..Post::waiting(20_000, 5)
        };
        let mut requests: Vec<_> = (0..CONNECTIONS)
            .map(|tid| Some(send(req, tid, waiting)))
            .collect();
        let mut accepted = HashSet::new();
        while requests.iter().any(Option::is_some) || accepted.len() < CONNECTIONS as usize {
            let event = agent.event_within(PATIENCE).expect("progress");
            assert_ne!(event.report.status, status::RESP_TIMEOUT_ERR);
            let Some(mad) = event.mads.first() else {
                continue;
            };
            if mad.attr() == req {
                send(rep, mad.tid(), Post::ONE_WAY);
            } else if mad.attr() == rtu {
                accepted.insert(mad.tid());
            } else if let Some(request) = requests[mad.tid() as usize].take() {
                agent.cancel(request).unwrap();
                send(rtu, mad.tid(), Post::ONE_WAY);
            }
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| run(&agents[0], b.lid()));
        run(&agents[1], a.lid());
    });
}

fn f8_removal_wakes_read_poll_write_and_issm_at_once() {
    let rig = Rig::new();
    rig.set(Reg::Capture, false);
    let [reader, poller, writer] = [(); 3].map(|()| Umad::open_plain(&rig, 0));
    let to = writer.agent(Registration::client(1)).to(PEER, 1);
    let issm = node(&rig, "issm");
    let _holder = open_node(&issm, 0).unwrap();
    let read = Blocked::start(move || errno(reader.read(&mut [0; 512])));
    let poll = Blocked::start(move || poller.poll(POLLIN, PATIENCE * 2));
    let open = Blocked::start(move || errno(open_node(&issm, 0)));
    let write = thread::spawn(move || {
        let mut errors = (0..).map(|tid| errno(writer.try_send(to, &get(tid))));
        errors.find(|&error| error != 0)
    });
    wait_until("the writer writes", || rig.get(Reg::Sent) > 10);
    rig.remove();

    assert_eq!((poll.finish(), write.join().unwrap()), (POLLERR, Some(EIO)));
    if rust_umad() {
        assert_eq!([read.finish(), open.finish()], [EIO, ENXIO]);
    } else {
        read.assert_waiting();
        assert_eq!([read.interrupt(), open.interrupt()], [EINTR; 2]);
    }
}

fn f9_files_of_a_removed_device_do_not_touch_its_successor() {
    let old = Rig::new();
    let path = node(&old, "issm");
    let held = (Umad::open(&old), open_node(&path, 0).unwrap());
    old.remove();
    let new = Rig::new();
    assert_eq!(
        (node(&new, "issm"), new.get(Reg::CapMask)),
        (path.clone(), 0)
    );

    let holder = open_node(&path, O_NONBLOCK).unwrap();
    drop(held);
    assert_eq!(errno(open_node(&path, O_NONBLOCK)), EAGAIN);
    assert_eq!(new.get(Reg::CapMask), IS_SM);
    drop(holder);
    assert_eq!(new.get(Reg::CapMask), 0);
    let _holder = open_node(&path, O_NONBLOCK).unwrap();
    assert_eq!(new.get(Reg::CapMask), IS_SM);
}

fn f12_a_table_that_comes_after_the_timeout_leaves_no_state() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, Registration::client(1).with_rmpp());
    let query = Mad::new(class::SA, method::GET_TABLE);
    umad.send(id.to(PEER, 1).waiting(1, 0), &query);
    let table = rig.sent().mad.response().with_rmpp_data(2 * SEGMENT);
    assert_eq!(umad.receive().header.status as i32, libc::ETIMEDOUT);
    for segment in table.segments() {
        assert_eq!(rig.answers_to(&segment), [], "an ACK means state");
    }
    assert!(umad.try_receive().is_none());
}

fn f13_shuffled_and_doubled_segments_give_the_same_bytes() {
    const WINDOW: usize = RECV_DEPTH as usize / 8;
    let rig = Rig::new();
    let server = Registration::server(class::SA, &[method::SET]).with_rmpp();
    let (umad, _) = open_with(&rig, server);
    let message = Mad::new(class::SA, method::SET).with_rmpp_data((1 + 3 * WINDOW) * SEGMENT);
    let segments = message.segments();
    rig.answers_to(&segments[0]);
    for window in segments[1..].chunks(WINDOW) {
        // An odd step visits every segment of the window, and twice here.
        (1..=2 * WINDOW).for_each(|turn| rig.inject(&window[turn / 2 * 37 % WINDOW]));
        rig.settle(1);
    }
    assert_eq!(umad.receive().mad.data(), message.data());
    assert!(umad.try_receive().is_none());
}

/// Waits for a segment of `message`, past any others that a timer sends again.
fn sent_segment(rig: &Rig, message: &Mad, number: u32) -> Mad {
    let mut sent = std::iter::repeat_with(|| rig.sent().mad);
    sent.find(|mad| (mad.tid(), mad.segment()) == (message.tid(), number))
        .unwrap()
}

/// The lengths are worked out by hand: each segment counts its 20 bytes of SA header.
fn f14_payload_lengths_on_the_wire() {
    let rig = Rig::new();
    let sa = Registration::server(class::SA, &[method::GET_TABLE]);
    let (umad, id) = open_with(&rig, sa.with_rmpp());
    for (len, expected) in [
        (0, &[20][..]),
        (1, &[21]),
        (199, &[219]),
        (200, &[220]),
        (201, &[241, 21]),
        (400, &[440, 220]),
        (401, &[461, 0, 21]),
    ] {
        let table = Mad::new(class::SA, method::GET_TABLE).response();
        let table = table.with_tid(len as u64).with_rmpp_data(len);
        umad.send(id.to(PEER, 1).waiting(0, 100), &table);
        for (number, &length) in (1..).zip(expected) {
            let segment = sent_segment(&rig, &table, number);
            assert_eq!(segment.payload_len(), length, "{len} bytes");
            rig.inject(&segment.ack(number, number + 1));
        }
    }
}

fn f15_a_dual_sided_transfer_finishes_with_and_without_the_turn_around() {
    let rig = Rig::new();
    let server = Registration::server(class::SA, &[method::GET_MULTI, method::GET_TABLE]);
    let agent = Agent::new(&rig, server.with_rmpp());
    for turns_around in [false, true] {
        let request = Mad::new(class::SA, method::GET_MULTI).with_tid(turns_around.into());
        let request = request.with_rmpp_data(2 * SEGMENT);
        request
            .segments()
            .iter()
            .for_each(|it| _ = rig.answers_to(it));
        assert_eq!(agent.received().mads, request.segments());

        let response = request.response().with_rmpp_data(3 * SEGMENT);
        let segments = response.segments();
        if turns_around {
            rig.answers_to(&response.ack(0, 3));
        }
        let buffer = agent.send(&response, Post::waiting(0, 100));
        assert_eq!(sent_segment(&rig, &response, 1), segments[0]);
        if !turns_around {
            rig.inject(&response.ack(1, 3));
        }
        let rest = [2, 3].map(|number| sent_segment(&rig, &response, number));
        assert_eq!(rest, segments[1..]);
        rig.inject(&response.ack(3, 3));
        assert_completes(&agent, buffer, status::SUCCESS);
    }
}

fn f16_writes_of_every_length_are_sent_or_refused() {
    let rig = Rig::new();
    rig.set(Reg::Capture, false);
    let mut accepted = 0;
    for (header_len, rmpp) in [
        (HEADER_LEN, 0),
        (HEADER_LEN, 1),
        (OLD_HEADER_LEN, 0),
        (OLD_HEADER_LEN, 1),
    ] {
        let umad = Umad::open_plain(&rig, O_NONBLOCK);
        if header_len == HEADER_LEN {
            umad.enable_pkey().unwrap();
        }
        let wanted = Registration {
            rmpp,
            ..Registration::client(1)
        };
        let to = umad.register_old(wanted).unwrap().to(PEER, 1);
        for class in [class::PERF, class::SA, class::DEVICE, class::VENDOR] {
            let offset = class::data_offset(class);
            let mut record = to.record(&Mad::new(class, method::SEND));
            record.drain(header_len..HEADER_LEN);
            for len in 0..=record.len() {
                record[header_len + 14..][..2].copy_from_slice(&(len as u16).to_be_bytes());
                let fits = len >= header_len + offset.max(36) && (rmpp == 0 || offset > 24);
                let error = errno(umad.write(&record[..len]));
                assert_eq!(
                    error,
                    if fits { 0 } else { EINVAL },
                    "class {class}, {len} bytes"
                );
                accepted += u32::from(fits);
            }
        }
        wait_until("each is sent once", || rig.get(Reg::Sent) == accepted);
    }
}

fn f17_a_get_of_each_class_and_an_empty_packet() {
    let rig = Rig::new();
    for class in 0..=u8::MAX {
        let request = match class {
            class::DIRECTED => Mad::directed(&[1]).with_hop_pointer(1),
            _ => Mad::new(class, method::GET),
        };
        // The CM takes only Send, but for ClassPortInfo.
        let expected = match class {
            class::CM => vec![],
            _ => vec![UNSUPPORTED],
        };
        let answers = rig.answers_to(&request);
        let statuses = answers.iter().map(|mad| mad.status() & !RETURNING);
        assert_eq!(Vec::from_iter(statuses), expected, "class {class}");
    }
    let (umad, _) = open_with(&rig, get_server());
    rig.inject_as(Meta::from_peer(&get(1)), &[]);
    rig.inject(&get(2));
    while umad.receive().mad != get(2) {}
    rig.assert_counted("drop_short", 1);
}

fn f18_hop_counts_of_64_and_over_are_discarded() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, Registration::server(class::DIRECTED, &[method::GET]));
    let smp = |hops: u8| {
        let path = Mad::directed(&[1; 63]).with_bytes(193, &[1; 63]);
        path.with_hop_count(hops).with_tid(hops.into())
    };
    for hops in [0, 1, 63, 64, 255] {
        let is_valid = hops < 64;
        let back = smp(hops).response().with_hop_pointer(hops.wrapping_add(1));
        for mad in [smp(hops), back] {
            let error = errno(umad.try_send(id.to(PERMISSIVE, 0), &mad));
            assert_eq!(error, if is_valid { 0 } else { EINVAL }, "{mad:?}");
        }
        if hops == 0 {
            assert_eq!(umad.receive().mad.method(), method::GET);
        }
        assert_eq!(
            rig.settle(0).len(),
            if is_valid && hops > 0 { 2 } else { 0 }
        );

        rig.processed();
        rig.answers_to(&smp(hops).with_hop_pointer(hops));
        assert_eq!(umad.try_receive().is_some(), is_valid, "{hops} hops");
        rig.answers_to(&smp(hops).response().with_hop_pointer(1));
        assert_eq!(rig.processed().len(), if is_valid { 2 } else { 0 });
    }
}

fn f21_partitions_are_kept_beside_a_client_with_the_old_header() {
    let rig = Rig::new();
    let (new, id) = open_with(&rig, Registration::client(1));
    let old = Umad::open_plain(&rig, O_NONBLOCK);
    let old_id = old.register_old(Registration::client(1)).unwrap();
    let to = Header {
        pkey_index: 2,
        ..id.to(PEER, 1).waiting(NEVER_MS, 0)
    };
    new.send(to, &get(1));
    let mut record = old_id.to(PEER, 1).record(&get(2));
    record.drain(OLD_HEADER_LEN..HEADER_LEN);
    old.write(&record).unwrap();
    let sent = [rig.sent(), rig.sent()];
    assert_eq!(sent.each_ref().map(|it| it.meta.pkey_index), [2, 0]);

    let response = sent[0].mad.response();
    let meta = Meta {
        pkey_index: 2,
        ..Meta::from_peer(&response)
    };
    rig.inject_as(meta, &response);
    assert_eq!(new.receive().header.pkey_index, 2);
}

cases![
    f3_queries_to_a_slow_sa_keep_the_cap_and_complete_once,
    f4_two_nodes_start_1000_connections_to_each_other,
    f8_removal_wakes_read_poll_write_and_issm_at_once,
    f9_files_of_a_removed_device_do_not_touch_its_successor,
    f12_a_table_that_comes_after_the_timeout_leaves_no_state,
    f13_shuffled_and_doubled_segments_give_the_same_bytes,
    f14_payload_lengths_on_the_wire,
    f15_a_dual_sided_transfer_finishes_with_and_without_the_turn_around,
    f16_writes_of_every_length_are_sent_or_refused,
    f17_a_get_of_each_class_and_an_empty_packet,
    f18_hop_counts_of_64_and_over_are_discarded,
    f21_partitions_are_kept_beside_a_client_with_the_old_header,
];
