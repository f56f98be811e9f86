// SPDX-License-Identifier: GPL-2.0

//! The send queue. Each packet is copied into a slot, so the device never owns a caller's memory.

use super::{
    chain::Chain,
    routes::{NoRoute, RouteHandle, Routes},
    slot_of, work_id, QueuePair, Reset, BATCH,
};
use crate::{address::Datagram, sys};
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
    /// What [`SendQueue::stage`] was given.
    pub tag: u64,
    /// It came from [`SendQueue::post_datagram`].
    pub is_datagram: bool,
    /// An `ib_wc_status`.
    pub status: u32,
    /// The device's own code for a failure.
    pub vendor: u32,
}

/// The device did not take the last `count` packets that were staged.
#[derive(Clone, Copy)]
pub struct Refused {
    /// The driver's error.
    pub error: Error,
    /// How many. Their tags are not given back.
    pub count: u32,
}

/// The packet in a slot. With the fields of its [`Target`] spelt out, it takes 32 bytes.
#[derive(Clone, Copy)]
struct Packet {
    ah: *mut sys::ib_ah,
    qp: u32,
    qkey: u32,
    pkey_index: u16,
    exit_port: u8,
    tag: u64,
    len: u16,
    /// It has been flushed and posted again since the last failure.
    reposted: bool,
    /// The place of the route that it holds, if it is a datagram.
    route: Option<u8>,
}

/// Which slots and routes are in use.
///
/// # Invariants
///
/// The device does not own the slots in `free`, and they have no packet.
struct Ledger {
    packets: KVVec<Option<Packet>>,
    free: KVec<u16>,
    routes: Routes,
}

/// The send side of a [`QueuePair`]. No method sleeps.
///
/// A failed send halts the queue, and the device flushes those behind it. Once
/// [`QueuePair::resume`] has run, [`Self::repost`] gives each of them one more try.
pub struct SendQueue {
    qp: Arc<QueuePair>,
    ledger: Ledger,
    chain: Chain,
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
        let count = qp.send_slots.ids().count();
        let mut free = KVec::with_capacity(count, GFP_KERNEL)?;
        for slot in qp.send_slots.ids() {
            free.push_within_capacity(slot)?;
        }
        Ok(Self {
            ledger: Ledger {
                packets: KVVec::from_elem(None, qp.send_slots.id_limit(), GFP_KERNEL)?,
                free,
                routes: Routes::new()?,
            },
            chain: Chain::new(&qp)?,
            flushed: KVec::with_capacity(count, GFP_KERNEL)?,
            completions: KBox::zeroed(GFP_KERNEL)?,
            unread: 0..0,
            epoch: 0,
            halted: false,
            qp,
        })
    }

    /// The QP.
    #[inline]
    pub fn qp(&self) -> &QueuePair {
        &self.qp
    }

    /// Prepares the packet that `fill` writes, whose length it returns. The buffer holds an earlier
    /// packet, so `fill` must write every byte of that length. Up to [`BATCH`] may wait for
    /// [`Self::flush`], which has to follow before anything else is done with the queue.
    ///
    /// # Safety
    ///
    /// `target.ah` must be a handle of this QP's device, and stay valid until `tag` is given back or
    /// the packet is refused.
    #[inline(always)]
    pub unsafe fn stage(
        &mut self,
        target: Target,
        tag: u64,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Result {
        self.prepare(target, None, tag, fill)
    }

    /// Gives the device the packets that are staged.
    #[inline(always)]
    pub fn flush(&mut self) -> Result<(), Refused> {
        // SAFETY: Slots are mapped while the QP lives. Each packet holds its route, or else the
        // caller of `stage` vouched for the address handle.
        let Err((error, ids)) = (unsafe { self.chain.post(&self.qp) }) else {
            return Ok(());
        };
        let mut count: u32 = 0;
        for id in ids {
            self.ledger.retire(id as u16, 0, 0);
            count = count.saturating_add(1);
        }
        Err(Refused { error, count })
    }

    /// Stages and flushes one packet, by an address handle that the queue keeps.
    #[inline(always)]
    pub fn post_datagram(
        &mut self,
        to: &Datagram,
        tag: u64,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Result<Result, NoRoute> {
        let (route, ah) = self.ledger.routes.hold(&to.address())?;
        let target = Target {
            ah,
            qp: to.qp,
            qkey: Target::OWN_QKEY,
            pkey_index: to.pkey_index,
            exit_port: self.qp.port().number() as u8,
        };
        Ok(match self.prepare(target, Some(route), tag, fill) {
            Ok(()) => self.flush().map_err(|refused| refused.error),
            Err(error) => {
                self.ledger.routes.release(route);
                Err(error)
            }
        })
    }

    /// Keeps a handle for datagrams, and gives back whichever one is left over.
    pub fn add_route<'a>(&mut self, mut new: RouteHandle<'a>) -> Option<impl Sized + 'a> {
        if core::ptr::eq(new.qp, &*self.qp) {
            new.ah = self.ledger.routes.add(&new.address, new.ah)?;
        }
        Some(new)
    }

    /// The target's address handle must stay valid until the packet is retired.
    #[inline(always)]
    fn prepare(
        &mut self,
        target: Target,
        route: Option<u8>,
        tag: u64,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Result {
        let index = *(self.ledger.free.last().filter(|_| !self.chain.is_full())).ok_or(ENOMEM)?;
        let place = (self.ledger.packets.get_mut(usize::from(index))).ok_or(EINVAL)?;
        let slots = &self.qp.send_slots;
        let slot = slots.get(index).ok_or(EINVAL)?;
        slots.take(slot);
        // SAFETY: By the invariant of `Ledger` the device does not own the slot, and `self` is exclusive.
        let bytes = unsafe { core::slice::from_raw_parts_mut(slot.cpu.as_ptr(), slots.size()) };
        let len = fill(bytes).ok_or(EINVAL)?.min(slots.size()) as u16;
        slots.give([slot.dma]);
        *place = Some(Packet {
            ah: target.ah,
            qp: target.qp,
            qkey: target.qkey,
            pkey_index: target.pkey_index,
            exit_port: target.exit_port,
            tag,
            len,
            reposted: false,
            route,
        });
        self.ledger.free.pop();
        (self.chain).push(work_id(self.epoch, index), slot.dma, len, &target);
        Ok(())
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
                sys::IB_WC_SUCCESS => self.ledger.retire(index, status, 0),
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
        let packet = self.ledger.packets.get_mut(usize::from(index))?.as_mut()?;
        packet.reposted = true;
        let target = Target {
            ah: packet.ah,
            qp: packet.qp,
            qkey: packet.qkey,
            pkey_index: packet.pkey_index,
            exit_port: packet.exit_port,
        };
        let (id, slot) = (work_id(self.epoch, index), self.qp.send_slots.get(index)?);
        self.chain.push(id, slot.dma, packet.len, &target);
        // SAFETY: As in `flush`: the packet has not been given back.
        if unsafe { self.chain.post(&self.qp) }.is_ok() {
            return None;
        }
        self.ledger.retire(index, sys::IB_WC_WR_FLUSH_ERR, 0)
    }

    /// Gives up on one packet that the device still has, because the QP has failed.
    ///
    /// Its slot stays out of use until [`Self::reclaim`]. The device is past using its address
    /// handle: it has been reset, or no longer answers commands.
    pub fn abandon(&mut self, from: &mut u16) -> Option<SendDone> {
        self.flushed.clear();
        self.halted = false;
        loop {
            let packet = self.ledger.packets.get_mut(usize::from(*from))?.take();
            *from = from.saturating_add(1);
            if let Some(packet) = packet {
                return Some(self.ledger.end(&packet, sys::IB_WC_WR_FLUSH_ERR, 0));
            }
        }
    }

    /// Takes back the abandoned slots after a reset.
    pub fn reclaim(&mut self, reset: &Reset<'_>) {
        if reset.is_of(&self.qp) {
            self.epoch = self.epoch.wrapping_add(1);
            while self.poll() != 0 {}
            self.ledger.free.clear();
            for index in self.qp.send_slots.ids() {
                if let Some(None) = self.ledger.packets.get(usize::from(index)) {
                    let _ = self.ledger.free.push_within_capacity(index);
                }
            }
        }
    }

    #[cold]
    fn fail(&mut self, index: u16, status: u32, vendor: u32) -> Option<SendDone> {
        if status != sys::IB_WC_WR_FLUSH_ERR {
            self.halted = true;
            (self.ledger.packets.iter_mut().flatten()).for_each(|packet| packet.reposted = false);
        } else if !self
            .ledger
            .packets
            .get(usize::from(index))?
            .as_ref()?
            .reposted
        {
            let _ = self.flushed.push_within_capacity(index);
            return None;
        }
        self.ledger.retire(index, status, vendor)
    }
}

impl Ledger {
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
        self.qp
            .routes
            .populate(core::mem::take(&mut self.ledger.routes));
    }
}
