// SPDX-License-Identifier: GPL-2.0

//! The subnet management agent (IBA 14.2.5).

use super::node::{Node, Table, MULTICAST_LIDS};
use super::{port::Access, port::Port, Fabric, PortChange};
use crate::bytes::Fields;
use crate::mad::{at, method, Block, Mad, Refusal, FIRST_MULTICAST_LID};
use crate::topology::{End, MELLANOX};

pub const NODE_DESCRIPTION: u16 = 0x10;
pub const NODE_INFO: u16 = 0x11;
pub const SWITCH_INFO: u16 = 0x12;
pub const GUID_INFO: u16 = 0x14;
pub const PORT_INFO: u16 = 0x15;
pub const PKEY_TABLE: u16 = 0x16;
pub const SL_TO_VL_TABLE: u16 = 0x17;
pub const VL_ARBITRATION_TABLE: u16 = 0x18;
pub const LINEAR_TABLE: u16 = 0x19;
pub const MULTICAST_TABLE: u16 = 0x1b;
pub const PORT_INFO_EXTENDED: u16 = 0x33;
pub const MELLANOX_PORT_INFO: u16 = 0xff90;

impl Fabric {
    /// Carries out a Get or Set that came in by `here`, and leaves the attribute's value in `smp`.
    pub(super) fn sma(&mut self, here: End, access: Access, smp: &mut Mad) -> Result<(), Refusal> {
        let (attribute, modifier) = (smp.be16(at::ATTRIBUTE), smp.be32(at::MODIFIER));
        let new: Option<Block> = (smp[at::METHOD] == method::SET).then(|| smp.array(at::DATA));
        let (node_guid, guid) = self.shown_guids(here);
        let node = &mut self.nodes[here.node];
        let value = match attribute {
            NODE_DESCRIPTION if new.is_none() => node.description(),
            NODE_INFO if new.is_none() => node.info(node_guid, guid, here.port),
            SWITCH_INFO if node.spec.is_switch() => {
                new.inspect(|new| node.set_switch_info(new));
                node.switch_info
            }
            // The table holds one GUID, which is read-only.
            GUID_INFO if modifier == 0 => {
                std::array::from_fn(|at| *guid.to_be_bytes().get(at).unwrap_or(&0))
            }
            GUID_INFO => return Err(Refusal::BadValue),
            PORT_INFO => {
                let port = node.select(here.port, modifier & 0xff)?;
                let mut info = self.port_info(End { port, ..here }, here.port, new)?;
                if access == Access::KeyHidden {
                    info.put64(0, 0);
                }
                info
            }
            PORT_INFO_EXTENDED => {
                let port = &node.ports[usize::from(node.select(here.port, modifier & 0xff)?)];
                port.extended_info().ok_or(Refusal::Unsupported)?
            }
            _ => {
                let table = node.locate(attribute, modifier, here.port)?;
                let old = node.table(table);
                new.inspect(|&new| node.set_table(table, new));
                let value = node.table(table);
                if attribute == PKEY_TABLE && value != old {
                    self.tell_host(here, PortChange::PKeys);
                }
                value
            }
        };
        smp.put(at::DATA, &value);
        Ok(())
    }

    /// Changes a node's description, as its host may.
    pub fn describe(&mut self, end: End, description: &Block) {
        let text = description
            .split(|&byte| byte == 0)
            .next()
            .unwrap_or_default();
        self.nodes[end.node].spec.description = String::from_utf8_lossy(text).into();
    }

    fn port_info(&mut self, end: End, in_port: u8, new: Option<Block>) -> Result<Block, Refusal> {
        if let Some(new) = new {
            let watched = |port: &Port| {
                (
                    (port.lid(), port.lmc()),
                    (port.sm_lid(), port.sm_sl()),
                    port.gid(),
                )
            };
            let old = watched(self.port(end));
            let state = self.port_mut(end).set_info(&new)?;
            let now = watched(self.port(end));
            for (change, happened) in [
                (PortChange::Lid, old.0 != now.0),
                (PortChange::Master, old.1 != now.1),
                (PortChange::GidPrefix, old.2 != now.2),
                (PortChange::Reregister, Port::asks_to_reregister(&new)),
            ] {
                if happened {
                    self.tell_host(end, change);
                }
            }
            if let Some(state) = state {
                self.request_state(end, state);
            }
        }
        Ok(self.port(end).info(in_port))
    }
}

impl Node {
    pub(super) fn description(&self) -> Block {
        let text = self.spec.description.as_bytes();
        std::array::from_fn(|at| *text.get(at).unwrap_or(&0))
    }

    fn info(&self, node_guid: u64, port_guid: u64, in_port: u8) -> Block {
        let (spec, mut info) = (&self.spec, [0; 64]);
        info.put(0, &[1, 1, spec.kind as u8, spec.ports()]);
        info.put64(4, spec.system_guid);
        info.put64(12, node_guid);
        info.put64(20, port_guid);
        info.put16(28, self.pkey_capacity() as u16);
        info.put16(30, spec.device);
        info.put32(32, 0xa1); // Revision
        info.put32(36, spec.vendor);
        info[36] = in_port;
        info
    }

    /// The port that a request names. On an end node, 0 is the one by which it came in.
    pub(super) fn select(&self, in_port: u8, number: u32) -> Result<u8, Refusal> {
        match u8::try_from(number) {
            Ok(0) if !self.spec.is_switch() => Ok(in_port),
            Ok(port) if port <= self.spec.ports() => Ok(port),
            _ => Err(Refusal::BadValue),
        }
    }

    /// The block that an attribute and its modifier name.
    fn locate(&self, attribute: u16, modifier: u32, in_port: u8) -> Result<Table, Refusal> {
        let (switch, high, low) = (self.spec.is_switch(), modifier >> 16, modifier as u16);
        // An end node's tables are those of the port by which the request came in.
        let port = |number| self.select(in_port, if switch { number } else { 0 });
        let (table, valid) = match attribute {
            PKEY_TABLE => (
                Table::PKeys {
                    port: port(high)?,
                    block: low,
                },
                usize::from(low) * 32 < self.pkey_capacity(),
            ),
            SL_TO_VL_TABLE => {
                let (input, output) = (port((modifier >> 8) & 0xff)?, port(modifier & 0xff)?);
                (Table::SlToVl { input, output }, true)
            }
            VL_ARBITRATION_TABLE => {
                let table = Table::VlArbitration {
                    port: port(low.into())?,
                    block: high as u8,
                };
                (table, (1..=4).contains(&high))
            }
            LINEAR_TABLE if switch => (
                Table::Linear { block: low },
                modifier < u32::from(FIRST_MULTICAST_LID / 64),
            ),
            MULTICAST_TABLE if switch => {
                let (block, position) = (low & 0x1ff, (modifier >> 28) as u8);
                let valid = block < MULTICAST_LIDS / 32 && position <= self.spec.ports() / 16;
                (Table::Multicast { block, position }, valid)
            }
            MELLANOX_PORT_INFO if self.spec.vendor == MELLANOX => (
                Table::VendorPortInfo {
                    port: self.select(in_port, modifier)?,
                },
                true,
            ),
            _ => return Err(Refusal::Unsupported),
        };
        valid.then_some(table).ok_or(Refusal::BadValue)
    }
}
