// SPDX-License-Identifier: GPL-2.0

//! The receive queue and the CQ. Buffers are reused, so a lack of memory can never empty the queue.

use super::{
    hardware::{Alert, Failure, Hardware, Reset, Step},
    SendQueue,
};
use crate::{
    address::{Arrival, GRH_SIZE},
    sys,
};
use core::{ops::Range, ptr::null};
use kernel::{error::to_result, prelude::*, sync::Arc};
use mad_proto::wire::HEADER_SIZE;

/// The most completions that one poll takes.
pub const BATCH: usize = 16;

/// Marks the id of a receive. The rest of a work request's id is its slot. A completion's opcode
/// cannot tell the queues apart, since it is undefined after an error.
const RECEIVE: u64 = 1 << 32;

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

/// The receive side of an open QP, and the CQ of both sides. Dropping it may sleep.
///
/// # Invariants
///
/// The device does not own the slots in `idle`, nor those of the completions that are unread.
pub struct ReceiveQueue {
    pub(super) hardware: Arc<Hardware>,
    completions: KBox<[sys::ib_wc; BATCH]>,
    /// The completions of the last poll that each side has yet to look at.
    unread_receives: Range<usize>,
    unread_sends: Range<usize>,
    /// The slots that wait for [`Self::refill`].
    idle: KVec<u16>,
    /// That of the packet that was last given out.
    arrival: Option<Arrival>,
}

// SAFETY: The pointers in the completions are never followed.
unsafe impl Send for ReceiveQueue {}

fn id_of(wc: &sys::ib_wc) -> u64 {
    // SAFETY: Any bits are a valid `u64`.
    unsafe { wc.__bindgen_anon_1.wr_id }
}

impl ReceiveQueue {
    pub(super) fn new(hardware: Arc<Hardware>) -> Result<Self> {
        Ok(Self {
            completions: KBox::zeroed(GFP_KERNEL)?,
            unread_receives: 0..0,
            unread_sends: 0..0,
            idle: KVec::with_capacity(hardware.pair.depths.receive as usize, GFP_KERNEL)?,
            arrival: None,
            hardware,
        })
    }

    /// Starts a QP that is new or reset, and posts every slot.
    pub(super) fn start(&mut self) -> Result<(), Failure> {
        self.hardware.start()?;
        self.idle.clear();
        for index in self.hardware.receive_slots.ids() {
            // There is room for every slot.
            let _ = self.idle.push_within_capacity(index);
        }
        (self.refill()).map_err(|error| Failure(Step::PostReceives, error))
    }

    /// Takes up to [`BATCH`] completions, and tells how many. Before polling again, read them all
    /// with [`SendQueue::next_done`] and [`Self::next_reception`].
    pub fn poll(&mut self) -> usize {
        let count = self.hardware.poll(&mut *self.completions);
        (self.unread_receives, self.unread_sends) = (0..count, 0..count);
        count
    }

    /// How many of the completions that were polled are of receives.
    pub fn polled_receives(&self) -> usize {
        let polled = self.completions.iter().take(self.unread_receives.end);
        polled.filter(|wc| id_of(wc) & RECEIVE != 0).count()
    }

    /// The slot and the completion of the next send that was polled, if `queue` is of this QP.
    pub(super) fn next_send(&mut self, queue: &SendQueue) -> Option<(u16, &sys::ib_wc)> {
        let unread = self.unread_sends.by_ref();
        let mut polled = unread.filter_map(|index| self.completions.get(index));
        let wc = polled.find(|wc| id_of(wc) & RECEIVE == 0)?;
        Arc::ptr_eq(&self.hardware, &queue.hardware).then_some((id_of(wc) as u16, wc))
    }

    /// The next of the receives that were polled.
    pub fn next_reception(&mut self) -> Option<Result<Reception<'_>, NoPacket>> {
        let unread = self.unread_receives.by_ref();
        let mut polled = unread.filter_map(|index| self.completions.get(index));
        let wc = polled.find(|wc| id_of(wc) & RECEIVE != 0)?;
        if wc.status == sys::IB_WC_WR_FLUSH_ERR {
            // Posting the slot again would only have it flushed again.
            return Some(Err(NoPacket::Flushed));
        }
        let (pair, slots) = (&self.hardware.pair, &self.hardware.receive_slots);
        let index = id_of(wc) as u16;
        let slot = slots.get(index)?;
        slots.take(slot);
        // There is room for every slot.
        let _ = self.idle.push_within_capacity(index);
        if wc.status != sys::IB_WC_SUCCESS {
            return Some(Err(NoPacket::Failed));
        }

        // SAFETY: The device has finished with the slot, and it is not posted again while `self` is
        // borrowed.
        let bytes = unsafe { core::slice::from_raw_parts_mut(slot.cpu.as_ptr(), slots.size()) };
        let (grh, buffer) = bytes.split_first_chunk_mut()?;
        // qedr leaves the GRH out of the count, so it cannot say where a MAD ends. Only OPA needs
        // that, and elsewhere it serves to recognise what is too short to be a MAD at all.
        let len = match (wc.byte_len as usize).saturating_sub(GRH_SIZE) {
            len if len < HEADER_SIZE || pair.port().is_opa() => len.min(buffer.len()),
            _ => buffer.len(),
        };
        // Agents may keep the completion for longer than the driver's QP lasts.
        let wc = sys::ib_wc {
            qp: pair.as_raw(),
            ..*wc
        };
        Some(Ok(Reception {
            arrival: (self.arrival).insert(Arrival::new(pair.port(), &wc, Some(grh))),
            buffer,
            len,
        }))
    }

    /// Posts the slots whose packets have been given out.
    pub fn refill(&mut self) -> Result {
        while let Some(&index) = self.idle.last() {
            self.post(index)?;
            self.idle.pop();
        }
        Ok(())
    }

    /// Clears and posts a slot that is in `idle`. The device overwrites only as much as arrives,
    /// and the rest must show nothing of an earlier packet.
    fn post(&mut self, index: u16) -> Result {
        let (hardware, slots) = (&self.hardware, &self.hardware.receive_slots);
        let post = hardware.operations().post_recv.ok_or(EOPNOTSUPP)?;
        let slot = slots.get(index).ok_or(EINVAL)?;
        // SAFETY: By the invariant the device does not own the slot, and `self` is exclusive.
        unsafe { slot.cpu.write_bytes(0, slots.size()) };
        slots.give(slot);
        let mut sge = sys::ib_sge {
            addr: slot.dma,
            length: slots.size() as u32,
            lkey: hardware.lkey,
        };
        let mut request: sys::ib_recv_wr = pin_init::zeroed();
        request.__bindgen_anon_1.wr_id = RECEIVE | u64::from(index);
        (request.sg_list, request.num_sge) = (&raw mut sge, 1);
        // SAFETY: The request is valid during the call, and the slot is mapped while the QP lives.
        let errno = unsafe { post(hardware.raw.as_ptr(), &request, &mut null()) };
        to_result(errno)
    }

    /// Asks for a wake-up at the next completion, and tells whether one has been missed.
    pub fn arm(&self) -> Result<bool> {
        self.hardware.arm()
    }

    /// The fatal event that the device has reported, if any.
    pub fn alert(&self) -> Option<Alert> {
        self.hardware.alert()
    }

    /// Forgets an [`Alert::Qp`].
    pub fn dismiss_alert(&self) {
        self.hardware.dismiss_alert();
    }

    /// Lets the QP send again after [`super::Trouble::Halted`]. May sleep.
    pub fn resume(&self) -> Result {
        self.hardware.resume()
    }

    /// Takes every work request away from the device, if that is the QP's [`super::Remedy`]. May
    /// sleep. [`SendQueue::reclaim`] and [`Reset::restart`] should follow.
    pub fn reset(&mut self) -> Result<Reset<'_>, Failure> {
        (self.hardware.reset()).map_err(|error| Failure(Step::Enter("RESET"), error))?;
        while self.poll() != 0 {}
        Ok(Reset(self))
    }
}
