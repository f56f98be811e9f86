// SPDX-License-Identifier: GPL-2.0

//! The attributes that the diagnostics ask for, against offsets written out by hand.

use super::*;

/// Asks switch A for a performance attribute of its port 5, which has no cable. A Set's data starts with `clear`.
fn counters(fabric: &mut Fabric, attribute: u16, clear: Option<&[u8]>) -> [u8; 192] {
    let mut mad = request(class::PERFORMANCE, attribute, 0, clear.map(|_| [0; 64]));
    mad.put(at::DATA, clear.unwrap_or_default());
    mad[at::DATA + 1] = 5;
    let reply = fabric.ask(SWITCH_A, mad).unwrap();
    assert_eq!(status(&reply), 0);
    reply.array(at::DATA)
}

#[test]
fn a_counter_fills_its_own_bits_and_has_its_own_select_bit() {
    // The name, the attribute, the bytes of the counter when it is full, and its select bit as a byte and a value.
    for (name, attribute, at, full, select) in [
        ("SymbolErrorCounter", 0x12, 4, &[0xff; 2][..], (3, 0x01)),
        ("PortRcvConstraintErrors", 0x12, 17, &[0xff], (2, 0x01)),
        ("LocalLinkIntegrityErrors", 0x12, 19, &[0xf0], (2, 0x02)),
        ("ExcessiveBufferOverrunErrors", 0x12, 19, &[0x0f], (2, 0x04)),
        ("QP1Dropped", 0x12, 20, &[0xff; 2], (18, 0x02)),
        ("PortXmitWait", 0x12, 40, &[0xff; 4], (18, 0x01)),
        ("PortMulticastRcvPkts", 0x1d, 64, &[0xff; 8], (3, 0x80)),
        ("PortLoopingErrors", 0x15, 14, &[0xff; 2], (3, 0x20)),
        (
            "PortVLXmitFlowCtlUpdateErrors5",
            0x1b,
            5,
            &[0x30],
            (3, 0x20),
        ),
        (
            "FECUncorrectableBlockCtrLane11",
            0x1f,
            136,
            &[0xff; 4],
            (11, 0x20),
        ),
        ("RcvDataSL15", 0x37, 64, &[0xff; 4], (2, 0x80)),
    ] {
        let mut fabric = subnet();
        fabric.say(&format!("counter set switch-a 5 {name} {}", u64::MAX));
        let mut expected = [0; 192];
        expected[1] = 5;
        expected.put(at, full);
        assert_eq!(counters(&mut fabric, attribute, None), expected, "{name}");
        let (mut others, mut own) = ([0xff; 19], [0; 19]);
        (others[select.0], own[select.0]) = (!select.1, select.1);
        for (clear, left) in [(others, full[0]), (own, 0)] {
            let data = counters(&mut fabric, attribute, Some(&clear));
            assert_eq!(data[at], left, "{name}");
        }
    }
}

#[test]
fn traffic_is_counted_by_sl_and_by_lane() {
    let mut fabric = subnet();
    fabric.ask(NODE_1, get(sma::NODE_INFO, 0)).unwrap();
    let mut read = |attribute, at: usize| {
        let mad = request(class::PERFORMANCE, attribute, 0, None);
        let packet = Packet::management(1, TAVOR_0, NODE_1, &mad);
        fabric.send(fabric.tavor(0), Packet { sl: 3, ..packet });
        fabric.packets()[0].1.payload.be32(at::DATA + at)
    };
    // Each request is 72 words, and counts itself.
    assert_eq!(read(0x37, 4 + 4 * 3), 72);
    assert_eq!(read(0x36, 4 + 4 * 3), 72);
    assert_eq!((read(0x1a, 4), read(0x1a, 4 + 4 * 15)), (3 * 72, 72));
}

/// A request of the congestion control class with a key. With data it is a Set.
fn congestion(attribute: u16, block: u32, key: u64, data: Option<&[u8]>) -> Mad {
    let mut mad = request(class::CONGESTION, attribute, block, data.map(|_| [0; 64]));
    mad[at::CLASS_VERSION] = 2;
    mad.put64(24, key);
    mad.put(at::DATA, data.unwrap_or_default());
    mad
}

#[test]
fn congestion_settings_follow_their_control_map() {
    let mut fabric = subnet();
    let mut setting = [7; 20];
    setting.put(0, &[0, 1, 0, 0b10]);
    fabric.ask(NODE_1, congestion(0x16, 0, 0, Some(&setting)));
    let stored = fabric.ask(NODE_1, congestion(0x16, 0, 0, None)).unwrap();
    setting[4..12].fill(0);
    assert_eq!(stored.array(at::DATA), setting);

    fabric.ask(NODE_1, congestion(0x17, 1, 0, Some(&[0, 100, 0, 0, 9, 9])));
    let first = fabric.ask(NODE_1, congestion(0x17, 0, 0, None)).unwrap();
    assert_eq!(first.array(at::DATA), [0, 100, 0, 0, 0, 0]);
    for (lid, mad, expected) in [
        (SWITCH_A, congestion(0x16, 0, 0, None), 0x0c),
        (NODE_1, congestion(0x17, 2, 0, None), 0x1c),
        (NODE_1, congestion(0x17, 0, 0, Some(&[0, 128])), 0x1c),
        (NODE_1, request(class::CONGESTION, 0x11, 0, None), 0x04),
    ] {
        assert_eq!(status(&fabric.ask(lid, mad).unwrap()), expected);
    }
}

#[test]
fn a_congestion_key_guards_sets_and_then_gets() {
    let mut fabric = subnet();
    let mut ask = |key, protect: Option<u8>| {
        let info = protect.map(|protect| [0, 0, 0, 0, 0, 0, 0, 9, protect]);
        let mad = congestion(0x12, 0, key, info.as_ref().map(|info| &info[..]));
        (fabric.ask(SWITCH_A, mad)).map(|reply| reply.be16(at::DATA + 12))
    };
    assert_eq!((ask(0, Some(0)), ask(1, Some(0))), (Some(0), None));
    assert_eq!(ask(1, None), Some(1));
    assert_eq!((ask(9, Some(0x80)), ask(1, None)), (Some(0), None));
}

#[test]
fn config_space_keeps_masked_writes_and_shows_transmit_waits() {
    let mut fabric = subnet();
    fabric.say("counter set switch-a 4 PortXmitWait 77");
    let mut access = |set: bool, records: u32, record: [u32; 3]| {
        let mut mad = request(class::MELLANOX, 0x50, records << 16, set.then_some([0; 64]));
        (0..3).for_each(|word| mad.put32(32 + 4 * word, record[word]));
        let reply = fabric.ask(SWITCH_A, mad).unwrap();
        (status(&reply), reply.be32(36))
    };
    access(true, 1, [0x10, 0x1234, !0]);
    access(true, 1, [0x10, 0xffff, 0xf0]);
    assert_eq!(access(false, 1, [0x10, 0, !0]), (0, 0x12f4));
    assert_eq!(access(false, 1, [0x10_113c, 0, 0]), (0, 77));
    assert_eq!(access(false, 19, [0; 3]).0, 0x1c);
}
