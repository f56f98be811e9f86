// SPDX-License-Identifier: GPL-2.0

//! The way of a packet from a send queue, over the cable, into a receive buffer.

use crate::abi::{Meta, Packet, Reg, GRH_LEN, MAX_MAD, WITH_GRH};
use crate::network::{Network, Port, State};
use crate::queues::{QpId, FLUSHED, SUCCESS};
use crate::strict::Uses;
use core::ptr;
use kernel::prelude::*;
use rdma_bindings as ib;

const PERMISSIVE_LID: u32 = 0xffff;
/// RoCE adapters put an IPv4 header this far into the GRH's place, and write nothing before it.
const IPV4_OFFSET: usize = 20;
/// The bit of a P_Key that marks a full member.
const FULL_MEMBER: u32 = 0x8000;
/// The bit of a work request's Q_Key that selects the QP's own.
const OWN_QKEY: u32 = 1 << 31;

/// The memory of a posted receive.
///
/// # Invariants
///
/// `len` bytes at `address` are the device's to write.
pub(crate) struct Buffer {
    address: usize,
    len: usize,
}

impl Buffer {
    /// # Safety
    ///
    /// `sge` is of a receive being posted, and the result goes when that completes or is discarded.
    pub(crate) unsafe fn new(sge: &ib::ib_sge) -> Self {
        // INVARIANT: With virtual DMA the address is a kernel one, and posting hands it over.
        Self {
            address: sge.addr as usize,
            len: sge.length as usize,
        }
    }

    /// Writes as much of `bytes` as fits at `offset`.
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        if let Some(room) = self.len.checked_sub(offset) {
            let to = (self.address + offset) as *mut u8;
            // SAFETY: The range lies in the buffer, to which by the invariant nothing else refers.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len().min(room)) };
        }
    }
}

/// The bytes of a packet.
pub(crate) struct Frame<'a> {
    pub(crate) grh: Option<&'a [u8; GRH_LEN]>,
    pub(crate) parts: &'a [&'a [u8]],
}

/// A send work request.
pub(crate) struct SendRequest<'a> {
    pub(crate) wr_id: u64,
    pub(crate) signalled: bool,
    /// `None` for a missing or destroyed address handle, or a wrong local key.
    pub(crate) route: Option<&'a ib::rdma_ah_attr>,
    pub(crate) remote_qpn: u32,
    pub(crate) qkey: u32,
    pub(crate) pkey_index: u16,
    pub(crate) port_num: u32,
    pub(crate) parts: &'a [&'a [u8]],
    pub(crate) uses: Uses,
}

impl Frame<'_> {
    /// A copy, for a test to look at.
    #[cold]
    pub(crate) fn to_packet(&self, meta: Meta) -> Option<KBox<Packet>> {
        let mut packet = crate::zeroed_box::<Packet>(GFP_ATOMIC).ok()?;
        packet.meta = meta;
        packet.grh = *self.grh.unwrap_or(&[0; GRH_LEN]);
        let mut rest = packet.data.as_mut_slice();
        for part in self.parts {
            let (start, end) = rest.split_at_mut_checked(part.len())?;
            start.copy_from_slice(part);
            rest = end;
        }
        Some(packet)
    }
}

impl Port {
    fn make_grh(&self, route: &ib::ib_global_route, len: u32) -> [u8; GRH_LEN] {
        let flow = (6 << 28) | (u32::from(route.traffic_class) << 20) | route.flow_label;
        let mut grh = [0; GRH_LEN];
        grh[..4].copy_from_slice(&flow.to_be_bytes());
        grh[4..6].copy_from_slice(&(len as u16).to_be_bytes());
        grh[6..8].copy_from_slice(&[0x1b, route.hop_limit]);
        grh[8..24].copy_from_slice(&self.gid(route.sgid_index));
        // SAFETY: Every member of `ib_gid` is 16 plain bytes.
        grh[24..].copy_from_slice(unsafe { &route.dgid.raw });
        grh
    }

    /// Finds the table entry that admits a packet with this P_Key.
    fn admit(&self, pkey: u32) -> Option<u32> {
        let admits =
            |own: &u32| (own ^ pkey) & !FULL_MEMBER == 0 && (own | pkey) & FULL_MEMBER != 0;
        self.pkeys()
            .iter()
            .position(admits)
            .map(|index| index as u32)
    }

    /// How many copies of the next packet arrive.
    fn copies(&mut self) -> usize {
        let sent = self.count(Reg::Sent);
        let due = |reg| sent.checked_rem(self.get(reg)) == Some(0);
        match (due(Reg::DropEvery), due(Reg::DoubleEvery)) {
            (true, _) => 0,
            (_, true) => 2,
            _ => 1,
        }
    }
}

impl State {
    pub(crate) fn post_send(&mut self, net: &Network, id: QpId, send: &SendRequest<'_>) -> Result {
        let is_reused = self.holds_send(id, |it| it.buffer == send.uses.buffer);
        self.require(
            id.port,
            !is_reused,
            "a buffer is not reused before its completion",
        )?;
        let port = self.port(id.port)?;
        if port.count_down(Reg::FailPost) || port.refuses_send() {
            return Err(EIO);
        }
        let qp = port.qp(id.qpn)?;
        let flushing = match qp.state {
            ib::IB_QPS_RTS => false,
            ib::IB_QPS_SQE | ib::IB_QPS_ERR => true,
            _ => return Err(EINVAL),
        };
        if send.parts.len() > qp.cap.max_send_sge as usize {
            return Err(EINVAL);
        }
        if qp.sends >= qp.cap.max_send_wr {
            return self.overrun(id.port);
        }
        qp.sends += 1;

        let status = if flushing {
            FLUSHED
        } else if port.count_down(Reg::FailSend) || self.transmit(net, id, send).is_err() {
            self.qp(id)?.state = ib::IB_QPS_SQE;
            ib::IB_WC_LOC_PROT_ERR
        } else {
            SUCCESS
        };
        self.complete_send(id, send, status)
    }

    fn transmit(&mut self, net: &Network, id: QpId, send: &SendRequest<'_>) -> Result {
        let port = self.port(id.port)?;
        let len: usize = send.parts.iter().map(|part| part.len()).sum();
        let Some(route) = send.route.filter(|_| len <= MAX_MAD) else {
            port.count(Reg::BadSends);
            return Err(EINVAL);
        };
        // SAFETY: No port here is RoCE or has OPA addresses, so `ib` is the member in use.
        let address = unsafe { route.__bindgen_anon_1.ib };
        let (dlid, path_bits) = (u32::from(address.dlid), u32::from(address.src_path_bits));
        let global = u32::from(route.ah_flags) & ib::IB_AH_GRH != 0;
        let own_lid = port.get(Reg::Lid) | (path_bits & port.path_mask());
        let meta = Meta {
            src_qp: id.qpn,
            dest_qp: send.remote_qpn,
            slid: if dlid == PERMISSIVE_LID {
                PERMISSIVE_LID
            } else {
                own_lid
            },
            dlid,
            sl: route.sl.into(),
            path_bits,
            pkey_index: send.pkey_index.into(),
            qkey: if send.qkey & OWN_QKEY != 0 {
                port.qp(id.qpn)?.qkey
            } else {
                send.qkey
            },
            port_num: send.port_num,
            wc_flags: if global { WITH_GRH } else { 0 },
            len: len as u32,
            ..Meta::default()
        };
        let grh = global.then(|| port.make_grh(&route.grh, meta.len));
        let frame = Frame {
            grh: grh.as_ref(),
            parts: send.parts,
        };

        if port.get(Reg::Capture) != 0 {
            if !frame
                .to_packet(meta)
                .is_some_and(|packet| port.sent.push(packet))
            {
                port.count(Reg::CaptureLost);
            }
            net.captured.notify_all();
        }
        for _ in 0..port.copies() {
            // Like a fabric, the cable tells nobody of a packet that it cannot deliver.
            let _ = self.carry(id.port, &meta, &frame);
        }
        Ok(())
    }

    /// The port at which a packet from port `from` arrives.
    fn far_end(&mut self, from: u32, sent: &Meta) -> Option<u32> {
        let port = self.port(from).ok()?;
        if port.has_lid(sent.dlid) {
            return Some(from);
        }
        let exit = if port.is_switch {
            from.checked_add(sent.port_num)?
        } else {
            from
        };
        let exit = self.port(exit).ok().filter(|exit| exit.owner == from)?;
        exit.get(Reg::Peer).checked_sub(1)
    }

    fn carry(&mut self, from: u32, sent: &Meta, frame: &Frame<'_>) -> Option<()> {
        let pkey = self
            .port(from)
            .ok()?
            .pkeys()
            .get(sent.pkey_index as usize)
            .copied();
        let arrival = self.far_end(from, sent)?;
        let &mut Port { number, owner, .. } = self.port(arrival).ok()?;
        let port = self.port(owner).ok()?;
        let pkey_index = pkey.and_then(|pkey| port.admit(pkey));
        let accepted = match sent.dest_qp {
            0 => sent.dlid == PERMISSIVE_LID || port.has_lid(sent.dlid),
            qpn => {
                port.has_lid(sent.dlid)
                    && pkey_index.is_some()
                    && port.qp(qpn).ok()?.qkey == sent.qkey
            }
        };
        if !accepted {
            return None;
        }
        let meta = Meta {
            path_bits: sent.dlid & port.path_mask(),
            pkey_index: pkey_index.unwrap_or(0),
            port_num: number,
            ..*sent
        };
        self.receive(owner, meta, frame).ok()
    }

    /// Puts a packet in the next receive buffer of its QP.
    pub(crate) fn receive(&mut self, index: u32, mut meta: Meta, frame: &Frame<'_>) -> Result {
        let port = self.port(index)?;
        let qp = port.qp(meta.dest_qp)?;
        let listening = qp.state != ib::IB_QPS_INIT;
        let Some(mut receive) = listening.then(|| qp.posted.pop()).flatten() else {
            port.count(Reg::NoBuffer);
            return Err(ENOBUFS);
        };
        port.count(Reg::Received);

        if let Some(grh) = frame.grh {
            let start = usize::from(grh.starts_with(&[0; IPV4_OFFSET])) * IPV4_OFFSET;
            receive.buffer.write(start, &grh[start..]);
        }
        let mut end = GRH_LEN;
        for part in frame.parts {
            receive.buffer.write(end, part);
            end += part.len();
        }
        if end > receive.buffer.len {
            meta.status = ib::IB_WC_LOC_LEN_ERR;
        }
        self.complete_receive(
            QpId {
                port: index,
                qpn: meta.dest_qp,
            },
            receive.wr_id,
            meta,
        )
    }
}
