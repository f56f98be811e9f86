// SPDX-License-Identifier: GPL-2.0

//! The tick counter, in milliseconds. It is coarse, but costs one load.

use crate::sys;
use mad_proto::Millis;

const HZ: u64 = kernel::bindings::CONFIG_HZ as u64;

/// How far [`now`] can lag behind the true time.
pub const TICK: Millis = 1000u64.div_ceil(HZ);

/// The time of the latest tick.
#[inline]
pub fn now() -> Millis {
    // SAFETY: `get_jiffies_64` may be called in any context.
    let ticks = unsafe { sys::rdma_helper_jiffies() };
    match const { 1000 % HZ } {
        0 => ticks.wrapping_mul(TICK),
        _ => ticks.wrapping_mul(1000) / HZ,
    }
}

/// A fine clock in microseconds, which wraps.
#[inline]
pub fn micros() -> u32 {
    // SAFETY: `ktime_get` may be called in any context but an NMI.
    (unsafe { kernel::bindings::ktime_get() } as u64 / 1000) as u32
}

/// The time of day, in nanoseconds since 1970.
pub fn wall_time() -> u64 {
    // SAFETY: As for `ktime_get`.
    unsafe { kernel::bindings::ktime_get_real() as u64 }
}

/// `time` in ticks, rounded up.
#[inline]
pub(super) fn ticks(time: Millis) -> usize {
    time.saturating_mul(HZ).div_ceil(1000) as usize
}
