// SPDX-License-Identifier: GPL-2.0

//! Registering agents, and what they ask of their QP.

use crate::{
    abi::{
        observe::{self, AgentEvent},
        CAgent, Handlers, Posted, LAYER,
    },
    listener::Inbox,
    local, log,
    port::QpLease,
    qp::Kernel,
    subscription, sys, HEAP,
};
use kernel::{
    prelude::*,
    str::BStr,
    sync::atomic::{Atomic, Relaxed},
};
use mad_proto::{
    engine::{AgentRef, Engine, Policy, PostError, Profile, Refusal},
    journal::Program,
    notice::Interest,
    registration::{Claim, Role},
    rmpp,
    smi::{self, Outbound},
    store::Handle,
    wire::{class, Header, Qp},
};
use rdma::os::{
    clock,
    lease::{Lease, Owner},
    task,
    work::Work,
};

/// A request to register an agent.
pub(crate) struct Application {
    pub(crate) device: *mut sys::ib_device,
    pub(crate) port: u32,
    pub(crate) qp: Qp,
    pub(crate) claim: Option<Claim>,
    pub(crate) interest: Option<Interest>,
    pub(crate) rmpp_version: u8,
    /// The flags as the caller gave them, for it to read back.
    pub(crate) flags: u32,
    pub(crate) policy: Policy,
    pub(crate) handlers: Handlers,
    pub(crate) identity: Identity,
}

/// Whom an agent serves.
#[derive(Clone, Copy, Default)]
pub(crate) struct Identity {
    /// A process, or 0 for a module.
    pub(crate) pid: u32,
    /// Its name, padded with zeros. Empty if it is not known.
    pub(crate) name: [u8; 16],
}

impl kernel::fmt::Display for Identity {
    fn fmt(&self, f: &mut kernel::fmt::Formatter<'_>) -> kernel::fmt::Result {
        // A process chooses its own name. `BStr` escapes what is not printable.
        let name = BStr::from_bytes(self.name.split(|&byte| byte == 0).next().unwrap_or(&[]));
        match self.pid {
            0 => f.write_fmt(fmt!("module {}", name)),
            pid => f.write_fmt(fmt!("{} (pid {})", name, pid)),
        }
    }
}

impl Application {
    fn wants_raw_rmpp(&self) -> bool {
        self.flags & sys::IB_MAD_USER_RMPP != 0
    }

    fn is_valid(&self) -> bool {
        self.rmpp_version <= rmpp::VERSION
            && match &self.claim {
                Some(claim) => {
                    self.handlers.receives() && claim.is_valid(self.qp, self.rmpp_version != 0)
                }
                None => self.handlers.sends() && !self.wants_raw_rmpp(),
            }
    }

    fn find_qp(&self) -> Result<QpLease> {
        let layer = LAYER.lock();
        let mut error = ENODEV;
        for qp in &layer.qps {
            if (qp.port().raw_device(), qp.port().number()) == (self.device, self.port) {
                if qp.kind == self.qp {
                    return Ok(qp.clone());
                }
                error = EPROTONOSUPPORT;
            }
        }
        Err(error)
    }
}

/// An agent's id, unique on the host while this exists. Reassemblies know the agent only by it, so
/// they end with it.
struct Id(u32, QpLease);

impl Drop for Id {
    fn drop(&mut self) {
        while self.1.reassembler.lock().forget_agent(self.0) {}
        LAYER.lock().ids.release(self.0);
    }
}

/// A registered agent. Each send buffer and each delivery in progress holds a lease on it.
#[pin_data]
pub(crate) struct Agent {
    #[pin]
    pub(crate) c: CAgent,
    /// The engine's name for the agent.
    handle: Atomic<u64>,
    id: Id,
    pub(crate) rmpp_version: u8,
    /// Whether the layer runs RMPP for it.
    pub(crate) has_rmpp: bool,
    pub(crate) policy: Policy,
    pub(crate) identity: Identity,
    /// The class and version that it takes requests in, or zeros.
    pub(crate) class: (u8, u8),
    /// The copies that wait for a listener.
    pub(crate) inbox: Option<Pin<KBox<Work<Inbox>>>>,
    /// The notices that it subscribes to. It hears no other Reports.
    pub(crate) interest: Option<KBox<Interest>>,
    pub(crate) qp: QpLease,
}

/// An agent, as the engine holds it.
#[derive(Clone)]
pub(crate) struct Member(pub(crate) Lease<Agent>);

impl core::ops::Deref for Member {
    type Target = Lease<Agent>;

    #[inline]
    fn deref(&self) -> &Lease<Agent> {
        &self.0
    }
}

impl AgentRef for Member {
    fn program(&self) -> Program {
        let Identity { pid, name } = self.identity;
        Program { pid, name }
    }

    #[inline]
    fn may_receive(&self, pkey_index: u16) -> bool {
        self.c.check_security(pkey_index).is_ok()
    }
}

impl Agent {
    /// Registers an agent. A collision with another agent's claim is `EADDRINUSE`.
    pub(crate) fn register(application: &Application) -> Result<Owner<Self>> {
        let qp = application.find_qp();
        if !application.is_valid() && qp.as_ref().err() != Some(&EPROTONOSUPPORT) {
            return Err(EINVAL);
        }
        let qp = qp?;
        let id = LAYER.lock().ids.take(&HEAP).map_err(|_| ENOMEM)?;
        let id = Id(id, qp.clone());
        let profile = Profile {
            id: id.0,
            claim: application.claim,
            receives: application.handlers.receives(),
            rmpp: application.rmpp_version != 0 && !application.wants_raw_rmpp(),
        };
        let listens = (application.claim).filter(|claim| claim.role == Role::Listener);
        let inbox = listens.map(|claim| Work::new(Inbox::new(claim.hears_notices())));
        let inbox = inbox.map(|inbox| KBox::try_pin_init(inbox, GFP_KERNEL));
        let inbox = inbox.transpose()?;
        let interest = application.interest.clone();
        let interest = (interest.map(|interest| KBox::new(interest, GFP_KERNEL))).transpose()?;
        let pages = Engine::<Kernel>::agent_pages(&HEAP).map_err(|_| ENOMEM)?;
        let qp = &qp;
        let agent = Owner::new(try_pin_init!(Self {
            c <- CAgent::new(application, &qp.pair, profile.id),
            handle: Atomic::new(0),
            id,
            rmpp_version: application.rmpp_version,
            has_rmpp: profile.rmpp,
            policy: application.policy,
            identity: application.identity,
            class: application.claim.map_or((0, 0), |claim| (claim.class, claim.version)),
            inbox,
            interest,
            qp: qp.clone(),
        }))?;

        let mut state = qp.state.lock();
        let handle = state
            .engine
            .register(Member(agent.clone()), &profile, pages);
        // Stored under the lock, since the first packet may bring a handler that posts.
        agent
            .handle
            .store(handle.unwrap_or_default().into(), Relaxed);
        let rival = (profile.claim.as_ref().filter(|_| handle.is_err()))
            .and_then(|claim| state.engine.rival(claim))
            .map(|(rival, method)| (rival.identity, method));
        drop(state);
        if handle.is_ok() {
            observe::agent(AgentEvent::Created, &agent);
        }
        match handle {
            Ok(_) => match subscription::join(&agent) {
                Ok(()) => Ok(agent),
                Err(error) => {
                    Self::unregister(agent);
                    Err(error)
                }
            },
            Err(Refusal::Collision) => {
                agent.count_refusal("has_owner");
                if let Some((owner, method)) = rival.filter(|_| qp.refusal_lines.allows()) {
                    let (class, version) = agent.class;
                    log::error(&qp.pair, fmt!(
                        "Method {} already in use in class {:#04x} version {}: {} has it, and {} is refused",
                        method, class, version, owner, agent.identity
                    ));
                }
                Err(EADDRINUSE)
            }
            Err(Refusal::Limit) => {
                agent.count_refusal("limit");
                Err(ENOSPC)
            }
        }
    }

    /// Cancels the agent's sends, and waits for its handlers and until its buffers are freed.
    pub(crate) fn unregister(agent: Owner<Self>) {
        observe::agent(AgentEvent::Unregistered, &agent);
        subscription::leave(&agent);
        let (qp, handle) = (&agent.qp, agent.handle());
        qp.state.lock().engine.close(handle);
        agent.inbox.as_ref().inspect(|inbox| inbox.close());
        let mut has_more = true;
        while has_more {
            let mut state = qp.state.lock();
            has_more = state.engine.flush(handle);
            qp.follow_up(&mut state, clock::now());
            drop(state);
            task::yield_if_needed();
        }
    }

    #[inline]
    pub(crate) fn id(&self) -> u32 {
        self.id.0
    }

    #[inline]
    pub(crate) fn handle(&self) -> Handle {
        self.handle.load(Relaxed).into()
    }

    /// Whether the agent may send such a MAD.
    #[inline(always)]
    pub(crate) fn check_post(&self, header: &Header, pkey_index: u16) -> Result {
        self.c.check_security(pkey_index)?;
        if !self.c.handlers().sends() || (self.rmpp_version != 0 && !class::has_rmpp(header.class))
        {
            return Err(EINVAL);
        }
        subscription::overhear_request(self, header);
        match self.inbox.is_some() && header.is_response() {
            true => Err(EPERM),
            false => Ok(()),
        }
    }

    /// Posts one buffer of this agent. Only an SMP that stays on this node sleeps.
    #[inline]
    pub(crate) fn post(&self, mut buffer: Posted) -> Result {
        let header = buffer.mad().header;
        self.check_post(&header, buffer.pkey_index())?;
        if header.class == class::SM_DIRECTED {
            let (node, port) = (self.qp.port().node(), buffer.exit_port());
            let route = smi::outbound(buffer.mad_mut(), &node, port).map_err(|_| {
                (self.qp).complain(fmt!("Invalid directed route from {}", self.identity));
                EINVAL
            })?;
            if let Outbound::Local { slid } = route {
                return local::post(self, buffer, slid);
            }
        }

        let (mut request, now) = (buffer.describe(&header), clock::now());
        buffer.address(&mut request)?;
        let mut state = self.qp.state.lock();
        let handle = state.engine.post(self.handle(), buffer, &request, now);
        let handle = handle.map_err(post_error)?;
        (state.engine.buffer(handle)).inspect(|buffer| buffer.set_handle(handle));
        self.qp.follow_up(&mut state, now);
        Ok(())
    }
}

/// The errno of a post that the engine gave back.
pub(crate) fn post_error((_, error): (Posted, PostError<Error>)) -> Error {
    match error {
        PostError::Closed => ENODEV,
        PostError::NoRoom => ENOMEM,
        PostError::Wire(error) => error,
    }
}
