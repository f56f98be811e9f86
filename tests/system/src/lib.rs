// SPDX-License-Identifier: GPL-2.0

//! Stock drivers, OpenSM and the diagnostics, on emulated HCAs. What they report is checked
//! against the emulator's own state.

mod card;
pub mod cases;
pub mod checks;
mod cluster;
pub mod demo;
mod dump;
mod mad;
pub mod script;

pub use card::{Cards, Driver};
pub use cluster::Cluster;
