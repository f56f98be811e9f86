// SPDX-License-Identifier: GPL-2.0

//! 1 MiB over a wire that loses every 20th packet and doubles every 19th.

use crate::{ack, client, query, server};
use mad_proto::{engine::Outcome, rmpp::kind, Millis};
use mad_sim::{exchange, pattern, Node, Packet};
use std::collections::BTreeMap;
use zerocopy::IntoBytes;

const SIZE: usize = 1 << 20;
/// The clock moves in steps of this, as jiffies do.
const TICK: Millis = 4;
/// Every timer runs this late.
const LATENESS: Millis = 8;

trait Receiver {
    /// Takes a packet, and gives the replies.
    fn take(&mut self, packet: &Packet) -> Vec<Packet>;
    fn message(&self) -> Option<Vec<u8>>;
}

impl Receiver for Node {
    fn take(&mut self, packet: &Packet) -> Vec<Packet> {
        self.receive(packet);
        self.take_sent()
    }

    fn message(&self) -> Option<Vec<u8>> {
        Some(self.inbox.first()?.message.payload.clone())
    }
}

/// A receiver that does what R5 says and no more, as the C one: it never reports a gap.
#[derive(Default)]
struct Reticent {
    segments: BTreeMap<u32, Vec<u8>>,
    received: u32,
    acked: u32,
    windows: u32,
    last: Option<u32>,
}

impl Receiver for Reticent {
    fn take(&mut self, packet: &Packet) -> Vec<Packet> {
        let (kind, _, number, length) = packet.rmpp();
        if kind != kind::DATA || number > 1 + 64 * self.windows {
            return Vec::new();
        }
        if number > self.acked {
            let is_last = packet.mad.rmpp.flags & 4 != 0;
            let end = if is_last { 36 + length as usize } else { 256 };
            self.last = self.last.or(is_last.then_some(number));
            self.segments
                .insert(number, packet.mad.as_bytes()[56..end].to_vec());
            while self.segments.contains_key(&(self.received + 1)) {
                self.received += 1;
            }
            match self.received {
                received if Some(received) == self.last => {}
                received if received == 1 + 64 * self.windows => self.windows += 1,
                _ => return Vec::new(),
            }
        }
        self.acked = self.received;
        vec![ack(packet, self.received, 1 + 64 * self.windows)]
    }

    fn message(&self) -> Option<Vec<u8>> {
        (Some(self.received) == self.last)
            .then(|| Vec::from_iter(self.segments.values().cloned()).concat())
    }
}

fn spoil(packets: Vec<Packet>, counter: &mut u32) -> Vec<Packet> {
    let copies = packets.into_iter().flat_map(|packet| {
        *counter += 1;
        let copies = if *counter % 20 == 0 {
            0
        } else {
            1 + usize::from(*counter % 19 == 0)
        };
        std::iter::repeat_n(packet, copies)
    });
    copies.collect()
}

/// Gives the time until the sender has its last ACK. A round trip takes 1 ms.
fn transfer(receiver: &mut dyn Receiver, timeout_ms: u32, shared: bool, phase: u32) -> Millis {
    let (mut node, agent) = client();
    let payload = pattern(1, SIZE);
    node.post(
        agent,
        query(agent, 1)
            .waiting(timeout_ms, 3)
            .carrying(payload.clone()),
    );
    let mut counters = [phase, phase * 7];
    for now in 0..10_000 {
        node.now = now / TICK * TICK;
        if node.next_deadline().is_some_and(|at| at + LATENESS <= now) {
            node.expire();
        }
        let mut replies = Vec::new();
        for packet in node.drain() {
            for packet in spoil(vec![packet], &mut counters[0]) {
                replies.extend(spoil(
                    receiver.take(&packet),
                    &mut counters[usize::from(!shared)],
                ));
            }
        }
        replies.iter().for_each(|reply| node.receive(reply));
        node.settle();
        let request = node.engine.request_at(0);
        if request.is_none_or(|request| request.transfer.unwrap().is_complete()) {
            assert!(node
                .outcomes()
                .iter()
                .all(|&outcome| outcome == Outcome::Success));
            assert!(receiver.message() == Some(payload));
            return now;
        }
    }
    panic!("not delivered in 10 s: timeout {timeout_ms}, shared {shared}, phase {phase}");
}

fn sweep(phases: impl Iterator<Item = u32> + Clone, name: &str, new: fn() -> Box<dyn Receiver>) {
    for (timeout_ms, shared) in [(100, false), (100, true), (0, false), (0, true)] {
        let times = phases
            .clone()
            .map(|phase| transfer(&mut *new(), timeout_ms, shared, phase));
        let worst = times.max().unwrap();
        println!("{name}, timeout {timeout_ms}, shared counter {shared}: at most {worst} ms");
    }
}

/// These 20 of the 380 phases put the first loss, and the first double, at every position.
fn some_phases() -> impl Iterator<Item = u32> + Clone {
    (0..20).map(|phase| phase * 21)
}

#[test]
fn a_mebibyte_reaches_our_receiver_within_10_s() {
    sweep(some_phases(), "ours", || Box::new(server().0));
}

#[test]
fn a_mebibyte_reaches_a_receiver_that_reports_no_gaps_within_10_s() {
    sweep(some_phases(), "reticent", || Box::<Reticent>::default());
}

#[test]
#[ignore = "takes 20 s"]
fn a_mebibyte_arrives_within_10_s_in_every_phase() {
    sweep(0..380, "ours", || Box::new(server().0));
    sweep(0..380, "reticent", || Box::<Reticent>::default());
}

#[test]
fn a_transfer_that_loses_nothing_sends_nothing_extra() {
    let ((mut client, agent), (mut server, _)) = (client(), server());
    client.post(agent, query(agent, 1).carrying(pattern(1, SIZE)));
    let log = exchange([&mut client, &mut server], |_| true);
    let sent = |kind| {
        Vec::from_iter(
            log.iter()
                .map(Packet::rmpp)
                .filter(|r| r.0 == kind)
                .map(|r| r.2),
        )
    };
    assert_eq!(sent(kind::DATA), Vec::from_iter(1..=5243));
    assert_eq!(
        sent(kind::ACK),
        Vec::from_iter((1..5243).step_by(64).chain([5243]))
    );
    client.assert_finished();
}
