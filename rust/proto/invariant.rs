// SPDX-License-Identifier: GPL-2.0

//! What to do about something that cannot happen.
//!
//! Under cargo it is a panic, so that tests and fuzzers find it. In the kernel a panic would stop
//! the machine, so there it is one warning and a counter, and the caller carries on as best it can.
//! This is for bugs only: no packet and no user's input may lead here.

/// Reports that an invariant of the calling code does not hold. Works in any context.
#[cold]
#[track_caller]
pub fn broken() {
    #[cfg(MODULE)]
    {
        // `rust/rdma/invariant.c` defines it, and is linked wherever this crate is.
        #[expect(unsafe_code)]
        unsafe extern "C" {
            fn rdma_invariant_broken(file: *const u8, len: usize, line: u32);
        }
        let caller = core::panic::Location::caller();
        #[expect(unsafe_code)]
        // SAFETY: The function only reads the `len` bytes of the name.
        unsafe {
            rdma_invariant_broken(caller.file().as_ptr(), caller.file().len(), caller.line());
        }
    }
    #[cfg(not(MODULE))]
    #[expect(clippy::panic)]
    {
        panic!("an invariant is broken");
    }
}

/// Takes the value out of an `Option` that cannot be `None`.
///
/// If it is `None` after all, this calls [`broken`] and returns from the calling function: with the
/// second argument if there is one, and otherwise with the default value.
#[macro_export]
macro_rules! sure {
    ($option:expr) => {
        $crate::sure!($option, Default::default())
    };
    ($option:expr, $otherwise:expr) => {
        match $option {
            Some(value) => value,
            None => {
                $crate::invariant::broken();
                return $otherwise;
            }
        }
    };
}

/// A count of things that exist, which therefore neither overflows nor falls below zero.
///
/// If it would, it stays as it is, and [`broken`] is called.
pub trait Tally {
    /// Adds `amount`.
    fn raise(&mut self, amount: Self);
    /// Subtracts `amount`.
    fn lower(&mut self, amount: Self);
}

macro_rules! tallies {
    ($($type:ty),*) => {$(
        impl Tally for $type {
            #[inline]
            #[track_caller]
            fn raise(&mut self, amount: Self) {
                *self = sure!(self.checked_add(amount));
            }

            #[inline]
            #[track_caller]
            fn lower(&mut self, amount: Self) {
                *self = sure!(self.checked_sub(amount));
            }
        }
    )*};
}

tallies!(u8, u16, u32, u64, usize);
