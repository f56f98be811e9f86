// SPDX-License-Identifier: GPL-2.0

//! The entries of event queues (`mlx5_eqe`) and completion queues (`mlx5_cqe64`, `mlx5_err_cqe`).

use crate::bytes::Fields;
use crate::fabric::PortChange;
use crate::hca::queue::{Completed, Completion, Entry, Event};
use crate::hca::receive::Received;

pub const SIZE: usize = 64;
pub const COMMAND: u8 = 0x0a;
const PORT_CHANGE: u8 = 0x09;
/// Where an event's details start.
const DETAILS: usize = 32;

/// The kinds of completion.
const SENT: u8 = 0;
const WRITE_WITH_IMMEDIATE: u8 = 1;
const RECEIVED: u8 = 2;
const RECEIVED_WITH_IMMEDIATE: u8 = 3;
const RECEIVED_WITH_INVALIDATE: u8 = 4;
const SEND_FAILED: u8 = 13;
const RECEIVE_FAILED: u8 = 14;

fn event_of(kind: u8) -> Entry {
    let mut entry = vec![0; SIZE];
    entry[1] = kind;
    entry
}

pub fn event(event: Event) -> Entry {
    let (kind, number) = event.parts();
    let mut entry = event_of(kind);
    if let Event::CqFailed(_, syndrome) = event {
        entry.put32(DETAILS, number);
        entry[DETAILS + 11] = syndrome;
    } else {
        entry.put32(DETAILS + 24, number);
    }
    entry
}

pub fn command_done(slot: u32) -> Entry {
    let mut entry = event_of(COMMAND);
    entry.put32(DETAILS, 1 << slot);
    entry
}

pub fn port_change(port: u8, change: PortChange) -> Option<Entry> {
    let mut entry = event_of(PORT_CHANGE);
    entry[3] = match change {
        PortChange::Down => 1,
        PortChange::Active => 4,
        PortChange::Init => 5,
        PortChange::Lid => 6,
        PortChange::PKeys => 7,
        PortChange::GidPrefix => 8,
        PortChange::Reregister => 9,
        // The driver knows no event for this. A new SM asks the port's clients to register again.
        PortChange::Master => return None,
    };
    entry[DETAILS + 8] = port << 4;
    Some(entry)
}

pub fn completion(completion: &Completion) -> Entry {
    let mut entry = vec![0; SIZE];
    entry.put32(44, completion.outcome.unwrap_or(0) as u32);
    entry.put32(56, completion.qp);
    entry.put16(60, completion.id as u16);
    let (good, bad) = match completion.of {
        Completed::Send { opcode } => {
            entry[56] = opcode;
            (SENT, SEND_FAILED)
        }
        Completed::Receive(received) => (describe(&mut entry, &received), RECEIVE_FAILED),
    };
    let kind = completion.outcome.map_or_else(
        |syndrome| {
            entry[55] = syndrome as u8;
            bad
        },
        |_| good,
    );
    entry[SIZE - 1] = kind << 4;
    entry
}

/// Fills in what has been received, and returns the kind of completion.
fn describe(entry: &mut [u8], received: &Received) -> u8 {
    entry[17] = received.path_bits;
    entry.put16(22, received.slid);
    entry.put32(24, received.source_qp);
    entry[24] = (u8::from(received.grh) << 4) | received.sl;
    let (kind, word) = match (received.immediate, received.invalidated) {
        (Some(immediate), _) if received.by_rdma => (WRITE_WITH_IMMEDIATE, immediate),
        (Some(immediate), _) => (RECEIVED_WITH_IMMEDIATE, immediate),
        (None, Some(key)) => (RECEIVED_WITH_INVALIDATE, key),
        // The kernel reads a P_Key here on QP1, and libmlx5 an index on a program's QP.
        (None, None) => (
            RECEIVED,
            received.pkey.unwrap_or(received.pkey_index).into(),
        ),
    };
    entry.put32(36, word);
    kind
}
