// SPDX-License-Identifier: GPL-2.0

//! The arrival of an SMP that the MAD layer delivers within the node.

use crate::{
    address::{Arrival, GRH_SIZE},
    sys,
    verbs::QueuePair,
};

#[doc(hidden)]
impl Arrival {
    /// Makes up the arrival of a directed SMP of `len` bytes that never left the node.
    pub fn local(qp: &QueuePair, port: u32, slid: u16, pkey_index: u16, len: usize) -> Self {
        let wc = sys::ib_wc {
            opcode: sys::IB_WC_RECV,
            byte_len: len.saturating_add(GRH_SIZE) as u32,
            qp: qp.as_raw(),
            slid: slid.into(),
            pkey_index,
            port_num: port,
            ..pin_init::zeroed()
        };
        Self::new(qp.port(), &wc, None)
    }
}
