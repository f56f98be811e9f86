// SPDX-License-Identifier: GPL-2.0

//! Safe abstractions over the RDMA core, for the MAD layer and for its users.
//!
//! A ULP implements [`client::Client`] to hear of devices, and registers an [`agent::Agent`] on
//! each [`device::Port`] that it wants, or the ready-made ones of [`ulp`]. [`event`] tells of
//! changes to a port. The formats of packets are in [`mad_proto`], and [`os`] holds what the
//! `kernel` crate still lacks. Each example assumes `use kernel::prelude::*`.
//!
//! Every module links its own copy of this crate. So it keeps no state of its own, and calls only
//! what ib_core exports.

#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used
)]

pub mod address;
pub mod agent;
pub mod client;
pub mod device;
pub mod event;
mod lease;
pub mod os;
pub mod ulp;
#[doc(hidden)] // Like every hidden item, it is for the MAD layer itself.
pub mod verbs;

use rdma_bindings as sys;

const __LOG_PREFIX: &[u8] = b"rdma\0";
