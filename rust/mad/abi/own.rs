// SPDX-License-Identifier: GPL-2.0

//! The agent through which the layer sends its own packets.

use super::{
    send::{Order, SendBuffer},
    Handlers, Posted,
};
use crate::{
    agent::{Agent, Application, Identity},
    sys,
};
use core::{mem::ManuallyDrop, ptr::null_mut};
use kernel::prelude::*;
use mad_proto::{
    engine::Policy,
    wire::{BASE_VERSION, HEADER_SIZE},
};
use rdma::{
    os::lease::Owner,
    verbs::{PdAh, QueuePair},
};

/// Where one of the layer's own packets goes.
pub(crate) struct Recipient {
    pub(crate) ah: PdAh,
    pub(crate) qp: u32,
    pub(crate) pkey_index: u16,
    /// On a switch, the port to leave by.
    pub(crate) exit_port: u32,
}

/// The layer's own agent on a QP. Dropping it unregisters it.
///
/// # Invariants
///
/// Its send handler is [`complete`], and each of its buffers comes from [`Self::post`].
pub(crate) struct OwnAgent(ManuallyDrop<Owner<Agent>>);

impl OwnAgent {
    pub(crate) fn register(qp: &QueuePair) -> Result<Self> {
        let agent = Agent::register(&Application {
            device: qp.port().raw_device(),
            port: qp.port().number(),
            qp: qp.kind(),
            claim: None,
            interest: None,
            rmpp_version: 0,
            flags: 0,
            policy: Policy::default(),
            // SAFETY: The handler needs no context, and by the invariant gets only its own buffers.
            handlers: unsafe { Handlers::new(Some(complete), None, null_mut()) },
            identity: Identity {
                pid: 0,
                name: *b"ib_core\0\0\0\0\0\0\0\0\0",
            },
        })?;
        Ok(Self(ManuallyDrop::new(agent)))
    }

    pub(crate) fn agent(&self) -> &Agent {
        &self.0
    }

    /// Sends `mad`, and expects nothing. An error comes with the C layer's name for the step that
    /// failed. May sleep.
    pub(crate) fn post(&self, to: Recipient, mad: &[u8]) -> Result<(), (&'static str, Error)> {
        let creating = |error| ("ib_create_send_mad", error);
        let data_len = mad.len().checked_sub(HEADER_SIZE);
        let order = Order {
            remote_qp: to.qp,
            pkey_index: to.pkey_index,
            rmpp: false,
            header_len: HEADER_SIZE,
            data_len: (data_len.filter(|_| to.ah.is_for(&self.0.qp.pair)))
                .ok_or(creating(EINVAL))?,
            base_version: mad.first().copied().unwrap_or(BASE_VERSION),
        };
        let ah = KBox::new(to.ah, GFP_KERNEL).map_err(|_| creating(ENOMEM))?;
        let raw = SendBuffer::create(&self.0, &order, GFP_KERNEL).map_err(creating)?;
        // SAFETY: The buffer is new, and its packet has room for the lengths in the order. It owns
        // the address handle from here on, and nothing else touches it until `free`.
        let posted = unsafe {
            let buffer = raw.as_ref();
            (buffer.packet().cast::<u8>()).copy_from_nonoverlapping(mad.as_ptr(), mad.len());
            if self.0.qp.port().number() == 0 {
                buffer.exit_port.set(to.exit_port as u8);
            }
            (*buffer.public.get()).ah = ah.as_raw();
            (*buffer.public.get()).context = [KBox::into_raw(ah).cast(), null_mut()];
            Posted::new(raw.cast())
        };
        self.0.post(posted).map_err(|error| {
            // SAFETY: A post that fails gives the buffer back.
            unsafe { free(raw.as_ptr().cast()) };
            ("ib_post_send_mad", error)
        })
    }
}

impl Drop for OwnAgent {
    fn drop(&mut self) {
        // SAFETY: The field is not used again.
        Agent::unregister(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

/// # Safety
///
/// `buffer` must come from [`OwnAgent::post`], not be posted, and not be used again.
unsafe fn free(buffer: *mut sys::ib_mad_send_buf) {
    // SAFETY: The caller gives up the buffer, whose first context is its boxed address handle.
    unsafe {
        let [ah, _] = (*buffer).context;
        drop(KBox::from_raw(ah.cast::<PdAh>()));
        SendBuffer::destroy(buffer.cast());
    }
}

/// # Safety
///
/// Only as the send handler of an [`OwnAgent`].
unsafe extern "C" fn complete(_: *mut sys::ib_mad_agent, end: *mut sys::ib_mad_send_wc) {
    // SAFETY: A completion gives back a buffer of the agent.
    unsafe { free((*end).send_buf) }
}
