// SPDX-License-Identifier: GPL-2.0

//! Locks, counts and other means to share data.

pub use kernel::sync::*;

#[cfg(lacks_atomic)]
pub mod atomic;
#[cfg(lacks_completion)]
mod completion;
#[cfg(lacks_spinlock_irq)]
mod irq_lock;
#[cfg(lacks_poll_box)]
pub mod poll;
#[cfg(lacks_refcount)]
mod refcount;
#[cfg(lacks_set_once)]
mod set_once;

#[cfg(lacks_completion)]
pub use completion::Completion;
#[cfg(lacks_refcount)]
pub use refcount::Refcount;
#[cfg(lacks_set_once)]
pub use set_once::SetOnce;
#[cfg(lacks_spinlock_irq)]
pub use {
    crate::{global_lock_of_any_kind as global_lock, new_spinlock_irq},
    irq_lock::{SpinLockIrq, SpinLockIrqBackend, SpinLockIrqGuard, StaticLock},
};

/// References that C counts.
#[cfg(lacks_aref)]
pub mod aref {
    pub use kernel::types::{ARef, AlwaysRefCounted};
}

/// A held [`Mutex`].
#[cfg(lacks_mutex_guard)]
pub type MutexGuard<'a, T> = lock::Guard<'a, T, lock::mutex::MutexBackend>;

/// `Arc::as_ptr`.
#[cfg(lacks_arc_as_ptr)]
pub trait ArcAsPtr<T: ?Sized> {
    /// The pointer that `into_raw` would give.
    fn as_ptr(this: &Self) -> *const T;
}

#[cfg(lacks_arc_as_ptr)]
impl<T: ?Sized> ArcAsPtr<T> for Arc<T> {
    #[inline]
    fn as_ptr(this: &Self) -> *const T {
        // SAFETY: `into_raw` consumes the copy without dropping it, so the count is not touched.
        // Unlike a pointer made from `&T`, its result may be used to reach the count.
        unsafe { core::ptr::read(this) }.into_raw()
    }
}
