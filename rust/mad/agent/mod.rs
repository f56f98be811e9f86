// SPDX-License-Identifier: GPL-2.0

//! One agent: who it is, and how its handlers get to run.

mod copies;
pub(crate) mod events;
mod exchange;
#[expect(unsafe_code)]
mod handlers;
pub(crate) mod id;
mod queue;

pub(crate) use copies::Message;
pub(crate) use exchange::Exchange;
pub(crate) use handlers::{CAgent, Callbacks, EarlyRequest, Handlers};

use crate::{buffer::Sender, observe::trace, sys, HANDLERS};
use events::Events;
use id::Id;
use kernel::{
    alloc::Flags,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use mad_proto::{
    engine::Policy,
    journal::Program,
    notice::Interest,
    registration::{Claim, Role},
    rmpp,
    stats::Reason,
    store::Handle,
    wire::{class, Header, Qp},
};
use rdma::{
    device::Port,
    os::{
        lease::{Lease, Owner},
        work::Work,
    },
    verbs::QueuePair,
};

/// What an agent needs of its QP. All of it works in any context.
pub(crate) trait AgentQp: Send + Sync + 'static {
    fn pair(&self) -> &QueuePair;
    /// Counts a dropped packet, also against the agent with `id` unless that is 0.
    fn count_drop(&self, id: u32, reason: Reason);
    /// As [`Sender::reserve`].
    fn reserve(&self, flags: Flags) -> Result;
    /// As [`Sender::unreserve`].
    fn unreserve(&self);
}

/// What an agent is registered with.
pub(crate) struct AgentSpec {
    pub(crate) claim: Option<Claim>,
    pub(crate) interest: Option<Interest>,
    pub(crate) rmpp_version: u8,
    /// The flags as the caller gave them, for it to read back.
    pub(crate) flags: u32,
    pub(crate) policy: Policy,
    pub(crate) handlers: Handlers,
    pub(crate) program: Program,
}

impl AgentSpec {
    /// An agent of the layer itself, which takes no requests.
    pub(crate) fn own(handlers: Handlers, port: &Port) -> Self {
        Self {
            claim: None,
            interest: None,
            rmpp_version: 0,
            // Its completions destroy address handles, which takes firmware on some RoCE devices.
            flags: match port.is_ethernet() {
                true => 0,
                false => sys::IB_MAD_NONBLOCKING_HANDLERS,
            },
            policy: Policy::default(),
            handlers,
            program: Program {
                pid: 0,
                name: *b"ib_core\0\0\0\0\0\0\0\0\0",
            },
        }
    }

    fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    pub(crate) fn is_valid(&self, qp: Qp) -> bool {
        self.rmpp_version <= rmpp::VERSION
            && match &self.claim {
                Some(claim) => {
                    self.handlers.receives() && claim.is_valid(qp, self.rmpp_version != 0)
                }
                None => self.handlers.sends() && !self.has(sys::IB_MAD_USER_RMPP),
            }
    }
}

/// An agent on a `Q`. Each of its send buffers holds a lease on it, and so does whoever runs its
/// handlers.
#[pin_data]
pub(crate) struct Agent<Q: AgentQp> {
    #[pin]
    events: Work<Events<Q>>,
    #[pin]
    pub(crate) c: CAgent,
    /// The engine's name for the agent.
    handle: Atomic<u64>,
    id: Id,
    pub(crate) rmpp_version: u8,
    /// Whether the layer runs RMPP for it.
    pub(crate) has_rmpp: bool,
    is_listener: bool,
    /// Whether it is a listener that is told of a loss, by a gap notice.
    hears_notices: bool,
    /// It has promised that its handlers wait for nothing slow.
    is_nonblocking: bool,
    /// It has promised not to write to what it receives.
    only_reads: bool,
    pub(crate) policy: Policy,
    pub(crate) program: Program,
    /// The class and version that it takes requests in, or zeros.
    pub(crate) class: (u8, u8),
    /// The notices that it subscribes to. It hears no other Reports.
    pub(crate) interest: Option<KBox<Interest>>,
    /// The port does not close while this exists.
    pub(crate) qp: Lease<Arc<Q>>,
}

impl<Q: AgentQp> Agent<Q> {
    /// Makes an agent that its QP does not yet know.
    pub(crate) fn new(qp: &Lease<Arc<Q>>, spec: &AgentSpec) -> Result<Owner<Self>> {
        let id = Id::new()?;
        let listens = spec.claim.filter(|claim| claim.role == Role::Listener);
        let interest = spec.interest.clone();
        let interest = (interest.map(|interest| KBox::new(interest, GFP_KERNEL))).transpose()?;
        // Listeners get an ordinary share of the CPU, so that many of them do not slow the loop.
        let queue = listens.is_none().then_some(&HANDLERS);
        Owner::new(try_pin_init!(Self {
            events <- Work::on(queue, Events::new()),
            c <- CAgent::new(spec, qp.pair(), id.get()),
            handle: Atomic::new(0),
            id,
            rmpp_version: spec.rmpp_version,
            has_rmpp: spec.rmpp_version != 0 && !spec.has(sys::IB_MAD_USER_RMPP),
            is_listener: listens.is_some(),
            hears_notices: listens.is_some_and(|claim| claim.hears_notices()),
            is_nonblocking: spec.has(sys::IB_MAD_NONBLOCKING_HANDLERS),
            only_reads: spec.has(sys::IB_MAD_SHARED_RECV),
            policy: spec.policy,
            program: spec.program,
            class: spec.claim.map_or((0, 0), |claim| (claim.class, claim.version)),
            interest,
            qp: qp.clone(),
        }))
    }

    /// The upper half of its TIDs.
    pub(crate) fn id(&self) -> u32 {
        self.id.get()
    }

    pub(crate) fn handle(&self) -> Handle {
        self.handle.load(Relaxed).into()
    }

    pub(crate) fn set_handle(&self, handle: Handle) {
        self.handle.store(handle.into(), Relaxed);
    }

    /// Whether the agent may send such a MAD.
    pub(crate) fn check_post(&self, header: &Header, pkey_index: u16) -> Result {
        self.c.check_security(pkey_index)?;
        if !self.c.handlers.sends() || (self.rmpp_version != 0 && !class::has_rmpp(header.class)) {
            return Err(EINVAL);
        }
        match self.is_listener && header.is_response() {
            true => Err(EPERM),
            false => Ok(()),
        }
    }

    pub(crate) fn trace(&self, event: trace::AgentEvent) {
        trace::agent(event, self.qp.pair(), self.id(), self.class);
    }
}

impl<Q: AgentQp> Sender for Agent<Q> {
    fn as_raw(&self) -> *mut sys::ib_mad_agent {
        self.c.as_raw()
    }

    fn port(&self) -> &Port {
        self.qp.pair().port()
    }

    fn has_rmpp(&self) -> bool {
        self.has_rmpp
    }

    fn policy(&self) -> Policy {
        self.policy
    }

    fn reserve(&self, flags: Flags) -> Result {
        self.qp.reserve(flags)
    }

    fn unreserve(&self) {
        self.qp.unreserve();
    }
}
