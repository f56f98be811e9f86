// SPDX-License-Identifier: GPL-2.0

//! Boxes and vectors.

pub use kernel::alloc::*;

#[cfg(lacks_vec_methods)]
mod vec;
#[cfg(lacks_vmalloc)]
mod vmalloc;

use core::pin::Pin;
use pin_init::Zeroable;
#[cfg(lacks_vec_methods)]
pub use vec::{PushError, RemoveError, VecMethods};
#[cfg(lacks_vmalloc)]
pub use vmalloc::{VVec, Vmalloc};

/// `Box::into_pin`.
#[cfg(lacks_box_into_pin)]
pub trait BoxIntoPin: Sized {
    /// Pins the value where it is.
    fn into_pin(this: Self) -> Pin<Self>;
}

#[cfg(lacks_box_into_pin)]
impl<T: ?Sized, A: Allocator> BoxIntoPin for Box<T, A> {
    fn into_pin(this: Self) -> Pin<Self> {
        this.into()
    }
}

/// `Box::zeroed`.
#[cfg(lacks_box_zeroed)]
pub trait BoxZeroed: Sized {
    /// Allocates a value of zeros.
    fn zeroed(flags: Flags) -> Result<Self, AllocError>;
}

#[cfg(lacks_box_zeroed)]
impl<T: Zeroable, A: Allocator> BoxZeroed for Box<T, A> {
    fn zeroed(flags: Flags) -> Result<Self, AllocError> {
        let memory = Self::new_uninit(flags | flags::__GFP_ZERO)?;
        // SAFETY: The allocator has zeroed the memory, and `T` is `Zeroable`.
        Ok(unsafe { memory.assume_init() })
    }
}

/// `Vec::zeroed`.
#[cfg(lacks_vec_zeroed)]
pub trait VecZeroed: Sized {
    /// Allocates `len` elements of zeros.
    fn zeroed(len: usize, flags: Flags) -> Result<Self, AllocError>;
}

#[cfg(lacks_vec_zeroed)]
impl<T: Zeroable, A: Allocator> VecZeroed for Vec<T, A> {
    fn zeroed(len: usize, flags: Flags) -> Result<Self, AllocError> {
        let (start, _, capacity) =
            Self::with_capacity(len, flags | flags::__GFP_ZERO)?.into_raw_parts();
        // SAFETY: The parts are a vector's, with room for `len` elements. The allocator has zeroed
        // them, and `T` is `Zeroable`.
        Ok(unsafe { Self::from_raw_parts(start, len, capacity) })
    }
}
