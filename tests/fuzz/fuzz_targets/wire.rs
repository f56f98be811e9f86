// SPDX-License-Identifier: GPL-2.0

//! Everything that reads a packet. The input is a byte that describes the port, and then packets.

#![no_main]

use mad_proto::{
    redirect::Redirect,
    rmpp::{self, Control},
    smi::{self, Inbound},
    trap,
    wire::{self, class, method, Mad, Qp, MAD_SIZE},
};
use mad_sim::{claim, Node, Packet, Post};
use zerocopy::{FromZeros, IntoBytes};

fn route(mad: &Mad, port: &smi::Node) {
    let _ = smi::outbound(&mut mad.clone(), port, 1);
    if let Ok(Inbound::Forward(exit)) = smi::inbound(&mut mad.clone(), port, 1) {
        assert!(port.is_switch && u32::from(exit) <= port.last_port);
    }
}

fn parse(mad: &Mad) {
    if let Some(redirect) = Redirect::parse(mad) {
        assert!(redirect.qp != 0 && redirect.sl < 16);
    }
    if trap::is_local(&mad.header, 0) {
        assert!(trap::route(&mad.header, 1, 0).is_err());
    }
    let mut reply = mad.header;
    if wire::refuse(&mut reply).is_some() {
        assert!(wire::refuse(&mut reply).is_none());
    }
    if let rmpp::RmppPacket::BadData(code) | rmpp::RmppPacket::BadControl(code) = mad.rmpp.parse() {
        // An ABORT must never earn another.
        let abort = Control::Abort(code).answer(mad);
        assert_eq!(abort.rmpp.parse(), rmpp::RmppPacket::End(code));
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((shape, packets)) = input.split_first() else {
        return;
    };
    let port = smi::Node {
        is_switch: shape & 1 != 0,
        has_sma: shape & 2 != 0,
        is_opa: shape & 4 != 0,
        last_port: 8,
    };
    // A server, half-way through an RMPP request and an RMPP response.
    let mut node = Node::new(1);
    let agent = node.agent(Some(claim(class::SA, &[method::GET])));
    for method in [method::GET, method::GET_RESPONSE] {
        let post = Post::new(2, agent.request(class::SA, method, 0)).waiting(100, 1);
        node.post(
            agent,
            post.carrying(vec![0; 1000]).with_policy(true, true, 0),
        );
    }
    // Short packets are mostly headers, which is where the fuzzer should spend its time.
    for bytes in packets.chunks(if shape & 8 != 0 { MAD_SIZE } else { 36 }) {
        let mut mad = Mad::new_zeroed();
        mad.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        route(&mad, &port);
        parse(&mad);
        if wire::validate(&mad.header, bytes.len(), Qp::Gsi, port.is_opa).is_ok() {
            node.receive(&Packet::new(2, 1, mad));
            node.settle();
        }
    }
    node.run_until(60_000);
    node.assert_finished();
});
