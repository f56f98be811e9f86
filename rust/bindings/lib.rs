// SPDX-License-Identifier: GPL-2.0

//! Generated bindings for `rdma/*.h`, which the kernel's own bindings leave out.

#![allow(
    clippy::all,
    clippy::as_underscore,
    clippy::cast_lossless,
    clippy::ptr_as_ptr,
    clippy::ref_as_ptr,
    clippy::undocumented_unsafe_blocks,
    improper_ctypes,
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]

pub use kernel::bindings::{
    attribute, attribute_group, class, completion, delayed_work, device, device_attribute, file,
    file_operations, inode, kmem_cache, kobject, list_head, mm_struct, module, mutex, net, page,
    rw_semaphore, scatterlist, sg_table, spinlock, spinlock_t, task_struct, timer_list,
    vm_area_struct, work_struct, workqueue_struct, xarray,
};
use pin_init::Zeroable;

// SAFETY: The type only wraps `Storage`, for which zero is valid.
unsafe impl<Storage: Zeroable> Zeroable for __BindgenBitfieldUnit<Storage> {}

include!(env!("RDMA_BINDINGS"));
