// SPDX-License-Identifier: GPL-2.0

//! The congestion control agent (IBA annex A10). It keeps what a manager sets, but nothing is ever congested.

use super::agents::class_port_info;
use crate::bytes::Fields;
use crate::mad::{at, method, Mad, Refusal, CLASS_PORT_INFO};
use std::{collections::BTreeMap, ops::Range, time::Duration};

pub const VERSION: u8 = 2;

const INFO: u16 = 0x11;
const KEY_INFO: u16 = 0x12;
const LOG: u16 = 0x13;
const SWITCH_SETTING: u16 = 0x14;
const SWITCH_PORT_SETTING: u16 = 0x15;
const CA_SETTING: u16 = 0x16;
const CONTROL_TABLE: u16 = 0x17;
const TIMESTAMP: u16 = 0x18;

/// Where a MAD has its key, and the log, which is longer than other attributes.
const KEY: usize = 24;
const LOG_DATA: usize = 32;
/// Offsets in CongestionKeyInfo.
const PROTECT: usize = 8;
const VIOLATIONS: usize = 12;

/// The blocks of 64 entries in a CA's table.
const TABLE_BLOCKS: u8 = 2;
/// The blocks of 32 ports in the largest switch.
const PORT_BLOCKS: u32 = 8;
/// The parts of SwitchCongestionSetting, in the order of their bits in Control_Map.
const SWITCH_PARTS: [Range<usize>; 5] = [4..36, 36..68, 68..70, 70..74, 74..76];

type Data = [u8; 192];

/// The attributes that have been set, by ID and block.
#[derive(Default)]
pub struct Congestion(BTreeMap<(u16, u32), Box<Data>>);

impl Congestion {
    fn stored(&mut self, attribute: u16, block: u32) -> &mut Data {
        (self.0.entry((attribute, block))).or_insert_with(|| Box::new([0; 192]))
    }

    /// Checks a request's CC_Key, and counts a refusal.
    pub fn admits(&mut self, mad: &Mad) -> bool {
        let info = self.stored(KEY_INFO, 0);
        let open = mad[at::METHOD] == method::GET && info[PROTECT] & 0x80 == 0;
        let admitted = open || [0, mad.be64(KEY)].contains(&info.be64(0));
        let violations = info.be16(VIOLATIONS).saturating_add((!admitted).into());
        info.put16(VIOLATIONS, violations);
        admitted
    }

    /// Carries out a Get or Set, and leaves the attribute's value in `mad`.
    pub fn answer(&mut self, switch: bool, now: Duration, mad: &mut Mad) -> Result<(), Refusal> {
        let (attribute, block) = (mad.be16(at::ATTRIBUTE), mad.be32(at::MODIFIER));
        let new: Option<Data> = (mad[at::METHOD] == method::SET).then(|| mad.array(at::DATA));
        // The clock counts in units of 1.024 microseconds, and wraps.
        let time = (now.as_nanos() / 1024) as u32;
        let mut value = [0; 192];
        match (attribute, new) {
            (CLASS_PORT_INFO, None) => class_port_info(&mut value, VERSION, 0),
            // A switch can detect credit starvation.
            (INFO, None) if switch => value[1] = 1,
            (INFO, None) => value[2] = TABLE_BLOCKS,
            (TIMESTAMP, None) => value.put32(0, time),
            (LOG, None) => {
                let (log_type, clock) = if switch { (1, 4) } else { (2, 8) };
                mad[LOG_DATA..].fill(0);
                mad[LOG_DATA] = log_type;
                mad.put32(LOG_DATA + clock, time);
                return Ok(());
            }
            _ => value = self.setting(switch, attribute, block, new)?,
        }
        mad.put(at::DATA, &value);
        Ok(())
    }

    fn setting(
        &mut self,
        switch: bool,
        attribute: u16,
        block: u32,
        new: Option<Data>,
    ) -> Result<Data, Refusal> {
        let blocks = match (attribute, switch) {
            (KEY_INFO, _) | (SWITCH_SETTING, true) | (CA_SETTING, false) => 1,
            (SWITCH_PORT_SETTING, true) => PORT_BLOCKS,
            (CONTROL_TABLE, false) => TABLE_BLOCKS.into(),
            _ => return Err(Refusal::Unsupported),
        };
        let limit = new.map_or(0, |new| new.be16(0));
        if block >= blocks || attribute == CONTROL_TABLE && limit >= 64 * u16::from(TABLE_BLOCKS) {
            return Err(Refusal::BadValue);
        }
        if let Some(new) = new {
            let stored = self.stored(attribute, block);
            for part in written_parts(attribute, &new) {
                stored.put(part.start, &new[part]);
            }
            // All the blocks of the table show one CCTI_Limit.
            for block in (0..blocks).filter(|_| attribute == CONTROL_TABLE) {
                self.stored(attribute, block).put16(0, limit);
            }
        }
        Ok(*self.stored(attribute, block))
    }
}

/// The bytes that a Set changes. Two attributes have a Control_Map, in bytes 2 and 3, that selects them.
fn written_parts(attribute: u16, new: &Data) -> Vec<Range<usize>> {
    let parts = match attribute {
        SWITCH_SETTING => SWITCH_PARTS.to_vec(),
        CA_SETTING => (0..16).map(|sl| 4 + 8 * sl..12 + 8 * sl).collect(),
        _ => return std::iter::once(0..new.len()).collect(),
    };
    let selected = (parts.into_iter().enumerate()).filter(|(bit, _)| (new.be16(2) >> bit) & 1 != 0);
    (selected.map(|(_, part)| part).chain(std::iter::once(0..4))).collect()
}
