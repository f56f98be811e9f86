// SPDX-License-Identifier: GPL-2.0

//! Delayed work on the system's unbound queue, which unlike `kernel::workqueue` can be moved and
//! cancelled.

use super::clock;
use crate::sys;
use core::ops::Deref;
use kernel::{bindings, container_of, prelude::*, types::Opaque};
use mad_proto::Millis;

/// What a [`Work`] does. It may sleep, and never runs twice at once.
pub trait Chore: Send + Sync + 'static {
    /// Does the work, and tells after how long to run again, if at all.
    fn run(&self) -> Option<Millis>;
}

/// A chore and its work item. Dropping it cancels the work, and waits for it if it is running.
#[pin_data(PinnedDrop)]
pub struct Work<T: Chore> {
    #[pin]
    item: Opaque<bindings::delayed_work>,
    #[pin]
    chore: T,
}

// SAFETY: Work functions may be called from any thread, and lock the item themselves.
unsafe impl<T: Chore> Send for Work<T> {}
// SAFETY: As above.
unsafe impl<T: Chore> Sync for Work<T> {}

impl<T: Chore> Work<T> {
    /// Makes idle work.
    pub fn new<E>(chore: impl PinInit<T, E>) -> impl PinInit<Self, Error>
    where
        Error: From<E>,
    {
        try_pin_init!(Self {
            // SAFETY: `ffi_init` passes the pinned place of the item.
            item <- Opaque::ffi_init(|item| unsafe {
                sys::rdma_helper_init_delayed_work(item, Some(Self::run))
            }),
            chore <- chore,
        })
    }

    /// Runs the chore after `delay`, instead of when it was due.
    pub fn schedule(&self, delay: Millis) {
        // SAFETY: The item is initialised and pinned, and is cancelled before it goes.
        unsafe { sys::rdma_helper_mod_delayed_work(self.item.get(), clock::ticks(delay)) }
    }

    /// # Safety
    ///
    /// `work` must be inside the `item` of a live `Work<T>`.
    unsafe extern "C" fn run(work: *mut bindings::work_struct) {
        // SAFETY: Dropping a `Work` waits for this function.
        let this = unsafe {
            let item = container_of!(work, bindings::delayed_work, work);
            &*container_of!(Opaque::cast_from(item), Self, item)
        };
        if let Some(delay) = this.chore.run() {
            // SAFETY: As in `schedule`. This leaves alone a run that was scheduled meanwhile.
            unsafe { sys::rdma_helper_queue_delayed_work(this.item.get(), clock::ticks(delay)) }
        }
    }
}

impl<T: Chore> Deref for Work<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.chore
    }
}

#[pinned_drop]
impl<T: Chore> PinnedDrop for Work<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: The item is initialised. Disabling also stops it from queueing itself again.
        unsafe { bindings::disable_delayed_work_sync(self.item.get()) };
    }
}
