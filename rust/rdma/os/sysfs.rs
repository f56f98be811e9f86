// SPDX-License-Identifier: GPL-2.0

//! A folder of numbers under a port in sysfs.

use crate::{device::Port, sys};
use core::ptr::{null, null_mut};
use kernel::{bindings, error::to_result, prelude::*, str::CString, sync::Arc};

/// What the folder shows.
pub trait Numbers: Send + Sync + 'static {
    /// The value in file number `index`.
    fn read(&self, index: usize) -> u64;
}

#[repr(C)]
struct File<T> {
    raw: sys::ib_port_attribute,
    name: CString,
    index: usize,
    numbers: Arc<T>,
}

/// The folder. Dropping it waits for its readers.
///
/// # Invariants
///
/// `group` is registered on `port`, and points into the vectors, which no longer change.
pub struct Folder<T: Numbers> {
    port: Port,
    group: KBox<bindings::attribute_group>,
    _pointers: KVec<*mut bindings::attribute>,
    _files: KVec<File<T>>,
}

// SAFETY: The pointers are to memory that the folder owns, and sysfs works from any thread.
unsafe impl<T: Numbers> Send for Folder<T> {}
// SAFETY: A shared reference gives access to nothing.
unsafe impl<T: Numbers> Sync for Folder<T> {}

impl<T: Numbers> Folder<T> {
    /// Creates the folder `name`, with a file for each of `files`.
    pub fn new(
        port: &Port,
        name: &'static CStr,
        files: impl Iterator<Item = Result<CString>>,
        numbers: Arc<T>,
    ) -> Result<Self> {
        let mut list = KVec::new();
        for (index, name) in files.enumerate() {
            let file = File {
                raw: pin_init::zeroed(),
                name: name?,
                index,
                numbers: numbers.clone(),
            };
            list.push(file, GFP_KERNEL)?;
        }
        let mut pointers = KVec::new();
        for file in &mut list {
            file.raw.attr.name = file.name.as_char_ptr();
            file.raw.attr.mode = 0o444;
            file.raw.show = Some(Self::show);
            // SAFETY: The attribute is valid, and not yet registered.
            unsafe { sys::rdma_helper_sysfs_attr_init(&raw mut file.raw.attr) };
            pointers.push(core::ptr::from_mut(file).cast(), GFP_KERNEL)?;
        }
        pointers.push(null_mut(), GFP_KERNEL)?;
        let mut group = KBox::new(pin_init::zeroed::<bindings::attribute_group>(), GFP_KERNEL)?;
        group.name = name.as_char_ptr();
        // SAFETY: The group is valid, and not yet registered.
        unsafe { sys::rdma_helper_set_attrs(&raw mut *group, pointers.as_mut_ptr()) };
        let groups = &mut [&raw const *group, null()];
        // SAFETY: The port is alive, and the group stays in place until it is unregistered.
        to_result(unsafe {
            sys::ib_port_register_client_groups(
                port.raw_device(),
                port.number(),
                groups.as_mut_ptr(),
            )
        })?;
        Ok(Self {
            port: port.clone(),
            group,
            _pointers: pointers,
            _files: list,
        })
    }

    /// # Safety
    ///
    /// `attribute` must be that of a registered `File<T>`, and `page` a sysfs buffer.
    unsafe extern "C" fn show(
        _device: *mut sys::ib_device,
        _port: u32,
        attribute: *mut sys::ib_port_attribute,
        page: *mut c_char,
    ) -> isize {
        // SAFETY: The attribute is the first field of its file, which outlives its registration.
        let file = unsafe { &*attribute.cast::<File<T>>() };
        let value = file.numbers.read(file.index);
        // SAFETY: The format takes one `u64`.
        unsafe { bindings::sysfs_emit(page, c"%llu\n".as_char_ptr(), value) as isize }
    }
}

impl<T: Numbers> Drop for Folder<T> {
    fn drop(&mut self) {
        let (device, number) = (self.port.raw_device(), self.port.number());
        let groups = &mut [&raw const *self.group, null()];
        // SAFETY: By the invariant, the group is registered on this port.
        unsafe { sys::ib_port_unregister_client_groups(device, number, groups.as_mut_ptr()) }
    }
}
