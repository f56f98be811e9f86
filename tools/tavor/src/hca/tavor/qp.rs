// SPDX-License-Identifier: GPL-2.0

//! The context of a queue pair.

use super::Tavor;
use crate::bytes::{merge, Fields, LOW_24};
use crate::fabric::Fabric;
use crate::hca::mailbox::{Failure, Outcome};
use crate::hca::qp::{Attributes, Qp, State, Transport};
use crate::hca::Engine;
use std::ops::Range;

/// The mailbox of a QP command: a mask of optional fields, then the context.
pub type Parameters = [u8; 0x200];

/// Offsets in [`Parameters`].
pub mod at {
    pub const STATE: usize = 8;
    pub const TRANSPORT: usize = 9;
    pub const MTU: usize = 16;
    pub const REMOTE_QP: usize = 28;
    pub const PORT: usize = 40;
    pub const PKEY_INDEX: usize = 43;
    pub const RNR_RETRIES: usize = 44;
    pub const PATH_BITS: usize = 45;
    pub const REMOTE_LID: usize = 46;
    pub const ACK_TIMEOUT: usize = 48;
    pub const ALTERNATE_PATH: usize = 72;
    pub const PD: usize = 108;
    pub const QUEUE_KEY: usize = 116;
    pub const RETRIES: usize = 121;
    pub const SEND_FLAGS: usize = 123;
    pub const SEND_PSN: usize = 128;
    pub const SEND_CQ: usize = 132;
    pub const READ_DEPTH: usize = 153;
    pub const REMOTE_RIGHTS: usize = 154;
    pub const RECEIVE_PSN: usize = 156;
    pub const RECEIVE_CQ: usize = 164;
    pub const QKEY: usize = 176;
}

const fn span(at: usize, size: usize) -> Range<usize> {
    at..at + size
}

/// For a bit of the optional mask, the bytes that it covers and the bits in them.
const OPTIONAL: [(u8, Range<usize>, u8); 14] = [
    (0, span(at::ALTERNATE_PATH, 32), 0xff),
    (1, span(at::REMOTE_RIGHTS, 1), 0x80),
    (3, span(at::REMOTE_RIGHTS, 1), 0x40),
    (4, span(at::PKEY_INDEX, 1), 0xff),
    (5, span(at::QKEY, 4), 0xff),
    (6, span(at::RECEIVE_PSN, 1), 0xff),
    (7, at::PATH_BITS..at::ACK_TIMEOUT, 0xff),
    (7, at::ACK_TIMEOUT + 1..at::ALTERNATE_PATH, 0xff),
    (8, span(at::RETRIES, 1), 0xe0),
    (9, span(at::READ_DEPTH, 1), 0xe0),
    (11, span(at::PORT, 1), 0xff),
    (12, span(at::RETRIES, 1), 0x07),
    (14, span(at::ACK_TIMEOUT, 1), 0xff),
    (15, span(at::RNR_RETRIES, 1), 0xff),
];

fn transport(context: &Parameters) -> Result<Transport, Failure> {
    match context[at::TRANSPORT] & 7 {
        0 => Ok(Transport::Reliable),
        3 => Ok(Transport::Datagram),
        7 => Ok(Transport::Management),
        _ => Err(Failure::BadParameter),
    }
}

fn attributes(context: &Parameters) -> Attributes {
    Attributes {
        pd: context.be24(at::PD),
        send_cq: context.be24(at::SEND_CQ),
        receive_cq: context.be24(at::RECEIVE_CQ),
        pkey_index: (context[at::PKEY_INDEX] & 0x7f).into(),
        qkey: context.be32(at::QKEY),
        alias: None,
        mtu: context[at::MTU] >> 5,
        remote_qp: context.be24(at::REMOTE_QP),
        remote_lid: context.be16(at::REMOTE_LID),
        path_bits: context[at::PATH_BITS] & 0x7f,
        ack_timeout: context[at::ACK_TIMEOUT] >> 3,
        retries: context[at::RETRIES] & 7,
        rnr_retries: context[at::RNR_RETRIES] >> 5,
        remote_read: context[at::REMOTE_RIGHTS] & 0x80 != 0,
        remote_write: context[at::REMOTE_RIGHTS] & 0x40 != 0,
    }
}

impl Tavor {
    pub(super) fn query_qp(&self, engine: &Engine, number: u32) -> Option<Parameters> {
        let (mut context, qp) = (*self.qps.get(&number)?, engine.resources.qps.get(&number)?);
        merge(&mut context[at::STATE], (qp.state as u8) << 4, 0xf0);
        for (at, psn) in [
            (at::SEND_PSN, qp.send_psn),
            (at::RECEIVE_PSN, qp.receive_psn),
        ] {
            let word = context.be32(at);
            context.put32(at, word & !LOW_24 | psn);
        }
        Some(context)
    }

    /// Moves a QP to `to`, if it is in the state `from`.
    pub(super) fn modify_qp(
        &mut self,
        engine: &mut Engine,
        fabric: &mut Fabric,
        number: u32,
        (from, to): (Option<State>, State),
        new: &Parameters,
    ) -> Outcome {
        let old = engine.qp_state(number);
        if from.is_some_and(|from| from != old) {
            return Err(Failure::WrongQpState);
        }
        let context = self.qps.get(&number).unwrap_or(new);
        let fresh = Qp::new(transport(context)?);
        let qp = engine.resources.qps.entry(number).or_insert(fresh);
        let context = self.qps.entry(number).or_insert(*new);
        match (old, to) {
            (State::Init, State::ReadyToReceive) => {
                for (at, size) in [(at::MTU, 1), (at::REMOTE_QP, 4), (at::RECEIVE_PSN, 4)] {
                    context.put(at, &new[span(at, size)]);
                }
                qp.receive_psn = new.be24(at::RECEIVE_PSN);
            }
            (State::ReadyToReceive, State::ReadyToSend) => qp.send_psn = new.be24(at::SEND_PSN),
            _ => {}
        }
        for (_, bytes, mask) in OPTIONAL
            .into_iter()
            .filter(|(bit, ..)| (new.be32(0) >> bit) & 1 != 0)
        {
            bytes.for_each(|at| merge(&mut context[at], new[at], mask));
        }
        qp.attributes = attributes(context);
        engine.move_qp(fabric, number, to);
        Ok(())
    }
}
