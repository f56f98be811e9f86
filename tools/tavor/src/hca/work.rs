// SPDX-License-Identifier: GPL-2.0

//! Work requests: fetching them at a doorbell, moving their data, and completing them.
//!
//! A queue is a linked list, in which a request's size and opcode are in its predecessor or in the doorbell. The
//! driver may reuse a request once it is complete, so a doorbell's whole chain is copied first.

use super::memory::{Pointer, Right};
use super::qp::{at, Qp, State, Transport};
use super::{queue::Entry, Hca};
use crate::bytes::Fields;
use crate::fabric::Fabric;

pub mod opcode {
    pub const RDMA_WRITE: u8 = 0x08;
    pub const RDMA_WRITE_IMMEDIATE: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_IMMEDIATE: u8 = 0x0b;
    pub const RDMA_READ: u8 = 0x10;
}

/// Requests are made of segments of this size. The first links to the next request.
pub const SEGMENT: usize = 16;
pub const MAX_MESSAGE: usize = 1 << 30;

const SIZE_MASK: u32 = 0x3f;
/// In a link: the next request has a doorbell of its own.
const OWN_DOORBELL: u32 = 1 << 7;
const SIGNALLED: u8 = 1 << 3;
const SOLICITED: u8 = 1 << 1;
const INLINE: u32 = 1 << 31;
const MAX_QUEUE: usize = 1 << 16;

/// Why a request failed; the value is the completion's syndrome.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Syndrome {
    LocalLength = 0x01,
    LocalOperation = 0x02,
    LocalProtection = 0x04,
    Flushed = 0x05,
    RemoteInvalidRequest = 0x12,
    RemoteAccess = 0x13,
    RemoteOperation = 0x14,
    RetriesExceeded = 0x15,
    RnrRetriesExceeded = 0x16,
}

#[derive(Clone)]
pub struct Send {
    address: u32,
    pub opcode: u8,
    /// At least one segment.
    pub bytes: Vec<u8>,
    ends_chain: bool,
}

impl Send {
    pub fn flags(&self) -> u32 {
        self.bytes.be32(8)
    }

    pub fn solicited(&self) -> bool {
        self.flags() as u8 & SOLICITED != 0
    }

    pub fn immediate(&self) -> Option<u32> {
        matches!(
            self.opcode,
            opcode::SEND_IMMEDIATE | opcode::RDMA_WRITE_IMMEDIATE
        )
        .then(|| self.bytes.be32(12))
    }

    /// The `size` bytes that the transport puts after the link, and the data segments after those.
    pub fn split(&self, size: usize) -> Result<(&[u8], &[u8]), Syndrome> {
        self.bytes[SEGMENT..]
            .split_at_checked(size)
            .ok_or(Syndrome::LocalOperation)
    }
}

pub struct Receive {
    address: u32,
    segments: Vec<u8>,
}

impl Receive {
    pub fn capacity(&self) -> usize {
        capacity(&self.segments)
    }
}

/// How many bytes a scatter list holds.
pub fn capacity(segments: &[u8]) -> usize {
    segments
        .chunks_exact(SEGMENT)
        .map(|segment| segment.be32(0) as usize)
        .sum()
}

/// What a receive's completion says.
#[derive(Default)]
pub struct Received {
    pub length: usize,
    pub source_qp: u32,
    pub slid: u16,
    pub sl: u8,
    pub path_bits: u8,
    pub grh: bool,
    pub pkey_index: u16,
    pub immediate: Option<u32>,
    pub by_rdma: bool,
    pub solicited: bool,
}

fn segment_pointer(qp: &Qp, segment: &[u8]) -> Pointer {
    qp.pointer(segment.be32(4), segment.be64(8))
}

fn completion(qp: u32, request: u32) -> Entry {
    let mut entry = Entry::default();
    entry.put32(0, qp);
    entry.put32(24, request);
    entry
}

impl Hca {
    fn fetch(&self, qp: &Qp, link: u32, size: u32) -> Option<(u32, Vec<u8>)> {
        let (address, size) = (link & !SIZE_MASK, (size & SIZE_MASK) as usize * SEGMENT);
        let at = qp.pointer(qp.context.be32(at::QUEUE_KEY), address.into());
        self.read(at, size, Right::Local)
            .filter(|_| size > 0)
            .map(|bytes| (address, bytes))
    }

    pub(super) fn post_sends(
        &mut self,
        fabric: &mut Fabric,
        number: u32,
        mut link: u32,
        mut size: u32,
    ) {
        let Some(qp) = self.context.qps.get(&number) else {
            return;
        };
        let mut chain = Vec::new();
        while let Some((address, bytes)) = self.fetch(qp, link, size) {
            let opcode = (link & 0x1f) as u8;
            (link, size) = (bytes.be32(0), bytes.be32(4));
            let ends_chain = size & SIZE_MASK == 0 || size & OWN_DOORBELL != 0;
            chain.push(Send {
                address,
                opcode,
                bytes,
                ends_chain,
            });
            if ends_chain || qp.sends.len() + chain.len() >= MAX_QUEUE {
                break;
            }
        }
        self.context
            .qps
            .entry(number)
            .and_modify(|qp| qp.sends.extend(chain));
        self.run_sends(fabric, number);
    }

    pub(super) fn post_receives(&mut self, number: u32, mut link: u32, count: u8) {
        let mut size = link;
        for _ in 0..if count == 0 { 256 } else { count.into() } {
            let qp = self
                .context
                .qps
                .get(&number)
                .filter(|qp| qp.receives.len() < MAX_QUEUE);
            let Some((address, mut bytes)) = qp.and_then(|qp| self.fetch(qp, link, size)) else {
                break;
            };
            (link, size) = (bytes.be32(0), bytes.be32(4));
            let receive = Receive {
                address,
                segments: bytes.split_off(SEGMENT),
            };
            self.context
                .qps
                .entry(number)
                .and_modify(|qp| qp.receives.push_back(receive));
        }
        self.flush(number);
    }

    /// Sends a QP's datagrams. Connected sends involve two HCAs, and are left to [`super::run_connected`].
    pub(super) fn run_sends(&mut self, fabric: &mut Fabric, number: u32) {
        self.flush(number);
        while let Some((qp, send)) = self.next_send(number) {
            if qp.transport == Transport::Reliable {
                self.context.busy.insert(number);
                return;
            }
            let (transport, packet) = (qp.transport, self.build_datagram(fabric, number, qp, send));
            self.finish_send(
                number,
                packet
                    .as_ref()
                    .map(|packet| packet.payload.len())
                    .map_err(|error| *error),
            );
            if let Ok(packet) = packet {
                *if transport == Transport::Raw {
                    &mut self.counts.mads_sent
                } else {
                    &mut self.counts.ud_sent
                } += 1;
                fabric.send(self.port, packet);
            }
        }
    }

    pub(super) fn next_send(&self, number: u32) -> Option<(&Qp, &Send)> {
        let qp = self
            .context
            .qps
            .get(&number)
            .filter(|qp| qp.state == State::ReadyToSend)?;
        Some((qp, qp.sends.front()?))
    }

    pub(super) fn gather(&self, qp: &Qp, mut segments: &[u8]) -> Result<Vec<u8>, Syndrome> {
        let mut data = Vec::new();
        while segments.len() >= SEGMENT {
            let length = (segments.be32(0) & !INLINE) as usize;
            if data.len() + length > MAX_MESSAGE {
                return Err(Syndrome::LocalLength);
            }
            if segments.be32(0) & INLINE == 0 {
                let part = self.read(segment_pointer(qp, segments), length, Right::Local);
                data.extend(part.ok_or(Syndrome::LocalProtection)?);
                segments = &segments[SEGMENT..];
            } else {
                data.extend(
                    segments
                        .get(4..4 + length)
                        .ok_or(Syndrome::LocalOperation)?,
                );
                segments = &segments[(4 + length).next_multiple_of(SEGMENT)..];
            }
        }
        Ok(data)
    }

    pub(super) fn scatter(
        &self,
        qp: &Qp,
        segments: &[u8],
        mut data: &[u8],
    ) -> Result<(), Syndrome> {
        for segment in segments.chunks_exact(SEGMENT) {
            let (part, rest) = data.split_at(data.len().min(segment.be32(0) as usize));
            self.write(segment_pointer(qp, segment), part, Right::LocalWrite)
                .ok_or(Syndrome::LocalProtection)?;
            data = rest;
        }
        data.is_empty().then_some(()).ok_or(Syndrome::LocalLength)
    }

    /// Completes a QP's first send, with the length that it moved or the reason that it failed.
    pub(super) fn finish_send(&mut self, number: u32, outcome: Result<usize, Syndrome>) {
        let Some(qp) = self.context.qps.get_mut(&number) else {
            return;
        };
        qp.stalled = None;
        match outcome {
            Ok(length) => {
                let signalled = |send: &Send| {
                    (send.flags() as u8 | qp.context[at::SEND_FLAGS]) & SIGNALLED != 0
                };
                if let Some(send) = qp.sends.pop_front().filter(signalled) {
                    let (cq, mut entry) = (
                        qp.context.be24(at::SEND_CQ),
                        completion(number, send.address),
                    );
                    entry.put32(20, length as u32);
                    entry.put(28, &[send.opcode, 0x80]);
                    self.push_completion(cq, &entry, false);
                }
            }
            Err(syndrome) => {
                qp.state = if qp.transport == Transport::Reliable {
                    State::Error
                } else {
                    State::SendError
                };
                self.fail_send_chain(number, syndrome);
                self.flush(number);
            }
        }
    }

    /// Fills a QP's first receive with `data`, and completes it. The QP fails if it cannot be filled.
    pub(super) fn finish_receive(
        &mut self,
        number: u32,
        data: &[u8],
        received: &Received,
    ) -> Result<(), Syndrome> {
        let receive = self
            .context
            .qps
            .get_mut(&number)
            .and_then(|qp| qp.receives.pop_front());
        let (qp, receive) = self
            .context
            .qps
            .get(&number)
            .zip(receive)
            .ok_or(Syndrome::LocalOperation)?;
        let (cq, mut entry) = (
            qp.context.be24(at::RECEIVE_CQ),
            completion(number, receive.address),
        );
        if let Err(syndrome) = self.scatter(qp, &receive.segments, data) {
            self.push_failure(cq, entry, false, syndrome);
            self.fail_qp(number);
            return Err(syndrome);
        }
        entry.put32(8, received.source_qp);
        entry.put(
            12,
            &[
                received.sl << 4,
                (u8::from(received.grh) << 7) | received.path_bits,
            ],
        );
        entry.put16(14, received.slid);
        entry.put32(
            16,
            received
                .immediate
                .unwrap_or(u32::from(received.pkey_index) << 16),
        );
        entry.put32(20, received.length as u32);
        // The BTH opcode of a message that fits one packet.
        entry[28] =
            if received.by_rdma { 0x0a } else { 0x04 } + u8::from(received.immediate.is_some());
        self.push_completion(cq, &entry, received.solicited);
        Ok(())
    }

    pub(super) fn fail_qp(&mut self, number: u32) {
        self.context
            .qps
            .entry(number)
            .and_modify(|qp| qp.state = State::Error);
        self.flush(number);
    }

    /// Fails whatever is queued on a QP whose state does not let it run.
    pub(super) fn flush(&mut self, number: u32) {
        let state = self.context.qps.get(&number).map(|qp| qp.state);
        if matches!(state, Some(State::SendError | State::Error)) {
            while self.fail_send_chain(number, Syndrome::Flushed).is_some() {}
        }
        if let Some(qp) = self
            .context
            .qps
            .get_mut(&number)
            .filter(|qp| qp.state == State::Error)
        {
            let cq = qp.context.be24(at::RECEIVE_CQ);
            for receive in std::mem::take(&mut qp.receives) {
                self.push_failure(
                    cq,
                    completion(number, receive.address),
                    false,
                    Syndrome::Flushed,
                );
            }
        }
    }

    /// Fails the first send. From that one entry, the driver makes up flushes for the rest of its doorbell's chain.
    fn fail_send_chain(&mut self, number: u32, syndrome: Syndrome) -> Option<()> {
        let qp = self.context.qps.get_mut(&number)?;
        let (cq, entry) = (
            qp.context.be24(at::SEND_CQ),
            completion(number, qp.sends.front()?.address),
        );
        while qp.sends.pop_front().is_some_and(|send| !send.ends_chain) {}
        self.push_failure(cq, entry, true, syndrome);
        Some(())
    }

    fn push_failure(&mut self, cq: u32, mut entry: Entry, send: bool, syndrome: Syndrome) {
        self.counts.error_completions += u64::from(syndrome != Syndrome::Flushed);
        entry[16] = syndrome as u8;
        entry[28] = 0xfe | u8::from(send);
        self.push_completion(cq, &entry, true);
    }
}
