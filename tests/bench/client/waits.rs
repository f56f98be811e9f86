// SPDX-License-Identifier: GPL-2.0

//! How long a bystander waits beside something that is slow, dead or greedy.

use crate::endpoint::{open, serve, serve_after, Client, NOWHERE, RECORD_LEN};
use crate::meter::{Meter, LIMIT};
use conformance::kagent::Agent;
use conformance::loopback::{Network, Port, Reg};
use conformance::mad::{class, method, Mad};
use conformance::process::Process;
use conformance::umad::AgentId;
use conformance::{wait_until, Registration};
use std::iter::once;
use std::thread::sleep;
use std::time::{Duration, Instant};

const PORT_COUNTERS: u16 = 0x12;
const CM_REQ: u16 = 0x10;
/// `process_mad`'s result for a request that it has answered.
const REPLY: u32 = 3;
const MS: Duration = Duration::from_millis(1);

/// Makes a port's firmware take so long over each Get of its counters, and gives that Get.
fn slow_counters(port: &Port, ms: u32) -> Mad {
    port.set(Reg::ForcedAttr, PORT_COUNTERS);
    port.set(Reg::ForcedResult, REPLY);
    port.set(Reg::ForcedDelay, ms);
    Mad::new(class::PERF, method::GET).with_attr(PORT_COUNTERS)
}

/// Prints each round's mean time for one vendor Get from `a` to `b`. `prepare` runs before each.
fn round_trips(meter: &Meter, a: &Port, b: &Port, mut prepare: impl FnMut()) {
    let mut client = Client::getting(a, b.lid(), class::VENDOR);
    let mut trip = |number: u32| {
        // The pauses vary, so that the trips do not fall in step with the obstacle.
        sleep(MS + MS * (number * 7 % 20) / 10);
        prepare();
        let start = Instant::now();
        client.send();
        client.receive_within(LIMIT).then(|| start.elapsed())
    };
    let mut round = |ops| {
        let (mut total, mut count) = (Duration::ZERO, 0);
        while count < ops && total < LIMIT {
            total += trip(count)?;
            count += 1;
        }
        Some(total / count)
    };
    // The first round warms the caches.
    let sizes = once(1).chain((0..meter.rounds).map(|_| meter.ops));
    match sizes.map(&mut round).collect::<Option<Vec<_>>>() {
        Some(means) => (means.iter().skip(1)).for_each(|mean| println!("{}", mean.as_nanos())),
        None => println!("{}", f64::INFINITY),
    }
}

/// The server's port also has `polls` Gets of its counters in flight, each 2 ms in firmware.
pub fn beside_firmware(meter: &Meter, polls: u32) {
    let (a, b) = Network::new().cabled_pair();
    let _server = serve(&b, class::VENDOR);
    let _poller = (polls != 0).then(|| {
        let mut poller = Client::asking(&a, b.lid(), &slow_counters(&b, 2));
        let poller = Process::looping(|| poller.exchange(u32::MAX, polls));
        wait_until("the polls run", || a.get(Reg::Received) > polls);
        poller
    });
    round_trips(meter, &a, &b, || ());
}

/// The server's port also has a kernel agent that is asleep in its handler, for `ms` each time.
pub fn beside_handler(meter: &Meter, ms: u32) {
    let (a, b) = Network::new().cabled_pair();
    let _server = serve(&b, class::VENDOR);
    let sleeper = Agent::new(&b, Registration::server(class::BOARD, &[method::SEND]));
    sleeper.pause(MS * ms);
    round_trips(meter, &a, &b, || {
        if !sleeper.is_in_handler() {
            b.inject(&Mad::new(class::BOARD, method::SEND));
            wait_until("the handler sleeps", || sleeper.is_in_handler());
        }
    });
}

/// Prints when a timeout of 100 ms is read, on a port whose firmware has begun to hang for `ms`.
pub fn timeout(meter: &Meter, ms: u32) {
    for _ in 0..meter.rounds {
        let (a, _b) = Network::new().cabled_pair();
        let mut client = Client::getting(&a, NOWHERE, class::VENDOR);
        client.set_timeout(100);
        a.inject(&slow_counters(&a, ms));
        sleep(MS);
        let start = Instant::now();
        client.send();
        assert_eq!(client.umad.receive().header.status, libc::ETIMEDOUT as u32);
        println!("{}", start.elapsed().as_nanos());
    }
}

/// Prints how long a CM request takes to reach a live node, after so many to a dead one.
pub fn behind_dead_node(meter: &Meter, ahead: u32) {
    for _ in 0..meter.rounds {
        let (a, b) = Network::new().cabled_pair();
        let cm = Registration::server(class::CM, &[method::SEND]);
        let request = Mad::new(class::CM, method::SEND).with_attr(CM_REQ);
        let (live, _) = open(&b, cm);
        let mut client = Client::new(&a, cm, AgentId(0).to(NOWHERE, 1).waiting(500, 0), &request);
        (0..ahead).for_each(|_| client.send());
        client.aim(b.lid());
        let start = Instant::now();
        client.send();
        live.read(&mut [0; RECORD_LEN]).unwrap();
        println!("{}", start.elapsed().as_nanos());
    }
}

/// The server takes 5 ms over each request, and another peer sends it `flood` in that time.
pub fn flooded_server(meter: &Meter, flood: u32) {
    let (a, b) = Network::new().cabled_pair();
    let _server = serve_after(&b, class::VENDOR, || sleep(5 * MS));
    let _flooder = (flood != 0).then(|| {
        let mut requests = (0..).map(|tid| Mad::new(class::VENDOR, method::GET).with_tid(tid));
        let flooder = Process::looping(|| {
            for request in requests.by_ref().take(flood as usize) {
                b.inject(&request);
            }
            sleep(5 * MS);
        });
        wait_until("a backlog has built up", || b.get(Reg::Received) > 3000);
        flooder
    });
    round_trips(meter, &a, &b, || ());
}
