// SPDX-License-Identifier: GPL-2.0

//! Fetches work requests at a doorbell.
//!
//! A queue is a linked list, in which a request's size and opcode are in its predecessor or in the doorbell. The
//! driver may reuse a request once it is complete, so a doorbell's whole chain is copied first.

use super::{qp::at, Tavor};
use crate::bytes::Fields;
use crate::hca::datagram::{Destination, Route};
use crate::hca::qp::{Qp, Transport};
use crate::hca::work::{Remote, Send, Syndrome, Work, SEGMENT};
use crate::hca::{memory::Right, receive::Receive, Engine};

pub mod opcode {
    pub const RDMA_WRITE: u8 = 0x08;
    pub const RDMA_WRITE_IMMEDIATE: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_IMMEDIATE: u8 = 0x0b;
    pub const RDMA_READ: u8 = 0x10;
}

const SIZE_MASK: u32 = 0x3f;
/// In a link: the next request has a doorbell of its own.
const OWN_DOORBELL: u32 = 1 << 7;
const SIGNALLED: u8 = 1 << 3;
const SOLICITED: u8 = 1 << 1;
/// In the flags of a send on QP0 or QP1: the source LID is to be left as it is.
const KEEP_SLID: u32 = 1 << 16;
const UD_SEGMENT: usize = 48;
const ADDRESS_VECTOR: usize = 32;
const MAX_QUEUE: usize = 1 << 16;

/// What a request asks for, and its data segments.
fn decode<'a>(
    engine: &Engine,
    qp: &Qp,
    opcode: u8,
    request: &'a [u8],
) -> Result<(Work, &'a [u8]), Syndrome> {
    use opcode::*;
    let body = &request[SEGMENT..];
    let split = |size| body.split_at_checked(size).ok_or(Syndrome::LocalOperation);
    Ok(match (qp.transport, opcode) {
        (Transport::Management, SEND | SEND_IMMEDIATE) => {
            let keep_slid = request.be32(8) & KEEP_SLID != 0;
            (Work::Packet { keep_slid }, body)
        }
        (Transport::Datagram, SEND | SEND_IMMEDIATE) => {
            let (segment, data) = split(UD_SEGMENT)?;
            let at = qp.pointer(segment.be32(4), segment.be64(8));
            let vector =
                (engine.read(at, ADDRESS_VECTOR, Right::Local)).ok_or(Syndrome::LocalProtection)?;
            let destination = Destination {
                lid: vector.be16(6),
                path_bits: vector[5] & 0x7f,
                sl: vector[12] >> 4,
                qp: segment.be24(32),
                qkey: segment.be32(36),
                route: (vector[5] & 0x80 != 0).then(|| Route {
                    class_and_flow: vector.be32(12),
                    hop_limit: vector[11],
                    gid: vector.array(16),
                }),
            };
            (Work::Datagram(destination), data)
        }
        (Transport::Reliable, SEND | SEND_IMMEDIATE) => (Work::Message { invalidate: None }, body),
        (Transport::Reliable, RDMA_WRITE | RDMA_WRITE_IMMEDIATE | RDMA_READ) => {
            let (remote, data) = split(SEGMENT)?;
            let work = if opcode == RDMA_READ {
                Work::Read
            } else {
                Work::Write
            };
            (work(Remote::parse(remote)), data)
        }
        _ => return Err(Syndrome::LocalOperation),
    })
}

impl Tavor {
    /// The address and the bytes of the request to which a link leads. It has at least one segment.
    fn fetch(
        &self,
        engine: &mut Engine,
        number: u32,
        link: u32,
        size: u32,
    ) -> Option<(u32, Vec<u8>)> {
        let (address, size) = (link & !SIZE_MASK, (size & SIZE_MASK) as usize * SEGMENT);
        let qp = engine.resources.qps.get(&number).zip(self.qps.get(&number));
        let bytes = qp
            .filter(|(qp, _)| size > 0 && qp.sends.len().max(qp.receives.len()) < MAX_QUEUE)
            .and_then(|(qp, context)| {
                let at = qp.pointer(context.be32(at::QUEUE_KEY), address.into());
                engine.read(at, size, Right::Local)
            });
        if bytes.is_none() {
            engine.refuse(format_args!(
                "QP {number:#x} cannot take the request at {address:#x}"
            ));
        }
        Some((address, bytes?))
    }

    pub(super) fn fetch_sends(
        &self,
        engine: &mut Engine,
        number: u32,
        mut link: u32,
        mut size: u32,
    ) -> Vec<Send> {
        let mut chain = Vec::new();
        while let Some((id, bytes)) = self.fetch(engine, number, link, size) {
            let opcode = (link & 0x1f) as u8;
            (link, size) = (bytes.be32(0), bytes.be32(4));
            let (work, segments) = decode(engine, &engine.resources.qps[&number], opcode, &bytes)
                .unwrap_or_else(|syndrome| (Work::Malformed(syndrome), &[]));
            let chained = size & SIZE_MASK != 0 && size & OWN_DOORBELL == 0;
            let has_immediate = matches!(
                opcode,
                opcode::SEND_IMMEDIATE | opcode::RDMA_WRITE_IMMEDIATE
            );
            chain.push(Send {
                id,
                opcode,
                work,
                signalled: (bytes[11] | self.qps[&number][at::SEND_FLAGS]) & SIGNALLED != 0,
                solicited: bytes[11] & SOLICITED != 0,
                immediate: has_immediate.then(|| bytes.be32(12)),
                segments: segments.to_vec(),
                chained,
            });
            if !chained || chain.len() >= MAX_QUEUE {
                break;
            }
        }
        chain
    }

    pub(super) fn post_receives(&self, engine: &mut Engine, number: u32, mut link: u32, count: u8) {
        let mut size = link;
        for _ in 0..if count == 0 { 256 } else { count.into() } {
            let Some((id, mut bytes)) = self.fetch(engine, number, link, size) else {
                break;
            };
            (link, size) = (bytes.be32(0), bytes.be32(4));
            let segments = bytes.split_off(SEGMENT);
            if let Some(qp) = engine.resources.qps.get_mut(&number) {
                qp.receives.push_back(Receive { id, segments });
            }
        }
        engine.flush(number);
    }
}
