// SPDX-License-Identifier: GPL-2.0

//! Datagrams, on QP0, QP1 and UD QPs.

use super::memory::Right;
use super::qp::{at, Qp, Transport};
use super::work::{opcode, Received, Send, Syndrome};
use super::Hca;
use crate::bytes::Fields;
use crate::fabric::Fabric;
use crate::mad::{pkeys_match, Packet, GRH_SIZE, GSI_QKEY};

const MTU: usize = 2048;
const UD_SEGMENT: usize = 48;
const ADDRESS_VECTOR: usize = 32;
/// In a raw send's flags: the source LID is to be left as it is.
const KEEP_SLID: u32 = 1 << 16;
const UD_SEND_IMMEDIATE: u8 = 0x65;

/// Why an HCA did not take a datagram.
pub type Loss = &'static str;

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

impl Hca {
    pub(super) fn build_datagram(
        &self,
        fabric: &Fabric,
        number: u32,
        qp: &Qp,
        send: &Send,
    ) -> Result<Packet, Syndrome> {
        let packet = match (qp.transport, send.opcode) {
            (Transport::Raw, opcode::SEND | opcode::SEND_IMMEDIATE) => {
                let mut packet =
                    parse_raw(&self.gather(qp, send.split(0)?.1)?).ok_or(Syndrome::LocalLength)?;
                if send.flags() & KEEP_SLID == 0 {
                    packet.slid = fabric.port(self.port).source_lid(packet.slid);
                }
                packet
            }
            (_, opcode::SEND | opcode::SEND_IMMEDIATE) => {
                self.build_ud(fabric, number, qp, send)?
            }
            _ => return Err(Syndrome::LocalOperation),
        };
        (packet.payload.len() <= MTU)
            .then_some(packet)
            .ok_or(Syndrome::LocalLength)
    }

    fn build_ud(
        &self,
        fabric: &Fabric,
        number: u32,
        qp: &Qp,
        send: &Send,
    ) -> Result<Packet, Syndrome> {
        let (segment, data) = send.split(UD_SEGMENT)?;
        let vector = self.read(
            qp.pointer(segment.be32(4), segment.be64(8)),
            ADDRESS_VECTOR,
            Right::Local,
        );
        let (vector, port) = (
            vector.ok_or(Syndrome::LocalProtection)?,
            fabric.port(self.port),
        );
        let mut packet = Packet {
            slid: port.source_lid(vector[5].into()),
            dlid: vector.be16(6),
            sl: vector[12] >> 4,
            grh: None,
            pkey: fabric.pkey(self.port, qp.pkey_index()),
            solicited: send.solicited(),
            dest_qp: segment.be24(32),
            // A Q_Key with its top bit set stands for the QP's own.
            qkey: if segment[36] & 0x80 == 0 {
                segment.be32(36)
            } else {
                qp.context.be32(at::QKEY)
            },
            source_qp: number,
            immediate: send.immediate(),
            payload: self.gather(qp, data)?,
        };
        if vector[5] & 0x80 != 0 {
            let mut grh = [0; GRH_SIZE];
            grh.put32(0, (6 << 28) | vector.be32(12) & 0x0fff_ffff);
            grh.put16(4, (packet.wire_size() - 8) as u16);
            grh.put(6, &[0x1b, vector[11]]);
            grh.put(8, &port.gid());
            grh.put(24, &vector[16..]);
            packet.grh = Some(grh);
        }
        Ok(packet)
    }

    /// Takes a datagram from the port.
    pub fn receive(&mut self, fabric: &mut Fabric, packet: &Packet) -> Result<(), Loss> {
        match (
            self.context.special.get(packet.dest_qp as usize),
            packet.grh,
        ) {
            (Some(special), _) => {
                self.deliver(
                    fabric,
                    special.ok_or("no driver has opened the QP")?,
                    Transport::Raw,
                    packet,
                )?;
                self.counts.mads_received += 1;
            }
            (None, Some(grh)) if packet.is_multicast() => {
                for member in self.context.groups.members(&grh.array(24)) {
                    let taken = self
                        .deliver(fabric, member, Transport::Datagram, packet)
                        .is_ok();
                    self.counts.ud_received += u64::from(taken);
                }
            }
            (None, _) => {
                self.deliver(fabric, packet.dest_qp, Transport::Datagram, packet)?;
                self.counts.ud_received += 1;
            }
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        fabric: &mut Fabric,
        number: u32,
        transport: Transport,
        packet: &Packet,
    ) -> Result<(), Loss> {
        let qp = self
            .context
            .qps
            .get(&number)
            .filter(|qp| qp.transport == transport && qp.can_receive());
        let qp = qp.ok_or("the QP is not ready to receive")?;
        let pkey_index = match transport {
            Transport::Raw if packet.is_smp() => Some(0),
            Transport::Raw => fabric.admit(self.port, packet, GSI_QKEY),
            _ => (fabric.admit(self.port, packet, qp.context.be32(at::QKEY)))
                .filter(|_| pkeys_match(fabric.pkey(self.port, qp.pkey_index()), packet.pkey)),
        };
        let pkey_index = pkey_index.ok_or("its P_Key or Q_Key does not match")?;
        let Some(receive) = qp.receives.front() else {
            self.counts.receive_overruns += 1;
            if packet.is_smp() {
                fabric.count_lost_smp(self.port);
            }
            return Err("no receive is posted");
        };
        // The buffer starts with room for a GRH, whether one came or not.
        let data = [&packet.grh.unwrap_or([0; GRH_SIZE])[..], &packet.payload].concat();
        if data.len() > receive.capacity() {
            return Err("it is longer than the posted buffer");
        }
        let received = Received {
            length: data.len(),
            source_qp: packet.source_qp,
            slid: packet.slid,
            sl: packet.sl,
            path_bits: fabric.port(self.port).path_bits(packet.dlid),
            grh: packet.grh.is_some(),
            pkey_index,
            immediate: packet.immediate,
            by_rdma: false,
            solicited: packet.solicited,
        };
        self.finish_receive(number, &data, &received)
            .map_err(|_| "the posted buffer cannot be written")
    }
}
