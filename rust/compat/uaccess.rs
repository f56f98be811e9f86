// SPDX-License-Identifier: GPL-2.0

//! Userspace memory, with a type of its own for addresses.

pub use kernel::uaccess::*;
use kernel::{ffi::c_void, uaccess};

/// An address in userspace.
#[derive(Clone, Copy)]
pub struct UserPtr(usize);

impl UserPtr {
    /// From a number.
    #[inline]
    pub fn from_addr(address: usize) -> Self {
        Self(address)
    }

    /// From a C pointer.
    #[inline]
    pub fn from_ptr(pointer: *mut c_void) -> Self {
        Self(pointer as usize)
    }

    /// As a C pointer to read from.
    #[inline]
    pub fn as_const_ptr(self) -> *const c_void {
        self.as_mut_ptr()
    }

    /// As a C pointer to write to.
    #[inline]
    pub fn as_mut_ptr(self) -> *mut c_void {
        self.0 as *mut c_void
    }

    /// The address so many bytes further on.
    #[inline]
    pub fn wrapping_byte_add(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

/// A range of userspace memory.
pub struct UserSlice(uaccess::UserSlice);

impl UserSlice {
    /// The range of `len` bytes at `start`.
    #[inline]
    pub fn new(start: UserPtr, len: usize) -> Self {
        Self(uaccess::UserSlice::new(start.0, len))
    }

    /// Reads it.
    #[inline]
    pub fn reader(self) -> UserSliceReader {
        self.0.reader()
    }

    /// Writes it.
    #[inline]
    pub fn writer(self) -> UserSliceWriter {
        self.0.writer()
    }

    /// Reads and writes it.
    #[inline]
    pub fn reader_writer(self) -> (UserSliceReader, UserSliceWriter) {
        self.0.reader_writer()
    }
}
