// SPDX-License-Identifier: GPL-2.0

use super::*;
use crate::fabric::{counters::PORT_COUNTERS, port::State};
use std::time::Duration;

fn counters(fabric: &mut Fabric, port: u8, clear: Option<u16>) -> Mad {
    let mut mad = request(class::PERFORMANCE, PORT_COUNTERS, 0, clear.map(|_| [0; 64]));
    mad[at::DATA + 1] = port;
    mad.put16(at::DATA + 2, clear.unwrap_or(0));
    fabric.ask(SWITCH_A, mad).unwrap()
}

#[test]
fn a_port_becomes_active_only_by_way_of_armed() {
    let (mut fabric, port) = (powered(), end(TAVOR_1, 1));
    fabric.packets();
    assert_eq!(fabric.edit_port(port, |info| info[32] = 4), 0x1c);
    assert_eq!(fabric.edit_port(port, |info| info[32] = 3), 0);
    assert!(fabric.next_event().is_none());
    assert_eq!(fabric.edit_port(port, |info| info[32] = 4), 0);
    assert!(matches!(
        fabric.next_event(),
        Some((1, _, Event::PortChange(crate::fabric::PortChange::Active)))
    ));
}

#[test]
fn a_disabled_port_holds_its_link_down() {
    let mut fabric = subnet();
    for (physical, state) in [(3, State::Down), (2, State::Init)] {
        fabric.edit_port(end(SWITCH_A, 2), |info| info[33] = physical << 4);
        assert_eq!(fabric.port(end(NODE_1, 1)).state, state);
    }
}

#[test]
fn tables_keep_what_is_set() {
    let mut fabric = subnet();
    for (attribute, modifier, other) in [
        (sma::PKEY_TABLE, 0x2_0000, 0x3_0000),
        (sma::SL_TO_VL_TABLE, 0x0102, 0x0201),
        (sma::VL_ARBITRATION_TABLE, 0x1_0002, 0x3_0002),
        (sma::LINEAR_TABLE, 767, 766),
        (sma::MULTICAST_TABLE, 31, 30),
        (sma::MELLANOX_PORT_INFO, 1, 2),
    ] {
        fabric
            .ask(SWITCH_B, set(attribute, modifier, [3; 64]))
            .unwrap();
        let mut read = |modifier| {
            fabric
                .ask(SWITCH_B, get(attribute, modifier))
                .unwrap()
                .array::<64>(at::DATA)
        };
        assert_eq!(read(modifier), [3; 64]);
        assert_ne!(read(other), [3; 64]);
    }
}

#[test]
fn bad_requests_get_their_status() {
    let mut fabric = subnet();
    let mut wrong_version = get(sma::NODE_INFO, 0);
    wrong_version[at::CLASS_VERSION] = 2;
    for (lid, mad, expected) in [
        (NODE_1, wrong_version, 0x04),
        (NODE_1, get(sma::SWITCH_INFO, 0), 0x0c),
        (NODE_1, set(sma::NODE_INFO, 0, [0; 64]), 0x0c),
        (NODE_1, request(0x06, 0x10, 0, None), 0x0c),
        (SWITCH_A, get(sma::PORT_INFO, 9), 0x1c),
        (SWITCH_A, get(sma::LINEAR_TABLE, 768), 0x1c),
    ] {
        assert_eq!(status(&fabric.ask(lid, mad).unwrap()), expected);
    }
}

#[test]
fn m_key_protection_has_levels_and_a_lease() {
    let (mut fabric, port) = (subnet(), end(NODE_1, 1));
    let protect = |fabric: &mut Fabric, level: u8| {
        fabric.edit_port(port, |info| {
            info.put64(0, 0x5ec2e7);
            info.put16(26, 10);
            info[34] = level << 6;
        })
    };
    let key_read = |fabric: &mut Fabric, key| {
        let mut smp = get(sma::PORT_INFO, 0);
        smp.put64(at::M_KEY, key);
        fabric.ask(NODE_1, smp).map(|reply| reply.be64(at::DATA))
    };
    for (level, seen) in [(0, Some(0x5ec2e7)), (1, Some(0)), (2, None)] {
        protect(&mut fabric, level);
        assert_eq!(key_read(&mut fabric, 0x5ec2e7), Some(0x5ec2e7));
        assert_eq!(key_read(&mut fabric, 1), seen);
        assert_eq!(fabric.ask(NODE_1, set(sma::PORT_INFO, 0, [0; 64])), None);
    }
    assert_eq!(fabric.port(port).info(0).be16(44), 4);
    assert_eq!(fabric.trap_counts(port).pending, 1);
    fabric.advance(Duration::from_secs(10));
    assert_eq!(key_read(&mut fabric, 1), Some(0x5ec2e7));
}

#[test]
fn qp1_checks_both_keys() {
    let mut fabric = subnet();
    let good = Packet::management(
        1,
        TAVOR_0,
        NODE_1,
        &request(class::PERFORMANCE, mad::CLASS_PORT_INFO, 0, None),
    );
    for (pkey, qkey, replies) in [
        (0x7fff, good.qkey, 1),
        (0x8001, good.qkey, 0),
        (0xffff, 1, 0),
    ] {
        fabric.send(
            fabric.tavor(0),
            Packet {
                pkey,
                qkey,
                ..good.clone()
            },
        );
        assert_eq!(fabric.packets().len(), replies);
    }
    assert_eq!(fabric.port(end(NODE_1, 1)).info(0)[46..50], [0, 1, 0, 1]);
}

#[test]
fn counters_count_sum_and_clear() {
    let mut fabric = subnet();
    for lid in [NODE_1, NODE_1, NODE_4] {
        fabric.ask(lid, get(sma::NODE_INFO, 0)).unwrap();
    }
    // LinkDowned, PortXmitData and PortXmitPkts.
    let read = |mad: Mad| {
        (
            mad[at::DATA + 7],
            mad.be32(at::DATA + 24),
            mad.be32(at::DATA + 32),
        )
    };
    assert_eq!(read(counters(&mut fabric, 2, None)), (0, 2 * 72, 2));
    for plugged in [false, true].repeat(300) {
        fabric
            .set_plugged(fabric.id(end(NODE_1, 1)), plugged)
            .unwrap();
    }
    assert_eq!(read(counters(&mut fabric, 2, Some(1 << 12))), (255, 0, 2));
    assert!(read(counters(&mut fabric, 255, None)).2 > 6);
    assert_eq!(read(counters(&mut fabric, 255, Some(0xffff))), (0, 0, 0));
}
