// SPDX-License-Identifier: GPL-2.0

//! The command queue, and the commands that start and stop the card.

use super::{capabilities::LOG_UAR_SIZE, entries, Mlx5, Stage};
use crate::bytes::Fields;
use crate::fabric::Fabric;
use crate::hca::{Engine, GuestMemory};
use std::sync::atomic::{fence, Ordering};

/// Opcodes, under the driver's names.
pub mod op {
    pub const QUERY_HCA_CAP: u16 = 0x100;
    pub const QUERY_ADAPTER: u16 = 0x101;
    pub const INIT_HCA: u16 = 0x102;
    pub const TEARDOWN_HCA: u16 = 0x103;
    pub const ENABLE_HCA: u16 = 0x104;
    pub const DISABLE_HCA: u16 = 0x105;
    pub const QUERY_PAGES: u16 = 0x107;
    pub const SET_HCA_CAP: u16 = 0x109;
    pub const QUERY_ISSI: u16 = 0x10a;
    pub const SET_ISSI: u16 = 0x10b;
    pub const CREATE_MKEY: u16 = 0x200;
    pub const DESTROY_MKEY: u16 = 0x202;
    pub const CREATE_EQ: u16 = 0x301;
    pub const DESTROY_EQ: u16 = 0x302;
    pub const CREATE_CQ: u16 = 0x400;
    pub const DESTROY_CQ: u16 = 0x401;
    pub const CREATE_QP: u16 = 0x500;
    pub const DESTROY_QP: u16 = 0x501;
    pub const RST2INIT_QP: u16 = 0x502;
    pub const INIT2RTR_QP: u16 = 0x503;
    pub const RTR2RTS_QP: u16 = 0x504;
    pub const RTS2RTS_QP: u16 = 0x505;
    pub const SQERR2RTS_QP: u16 = 0x506;
    pub const TO_ERR_QP: u16 = 0x507;
    pub const TO_RST_QP: u16 = 0x50a;
    pub const QUERY_QP: u16 = 0x50b;
    pub const MAD_IFC: u16 = 0x50d;
    pub const INIT2INIT_QP: u16 = 0x50e;
    pub const CREATE_XRC_SRQ: u16 = 0x705;
    pub const DESTROY_XRC_SRQ: u16 = 0x706;
    pub const QUERY_HCA_VPORT_CONTEXT: u16 = 0x762;
    pub const MODIFY_HCA_VPORT_CONTEXT: u16 = 0x763;
    pub const QUERY_HCA_VPORT_GID: u16 = 0x764;
    pub const QUERY_HCA_VPORT_PKEY: u16 = 0x765;
    pub const ALLOC_PD: u16 = 0x800;
    pub const DEALLOC_PD: u16 = 0x801;
    pub const ALLOC_UAR: u16 = 0x802;
    pub const DEALLOC_UAR: u16 = 0x803;
    pub const ACCESS_REG: u16 = 0x805;
    pub const ATTACH_TO_MCG: u16 = 0x806;
    pub const DETACH_FROM_MCG: u16 = 0x807;
    pub const ALLOC_XRCD: u16 = 0x80e;
    pub const DEALLOC_XRCD: u16 = 0x80f;
    pub const CREATE_RMP: u16 = 0x90c;
    pub const DESTROY_RMP: u16 = 0x90e;
}

/// The logarithms of the queue's 32 slots and of their 64 bytes.
pub const QUEUE_SHAPE: u32 = 0x56;
const SLOT_SIZE: usize = 64;
/// A slot holds this much of the input and of the output. The rest is in chains of blocks.
pub const HEADER: usize = 16;
const BLOCK: usize = 512;
const NEXT_BLOCK: u64 = 0x230;
/// Inputs and outputs are padded to this, which holds every fixed field.
const MIN_MESSAGE: usize = 0x210;
/// Enough for the page list of the largest queue.
const MAX_MESSAGE: usize = 2 << 20;

/// Where most commands and their answers have the number of an object.
pub const NUMBER: usize = 8;

/// Why a command failed; the value is its status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    UnknownOpcode = 0x02,
    BadParameter = 0x03,
    WrongCardState = 0x04,
    NoSuchResource = 0x05,
    ResourceInUse = 0x06,
    LimitExceeded = 0x08,
    WrongQpState = 0x10,
    /// The agents have discarded the MAD, as they do one with a wrong M_Key.
    NotHandled = 0x30,
}

pub type Outcome = Result<(), Failure>;

/// Fails with `BadParameter` unless `condition` holds.
pub fn require(condition: bool) -> Outcome {
    condition.then_some(()).ok_or(Failure::BadParameter)
}

pub struct Command {
    pub input: Vec<u8>,
    pub output: Vec<u8>,
}

impl Command {
    pub fn opcode(&self) -> u16 {
        self.input.be16(0)
    }

    pub fn variant(&self) -> u16 {
        self.input.be16(6)
    }

    pub fn number(&self) -> u32 {
        self.input.be24(NUMBER)
    }
}

/// The addresses of the blocks of a message of `length` bytes.
fn chain(memory: &GuestMemory, mut address: u64, length: usize) -> Option<Vec<u64>> {
    if !(8..=MAX_MESSAGE).contains(&length) {
        return None;
    }
    let next = |_| {
        let next = memory.load::<8>(address.checked_add(NEXT_BLOCK)?)?.be64(0);
        Some(std::mem::replace(&mut address, next))
    };
    (0..length.saturating_sub(HEADER).div_ceil(BLOCK))
        .map(next)
        .collect()
}

impl Mlx5 {
    /// Runs the command in a slot. `None` means that the slot is not the card's, or leads outside memory.
    pub(super) fn run_command(
        &mut self,
        engine: &mut Engine,
        fabric: &mut Fabric,
        slot: u32,
    ) -> Option<()> {
        let address = self.queue + u64::from(slot) * SLOT_SIZE as u64;
        let entry = (engine.memory.load::<SLOT_SIZE>(address))
            .filter(|entry| entry[SLOT_SIZE - 1] & 1 != 0)?;
        let (in_length, out_length) = (entry.be32(4) as usize, entry.be32(56) as usize);
        let mut input = entry[16..16 + HEADER].to_vec();
        for block in chain(&engine.memory, entry.be64(8), in_length)? {
            input.extend(engine.memory.load::<BLOCK>(block)?);
        }
        input.truncate(in_length);
        input.resize(in_length.max(MIN_MESSAGE), 0);
        let out_blocks = chain(&engine.memory, entry.be64(48), out_length)?;
        let output = vec![0; out_length.max(MIN_MESSAGE)];

        // The driver polls for the commands that make and destroy the EQ for commands.
        let has_eq = |engine: &Engine| engine.resources.event_map.contains_key(&entries::COMMAND);
        let (mut command, had_eq) = (Command { input, output }, has_eq(engine));
        if let Err(failure) = self.execute(engine, fabric, &mut command) {
            command.output[0] = failure as u8;
            if failure != Failure::NotHandled {
                engine.refuse(format_args!(
                    "command {:#x} with modifier {:#x} on {:#x}: {failure:?}",
                    command.opcode(),
                    command.variant(),
                    command.number()
                ));
            }
        }
        let (header, rest) = command.output.split_at(HEADER);
        for (block, data) in out_blocks.into_iter().zip(rest.chunks(BLOCK)) {
            engine.memory.write(block, data)?;
        }
        engine.memory.write(address + 32, header)?;
        fence(Ordering::Release);
        engine.memory.write(address + SLOT_SIZE as u64 - 1, &[0])?;
        if had_eq && has_eq(engine) {
            engine.report_command(entries::command_done(slot));
        }
        Some(())
    }

    fn execute(
        &mut self,
        engine: &mut Engine,
        fabric: &mut Fabric,
        command: &mut Command,
    ) -> Outcome {
        use Stage::*;
        match (command.opcode(), self.stage) {
            // Nothing else resets the card, so a driver may find it as another has left it.
            (op::ENABLE_HCA, _) | (op::TEARDOWN_HCA, Running) => {
                *self = Self {
                    stage: Enabled,
                    health: self.health,
                    ..Self::new(self.card, self.queue)
                };
                engine.reset(fabric);
            }
            (op::DISABLE_HCA, Enabled) => self.stage = Disabled,
            (_, Disabled) => return Err(Failure::WrongCardState),
            (op::QUERY_ISSI, _) => command.output.put32(0x6c, 1 << 1),
            (op::SET_ISSI, Enabled) => require(command.number() == 1)?,
            // The firmware wants none of the host's pages.
            (op::QUERY_PAGES, _) => {}
            (op::QUERY_HCA_CAP, _) => {
                let ports = engine.ports.len() as u32;
                self.capabilities(ports, command.variant() >> 1, &mut command.output[HEADER..])?
            }
            (op::SET_HCA_CAP, Enabled) => {
                let log_uar_size = LOG_UAR_SIZE.get(&command.input[HEADER..]);
                require(command.variant() == 0 && log_uar_size <= 6)?;
                self.log_uar_size = log_uar_size as u8;
            }
            (op::ACCESS_REG, _) => self.access_register(engine, fabric, command)?,
            (op::INIT_HCA, Enabled) => {
                self.stage = Running;
                (engine.ports.iter()).for_each(|&port| fabric.set_enabled(port, true));
            }
            (_, Enabled) | (op::DISABLE_HCA | op::SET_ISSI | op::SET_HCA_CAP | op::INIT_HCA, _) => {
                return Err(Failure::WrongCardState)
            }
            (op::QUERY_ADAPTER, _) => {
                command
                    .output
                    .put32(HEADER + 0x18, crate::topology::MELLANOX);
                command.output.put(HEADER + 0xf0, b"EMULATED");
            }
            (op::MAD_IFC, _) => self.mad_ifc(engine, fabric, command)?,
            (op::QUERY_HCA_VPORT_CONTEXT..=op::QUERY_HCA_VPORT_PKEY, _) => {
                self.vport_command(engine, fabric, command)?
            }
            (op::CREATE_QP..=op::INIT2INIT_QP, _) => self.qp_command(engine, fabric, command)?,
            _ => self.object_command(engine, command)?,
        }
        Ok(())
    }
}
