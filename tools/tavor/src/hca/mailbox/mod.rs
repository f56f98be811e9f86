// SPDX-License-Identifier: GPL-2.0

//! What the ConnectX-3 has inherited from the Tavor: the command register, its mailboxes, and many commands.

pub mod events;
pub mod op;
pub mod qp;
pub mod work;

use super::memory::{Buffer, Region, Rights};
use super::{multicast::Groups, Engine};
use crate::bytes::Fields;
use crate::fabric::{Fabric, Origin, Violation};
use crate::{mad::Mad, topology::End, Model};

/// The register's place in BAR 0.
pub const COMMAND: u64 = 0x8_0680;
const SIZE: usize = 28;
pub const MAILBOX_SIZE: usize = 4096;

/// In an entry of a list of pages.
pub const PAGE_PRESENT: u64 = 1;
/// In a region's flags: its addresses need no translation.
const PHYSICAL: u32 = 1 << 9;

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
    WrongSystemState = 0x04,
    NoSuchResource = 0x05,
    ResourceInUse = 0x09,
    /// The driver has given the card no memory for a context or a list of pages.
    NotMapped = 0x0c,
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
    fn mailbox_mad_ifc(&mut self, fabric: &mut Fabric, port: End, command: &Command) -> Outcome {
        let mut mad: Mad = self.inbox(command)?;
        let ignore_m_key = command.variant & 1 != 0;
        let origin = if ignore_m_key {
            Origin::Driver
        } else {
            Origin::Lid((command.modifier >> 16) as u16)
        };
        if !self.mad_ifc(fabric, port, origin, &mut mad) {
            return Err(Failure::NotHandled);
        }
        self.outbox(command, &mad)
    }
}

/// Runs a command that names a port.
pub fn port_command(engine: &mut Engine, fabric: &mut Fabric, command: &Command) -> Outcome {
    let port = (engine.port(command.modifier as u8)).ok_or(Failure::BadParameter)?;
    match command.opcode {
        op::MAD_IFC => engine.mailbox_mad_ifc(fabric, port, command)?,
        op::SET_IB => {
            let inbox = engine.inbox::<8>(command)?;
            if inbox.be32(0) & 1 != 0 {
                fabric.port_mut(port).clear_violations(Violation::Queue);
            }
            fabric.set_capabilities(port, inbox.be32(4));
        }
        opcode => fabric.set_enabled(port, opcode == op::INIT_IB),
    }
    Ok(())
}

/// Runs a command on the multicast table, whose entries have `size` bytes. For `in_use`, see [`Groups::members`].
pub fn group_command(
    engine: &mut Engine,
    command: &mut Command,
    groups: &mut Groups,
    size: usize,
    in_use: impl Fn(&[u8], (usize, &[u8])) -> bool,
) -> Outcome {
    match command.opcode {
        op::READ_MGM => engine.outbox(command, &groups.get(command.modifier, size))?,
        op::WRITE_MGM => {
            let group = Buffer::physical(command.input).read(&engine.memory, 0, size);
            groups.set(command.modifier, &group.ok_or(Failure::BadParameter)?);
            engine.resources.groups = groups.members(in_use);
        }
        _ => command.output = groups.hash(&engine.inbox(command)?).into(),
    }
    Ok(())
}

/// The answer to `QUERY_ADAPTER`.
pub fn adapter(model: Model) -> [u8; 256] {
    let mut reply = [0; 256];
    reply.put32(0x00, 0x15b3);
    reply.put32(0x04, model.device().into());
    reply.put32(0x08, 0xa1);
    // The driver finds the board ID here, and swaps the bytes of each word.
    for (at, word) in (0xf0..).step_by(4).zip(b"EMULATED".chunks(4)) {
        reply.put32(at, word.be32(0).swap_bytes());
    }
    reply
}

/// The memory of `length` bytes from the address `start`, as far as `page` finds a page for each index.
pub fn paged(start: u64, length: u64, page_size: u64, page: impl Fn(u64) -> Option<u64>) -> Buffer {
    let count = length.saturating_add(start % page_size).div_ceil(page_size);
    Buffer::paged(
        page_size,
        (0..count).map_while(page).collect(),
        start % page_size,
    )
}

/// The region that an entry of the protection table (MPT) describes.
pub fn region(entry: &[u8; 64], page_size: u64, page: impl Fn(u64) -> Option<u64>) -> Region {
    let (flags, start, length) = (entry.be32(0), entry.be64(16), entry.be64(24));
    Region {
        pd: entry.be24(12),
        rights: Rights {
            local_write: flags & (1 << 11) != 0,
            remote_read: flags & (1 << 12) != 0,
            remote_write: flags & (1 << 13) != 0,
        },
        start,
        length,
        buffer: match flags & PHYSICAL {
            0 => paged(start, length, page_size, page),
            _ => Buffer::physical(start),
        },
    }
}
