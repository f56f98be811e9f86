// SPDX-License-Identifier: GPL-2.0

//! Spans of time.

pub use kernel::time::*;

/// A span of time, in nanoseconds. The constructors saturate.
#[cfg(lacks_delta)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Delta(i64);

#[cfg(lacks_delta)]
impl Delta {
    /// So many microseconds.
    pub const fn from_micros(micros: i64) -> Self {
        Self(micros.saturating_mul(1000))
    }

    /// So many milliseconds.
    pub const fn from_millis(millis: i64) -> Self {
        Self::from_micros(millis.saturating_mul(1000))
    }

    /// So many seconds.
    pub const fn from_secs(seconds: i64) -> Self {
        Self::from_millis(seconds.saturating_mul(1000))
    }

    /// The span in nanoseconds.
    pub const fn as_nanos(self) -> i64 {
        self.0
    }

    /// The span in whole milliseconds.
    pub fn as_millis(self) -> i64 {
        self.0 / 1_000_000
    }
}

/// Sleeping.
#[cfg(lacks_fsleep)]
pub mod delay {
    /// Sleeps for at least this long, up to about half an hour.
    pub fn fsleep(delta: super::Delta) {
        let micros = (delta.as_nanos().max(0) as usize).div_ceil(1000);
        // SAFETY: `fsleep` only needs a context that can sleep, as all sleeping functions do.
        unsafe { crate::sys::compat_fsleep(micros.min(i32::MAX as usize)) }
    }
}
