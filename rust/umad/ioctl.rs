// SPDX-License-Identifier: GPL-2.0

//! The ioctls of `umadN`.

use crate::{
    abi::{self, Batch, Bits, Register, Register2, RegisterExt, Vector},
    file::{Registered, UmadFile, MAX_AGENTS},
    postman::Postman,
    quota::{Charge, Resource},
    sys,
    unasked::{Kind, Treatment},
};
use core::mem::offset_of;
use kernel::{prelude::*, uaccess::UserSlice};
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

/// How many of a batch's vectors are fetched at once.
const VECTORS_AT_ONCE: usize = 16;

impl UmadFile {
    pub(crate) fn handle(&self, ioctl: Ioctl) -> Result<usize> {
        let argument = ioctl.argument;
        match ioctl.command {
            abi::SEND_BATCH => {
                return each_of_batch(argument, |(at, len), _| {
                    self.send(UserSlice::new(at, len).reader())
                });
            }
            abi::RECV_BATCH => {
                return each_of_batch(argument, |(at, len), is_first| {
                    (self.shared).read(
                        UserSlice::new(at, len).writer(),
                        is_first && ioctl.may_block,
                    )
                });
            }
            abi::REGISTER_AGENT => self.register(argument, 0, false, || read_register(ioctl))?,
            abi::REGISTER_AGENT2 => {
                self.register(argument, 0, true, || read_register2(argument))?
            }
            abi::REGISTER_AGENT_EXT => {
                let read = || abi::read_sized(argument, offset_of!(RegisterExt, num_attrs));
                self.register(argument, offset_of!(RegisterExt, id), true, read)?;
            }
            abi::UNREGISTER_AGENT => self.unregister(abi::read::<u32, 4>(argument)?)?,
            abi::ENABLE_PKEY => match &*self.control.lock() {
                control if control.is_used => return Err(EINVAL),
                _ => self.shared.use_long_headers(true),
            },
            abi::QUERY_FEATURES => {
                abi::read_sized::<Bits>(argument, size_of::<Bits>())?;
                let own = sys::IB_MAD_FEATURE_BATCH | sys::IB_MAD_FEATURE_SEND_ERRORS;
                abi::write_field(argument, offset_of!(Bits, bits), own | agent::features())?;
            }
            abi::SET_FLAGS => match abi::read_sized::<Bits>(argument, size_of::<Bits>())?.bits {
                flags @ (0 | sys::IB_USER_MAD_SEND_ERRORS) => {
                    self.shared.state.lock().reports_send_errors = flags != 0;
                }
                _ => return Err(EINVAL),
            },
            _ => return Err(ENOTTY),
        }
        Ok(0)
    }

    /// Registers the agent that `read` describes, and writes its id at `id_offset` of the argument.
    fn register(
        &self,
        argument: UserPtr,
        id_offset: usize,
        long_headers: bool,
        read: impl FnOnce() -> Result<RegisterExt>,
    ) -> Result {
        if self.control.lock().port.is_none() {
            self.complain(None, fmt!("invalid device: it has been removed"));
            return Err(EPIPE);
        }
        let request = read()?;
        // A page fault under `control` would hold up the removal of the device. Trying the field
        // first keeps a registration that is refused from changing anything.
        let old_id = abi::read::<u32, 4>(argument.wrapping_byte_add(id_offset))?;
        abi::write_field(argument, id_offset, old_id)?;
        let id = (self.add_agent(&request, long_headers))
            .inspect_err(|_| self.explain_refusal(&request, PLAIN_FLAGS | EXTENSION_FLAGS))?;
        abi::write_field(argument, id_offset, id).inspect_err(|_| _ = self.unregister(id))
    }

    fn add_agent(&self, request: &RegisterExt, long_headers: bool) -> Result<u32> {
        let (pid, name) = task::identity();
        let registration = Registration {
            pid,
            ..registration_of(request, &name)?
        };
        let mut control = self.control.lock();
        let port = control.port.as_ref().ok_or(EPIPE)?;
        let free = self
            .shared
            .state
            .lock()
            .agents
            .iter()
            .position(Option::is_none);
        let Some(id) = free else {
            self.complain(Some(port), fmt!("Max Agents ({}) reached", MAX_AGENTS));
            return Err(ENOMEM);
        };

        let charges = self.charge(&registration).ok_or_else(|| {
            agent::count_refusal(port, registration.qp);
            ENOSPC
        })?;

        // The first packet may come before registration has returned.
        let was_long = self.shared.header_size() == abi::LONG_HEADER;
        self.shared
            .use_long_headers(was_long || (long_headers && !control.is_used));
        let postman = Postman {
            shared: self.shared.clone(),
            id: id as u32,
            treatment: treatment_of(&registration),
        };
        let registered = Agent::register(port, &registration, postman).and_then(|agent| {
            let registered = Registered {
                agent: Owner::of(agent)?,
                handles: AhCache::default(),
                has_rmpp: registration.rmpp_version != 0 && !registration.raw_rmpp,
                _charges: charges,
            };
            Ok(KBox::new(registered, GFP_KERNEL_ACCOUNT)?)
        });
        let is_plain = request.size == 0 && request.flags & EXTENSION_FLAGS == 0;
        let registered = registered.map_err(|error| {
            self.shared.use_long_headers(was_long);
            // ABI 5 has no errno of its own for a method that is taken.
            if is_plain && error == EADDRINUSE {
                EINVAL
            } else {
                error
            }
        })?;
        if !control.is_used && self.shared.header_size() != abi::LONG_HEADER {
            self.complain(Some(port), fmt!("did not enable P_Key index support"));
        }
        control.is_used = true;
        *get_nospec(&mut self.shared.state.lock().agents, id).ok_or(EINVAL)? = Some(registered);
        Ok(id as u32)
    }

    fn charge(&self, registration: &Registration<'_>) -> Option<(Charge, Option<Charge>)> {
        let quota = &self.shared.quota;
        let role = match registration.claim.filter(|claim| claim.methods != 0) {
            None => None,
            Some(claim) if claim.role == Role::Listener => {
                Some(Charge::new(quota, Resource::Listeners, 0)?)
            }
            Some(_) => Some(Charge::new(quota, Resource::Owners, 0)?),
        };
        Some((Charge::new(quota, Resource::Agents, AGENT_BYTES)?, role))
    }

    fn unregister(&self, id: u32) -> Result {
        // Held until the agent has gone, so that its id is not given out before.
        let _control = self.control.lock();
        let registered =
            get_nospec(&mut self.shared.state.lock().agents, id as usize).and_then(Option::take);
        registered.map(drop).ok_or(EINVAL)
    }
}

/// How the agent that the calling task registers gets what it has not asked for.
fn treatment_of(registration: &Registration<'_>) -> Treatment {
    let listener = (registration.claim).filter(|claim| claim.role == Role::Listener);
    Treatment {
        kind: match registration.qp {
            _ if listener.is_some() => Kind::Copies,
            Qp::Smi => Kind::Smi,
            Qp::Gsi => Kind::Gsi,
        },
        hides_keys: listener.is_some() && !task::is_administrator(),
        hears_notices: listener.is_some_and(|claim| claim.hears_notices()),
    }
}

fn read_register(ioctl: Ioctl) -> Result<RegisterExt> {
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

fn read_register2(argument: UserPtr) -> Result<RegisterExt> {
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
        ..Registration::new(qp, name)
    })
}

/// Calls `transfer` on each buffer of a batch, with whether it is the first, until it fails. Gives
/// the number that succeeded, or the error if none did.
#[inline]
fn each_of_batch(
    argument: UserPtr,
    mut transfer: impl FnMut((UserPtr, usize), bool) -> Result<usize>,
) -> Result<usize> {
    let batch: Batch = abi::read_sized(argument, size_of::<Batch>())?;
    if batch.count > sys::IB_USER_MAD_MAX_BATCH {
        return Err(E2BIG);
    }
    let (count, mut done) = (batch.count as usize, 0);
    let array = UserPtr::from_addr(batch.vectors.try_into()?);
    let mut array = UserSlice::new(array, count.saturating_mul(size_of::<Vector>())).reader();
    let mut run = || {
        while done < count {
            let mut vectors = [Vector::default(); VECTORS_AT_ONCE];
            let wanted = count.saturating_sub(done).min(VECTORS_AT_ONCE);
            let vectors = vectors.get_mut(..wanted).ok_or(EINVAL)?;
            array.read_slice(vectors.as_mut_bytes())?;
            for vector in vectors {
                transfer(abi::buffer(vector)?, done == 0)?;
                done = done.saturating_add(1);
            }
            task::yield_if_needed();
        }
        Ok(())
    };
    match run() {
        Err(error) if done == 0 => Err(error),
        _ => Ok(done),
    }
}
