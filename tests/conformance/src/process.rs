// SPDX-License-Identifier: GPL-2.0

//! Work in the background, in a process of its own.

/// A forked process, which is killed when this is dropped.
pub struct Process(libc::pid_t);

impl Process {
    /// Calls `step` for ever in a new process. The caller has one thread.
    pub fn looping(mut step: impl FnMut()) -> Self {
        // SAFETY: With one thread, the child inherits no lock that is held.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0, "fork failed");
        if pid > 0 {
            return Self(pid);
        }
        // SAFETY: The call takes no pointer.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        loop {
            step();
        }
    }

    pub fn id(&self) -> libc::pid_t {
        self.0
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let mut status = 0;
        // SAFETY: The id is that of our child, which has not been waited for.
        unsafe {
            libc::kill(self.0, libc::SIGKILL);
            libc::waitpid(self.0, &mut status, 0);
        }
        assert!(libc::WIFSIGNALED(status), "a background process failed");
    }
}
