// SPDX-License-Identifier: GPL-2.0

//! A miscellaneous character device with [`Operations`].

use super::fops::{Operations, Vtable};
use kernel::{bindings, error::to_result, prelude::*, sync::Arc, types::Opaque};

#[repr(C)]
struct MiscBody<T: Operations> {
    device: Opaque<bindings::miscdevice>,
    shared: Arc<T::Node>,
}

/// A device node. Dropping it removes the node, while files that are open stay open.
///
/// # Invariants
///
/// The device is registered.
pub struct Misc<T: Operations>(KBox<MiscBody<T>>);

// SAFETY: A misc device may be deregistered from any thread, and the shared state is `Send`.
unsafe impl<T: Operations> Send for Misc<T> {}

impl<T: Operations> Misc<T> {
    const OPERATIONS: &'static bindings::file_operations = &bindings::file_operations {
        open: Some(Self::open),
        ..Vtable::<T>::WITHOUT_OPEN
    };

    /// Creates the device `name`, with a node at `path` under `/dev`.
    pub fn new(
        name: &'static CStr,
        path: &'static CStr,
        mode: u16,
        shared: Arc<T::Node>,
    ) -> Result<Self> {
        let device = Opaque::new(bindings::miscdevice {
            minor: bindings::MISC_DYNAMIC_MINOR as c_int,
            name: name.as_char_ptr(),
            nodename: path.as_char_ptr(),
            fops: Self::OPERATIONS,
            mode,
            ..pin_init::zeroed()
        });
        let body = KBox::new(MiscBody { device, shared }, GFP_KERNEL)?;
        // SAFETY: The device stays in its box until `drop` has deregistered it.
        to_result(unsafe { bindings::misc_register(body.device.get()) })?;
        Ok(Self(body))
    }

    /// # Safety
    ///
    /// For the VFS alone.
    unsafe extern "C" fn open(inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: `misc_open` stored the device, which starts a body, and holds the lock that
        // `misc_deregister` takes.
        unsafe {
            let body = &*(*file).private_data.cast::<MiscBody<T>>();
            Vtable::<T>::open(&body.shared, inode, file)
        }
    }
}

impl<T: Operations> Drop for Misc<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant it is registered.
        unsafe { bindings::misc_deregister(self.0.device.get()) }
    }
}
