// SPDX-License-Identifier: GPL-2.0

//! `/dev/infiniband/umadN` and `issmN`: MADs for userspace, by ABI 5.
//!
//! The module reaches the MAD layer only through [`rdma::agent`], so it runs on the C one too.

#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used
)]

mod abi;
mod device;
mod file;
mod handler;
mod ioctl;
mod issm;
mod log;
mod mailbox;
mod observe;
mod pending;
mod quota;
mod ranking;
mod read;
mod record;
mod register;
mod unsolicited;
mod write;

use kernel::prelude::*;
use rdma::client::Registration;
use rdma_bindings as sys;

module! {
    type: Umad,
    name: "ib_umad",
    authors: ["The ib-mad-rs contributors"],
    description: "InfiniBand management datagrams for userspace, in Rust",
    license: "GPL",
    alias: ["rdma-client-umad", "rdma-client-issm"],
}

struct Umad {
    _client: Registration<device::UmadDevice>,
}

impl kernel::Module for Umad {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self {
            _client: Registration::new(device::Host::new()?)?,
        })
    }
}
