// SPDX-License-Identifier: GPL-2.0

//! Listeners and attribute filters.

use crate::extended::*;

fn rig() -> Option<Rig> {
    rig_for(0, reports(LISTEN).only(&[]))
}

fn kernel_listener(port: &Port, wanted: Registration, options: u32) -> Agent {
    Agent::register(port, wanted, option::EXTENDED | options).unwrap()
}

fn each_hears_a_report_once_and_the_core_answers() {
    let Some(rig) = rig() else { return };
    let files = [(); 2].map(|()| open_with(&rig, reports(LISTEN)).0);
    let module = kernel_listener(&rig, reports(LISTEN), 0);
    let [first, second] = [report(1, 64), report(2, 65)];
    // The repeat means that the answer was lost.
    for report in [&first, &first, &second] {
        assert_eq!(rig.answers_to(report), [report.response()]);
    }
    for report in [&first, &second] {
        for file in &files {
            let record = file.receive();
            assert_eq!((&record.mad, record.header.lid.get()), (report, PEER));
        }
        assert_eq!(module.received().mads, [report.clone()]);
    }

    // Another sender may use the same TID.
    rig.inject_as(
        Meta {
            slid: 9,
            ..Meta::from_peer(&first)
        },
        &first,
    );
    assert_eq!(files[0].receive().header.lid.get(), 9);
}

fn an_owner_answers_and_a_listener_cannot() {
    let Some(rig) = rig() else { return };
    let (listener, id) = open_with(&rig, reports(LISTEN));
    let (owner, _) = open_with(&rig, reports(0));
    let report = report(1, 64);
    assert_eq!(rig.answers_to(&report), []);
    assert_eq!(owner.receive().mad, report);
    assert_eq!(listener.receive().mad, report);
    assert_eq!(
        errno(listener.try_send(id.to(PEER, 1), &report.response())),
        EPERM
    );
    rig.assert_quiet(1);
}

fn a_listener_changes_no_other_answer() {
    let Some(rig) = rig() else { return };
    let wanted = Registration::server(class::PERF, &[method::GET, method::TRAP]);
    let (listener, _) = open_with(&rig, wanted.with_flags(LISTEN));
    let trap = Mad::new(class::PERF, method::TRAP);
    assert_eq!(rig.answers_to(&trap), []);
    assert_eq!(
        rig.answers_to(&get(1)),
        [get(1).response().with_status(UNSUPPORTED)]
    );
    assert_eq!(
        [listener.receive().mad, listener.receive().mad],
        [trap, get(1)]
    );
}

fn slow_and_dying_listeners_harm_no_other() {
    let Some(rig) = rig() else { return };
    let slow = kernel_listener(&rig, reports(LISTEN), option::SLOW);
    let _never_reads = open_with(&rig, reports(LISTEN));
    let (reader, _) = open_with(&rig, reports(LISTEN));
    for round in 0..10 {
        let dying = open_with(&rig, reports(LISTEN));
        let tids = round * 20..(round + 1) * 20;
        tids.clone().for_each(|tid| rig.inject(&report(tid, 64)));
        drop(dying);
        for tid in tids {
            assert_eq!(reader.receive().mad.tid(), tid);
            assert_eq!(rig.sent().mad, report(tid, 64).response());
        }
    }
    assert_eq!(slow.received().mads, [report(0, 64)]);
    slow.unregister();
}

fn each_gets_a_whole_rmpp_message() {
    let Some(rig) = rig() else { return };
    let wanted = Registration::server(class::VENDOR, &[method::SEND]).with_rmpp();
    let (file, _) = open_with(&rig, wanted.with_flags(LISTEN));
    let module = kernel_listener(&rig, wanted.with_flags(LISTEN), 0);
    for has_owner in [false, true] {
        let owner = has_owner.then(|| open_with(&rig, wanted).0);
        let message = Mad::new(class::VENDOR, method::SEND)
            .with_tid(has_owner.into())
            .with_rmpp_data(600);
        let segments = message.segments();
        segments.iter().for_each(|segment| rig.inject(segment));
        let acks: Vec<_> = rig.settle(1).iter().map(|ack| ack.mad.segment()).collect();
        assert_eq!(acks, [1, 3]);
        for reader in owner.iter().chain([&file]) {
            assert_eq!(reader.receive().mad.data(), message.data());
        }
        assert_eq!(module.received().mads, segments);
    }
}

fn the_kernel_api_refuses_what_it_does_not_know() {
    let rig = Rig::new();
    let register = |flags| errno(Agent::register(&rig, reports(flags), option::EXTENDED));
    let expected = if rust_core() {
        [0, EINVAL, EINVAL]
    } else {
        [EOPNOTSUPP; 3]
    };
    assert_eq!([LISTEN, LISTEN | OVERRIDE, 1 << 30].map(register), expected);
}

fn filters_divide_a_method() {
    let Some(rig) = rig() else { return };
    let first = open_ext(&rig, get_server().only(&[0x101, 0x102]));
    let second = open_ext(&rig, get_server().only(&[0x103]));
    let listener = open_ext(&rig, get_server().with_flags(LISTEN).only(&[0x103]));
    for taken in [&[0x104, 0x102][..], &[]] {
        assert_eq!(
            errno(second.register_ext(get_server().only(taken))),
            EADDRINUSE
        );
    }
    assert_eq!(errno(second.register(get_server())), EINVAL);

    for (attr, owner) in [(0x101, &first), (0x102, &first), (0x103, &second)] {
        assert_eq!(rig.answers_to(&get(1).with_attr(attr)), []);
        assert_eq!(owner.receive().mad.attr(), attr);
    }
    assert_eq!(listener.receive().mad.attr(), 0x103);
    assert_eq!(
        rig.answers_to(&get(1).with_attr(0x104))[0].status(),
        UNSUPPORTED
    );
}

fn an_override_borrows_attributes_from_the_owner() {
    let Some(rig) = rig() else { return };
    let wanted = get_server().with_flags(OVERRIDE).only(&[0x101]);
    let (early, (owner, _)) = (open_ext(&rig, wanted), open_with(&rig, get_server()));
    assert_eq!(errno(owner.register_ext(wanted)), EADDRINUSE);
    assert_eq!(
        errno(owner.register_ext(get_server().only(&[0x102]))),
        EADDRINUSE
    );
    let goes_to = |attr, file: &Umad| {
        rig.inject(&get(1).with_attr(attr));
        assert_eq!(file.receive().mad.attr(), attr);
    };
    goes_to(0x101, &early);
    goes_to(0x102, &owner);
    drop(early);
    goes_to(0x101, &owner);
    goes_to(0x101, &open_ext(&rig, wanted));
    assert!(owner.try_receive().is_none());
}

cases![
    each_hears_a_report_once_and_the_core_answers,
    an_owner_answers_and_a_listener_cannot,
    a_listener_changes_no_other_answer,
    slow_and_dying_listeners_harm_no_other,
    each_gets_a_whole_rmpp_message,
    the_kernel_api_refuses_what_it_does_not_know,
    filters_divide_a_method,
    an_override_borrows_attributes_from_the_owner,
];
