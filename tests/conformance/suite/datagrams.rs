// SPDX-License-Identifier: GPL-2.0

//! Writes that expect no response.

use crate::rig::*;

/// D13, U7. Many ports, and more MADs than the send queue holds.
fn responses_to_many_ports_keep_their_order_and_addresses() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, get_server());
    let to = |number: u16| Header {
        sl: (number % 3) as u8,
        ..id.to(0x100 + number / 2 % 50, 1)
    };
    for is_stalled in [false, true, false] {
        let stall = is_stalled.then(|| rig.stall());
        for number in 0..200 {
            umad.send(to(number), &get(number.into()).response());
        }
        drop(stall);
        for number in 0..200 {
            let (sent, to) = (rig.sent(), to(number));
            assert_eq!(sent.mad, get(number.into()).response());
            assert_eq!(
                (sent.meta.dlid, sent.meta.sl),
                (to.lid.get().into(), to.sl.into())
            );
        }
        rig.await_completions(1);
    }
    rig.assert_counted("tx", 600);
}

/// D14, U7.
fn a_response_survives_the_failure_of_the_one_before() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, get_server());
    let respond = |tid| umad.try_send(id.to(PEER, 1), &get(tid).response());
    rig.set(Reg::FailPost, 1_u32);
    assert_eq!(errno(respond(1)), EIO);
    rig.set(Reg::FailSend, 1_u32);
    assert_eq!([2, 3].map(|tid| errno(respond(tid))), [0, 0]);
    assert_eq!(rig.sent().mad.tid(), 3);
    rig.assert_counted("send_errors", 2);
}

/// U8.
fn a_twin_of_a_pending_request_is_refused_without_a_timeout_too() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, Registration::client(1));
    umad.send(id.to(PEER, 1).waiting(NEVER_MS, 0), &get(1));
    assert_eq!(errno(umad.try_send(id.to(PEER, 1), &get(1))), EINVAL);
}

/// U8.
fn a_send_that_expects_nothing_is_pending_until_it_completes() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, get_server());
    let _stall = rig.stall();
    let errors = [(); 2].map(|()| errno(umad.try_send(id.to(PEER, 1), &get(1).response())));
    assert_eq!(errors, [0, EINVAL]);
}

/// U13. Removal checks that every address handle has been destroyed.
fn the_device_can_be_removed_with_responses_in_its_queue() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, get_server());
    for lid in 1..20 {
        umad.send(id.to(0x100 + lid, 1), &get(1).response());
    }
    rig.remove();
    assert_eq!(
        errno(umad.try_send(id.to(PEER, 1), &get(2).response())),
        EIO
    );
}

cases![
    responses_to_many_ports_keep_their_order_and_addresses,
    a_response_survives_the_failure_of_the_one_before,
    a_twin_of_a_pending_request_is_refused_without_a_timeout_too,
    a_send_that_expects_nothing_is_pending_until_it_completes,
    the_device_can_be_removed_with_responses_in_its_queue,
];
