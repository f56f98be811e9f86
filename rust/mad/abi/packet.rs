// SPDX-License-Identifier: GPL-2.0

//! `struct ib_mad_recv_wc`: a received packet, and the RMPP segments linked behind it.

use crate::sys;
use core::{
    mem::{ManuallyDrop, MaybeUninit},
    ptr::NonNull,
};
use kernel::{bindings, container_of, prelude::*};
use mad_proto::{
    rmpp::Message,
    wire::{Mad, MAD_SIZE, OPA_MAD_SIZE, OPA_VERSION},
};
use rdma::{address::Arrival, device::Port, os::memory::Cache, verbs::Reception};

/// What precedes the bytes of each packet.
#[repr(C)]
struct Head {
    public: sys::ib_mad_recv_wc,
    arrival: Arrival,
    /// How many bytes follow: the size of the port's largest MAD.
    capacity: u32,
    /// How many packets the list links.
    count: u32,
}

pub(super) static PLAIN: Cache = Cache::new();
pub(super) static LARGE: Cache = Cache::new();

pub(super) fn create_caches() -> Result {
    PLAIN.create_unzeroed(c"ib_mad_packet", const { size_of::<Head>() + MAD_SIZE })?;
    LARGE.create_unzeroed(
        c"ib_mad_opa_packet",
        const { size_of::<Head>() + OPA_MAD_SIZE },
    )
}

/// A received message.
///
/// # Invariants
///
/// This owns the head, which `capacity` initialised bytes follow, at least those of a [`Mad`]. Its
/// `rmpp_list` links its own `recv_buf` and then those of other heads, which it owns too.
pub(crate) struct Packet(NonNull<Head>);

// SAFETY: A packet is plain memory, which may be freed from any thread.
unsafe impl Send for Packet {}

impl Packet {
    /// Copies a packet that came to `port`, and pads it with zeros. May sleep.
    pub(crate) fn new(port: &Port, arrival: &Arrival, bytes: &[u8]) -> Result<Self> {
        Self::copy(port.mad_size(), arrival, bytes)
    }

    /// The same for one from the wire.
    #[inline(always)]
    pub(crate) fn receive(is_opa: bool, reception: &Reception<'_>) -> Result<Self> {
        let arrive = |place: &mut _| reception.write_arrival(place);
        // SAFETY: `arrive` initialises its place.
        unsafe {
            match is_opa {
                false => Self::allocate(MAD_SIZE, reception.bytes, arrive),
                true => Self::allocate(OPA_MAD_SIZE, reception.bytes, arrive),
            }
        }
    }

    #[inline(never)]
    fn copy(capacity: usize, arrival: &Arrival, bytes: &[u8]) -> Result<Self> {
        // SAFETY: The closure initialises its place.
        unsafe { Self::allocate(capacity, bytes, |place| _ = place.write(*arrival)) }
    }

    /// # Safety
    ///
    /// `arrive` must initialise its argument.
    #[inline(always)]
    unsafe fn allocate(
        capacity: usize,
        bytes: &[u8],
        arrive: impl FnOnce(&mut MaybeUninit<Arrival>),
    ) -> Result<Self> {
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
            match Mad::ref_from_bytes(bytes).map(Mad::quarters) {
                Ok([a, b, c, d]) if len == capacity => {
                    let data = data.cast::<[u8; MAD_SIZE / 4]>();
                    data.write(*a);
                    data.add(1).write(*b);
                    data.add(2).write(*c);
                    data.add(3).write(*d);
                }
                _ => {
                    data.copy_from_nonoverlapping(bytes.as_ptr(), len);
                    data.add(len).write_bytes(0, capacity.saturating_sub(len));
                }
            }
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
            arrive(&mut *(&raw mut (*head).arrival).cast());
            (&raw mut (*head).capacity).write(capacity as u32);
            (&raw mut (*head).count).write(1);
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
    #[inline(always)]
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

    /// Hands the message to C.
    #[inline]
    pub(super) fn into_raw(self) -> *mut sys::ib_mad_recv_wc {
        ManuallyDrop::new(self).0.as_ptr().cast()
    }

    /// # Safety
    ///
    /// `raw` must come from [`Self::into_raw`], with its list intact, and not be used again.
    #[inline]
    pub(super) unsafe fn from_raw(raw: NonNull<sys::ib_mad_recv_wc>) -> Self {
        Self(raw.cast())
    }

    #[inline]
    fn head(&self) -> &Head {
        // SAFETY: By the invariant the head is ours.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub(crate) fn arrival(&self) -> &Arrival {
        &self.head().arrival
    }

    /// The buffer of the first packet, padding included.
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: By the invariant, `capacity` bytes of ours follow the head.
        unsafe {
            core::slice::from_raw_parts(
                self.0.add(1).cast().as_ptr(),
                self.head().capacity as usize,
            )
        }
    }

    #[inline]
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

    #[inline]
    pub(crate) fn mad(&self) -> &Mad {
        // SAFETY: By the invariant the bytes of a `Mad` follow, and any bytes are a valid one.
        unsafe { self.0.add(1).cast().as_ref() }
    }

    #[inline]
    pub(crate) fn mad_mut(&mut self) -> &mut Mad {
        // SAFETY: As in `mad`, and `self` is exclusive.
        unsafe { self.0.add(1).cast().as_mut() }
    }

    /// The memory that the whole message occupies.
    pub(crate) fn memory(&self) -> usize {
        self.footprint().saturating_mul(self.head().count as usize)
    }

    /// Copies the whole message. May sleep.
    pub(crate) fn try_clone(&self) -> Result<Self> {
        let clone = |from: &Self| Self::copy(from.bytes().len(), from.arrival(), from.bytes());
        let mut copy = clone(self)?;
        for head in self.followers() {
            // A head that follows has no list of its own, and `clone` does not look for one.
            copy.append(clone(&ManuallyDrop::new(Self(head)))?);
        }
        copy.set_len(self.head().public.mad_len as usize);
        Ok(copy)
    }

    /// The heads after the first. Each may be freed as soon as it has been yielded.
    #[inline]
    fn followers(&self) -> impl Iterator<Item = NonNull<Head>> + '_ {
        let public = &self.head().public;
        let (end, mut link) = (&raw const public.rmpp_list, public.recv_buf.list.next);
        core::iter::from_fn(move || {
            if core::ptr::eq(link, end) {
                return None;
            }
            // SAFETY: By the invariant, the link is in the `recv_buf` that starts a head of ours.
            unsafe {
                let buffer = container_of!(link, sys::ib_mad_recv_buf, list);
                link = (*link).next;
                NonNull::new(container_of!(buffer, sys::ib_mad_recv_wc, recv_buf).cast())
            }
        })
    }
}

impl Message for Packet {
    #[inline]
    fn mad(&self) -> &Mad {
        Packet::mad(self)
    }

    #[inline]
    fn mad_size(&self) -> usize {
        self.head().public.mad_seg_size
    }

    #[inline]
    fn footprint(&self) -> usize {
        size_of::<Head>().saturating_add(self.bytes().len())
    }

    #[inline]
    fn append(&mut self, segment: Self) {
        // Readers of the list take every buffer to be as large as the first.
        if segment.head().count != 1 || segment.bytes().len() < self.mad_size() {
            return;
        }
        let (head, segment) = (self.0.as_ptr(), segment.into_raw());
        // SAFETY: Both heads are ours. The segment links no other, so its own list is simply left.
        unsafe {
            let (list, link) = (
                &raw mut (*head).public.rmpp_list,
                &raw mut (*segment).recv_buf.list,
            );
            let prev = core::mem::replace(&mut (*list).prev, link);
            link.write(bindings::list_head { next: list, prev });
            (*prev).next = link;
            (*head).count = (*head).count.saturating_add(1);
        }
    }

    #[inline]
    fn set_len(&mut self, len: usize) {
        // SAFETY: By the invariant the head is ours.
        unsafe { (*self.0.as_ptr()).public.mad_len = len as c_int };
    }
}

impl Drop for Packet {
    #[inline]
    fn drop(&mut self) {
        for head in self.followers() {
            // SAFETY: By the invariant the head is ours, and `kfree` takes any slab object.
            unsafe { bindings::kfree(head.as_ptr().cast()) };
        }
        // SAFETY: Likewise.
        unsafe { bindings::kfree(self.0.as_ptr().cast()) };
    }
}
