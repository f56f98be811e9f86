// SPDX-License-Identifier: GPL-2.0

//! What most ULPs need, without handlers: requests that block until their response, queries of the
//! SA, notices, and servers. `samples/srp_discover` and `samples/vendor_server` are built on these.

mod exchange;
mod message;
mod requester;
mod sa;
mod server;
mod smp;
mod subscriber;
mod target;

pub use message::{Request, Response};
pub use requester::Requester;
pub use sa::{Query, Sa, Table};
pub use server::{Responder, Server, Service};
pub use smp::{Route, SmpRequester};
pub use subscriber::{Heard, Subscriber};
pub use target::Target;
