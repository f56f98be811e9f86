// SPDX-License-Identifier: GPL-2.0

//! The special QPs, with send and receive buffers that are mapped for DMA once.

mod chain;
mod dma;
mod receive;
mod routes;
mod send;

pub use receive::{NoPacket, ReceiveQueue, Reception, BATCH};
pub use routes::{NoRoute, RouteHandle};
pub use send::{Refused, SendDone, SendQueue, Target};

use crate::{
    address::{Address, Ah},
    device::Port,
    os::thread::Waker,
    sys,
};
use core::ptr::{null_mut, NonNull};
use dma::Slots;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::{
        atomic::{AtomicFlag, Relaxed},
        Arc, SetOnce,
    },
};
use mad_proto::wire::Qp;

/// The Q_Key of QP1.
const GSI_QKEY: u32 = 0x8001_0000;

/// A protection domain.
pub struct Pd {
    raw: NonNull<sys::ib_pd>,
    port: Port,
}

// SAFETY: Verbs objects may be used and destroyed from any thread.
unsafe impl Send for Pd {}
// SAFETY: As above, and drivers do their own locking.
unsafe impl Sync for Pd {}

impl Pd {
    /// Allocates one for `port`.
    pub fn new(port: &Port) -> Result<Arc<Self>> {
        // SAFETY: The port is alive, and the name is a static C string.
        let raw = unsafe { sys::__ib_alloc_pd(port.raw_device(), 0, c"ib_core".as_char_ptr()) };
        let pd = Self {
            raw: non_null(raw)?,
            port: port.clone(),
        };
        Ok(Arc::new(pd, GFP_KERNEL)?)
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: Its QPs each held a reference to it.
        unsafe { sys::ib_dealloc_pd_user(self.raw.as_ptr(), null_mut()) };
    }
}

/// What the callbacks of a QP and of its CQs reach. They may run in any context.
struct Signals {
    waker: Arc<Waker>,
    failed: AtomicFlag,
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
        // SAFETY: The driver passes a valid event, and the QP's CQs hold the signals.
        let (event, this) = unsafe { ((*event).event, &*context.cast::<Self>()) };
        if let sys::IB_EVENT_QP_FATAL | sys::IB_EVENT_QP_REQ_ERR | sys::IB_EVENT_QP_ACCESS_ERR =
            event
        {
            this.failed.store(true, Relaxed);
            this.waker.wake();
        }
    }
}

/// A completion queue that wakes a thread when it is armed.
struct Cq {
    raw: NonNull<sys::ib_cq>,
    signals: Arc<Signals>,
}

impl Cq {
    fn new(port: &Port, depth: u32, vector: u32, signals: &Arc<Signals>) -> Result<Self> {
        let device = port.raw_device();
        // SAFETY: The port is alive, and its number of vectors is fixed.
        let vectors = unsafe { (*device).num_comp_vectors } as u32;
        let attributes = sys::ib_cq_init_attr {
            cqe: depth,
            comp_vector: vector.checked_rem(vectors).unwrap_or(0),
            flags: 0,
        };
        let (context, name) = (
            Arc::as_ptr(signals).cast_mut().cast(),
            c"ib_core".as_char_ptr(),
        );
        // SAFETY: The port is alive, and the result keeps `context` alive.
        let raw = unsafe {
            sys::__ib_create_cq(
                device,
                Some(Signals::completion),
                None,
                context,
                &attributes,
                name,
            )
        };
        Ok(Self {
            raw: non_null(raw)?,
            signals: signals.clone(),
        })
    }

    /// Takes completions, and tells how many.
    #[inline]
    fn poll(&self, port: &Port, into: &mut [sys::ib_wc; BATCH]) -> usize {
        let Some(poll) = port.operations().poll_cq else {
            return 0;
        };
        // SAFETY: The CQ is this port's, and `into` has room for `BATCH` completions.
        let count = unsafe { poll(self.raw.as_ptr(), BATCH as c_int, into.as_mut_ptr()) };
        count.try_into().unwrap_or(0)
    }

    /// Asks for a wake-up at the next completion, and tells whether one has been missed.
    #[inline]
    fn arm(&self, port: &Port) -> bool {
        let flags = sys::IB_CQ_NEXT_COMP | sys::IB_CQ_REPORT_MISSED_EVENTS;
        let arm = port.operations().req_notify_cq;
        // SAFETY: The CQ is this port's.
        arm.is_some_and(|arm| unsafe { arm(self.raw.as_ptr(), flags) } > 0)
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: Its QP is destroyed first. No callback runs once this returns.
        unsafe { sys::ib_destroy_cq_user(self.raw.as_ptr(), null_mut()) };
    }
}

/// The sizes of a QP's queues.
#[derive(Clone, Copy)]
pub struct Depths {
    /// The send queue's.
    pub send: u32,
    /// The receive queue's.
    pub receive: u32,
}

/// QP0 or QP1 of a port.
///
/// Sends complete on a CQ of their own, so that they can go without an interrupt.
pub struct QueuePair {
    raw: NonNull<sys::ib_qp>,
    kind: Qp,
    lkey: u32,
    // These go after the QP, when the device has finished with them.
    send_cq: Cq,
    receive_cq: Cq,
    send_slots: Slots,
    receive_slots: Slots,
    /// What the send queue leaves when it is dropped.
    routes: SetOnce<routes::Routes>,
    pd: Arc<Pd>,
}

// SAFETY: Verbs objects may be used and destroyed from any thread.
unsafe impl Send for QueuePair {}
// SAFETY: Drivers do their own locking, and each slot is touched only by its one queue.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    /// Creates the QP, ready to send. [`ReceiveQueue::refill`] lets it receive.
    pub fn create(
        pd: &Arc<Pd>,
        kind: Qp,
        depths: Depths,
        waker: &Arc<Waker>,
    ) -> Result<(Arc<Self>, SendQueue, ReceiveQueue)> {
        let port = &pd.port;
        let signals = Signals {
            waker: waker.clone(),
            failed: AtomicFlag::new(false),
        };
        let signals = Arc::new(signals, GFP_KERNEL)?;
        let receive_size = port.mad_size().saturating_add(crate::address::GRH_SIZE);
        let send_slots = Slots::new(port, depths.send, port.mad_size(), dma::TO_DEVICE)?;
        let receive_slots = Slots::new(port, depths.receive, receive_size, dma::FROM_DEVICE)?;
        let send_cq = Cq::new(port, depths.send, kind as u32, &signals)?;
        let receive_cq = Cq::new(port, depths.receive, kind as u32, &signals)?;

        let mut attributes: sys::ib_qp_init_attr = pin_init::zeroed();
        attributes.event_handler = Some(Signals::event);
        attributes.qp_context = Arc::as_ptr(&signals).cast_mut().cast();
        attributes.send_cq = send_cq.raw.as_ptr();
        attributes.recv_cq = receive_cq.raw.as_ptr();
        attributes.cap.max_send_wr = depths.send;
        attributes.cap.max_recv_wr = depths.receive;
        // Sends use one, but drivers size their inline headers for the two that they have always had.
        attributes.cap.max_send_sge = 2;
        attributes.cap.max_recv_sge = 1;
        attributes.sq_sig_type = sys::IB_SIGNAL_ALL_WR;
        attributes.qp_type = qp_type(kind);
        attributes.port_num = port.number();
        // SAFETY: The domain and the CQs are alive, and the result keeps them so.
        let (raw, lkey) = unsafe {
            let raw = sys::rdma_helper_create_qp(pd.raw.as_ptr(), &raw mut attributes);
            (non_null(raw)?, pd.raw.as_ref().local_dma_lkey)
        };
        let qp = Self {
            raw,
            kind,
            lkey,
            send_cq,
            receive_cq,
            send_slots,
            receive_slots,
            routes: SetOnce::new(),
            pd: pd.clone(),
        };
        let qp = Arc::new(qp, GFP_KERNEL)?;
        qp.start()?;
        Ok((
            qp.clone(),
            SendQueue::new(qp.clone())?,
            ReceiveQueue::new(qp)?,
        ))
    }

    /// The C QP.
    #[inline]
    pub fn as_raw(&self) -> *mut sys::ib_qp {
        self.raw.as_ptr()
    }

    /// Its port.
    #[inline]
    pub fn port(&self) -> &Port {
        &self.pd.port
    }

    /// Makes an address handle for this QP. May sleep.
    ///
    /// # Safety
    ///
    /// The QP must outlive it. A lease on the port does not ensure that inside ib_core.
    pub unsafe fn ah(&self, address: &Address) -> Result<Ah> {
        // SAFETY: Only the MAD layer can create a special QP, so this is its domain.
        unsafe { Ah::new(self.pd.raw.as_ptr(), self.port(), address) }
    }

    /// Makes an address handle for [`SendQueue::add_route`]. May sleep.
    pub fn route(&self, address: &Address) -> Result<RouteHandle<'_>> {
        Ok(RouteHandle {
            qp: self,
            address: *address,
            // SAFETY: It is dropped during this borrow, or else is kept in `routes`.
            ah: unsafe { self.ah(address) }?,
        })
    }

    /// Whether the device has reported a fatal error since the last [`Self::reset`].
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.send_cq.signals.failed.load(Relaxed)
    }

    /// Lets the QP send again after a send has failed. May sleep.
    pub fn resume(&self) -> Result {
        self.modify(sys::IB_QPS_RTS, sys::IB_QP_CUR_STATE, |attributes| {
            attributes.cur_qp_state = sys::IB_QPS_SQE;
        })
    }

    /// Takes every work request away from the device. May sleep.
    ///
    /// The result lets the queues have their slots back. [`Reset::restart`] must follow.
    pub fn reset(&self) -> Result<Reset<'_>> {
        self.modify(sys::IB_QPS_RESET, 0, |_| {})?;
        self.send_cq.signals.failed.store(false, Relaxed);
        Ok(Reset(self))
    }

    /// Takes a QP that is new or reset to the ready-to-send state. May sleep.
    fn start(&self) -> Result {
        let mut pkey_index = 0;
        let (device, number) = (self.port().raw_device(), self.port().number());
        // SAFETY: The port is alive. If it lacks the default partition, the index stays 0.
        unsafe { sys::ib_find_pkey(device, number, 0xffff, &raw mut pkey_index) };
        self.modify(
            sys::IB_QPS_INIT,
            sys::IB_QP_PKEY_INDEX | sys::IB_QP_QKEY,
            |attributes| {
                attributes.pkey_index = pkey_index;
                attributes.qkey = if self.kind == Qp::Gsi { GSI_QKEY } else { 0 };
            },
        )?;
        self.modify(sys::IB_QPS_RTR, 0, |_| {})?;
        self.modify(sys::IB_QPS_RTS, sys::IB_QP_SQ_PSN, |_| {})
    }

    fn modify(&self, state: u32, mask: u32, fill: impl FnOnce(&mut sys::ib_qp_attr)) -> Result {
        let mut attributes: sys::ib_qp_attr = pin_init::zeroed();
        attributes.qp_state = state;
        fill(&mut attributes);
        let mask = (mask | sys::IB_QP_STATE) as c_int;
        // SAFETY: The QP is alive, and `attributes` is valid.
        to_result(unsafe { sys::ib_modify_qp(self.as_raw(), &raw mut attributes, mask) })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: The QP is alive. It is not drained: that would post a send without an address.
        unsafe { sys::ib_destroy_qp_user(self.as_raw(), null_mut()) };
    }
}

/// Shows that a QP has been reset, so that the device owns none of its slots.
pub struct Reset<'a>(&'a QueuePair);

impl Reset<'_> {
    /// Takes the QP back into service, after which the device may own slots again. May sleep.
    pub fn restart(self) -> Result {
        self.0.start()
    }

    fn is_of(&self, qp: &QueuePair) -> bool {
        core::ptr::eq(self.0, qp)
    }
}

/// The C name of a QP's type.
pub fn qp_type(qp: Qp) -> sys::ib_qp_type {
    match qp {
        Qp::Smi => sys::IB_QPT_SMI,
        Qp::Gsi => sys::IB_QPT_GSI,
    }
}

fn non_null<T>(raw: *mut T) -> Result<NonNull<T>> {
    NonNull::new(from_err_ptr(raw)?).ok_or(ENOMEM)
}

/// The id of a work request: its slot, and how many resets came before it.
#[inline]
fn work_id(epoch: u32, slot: u16) -> u64 {
    (u64::from(epoch) << 32) | u64::from(slot)
}

/// The slot that a completion is for, unless it dates from before a reset.
#[inline]
fn slot_of(wc: &sys::ib_wc, epoch: u32) -> Option<u16> {
    // SAFETY: Any bits are a valid `u64`.
    let id = unsafe { wc.__bindgen_anon_1.wr_id };
    (id == work_id(epoch, id as u16)).then_some(id as u16)
}
