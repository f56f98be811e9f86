// SPDX-License-Identifier: GPL-2.0

//! The send queue. Each packet is copied into a slot, so the device never owns a caller's memory.

use super::{
    hardware::{Hardware, Reset},
    ReceiveQueue,
};
use crate::sys;
use core::ptr::null;
use kernel::{prelude::*, sync::Arc};

/// Where a packet goes.
#[derive(Clone, Copy)]
pub struct Target {
    /// The address handle.
    pub ah: *mut sys::ib_ah,
    /// The remote QP.
    pub qp: u32,
    /// Its Q_Key.
    pub qkey: u32,
    /// The partition.
    pub pkey_index: u16,
    /// On a switch, the port to leave by.
    pub exit_port: u8,
}

impl Target {
    /// Stands for the Q_Key of the sending QP.
    pub const OWN_QKEY: u32 = 0x8000_0000;
}

/// A packet that the device has finished with.
#[derive(Clone, Copy)]
pub struct SendDone {
    /// What it was posted with, unless [`SendQueue::abandon`] has given that back already.
    pub tag: Option<u64>,
    /// An `ib_wc_status`.
    pub status: u32,
    /// The device's own code for a failure.
    pub vendor: u32,
}

/// What failed completions have shown of the queue.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Trouble {
    /// A send has failed with this `ib_wc_status`. The device flushes all that follow, until
    /// [`ReceiveQueue::resume`].
    Halted(u32),
    /// A packet has been flushed twice with no failure in between, so the QP is in error.
    Flushing,
}

/// The packet in a slot.
#[derive(Clone, Copy)]
struct Packet {
    target: Target,
    tag: Option<u64>,
    len: u16,
    /// It has been flushed and posted again since the last failure.
    reposted: bool,
}

impl Packet {
    fn done(&self, status: u32, vendor: u32) -> SendDone {
        SendDone {
            tag: self.tag,
            status,
            vendor,
        }
    }
}

/// The send side of an open QP. No method sleeps but [`Self::close`], and dropping it.
///
/// # Invariants
///
/// The device does not own the slots in `free`, and they have no packet. A packet's address handle
/// is valid while it has its tag.
pub struct SendQueue {
    pub(super) hardware: Arc<Hardware>,
    /// By slot.
    packets: KVVec<Option<Packet>>,
    free: KVec<u16>,
    /// The slots that wait for [`Self::repost`], oldest first.
    flushed: KVec<u16>,
    trouble: Option<Trouble>,
}

// SAFETY: Address handles may be used from any thread, and no other pointer is followed.
unsafe impl Send for SendQueue {}

impl SendQueue {
    pub(super) fn new(hardware: Arc<Hardware>) -> Result<Self> {
        let (slots, count) = (&hardware.send_slots, hardware.pair.depths.send as usize);
        let mut free = KVec::with_capacity(count, GFP_KERNEL)?;
        for slot in slots.ids() {
            free.push_within_capacity(slot)?;
        }
        Ok(Self {
            packets: KVVec::from_elem(None, slots.id_limit(), GFP_KERNEL)?,
            free,
            flushed: KVec::with_capacity(count, GFP_KERNEL)?,
            trouble: None,
            hardware,
        })
    }

    /// Sends the packet that `fill` writes, whose length it returns. The buffer holds an earlier
    /// packet, so `fill` must write every byte of that length.
    ///
    /// # Safety
    ///
    /// `target.ah` must be a handle of this QP's device. If the post succeeds, it must stay valid
    /// until `tag` is given back.
    pub unsafe fn post(
        &mut self,
        target: Target,
        tag: u64,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Result {
        let index = *self.free.last().ok_or(ENOMEM)?;
        let place = self.packets.get_mut(usize::from(index)).ok_or(EINVAL)?;
        let slots = &self.hardware.send_slots;
        let slot = slots.get(index).ok_or(EINVAL)?;
        slots.take(slot);
        // SAFETY: By the invariant the device does not own the slot, and `self` is exclusive.
        let bytes = unsafe { core::slice::from_raw_parts_mut(slot.cpu.as_ptr(), slots.size()) };
        let packet = Packet {
            target,
            tag: Some(tag),
            len: fill(bytes).ok_or(EINVAL)?.min(slots.size()) as u16,
            reposted: false,
        };
        slots.give(slot);
        // SAFETY: The caller vouches for the address handle.
        unsafe { post_send(&self.hardware, index, &packet) }?;
        *place = Some(packet);
        self.free.pop();
        Ok(())
    }

    /// The next packet that is finished, of those that `polled` has taken from the CQ.
    pub fn next_done(&mut self, polled: &mut ReceiveQueue) -> Option<SendDone> {
        loop {
            let (index, wc) = polled.next_send(self)?;
            let done = match wc.status {
                sys::IB_WC_SUCCESS => self.retire(index, wc.status, 0),
                sys::IB_WC_WR_FLUSH_ERR => self.note_flush(index),
                status => {
                    self.trouble = Some(Trouble::Halted(status));
                    (self.packets.iter_mut().flatten()).for_each(|packet| packet.reposted = false);
                    self.retire(index, status, wc.vendor_err)
                }
            };
            if done.is_some() {
                return done;
            }
        }
    }

    /// Keeps a flushed packet for one more try, unless it has had that.
    fn note_flush(&mut self, index: u16) -> Option<SendDone> {
        if self.packets.get(usize::from(index))?.as_ref()?.reposted {
            self.trouble.get_or_insert(Trouble::Flushing);
            return self.retire(index, sys::IB_WC_WR_FLUSH_ERR, 0);
        }
        // There is room for every slot.
        let _ = self.flushed.push_within_capacity(index);
        None
    }

    /// What has gone wrong since the last call.
    pub fn take_trouble(&mut self) -> Option<Trouble> {
        self.trouble.take()
    }

    /// Whether flushed packets wait for [`Self::repost`].
    pub fn has_flushed(&self) -> bool {
        !self.flushed.is_empty()
    }

    /// Posts the flushed packets again, until one cannot go. It gives that one back.
    pub fn repost(&mut self) -> Option<SendDone> {
        loop {
            let index = self.flushed.remove(0).ok()?;
            let packet = self.packets.get_mut(usize::from(index))?.as_mut()?;
            packet.reposted = true;
            let is_posted = packet.tag.is_some()
                // SAFETY: By the invariant, a packet that has a tag has its address handle.
                && unsafe { post_send(&self.hardware, index, packet) }.is_ok();
            if !is_posted {
                return self.retire(index, sys::IB_WC_WR_FLUSH_ERR, 0);
            }
        }
    }

    /// Gives back the tag of a post that the device still holds, if the driver has copied its
    /// address. The slot stays out of use until the device completes it.
    ///
    /// The search begins at slot `from`, and leaves it where the next one should.
    pub fn abandon(&mut self, from: &mut u16) -> Option<u64> {
        while self.hardware.pair.copies_addresses() {
            let packet = self.packets.get_mut(usize::from(*from))?;
            *from = from.checked_add(1)?;
            if let Some(tag) = packet.as_mut().and_then(|packet| packet.tag.take()) {
                return Some(tag);
            }
        }
        None
    }

    /// Frees a slot after a reset, and gives back its packet. `from` is as for [`Self::abandon`].
    pub fn reclaim(&mut self, reset: &Reset<'_>, from: &mut u16) -> Option<SendDone> {
        if !Arc::ptr_eq(&self.hardware, &reset.0.hardware) {
            return None;
        }
        self.flushed.clear();
        self.trouble = None;
        let is_taken = |&index: &u16| matches!(self.packets.get(usize::from(index)), Some(Some(_)));
        *from = (*from..self.packets.len() as u16).find(is_taken)?;
        self.retire(*from, sys::IB_WC_WR_FLUSH_ERR, 0)
    }

    /// Destroys the driver's QP without waiting for flushes, and gives back the packets that it
    /// held. May sleep.
    ///
    /// `receives` must be of the same QP. Otherwise that QP lives on, and keeps its packets.
    pub fn close(mut self, receives: ReceiveQueue) -> impl Iterator<Item = SendDone> {
        let packets = match Arc::ptr_eq(&self.hardware, &receives.hardware) {
            true => core::mem::replace(&mut self.packets, KVVec::new()),
            false => KVVec::new(),
        };
        drop((self, receives));
        (packets.into_iter().flatten()).map(|packet| packet.done(sys::IB_WC_WR_FLUSH_ERR, 0))
    }

    /// Frees a slot that the device has finished with.
    fn retire(&mut self, index: u16, status: u32, vendor: u32) -> Option<SendDone> {
        let packet = self.packets.get_mut(usize::from(index))?.take()?;
        // There is room for every slot, and this one was not free.
        let _ = self.free.push_within_capacity(index);
        Some(packet.done(status, vendor))
    }
}

/// Gives the device the packet in slot `index`.
///
/// # Safety
///
/// The packet's address handle must be valid for as long as the driver needs it.
unsafe fn post_send(hardware: &Hardware, index: u16, packet: &Packet) -> Result {
    let post = hardware.operations().post_send.ok_or(EOPNOTSUPP)?;
    let mut sge = sys::ib_sge {
        addr: hardware.send_slots.get(index).ok_or(EINVAL)?.dma,
        length: packet.len.into(),
        lkey: hardware.lkey,
    };
    let mut request = sys::ib_ud_wr {
        ah: packet.target.ah,
        remote_qpn: packet.target.qp,
        remote_qkey: packet.target.qkey,
        pkey_index: packet.target.pkey_index,
        port_num: packet.target.exit_port.into(),
        ..pin_init::zeroed()
    };
    request.wr.__bindgen_anon_1.wr_id = index.into();
    (request.wr.sg_list, request.wr.num_sge) = (&raw mut sge, 1);
    request.wr.opcode = sys::IB_WR_SEND;
    request.wr.send_flags = sys::IB_SEND_SIGNALED as c_int;
    let request = (&raw const request).cast();
    // SAFETY: The request is valid during the call, its slot is mapped while the QP lives, and the
    // caller vouches for the address handle.
    match unsafe { post(hardware.raw.as_ptr(), request, &mut null()) } {
        0 => Ok(()),
        errno => Err(Error::from_errno(errno)),
    }
}
