// SPDX-License-Identifier: GPL-2.0

//! A minimal SM on Tavor 0 of the default fabric, on a virtual clock.

mod agents;
mod attributes;
mod console;
mod routes;
mod traps;
mod wire;

use super::{sma, Event, Fabric, Origin};
use crate::bytes::Fields;
use crate::mad::{self, at, class, method, Block, Mad, Packet, PERMISSIVE_LID, RETURNING};
use crate::topology::{End, Topology};

/// The LIDs that [`subnet`] gives out: the node's index plus one.
const TAVOR_0: u16 = 1;
const TAVOR_1: u16 = 2;
const SWITCH_A: u16 = 3;
const SWITCH_B: u16 = 4;
const NODE_1: u16 = 5;
const NODE_4: u16 = 8;

fn end(lid: u16, port: u8) -> End {
    End {
        node: usize::from(lid) - 1,
        port,
    }
}

fn request(class: u8, attribute: u16, modifier: u32, new: Option<Block>) -> Mad {
    let mut mad = mad::new(
        class,
        new.map_or(method::GET, |_| method::SET),
        attribute,
        0x1234,
    );
    mad.put32(at::MODIFIER, modifier);
    mad.put(at::DATA, &new.unwrap_or([0; 64]));
    mad
}

fn get(attribute: u16, modifier: u32) -> Mad {
    request(class::SM, attribute, modifier, None)
}

fn set(attribute: u16, modifier: u32, new: Block) -> Mad {
    request(class::SM, attribute, modifier, Some(new))
}

fn status(mad: &Mad) -> u16 {
    mad.be16(at::STATUS) & !RETURNING
}

fn powered() -> Fabric {
    let mut fabric = Fabric::new(&Topology::default());
    (0..2).for_each(|hca| fabric.set_enabled(fabric.tavor(hca), true));
    fabric
}

/// The default fabric with LIDs, routes over port 7, and all links Active.
pub fn subnet() -> Fabric {
    let mut fabric = powered();
    let ends: Vec<_> = fabric.links.iter().flat_map(|link| link.ends).collect();
    for &end in &ends {
        fabric.edit_port(fabric.agent(end), |info| {
            info.put(16, &[0, end.node as u8 + 1, 0, 1])
        });
        for state in [3, 4] {
            fabric.edit_port(end, |info| info[32] = state);
        }
    }
    for (switch, ports) in [
        (SWITCH_A, [1, 7, 0, 7, 2, 3, 4, 7, 7, 7]),
        (SWITCH_B, [7, 1, 7, 0, 7, 7, 7, 2, 3, 4]),
    ] {
        let (mut table, mut info) = ([255; 64], [0; 64]);
        table.put(1, &ports);
        info.put(6, &[0, 10, 0, 0, 0, 4]);
        fabric.local(end(switch, 0), set(sma::LINEAR_TABLE, 0, table));
        fabric.local(end(switch, 0), set(sma::SWITCH_INFO, 0, info));
    }
    fabric.packets();
    fabric
}

impl Fabric {
    fn local(&mut self, end: End, mut mad: Mad) -> Mad {
        assert!(self.answer(end, Origin::Driver, &mut mad));
        mad
    }

    /// Reads PortInfo, changes it and writes it back. Returns the status.
    fn edit_port(&mut self, end: End, edit: impl Fn(&mut Block)) -> u16 {
        let mut info = self.port(end).info(0);
        info.put(32, &[0, 0]);
        edit(&mut info);
        status(&self.local(end, set(sma::PORT_INFO, end.port.into(), info)))
    }

    /// All that reaches the Tavors now.
    fn packets(&mut self) -> Vec<(usize, Packet)> {
        self.advance(self.now);
        let packet = |(hca, _, event)| match event {
            Event::Packet(packet) => Some((hca, packet)),
            Event::PortChange(_) => None,
        };
        std::iter::from_fn(|| self.next_event())
            .filter_map(packet)
            .collect()
    }

    fn post(&mut self, dlid: u16, mad: &Mad) {
        let qp = u32::from(!class::is_sm(mad[at::CLASS]));
        let slid = if dlid == PERMISSIVE_LID {
            dlid
        } else {
            TAVOR_0
        };
        self.send(self.tavor(0), Packet::management(qp, slid, dlid, mad));
    }

    /// Sends from Tavor 0, and returns the response that comes back to it.
    fn ask(&mut self, dlid: u16, mad: Mad) -> Option<Mad> {
        self.post(dlid, &mad);
        let mut packets = self.packets().into_iter();
        let (_, reply) = packets.find(|(hca, packet)| {
            *hca == 0 && packet.payload[at::METHOD] == method::GET_RESPONSE
        })?;
        reply.payload.try_into().ok()
    }
}
