// SPDX-License-Identifier: GPL-2.0

//! The kernel log's lines. Each has the words of the C modules' line, and ours also say where.

use crate::rig::*;

/// Asserts one new line with C's `words`, which on our module has `ours` too.
#[track_caller]
fn assert_line(log: &mut KernelLog, words: &str, is_ours: bool, ours: &[&str]) {
    log.assert_one(&[&[words][..], if is_ours { ours } else { &[] }].concat());
}

/// K19, F26.
fn f26_a_method_that_is_taken_is_logged_with_both_programs() {
    let (rig, mut log) = (Rig::new(), KernelLog::start());
    let _owner = Agent::new(&rig, get_server());
    let umad = Umad::open(&rig);
    let wanted = Registration::server(class::PERF, &[method::GET, method::SET]);
    assert_eq!(errno(umad.register(wanted)), EINVAL);
    let refused = match rust_umad() {
        true => format!("conformance (pid {}) is refused", std::process::id()),
        false => "module ib_umad is refused".into(),
    };
    let place = format!("{}: port 1 QP1", rig.device.name());
    let ours = [
        &place,
        "class 0x04",
        "module ib_mad_kagent has it",
        &refused,
    ];
    assert_line(&mut log, "Method 1 already in use", rust_core(), &ours);

    (1..100).for_each(|_| assert_eq!(errno(umad.register(wanted)), EINVAL));
    rig.assert_counted("refused_agents", 100);
    assert_eq!(log.lines_with("already in use").len() < 50, rust_core());
}

/// F27.
fn f27_a_qp_that_cannot_be_created_is_named() {
    let mut log = KernelLog::start();
    let _rig = Rig::with_ports(shape::LAST_QP_FAILS, 2, 0);
    let lines = log.lines_with("Couldn't");
    let has = |words: &str| lines.iter().any(|line| line.contains(words));
    assert!(
        has("Couldn't create ib_mad QP1") && has("Couldn't open port 2"),
        "{lines:?}"
    );
    assert_eq!(
        has("port 2 QP1: Couldn't create ib_mad QP1: ENOMEM"),
        rust_core()
    );
}

/// F27.
fn f27_errors_with_packets_have_the_c_cores_words() {
    let (rig, mut log) = (Rig::new(), KernelLog::start());
    let mut expect = |words, ours: &[&str]| assert_line(&mut log, words, rust_core(), ours);
    rig.answers_to(&get(1).with_base_version(9));
    expect(
        "MAD received with unsupported base version 9",
        &["port 1 QP1"],
    );

    let sender = Agent::register(&rig, Registration::client(1), option::NO_RECV_HANDLER).unwrap();
    rig.answers_to(&get(sender.tid(1)).response());
    expect("No receive handler for client", &["port 1 QP1"]);

    let agent = Agent::new(&rig, Registration::client(0));
    assert_eq!(
        errno(agent.try_send(&Mad::directed(&[2]), Post::ONE_WAY)),
        EINVAL
    );
    expect("Invalid directed route", &["port 1 QP0", "ib_mad_kagent"]);

    rig.set(Reg::FailPost, 1_u32);
    rig.answers_to(&get(1));
    expect("ib_post_send_mad error", &["port 1 QP1", "EIO"]);

    let stray = Some(grh(PEER_GID, OTHER_GID));
    rig.inject_routed(Meta::from_peer(&get(1)), stray, &get(1));
    rig.assert_quiet(1);
    expect("ib_create_ah_from_wc error", &["port 1 QP1"]);

    let stall = rig.stall();
    (0..=SEND_DEPTH).for_each(|_| _ = sender.send(&get(1), Post::ONE_WAY));
    rig.set(Reg::FailPost, 1_u32);
    drop(stall);
    (0..=SEND_DEPTH).for_each(|_| _ = sender.completed());
    expect("ib_post_send failed", &["port 1 QP1", "EIO"]);
}

/// U6, F27.
fn f27_refused_registrations_have_the_c_umads_words() {
    let (rig, mut log) = (Rig::new(), KernelLog::start());
    let place = format!("{}: port 1", rig.device.name());
    let mut expect = |words| assert_line(&mut log, words, rust_umad(), &[&place]);
    let (umad, client) = (Umad::open(&rig), Registration::client(1));
    assert_eq!(errno(umad.register(Registration::client(2))), EINVAL);
    expect("invalid QPN 2");
    assert_eq!(
        errno(umad.register(Registration { flags: 2, ..client })),
        EINVAL
    );
    expect("invalid registration flags");
    let wide = Registration {
        oui: 1 << 24,
        ..Registration::server(class::VENDOR, &[method::GET])
    };
    assert_eq!(errno(umad.register(wide)), EINVAL);
    expect("oui invalid");
    (0..32).for_each(|_| _ = umad.agent(client));
    assert_eq!(errno(umad.register(client)), ENOMEM);
    expect("Max Agents (32) reached");
    Umad::open_plain(&rig, 0).register_old(client).unwrap();
    expect("did not enable P_Key index support");
}

cases![
    f26_a_method_that_is_taken_is_logged_with_both_programs,
    f27_a_qp_that_cannot_be_created_is_named,
    f27_errors_with_packets_have_the_c_cores_words,
    f27_refused_registrations_have_the_c_umads_words,
];
