// SPDX-License-Identifier: GPL-2.0

//! The context of a queue pair, where it differs from a ConnectX-3's.

use crate::hca::mailbox::qp::{span, Layout};

/// Offsets in the mailbox of a QP command.
pub mod at {
    #[cfg(test)]
    pub use crate::hca::mailbox::qp::at::*;

    pub const PORT: usize = 40;
    pub const PKEY_INDEX: usize = 43;
    pub const RNR_RETRIES: usize = 44;
    pub const PATH_BITS: usize = 45;
    pub const REMOTE_LID: usize = 46;
    pub const ACK_TIMEOUT: usize = 48;
    pub const ALTERNATE_PATH: usize = 72;
    pub const PD: usize = 108;
    pub const QUEUE_KEY: usize = 116;
    pub const SEND_FLAGS: usize = 123;
}

pub const LAYOUT: Layout = Layout {
    port: |context| context[at::PORT] & 3,
    ready_to_receive: &[],
    pd: at::PD,
    pkey_index: at::PKEY_INDEX,
    path_bits: at::PATH_BITS,
    remote_lid: at::REMOTE_LID,
    ack_timeout: at::ACK_TIMEOUT,
    rnr_retries: at::RNR_RETRIES,
    optional: &[
        (0, span(at::ALTERNATE_PATH, 32), 0xff),
        (4, span(at::PKEY_INDEX, 1), 0xff),
        (7, at::PATH_BITS..at::ACK_TIMEOUT, 0xff),
        (7, at::ACK_TIMEOUT + 1..at::ALTERNATE_PATH, 0xff),
        (11, span(at::PORT, 1), 0xff),
        (14, span(at::ACK_TIMEOUT, 1), 0xff),
        (15, span(at::RNR_RETRIES, 1), 0xff),
    ],
};
