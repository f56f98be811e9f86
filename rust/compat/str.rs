// SPDX-License-Identifier: GPL-2.0

//! Strings, with `core`'s `CStr` in the place of the kernel's, so that `c"..."` fits.

pub use core::ffi::CStr;
use core::{fmt, ops::Deref};
pub use kernel::str::*;
use kernel::{error::Result, ffi::c_char};

/// The kernel's methods of `CStr`.
pub trait CStrExt {
    /// The string for C.
    fn as_char_ptr(&self) -> *const c_char;
}

impl CStrExt for CStr {
    fn as_char_ptr(&self) -> *const c_char {
        self.as_ptr().cast()
    }
}

/// An owned [`CStr`].
pub struct CString(kernel::str::CString);

impl CString {
    /// Formats a string. It must not contain a NUL.
    pub fn try_from_fmt(arguments: fmt::Arguments<'_>) -> Result<Self> {
        kernel::str::CString::try_from_fmt(arguments).map(Self)
    }
}

impl Deref for CString {
    type Target = CStr;

    fn deref(&self) -> &CStr {
        // SAFETY: The kernel's `CString` has one NUL, at its end.
        unsafe { CStr::from_bytes_with_nul_unchecked(self.0.as_bytes_with_nul()) }
    }
}

/// The same string, for the kernel crate's functions.
pub(crate) fn for_kernel(text: &CStr) -> &kernel::str::CStr {
    // SAFETY: A `CStr` has one NUL, at its end.
    unsafe { kernel::str::CStr::from_bytes_with_nul_unchecked(text.to_bytes_with_nul()) }
}
