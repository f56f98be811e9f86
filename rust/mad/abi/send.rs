// SPDX-License-Identifier: GPL-2.0

//! `struct ib_mad_send_buf`: making and freeing send buffers.

use super::Reroute;
use crate::{agent::Agent, local::Delivery, sys};
use core::{
    cell::{Cell, UnsafeCell},
    ptr::NonNull,
};
use kernel::{alloc::Flags, prelude::*};
use mad_proto::{
    engine::Policy,
    rmpp::{self, Layout},
    store::Handle,
    wire::{Mad, MAD_SIZE, OPA_MAD_SIZE, OPA_VERSION, RMPP_HEADER_SIZE},
};
use rdma::os::{lease::Lease, memory::Cache};

pub(super) static BUFFERS: Cache = Cache::new();

pub(super) fn create_cache() -> Result {
    // A client may fill the packet straight from userspace.
    const PACKET: usize = core::mem::offset_of!(SendBuffer, plain);
    BUFFERS.create(
        c"ib_mad_send_buf",
        size_of::<SendBuffer>(),
        PACKET..const { PACKET + MAD_SIZE },
    )
}

/// The unit in which segments are allocated, and the most units in one group.
const CHUNK: usize = 4096;
const GROUP: usize = 512;

/// The data of an RMPP message. However long it is, no allocation is larger than a few pages.
pub(super) struct Segments {
    pub(super) layout: Layout,
    /// The data bytes in each segment.
    pub(super) size: usize,
    per_chunk: usize,
    groups: KVec<KVec<KVec<UnsafeCell<u8>>>>,
}

impl Segments {
    fn new(mad_size: usize, headers: usize, data: usize, flags: Flags) -> Result<KBox<Self>> {
        let error = if data > rmpp::MAX_PAYLOAD {
            EMSGSIZE
        } else {
            EINVAL
        };
        let layout = Layout::new(mad_size, headers, data).ok_or(error)?;
        let size = mad_size.saturating_sub(headers);
        let per_chunk = const { CHUNK - 1 }.checked_div(size).ok_or(EINVAL)?;
        let (mut groups, mut left) = (KVec::new(), layout.count() as usize);
        while left != 0 {
            let chunks = left.div_ceil(per_chunk).min(GROUP);
            let mut group = KVec::with_capacity(chunks, flags)?;
            for _ in 0..chunks {
                let count = left.min(per_chunk);
                left = left.saturating_sub(count);
                // The spare byte keeps two chunks from looking like one to `fill_segments`.
                let len = count.saturating_mul(size).saturating_add(1);
                group.push_within_capacity(KVec::zeroed(len, flags)?)?;
            }
            groups.push(group, flags)?;
        }
        let this = Self {
            layout,
            size,
            per_chunk,
            groups,
        };
        Ok(KBox::new(this, flags)?)
    }

    /// The `size` bytes of segment `number`, counted from 1.
    #[inline]
    pub(super) fn get(&self, number: u32) -> Option<*mut u8> {
        let index = number.checked_sub(1)? as usize;
        let chunk = index.checked_div(self.per_chunk)?;
        let offset = index.checked_rem(self.per_chunk)?.checked_mul(self.size)?;
        let bytes = self
            .groups
            .get(chunk / GROUP)?
            .get(chunk % GROUP)?
            .get(offset..)?;
        Some(UnsafeCell::raw_get(bytes.get(..self.size)?.as_ptr()))
    }
}

/// What only some posts need. It is dropped before the send handler runs.
#[derive(Default)]
pub(super) struct Extras {
    pub(super) route: Option<Reroute>,
    pub(super) delivery: Option<KBox<Delivery>>,
}

/// A send buffer.
///
/// Its client may write `public` and the packet until it posts them. From then until the completion
/// they belong to the one [`super::Posted`] that stands for the buffer.
#[repr(C)]
pub(super) struct SendBuffer {
    pub(super) public: UnsafeCell<sys::ib_mad_send_buf>,
    /// The engine's name for the latest post. Used only under the QP's spinlock.
    pub(super) handle: Cell<Handle>,
    pub(super) policy: Cell<Policy>,
    pub(super) extras: UnsafeCell<Extras>,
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
    pub(super) agent: Lease<Agent>,
}

/// The arguments of `ib_create_send_mad`.
pub(super) struct Order {
    pub(super) remote_qp: u32,
    pub(super) pkey_index: u16,
    pub(super) rmpp: bool,
    pub(super) header_len: usize,
    pub(super) data_len: usize,
    pub(super) base_version: u8,
}

impl SendBuffer {
    #[inline]
    pub(super) fn create(
        agent: &Lease<Agent>,
        order: &Order,
        flags: Flags,
    ) -> Result<NonNull<Self>> {
        let port = agent.qp.port();
        let is_opa = port.is_opa() && order.base_version == OPA_VERSION;
        let mad_size = if is_opa { OPA_MAD_SIZE } else { MAD_SIZE };
        let len = order.header_len.saturating_add(order.data_len);
        let segments = match order.rmpp {
            false if len <= mad_size => None,
            true if agent.has_rmpp => Some(Segments::new(
                mad_size,
                order.header_len,
                order.data_len,
                flags,
            )?),
            _ => return Err(EINVAL),
        };
        let large = is_opa.then(|| KBox::zeroed(flags)).transpose()?;
        agent.qp.reserve(flags)?;
        let memory = BUFFERS.allocate_with(flags | __GFP_ZERO);
        let memory = memory.inspect_err(|_| agent.qp.unreserve())?.cast::<Self>();
        let raw = memory.as_ptr();
        // SAFETY: The memory is ours. Zero is valid for `public`, `handle` and `plain`, and every
        // other field is written here. Building the value first would zero and copy it again.
        let this = unsafe {
            (&raw mut (*raw).policy).write(Cell::new(agent.policy));
            (&raw mut (*raw).extras).write(UnsafeCell::default());
            (&raw mut (*raw).segments).write(segments);
            (&raw mut (*raw).large).write(large);
            (&raw mut (*raw).agent).write(agent.clone());
            (*raw).remote_qp = order.remote_qp;
            (*raw).pkey_index = order.pkey_index;
            (*raw).wire_len = if is_opa { len.min(mad_size) } else { mad_size } as u16;
            (*raw).header_len = order.header_len as u16;
            (*raw).exit_port = Cell::new(port.number() as u8);
            memory.as_ref()
        };

        // SAFETY: Nothing else knows the buffer yet.
        let (public, mad) = unsafe { (&mut *this.public.get(), &mut *this.packet()) };
        (public.mad, public.mad_agent) = (this.packet().cast(), agent.c.as_raw());
        (public.hdr_len, public.data_len) = (order.header_len as c_int, order.data_len as c_int);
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
    #[inline]
    pub(super) unsafe fn destroy(this: *mut Self) {
        // SAFETY: The caller gives the buffer up. Its lease goes last, so that the memory is back
        // in the cache before the agent, and with it the module, can go.
        unsafe {
            let agent = (&raw const (*this).agent).read();
            (&raw mut (*this).extras).drop_in_place();
            (&raw mut (*this).segments).drop_in_place();
            (&raw mut (*this).large).drop_in_place();
            kernel::bindings::kfree(this.cast());
            agent.qp.unreserve();
        }
    }

    /// The packet. It has room for a `Mad`, for `wire_len` and for `header_len` bytes.
    #[inline]
    pub(super) fn packet(&self) -> *mut Mad {
        match &self.large {
            Some(large) => large.get().cast(),
            None => self.plain.get(),
        }
    }
}
