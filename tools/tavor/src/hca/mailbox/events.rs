// SPDX-License-Identifier: GPL-2.0

//! The entries of event queues.

use crate::bytes::Fields;
use crate::fabric::PortChange;
use crate::hca::queue::{Entry, Event};
use crate::hca::Engine;
use crate::topology::End;

pub const SIZE: usize = 32;
const PORT_CHANGE: u8 = 0x09;

pub fn event(event: Event) -> Entry {
    let (mut entry, (kind, number)) = (vec![0; SIZE], event.parts());
    entry[1] = kind;
    entry.put32(4, number);
    if let Event::CqFailed(_, syndrome) = event {
        entry[15] = syndrome;
    }
    entry
}

/// Tells the driver if the port has gone down or become active. It has no event for the states between.
pub fn report_link(engine: &mut Engine, port: End, change: PortChange) {
    let mut entry = vec![0; SIZE];
    entry[1] = PORT_CHANGE;
    entry[3] = match change {
        PortChange::Down => 1,
        PortChange::Active => 4,
        _ => return,
    };
    entry[12] = port.port << 4;
    engine.report(entry);
}
