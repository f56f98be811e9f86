// SPDX-License-Identifier: GPL-2.0

//! A job on a workqueue that runs when it is woken or an alarm rings.
//!
//! What wakes it exists before the job does, and may outlast it.

use super::{
    clock,
    work::{Item, Queue},
};
use core::{cell::UnsafeCell, ptr::NonNull};
use kernel::{
    bindings, container_of,
    prelude::*,
    sync::{
        atomic::{AtomicFlag, Relaxed},
        Arc,
    },
};
use mad_proto::Millis;

/// The kernel's timers are exact to the tick for waits below this.
const EXACT_TICKS: usize = 60;

/// A job whose type is forgotten, and the function that runs it.
type Erased = (NonNull<()>, unsafe fn(NonNull<()>) -> bool);

/// Wakes a [`Worker`], from any context. Dropping the last reference may sleep.
///
/// # Invariants
///
/// `item` is enabled only while a `Worker` has put its job in `job`. Only the one caller that has
/// set `is_taken` writes there, and does so before enabling it.
#[pin_data]
pub struct Waker {
    // Dropped before the item that it schedules.
    #[pin]
    alarm: Item,
    #[pin]
    item: Item,
    job: UnsafeCell<Option<Erased>>,
    is_taken: AtomicFlag,
}

// SAFETY: A job is `Send`, and only the work item uses it.
unsafe impl Send for Waker {}
// SAFETY: The invariant rules out a race for `job`.
unsafe impl Sync for Waker {}

impl Waker {
    /// Makes one for a job on `queue`. It does nothing until that has started.
    pub fn new(queue: &'static Queue) -> Result<Arc<Self>> {
        // SAFETY: Each item becomes the field of a `Waker` that its function expects.
        let (alarm, item) = unsafe {
            (
                Item::new(Some(queue), Self::ring),
                Item::new(Some(queue), Self::run),
            )
        };
        let waker = try_pin_init!(Self {
            alarm <- alarm,
            item <- item,
            job: UnsafeCell::new(None),
            is_taken: AtomicFlag::new(false),
        });
        let waker = Arc::try_pin_init(waker, GFP_KERNEL)?;
        waker.item.disable();
        Ok(waker)
    }

    /// Makes the job run once more.
    pub fn wake(&self) {
        self.item.add(0);
    }

    /// Sets the alarm to ring no later than a tick after `time`. A distant one rings early, because
    /// the kernel would otherwise let it slip by up to an eighth of the wait.
    pub fn set_alarm(&self, time: Millis) {
        let wait = clock::ticks(time).saturating_sub(clock::ticks(clock::now()));
        let early = if wait < EXACT_TICKS { 0 } else { wait / 4 };
        // Without a delay it would ring again and again until the tick has passed.
        self.alarm.set(wait.saturating_sub(early).max(1));
    }

    /// Whether the alarm is set, and has yet to ring.
    pub fn has_alarm(&self) -> bool {
        self.alarm.is_due()
    }

    /// # Safety
    ///
    /// `work` must be inside the `alarm` of a live `Waker`.
    unsafe extern "C" fn ring(work: *mut bindings::work_struct) {
        // SAFETY: Dropping the alarm waits for this function.
        unsafe { &*container_of!(Item::of(work), Self, alarm) }.wake();
    }

    /// # Safety
    ///
    /// `work` must be inside the `item` of a live `Waker`.
    unsafe extern "C" fn run(work: *mut bindings::work_struct) {
        // SAFETY: The item is enabled, so by the invariant the job is alive and stays. A work item
        // never runs twice at once.
        unsafe {
            let this = &*container_of!(Item::of(work), Self, item);
            if (*this.job.get()).is_some_and(|(job, run)| run(job)) {
                this.wake();
            }
        }
    }
}

/// What a [`Worker`] does when woken.
pub trait Job: Send + 'static {
    /// Does a bounded amount of work, and tells whether more is waiting.
    fn run(&mut self) -> bool;
}

/// A job that has started. Dropping it waits for a run in progress, and then drops the job.
///
/// # Invariants
///
/// `job` comes from a `KBox`, and only the waker's item uses it until that is disabled.
pub struct Worker<J: Job> {
    waker: Arc<Waker>,
    job: NonNull<J>,
}

// SAFETY: The job is `Send`.
unsafe impl<J: Job> Send for Worker<J> {}
// SAFETY: A shared reference gives access to nothing.
unsafe impl<J: Job> Sync for Worker<J> {}

impl<J: Job> Worker<J> {
    /// Runs `job` now, and whenever `waker` is woken. A waker serves only one job.
    pub fn start(waker: &Arc<Waker>, job: J) -> Result<Self> {
        let job = KBox::new(job, GFP_KERNEL)?;
        if waker.is_taken.xchg(true, Relaxed) {
            return Err(EBUSY);
        }
        let job = NonNull::from(KBox::leak(job));
        // SAFETY: This has set `is_taken`, and the item is still disabled.
        unsafe { *waker.job.get() = Some((job.cast(), Self::run)) };
        waker.item.enable();
        waker.wake();
        let waker = waker.clone();
        Ok(Self { waker, job })
    }

    /// # Safety
    ///
    /// `job` must be a `J` that nothing else is using.
    unsafe fn run(job: NonNull<()>) -> bool {
        // SAFETY: The caller vouches for it.
        unsafe { job.cast::<J>().as_mut() }.run()
    }
}

impl<J: Job> Drop for Worker<J> {
    fn drop(&mut self) {
        self.waker.item.disable();
        // SAFETY: By the invariant, the job is a box that nothing uses any more.
        drop(unsafe { KBox::from_raw(self.job.as_ptr()) });
    }
}
