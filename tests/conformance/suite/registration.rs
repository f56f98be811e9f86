// SPDX-License-Identifier: GPL-2.0

//! Which registrations are accepted, and which agent gets a request.

use crate::rig::*;
use std::collections::HashSet;
use std::sync::Barrier;
use std::thread;

/// K19, U6.
fn bad_registrations_are_refused() {
    let rig = Rig::new();
    let umad = Umad::open(&rig);
    let server = |class| Registration::server(class, &[method::GET]);
    for wanted in [
        Registration {
            qp: 2,
            ..get_server()
        },
        Registration {
            rmpp: 2,
            ..server(class::SA)
        },
        Registration {
            version: 0x83,
            ..get_server()
        },
        server(0x50),
        server(0x80),
        server(0x82),
        Registration {
            oui: 0,
            ..server(class::VENDOR)
        },
        Registration {
            oui: 0,
            ..server(0x4f)
        },
        get_server().with_rmpp(),
        Registration {
            qp: 0,
            ..get_server()
        },
        Registration {
            qp: 1,
            ..server(class::SM)
        },
        Registration {
            qp: 1,
            ..server(class::DIRECTED)
        },
        Registration {
            flags: Registration::USER_RMPP,
            ..Registration::client(1)
        },
    ] {
        assert_eq!(
            errno(Agent::register(&rig, wanted, 0)),
            EINVAL,
            "{wanted:?}"
        );
        assert_eq!(errno(umad.register(wanted)), EINVAL, "{wanted:?}");
    }
    for (wanted, options) in [
        (Registration::client(1), option::ALWAYS_REQUEST),
        (Registration::client(1), option::NO_SEND_HANDLER),
        (get_server(), option::NO_RECV_HANDLER),
    ] {
        assert_eq!(
            errno(Agent::register(&rig, wanted, options)),
            EINVAL,
            "options {options}"
        );
    }
}

/// K19.
fn registrations_at_the_limits_are_accepted() {
    let rig = Rig::new();
    for (class, version) in [
        (class::PERF, 0),
        (class::PERF, 0x82),
        (0x2f, 1),
        (0x4f, 1),
        (0x81, 1),
    ] {
        let wanted = Registration {
            version,
            ..Registration::server(class, &[0x7f])
        };
        let agent = Agent::new(&rig, wanted);
        let mad = Mad::directed(&[])
            .with_hop_pointer(1)
            .with_class(class)
            .with_version(version);
        let mad = mad.with_method(0x7f).with_oui(conformance::OUI);
        rig.inject(&mad);
        assert_eq!(agent.received().mads, [mad]);
    }
}

/// K19, K20.
fn a_method_has_one_owner() {
    let rig = Rig::new();
    let server = |methods| Registration::server(class::PERF, methods);
    let first = Agent::new(&rig, server(&[method::GET, 100]));
    for methods in [&[method::GET][..], &[method::SET, 100]] {
        assert_eq!(errno(Agent::register(&rig, server(methods), 0)), EINVAL);
    }
    // The refused registration has taken nothing, and empty masks never conflict.
    let _others = [&[method::SET][..], &[], &[]].map(|methods| Agent::new(&rig, server(methods)));

    first.unregister();
    let second = Agent::new(&rig, server(&[method::GET]));
    rig.inject(&get(1));
    assert_eq!(second.received().mads, [get(1)]);
}

/// K20.
fn requests_route_by_class_version_oui_and_method() {
    let rig = Rig::new();
    let keys = [
        (class::SM, 1, 0, method::GET),
        (class::SM, 1, 0, method::TRAP),
        (class::PERF, 1, 0, method::GET),
        (class::PERF, 2, 0, method::GET),
        (class::PERF, 1, 0, 70),
        (class::DEVICE, 1, 0, method::GET),
        (class::VENDOR, 1, 0x010203, method::GET),
        (class::VENDOR, 1, 0x030201, method::GET),
        (class::VENDOR + 1, 1, 0x010203, method::GET),
    ];
    let umad = Umad::open(&rig);
    let ids = keys.map(|(class, version, oui, method)| {
        umad.agent(Registration {
            version,
            oui,
            ..Registration::server(class, &[method])
        })
    });
    for ((class, version, oui, method), id) in keys.into_iter().zip(ids) {
        let mad = Mad::new(class, method).with_version(version).with_oui(oui);
        rig.inject(&mad);
        let record = umad.receive();
        assert_eq!((record.header.id, record.mad), (id.0, mad));
    }
    let stranger = Mad::new(class::VENDOR, method::GET).with_oui(0x777777);
    assert_eq!(
        rig.answers_to(&stranger),
        [stranger.response().with_status(UNSUPPORTED)]
    );
}

/// K20, U15: libibumad passes an OUI for every class.
fn the_oui_counts_only_in_vendor_classes() {
    let rig = Rig::new();
    let agent = Agent::new(
        &rig,
        Registration {
            oui: 0x111111,
            ..get_server()
        },
    );
    assert_eq!(errno(Agent::register(&rig, get_server(), 0)), EINVAL);
    rig.inject(&get(1).with_oui(0x222222));
    assert_eq!(agent.received().mads[0].tid(), 1);
}

/// K20.
fn one_agent_can_take_every_method() {
    let rig = Rig::new();
    let (umad, _) = open_with(
        &rig,
        Registration {
            methods: u128::MAX,
            ..get_server()
        },
    );
    for method in (0..128).filter(|&method| method != method::TRAP_REPRESS) {
        rig.inject(&get(1).with_method(method));
        assert_eq!(umad.receive().mad.method(), method);
    }
}

/// K19.
fn a_class_takes_more_than_eight_ouis() {
    let rig = Rig::new();
    let umad = Umad::open(&rig);
    let vendor = |oui| Registration {
        oui,
        ..Registration::server(class::VENDOR, &[method::GET])
    };
    (1..=8).for_each(|oui| _ = umad.agent(vendor(oui)));
    assert_eq!(
        errno(umad.register(vendor(9))),
        if rust_core() { 0 } else { ENOMEM }
    );
}

/// K22.
fn agent_ids_are_unique_on_the_host_and_not_reused_at_once() {
    let rigs = [Rig::new(), Rig::new()];
    let mut seen = HashSet::new();
    for i in 0..40 {
        let hi_tid = Agent::new(&rigs[i % 2], Registration::client((i / 2 % 2) as u32)).hi_tid;
        assert!(
            (1..1 << 24).contains(&hi_tid) && seen.insert(hi_tid),
            "{hi_tid:#x}"
        );
    }
}

/// K19, K20.
fn racing_registrations_leave_exactly_one_owner() {
    const THREADS: usize = 4;
    let rig = Rig::new();
    let files = [(); THREADS].map(|()| Umad::open(&rig));
    for tid in 0..25 {
        let start = Barrier::new(THREADS);
        let results = thread::scope(|scope| {
            let racers = files.each_ref().map(|umad| {
                scope.spawn(|| {
                    start.wait();
                    umad.register(get_server())
                })
            });
            racers.map(|racer| racer.join().unwrap())
        });
        let owners: Vec<_> = files
            .iter()
            .zip(results)
            .filter_map(|(umad, id)| Some((umad, id.ok()?)))
            .collect();
        let [(umad, id)] = owners[..] else {
            panic!("{} owners", owners.len())
        };
        rig.inject(&get(tid));
        assert_eq!(umad.receive().mad, get(tid));
        umad.unregister(id).unwrap();
    }
}

/// K18, K20: whatever the race, a request is answered at most once, and the port goes on working.
fn agents_come_and_go_while_requests_arrive() {
    let rig = Rig::new();
    thread::scope(|scope| {
        let churn = scope.spawn(|| {
            (0..40).for_each(|_| drop(Agent::register(&rig, get_server(), option::ECHO).unwrap()));
        });
        let mut answered = HashSet::new();
        for round in (0..).take_while(|&round| round == 0 || !churn.is_finished()) {
            (0..8).for_each(|i| rig.inject(&get(round * 8 + i)));
            for packet in rig.settle(1) {
                assert!(
                    answered.insert(packet.mad.tid()),
                    "answered twice: {packet:?}"
                );
            }
        }
    });
    assert_eq!(
        rig.answers_to(&get(0)).pop(),
        Some(get(0).response().with_status(UNSUPPORTED))
    );
}

/// K21, R1.
fn the_helpers_classify_every_class_and_method() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    for value in 0..=u8::MAX {
        let by_class = agent.classify(&Mad::new(value, method::SEND).with_modifier(1));
        let offset = class::data_offset(value) as u32;
        assert_eq!(
            (by_class.data_offset, by_class.is_rmpp == 1),
            (offset, offset > 24)
        );
        assert_eq!(by_class.is_response == 1, value == class::BOARD);
        let by_method = agent.classify(&Mad::new(class::BOARD, value).with_modifier(2));
        assert_eq!(
            by_method.is_response == 1,
            value >= 0x80 || value == method::TRAP_REPRESS
        );
    }
    let sa = |rmpp, flags| Registration {
        rmpp,
        flags,
        ..Registration::server(class::SA, &[])
    };
    let kinds = [sa(0, 0), sa(1, 0), sa(1, Registration::USER_RMPP)];
    assert_eq!(
        kinds.map(|wanted| Agent::new(&rig, wanted).kernel_rmpp),
        [false, true, false]
    );
}

/// D1, K19: the rig checks that the first port's queues were given back.
fn a_device_whose_port_cannot_open_takes_no_agents() {
    let rig = Rig::with_ports(shape::LAST_QP_FAILS, 2, 0);
    for port in [1, 2].map(|number| rig.device.port(number)) {
        assert_eq!(errno(port.qp(0)), libc::ENOENT);
        assert_eq!(
            errno(Agent::register(&port, Registration::client(0), 0)),
            ENODEV
        );
        assert_eq!(
            errno(Umad::open(&port).register(Registration::client(1))),
            ENODEV
        );
    }
}

cases![
    bad_registrations_are_refused,
    registrations_at_the_limits_are_accepted,
    a_method_has_one_owner,
    requests_route_by_class_version_oui_and_method,
    the_oui_counts_only_in_vendor_classes,
    one_agent_can_take_every_method,
    a_class_takes_more_than_eight_ouis,
    agent_ids_are_unique_on_the_host_and_not_reused_at_once,
    racing_registrations_leave_exactly_one_owner,
    agents_come_and_go_while_requests_arrive,
    the_helpers_classify_every_class_and_method,
    a_device_whose_port_cannot_open_takes_no_agents,
];
