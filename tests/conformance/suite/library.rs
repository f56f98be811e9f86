// SPDX-License-Identifier: GPL-2.0

//! The crate `ib-mad`, with the test's own definitions on the other side of the wire.

use crate::rig::{self, rust_core, rust_umad, shape, Mad, Reg, Rig, PATIENCE, PEER};
use ib_mad::notice::Heard;
use ib_mad::sa::{NodeRecord, ServiceRecord};
use ib_mad::smp::NodeInfo;
use ib_mad::wire::{class, method};
use ib_mad::zerocopy::FromZeros;
use ib_mad::{Agent, Error, Event, Extension, Failure, Message, Port, Registration, Route};
use ib_mad::{Sa, SaServer, Subscription};
use nix::poll::{poll, PollFd, PollFlags};
use std::{os::fd::AsFd, thread, time::Duration};

const VENDOR: (u8, u8) = (0x30, 1);

fn port(rig: &Rig) -> Port {
    Port::find(rig.device.name()).unwrap()
}

fn agent(rig: &Rig, registration: Registration) -> Agent {
    let registration = registration.with_oui(conformance::OUI);
    Agent::register(&port(rig), registration.with_timeout(PATIENCE, 1)).unwrap()
}

fn received(agent: &mut Agent) -> Message {
    match agent.receive_within(PATIENCE).unwrap() {
        Some(Event::Received(message)) => message,
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn assert_says<T>(result: ib_mad::Result<T>, words: &str) {
    let text = result.err().expect("an error").to_string();
    assert!(text.contains(words), "{text}");
}

fn finds_a_port_by_name_or_guid() {
    let rig = Rig::with_ports(0, 2, 0);
    let (name, second) = (rig.device.name(), Port::new(rig.device.name(), 2));
    let guid = u128::from_be_bytes(rig.device.port(2).gid(0)) as u64;
    for text in [format!(" {name}/2\r\n"), format!("{guid:#018X}")] {
        assert_eq!(Port::find(&text).unwrap(), second);
    }
    assert_eq!(Port::by_guid(guid).unwrap(), second);
    assert_eq!(
        (port(&rig).number, port(&rig).lid().unwrap()),
        (1, rig.lid())
    );
    assert_eq!(second.pkey_index(0x0002).unwrap(), 2);
    assert_says(second.pkey_index(0x8009), "not in partition 0x8009");
    assert_says(Port::find(&format!("{name}/3")), &format!("{name}/2"));
    assert_says(second.sa_address(), "no subnet manager");
}

fn gets_an_attribute_by_lid_and_by_route() {
    let [a, b] = Rig::pair(0, 0);
    let mut smi = agent(&a, Registration::client(class::SM));
    let routes = [Route::default(), Route::new(&[1]).unwrap()];
    let infos = smi.get_all::<NodeInfo>(routes.iter().map(|route| (route, 0)));
    let mut infos: Vec<_> = infos.unwrap().into_iter().map(Result::unwrap).collect();
    infos.push(smi.get(b.lid(), 0).unwrap());
    let guids: Vec<_> = infos.iter().map(|info| info.port_guid.get()).collect();
    assert_eq!(guids, [&a, &b, &b].map(|rig| port(rig).guid().unwrap()));
    assert_says(smi.get::<NodeRecord>(b.lid(), 0), "separate agents");
}

fn serves_short_and_long_messages_until_the_port_goes() {
    let [a, b] = Rig::pair(0, 0);
    let mut server = agent(&b, Registration::server(VENDOR, &[method::GET]));
    let data = |len: u32| Vec::from_iter((0..len).map(|at| (at % 251) as u8));
    let serving = thread::spawn(move || {
        server.serve(|get| {
            let data = data(get.header().modifier.get());
            get.reply().with_rmpp_data(&data).map(Some)
        })
    });
    let get = Message::new(b.lid(), VENDOR, method::GET, 0x10).unwrap();
    let lens = [0, 1, 216, 217, 2008, 2009, 50_000, 5, 3000, 7];
    let mut client = agent(&a, Registration::client(VENDOR.0));
    let responses = client.request_all(lens.map(|len| get.clone().with_modifier(len)), 4);
    for (len, response) in lens.into_iter().zip(responses.unwrap()) {
        assert!(response.unwrap().data() == data(len), "{len} bytes");
    }
    b.remove();
    assert!(matches!(serving.join().unwrap(), Err(Error::Gone(_))));
}

fn errors_name_their_cause() {
    let [a, b] = Rig::pair(0, 0);
    let gets = Registration::server((class::PERFORMANCE, 1), &[method::GET]);
    let mut client = agent(&a, gets.clone());
    assert_says(Agent::register(&port(&a), gets), "already serves");
    let get = |lid| Message::new(lid, VENDOR, method::GET, 0x10).unwrap();
    let requests = [
        get(0x999).with_timeout(Duration::from_millis(20), 1),
        get(b.lid()).with_timeout(Duration::ZERO, 0),
        Message::from_bytes(b.lid().into(), &get(b.lid()).bytes()[..30]),
        get(b.lid()),
    ];
    let outcomes = client.request_all(requests, 4).unwrap();
    let causes = [
        "in time",
        "with a timeout",
        "kernel refused",
        "lacks this method",
    ];
    assert_eq!(outcomes.len(), causes.len());
    for (outcome, cause) in outcomes.into_iter().zip(causes) {
        assert_says(outcome.and_then(Message::checked), cause);
    }
}

fn a_request_leaves_other_events_for_the_event_loop() {
    let rig = Rig::new();
    let mut both = agent(&rig, Registration::server(VENDOR, &[method::GET]));
    assert!(both.receive_within(Duration::ZERO).unwrap().is_none());
    // It has the TID that the agent's first request will get.
    rig.inject(&Mad::new(VENDOR.0, method::GET).with_tid(1));
    let mut fds = [PollFd::new(both.as_fd(), PollFlags::POLLIN)];
    assert_eq!(poll(&mut fds, PATIENCE.as_millis() as u16), Ok(1));
    let get = Message::new(PEER, VENDOR, method::GET, 0x10).unwrap();
    let outcome = both.request(get.with_timeout(Duration::from_millis(20), 0));
    assert!(matches!(outcome, Err(Error::Failed(Failure::TimedOut))));
    let request = received(&mut both);
    assert_eq!((request.tid(), request.peer().lid), (1, PEER));
}

fn reads_a_table_from_the_sa_of_the_moment() {
    let rig = Rig::shaped(shape::SA);
    let mut sa = Sa::from(agent(&rig, Registration::client(class::SA))).with_key(9);
    for (sm, lids) in [(PEER, &[5u8, 6, 7][..]), (PEER + 1, &[])] {
        rig.set(Reg::SmLid, sm);
        let asking = thread::spawn(move || (sa.all::<NodeRecord>(), sa));
        let mut sent = std::iter::repeat_with(|| rig.sent());
        let query = sent.find(|sent| sent.mad[25] != rig::rmpp::ACK).unwrap();
        let mad = &query.mad;
        assert_eq!((query.meta.dlid, mad.version()), (sm.into(), 2));
        assert_eq!((mad.method(), mad.attr(), mad[43]), (0x12, 0x11, 9));
        let mut table = mad.response().with_rmpp_data(112 * lids.len());
        table = table.with_bytes(44, &[0, 14]);
        for (index, &lid) in lids.iter().enumerate() {
            table = table.with_bytes(56 + 112 * index, &[0, lid]);
        }
        table
            .segments()
            .iter()
            .for_each(|packet| rig.inject(packet));
        let records;
        (records, sa) = asking.join().unwrap();
        let found = records
            .unwrap()
            .into_iter()
            .map(|node| node.lid.get() as u8);
        assert_eq!(Vec::from_iter(found), lids);
    }
}

fn an_extension_works_or_is_unsupported() {
    let rig = Rig::shaped(shape::SA);
    let client = || Registration::client(class::SA);
    let server = || Registration::server((class::PERFORMANCE, 1), &[method::GET]);
    let both = rust_core() && rust_umad();
    let lacking = if rust_umad() { "ib_core" } else { "ib_umad" };
    let check = |result: ib_mad::Result<()>, wanted: Extension, works: bool| match result {
        Err(Error::Unsupported { extension, module }) if !works => {
            assert_eq!((extension, module), (wanted, lacking));
        }
        result => assert!(works && result.is_ok(), "{wanted:?}: {result:?}"),
    };
    for (registration, extension, works) in [
        (server().listening(), Extension::Listen, both),
        (server().only(&[0x12]), Extension::Filter, both),
        (server().overriding(&[0x13]), Extension::Filter, both),
        (Registration::notices(&[64]), Extension::Subscribe, both),
        (client().following_redirects(), Extension::Redirect, both),
        (client().backing_off(), Extension::BackOff, both),
        (
            client().reporting_send_errors(),
            Extension::SendErrors,
            rust_umad(),
        ),
    ] {
        check(
            Agent::register(&port(&rig), registration).map(drop),
            extension,
            works,
        );
    }
    let mut plain = agent(&rig, client());
    check(
        plain.send_batch(&mut []).map(drop),
        Extension::Batch,
        rust_umad(),
    );
    let events = plain.receive_batch(2, Duration::ZERO);
    check(events.map(drop), Extension::Batch, rust_umad());
}

fn batches_arrive_in_order() {
    let [a, b] = Rig::pair(0, 0);
    let mut server = agent(&b, Registration::server(VENDOR, &[method::SEND]));
    let send = Message::new(b.lid(), VENDOR, method::SEND, 0x10).unwrap();
    let mut messages = Vec::from_iter((0..40).map(|n| send.clone().with_modifier(n)));
    let mut client = agent(&a, Registration::client(VENDOR.0));
    if !rust_umad() {
        return assert_says(client.send_batch(&mut messages), "unsupported: a batch");
    }
    assert_eq!(client.send_batch(&mut messages).unwrap(), 40);
    let mut seen = Vec::new();
    while seen.len() < 40 {
        let events = server.receive_batch(16, PATIENCE).unwrap();
        assert!((1..=16).contains(&events.len()));
        seen.extend(events.iter().map(|event| match event {
            Event::Received(message) => message.header().modifier.get(),
            Event::Failed(..) => panic!("{event:?}"),
        }));
    }
    assert_eq!(seen, Vec::from_iter(0..40));
}

fn hears_a_gap_and_then_a_notice() {
    let rig = Rig::shaped(shape::SA);
    rig.set(Reg::SmLid, PEER);
    let opened = Subscription::open(&port(&rig), &[65]);
    if !(rust_core() && rust_umad()) {
        return assert_says(opened, "unsupported: a subscription");
    }
    let mut notices = opened.unwrap();
    let heard = loop {
        if let Some(sent) = rig.sent_within(Duration::from_millis(5)) {
            rig.inject(&sent.mad.response());
        }
        if let Some(heard) = notices.receive_within(Duration::ZERO).unwrap() {
            break heard;
        }
    };
    assert!(matches!(heard, Heard::Gap));
    rig.inject(&crate::extended::report(1, 65));
    let heard = notices.receive_within(PATIENCE).unwrap();
    assert!(matches!(heard, Some(Heard::Notice(notice)) if notice.trap() == Some(65)));
}

fn an_sa_server_checks_the_key_and_counts_its_records() {
    let rig = Rig::shaped(shape::SA);
    let opened = SaServer::<ServiceRecord>::open(&port(&rig), 9);
    if !(rust_core() && rust_umad()) {
        return assert_says(opened, "unsupported: an attribute filter");
    }
    let mut server = opened.unwrap();
    let get = Mad::new(class::SA, method::GET)
        .with_version(2)
        .with_attr(0x31);
    for (key, count, status) in [
        (8, 1, None),
        (9, 1, Some(0)),
        (0, 0, Some(0x300)),
        (0, 2, Some(0x400)),
    ] {
        rig.inject(&get.clone().with_bytes(43, &[key]));
        let request = received(server.agent());
        let response = server.answer(&request, |query| {
            assert_eq!(query.is_trusted, key == 9);
            vec![ServiceRecord::new_zeroed(); count]
        });
        let sent = response.unwrap().map(|mut response| {
            server.agent().send(&mut response).unwrap();
            let mad = rig.sent().mad;
            (mad.method(), mad[43], mad.status())
        });
        assert_eq!(sent, status.map(|status| (0x81, 0, status)));
    }
}

cases![
    finds_a_port_by_name_or_guid,
    gets_an_attribute_by_lid_and_by_route,
    serves_short_and_long_messages_until_the_port_goes,
    errors_name_their_cause,
    a_request_leaves_other_events_for_the_event_loop,
    reads_a_table_from_the_sa_of_the_moment,
    an_extension_works_or_is_unsupported,
    batches_arrive_in_order,
    hears_a_gap_and_then_a_notice,
    an_sa_server_checks_the_key_and_counts_its_records,
];
