// SPDX-License-Identifier: GPL-2.0

//! Creates, modifies and destroys QP0 and QP1.

use super::cq_parts;
use crate::abi::{shape, Reg};
use crate::device::{errno, Hca, MAX_QUEUE, MAX_SGE};
use crate::network::{Network, State};
use crate::queues::{Qp, QpId};
use crate::ring::Ring;
use core::ptr::null_mut;
use kernel::prelude::*;
use rdma_bindings as ib;

/// ib_core's side of a QP. It leaves the network's state before the QP is freed.
#[derive(Clone, Copy)]
pub(crate) struct QpHandle(pub(super) *mut ib::ib_qp);

// SAFETY: A QP belongs to no thread.
unsafe impl Send for QpHandle {}

impl Network {
    /// Puts a QP in the error state as a fault would, and tells its owner.
    pub(crate) fn break_qp(&self, id: QpId) -> Result {
        let _alive = self.qp_events.lock();
        let mut state = self.state.lock();
        state.set_state(id, ib::IB_QPS_ERR)?;
        let QpHandle(qp) = state.qp(id)?.handle;
        drop(state);

        let mut event = ib::ib_event {
            event: ib::IB_EVENT_QP_FATAL,
            ..pin_init::zeroed()
        };
        event.element.qp = qp;
        // SAFETY: The QP was in the state, and `destroy` waits for `qp_events`.
        unsafe {
            event.device = (*qp).device;
            if let Some(handler) = (*qp).event_handler {
                handler(&mut event, (*qp).qp_context);
            }
        }
        Ok(())
    }

    /// Makes a QP's CQ fail as an overrun would, and tells its owner.
    pub(crate) fn break_cq(&self, id: QpId) -> Result {
        let _alive = self.qp_events.lock();
        let mut state = self.state.lock();
        let &mut Qp {
            handle, recv_cq, ..
        } = state.qp(id)?;
        state.cq(recv_cq)?.is_broken = true;
        drop(state);

        let mut event = ib::ib_event {
            event: ib::IB_EVENT_CQ_ERR,
            ..pin_init::zeroed()
        };
        // SAFETY: The QP was in the state, `destroy` waits for `qp_events`, and the CQ outlives it.
        unsafe {
            let cq = (*handle.0).recv_cq;
            (event.device, event.element.cq) = ((*cq).device, cq);
            if let Some(handler) = (*cq).event_handler {
                handler(&mut event, (*cq).cq_context);
            }
        }
        Ok(())
    }

    /// Destroys a QP that [`Reg::FailDestroy`] has made its owner leave behind, with its CQ and PD.
    ///
    /// # Safety
    ///
    /// The QP's device has been unregistered, but not yet freed.
    pub(crate) unsafe fn clear_up(&self, id: QpId) -> Result {
        let mut state = self.state.lock();
        *state.port(id.port)?.reg(Reg::FailDestroy) = 0;
        let QpHandle(qp) = state.qp(id)?.handle;
        drop(state);
        // SAFETY: The owner has gone with the device, so nothing else uses these.
        unsafe {
            let (cq, pd) = ((*qp).recv_cq, (*qp).pd);
            ib::ib_destroy_qp_user(qp, null_mut());
            ib::ib_destroy_cq_user(cq, null_mut());
            if (*pd).usecnt.counter == 0 {
                ib::ib_dealloc_pd_user(pd, null_mut());
            }
        }
        Ok(())
    }
}

impl State {
    fn take_command(&mut self, port: u32) -> Result {
        let port = self.port(port)?;
        if port.get(Reg::FailCommands) == 0 {
            return Ok(());
        }
        port.count(Reg::FailedCommands);
        Err(EIO)
    }
}

/// # Safety
///
/// `qp` is a QP of one of our devices, and outlives `'a`.
pub(super) unsafe fn qp_parts<'a>(qp: *mut ib::ib_qp) -> (&'a Hca, QpId) {
    // SAFETY: A QP's device outlives it.
    let (hca, port, qpn) = unsafe { (Hca::of((*qp).device), (*qp).port, (*qp).qp_num) };
    (
        hca,
        QpId {
            port: hca.port_index(port),
            qpn,
        },
    )
}

fn add(hca: &Hca, id: QpId, handle: QpHandle, init: &ib::ib_qp_init_attr) -> Result {
    if hca.has(shape::LAST_QP_FAILS)
        && id
            == (QpId {
                port: hca.port_index(hca.shape.ports),
                qpn: 1,
            })
    {
        return Err(ENOMEM);
    }
    let cap = init.cap;
    if cap.max_send_wr.max(cap.max_recv_wr) > MAX_QUEUE
        || cap.max_send_sge as usize > MAX_SGE
        || cap.max_recv_sge > 1
    {
        return Err(EINVAL);
    }
    // SAFETY: The CQs of a QP are of its device, and outlive it.
    let (send_cq, recv_cq) = unsafe { (cq_parts(init.send_cq).1, cq_parts(init.recv_cq).1) };
    let qp = Qp {
        handle,
        state: ib::IB_QPS_RESET,
        qkey: 0,
        pkey_index: 0,
        signal_all: init.sq_sig_type == ib::IB_SIGNAL_ALL_WR,
        send_cq,
        recv_cq,
        cap,
        sends: 0,
        recvs: 0,
        unsignalled: 0,
        posted: Ring::new(cap.max_recv_wr as usize)?,
        held: Ring::new(cap.max_send_wr as usize)?,
    };
    let mut state = hca.network().state.lock();
    state.take_command(id.port)?;
    state.require(id.port, send_cq == recv_cq, "one CQ for both queues")?;
    // SAFETY: As above.
    let has_room = unsafe { (*init.send_cq).cqe } as u32 >= cap.max_send_wr + cap.max_recv_wr;
    state.require(id.port, has_room, "a CQ that holds both queues")?;
    let Some(slot @ None) = state.port(id.port)?.qps.get_mut(id.qpn as usize) else {
        return Err(EBUSY);
    };
    *slot = Some(qp);
    state.port(id.port)?.count(Reg::QpsCreated);
    Ok(())
}

/// # Safety
///
/// The arguments are what ib_core promises to `create_qp`.
pub(super) unsafe extern "C" fn create(
    qp: *mut ib::ib_qp,
    init: *mut ib::ib_qp_init_attr,
    _: *mut ib::ib_udata,
) -> c_int {
    // SAFETY: ib_core passes a new QP of our device, and its attributes.
    let ((hca, id), init) = unsafe {
        (*qp).qp_num = match (*init).qp_type {
            ib::IB_QPT_SMI => 0,
            ib::IB_QPT_GSI => 1,
            _ => return errno(Err(EOPNOTSUPP)),
        };
        (qp_parts(qp), &*init)
    };
    hca.created(add(hca, id, QpHandle(qp), init))
}

fn change(hca: &Hca, id: QpId, attr: &ib::ib_qp_attr, mask: u32) -> Result {
    let mut state = hca.network().state.lock();
    state.take_command(id.port)?;
    let given = |bit| mask & bit != 0;
    if given(ib::IB_QP_STATE) && matches!(attr.qp_state, ib::IB_QPS_RESET | ib::IB_QPS_ERR) {
        let is_allowed = hca.can_reset() && attr.qp_state == ib::IB_QPS_RESET;
        state.require(id.port, is_allowed, "no move to RESET or ERR")?;
        state.port(id.port)?.count(Reg::Resets);
    }
    let qp = state.qp(id)?;
    if hca.has(shape::MLX5) && id.qpn == 1 && qp.state == ib::IB_QPS_SQE {
        return Err(EINVAL);
    }
    let next = if given(ib::IB_QP_STATE) {
        attr.qp_state
    } else {
        qp.state
    };
    if next > ib::IB_QPS_ERR || given(ib::IB_QP_CUR_STATE) && attr.cur_qp_state != qp.state {
        return Err(EINVAL);
    }
    // SAFETY: Both states are within the enumeration, and QP types 0 and 1 are SMI and GSI.
    if !unsafe { ib::ib_modify_qp_is_ok(qp.state, next, id.qpn, mask) } {
        return Err(EINVAL);
    }
    if given(ib::IB_QP_QKEY) {
        qp.qkey = attr.qkey;
    }
    if given(ib::IB_QP_PKEY_INDEX) {
        qp.pkey_index = attr.pkey_index;
    }
    state.set_state(id, next)
}

/// # Safety
///
/// The arguments are what ib_core promises to `modify_qp`.
pub(super) unsafe extern "C" fn modify(
    qp: *mut ib::ib_qp,
    attr: *mut ib::ib_qp_attr,
    mask: c_int,
    _: *mut ib::ib_udata,
) -> c_int {
    // SAFETY: ib_core passes a QP of our device, and its caller's attributes.
    let ((hca, id), attr) = unsafe { (qp_parts(qp), &*attr) };
    errno(change(hca, id, attr, mask as u32))
}

/// # Safety
///
/// The arguments are what ib_core promises to `query_qp`.
pub(super) unsafe extern "C" fn query(
    qp: *mut ib::ib_qp,
    attr: *mut ib::ib_qp_attr,
    _: c_int,
    _: *mut ib::ib_qp_init_attr,
) -> c_int {
    // SAFETY: ib_core passes a QP of our device, and attributes to fill in.
    let ((hca, id), attr) = unsafe { (qp_parts(qp), &mut *attr) };
    errno(hca.network().state.lock().qp(id).map(|qp| {
        (attr.qp_state, attr.cur_qp_state) = (qp.state, qp.state);
        (attr.qkey, attr.pkey_index, attr.cap) = (qp.qkey, qp.pkey_index, qp.cap);
    }))
}

/// # Safety
///
/// The arguments are what ib_core promises to `destroy_qp`.
pub(super) unsafe extern "C" fn destroy(qp: *mut ib::ib_qp, _: *mut ib::ib_udata) -> c_int {
    // SAFETY: ib_core passes a QP of our device.
    let (hca, id) = unsafe { qp_parts(qp) };
    let _no_events = hca.network().qp_events.lock();
    let mut state = hca.network().state.lock();
    if state
        .port(id.port)
        .is_ok_and(|port| port.get(Reg::FailDestroy) != 0)
    {
        return errno(Err(EIO));
    }
    let _ = state.set_state(id, ib::IB_QPS_RESET);
    let removed = state
        .port(id.port)
        .ok()
        .and_then(|port| port.qps.get_mut(id.qpn as usize)?.take());
    drop(state);
    drop(removed);
    hca.destroyed()
}
