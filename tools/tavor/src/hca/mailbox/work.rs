// SPDX-License-Identifier: GPL-2.0

//! Send requests. Each starts with a control segment, which has its flags and its immediate data.

use crate::bytes::Fields;
use crate::hca::datagram::{Destination, Route};
use crate::hca::qp::Transport;
use crate::hca::work::{Remote, Send, Syndrome, Work, SEGMENT};

pub mod opcode {
    pub const RDMA_WRITE: u8 = 0x08;
    pub const RDMA_WRITE_IMMEDIATE: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_IMMEDIATE: u8 = 0x0b;
    pub const RDMA_READ: u8 = 0x10;
}

pub const SIGNALLED: u8 = 1 << 3;
const SOLICITED: u8 = 1 << 1;
/// In the flags of a send on QP0 or QP1: the source LID is to be left as it is.
const KEEP_SLID: u32 = 1 << 16;
const UD_SEGMENT: usize = 48;

/// What a request asks for, and its data segments.
pub type Decoded<'a> = Result<(Work, &'a [u8]), Syndrome>;

/// Decodes the requests that both cards know. `vector` finds the 32-byte address vector of a datagram's segment.
pub fn decode(
    transport: Transport,
    opcode: u8,
    request: &[u8],
    vector: impl FnOnce(&[u8]) -> Option<Vec<u8>>,
) -> Decoded<'_> {
    use opcode::*;
    let body = &request[SEGMENT..];
    let split = |size| body.split_at_checked(size).ok_or(Syndrome::LocalOperation);
    Ok(match (transport, opcode) {
        (Transport::Management, SEND | SEND_IMMEDIATE) => {
            let keep_slid = request.be32(8) & KEEP_SLID != 0;
            (Work::Packet { keep_slid }, body)
        }
        (Transport::Datagram, SEND | SEND_IMMEDIATE) => {
            let (segment, data) = split(UD_SEGMENT)?;
            let vector = vector(segment).ok_or(Syndrome::LocalProtection)?;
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

/// Puts a decoded request in the engine's terms.
pub fn send(id: u32, opcode: u8, request: &[u8], decoded: Decoded<'_>) -> Send {
    let (work, segments) = decoded.unwrap_or_else(|syndrome| (Work::Malformed(syndrome), &[]));
    let has_immediate = matches!(
        opcode,
        opcode::SEND_IMMEDIATE | opcode::RDMA_WRITE_IMMEDIATE
    );
    Send {
        id,
        opcode,
        work,
        signalled: request[11] & SIGNALLED != 0,
        solicited: request[11] & SOLICITED != 0,
        immediate: has_immediate.then(|| request.be32(12)),
        segments: segments.to_vec(),
        chained: false,
    }
}
