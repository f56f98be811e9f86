// SPDX-License-Identifier: GPL-2.0

//! Which packets wait for the firmware.

use crate::{CLIENT, SERVER};
use mad_proto::{
    receive::{Entrance, Screened},
    smi,
    wire::{attribute, class, method, Qp, MAD_SIZE},
};
use mad_sim::{mad, Packet};

const NODE_INFO: u16 = 0x0011;

fn waits(is_ethernet: bool, class: u8, method: u8, attribute: u16) -> bool {
    let entrance = Entrance {
        qp: Qp::of(class),
        node: smi::Node {
            is_switch: false,
            last_port: 1,
            has_sma: true,
            is_opa: false,
        },
        raises_local_traps: true,
        is_ethernet,
    };
    let mut packet = Packet::new(CLIENT, SERVER, mad(class, method, 1));
    packet.mad.header.attribute.set(attribute);
    let screened = entrance.screen(&mut packet.mad, MAD_SIZE, &packet.source, 1);
    screened.unwrap() == Screened::ForFirmware
}

#[test]
fn only_the_requests_of_the_firmwares_classes_wait() {
    let classes = (1..0x50).filter(|&class| class != class::CM);
    let waiting = |method| {
        let classes = classes.clone();
        Vec::from_iter(classes.filter(|&class| waits(false, class, method, NODE_INFO)))
    };
    assert_eq!(waiting(method::GET), [0x01, 0x04, 0x09, 0x0a, 0x21]);
    assert_eq!(waiting(method::TRAP_REPRESS), waiting(method::GET));
    assert_eq!(waiting(method::GET_RESPONSE), []);
}

#[test]
fn sm_info_does_not_wait_but_its_number_in_another_class_does() {
    assert!(!waits(false, class::SM, method::GET, attribute::SM_INFO));
    assert!(waits(false, 0x04, method::GET, attribute::SM_INFO));
}

#[test]
fn on_ethernet_a_performance_response_waits_too() {
    assert!(waits(true, class::PERFORMANCE, method::GET_RESPONSE, 0x12));
    assert!(!waits(true, class::CM, method::SEND, 0x10));
}
