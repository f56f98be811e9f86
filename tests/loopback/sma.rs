// SPDX-License-Identifier: GPL-2.0

//! The driver's `process_mad`: a small subnet management agent, and a record of each call.

use crate::abi::{mark, shape, Meta, Reg, Shape, DECLINED, GRH_LEN, PKEYS};
use crate::device::{errno, Hca};
use crate::helpers::{loopback_can_sleep, loopback_cpu};
use crate::network::{Port, MAX_CAPTURED};
use crate::wire::Frame;
use core::slice;
use core::sync::atomic::Ordering::Relaxed;
use kernel::prelude::*;
use kernel::time::{delay::fsleep, Delta};
use rdma_bindings as ib;

const SUCCESS: u32 = 1;
const REPLY: u32 = 2;
const CONSUMED: u32 = 4;

const MAD_LEN: usize = 256;
const OPA_BASE_VERSION: u8 = 0x80;
const LID_ROUTED: u8 = 0x01;
const DIRECTED: u8 = 0x81;
const GET: u8 = 0x01;
const SET: u8 = 0x02;
const TRAP_REPRESS: u8 = 0x07;
const GET_RESP: u8 = 0x81;
const NODE_INFO: u16 = 0x11;
const PORT_INFO: u16 = 0x15;
const SM_INFO: u16 = 0x20;
const UNSUPPORTED: u8 = 0x0c;
/// How often a slow command looks whether it may end.
const NAP_MS: u32 = 250;
/// Where the data of an InfiniBand SMP lies.
const DATA: core::ops::Range<usize> = 64..128;

/// The registers that concern MADs which the SMA would otherwise pass on without a look.
pub(crate) const WATCHED: [Reg; 3] = [Reg::Capture, Reg::ForcedAttr, Reg::ReplyPkeyIndex];

fn attribute(mad: &[u8]) -> u16 {
    u16::from_be_bytes([mad[16], mad[17]])
}

/// Starts a reply as a copy of its request. Both hold at least [`MAD_LEN`] bytes.
fn echo(request: &[u8], reply: &mut [u8]) {
    let len = request.len().min(reply.len());
    reply[..len].copy_from_slice(&request[..len]);
    reply[3] = GET_RESP;
    if request[1] == DIRECTED {
        reply[4] |= 0x80;
    }
}

impl Port {
    fn node_info(&self, device: &Shape, data: &mut [u8]) {
        let node_guid = self.guid - u64::from(self.number);
        data[..4].copy_from_slice(&[1, 1, 1 + u8::from(self.is_switch), device.ports as u8]);
        data[4..12].copy_from_slice(&node_guid.to_be_bytes());
        data[12..20].copy_from_slice(&node_guid.to_be_bytes());
        data[20..28].copy_from_slice(&self.guid.to_be_bytes());
        data[29] = PKEYS as u8;
        data[36] = self.number as u8;
    }

    fn port_info(&self, data: &mut [u8]) {
        data[8..16].copy_from_slice(&self.gid(0)[..8]);
        data[16..18].copy_from_slice(&(self.get(Reg::Lid) as u16).to_be_bytes());
        data[18..20].copy_from_slice(&(self.get(Reg::SmLid) as u16).to_be_bytes());
        data[20..24].copy_from_slice(&self.get(Reg::CapMask).to_be_bytes());
        data[28] = self.number as u8;
        // Active, with the link up.
        data[32..35].copy_from_slice(&[4, 0x52, self.lmc as u8]);
    }

    /// Tests rarely read this record, so it keeps only the newest calls.
    fn record(&mut self, meta: Meta, odd: bool, frame: &Frame<'_>) {
        let marks =
            u32::from(frame.grh.is_none()) * mark::NULL_GRH + u32::from(odd) * mark::ODD_ARGUMENTS;
        if self.processed.len() >= MAX_CAPTURED {
            self.processed.pop();
        }
        if let Some(packet) = frame.to_packet(Meta { marks, ..meta }) {
            self.processed.push(packet);
        }
    }

    fn forces(&self, request: &[u8]) -> bool {
        attribute(request) != 0 && u32::from(attribute(request)) == self.get(Reg::ForcedAttr)
    }

    fn answer(&self, device: &Shape, request: &[u8], reply: &mut [u8]) -> u32 {
        let attr = attribute(request);
        if self.forces(request) {
            echo(request, reply);
            return self.get(Reg::ForcedResult);
        }
        match (request[1], request[3]) {
            (_, TRAP_REPRESS) => return SUCCESS | CONSUMED,
            (LID_ROUTED | DIRECTED, GET | SET) if ![SM_INFO, DECLINED].contains(&attr) => {
                echo(request, reply)
            }
            _ => return SUCCESS,
        }
        match (request[0], request[3], attr) {
            (1, GET, NODE_INFO) => self.node_info(device, &mut reply[DATA]),
            (1, GET, PORT_INFO) => self.port_info(&mut reply[DATA]),
            _ => reply[5] = UNSUPPORTED,
        }
        SUCCESS | REPLY
    }
}

/// Sleeps for `left` milliseconds, or until [`Reg::ForcedDelay`] is cleared.
fn linger(hca: &Hca, port_num: u32, mut left: u32) {
    let is_slow = || {
        let mut state = hca.network().state.lock();
        (state.port(hca.port_index(port_num))).is_ok_and(|port| port.get(Reg::ForcedDelay) != 0)
    };
    while left != 0 && is_slow() {
        let nap = left.min(NAP_MS);
        fsleep(Delta::from_millis(nap.into()));
        left -= nap;
    }
}

fn describe(wc: &ib::ib_wc, port_num: u32) -> Meta {
    Meta {
        src_qp: wc.src_qp,
        // SAFETY: A completion's QP outlives the handling of the completion.
        dest_qp: unsafe { wc.qp.as_ref() }.map_or(u32::MAX, |qp| qp.qp_num),
        slid: wc.slid,
        sl: wc.sl.into(),
        path_bits: wc.dlid_path_bits.into(),
        pkey_index: wc.pkey_index.into(),
        port_num,
        wc_flags: wc.wc_flags as u32,
        vlan_id: wc.vlan_id.into(),
        ..Meta::default()
    }
}

/// # Safety
///
/// The arguments are what ib_core promises to `process_mad`.
#[allow(clippy::too_many_arguments)]
pub(crate) unsafe extern "C" fn process_mad(
    device: *mut ib::ib_device,
    flags: c_int,
    port_num: u32,
    wc: *const ib::ib_wc,
    grh: *const ib::ib_grh,
    input: *const ib::ib_mad,
    output: *mut ib::ib_mad,
    out_size: *mut usize,
    out_pkey_index: *mut u16,
) -> c_int {
    // SAFETY: The MAD layer passes our device, both outputs, and a completion and a GRH or NULL.
    let (hca, out_size, out_pkey_index, wc, grh) = unsafe {
        let grh = grh.cast::<[u8; GRH_LEN]>().as_ref();
        (
            Hca::of(device),
            &mut *out_size,
            &mut *out_pkey_index,
            wc.as_ref(),
            grh,
        )
    };
    let (Some(wc), true) = (wc, *out_size >= MAD_LEN && input != output) else {
        return 0;
    };
    let input = input.cast::<u8>();
    // SAFETY: A MAD has at least its first byte.
    let variable = hca.mad_size() > MAD_LEN && unsafe { *input } == OPA_BASE_VERSION;
    let arrived = (wc.byte_len as usize)
        .saturating_sub(GRH_LEN)
        .min(hca.mad_size());
    let len = if variable { arrived } else { MAD_LEN };
    // SAFETY: The input has room for 256 bytes and for all that arrived; the output, which is
    // another buffer, for `out_size`.
    let (request, reply) = unsafe {
        let reply = slice::from_raw_parts_mut(output.cast::<u8>(), *out_size);
        (slice::from_raw_parts(input, len.max(MAD_LEN)), reply)
    };

    let can_sleep = loopback_can_sleep();
    let ours = matches!(request[1], LID_ROUTED | DIRECTED) || request[3] == TRAP_REPRESS;
    if can_sleep && !ours && !hca.network().watched.load(Relaxed) {
        return SUCCESS as c_int;
    }
    let mut state = hca.network().state.lock();
    let port = match state.port(hca.port_index(port_num)) {
        Ok(port) => port,
        Err(error) => return errno(Err(error)),
    };
    if !can_sleep {
        port.count(Reg::AtomicCalls);
    }
    if port.get(Reg::Capture) != 0 {
        *port.reg(Reg::Cpus) |= 1_u32.wrapping_shl(loopback_cpu());
        let odd = flags != 0 || reply.iter().any(|&byte| byte != 0);
        let meta = Meta {
            len: len as u32,
            out_size: *out_size as u32,
            ..describe(wc, port_num)
        };
        port.record(
            meta,
            odd,
            &Frame {
                grh,
                parts: &[request],
            },
        );
    }

    let result = port.answer(&hca.shape, request, reply);
    *out_pkey_index = port.get(Reg::ReplyPkeyIndex) as u16;
    if port.get(Reg::ReplyLen) != 0 {
        *out_size = reply.len().min(port.get(Reg::ReplyLen) as usize);
    }
    let trap_to = (can_sleep && hca.has(shape::TRAPPING) && port.forces(request))
        .then(|| port.get(Reg::SmLid));
    let delay = port.get(Reg::ForcedDelay) * u32::from(can_sleep && port.forces(request));
    drop(state);

    linger(hca, port_num, delay);
    if let Some(sm_lid) = trap_to {
        fsleep(Delta::from_millis(1));
        if let Some(agent) = &*hca.network().trap_agent.lock() {
            // A test notices the missing trap.
            let _ = agent.send(sm_lid as u16);
        }
    }
    result as c_int
}
