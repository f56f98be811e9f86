// SPDX-License-Identifier: GPL-2.0

//! A switch: one MAD port, and directed routes that pass through it.
//!
//! The C core makes the address handle of a reply for the external port, which ib_core refuses.
//! So it answers and forwards nothing that comes from a cable.

use crate::rig::*;

fn switch() -> Rig {
    Rig::with_ports(shape::SWITCH, 4, 0)
}

/// Receives `mad` on an external port, and returns what leaves, with the port that it takes.
fn pass(rig: &Rig, arrival: u32, mad: &Mad) -> Vec<(u32, Mad)> {
    let slid = PERMISSIVE.into();
    rig.inject_as(
        Meta {
            port_num: arrival,
            slid,
            ..Meta::from_peer(mad)
        },
        mad,
    );
    rig.settle(0)
        .into_iter()
        .map(|packet| (packet.meta.port_num, packet.mad))
        .collect()
}

fn on_our_core<T>(packet: T) -> Vec<T> {
    Vec::from_iter(rust_core().then_some(packet))
}

/// D17, U1.
fn a_switch_has_only_port_zero() {
    let rig = switch();
    assert!(umad::node_name(&rig, "issm").is_some());
    assert_eq!(umad::node_name(&rig.device.port(1), "umad"), None);
    let (umad, id) = open_with(&rig, Registration::client(0));
    umad.send(
        id.to(PERMISSIVE, 0),
        &Mad::directed(&[]).with_attr(attr::NODE_INFO),
    );
    assert_eq!(
        umad.receive().mad[66..68],
        [2, 4],
        "node type and port count"
    );
}

/// D17, S2.
fn a_request_for_the_switch_records_its_arrival_port() {
    let rig = switch();
    let agent = Agent::new(&rig, Registration::server(class::DIRECTED, &[method::GET]));
    let mad = Mad::directed(&[1]).with_hop_pointer(1);
    assert_eq!(pass(&rig, 3, &mad), []);
    assert_eq!(
        agent.received().mads,
        [mad.with_hop_pointer(2).with_bytes(193, &[3])]
    );
    assert_eq!(rig.processed()[0].meta.port_num, 0);
}

/// D9, D17.
fn a_reply_leaves_by_the_arrival_port() {
    let rig = switch();
    let mad = Mad::directed(&[1]).with_hop_pointer(1);
    let refusal = mad
        .response()
        .with_status(RETURNING | UNSUPPORTED)
        .with_bytes(193, &[3]);
    assert_eq!(pass(&rig, 3, &mad), on_our_core((3, refusal)));
}

/// S1, S2, S6.
fn a_request_is_forwarded_along_its_initial_path() {
    let [ib, opa] = [switch(), Rig::with_ports(shape::SWITCH | shape::OPA, 4, 0)];
    for (rig, mad, at) in [
        (ib, Mad::directed(&[1, 4, 7]), 193),
        (opa, Mad::opa_directed(&[1, 4, 7]), 105),
    ] {
        let forwarded = mad.clone().with_hop_pointer(2).with_bytes(at, &[3]);
        assert_eq!(
            pass(&rig, 3, &mad.with_hop_pointer(1)),
            on_our_core((4, forwarded))
        );
        assert!(rig.processed().is_empty());
    }
}

/// S1, S3.
fn a_response_is_forwarded_along_its_return_path() {
    let rig = switch();
    let mad = Mad::directed(&[1, 4]).response().with_bytes(193, &[3, 1]);
    let forwarded = mad.clone().with_hop_pointer(1);
    assert_eq!(
        pass(&rig, 4, &mad.with_hop_pointer(2)),
        on_our_core((3, forwarded))
    );
}

/// S2, S3.
fn a_route_through_a_missing_port_ends_there() {
    let rig = switch();
    let outbound = Mad::directed(&[1, 5]).with_hop_pointer(1);
    let returning = Mad::directed(&[1, 4])
        .response()
        .with_bytes(193, &[5, 1])
        .with_hop_pointer(2);
    for mad in [outbound, returning] {
        assert_eq!(pass(&rig, 4, &mad), []);
    }
    assert!(rig.processed().is_empty());
    rig.assert_counted("drop_bad_route", 2);
}

/// S1, S2, S3, D17.
fn two_adapters_reach_each_other_through_a_switch() {
    let network = Network::new();
    let [a, b] = [(); 2].map(|()| Rig::on(&network, 0, 1, 0));
    let between = Rig::on(&network, shape::SWITCH, 4, 0);
    a.connect(&between.device.port(2));
    b.connect(&between.device.port(4));
    let (umad, id) = open_with(&a, Registration::client(0));
    let timeout_ms = if rust_core() { NEVER_MS } else { 200 };
    umad.send(
        id.to(PERMISSIVE, 0).waiting(timeout_ms, 0),
        &Mad::directed(&[1, 4]).with_attr(attr::PORT_INFO),
    );

    let Record { header, mad } = umad.receive();
    if rust_core() {
        assert_eq!(
            (&mad[80..82], &mad.return_path()[..3]),
            (&b.lid().to_be_bytes()[..], &[0, 2, 1][..])
        );
    } else {
        assert_eq!(header.status, libc::ETIMEDOUT as u32);
    }
}

cases![
    a_switch_has_only_port_zero,
    a_request_for_the_switch_records_its_arrival_port,
    a_reply_leaves_by_the_arrival_port,
    a_request_is_forwarded_along_its_initial_path,
    a_response_is_forwarded_along_its_return_path,
    a_route_through_a_missing_port_ends_there,
    two_adapters_reach_each_other_through_a_switch,
];
