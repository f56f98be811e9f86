// SPDX-License-Identifier: GPL-2.0

//! Stands in for the `pin_init` crate, where that is still a module of the kernel crate.

use core::{cell::UnsafeCell, mem::MaybeUninit};
pub use kernel::init::{
    init_array_from_fn, init_from_closure, pin_init_array_from_fn, pin_init_from_closure, Init,
    PinInit,
};
use kernel::{bindings, types::Opaque};

/// A type for which zero is a value. The kernel's trait of this name covers none of its bindings.
///
/// # Safety
///
/// All bytes being zero must be a valid value of the type.
pub unsafe trait Zeroable {}

/// The value whose bytes are all zero.
pub const fn zeroed<T: Zeroable>() -> T {
    // SAFETY: `Zeroable` promises that this is a `T`.
    unsafe { core::mem::zeroed() }
}

macro_rules! zeroable {
    ($($({$($generics:tt)*})? $type:ty,)*) => {$(
        // SAFETY: The type has any bytes as a value, or consists of integers, raw pointers, optional
        // functions and other `Zeroable` types.
        unsafe impl<$($($generics)*)?> Zeroable for $type {}
    )*};
}

zeroable! {
    bool, u8, u16, u32, u64, usize, i8, i16, i32, i64, isize,
    {T} *const T, {T} *mut T, {T} MaybeUninit<T>, {T} Opaque<T>,
    {T: Zeroable} UnsafeCell<T>, {T: Zeroable, const N: usize} [T; N],
    bindings::attribute, bindings::attribute_group, bindings::class, bindings::class_attribute,
    bindings::device_attribute, bindings::file_operations, bindings::list_head,
}
