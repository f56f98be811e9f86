// SPDX-License-Identifier: GPL-2.0

//! One MT23108, as `ib_mthca` sees it: registers, firmware commands and queues.

mod command;
mod datagram;
mod memory;
mod multicast;
pub mod pci;
mod qp;
mod query;
mod queue;
mod reliable;
#[cfg(test)]
mod tests;
mod work;

use crate::bytes::{Fields, LOW_24};
use crate::fabric::Fabric;
use crate::topology::End;
pub use memory::GuestMemory;
pub use reliable::run_connected;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashMap};

/// Registers in BAR 0.
const COMMAND: u64 = 0x8_0680;
const COMMAND_SIZE: usize = 28;
const EVENT_CAUSE: u64 = 0x8_0704;
const EVENT_CAUSE_CLEAR: u64 = 0x8_070c;
const RESET: u64 = 0xf_0010;

/// Doorbells in each page of BAR 2.
const SEND_DOORBELL: u64 = 0x10;
const RECEIVE_DOORBELL: u64 = 0x18;
const CQ_DOORBELL: u64 = 0x20;
const EQ_DOORBELL: u64 = 0x28;

/// What an HCA has done since the emulator started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// Distinct traps, whether asked for or caused by an event.
    pub traps_raised: u64,
    /// Traps that the firmware handed to QP0 or QP1, with their repeats.
    pub trap_deliveries: u64,
    /// Traps that are still repeating.
    pub traps_pending: u64,
    /// Traps that a TrapRepress has matched.
    pub traps_repressed: u64,
    /// Traps that the driver passed back to the firmware.
    pub mad_ifc_traps: u64,
    /// TrapRepresses that the driver passed to the firmware.
    pub mad_ifc_represses: u64,
    pub mad_ifc_calls: u64,
    pub mads_sent: u64,
    pub mads_received: u64,
    /// Datagrams that were lost because no receive was posted.
    pub receive_overruns: u64,
    /// Sends, RDMA reads and RDMA writes that this HCA completed as the requester.
    pub rc_messages: u64,
    pub rc_bytes: u64,
    pub ud_sent: u64,
    pub ud_received: u64,
    /// Work requests that failed, not counting flushes.
    pub error_completions: u64,
}

/// All that a reset clears.
#[derive(Default)]
struct Context {
    command: [u8; COMMAND_SIZE],
    /// The first half of a doorbell.
    doorbell: u32,
    regions: memory::Regions,
    eqs: HashMap<u32, queue::EventQueue>,
    /// The EQ for each type of event.
    event_map: HashMap<u8, u32>,
    cqs: HashMap<u32, queue::CompletionQueue>,
    qps: HashMap<u32, qp::Qp>,
    /// The hardware numbers of QP0 and QP1.
    special: [Option<u32>; 2],
    groups: multicast::Groups,
    /// Connected QPs that have sends to carry out.
    busy: BTreeSet<u32>,
}

pub struct Hca {
    port: End,
    pub config: pci::Config,
    pub interrupts: pci::Interrupts,
    pub memory: GuestMemory,
    pub counts: Counts,
    context: Context,
}

impl Hca {
    pub fn new(port: End) -> Self {
        Self {
            port,
            config: pci::Config::default(),
            interrupts: pci::Interrupts::default(),
            memory: GuestMemory::default(),
            counts: Counts::default(),
            context: Context::default(),
        }
    }

    pub fn reset(&mut self, fabric: &mut Fabric) {
        self.context = Context::default();
        self.interrupts.cause = 0;
        fabric.reset(self.port);
    }

    /// Returns to the state before QEMU connected.
    pub fn detach(&mut self, fabric: &mut Fabric) {
        *self = Self {
            counts: self.counts,
            ..Self::new(self.port)
        };
        fabric.reset(self.port);
    }

    fn command_offset(address: u64) -> Option<usize> {
        let offset = usize::try_from(address.checked_sub(COMMAND)?).ok()?;
        (offset <= COMMAND_SIZE - 4).then_some(offset)
    }

    pub fn read_register(&self, address: u64) -> u32 {
        match Self::command_offset(address) {
            Some(offset) => self.context.command.be32(offset),
            None if address == EVENT_CAUSE => self.interrupts.cause,
            None => 0,
        }
    }

    pub fn write_register(&mut self, fabric: &mut Fabric, address: u64, value: u32) {
        match Self::command_offset(address) {
            Some(offset) => {
                self.context.command.put32(offset, value);
                self.run_command(fabric);
            }
            None if address == EVENT_CAUSE_CLEAR => self.interrupts.cause &= !value,
            None if address == RESET => self.reset(fabric),
            None => {}
        }
    }

    /// Takes one half of a doorbell. The second half rings it.
    pub fn write_doorbell(&mut self, fabric: &mut Fabric, address: u64, low: u32) {
        if address & 4 == 0 {
            self.context.doorbell = low;
            return;
        }
        let high = self.context.doorbell;
        match address & 0xff8 {
            SEND_DOORBELL => self.post_sends(fabric, low >> 8, high, low),
            RECEIVE_DOORBELL => self.post_receives(low >> 8, high, low as u8),
            CQ_DOORBELL => self.ring_cq(high & LOW_24, high >> 24, low),
            EQ_DOORBELL => self.ring_eq(high & LOW_24, high >> 24, low),
            _ => {}
        }
    }
}
