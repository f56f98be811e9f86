// SPDX-License-Identifier: GPL-2.0

//! What things cost in memory, judged by how far the guest's free pages fall.

use crate::endpoint::{open, Client, NOWHERE};
use crate::meter::Meter;
use crate::transfers::{Transfer, MIB};
use conformance::loopback::{Network, Reg};
use conformance::mad::{class, method};
use conformance::{wait_until, Registration};
use std::{fs, thread, time::Duration};

/// Free memory with the CPUs' own lists of pages, once delayed frees are done.
fn free_bytes() -> f64 {
    thread::sleep(Duration::from_secs(1));
    let zones = fs::read_to_string("/proc/zoneinfo").unwrap();
    let pages = zones.lines().filter_map(|line| {
        let line = line.trim_start();
        let number = line
            .strip_prefix("pages free")
            .or(line.strip_prefix("count:"));
        number.map(|number| number.trim().parse::<f64>().unwrap())
    });
    pages.sum::<f64>() * 4096.0
}

/// Prints the bytes for each of the things that `add` makes. What a round made stays during the next.
fn measure(meter: &Meter, mut add: impl FnMut()) {
    for _ in 0..meter.rounds {
        let before = free_bytes();
        (0..meter.ops).for_each(|_| add());
        println!("{}", (before - free_bytes()) / f64::from(meter.ops));
    }
}

/// An adapter with one port and no open file.
pub fn port(meter: &Meter, _: u32) {
    let network = Network::new();
    measure(meter, || drop(network.add(0, 1, 0)));
}

/// The same, after requests to so many silent peers have filled its log and its table of peers.
pub fn used_port(meter: &Meter, peers: u32) {
    let network = Network::new();
    measure(meter, || {
        let port = network.add(0, 1, 0).port(1);
        for class in [class::SM, class::PERF] {
            let mut client = Client::getting(&port, NOWHERE, class);
            client.set_timeout(1);
            for lid in NOWHERE - peers as u16..NOWHERE {
                client.aim(lid);
                client.send();
                assert_ne!(client.umad.receive().header.status, 0);
            }
        }
    });
}

/// A received MAD that nobody reads.
pub fn queued(meter: &Meter, _: u32) {
    let (a, b) = Network::new().cabled_pair();
    let (server, _) = open(&b, Registration::server(class::VENDOR, &[method::GET]));
    let mut client = Client::getting(&a, b.lid(), class::VENDOR);
    client.set_timeout(0);
    measure(meter, || {
        client.send();
        thread::sleep(Duration::from_micros(50));
    });
    assert_eq!(b.get(Reg::NoBuffer), 0);
    for _ in 0..meter.rounds * meter.ops {
        assert!(server.receive_within(Duration::ZERO).is_some(), "dropped");
    }
}

/// A received message of 1 MiB that nobody reads.
pub fn message(meter: &Meter, _: u32) {
    let mut transfer = Transfer::new(MIB, 0, 7);
    let segments = MIB.div_ceil(216) as u32;
    measure(meter, || {
        let port = &transfer.ports[1];
        let end = port.get(Reg::Received) + segments;
        transfer.sender.send();
        wait_until("the message has come", || port.get(Reg::Received) >= end);
    });
    for _ in 0..meter.rounds * meter.ops {
        assert!(transfer.receiver.receive().mad.data().len() == MIB);
    }
}
