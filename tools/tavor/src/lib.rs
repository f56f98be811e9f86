// SPDX-License-Identifier: GPL-2.0

//! Emulated Mellanox HCAs for QEMU, cabled to an emulated InfiniBand fabric.
//!
//! [`Emulator::start`] builds the fabric of a [`Topology`] and serves each HCA on a vfio-user socket, for the stock
//! driver of its [`Model`] to drive. The [`Emulator`] is also the handle with which a test disturbs and observes the fabric;
//! [`control`] offers the same to other processes.
//!
//! The crate shares no code with the MAD layer that it tests, so that a misread wire format cannot cancel out.

#![forbid(unsafe_code)]

mod bytes;
mod card;
pub mod control;
mod emulator;
mod error;
mod fabric;
mod hca;
mod machine;
mod mad;
mod topology;
mod vfio;

pub use card::{Card, Feature, Model};
pub use emulator::Emulator;
pub use error::{Error, Result};
pub use fabric::{
    Action, Command, Fault, Filter, LinkView, NodeView, PortId, PortView, Record, Snapshot, Trap,
};
pub use hca::Counts;
pub use machine::Injection;
pub use topology::{Hosts, Kind, Topology};
