// SPDX-License-Identifier: GPL-2.0

//! A send buffer between its post and its end.

use super::{
    send::{BufferSpec, Extras},
    SendBuffer, Sender,
};
use crate::sys;
use core::ptr::NonNull;
use kernel::prelude::*;
use mad_proto::{
    address::Destination,
    engine::Outgoing,
    rmpp::Layout,
    store::Handle,
    wire::{class, Header, Mad, BASE_VERSION, HEADER_SIZE},
};
use rdma::{
    address::Ah,
    os::lease::Lease,
    verbs::{PdAh, Target},
};
use zerocopy::FromBytes;

/// The layer's hold on a buffer that has been posted.
///
/// Dropping it gives a client's buffer back without a completion, as a failed post does. One of the
/// layer's own is freed, which may sleep.
///
/// # Invariants
///
/// The buffer and its address handle are alive. The client touches neither the packet nor the
/// segments, and there is no other `Posted` for the buffer.
pub(crate) struct Posted<A: Sender>(pub(super) NonNull<SendBuffer<A>>);

// SAFETY: By the invariant this is the buffer's only user, but for what the QP's spinlock guards.
unsafe impl<A: Sender> Send for Posted<A> {}

/// Where one of the layer's own packets goes.
pub(crate) struct Recipient {
    pub(crate) ah: PdAh,
    pub(crate) qp: u32,
    pub(crate) pkey_index: u16,
    /// On a switch, the port to leave by.
    pub(crate) exit_port: u32,
}

/// The address that a request has been redirected to. Dropping it may sleep.
pub(crate) struct Reroute {
    pub(crate) ah: KBox<PdAh>,
    pub(crate) qp: u32,
    pub(crate) qkey: u32,
    pub(crate) pkey_index: u16,
}

impl<A: Sender> Posted<A> {
    /// # Safety
    ///
    /// `raw` must be a buffer of an `A`, and the invariant must hold until this is dropped or has
    /// been handed back.
    pub(crate) unsafe fn new(raw: NonNull<sys::ib_mad_send_buf>) -> Self {
        Self(raw.cast())
    }

    /// Makes a buffer of the layer's own, which holds `mad` and expects no response. May sleep.
    pub(crate) fn own(agent: &Lease<A>, to: Recipient, mad: &[u8]) -> Result<Self> {
        let data_len = mad.len().checked_sub(HEADER_SIZE);
        let spec = BufferSpec {
            remote_qp: to.qp,
            pkey_index: to.pkey_index,
            rmpp: false,
            header_len: HEADER_SIZE,
            data_len: data_len
                .filter(|_| to.ah.is_for(agent.port()))
                .ok_or(EINVAL)?,
            base_version: mad.first().copied().unwrap_or(BASE_VERSION),
        };
        let ah = KBox::new(to.ah, GFP_KERNEL)?;
        let mut raw = SendBuffer::create(agent, &spec, GFP_KERNEL)?;
        // SAFETY: The buffer is new, and its packet has room for the lengths in `spec`.
        let buffer = unsafe {
            let packet = raw.as_ref().packet().cast::<u8>();
            packet.copy_from_nonoverlapping(mad.as_ptr(), mad.len());
            raw.as_mut()
        };
        if agent.port().number() == 0 {
            buffer.exit_port.set(to.exit_port as u8);
        }
        buffer.public.get_mut().ah = ah.as_raw();
        buffer.own_ah = Some(ah);
        // INVARIANT: The buffer owns its address handle, and has no client.
        Ok(Self(raw))
    }

    /// Makes it wait for a response.
    pub(crate) fn set_timeout(&mut self, timeout_ms: u32, retries: u32) {
        let public = self.buffer().public.get();
        // SAFETY: By the invariant the client has finished with these fields.
        unsafe {
            ((*public).timeout_ms, (*public).retries) = (timeout_ms as c_int, retries as c_int)
        };
    }

    pub(super) fn buffer(&self) -> &SendBuffer<A> {
        // SAFETY: By the invariant it is alive.
        unsafe { self.0.as_ref() }
    }

    pub(super) fn extras(&self) -> &Extras<A> {
        // SAFETY: By the invariant only this touches the extras.
        unsafe { &*self.buffer().extras.get() }
    }

    pub(super) fn extras_mut(&mut self) -> &mut Extras<A> {
        // SAFETY: As in `extras`, and `self` is exclusive.
        unsafe { &mut *self.buffer().extras.get() }
    }

    /// What C knows it by.
    pub(crate) fn as_raw(&self) -> *mut sys::ib_mad_send_buf {
        self.0.as_ptr().cast()
    }

    pub(crate) fn agent(&self) -> &Lease<A> {
        &self.buffer().agent
    }

    pub(crate) fn pkey_index(&self) -> u16 {
        self.buffer().pkey_index
    }

    pub(crate) fn exit_port(&self) -> u32 {
        self.buffer().exit_port.get().into()
    }

    pub(crate) fn mad(&self) -> &Mad {
        // SAFETY: By the invariant, only this touches the packet.
        unsafe { &*self.buffer().packet() }
    }

    pub(crate) fn mad_mut(&mut self) -> &mut Mad {
        // SAFETY: As in `mad`, and `self` is exclusive.
        unsafe { &mut *self.buffer().packet() }
    }

    /// The packet as it goes on the wire. Of an RMPP message, only the headers mean anything.
    pub(crate) fn bytes(&self) -> &[u8] {
        let buffer = self.buffer();
        // SAFETY: As in `mad`, and the packet has room for `wire_len` bytes.
        unsafe { core::slice::from_raw_parts(buffer.packet().cast(), buffer.wire_len.into()) }
    }

    /// Describes a post that goes to the wire. `may_be_rmpp` says that its agent has RMPP at all.
    pub(crate) fn describe<'a>(
        &mut self,
        header: &'a Header,
        may_be_rmpp: bool,
    ) -> Result<Outgoing<'a>> {
        let ah = NonNull::new(self.ah()).ok_or(EINVAL)?;
        let (buffer, public) = (self.buffer(), self.buffer().public.get());
        // SAFETY: By the invariant the client has finished with these fields.
        let (timeout_ms, retries) = unsafe {
            (
                (*public).timeout_ms,
                core::mem::take(&mut (*public).retries),
            )
        };
        let layout = buffer.segments.as_ref().map(|segments| segments.layout);
        let is_answered = timeout_ms != 0 || layout.is_some();
        Ok(Outgoing {
            header,
            destination: match is_answered && header.class != class::SM_DIRECTED {
                // SAFETY: By the invariant the address handle is alive.
                true => unsafe { Ah::destination(ah.as_ptr()) },
                false => Destination::Unknown,
            },
            // Negative values become very large ones.
            timeout_ms: timeout_ms as u32,
            retries: retries as u32,
            layout,
            is_rmpp: may_be_rmpp && self.mad().is_rmpp(),
            policy: buffer.policy.get(),
        })
    }

    /// Notes the engine's name for the post, for `ib_modify_mad` to find. A post that the engine
    /// holds is reached only under the QP's spinlock.
    pub(crate) fn set_handle(&self, handle: Handle) {
        self.buffer().handle.set(handle);
    }

    /// Exchanges the redirected address. The device must not be using the old one.
    pub(crate) fn swap_reroute(&mut self, reroute: &mut Option<Reroute>) {
        core::mem::swap(&mut self.extras_mut().reroute, reroute);
    }

    fn ah(&self) -> *mut sys::ib_ah {
        // SAFETY: By the invariant the client has finished with this field.
        unsafe { (*self.buffer().public.get()).ah }
    }

    /// Where its packets go.
    pub(crate) fn target(&self, is_redirected: bool) -> Target {
        let buffer = self.buffer();
        let own = Target {
            ah: self.ah(),
            qp: buffer.remote_qp,
            qkey: Target::OWN_QKEY,
            pkey_index: buffer.pkey_index,
            exit_port: buffer.exit_port.get(),
        };
        match &self.extras().reroute {
            Some(reroute) if is_redirected => Target {
                ah: reroute.ah.as_raw(),
                qp: reroute.qp,
                qkey: reroute.qkey,
                pkey_index: reroute.pkey_index,
                ..own
            },
            _ => own,
        }
    }

    /// Writes the MAD, or one `segment` of the RMPP message, to `slot`. Gives its length.
    pub(crate) fn write(&self, segment: Option<(Layout, u32)>, slot: &mut [u8]) -> Option<usize> {
        let (buffer, bytes) = (self.buffer(), self.bytes());
        let Some((layout, number)) = segment else {
            slot.get_mut(..bytes.len())?.copy_from_slice(bytes);
            return Some(bytes.len());
        };
        let segments = buffer.segments.as_ref()?;
        // SAFETY: By the invariant only this touches the segment, which has `size` bytes.
        let data = unsafe { core::slice::from_raw_parts(segments.get(number)?, segments.size) };
        let (headers, rest) = slot.split_at_mut_checked(buffer.header_len.into())?;
        headers.copy_from_slice(bytes.get(..headers.len())?);
        rest.get_mut(..data.len())?.copy_from_slice(data);
        layout.mark(&mut Mad::mut_from_prefix(slot).ok()?.0.rmpp, number);
        Some(bytes.len())
    }
}

impl<A: Sender> Drop for Posted<A> {
    fn drop(&mut self) {
        if self.buffer().own_ah.is_some() {
            // SAFETY: Such a buffer has no client, so by the invariant nothing else knows it.
            unsafe { SendBuffer::destroy(self.0.as_ptr()) };
        }
    }
}
