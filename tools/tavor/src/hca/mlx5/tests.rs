// SPDX-License-Identifier: GPL-2.0

//! What the guest tests cannot show: other page sizes, and the mistakes that the card refuses.

use super::command::{op, Failure};
use super::qp::{at, CONTEXT};
use super::work::opcode;
use super::*;
use crate::bytes::Fields;
use crate::{machine::Machine, Topology};

/// The layout of the guest's memory. A queue has two pages, the second below the first.
const QUEUE: u64 = 0x1000;
const INPUT_BLOCK: u64 = 0x2000;
const RECORDS: u64 = 0x3000;
const EQ_RING: u64 = 0x2_0000;
const CQ_RING: u64 = 0x4_0000;
const QP_RING: u64 = 0x6_0000;
const MEMORY: u64 = 0x8_0000;

/// A few lines of driver, with a connected QP in RTS whose send queue fills two pages.
struct Driver {
    machine: Machine,
    log_page: u8,
    uar: u32,
    pd: u32,
    cq: u32,
    qp: u32,
    posted: u16,
}

impl Driver {
    /// Pages have 4096 bytes shifted by `log_page`. Completions have 128 bytes if `wide` is 1.
    fn new(log_page: u8, wide: u8) -> Self {
        let mut machine = Machine::new(&Topology::default().with_cards([Model::Mlx5.into(); 2]));
        let file = tempfile::tempfile().unwrap();
        file.set_len(MEMORY).unwrap();
        machine.hcas[0]
            .engine
            .memory
            .map(0, MEMORY, file, 0)
            .unwrap();
        let mut driver = Self {
            machine,
            log_page,
            uar: 0,
            pd: 0,
            cq: 0,
            qp: 0,
            posted: 0,
        };
        driver.write(QUEUE_LOW, QUEUE as u32);
        driver.call(op::ENABLE_HCA, 0, |_| ()).unwrap();
        let set_page =
            |input: &mut [u8]| capabilities::LOG_UAR_SIZE.set(&mut input[16..], log_page.into());
        driver.call(op::SET_HCA_CAP, 0, set_page).unwrap();
        driver.call(op::INIT_HCA, 0, |_| ()).unwrap();
        let [uar, pd] =
            [op::ALLOC_UAR, op::ALLOC_PD].map(|opcode| driver.call(opcode, 0, |_| ()).unwrap());
        let pages = |input: &mut [u8], first: u64| {
            input.put64(0x110, first);
            input.put64(0x118, first - (ADAPTER_PAGE << log_page));
        };
        let ring = |input: &mut [u8], first, log_entries| {
            pages(input, first);
            input.put32(0x1c, uar);
            (input[0x1c], input[0x28]) = (log_entries, log_page);
        };
        let eq = driver
            .call(op::CREATE_EQ, 0, |input| ring(input, EQ_RING, 4))
            .unwrap();
        let cq = driver.call(op::CREATE_CQ, 0, |input| {
            ring(input, CQ_RING, 7 + log_page - wide);
            input[0x11] = wide << 5;
            input.put32(0x24, eq);
            input.put64(0x48, RECORDS);
        });
        let cq = cq.unwrap();
        let qp = driver.call(op::CREATE_QP, 0, |input| {
            pages(input, QP_RING);
            let context = &mut input[CONTEXT..];
            context.put64(at::RECORD, RECORDS + 8);
            for (field, value) in [
                (at::PD, pd),
                (at::UAR, uar),
                (at::SEND_CQ, cq),
                (at::RECEIVE_CQ, cq),
                (at::RECEIVE_KIND, 3),
                (at::LOG_PAGE_SIZE, log_page.into()),
                (at::LOG_SEND_BLOCKS, (7 + log_page).into()),
            ] {
                field.set(context, value);
            }
        });
        (driver.uar, driver.pd, driver.cq, driver.qp) = (uar, pd, cq, qp.unwrap());
        for opcode in [op::RST2INIT_QP, op::INIT2RTR_QP, op::RTR2RTS_QP] {
            let set_domain = |input: &mut [u8]| at::PD.set(&mut input[CONTEXT..], pd);
            driver.call(opcode, driver.qp, set_domain).unwrap();
        }
        driver
    }

    fn write(&mut self, address: u64, value: u32) {
        let Machine { hcas, fabric, .. } = &mut self.machine;
        hcas[0].write(fabric, 0, address, value);
        self.machine.settle(self.machine.fabric.now());
    }

    fn store(&self, address: u64, bytes: &[u8]) {
        self.machine.hcas[0]
            .engine
            .memory
            .write(address, bytes)
            .unwrap();
    }

    fn load(&self, address: u64) -> [u8; 64] {
        self.machine.hcas[0].engine.memory.load(address).unwrap()
    }

    /// Runs a command, and returns the number in its answer, or its status.
    fn call(&mut self, opcode: u16, number: u32, fill: impl FnOnce(&mut [u8])) -> Result<u32, u8> {
        let (mut input, mut slot) = ([0; 0x210], [0; 64]);
        input.put16(0, opcode);
        input.put32(8, number);
        fill(&mut input);
        slot.put32(4, input.len() as u32);
        slot.put64(8, INPUT_BLOCK);
        slot.put(16, &input[..16]);
        slot.put32(56, 16);
        slot[63] = 1;
        self.store(INPUT_BLOCK, &input[16..]);
        self.store(QUEUE, &slot);
        self.write(COMMAND_DOORBELL, 1);
        let slot = self.load(QUEUE);
        assert_eq!(slot[63], 0);
        (slot[32] == 0).then(|| slot.be24(40)).ok_or(slot[32])
    }

    /// The address of an offset in the queue whose first page is `first`.
    fn place(&self, first: u64, offset: u64) -> u64 {
        let page = ADAPTER_PAGE << self.log_page;
        first - offset / page % 2 * page + offset % page
    }

    fn ring(&mut self, offset: u64, words: [u32; 2]) {
        let address = u64::from(self.uar) * (ADAPTER_PAGE << self.log_page) + offset;
        self.write(address, words[0]);
        self.write(address + 4, words[1]);
    }

    fn post(&mut self, opcode: u8, operand: u32, body: &[u8]) {
        let mut request = [&[0; 16], body].concat();
        request.put32(0, (u32::from(self.posted) << 8) | u32::from(opcode));
        request.put32(4, (self.qp << 8) | (1 + body.len() as u32 / 16));
        request[11] = 8;
        request.put32(12, operand);
        for block in request.chunks(64) {
            self.store(self.place(QP_RING, u64::from(self.posted) * 64), block);
            self.posted += 1;
        }
        self.store(RECORDS + 14, &self.posted.to_be_bytes());
        self.ring(SEND_DOORBELLS, [request.be32(0), request.be32(4)]);
    }

    /// Checks that the card has refused one thing since the last call.
    fn expect_refusal(&mut self, ending: &str) {
        let refusals = self.machine.take_refusals();
        assert!(
            refusals.len() == 1 && refusals[0].ends_with(ending),
            "{refusals:?}"
        );
    }
}

#[test]
fn queues_and_doorbells_follow_the_page_size() {
    for (log_page, wide) in [(0, 0), (2, 0), (4, 1)] {
        let mut driver = Driver::new(log_page, wide);
        let (entries, stride) = (128 << (log_page - wide), 64 << wide);
        // Requests of three blocks straddle the pages, and the end of the ring.
        for count in 0..entries + 2 {
            let id = driver.posted;
            driver.post(opcode::NOP, 0, &[0; 128]);
            let entry = driver.load(driver.place(CQ_RING, (count + 1) * stride - 64));
            assert_eq!((entry.be24(56), entry.be16(60)), (driver.qp, id));
            assert_eq!(entry[63], u8::from(count >= entries));
            driver.store(RECORDS, &(count as u32 + 1).to_be_bytes());
        }
        assert_eq!(driver.machine.take_refusals(), [""; 0]);
    }
}

#[test]
fn arming_a_cq_raises_an_event_only_for_entries_past_the_given_index() {
    let mut driver = Driver::new(0, 0);
    driver.post(opcode::NOP, 0, &[]);
    driver.ring(CQ_DOORBELL, [1, driver.cq]);
    assert_eq!(driver.load(EQ_RING).be32(56), 0);
    driver.ring(CQ_DOORBELL, [0, driver.cq]);
    assert_eq!(driver.load(EQ_RING).be32(56), driver.cq);
}

#[test]
fn bad_commands_are_refused_and_logged() {
    let mut driver = Driver::new(0, 0);
    for (opcode, number, failure) in [
        (0x777, 0, Failure::UnknownOpcode),
        (op::INIT_HCA, 0, Failure::WrongCardState),
        (op::SQERR2RTS_QP, driver.qp, Failure::WrongQpState),
        (op::DESTROY_QP, driver.qp + 1, Failure::NoSuchResource),
        (op::DESTROY_CQ, driver.cq, Failure::ResourceInUse),
        (op::DEALLOC_PD, driver.pd, Failure::ResourceInUse),
        (op::CREATE_CQ, 0, Failure::BadParameter),
    ] {
        assert_eq!(driver.call(opcode, number, |_| ()), Err(failure as u8));
        driver.expect_refusal(&format!("{failure:?}"));
    }
}

#[test]
fn overruns_are_logged() {
    let mut driver = Driver::new(0, 0);
    (0..129).for_each(|_| driver.post(opcode::NOP, 0, &[]));
    driver.expect_refusal("CQ 0x40: Overrun");
    driver.machine.hcas[0]
        .engine
        .controls
        .held
        .insert(driver.qp);
    (0..129).for_each(|_| driver.post(opcode::NOP, 0, &[]));
    driver.expect_refusal("the send queue of QP 0x40: overrun");
}

#[test]
fn a_key_is_registered_only_while_it_is_free() {
    let mut driver = Driver::new(0, 0);
    let pd = driver.pd;
    let index = driver.call(op::CREATE_MKEY, 0, |input| {
        input.put(16, &[0x40, 0, 1]);
        input.put32(28, pd);
    });
    let (key, mut register, mut invalidate) = (index.unwrap() << 8, [0; 176], [0; 112]);
    (register[0], register[12], invalidate[12], invalidate[48]) = (0x80, 0x20, 0x20, 0x40);
    for body in [&register[..], &invalidate, &register] {
        driver.post(opcode::UMR, key, body);
    }
    assert_eq!(driver.machine.counts(0).fast_registrations, 2);
    driver.post(opcode::UMR, key, &register);
    driver.expect_refusal("Bind");
}
