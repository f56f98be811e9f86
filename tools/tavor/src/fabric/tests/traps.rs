// SPDX-License-Identifier: GPL-2.0

use super::*;
use crate::fabric::{trap::REPEAT, Trap};

/// The source LID, QP and trap number of all that arrives in the next repeat interval, and the last MAD.
fn next_traps(fabric: &mut Fabric) -> (Vec<(u16, u32, u16)>, Mad) {
    fabric.advance(fabric.now() + REPEAT);
    let packets = fabric.packets();
    let last = packets
        .last()
        .map_or([0; 256], |(_, packet)| packet.payload.array(0));
    let summary = |(_, packet): &(usize, Packet)| {
        (
            packet.slid,
            packet.dest_qp,
            packet.payload.be16(at::DATA + 4),
        )
    };
    (packets.iter().map(summary).collect(), last)
}

fn repress(mut trap: Mad) -> Mad {
    trap[at::METHOD] = method::TRAP_REPRESS;
    trap
}

#[test]
fn both_ends_of_a_pulled_cable_trap_until_repressed() {
    let mut fabric = subnet();
    fabric
        .set_plugged(fabric.id(end(SWITCH_A, 7)), false)
        .unwrap();
    assert_eq!(
        fabric.local(end(SWITCH_B, 0), get(sma::SWITCH_INFO, 0))[at::DATA + 11],
        4
    );
    let (traps, _) = next_traps(&mut fabric);
    let (repeats, trap) = next_traps(&mut fabric);
    assert_eq!(
        (traps, repeats),
        (vec![(SWITCH_A, 0, 128)], vec![(SWITCH_A, 0, 128)])
    );

    assert_eq!(fabric.ask(SWITCH_A, repress(trap)), None);
    assert_eq!(next_traps(&mut fabric).0, []);
    // The far switch's trap gets through once it has a new route.
    fabric.local(end(SWITCH_B, 0), set(sma::LINEAR_TABLE, 0, [8; 64]));
    assert_eq!(next_traps(&mut fabric).0, [(SWITCH_B, 0, 128)]);
}

#[test]
fn a_tavor_hands_a_capability_change_to_its_driver() {
    let (mut fabric, port) = (subnet(), end(TAVOR_1, 1));
    fabric.set_capabilities(port, 0x4a);
    let (traps, trap) = next_traps(&mut fabric);
    assert_eq!(traps, [(0, 0, 144)]);
    assert_eq!(
        (trap.be16(at::DATA + 12), trap.be32(at::DATA + 16)),
        (TAVOR_1, 0x4a)
    );

    let mut stranger = repress(trap);
    stranger[at::TID] ^= 1;
    fabric.local(port, stranger);
    assert_eq!(next_traps(&mut fabric).1, trap);
    fabric.local(port, repress(trap));
    assert_eq!(next_traps(&mut fabric).0, []);
    let counts = fabric.trap_counts(port);
    assert_eq!(
        (
            counts.raised,
            counts.deliveries,
            counts.repressed,
            counts.pending
        ),
        (1, 2, 1, 0)
    );
}

#[test]
fn a_port_without_an_sm_reports_nothing() {
    let mut fabric = powered();
    fabric.set_capabilities(fabric.tavor(0), 0x4a);
    assert_eq!(next_traps(&mut fabric).0, []);
}

#[test]
fn a_raised_trap_takes_its_classes_qp_and_a_reset_ends_it() {
    let (mut fabric, port) = (powered(), end(TAVOR_0, 1));
    for (class, repeat) in [(0x81, false), (0x04, true)] {
        fabric.raise(
            port,
            Trap {
                class,
                number: 129,
                repeat,
            },
        );
    }
    assert_eq!(
        next_traps(&mut fabric).0,
        [(0, 0, 129), (0, 1, 129), (0, 1, 129)]
    );
    fabric.reset(port);
    assert_eq!(next_traps(&mut fabric).0, []);
}
