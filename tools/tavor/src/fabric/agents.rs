// SPDX-License-Identifier: GPL-2.0

//! Hands a MAD to a node's management agents, and sends their answer.

use super::{congestion, node::Table, port::Access, port::Violation, route, trap::Notice, Fabric};
use crate::bytes::Fields;
use crate::mad::{
    self, at, class, method, Mad, Packet, Refusal, GSI_QKEY, PERMISSIVE_LID, RESPONSE, RETURNING,
};
use crate::topology::End;

const SM_INFO: u16 = 0x20;

/// Who sent a request.
#[derive(Clone, Copy)]
pub enum Origin {
    /// A Tavor's own driver, which needs no M_Key.
    Driver,
    Lid(u16),
}

/// Writes an agent's ClassPortInfo.
pub fn class_port_info(data: &mut [u8], version: u8, capabilities: u16) {
    data.fill(0);
    data.put(0, &[1, version]);
    data.put16(2, capabilities);
    data[7] = 18; // RespTimeValue: a second
}

impl Fabric {
    /// Answers a datagram that has reached an emulated node by the port `here`.
    pub(super) fn serve(&mut self, here: End, packet: &Packet) {
        let Ok(mut mad) = Mad::try_from(packet.payload.as_slice()) else {
            return;
        };
        let (agent, qp) = (self.agent(here), packet.dest_qp);
        let request = mad[at::METHOD] & RESPONSE == 0;
        if !request || qp != u32::from(!class::is_sm(mad[at::CLASS])) {
            return;
        }
        if qp == 1 && self.admit(agent, packet, GSI_QKEY).is_none() {
            return;
        }
        if !self.answer(here, Origin::Lid(packet.slid), &mut mad)
            || mad[at::METHOD] != method::GET_RESPONSE
        {
            return;
        }
        let mut reply = Packet::management(
            qp,
            self.port(agent).source_lid(packet.dlid),
            packet.slid,
            &mad,
        );
        (reply.dest_qp, reply.sl, reply.pkey) = (packet.source_qp, packet.sl, packet.pkey | 0x8000);
        if packet.is_directed() {
            reply
                .payload
                .put16(at::STATUS, mad.be16(at::STATUS) | RETURNING);
            // The way back starts at this node's SMI, unless the way here ended in a LID-routed part.
            if mad.be16(at::DR_DLID) == PERMISSIVE_LID {
                (reply.slid, reply.dlid) = (PERMISSIVE_LID, PERMISSIVE_LID);
            }
        }
        self.launch(here, reply, false);
    }

    /// Lets a card that has its own agents take a request for them. Returns false if the packet is for the host.
    pub(super) fn serve_for_host(&mut self, here: End, packet: &Packet) -> bool {
        let (node, mad) = (&self.nodes[here.node], &packet.payload);
        if !node.has_own_agents() || packet.dest_qp > 1 || mad.len() != size_of::<Mad>() {
            return false;
        }
        let wanted = match (packet.dest_qp, mad[at::CLASS], mad[at::METHOD]) {
            (0, class, method::GET | method::SET) => {
                class::is_sm(class) && mad.be16(at::ATTRIBUTE) != SM_INFO
            }
            (0, class, method::TRAP_REPRESS) => class::is_sm(class),
            (1, class::PERFORMANCE, method::GET | method::SET) => true,
            _ => false,
        };
        let mut packet = packet.clone();
        if !wanted || packet.is_directed() && !route::arrive(&mut packet.payload, here.port) {
            return false;
        }
        self.serve(here, &packet);
        true
    }

    /// Checks a datagram's keys at a port, and returns the index of its P_Key there.
    pub fn admit(&mut self, end: End, packet: &Packet, qkey: u32) -> Option<u16> {
        let capacity = self.nodes[end.node].pkey_capacity() as u16;
        let index =
            (0..capacity).find(|&index| mad::pkeys_match(self.pkey(end, index), packet.pkey));
        let violation = match index {
            None => Violation::Partition,
            Some(_) if packet.qkey != qkey => Violation::Queue,
            Some(_) => return index,
        };
        self.port_mut(end).count_violation(violation);
        None
    }

    /// An entry of a port's P_Key table; 0, which matches nothing, past its end.
    pub fn pkey(&self, end: End, index: u16) -> u16 {
        let (port, block) = (end.port, index / 32);
        let table = self.nodes[end.node].table(Table::PKeys { port, block });
        table.be16(usize::from(index % 32) * 2)
    }

    /// Runs the agent of its class on a MAD that came in by `here`. A Get or Set becomes its response.
    ///
    /// Returns false if the agents discard it.
    pub fn answer(&mut self, here: End, origin: Origin, mad: &mut Mad) -> bool {
        let (class, method) = (mad[at::CLASS], mad[at::METHOD]);
        if !matches!(method, method::GET | method::SET | method::TRAP_REPRESS) {
            return false;
        }
        let access = self.authenticate(self.agent(here), origin, mad);
        if access == Access::Refused {
            return false;
        }
        if method == method::TRAP_REPRESS {
            self.traps.repress(self.agent(here), mad.be64(at::TID));
            return true;
        }
        let (agent, now) = (self.agent(here), self.now);
        if class == class::CONGESTION && !self.port_mut(agent).congestion.admits(mad) {
            return false;
        }
        let (node, version) = (&mut self.nodes[here.node], mad[at::CLASS_VERSION]);
        let outcome = match (class, version) {
            _ if mad[at::BASE_VERSION] != 1 => Err(Refusal::BadVersion),
            (class::SM | class::SM_DIRECTED, 1) => self.sma(here, access, mad),
            (class::PERFORMANCE, 1) => node.pma(here.port, mad),
            (class::CONGESTION, congestion::VERSION) => {
                let switch = node.spec.is_switch();
                self.port_mut(agent).congestion.answer(switch, now, mad)
            }
            (class::SM | class::SM_DIRECTED | class::PERFORMANCE | class::CONGESTION, _) => {
                Err(Refusal::BadVersion)
            }
            (class::MELLANOX, _) => node.mellanox(here.port, now, mad),
            (class::PING | class::SYSSTAT, _) => node.openib(mad),
            _ => Err(Refusal::Unsupported),
        };
        mad[at::METHOD] = method::GET_RESPONSE;
        mad.put16(
            at::STATUS,
            outcome.err().map_or(0, |refusal| refusal as u16),
        );
        true
    }

    fn authenticate(&mut self, agent: End, origin: Origin, mad: &Mad) -> Access {
        let (Origin::Lid(slid), true) = (origin, class::is_sm(mad[at::CLASS])) else {
            return Access::Full;
        };
        let (now, reading) = (self.now, mad[at::METHOD] == method::GET);
        let access = self
            .port_mut(agent)
            .check_m_key(mad.be64(at::M_KEY), reading, now);
        // A trap about a TrapRepress would only draw another one.
        if access == Access::Refused && mad[at::METHOD] != method::TRAP_REPRESS {
            self.report(agent, Notice::BadMKey { slid, smp: mad });
        }
        access
    }
}
