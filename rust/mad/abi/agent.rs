// SPDX-License-Identifier: GPL-2.0

//! `struct ib_mad_agent`, and the calls of its handlers.

use super::{
    observe::{self, AgentEvent},
    Shared, SharedPacket,
};
use crate::{
    agent::{Agent, Application},
    sys,
};
use core::{mem::ManuallyDrop, ptr::null_mut};
use kernel::{container_of, prelude::*, types::Opaque};
use mad_proto::stats::Reason;
use rdma::{os::lease::Lease, verbs::QueuePair};

/// An agent's callbacks.
///
/// # Invariants
///
/// They may be called with an agent that has this context, until it has been unregistered.
#[derive(Clone, Copy)]
pub(crate) struct Handlers {
    send: sys::ib_mad_send_handler,
    receive: sys::ib_mad_recv_handler,
    backlog: sys::ib_mad_backlog_handler,
    context: *mut c_void,
}

impl Handlers {
    /// # Safety
    ///
    /// The invariant must hold.
    pub(super) unsafe fn new(
        send: sys::ib_mad_send_handler,
        receive: sys::ib_mad_recv_handler,
        context: *mut c_void,
    ) -> Self {
        Self {
            send,
            receive,
            backlog: None,
            context,
        }
    }

    /// # Safety
    ///
    /// The invariant must hold for `backlog` too.
    pub(super) unsafe fn with_backlog(self, backlog: sys::ib_mad_backlog_handler) -> Self {
        Self { backlog, ..self }
    }

    #[inline]
    pub(crate) fn sends(&self) -> bool {
        self.send.is_some()
    }

    #[inline]
    pub(crate) fn receives(&self) -> bool {
        self.receive.is_some()
    }

    /// The address of a handler, from which its module can be found.
    pub(super) fn address(&self) -> usize {
        let send = self.send.map(|handler| handler as usize);
        send.or(self.receive.map(|handler| handler as usize))
            .unwrap_or(0)
    }
}

/// The part of an agent that C sees. The security code links it into a list, so it is pinned.
#[pin_data(PinnedDrop)]
pub(crate) struct CAgent {
    #[pin]
    raw: Opaque<sys::ib_mad_agent>,
    handlers: Handlers,
    /// It has promised not to write to what it receives.
    only_reads: bool,
}

// SAFETY: The API's contract lets handlers run on any thread, and side by side.
unsafe impl Send for CAgent {}
// SAFETY: As above. Only the security code writes to the struct, under its own lock.
unsafe impl Sync for CAgent {}

impl CAgent {
    pub(crate) fn new<'a>(
        application: &'a Application,
        qp: &'a QueuePair,
        id: u32,
    ) -> impl PinInit<Self, Error> + 'a {
        let agent = sys::ib_mad_agent {
            device: application.device,
            qp: qp.as_raw(),
            recv_handler: application.handlers.receive,
            send_handler: application.handlers.send,
            context: application.handlers.context,
            hi_tid: id,
            flags: application.flags,
            port_num: application.port as u8,
            rmpp_version: application.rmpp_version,
            ..pin_init::zeroed()
        };
        try_pin_init!(Self {
            // SAFETY: `try_ffi_init` passes the agent's pinned place. Its device and QP are alive.
            raw <- Opaque::try_ffi_init(|raw: *mut sys::ib_mad_agent| unsafe {
                raw.write(agent);
                #[cfg(CONFIG_SECURITY_INFINIBAND)]
                kernel::error::to_result(sys::ib_mad_agent_security_setup(raw, (*(*raw).qp).qp_type))?;
                Ok::<(), Error>(())
            }),
            handlers: application.handlers,
            only_reads: application.flags & sys::IB_MAD_SHARED_RECV != 0,
        })
    }

    #[inline]
    pub(super) fn as_raw(&self) -> *mut sys::ib_mad_agent {
        self.raw.get()
    }

    #[inline]
    pub(crate) fn handlers(&self) -> &Handlers {
        &self.handlers
    }

    /// Whether the security policy lets the agent use a partition. Works in any context.
    #[inline]
    pub(crate) fn check_security(&self, _pkey_index: u16) -> Result {
        #[cfg(CONFIG_SECURITY_INFINIBAND)]
        // SAFETY: The function takes C's private agent, but reads only the public one at its start.
        kernel::error::to_result(unsafe {
            sys::ib_mad_enforce_security(self.as_raw().cast(), _pkey_index)
        })?;
        Ok(())
    }

    /// Gives `packet` to the receive handler, and tells whether there was the memory to. May sleep.
    #[inline]
    pub(crate) fn deliver(
        &self,
        packet: impl Into<SharedPacket>,
        request: Option<&Shared>,
    ) -> bool {
        // SAFETY: This is part of an agent, which is alive.
        let (agent, mut packet) = (unsafe { borrow(self.as_raw()) }, packet.into());
        if observe::is_on() {
            observe::agent(AgentEvent::Received, &agent);
        }
        if !self.only_reads && packet.has_other_readers() {
            let Ok(copy) = packet.try_clone() else {
                agent.qp.count_drop(agent.id(), Reason::NoMemory);
                return false;
            };
            packet = copy.into();
        }
        if let Some(receive) = self.handlers.receive {
            let request = request.map_or(null_mut(), Shared::as_raw);
            // SAFETY: The agent is alive, so by the invariant of `Handlers` the call is allowed.
            unsafe { receive(self.as_raw(), request, packet.into_raw()) }
        }
        true
    }

    /// Asks the agent how far behind its reader is. May sleep.
    pub(crate) fn backlog(&self) -> Option<sys::ib_mad_backlog> {
        let (ask, mut backlog) = (self.handlers.backlog?, pin_init::zeroed());
        // SAFETY: The agent is alive, so by the invariant of `Handlers` the call is allowed.
        unsafe { ask(self.as_raw(), &raw mut backlog) }.then_some(backlog)
    }

    /// Calls the send handler. May sleep.
    ///
    /// # Safety
    ///
    /// The completion must be the only one for a post of this agent.
    #[inline]
    pub(super) unsafe fn complete(&self, mut completion: sys::ib_mad_send_wc) {
        if let Some(send) = self.handlers.send {
            // SAFETY: The agent is alive, so by the invariant of `Handlers` the call is allowed.
            unsafe { send(self.as_raw(), &raw mut completion) }
        }
    }
}

#[pinned_drop]
impl PinnedDrop for CAgent {
    fn drop(self: Pin<&mut Self>) {
        #[cfg(CONFIG_SECURITY_INFINIBAND)]
        // SAFETY: `new` set the agent up, and its QP is dropped after it.
        unsafe {
            sys::ib_mad_agent_security_cleanup(self.as_raw());
        }
    }
}

/// The agent that C knows by `raw`.
///
/// # Safety
///
/// `raw` must come from a registration, and the agent must stay alive while the result is used.
#[inline]
pub(super) unsafe fn borrow(raw: *mut sys::ib_mad_agent) -> ManuallyDrop<Lease<Agent>> {
    // SAFETY: Every registration returns the `raw` of the `c` of an `Agent` that has an owner.
    unsafe {
        let c = container_of!(Opaque::cast_from(raw), CAgent, raw);
        Lease::borrow_raw(container_of!(c, Agent, c))
    }
}
