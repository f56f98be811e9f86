// SPDX-License-Identifier: GPL-2.0

//! Miscellaneous character devices that only take ioctls.

use crate::{
    bindings,
    device::Device,
    error::{from_result, to_result},
    fs::File,
    prelude::*,
    types::{ForeignOwnable, Opaque},
};
use core::marker::PhantomData;

/// How a device is registered.
pub struct MiscDeviceOptions {
    /// Its name in `/dev`.
    pub name: &'static CStr,
}

/// The operations of a device.
#[vtable]
pub trait MiscDevice: Sized {
    /// The state of an open file.
    type Ptr: ForeignOwnable + Send + Sync;

    /// Opens the device.
    fn open(file: &File, misc: &MiscDeviceRegistration<Self>) -> Result<Self::Ptr>;

    /// Handles an ioctl.
    fn ioctl(
        state: <Self::Ptr as ForeignOwnable>::Borrowed<'_>,
        file: &File,
        command: u32,
        argument: usize,
    ) -> Result<isize>;
}

/// A device. Dropping it removes the node.
///
/// # Invariants
///
/// `raw` is registered.
#[repr(transparent)]
#[pin_data(PinnedDrop)]
pub struct MiscDeviceRegistration<T> {
    #[pin]
    raw: Opaque<bindings::miscdevice>,
    _operations: PhantomData<T>,
}

// SAFETY: A misc device may be deregistered from any thread.
unsafe impl<T> Send for MiscDeviceRegistration<T> {}
// SAFETY: A shared reference gives only the `Device`, which is `Sync`.
unsafe impl<T> Sync for MiscDeviceRegistration<T> {}

impl<T: MiscDevice> MiscDeviceRegistration<T> {
    const OPERATIONS: &'static bindings::file_operations = &bindings::file_operations {
        owner: crate::own_module().as_ptr(),
        open: Some(Self::open),
        release: Some(Self::release),
        unlocked_ioctl: Some(Self::ioctl),
        ..pin_init::zeroed()
    };

    /// Registers the device.
    pub fn register(options: MiscDeviceOptions) -> impl PinInit<Self, Error> {
        let register = move |raw: *mut bindings::miscdevice| {
            // SAFETY: `raw` is valid to write, and pinned until `drop` has deregistered it.
            to_result(unsafe {
                raw.write(bindings::miscdevice {
                    minor: bindings::MISC_DYNAMIC_MINOR as c_int,
                    name: options.name.as_char_ptr(),
                    fops: Self::OPERATIONS,
                    ..pin_init::zeroed()
                });
                bindings::misc_register(raw)
            })
        };
        try_pin_init!(Self { raw <- Opaque::try_ffi_init(register), _operations: PhantomData })
    }

    /// The driver core's device.
    pub fn device(&self) -> &Device {
        // SAFETY: A registered misc device holds a reference to `this_device`.
        unsafe { Device::from_raw((*self.raw.get()).this_device) }
    }

    /// # Safety
    ///
    /// For the VFS alone, like the functions below.
    unsafe extern "C" fn open(_: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: `misc_open` has stored the device, which is a `Self`, in the new file. It holds
        // the lock that `misc_deregister` takes.
        from_result(|| unsafe {
            let state = T::open(File::from_raw_file(file), &*(*file).private_data.cast())?;
            (*file).private_data = state.into_foreign().cast_mut();
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// See [`Self::open`].
    unsafe extern "C" fn release(_: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: `open` stored the state, and this is the file's last operation.
        drop(unsafe { T::Ptr::from_foreign((*file).private_data) });
        0
    }

    /// # Safety
    ///
    /// See [`Self::open`].
    unsafe extern "C" fn ioctl(file: *mut bindings::file, command: u32, argument: usize) -> isize {
        // SAFETY: `open` stored the state, and the VFS holds the file open during the call.
        let (state, file) = unsafe {
            let state = <T::Ptr as ForeignOwnable>::borrow((*file).private_data);
            (state, File::from_raw_file(file))
        };
        T::ioctl(state, file, command, argument).unwrap_or_else(|error| error.to_errno() as isize)
    }
}

#[pinned_drop]
impl<T> PinnedDrop for MiscDeviceRegistration<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the invariant it is registered.
        unsafe { bindings::misc_deregister(self.raw.get()) }
    }
}
