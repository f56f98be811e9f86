// SPDX-License-Identifier: GPL-2.0

//! The commands that read and change a port: MADs for the firmware, the virtual port's context, and registers.

use super::capabilities::GIDS;
use super::command::{op, require, Command, Failure, Outcome, HEADER};
use super::{bits::Field, Mlx5};
use crate::bytes::Fields;
use crate::fabric::{Fabric, Origin};
use crate::hca::Engine;
use crate::mad::{self, at, class, method, Block, Mad};
use crate::{topology::End, Feature};

/// Registers, under the driver's names.
const PCAP: u16 = 0x5001;
const PMTU: u16 = 0x5003;
const PTYS: u16 = 0x5004;
const PVLC: u16 = 0x500f;
const NODE_DESC: u16 = 0x6001;
const HOST_ENDIANNESS: u16 = 0x7004;

const NODE_DESCRIPTION: u16 = 0x10;
const NODE_INFO: u16 = 0x11;
const PORT_INFO: u16 = 0x15;

const IS_SM: u32 = 1 << 1;
/// The capabilities that say which other managers and agents the host runs: CM, SNMP, device, vendor and boot.
const HOST_SERVICES: u32 = (1 << 16) | (1 << 17) | (1 << 19) | (1 << 20) | (1 << 23);

/// In the virtual port's context: the capability mask, and the bits of it that may change or are to change.
const CAPABILITIES: Field = Field(0x200, 32);
const SELECTED_CAPABILITIES: Field = Field(0x220, 32);

/// The port that a command names. The driver leaves the number out where it means the first.
fn named_port(engine: &Engine, number: u8) -> Result<End, Failure> {
    engine.port(number.max(1)).ok_or(Failure::BadParameter)
}

/// An attribute, as the card's own SMA has it.
fn attribute(fabric: &mut Fabric, port: End, attribute: u16) -> Block {
    let mut smp = mad::new(class::SM, method::GET, attribute, 0);
    fabric.answer(port, Origin::Driver, &mut smp);
    smp.array(at::DATA)
}

/// Fills the register PTYS from PortInfo.
fn link_rate(out: &mut [u8], info: &Block) {
    // The widths are in another order there. Extended speeds follow FDR10.
    let widths = [1, 16, 2, 4, 8];
    let width = widths.iter().position(|&width| width == info[31]);
    let speed = Some(info[62] & 0xf0).filter(|&speed| speed != 0);
    Field(0x140, 16).set(out, 1 << width.unwrap_or(0));
    Field(0x150, 16).set(out, speed.unwrap_or(info[35] >> 4).into());
}

impl Mlx5 {
    pub(super) fn mad_ifc(
        &self,
        engine: &mut Engine,
        fabric: &mut Fabric,
        command: &mut Command,
    ) -> Outcome {
        let mut mad: Mad = command.input.array(HEADER);
        let port = (engine.port(command.input[11])).ok_or(Failure::BadParameter)?;
        require(self.card.has(Feature::Smi) || !class::is_sm(mad[at::CLASS]))?;
        let origin = match command.variant() & 1 {
            0 => Origin::Lid(command.input.be16(8)),
            _ => Origin::Driver,
        };
        if !engine.mad_ifc(fabric, port, origin, &mut mad) {
            return Err(Failure::NotHandled);
        }
        command.output.put(HEADER, &mad);
        Ok(())
    }

    /// The bits of the capability mask that the host may change.
    fn host_capabilities(&self) -> u32 {
        HOST_SERVICES
            | if self.card.has(Feature::Smi) {
                IS_SM
            } else {
                0
            }
    }

    fn set_capabilities(&self, fabric: &mut Fabric, port: End, new: u32, selected: u32) -> Outcome {
        let old = fabric.port(port).capabilities();
        let changed = (old ^ new) & selected;
        require(changed & !self.host_capabilities() == 0)?;
        fabric.set_capabilities(port, old ^ changed);
        Ok(())
    }

    pub(super) fn vport_command(
        &self,
        engine: &Engine,
        fabric: &mut Fabric,
        command: &mut Command,
    ) -> Outcome {
        if !self.card.has(Feature::IbVirt) {
            return Err(Failure::UnknownOpcode);
        }
        let port = named_port(engine, command.input[9] & 0xf)?;
        let (opcode, index) = (command.opcode(), command.input.be16(14));
        let (new, out) = (&command.input[HEADER..], &mut command.output[HEADER..]);
        match opcode {
            op::QUERY_HCA_VPORT_CONTEXT => self.vport_context(fabric, port, out),
            op::MODIFY_HCA_VPORT_CONTEXT => self.set_capabilities(
                fabric,
                port,
                CAPABILITIES.get(new),
                SELECTED_CAPABILITIES.get(new),
            )?,
            op::QUERY_HCA_VPORT_GID => {
                require(index < GIDS)?;
                // The other entries have the prefix and no GUID.
                let gid = fabric.port(port).gid();
                out.put(0, if index == 0 { &gid } else { &gid[..8] });
            }
            _ => {
                require(usize::from(index) < self.card.model.pkeys())?;
                out.put16(2, fabric.pkey(port, index));
            }
        }
        Ok(())
    }

    fn vport_context(&self, fabric: &mut Fabric, port: End, out: &mut [u8]) {
        let [node, info] = [NODE_INFO, PORT_INFO].map(|name| attribute(fabric, port, name));
        // The GUIDs of the system, the port and the node.
        for (to, from) in [(0x28, 4), (0x30, 20), (0x38, 12)] {
            out.put64(to, node.be64(from));
        }
        // Each field beside its place in PortInfo.
        for (to, from) in [
            (Field(0x110, 4), Field(264, 4)), // The physical state
            (Field(0x118, 4), Field(260, 4)), // The port's state
            (Field(0x11c, 4), Field(260, 4)), // The virtual port's state
            (CAPABILITIES, Field(160, 32)),
            (Field(0x240, 32), Field(480, 16)), // CapabilityMask2
            (Field(0x300, 16), Field(128, 16)), // LID
            (Field(0x318, 3), Field(277, 3)),   // LMC
            (Field(0x31b, 5), Field(411, 5)),   // SubnetTimeOut
            (Field(0x320, 16), Field(144, 16)), // The SM's LID
            (Field(0x330, 4), Field(292, 4)),   // The SM's SL
            (Field(0x340, 16), Field(384, 16)), // Q_Key violations
            (Field(0x350, 16), Field(368, 16)), // P_Key violations
        ] {
            to.set(out, from.get(&info));
        }
        Field(0x101, 1).set(out, self.card.has(Feature::Smi).into());
        SELECTED_CAPABILITIES.set(out, self.host_capabilities());
    }

    pub(super) fn access_register(
        &self,
        engine: &Engine,
        fabric: &mut Fabric,
        command: &mut Command,
    ) -> Outcome {
        let (register, writing) = (command.input.be16(10), command.variant() == 0);
        let (new, out) = (&command.input[HEADER..], &mut command.output[HEADER..]);
        let is_of_a_port = matches!(register, PCAP | PMTU | PTYS | PVLC);
        let port = named_port(engine, if is_of_a_port { new[1] } else { 1 })?;
        let info = attribute(fabric, port, PORT_INFO);
        match (register, writing) {
            (HOST_ENDIANNESS, true) => {}
            (PCAP, true) => self.set_capabilities(fabric, port, new.be32(4), u32::MAX)?,
            (NODE_DESC, true) => fabric.describe(port, &new.array(0)),
            (NODE_DESC, false) => out.put(0, &attribute(fabric, port, NODE_DESCRIPTION)),
            (PTYS, false) => link_rate(out, &info),
            (PMTU, false) => {
                // The largest MTU and the one in use, in bytes.
                out.put16(4, 128 << (info[41] & 7));
                out.put16(12, 128 << ((info[36] >> 4) & 7));
            }
            (PVLC, false) => out[7] = info[37] >> 4,
            _ => return Err(Failure::BadParameter),
        }
        Ok(())
    }
}
