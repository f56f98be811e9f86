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
    wc: &'a sys::ib_wc,
    grh: &'a [u8; GRH_SIZE],
    /// The packet, without its GRH. It may be too short for a MAD.
    pub bytes: &'a [u8],
}

impl Reception<'_> {
    /// Writes down how it arrived.
    #[inline(always)]
    pub fn write_arrival(&self, place: &mut MaybeUninit<Arrival>) {
        Arrival::write(place, self.wc, Some(self.grh));
    }
}

/// Why a receive brought no packet.
pub enum NoPacket {
    /// The device gave the buffer back unused: the QP has stopped receiving.
    Flushed,
    /// The device reported an error.
    Failed,
}

#[derive(Zeroable)]
struct Scratch {
    completions: [sys::ib_wc; BATCH],
    requests: [(sys::ib_recv_wr, sys::ib_sge); BATCH],
}

/// The receive side of a [`QueuePair`].
///
/// # Invariants
///
/// The device does not own the slots in `idle`, nor those of the `unread` completions.
pub struct ReceiveQueue {
    qp: Arc<QueuePair>,
    scratch: KBox<Scratch>,
    idle: KVec<u16>,
    /// The completions from the last poll that are still to be given out.
    unread: core::ops::Range<usize>,
    epoch: u32,
}

// SAFETY: The pointers in the scratch space are followed only within one call.
unsafe impl Send for ReceiveQueue {}

impl ReceiveQueue {
    pub(super) fn new(qp: Arc<QueuePair>) -> Result<Self> {
        let mut this = Self {
            scratch: KBox::zeroed(GFP_KERNEL)?,
            idle: KVec::with_capacity(qp.receive_slots.count().into(), GFP_KERNEL)?,
            unread: 0..0,
            epoch: 0,
            qp,
        };
        this.take_all_slots();
        Ok(this)
    }

    /// Takes up to [`BATCH`] completions, and tells how many.
    #[inline]
    pub fn poll(&mut self) -> usize {
        self.unread = 0..(self.qp.receive_cq).poll(self.qp.port(), &mut self.scratch.completions);
        self.unread.end
    }

    /// The next of the receives that were polled. Take them all before polling again.
    #[inline(always)]
    pub fn next_reception(&mut self) -> Option<Result<Reception<'_>, NoPacket>> {
        let (wc, index) = loop {
            let wc = self.scratch.completions.get(self.unread.next()?)?;
            if let Some(index) = slot_of(wc, self.epoch) {
                break (wc, index);
            }
        };
        // There is room for every slot, and each completes once.
        let _ = self.idle.push_within_capacity(index);
        let slots = &self.qp.receive_slots;
        let slot = slots.get(index)?;
        slots.take(slot);
        match wc.status {
            sys::IB_WC_SUCCESS => {}
            sys::IB_WC_WR_FLUSH_ERR => return Some(Err(NoPacket::Flushed)),
            _ => return Some(Err(NoPacket::Failed)),
        }
        // SAFETY: The device has finished with the slot, and it is not posted again while `self` is
        // borrowed.
        let bytes = unsafe { core::slice::from_raw_parts(slot.cpu.as_ptr(), slots.size()) };
        let bytes = bytes
            .get(..(wc.byte_len as usize).max(GRH_SIZE))
            .unwrap_or(bytes);
        let (grh, bytes) = bytes.split_first_chunk()?;
        Some(Ok(Reception { wc, grh, bytes }))
    }

    /// Posts every buffer that the device does not have.
    #[inline]
    pub fn refill(&mut self) -> Result {
        while !self.idle.is_empty() {
            self.post_batch()?;
        }
        Ok(())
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
            self.take_all_slots();
        }
    }

    fn take_all_slots(&mut self) {
        self.idle.clear();
        for slot in 0..self.qp.receive_slots.count() {
            let _ = self.idle.push_within_capacity(slot);
        }
    }

    /// Posts the last few idle slots as one chain.
    #[inline]
    fn post_batch(&mut self) -> Result {
        let slots = &self.qp.receive_slots;
        let post = self.qp.port().operations().post_recv.ok_or(EOPNOTSUPP)?;
        let kept = self.idle.len().saturating_sub(BATCH);
        let batch = self.idle.get(kept..).unwrap_or(&[]);
        // The chain runs backwards, so that the slots which the driver refuses stay a prefix.
        let mut first = null_mut();
        for (&index, (request, sge)) in batch.iter().zip(&mut self.scratch.requests) {
            let slot = slots.get(index).ok_or(EINVAL)?;
            slots.give(slot);
            (sge.addr, sge.length, sge.lkey) = (slot.dma, slots.size() as u32, self.qp.lkey);
            (request.next, request.sg_list, request.num_sge) = (first, sge, 1);
            request.__bindgen_anon_1.wr_id = work_id(self.epoch, index);
            first = request;
        }
        let mut refused = null();
        // SAFETY: The chain is valid during the call, and its slots are mapped while the QP lives.
        let result = to_result(unsafe { post(self.qp.as_raw(), first, &raw mut refused) });
        let mut requests = self.scratch.requests.iter();
        let unposted = match result {
            Ok(()) => 0,
            Err(_) => (requests.position(|(request, _)| core::ptr::eq(request, refused)))
                .map_or(0, |index| index.saturating_add(1)),
        };
        self.idle.truncate(kept.saturating_add(unposted));
        result
    }
}
