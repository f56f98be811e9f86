// SPDX-License-Identifier: GPL-2.0

//! The kernel log's lines about a QP. They keep the words of the C layer's, which people search for.

use kernel::{fmt::Arguments, prelude::*};
use rdma::verbs::{Failure, QueuePair, Step};

/// Logs an error, after the names of the device, the port and the QP. Works in any context.
pub(crate) fn error(qp: &QueuePair, message: Arguments<'_>) {
    let (port, number) = (qp.port(), qp.kind() as u8);
    dev_err!(
        port.log(),
        "port {} QP{}: {}\n",
        port.number(),
        number,
        message
    );
}

/// Logs why a QP could not be opened.
pub(crate) fn failure(qp: &QueuePair, Failure(step, cause): Failure) {
    let number = qp.kind() as u8;
    let say = |what: Arguments<'_>| error(qp, fmt!("Couldn't {}: {:?}", what, cause));
    match step {
        Step::Buffers => say(fmt!("allocate and map buffers")),
        Step::CreateCq => say(fmt!("create ib_mad CQ")),
        Step::CreateQp => say(fmt!("create ib_mad QP{}", number)),
        Step::Enter(state) => say(fmt!("change QP{} state to {}", number, state)),
        Step::PostReceives => say(fmt!("post receive WRs")),
    }
}
