// SPDX-License-Identifier: GPL-2.0

//! Registering and unregistering the agents of a file.

use crate::{
    abi::{self, Register, Register2, RegisterExt},
    file::{FileAgent, OpenFile, MAX_AGENTS},
    handler::FileHandler,
    quota::{Charge, Quota, Resource},
    sys,
    unsolicited::{Intake, Kind},
};
use core::mem::offset_of;
use kernel::{prelude::*, sync::Arc};
use mad_proto::{
    engine::Policy,
    registration::{methods_from_words, Claim, Filter, Role},
    wire::Qp,
};
use rdma::{
    address::AhCache,
    agent::{self, Agent, Notices, Registration},
    os::{fops::Ioctl, get_nospec, lease::Owner, task},
};

/// The registration flags of ABI 5, and those that the extensions add.
const PLAIN_FLAGS: u32 = sys::IB_USER_MAD_USER_RMPP;
const EXTENSION_FLAGS: u32 =
    sys::IB_MAD_LISTEN | sys::IB_MAD_OVERRIDE | sys::IB_MAD_REDIRECT | sys::IB_MAD_BACKOFF;

/// What an agent occupies here and in the MAD layer, or a little more.
const AGENT_BYTES: usize = 2048;

/// Registers the agent that `read` describes, and writes its id to `id_field`.
pub(crate) fn register(
    file: &Arc<OpenFile>,
    id_field: UserPtr,
    long_headers: bool,
    read: impl FnOnce() -> Result<RegisterExt>,
) -> Result {
    if file.port().is_none() {
        file.complain(fmt!("invalid device: it has been removed"));
        return Err(EPIPE);
    }
    let request = read()?;
    // A page fault under the lock would hold up the removal of the device. Trying the field first
    // keeps a registration that is refused from changing anything.
    abi::write_field(id_field, 0, abi::read::<u32, 4>(id_field)?)?;
    let id = add_agent(file, &request, long_headers)
        .inspect_err(|_| file.explain_refusal(&request, PLAIN_FLAGS | EXTENSION_FLAGS))?;
    abi::write_field(id_field, 0, id).inspect_err(|_| _ = unregister(file, id))
}

pub(crate) fn unregister(file: &OpenFile, id: u32) -> Result {
    // Held until the agent has gone, so that its id is not given out before.
    let _registering = file.registering.lock();
    let agent = file.with_state(|state| get_nospec(&mut state.agents, id as usize)?.take());
    agent.flatten().map(drop).ok_or(EINVAL)
}

fn add_agent(file: &Arc<OpenFile>, request: &RegisterExt, long_headers: bool) -> Result<u32> {
    let (pid, name) = task::identity();
    let registration = Registration {
        pid,
        ..registration_of(request, &name)?
    };
    let mut has_had_agents = file.registering.lock();
    let port = file.port().ok_or(EPIPE)?;
    let Some(id) = file
        .with_state(|state| state.agents.iter().position(Option::is_none))
        .flatten()
    else {
        file.complain(fmt!("Max Agents ({}) reached", MAX_AGENTS));
        return Err(ENOMEM);
    };
    let Some(charges) = charge(&file.quota, &registration) else {
        agent::count_refusal(&port, registration.qp);
        return Err(ENOSPC);
    };

    // The first packet may come before registration has returned.
    let was_long = file.header_size() == abi::LONG_HEADER;
    file.use_long_headers(was_long || (long_headers && !*has_had_agents));
    let handler = FileHandler {
        file: file.clone(),
        id: id as u32,
        intake: intake_of(&registration),
    };
    let agent = Agent::register(&port, &registration, handler).and_then(|agent| {
        let agent = FileAgent {
            agent: Owner::of(agent)?,
            handles: AhCache::default(),
            has_rmpp: registration.rmpp_version != 0 && !registration.raw_rmpp,
            _charges: charges,
        };
        Ok(KBox::new(agent, GFP_KERNEL_ACCOUNT)?)
    });
    let agent = agent.map_err(|error| {
        file.use_long_headers(was_long);
        // ABI 5 has no errno of its own for a method that is taken.
        let is_plain = request.size == 0 && request.flags & EXTENSION_FLAGS == 0;
        if is_plain && error == EADDRINUSE {
            EINVAL
        } else {
            error
        }
    })?;
    if !core::mem::replace(&mut *has_had_agents, true) && file.header_size() != abi::LONG_HEADER {
        file.complain(fmt!("did not enable P_Key index support"));
    }
    // The file cannot have been shut: that takes `registering`.
    let mut state = file.state.lock();
    *mad_proto::sure!(
        (*state).as_mut().and_then(|state| state.agents.get_mut(id)),
        Err(EPIPE)
    ) = Some(agent);
    Ok(id as u32)
}

/// The charges for an agent, and for its place among the owners or listeners.
fn charge(quota: &Arc<Quota>, registration: &Registration<'_>) -> Option<(Charge, Option<Charge>)> {
    let role = match registration.claim.filter(|claim| claim.methods != 0) {
        None => None,
        Some(claim) if claim.role == Role::Listener => {
            Some(Charge::new(quota, Resource::Listeners, 0)?)
        }
        Some(_) => Some(Charge::new(quota, Resource::Owners, 0)?),
    };
    Some((Charge::new(quota, Resource::Agents, AGENT_BYTES)?, role))
}

/// How the agent that the calling task registers gets what it has not asked for.
fn intake_of(registration: &Registration<'_>) -> Intake {
    let listener = (registration.claim).filter(|claim| claim.role == Role::Listener);
    Intake {
        kind: match registration.qp {
            _ if listener.is_some() => Kind::Copies,
            Qp::Smi => Kind::Smi,
            Qp::Gsi => Kind::Gsi,
        },
        hides_keys: listener.is_some() && !task::is_administrator(),
        hears_notices: listener.is_some_and(|claim| claim.hears_notices()),
    }
}

pub(crate) fn read_register(ioctl: Ioctl) -> Result<RegisterExt> {
    let old = abi::read::<Register, { size_of::<Register>() }>(ioctl.argument)?;
    let methods = if ioctl.is_compat {
        let words: [u32; 4] = zerocopy::transmute!(old.method_mask);
        methods_from_words(words.into_iter().map(u64::from), u32::BITS)
    } else {
        let words: [u64; 2] = zerocopy::transmute!(old.method_mask);
        methods_from_words(words.into_iter(), u64::BITS)
    };
    let [a, b, c] = old.oui;
    Ok(RegisterExt {
        qp: old.qp.into(),
        method_mask: [methods as u64, (methods >> 64) as u64],
        oui: u32::from_be_bytes([0, a, b, c]),
        class: old.class,
        version: old.version,
        rmpp_version: old.rmpp_version,
        ..RegisterExt::default()
    })
}

pub(crate) fn read_register2(argument: UserPtr) -> Result<RegisterExt> {
    let old = abi::read::<Register2, { size_of::<Register2>() }>(argument)?;
    if old.qp <= 1 && old.flags & !(PLAIN_FLAGS | EXTENSION_FLAGS) != 0 {
        // A caller that knows nothing of the extensions sees nothing of them.
        abi::write_field(argument, offset_of!(Register2, flags), PLAIN_FLAGS)?;
    }
    Ok(RegisterExt {
        qp: old.qp,
        flags: old.flags,
        method_mask: old.method_mask,
        oui: old.oui,
        class: old.class,
        version: old.version,
        rmpp_version: old.rmpp_version,
        ..RegisterExt::default()
    })
}

/// Checks a request, and the caller's right to make it.
fn registration_of<'a>(request: &'a RegisterExt, name: &'a [u8]) -> Result<Registration<'a>> {
    let qp = [Qp::Smi, Qp::Gsi]
        .get(request.qp as usize)
        .copied()
        .ok_or(EINVAL)?;
    if request.flags & !(PLAIN_FLAGS | EXTENSION_FLAGS) != 0
        || request.reserved != 0
        || request.filter_reserved != 0
    {
        return Err(EINVAL);
    }
    let has = |flag| request.flags & flag != 0;
    let attributes = request.attrs.get(..request.num_attrs as usize);
    let claim = Claim {
        class: request.class,
        version: request.version,
        oui: request.oui,
        methods: methods_from_words(request.method_mask.into_iter(), u64::BITS),
        attributes: attributes.and_then(Filter::new).ok_or(E2BIG)?,
        role: match (has(sys::IB_MAD_LISTEN), has(sys::IB_MAD_OVERRIDE)) {
            (false, false) => Role::Owner,
            (false, true) => Role::Override,
            (true, false) => Role::Listener,
            (true, true) => return Err(EINVAL),
        },
    };
    if claim.class == 0 && (claim.role != Role::Owner || !claim.attributes.is_empty()) {
        return Err(EINVAL);
    }
    let is_allowed =
        || (claim.role == Role::Listener && task::may_capture()) || task::may_administer();
    if claim.is_privileged() && !is_allowed() {
        return Err(EPERM);
    }
    Ok(Registration {
        claim: (claim.class != 0).then_some(claim),
        rmpp_version: request.rmpp_version,
        raw_rmpp: has(sys::IB_USER_MAD_USER_RMPP),
        policy: Policy {
            redirect: has(sys::IB_MAD_REDIRECT),
            back_off: has(sys::IB_MAD_BACKOFF),
            deadline_ms: 0,
        },
        notices: Notices {
            traps: request
                .traps
                .get(..request.num_traps as usize)
                .ok_or(E2BIG)?,
            lids: request.lids.into(),
            gids: request.gids.into(),
        },
        // A listener gets its copies in a work item of its own, so that the QP's loop does not pay
        // for them.
        nonblocking: claim.role != Role::Listener,
        ..Registration::new(qp, name)
    })
}
