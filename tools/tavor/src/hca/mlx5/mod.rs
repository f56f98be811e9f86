// SPDX-License-Identifier: GPL-2.0

//! A ConnectX-5 with InfiniBand ports, as `mlx5_core` and `mlx5_ib` see it.

mod bits;
mod capabilities;
mod command;
mod entries;
mod objects;
mod port;
mod qp;
#[cfg(test)]
mod tests;
mod work;

use super::queue::{Armed, Consumed, Format};
use super::{pci, Design, Engine, Firmware};
use crate::bytes::LOW_24;
use crate::fabric::{Fabric, PortChange};
use crate::{topology::End, Card, Model};
use objects::{Kind, Objects};
use std::collections::HashMap;

/// The only BAR has the initialisation segment, then the MSI-X table, then the doorbell pages (UARs).
const BAR_SIZE: u64 = 32 << 20;
const FIRST_UAR: u32 = 16;
const VECTORS: u32 = 8;

/// Registers of the initialisation segment. The others read as zero.
const VERSION: u64 = 0x00;
const INTERFACE: u64 = 0x04;
const QUEUE_HIGH: u64 = 0x10;
const QUEUE_LOW: u64 = 0x14;
const COMMAND_DOORBELL: u64 = 0x18;
const HEALTH_COUNTER: u64 = 0x1010;

/// Doorbells in each UAR.
const CQ_DOORBELL: u64 = 0x20;
const EQ_ARM: u64 = 0x40;
const EQ_UPDATE: u64 = 0x48;
const SEND_DOORBELLS: u64 = 0x800;

/// The card's own page size, from which the driver counts those of the host.
const ADAPTER_PAGE: u64 = 4096;

pub(super) const DESIGN: Design = Design {
    pci: pci::Layout {
        device: Model::Mlx5.device(),
        class: 0x0207_0000, // An InfiniBand network controller.
        bars: &[pci::Bar {
            index: 0,
            size: BAR_SIZE,
            prefetchable: true,
        }],
        vectors: VECTORS,
        vector_table: 0x8000,
        pending_bits: 0x9000,
    },
    format: Format {
        owner_bit: 1,
        completion: entries::completion,
        event: entries::event,
    },
    firmware: |card| Box::new(Mlx5::new(card, 0)),
};

/// How far the driver has started the card.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Disabled,
    Enabled,
    Running,
}

struct Mlx5 {
    card: Card,
    stage: Stage,
    /// The address of the command queue.
    queue: u64,
    health: u32,
    /// The first half of a doorbell.
    doorbell: u32,
    /// A UAR takes one of the host's pages, which has `ADAPTER_PAGE` shifted by this.
    log_uar_size: u8,
    objects: Objects,
    /// The whole key for each index, as it was made.
    keys: HashMap<u32, u32>,
    qps: HashMap<u32, qp::Context>,
}

impl Mlx5 {
    fn new(card: Card, queue: u64) -> Self {
        Self {
            card,
            stage: Stage::Disabled,
            queue,
            health: 0,
            doorbell: 0,
            log_uar_size: 0,
            objects: Objects::default(),
            keys: HashMap::new(),
            qps: HashMap::new(),
        }
    }

    fn uar_size(&self) -> u64 {
        ADAPTER_PAGE << self.log_uar_size
    }

    fn ring(&mut self, engine: &mut Engine, fabric: &mut Fabric, address: u64, value: u32) {
        let (uar, offset) = (
            (address / self.uar_size()) as u32,
            address % self.uar_size(),
        );
        if self.objects.check(Kind::Uar, uar).is_err() {
            return engine.refuse(format_args!(
                "a write to {address:#x}, which is no register and in no UAR"
            ));
        }
        match offset {
            EQ_ARM | EQ_UPDATE => {
                let consumed = Consumed::Count(value & LOW_24);
                engine.update_eq(value >> 24, Some(consumed), offset == EQ_ARM);
            }
            _ if offset & 4 == 0 => self.doorbell = value,
            _ if offset == CQ_DOORBELL + 4 => {
                let armed = match self.doorbell & (1 << 24) {
                    0 => Armed::ForAny,
                    _ => Armed::ForSolicited,
                };
                engine.arm_cq(value & LOW_24, armed, Some(self.doorbell));
            }
            // This is the second word of the last request. The requests are read from memory.
            SEND_DOORBELLS.. if offset % 0x100 == 4 => self.post_sends(engine, fabric, value >> 8),
            _ => engine.refuse(format_args!(
                "a write to {offset:#x} in a UAR, which is no doorbell"
            )),
        }
    }
}

impl Firmware for Mlx5 {
    fn read(&mut self, _: &Engine, _: u32, address: u64) -> u32 {
        match address {
            VERSION => (35 << 16) | 16, // Firmware 16.35.0
            INTERFACE => 5 << 16,
            QUEUE_HIGH => (self.queue >> 32) as u32,
            QUEUE_LOW => self.queue as u32 | command::QUEUE_SHAPE,
            HEALTH_COUNTER => {
                self.health = (self.health + 1) & LOW_24;
                self.health
            }
            _ => 0,
        }
    }

    fn write(
        &mut self,
        engine: &mut Engine,
        fabric: &mut Fabric,
        _: u32,
        address: u64,
        value: u32,
    ) {
        match address {
            QUEUE_HIGH => self.queue = u64::from(value) << 32,
            QUEUE_LOW => self.queue = self.queue & !0xffff_ffff | u64::from(value & !0xfff),
            COMMAND_DOORBELL => {
                for slot in (0..32).filter(|slot| (value >> slot) & 1 != 0) {
                    if self.run_command(engine, fabric, slot).is_none() {
                        engine.refuse(format_args!(
                            "slot {slot} of the command queue holds no whole command"
                        ));
                    }
                }
            }
            _ => self.ring(engine, fabric, address, value),
        }
    }

    fn port_changed(&mut self, engine: &mut Engine, _: &Fabric, port: End, change: PortChange) {
        if let Some(entry) = entries::port_change(port.port, change) {
            engine.report(entry);
        }
    }
}
