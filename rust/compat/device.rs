// SPDX-License-Identifier: GPL-2.0

//! Devices, and messages that name one.

pub use kernel::device::*;

/// `Device::from_raw`.
#[cfg(lacks_device_from_raw)]
pub trait DeviceFromRaw {
    /// Borrows a device.
    ///
    /// # Safety
    ///
    /// `raw` must be a device, with a reference held on it throughout `'a`.
    unsafe fn from_raw<'a>(raw: *mut crate::bindings::device) -> &'a Self;
}

#[cfg(lacks_device_from_raw)]
impl DeviceFromRaw for Device {
    unsafe fn from_raw<'a>(raw: *mut crate::bindings::device) -> &'a Self {
        // SAFETY: `as_ref` is this function's older name, with the same requirements.
        unsafe { Device::as_ref(raw) }
    }
}

#[cfg(lacks_device_print)]
#[doc(hidden)]
pub fn print(level: &[u8; 3], device: &Device, message: core::fmt::Arguments<'_>) {
    let (device, message) = (core::ptr::from_ref(device), &raw const message);
    // SAFETY: `Device` is a transparent `struct device`, and the helper takes `fmt::Arguments`.
    unsafe { crate::sys::compat_dev_print(level[1], device.cast(), message.cast()) }
}

#[cfg(lacks_device_print)]
#[doc(hidden)]
#[macro_export]
macro_rules! dev_print {
    ($level:ident, $device:expr, $($text:tt)*) => {
        $crate::device::print($crate::bindings::$level, &$device, ::core::format_args!($($text)*))
    };
}

/// Logs an error of a device.
#[cfg(lacks_device_print)]
#[macro_export]
macro_rules! dev_err {
    ($($all:tt)*) => { $crate::dev_print!(KERN_ERR, $($all)*) };
}

/// Logs a warning about a device.
#[cfg(lacks_device_print)]
#[macro_export]
macro_rules! dev_warn {
    ($($all:tt)*) => { $crate::dev_print!(KERN_WARNING, $($all)*) };
}

/// Logs a notice about a device.
#[cfg(lacks_device_print)]
#[macro_export]
macro_rules! dev_notice {
    ($($all:tt)*) => { $crate::dev_print!(KERN_NOTICE, $($all)*) };
}

/// Logs information about a device.
#[cfg(lacks_device_print)]
#[macro_export]
macro_rules! dev_info {
    ($($all:tt)*) => { $crate::dev_print!(KERN_INFO, $($all)*) };
}

/// Logs a message about a device, in a build with debug assertions.
#[cfg(lacks_device_print)]
#[macro_export]
macro_rules! dev_dbg {
    ($($all:tt)*) => {
        if cfg!(debug_assertions) {
            $crate::dev_print!(KERN_DEBUG, $($all)*)
        }
    };
}
