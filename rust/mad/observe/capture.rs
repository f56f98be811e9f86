// SPDX-License-Identifier: GPL-2.0

//! Packet capture. Traffic never waits for a reader: what does not fit its ring is counted as lost.
//!
//! [`TAPS`] is taken under a QP's spinlock, and a tap's own lock under that.

use super::{ring::Ring, switch};
use kernel::{
    fs::File,
    prelude::*,
    sync::{
        new_spinlock_irq,
        poll::{PollCondVarBox, PollTable},
        Arc, SpinLockIrq,
    },
    uaccess::UserSliceWriter,
};
use mad_proto::{
    ctl::{self, Capture, Packet},
    keys,
    wire::{Header, MAD_SIZE, OPA_MAD_SIZE},
};
use rdma::{
    device::Port,
    os::{fops::poll, netns::Namespace, task},
};

kernel::sync::global_lock! {
    /// The captures that are running. Their number bounds the work for each packet.
    // SAFETY: `ib_mad_init` initialises it before anything else in this crate runs.
    pub(crate) unsafe(uninit) static TAPS: SpinLockIrq<[Option<Arc<Tap>>; 16]> = [const { None }; 16];
}

struct Buffer {
    ring: Ring,
    captured: u64,
    lost: u64,
    /// Lost since the last packet that fitted.
    gap: u32,
}

/// One reader's capture.
#[pin_data]
pub(crate) struct Tap {
    #[pin]
    buffer: SpinLockIrq<Buffer>,
    readable: PollCondVarBox,
    wanted: Capture,
    namespace: Namespace,
}

/// Gives a packet to each capture that wants it. Works in any context.
pub(super) fn offer(port: &Port, packet: &Packet, header: &Header, mad: &[u8]) {
    let mut packet = *packet;
    if port.is_opa() {
        packet.flags |= Packet::OPA;
    }
    for tap in TAPS.lock().iter().flatten() {
        if tap
            .wanted
            .passes(&packet.place, || port.device_name(), header)
            && tap.namespace.sees(port)
        {
            tap.put(packet, mad);
        }
    }
}

impl Tap {
    pub(crate) fn start(wanted: Capture) -> Result<Arc<Self>> {
        let shows_keys = wanted.flags & Capture::SHOW_KEYS != 0;
        if !task::may_capture() || (shows_keys && !task::may_administer()) {
            return Err(EPERM);
        }
        let size = wanted.buffer_size as usize;
        if wanted.flags & !Capture::ALL_FLAGS != 0
            || !(ctl::MIN_BUFFER..=ctl::MAX_BUFFER).contains(&size)
        {
            return Err(EINVAL);
        }
        let tap = try_pin_init!(Self {
            buffer <- new_spinlock_irq!(Buffer {
                ring: Ring::new(size)?,
                captured: 0,
                lost: 0,
                gap: 0,
            }),
            readable: PollCondVarBox::new(c"ib_mad::capture", kernel::static_lock_class!())?,
            wanted,
            namespace: Namespace::current(),
        });
        let tap = Arc::try_pin_init(tap, GFP_KERNEL_ACCOUNT)?;
        let mut taps = TAPS.lock();
        *taps.iter_mut().find(|tap| tap.is_none()).ok_or(ENOSPC)? = Some(tap.clone());
        switch::begin();
        Ok(tap)
    }

    /// The caller's own reference keeps the tap from being freed under the lock.
    pub(crate) fn stop(&self) {
        for slot in TAPS.lock().iter_mut() {
            if slot.take_if(|tap| core::ptr::eq(&**tap, self)).is_some() {
                switch::end();
            }
        }
    }

    fn put(&self, mut packet: Packet, mad: &[u8]) {
        let mut buffer = self.buffer.lock();
        if buffer.ring.room() < mad.len().saturating_add(size_of::<Packet>()) {
            buffer.lost = buffer.lost.wrapping_add(1);
            buffer.gap = buffer.gap.saturating_add(1);
            return;
        }
        let wakes = buffer.ring.is_empty();
        packet.lost = core::mem::take(&mut buffer.gap);
        buffer.ring.push(packet.as_bytes());
        buffer.ring.push(mad);
        buffer.captured = buffer.captured.wrapping_add(1);
        drop(buffer);
        if wakes {
            self.readable.notify_all();
        }
    }

    /// Takes the next packet, and leaves its MAD in `scratch`.
    fn take(&self, scratch: &mut [u8], may_block: bool) -> Result<Packet> {
        let (mut buffer, mut packet) = (self.buffer.lock(), Packet::default());
        while buffer.ring.pop(packet.as_mut_bytes()).is_none() {
            if !may_block {
                return Err(EAGAIN);
            } else if self.readable.wait_interruptible(&mut buffer) {
                return Err(ERESTARTSYS);
            }
        }
        let mad = scratch.get_mut(..packet.length.into());
        mad.and_then(|mad| buffer.ring.pop(mad)).ok_or(EIO)?;
        Ok(packet)
    }

    pub(crate) fn read(&self, mut to: UserSliceWriter, may_block: bool) -> Result<usize> {
        let room = to.len();
        if room < ctl::MIN_BUFFER {
            return Err(EINVAL);
        }
        let mut scratch = KVec::zeroed(OPA_MAD_SIZE, GFP_KERNEL)?;
        while to.len() >= ctl::MIN_BUFFER {
            let is_first = to.len() == room;
            let packet = match self.take(&mut scratch, may_block && is_first) {
                Err(_) if !is_first => break,
                result => result?,
            };
            let len = usize::from(packet.length);
            if self.wanted.flags & Capture::SHOW_KEYS == 0 {
                let padded = scratch.get_mut(..len.max(MAD_SIZE)).ok_or(EIO)?;
                padded.get_mut(len..).ok_or(EIO)?.fill(0);
                keys::mask(padded);
            }
            to.write_slice(packet.as_bytes())?;
            to.write_slice(scratch.get(..len).ok_or(EIO)?)?;
            task::yield_if_needed();
        }
        Ok(room.saturating_sub(to.len()))
    }

    pub(crate) fn poll(&self, file: &File, table: PollTable<'_>) -> u32 {
        table.register_wait(file, &self.readable);
        match self.buffer.lock().ring.is_empty() {
            true => 0,
            false => poll::READABLE,
        }
    }

    /// How many packets have entered the ring, and how many have not fitted.
    pub(crate) fn totals(&self) -> (u64, u64) {
        let buffer = self.buffer.lock();
        (buffer.captured, buffer.lost)
    }
}
