// SPDX-License-Identifier: GPL-2.0

//! The verbs that a MAD layer uses: turns ib_core's structures into calls on the network's state.

use crate::abi::Reg;
use crate::device::{errno, Hca, MAX_QUEUE};
use crate::helpers::{irq_work_queue, irq_work_sync, loopback_init_interrupt};
use crate::queues::Cq;
use crate::ring::Ring;
use core::mem::offset_of;
use core::sync::atomic::{
    AtomicBool,
    Ordering::{Relaxed, SeqCst},
};
use kernel::bindings::irq_work;
use kernel::prelude::*;
use rdma_bindings as ib;

mod queue_pair;
mod work;

pub(crate) use queue_pair::QpHandle;

pub(crate) fn install(ops: &mut ib::ib_device_ops) {
    ops.size_ib_pd = size_of::<ib::ib_pd>();
    ops.alloc_pd = Some(alloc_pd);
    ops.dealloc_pd = Some(dealloc_pd);
    ops.size_ib_ah = size_of::<Ah>();
    ops.create_ah = Some(create_ah);
    ops.query_ah = Some(query_ah);
    ops.destroy_ah = Some(destroy_ah);
    ops.size_ib_cq = size_of::<DriverCq>();
    ops.create_cq = Some(create_cq);
    ops.destroy_cq = Some(destroy_cq);
    ops.size_ib_qp = size_of::<ib::ib_qp>();
    ops.create_qp = Some(queue_pair::create);
    ops.modify_qp = Some(queue_pair::modify);
    ops.query_qp = Some(queue_pair::query);
    ops.destroy_qp = Some(queue_pair::destroy);
    ops.post_send = Some(work::post_send);
    ops.post_recv = Some(work::post_recv);
    ops.poll_cq = Some(work::poll_cq);
    ops.req_notify_cq = Some(work::req_notify_cq);
    // ib_core offers a device to its clients only if these exist.
    ops.get_dma_mr = Some(get_dma_mr);
    // SAFETY: Its arguments differ between series. `get_dma_mr` reads none, and has the same result.
    ops.reg_user_mr = unsafe { core::mem::transmute_copy(&ops.get_dma_mr) };
    ops.dereg_mr = Some(dereg_mr);
    // And it moves one to another network namespace only if this does.
    ops.disassociate_ucontext = Some(disassociate_ucontext);
}

extern "C" fn disassociate_ucontext(_: *mut ib::ib_ucontext) {}

impl Hca {
    fn created(&self, result: Result) -> c_int {
        errno(result.inspect(|()| _ = self.objects.fetch_add(1, Relaxed)))
    }

    fn destroyed(&self) -> c_int {
        self.objects.fetch_sub(1, Relaxed);
        0
    }
}

/// # Safety
///
/// The arguments are what ib_core promises to `alloc_pd`.
unsafe extern "C" fn alloc_pd(pd: *mut ib::ib_pd, _: *mut ib::ib_udata) -> c_int {
    // SAFETY: ib_core passes a PD of our device.
    unsafe { Hca::of((*pd).device) }.created(Ok(()))
}

/// # Safety
///
/// The arguments are what ib_core promises to `dealloc_pd`.
unsafe extern "C" fn dealloc_pd(pd: *mut ib::ib_pd, _: *mut ib::ib_udata) -> c_int {
    // SAFETY: ib_core passes a PD of our device.
    unsafe { Hca::of((*pd).device) }.destroyed()
}

/// What ib_core allocates for each address handle.
#[repr(C)]
struct Ah {
    ib: ib::ib_ah,
    attr: ib::rdma_ah_attr,
}

/// # Safety
///
/// The arguments are what ib_core promises to `create_ah`.
unsafe extern "C" fn create_ah(
    ah: *mut ib::ib_ah,
    init: *mut ib::rdma_ah_init_attr,
    _: *mut ib::ib_udata,
) -> c_int {
    // SAFETY: ib_core passes a new `Ah` of our device, and the attributes that it has checked.
    unsafe {
        let ah = &mut *ah.cast::<Ah>();
        ah.attr = *(*init).ah_attr;
        ah.attr.grh.sgid_attr = core::ptr::null();
        let hca = Hca::of(ah.ib.device);
        let mut state = hca.network().state.lock();
        let port = state.port(hca.port_index(ah.attr.port_num));
        hca.created(port.map(|port| _ = port.count(Reg::AhsCreated)))
    }
}

/// # Safety
///
/// The arguments are what ib_core promises to `query_ah`.
unsafe extern "C" fn query_ah(ah: *mut ib::ib_ah, attr: *mut ib::rdma_ah_attr) -> c_int {
    // SAFETY: ib_core passes an `Ah` of our device, and attributes to fill in.
    unsafe { *attr = (*ah.cast::<Ah>()).attr };
    0
}

/// # Safety
///
/// The arguments are what ib_core promises to `destroy_ah`.
unsafe extern "C" fn destroy_ah(ah: *mut ib::ib_ah, _: u32) -> c_int {
    // SAFETY: ib_core passes an `Ah` of our device that nothing may use any more.
    unsafe {
        let (hca, port) = (Hca::of((*ah).device), (*ah.cast::<Ah>()).attr.port_num);
        hca.check_ah_is_unused(port, ah as usize);
        // A send that still uses it then goes to LID 0, where a test will notice.
        (*ah.cast::<Ah>()).attr = pin_init::zeroed();
        hca.destroyed()
    }
}

/// What a CQ's consumer may look at without the network's lock.
struct Signal {
    armed: AtomicBool,
    /// Set by each completion, and cleared by a poll that finds none.
    pending: AtomicBool,
}

/// What ib_core allocates for each CQ.
#[repr(C)]
struct DriverCq {
    ib: ib::ib_cq,
    interrupt: irq_work,
    signal: Signal,
    /// Its place in the network's state.
    index: u32,
}

/// The means to run a CQ's completion handler in a hard interrupt.
///
/// # Invariants
///
/// It points to an initialised `DriverCq` that has not been destroyed.
pub(crate) struct Interrupt(*mut DriverCq);

// SAFETY: Any CPU may queue an `irq_work`.
unsafe impl Send for Interrupt {}

impl Interrupt {
    fn signal(&self) -> &Signal {
        // SAFETY: By the invariant the CQ is alive.
        unsafe { &(*self.0).signal }
    }

    /// Announces a completion. `req_notify_cq` writes and reads the same flags the other way round,
    /// so one side always sees the other.
    pub(crate) fn raise_if_armed(&self) {
        self.signal().pending.store(true, SeqCst);
        if self.signal().armed.swap(false, SeqCst) {
            // SAFETY: By the invariant the work is initialised, and `destroy_cq` waits for it.
            unsafe { irq_work_queue(&raw mut (*self.0).interrupt) };
        }
    }

    pub(crate) fn drained(&self) {
        self.signal().pending.store(false, Relaxed);
    }
}

/// # Safety
///
/// Only the `irq_work` of a [`DriverCq`] may call it.
unsafe extern "C" fn interrupt(work: *mut irq_work) {
    // SAFETY: The work is part of a `DriverCq`, which `destroy_cq` keeps until this returns.
    unsafe {
        let cq = work
            .byte_sub(offset_of!(DriverCq, interrupt))
            .cast::<ib::ib_cq>();
        if let Some(handler) = (*cq).comp_handler {
            handler(cq, (*cq).cq_context);
        }
    }
}

/// # Safety
///
/// `cq` is a CQ of one of our devices, and outlives `'a`.
unsafe fn signal_of<'a>(cq: *mut ib::ib_cq) -> &'a Signal {
    // SAFETY: Our CQs are `DriverCq`s.
    unsafe { &(*cq.cast::<DriverCq>()).signal }
}

/// # Safety
///
/// `cq` is a CQ of one of our devices, and outlives `'a`.
unsafe fn cq_parts<'a>(cq: *mut ib::ib_cq) -> (&'a Hca, u32) {
    // SAFETY: Our CQs are `DriverCq`s, and their devices outlive them.
    unsafe { (Hca::of((*cq).device), (*cq.cast::<DriverCq>()).index) }
}

/// # Safety
///
/// The arguments are what ib_core promises to `create_cq`.
unsafe extern "C" fn create_cq(
    cq: *mut ib::ib_cq,
    attr: *const ib::ib_cq_init_attr,
    _: *mut ib::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: ib_core passes a new `DriverCq` of our device, and its attributes.
    let (hca, cq, size, vector) = unsafe {
        (
            Hca::of((*cq).device),
            &mut *cq.cast::<DriverCq>(),
            (*attr).cqe,
            (*attr).comp_vector,
        )
    };
    if size > MAX_QUEUE {
        return errno(Err(EINVAL));
    }
    cq.ib.cqe = size as c_int;
    // SAFETY: The work is not yet in use.
    unsafe { loopback_init_interrupt(&mut cq.interrupt, interrupt) };
    hca.created(Ring::new(size as usize).and_then(|entries| {
        let mut state = hca.network().state.lock();
        state.require(hca.shape.first_port, vector == 0, "completion vector 0")?;
        let index = state.cqs.iter().position(Option::is_none).ok_or(ENOSPC)?;
        // INVARIANT: `destroy_cq` takes it out again.
        let interrupt = Interrupt(&raw mut *cq);
        state.cqs[index] = Some(Cq {
            entries,
            interrupt,
            is_broken: false,
        });
        cq.index = index as u32;
        Ok(())
    }))
}

/// # Safety
///
/// The arguments are what ib_core promises to `destroy_cq`.
unsafe extern "C" fn destroy_cq(cq: *mut ib::ib_cq, _: *mut ib::ib_udata) -> c_int {
    // SAFETY: ib_core passes a CQ of our device.
    let (hca, index) = unsafe { cq_parts(cq) };
    let removed = hca
        .network()
        .state
        .lock()
        .cqs
        .get_mut(index as usize)
        .and_then(Option::take);
    if let Some(cq) = removed {
        // SAFETY: The work is initialised, and nothing can queue it any more.
        unsafe { irq_work_sync(&raw mut (*cq.interrupt.0).interrupt) };
    }
    hca.destroyed()
}

/// # Safety
///
/// The arguments are what ib_core promises to `get_dma_mr`.
unsafe extern "C" fn get_dma_mr(_: *mut ib::ib_pd, _: c_int) -> *mut ib::ib_mr {
    EOPNOTSUPP.to_ptr()
}

/// # Safety
///
/// The arguments are what ib_core promises to `dereg_mr`.
unsafe extern "C" fn dereg_mr(_: *mut ib::ib_mr, _: *mut ib::ib_udata) -> c_int {
    errno(Err(EINVAL))
}
