// SPDX-License-Identifier: GPL-2.0

//! Open files.

use crate::{bindings, types::Opaque};

/// What belongs to a [`File`].
pub mod file {
    pub use super::File;

    /// Bits of [`File::flags`].
    pub mod flags {
        pub use kernel::bindings::O_NONBLOCK;
    }
}

/// A `struct file`.
#[repr(transparent)]
pub struct File(Opaque<bindings::file>);

impl File {
    /// Borrows a file.
    ///
    /// # Safety
    ///
    /// `raw` must be a file, with a reference held on it throughout `'a`.
    #[inline]
    pub unsafe fn from_raw_file<'a>(raw: *const bindings::file) -> &'a Self {
        // SAFETY: The type is transparent, and the caller promises that the file is alive.
        unsafe { &*raw.cast() }
    }

    /// The C structure.
    #[inline]
    pub fn as_ptr(&self) -> *mut bindings::file {
        self.0.get()
    }

    /// The flags of `open` and `fcntl`.
    #[inline]
    pub fn flags(&self) -> u32 {
        // SAFETY: The file is alive. `fcntl` may change the word, which C too reads by `READ_ONCE`.
        unsafe { (&raw const (*self.as_ptr()).f_flags).read_volatile() }
    }
}
