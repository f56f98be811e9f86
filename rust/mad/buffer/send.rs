// SPDX-License-Identifier: GPL-2.0

//! `struct ib_mad_send_buf`: making and freeing send buffers.

use super::{segments::Segments, Reroute};
use crate::{fifo::Turn, sys};
use core::{
    cell::{Cell, UnsafeCell},
    ptr::NonNull,
};
use kernel::{alloc::Flags, prelude::*};
use mad_proto::{
    engine::Policy,
    rmpp,
    store::Handle,
    wire::{Mad, MAD_SIZE, OPA_MAD_SIZE, OPA_VERSION, RMPP_HEADER_SIZE},
};
use rdma::{
    device::Port,
    os::{lease::Lease, memory::Cache},
    verbs::PdAh,
};

pub(super) static BUFFERS: Cache = Cache::new();

pub(super) fn create_cache<A: Sender>() -> Result {
    // A client may fill the packet straight from userspace.
    let packet = core::mem::offset_of!(SendBuffer<A>, plain);
    let public = packet..packet.saturating_add(MAD_SIZE);
    BUFFERS.create(c"ib_mad_send_buf", size_of::<SendBuffer<A>>(), public)
}

/// The agent of a send buffer.
pub(crate) trait Sender: Send + Sync + 'static {
    /// What C knows it by.
    fn as_raw(&self) -> *mut sys::ib_mad_agent;
    fn port(&self) -> &Port;
    /// Whether the layer runs RMPP for it.
    fn has_rmpp(&self) -> bool;
    /// What its buffers' policy is at first.
    fn policy(&self) -> Policy;
    /// Takes the room that posting one more buffer will need.
    fn reserve(&self, flags: Flags) -> Result;
    /// Gives that room back. Works in any context.
    fn unreserve(&self);
}

/// What the layer keeps in a buffer while it is posted.
pub(super) struct Extras<A> {
    pub(super) reroute: Option<Reroute>,
    /// The `ib_wc_status` and the vendor's code with which the post has ended.
    pub(super) status: (u32, u32),
    pub(super) retries: u32,
    /// In a [`super::Chain`], the buffer's mark and its successor.
    pub(super) mark: Turn,
    pub(super) next: Option<NonNull<SendBuffer<A>>>,
}

/// A send buffer.
///
/// Its client may write `public` and the packet until it posts them. From then until the completion
/// they belong to the one [`super::Posted`] that stands for the buffer.
#[repr(C)]
pub(crate) struct SendBuffer<A> {
    pub(super) public: UnsafeCell<sys::ib_mad_send_buf>,
    /// The engine's name for the latest post. Used only under the QP's spinlock.
    pub(crate) handle: Cell<Handle>,
    pub(crate) policy: Cell<Policy>,
    pub(super) extras: UnsafeCell<Extras<A>>,
    /// The address handle of a buffer that the layer has made for itself, and frees itself.
    pub(super) own_ah: Option<KBox<PdAh>>,
    pub(super) segments: Option<KBox<Segments>>,
    pub(super) remote_qp: u32,
    pub(super) pkey_index: u16,
    /// The length of each packet on the wire.
    pub(super) wire_len: u16,
    pub(super) header_len: u16,
    /// The port to leave by. Only on a switch is it not simply the agent's.
    pub(super) exit_port: Cell<u8>,
    /// The packet, unless it is an OPA one.
    plain: UnsafeCell<Mad>,
    large: Option<KBox<UnsafeCell<[u8; OPA_MAD_SIZE]>>>,
    pub(crate) agent: Lease<A>,
}

/// The arguments of `ib_create_send_mad`.
pub(crate) struct BufferSpec {
    pub(crate) remote_qp: u32,
    pub(crate) pkey_index: u16,
    pub(crate) rmpp: bool,
    pub(crate) header_len: usize,
    pub(crate) data_len: usize,
    pub(crate) base_version: u8,
}

impl<A: Sender> SendBuffer<A> {
    pub(crate) fn create(
        agent: &Lease<A>,
        spec: &BufferSpec,
        flags: Flags,
    ) -> Result<NonNull<Self>> {
        let port = agent.port();
        let is_opa = port.is_opa() && spec.base_version == OPA_VERSION;
        let mad_size = if is_opa { OPA_MAD_SIZE } else { MAD_SIZE };
        let len = spec.header_len.saturating_add(spec.data_len);
        let segments = match spec.rmpp {
            false if len <= mad_size => None,
            true if agent.has_rmpp() => Some(Segments::new(
                mad_size,
                spec.header_len,
                spec.data_len,
                flags,
            )?),
            _ => return Err(EINVAL),
        };
        let large = is_opa.then(|| KBox::zeroed(flags)).transpose()?;
        agent.reserve(flags)?;
        let memory = BUFFERS.allocate_with(flags | __GFP_ZERO);
        let memory = memory.inspect_err(|_| agent.unreserve())?.cast::<Self>();
        let raw = memory.as_ptr();
        // SAFETY: The memory is ours. Zero is valid for `public`, `handle` and `plain`, and every
        // other field is written here.
        let this = unsafe {
            (&raw mut (*raw).policy).write(Cell::new(agent.policy()));
            (&raw mut (*raw).extras).write(UnsafeCell::new(Extras {
                reroute: None,
                status: (0, 0),
                retries: 0,
                mark: 0,
                next: None,
            }));
            (&raw mut (*raw).own_ah).write(None);
            (&raw mut (*raw).segments).write(segments);
            (&raw mut (*raw).large).write(large);
            (&raw mut (*raw).agent).write(agent.clone());
            (*raw).remote_qp = spec.remote_qp;
            (*raw).pkey_index = spec.pkey_index;
            (*raw).wire_len = if is_opa { len.min(mad_size) } else { mad_size } as u16;
            (*raw).header_len = spec.header_len as u16;
            (*raw).exit_port = Cell::new(port.number() as u8);
            memory.as_ref()
        };

        // SAFETY: Nothing else knows the buffer yet.
        let (public, mad) = unsafe { (&mut *this.public.get(), &mut *this.packet()) };
        (public.mad, public.mad_agent) = (this.packet().cast(), agent.as_raw());
        (public.hdr_len, public.data_len) = (spec.header_len as c_int, spec.data_len as c_int);
        if let Some(segments) = &this.segments {
            (public.seg_count, public.seg_size) =
                (segments.layout.count() as c_int, segments.size as c_int);
            public.seg_rmpp_size = mad_size.saturating_sub(RMPP_HEADER_SIZE) as c_int;
            (mad.rmpp.version, mad.rmpp.kind) = (rmpp::VERSION, rmpp::kind::DATA);
            mad.rmpp.flags = rmpp::flag::ACTIVE;
        }
        Ok(memory)
    }

    /// # Safety
    ///
    /// `this` must come from [`Self::create`], and not be used again.
    pub(crate) unsafe fn destroy(this: *mut Self) {
        // SAFETY: The caller gives the buffer up. Its lease goes last, so that the memory is back
        // in the cache before the agent, and with it the module, can go.
        unsafe {
            let agent = (&raw const (*this).agent).read();
            (&raw mut (*this).extras).drop_in_place();
            (&raw mut (*this).own_ah).drop_in_place();
            (&raw mut (*this).segments).drop_in_place();
            (&raw mut (*this).large).drop_in_place();
            kernel::bindings::kfree(this.cast());
            agent.unreserve();
        }
    }

    /// The data of segment `number` of an RMPP message, counted from 1.
    pub(crate) fn segment(&self, number: u32) -> Option<*mut u8> {
        self.segments.as_ref()?.get(number)
    }

    /// The packet. It has room for a `Mad`, for `wire_len` and for `header_len` bytes.
    pub(super) fn packet(&self) -> *mut Mad {
        match &self.large {
            Some(large) => large.get().cast(),
            None => self.plain.get(),
        }
    }
}
