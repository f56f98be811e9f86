// SPDX-License-Identifier: GPL-2.0

//! The entries of completion queues. The last byte is zero once an entry belongs to the driver.

use crate::bytes::Fields;
use crate::hca::queue::{Completed, Completion, Entry};

const SIZE: usize = 32;

pub fn completion(completion: &Completion) -> Entry {
    let mut entry = vec![0; SIZE];
    entry.put32(0, completion.qp);
    entry.put32(20, completion.outcome.unwrap_or(0) as u32);
    entry.put32(24, completion.id);
    match (completion.outcome, completion.of) {
        (Err(syndrome), of) => {
            entry[16] = syndrome as u8;
            entry[28] = 0xfe | u8::from(matches!(of, Completed::Send { .. }));
        }
        (Ok(_), Completed::Send { opcode }) => entry.put(28, &[opcode, 0x80]),
        (Ok(_), Completed::Receive(received)) => {
            entry.put32(8, received.source_qp);
            entry[12] = received.sl << 4;
            entry[13] = (u8::from(received.grh) << 7) | received.path_bits;
            entry.put16(14, received.slid);
            let pkey_index = u32::from(received.pkey_index) << 16;
            entry.put32(16, received.immediate.unwrap_or(pkey_index));
            // The BTH opcode of a message that fits one packet.
            entry[28] =
                if received.by_rdma { 0x0a } else { 0x04 } + u8::from(received.immediate.is_some());
        }
    }
    entry
}
