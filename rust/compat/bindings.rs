// SPDX-License-Identifier: GPL-2.0

//! The kernel's C bindings. Those that it lacks come from our own run of bindgen.

pub use kernel::bindings::*;

#[cfg(lacks_ktime_get_real)]
pub use crate::sys::compat_ktime_get_real as ktime_get_real;
#[cfg(lacks_irq_work)]
pub use crate::sys::irq_work;
#[cfg(lacks_cdev)]
pub use crate::sys::{cdev, cdev_device_add, cdev_device_del, cdev_init};
#[cfg(lacks_miscdevice)]
pub use crate::sys::{misc_deregister, misc_register, miscdevice, MISC_DYNAMIC_MINOR};
#[cfg(lacks_poll)]
pub use {
    crate::sys::{POLLERR, POLLHUP, POLLIN, POLLOUT, POLLRDNORM, POLLWRNORM},
    kernel::bindings::poll_table_struct as poll_table,
};

/// `enum dma_data_direction`, as a type of its own.
#[cfg(lacks_dma_direction)]
#[allow(non_camel_case_types)]
#[derive(Clone, Copy)]
pub struct dma_data_direction(pub u32);

#[cfg(lacks_dma_direction)]
#[allow(missing_docs, clippy::unnecessary_cast)]
impl dma_data_direction {
    pub const DMA_BIDIRECTIONAL: Self = Self(dma_data_direction_DMA_BIDIRECTIONAL as u32);
    pub const DMA_TO_DEVICE: Self = Self(dma_data_direction_DMA_TO_DEVICE as u32);
    pub const DMA_FROM_DEVICE: Self = Self(dma_data_direction_DMA_FROM_DEVICE as u32);
}
