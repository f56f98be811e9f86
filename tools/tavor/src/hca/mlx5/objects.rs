// SPDX-License-Identifier: GPL-2.0

//! The objects that the firmware numbers, and the commands that make and destroy all of them but QPs.

use super::capabilities::{LOG_EQS, LOG_OBJECTS, LOG_RING_SIZE};
use super::command::{op, require, Command, Failure, Outcome, HEADER, NUMBER};
use super::{bits::Field, entries, Mlx5, ADAPTER_PAGE, BAR_SIZE, FIRST_UAR, VECTORS};
use crate::bytes::Fields;
use crate::hca::memory::{Buffer, Region, Rights};
use crate::hca::queue::{CompletionQueue, EventQueue, Ring};
use crate::hca::{pci::Interrupt, Engine};
use std::{collections::HashMap, ops::Range};

/// Where the command that makes a queue lists its pages.
const PAGES: usize = 0x110;
const EVENT_MASK: usize = 0x58;

/// Fields that the contexts of EQs and CQs share.
const PAGE_OFFSET: Field = Field(0x54, 6);
const LOG_ENTRIES: Field = Field(0x63, 5);
const UAR: Field = Field(0x68, 24);
/// An EQ's vector, or a CQ's EQ.
const TARGET: Field = Field(0xb4, 12);
const LOG_PAGE_SIZE: Field = Field(0xc3, 5);

const CQ_ENTRY_SIZE: Field = Field(0x08, 3);
const CQ_RECORD: usize = 0x38;

/// Fields of a memory key's context, which a request for fast registration has too.
pub mod key {
    use super::Field;
    pub const FREE: Field = Field(0x01, 1);
    pub const MODE_HIGH: Field = Field(0x03, 3);
    pub const MODE: Field = Field(0x16, 2);
    pub const LAST_BYTE: Field = Field(0x38, 8);
    pub const ENDLESS: Field = Field(0x60, 1);
    pub const PD: Field = Field(0x68, 24);
    pub const LOG_PAGE_SIZE: Field = Field(0x1da, 6);
    pub const START: usize = 16;
    pub const LENGTH: usize = 24;
    /// Modes.
    pub const PHYSICAL: u32 = 0;
    pub const PAGED: u32 = 1;
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Uar,
    Pd,
    Key,
    Eq,
    Cq,
    Qp,
    /// The driver makes these two as placeholders for its QPs, and never uses them.
    XrcDomain,
    /// Both kinds, which the driver keeps in one table.
    Srq,
}

type Name = (Kind, u32);

struct Object {
    /// The objects that must outlive this one.
    needs: Vec<Name>,
    users: usize,
}

#[derive(Default)]
pub struct Objects {
    live: HashMap<Name, Object>,
    /// Numbers are handed out in turn, so that a stale one is found out.
    last: HashMap<Kind, u32>,
}

impl Objects {
    pub fn check(&self, kind: Kind, number: u32) -> Outcome {
        (self.live.contains_key(&(kind, number)).then_some(())).ok_or(Failure::NoSuchResource)
    }

    fn add(&mut self, kind: Kind, numbers: Range<u32>, needs: &[Name]) -> Result<u32, Failure> {
        needs
            .iter()
            .try_for_each(|&(kind, number)| self.check(kind, number))?;
        let next = self.last.get(&kind).map_or(numbers.start, |last| last + 1);
        let number = ((next..numbers.end).chain(numbers))
            .find(|&number| self.check(kind, number).is_err())
            .ok_or(Failure::LimitExceeded)?;
        for need in needs {
            self.live
                .entry(*need)
                .and_modify(|object| object.users += 1);
        }
        self.last.insert(kind, number);
        self.live.insert(
            (kind, number),
            Object {
                needs: needs.to_vec(),
                users: 0,
            },
        );
        Ok(number)
    }

    pub fn remove(&mut self, kind: Kind, number: u32) -> Outcome {
        self.check(kind, number)?;
        if self.live[&(kind, number)].users > 0 {
            return Err(Failure::ResourceInUse);
        }
        for need in self
            .live
            .remove(&(kind, number))
            .into_iter()
            .flat_map(|object| object.needs)
        {
            self.live.entry(need).and_modify(|object| object.users -= 1);
        }
        Ok(())
    }
}

/// The memory of a queue of `size` bytes, from the pages that its command lists. The offset is in 64ths of a page.
pub fn queue_buffer(
    command: &Command,
    log_page_size: u32,
    offset: u32,
    size: u64,
) -> Result<Buffer, Failure> {
    let page_size = ADAPTER_PAGE << log_page_size;
    let offset = page_size / 64 * u64::from(offset);
    let count = (offset + size).div_ceil(page_size) as usize;
    let list = command.input[PAGES..].chunks_exact(8).take(count);
    let pages: Vec<_> = list
        .map(|page| page.be64(0))
        .filter(|&page| page != 0)
        .collect();
    require(pages.len() == count)?;
    Ok(Buffer::paged(page_size, pages, offset))
}

/// The ring of a new EQ or CQ, with so many unused bytes before each entry.
fn ring(command: &Command, padding: usize) -> Result<Ring, Failure> {
    let context = &command.input[HEADER..];
    let log_entries = LOG_ENTRIES.get(context);
    require(log_entries <= LOG_RING_SIZE)?;
    let size = ((padding + entries::SIZE) as u64) << log_entries;
    let buffer = queue_buffer(
        command,
        LOG_PAGE_SIZE.get(context),
        PAGE_OFFSET.get(context),
        size,
    )?;
    Ok(Ring::new(buffer, log_entries as u8).padded(padding))
}

/// The region that a key's context describes, over `buffer`.
pub fn region(context: &[u8], buffer: Buffer) -> Region {
    let flag = |offset| Field(offset, 1).get(context) != 0;
    Region {
        pd: key::PD.get(context),
        rights: Rights {
            local_write: flag(0x14),
            remote_read: flag(0x13),
            remote_write: flag(0x12),
        },
        start: context.be64(key::START),
        length: match key::ENDLESS.get(context) {
            0 => context.be64(key::LENGTH),
            _ => u64::MAX,
        },
        buffer,
    }
}

impl Mlx5 {
    /// Gives a new object its number, and puts that in the command's answer.
    pub(super) fn create(
        &mut self,
        command: &mut Command,
        kind: Kind,
        needs: &[Name],
    ) -> Result<u32, Failure> {
        let numbers = match kind {
            Kind::Uar => FIRST_UAR..(BAR_SIZE / self.uar_size()) as u32,
            Kind::Eq => 1..1 << LOG_EQS,
            // The low numbers have other meanings: QP0 and QP1, and the key that ends a scatter list.
            _ => 0x40..1 << LOG_OBJECTS,
        };
        let number = self.objects.add(kind, numbers, needs)?;
        command.output.put32(NUMBER, number);
        Ok(number)
    }

    pub(super) fn object_command(&mut self, engine: &mut Engine, command: &mut Command) -> Outcome {
        let (number, resources) = (command.number(), &mut engine.resources);
        match command.opcode() {
            op::ALLOC_UAR => _ = self.create(command, Kind::Uar, &[])?,
            op::ALLOC_PD => _ = self.create(command, Kind::Pd, &[])?,
            op::ALLOC_XRCD => _ = self.create(command, Kind::XrcDomain, &[])?,
            op::CREATE_RMP | op::CREATE_XRC_SRQ => _ = self.create(command, Kind::Srq, &[])?,
            op::CREATE_MKEY => self.create_key(engine, command)?,
            op::CREATE_EQ => self.create_eq(engine, command)?,
            op::CREATE_CQ => self.create_cq(engine, command)?,
            op::DEALLOC_UAR => self.objects.remove(Kind::Uar, number)?,
            op::DEALLOC_PD => self.objects.remove(Kind::Pd, number)?,
            op::DEALLOC_XRCD => self.objects.remove(Kind::XrcDomain, number)?,
            op::DESTROY_RMP | op::DESTROY_XRC_SRQ => self.objects.remove(Kind::Srq, number)?,
            op::DESTROY_MKEY => {
                self.objects.remove(Kind::Key, number)?;
                self.keys
                    .remove(&number)
                    .and_then(|key| resources.regions.remove(key));
            }
            op::DESTROY_EQ => {
                self.objects.remove(Kind::Eq, number)?;
                resources.eqs.remove(&number);
                resources.event_map.retain(|_, eq| *eq != number);
            }
            op::DESTROY_CQ => {
                self.objects.remove(Kind::Cq, number)?;
                resources.cqs.remove(&number);
            }
            opcode @ (op::ATTACH_TO_MCG | op::DETACH_FROM_MCG) => {
                self.objects.check(Kind::Qp, number)?;
                let members = resources
                    .groups
                    .entry(command.input.array(HEADER))
                    .or_default();
                let attached = members.contains(&number);
                members.retain(|&member| member != number);
                match opcode {
                    op::ATTACH_TO_MCG => members.push(number),
                    _ => require(attached)?,
                }
            }
            _ => return Err(Failure::UnknownOpcode),
        }
        Ok(())
    }

    /// Makes a key for physical addresses, or a free one for fast registration.
    fn create_key(&mut self, engine: &mut Engine, command: &mut Command) -> Outcome {
        let context: [u8; 64] = command.input.array(HEADER);
        let (free, pd) = (key::FREE.get(&context) != 0, key::PD.get(&context));
        let mode = (key::MODE_HIGH.get(&context) << 2) | key::MODE.get(&context);
        require(mode == if free { key::PAGED } else { key::PHYSICAL })?;
        let index = self.create(command, Kind::Key, &[(Kind::Pd, pd)])?;
        let (whole, regions) = (
            (index << 8) | key::LAST_BYTE.get(&context),
            &mut engine.resources.regions,
        );
        self.keys.insert(index, whole);
        match free {
            true => regions.reserve(whole, pd),
            false => regions.add(
                whole,
                region(&context, Buffer::physical(context.be64(key::START))),
            ),
        }
        Ok(())
    }

    fn create_eq(&mut self, engine: &mut Engine, command: &mut Command) -> Outcome {
        let context = &command.input[HEADER..];
        let (ring, vector, uar) = (ring(command, 0)?, TARGET.get(context), UAR.get(context));
        require(vector < VECTORS)?;
        let number = self.create(command, Kind::Eq, &[(Kind::Uar, uar)])?;
        let eq = EventQueue::new(ring, Interrupt::Vector(vector as usize), false);
        engine.resources.eqs.insert(number, eq);
        engine.map_events(command.input.be64(EVENT_MASK), Some(number));
        Ok(())
    }

    fn create_cq(&mut self, engine: &mut Engine, command: &mut Command) -> Outcome {
        let context = &command.input[HEADER..];
        // A host with cache lines of 128 bytes asks for entries of that size, of which it reads the second half.
        let wide = CQ_ENTRY_SIZE.get(context) as usize;
        require(wide <= 1)?;
        let (eq, uar) = (TARGET.get(context), UAR.get(context));
        let cq = CompletionQueue::new(
            ring(command, wide * entries::SIZE)?,
            eq,
            Some(context.be64(CQ_RECORD)),
        );
        let number = self.create(command, Kind::Cq, &[(Kind::Eq, eq), (Kind::Uar, uar)])?;
        engine.resources.cqs.insert(number, cq);
        Ok(())
    }
}
