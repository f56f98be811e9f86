// SPDX-License-Identifier: GPL-2.0

//! What administrators can watch: the kernel log, tracepoints and captures.

pub(crate) mod capture;
pub(crate) mod log;
mod ring;
#[expect(unsafe_code)]
mod switch;
#[expect(unsafe_code)]
pub(crate) mod trace;

pub(crate) use switch::is_on;

use mad_proto::ctl::Place;
use rdma::verbs::QueuePair;

/// A QP, as administrators name it.
pub(crate) fn place(qp: &QueuePair) -> Place {
    Place {
        device: qp.port().device_index(),
        port: qp.port().number(),
        qp: qp.kind() as u32,
    }
}
