// SPDX-License-Identifier: GPL-2.0

//! Firmware commands.

use super::{query, Tavor};
use crate::bytes::{Fields, LOW_24};
use crate::fabric::{Fabric, Violation};
use crate::hca::mailbox::{removed, Command, Failure, Outcome};
use crate::hca::memory::{Buffer, Pointer, Region, Right, Rights};
use crate::hca::queue::{CompletionQueue, Event, EventQueue, Ring};
use crate::hca::{pci::Interrupt, qp::State, Engine};

/// Opcodes, under the driver's names.
pub mod op {
    pub const SYS_EN: u32 = 0x01;
    pub const SYS_DIS: u32 = 0x02;
    pub const QUERY_DEV_LIM: u32 = 0x03;
    pub const QUERY_FW: u32 = 0x04;
    pub const QUERY_DDR: u32 = 0x05;
    pub const QUERY_ADAPTER: u32 = 0x06;
    pub const INIT_HCA: u32 = 0x07;
    pub const CLOSE_HCA: u32 = 0x08;
    pub const INIT_IB: u32 = 0x09;
    pub const CLOSE_IB: u32 = 0x0a;
    pub const SET_IB: u32 = 0x0c;
    pub const SW2HW_MPT: u32 = 0x0d;
    pub const HW2SW_MPT: u32 = 0x0f;
    pub const WRITE_MTT: u32 = 0x11;
    pub const MAP_EQ: u32 = 0x12;
    pub const SW2HW_EQ: u32 = 0x13;
    pub const HW2SW_EQ: u32 = 0x14;
    pub const SW2HW_CQ: u32 = 0x16;
    pub const HW2SW_CQ: u32 = 0x17;
    pub const RST2INIT: u32 = 0x19;
    pub const INIT2RTR: u32 = 0x1a;
    pub const RTR2RTS: u32 = 0x1b;
    pub const RTS2RTS: u32 = 0x1c;
    pub const SQERR2RTS: u32 = 0x1d;
    pub const ANY2ERR: u32 = 0x1e;
    pub const RTS2SQD: u32 = 0x1f;
    pub const SQD2RTS: u32 = 0x20;
    pub const ANY2RST: u32 = 0x21;
    pub const QUERY_QP: u32 = 0x22;
    pub const CONF_SPECIAL_QP: u32 = 0x23;
    pub const MAD_IFC: u32 = 0x24;
    pub const READ_MGM: u32 = 0x25;
    pub const WRITE_MGM: u32 = 0x26;
    pub const MGID_HASH: u32 = 0x27;
    pub const INIT2INIT: u32 = 0x2d;
    pub const SYNC_TPT: u32 = 0x2f;
    pub const NOP: u32 = 0x31;
    pub const SQD2SQD: u32 = 0x38;
}

const MAILBOX_SIZE: usize = 4096;
const GROUP_SIZE: usize = 256;
/// In a region's flags: its addresses need no translation.
const PHYSICAL: u32 = 1 << 9;
const PAGE_PRESENT: u64 = 1;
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

fn port_command(engine: &mut Engine, fabric: &mut Fabric, command: &Command) -> Outcome {
    if command.modifier as u8 != engine.port.port {
        return Err(Failure::BadParameter);
    }
    match command.opcode {
        op::MAD_IFC => engine.mailbox_mad_ifc(fabric, command)?,
        op::SET_IB => {
            let inbox = engine.inbox::<8>(command)?;
            if inbox.be32(0) & 1 != 0 {
                fabric
                    .port_mut(engine.port)
                    .clear_violations(Violation::Queue);
            }
            fabric.set_capabilities(engine.port, inbox.be32(4));
        }
        opcode => fabric.set_enabled(engine.port, opcode == op::INIT_IB),
    }
    Ok(())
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
            op::QUERY_DEV_LIM => engine.outbox(command, &query::limits())?,
            op::QUERY_ADAPTER => engine.outbox(command, &query::adapter())?,
            op::INIT_HCA => self.groups.buckets = engine.inbox::<0x200>(command)?.be16(0xd6).into(),
            op::CLOSE_HCA => self.reset(engine, fabric),
            op::INIT_IB | op::CLOSE_IB | op::SET_IB | op::MAD_IFC => {
                port_command(engine, fabric, command)?
            }
            op::READ_MGM => {
                engine.outbox(command, &self.groups.get(command.modifier, GROUP_SIZE))?
            }
            op::WRITE_MGM => {
                let group = engine.inbox::<GROUP_SIZE>(command)?;
                self.groups.set(command.modifier, &group);
                engine.resources.groups = self.groups.members(|_, slot| slot.1[0] & 0x80 != 0);
            }
            op::MGID_HASH => command.output = self.groups.hash(&engine.inbox(command)?).into(),
            op::RST2INIT..=op::CONF_SPECIAL_QP | op::INIT2INIT | op::SQD2SQD => {
                self.qp_command(engine, fabric, command)?
            }
            _ => self.resource_command(engine, command)?,
        }
        Ok(())
    }

    /// The region that an entry of the protection table describes. The driver has written its pages already.
    fn region(&self, entry: &[u8; 64]) -> Region {
        let (flags, start, length) = (entry.be32(0), entry.be64(16), entry.be64(24));
        let page_size = 4096 << (entry.be32(4) & 0x1f);
        let buffer = if flags & PHYSICAL != 0 {
            Buffer::physical(start)
        } else {
            let count = length.saturating_add(start % page_size).div_ceil(page_size);
            let pages = (0..count)
                .map_while(|index| self.pages.get(&entry.be64(44).wrapping_add(8 * index)));
            Buffer::paged(page_size, pages.copied().collect(), start % page_size)
        };
        Region {
            pd: entry.be24(12),
            rights: Rights {
                local_write: flags & (1 << 11) != 0,
                remote_read: flags & (1 << 12) != 0,
                remote_write: flags & (1 << 13) != 0,
            },
            start,
            length,
            buffer,
        }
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

    fn qp_command(
        &mut self,
        engine: &mut Engine,
        fabric: &mut Fabric,
        command: &Command,
    ) -> Outcome {
        use State::*;
        let number = command.modifier & LOW_24;
        let change = match command.opcode {
            op::CONF_SPECIAL_QP => {
                let special = engine
                    .resources
                    .special
                    .get_mut(usize::from(command.variant));
                *special.ok_or(Failure::BadParameter)? = (number != 0).then_some(number);
                return Ok(());
            }
            op::QUERY_QP => {
                let context = self.query_qp(engine, number);
                return engine.outbox(command, &context.ok_or(Failure::NoSuchResource)?);
            }
            op::ANY2RST => {
                self.qps.remove(&number);
                engine.resources.qps.remove(&number);
                return Ok(());
            }
            op::ANY2ERR => (None, Error),
            op::RST2INIT => (Some(Reset), Init),
            op::INIT2INIT => (Some(Init), Init),
            op::INIT2RTR => (Some(Init), ReadyToReceive),
            op::RTR2RTS => (Some(ReadyToReceive), ReadyToSend),
            op::RTS2RTS => (Some(ReadyToSend), ReadyToSend),
            op::RTS2SQD => (Some(ReadyToSend), Drained),
            op::SQERR2RTS => (Some(SendError), ReadyToSend),
            op::SQD2RTS => (Some(Drained), ReadyToSend),
            _ => (Some(Drained), Drained),
        };
        let new = engine.inbox(command)?;
        self.modify_qp(engine, fabric, number, change, &new)?;
        if command.opcode == op::RTS2SQD && command.modifier >> 31 != 0 {
            engine.raise(Event::Drained(number));
        }
        Ok(())
    }
}
