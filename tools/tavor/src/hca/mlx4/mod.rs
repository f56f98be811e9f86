// SPDX-License-Identifier: GPL-2.0

//! A ConnectX-3 with InfiniBand ports, as `mlx4_core` and `mlx4_ib` see it.

mod command;
mod entries;
mod icm;
mod qp;
mod query;
#[cfg(test)]
mod tests;
mod work;

use super::mailbox::{events, CommandRegister};
use super::queue::{Armed, Consumed, Format};
use super::{pci, Design, Engine, Firmware};
use crate::bytes::LOW_24;
use crate::fabric::{Fabric, PortChange};
use crate::{topology::End, Feature, Model};

const REGISTERS: u32 = 0;
const DOORBELLS: u32 = 2;

/// Registers in BAR 0. The driver may take the card, and reset it, because both of its semaphores read as 0.
const OWNERSHIP: u64 = 0x8_069c;
const RESET: u64 = 0xf_0010;

/// The size of a page of BAR 2, and the doorbells in one.
const PAGE: u64 = 4096;
const SEND_DOORBELL: u64 = 0x14;
const CQ_DOORBELL: u64 = 0x20;
const CQ_DOORBELL_INDEX: u64 = 0x24;
/// Each of the first pages has the doorbells of four EQs.
const FIRST_EQ_DOORBELL: u64 = 0x800;
const LAST_EQ_DOORBELL: u64 = 0x818;

const OWNER_BIT: u8 = 0x80;

pub(super) const DESIGN: Design = Design {
    pci: pci::Layout {
        device: Model::Mlx4.device(),
        class: 0x0207_0000, // An InfiniBand network controller.
        bars: &[
            pci::Bar {
                index: REGISTERS,
                size: 1 << 20,
                prefetchable: false,
            },
            pci::Bar {
                index: DOORBELLS,
                size: 1 << 20,
                prefetchable: true,
            },
        ],
        vectors: 4,
        vector_table: 0x7_c000,
        pending_bits: 0x7_d000,
    },
    format: Format {
        owner_bit: OWNER_BIT,
        completion: entries::completion,
        event: events::event,
    },
    firmware: |card| Box::new(ConnectX3::new(card.has(Feature::PortEvents))),
};

#[derive(Default)]
struct ConnectX3 {
    has_port_events: bool,
    command: CommandRegister,
    /// The first half of a CQ's doorbell.
    cq_doorbell: u32,
    /// Whether `RUN_FW` has started the firmware.
    is_running: bool,
    icm: icm::Icm,
    /// What exists between `INIT_HCA` and `CLOSE_HCA`.
    open: Option<command::Open>,
}

impl ConnectX3 {
    fn new(has_port_events: bool) -> Self {
        Self {
            has_port_events,
            ..Self::default()
        }
    }

    fn ring(&mut self, engine: &mut Engine, fabric: &mut Fabric, address: u64, value: u32) {
        let page = (address / PAGE) as u32;
        match (address % PAGE, &mut self.open) {
            (SEND_DOORBELL, Some(open)) => open.qps.ring(engine, fabric, page, value >> 8),
            (CQ_DOORBELL, _) => self.cq_doorbell = value,
            (CQ_DOORBELL_INDEX, _) => {
                let armed = match (self.cq_doorbell >> 24) & 0xf {
                    1 => Armed::ForSolicited,
                    2 => Armed::ForAny,
                    other => return engine.refuse(format_args!("CQ doorbell command {other}")),
                };
                engine.arm_cq(self.cq_doorbell & LOW_24, armed, Some(value & LOW_24));
            }
            (at @ FIRST_EQ_DOORBELL..=LAST_EQ_DOORBELL, _) => {
                let eq = 4 * page + ((at - FIRST_EQ_DOORBELL) / 8) as u32;
                engine.update_eq(eq, Some(Consumed::Count(value & LOW_24)), value >> 31 != 0);
            }
            _ => engine.refuse(format_args!("a write to {address:#x} among the doorbells")),
        }
    }
}

impl Firmware for ConnectX3 {
    fn read(&mut self, _: &Engine, bar: u32, address: u64) -> u32 {
        let word = self.command.read(address);
        word.filter(|_| bar == REGISTERS).unwrap_or(0)
    }

    fn write(
        &mut self,
        engine: &mut Engine,
        fabric: &mut Fabric,
        bar: u32,
        address: u64,
        value: u32,
    ) {
        match (bar, address) {
            (DOORBELLS, _) => self.ring(engine, fabric, address, value),
            (_, OWNERSHIP) => {}
            (_, RESET) => {
                *self = Self::new(self.has_port_events);
                engine.reset(fabric);
            }
            _ if self.command.read(address).is_none() => {
                engine.refuse(format_args!("a write to the register at {address:#x}"));
            }
            _ => {
                if let Some(mut command) = self.command.write(address, value) {
                    let outcome = self.execute(engine, fabric, &mut command);
                    self.command.finish(engine, &command, outcome);
                }
            }
        }
    }

    /// Without port management events, the driver learns of all but the link's state by watching SMPs.
    fn port_changed(
        &mut self,
        engine: &mut Engine,
        fabric: &Fabric,
        port: End,
        change: PortChange,
    ) {
        events::report_link(engine, port, change);
        let entry = entries::port_management(port.port, fabric.port(port), change);
        if let Some(entry) = entry.filter(|_| self.has_port_events) {
            engine.report(entry);
        }
    }
}
