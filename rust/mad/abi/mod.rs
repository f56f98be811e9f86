// SPDX-License-Identifier: GPL-2.0

//! The edge of the C API: the structs that `rdma/ib_mad.h` shares with its users, and its functions.

mod agent;
mod exports;
mod extensions;
mod message;
pub(crate) mod observe;
mod own;
mod packet;
mod posted;
mod send;
mod wire;

pub(crate) use agent::{CAgent, Handlers};
pub(crate) use own::{OwnAgent, Recipient};
pub(crate) use packet::{Packet, SharedPacket};
pub(crate) use posted::{complete, Posted, Reroute, Shared};
pub(crate) use wire::Wire;

use crate::{
    ctl::{self, capture::Taps},
    port::Layer,
};
use kernel::{error::from_result, prelude::*};
use rdma::{client::Registration, verbs::Depths};

kernel::sync::global_lock! {
    // SAFETY: `ib_mad_init` initialises it before anything else in this crate runs.
    pub(crate) unsafe(uninit) static LAYER: Mutex<Layer> = Layer::new();
}

kernel::sync::global_lock! {
    // SAFETY: As for `LAYER`.
    pub(crate) unsafe(uninit) static TAPS: SpinLockIrq<Taps> = [const { None }; 16];
}

/// The module that this crate is linked into, whose own description is in C.
#[allow(dead_code)] // Only the newest `#[vtable]` asks for it.
pub(crate) enum IbCore {}

impl kernel::ModuleMetadata for IbCore {
    const NAME: &'static CStr = c"ib_core";
    const THIS_MODULE: ThisModule = kernel::own_module();
}

extern "C" {
    static mut ib_mad_send_queue_size: c_int;
    static mut ib_mad_recv_queue_size: c_int;
}

/// Starts the layer.
///
/// # Safety
///
/// ib_core's init function calls this, once.
#[no_mangle]
unsafe extern "C" fn ib_mad_init() -> c_int {
    let parameters = [
        &raw mut ib_mad_send_queue_size,
        &raw mut ib_mad_recv_queue_size,
    ];
    // SAFETY: The parameters are read-only in sysfs, so nothing else writes them.
    let [send, receive] = parameters.map(|size| unsafe {
        *size = (*size).clamp(64, 8192);
        *size as u32
    });
    // SAFETY: This runs once.
    unsafe {
        LAYER.init();
        TAPS.init();
    }
    from_result(|| {
        let control = ctl::create()?;
        let client = create_caches().and_then(|()| Registration::new(Depths { send, receive }));
        let client =
            client.inspect_err(|error| pr_err!("Couldn't register ib_mad client: {:?}\n", error));
        // SAFETY: Without a client, no packet or buffer has been made.
        let client = client.inspect_err(|_| unsafe { destroy_caches() })?;
        LAYER.lock().client = Some(client);
        LAYER.lock().control = Some(control);
        Ok(0)
    })
}

/// Stops the layer.
///
/// # Safety
///
/// ib_core calls this once after `ib_mad_init` has succeeded, when no other module uses it.
#[no_mangle]
unsafe extern "C" fn ib_mad_cleanup() {
    let client = LAYER.lock().client.take();
    drop(client);
    *LAYER.lock() = Layer::new();
    // SAFETY: Every port is closed, and every module that could hold a packet has gone.
    unsafe { destroy_caches() };
}

fn create_caches() -> Result {
    packet::create_caches()?;
    message::create_cache()?;
    send::create_cache()
}

/// # Safety
///
/// No packet or send buffer may exist or be made.
unsafe fn destroy_caches() {
    for cache in [
        &packet::PLAIN,
        &packet::LARGE,
        &message::BLOCKS,
        &send::BUFFERS,
    ] {
        // SAFETY: Those are the caches' only objects.
        unsafe { cache.destroy() };
    }
}
