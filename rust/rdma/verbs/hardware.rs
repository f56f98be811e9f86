// SPDX-License-Identifier: GPL-2.0

//! The driver's QP and CQ: creating, starting, resetting and destroying them.

use super::{
    dma::{self, Slots},
    non_null, qp_type, QueuePair, ReceiveQueue, SendQueue,
};
use crate::{address::GRH_SIZE, device::Port, os::worker::Waker, sys};
use core::{
    mem::ManuallyDrop,
    ptr::{null_mut, NonNull},
};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use mad_proto::wire::Qp;

/// The Q_Key of QP1.
const GSI_QKEY: u32 = 0x8001_0000;
/// In [`Signals::event`], stands for none.
const NO_EVENT: u32 = u32::MAX;

/// What a driver was asked to do.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// Allocating and mapping the buffers.
    Buffers,
    /// Creating the CQ.
    CreateCq,
    /// Creating the QP.
    CreateQp,
    /// Moving the QP to the state of this name.
    Enter(&'static str),
    /// Posting the first receives.
    PostReceives,
}

/// Why a QP could not be opened or reset.
#[derive(Clone, Copy, Debug)]
pub struct Failure(pub Step, pub Error);

/// How a QP that has failed can be brought back.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Remedy {
    /// By [`ReceiveQueue::reset`]. For QP0 that takes the link down, as any other way would.
    Reset,
    /// By destroying it and opening it again.
    Recreate,
}

/// An event by which the device has reported a fatal error.
#[derive(Clone, Copy, Debug)]
pub enum Alert {
    /// The CQ has overrun or failed.
    Cq,
    /// The QP has failed with this `ib_event_type`.
    Qp(u32),
}

/// What the callbacks of a QP and of its CQ reach. They may run in any context.
struct Signals {
    waker: Arc<Waker>,
    /// The latest fatal event. A CQ's error stays, since no reset of the QP mends it.
    event: Atomic<u32>,
}

impl Signals {
    /// # Safety
    ///
    /// `context` must be a live `Signals`.
    unsafe extern "C" fn completion(_cq: *mut sys::ib_cq, context: *mut c_void) {
        // SAFETY: The CQ holds a reference to its signals until it is destroyed.
        unsafe { &*context.cast::<Self>() }.waker.wake();
    }

    /// # Safety
    ///
    /// `event` must be valid, and `context` a live `Signals`.
    unsafe extern "C" fn event(event: *mut sys::ib_event, context: *mut c_void) {
        // SAFETY: The driver passes a valid event. The CQ holds the signals, and outlives the QP.
        let (event, this) = unsafe { ((*event).event, &*context.cast::<Self>()) };
        match event {
            sys::IB_EVENT_CQ_ERR => this.event.store(event, Relaxed),
            sys::IB_EVENT_QP_FATAL | sys::IB_EVENT_QP_REQ_ERR | sys::IB_EVENT_QP_ACCESS_ERR => {
                let _ = this.event.cmpxchg(NO_EVENT, event, Relaxed);
            }
            _ => return,
        }
        this.waker.wake();
    }
}

/// A completion queue that wakes a job when it is armed.
struct Cq {
    raw: NonNull<sys::ib_cq>,
    signals: ManuallyDrop<Arc<Signals>>,
}

impl Cq {
    fn new(port: &Port, depth: u32, waker: &Arc<Waker>) -> Result<Self> {
        let signals = Signals {
            waker: waker.clone(),
            event: Atomic::new(NO_EVENT),
        };
        let signals = Arc::new(signals, GFP_KERNEL)?;
        let attributes = sys::ib_cq_init_attr {
            cqe: depth,
            ..pin_init::zeroed()
        };
        // SAFETY: The port is alive, and the result keeps the signals alive.
        let raw = unsafe {
            sys::__ib_create_cq(
                port.raw_device(),
                Some(Signals::completion),
                Some(Signals::event),
                Arc::as_ptr(&signals).cast_mut().cast(),
                &attributes,
                c"ib_core".as_char_ptr(),
            )
        };
        Ok(Self {
            raw: non_null(raw)?,
            signals: ManuallyDrop::new(signals),
        })
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: The CQ is alive. The RDMA core refuses to destroy it while a QP uses it, and
        // after a success no callback runs.
        unsafe {
            if sys::ib_destroy_cq_user(self.raw.as_ptr(), null_mut()) == 0 {
                ManuallyDrop::drop(&mut self.signals);
            }
        }
    }
}

/// The driver's QP, with all that the device may use for as long as that exists.
pub(super) struct Hardware {
    pub(super) raw: NonNull<sys::ib_qp>,
    pub(super) lkey: u32,
    cq: Cq,
    pub(super) send_slots: Slots,
    pub(super) receive_slots: Slots,
    pub(super) pair: Arc<QueuePair>,
}

// SAFETY: Verbs objects may be used and destroyed from any thread.
unsafe impl Send for Hardware {}
// SAFETY: Drivers do their own locking, and each slot is touched only by its one queue.
unsafe impl Sync for Hardware {}

impl QueuePair {
    /// Creates the driver's QP, ready to send and with its receives posted. Its completions and
    /// events wake `waker`. It is destroyed when both queues are dropped. May sleep.
    pub fn open(
        this: &Arc<Self>,
        waker: &Arc<Waker>,
    ) -> Result<(SendQueue, ReceiveQueue), Failure> {
        let memory = |error| Failure(Step::Buffers, error);
        let hardware = Hardware::new(this, waker)?;
        let hardware = Arc::new(hardware, GFP_KERNEL).map_err(|_| memory(ENOMEM))?;
        let sends = SendQueue::new(hardware.clone()).map_err(memory)?;
        let mut receives = ReceiveQueue::new(hardware).map_err(memory)?;
        receives.start()?;
        Ok((sends, receives))
    }

    /// How to bring the QP back after an error. On other drivers either way may make things worse:
    /// irdma, for one, cannot leave the reset state.
    pub fn remedy(&self) -> Option<Remedy> {
        match self.port().operations().driver_id {
            sys::RDMA_DRIVER_MTHCA | sys::RDMA_DRIVER_MLX4 => Some(Remedy::Reset),
            // QP1 sends through hidden QPs, and reports their completions from a ring of its own.
            // A change of state reaches neither.
            sys::RDMA_DRIVER_MLX5 => Some(Remedy::Recreate),
            _ => None,
        }
    }

    /// Whether the driver has finished with a send's address handle when the post returns.
    pub(super) fn copies_addresses(&self) -> bool {
        matches!(
            self.port().operations().driver_id,
            sys::RDMA_DRIVER_MTHCA | sys::RDMA_DRIVER_MLX4 | sys::RDMA_DRIVER_MLX5
        )
    }
}

impl Hardware {
    fn new(pair: &Arc<QueuePair>, waker: &Arc<Waker>) -> Result<Self, Failure> {
        let (port, depths) = (pair.port(), pair.depths);
        let slots = |count, size, direction| {
            Slots::new(port, count, size, direction).map_err(|error| Failure(Step::Buffers, error))
        };
        let send_slots = slots(depths.send, port.mad_size(), dma::TO_DEVICE)?;
        // The CPU clears a receive slot before each use, which has to reach a bounce buffer too.
        let receive_size = port.mad_size().saturating_add(GRH_SIZE);
        let receive_slots = slots(depths.receive, receive_size, dma::BIDIRECTIONAL)?;
        let cq = Cq::new(port, depths.send.saturating_add(depths.receive), waker)
            .map_err(|error| Failure(Step::CreateCq, error))?;

        let mut attributes: sys::ib_qp_init_attr = pin_init::zeroed();
        attributes.event_handler = Some(Signals::event);
        attributes.qp_context = Arc::as_ptr(&cq.signals).cast_mut().cast();
        attributes.send_cq = cq.raw.as_ptr();
        attributes.recv_cq = cq.raw.as_ptr();
        attributes.cap.max_send_wr = depths.send;
        attributes.cap.max_recv_wr = depths.receive;
        // Sends use one, but drivers size their inline headers for the two that they have always had.
        attributes.cap.max_send_sge = 2;
        attributes.cap.max_recv_sge = 1;
        attributes.sq_sig_type = sys::IB_SIGNAL_ALL_WR;
        attributes.qp_type = qp_type(pair.kind);
        attributes.port_num = port.number();
        // SAFETY: The domain and the CQ are alive, and the result keeps them so.
        let (raw, lkey) = unsafe {
            let raw = sys::rdma_helper_create_qp(pair.pd.raw.as_ptr(), &raw mut attributes);
            (raw, pair.pd.raw.as_ref().local_dma_lkey)
        };
        Ok(Self {
            raw: non_null(raw).map_err(|error| Failure(Step::CreateQp, error))?,
            lkey,
            cq,
            send_slots,
            receive_slots,
            pair: pair.clone(),
        })
    }

    #[inline]
    pub(super) fn operations(&self) -> &sys::ib_device_ops {
        self.pair.port().operations()
    }

    /// Takes completions, and tells how many.
    pub(super) fn poll(&self, into: &mut [sys::ib_wc]) -> usize {
        let Some(poll) = self.operations().poll_cq else {
            return 0;
        };
        // SAFETY: The CQ is this device's, and `into` has room for so many completions.
        let count = unsafe { poll(self.cq.raw.as_ptr(), into.len() as c_int, into.as_mut_ptr()) };
        count.try_into().unwrap_or(0)
    }

    /// Asks for a wake-up at the next completion, and tells whether one has been missed.
    pub(super) fn arm(&self) -> Result<bool> {
        let flags = sys::IB_CQ_NEXT_COMP | sys::IB_CQ_REPORT_MISSED_EVENTS;
        let arm = self.operations().req_notify_cq.ok_or(EOPNOTSUPP)?;
        // SAFETY: The CQ is this device's.
        let missed = unsafe { arm(self.cq.raw.as_ptr(), flags) };
        to_result(missed).map(|()| missed > 0)
    }

    pub(super) fn alert(&self) -> Option<Alert> {
        match self.cq.signals.event.load(Relaxed) {
            NO_EVENT => None,
            sys::IB_EVENT_CQ_ERR => Some(Alert::Cq),
            event => Some(Alert::Qp(event)),
        }
    }

    /// Takes a QP that is new or reset to the ready-to-send state. May sleep.
    pub(super) fn start(&self) -> Result<(), Failure> {
        let (port, mut pkey_index) = (self.pair.port(), 0);
        // SAFETY: The port is alive. If it lacks the default partition, the index stays 0.
        unsafe {
            sys::ib_find_pkey(
                port.raw_device(),
                port.number(),
                0xffff,
                &raw mut pkey_index,
            )
        };
        let entering = |state| move |error| Failure(Step::Enter(state), error);
        let mask = sys::IB_QP_PKEY_INDEX | sys::IB_QP_QKEY;
        let init = self.modify(sys::IB_QPS_INIT, mask, |attributes| {
            attributes.pkey_index = pkey_index;
            attributes.qkey = match self.pair.kind {
                Qp::Smi => 0,
                Qp::Gsi => GSI_QKEY,
            };
        });
        init.map_err(entering("INIT"))?;
        (self.modify(sys::IB_QPS_RTR, 0, |_| {})).map_err(entering("RTR"))?;
        (self.modify(sys::IB_QPS_RTS, sys::IB_QP_SQ_PSN, |_| {})).map_err(entering("RTS"))
    }

    pub(super) fn resume(&self) -> Result {
        // The QP that has halted may be a hidden one. See `remedy`.
        if self.pair.kind == Qp::Gsi && self.operations().driver_id == sys::RDMA_DRIVER_MLX5 {
            return Err(EOPNOTSUPP);
        }
        self.modify(sys::IB_QPS_RTS, sys::IB_QP_CUR_STATE, |attributes| {
            attributes.cur_qp_state = sys::IB_QPS_SQE;
        })
    }

    pub(super) fn reset(&self) -> Result {
        if self.pair.remedy() != Some(Remedy::Reset) {
            return Err(EOPNOTSUPP);
        }
        self.modify(sys::IB_QPS_RESET, 0, |_| {})?;
        self.dismiss_alert();
        Ok(())
    }

    pub(super) fn dismiss_alert(&self) {
        if let Some(Alert::Qp(event)) = self.alert() {
            let _ = self.cq.signals.event.cmpxchg(event, NO_EVENT, Relaxed);
        }
    }

    /// Empties the CQ of a QP that is gone. mlx5 allocates a completion for each send of QP1, and
    /// frees it only when it is polled. Arming reports just those, so no entry that the card itself
    /// has written for the QP is read.
    fn discard_completions(&self) {
        if self.operations().driver_id == sys::RDMA_DRIVER_MLX5 {
            let mut one = [pin_init::zeroed()];
            while self.arm().unwrap_or(false) && self.poll(&mut one) != 0 {}
        }
    }

    fn modify(&self, state: u32, mask: u32, fill: impl FnOnce(&mut sys::ib_qp_attr)) -> Result {
        let mut attributes: sys::ib_qp_attr = pin_init::zeroed();
        attributes.qp_state = state;
        fill(&mut attributes);
        let mask = (mask | sys::IB_QP_STATE) as c_int;
        // SAFETY: The QP is alive, and `attributes` is valid.
        to_result(unsafe { sys::ib_modify_qp(self.raw.as_ptr(), &raw mut attributes, mask) })
    }
}

impl Drop for Hardware {
    fn drop(&mut self) {
        // SAFETY: The QP is alive. It is not drained: that would post a send without an address.
        let result = to_result(unsafe { sys::ib_destroy_qp_user(self.raw.as_ptr(), null_mut()) });
        if let Err(error) = result {
            let (port, number) = (self.pair.port(), self.pair.kind as u8);
            dev_err!(
                port.log(),
                "port {} QP{}: Couldn't destroy the QP, so its buffers stay allocated: {:?}\n",
                port.number(),
                number,
                error
            );
            self.send_slots.leak();
            self.receive_slots.leak();
        } else {
            self.discard_completions();
        }
    }
}

/// Shows that a QP has been reset, so that the device owns none of its slots.
pub struct Reset<'a>(pub(super) &'a mut ReceiveQueue);

impl Reset<'_> {
    /// Takes the QP back into service, after which the device may own slots again. May sleep.
    pub fn restart(self) -> Result<(), Failure> {
        self.0.start()
    }
}
