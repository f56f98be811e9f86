// SPDX-License-Identifier: GPL-2.0

//! Condition variables that `poll` and `epoll` can wait on.

#[cfg(not(lacks_poll))]
pub use kernel::sync::poll::*;
#[cfg(lacks_poll)]
pub use table::{PollCondVar, PollTable};

use crate::{alloc::AllocError, bindings, prelude::*, sync::LockClassKey, sys, types::Opaque};
use core::{ops::Deref, ptr::NonNull};

#[cfg(lacks_pinned_key)]
type Key = &'static LockClassKey;
#[cfg(not(lacks_pinned_key))]
type Key = Pin<&'static LockClassKey>;

// The kernel keeps a `PollCondVar`'s wait queue private. As they have one size, they have one address.
static_assert!(size_of::<PollCondVar>() == size_of::<bindings::wait_queue_head>());

/// C's `struct compat_poll_queue`.
#[pin_data]
#[repr(C)]
struct Queue {
    #[pin]
    condition: PollCondVar,
    rcu: Opaque<bindings::callback_head>,
}

/// A [`PollCondVar`] on the heap. Dropping it does not wait for an RCU grace period.
///
/// # Invariants
///
/// This owns the queue, which `kmalloc` allocated.
pub struct PollCondVarBox(NonNull<Queue>);

// SAFETY: A wait queue has its own lock, and may be freed from any thread.
unsafe impl Send for PollCondVarBox {}
// SAFETY: As above.
unsafe impl Sync for PollCondVarBox {}

impl PollCondVarBox {
    /// Allocates one.
    pub fn new(name: &'static CStr, key: Key) -> Result<Self, AllocError> {
        let queue = pin_init!(Queue {
            condition <- PollCondVar::new(name, key),
            rcu: Opaque::uninit(),
        });
        let queue = KBox::pin_init(queue, GFP_KERNEL).map_err(|_| AllocError)?;
        // SAFETY: The queue is never moved out of its allocation.
        let queue = unsafe { Pin::into_inner_unchecked(queue) };
        Ok(Self(KBox::leak(queue).into()))
    }
}

impl Deref for PollCondVarBox {
    type Target = PollCondVar;

    #[inline]
    fn deref(&self) -> &PollCondVar {
        // SAFETY: By the invariant the queue is alive.
        &unsafe { self.0.as_ref() }.condition
    }
}

impl Drop for PollCondVarBox {
    fn drop(&mut self) {
        // SAFETY: By the invariant this owns the queue, which has the layout of C's.
        unsafe { sys::compat_poll_queue_free(self.0.as_ptr().cast()) }
    }
}

#[cfg(lacks_poll)]
mod table {
    use crate::{bindings, fs::File, prelude::*, sync::CondVar, sys};
    use core::{marker::PhantomData, ops::Deref};

    /// A [`CondVar`] that also wakes pollers. It exists only in a [`super::PollCondVarBox`].
    #[pin_data]
    pub struct PollCondVar {
        #[pin]
        inner: CondVar,
    }

    impl PollCondVar {
        pub(super) fn new(name: &'static CStr, key: super::Key) -> impl PinInit<Self> {
            pin_init!(Self { inner <- CondVar::new(crate::str::for_kernel(name), key) })
        }
    }

    impl Deref for PollCondVar {
        type Target = CondVar;

        #[inline]
        fn deref(&self) -> &CondVar {
            &self.inner
        }
    }

    /// The argument of a file's `poll`.
    pub struct PollTable<'a>(*mut bindings::poll_table, PhantomData<&'a ()>);

    impl PollTable<'_> {
        /// Wraps C's table.
        ///
        /// # Safety
        ///
        /// `raw` must be null, or valid for the lifetime.
        pub unsafe fn from_raw(raw: *mut bindings::poll_table) -> Self {
            Self(raw, PhantomData)
        }

        /// Has the poller woken when `condition` is notified.
        pub fn register_wait(&self, file: &File, condition: &PollCondVar) {
            let queue = core::ptr::from_ref(condition).cast_mut();
            // SAFETY: All three are valid. The queue's box detaches pollers before it is freed.
            unsafe { sys::compat_poll_wait(file.as_ptr(), queue.cast(), self.0.cast()) }
        }
    }
}
