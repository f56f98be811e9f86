// SPDX-License-Identifier: GPL-2.0

//! Heavy use. How long it takes is left to the benchmark.

use crate::rig::*;

fn one_file_holds_100_000_requests() {
    // Each C module walks all outstanding requests at each post, which would take minutes.
    let count = if rust_core() && rust_umad() {
        100_000
    } else {
        1000
    };
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, Registration::client(1));
    let header = id.to(PEER, 1).waiting(6 * NEVER_MS, 0);
    umad.send(header, &get(0));
    let first = rig.sent().mad.tid();
    rig.set(Reg::Capture, false);

    let mut record = header.record(&get(0));
    for tid in 1..count {
        record[umad::HEADER_LEN + 12..][..4].copy_from_slice(&u32::to_be_bytes(tid));
        umad.write(&record).unwrap();
    }
    wait_until("all are sent", || rig.get(Reg::Sent) == count);
    for tid in (0..count).step_by(997).chain([count - 1]) {
        let response = get(first + u64::from(tid)).response();
        rig.inject(&response);
        assert_eq!(umad.receive().mad, response);
    }
    assert!(umad.try_receive().is_none());
}

/// R3, R5, R8. Acknowledgements are lost and doubled too.
fn a_mebibyte_survives_loss_both_ways_with_and_without_a_timeout() {
    // The C core waits two seconds for each loss, and stalls if the timeout is shorter.
    let (len, timeouts): (_, &[_]) = if rust_core() {
        (1 << 20, &[100, 0])
    } else {
        (25 * SEGMENT, &[0])
    };
    for &timeout_ms in timeouts {
        let [a, b] = Rig::pair(0, 0);
        for port in [&a, &b] {
            port.set(Reg::DropEvery, 20_u32);
            port.set(Reg::DoubleEvery, 19_u32);
        }
        let (client, id) = open_with(&a, Registration::client(1).with_rmpp());
        let server = Registration::server(class::SA, &[method::SET]).with_rmpp();
        let (server, _) = open_with(&b, server);
        let message = Mad::new(class::SA, method::SET).with_rmpp_data(len);
        // The retries outlast any stall of the host.
        client.send(id.to(b.lid(), 1).waiting(timeout_ms, 300), &message);
        assert!(server.receive().mad.data() == message.data());
    }
}

cases![
    one_file_holds_100_000_requests,
    a_mebibyte_survives_loss_both_ways_with_and_without_a_timeout,
];
