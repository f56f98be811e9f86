// SPDX-License-Identifier: GPL-2.0

//! Workloads of RMPP messages.

use crate::endpoint::{open, Client};
use crate::meter::{Meter, LIMIT};
use crate::requests::without_wakeup_preemption;
use conformance::loopback::{Meta, Network, Port, Reg};
use conformance::mad::{class, method, Mad};
use conformance::umad::{AgentId, Record, Umad, HEADER_LEN};
use conformance::{wait_until, Registration};
use std::time::Instant;

pub const MIB: usize = 1 << 20;

/// A sender and a receiver of one message, on a cabled pair of their own.
pub struct Transfer {
    pub sender: Client,
    pub receiver: Umad,
    pub ports: [Port; 2],
    message: Mad,
    buffer: Vec<u8>,
}

impl Transfer {
    pub fn new(len: usize, timeout_ms: u32, retries: u32) -> Self {
        let (a, b) = Network::new().cabled_pair();
        let message = Mad::new(class::VENDOR, method::SET).with_rmpp_data(len);
        let header = AgentId(0).to(b.lid(), 1).waiting(timeout_ms, retries);
        let server = Registration::server(class::VENDOR, &[method::SET]).with_rmpp();
        Self {
            sender: Client::new(&a, Registration::client(1).with_rmpp(), header, &message),
            receiver: open(&b, server).0,
            ports: [a, b],
            buffer: vec![1; HEADER_LEN + message.len()],
            message,
        }
    }

    fn receive(&mut self) {
        let len = self.receiver.read(&mut self.buffer).unwrap();
        assert_eq!(len, self.buffer.len());
    }

    fn assert_intact(&self) {
        assert!(Record::parse(&self.buffer).mad.data() == self.message.data());
    }

    fn measure(mut self, meter: &Meter) {
        meter.repeat(|ops| {
            for _ in 0..ops {
                self.sender.send();
                self.receive();
            }
        });
        self.assert_intact();
    }
}

pub fn rmpp(meter: &Meter, _: u32) {
    Transfer::new(MIB, 0, 7).measure(meter);
}

/// Messages of 16 KiB to an agent that has `total` reassemblies, of which the others are stalled.
pub fn reassembly(meter: &Meter, total: u32) {
    let transfer = Transfer::new(16 << 10, 0, 7);
    let port = &transfer.ports[1];
    let first = transfer.message.segments().swap_remove(0);
    for other in 1..total {
        let slid = 0x1000 + other;
        let meta = Meta::from_peer(&first);
        port.inject_as(Meta { slid, ..meta }, &first.clone().with_tid(other.into()));
    }
    wait_until("each is acknowledged", || port.get(Reg::Sent) == total - 1);
    transfer.measure(meter);
}

/// Prints how long 1 MiB takes when each side loses every 20th packet and doubles every 19th.
pub fn loss(meter: &Meter, timeout_ms: u32) {
    for _ in 0..meter.rounds {
        let mut transfer = Transfer::new(MIB, timeout_ms, 7);
        for port in &transfer.ports {
            port.set(Reg::DropEvery, 20_u32);
            port.set(Reg::DoubleEvery, 19_u32);
        }
        let start = Instant::now();
        transfer.sender.send();
        if transfer.receiver.poll(libc::POLLIN, LIMIT) == 0 {
            return println!("{}", f64::INFINITY);
        }
        transfer.receive();
        println!("{}", start.elapsed().as_nanos());
        transfer.assert_intact();
    }
}

/// Prints how many of a round's messages of `kib` KiB are lost, when all are written at once with no retries.
pub fn burst(meter: &Meter, kib: u32) {
    for _ in 0..meter.rounds {
        let mut transfer = Transfer::new((kib as usize) << 10, 60_000, 0);
        without_wakeup_preemption(|| (0..meter.ops).for_each(|_| transfer.sender.send()));
        let mut missing = meter.ops;
        while missing != 0 && transfer.receiver.poll(libc::POLLIN, LIMIT) != 0 {
            transfer.receive();
            transfer.assert_intact();
            missing -= 1;
        }
        println!("{missing}");
    }
}
