// SPDX-License-Identifier: GPL-2.0

//! The MAD layer of ib_core: it owns QP0 and QP1 of every port, and serves agents.
//!
//! [`mad_proto`] makes the protocol's decisions. This crate gives it locks, threads, memory and a
//! device, and puts `rdma/ib_mad.h` in front of it. All `unsafe` code is in [`abi`].

#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used,
    unsafe_code
)]

#[expect(unsafe_code)]
mod abi;
mod agent;
mod ctl;
mod datagram;
mod dispatch;
mod history;
mod listener;
mod local;
mod log;
mod port;
mod qp;
mod recovery;
mod reply;
mod stray;
mod subscription;
mod worker;

#[allow(unused_imports)]
use abi::IbCore as LocalModule;
use kernel::prelude::*;
use rdma::os::memory::Kmalloc;
use rdma_bindings as sys;

const __LOG_PREFIX: &[u8] = b"ib_core\0";

/// Memory for contexts that can sleep.
const HEAP: Kmalloc = Kmalloc(GFP_KERNEL);
