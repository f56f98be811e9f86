// SPDX-License-Identifier: GPL-2.0

//! The vendor classes that stock tools use: Mellanox's, for `vendstat`, and OpenIB's, for `ibping` and `ibsysstat`.

use super::node::{Node, Table};
use super::{agents::class_port_info, counters::Counter};
use crate::bytes::Fields;
use crate::mad::{at, class, method, Mad, Refusal, CLASS_PORT_INFO};
use std::time::Duration;

const OPENIB_OUI: (usize, u32) = (36, 0x00_1405);
const OPENIB_DATA: usize = 40;
const PING: u16 = 0x10;
const HOST_INFO: u16 = 0x11;
const CPU_INFO: u16 = 0x12;

/// Mellanox's attributes start after a key, which is not checked here.
const KEY: usize = 24;
const DATA: usize = 32;
const GENERAL_INFO: u16 = 0x17;
const CONFIG_SPACE: u16 = 0x50;
const COUNTER_GROUP_INFO: u16 = 0x90;
const COUNTER_GROUP_CONFIG: u16 = 0x91;

/// The most words of a node's configuration space that can be written.
const CONFIG_WORDS: usize = 4096;
const INFINISCALE_3: u16 = 0xb924;
/// An InfiniScale III shows PortXmitWait at this address plus a multiple of 4,096.
const XMIT_WAIT: u32 = 0x10_013c;

impl Node {
    /// Answers `ibping` and `ibsysstat` as their servers would on a host with the node's description for its name.
    pub(super) fn openib(&self, mad: &mut Mad) -> Result<(), Refusal> {
        if mad.be24(OPENIB_OUI.0) != OPENIB_OUI.1 {
            return Err(Refusal::Unsupported);
        }
        let text = match (mad[at::CLASS], mad.be16(at::ATTRIBUTE)) {
            (class::PING, _) | (_, HOST_INFO) => self.description(),
            (_, PING | CPU_INFO) => [0; 64],
            _ => return Err(Refusal::Unsupported),
        };
        mad[OPENIB_DATA..].fill(0);
        mad.put(OPENIB_DATA, &text);
        Ok(())
    }

    /// Carries out a Get or Set of Mellanox's class that came in by `in_port`.
    pub(super) fn mellanox(
        &mut self,
        in_port: u8,
        uptime: Duration,
        mad: &mut Mad,
    ) -> Result<(), Refusal> {
        let (set, modifier) = (mad[at::METHOD] == method::SET, mad.be32(at::MODIFIER));
        match mad.be16(at::ATTRIBUTE) {
            CLASS_PORT_INFO if !set => class_port_info(&mut mad[KEY..], 1, 0),
            GENERAL_INFO if !set => self.general_info(uptime, &mut mad[DATA..]),
            CONFIG_SPACE => {
                let records = usize::from((modifier >> 16) as u8 & 0x3f);
                let records = mad[DATA..].get_mut(..12 * records);
                for record in records.ok_or(Refusal::BadValue)?.chunks_mut(12) {
                    self.config_word(set, record)?;
                }
            }
            COUNTER_GROUP_INFO if !set => {
                self.select(in_port, modifier)?;
                // Two groups, and the sets of SL counters that each can show.
                for (at, word) in [(0, 2), (4, 0x007), (8, 0x106)] {
                    mad.put32(DATA + at, word);
                }
            }
            COUNTER_GROUP_CONFIG => {
                let port = self.select(in_port, modifier)?;
                if set {
                    self.set_table(Table::CounterGroups { port }, mad.array(DATA));
                }
                mad.put(DATA, &self.table(Table::CounterGroups { port }));
            }
            _ => return Err(Refusal::Unsupported),
        }
        Ok(())
    }

    fn general_info(&self, uptime: Duration, data: &mut [u8]) {
        data.fill(0);
        data.put16(0, 0xa1); // The revision, as in NodeInfo
        data.put16(2, self.spec.device);
        data.put32(28, uptime.as_secs() as u32);
        // Firmware 1.0.0, where older chips have it and where newer ones do.
        data[33] = 1;
        data.put(48, b"EMULATED");
        if self.spec.device != INFINISCALE_3 {
            data.put32(68, 1);
        }
    }

    /// Reads or writes the word of a record: an address, a value and a mask.
    fn config_word(&mut self, set: bool, record: &mut [u8]) -> Result<(), Refusal> {
        let (address, new, mask) = (record.be32(0), record.be32(4), record.be32(8));
        let stored = self.config_space.get(&address).copied();
        let mut word = stored.or(self.xmit_wait(address)).unwrap_or(0);
        if set {
            if stored.is_none() && self.config_space.len() == CONFIG_WORDS {
                return Err(Refusal::BadValue);
            }
            word = word & !mask | new & mask;
            self.config_space.insert(address, word);
        }
        record.put32(4, word);
        Ok(())
    }

    /// The counter at an address, by the numbering of ports that `vendstat -w` prints.
    fn xmit_wait(&self, address: u32) -> Option<u32> {
        let offset = (address.checked_sub(XMIT_WAIT)).filter(|offset| offset % 4096 == 0)?;
        let port = match offset / 4096 {
            slot @ 1..=16 => slot + 3,
            slot @ 17..=20 => slot + 4,
            slot @ 21..=24 => slot - 20,
            _ => return None,
        };
        let count = (self.ports.get(port as usize)?.counters).get(Counter::PortXmitWait);
        Some(count.try_into().unwrap_or(u32::MAX))
    }
}
