// SPDX-License-Identifier: GPL-2.0

//! The command register and mailboxes of the Tavor and the ConnectX-3.

use super::Engine;
use crate::bytes::Fields;
use crate::fabric::{Fabric, Origin};
use crate::mad::Mad;

/// The register's place in BAR 0.
pub const COMMAND: u64 = 0x8_0680;
const SIZE: usize = 28;

pub const GO: u32 = 1 << 23;
const BY_EVENT: u32 = 1 << 22;
/// A ConnectX-3's driver flips this bit with each command, and reads it back.
const TOGGLE: u32 = 1 << 21;
const COMMAND_EVENT: u8 = 0x0a;

/// Why a command failed; the value is its status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    UnknownOpcode = 0x02,
    BadParameter = 0x03,
    NoSuchResource = 0x05,
    WrongQpState = 0x10,
    /// The MAD is not one for the firmware. The driver offers it to the kernel's agents.
    NotHandled = 0x30,
}

pub type Outcome = Result<(), Failure>;

/// Fails unless there was something to remove.
pub fn removed<T>(resource: Option<T>) -> Outcome {
    resource.map(drop).ok_or(Failure::NoSuchResource)
}

pub struct Command {
    pub opcode: u32,
    pub variant: u8,
    pub input: u64,
    pub modifier: u32,
    /// The address of the output mailbox, or a result that needs none.
    pub output: u64,
    token: u16,
    control: u32,
}

#[derive(Default)]
pub struct CommandRegister([u8; SIZE]);

impl CommandRegister {
    fn offset(address: u64) -> Option<usize> {
        let offset = usize::try_from(address.checked_sub(COMMAND)?).ok()?;
        (offset <= SIZE - 4).then_some(offset)
    }

    /// The word at `address`, if that is in the register.
    pub fn read(&self, address: u64) -> Option<u32> {
        Some(self.0.be32(Self::offset(address)?))
    }

    /// Stores a word, if `address` is in the register, and returns the command that it starts.
    pub fn write(&mut self, address: u64, value: u32) -> Option<Command> {
        self.0.put32(Self::offset(address)?, value);
        let control = self.0.be32(24);
        (control & GO != 0).then(|| Command {
            opcode: control & 0xfff,
            variant: ((control >> 12) & 0xf) as u8,
            input: self.0.be64(0),
            modifier: self.0.be32(8),
            output: self.0.be64(12),
            token: self.0.be16(20),
            control,
        })
    }

    /// Gives the driver a command's outcome, and logs a failure.
    pub fn finish(&mut self, engine: &mut Engine, command: &Command, outcome: Outcome) {
        let failure = outcome.err();
        if let Some(failure) = failure.filter(|&failure| failure != Failure::NotHandled) {
            engine.refuse(format_args!(
                "command {:#x} with modifier {:#x}: {failure:?}",
                command.opcode, command.modifier
            ));
        }
        let status = failure.map_or(0, |failure| failure as u8);
        self.0.put64(12, command.output);
        (self.0).put32(24, (u32::from(status) << 24) | command.control & TOGGLE);
        if command.control & BY_EVENT != 0 {
            let mut entry = vec![0; 32];
            entry[1] = COMMAND_EVENT;
            entry.put16(6, command.token);
            entry[15] = status;
            entry.put64(16, command.output);
            engine.report_command(entry);
        }
    }
}

impl Engine {
    pub(super) fn inbox<const N: usize>(&self, command: &Command) -> Result<[u8; N], Failure> {
        self.memory.load(command.input).ok_or(Failure::BadParameter)
    }

    pub(super) fn outbox(&self, command: &Command, data: &[u8]) -> Outcome {
        self.memory
            .write(command.output, data)
            .ok_or(Failure::BadParameter)
    }

    /// Runs a `MAD_IFC` command.
    pub(super) fn mailbox_mad_ifc(&mut self, fabric: &mut Fabric, command: &Command) -> Outcome {
        let mut mad: Mad = self.inbox(command)?;
        let ignore_m_key = command.variant & 1 != 0;
        let origin = if ignore_m_key {
            Origin::Driver
        } else {
            Origin::Lid((command.modifier >> 16) as u16)
        };
        if !self.mad_ifc(fabric, origin, &mut mad) {
            return Err(Failure::NotHandled);
        }
        self.outbox(command, &mad)
    }
}
