// SPDX-License-Identifier: GPL-2.0

//! A send buffer between its post and its completion.

use super::{observe, send::SendBuffer};
use crate::{agent::Agent, local::Delivery, qp::Kernel, sys};
use core::ptr::NonNull;
use kernel::prelude::*;
use mad_proto::{
    address::Destination,
    engine::{Completion, Outcome, Outgoing},
    redirect::Redirect,
    rmpp::Layout,
    store::Handle,
    wire::{class, Header, Mad, MAD_SIZE},
};
use rdma::{
    address::{Address, Ah, Arrival, Global},
    os::lease::Lease,
    verbs::{PdAh, Target},
};
use zerocopy::FromBytes;

/// The layer's hold on a buffer that its client has posted. Dropping it gives the buffer back
/// without a completion, as a failed post does.
///
/// # Invariants
///
/// The buffer and its address handle are alive. The client touches neither the packet nor the
/// segments, and there is no other `Posted` for the buffer.
pub(crate) struct Posted(NonNull<SendBuffer>);

// SAFETY: By the invariant this is the buffer's only user, but for what the QP's spinlock guards.
unsafe impl Send for Posted {}

impl Posted {
    /// # Safety
    ///
    /// The invariant must hold until this is dropped or completed.
    #[inline]
    pub(super) unsafe fn new(raw: NonNull<sys::ib_mad_send_buf>) -> Self {
        Self(raw.cast())
    }

    #[inline]
    fn buffer(&self) -> &SendBuffer {
        // SAFETY: By the invariant it is alive.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub(crate) fn agent(&self) -> &Lease<Agent> {
        &self.buffer().agent
    }

    #[inline]
    pub(crate) fn pkey_index(&self) -> u16 {
        self.buffer().pkey_index
    }

    #[inline]
    pub(crate) fn exit_port(&self) -> u32 {
        self.buffer().exit_port.get().into()
    }

    #[inline]
    pub(crate) fn mad(&self) -> &Mad {
        // SAFETY: By the invariant, only this touches the packet.
        unsafe { &*self.buffer().packet() }
    }

    #[inline]
    pub(crate) fn mad_mut(&mut self) -> &mut Mad {
        // SAFETY: As in `mad`, and `self` is exclusive.
        unsafe { &mut *self.buffer().packet() }
    }

    /// The packet as it goes on the wire. Of an RMPP message, only the headers mean anything.
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        let buffer = self.buffer();
        // SAFETY: As in `mad`, and the packet has room for `wire_len` bytes.
        unsafe { core::slice::from_raw_parts(buffer.packet().cast(), buffer.wire_len.into()) }
    }

    /// Describes the post, all but its destination.
    #[inline]
    pub(crate) fn describe<'a>(&mut self, header: &'a Header) -> Outgoing<'a> {
        let buffer = self.buffer();
        // SAFETY: By the invariant the client has finished with these fields.
        let (timeout_ms, retries) = unsafe {
            let public = buffer.public.get();
            (
                (*public).timeout_ms,
                core::mem::take(&mut (*public).retries),
            )
        };
        Outgoing {
            header,
            destination: Destination::Unknown,
            // Negative values become very large ones.
            timeout_ms: timeout_ms as u32,
            retries: retries as u32,
            layout: buffer.segments.as_ref().map(|segments| segments.layout),
            is_rmpp: buffer.agent.rmpp_version != 0 && self.mad().is_rmpp(),
            policy: buffer.policy.get(),
        }
    }

    /// Adds the destination of a post that goes to the wire.
    #[inline]
    pub(crate) fn address(&self, request: &mut Outgoing<'_>) -> Result {
        let ah = NonNull::new(self.ah()).ok_or(EINVAL)?;
        let is_answered = request.timeout_ms != 0 || request.layout.is_some();
        if is_answered && request.header.class != class::SM_DIRECTED {
            // SAFETY: By the invariant the address handle is alive.
            request.destination = unsafe { Ah::destination(ah.as_ptr()) };
        }
        Ok(())
    }

    /// Notes the engine's name for the post, for `ib_modify_mad` to find. A post that the engine
    /// holds is reached only under the QP's spinlock.
    #[inline]
    pub(crate) fn set_handle(&self, handle: Handle) {
        self.buffer().handle.set(handle);
    }

    /// A view for the QP's thread, which must be done with it before it delivers the completion.
    #[inline]
    pub(crate) fn share(&self) -> Shared {
        Shared(self.0)
    }

    pub(crate) fn set_delivery(&mut self, delivery: KBox<Delivery>) {
        // SAFETY: By the invariant only this touches the extras, and `self` is exclusive.
        unsafe { (*self.buffer().extras.get()).delivery = Some(delivery) };
    }

    /// Exchanges the redirected address. The device must not be using the old one.
    pub(crate) fn swap_route(&mut self, route: &mut Option<Reroute>) {
        // SAFETY: By the invariant only this touches the extras, and `self` is exclusive.
        core::mem::swap(unsafe { &mut (*self.buffer().extras.get()).route }, route);
    }

    #[inline]
    fn ah(&self) -> *mut sys::ib_ah {
        // SAFETY: By the invariant the client has finished with this field.
        unsafe { (*self.buffer().public.get()).ah }
    }

    #[inline]
    pub(super) fn target(&self, redirected: bool) -> Target {
        let buffer = self.buffer();
        let own = Target {
            ah: self.ah(),
            qp: buffer.remote_qp,
            qkey: Target::OWN_QKEY,
            pkey_index: buffer.pkey_index,
            exit_port: buffer.exit_port.get(),
        };
        // SAFETY: By the invariant, only this touches the extras.
        match unsafe { &(*buffer.extras.get()).route } {
            Some(route) if redirected => Target {
                ah: route.ah.as_raw(),
                qp: route.qp,
                qkey: route.qkey,
                pkey_index: route.pkey_index,
                ..own
            },
            _ => own,
        }
    }

    /// Writes the MAD to `slot`, and gives its length.
    #[inline(always)]
    pub(super) fn write(&self, slot: &mut [u8]) -> Option<usize> {
        let bytes = self.bytes();
        match bytes.len() {
            MAD_SIZE => Mad::mut_from_prefix(slot).ok()?.0.copy_from(self.mad()),
            len => slot.get_mut(..len)?.copy_from_slice(bytes),
        }
        Some(bytes.len())
    }

    /// The same for one segment of an RMPP message.
    #[inline(always)]
    pub(super) fn write_segment(
        &self,
        (layout, number): (Layout, u32),
        slot: &mut [u8],
    ) -> Option<usize> {
        let (buffer, bytes) = (self.buffer(), self.bytes());
        let segments = buffer.segments.as_ref()?;
        // SAFETY: By the invariant only this touches the segment, which has `size` bytes.
        let data = unsafe { core::slice::from_raw_parts(segments.get(number)?, segments.size) };
        let plain = Mad::mut_from_bytes(slot).ok();
        if plain
            .and_then(|mad| mad.assemble(self.mad(), data))
            .is_none()
        {
            let (headers, rest) = slot.split_at_mut_checked(buffer.header_len.into())?;
            headers.copy_from_slice(bytes.get(..headers.len())?);
            rest.get_mut(..data.len())?.copy_from_slice(data);
        }
        layout.mark(&mut Mad::mut_from_prefix(slot).ok()?.0.rmpp, number);
        Some(bytes.len())
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        // SAFETY: By the invariant only this touches the extras. A post that fails has no route, and
        // dropping a delivery does not sleep.
        unsafe { (*self.buffer().extras.get()).delivery = None };
    }
}

/// A posted buffer, as the QP's thread sees it while it handles a response.
///
/// # Invariants
///
/// The buffer is alive: only that thread delivers completions, and it drops this first.
pub(crate) struct Shared(NonNull<SendBuffer>);

impl Shared {
    #[inline]
    pub(super) fn as_raw(&self) -> *mut sys::ib_mad_send_buf {
        self.0.as_ptr().cast()
    }
}

/// The address that a request has been redirected to. Dropping it may sleep.
pub(crate) struct Reroute {
    ah: KBox<PdAh>,
    qp: u32,
    qkey: u32,
    pkey_index: u16,
}

impl Reroute {
    /// Works out where `request` goes after the redirect `to`, which came by `arrival`. May sleep.
    pub(crate) fn new(request: &Shared, arrival: &Arrival, to: &Redirect) -> Result<Self> {
        // SAFETY: By the invariant of `Shared` the buffer is alive, and these fields never change.
        let (agent, own_pkey_index) = unsafe {
            (
                &(*request.0.as_ptr()).agent,
                (*request.0.as_ptr()).pkey_index,
            )
        };
        let port = agent.qp.port();
        let pkey_index = to
            .pkey
            .map_or(Ok(own_pkey_index), |pkey| port.pkey_index(pkey))?;
        agent.c.check_security(pkey_index)?;
        let back = arrival.reply_address(port)?;
        let global = to.gid.map(|gid| Global {
            gid,
            source_index: back.global.map_or(0, |global| global.source_index),
            hop_limit: u8::MAX,
            traffic_class: to.traffic_class,
            flow_label: to.flow_label,
        });
        let address = Address {
            lid: to.lid.unwrap_or(back.lid),
            sl: to.sl,
            path_bits: back.path_bits,
            global: global.or(back.global.filter(|_| to.lid.is_none())),
        };
        let ah = agent.qp.pair.ah(&address)?;
        Ok(Self {
            ah: KBox::new(ah, GFP_KERNEL)?,
            qp: to.qp,
            qkey: to.qkey,
            pkey_index,
        })
    }
}

/// Runs the handlers that end a post. May sleep.
///
/// They may free the buffer, and with it its lease on the `agent`, so the caller needs its own.
#[inline(always)]
pub(crate) fn complete(agent: &Agent, completion: Completion<Kernel>) {
    let (status, vendor_err) = match completion.outcome {
        Outcome::Success => (sys::IB_WC_SUCCESS, 0),
        Outcome::TimedOut => (sys::IB_WC_RESP_TIMEOUT_ERR, 0),
        Outcome::Cancelled => (sys::IB_WC_WR_FLUSH_ERR, 0),
        Outcome::Aborted(code) => (sys::IB_WC_REM_ABORT_ERR, code.into()),
        Outcome::Refused => (sys::IB_WC_LOC_QP_OP_ERR, 0),
        Outcome::RedirectLoop => (sys::IB_WC_REM_INV_REQ_ERR, 0),
        Outcome::Failed { status, vendor } => (status.into(), vendor),
    };
    let posted = core::mem::ManuallyDrop::new(completion.buffer);
    if observe::is_on() {
        observe::completed(agent, &posted.mad().header, status, completion.retries);
    }
    let shared = posted.share();
    // SAFETY: By the invariant of `Posted`, only this touches the extras and the count of retries.
    let extras = unsafe {
        (*shared.as_raw()).retries = completion.retries as c_int;
        core::mem::take(&mut *posted.buffer().extras.get())
    };
    drop(extras.route);
    if let Some(delivery) = extras.delivery {
        let Delivery { to, packet } = KBox::into_inner(delivery);
        to.c.deliver(packet, Some(&shared));
    }
    let send_buf = shared.as_raw();
    // SAFETY: The engine gives one completion for each post, and `agent` is the one that posted.
    unsafe {
        agent.c.complete(sys::ib_mad_send_wc {
            send_buf,
            status,
            vendor_err,
        })
    };
}
