// SPDX-License-Identifier: GPL-2.0

//! A spinlock that keeps interrupts off, and static locks, which can be of that kind.

use crate::{bindings, prelude::*, sys, types::Opaque};
use kernel::sync::lock::{spinlock::SpinLockBackend, Backend, Guard, Lock};

/// A spinlock that interrupt handlers may take too. Guards may be dropped in any order.
pub type SpinLockIrq<T> = Lock<T, SpinLockIrqBackend>;

/// A held [`SpinLockIrq`].
pub type SpinLockIrqGuard<'a, T> = Guard<'a, T, SpinLockIrqBackend>;

/// The operations of a [`SpinLockIrq`].
pub struct SpinLockIrqBackend;

// SAFETY: The helpers take and release a `spinlock_t`, which admits one holder at a time.
unsafe impl Backend for SpinLockIrqBackend {
    type State = bindings::spinlock_t;
    type GuardState = ();

    unsafe fn init(
        lock: *mut Self::State,
        name: *const c_char,
        key: *mut bindings::lock_class_key,
    ) {
        // SAFETY: The state is a plain spinlock's, and the requirements are the same.
        unsafe { SpinLockBackend::init(lock, name, key) }
    }

    #[inline]
    unsafe fn lock(lock: *mut Self::State) {
        // SAFETY: The caller promises an initialised lock.
        unsafe { sys::compat_spin_lock_irq(lock) }
    }

    #[inline]
    unsafe fn unlock(lock: *mut Self::State, _: &()) {
        // SAFETY: The caller promises that it holds the lock.
        unsafe { sys::compat_spin_unlock_irq(lock) }
    }

    #[cfg(not(lacks_try_lock))]
    unsafe fn try_lock(lock: *mut Self::State) -> Option<()> {
        // SAFETY: The caller promises an initialised lock.
        unsafe { sys::compat_spin_trylock_irq(lock) }.then_some(())
    }

    #[cfg(not(lacks_try_lock))]
    unsafe fn assert_is_held(lock: *mut Self::State) {
        // SAFETY: As in `init`.
        unsafe { SpinLockBackend::assert_is_held(lock) }
    }
}

/// Makes the initialiser of a [`SpinLockIrq`], with a lock class of its own.
#[macro_export]
macro_rules! new_spinlock_irq {
    ($value:expr $(, $name:literal)? $(,)?) => {
        $crate::sync::SpinLockIrq::new(
            $value, $crate::optional_name!($($name)?), $crate::static_lock_class!())
    };
}

/// The place of a static lock.
#[doc(hidden)]
pub struct StaticLock<L>(Opaque<L>);

// SAFETY: It gives out only shared references to the lock.
unsafe impl<L: Sync> Sync for StaticLock<L> {}

impl<L> StaticLock<L> {
    /// # Safety
    ///
    /// [`Self::init`] must be called before [`Self::get`].
    pub const unsafe fn new() -> Self {
        Self(Opaque::uninit())
    }

    /// # Safety
    ///
    /// It must be called only once.
    pub unsafe fn init(&'static self, lock: impl PinInit<L>) {
        // SAFETY: A static does not move, and nothing uses this one yet.
        let Ok(()) = unsafe { lock.__pinned_init(self.0.get()) };
    }

    #[inline]
    pub fn get(&self) -> &L {
        // SAFETY: The caller of `new` promised that `init` has run.
        unsafe { &*self.0.get() }
    }
}

/// `global_lock!`: defines a static lock, whose `init` must be called before any other use.
#[doc(hidden)]
#[macro_export]
macro_rules! global_lock_of_any_kind {
    ($(#[$meta:meta])* $vis:vis unsafe(uninit) static $name:ident: $kind:ident<$type:ty> = $value:expr;) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        $vis struct $name {
            place: $crate::sync::StaticLock<$crate::sync::$kind<$type>>,
        }

        $(#[$meta])*
        $vis static $name: $name = $name {
            // SAFETY: By writing `unsafe(uninit)`, the user promises to call `init` first.
            place: unsafe { $crate::sync::StaticLock::new() },
        };

        impl $name {
            /// # Safety
            ///
            /// It must be called only once.
            $vis unsafe fn init(&'static self) {
                let (name, key) = ($crate::optional_name!(), $crate::static_lock_class!());
                let lock = $crate::sync::$kind::new($value, name, key);
                // SAFETY: The caller promises that this is the only call.
                unsafe { self.place.init(lock) }
            }
        }

        impl ::core::ops::Deref for $name {
            type Target = $crate::sync::$kind<$type>;

            #[inline]
            fn deref(&self) -> &Self::Target {
                self.place.get()
            }
        }
    };
}
