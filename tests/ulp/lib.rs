// SPDX-License-Identifier: GPL-2.0

//! Tests the Rust API for ULPs between two loopback devices that are cabled together.
//!
//! It runs its checks when it is given the second device, and logs the result of each. It also logs
//! every port's events.

#![forbid(unsafe_code)]

mod checks;

#[allow(dead_code, unused_imports)]
mod examples {
    include!(env!("RDMA_EXAMPLES"));
}

use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use rdma::{
    client::{Client, Registration, Slot},
    device::{Device, Port},
    event::{PortEvent, PortObserver, PortWatch},
    os::lease::Lease,
};

module! {
    type: UlpTest,
    name: "ib_mad_ulp",
    description: "Tests the Rust API for ULPs",
    license: "GPL",
}

/// The port of the device that came first, until another comes.
type First = Arc<Mutex<Option<Port>>>;

struct Logger(Port);

impl PortObserver for Logger {
    fn changed(&self, event: PortEvent) {
        dev_info!(self.0.log(), "ib_mad_ulp: event {:?}\n", event);
    }
}

struct Watched {
    first: First,
    _watch: Pin<KBox<PortWatch<Logger>>>,
}

impl Client for Watched {
    const NAME: &'static CStr = c"ib_mad_ulp";

    type Context = First;

    fn slot() -> &'static Slot<Self> {
        static SLOT: Slot<Watched> = Slot::new();
        &SLOT
    }

    fn add(first: &First, device: &Lease<Device>) -> Result<Self> {
        let port = device.mad_ports().next().ok_or(EOPNOTSUPP)?;
        let _watch = PortWatch::new(&port, Logger(port.clone()))?;
        let earlier = first.lock().replace(port.clone());
        if let Some(earlier) = earlier {
            for (name, check) in checks::ALL {
                pr_info!("check {}: {:?}\n", name, check(&earlier, &port));
            }
        }
        let first = first.clone();
        Ok(Self { first, _watch })
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        *self.first.lock() = None;
    }
}

struct UlpTest {
    _client: Registration<Watched>,
}

impl kernel::Module for UlpTest {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let first = Arc::pin_init(new_mutex!(None), GFP_KERNEL)?;
        Registration::new(first).map(|_client| Self { _client })
    }
}
