// SPDX-License-Identifier: GPL-2.0

//! An MT23108, as `ib_mthca` sees it.

mod command;
mod entries;
mod qp;
mod query;
#[cfg(test)]
mod tests;
mod work;

use super::mailbox::{events, qp::Contexts, CommandRegister};
use super::queue::{Armed, Consumed, Format};
use super::{multicast, pci, Design, Engine, Firmware};
use crate::bytes::LOW_24;
use crate::fabric::{Fabric, PortChange};
use crate::{topology::End, Model};
use std::collections::HashMap;

const REGISTERS: u32 = 0;
const DOORBELLS: u32 = 2;

/// Registers in BAR 0.
const EVENT_CAUSE: u64 = 0x8_0704;
const EVENT_CAUSE_CLEAR: u64 = 0x8_070c;
const RESET: u64 = 0xf_0010;

/// Doorbells in each page of BAR 2.
const SEND_DOORBELL: u64 = 0x10;
const RECEIVE_DOORBELL: u64 = 0x18;
const CQ_DOORBELL: u64 = 0x20;
const EQ_DOORBELL: u64 = 0x28;

/// The commands of a CQ's or EQ's doorbell.
const ADVANCE: u32 = 1;
const ARM: u32 = 2;
const ARM_SOLICITED: u32 = 3;
const SET_CONSUMER: u32 = 4;

pub(super) const DESIGN: Design = Design {
    pci: pci::Layout {
        device: Model::Tavor.device(),
        class: 0x0c06_00a1, // InfiniBand, revision A1.
        // BAR 4 is left out: that hides the card's own memory, and keeps address vectors in the guest's.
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
        vectors: 3,
        vector_table: 0x8_2000,
        pending_bits: 0x8_2200,
    },
    format: Format {
        owner_bit: 0,
        completion: entries::completion,
        event: events::event,
    },
    firmware: |_| Box::<Tavor>::default(),
};

#[derive(Default)]
struct Tavor {
    command: CommandRegister,
    /// The first half of a doorbell.
    doorbell: u32,
    /// The key of each entry of the protection table (MPT).
    keys: HashMap<u32, u32>,
    /// The translation table (MTT), by address in the card's memory.
    pages: HashMap<u64, u64>,
    groups: multicast::Groups,
    qps: Contexts,
}

impl Tavor {
    fn reset(&mut self, engine: &mut Engine, fabric: &mut Fabric) {
        *self = Self::default();
        engine.reset(fabric);
    }

    /// Takes one half of a doorbell. The second half rings it.
    fn ring(&mut self, engine: &mut Engine, fabric: &mut Fabric, address: u64, low: u32) {
        if address & 4 == 0 {
            self.doorbell = low;
            return;
        }
        let high = self.doorbell;
        let number = high & LOW_24;
        match (address & 0xff8, high >> 24) {
            (SEND_DOORBELL, _) => {
                let sends = self.fetch_sends(engine, low >> 8, high, low);
                engine.post_sends(fabric, low >> 8, sends);
            }
            (RECEIVE_DOORBELL, _) => self.post_receives(engine, low >> 8, high, low as u8),
            (CQ_DOORBELL, ADVANCE) => {
                if let Some(cq) = engine.resources.cqs.get_mut(&number) {
                    cq.consume(Consumed::More(low.wrapping_add(1)));
                }
            }
            (CQ_DOORBELL, ARM) => engine.arm_cq(number, Armed::ForAny, None),
            (CQ_DOORBELL, ARM_SOLICITED) => engine.arm_cq(number, Armed::ForSolicited, None),
            (EQ_DOORBELL, ARM) => engine.update_eq(number, None, true),
            (EQ_DOORBELL, SET_CONSUMER) => {
                engine.update_eq(number, Some(Consumed::Slot(low)), false)
            }
            _ => {}
        }
    }
}

impl Firmware for Tavor {
    fn read(&mut self, engine: &Engine, bar: u32, address: u64) -> u32 {
        match (bar, address) {
            (REGISTERS, EVENT_CAUSE) => engine.interrupts.cause,
            (REGISTERS, _) => self.command.read(address).unwrap_or(0),
            _ => 0,
        }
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
            (REGISTERS, EVENT_CAUSE_CLEAR) => engine.interrupts.cause &= !value,
            (REGISTERS, RESET) => self.reset(engine, fabric),
            (REGISTERS, _) => {
                if let Some(mut command) = self.command.write(address, value) {
                    let outcome = self.execute(engine, fabric, &mut command);
                    self.command.finish(engine, &command, outcome);
                }
            }
            _ => self.ring(engine, fabric, address, value),
        }
    }

    /// The driver learns of all other changes by watching SMPs.
    fn port_changed(&mut self, engine: &mut Engine, _: &Fabric, port: End, change: PortChange) {
        events::report_link(engine, port, change);
    }
}
