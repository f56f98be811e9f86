// SPDX-License-Identifier: GPL-2.0

//! The entries of completion queues, and the events that a Tavor does not have.

use crate::bytes::Fields;
use crate::fabric::{Port, PortChange};
use crate::hca::mailbox::events;
use crate::hca::queue::{Completed, Completion, Entry};
use crate::Model;

/// The size of the entries of both kinds of queue.
pub const SIZE: usize = events::SIZE;

const IS_SEND: u8 = 0x40;
const ERROR: u8 = 0x1e;

/// The type of a port management event, and its subtypes.
const PORT_MANAGEMENT: u8 = 0x1d;
const PORT_INFO: u8 = 0x15;
const PKEY_TABLE: u8 = 0x16;

pub fn completion(completion: &Completion) -> Entry {
    let mut entry = vec![0; SIZE];
    entry.put32(0, completion.qp);
    entry.put32(20, completion.outcome.unwrap_or(0) as u32);
    entry.put16(24, completion.id as u16);
    let opcode = match (completion.outcome, completion.of) {
        (Err(syndrome), _) => {
            entry[27] = syndrome as u8;
            ERROR
        }
        (Ok(_), Completed::Send { opcode }) => opcode,
        (Ok(_), Completed::Receive(received)) => {
            let word = received.immediate.or(received.invalidated);
            entry.put32(4, word.unwrap_or(received.pkey_index.into()));
            entry.put32(8, received.source_qp);
            entry[8] = (u8::from(received.grh) << 7) | received.path_bits;
            entry[12] = received.sl << 4;
            entry.put16(14, received.slid);
            match (received.immediate, received.invalidated) {
                _ if received.by_rdma => 0,
                (None, None) => 1,
                (Some(_), _) => 2,
                (None, Some(_)) => 3,
            }
        }
    };
    entry[SIZE - 1] = match completion.of {
        Completed::Send { .. } => IS_SEND | opcode,
        Completed::Receive(_) => opcode,
    };
    entry
}

/// The event for a change that an SM has made to a port.
pub fn port_management(number: u8, port: &Port, change: PortChange) -> Option<Entry> {
    let mut entry = vec![0; SIZE];
    (entry[1], entry[7]) = (PORT_MANAGEMENT, number);
    let changed = match change {
        PortChange::Master => 0x11, // Its LID and its SL.
        PortChange::GidPrefix => 0x02,
        PortChange::Lid => 0x04,
        PortChange::Reregister => 0x08,
        PortChange::PKeys => {
            entry[3] = PKEY_TABLE;
            entry.put32(12, u32::MAX >> (32 - Model::Mlx4.pkeys().min(32)));
            return Some(entry);
        }
        _ => return None,
    };
    entry[3] = PORT_INFO;
    entry.put16(8, port.sm_lid());
    entry.put16(10, port.lid());
    entry.put32(12, changed);
    entry[19] = port.sm_sl();
    entry.put(20, &port.gid()[..8]);
    Some(entry)
}
