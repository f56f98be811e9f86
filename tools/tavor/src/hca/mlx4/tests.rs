// SPDX-License-Identifier: GPL-2.0

//! What the card refuses, which a healthy guest never asks for.

use super::{command::op, qp::at, *};
use crate::bytes::Fields;
use crate::hca::mailbox::{Failure, COMMAND, GO};
use crate::hca::Hca;

const MAILBOX: u64 = 0x1000;
/// The guest's memory for the translation table, which lies at 0 in the ICM with the other tables.
const TABLE: u64 = 0x2000;
const MEMORY: u64 = 0x8000;
const QP: u32 = 1;

struct Bench(Hca, Fabric);

impl Bench {
    fn new() -> Self {
        let fabric = crate::fabric::tests::subnet();
        let mut hca = Hca::new(Model::Mlx4.into(), fabric.hca_ports(0));
        let file = tempfile::tempfile().unwrap();
        file.set_len(MEMORY).unwrap();
        hca.engine.memory.map(0, MEMORY, file, 0).unwrap();
        Self(hca, fabric)
    }

    /// A card with EQ 0, CQ 0, and a QP in Init.
    fn open() -> Self {
        let mut bench = Self::new();
        let (mut map, mut hca, mut qp) = ([0; 16], [0; 0x200], [0; 0x200]);
        map.put64(8, TABLE);
        (hca[0x37], hca[0xd3]) = (8, 10);
        (qp[at::TRANSPORT], qp[at::DOORBELL_PAGE + 3]) = (3, 128);
        let page = 0x3001u64.to_be_bytes();
        bench.0.engine.memory.write(TABLE, &page).unwrap();
        for (opcode, modifier, inbox) in [
            (op::RUN_FW, 0, &[][..]),
            (op::MAP_ICM, 1, &map[..]),
            (op::INIT_HCA, 0, &hca[..]),
            (op::SW2HW_EQ, 0, &[0; 64][..]),
            (op::SW2HW_CQ, 0, &[0; 64][..]),
            (op::RST2INIT, QP, &qp[..]),
        ] {
            assert_eq!(bench.command(opcode, modifier, inbox), 0, "{opcode:#x}");
        }
        bench
    }

    fn command(&mut self, opcode: u32, modifier: u32, inbox: &[u8]) -> u8 {
        self.0.engine.memory.write(MAILBOX, inbox).unwrap();
        let words = [0, MAILBOX as u32, modifier, 0, 0, 0, GO | opcode];
        for (address, word) in (COMMAND..).step_by(4).zip(words) {
            self.0.write(&mut self.1, REGISTERS, address, word);
        }
        (self.0.read(REGISTERS, COMMAND + 24) >> 24) as u8
    }

    fn expect_refusal(&mut self, text: &str) {
        let refusals = std::mem::take(&mut self.0.engine.refusals);
        assert!(
            matches!(&refusals[..], [line] if line.contains(text)),
            "{refusals:?}"
        );
    }
}

#[test]
fn mlx4_takes_no_queue_before_its_firmware_runs() {
    let status = Bench::new().command(op::SW2HW_EQ, 0, &[]);
    assert_eq!(status, Failure::WrongSystemState as u8);
}

#[test]
fn mlx4_refuses_and_logs_a_wrong_command() {
    let mut no_pages = [0; 64];
    no_pages[31] = 8;
    for (opcode, modifier, inbox, failure) in [
        (0x35, 0, [0; 64], Failure::UnknownOpcode),
        (op::RTR2RTS, QP, [0; 64], Failure::WrongQpState),
        (op::RST2INIT, 200, [0; 64], Failure::NotMapped),
        (op::SW2HW_CQ, 1, no_pages, Failure::NotMapped),
        (op::SW2HW_CQ, 0, [0; 64], Failure::ResourceInUse),
        (op::HW2SW_CQ, 0, [0; 64], Failure::ResourceInUse),
        (op::MAP_ICM, 1, [0; 64], Failure::ResourceInUse),
        (op::HW2SW_MPT, 9, [0; 64], Failure::NoSuchResource),
    ] {
        let mut bench = Bench::open();
        assert_eq!(
            bench.command(opcode, modifier, &inbox),
            failure as u8,
            "{opcode:#x}"
        );
        bench.expect_refusal(&format!("{failure:?}"));
    }
}

#[test]
fn mlx4_logs_a_doorbell_in_another_page_and_a_leak() {
    let mut bench = Bench::open();
    bench
        .0
        .write(&mut bench.1, DOORBELLS, 129 * PAGE + SEND_DOORBELL, QP << 8);
    bench.expect_refusal("has another page");
    assert_eq!(bench.command(op::CLOSE_HCA, 0, &[]), 0);
    bench.expect_refusal("1 QPs, 1 CQs");
}
