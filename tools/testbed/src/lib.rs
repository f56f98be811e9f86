// SPDX-License-Identifier: GPL-2.0

//! Guests whose stock drivers run emulated HCAs, with OpenSM and the diagnostics. What those report
//! can be checked against the emulator's own state.

mod card;
pub mod checks;
pub mod cluster;
pub mod dump;
pub mod mad;

pub use card::{named_cards, Cards, Driver};
pub use cluster::Cluster;
