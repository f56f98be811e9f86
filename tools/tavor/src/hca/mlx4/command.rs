// SPDX-License-Identifier: GPL-2.0

//! Firmware commands.

use super::icm::{Icm, Pages, Table};
use super::query::{self, CONTEXT, QP_CONTEXT};
use super::{entries, qp::Qps, ConnectX3, DESIGN, OWNER_BIT};
use crate::bytes::{Fields, LOW_24};
use crate::fabric::Fabric;
use crate::hca::mailbox::{adapter, group_command, port_command, region, removed};
use crate::hca::mailbox::{Command, Failure, Outcome, MAILBOX_SIZE};
use crate::hca::queue::{CompletionQueue, EventQueue, Ring};
use crate::hca::{multicast::Groups, pci::Interrupt, Engine};
use crate::Model;
use std::collections::HashMap;

/// Opcodes. Those that a Tavor does not have are under `mlx4_core`'s names.
pub mod op {
    pub use crate::hca::mailbox::op::*;

    pub const QUERY_HCA: u32 = 0x0b;
    pub const DIAG_RPRT: u32 = 0x30;
    pub const MOD_STAT_CFG: u32 = 0x34;
    pub const QUERY_PORT: u32 = 0x43;
    pub const SET_NODE: u32 = 0x5a;
    pub const RUN_FW: u32 = 0xff6;
    pub const UNMAP_ICM: u32 = 0xff9;
    pub const MAP_ICM: u32 = 0xffa;
    pub const UNMAP_ICM_AUX: u32 = 0xffb;
    pub const MAP_ICM_AUX: u32 = 0xffc;
    pub const SET_ICM_SIZE: u32 = 0xffd;
    pub const UNMAP_FA: u32 = 0xffe;
    pub const MAP_FA: u32 = 0xfff;
}

/// The variant of `MOD_STAT_CFG` that asks for a port's GUID.
const READ_GUID: u8 = 2;
/// In the word of a region's protection domain.
const FAST_REGISTRATION: u32 = 1 << 27;
const EQ_ARMED: u8 = 9;
const MAX_LOG_RING: u8 = 22;

/// The card after `INIT_HCA`.
pub struct Open {
    /// What that command was given.
    parameters: [u8; 0x200],
    qp_table: Table,
    cq_table: Table,
    eq_table: Table,
    region_table: Table,
    /// Where the translation table is in the ICM.
    pages: u64,
    /// The key of each entry of the protection table (MPT).
    keys: HashMap<u32, u32>,
    groups: Groups,
    group_size: usize,
    pub qps: Qps,
}

impl ConnectX3 {
    pub(super) fn execute(
        &mut self,
        engine: &mut Engine,
        fabric: &mut Fabric,
        command: &mut Command,
    ) -> Outcome {
        let is_open = self.open.is_some();
        match command.opcode {
            op::QUERY_FW => engine.outbox(command, &query::firmware())?,
            op::MAP_FA if !self.is_running => {}
            op::RUN_FW if !self.is_running => self.is_running = true,
            op::UNMAP_FA if !is_open => self.is_running = false,
            _ if !self.is_running => return Err(Failure::WrongSystemState),
            op::QUERY_DEV_LIM => engine.outbox(
                command,
                &query::limits(engine.ports.len() as u8, self.has_port_events),
            )?,
            op::QUERY_ADAPTER => engine.outbox(command, &adapter(Model::Mlx4))?,
            op::QUERY_PORT if engine.port(command.modifier as u8).is_some() => {
                engine.outbox(command, &query::port())?
            }
            op::MOD_STAT_CFG if command.variant == READ_GUID => {
                let port = engine.port((command.modifier >> 8) as u8);
                let (guid, mut reply) = (
                    fabric.port(port.ok_or(Failure::BadParameter)?).guid,
                    [0; 32],
                );
                reply.put32(0x14, (guid >> 32) as u32);
                reply.put32(0x1c, guid as u32);
                engine.outbox(command, &reply)?;
            }
            op::MOD_STAT_CFG | op::MAP_ICM_AUX | op::UNMAP_ICM_AUX if !is_open => {}
            op::SET_ICM_SIZE if !is_open => command.output = 1, // Pages for the card's own map
            op::MAP_ICM => {
                let inbox = engine.inbox::<MAILBOX_SIZE>(command)?;
                let entries = inbox.get(..16 * command.modifier as usize);
                self.icm.map(entries.ok_or(Failure::BadParameter)?)?;
            }
            op::UNMAP_ICM => self.icm.unmap(command.input, command.modifier)?,
            op::INIT_HCA if !is_open => self.open = Some(Open::new(&engine.inbox(command)?)?),
            op::CLOSE_HCA => {
                let open = self.open.take().ok_or(Failure::WrongSystemState)?;
                open.close(engine, fabric);
            }
            _ => {
                let open = self.open.as_mut().ok_or(Failure::WrongSystemState)?;
                open.execute(engine, fabric, &self.icm, command)?;
            }
        }
        Ok(())
    }
}

impl Open {
    fn new(inbox: &[u8; 0x200]) -> Result<Self, Failure> {
        let (log_group_size, log_buckets) = (inbox[0xd3], inbox[0xd7]);
        if !(7..=12).contains(&log_group_size) || log_buckets > 16 {
            return Err(Failure::BadParameter);
        }
        let mut groups = Groups::default();
        groups.buckets = 1 << log_buckets;
        Ok(Self {
            parameters: *inbox,
            qp_table: Table::new(inbox.be64(0x30), QP_CONTEXT),
            cq_table: Table::new(inbox.be64(0x50), CONTEXT),
            eq_table: Table::new(inbox.be64(0x80), CONTEXT),
            region_table: Table::new(inbox.be64(0xf0) | u64::from(inbox[0xfb]), CONTEXT),
            pages: inbox.be64(0x100),
            keys: HashMap::new(),
            groups,
            group_size: 1 << log_group_size,
            qps: Qps::default(),
        })
    }

    /// Whatever still exists now has been leaked by a user of the driver.
    fn close(self, engine: &mut Engine, fabric: &mut Fabric) {
        let (qps, cqs) = (engine.resources.qps.len(), engine.resources.cqs.len());
        let regions = self.keys.len();
        if qps + cqs + regions > 0 {
            engine.refuse(format_args!(
                "CLOSE_HCA with {qps} QPs, {cqs} CQs and {regions} regions left"
            ));
        }
        engine.reset(fabric);
    }

    fn pages<'a>(&self, engine: &'a Engine, icm: &'a Icm) -> Pages<'a> {
        Pages {
            memory: &engine.memory,
            icm,
            base: self.pages,
        }
    }

    fn execute(
        &mut self,
        engine: &mut Engine,
        fabric: &mut Fabric,
        icm: &Icm,
        command: &mut Command,
    ) -> Outcome {
        let number = command.modifier & LOW_24;
        match command.opcode {
            // The driver puts the node's description in each answer itself.
            op::NOP | op::SYNC_TPT | op::SET_NODE => {}
            op::QUERY_HCA => engine.outbox(command, &self.parameters)?,
            // The counters of transport errors, which the model does not keep.
            op::DIAG_RPRT => engine.outbox(command, &[0; 0x200])?,
            op::INIT_IB | op::CLOSE_IB | op::SET_IB | op::MAD_IFC => {
                port_command(engine, fabric, command)?
            }
            op::READ_MGM | op::WRITE_MGM | op::MGID_HASH => {
                let in_use = |group: &[u8], slot: (usize, &[u8])| slot.0 < group.be24(4) as usize;
                group_command(engine, command, &mut self.groups, self.group_size, in_use)?
            }
            // The numbers come in pairs, even on a card with one port.
            op::CONF_SPECIAL_QP if number % 8 == 0 => {
                engine.set_special_qps(0, number);
                engine.set_special_qps(1, if number == 0 { 0 } else { number + 2 });
            }
            op::RST2INIT => {
                self.qp_table.check(icm, number)?;
                let queues = Qps::queues(engine, &self.pages(engine, icm), command)?;
                self.qps.create(engine, fabric, command, queues)?;
            }
            op::INIT2RTR..=op::QUERY_QP | op::INIT2INIT | op::SQD2SQD => {
                self.qps.execute(engine, fabric, command)?
            }
            op::SW2HW_MPT => self.add_region(engine, icm, number, &engine.inbox(command)?)?,
            op::HW2SW_MPT => {
                let key = self.keys.remove(&number);
                removed(key.and_then(|key| engine.resources.regions.remove(key)))?
            }
            op::SW2HW_EQ => self.add_eq(engine, icm, number, &engine.inbox(command)?)?,
            op::HW2SW_EQ => removed(engine.resources.eqs.remove(&number))?,
            op::MAP_EQ => {
                engine
                    .resources
                    .eqs
                    .get(&number)
                    .ok_or(Failure::NoSuchResource)?;
                let is_mapping = command.modifier >> 31 == 0;
                engine.map_events(command.input, is_mapping.then_some(number));
            }
            op::SW2HW_CQ => self.add_cq(engine, icm, number, &engine.inbox(command)?)?,
            op::HW2SW_CQ => {
                let mut users = engine.resources.qps.values().map(|qp| qp.attributes);
                if users.any(|qp| qp.send_cq == number || qp.receive_cq == number) {
                    return Err(Failure::ResourceInUse);
                }
                removed(engine.resources.cqs.remove(&number))?
            }
            _ => return Err(Failure::UnknownOpcode),
        }
        Ok(())
    }

    fn add_region(
        &mut self,
        engine: &mut Engine,
        icm: &Icm,
        index: u32,
        entry: &[u8; 64],
    ) -> Outcome {
        self.region_table.check(icm, index)?;
        if self.keys.contains_key(&index) {
            return Err(Failure::ResourceInUse);
        }
        // Requests name a region by its key with the index in the upper three bytes.
        let key = entry.be32(8).rotate_left(8);
        if entry.be32(12) & FAST_REGISTRATION != 0 {
            engine.resources.regions.reserve(key, entry.be24(12));
        } else {
            let (pages, page_size) = (self.pages(engine, icm), 1 << (entry[59] & 0x3f));
            let region = region(entry, page_size, |index| pages.get(entry.be64(44), index));
            engine.resources.regions.add(key, region);
        }
        self.keys.insert(index, key);
        Ok(())
    }

    /// The ring of an EQ or CQ. The driver hands it over zeroed, which reads as full, so the card marks each entry.
    fn ring(&self, engine: &Engine, icm: &Icm, context: &[u8; 64]) -> Result<Ring, Failure> {
        let log_entries = context[12];
        if log_entries > MAX_LOG_RING {
            return Err(Failure::BadParameter);
        }
        let size = (entries::SIZE as u64) << log_entries;
        let buffer = self.pages(engine, icm).queue(context.be64(24), size)?;
        let mut entry = [0; entries::SIZE];
        entry[entries::SIZE - 1] = OWNER_BIT;
        let marked = buffer.write(&engine.memory, 0, &entry.repeat(1 << log_entries));
        marked.ok_or(Failure::BadParameter)?;
        Ok(Ring::new(buffer, log_entries))
    }

    fn add_eq(&self, engine: &mut Engine, icm: &Icm, number: u32, context: &[u8; 64]) -> Outcome {
        self.eq_table.check(icm, number)?;
        let vector = context[23];
        if engine.resources.eqs.contains_key(&number) {
            return Err(Failure::ResourceInUse);
        } else if u32::from(vector) >= DESIGN.pci.vectors {
            return Err(Failure::BadParameter);
        }
        let (ring, is_armed) = (
            self.ring(engine, icm, context)?,
            context[2] & 0xf == EQ_ARMED,
        );
        let eq = EventQueue::new(ring, Interrupt::Vector(vector.into()), is_armed);
        engine.resources.eqs.insert(number, eq);
        Ok(())
    }

    fn add_cq(&self, engine: &mut Engine, icm: &Icm, number: u32, context: &[u8; 64]) -> Outcome {
        self.cq_table.check(icm, number)?;
        let eq = context[23].into();
        if engine.resources.cqs.contains_key(&number) {
            return Err(Failure::ResourceInUse);
        } else if !engine.resources.eqs.contains_key(&eq) {
            return Err(Failure::NoSuchResource);
        }
        let ring = self.ring(engine, icm, context)?;
        let cq = CompletionQueue::new(ring, eq, Some(context.be64(56)));
        engine.resources.cqs.insert(number, cq);
        Ok(())
    }
}
