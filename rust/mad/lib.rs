// SPDX-License-Identifier: GPL-2.0

//! The MAD layer of ib_core: it owns QP0 and QP1 of every port, and serves agents.
//!
//! [`mad_proto`] makes the protocol's decisions. This crate gives it locks, workqueues, memory and a
//! device, and puts `rdma/ib_mad.h` in front of it. From the bottom up, each of these imports only
//! those before it:
//!
//! - [`observe`]: the kernel log, tracepoints and captures.
//! - [`buffer`]: send buffers and received messages.
//! - [`agent`]: one agent, and the queue of its events.
//! - [`qp`]: one QP, its engine, and the loop that polls it.
//! - [`service`]: what the layer does on a QP by itself, such as replies and subscriptions.
//! - [`layer`]: the host's open QPs, on which agents register.
//! - [`receive`]: carries out the receive path, and keeps the firmware off the loop.
//! - [`port`]: opening and closing ports.
//! - [`ctl`], [`capi`]: the madctl device, and the exported C functions.

#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used,
    unsafe_code
)]

mod agent;
#[expect(unsafe_code)]
mod buffer;
#[expect(unsafe_code)]
mod capi;
mod ctl;
mod fifo;
mod layer;
mod observe;
mod port;
mod qp;
mod receive;
mod service;

use kernel::prelude::*;
use rdma::os::{memory::Kmalloc, work::Queue};
use rdma_bindings as sys;

const __LOG_PREFIX: &[u8] = b"ib_core\0";

/// Memory for contexts that can sleep.
const HEAP: Kmalloc = Kmalloc(GFP_KERNEL);

// When memory is short, a workqueue may be down to one thread. So each kind of work that must not
// wait for another has a queue of its own.

/// Runs each QP's loop, which waits for nothing slow.
static LOOPS: Queue = Queue::new();
/// Runs what waits for firmware or for the resolution of an address.
static LANES: Queue = Queue::new();
/// Runs agents' handlers.
static HANDLERS: Queue = Queue::new();

/// The module that this crate is linked into, whose own description is in C.
#[allow(dead_code)] // Only the newest `#[vtable]` asks for it.
enum LocalModule {}

impl kernel::ModuleMetadata for LocalModule {
    const NAME: &'static CStr = c"ib_core";
    const THIS_MODULE: ThisModule = kernel::own_module();
}
