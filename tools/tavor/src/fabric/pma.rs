// SPDX-License-Identifier: GPL-2.0

//! The performance management agent (IBA 16.1).

use super::counters::{Run, ATTRIBUTES};
use super::{agents::class_port_info, node::Node, port::Port};
use crate::bytes::Fields;
use crate::mad::{at, method, Mad, Refusal, CLASS_PORT_INFO};

const SAMPLES_CONTROL: u16 = 0x10;

const PORT_SELECT: usize = 1;
const ALL_PORTS: u8 = 0xff;
/// AllPortSelect, 64-bit counters, PortXmitWait and QP1Dropped.
const CAPABILITIES: u16 = (1 << 8) | (1 << 9) | (1 << 12) | (1 << 15);

impl Node {
    /// Carries out a Get or Set that came in by `in_port`, and leaves the attribute's value in `mad`.
    pub(super) fn pma(&mut self, in_port: u8, mad: &mut Mad) -> Result<(), Refusal> {
        let (attribute, set) = (mad.be16(at::ATTRIBUTE), mad[at::METHOD] == method::SET);
        let data = &mut mad[at::DATA..];
        let runs = match attribute {
            CLASS_PORT_INFO if !set => {
                class_port_info(data, 1, CAPABILITIES);
                return Ok(());
            }
            // No sample is ever taken, so this describes an idle sampler with 32-bit counters.
            SAMPLES_CONTROL if !set => {
                self.select(in_port, data[PORT_SELECT].into())?;
                data[2..].fill(0);
                data[3] = 4;
                return Ok(());
            }
            _ => ATTRIBUTES.iter().find(|known| known.0 == attribute),
        };
        let runs = runs.ok_or(Refusal::Unsupported)?.1;
        let ports = match data[PORT_SELECT] {
            ALL_PORTS => &mut self.ports[1..],
            number => {
                let port = usize::from(self.select(in_port, number.into())?);
                &mut self.ports[port..=port]
            }
        };
        let request: [u8; 192] = data.array(0);
        data[4..].fill(0);
        for run in runs {
            data[run.select.0] = request[run.select.0];
            read(run, ports, set.then_some(&request), data);
        }
        Ok(())
    }
}

/// Puts the sums of a run's counters into `data`, after clearing those that the Set `clear` selects.
fn read(run: &Run, ports: &mut [Port], clear: Option<&[u8; 192]>, data: &mut [u8]) {
    let slots = (run.rows.iter())
        .flat_map(|&(counter, count, bits)| (0..count).map(move |index| ((counter, index), bits)));
    let mut end = run.at * 8;
    for (select, (slot, bits)) in (run.select.1..).zip(slots) {
        if clear.is_some_and(|set| (set[run.select.0 - select / 8] >> (select % 8)) & 1 != 0) {
            (ports.iter_mut()).for_each(|port| port.counters.set_at(slot, 0));
        }
        let values = ports.iter().map(|port| port.counters.get_at(slot));
        // Counters stop at their largest value.
        let value = (values.fold(0, u64::saturating_add)).min(u64::MAX >> (64 - bits));
        end += bits;
        let bytes = (value << (end.next_multiple_of(8) - end)).to_be_bytes();
        for (byte, part) in (data[..end.div_ceil(8)].iter_mut().rev()).zip(bytes.iter().rev()) {
            *byte |= part;
        }
    }
}
