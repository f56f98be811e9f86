// SPDX-License-Identifier: GPL-2.0

//! Firmware commands.

use super::{qp, query, Tavor};
use crate::bytes::{Fields, LOW_24};
use crate::fabric::Fabric;
use crate::hca::mailbox::{adapter, group_command, port_command, region, removed};
use crate::hca::mailbox::{Command, Failure, Outcome, MAILBOX_SIZE, PAGE_PRESENT};
use crate::hca::memory::{Pointer, Region, Right};
use crate::hca::queue::{CompletionQueue, EventQueue, Ring};
use crate::hca::{pci::Interrupt, Engine};
use crate::Model;

/// Opcodes, under the driver's names.
pub mod op {
    pub use crate::hca::mailbox::op::*;

    pub const SYS_EN: u32 = 0x01;
    pub const SYS_DIS: u32 = 0x02;
    pub const QUERY_DDR: u32 = 0x05;
    pub const WRITE_MTT: u32 = 0x11;
}

const GROUP_SIZE: usize = 256;
/// An EQ's interrupt number is this plus its MSI-X vector; lower numbers mean the pin.
const FIRST_MSIX_INTERRUPT: u8 = 128;

/// The ring of an EQ or CQ, whose context has its protection domain at `pd_at`.
fn ring(engine: &Engine, context: &[u8; 64], pd_at: usize) -> Result<Ring, Failure> {
    let start = Pointer {
        key: context.be32(28),
        pd: context.be24(pd_at),
        address: context.be64(4),
    };
    let log_entries = context[12] & 0x1f;
    let buffer = (engine.resources.regions).find(start, 32 << log_entries, Right::Local);
    Ok(Ring::new(buffer.ok_or(Failure::BadParameter)?, log_entries))
}

impl Tavor {
    pub(super) fn execute(
        &mut self,
        engine: &mut Engine,
        fabric: &mut Fabric,
        command: &mut Command,
    ) -> Outcome {
        match command.opcode {
            op::SYS_EN | op::SYS_DIS | op::SYNC_TPT | op::NOP => {}
            op::QUERY_FW => engine.outbox(command, &query::firmware())?,
            op::QUERY_DDR => engine.outbox(command, &query::ddr())?,
            op::QUERY_DEV_LIM => {
                engine.outbox(command, &query::limits(engine.ports.len() as u8))?
            }
            op::QUERY_ADAPTER => engine.outbox(command, &adapter(Model::Tavor))?,
            op::INIT_HCA => self.groups.buckets = engine.inbox::<0x200>(command)?.be16(0xd6).into(),
            op::CLOSE_HCA => self.reset(engine, fabric),
            op::INIT_IB | op::CLOSE_IB | op::SET_IB | op::MAD_IFC => {
                port_command(engine, fabric, command)?
            }
            op::READ_MGM | op::WRITE_MGM | op::MGID_HASH => {
                let in_use = |_: &[u8], slot: (usize, &[u8])| slot.1[0] & 0x80 != 0;
                group_command(engine, command, &mut self.groups, GROUP_SIZE, in_use)?
            }
            op::CONF_SPECIAL_QP if command.variant <= 1 => {
                engine.set_special_qps(command.variant.into(), command.modifier & LOW_24)
            }
            op::RST2INIT..=op::QUERY_QP | op::INIT2INIT | op::SQD2SQD => {
                self.qps.execute(engine, fabric, command, &qp::LAYOUT)?
            }
            _ => self.resource_command(engine, command)?,
        }
        Ok(())
    }

    /// The region that an entry of the protection table describes. The driver has written its pages already.
    fn region(&self, entry: &[u8; 64]) -> Region {
        let page_size = 4096 << (entry.be32(4) & 0x1f);
        let page = |index: u64| {
            self.pages
                .get(&entry.be64(44).wrapping_add(8 * index))
                .copied()
        };
        region(entry, page_size, page)
    }

    fn resource_command(&mut self, engine: &mut Engine, command: &Command) -> Outcome {
        let number = command.modifier & LOW_24;
        match command.opcode {
            op::SW2HW_MPT => {
                let entry = engine.inbox(command)?;
                engine
                    .resources
                    .regions
                    .add(entry.be32(8), self.region(&entry));
                self.keys.insert(number, entry.be32(8));
            }
            op::HW2SW_MPT => {
                let key = self.keys.remove(&number);
                removed(key.and_then(|key| engine.resources.regions.remove(key)))?
            }
            op::WRITE_MTT => {
                let inbox = engine.inbox::<MAILBOX_SIZE>(command)?;
                let entries = inbox[16..]
                    .get(..8 * number as usize)
                    .ok_or(Failure::BadParameter)?;
                let pages = (0..).zip(entries.chunks_exact(8).map(|entry| entry.be64(0)));
                // The driver pads an odd count with an entry that is not present.
                for (index, page) in pages.filter(|(_, page)| page & PAGE_PRESENT != 0) {
                    self.pages
                        .insert(inbox.be64(0).wrapping_add(8 * index), page & !PAGE_PRESENT);
                }
            }
            op::SW2HW_EQ => {
                let context = engine.inbox(command)?;
                let ring = ring(engine, &context, 16)?;
                let vector = context[23].checked_sub(FIRST_MSIX_INTERRUPT);
                let interrupt =
                    vector.map_or(Interrupt::Pin, |vector| Interrupt::Vector(vector.into()));
                engine
                    .resources
                    .eqs
                    .insert(number, EventQueue::new(ring, interrupt, true));
            }
            op::HW2SW_EQ => removed(engine.resources.eqs.remove(&number))?,
            op::SW2HW_CQ => {
                let context = engine.inbox(command)?;
                let cq = CompletionQueue::new(ring(engine, &context, 24)?, context.be32(20), None);
                engine.resources.cqs.insert(number, cq);
            }
            op::HW2SW_CQ => removed(engine.resources.cqs.remove(&number))?,
            op::MAP_EQ => engine.map_events(
                command.input,
                (command.modifier >> 31 == 0).then_some(number),
            ),
            _ => return Err(Failure::UnknownOpcode),
        }
        Ok(())
    }
}
