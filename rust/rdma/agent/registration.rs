// SPDX-License-Identifier: GPL-2.0

//! What an agent asks for.

use crate::{device::Port, sys, verbs::qp_type};
use core::ptr::{null_mut, NonNull};
use kernel::{error::from_err_ptr, prelude::*};
use mad_proto::{
    address::Gid,
    engine::Policy,
    registration::{Claim, Role},
    wire::Qp,
};

pub(super) type Callbacks = (
    sys::ib_mad_send_handler,
    sys::ib_mad_recv_handler,
    sys::ib_mad_backlog_handler,
);

/// The notices that a listener for SA Reports subscribes to.
///
/// # Examples
///
/// ```
/// use mad_proto::notice::trap;
/// use rdma::agent::Notices;
///
/// fn link_changes_of(switch: u16) -> Notices<'static> {
///     Notices { traps: &[trap::LINK_STATE], lids: (switch, switch), ..Notices::default() }
/// }
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Notices<'a> {
    /// Generic trap numbers. With none, there is no subscription.
    pub traps: &'a [u16],
    /// The first and last LID that notices may be about, or zeros for all.
    pub lids: (u16, u16),
    /// The first and last GID that notices may be about, or zeros for all.
    pub gids: (Gid, Gid),
}

/// The arguments of [`super::Agent::register`].
///
/// # Examples
///
/// ```
/// use mad_proto::registration::{Claim, Filter, Role};
/// use mad_proto::wire::{class, method, Qp};
/// use rdma::agent::Registration;
///
/// /// A listener, which gets a copy of each query for paths that the port's SA is sent.
/// fn path_queries() -> Result<Registration<'static>> {
///     let claim = Claim {
///         class: class::SA,
///         version: 2,
///         methods: (1 << method::GET) | (1 << method::GET_TABLE),
///         attributes: Filter::new(&[0x35]).ok_or(E2BIG)?,
///         role: Role::Listener,
///         ..Claim::default()
///     };
///     Ok(Registration { claim: Some(claim), ..Registration::new(Qp::Gsi, b"mine") })
/// }
/// ```
#[derive(Clone, Copy)]
pub struct Registration<'a> {
    /// The QP.
    pub qp: Qp,
    /// The requests to receive. Responses come without a claim.
    pub claim: Option<Claim>,
    /// 1 to have the MAD layer run RMPP. Then the agent can send only in classes that have it.
    pub rmpp_version: u8,
    /// Gives the agent raw RMPP packets in spite of `rmpp_version`.
    pub raw_rmpp: bool,
    /// Whether requests follow redirects and back off. The deadline is set per request.
    pub policy: Policy,
    /// See [`Notices`].
    pub notices: Notices<'a>,
    /// Promises that the handlers never wait for anything slow. They then run in the loop that
    /// serves the whole QP, so one that does wait delays every other agent.
    pub nonblocking: bool,
    /// The name that administrators see: the module's, or that of the process that it serves.
    pub name: &'a [u8],
    /// That process, or 0.
    pub pid: u32,
}

impl<'a> Registration<'a> {
    /// An agent called `name` that only makes requests on `qp`.
    pub fn new(qp: Qp, name: &'a [u8]) -> Self {
        Self {
            qp,
            claim: None,
            rmpp_version: 0,
            raw_rmpp: false,
            policy: Policy::default(),
            notices: Notices::default(),
            nonblocking: false,
            name,
            pid: 0,
        }
    }

    /// The flags that change behaviour, and that the C MAD layer lacks.
    fn extension_flags(&self) -> u32 {
        let role = match self.claim.map(|claim| claim.role) {
            None | Some(Role::Owner) => 0,
            Some(Role::Override) => sys::IB_MAD_OVERRIDE,
            Some(Role::Listener) => sys::IB_MAD_LISTEN,
        };
        role | policy_flags(&self.policy)
    }

    fn filter(&self) -> Result<sys::ib_mad_filter> {
        let mut filter: sys::ib_mad_filter = pin_init::zeroed();
        let attributes = self
            .claim
            .as_ref()
            .map_or(&[][..], |claim| claim.attributes.ids());
        let traps = self.notices.traps;
        (filter.attrs.get_mut(..attributes.len()).ok_or(E2BIG)?).copy_from_slice(attributes);
        (filter.traps.get_mut(..traps.len()).ok_or(E2BIG)?).copy_from_slice(traps);
        (filter.num_attrs, filter.num_traps) = (attributes.len() as u32, traps.len() as u32);
        (filter.lid_first, filter.lid_last) = self.notices.lids;
        (filter.gid_first, filter.gid_last) = self.notices.gids;
        Ok(filter)
    }

    /// # Safety
    ///
    /// The callbacks must be sound to call with `context` until the agent is unregistered.
    pub(super) unsafe fn submit(
        &self,
        port: &Port,
        (send_handler, recv_handler, backlog_handler): Callbacks,
        context: *mut c_void,
    ) -> Result<NonNull<sys::ib_mad_agent>> {
        let mut request = self.claim.as_ref().map(c_request).transpose()?;
        let request = request.as_mut().map_or(null_mut(), core::ptr::from_mut);
        let filter = self.filter()?;
        let flags = u32::from(self.raw_rmpp) | self.extension_flags();
        let (device, qp_type) = (port.raw_device(), qp_type(self.qp));

        let raw = if let Some(register) = extensions().and_then(|ops| ops.register_agent) {
            let mut attributes = sys::ib_mad_agent_attr {
                size: size_of::<sys::ib_mad_agent_attr>() as u32,
                flags: flags
                    | sys::IB_MAD_SHARED_RECV
                    | flag(self.nonblocking, sys::IB_MAD_NONBLOCKING_HANDLERS),
                port_num: port.number(),
                qp_type,
                rmpp_version: self.rmpp_version.into(),
                pid: self.pid,
                name: [0; 16],
                req: request,
                filter: &filter,
                send_handler,
                recv_handler,
                context,
                backlog_handler,
            };
            (attributes.name.iter_mut().zip(self.name)).for_each(|(to, from)| *to = *from);
            // SAFETY: The port is alive, the pointers are valid during the call, and the caller
            // vouches for the callbacks.
            unsafe { register(device, &attributes) }
        } else if self.extension_flags() != 0 || filter.num_attrs != 0 || filter.num_traps != 0 {
            return Err(EOPNOTSUPP);
        } else {
            // SAFETY: As above.
            unsafe {
                sys::ib_register_mad_agent(
                    device,
                    port.number(),
                    qp_type,
                    request,
                    self.rmpp_version,
                    send_handler,
                    recv_handler,
                    context,
                    flags,
                )
            }
        };
        NonNull::new(from_err_ptr(raw)?).ok_or(ENOMEM)
    }
}

fn c_request(claim: &Claim) -> Result<sys::ib_mad_reg_req> {
    let [0, oui @ ..] = claim.oui.to_be_bytes() else {
        return Err(EINVAL);
    };
    Ok(sys::ib_mad_reg_req {
        mgmt_class: claim.class,
        mgmt_class_version: claim.version,
        oui,
        method_mask: [claim.methods as c_ulong, (claim.methods >> 64) as c_ulong],
    })
}

fn flag(is_wanted: bool, bit: u32) -> u32 {
    match is_wanted {
        true => bit,
        false => 0,
    }
}

pub(super) fn policy_flags(policy: &Policy) -> u32 {
    flag(policy.redirect, sys::IB_MAD_REDIRECT) | flag(policy.back_off, sys::IB_MAD_BACKOFF)
}

/// The table of extensions, unless the C MAD layer is loaded.
pub(super) fn extensions() -> Option<&'static sys::ib_mad_ext_ops> {
    // SAFETY: The table is a constant of ib_core, which outlives every module that uses it.
    let ops = unsafe { sys::rdma_helper_mad_ext().as_ref() }?;
    (ops.size as usize >= size_of::<sys::ib_mad_ext_ops>()).then_some(ops)
}

/// Counts a registration that a limit of the caller's own has refused, where the MAD layer keeps
/// counters. May sleep.
///
/// # Examples
///
/// ```
/// use mad_proto::wire::Qp;
/// use rdma::{agent::count_refusal, device::Port};
///
/// fn admit(port: &Port, agents_of_user: usize) -> Result {
///     if agents_of_user >= 32 {
///         count_refusal(port, Qp::Gsi);
///         return Err(ENOSPC);
///     }
///     Ok(())
/// }
/// ```
pub fn count_refusal(port: &Port, qp: Qp) {
    if let Some(count) = extensions().and_then(|ops| ops.count_refusal) {
        // SAFETY: The function only compares its arguments with those of the open QPs.
        unsafe { count(port.raw_device(), port.number(), qp_type(qp)) }
    }
}

/// The `IB_MAD_FEATURE_*` bits of the MAD layer that is loaded.
///
/// # Examples
///
/// ```
/// fn has_listeners() -> bool {
///     rdma::agent::features() & rdma_bindings::IB_MAD_FEATURE_LISTEN != 0
/// }
/// ```
pub fn features() -> u32 {
    extensions().map_or(0, |ops| ops.features)
}
