// SPDX-License-Identifier: GPL-2.0

//! Posts work requests, and reports their completions.

use super::queue_pair::qp_parts;
use super::{cq_parts, signal_of, Ah};
use crate::abi::{shape, GRH_LEN};
use crate::device::{errno, Hca, LOCAL_DMA_LKEY, MAX_SGE};
use crate::queues::{Completion, Receive};
use crate::strict::Uses;
use crate::wire::{Buffer, SendRequest};
use core::slice;
use core::sync::atomic::Ordering::SeqCst;
use kernel::prelude::*;
use rdma_bindings as ib;

/// Runs `post` on a send work request.
///
/// # Safety
///
/// `wr` is being posted on QP0 or QP1 of one of our devices.
unsafe fn with_send(
    wr: *const ib::ib_send_wr,
    post: impl FnOnce(&SendRequest<'_>) -> Result,
) -> Result {
    // SAFETY: Those QPs take `ib_ud_wr`s, with our address handles, and both members of the union
    // are 64 plain bits.
    let (ud, ah, wr_id) = unsafe {
        let ud = &*wr.cast::<ib::ib_ud_wr>();
        (
            ud,
            ud.ah.cast::<Ah>().as_ref(),
            ud.wr.__bindgen_anon_1.wr_id,
        )
    };
    let mut parts: [&[u8]; MAX_SGE] = [&[]; MAX_SGE];
    let parts = parts.get_mut(..ud.wr.num_sge as usize).ok_or(EINVAL)?;
    if ud.wr.opcode != ib::IB_WR_SEND {
        return Err(EINVAL);
    }
    let mut keys_fit = true;
    for (i, part) in parts.iter_mut().enumerate() {
        // SAFETY: The list has `num_sge` entries. With virtual DMA each has a kernel address, whose
        // bytes the poster leaves alone until the completion.
        unsafe {
            let sge = &*ud.wr.sg_list.add(i);
            keys_fit &= sge.lkey == LOCAL_DMA_LKEY;
            if sge.length != 0 {
                *part = slice::from_raw_parts(sge.addr as *const u8, sge.length as usize);
            }
        }
    }
    post(&SendRequest {
        wr_id,
        signalled: ud.wr.send_flags & ib::IB_SEND_SIGNALED != 0,
        route: ah.filter(|_| keys_fit).map(|ah| &ah.attr),
        remote_qpn: ud.remote_qpn,
        qkey: ud.remote_qkey,
        pkey_index: ud.pkey_index,
        port_num: ud.port_num,
        uses: Uses {
            buffer: parts.first().map_or(0, |part| part.as_ptr() as usize),
            ah: ud.ah as usize,
        },
        parts,
    })
}

/// # Safety
///
/// The arguments are what ib_core promises to `post_send`.
pub(super) unsafe extern "C" fn post_send(
    qp: *mut ib::ib_qp,
    wr: *const ib::ib_send_wr,
    bad: *mut *const ib::ib_send_wr,
) -> c_int {
    // SAFETY: The caller passes a QP of our device.
    let (hca, id) = unsafe { qp_parts(qp) };
    let network = hca.network();
    let mut state = network.state.lock();
    // SAFETY: The caller passes a work request, and a place for the bad one.
    unsafe {
        let result = (state.require(id.port, (*wr).next.is_null(), "one send in each post"))
            .and_then(|()| with_send(wr, |send| state.post_send(network, id, send)));
        errno(result.inspect_err(|_| *bad = wr))
    }
}

/// # Safety
///
/// `wr` is being posted.
unsafe fn receive_of(wr: &ib::ib_recv_wr) -> Result<Receive> {
    // SAFETY: The list has the one entry that is read, and both members of the union are 64 plain
    // bits. The queue drops the buffer when the receive completes or is discarded.
    unsafe {
        if wr.num_sge != 1 || (*wr.sg_list).lkey != LOCAL_DMA_LKEY {
            return Err(EINVAL);
        }
        Ok(Receive {
            wr_id: wr.__bindgen_anon_1.wr_id,
            buffer: Buffer::new(&*wr.sg_list),
        })
    }
}

/// # Safety
///
/// The arguments are what ib_core promises to `post_recv`.
pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ib::ib_qp,
    wr: *const ib::ib_recv_wr,
    bad: *mut *const ib::ib_recv_wr,
) -> c_int {
    // SAFETY: The caller passes a QP of our device.
    let (hca, id) = unsafe { qp_parts(qp) };
    let mut state = hca.network().state.lock();
    // SAFETY: The caller passes a work request, and a place for the bad one.
    unsafe {
        let result = (state.require(id.port, (*wr).next.is_null(), "one receive in each post"))
            .and_then(|()| state.post_receive(id, receive_of(&*wr)?));
        errno(result.inspect_err(|_| *bad = wr))
    }
}

fn report(hca: &Hca, completion: &Completion, qp: *mut ib::ib_qp) -> ib::ib_wc {
    let meta = &completion.meta;
    let (opcode, byte_len) = match completion.sends {
        // After an error these mean nothing.
        _ if meta.status != ib::IB_WC_SUCCESS => (ib::IB_WC_RDMA_READ, u32::MAX),
        0 if hca.has(shape::SHORT_COUNT) => (ib::IB_WC_RECV, meta.len),
        0 => (ib::IB_WC_RECV, meta.len + GRH_LEN as u32),
        _ => (ib::IB_WC_SEND, 0),
    };
    let mut wc = ib::ib_wc {
        status: meta.status,
        opcode,
        byte_len,
        qp,
        src_qp: meta.src_qp,
        slid: meta.slid,
        wc_flags: meta.wc_flags as c_int,
        pkey_index: meta.pkey_index as u16,
        sl: meta.sl as u8,
        dlid_path_bits: meta.path_bits as u8,
        port_num: meta.port_num,
        vlan_id: meta.vlan_id as u16,
        ..pin_init::zeroed()
    };
    wc.__bindgen_anon_1.wr_id = completion.wr_id;
    wc
}

/// # Safety
///
/// The arguments are what ib_core promises to `poll_cq`.
pub(super) unsafe extern "C" fn poll_cq(
    cq: *mut ib::ib_cq,
    room: c_int,
    wcs: *mut ib::ib_wc,
) -> c_int {
    // SAFETY: The caller passes a CQ of our device.
    let ((hca, index), signal) = unsafe { (cq_parts(cq), signal_of(cq)) };
    if !signal.pending.load(SeqCst) {
        return 0;
    }
    let mut state = hca.network().state.lock();
    for polled in 0..room {
        let Some((completion, qp)) = state.poll(index) else {
            return polled;
        };
        // SAFETY: The caller passes an array of `room` entries.
        unsafe {
            wcs.add(polled as usize)
                .write(report(hca, &completion, qp.0))
        };
    }
    room
}

/// Arms the CQ for the next completion only: one that is already there raises no interrupt.
///
/// # Safety
///
/// The arguments are what ib_core promises to `req_notify_cq`.
pub(super) unsafe extern "C" fn req_notify_cq(
    cq: *mut ib::ib_cq,
    flags: ib::ib_cq_notify_flags,
) -> c_int {
    // SAFETY: The caller passes a CQ of our device.
    let signal = unsafe { signal_of(cq) };
    // No MAD asks for a solicited event.
    if flags & ib::IB_CQ_NEXT_COMP != 0 {
        signal.armed.store(true, SeqCst);
    }
    (flags & ib::IB_CQ_REPORT_MISSED_EVENTS != 0 && signal.pending.load(SeqCst)).into()
}
