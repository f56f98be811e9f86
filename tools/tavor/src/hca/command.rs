// SPDX-License-Identifier: GPL-2.0

//! Firmware commands.

use super::queue::{event, event_about, CompletionQueue, EventQueue};
use super::{qp::State, query, Hca};
use crate::bytes::{Fields, LOW_24};
use crate::fabric::{Fabric, Origin, Violation};
use crate::mad::{at, method, Mad};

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

pub const GO: u32 = 1 << 23;
const BY_EVENT: u32 = 1 << 22;
const MAILBOX_SIZE: usize = 4096;

/// Why a command failed; the value is its status.
#[derive(Clone, Copy)]
pub enum Failure {
    UnknownOpcode = 0x02,
    BadParameter = 0x03,
    NoSuchResource = 0x05,
    WrongQpState = 0x10,
    /// The MAD is not one for the firmware. The driver offers it to the kernel's agents.
    NotHandled = 0x30,
}

type Outcome = Result<(), Failure>;

fn removed<T>(resource: Option<T>) -> Outcome {
    resource.map(drop).ok_or(Failure::NoSuchResource)
}

struct Command {
    opcode: u32,
    variant: u8,
    input: u64,
    modifier: u32,
    /// The address of the output mailbox, or a result that needs none.
    output: u64,
}

impl Hca {
    /// Runs the command in the command register, if its go bit is set.
    pub(super) fn run_command(&mut self, fabric: &mut Fabric) {
        let register = self.context.command;
        let control = register.be32(24);
        if control & GO == 0 {
            return;
        }
        let mut command = Command {
            opcode: control & 0xfff,
            variant: ((control >> 12) & 0xf) as u8,
            input: register.be64(0),
            modifier: register.be32(8),
            output: register.be64(12),
        };
        let status = self
            .execute(fabric, &mut command)
            .err()
            .map_or(0, |failure| failure as u8);
        self.context.command.put64(12, command.output);
        self.context.command.put32(24, u32::from(status) << 24);
        if control & BY_EVENT != 0 {
            let mut entry = event_about(event::COMMAND, register.be16(20).into());
            entry[15] = status;
            entry.put64(16, command.output);
            self.report(&entry);
        }
    }

    fn inbox<const N: usize>(&self, command: &Command) -> Result<[u8; N], Failure> {
        let mut data = [0; N];
        self.memory
            .read(command.input, &mut data)
            .ok_or(Failure::BadParameter)?;
        Ok(data)
    }

    fn outbox(&self, command: &Command, data: &[u8]) -> Outcome {
        self.memory
            .write(command.output, data)
            .ok_or(Failure::BadParameter)
    }

    fn execute(&mut self, fabric: &mut Fabric, command: &mut Command) -> Outcome {
        match command.opcode {
            op::SYS_EN | op::SYS_DIS | op::SYNC_TPT | op::NOP => {}
            op::QUERY_FW => self.outbox(command, &query::firmware())?,
            op::QUERY_DDR => self.outbox(command, &query::ddr())?,
            op::QUERY_DEV_LIM => self.outbox(command, &query::limits())?,
            op::QUERY_ADAPTER => self.outbox(command, &query::adapter())?,
            op::INIT_HCA => self.context.groups.buckets = self.inbox::<0x200>(command)?.be16(0xd6),
            op::CLOSE_HCA => self.reset(fabric),
            op::INIT_IB | op::CLOSE_IB | op::SET_IB | op::MAD_IFC => {
                self.port_command(fabric, command)?
            }
            op::READ_MGM => self.outbox(command, &self.context.groups.get(command.modifier))?,
            op::WRITE_MGM => self
                .context
                .groups
                .set(command.modifier, self.inbox(command)?),
            op::MGID_HASH => {
                command.output = self.context.groups.hash(&self.inbox(command)?).into()
            }
            op::RST2INIT..=op::CONF_SPECIAL_QP | op::INIT2INIT | op::SQD2SQD => {
                self.qp_command(fabric, command)?
            }
            _ => self.resource_command(command)?,
        }
        Ok(())
    }

    fn resource_command(&mut self, command: &Command) -> Outcome {
        let number = command.modifier & LOW_24;
        match command.opcode {
            op::SW2HW_MPT => self.context.regions.add(number, &self.inbox(command)?),
            op::HW2SW_MPT => removed(self.context.regions.remove(number))?,
            op::WRITE_MTT => {
                let inbox = self.inbox::<MAILBOX_SIZE>(command)?;
                let entries = inbox[16..]
                    .get(..8 * number as usize)
                    .ok_or(Failure::BadParameter)?;
                self.context.regions.set_pages(inbox.be64(0), entries);
            }
            op::SW2HW_EQ => drop(
                self.context
                    .eqs
                    .insert(number, EventQueue::new(&self.inbox(command)?)),
            ),
            op::HW2SW_EQ => removed(self.context.eqs.remove(&number))?,
            op::SW2HW_CQ => drop(
                self.context
                    .cqs
                    .insert(number, CompletionQueue::new(&self.inbox(command)?)),
            ),
            op::HW2SW_CQ => removed(self.context.cqs.remove(&number))?,
            op::MAP_EQ => {
                for kind in (0..64).filter(|kind| (command.input >> kind) & 1 != 0) {
                    match command.modifier >> 31 {
                        0 => self.context.event_map.insert(kind, number),
                        _ => self.context.event_map.remove(&kind),
                    };
                }
            }
            _ => return Err(Failure::UnknownOpcode),
        }
        Ok(())
    }

    fn port_command(&mut self, fabric: &mut Fabric, command: &Command) -> Outcome {
        if command.modifier as u8 != self.port.port {
            return Err(Failure::BadParameter);
        }
        match command.opcode {
            op::MAD_IFC => self.mad_ifc(fabric, command)?,
            op::SET_IB => {
                let inbox = self.inbox::<8>(command)?;
                if inbox.be32(0) & 1 != 0 {
                    fabric
                        .port_mut(self.port)
                        .clear_violations(Violation::Queue);
                }
                fabric.set_capabilities(self.port, inbox.be32(4));
            }
            opcode => fabric.set_enabled(self.port, opcode == op::INIT_IB),
        }
        Ok(())
    }

    /// Hands a MAD to the firmware's SMA or PMA.
    fn mad_ifc(&mut self, fabric: &mut Fabric, command: &Command) -> Outcome {
        let mut mad: Mad = self.inbox(command)?;
        self.counts.mad_ifc_calls += 1;
        self.counts.mad_ifc_traps += u64::from(mad[at::METHOD] == method::TRAP);
        self.counts.mad_ifc_represses += u64::from(mad[at::METHOD] == method::TRAP_REPRESS);
        let ignore_m_key = command.variant & 1 != 0;
        let origin = if ignore_m_key {
            Origin::Driver
        } else {
            Origin::Lid((command.modifier >> 16) as u16)
        };
        if !fabric.answer(self.port, origin, &mut mad) {
            return Err(Failure::NotHandled);
        }
        self.outbox(command, &mad)
    }

    fn qp_command(&mut self, fabric: &mut Fabric, command: &Command) -> Outcome {
        use State::*;
        let number = command.modifier & LOW_24;
        let (from, to) = match command.opcode {
            op::CONF_SPECIAL_QP => {
                let special = self.context.special.get_mut(usize::from(command.variant));
                *special.ok_or(Failure::BadParameter)? = (number != 0).then_some(number);
                return Ok(());
            }
            op::QUERY_QP => {
                let qp = self
                    .context
                    .qps
                    .get(&number)
                    .ok_or(Failure::NoSuchResource)?;
                return self.outbox(command, &qp.parameters());
            }
            op::ANY2RST => {
                self.context.qps.remove(&number);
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
        self.modify_qp(number, from, to, &self.inbox(command)?)?;
        if command.opcode == op::RTS2SQD && command.modifier >> 31 != 0 {
            self.report(&event_about(event::SEND_QUEUE_DRAINED, number));
        }
        self.run_sends(fabric, number);
        Ok(())
    }
}
