// SPDX-License-Identifier: GPL-2.0

//! The table of `rdma/ib_mad_ext.h`.

use super::exports::{borrow, claim_of, into_raw, module_at, qp_of, SendBuffer};
use crate::{
    agent::{events, AgentSpec, Callbacks, Handlers},
    buffer::Packet,
    layer,
    service::post,
    sys,
};
use core::{mem::ManuallyDrop, ptr::NonNull};
use kernel::prelude::*;
use mad_proto::{
    engine::Policy,
    journal::{Fact, Program},
    notice::{BadInterest, Interest},
    registration::{Claim, Filter, Role},
    stats::{Event, Reason},
};
use rdma::os::task;

const POLICY_FLAGS: u32 = sys::IB_MAD_REDIRECT | sys::IB_MAD_BACKOFF;
const ROLE_FLAGS: u32 = sys::IB_MAD_LISTEN | sys::IB_MAD_OVERRIDE;
const KNOWN_FLAGS: u32 = sys::IB_MAD_USER_RMPP
    | sys::IB_MAD_LAZY_COMPLETION
    | sys::IB_MAD_SHARED_RECV
    | sys::IB_MAD_NONBLOCKING_HANDLERS
    | ROLE_FLAGS
    | POLICY_FLAGS;

#[no_mangle]
static ib_mad_ext: sys::ib_mad_ext_ops = sys::ib_mad_ext_ops {
    size: size_of::<sys::ib_mad_ext_ops>() as u32,
    features: sys::IB_MAD_FEATURE_LISTEN
        | sys::IB_MAD_FEATURE_ATTR_FILTER
        | sys::IB_MAD_FEATURE_SUBSCRIBE
        | sys::IB_MAD_FEATURE_REDIRECT
        | sys::IB_MAD_FEATURE_BACKOFF,
    register_agent: Some(register_agent),
    set_send_policy: Some(set_send_policy),
    flush_completions: Some(flush_completions),
    count_drop: Some(count_drop),
    send_datagram: Some(send_datagram),
    count_refusal: Some(count_refusal),
    count_dropped_recv: Some(count_dropped_recv),
};

extern "C" fn count_refusal(device: *mut sys::ib_device, port: u32, qp_type: sys::ib_qp_type) {
    if let Ok(open) = qp_of(qp_type).and_then(|kind| layer::find(device, port, kind)) {
        let (pid, name) = task::identity();
        open.qp.count_refusal("limit", Program { pid, name }, 0);
    }
}

fn policy_of(flags: u32, deadline_ms: u32) -> Policy {
    Policy {
        redirect: flags & sys::IB_MAD_REDIRECT != 0,
        back_off: flags & sys::IB_MAD_BACKOFF != 0,
        deadline_ms,
    }
}

/// The claim that a request, a filter and the flags make together.
fn narrow(
    request: Option<&sys::ib_mad_reg_req>,
    filter: Option<&sys::ib_mad_filter>,
    flags: u32,
) -> Result<Option<Claim>> {
    let role = match flags & ROLE_FLAGS {
        0 => Role::Owner,
        sys::IB_MAD_LISTEN => Role::Listener,
        sys::IB_MAD_OVERRIDE => Role::Override,
        _ => return Err(EINVAL),
    };
    let attributes = match filter {
        None => Filter::default(),
        Some(filter) if filter.reserved != 0 => return Err(EINVAL),
        Some(filter) => (filter.attrs.get(..filter.num_attrs as usize))
            .and_then(Filter::new)
            .ok_or(E2BIG)?,
    };
    match request {
        None if role == Role::Owner && attributes.is_empty() => Ok(None),
        None => Err(EINVAL),
        Some(request) => Ok(Some(Claim {
            attributes,
            role,
            ..claim_of(request)
        })),
    }
}

/// The notices that a filter subscribes to.
fn interest_of(claim: Option<&Claim>, filter: &sys::ib_mad_filter) -> Result<Option<Interest>> {
    let traps = filter.traps.get(..filter.num_traps as usize).ok_or(E2BIG)?;
    let (lids, gids) = (
        (filter.lid_first, filter.lid_last),
        (filter.gid_first, filter.gid_last),
    );
    Interest::new(claim, traps, lids, gids).map_err(|unfit| match unfit {
        BadInterest::TooMany => E2BIG,
        BadInterest::NeedsKey => ENOKEY,
        BadInterest::Invalid => EINVAL,
    })
}

/// # Safety
///
/// `attributes` must be valid for the size that it starts with, and so must what it points to. The
/// handlers must be callable until unregistration.
unsafe extern "C" fn register_agent(
    device: *mut sys::ib_device,
    attributes: *const sys::ib_mad_agent_attr,
) -> *mut sys::ib_mad_agent {
    // SAFETY: Every version of the struct starts with its size.
    match (unsafe { *attributes.cast::<u32>() } as usize).cmp(&size_of::<sys::ib_mad_agent_attr>())
    {
        core::cmp::Ordering::Less => return EINVAL.to_ptr(),
        core::cmp::Ordering::Greater => return E2BIG.to_ptr(),
        core::cmp::Ordering::Equal => {}
    }
    // SAFETY: The struct has our size, and the caller vouches for its contents.
    let (a, request, filter, callbacks) = unsafe {
        let a = &*attributes;
        let callbacks =
            Callbacks::new(a.send_handler, a.recv_handler, a.backlog_handler, a.context);
        (a, a.req.as_ref(), a.filter.as_ref(), callbacks)
    };
    let register = || {
        if a.flags & !KNOWN_FLAGS != 0 {
            return Err(EINVAL);
        }
        let claim = narrow(request, filter, a.flags)?;
        let kind = qp_of(a.qp_type)?;
        let spec = AgentSpec {
            claim,
            interest: filter.map_or(Ok(None), |filter| interest_of(claim.as_ref(), filter))?,
            rmpp_version: a.rmpp_version.try_into()?,
            flags: a.flags,
            policy: policy_of(a.flags, 0),
            handlers: Handlers::Module(callbacks),
            program: match a.name {
                [0, ..] if a.pid == 0 => module_at(callbacks.address()),
                name => Program { pid: a.pid, name },
            },
        };
        layer::register(device, a.port_num, kind, &spec)
    };
    into_raw(register())
}

/// # Safety
///
/// `buffer` must be alive and not posted.
unsafe extern "C" fn set_send_policy(
    buffer: *mut sys::ib_mad_send_buf,
    flags: u32,
    deadline_ms: u32,
) -> c_int {
    if flags & !POLICY_FLAGS != 0 {
        return EINVAL.to_errno();
    }
    // SAFETY: The buffer is the caller's until it is posted.
    unsafe { &*buffer.cast::<SendBuffer>() }
        .policy
        .set(policy_of(flags, deadline_ms));
    0
}

/// # Safety
///
/// `agent` must be alive.
unsafe extern "C" fn flush_completions(agent: *mut sys::ib_mad_agent) {
    // SAFETY: The caller vouches for the agent.
    let agent = unsafe { borrow(agent) };
    agent.qp.flush_completions();
    events::flush(&agent);
}

/// # Safety
///
/// `agent` must be alive.
unsafe extern "C" fn count_drop(agent: *mut sys::ib_mad_agent, why: sys::ib_mad_agent_drop) {
    // SAFETY: The caller vouches for the agent, and there is no receive.
    unsafe { count_dropped_recv(agent, why, core::ptr::null_mut()) }
}

/// # Safety
///
/// `agent` must be alive, and `receive` null or a receive that the caller holds.
unsafe extern "C" fn count_dropped_recv(
    agent: *mut sys::ib_mad_agent,
    why: sys::ib_mad_agent_drop,
    receive: *mut sys::ib_mad_recv_wc,
) {
    // SAFETY: The caller vouches for the agent.
    let agent = unsafe { borrow(agent) };
    let reason = match why {
        sys::IB_MAD_DROP_SEND_LIMIT => {
            let fact = Fact {
                program: agent.program,
                ..Fact::new("send-error", "limit")
            };
            return agent.qp.record(Event::SendRefused, &fact);
        }
        sys::IB_MAD_DROP_UNREAD_LIMIT => Reason::UnreadLimit,
        sys::IB_MAD_DROP_BAD_ADDRESS => Reason::BadAddress,
        _ => Reason::NoMemory,
    };
    let subject = NonNull::new(receive).map_or_else(Default::default, |raw| {
        // SAFETY: Receive handlers are given what `Packet::into_raw` returns. This only reads it,
        // and leaves the caller its reference.
        ManuallyDrop::new(unsafe { Packet::from_raw(raw) }).subject()
    });
    agent.qp.count_drop_of(agent.id(), reason, subject);
}

/// # Safety
///
/// `agent` must be alive, and the other two valid to read.
unsafe extern "C" fn send_datagram(
    agent: *mut sys::ib_mad_agent,
    to: *const sys::ib_mad_datagram_addr,
    mad: *const sys::ib_mad,
) -> c_int {
    // SAFETY: The caller vouches for all three. `Datagram` and `Mad` have the layouts of these.
    let (agent, to, mad) = unsafe { (borrow(agent), &*to.cast(), &*mad.cast()) };
    post::send_datagram(&agent, to, mad).map_or_else(Error::to_errno, |()| 0)
}
