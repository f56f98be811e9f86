// SPDX-License-Identifier: GPL-2.0

//! Queue pairs: their contexts, where those differ from a Tavor's, and their two rings.

use super::{command::op, icm::Pages, work::SendRing};
use crate::bytes::{Fields, LOW_24};
use crate::fabric::Fabric;
use crate::hca::mailbox::qp::{span, Contexts, Layout, Parameters};
use crate::hca::mailbox::{Command, Failure, Outcome};
use crate::hca::{receive::ReceiveRing, work::SEGMENT, Engine};
use crate::Model;
use std::collections::HashMap;

/// Offsets in the mailbox of a QP command.
pub mod at {
    pub use crate::hca::mailbox::qp::at::*;

    pub const PD: usize = 12;
    pub const RECEIVE_SHAPE: usize = 17;
    pub const SEND_SHAPE: usize = 18;
    pub const DOORBELL_PAGE: usize = 20;
    pub const PKEY_INDEX: usize = 35;
    pub const PATH_BITS: usize = 37;
    pub const REMOTE_LID: usize = 38;
    pub const ACK_TIMEOUT: usize = 40;
    pub const SCHEDULE: usize = 64;
    pub const ALTERNATE_PATH: usize = 76;
    pub const RNR_RETRIES: usize = 122;
    pub const RECEIVE_RECORD: usize = 168;
    pub const PAGES: usize = 208;
}

const LAYOUT: Layout = Layout {
    port: |context| 1 + ((context[at::SCHEDULE] >> 6) & 1),
    ready_to_receive: &[at::SCHEDULE],
    pd: at::PD,
    pkey_index: at::PKEY_INDEX,
    path_bits: at::PATH_BITS,
    remote_lid: at::REMOTE_LID,
    ack_timeout: at::ACK_TIMEOUT,
    rnr_retries: at::RNR_RETRIES,
    optional: &[
        (0, span(at::ALTERNATE_PATH, 44), 0xff),
        (4, span(at::PKEY_INDEX, 1), 0xff),
        (7, at::PATH_BITS..at::ACK_TIMEOUT, 0xff),
        (7, at::ACK_TIMEOUT + 1..at::SCHEDULE, 0xff),
        (13, span(at::RNR_RETRIES, 1), 0xe0),
        (14, span(at::ACK_TIMEOUT, 1), 0xf8),
        (16, span(at::SCHEDULE, 1), 0xff),
    ],
};

/// The logarithm of a ring's entries, and their stride.
fn shape(byte: u8) -> (u8, usize) {
    ((byte >> 3) & 0xf, SEGMENT << (byte & 7))
}

#[derive(Default)]
pub struct Qps {
    contexts: Contexts,
    send_rings: HashMap<u32, SendRing>,
}

impl Qps {
    /// Finds the rings of the QP that `RST2INIT` describes. They share a buffer, the one with the longer stride first.
    pub fn queues(
        engine: &Engine,
        pages: &Pages<'_>,
        command: &Command,
    ) -> Result<(SendRing, ReceiveRing), Failure> {
        let context: Parameters = engine.inbox(command)?;
        let exists = |at| engine.resources.cqs.contains_key(&context.be24(at));
        if !exists(at::SEND_CQ) || !exists(at::RECEIVE_CQ) {
            return Err(Failure::NoSuchResource);
        }
        let [send, receive] = [at::SEND_SHAPE, at::RECEIVE_SHAPE].map(|at| shape(context[at]));
        let [send_size, receive_size] = [send, receive].map(|(log, stride)| (stride as u64) << log);
        let buffer = pages.queue(context.be64(at::PAGES), send_size + receive_size)?;
        let (sends, receives) = match receive.1 > send.1 {
            true => (buffer.skip(receive_size), buffer),
            false => (buffer.clone(), buffer.skip(send_size)),
        };
        let record = context.be64(at::RECEIVE_RECORD);
        Ok((
            SendRing::new(sends, send.0, send.1),
            ReceiveRing::new(receives, receive.0, receive.1, record),
        ))
    }

    /// Runs `RST2INIT`.
    pub fn create(
        &mut self,
        engine: &mut Engine,
        fabric: &mut Fabric,
        command: &Command,
        (sends, receives): (SendRing, ReceiveRing),
    ) -> Outcome {
        self.execute(engine, fabric, command)?;
        let number = command.modifier & LOW_24;
        let qp = engine.resources.qps.get_mut(&number);
        qp.ok_or(Failure::NoSuchResource)?.receive_ring = Some(receives);
        self.send_rings.insert(number, sends);
        Ok(())
    }

    /// Runs `QUERY_QP`, or a command that changes a QP's state.
    pub fn execute(
        &mut self,
        engine: &mut Engine,
        fabric: &mut Fabric,
        command: &Command,
    ) -> Outcome {
        match command.opcode {
            op::QUERY_QP => {}
            op::ANY2RST => drop(self.send_rings.remove(&(command.modifier & LOW_24))),
            _ => {
                let context: Parameters = engine.inbox(command)?;
                if usize::from(context[at::PKEY_INDEX]) >= Model::Mlx4.pkeys() {
                    return Err(Failure::BadParameter);
                }
            }
        }
        self.contexts.execute(engine, fabric, command, &LAYOUT)
    }

    /// Takes the send doorbell of a QP, rung in this page.
    pub fn ring(&mut self, engine: &mut Engine, fabric: &mut Fabric, page: u32, number: u32) {
        let context = self.contexts.0.get(&number);
        let is_its_page = context.is_some_and(|context| context.be24(at::DOORBELL_PAGE) == page);
        let qp = engine.resources.qps.get(&number).filter(|_| is_its_page);
        let fetched = match (qp, self.send_rings.get_mut(&number)) {
            (Some(qp), Some(ring)) => ring.fetch(&engine.memory, qp.transport),
            _ => Err("the QP is in Reset, or has another page"),
        };
        match fetched {
            Ok(sends) => engine.post_sends(fabric, number, sends),
            Err(why) => engine.refuse(format_args!("the send doorbell of QP {number:#x}: {why}")),
        }
    }
}
