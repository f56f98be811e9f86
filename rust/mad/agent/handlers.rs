// SPDX-License-Identifier: GPL-2.0

//! `struct ib_mad_agent`, and the calls of its handlers.

use super::{AgentSpec, Exchange};
use crate::{
    buffer::{Ended, Posted, Sender, SharedPacket},
    sys,
};
use core::ptr::null_mut;
use kernel::{container_of, prelude::*, sync::Arc, types::Opaque};
use mad_proto::{invariant, sure};
use rdma::verbs::QueuePair;

/// A module's handlers.
///
/// # Invariants
///
/// They may be called with an agent that has this context, until it has been unregistered.
#[derive(Clone, Copy)]
pub(crate) struct Callbacks {
    send: sys::ib_mad_send_handler,
    receive: sys::ib_mad_recv_handler,
    backlog: sys::ib_mad_backlog_handler,
    context: *mut c_void,
}

impl Callbacks {
    /// # Safety
    ///
    /// The invariant must hold.
    pub(crate) unsafe fn new(
        send: sys::ib_mad_send_handler,
        receive: sys::ib_mad_recv_handler,
        backlog: sys::ib_mad_backlog_handler,
        context: *mut c_void,
    ) -> Self {
        Self {
            send,
            receive,
            backlog,
            context,
        }
    }

    /// The address of a handler, from which its module can be found.
    pub(crate) fn address(&self) -> usize {
        let send = self.send.map(|handler| handler as usize);
        (send.or(self.receive.map(|handler| handler as usize))).unwrap_or(0)
    }
}

/// Who hears of an agent's events.
#[derive(Clone)]
pub(crate) enum Handlers {
    Module(Callbacks),
    /// The layer itself, which makes requests.
    Exchange(Arc<Exchange>),
    /// Nobody: the layer only sends through the agent.
    Nobody,
}

impl Handlers {
    pub(crate) fn sends(&self) -> bool {
        !matches!(self, Self::Module(Callbacks { send: None, .. }))
    }

    pub(crate) fn receives(&self) -> bool {
        !matches!(
            self,
            Self::Module(Callbacks { receive: None, .. }) | Self::Nobody
        )
    }
}

/// A request whose response has come while the device still has one of its packets.
///
/// # Invariants
///
/// The buffer stays posted for as long as this exists.
pub(crate) struct EarlyRequest(*mut sys::ib_mad_send_buf);

// SAFETY: The pointer is only passed to a handler, which may run on any thread.
unsafe impl Send for EarlyRequest {}

impl EarlyRequest {
    /// # Safety
    ///
    /// The invariant must hold.
    pub(crate) unsafe fn new<A: Sender>(request: &Posted<A>) -> Self {
        Self(request.as_raw())
    }
}

/// The send buffer that a receive handler is shown.
pub(super) enum Cause<'a, A: Sender> {
    None,
    Early(&'a EarlyRequest),
    Ended(&'a Ended<A>),
}

/// The part of an agent that C sees. The security code links it into a list, so it is pinned.
#[pin_data(PinnedDrop)]
pub(crate) struct CAgent {
    #[pin]
    raw: Opaque<sys::ib_mad_agent>,
    pub(crate) handlers: Handlers,
}

// SAFETY: The API's contract lets handlers run on any thread.
unsafe impl Send for CAgent {}
// SAFETY: As above. Only the security code writes to the struct, under its own lock.
unsafe impl Sync for CAgent {}

impl CAgent {
    pub(super) fn new<'a>(
        spec: &'a AgentSpec,
        qp: &'a QueuePair,
        id: u32,
    ) -> impl PinInit<Self, Error> + 'a {
        let mut agent = sys::ib_mad_agent {
            device: qp.port().raw_device(),
            qp: qp.as_raw(),
            hi_tid: id,
            flags: spec.flags,
            port_num: qp.port().number() as u8,
            rmpp_version: spec.rmpp_version,
            ..pin_init::zeroed()
        };
        if let Handlers::Module(module) = spec.handlers {
            (agent.send_handler, agent.recv_handler) = (module.send, module.receive);
            agent.context = module.context;
        }
        try_pin_init!(Self {
            // SAFETY: `try_ffi_init` passes the agent's pinned place. Its device and QP are alive.
            raw <- Opaque::try_ffi_init(move |raw: *mut sys::ib_mad_agent| unsafe {
                raw.write(agent);
                #[cfg(CONFIG_SECURITY_INFINIBAND)]
                kernel::error::to_result(sys::ib_mad_agent_security_setup(raw, (*(*raw).qp).qp_type))?;
                Ok::<(), Error>(())
            }),
            handlers: spec.handlers.clone(),
        })
    }

    pub(crate) fn as_raw(&self) -> *mut sys::ib_mad_agent {
        self.raw.get()
    }

    /// Undoes [`Self::as_raw`].
    ///
    /// # Safety
    ///
    /// `raw` must come from there, and the agent must be alive.
    pub(crate) unsafe fn containing(raw: *mut sys::ib_mad_agent) -> *const Self {
        // SAFETY: The caller vouches for what contains it.
        unsafe { container_of!(Opaque::cast_from(raw), Self, raw) }
    }

    /// Whether the security policy lets the agent use a partition. Works in any context.
    pub(crate) fn check_security(&self, _pkey_index: u16) -> Result {
        #[cfg(CONFIG_SECURITY_INFINIBAND)]
        // SAFETY: The function takes C's private agent, but reads only the public one at its start.
        kernel::error::to_result(unsafe {
            sys::ib_mad_enforce_security(self.as_raw().cast(), _pkey_index)
        })?;
        Ok(())
    }

    /// Asks the agent how far behind its reader is. May sleep.
    pub(crate) fn backlog(&self) -> Option<sys::ib_mad_backlog> {
        let Handlers::Module(module) = self.handlers else {
            return None;
        };
        let (ask, mut backlog) = (module.backlog?, pin_init::zeroed());
        // SAFETY: The agent is alive, so by the invariant of `Callbacks` the call is allowed.
        unsafe { ask(self.as_raw(), &raw mut backlog) }.then_some(backlog)
    }

    /// Calls the receive handler. May sleep.
    pub(super) fn received<A: Sender>(&self, packet: SharedPacket, cause: Cause<'_, A>) {
        let request = match cause {
            Cause::None => null_mut(),
            Cause::Early(request) => request.0,
            Cause::Ended(request) => request.as_raw(),
        };
        match &self.handlers {
            Handlers::Module(module) => {
                let receive = sure!(module.receive);
                // SAFETY: The agent is alive, so by the invariant of `Callbacks` the call is
                // allowed. The borrow in `cause` keeps the request posted.
                unsafe { receive(self.as_raw(), request, packet.into_raw()) }
            }
            Handlers::Exchange(exchange) => exchange.received(packet),
            Handlers::Nobody => {}
        }
    }

    /// Calls the send handler for a post of this agent. May sleep.
    pub(super) fn completed<A: Sender>(&self, ended: Ended<A>) {
        if ended.agent().as_raw() != self.as_raw() {
            return invariant::broken();
        }
        match (&self.handlers, ended.hand_back()) {
            (Handlers::Module(module), Some(mut completion)) => {
                let send = sure!(module.send);
                // SAFETY: The agent is alive, so by the invariant of `Callbacks` the call is
                // allowed. The buffer is its own, and a post has only one `Ended`.
                unsafe { send(self.as_raw(), &raw mut completion) }
            }
            (Handlers::Exchange(exchange), _) => exchange.ended(),
            _ => {}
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
