// SPDX-License-Identifier: GPL-2.0

//! Fetches and decodes send requests.
//!
//! A send queue is a ring of blocks. A request takes one or more, and may wrap. The driver counts the blocks that it
//! has filled in a record in memory, and the doorbell only says which QP to look at.

use super::objects::{key, region};
use super::{qp::Context, Mlx5};
use crate::bytes::Fields;
use crate::fabric::Fabric;
use crate::hca::datagram::{Destination, Route};
use crate::hca::memory::{Buffer, GuestMemory};
use crate::hca::qp::{Qp, Transport};
use crate::hca::work::{Remote, Send, Syndrome, Work, SEGMENT};
use crate::hca::Engine;

pub mod opcode {
    pub const NOP: u8 = 0x00;
    pub const SEND_INVALIDATE: u8 = 0x01;
    pub const RDMA_WRITE: u8 = 0x08;
    pub const RDMA_WRITE_IMMEDIATE: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_IMMEDIATE: u8 = 0x0b;
    pub const RDMA_READ: u8 = 0x10;
    /// Changes a memory key.
    pub const UMR: u8 = 0x25;
}

pub const BLOCK: usize = 64;

/// In the control segment: the flags, and the word that is immediate data or a key.
const FLAGS: usize = 11;
const SIGNALLED: u8 = 1 << 3;
const SOLICITED: u8 = 1 << 1;
const OPERAND: usize = 12;

const ADDRESS_VECTOR: usize = 48;
const HAS_GRH: u32 = 1 << 30;

/// A UMR request has a control segment of its own, a key's context, and then the pages.
const UMR_CONTROL: usize = 48;
const KEY_CONTEXT: usize = 64;
const PAGES_INLINE: u8 = 1 << 7;
/// In the mask of what changes: whether the key is free. Every request but one for part of a region has it.
const CHANGES_FREE: u64 = 1 << 29;
/// The low bits of a page's address allow reads and writes.
const PAGE_FLAGS: u64 = 3;

pub struct SendRing {
    buffer: Buffer,
    blocks: u32,
    record: u64,
    /// The count of blocks that have been fetched.
    fetched: u16,
}

impl SendRing {
    pub fn new(buffer: Buffer, blocks: u32, record: u64) -> Self {
        Self {
            buffer,
            blocks,
            record,
            fetched: 0,
        }
    }

    pub fn rewind(&mut self) {
        self.fetched = 0;
    }

    fn block(&self, memory: &GuestMemory, count: u16) -> Result<Vec<u8>, &'static str> {
        let offset = u64::from(u32::from(count) % self.blocks) * BLOCK as u64;
        self.buffer
            .read(memory, offset, BLOCK)
            .ok_or("it is not in memory")
    }

    /// The requests that are new on the QP `number`, whose oldest unfinished one starts at the count `oldest`.
    fn fetch(
        &mut self,
        memory: &GuestMemory,
        number: u32,
        oldest: Option<u16>,
    ) -> Result<Vec<Vec<u8>>, &'static str> {
        let filled = memory
            .load::<4>(self.record)
            .ok_or("its record is not in memory")?
            .be16(2);
        if u32::from(filled.wrapping_sub(oldest.unwrap_or(self.fetched))) > self.blocks {
            return Err("overrun");
        }
        let mut requests = Vec::new();
        while self.fetched != filled {
            let mut request = self.block(memory, self.fetched)?;
            let size = usize::from(request[7] & 0x3f) * SEGMENT;
            let blocks = size.div_ceil(BLOCK) as u16;
            if request.be16(1) != self.fetched
                || request.be32(4) >> 8 != number
                || !(1..=filled.wrapping_sub(self.fetched)).contains(&blocks)
            {
                return Err("a request has a wrong index, QP or size");
            }
            for block in 1..blocks {
                request.extend(self.block(memory, self.fetched.wrapping_add(block))?);
            }
            request.truncate(size);
            requests.push(request);
            self.fetched = self.fetched.wrapping_add(blocks);
        }
        Ok(requests)
    }
}

fn split(bytes: &[u8], size: usize) -> Result<(&[u8], &[u8]), Syndrome> {
    bytes.split_at_checked(size).ok_or(Syndrome::LocalOperation)
}

fn destination(vector: &[u8]) -> Destination {
    Destination {
        qkey: vector.be32(0),
        qp: vector.be24(8),
        sl: vector[12] & 0xf,
        path_bits: vector[13] & 0x7f,
        lid: vector.be16(14),
        route: (vector.be32(28) & HAS_GRH != 0).then(|| Route {
            class_and_flow: (u32::from(vector[26]) << 20) | vector.be32(28) & 0xf_ffff,
            hop_limit: vector[27],
            gid: vector.array(32),
        }),
    }
}

/// Decodes the registration or invalidation of the key `name`.
fn change_key(
    engine: &Engine,
    qp: &Qp,
    any_domain: bool,
    name: u32,
    body: &[u8],
) -> Result<Work, Syndrome> {
    let (control, rest) = split(body, UMR_CONTROL)?;
    let (context, rest) = split(rest, KEY_CONTEXT)?;
    if control.be64(8) & CHANGES_FREE == 0 || control.be16(6) != 0 {
        return Err(Syndrome::LocalOperation);
    }
    let hand_over = |key, region| Work::HandOver {
        key,
        pd: key::PD.get(context),
        region,
    };
    if key::FREE.get(context) != 0 {
        return Ok(if any_domain {
            hand_over(name, None)
        } else {
            Work::Invalidate(name)
        });
    }
    let list = match control[0] & PAGES_INLINE {
        0 => engine.gather(qp, rest)?,
        _ => rest.to_vec(),
    };
    let pages = list.chunks_exact(8).map(|page| page.be64(0) & !PAGE_FLAGS);
    let page_size = 1 << key::LOG_PAGE_SIZE.get(context);
    let buffer = Buffer::paged(
        page_size,
        pages.collect(),
        context.be64(key::START) % page_size,
    );
    let whole = name & !0xff | key::LAST_BYTE.get(context);
    let region = region(context, buffer);
    Ok(if any_domain {
        hand_over(whole, Some(region))
    } else {
        Work::Register(whole, region)
    })
}

/// What a request asks for, and its data segments.
fn decode<'a>(
    engine: &Engine,
    qp: &Qp,
    any_domain: bool,
    request: &'a [u8],
) -> Result<(Work, &'a [u8]), Syndrome> {
    use opcode::*;
    let (opcode, operand, body) = (request[3], request.be32(OPERAND), &request[SEGMENT..]);
    Ok(match (qp.transport == Transport::Reliable, opcode) {
        (_, NOP) => (Work::Nothing, &[]),
        (false, SEND | SEND_IMMEDIATE) => {
            let (vector, data) = split(body, ADDRESS_VECTOR)?;
            (Work::Datagram(destination(vector)), data)
        }
        (true, SEND | SEND_IMMEDIATE | SEND_INVALIDATE) => {
            let invalidate = (opcode == SEND_INVALIDATE).then_some(operand);
            (Work::Message { invalidate }, body)
        }
        (true, RDMA_WRITE | RDMA_WRITE_IMMEDIATE | RDMA_READ) => {
            let (remote, data) = split(body, SEGMENT)?;
            let work = if opcode == RDMA_READ {
                Work::Read
            } else {
                Work::Write
            };
            (work(Remote::parse(remote)), data)
        }
        (true, UMR) => (change_key(engine, qp, any_domain, operand, body)?, &[]),
        _ => return Err(Syndrome::LocalOperation),
    })
}

fn send(engine: &Engine, qp: &Qp, any_domain: bool, request: &[u8]) -> Send {
    let (work, segments) = decode(engine, qp, any_domain, request)
        .unwrap_or_else(|syndrome| (Work::Malformed(syndrome), &[]));
    let has_immediate = matches!(
        request[3],
        opcode::SEND_IMMEDIATE | opcode::RDMA_WRITE_IMMEDIATE
    );
    Send {
        id: request.be16(1).into(),
        opcode: request[3],
        work,
        signalled: request[FLAGS] & SIGNALLED != 0,
        solicited: request[FLAGS] & SOLICITED != 0,
        immediate: has_immediate.then(|| request.be32(OPERAND)),
        segments: segments.to_vec(),
        chained: false,
    }
}

impl Mlx5 {
    pub(super) fn post_sends(&mut self, engine: &mut Engine, fabric: &mut Fabric, number: u32) {
        let any_domain = self.qps.get(&number).is_some_and(Context::manages_keys);
        let ring = self
            .qps
            .get_mut(&number)
            .and_then(|context| context.sends.as_mut());
        let sends = match ring.zip(engine.resources.qps.get(&number)) {
            Some((ring, qp)) => ring
                .fetch(
                    &engine.memory,
                    number,
                    qp.sends.front().map(|send| send.id as u16),
                )
                .map(|requests| {
                    requests
                        .iter()
                        .map(|request| send(engine, qp, any_domain, request))
                        .collect()
                }),
            None => Err("there is none, or the QP is in Reset"),
        };
        match sends {
            Ok(sends) => engine.post_sends(fabric, number, sends),
            Err(why) => engine.refuse(format_args!("the send queue of QP {number:#x}: {why}")),
        }
    }
}
