// SPDX-License-Identifier: GPL-2.0

//! `struct ib_mad_recv_wc`: a received packet. `message.rs` links RMPP segments behind it.

use crate::sys;
use core::{
    mem::{offset_of, ManuallyDrop},
    ops::Deref,
    ptr::NonNull,
};
use kernel::{
    bindings,
    prelude::*,
    sync::atomic::{Acquire, Atomic, Full, Relaxed},
};
use mad_proto::{
    ctl::Subject,
    wire::{Mad, MAD_SIZE, OPA_MAD_SIZE, OPA_VERSION},
};
use rdma::{address::Arrival, device::Port, os::memory::Cache};

/// What precedes the bytes of each packet. It starts like an `ib_mad_shared_recv`.
#[repr(C)]
pub(super) struct Head {
    pub(super) public: sys::ib_mad_recv_wc,
    /// What the whole message occupies.
    pub(super) memory: u32,
    holders: Atomic<i32>,
    /// How many must drop it before it is freed. Each is an agent, so this cannot overflow.
    references: Atomic<i32>,
    arrival: Arrival,
    /// How many bytes follow: the size of the port's largest MAD.
    capacity: u32,
    /// How many packets the list links.
    pub(super) count: u32,
}

static_assert!(offset_of!(Head, memory) == offset_of!(sys::ib_mad_shared_recv, memory));
static_assert!(offset_of!(Head, holders) == offset_of!(sys::ib_mad_shared_recv, holders));

pub(super) static PLAIN: Cache = Cache::new();
pub(super) static LARGE: Cache = Cache::new();

pub(super) fn create_caches() -> Result {
    let create = |cache: &Cache, name, capacity: usize| {
        let size = capacity.saturating_add(size_of::<Head>());
        cache.create(name, size, size_of::<Head>()..size)
    };
    create(&PLAIN, c"ib_mad_packet", MAD_SIZE)?;
    create(&LARGE, c"ib_mad_opa_packet", OPA_MAD_SIZE)
}

/// A received message.
///
/// # Invariants
///
/// This owns the head, which `capacity` initialised bytes follow, at least those of a [`Mad`]. Its
/// `rmpp_list` links its own `recv_buf` and then those of followers, which it owns too. Only
/// inside a [`SharedPacket`], or on its way to being dropped, is there another reference.
pub(crate) struct Packet(pub(super) NonNull<Head>);

// SAFETY: A packet is plain memory, which may be freed from any thread.
unsafe impl Send for Packet {}

impl Packet {
    /// Copies a packet that came to `port`, and pads it with zeros. May sleep.
    pub(crate) fn new(port: &Port, arrival: &Arrival, bytes: &[u8]) -> Result<Self> {
        Self::allocate(port.mad_size(), arrival, bytes)
    }

    pub(super) fn allocate(capacity: usize, arrival: &Arrival, bytes: &[u8]) -> Result<Self> {
        let (cache, capacity) = match capacity {
            MAD_SIZE => (&PLAIN, MAD_SIZE),
            _ => (&LARGE, OPA_MAD_SIZE),
        };
        let len = bytes.len().min(capacity);
        let head = cache.allocate()?.cast::<Head>();
        // SAFETY: The object has room for a head and `capacity` bytes. Everything is written here,
        // or by `describe`.
        unsafe {
            let (head, data) = (head.as_ptr(), head.add(1).cast::<u8>().as_ptr());
            data.copy_from_nonoverlapping(bytes.as_ptr(), len);
            data.add(len).write_bytes(0, capacity.saturating_sub(len));
            let public = &raw mut (*head).public;
            let (list, own) = (
                &raw mut (*public).rmpp_list,
                &raw mut (*public).recv_buf.list,
            );
            list.write(bindings::list_head {
                next: own,
                prev: own,
            });
            own.write(bindings::list_head {
                next: list,
                prev: list,
            });
            (&raw mut (*public).recv_buf.__bindgen_anon_1.mad).write(data.cast());
            (&raw mut (*head).arrival).copy_from_nonoverlapping(arrival, 1);
            (&raw mut (*head).capacity).write(capacity as u32);
            (&raw mut (*head).count).write(1);
            (&raw mut (*head).memory).write(size_of::<Head>().saturating_add(capacity) as u32);
            (&raw mut (*head).holders).write(Atomic::new(0));
            (&raw mut (*head).references).write(Atomic::new(1));
        }
        let mut this = Self(head);
        this.describe(len);
        Ok(this)
    }

    /// Sets how the packet arrived, and its length if it is of the OPA kind, whose lengths vary.
    pub(crate) fn readdress(&mut self, arrival: &Arrival, len: usize) {
        // SAFETY: By the invariant the head is ours.
        unsafe { (*self.0.as_ptr()).arrival = *arrival };
        self.describe(len);
    }

    /// Fills in what C learns of the arrival and of the length.
    fn describe(&mut self, len: usize) {
        let head = self.0.as_ptr();
        // SAFETY: By the invariant the head is ours, and a base version follows it.
        unsafe {
            let capacity = (*head).capacity as usize;
            let (size, len) = match *head.add(1).cast::<u8>() {
                OPA_VERSION if capacity > MAD_SIZE => (capacity, len.min(capacity)),
                _ => (MAD_SIZE, MAD_SIZE),
            };
            let (wc, mut grh) = (*head).arrival.as_raw();
            if (*head).arrival.is_local() {
                grh = core::ptr::null();
            }
            let public = &raw mut (*head).public;
            (&raw mut (*public).wc).write(wc.cast_mut());
            (&raw mut (*public).recv_buf.grh).write(grh.cast_mut());
            (&raw mut (*public).mad_len).write(len as c_int);
            (&raw mut (*public).mad_seg_size).write(size);
        }
    }

    /// Gives up the message for its address.
    pub(super) fn into_raw(self) -> *mut sys::ib_mad_recv_wc {
        ManuallyDrop::new(self).0.as_ptr().cast()
    }

    /// # Safety
    ///
    /// `raw` must come from [`SharedPacket::into_raw`], with its list intact. The result may only
    /// be read, and once it is dropped `raw` must not be used again.
    pub(crate) unsafe fn from_raw(raw: NonNull<sys::ib_mad_recv_wc>) -> Self {
        Self(raw.cast())
    }

    pub(super) fn head(&self) -> &Head {
        // SAFETY: By the invariant the head is ours.
        unsafe { self.0.as_ref() }
    }

    pub(crate) fn arrival(&self) -> &Arrival {
        &self.head().arrival
    }

    /// What the journal says of it.
    pub(crate) fn subject(&self) -> Subject {
        Subject::of(self.mad(), Some(self.arrival().source().peer()))
    }

    /// The buffer of the first packet, padding included.
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: By the invariant, `capacity` bytes of ours follow the head.
        unsafe {
            core::slice::from_raw_parts(
                self.0.add(1).cast().as_ptr(),
                self.head().capacity as usize,
            )
        }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        let len = self.bytes().len();
        // SAFETY: As in `bytes`, and `self` is exclusive.
        unsafe { core::slice::from_raw_parts_mut(self.0.add(1).cast().as_ptr(), len) }
    }

    /// The first packet, as long as it is on the wire.
    pub(crate) fn first(&self) -> &[u8] {
        let len = self.mad_size().min(self.head().public.mad_len as usize);
        self.bytes().get(..len).unwrap_or(self.bytes())
    }

    pub(crate) fn mad(&self) -> &Mad {
        // SAFETY: By the invariant the bytes of a `Mad` follow, and any bytes are a valid one.
        unsafe { self.0.add(1).cast().as_ref() }
    }

    pub(crate) fn mad_mut(&mut self) -> &mut Mad {
        // SAFETY: As in `mad`, and `self` is exclusive.
        unsafe { self.0.add(1).cast().as_mut() }
    }

    /// The size of a full packet of its kind.
    pub(super) fn mad_size(&self) -> usize {
        self.head().public.mad_seg_size
    }
}

/// A message that several agents can read at once. It is freed when the last has dropped it.
pub(crate) struct SharedPacket(Packet);

// SAFETY: Nothing of a shared packet changes but its atomic counts.
unsafe impl Sync for SharedPacket {}

impl From<Packet> for SharedPacket {
    fn from(packet: Packet) -> Self {
        Self(packet)
    }
}

impl Deref for SharedPacket {
    type Target = Packet;

    fn deref(&self) -> &Packet {
        &self.0
    }
}

impl Clone for SharedPacket {
    fn clone(&self) -> Self {
        self.head().references.add(1, Relaxed);
        Self(Packet(self.0 .0))
    }
}

impl SharedPacket {
    pub(crate) fn has_other_readers(&self) -> bool {
        self.head().references.load(Acquire) != 1
    }

    /// The first packet, to be changed: the message itself, unless others read it. May sleep.
    pub(crate) fn into_first(self) -> Result<Packet> {
        match self.has_other_readers() {
            true => Packet::allocate(self.bytes().len(), self.arrival(), self.first()),
            false => Ok(self.0),
        }
    }

    /// Hands this reference to C.
    pub(crate) fn into_raw(self) -> *mut sys::ib_mad_recv_wc {
        self.0.into_raw()
    }
}

impl Drop for Packet {
    fn drop(&mut self) {
        // SAFETY: By the invariant the head is alive until this reference is given up.
        if unsafe { &(*self.0.as_ptr()).references }.fetch_sub(1, Full) == 1 {
            // SAFETY: That was the last reference, and `kfree` takes any slab object.
            unsafe {
                self.free_followers();
                bindings::kfree(self.0.as_ptr().cast());
            }
        }
    }
}
