// SPDX-License-Identifier: GPL-2.0

//! Delayed work on unbound queues, which unlike that of `kernel::workqueue` can be moved and
//! cancelled.

use super::clock;
use crate::sys;
use core::{
    ops::Deref,
    ptr::{null_mut, NonNull},
};
use kernel::{
    bindings, container_of,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
    types::Opaque,
};
use mad_proto::Millis;

/// A workqueue for a `static`. It has a high priority, and goes on when memory is short.
#[doc(hidden)]
pub struct Queue {
    raw: Atomic<*mut bindings::workqueue_struct>,
    /// Lets lockdep tell this queue's work from that of others.
    class: Opaque<sys::lock_class_key>,
}

// SAFETY: Only lockdep touches the class, under its own lock.
unsafe impl Sync for Queue {}

impl Default for Queue {
    fn default() -> Self {
        Self::new()
    }
}

impl Queue {
    /// A queue that is yet to be created.
    pub const fn new() -> Self {
        Self {
            raw: Atomic::new(null_mut()),
            class: Opaque::uninit(),
        }
    }

    /// Creates the queue.
    pub fn create(&self, name: &CStr) -> Result {
        // SAFETY: `name` is a C string.
        let raw = unsafe { sys::rdma_helper_alloc_workqueue(name.as_char_ptr()) };
        self.raw.store(raw, Relaxed);
        NonNull::new(raw).map(drop).ok_or(ENOMEM)
    }

    /// Destroys the queue, if it exists.
    ///
    /// # Safety
    ///
    /// No work for it may exist or be made.
    pub unsafe fn destroy(&self) {
        if let Some(raw) = NonNull::new(self.raw.xchg(null_mut(), Relaxed)) {
            // SAFETY: The queue was created, and the caller promises that it is unused.
            unsafe { bindings::destroy_workqueue(raw.as_ptr()) }
        }
    }
}

/// A work item and its queue.
///
/// # Invariants
///
/// The item is initialised, and the queue outlasts it.
#[pin_data(PinnedDrop)]
pub(super) struct Item {
    #[pin]
    raw: Opaque<bindings::delayed_work>,
    queue: NonNull<bindings::workqueue_struct>,
}

// SAFETY: Work functions may be called from any thread, and lock the item themselves.
unsafe impl Send for Item {}
// SAFETY: As above.
unsafe impl Sync for Item {}

impl Item {
    /// Makes an idle item on `queue`, or on the system's unbound queue.
    ///
    /// # Safety
    ///
    /// `run` must be sound to call with the item from its first scheduling until it is dropped.
    pub(super) unsafe fn new(
        queue: Option<&'static Queue>,
        run: unsafe extern "C" fn(*mut bindings::work_struct),
    ) -> impl PinInit<Self, Error> {
        let (raw, class) = match queue {
            Some(queue) => (queue.raw.load(Relaxed), queue.class.get()),
            // SAFETY: The helper only reads a pointer that is set at boot.
            None => (unsafe { sys::rdma_helper_system_workqueue() }, null_mut()),
        };
        try_pin_init!(Self {
            queue: NonNull::new(raw).ok_or(ENODEV)?,
            // SAFETY: `ffi_init` passes the pinned place of the item. The class is null or static.
            raw <- Opaque::ffi_init(move |item| unsafe {
                sys::rdma_helper_init_delayed_work(item, Some(run), class)
            }),
        })
    }

    /// The item that a work function has been called with.
    ///
    /// # Safety
    ///
    /// `work` must be that function's argument.
    pub(super) unsafe fn of(work: *mut bindings::work_struct) -> *const Self {
        // SAFETY: The caller vouches for what contains the work.
        unsafe {
            let raw = container_of!(work, bindings::delayed_work, work);
            container_of!(Opaque::cast_from(raw), Self, raw)
        }
    }

    /// Runs it after so many `ticks`, unless it is due already.
    pub(super) fn add(&self, ticks: usize) {
        // SAFETY: By the invariant both are alive, and the item is cancelled before it goes.
        unsafe { sys::rdma_helper_queue_delayed_work(self.queue.as_ptr(), self.raw.get(), ticks) }
    }

    /// Runs it after so many `ticks`, instead of when it was due.
    pub(super) fn set(&self, ticks: usize) {
        // SAFETY: As in `add`.
        unsafe { sys::rdma_helper_mod_delayed_work(self.queue.as_ptr(), self.raw.get(), ticks) }
    }

    /// Whether it is due to run, now or later.
    pub(super) fn is_due(&self) -> bool {
        // SAFETY: By the invariant it is initialised.
        unsafe { sys::rdma_helper_delayed_work_pending(self.raw.get()) }
    }

    /// Cancels it, waits if it is running, and makes scheduling it do nothing.
    pub(super) fn disable(&self) {
        // SAFETY: By the invariant it is initialised.
        unsafe { bindings::disable_delayed_work_sync(self.raw.get()) };
    }

    /// Undoes [`Self::disable`].
    pub(super) fn enable(&self) {
        // SAFETY: By the invariant it is initialised.
        unsafe { bindings::enable_delayed_work(self.raw.get()) };
    }
}

#[pinned_drop]
impl PinnedDrop for Item {
    fn drop(self: Pin<&mut Self>) {
        self.disable();
    }
}

/// What a [`Work`] does. It may sleep, and never runs twice at once.
pub trait Chore: Send + Sync + 'static {
    /// Does the work, and tells after how long to run again, if at all.
    fn run(&self) -> Option<Millis>;
}

/// A chore and its work item. Dropping it cancels the work, and waits for it if it is running.
#[pin_data]
pub struct Work<T: Chore> {
    // Dropped before the chore.
    #[pin]
    item: Item,
    #[pin]
    chore: T,
}

impl<T: Chore> Work<T> {
    /// Makes idle work on the system's unbound queue.
    pub fn new<E>(chore: impl PinInit<T, E>) -> impl PinInit<Self, Error>
    where
        Error: From<E>,
    {
        Self::on(None, chore)
    }

    /// Likewise on `queue`, if there is one.
    #[doc(hidden)]
    pub fn on<E>(
        queue: Option<&'static Queue>,
        chore: impl PinInit<T, E>,
    ) -> impl PinInit<Self, Error>
    where
        Error: From<E>,
    {
        // SAFETY: The item becomes that of a `Work<T>`, whose chore is there until after it.
        let item = unsafe { Item::new(queue, Self::run) };
        try_pin_init!(Self {
            item <- item,
            chore <- chore,
        })
    }

    /// Runs the chore after `delay`, instead of when it was due. Works in any context.
    pub fn schedule(&self, delay: Millis) {
        self.item.set(clock::ticks(delay));
    }

    /// # Safety
    ///
    /// `work` must be inside the `item` of a live `Work<T>`.
    unsafe extern "C" fn run(work: *mut bindings::work_struct) {
        // SAFETY: Dropping the item waits for this function.
        let this = unsafe { &*container_of!(Item::of(work), Self, item) };
        if let Some(delay) = this.chore.run() {
            this.item.add(clock::ticks(delay));
        }
    }
}

impl<T: Chore> Deref for Work<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.chore
    }
}
