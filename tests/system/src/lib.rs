// SPDX-License-Identifier: GPL-2.0

//! Stock drivers, OpenSM and the diagnostics, on emulated Tavors. What they report is checked
//! against the emulator's own state.

pub mod cases;
pub mod checks;
mod cluster;
pub mod demo;
mod dump;
mod mad;

pub use cluster::Cluster;
