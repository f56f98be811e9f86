// SPDX-License-Identifier: GPL-2.0

//! Who sees the keys in a request.

use crate::extended::*;

const SERVICE_RECORD: u16 = 0x31;

/// Opens a listener without `CAP_NET_ADMIN`, one with it, and an owner with no capability.
fn readers(rig: &Rig, wanted: Registration) -> [Umad; 3] {
    [(CAP_NET_RAW, LISTEN), (CAP_NET_ADMIN, LISTEN), (0, 0)].map(|(capabilities, flags)| {
        with_capabilities(capabilities, || open_with(rig, wanted.with_flags(flags)).0)
    })
}

fn v17_only_an_administrators_listener_sees_keys() {
    let rig = Rig::new();
    let trap_256 = report(1, 256);
    let set = |class, attr| Mad::new(class, method::SET).with_attr(attr);
    for (plain, at) in [
        (set(class::SM, attr::SM_INFO), 24),
        (set(class::SM, attr::SM_INFO), 72),
        (set(class::SA, 0x11), 36),
        (set(class::SA, SERVICE_RECORD), 56 + 32),
        (set(class::SA, SERVICE_RECORD), 56 + 40),
        (trap_256, 80),
        (set(class::BOARD, 0x20), 24),
        (set(0x21, 0x12), 64),
        (set(0x0a, 0x11), 24),
        (set(0x0b, 0x11), 24),
        (set(0x0c, 0x11), 24),
    ] {
        let plain = plain.with_bytes(200, b"no key");
        let wanted = Registration {
            version: plain.version(),
            ..Registration::server(plain.class(), &[plain.method()])
        };
        let (files, keyed) = (
            readers(&rig, wanted),
            plain.clone().with_bytes(at, b"a secret"),
        );
        rig.inject(&keyed);
        assert_eq!(
            files.map(|file| file.receive().mad),
            [plain, keyed.clone(), keyed]
        );
    }
}

fn v17_f50_service_keys_are_masked_in_every_segment() {
    const RECORD: usize = 176;
    let rig = Rig::new();
    let [hidden, shown, owner] = readers(
        &rig,
        Registration::server(class::SA, &[method::SET]).with_rmpp(),
    );
    let table = (Mad::new(class::SA, method::SET).with_attr(SERVICE_RECORD))
        .with_rmpp_data(60 * RECORD)
        .with_bytes(36, b"a secret")
        .with_bytes(44, &[0, (RECORD / 8) as u8]);
    table
        .segments()
        .iter()
        .for_each(|segment| rig.inject(segment));
    let mut masked = table.data().to_vec();
    masked
        .chunks_mut(RECORD)
        .for_each(|record| record[32..48].fill(0));
    let copy = hidden.receive().mad;
    assert_eq!((&copy[36..44], copy.data()), (&[0; 8][..], &masked[..]));
    for file in [shown, owner] {
        assert_eq!(file.receive().mad.data(), table.data());
    }
}

cases![
    v17_only_an_administrators_listener_sees_keys,
    v17_f50_service_keys_are_masked_in_every_segment,
];
