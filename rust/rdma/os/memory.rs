// SPDX-License-Identifier: GPL-2.0

//! Allocation: a heap for the protocol's tables, limits, slab caches, and gfp masks from C.

use crate::sys;
use core::{
    ops::Range,
    ptr::{null_mut, NonNull},
};
use kernel::{
    alloc::Flags,
    bindings,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};
use mad_proto::store::{Heap, NoMemory};

/// `kmalloc` with these flags.
#[derive(Clone, Copy)]
pub struct Kmalloc(pub Flags);

impl Heap for Kmalloc {
    type Box<T> = KBox<T>;

    fn value<T: Default>(&self) -> Result<KBox<T>, NoMemory> {
        KBox::new(T::default(), self.0).map_err(|_| NoMemory)
    }

    fn array<T: Default, const N: usize>(&self) -> Result<KBox<[T; N]>, NoMemory> {
        // Built in place, since a page does not belong on the stack.
        let array =
            pin_init::init_array_from_fn::<_, N, T, core::convert::Infallible>(|_| T::default());
        KBox::init(array, self.0).map_err(|_| NoMemory)
    }
}

/// `__GFP_NOFAIL`: the allocation waits until it succeeds.
pub const NEVER_FAIL: Flags = flags_from_gfp(1 << bindings::___GFP_NOFAIL_BIT);

/// For code that must not wait for reclaim, and that counts a failure itself.
pub const NEVER_WAIT: Flags = flags_from_gfp(bindings::GFP_ATOMIC | bindings::__GFP_NOWARN);

/// The flags for a gfp mask that a C caller passed.
#[inline]
pub const fn flags_from_gfp(gfp: bindings::gfp_t) -> Flags {
    // SAFETY: `Flags` wraps one gfp mask and has its size, so it has its layout and no other bits.
    unsafe { core::mem::transmute::<bindings::gfp_t, Flags>(gfp) }
}

/// The host's memory, in bytes.
pub fn total() -> usize {
    // SAFETY: The helper only reads a counter.
    unsafe { sys::rdma_helper_total_memory() }
}

/// An amount in use, which any thread may change.
pub struct Gauge(Atomic<usize>);

impl Default for Gauge {
    fn default() -> Self {
        Self::new()
    }
}

impl Gauge {
    /// With nothing in use.
    pub const fn new() -> Self {
        Self(Atomic::new(0))
    }

    /// Adds `amount`, unless that would pass `limit`. Tells whether it has.
    #[inline]
    pub fn take(&self, amount: usize, limit: usize) -> bool {
        let mut used = self.0.load(Relaxed);
        while let Some(sum) = used.checked_add(amount).filter(|&sum| sum <= limit) {
            match self.0.cmpxchg(used, sum, Relaxed) {
                Ok(_) => return true,
                Err(actual) => used = actual,
            }
        }
        false
    }

    /// Undoes [`Self::take`].
    #[inline]
    pub fn give_back(&self, amount: usize) {
        self.0.fetch_sub(amount, Relaxed);
    }
}

/// A part of the host's memory that is the limit for one use. It only counts, and holds no memory.
pub struct Pool {
    used: Gauge,
    parts: usize,
}

impl Pool {
    /// One of so many equal `parts`.
    pub const fn part_of_memory(parts: usize) -> Self {
        let used = Gauge::new();
        Self { used, parts }
    }

    /// Takes `bytes`, if `spare` bytes then stay free. Tells whether it has.
    #[inline]
    pub fn take(&self, bytes: usize, spare: usize) -> bool {
        let size = total().checked_div(self.parts).unwrap_or(0);
        self.used.take(bytes, size.saturating_sub(spare))
    }

    /// Undoes [`Self::take`].
    #[inline]
    pub fn give_back(&self, bytes: usize) {
        self.used.give_back(bytes);
    }
}

/// A slab cache for a `static`. Its objects are freed by `kfree`.
pub struct Cache(Atomic<*mut bindings::kmem_cache>);

impl Default for Cache {
    fn default() -> Self {
        Self::new()
    }
}

impl Cache {
    /// A cache that is yet to be created.
    pub const fn new() -> Self {
        Self(Atomic::new(null_mut()))
    }

    /// Creates the cache, for objects of `size` bytes aligned to 8. Hardened usercopy lets only their
    /// `public` bytes be copied to and from userspace.
    pub fn create(&self, name: &'static CStr, size: usize, public: Range<usize>) -> Result {
        let (start, len) = (public.start.try_into()?, public.len().try_into()?);
        // SAFETY: `name` is a C string, and the kernel checks that the bytes lie within an object.
        let cache = unsafe {
            sys::rdma_helper_cache_create(name.as_char_ptr(), size.try_into()?, start, len)
        };
        self.0.store(cache, Relaxed);
        NonNull::new(cache).map(drop).ok_or(ENOMEM)
    }

    /// Destroys the cache, if it exists.
    ///
    /// # Safety
    ///
    /// Its objects must all be freed, and no [`Self::allocate`] may be running.
    pub unsafe fn destroy(&self) {
        // SAFETY: The pointer is null, or is a cache that the caller promises is unused.
        unsafe { bindings::kmem_cache_destroy(self.0.xchg(null_mut(), Relaxed)) }
    }

    /// Allocates an uninitialised object. May sleep.
    #[inline]
    pub fn allocate(&self) -> Result<NonNull<u8>> {
        self.allocate_with(GFP_KERNEL)
    }

    /// Allocates an object with these flags.
    #[inline]
    pub fn allocate_with(&self, flags: Flags) -> Result<NonNull<u8>> {
        let cache = NonNull::new(self.0.load(Relaxed)).ok_or(ENOMEM)?;
        // SAFETY: As in `flags_from_gfp`. The cache was created, and `destroy` does not run beside
        // this.
        let object = unsafe {
            let gfp = core::mem::transmute::<Flags, bindings::gfp_t>(flags);
            sys::rdma_helper_cache_alloc(cache.as_ptr(), gfp)
        };
        NonNull::new(object.cast()).ok_or(ENOMEM)
    }
}
