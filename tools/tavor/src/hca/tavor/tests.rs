// SPDX-License-Identifier: GPL-2.0

//! The paths that a healthy guest never takes, with a few lines of driver in its place.

use super::command::op;
use super::qp::at;
use super::*;
use crate::bytes::Fields;
use crate::hca::mailbox::{work::opcode, COMMAND, GO};
use crate::hca::{work::Syndrome, Hca};
use crate::{machine::Machine, Card};
use std::time::Duration;

const KEY: u32 = 0x20;
const QP: u32 = 0x40;
const CQ: u32 = 0x80;

/// The layout of each guest's memory.
const MAILBOX: u64 = 0x1000;
const CQ_RING: u64 = 0x2000;
const SENDS: u32 = 0x3000;
const RECEIVES: u32 = 0x4000;
const BUFFER: u64 = 0x5000;
const MEMORY: u64 = 0x8000;

const OK: u8 = 0;
const FLUSHED: u8 = Syndrome::Flushed as u8;

fn segment(length: u32, key: u32, address: u64) -> Vec<u8> {
    [
        &length.to_be_bytes()[..],
        &key.to_be_bytes(),
        &address.to_be_bytes(),
    ]
    .concat()
}

fn remote(key: u32, address: u64) -> Vec<u8> {
    [&address.to_be_bytes()[..], &key.to_be_bytes(), &[0; 4]].concat()
}

/// Two HCAs with a connected QP each, which retry for about a second.
struct Pair(Machine);

impl Pair {
    fn new() -> Self {
        let fabric = crate::fabric::tests::subnet();
        let mut pair = Self(Machine {
            hcas: [0, 1]
                .map(|hca| Hca::new(Card::default(), fabric.hca_ports(hca)))
                .into(),
            fabric,
        });
        (0..2).for_each(|hca| pair.open(hca));
        pair
    }

    fn open(&mut self, hca: usize) {
        let file = tempfile::tempfile().unwrap();
        file.set_len(MEMORY).unwrap();
        self.0.hcas[hca]
            .engine
            .memory
            .map(0, MEMORY, file, 0)
            .unwrap();
        let (mut region, mut cq, mut qp) = ([0; 64], [0; 64], [0; 0x200]);
        region.put32(0, 0x3e00);
        region.put32(8, KEY);
        region.put64(24, MEMORY);
        cq.put64(4, CQ_RING);
        cq[12] = 4;
        cq.put32(28, KEY);
        for (at, word) in [
            (at::REMOTE_QP, QP),
            (at::QUEUE_KEY, KEY),
            (at::SEND_CQ, CQ),
            (at::RECEIVE_CQ, CQ),
        ] {
            qp.put32(at, word);
        }
        qp.put16(at::REMOTE_LID, 2 - hca as u16);
        for (at, byte) in [
            (at::MTU, 0x20),
            (at::ACK_TIMEOUT, 18 << 3),
            (at::RNR_RETRIES, 0xe0),
            (at::REMOTE_RIGHTS, 0xc0),
        ] {
            qp[at] = byte;
        }
        for (opcode, number, inbox) in [
            (op::SW2HW_MPT, KEY, &region[..]),
            (op::SW2HW_CQ, CQ, &cq),
            (op::RST2INIT, QP, &qp),
            (op::INIT2RTR, QP, &qp),
            (op::RTR2RTS, QP, &qp),
        ] {
            assert_eq!(self.command(hca, opcode, number, inbox), OK);
        }
    }

    fn command(&mut self, hca: usize, opcode: u32, modifier: u32, inbox: &[u8]) -> u8 {
        self.store(hca, MAILBOX, inbox);
        let Machine { hcas, fabric } = &mut self.0;
        for (address, word) in
            (COMMAND..)
                .step_by(4)
                .zip([0, MAILBOX as u32, modifier, 0, 0, 0, GO | opcode])
        {
            hcas[hca].write(fabric, REGISTERS, address, word);
        }
        (hcas[hca].read(REGISTERS, COMMAND + 24) >> 24) as u8
    }

    fn store(&self, hca: usize, address: u64, bytes: &[u8]) {
        self.0.hcas[hca]
            .engine
            .memory
            .write(address, bytes)
            .unwrap();
    }

    fn load<const N: usize>(&self, hca: usize, address: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.0.hcas[hca]
            .engine
            .memory
            .read(address, &mut bytes)
            .unwrap();
        bytes
    }

    /// Writes a signalled request with no successor, and rings for it.
    fn post(&mut self, hca: usize, doorbell: u64, opcode: u8, segments: &[Vec<u8>]) {
        let size = segments.len() as u32 + 1;
        let (address, high, low) = match doorbell {
            SEND_DOORBELL => (SENDS, u32::from(opcode), size),
            _ => (RECEIVES, size, 1),
        };
        self.store(
            hca,
            address.into(),
            &[segment(0, 0, 8 << 32), segments.concat()].concat(),
        );
        let Machine { hcas, fabric } = &mut self.0;
        hcas[hca].write(fabric, DOORBELLS, doorbell, address | high);
        hcas[hca].write(fabric, DOORBELLS, doorbell + 4, (QP << 8) | low);
        self.wait(0);
    }

    fn send(&mut self, opcode: u8, segments: &[Vec<u8>]) {
        self.post(0, SEND_DOORBELL, opcode, segments);
    }

    fn receive(&mut self, length: u32) {
        self.post(1, RECEIVE_DOORBELL, 0, &[segment(length, KEY, BUFFER)]);
    }

    fn wait(&mut self, seconds: u64) {
        self.0
            .settle(self.0.fabric.now() + Duration::from_secs(seconds));
    }

    /// The syndrome of each completion so far.
    fn completions(&self, hca: usize) -> Vec<u8> {
        let entries = self.load::<512>(hca, CQ_RING);
        let written = entries.chunks(32).filter(|entry| entry.be32(0) == QP);
        written
            .map(|entry| if entry[28] >= 0xfe { entry[16] } else { OK })
            .collect()
    }
}

#[test]
fn a_send_waits_for_a_receive() {
    let mut pair = Pair::new();
    pair.store(0, BUFFER, b"world hello ");
    pair.send(
        opcode::SEND,
        &[segment(6, KEY, BUFFER + 6), segment(5, KEY, BUFFER)],
    );
    pair.wait(100);
    assert_eq!(pair.completions(0), [0u8; 0]);
    pair.receive(11);
    assert_eq!(
        (pair.completions(0), pair.completions(1)),
        (vec![OK], vec![OK])
    );
    assert_eq!(&pair.load(1, BUFFER), b"hello world");
}

#[test]
fn rdma_moves_data_both_ways_and_an_empty_write_needs_no_key() {
    let mut pair = Pair::new();
    pair.store(0, BUFFER, &[7; 600]);
    pair.send(opcode::RDMA_WRITE, &[remote(0, 0)]);
    pair.send(
        opcode::RDMA_WRITE,
        &[remote(KEY, BUFFER), segment(600, KEY, BUFFER)],
    );
    pair.send(
        opcode::RDMA_READ,
        &[remote(KEY, BUFFER + 598), segment(4, KEY, BUFFER)],
    );
    assert_eq!(
        (pair.completions(0), pair.completions(1)),
        (vec![OK; 3], vec![])
    );
    assert_eq!(pair.load(0, BUFFER), [7, 7, 0, 0, 7]);
}

#[test]
fn bad_requests_fail_and_later_ones_are_flushed() {
    let data = segment(8, KEY, BUFFER);
    for (opcode, segments, syndrome, responder) in [
        (
            opcode::SEND,
            vec![segment(8, KEY + 1, BUFFER)],
            Syndrome::LocalProtection,
            &[][..],
        ),
        (
            opcode::SEND,
            vec![segment(17, KEY, BUFFER)],
            Syndrome::RemoteInvalidRequest,
            &[Syndrome::LocalLength as u8],
        ),
        (
            opcode::RDMA_WRITE,
            vec![remote(KEY + 1, BUFFER), data.clone()],
            Syndrome::RemoteAccess,
            &[FLUSHED],
        ),
        (
            opcode::RDMA_READ,
            vec![remote(KEY, MEMORY - 7), data.clone()],
            Syndrome::RemoteAccess,
            &[FLUSHED],
        ),
        (opcode::RDMA_READ, vec![], Syndrome::LocalOperation, &[]),
        (0x11, vec![data.clone()], Syndrome::LocalOperation, &[]),
    ] {
        let mut pair = Pair::new();
        pair.receive(16);
        pair.send(opcode, &segments);
        pair.send(opcode::SEND, &[]);
        assert_eq!(pair.completions(0), [syndrome as u8, FLUSHED]);
        assert_eq!(pair.completions(1), responder);
        let expected = format!("HCA 0: a send on QP 0x40: {syndrome:?}");
        assert!(pair.0.take_refusals().contains(&expected));
    }
}

#[test]
fn a_send_over_a_pulled_cable_fails_when_its_retries_end() {
    let mut pair = Pair::new();
    let fabric = &mut pair.0.fabric;
    fabric
        .set_plugged(fabric.id(fabric.tavor(1)), false)
        .unwrap();
    pair.send(opcode::RDMA_WRITE, &[remote(0, 0)]);
    pair.wait(1);
    assert_eq!(pair.completions(0), [0u8; 0]);
    pair.wait(1);
    assert_eq!(pair.completions(0), [Syndrome::RetriesExceeded as u8]);
}

#[test]
fn the_error_state_flushes_receives_posted_before_and_after() {
    let mut pair = Pair::new();
    pair.receive(16);
    assert_eq!(pair.command(1, op::ANY2ERR, QP, &[0; 0x200]), OK);
    pair.receive(16);
    assert_eq!(pair.completions(1), [FLUSHED; 2]);
}

#[test]
fn bad_commands_get_a_status() {
    let mut pair = Pair::new();
    for (opcode, modifier, status) in [
        (0x777, 0, 0x02),
        (op::WRITE_MTT, 511, 0x03),
        (op::INIT_IB, 2, 0x03),
        (op::HW2SW_CQ, CQ + 1, 0x05),
        (op::INIT2RTR, QP, 0x10),
        (op::MAD_IFC, 1, 0x30),
    ] {
        assert_eq!(pair.command(0, opcode, modifier, &[0; 256]), status);
    }
    // Only the MAD that the firmware leaves to the host is no mistake of the driver's.
    assert_eq!(pair.0.take_refusals().len(), 5);
}

#[test]
fn a_cq_that_is_never_read_overruns() {
    let mut pair = Pair::new();
    (0..17).for_each(|_| pair.send(opcode::RDMA_WRITE, &[remote(0, 0)]));
    assert_eq!(pair.0.take_refusals(), ["HCA 0: CQ 0x80: Overrun"]);
}

#[test]
fn a_held_send_starts_when_it_is_let_go() {
    let mut pair = Pair::new();
    pair.receive(16);
    pair.0.hcas[0].engine.controls.held.insert(QP);
    pair.send(opcode::SEND, &[]);
    pair.wait(100);
    assert_eq!((pair.completions(0), pair.completions(1)), (vec![], vec![]));
    pair.0.hcas[0].engine.controls.held.clear();
    pair.wait(0);
    assert_eq!(
        (pair.completions(0), pair.completions(1)),
        (vec![OK], vec![OK])
    );
}

#[test]
fn a_delayed_completion_follows_its_message_and_stays_before_a_failure() {
    let mut pair = Pair::new();
    pair.receive(16);
    (pair.0.hcas[0].engine.controls.delays).insert(QP, Duration::from_secs(2));
    pair.send(opcode::SEND, &[]);
    let controls = &mut pair.0.hcas[0].engine.controls;
    controls.delays.clear();
    controls.failing.insert(QP);
    pair.send(opcode::SEND, &[]);
    pair.wait(1);
    assert_eq!(
        (pair.completions(0), pair.completions(1)),
        (vec![], vec![OK])
    );
    pair.wait(1);
    assert_eq!(pair.completions(0), [OK, Syndrome::LocalOperation as u8]);
    assert_eq!(pair.0.take_refusals(), [""; 0]);
}
