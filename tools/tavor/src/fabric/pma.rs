// SPDX-License-Identifier: GPL-2.0

//! The performance management agent (IBA 16.1).

use super::node::Node;
use crate::bytes::Fields;
use crate::mad::{at, method, Mad, Refusal};

pub const CLASS_PORT_INFO: u16 = 0x01;
pub const PORT_COUNTERS: u16 = 0x12;
pub const PORT_COUNTERS_EXTENDED: u16 = 0x1d;

const ALL_PORTS: u8 = 0xff;
/// AllPortSelect, and 64-bit counters without the IETF ones.
const CAPABILITIES: u16 = (1 << 8) | (1 << 10);

#[derive(Clone, Copy)]
pub enum Counter {
    LinkDowned,
    RelayErrors,
    Discards,
    Vl15Dropped,
    WordsSent,
    WordsReceived,
    PacketsSent,
    PacketsReceived,
}

/// A counter in an attribute: its CounterSelect bit, its offset and its size.
type Field = (Counter, u8, usize, usize);

const BASIC: [Field; 8] = [
    (Counter::LinkDowned, 2, 7, 1),
    (Counter::RelayErrors, 5, 12, 2),
    (Counter::Discards, 6, 14, 2),
    (Counter::Vl15Dropped, 11, 22, 2),
    (Counter::WordsSent, 12, 24, 4),
    (Counter::WordsReceived, 13, 28, 4),
    (Counter::PacketsSent, 14, 32, 4),
    (Counter::PacketsReceived, 15, 36, 4),
];

const EXTENDED: [Field; 4] = [
    (Counter::WordsSent, 0, 8, 8),
    (Counter::WordsReceived, 1, 16, 8),
    (Counter::PacketsSent, 2, 24, 8),
    (Counter::PacketsReceived, 3, 32, 8),
];

#[derive(Default)]
pub struct Counters([u64; BASIC.len()]);

impl Counters {
    pub fn add(&mut self, counter: Counter, amount: u64) {
        self.0[counter as usize] += amount;
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize]
    }
}

impl Node {
    /// Carries out a Get or Set that came in by `in_port`, and leaves the attribute's value in `mad`.
    pub(super) fn pma(&mut self, in_port: u8, mad: &mut Mad) -> Result<(), Refusal> {
        let (attribute, clear) = (mad.be16(at::ATTRIBUTE), mad[at::METHOD] == method::SET);
        let data = &mut mad[at::DATA..];
        let fields: &[Field] = match attribute {
            CLASS_PORT_INFO if !clear => {
                data.fill(0);
                data.put(0, &[1, 1]);
                data.put16(2, CAPABILITIES);
                data[7] = 18; // RespTimeValue: a second
                return Ok(());
            }
            PORT_COUNTERS => &BASIC,
            PORT_COUNTERS_EXTENDED => &EXTENDED,
            _ => return Err(Refusal::Unsupported),
        };
        let ports = match data[1] {
            ALL_PORTS => &mut self.ports[1..],
            number => {
                let port = usize::from(self.select(in_port, number.into())?);
                &mut self.ports[port..=port]
            }
        };
        data[4..].fill(0);
        for &(counter, bit, at, size) in fields {
            if clear && (data.be16(2) >> bit) & 1 != 0 {
                ports
                    .iter_mut()
                    .for_each(|port| port.counters.0[counter as usize] = 0);
            }
            // Counters stop at their largest value.
            let sum: u64 = ports.iter().map(|port| port.counters.get(counter)).sum();
            data.put(
                at,
                &sum.min(u64::MAX >> (64 - 8 * size)).to_be_bytes()[8 - size..],
            );
        }
        Ok(())
    }
}
