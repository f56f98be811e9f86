// SPDX-License-Identifier: GPL-2.0

//! The kernel log's lines about a QP. They keep the words of the C layer's, which people search for.

use kernel::{
    fmt::{Arguments, Display, Formatter},
    prelude::*,
    str::BStr,
};
use mad_proto::journal::Program;
use rdma::verbs::{Failure, QueuePair, Step};

/// Shows a program in a line of the log.
pub(crate) struct Named<'a>(pub(crate) &'a Program);

impl Display for Named<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> kernel::fmt::Result {
        // A process chooses its own name. `BStr` escapes what is not printable.
        let name = BStr::from_bytes(self.0.name.split(|&byte| byte == 0).next().unwrap_or(&[]));
        match self.0.pid {
            0 => f.write_fmt(fmt!("module {}", name)),
            pid => f.write_fmt(fmt!("{} (pid {})", name, pid)),
        }
    }
}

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
