// SPDX-License-Identifier: GPL-2.0

//! The functions that C calls: those of `rdma/ib_mad.h` and `rdma/ib_mad_ext.h`, and the two that
//! start and stop the layer. Nothing imports this folder.

mod exports;
mod extensions;

use crate::{
    agent::id::IDS,
    buffer,
    ctl::{self, ControlFile},
    layer::OPEN_QPS,
    observe::capture::TAPS,
    port::{MadDevice, MOVING},
    qp::Agent,
    HANDLERS, LANES, LOOPS,
};
use kernel::{error::from_result, prelude::*};
use rdma::{client::Registration, os::misc::Misc, verbs::Depths};

kernel::sync::global_lock! {
    // SAFETY: `ib_mad_init` initialises it before anything else in this crate runs.
    unsafe(uninit) static RUNNING: Mutex<Option<(Registration<MadDevice>, Misc<ControlFile>)>> = None;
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
        IDS.init();
        MOVING.init();
        OPEN_QPS.init();
        RUNNING.init();
        TAPS.init();
    }
    from_result(|| {
        let control = ctl::create()?;
        let client = create().and_then(|()| Registration::new(Depths { send, receive }));
        let client = client.inspect_err(|error| {
            pr_err!("Couldn't register ib_mad client: {:?}\n", error);
            // SAFETY: Without a client, no port is open.
            unsafe { destroy() };
        })?;
        *RUNNING.lock() = Some((client, control));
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
    let running = RUNNING.lock().take();
    drop(running);
    // SAFETY: Every port is closed, and every module that could hold a packet has gone.
    unsafe { destroy() };
}

/// Creates what all ports share.
fn create() -> Result {
    buffer::create_caches::<Agent>()?;
    LOOPS.create(c"ib_mad")?;
    LANES.create(c"ib_mad_lane")?;
    HANDLERS.create(c"ib_mad_agent")
}

/// Undoes as much of [`create`] as has been done.
///
/// # Safety
///
/// No port may be open, and no packet or send buffer may exist.
unsafe fn destroy() {
    *MOVING.lock() = KVec::new();
    *OPEN_QPS.lock() = KVec::new();
    // SAFETY: Only ports and their agents have work on the queues, or objects in the caches.
    unsafe {
        [&LOOPS, &LANES, &HANDLERS]
            .into_iter()
            .for_each(|queue| queue.destroy());
        buffer::destroy_caches();
    }
}
