// SPDX-License-Identifier: GPL-2.0

//! The kernel's atomics, made of `core`'s. C must not write to one.

use core::{
    cell::UnsafeCell,
    sync::atomic::{self as native, Ordering as Native},
};

/// One of the four orderings.
pub trait Ordering: Copy {
    /// What `core` calls it.
    const NATIVE: Native;
}

/// An ordering that a load can have.
pub trait AcquireOrRelaxed: Ordering {}

/// An ordering that a store can have.
pub trait ReleaseOrRelaxed: Ordering {}

macro_rules! orderings {
    ($(#[$doc:meta] $name:ident = $native:ident $(: $($kind:ident),*)?;)*) => {$(
        #[$doc]
        #[derive(Clone, Copy)]
        pub struct $name;

        impl Ordering for $name {
            const NATIVE: Native = Native::$native;
        }
        $($(impl $kind for $name {})*)?
    )*};
}

orderings! {
    /// Orders nothing.
    Relaxed = Relaxed: AcquireOrRelaxed, ReleaseOrRelaxed;
    /// Orders the load before all later accesses.
    Acquire = Acquire: AcquireOrRelaxed;
    /// Orders the store after all earlier accesses.
    Release = Release: ReleaseOrRelaxed;
    /// Orders like `smp_mb` on both sides.
    Full = SeqCst;
}

/// Runs a read-modify-write. `SeqCst` alone does not order later plain accesses, except on x86.
#[inline(always)]
fn ordered<O: Ordering, R>(change: impl FnOnce(Native) -> R) -> R {
    let result = change(O::NATIVE);
    if O::NATIVE == Native::SeqCst && !cfg!(target_arch = "x86_64") {
        native::fence(Native::SeqCst);
    }
    result
}

/// An integer, a `bool` or a pointer that threads share.
#[repr(transparent)]
pub struct Atomic<T>(UnsafeCell<T>);

/// A shared `bool`.
pub type AtomicFlag = Atomic<bool>;

impl<T> Atomic<T> {
    /// Makes one.
    pub const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// The value's address.
    pub const fn as_ptr(&self) -> *mut T {
        self.0.get()
    }

    /// The value, while nothing shares it.
    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }
}

macro_rules! atomics {
    ($($({$generic:ident})? $type:ty: $native:ty,)*) => {$(
        // SAFETY: The value is a number or an address, and is only reached atomically.
        unsafe impl<$($generic)?> Send for Atomic<$type> {}
        // SAFETY: As above.
        unsafe impl<$($generic)?> Sync for Atomic<$type> {}

        impl<$($generic)?> Atomic<$type> {
            #[inline(always)]
            fn native(&self) -> &$native {
                const { assert!(align_of::<$type>() == align_of::<$native>()) };
                // SAFETY: The value is aligned, and all shared access goes through this function.
                unsafe { <$native>::from_ptr(self.as_ptr()) }
            }

            /// Reads the value.
            #[inline]
            pub fn load<O: AcquireOrRelaxed>(&self, _: O) -> $type {
                self.native().load(O::NATIVE)
            }

            /// Writes the value.
            #[inline]
            pub fn store<O: ReleaseOrRelaxed>(&self, value: $type, _: O) {
                self.native().store(value, O::NATIVE)
            }

            /// Writes the value, and gives the old one.
            #[inline]
            pub fn xchg<O: Ordering>(&self, value: $type, _: O) -> $type {
                ordered::<O, _>(|order| self.native().swap(value, order))
            }

            /// Writes `new` if the value is `old`. Either way, gives what it was.
            #[inline]
            pub fn cmpxchg<O: Ordering>(&self, old: $type, new: $type, _: O) -> Result<$type, $type> {
                ordered::<O, _>(|order| self.native().compare_exchange(old, new, order, Native::Relaxed))
            }
        }
    )*};
}

macro_rules! integers {
    ($($type:ty: $native:ident,)*) => {$(
        atomics!($type: native::$native,);

        impl Atomic<$type> {
            /// Adds, and wraps around.
            #[inline]
            pub fn add(&self, value: $type, order: Relaxed) {
                self.fetch_add(value, order);
            }

            /// Adds, and gives the old value.
            #[inline]
            pub fn fetch_add<O: Ordering>(&self, value: $type, _: O) -> $type {
                ordered::<O, _>(|order| self.native().fetch_add(value, order))
            }

            /// Subtracts, and gives the old value.
            #[inline]
            pub fn fetch_sub<O: Ordering>(&self, value: $type, _: O) -> $type {
                ordered::<O, _>(|order| self.native().fetch_sub(value, order))
            }
        }
    )*};
}

atomics!(bool: native::AtomicBool, {T} *mut T: native::AtomicPtr<T>,);
integers! {
    i32: AtomicI32, u32: AtomicU32, i64: AtomicI64, u64: AtomicU64,
    isize: AtomicIsize, usize: AtomicUsize,
}
