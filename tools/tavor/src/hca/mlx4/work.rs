// SPDX-License-Identifier: GPL-2.0

//! Send queues. A doorbell names only the QP: a request is there if its owner bit matches the ring's lap.

use super::icm::page_at;
use crate::bytes::Fields;
use crate::hca::mailbox::paged;
use crate::hca::mailbox::work::{self, send, Decoded};
use crate::hca::memory::{Buffer, GuestMemory, Region, Rights};
use crate::hca::qp::Transport;
use crate::hca::work::{Send, Syndrome, Work, SEGMENT};
use std::sync::atomic::{fence, Ordering};

/// The opcodes that a Tavor does not have.
const NOP: u8 = 0x00;
const SEND_INVALIDATE: u8 = 0x01;
const FAST_REGISTER: u8 = 0x19;
const LOCAL_INVALIDATE: u8 = 0x1b;

const REGISTER_SEGMENT: usize = 48;
/// The driver's limit on the pages of a fast registration.
const MAX_PAGES: u64 = 511;

pub struct SendRing {
    buffer: Buffer,
    entries: u32,
    stride: usize,
    /// How many requests have been fetched.
    taken: u32,
}

impl SendRing {
    pub fn new(buffer: Buffer, log_entries: u8, stride: usize) -> Self {
        Self {
            buffer,
            entries: 1 << log_entries,
            stride,
            taken: 0,
        }
    }

    /// The requests that the driver has handed over since the last call.
    pub fn fetch(
        &mut self,
        memory: &GuestMemory,
        transport: Transport,
    ) -> Result<Vec<Send>, &'static str> {
        let mut sends = Vec::new();
        while sends.len() < self.entries as usize {
            let offset = u64::from(self.taken % self.entries) * self.stride as u64;
            let read = |length| {
                (self.buffer.read(memory, offset, length)).ok_or("its ring is not in memory")
            };
            // The driver may be writing the next request, and turns its owner bit last.
            if (read(1)?[0] & 0x80 != 0) != (self.taken & self.entries != 0) {
                break;
            }
            fence(Ordering::Acquire);
            let slot = read(self.stride)?;
            let request = slot.get(..usize::from(slot[7] & 0x3f) * SEGMENT);
            let request = request.filter(|request| !request.is_empty());
            let request = request.ok_or("a request is empty, or longer than its stride")?;
            let opcode = request[3] & 0x1f;
            let decoded = decode(memory, transport, opcode, request);
            sends.push(send(self.taken, opcode, request, decoded));
            self.taken = self.taken.wrapping_add(1);
        }
        Ok(sends)
    }
}

fn decode<'a>(
    memory: &GuestMemory,
    transport: Transport,
    opcode: u8,
    request: &'a [u8],
) -> Decoded<'a> {
    let body = &request[SEGMENT..];
    let segment = |size: usize| body.get(..size).ok_or(Syndrome::LocalOperation);
    let work = match (transport, opcode) {
        (_, NOP) => Work::Nothing,
        (Transport::Reliable, SEND_INVALIDATE) => {
            let invalidate = Some(request.be32(12));
            return Ok((Work::Message { invalidate }, body));
        }
        (Transport::Reliable, LOCAL_INVALIDATE) => Work::Invalidate(segment(SEGMENT)?.be32(8)),
        (Transport::Reliable, FAST_REGISTER) => registration(memory, segment(REGISTER_SEGMENT)?),
        // A datagram's address vector is in the request.
        _ => return work::decode(transport, opcode, request, |segment| Some(segment.to_vec())),
    };
    Ok((work, &[]))
}

fn registration(memory: &GuestMemory, segment: &[u8]) -> Work {
    let (flags, list) = (segment.be32(0), segment.be64(8));
    let (start, length) = (segment.be64(16), segment.be64(24));
    let page = |index: u64| {
        page_at(
            memory,
            list.checked_add(8 * index).filter(|_| index < MAX_PAGES)?,
        )
    };
    let region = Region {
        pd: 0, // The engine puts in the QP's.
        rights: Rights {
            local_write: flags & (1 << 28) != 0,
            remote_read: flags & (1 << 29) != 0,
            remote_write: flags & (1 << 30) != 0,
        },
        start,
        length,
        buffer: paged(start, length, 1 << (segment[39] & 0x3f), page),
    };
    Work::Register(segment.be32(4), region)
}
