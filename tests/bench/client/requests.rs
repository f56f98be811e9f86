// SPDX-License-Identifier: GPL-2.0

//! Workloads of single MADs.

use crate::endpoint::{serve, serve_batches, Client, LONG_MS, NOWHERE, RECORD_LEN};
use crate::meter::Meter;
use conformance::kagent::{option, Agent};
use conformance::loopback::{Network, Port, Reg};
use conformance::mad::{attr, class, method, Mad, PERMISSIVE};
use conformance::process::Process;
use conformance::umad::{node, open_node, Umad};
use conformance::{wait_until, Registration};
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::{cell::RefCell, collections::VecDeque, fs, fs::File, time::Instant};

/// A flood's outstanding requests: twice the send queue, and half the receive queue.
const FLOOD_WINDOW: u32 = 256;

/// A record there and back through two pipes, which shows what any two processes cost.
pub fn pipe(meter: &Meter, _: u32) {
    let [[mut requests, mut ask], [mut responses, mut answer]] = [(); 2].map(|()| {
        let mut ends = [0; 2];
        // SAFETY: `ends` has room for two descriptors.
        assert_eq!(unsafe { libc::pipe(ends.as_mut_ptr()) }, 0);
        // SAFETY: The descriptors are new, so nothing else owns them.
        ends.map(|end| unsafe { File::from_raw_fd(end) })
    });
    let mut record = [0; RECORD_LEN];
    let _server = Process::looping(move || {
        requests.read_exact(&mut record).unwrap();
        answer.write_all(&record).unwrap();
    });
    meter.repeat(|ops| {
        for _ in 0..ops {
            ask.write_all(&record).unwrap();
            responses.read_exact(&mut record).unwrap();
        }
    });
}

/// Waits until `count` requests have left a new port, and checks that none reached its peer.
fn await_outstanding(from: &Port, peer: &Port, count: u32) {
    wait_until("the requests are sent", || from.get(Reg::Sent) == count);
    assert_eq!(peer.get(Reg::Received), 0);
}

/// One request at a time, by an agent with `others` outstanding.
pub fn request(meter: &Meter, others: u32) {
    let (a, b) = Network::new().cabled_pair();
    let _server = serve(&b, class::VENDOR);
    let mut client = Client::getting(&a, NOWHERE, class::VENDOR);
    (0..others).for_each(|_| client.send());
    await_outstanding(&a, &b, others);
    client.aim(b.lid());
    meter.repeat(|ops| client.exchange(ops, 1));
}

fn directed_client(port: &Port) -> Client {
    let get = Mad::directed(&[1]).with_attr(attr::NODE_INFO);
    Client::asking(port, PERMISSIVE, &get)
}

/// One directed-route Get at a time, which the peer's SMA answers.
pub fn directed(meter: &Meter, _: u32) {
    let (a, _b) = Network::new().cabled_pair();
    let mut client = directed_client(&a);
    meter.repeat(|ops| client.exchange(ops, 1));
}

/// Keeps a woken task from taking the CPU, without which one CPU never fills a window or a queue.
pub fn without_wakeup_preemption(work: impl FnOnce()) {
    let set = |feature| fs::write("/sys/kernel/debug/sched/features", feature).unwrap();
    set("NO_WAKEUP_PREEMPTION");
    work();
    set("WAKEUP_PREEMPTION");
}

pub fn window(meter: &Meter, window: u32) {
    let (a, b) = Network::new().cabled_pair();
    let _server = serve(&b, class::VENDOR);
    let mut client = Client::getting(&a, b.lid(), class::VENDOR);
    without_wakeup_preemption(|| meter.repeat(|ops| client.exchange(ops, window)));
}

pub fn batch(meter: &Meter, window: u32) {
    let (a, b) = Network::new().cabled_pair();
    let _server = serve_batches(&b, window);
    let mut client = Client::getting(&a, b.lid(), class::VENDOR);
    without_wakeup_preemption(|| meter.repeat(|ops| client.exchange_batches(ops, window)));
}

/// Posts a round's requests on an empty file, with timeouts scattered over 5 to 10 minutes.
pub fn post(meter: &Meter, _: u32) {
    let (a, _b) = Network::new().cabled_pair();
    let mut random = 1_u32;
    meter.repeat_with(
        || Client::getting(&a, NOWHERE, class::VENDOR),
        |client, ops| {
            for _ in 0..ops {
                random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                client.set_timeout(LONG_MS - (random >> 8) % (LONG_MS / 2));
                client.send();
            }
        },
    );
}

/// A kernel agent with `others` outstanding posts a request, then cancels it.
pub fn cancel(meter: &Meter, others: u32) {
    let (a, b) = Network::new().cabled_pair();
    let agent = Agent::register(&a, Registration::client(1), option::CHURNING).unwrap();
    agent.churn(others, false, NOWHERE, class::VENDOR);
    await_outstanding(&a, &b, others);
    meter.repeat(|ops| agent.churn(ops, true, NOWHERE, class::VENDOR));
}

/// Closes files that each have an agent and four requests pending. A round starts with `total` of them.
pub fn close(meter: &Meter, total: u32) {
    let limit = libc::rlimit {
        rlim_cur: 2 * u64::from(total),
        rlim_max: 2 * u64::from(total),
    };
    // SAFETY: The call only reads `limit`.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
    let (a, b) = Network::new().cabled_pair();
    let (node, get) = (node(&a, "umad"), Mad::new(class::VENDOR, method::GET));
    let (files, mut sent) = (RefCell::new(VecDeque::new()), 0);
    let fill = || {
        while files.borrow().len() < total as usize {
            let umad = Umad(open_node(&node, 0).unwrap());
            let header = umad.agent(Registration::client(1)).to(NOWHERE, 1);
            for tid in 0..4 {
                umad.send(header.waiting(LONG_MS, 0), &get.clone().with_tid(tid));
                sent += 1;
            }
            files.borrow_mut().push_back(umad);
        }
        await_outstanding(&a, &b, sent);
    };
    meter.repeat_with(fill, |(), ops| {
        drop(files.borrow_mut().drain(..ops as usize))
    });
}

/// Prints each round's median time for one request, with or without a QP1 flood on other files.
fn latency(meter: &Meter, a: &Port, b: &Port, mut client: Client, flooded: bool) {
    let _flood = flooded.then(|| {
        let server = serve(b, class::VENDOR + 1);
        let mut flooder = Client::getting(a, b.lid(), class::VENDOR + 1);
        let flooder = Process::looping(|| flooder.exchange(u32::MAX, FLOOD_WINDOW));
        wait_until("the flood runs", || a.get(Reg::Received) > FLOOD_WINDOW);
        (flooder, server)
    });
    for _ in 0..meter.rounds {
        let mut times: Vec<_> = (0..meter.ops)
            .map(|_| {
                let start = Instant::now();
                client.exchange(1, 1);
                start.elapsed()
            })
            .collect();
        times.sort();
        println!("{}", times[times.len() / 2].as_nanos());
    }
}

pub fn smp_latency(meter: &Meter, flooded: u32) {
    let (a, b) = Network::new().cabled_pair();
    latency(meter, &a, &b, directed_client(&a), flooded != 0);
}

pub fn request_latency(meter: &Meter, flooded: u32) {
    let (a, b) = Network::new().cabled_pair();
    let _server = serve(&b, class::VENDOR);
    let client = Client::getting(&a, b.lid(), class::VENDOR);
    latency(meter, &a, &b, client, flooded != 0);
}
