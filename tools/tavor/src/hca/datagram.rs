// SPDX-License-Identifier: GPL-2.0

//! Datagrams, on QP0, QP1 and UD QPs.

use super::qp::{Qp, Transport};
use super::work::{capacity, Send, Syndrome, Work};
use super::{multicast::Gid, receive::Received, Engine};
use crate::bytes::Fields;
use crate::fabric::Fabric;
use crate::mad::{pkeys_match, Packet, GRH_SIZE, GSI_QKEY, PERMISSIVE_LID};
use crate::topology::End;

const UD_SEND_IMMEDIATE: u8 = 0x65;

/// Why an HCA did not take a datagram.
pub type Loss = &'static str;

/// Where a datagram goes.
#[derive(Clone, Copy)]
pub struct Destination {
    pub lid: u16,
    pub path_bits: u8,
    pub sl: u8,
    pub qp: u32,
    /// With its top bit set, it stands for the sending QP's own.
    pub qkey: u32,
    pub route: Option<Route>,
}

/// What an address vector gives to a GRH.
#[derive(Clone, Copy)]
pub struct Route {
    /// The traffic class and the flow label, in the low 28 bits.
    pub class_and_flow: u32,
    pub hop_limit: u8,
    pub gid: Gid,
}

/// Takes a whole packet apart, from its LRH to the room for its ICRC.
fn parse_raw(bytes: &[u8]) -> Option<Packet> {
    let (lrh, rest) = bytes.split_first_chunk::<8>()?;
    let (grh, rest) = match lrh[1] & 3 {
        3 => rest
            .split_first_chunk()
            .map(|(grh, rest)| (Some(*grh), rest))?,
        _ => (None, rest),
    };
    let (bth, rest) = rest.split_first_chunk::<12>()?;
    let (deth, rest) = rest.split_first_chunk::<8>()?;
    let (immediate, rest) =
        rest.split_at_checked(if bth[0] == UD_SEND_IMMEDIATE { 4 } else { 0 })?;
    Some(Packet {
        slid: lrh.be16(6),
        dlid: lrh.be16(2),
        sl: lrh[1] >> 4,
        grh,
        pkey: bth.be16(2),
        solicited: bth[1] & 0x80 != 0,
        dest_qp: bth.be24(4),
        qkey: deth.be32(0),
        source_qp: deth.be24(4),
        immediate: immediate.try_into().ok().map(u32::from_be_bytes),
        payload: rest.split_last_chunk::<4>()?.0.to_vec(),
    })
}

impl Engine {
    pub(super) fn build_datagram(
        &self,
        fabric: &Fabric,
        number: u32,
        qp: &Qp,
        send: &Send,
    ) -> Result<Packet, Syndrome> {
        let (data, port) = (
            self.gather(qp, &send.segments)?,
            fabric.port(self.port_of(qp)),
        );
        let packet = match send.work {
            Work::Packet { keep_slid } => {
                let mut packet = parse_raw(&data).ok_or(Syndrome::LocalLength)?;
                if !keep_slid {
                    packet.slid = port.source_lid(packet.slid);
                }
                packet
            }
            Work::Datagram(to) => Packet {
                solicited: send.solicited,
                immediate: send.immediate,
                ..self.address(fabric, number, qp, &to, data)
            },
            _ => return Err(Syndrome::LocalOperation),
        };
        (packet.payload.len() <= 128 << port.mtu())
            .then_some(packet)
            .ok_or(Syndrome::LocalLength)
    }

    /// Builds the headers of a datagram.
    fn address(
        &self,
        fabric: &Fabric,
        number: u32,
        qp: &Qp,
        to: &Destination,
        payload: Vec<u8>,
    ) -> Packet {
        let port = fabric.port(self.port_of(qp));
        let mut packet = Packet {
            slid: port.source_lid(to.path_bits.into()),
            dlid: to.lid,
            sl: to.sl,
            pkey: fabric.pkey(self.port_of(qp), qp.attributes.pkey_index),
            dest_qp: to.qp,
            qkey: if to.qkey >> 31 == 0 {
                to.qkey
            } else {
                qp.attributes.qkey
            },
            source_qp: self.wire_number(number),
            payload,
            ..Packet::default()
        };
        if packet.source_qp == 0 && packet.dlid == PERMISSIVE_LID {
            packet.slid = PERMISSIVE_LID;
        }
        if let Some(route) = to.route {
            let mut grh = [0; GRH_SIZE];
            grh.put32(0, (6 << 28) | route.class_and_flow & 0x0fff_ffff);
            grh.put16(4, (packet.wire_size() - 8) as u16);
            grh.put(6, &[0x1b, route.hop_limit]);
            grh.put(8, &port.gid());
            grh.put(24, &route.gid);
            packet.grh = Some(grh);
        }
        packet
    }

    /// Takes a datagram from a port.
    pub fn receive(&mut self, fabric: &mut Fabric, port: End, packet: &Packet) -> Result<(), Loss> {
        match (packet.dest_qp, packet.grh) {
            (name @ (0 | 1), _) => {
                let is_here = |number: &u32| {
                    (self.resources.qps.get(number)).is_some_and(|qp| self.port_of(qp) == port)
                };
                let number = self.special_qps(name).find(is_here);
                let number = number.ok_or("no driver has opened the QP")?;
                self.deliver(fabric, port, number, Transport::Management, packet)?;
                self.counts.mads_received += 1;
            }
            (_, Some(grh)) if packet.is_multicast() => {
                let members = self.resources.groups.get(&grh.array::<16>(24));
                for member in members.cloned().unwrap_or_default() {
                    let taken = self
                        .deliver(fabric, port, member, Transport::Datagram, packet)
                        .is_ok();
                    self.counts.ud_received += u64::from(taken);
                }
            }
            (number, _) => {
                self.deliver(fabric, port, number, Transport::Datagram, packet)?;
                self.counts.ud_received += 1;
            }
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        fabric: &mut Fabric,
        port: End,
        number: u32,
        transport: Transport,
        packet: &Packet,
    ) -> Result<(), Loss> {
        let qp =
            self.resources.qps.get(&number).filter(|qp| {
                qp.transport == transport && qp.can_receive() && self.port_of(qp) == port
            });
        let qp = qp.ok_or("the QP is not ready to receive")?;
        let pkey_index = match transport {
            Transport::Management if packet.is_smp() => Some(0),
            Transport::Management => fabric.admit(port, packet, GSI_QKEY),
            _ => (fabric.admit(port, packet, qp.attributes.qkey))
                .filter(|_| pkeys_match(fabric.pkey(port, qp.attributes.pkey_index), packet.pkey)),
        };
        let pkey_index = pkey_index.ok_or("its P_Key or Q_Key does not match")?;
        let Some(receive) = self.next_receive(number) else {
            self.counts.receive_overruns += 1;
            if packet.is_smp() {
                fabric.count_lost_smp(port);
            }
            return Err("no receive is posted");
        };
        // The buffer starts with room for a GRH, whether one came or not.
        let data = [&packet.grh.unwrap_or([0; GRH_SIZE])[..], &packet.payload].concat();
        if data.len() > capacity(&receive.segments) {
            return Err("it is longer than the posted buffer");
        }
        let received = Received {
            length: data.len(),
            source_qp: packet.source_qp,
            slid: packet.slid,
            sl: packet.sl,
            path_bits: fabric.port(port).path_bits(packet.dlid),
            grh: packet.grh.is_some(),
            pkey: (transport == Transport::Management).then(|| fabric.pkey(port, pkey_index)),
            pkey_index,
            immediate: packet.immediate,
            invalidated: None,
            by_rdma: false,
            solicited: packet.solicited,
        };
        self.finish_receive(number, &data, received)
            .map_err(|_| "the posted buffer cannot be written")
    }
}
