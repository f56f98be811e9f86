// SPDX-License-Identifier: GPL-2.0

//! Receive requests: finding, filling and completing them.

use super::memory::{Buffer, GuestMemory};
use super::queue::{Completed, Completion};
use super::work::{Syndrome, SEGMENT};
use super::Engine;
use crate::bytes::Fields;

/// The key that ends a scatter list that is shorter than its request.
const END_OF_LIST: u32 = 0x100;

pub struct Receive {
    /// What the completion names the request by.
    pub id: u32,
    pub segments: Vec<u8>,
}

/// What a receive's completion says of the message.
#[derive(Clone, Copy, Default)]
pub struct Received {
    pub length: usize,
    pub source_qp: u32,
    pub slid: u16,
    pub sl: u8,
    pub path_bits: u8,
    pub grh: bool,
    /// The P_Key in the port's table that matched, on QP0 and QP1 only.
    pub pkey: Option<u16>,
    pub pkey_index: u16,
    pub immediate: Option<u32>,
    /// The key that the message invalidated.
    pub invalidated: Option<u32>,
    pub by_rdma: bool,
    pub solicited: bool,
}

/// A ConnectX's receive queue. It has no doorbell: the driver only counts its requests in a record in memory.
#[derive(Clone)]
pub struct ReceiveRing {
    buffer: Buffer,
    entries: u32,
    stride: usize,
    record: u64,
    taken: u16,
}

impl ReceiveRing {
    pub fn new(buffer: Buffer, log_entries: u8, stride: usize, record: u64) -> Self {
        Self {
            buffer,
            entries: 1 << log_entries.min(16),
            stride,
            record,
            taken: 0,
        }
    }

    fn take(&mut self, memory: &GuestMemory) -> Result<Option<Receive>, &'static str> {
        let record = memory
            .load::<4>(self.record)
            .ok_or("its record is not in memory")?;
        match u32::from(record.be16(2).wrapping_sub(self.taken)) {
            0 => return Ok(None),
            waiting if waiting > self.entries => return Err("overrun"),
            _ => {}
        }
        let id = u32::from(self.taken);
        let offset = u64::from(id % self.entries) * self.stride as u64;
        let mut segments =
            (self.buffer.read(memory, offset, self.stride)).ok_or("it is not in memory")?;
        let used =
            (segments.chunks_exact(SEGMENT)).take_while(|segment| segment.be32(4) != END_OF_LIST);
        segments.truncate(used.count() * SEGMENT);
        self.taken = self.taken.wrapping_add(1);
        Ok(Some(Receive { id, segments }))
    }
}

impl Engine {
    /// The receive that a QP's next message would fill.
    pub(super) fn next_receive(&mut self, number: u32) -> Option<&Receive> {
        let qp = self.resources.qps.get_mut(&number)?;
        if let Some(ring) = qp.receive_ring.as_mut().filter(|_| qp.receives.is_empty()) {
            match ring.take(&self.memory) {
                Ok(receive) => qp.receives.extend(receive),
                Err(why) => self.refuse(format_args!("the receive queue of QP {number:#x}: {why}")),
            }
        }
        self.resources.qps.get(&number)?.receives.front()
    }

    /// Fills the receive that [`Engine::next_receive`] found, and completes it. The QP fails if it cannot be filled.
    pub(super) fn finish_receive(
        &mut self,
        number: u32,
        data: &[u8],
        received: Received,
    ) -> Result<(), Syndrome> {
        let qp = self.resources.qps.get(&number);
        let filled = qp.and_then(|qp| Some(self.scatter(qp, &qp.receives.front()?.segments, data)));
        let filled = filled.ok_or(Syndrome::LocalOperation)?;
        self.complete_receive(number, received, filled.map(|()| received.length));
        if let Err(syndrome) = filled {
            self.refuse(format_args!("a receive on QP {number:#x}: {syndrome:?}"));
            self.counts.error_completions += 1;
            self.fail_qp(number);
        }
        filled
    }

    pub(super) fn flush_receives(&mut self, number: u32) {
        while self.next_receive(number).is_some() {
            self.complete_receive(number, Received::default(), Err(Syndrome::Flushed));
        }
    }

    fn complete_receive(
        &mut self,
        number: u32,
        received: Received,
        outcome: Result<usize, Syndrome>,
    ) {
        let qp = self.resources.qps.get_mut(&number);
        let first = qp.and_then(|qp| Some((qp.attributes.receive_cq, qp.receives.pop_front()?)));
        if let Some((cq, receive)) = first {
            let completion = Completion {
                qp: number,
                id: receive.id,
                of: Completed::Receive(received),
                outcome,
            };
            self.push_completion(cq, &completion);
        }
    }
}
