// SPDX-License-Identifier: GPL-2.0

//! The cases of `Documentation/maintainers/field-cases.md` that take many packets, or many seconds.

use crate::{flood::*, rig::*};
use conformance::umad::HEADER_LEN;
use libc::ETIMEDOUT;
use std::thread;

fn f1_a_mass_expiry_leaves_another_agent_served() {
    const REQUESTS: u32 = 50_000;
    const SILENT: u16 = 0x999;
    let [a, b] = Rig::pair(0, 0);
    let _echo = Agent::register(&b, get_server(), option::ECHO).unwrap();
    let (pinger, ping) = open_with(&a, Registration::client(1));
    let (umad, id) = open_with(&a, Registration::client(1));
    // Each batch waits for as long as is left, so that all expire together.
    let expiry = Instant::now() + Duration::from_secs(15);
    for first in (0..REQUESTS).step_by(100) {
        let left = expiry.saturating_duration_since(Instant::now()).as_millis() as u32;
        let header = id.to(SILENT, 1).waiting(left.max(1), 0);
        let mut record = header.record(&Mad::new(class::VENDOR, method::SEND));
        assert_eq!(
            write_many(&umad, &mut record, first..first + 100),
            [(0, 100)]
        );
    }
    thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let mut buffer = [0; HEADER_LEN + OPA_MAD_LEN];
            (0..REQUESTS).for_each(|_| assert_eq!(next_status(&umad, &mut buffer), ETIMEDOUT));
        });
        for tid in (0..).take_while(|_| !reader.is_finished()) {
            pinger.send(ping.to(b.lid(), 1).waiting(1000, 20), &get(tid));
            assert_eq!(pinger.receive().header.status, 0);
            thread::sleep(Duration::from_millis(20));
        }
    });
    assert!(umad.try_receive().is_none());
}

/// With OPA's packets, this is ten times what our file holds. The C one would hold 800 MiB of them.
fn f2_a_server_that_stops_reading_pins_a_bounded_amount() {
    const FLOOD: u32 = 300_000;
    let rig = unrecorded(if rust_umad() { shape::OPA } else { 0 });
    let (umad, id) = open_with(&rig, get_server());
    let (growth, request) = (Growth::start(), get(1));
    rig.flood(&request, FLOOD);
    drain(&rig);
    let pinned = growth.mib();
    println!("pinned {pinned} MiB");
    assert_eq!(pinned <= 80, rust_umad(), "{pinned} MiB");
    assert_serves(&rig);

    umad.send(id.to(PEER, 1).waiting(1, 0), &request);
    wait_until("the request has timed out", || {
        umad.try_send(id.to(PEER, 1), &request).is_ok()
    });
    let mut buffer = [0; HEADER_LEN + OPA_MAD_LEN];
    let kept = (0..)
        .take_while(|_| next_status(&umad, &mut buffer) == 0)
        .count();
    if rust_core() && rust_umad() {
        assert_eq!(
            counter(&rig, "drop_unread_limit"),
            u64::from(FLOOD) - kept as u64
        );
    }
}

fn f6_unregister_outlasts_a_device_that_completes_nothing() {
    let rig = Rig::shaped(shape::MLX4);
    let agent = Agent::new(&rig, Registration::client(1));
    let stall = rig.stall();
    let send = |low| agent.send(&get(agent.tid(low)), Post::REQUEST);
    let requests: Vec<_> = (0..2 * SEND_DEPTH).map(send).collect();
    requests
        .iter()
        .step_by(2)
        .for_each(|&it| agent.cancel(it).unwrap());
    let unregister = Blocked::start(move || {
        agent.unregister();
        std::iter::from_fn(|| agent.event_within(Duration::ZERO)).count()
    });
    let stall = if rust_core() {
        Some(stall)
    } else {
        thread::sleep(Duration::from_secs(15));
        unregister.assert_waiting();
        drop(stall);
        None
    };
    assert_eq!(unregister.finish(), requests.len());
    drop(stall);
    wait_until("QP1 receives", || rig.qp(1).unwrap().receives == RECV_DEPTH);
    rig.settle(1);
    rig.assert_counted("stalls", 1);
    assert_eq!([Reg::Resets, Reg::QpsCreated].map(|it| rig.get(it)), [0, 2]);
}

fn f7_a_device_comes_and_goes_200_times_under_gets() {
    let (network, request) = (Network::new(), get(1));
    // Each device takes the place of the one before, so this leads to all of them.
    let cable = Rig::on(&network, 0, 1, 0).clone();
    let mut met_opening = 0;
    thread::scope(|scope| {
        let rounds = scope.spawn(|| {
            for _ in 0..200 {
                let port = network.add(0, 1, 0).port(1);
                met_opening += u32::from(port.get(Reg::Received) > 0);
                let sent = port.get(Reg::Sent);
                wait_until("the port answers", || port.get(Reg::Sent) > sent);
                assert_eq!(port.get(Reg::Overruns), 0);
                assert_eq!(port.device.remove().unwrap(), 0, "verbs objects left");
            }
        });
        while !rounds.is_finished() {
            let meta = Meta::from_peer(&request);
            (0..4).for_each(|_| _ = cable.try_inject(meta, None, &request));
            thread::sleep(Duration::from_micros(200));
        }
    });
    println!("{met_opening} ports had Gets while they opened");
    assert!(met_opening > 0);
}

fn f10_nothing_outlives_an_agent_however_it_ends() {
    let rigs = [(); 3].map(|()| Rig::new());
    let message = Mad::new(class::SA, method::SET).with_rmpp_data(3 * SEGMENT);
    let [by_ioctl, by_close, by_unplug] = rigs.each_ref().map(|rig| {
        let (umad, id) = open_with(rig, sa_server());
        umad.send(
            id.to(PEER, 1).waiting(2000, 100),
            &Mad::new(class::SA, method::GET),
        );
        umad.send(id.to(PEER, 1).waiting(0, 100), &message.clone().with_tid(1));
        // One transfer is finished and lingers, and one is half done.
        let whole = message.clone().with_tid(2).segments();
        whole.iter().for_each(|segment| rig.inject(segment));
        rig.answers_to(&message.segments()[0]);
        (umad, id)
    });
    by_ioctl.0.unregister(by_ioctl.1).unwrap();
    drop(by_close);
    rigs[2].remove();
    rigs[..2].iter().for_each(|rig| _ = rig.settle(1));

    thread::sleep(Duration::from_secs(15));
    rigs[..2].iter().for_each(|rig| rig.assert_quiet(1));
    assert_eq!(by_ioctl.0.receive().mad.data(), message.data());
    assert!(by_ioctl.0.try_receive().is_none());
    assert_eq!(errno(by_unplug.0.read(&mut [0; 512])), EIO);
}

fn f11_a_last_segment_around_the_total_timeout_has_one_outcome() {
    const TRANSFERS: u64 = 200;
    let rig = Rig::new();
    let (umad, _) = open_with(&rig, sa_server());
    let message = Mad::new(class::SA, method::SET).with_rmpp_data(2 * SEGMENT);
    let segment = |tid, index: usize| message.clone().with_tid(tid).segments().remove(index);
    let start = Instant::now();
    (0..TRANSFERS).for_each(|tid| rig.inject(&segment(tid, 0)));
    rig.settle(1);

    // From 5 s before the 40 s are up until 5 s after, since a kernel timer may be 4 s late.
    for tid in 0..TRANSFERS {
        let due = start + Duration::from_millis(35_000 + 50 * tid);
        thread::sleep(due.saturating_duration_since(Instant::now()));
        rig.inject(&segment(tid, 1));
    }
    let aborts = rig.settle(1).into_iter().map(|packet| packet.mad);
    let aborted: Vec<_> = aborts
        .filter(|mad| mad.rmpp_type() == rmpp::ABORT)
        .collect();
    let delivered: Vec<_> = std::iter::from_fn(|| umad.try_receive())
        .map(|it| it.mad)
        .collect();
    assert!(!aborted.is_empty() && !delivered.is_empty());
    let mut ended: Vec<_> = aborted.iter().chain(&delivered).map(Mad::tid).collect();
    ended.sort_unstable();
    assert_eq!(ended, Vec::from_iter(0..TRANSFERS));
}

fn unread_messages_of_a_mebibyte_pin_a_bounded_amount() {
    const MESSAGES: u64 = 48;
    let [a, b] = Rig::pair(0, 0);
    let (client, id) = open_with(&a, Registration::client(1).with_rmpp());
    let (_server, _) = open_with(&b, sa_server());
    let mut message = with_mib(Mad::new(class::SA, method::SET), 1);
    let growth = Growth::start();
    for tid in 0..MESSAGES {
        message = message.with_tid(tid);
        let header = id.to(b.lid(), 1).waiting(0, 10);
        client.send(header, &message);
        // A second write with this TID is refused until the first has ended.
        let twin = message.clone().with_rmpp_data(0);
        wait_until("it is sent", || client.try_send(header, &twin).is_ok());
    }
    let pinned = growth.mib();
    println!("pinned {pinned} MiB");
    assert_eq!(pinned <= 80, rust_umad(), "{pinned} MiB");
}

cases![
    f1_a_mass_expiry_leaves_another_agent_served,
    f2_a_server_that_stops_reading_pins_a_bounded_amount,
    f6_unregister_outlasts_a_device_that_completes_nothing,
    f7_a_device_comes_and_goes_200_times_under_gets,
    f10_nothing_outlives_an_agent_however_it_ends,
    f11_a_last_segment_around_the_total_timeout_has_one_outcome,
    unread_messages_of_a_mebibyte_pin_a_bounded_amount,
];
