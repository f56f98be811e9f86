// SPDX-License-Identifier: GPL-2.0

//! Notices from the SA.

use crate::{
    address::Arrival,
    agent::{Agent, Endpoint, Handler, Notices, Received, Registration},
    device::Port,
};
use kernel::prelude::*;
use mad_proto::{
    notice::{trap, Notice},
    registration::{Claim, Role},
    sa,
    wire::{class, method, Qp},
};

/// What a [`Subscriber`] hears.
///
/// # Examples
///
/// ```
/// use rdma::ulp::Heard;
///
/// fn log(heard: Heard<'_>) {
///     match heard {
///         Heard::Notice(notice) => pr_info!("trap {:?}\n", notice.trap()),
///         Heard::Gap => pr_info!("it is time to read the SA again\n"),
///     }
/// }
/// ```
#[derive(Clone, Copy)]
pub enum Heard<'a> {
    /// One of the notices that it asked for.
    Notice(&'a Notice),
    /// The subscription stands, and earlier notices may have been missed.
    Gap,
}

struct Ear(KBox<dyn Fn(Heard<'_>) + Send + Sync>);

impl Handler for Ear {
    fn received(&self, _: Endpoint<'_>, report: Received, _: &Arrival, _: Option<u64>) {
        match Notice::of(report.mad()) {
            Some(notice) if notice.trap() == Some(trap::GAP) => (self.0)(Heard::Gap),
            Some(notice) => (self.0)(Heard::Notice(&notice)),
            None => {}
        }
    }
}

/// A share in the port's subscriptions. Dropping it gives that up, and waits for its callback.
///
/// # Examples
///
/// ```
/// use mad_proto::notice::trap;
/// use rdma::{agent::Notices, device::Port, ulp::Subscriber};
///
/// fn watch_departures(port: &Port) -> Result<Subscriber> {
///     let notices = Notices { traps: &[trap::GID_OUT_OF_SERVICE], ..Notices::default() };
///     Subscriber::new(port, c"mine", notices, |_| pr_info!("a port may have left\n"))
/// }
/// ```
pub struct Subscriber {
    _agent: Agent<Ear>,
}

impl Subscriber {
    /// Calls `hear` for each of these notices, in order. It may sleep, and delays nobody else. The
    /// C MAD layer has no subscriptions, and gives `EOPNOTSUPP`.
    pub fn new(
        port: &Port,
        name: &CStr,
        notices: Notices<'_>,
        hear: impl Fn(Heard<'_>) + Send + Sync + 'static,
    ) -> Result<Self> {
        if notices.traps.is_empty() {
            return Err(EINVAL);
        }
        let registration = Registration {
            claim: Some(Claim {
                class: class::SA,
                version: sa::VERSION,
                methods: 1 << method::REPORT,
                role: Role::Listener,
                ..Claim::default()
            }),
            notices,
            ..Registration::new(Qp::Gsi, name.to_bytes())
        };
        let hear = KBox::into_raw(KBox::new(hear, GFP_KERNEL)?);
        let hear: *mut (dyn Fn(Heard<'_>) + Send + Sync) = hear;
        // SAFETY: The pointer has just come from a `KBox`, which not every kernel lets coerce.
        let ear = Ear(unsafe { KBox::from_raw(hear) });
        Agent::register(port, &registration, ear).map(|_agent| Self { _agent })
    }
}
