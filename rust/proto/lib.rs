// SPDX-License-Identifier: GPL-2.0

//! The InfiniBand MAD protocol, without I/O, clocks or locks.
//!
//! The kernel and the cargo tests run the same code. The caller passes in packets and the time, and
//! supplies memory through [`store::Heap`] and a send queue through [`engine::Wire`].
//!
//! [`receive`] follows a received packet from top to bottom, and is the place to start reading.

// Kbuild adds `no_std` itself.
#![cfg_attr(not(MODULE), no_std)]
#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used,
    unsafe_code
)]

pub mod address;
pub mod class_port_info;
pub mod ctl;
pub mod engine;
pub mod ids;
pub mod inform;
pub mod invariant;
pub mod journal;
pub mod keys;
pub mod latency;
pub mod limit;
pub mod notice;
pub mod peers;
pub mod receive;
pub mod recovery;
pub mod redirect;
pub mod registration;
pub mod report;
pub mod rmpp;
pub mod sa;
pub mod smi;
pub mod smp;
pub mod stats;
pub mod store;
pub mod subscription;
pub mod trap;
pub mod umad;
pub mod wire;

/// A time, in milliseconds on a clock that never goes back.
pub type Millis = u64;
