// SPDX-License-Identifier: GPL-2.0

//! The contexts of queue pairs, and the commands that change them.

use super::{op, Command, Failure, Outcome};
use crate::bytes::{merge, Fields, LOW_24};
use crate::fabric::Fabric;
use crate::hca::qp::{Attributes, Qp, State, Transport};
use crate::hca::{queue::Event, Engine};
use std::{collections::HashMap, ops::Range};

/// The mailbox of a QP command: a mask of optional fields, then the context.
pub type Parameters = [u8; 0x200];

/// Offsets in [`Parameters`].
pub mod at {
    pub const STATE: usize = 8;
    pub const TRANSPORT: usize = 9;
    pub const MTU: usize = 16;
    pub const REMOTE_QP: usize = 28;
    pub const RETRIES: usize = 121;
    pub const SEND_PSN: usize = 128;
    pub const SEND_CQ: usize = 132;
    pub const READ_DEPTH: usize = 153;
    pub const REMOTE_RIGHTS: usize = 154;
    pub const RECEIVE_PSN: usize = 156;
    pub const RECEIVE_CQ: usize = 164;
    pub const QKEY: usize = 176;
}

pub const fn span(at: usize, size: usize) -> Range<usize> {
    at..at + size
}

/// A bit of the optional mask, the bytes that it covers and the bits in them.
type Optional = (u8, Range<usize>, u8);

const OPTIONAL: &[Optional] = &[
    (1, span(at::REMOTE_RIGHTS, 1), 0x80),
    (3, span(at::REMOTE_RIGHTS, 1), 0x40),
    (5, span(at::QKEY, 4), 0xff),
    (6, span(at::RECEIVE_PSN, 1), 0xff),
    (8, span(at::RETRIES, 1), 0xe0),
    (9, span(at::READ_DEPTH, 1), 0xe0),
    (12, span(at::RETRIES, 1), 0x07),
];

/// Where a card has the fields that the two do not have in the same place.
pub struct Layout {
    pub port: fn(&Parameters) -> u8,
    /// The bytes that the step from Init to RTR sets on this card alone, whatever the optional mask says.
    pub ready_to_receive: &'static [usize],
    pub pd: usize,
    pub pkey_index: usize,
    pub path_bits: usize,
    pub remote_lid: usize,
    pub ack_timeout: usize,
    pub rnr_retries: usize,
    pub optional: &'static [Optional],
}

fn transport(context: &Parameters) -> Result<Transport, Failure> {
    match context[at::TRANSPORT] & 7 {
        0 => Ok(Transport::Reliable),
        3 => Ok(Transport::Datagram),
        7 => Ok(Transport::Management),
        _ => Err(Failure::BadParameter),
    }
}

fn attributes(context: &Parameters, layout: &Layout) -> Attributes {
    Attributes {
        port: (layout.port)(context),
        pd: context.be24(layout.pd),
        send_cq: context.be24(at::SEND_CQ),
        receive_cq: context.be24(at::RECEIVE_CQ),
        pkey_index: (context[layout.pkey_index] & 0x7f).into(),
        qkey: context.be32(at::QKEY),
        alias: None,
        mtu: context[at::MTU] >> 5,
        remote_qp: context.be24(at::REMOTE_QP),
        remote_lid: context.be16(layout.remote_lid),
        path_bits: context[layout.path_bits] & 0x7f,
        ack_timeout: context[layout.ack_timeout] >> 3,
        retries: context[at::RETRIES] & 7,
        rnr_retries: context[layout.rnr_retries] >> 5,
        remote_read: context[at::REMOTE_RIGHTS] & 0x80 != 0,
        remote_write: context[at::REMOTE_RIGHTS] & 0x40 != 0,
    }
}

/// The context of each QP that is not in Reset.
#[derive(Default)]
pub struct Contexts(pub HashMap<u32, Parameters>);

impl Contexts {
    /// Runs `QUERY_QP`, or a command that changes a QP's state.
    pub fn execute(
        &mut self,
        engine: &mut Engine,
        fabric: &mut Fabric,
        command: &Command,
        layout: &Layout,
    ) -> Outcome {
        use State::*;
        let number = command.modifier & LOW_24;
        let change = match command.opcode {
            op::QUERY_QP => {
                let context = self.query(engine, number);
                return engine.outbox(command, &context.ok_or(Failure::NoSuchResource)?);
            }
            op::ANY2RST => {
                self.0.remove(&number);
                engine.resources.qps.remove(&number);
                return Ok(());
            }
            op::ANY2ERR => (None, Error),
            op::RST2INIT => (Some(Reset), Init),
            op::INIT2INIT => (Some(Init), Init),
            op::INIT2RTR => (Some(Init), ReadyToReceive),
            op::RTR2RTS => (Some(ReadyToReceive), ReadyToSend),
            op::RTS2RTS => (Some(ReadyToSend), ReadyToSend),
            op::RTS2SQD => (Some(ReadyToSend), Drained),
            op::SQERR2RTS => (Some(SendError), ReadyToSend),
            op::SQD2RTS => (Some(Drained), ReadyToSend),
            op::SQD2SQD => (Some(Drained), Drained),
            _ => return Err(Failure::UnknownOpcode),
        };
        let new = engine.inbox(command)?;
        self.modify(engine, fabric, number, change, &new, layout)?;
        if command.opcode == op::RTS2SQD && command.modifier >> 31 != 0 {
            engine.raise(Event::Drained(number));
        }
        Ok(())
    }

    fn query(&self, engine: &Engine, number: u32) -> Option<Parameters> {
        let (mut context, qp) = (*self.0.get(&number)?, engine.resources.qps.get(&number)?);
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
    fn modify(
        &mut self,
        engine: &mut Engine,
        fabric: &mut Fabric,
        number: u32,
        (from, to): (Option<State>, State),
        new: &Parameters,
        layout: &Layout,
    ) -> Outcome {
        let old = engine.qp_state(number);
        if from.is_some_and(|from| from != old) {
            return Err(Failure::WrongQpState);
        }
        let context = self.0.get(&number).unwrap_or(new);
        let fresh = Qp::new(transport(context)?);
        let qp = engine.resources.qps.entry(number).or_insert(fresh);
        let context = self.0.entry(number).or_insert(*new);
        match (old, to) {
            (State::Init, State::ReadyToReceive) => {
                for (at, size) in [(at::MTU, 1), (at::REMOTE_QP, 4), (at::RECEIVE_PSN, 4)] {
                    context.put(at, &new[span(at, size)]);
                }
                for &at in layout.ready_to_receive {
                    context[at] = new[at];
                }
                qp.receive_psn = new.be24(at::RECEIVE_PSN);
            }
            (State::ReadyToReceive, State::ReadyToSend) => qp.send_psn = new.be24(at::SEND_PSN),
            _ => {}
        }
        for (_, bytes, mask) in (OPTIONAL.iter().chain(layout.optional))
            .filter(|(bit, ..)| (new.be32(0) >> bit) & 1 != 0)
        {
            bytes
                .clone()
                .for_each(|at| merge(&mut context[at], new[at], *mask));
        }
        qp.attributes = attributes(context, layout);
        engine.move_qp(fabric, number, to);
        Ok(())
    }
}
