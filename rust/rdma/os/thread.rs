// SPDX-License-Identifier: GPL-2.0

//! A kernel thread that sleeps until it is woken or an alarm rings.

use super::{clock, task};
use crate::sys;
use core::ptr::NonNull;
use kernel::{
    bindings, container_of,
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::{
        aref::ARef,
        atomic::{Atomic, Full},
        Arc, SetOnce,
    },
    task::Task,
    types::Opaque,
};
use mad_proto::Millis;

/// The kernel's timers are exact to the tick for waits below this.
const EXACT_TICKS: usize = 60;

/// A slice that is shorter than any ordinary task's.
const SHORT_SLICE_NS: u64 = 300_000;

/// Wakes a [`Thread`], from any context. Dropping the last reference may wait for the alarm.
#[pin_data(PinnedDrop)]
pub struct Waker {
    pending: Atomic<i32>,
    task: SetOnce<ARef<Task>>,
    #[pin]
    alarm: Opaque<bindings::timer_list>,
}

// SAFETY: Timer functions may be called from any thread, and lock the timer themselves.
unsafe impl Send for Waker {}
// SAFETY: As above.
unsafe impl Sync for Waker {}

impl Waker {
    /// Makes a waker. Its thread will run once as soon as it exists.
    pub fn new() -> Result<Arc<Self>> {
        let waker = pin_init!(Self {
            pending: Atomic::new(1),
            task: SetOnce::new(),
            // SAFETY: `ffi_init` passes the pinned place of the timer.
            alarm <- Opaque::ffi_init(|timer| unsafe {
                sys::rdma_helper_timer_setup(timer, Some(Self::ring))
            }),
        });
        Arc::pin_init(waker, GFP_KERNEL)
    }

    /// Makes the thread run once more.
    #[inline]
    pub fn wake(&self) {
        if self.pending.xchg(1, Full) == 0 {
            self.task.as_ref().inspect(|task| task.wake_up());
        }
    }

    /// Sets the alarm to ring no later than a tick after `time`. A distant one rings early, because
    /// the kernel would otherwise let it slip by up to an eighth of the wait.
    pub fn set_alarm(&self, time: Millis) {
        let (now, due) = (clock::ticks(clock::now()), clock::ticks(time));
        let wait = due.saturating_sub(now);
        let early = if wait < EXACT_TICKS { 0 } else { wait / 4 };
        // SAFETY: The timer was set up in `new`.
        unsafe { bindings::mod_timer(self.alarm.get(), due.saturating_sub(early)) };
    }

    /// Whether the alarm is set, and has yet to ring.
    #[inline]
    pub fn has_alarm(&self) -> bool {
        // SAFETY: The timer is initialised. This is `timer_pending`, which is a `READ_ONCE` too.
        !unsafe { (&raw const (*self.alarm.get()).entry.pprev).read_volatile() }.is_null()
    }

    /// # Safety
    ///
    /// `timer` must be the `alarm` of a live `Waker`.
    unsafe extern "C" fn ring(timer: *mut bindings::timer_list) {
        // SAFETY: Dropping a waker waits for this function.
        unsafe { &*container_of!(Opaque::cast_from(timer), Self, alarm) }.wake();
    }
}

#[pinned_drop]
impl PinnedDrop for Waker {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: The timer was set up in `new`.
        unsafe { bindings::timer_shutdown_sync(self.alarm.get()) };
    }
}

/// What a [`Thread`] does when woken.
pub trait Job: Send + 'static {
    /// Does a bounded amount of work, and tells whether more is waiting.
    fn run(&mut self) -> bool;
}

/// A running thread. Dropping it stops the thread, and then drops the job.
///
/// # Invariants
///
/// `state` comes from a `KBox`, and only `task` uses it until that is stopped.
pub struct Thread<J: Job> {
    task: ARef<Task>,
    state: NonNull<(Arc<Waker>, J)>,
}

// SAFETY: The job is `Send`.
unsafe impl<J: Job> Send for Thread<J> {}
// SAFETY: A shared reference gives access to nothing.
unsafe impl<J: Job> Sync for Thread<J> {}

impl<J: Job> Thread<J> {
    /// Starts a thread. `nice` is its priority, from -20 to 19.
    pub fn spawn(name: &CStr, nice: i8, waker: &Arc<Waker>, job: J) -> Result<Self> {
        let mut state = KBox::new((waker.clone(), job), GFP_KERNEL)?;
        let data = (&raw mut *state).cast();
        // SAFETY: `name` is a C string. The thread does not start until it is woken below.
        let task = from_err_ptr(unsafe {
            sys::rdma_helper_kthread_create(Some(Self::main), data, name.as_char_ptr())
        })?;
        // SAFETY: The task exists until it is stopped. A value out of range is ignored.
        unsafe { bindings::set_user_nice(task, nice.into()) };
        // SAFETY: As above, and `Task` is a transparent wrapper.
        let task = ARef::from(unsafe { &*task.cast::<Task>() });
        let state = KBox::leak(state).into();
        waker.task.populate(task.clone());
        task.wake_up();
        Ok(Self { task, state })
    }

    /// Lets the thread run as soon as it is woken. Whatever its priority, it may otherwise have to
    /// wait until the running task has used up its slice.
    pub fn make_urgent(&self) -> Result {
        // SAFETY: This holds a reference to the task.
        to_result(unsafe { sys::rdma_helper_set_slice(self.task.as_ptr(), SHORT_SLICE_NS) })
    }

    /// # Safety
    ///
    /// `state` must be the `state` of the `Thread` whose task is calling.
    unsafe extern "C" fn main(state: *mut c_void) -> c_int {
        // SAFETY: By the invariant, this task alone uses the state until it has returned.
        let (waker, job) = unsafe { &mut *state.cast::<(Arc<Waker>, J)>() };
        // SAFETY: This is a kthread.
        while !unsafe { bindings::kthread_should_stop() } {
            waker.pending.xchg(0, Full);
            match job.run() {
                true => task::yield_if_needed(),
                // SAFETY: This is a kthread, and the flag is only ever accessed atomically.
                false => unsafe { sys::rdma_helper_idle_unless(waker.pending.as_ptr()) },
            }
        }
        0
    }
}

impl<J: Job> Drop for Thread<J> {
    fn drop(&mut self) {
        // SAFETY: The task is a kthread that runs until it is stopped.
        unsafe { bindings::kthread_stop(self.task.as_ptr()) };
        // SAFETY: By the invariant, the state is a box that nothing uses any more.
        drop(unsafe { KBox::from_raw(self.state.as_ptr()) });
    }
}
