// SPDX-License-Identifier: GPL-2.0

//! Registration through umad, and the two lengths of its header.

use crate::rig::*;
use conformance::umad::{Request2, HEADER_LEN, OLD_HEADER_LEN};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

/// The length of the header on a file whose agent receives [`get`].
fn header_len(rig: &Rig, umad: &Umad) -> usize {
    rig.inject(&get(1));
    umad.poll(libc::POLLIN, PATIENCE);
    umad.read(&mut [0; 512]).unwrap() - MAD_LEN
}

/// U4.
fn the_first_registration_fixes_the_header_length() {
    let rig = Rig::new();
    let open = || Umad::open_plain(&rig, libc::O_NONBLOCK);
    {
        let umad = open();
        let id = umad.register_old(Registration::client(1)).unwrap();
        umad.unregister(id).unwrap();
        assert_eq!(errno(umad.enable_pkey()), EINVAL);
        umad.agent(get_server());
        assert_eq!(header_len(&rig, &umad), OLD_HEADER_LEN);
    }
    {
        let umad = open();
        umad.agent(get_server());
        assert_eq!(errno(umad.enable_pkey()), EINVAL);
        assert_eq!(header_len(&rig, &umad), HEADER_LEN);
    }
    let umad = open();
    assert_eq!(errno(umad.register_old(Registration::client(2))), EINVAL);
    (0..2).for_each(|_| umad.enable_pkey().unwrap());
    umad.register_old(get_server()).unwrap();
    assert_eq!(header_len(&rig, &umad), HEADER_LEN);
}

/// U4, U7, U9.
fn the_short_header_works_both_ways() {
    let rig = Rig::new();
    let umad = Umad::open_plain(&rig, 0);
    let id = umad.register_old(Registration::client(1)).unwrap();
    let mut record = id
        .to(PEER, 1)
        .waiting(NEVER_MS, 0)
        .record(&get(1).with_data(232));
    record.drain(OLD_HEADER_LEN..HEADER_LEN);
    assert_eq!(umad.write(&record).unwrap(), record.len());
    let sent = rig.sent();
    assert_eq!(
        (sent.meta.pkey_index, sent.mad.data()),
        (0, get(1).with_data(232).data())
    );

    rig.inject(&sent.mad.response());
    assert_eq!(umad.read(&mut record).unwrap(), record.len());
    assert_eq!(Record::parse(&record).header.length as usize, record.len());
    assert_eq!(record[OLD_HEADER_LEN..], sent.mad.response()[..]);
}

/// U5.
fn both_ioctls_pass_on_methods_and_oui() {
    let rig = Rig::new();
    for register in [Umad::register_old, Umad::register] {
        let umad = Umad::open(&rig);
        let methods = [1, 33, 70, 127];
        register(
            &umad,
            Registration::server(class::VENDOR, &methods).with_rmpp(),
        )
        .unwrap();
        for method in methods {
            let single = Mad::new(class::VENDOR, method)
                .with_rmpp_data(5)
                .segments()
                .remove(0);
            assert_eq!(rig.answers_to(&single), [single.ack(1, 1)]);
            assert_eq!(umad.receive().mad.method(), method);
        }
    }
}

/// U5, U6.
fn a_file_has_32_agents_and_uses_the_lowest_free_id() {
    let rig = Rig::new();
    let umad = Umad::open(&rig);
    let client = Registration::client(1);
    (0..32).for_each(|id| assert_eq!(umad.agent(client), AgentId(id)));
    assert_eq!(
        [umad.register(client), umad.register_old(client)].map(errno),
        [ENOMEM; 2]
    );
    [9, 4]
        .into_iter()
        .for_each(|id| umad.unregister(AgentId(id)).unwrap());
    for unused in [4, 32, u32::MAX] {
        assert_eq!(errno(umad.unregister(AgentId(unused))), EINVAL);
    }
    assert_eq!(umad.register_old(client).unwrap(), AgentId(4));
    assert_eq!(umad.agent(client), AgentId(9));
}

/// U6, U15.
fn unknown_flags_and_wide_ouis_are_refused_but_padding_is_ignored() {
    let rig = Rig::new();
    let umad = Umad::open(&rig);
    let mut request = Request2 {
        flags: 2,
        ..get_server().into()
    };
    assert_eq!(
        (errno(umad.register_raw(&mut request)), request.flags),
        (EINVAL, 1)
    );
    assert_eq!(
        errno(umad.register(Registration {
            oui: 1 << 24,
            ..get_server()
        })),
        EINVAL
    );

    let mut request = Request2 {
        id: 99,
        reserved: 0xffff,
        padding: [0xff; 3],
        ..get_server().into()
    };
    assert_eq!(umad.register_raw(&mut request).unwrap(), AgentId(0));
    umad.agent(Registration {
        oui: 1 << 24,
        version: 0xff,
        methods: 2,
        ..Registration::client(1)
    });
}

/// U5, U6.
fn bad_commands_and_addresses_are_refused() {
    let rig = Rig::new();
    let umad = Umad::open(&rig);
    let call = |cmd: u32, address: usize| {
        // SAFETY: No address that is passed can be written to.
        match unsafe { libc::ioctl(umad.0.as_raw_fd(), cmd.into(), address) } {
            0 => 0,
            _ => errno::<()>(Err(std::io::Error::last_os_error())),
        }
    };
    for cmd in [0x1b00, 0x1b05, 0xc01c_1c01, 0xc020_1b01] {
        assert_eq!(call(cmd, 0), libc::ENOTTY, "{cmd:#x}");
    }
    for cmd in [
        umad::REGISTER_AGENT,
        umad::UNREGISTER_AGENT,
        umad::REGISTER_AGENT2,
    ] {
        assert_eq!(call(cmd, 0), EFAULT, "{cmd:#x}");
    }
    // A valid request for a client on QP0, but the id cannot be written back.
    static READ_ONLY: [u64; 6] = [0, 0, 0, 0, 0, 1];
    for cmd in [umad::REGISTER_AGENT, umad::REGISTER_AGENT2] {
        assert_eq!(call(cmd, READ_ONLY.as_ptr() as usize), EFAULT, "{cmd:#x}");
    }
    assert_eq!(
        umad.agent(get_server()),
        AgentId(0),
        "a failed call left an agent behind"
    );
}

/// U5, U11, K18.
fn unregistering_ends_requests_silently_and_keeps_unread_records() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, get_server());
    umad.send(id.to(PEER, 1).waiting(NEVER_MS, 0), &get(1));
    let response = rig.sent().mad.response();
    rig.answers_to(&get(2));
    umad.unregister(id).unwrap();
    assert_eq!(umad.agent(get_server()), id);
    assert_eq!(rig.answers_to(&response), []);
    assert_eq!(umad.receive().mad, get(2));
    assert!(umad.try_receive().is_none());
}

/// U5.
fn a_32_bit_program_can_register_receive_and_send() {
    const PROGRAM: &str = "/tmp/umad-echo32";
    std::fs::write(PROGRAM, include_bytes!(concat!(env!("OUT_DIR"), "/echo32"))).unwrap();
    std::fs::set_permissions(PROGRAM, PermissionsExt::from_mode(0o755)).unwrap();

    let rig = Rig::new();
    let mut child = Command::new(PROGRAM)
        .arg(umad::node(&rig, "umad"))
        .spawn()
        .unwrap();
    wait_until("it has registered", || {
        assert!(child.try_wait().unwrap().is_none(), "it has ended");
        rig.answers_to(&get(0).with_method(method::SET))
            .iter()
            .all(|mad| mad.status() == 0)
    });
    for method in [33, 70, 127] {
        rig.inject(&get(1).with_method(method));
        while rig.sent().mad != get(1).with_method(method).response() {}
    }
    assert!(child.wait().unwrap().success());
}

cases![
    the_first_registration_fixes_the_header_length,
    the_short_header_works_both_ways,
    both_ioctls_pass_on_methods_and_oui,
    a_file_has_32_agents_and_uses_the_lowest_free_id,
    unknown_flags_and_wide_ouis_are_refused_but_padding_is_ignored,
    bad_commands_and_addresses_are_refused,
    unregistering_ends_requests_silently_and_keeps_unread_records,
    a_32_bit_program_can_register_receive_and_send,
];
