// SPDX-License-Identifier: GPL-2.0

//! What the tests of the extensions share, and the rules of their API.

pub use crate::rig::*;
pub use conformance::extensions::*;
pub use libc::{E2BIG, EADDRINUSE, ENOTTY, EOPNOTSUPP, EPERM};

pub const CAP_NET_ADMIN: u32 = 1 << 12;
pub const CAP_NET_RAW: u32 = 1 << 13;

/// A port whose stack has the extensions. Any other stack must refuse to register `probe`.
#[track_caller]
pub fn rig_for(shape: u32, probe: RequestExt) -> Option<Rig> {
    let rig = Rig::shaped(shape);
    if rust_core() && rust_umad() {
        return Some(rig);
    }
    let refusal = if rust_umad() { EOPNOTSUPP } else { ENOTTY };
    assert_eq!(errno(Umad::open(&rig).register_ext(probe)), refusal);
    None
}

/// Opens a port with one agent.
#[track_caller]
pub fn open_ext(port: &Port, request: RequestExt) -> Umad {
    let umad = Umad::open(port);
    umad.register_ext(request).unwrap();
    umad
}

/// An agent for the SA's Reports.
pub fn reports(flags: u32) -> Registration {
    Registration {
        version: 2,
        flags,
        ..Registration::server(class::SA, &[method::REPORT])
    }
}

/// A Report of a generic trap.
pub fn report(tid: u64, trap: u16) -> Mad {
    Mad::new(class::SA, method::REPORT)
        .with_version(2)
        .with_attr(attr::NOTICE)
        .with_tid(tid)
        .with_bytes(56, &[0x84])
        .with_bytes(60, &trap.to_be_bytes())
}

/// Runs `action` on a thread that has only these capabilities.
pub fn with_capabilities<T: Send>(mask: u32, action: impl FnOnce() -> T + Send) -> T {
    let limited = || {
        let (header, sets) = ([0x2008_0522_u32, 0], [mask, mask, 0, 0, 0, 0]);
        // SAFETY: The arrays have the layouts of version 3 of `capset`.
        let result = unsafe { libc::syscall(libc::SYS_capset, &header, &sets) };
        assert_eq!(result, 0);
        action()
    };
    std::thread::scope(|scope| scope.spawn(limited).join().unwrap())
}

fn features_tell_what_is_loaded() {
    let rig = Rig::new();
    let umad = Umad::open(&rig);
    match (rust_umad(), rust_core()) {
        (false, _) => assert_eq!(errno(umad.features()), ENOTTY),
        (true, false) => assert_eq!(umad.features().unwrap(), 0x60),
        (true, true) => assert_eq!(umad.features().unwrap() & 0x7f, 0x7f),
    }
    let expected = match (rust_umad(), rust_core()) {
        (false, _) => EINVAL,
        (true, false) => EOPNOTSUPP,
        (true, true) => 0,
    };
    assert_eq!(errno(umad.register(reports(LISTEN))), expected);
}

fn a_bad_request_gets_its_errno_and_changes_nothing() {
    let good = get_server().only(&[attr::SM_INFO]);
    let Some(rig) = rig_for(0, good) else { return };
    let umad = Umad::open(&rig);
    for (request, expected) in [
        (
            RequestExt {
                flags: 1 << 20,
                ..good
            },
            EINVAL,
        ),
        (
            RequestExt {
                flags: 1 << 24,
                ..good
            },
            EINVAL,
        ),
        (
            RequestExt {
                flags: LISTEN | OVERRIDE,
                ..good
            },
            EINVAL,
        ),
        (
            RequestExt {
                flags: OVERRIDE,
                num_attrs: 0,
                ..good
            },
            EINVAL,
        ),
        (RequestExt { class: 0, ..good }, EINVAL),
        (RequestExt { qpn: 2, ..good }, EINVAL),
        (
            RequestExt {
                reserved: 1,
                ..good
            },
            EINVAL,
        ),
        (
            RequestExt {
                filter_reserved: 1,
                ..good
            },
            EINVAL,
        ),
        (RequestExt { size: 36, ..good }, EINVAL),
        (
            RequestExt {
                size: u32::MAX,
                ..good
            },
            E2BIG,
        ),
        (
            RequestExt {
                num_attrs: 17,
                ..good
            },
            E2BIG,
        ),
        (
            RequestExt {
                num_traps: u32::MAX,
                ..good
            },
            E2BIG,
        ),
    ] {
        assert_eq!(errno(umad.register_ext(request)), expected, "{request:?}");
    }
    assert_eq!(rig.answers_to(&get(1))[0].status(), UNSUPPORTED);
    assert_eq!(umad.register_ext(good).unwrap(), AgentId(0));
}

fn a_request_may_be_shorter_or_longer_than_the_kernels() {
    let whole = get_server().with_flags(LISTEN).only(&[attr::NOTICE]);
    let Some(rig) = rig_for(0, whole) else { return };
    let umad = Umad::open(&rig);
    let longer = RequestExt {
        size: whole.size + 4,
        ..whole
    };
    assert_eq!(errno(umad.register_with_tail(longer, 1)), E2BIG);
    umad.register_with_tail(longer, 0).unwrap();
    // This one ends before its filter.
    let id = umad.register_ext(RequestExt { size: 40, ..whole }).unwrap();
    rig.inject(&get(1));
    assert_eq!(umad.receive().header.id, id.0);
}

fn the_traffic_of_others_needs_a_capability() {
    let Some(rig) = rig_for(0, reports(LISTEN).only(&[])) else {
        return;
    };
    let listener = |class, method| {
        Registration::server(class, &[method])
            .with_flags(LISTEN)
            .only(&[])
    };
    let overrider = get_server().with_flags(OVERRIDE).only(&[attr::NOTICE]);
    // With no capability, with CAP_NET_RAW, and with CAP_NET_ADMIN.
    for (request, expected) in [
        (listener(class::SA, method::REPORT), [0, 0, 0]),
        (listener(class::PERF, method::TRAP), [0, 0, 0]),
        (listener(class::SA, method::GET), [EPERM, 0, 0]),
        (listener(class::SM, method::TRAP), [EPERM, 0, 0]),
        (listener(class::DIRECTED, method::GET), [EPERM, 0, 0]),
        (listener(class::CM, method::SEND), [EPERM, 0, 0]),
        (overrider, [EPERM, EPERM, 0]),
    ] {
        let errors = [0, CAP_NET_RAW, CAP_NET_ADMIN].map(|mask| {
            let umad = Umad::open(&rig);
            with_capabilities(mask, || errno(umad.register_ext(request)))
        });
        assert_eq!(errors, expected, "{request:?}");
    }
}

cases![
    features_tell_what_is_loaded,
    a_bad_request_gets_its_errno_and_changes_nothing,
    a_request_may_be_shorter_or_longer_than_the_kernels,
    the_traffic_of_others_needs_a_capability,
];
