// SPDX-License-Identifier: GPL-2.0

//! What most ULPs need of QP1, without handlers: requests that block until their response, queries
//! of the SA, and notices. `samples/srp_discover` uses all three.

mod requester;
mod sa;
mod subscriber;

pub use requester::{Request, Requester, Response, Target};
pub use sa::{Query, Sa, Table};
pub use subscriber::{Heard, Subscriber};
