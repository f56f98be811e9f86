// SPDX-License-Identifier: GPL-2.0

//! The functions of `rdma/ib_mad.h`. That header and `Documentation/maintainers/contract.md` say what they do
//! and what their callers must uphold.

use crate::{
    agent::{AgentSpec, CAgent, Callbacks, Handlers},
    buffer::{self, BufferSpec, Packet},
    layer,
    qp::{Agent, Posted},
    service::post::post,
    sys,
};
use core::{
    mem::ManuallyDrop,
    ptr::{null_mut, NonNull},
};
use kernel::{bindings, container_of, prelude::*};
use mad_proto::{
    engine::Policy,
    journal::Program,
    registration::{methods_from_words, Claim},
    wire::{class, Header, Qp},
};
use rdma::os::{
    lease::{Lease, Owner},
    memory::flags_from_gfp,
};

pub(super) type SendBuffer = buffer::SendBuffer<Agent>;

/// Checks at build time that functions have the types that the header declares.
macro_rules! declared_in_header {
    ($($name:ident),*) => {
        $(const _: () = { if true { $name } else { sys::$name }; };)*
    };
}

declared_in_header!(
    ib_create_send_mad,
    ib_free_recv_mad,
    ib_free_send_mad,
    ib_get_mad_data_offset,
    ib_get_rmpp_segment,
    ib_is_mad_class_rmpp,
    ib_mad_kernel_rmpp_agent,
    ib_modify_mad,
    ib_post_send_mad,
    ib_register_mad_agent,
    ib_response_mad,
    ib_unregister_mad_agent
);

pub(super) fn qp_of(qp_type: sys::ib_qp_type) -> Result<Qp> {
    match qp_type {
        sys::IB_QPT_SMI => Ok(Qp::Smi),
        sys::IB_QPT_GSI => Ok(Qp::Gsi),
        _ => Err(EINVAL),
    }
}

pub(super) fn claim_of(request: &sys::ib_mad_reg_req) -> Claim {
    let [a, b, c] = request.oui;
    let words = request.method_mask.iter().map(|&word| word as u64);
    Claim {
        class: request.mgmt_class,
        version: request.mgmt_class_version,
        oui: u32::from_be_bytes([0, a, b, c]),
        methods: methods_from_words(words, c_ulong::BITS),
        ..Claim::default()
    }
}

/// Hands a new agent to C, which gives it back to `ib_unregister_mad_agent`.
pub(super) fn into_raw(agent: Result<Owner<Agent>>) -> *mut sys::ib_mad_agent {
    agent.map_or_else(Error::to_ptr, |agent| {
        let raw = agent.c.as_raw();
        agent.into_raw();
        raw
    })
}

/// The agent that C knows by `raw`.
///
/// # Safety
///
/// `raw` must come from a registration, and the agent must stay alive while the result is used.
pub(super) unsafe fn borrow(raw: *mut sys::ib_mad_agent) -> ManuallyDrop<Lease<Agent>> {
    // SAFETY: Every registration returns the raw form of the `c` of an `Agent` that has an owner.
    unsafe { Lease::borrow_raw(container_of!(CAgent::containing(raw), Agent, c)) }
}

/// The module whose code lies at `address`.
pub(super) fn module_at(address: usize) -> Program {
    let mut program = Program::default();
    // SAFETY: The helper writes a C string of at most the size given.
    unsafe { ib_mad_module_name(address, program.name.as_mut_ptr(), program.name.len()) };
    program
}

extern "C" {
    fn ib_mad_module_name(address: c_ulong, name: *mut c_char, size: usize);
}

/// # Safety
///
/// `request` must be null or valid, and the handlers must be callable until unregistration.
#[no_mangle]
unsafe extern "C" fn ib_register_mad_agent(
    device: *mut sys::ib_device,
    port: u32,
    qp_type: sys::ib_qp_type,
    request: *mut sys::ib_mad_reg_req,
    rmpp_version: u8,
    send: sys::ib_mad_send_handler,
    receive: sys::ib_mad_recv_handler,
    context: *mut c_void,
    flags: u32,
) -> *mut sys::ib_mad_agent {
    // SAFETY: The caller vouches for both.
    let (request, callbacks) = unsafe {
        (
            request.as_ref(),
            Callbacks::new(send, receive, None, context),
        )
    };
    let agent = qp_of(qp_type).and_then(|qp| {
        // SAFETY: The caller vouches for the device.
        if unsafe { rdma::device::lacks_qp(device, port, qp) } {
            return Err(EPROTONOSUPPORT);
        }
        let spec = AgentSpec {
            claim: request.map(claim_of),
            interest: None,
            rmpp_version,
            flags,
            policy: Policy::default(),
            handlers: Handlers::Module(callbacks),
            program: module_at(callbacks.address()),
        };
        layer::register(device, port, qp, &spec)
    });
    into_raw(agent.map_err(|error| if error == EADDRINUSE { EINVAL } else { error }))
}

/// # Safety
///
/// `agent` must be registered, and is not to be used again but by its handlers.
#[no_mangle]
unsafe extern "C" fn ib_unregister_mad_agent(agent: *mut sys::ib_mad_agent) {
    // SAFETY: Registration gave up the owner of this agent, and only this call takes it back.
    layer::unregister(unsafe { Owner::from_raw(borrow(agent).as_ptr()) });
}

/// # Safety
///
/// `agent` must be alive.
#[no_mangle]
unsafe extern "C" fn ib_create_send_mad(
    agent: *mut sys::ib_mad_agent,
    remote_qp: u32,
    pkey_index: u16,
    rmpp: c_int,
    header_len: c_int,
    data_len: c_int,
    gfp: bindings::gfp_t,
    base_version: u8,
) -> *mut sys::ib_mad_send_buf {
    let (Ok(header_len), Ok(data_len)) = (header_len.try_into(), data_len.try_into()) else {
        return EINVAL.to_ptr();
    };
    let spec = BufferSpec {
        remote_qp,
        pkey_index,
        rmpp: rmpp != 0,
        header_len,
        data_len,
        base_version,
    };
    // SAFETY: The caller vouches for the agent.
    let agent = unsafe { borrow(agent) };
    let buffer = SendBuffer::create(&agent, &spec, flags_from_gfp(gfp));
    buffer.map_or_else(Error::to_ptr, |buffer| buffer.as_ptr().cast())
}

/// # Safety
///
/// `buffer` must come from `ib_create_send_mad`, and not be posted.
#[no_mangle]
unsafe extern "C" fn ib_free_send_mad(buffer: *mut sys::ib_mad_send_buf) {
    // SAFETY: The caller gives back what `ib_create_send_mad` made.
    unsafe { SendBuffer::destroy(buffer.cast()) };
}

/// # Safety
///
/// `buffer` must be alive.
#[no_mangle]
unsafe extern "C" fn ib_get_rmpp_segment(
    buffer: *mut sys::ib_mad_send_buf,
    number: c_int,
) -> *mut c_void {
    // SAFETY: The caller vouches for the buffer, whose list of segments never changes.
    let segment = unsafe { &*buffer.cast::<SendBuffer>() }.segment(number as u32);
    segment.map_or(null_mut(), <*mut u8>::cast)
}

/// # Safety
///
/// Each buffer of the chain must be alive and not posted. Once posted, it and its address handle
/// must be left alone until its completion. `refused` must be null or valid.
#[no_mangle]
unsafe extern "C" fn ib_post_send_mad(
    mut chain: *mut sys::ib_mad_send_buf,
    refused: *mut *mut sys::ib_mad_send_buf,
) -> c_int {
    let mut result = Err(EINVAL);
    while let Some(buffer) = NonNull::new(chain) {
        // SAFETY: The caller vouches for the buffer. It may be freed as soon as it is posted, so
        // its successor is read first.
        let (next, posted) = unsafe { ((*chain).next, Posted::new(buffer)) };
        result = post(posted);
        if result.is_err() {
            // SAFETY: The caller vouches for `refused`.
            unsafe { refused.as_mut() }
                .into_iter()
                .for_each(|refused| *refused = chain);
            break;
        }
        chain = next;
    }
    result.map_or_else(Error::to_errno, |()| 0)
}

/// # Safety
///
/// `buffer` must be null or alive.
#[no_mangle]
unsafe extern "C" fn ib_modify_mad(buffer: *mut sys::ib_mad_send_buf, timeout_ms: u32) -> c_int {
    let Some(own) = NonNull::new(buffer.cast::<SendBuffer>()) else {
        return EINVAL.to_errno();
    };
    // SAFETY: The caller vouches for the buffer. Once it is cancelled, its completion may free it
    // and its lease at any time.
    let agent = unsafe { own.as_ref() }.agent.clone();
    // SAFETY: As above. `modify` holds the lock that guards the handle.
    let find = || unsafe { own.as_ref() }.handle.get();
    // SAFETY: `modify` calls this only while the buffer is posted, and cannot complete.
    let changed = || unsafe { (*buffer).timeout_ms = timeout_ms as c_int };
    (agent.qp.modify(find, timeout_ms, changed)).map_or_else(Error::to_errno, |()| 0)
}

/// # Safety
///
/// `receive` must have been given to a receive handler, and is not to be used again.
#[no_mangle]
unsafe extern "C" fn ib_free_recv_mad(receive: *mut sys::ib_mad_recv_wc) {
    // SAFETY: Receive handlers are given what `Packet::into_raw` returns.
    drop(NonNull::new(receive).map(|receive| unsafe { Packet::from_raw(receive) }));
}

/// # Safety
///
/// `header` must be valid.
#[no_mangle]
unsafe extern "C" fn ib_response_mad(header: *const sys::ib_mad_hdr) -> c_int {
    // SAFETY: `Header` has the same 24 bytes, and no alignment.
    unsafe { &*header.cast::<Header>() }.is_response().into()
}

/// # Safety
///
/// `agent` must be alive.
#[no_mangle]
unsafe extern "C" fn ib_mad_kernel_rmpp_agent(agent: *const sys::ib_mad_agent) -> c_int {
    // SAFETY: The caller vouches for the agent.
    unsafe { borrow(agent.cast_mut()) }.has_rmpp.into()
}

/// # Safety
///
/// None is needed. It is `unsafe` only to have the type that the header declares.
#[no_mangle]
unsafe extern "C" fn ib_get_mad_data_offset(class: u8) -> c_int {
    class::data_offset(class) as c_int
}

/// # Safety
///
/// None is needed. It is `unsafe` only to have the type that the header declares.
#[no_mangle]
unsafe extern "C" fn ib_is_mad_class_rmpp(class: u8) -> c_int {
    class::has_rmpp(class).into()
}
