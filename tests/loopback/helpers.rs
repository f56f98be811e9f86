// SPDX-License-Identifier: GPL-2.0

//! The C functions that no bindings crate declares.

use kernel::bindings::irq_work;
use kernel::prelude::*;
use rdma_bindings::ib_device;

#[allow(improper_ctypes)]
unsafe extern "C" {
    pub(crate) safe fn loopback_alloc_device(size: usize) -> *mut ib_device;
    pub(crate) fn loopback_make_switch(device: *mut ib_device) -> c_int;
    pub(crate) fn loopback_init_interrupt(
        work: *mut irq_work,
        handler: unsafe extern "C" fn(*mut irq_work),
    );
    pub(crate) safe fn loopback_can_sleep() -> bool;
    pub(crate) safe fn loopback_cpu() -> u32;
    pub(crate) safe fn loopback_interrupts_were_on() -> bool;
    pub(crate) fn loopback_end_probe();
    pub(crate) fn irq_work_queue(work: *mut irq_work) -> bool;
    pub(crate) fn irq_work_sync(work: *mut irq_work);
}
