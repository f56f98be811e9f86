// SPDX-License-Identifier: GPL-2.0

//! Traps, which repeat until they are repressed (IBA 13.4.9, 14.2.5.1).

use super::{counters::Counter, Event, Fabric};
use crate::bytes::Fields;
use crate::mad::{self, at, class, method, Mad, Packet, PERMISSIVE_LID};
use crate::topology::End;
use serde::{Deserialize, Serialize};
use std::time::Duration;

pub const REPEAT: Duration = Duration::from_secs(1);

const NOTICE: u16 = 0x02;
const LINK_CHANGE: u16 = 128;
const CAPABILITY_CHANGE: u16 = 144;
const BAD_M_KEY: u16 = 256;

/// Where a Notice has its trap number and its details.
const NUMBER: usize = at::DATA + 4;
const DETAILS: usize = at::DATA + 10;

/// A trap for a Tavor to raise.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trap {
    /// Classes 0x01 and 0x81 arrive on QP0, others on QP1.
    pub class: u8,
    pub number: u16,
    /// Whether it comes again each second until a TrapRepress with its TID reaches the firmware.
    pub repeat: bool,
}

/// What a node tells the SM of its own accord.
pub enum Notice<'a> {
    LinkChange,
    CapabilityChange,
    BadMKey { slid: u16, smp: &'a Mad },
}

#[derive(Clone, Copy, Default)]
pub struct TrapCounts {
    pub raised: u64,
    pub deliveries: u64,
    pub repressed: u64,
    pub pending: u64,
}

/// A trap that has not been repressed.
struct Open {
    from: End,
    mad: Mad,
    due: Option<Duration>,
    repeat: bool,
    /// It came from a [`Notice`], and a newer one with its number takes its place.
    replaceable: bool,
}

#[derive(Default)]
pub struct Traps {
    open: Vec<Open>,
    last_tid: u64,
    counts: std::collections::HashMap<End, TrapCounts>,
}

impl Traps {
    pub fn repress(&mut self, from: End, tid: u64) {
        let matches = |trap: &Open| trap.from == from && trap.mad.be64(at::TID) == tid;
        if let Some(index) = self.open.iter().position(matches) {
            self.open.remove(index);
            self.counts.entry(from).or_default().repressed += 1;
        }
    }

    pub fn forget(&mut self, from: End) {
        self.open.retain(|trap| trap.from != from);
    }
}

impl Fabric {
    /// Raises a trap on request, and returns its TID.
    pub fn raise(&mut self, from: End, trap: Trap) -> u64 {
        let mad = self.trap_mad(from, trap.class, trap.number);
        self.open_trap(Open {
            from,
            mad,
            due: Some(self.now),
            repeat: trap.repeat,
            replaceable: false,
        });
        self.send_due_traps();
        mad.be64(at::TID)
    }

    /// Raises a trap about an event, if the port has an SM to tell. It leaves at the next [`Fabric::advance`].
    pub(super) fn report(&mut self, from: End, notice: Notice<'_>) {
        if self.port(from).sm_lid() == 0 {
            return;
        }
        let number = match notice {
            Notice::LinkChange => LINK_CHANGE,
            Notice::CapabilityChange => CAPABILITY_CHANGE,
            Notice::BadMKey { .. } => BAD_M_KEY,
        };
        let mut mad = self.trap_mad(from, class::SM, number);
        if let Notice::BadMKey { slid, smp } = notice {
            mad.put16(DETAILS + 2, slid);
            mad[DETAILS + 6] = smp[at::METHOD];
            mad.put16(DETAILS + 8, smp.be16(at::ATTRIBUTE));
            mad.put32(DETAILS + 10, smp.be32(at::MODIFIER));
            mad.put64(DETAILS + 14, smp.be64(at::M_KEY));
        }
        self.traps
            .open
            .retain(|old| !(old.replaceable && old.from == from && old.mad.be16(NUMBER) == number));
        self.open_trap(Open {
            from,
            mad,
            due: Some(self.now),
            repeat: true,
            replaceable: true,
        });
    }

    /// Sets a port's capability mask, and reports a change.
    pub fn set_capabilities(&mut self, end: End, mask: u32) {
        if self.port(end).capabilities() != mask {
            self.port_mut(end).set_capabilities(mask);
            self.report(end, Notice::CapabilityChange);
        }
    }

    /// Counts an SMP that found no receive buffer.
    pub fn count_lost_smp(&mut self, end: End) {
        self.port_mut(end).counters.add(Counter::VL15Dropped, 1);
    }

    pub fn trap_counts(&self, from: End) -> TrapCounts {
        let pending = self
            .traps
            .open
            .iter()
            .filter(|trap| trap.from == from && trap.due.is_some());
        TrapCounts {
            pending: pending.count() as u64,
            ..self.traps.counts.get(&from).copied().unwrap_or_default()
        }
    }

    fn open_trap(&mut self, trap: Open) {
        self.traps.counts.entry(trap.from).or_default().raised += 1;
        self.traps.open.push(trap);
    }

    fn trap_mad(&mut self, from: End, class: u8, number: u16) -> Mad {
        self.traps.last_tid += 1;
        let mut mad = mad::new(class, method::TRAP, NOTICE, self.traps.last_tid);
        let port = self.port(from);
        if class::is_sm(class) {
            mad.put64(at::M_KEY, port.m_key());
        }
        if class == class::SM_DIRECTED {
            mad.put16(at::DR_SLID, PERMISSIVE_LID);
            mad.put16(at::DR_DLID, PERMISSIVE_LID);
        }
        let (urgent, security, informational) = (1, 2, 4);
        let severity = match number {
            128..=131 => urgent,
            256..=259 => security,
            _ => informational,
        };
        mad.put(
            at::DATA,
            &[0x80 | severity, 0, 0, self.nodes[from.node].spec.kind as u8],
        );
        mad.put16(NUMBER, number);
        mad.put16(NUMBER + 2, port.lid());
        mad.put16(
            DETAILS + if number == LINK_CHANGE { 0 } else { 2 },
            port.lid(),
        );
        if number == CAPABILITY_CHANGE {
            mad.put32(DETAILS + 6, port.capabilities());
        }
        mad
    }

    pub(super) fn send_due_traps(&mut self) {
        let now = self.now;
        let mut due = Vec::new();
        for trap in self
            .traps
            .open
            .iter_mut()
            .filter(|trap| trap.due.is_some_and(|due| due <= now))
        {
            trap.due = trap.repeat.then_some(now + REPEAT);
            due.push((trap.from, trap.mad));
        }
        for (from, mad) in due {
            self.traps.counts.entry(from).or_default().deliveries += 1;
            let (port, qp) = (self.port(from), u32::from(!class::is_sm(mad[at::CLASS])));
            let mut packet = Packet::management(qp, port.lid(), port.sm_lid(), &mad);
            packet.sl = port.sm_sl();
            let node = &self.nodes[from.node];
            match self.hca_at(from).filter(|_| !node.has_own_agents()) {
                // Its firmware cannot send. It hands the trap to the driver, marked by source LID 0.
                Some(hca) => {
                    (packet.slid, packet.dlid) = (0, packet.slid);
                    self.events.push_back((hca, from, Event::Packet(packet)));
                }
                // There is no SM to send it to yet. A repeat may find one.
                None if packet.dlid == 0 => {}
                None => self.launch(from, packet, false),
            }
        }
    }
}
