// SPDX-License-Identifier: GPL-2.0

//! Tasks.

use crate::{bindings, prelude::*};
pub use kernel::task::*;

/// The pointers of a `Task`.
#[cfg(lacks_task_raw)]
pub trait TaskRaw {
    /// The calling task.
    fn current_raw() -> *mut bindings::task_struct {
        // SAFETY: `get_current` may be called in any context.
        unsafe { bindings::get_current() }
    }

    /// The C structure.
    fn as_ptr(&self) -> *mut bindings::task_struct;
}

#[cfg(lacks_task_raw)]
impl TaskRaw for Task {
    fn as_ptr(&self) -> *mut bindings::task_struct {
        core::ptr::from_ref(self).cast_mut().cast()
    }
}

/// `Task::tgid`.
#[cfg(lacks_task_tgid)]
pub trait TaskTgid {
    /// The id of the task's process, in the initial namespace.
    fn tgid(&self) -> bindings::pid_t;
}

#[cfg(lacks_task_tgid)]
impl TaskTgid for Task {
    fn tgid(&self) -> bindings::pid_t {
        // SAFETY: The task is alive, and its `tgid` never changes.
        unsafe { (*self.as_ptr()).tgid }
    }
}
