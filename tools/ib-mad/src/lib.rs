// SPDX-License-Identifier: GPL-2.0

//! Sends, receives and serves InfiniBand management datagrams (MADs) through `/dev/infiniband/umadN`.
//!
//! ```no_run
//! use ib_mad::{sa::NodeRecord, Port, Sa};
//!
//! for node in Sa::open(&Port::find("mlx5_0/1")?)?.all::<NodeRecord>()? {
//!     println!("{:#018x} has LID {}", node.port_guid.get(), node.lid);
//! }
//! # Ok::<(), ib_mad::Error>(())
//! ```
//!
//! An [`Agent`] on a [`Port`] exchanges [`Message`]s of any class. [`Sa`], [`SaServer`] and
//! [`Subscription`] are agents for the commonest jobs. All of them block, and lend their file
//! descriptor to an event loop.
//!
//! The crate runs on Linux's own modules and on those of ib-mad-rs. An [`Extension`] that the loaded
//! modules lack gives [`Error::Unsupported`].

#![deny(missing_docs, unsafe_code)]

mod abi;
mod address;
mod agent;
mod error;
mod message;
pub mod notice;
mod port;
mod registration;
mod request;
pub mod sa;

pub use address::{Address, Destination, Route};
pub use agent::{Agent, Event};
pub use error::{Error, Failure, Result};
pub use mad_proto::{
    address::{Gid, Global},
    attributes,
    sa::Attribute,
    smp, wire,
};
pub use message::Message;
pub use notice::Subscription;
pub use port::Port;
pub use registration::{Extension, Registration};
pub use sa::{Sa, SaServer};
pub use zerocopy;
