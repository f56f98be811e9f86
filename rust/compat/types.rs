// SPDX-License-Identifier: GPL-2.0

//! Wrappers for C's types.

pub use kernel::types::*;

/// Methods of `Opaque`. A trait's cannot be `const`: in a constant, use `pin_init::zeroed`.
#[cfg(lacks_opaque)]
pub trait OpaqueMethods<T>: Sized {
    /// A value whose bytes are all zero.
    fn zeroed() -> Self;

    /// The pointer to the wrapper.
    fn cast_from(inner: *const T) -> *const Self {
        inner.cast()
    }

    /// The pointer to the value.
    fn cast_into(this: *const Self) -> *mut T {
        this.cast_mut().cast()
    }

    /// An initialiser that calls `init` on the value's place, and can fail.
    fn try_ffi_init<E>(
        init: impl FnOnce(*mut T) -> Result<(), E>,
    ) -> impl pin_init::PinInit<Self, E>;
}

#[cfg(lacks_opaque)]
impl<T> OpaqueMethods<T> for Opaque<T> {
    fn zeroed() -> Self {
        pin_init::zeroed()
    }

    fn try_ffi_init<E>(
        init: impl FnOnce(*mut T) -> Result<(), E>,
    ) -> impl pin_init::PinInit<Self, E> {
        // SAFETY: An `Opaque` may hold any bytes, so it is valid whatever `init` does.
        unsafe { pin_init::pin_init_from_closure(move |slot| init(Opaque::raw_get(slot))) }
    }
}
