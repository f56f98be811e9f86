// SPDX-License-Identifier: GPL-2.0

//! Shared ownership that ends when one owner says so.
//!
//! Unregistering an agent or removing a device must not return while anything still uses it. With
//! an `Arc` the last user would free the object, at some later time and in any context. Here the
//! [`Owner`] waits for the last [`Lease`], and then drops the value itself.

use core::{mem::ManuallyDrop, ops::Deref, ptr::NonNull};
use kernel::{
    container_of,
    prelude::*,
    sync::{Completion, Refcount},
};

#[pin_data]
struct Shared<T> {
    /// The leases, and one for the owner until it starts to wait.
    users: Refcount,
    #[pin]
    released: Completion,
    #[pin]
    value: T,
}

/// Keeps the value of an [`Owner`] alive. It can be cloned and dropped in any context.
///
/// # Invariants
///
/// The pointer is to a live `Shared`, and this lease is counted in its `users`.
pub struct Lease<T>(NonNull<Shared<T>>);

/// Owns a pinned value. Dropping it sleeps until every [`Lease`] is gone.
///
/// # Invariants
///
/// The lease points to an allocation made by `KBox`, which only this owner frees.
pub struct Owner<T>(ManuallyDrop<Lease<T>>);

// SAFETY: A lease gives out only `&T`, and never drops the `T`.
unsafe impl<T: Sync + Send> Send for Lease<T> {}
// SAFETY: As above, and its count is atomic.
unsafe impl<T: Sync + Send> Sync for Lease<T> {}

impl<T> Owner<T> {
    /// Allocates the value.
    pub fn new<E>(value: impl PinInit<T, E>) -> Result<Self>
    where
        Error: From<E>,
    {
        let shared = try_pin_init!(Shared::<T> {
            users: Refcount::new(1),
            released <- Completion::new(),
            value <- value,
        });
        let shared = KBox::try_pin_init(shared, GFP_KERNEL)?;
        // SAFETY: The value is never moved out of the allocation.
        let shared = KBox::leak(unsafe { Pin::into_inner_unchecked(shared) });
        // INVARIANT: `users` starts at 1 for this lease.
        Ok(Self(ManuallyDrop::new(Lease(shared.into()))))
    }

    /// Allocates a value that is already made.
    pub fn of(value: T) -> Result<Self> {
        Self::new::<core::convert::Infallible>(value)
    }

    /// Gives up the owner for a pointer to the value.
    pub fn into_raw(self) -> *const T {
        ManuallyDrop::new(self).0.as_ptr()
    }

    /// Takes back an owner.
    ///
    /// # Safety
    ///
    /// `value` must come from [`Self::into_raw`], and be taken back only once.
    pub unsafe fn from_raw(value: *const T) -> Self {
        // SAFETY: The caller passes on the count that `into_raw` left standing.
        Self(unsafe { Lease::borrow_raw(value) })
    }
}

impl<T> Deref for Owner<T> {
    type Target = Lease<T>;

    #[inline]
    fn deref(&self) -> &Lease<T> {
        &self.0
    }
}

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        let shared = self.0 .0;
        // SAFETY: The field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
        // SAFETY: By the invariant, nothing else frees the allocation.
        unsafe { shared.as_ref() }.released.wait_for_completion();
        // SAFETY: The last lease has gone. It signalled under the completion's own lock, which the
        // wait has taken since, so it has finished with the memory too.
        drop(unsafe { KBox::from_raw(shared.as_ptr()) });
    }
}

impl<T> Lease<T> {
    /// The address of the value.
    #[inline]
    pub fn as_ptr(&self) -> *const T {
        // SAFETY: By the invariant, the pointer is to a live `Shared`.
        unsafe { &raw const (*self.0.as_ptr()).value }
    }

    /// A lease that borrows another's count. Clone it to get one that counts.
    ///
    /// # Safety
    ///
    /// `value` must come from [`Self::as_ptr`] or [`Owner::into_raw`], and a lease or the owner
    /// must outlive the result.
    #[inline]
    pub unsafe fn borrow_raw(value: *const T) -> ManuallyDrop<Self> {
        // SAFETY: The caller promises that `value` is the field of a live `Shared`.
        let shared =
            unsafe { NonNull::new_unchecked(container_of!(value.cast_mut(), Shared<T>, value)) };
        ManuallyDrop::new(Self(shared))
    }

    #[inline]
    fn shared(&self) -> &Shared<T> {
        // SAFETY: By the invariant, the pointer is to a live `Shared`.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Deref for Lease<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.shared().value
    }
}

impl<T> Clone for Lease<T> {
    #[inline]
    fn clone(&self) -> Self {
        self.shared().users.inc();
        Self(self.0)
    }
}

impl<T> Drop for Lease<T> {
    #[inline]
    fn drop(&mut self) {
        if self.shared().users.dec_and_test() {
            self.shared().released.complete_all();
        }
    }
}
