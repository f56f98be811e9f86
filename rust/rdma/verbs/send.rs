// SPDX-License-Identifier: GPL-2.0

//! The send queue. Each packet is copied into a slot, so the device never owns a caller's memory.

use super::{
    routes::{NoRoute, RouteHandle, Routes},
    slot_of, work_id, QueuePair, Reset, BATCH,
};
use crate::{address::Datagram, sys};
use core::ptr::null;
use kernel::{error::to_result, prelude::*, sync::Arc};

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
    /// What [`SendQueue::post`] was given.
    pub tag: u64,
    /// It came from [`SendQueue::post_datagram`].
    pub is_datagram: bool,
    /// An `ib_wc_status`.
    pub status: u32,
    /// The device's own code for a failure.
    pub vendor: u32,
}

/// The packet in a slot.
#[derive(Clone, Copy)]
struct Packet {
    target: Target,
    tag: u64,
    len: u16,
    /// It has been flushed and posted again since the last failure.
    reposted: bool,
    /// The place of the route that it holds, if it is a datagram.
    route: Option<u8>,
}

/// The send side of a [`QueuePair`]. No method sleeps.
///
/// A failed send halts the queue, and the device flushes those behind it. Once
/// [`QueuePair::resume`] has run, [`Self::repost`] gives each of them one more try.
///
/// # Invariants
///
/// The device does not own the slots in `free`, and they have no packet.
pub struct SendQueue {
    qp: Arc<QueuePair>,
    packets: KVVec<Option<Packet>>,
    routes: Routes,
    free: KVec<u16>,
    flushed: KVec<u16>,
    completions: KBox<[sys::ib_wc; BATCH]>,
    /// The completions from the last poll that are still to be given out.
    unread: core::ops::Range<usize>,
    epoch: u32,
    halted: bool,
}

// SAFETY: Address handles may be used from any thread, and no other pointer is followed.
unsafe impl Send for SendQueue {}

impl SendQueue {
    pub(super) fn new(qp: Arc<QueuePair>) -> Result<Self> {
        let count = qp.send_slots.count();
        let mut free = KVec::with_capacity(count.into(), GFP_KERNEL)?;
        for slot in 0..count {
            free.push_within_capacity(slot)?;
        }
        Ok(Self {
            packets: KVVec::from_elem(None, count.into(), GFP_KERNEL)?,
            flushed: KVec::with_capacity(count.into(), GFP_KERNEL)?,
            completions: KBox::zeroed(GFP_KERNEL)?,
            routes: Routes::new()?,
            unread: 0..0,
            epoch: 0,
            halted: false,
            free,
            qp,
        })
    }

    /// The QP.
    #[inline]
    pub fn qp(&self) -> &QueuePair {
        &self.qp
    }

    /// Sends the packet that `fill` writes, whose length it returns. The buffer holds an earlier
    /// packet, so `fill` must write every byte of that length.
    ///
    /// # Safety
    ///
    /// `target.ah` must be a handle of this QP's device, and stay valid until `tag` is given back.
    #[inline(always)]
    pub unsafe fn post(
        &mut self,
        target: Target,
        tag: u64,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Result {
        self.send(target, None, tag, fill)
    }

    /// As [`Self::post`], by an address handle that the queue keeps.
    #[inline(always)]
    pub fn post_datagram(
        &mut self,
        to: &Datagram,
        tag: u64,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Result<Result, NoRoute> {
        let (route, ah) = self.routes.hold(&to.address())?;
        let target = Target {
            ah,
            qp: to.qp,
            qkey: Target::OWN_QKEY,
            pkey_index: to.pkey_index,
            exit_port: self.qp.port().number() as u8,
        };
        let result = self.send(target, Some(route), tag, fill);
        Ok(result.inspect_err(|_| self.routes.release(route)))
    }

    /// Keeps a handle for datagrams, and gives back whichever one is left over.
    pub fn add_route<'a>(&mut self, mut new: RouteHandle<'a>) -> Option<impl Sized + 'a> {
        if core::ptr::eq(new.qp, &*self.qp) {
            new.ah = self.routes.add(&new.address, new.ah)?;
        }
        Some(new)
    }

    /// The target's address handle must stay valid until the packet is retired.
    #[inline(always)]
    fn send(
        &mut self,
        target: Target,
        route: Option<u8>,
        tag: u64,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Result {
        let (qp, index) = (&*self.qp, *self.free.last().ok_or(ENOMEM)?);
        let place = self.packets.get_mut(usize::from(index)).ok_or(EINVAL)?;
        let (slots, slot) = (&qp.send_slots, qp.send_slots.get(index).ok_or(EINVAL)?);
        slots.take(slot);
        // SAFETY: By the invariant the device does not own the slot, and `self` is exclusive.
        let bytes = unsafe { core::slice::from_raw_parts_mut(slot.cpu.as_ptr(), slots.size()) };
        let packet = place.insert(Packet {
            len: fill(bytes).ok_or(EINVAL)?.min(slots.size()) as u16,
            target,
            tag,
            reposted: false,
            route,
        });
        slots.give(slot);
        let result = submit(qp, work_id(self.epoch, index), slot.dma, packet);
        match result {
            Ok(()) => drop(self.free.pop()),
            Err(_) => *place = None,
        }
        result
    }

    /// Takes up to [`BATCH`] completions for [`Self::next_done`], and tells how many.
    #[inline]
    pub fn poll(&mut self) -> usize {
        self.unread = 0..(self.qp.send_cq).poll(self.qp.port(), &mut self.completions);
        self.unread.end
    }

    /// The next packet that is finished, of those polled.
    #[inline(always)]
    pub fn next_done(&mut self) -> Option<SendDone> {
        loop {
            let wc = self.completions.get(self.unread.next()?)?;
            let (status, vendor) = (wc.status, wc.vendor_err);
            let done = slot_of(wc, self.epoch).and_then(|index| match status {
                sys::IB_WC_SUCCESS => self.retire(index, status, 0),
                _ => self.fail(index, status, vendor),
            });
            if done.is_some() {
                return done;
            }
        }
    }

    /// Asks for a wake-up at the next completion, and tells whether one has been missed.
    #[inline]
    pub fn arm(&self) -> bool {
        self.qp.send_cq.arm(self.qp.port())
    }

    /// Whether a send has failed since the last call, so that the QP has to be resumed.
    #[inline]
    pub fn take_halt(&mut self) -> bool {
        core::mem::take(&mut self.halted)
    }

    /// Whether flushed packets wait for [`Self::repost`].
    #[inline]
    pub fn has_flushed(&self) -> bool {
        !self.flushed.is_empty()
    }

    /// Posts the oldest flushed packet again. Gives it back if the device refuses it.
    pub fn repost(&mut self) -> Option<SendDone> {
        let index = self.flushed.remove(0).ok()?;
        let packet = self.packets.get_mut(usize::from(index))?.as_mut()?;
        packet.reposted = true;
        let slot = self.qp.send_slots.get(index)?;
        submit(&self.qp, work_id(self.epoch, index), slot.dma, packet).err()?;
        self.retire(index, sys::IB_WC_WR_FLUSH_ERR, 0)
    }

    /// Gives up on one packet that the device still has, because the QP has failed.
    ///
    /// Its slot stays out of use until [`Self::reclaim`]. The device is past using its address
    /// handle: it has been reset, or no longer answers commands.
    pub fn abandon(&mut self, from: &mut u16) -> Option<SendDone> {
        self.flushed.clear();
        self.halted = false;
        loop {
            let packet = self.packets.get_mut(usize::from(*from))?.take();
            *from = from.saturating_add(1);
            if let Some(packet) = packet {
                return Some(self.end(&packet, sys::IB_WC_WR_FLUSH_ERR, 0));
            }
        }
    }

    /// Takes back the abandoned slots after a reset.
    pub fn reclaim(&mut self, reset: &Reset<'_>) {
        if reset.is_of(&self.qp) {
            self.epoch = self.epoch.wrapping_add(1);
            while self.poll() != 0 {}
            self.free.clear();
            for (index, _) in (0..)
                .zip(&self.packets)
                .filter(|(_, packet)| packet.is_none())
            {
                let _ = self.free.push_within_capacity(index);
            }
        }
    }

    #[cold]
    fn fail(&mut self, index: u16, status: u32, vendor: u32) -> Option<SendDone> {
        if status != sys::IB_WC_WR_FLUSH_ERR {
            self.halted = true;
            (self.packets.iter_mut().flatten()).for_each(|packet| packet.reposted = false);
        } else if !self.packets.get(usize::from(index))?.as_ref()?.reposted {
            let _ = self.flushed.push_within_capacity(index);
            return None;
        }
        self.retire(index, status, vendor)
    }

    /// Frees a slot that the device has finished with.
    #[inline(always)]
    fn retire(&mut self, index: u16, status: u32, vendor: u32) -> Option<SendDone> {
        let packet = self.packets.get_mut(usize::from(index))?.take()?;
        // There is room for every slot, and this one was not free.
        let _ = self.free.push_within_capacity(index);
        Some(self.end(&packet, status, vendor))
    }

    #[inline(always)]
    fn end(&mut self, packet: &Packet, status: u32, vendor: u32) -> SendDone {
        if let Some(route) = packet.route {
            self.routes.release(route);
        }
        SendDone {
            tag: packet.tag,
            is_datagram: packet.route.is_some(),
            status,
            vendor,
        }
    }
}

impl Drop for SendQueue {
    fn drop(&mut self) {
        // The device may use them for as long as the QP exists.
        self.qp.routes.populate(core::mem::take(&mut self.routes));
    }
}

/// Gives the device the packet in the slot at `dma`.
#[inline(always)]
fn submit(qp: &QueuePair, id: u64, dma: u64, packet: &Packet) -> Result {
    let post = qp.port().operations().post_send.ok_or(EOPNOTSUPP)?;
    let mut sge = sys::ib_sge {
        addr: dma,
        length: packet.len.into(),
        lkey: qp.lkey,
    };
    let mut request = sys::ib_ud_wr {
        ah: packet.target.ah,
        remote_qpn: packet.target.qp,
        remote_qkey: packet.target.qkey,
        pkey_index: packet.target.pkey_index,
        port_num: packet.target.exit_port.into(),
        ..pin_init::zeroed()
    };
    request.wr.__bindgen_anon_1.wr_id = id;
    (request.wr.sg_list, request.wr.num_sge) = (&raw mut sge, 1);
    request.wr.opcode = sys::IB_WR_SEND;
    request.wr.send_flags = sys::IB_SEND_SIGNALED as c_int;
    // SAFETY: The request is valid during the call, and the slot is mapped while the QP lives. The
    // packet holds its route, or else the caller of `post` vouched for the address handle.
    match unsafe { post(qp.as_raw(), (&raw const request).cast(), &mut null()) } {
        0 => Ok(()),
        error => to_result(error),
    }
}
