// SPDX-License-Identifier: GPL-2.0

//! What the tests with many packets share.

use crate::rig::*;

/// A port that records nothing, so that it can take any number of packets.
pub fn unrecorded(flags: u32) -> Rig {
    let rig = Rig::shaped(flags);
    rig.set(Reg::Capture, false);
    rig
}

/// Waits until the MAD layer has dealt with all that QP1 has received, and has filled its queue again.
pub fn drain(port: &Port) {
    wait_until("the receive queue is full", || {
        port.qp(1).unwrap().receives == RECV_DEPTH
    });
}

/// One of our core's counters.
pub fn counter(port: &Port, name: &str) -> u64 {
    text(port.sysfs().join("mad").join(name)).parse().unwrap()
}

/// Asserts that a new agent on the port is served.
#[track_caller]
pub fn assert_serves(port: &Port) {
    let (umad, _) = open_with(port, Registration::server(class::BOARD, &[method::GET]));
    let request = Mad::new(class::BOARD, method::GET);
    port.inject(&request);
    assert_eq!(umad.receive().mad, request);
}
