// SPDX-License-Identifier: GPL-2.0

//! The receive queue. It reuses its buffers, so a lack of memory can never empty it.

use super::{slot_of, work_id, QueuePair, Reset};
use crate::{
    address::{Arrival, GRH_SIZE},
    sys,
};
use core::{
    mem::MaybeUninit,
    ptr::{null, null_mut},
};
use kernel::{error::to_result, prelude::*, sync::Arc};

/// The most completions taken, or receives posted, in one call to the driver.
pub const BATCH: usize = 16;

/// A packet in its receive buffer.
pub struct Reception<'a> {
    /// How it arrived.
    pub arrival: &'a Arrival,
    /// The packet without its GRH, padded with zeros to the size of the port's largest MAD.
    pub buffer: &'a mut [u8],
    /// Its length, which may be too short for a MAD.
    pub len: usize,
}

/// Why a receive brought no packet.
pub enum NoPacket {
    /// The device gave the buffer back unused: the QP has stopped receiving.
    Flushed,
    /// The device reported an error.
    Failed,
}

/// The most buffers that may wait for [`ReceiveQueue::refill`]: a poll's, and some of earlier ones.
const MAX_IDLE: usize = BATCH + BATCH / 2;

#[derive(Zeroable)]
struct Scratch {
    completions: [sys::ib_wc; BATCH],
    /// A chain that runs backwards, so that any number of them can be posted as they are.
    requests: [(sys::ib_recv_wr, sys::ib_sge); MAX_IDLE],
}

/// The receive side of a [`QueuePair`].
///
/// # Invariants
///
/// The device does not own the slots of the `unread` completions, nor those of the first `idle`
/// requests; and if it `is_drained`, none at all.
pub struct ReceiveQueue {
    qp: Arc<QueuePair>,
    scratch: KBox<Scratch>,
    idle: usize,
    is_drained: bool,
    /// The completions from the last poll that are still to be given out.
    unread: core::ops::Range<usize>,
    /// That of the packet that was last given out.
    arrival: MaybeUninit<Arrival>,
    epoch: u32,
}

// SAFETY: The pointers in the scratch space point into it, or are never followed.
unsafe impl Send for ReceiveQueue {}

impl ReceiveQueue {
    pub(super) fn new(qp: Arc<QueuePair>) -> Result<Self> {
        let mut scratch = KBox::<Scratch>::zeroed(GFP_KERNEL)?;
        let mut previous = null_mut();
        for (request, sge) in &mut scratch.requests {
            (sge.length, sge.lkey) = (qp.receive_slots.size() as u32, qp.lkey);
            (request.next, request.sg_list, request.num_sge) = (previous, sge, 1);
            previous = request;
        }
        Ok(Self {
            scratch,
            idle: 0,
            is_drained: true,
            unread: 0..0,
            arrival: MaybeUninit::uninit(),
            epoch: 0,
            qp,
        })
    }

    /// Takes up to [`BATCH`] completions, and tells how many.
    #[inline]
    pub fn poll(&mut self) -> usize {
        self.unread = 0..(self.qp.receive_cq).poll(self.qp.port(), &mut self.scratch.completions);
        self.unread.end
    }

    /// The next of the receives that were polled. Before polling again, take them all, and
    /// [`Self::refill`] if half a [`BATCH`] is idle.
    #[inline(always)]
    pub fn next_reception(&mut self) -> Option<Result<Reception<'_>, NoPacket>> {
        let Scratch {
            completions,
            requests,
        } = &mut *self.scratch;
        let (wc, index) = loop {
            let wc = completions.get(self.unread.next()?)?;
            if let Some(index) = slot_of(wc, self.epoch) {
                break (wc, index);
            }
        };
        let slots = &self.qp.receive_slots;
        let slot = slots.get(index)?;
        slots.take(slot);
        if let Some((request, sge)) = requests.get_mut(self.idle) {
            (request.__bindgen_anon_1.wr_id, sge.addr) = (work_id(self.epoch, index), slot.dma);
            self.idle = self.idle.wrapping_add(1);
        }
        match wc.status {
            sys::IB_WC_SUCCESS => {}
            sys::IB_WC_WR_FLUSH_ERR => return Some(Err(NoPacket::Flushed)),
            _ => return Some(Err(NoPacket::Failed)),
        }
        // SAFETY: The device has finished with the slot, and it is not posted again while `self` is
        // borrowed.
        let bytes = unsafe { core::slice::from_raw_parts_mut(slot.cpu.as_ptr(), slots.size()) };
        let (grh, buffer) = bytes.split_first_chunk_mut()?;
        let len = (wc.byte_len as usize).saturating_sub(GRH_SIZE);
        match buffer.get_mut(len..) {
            Some([]) | None => {}
            Some(rest) => rest.fill(0),
        }
        Some(Ok(Reception {
            arrival: Arrival::write(&mut self.arrival, wc, Some(grh)),
            len: len.min(buffer.len()),
            buffer,
        }))
    }

    /// How many buffers the device does not have.
    #[inline]
    pub fn idle(&self) -> usize {
        self.idle
    }

    /// Posts every buffer that the device does not have. After an error only a reset brings them
    /// all back.
    #[inline]
    pub fn refill(&mut self) -> Result {
        match self.is_drained {
            true => self.post_all(),
            false => self.post_idle(),
        }
    }

    /// Asks for a wake-up at the next receive, and tells whether one has been missed.
    #[inline]
    pub fn arm(&self) -> bool {
        self.qp.receive_cq.arm(self.qp.port())
    }

    /// Takes every buffer back after a reset.
    pub fn reclaim(&mut self, reset: &Reset<'_>) {
        if reset.is_of(&self.qp) {
            self.epoch = self.epoch.wrapping_add(1);
            while self.poll() != 0 {}
            (self.idle, self.is_drained) = (0, true);
        }
    }

    #[cold]
    fn post_all(&mut self) -> Result {
        let qp = self.qp.clone();
        self.is_drained = false;
        for index in qp.receive_slots.ids() {
            let (request, sge) = self.scratch.requests.get_mut(self.idle).ok_or(EINVAL)?;
            request.__bindgen_anon_1.wr_id = work_id(self.epoch, index);
            sge.addr = qp.receive_slots.get(index).ok_or(EINVAL)?.dma;
            self.idle = self.idle.wrapping_add(1);
            if self.idle == BATCH {
                self.post_idle()?;
            }
        }
        self.post_idle()
    }

    #[inline(always)]
    fn post_idle(&mut self) -> Result {
        let idle = (self.scratch.requests.get(..core::mem::take(&mut self.idle))).unwrap_or(&[]);
        let Some((first, _)) = idle.last() else {
            return Ok(());
        };
        let post = self.qp.port().operations().post_recv.ok_or(EOPNOTSUPP)?;
        (self.qp.receive_slots).give(idle.iter().map(|(_, sge)| sge.addr));
        // SAFETY: The chain is valid during the call, and its slots are mapped while the QP lives.
        match unsafe { post(self.qp.as_raw(), first, &mut null()) } {
            0 => Ok(()),
            error => to_result(error),
        }
    }
}
