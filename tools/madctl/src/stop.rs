// SPDX-License-Identifier: GPL-2.0

//! Waiting for input, or for the user to end the program.

use std::{
    fs::File,
    io::{Error, Result},
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

/// Once this exists, SIGINT and SIGTERM wait here instead of ending the program.
pub struct Stop(OwnedFd);

/// Blocks the signals, and gives their set.
fn block() -> libc::sigset_t {
    // SAFETY: Zero is a valid set, and the calls touch no other memory.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigaddset(&mut set, libc::SIGINT);
        libc::sigaddset(&mut set, libc::SIGTERM);
        libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
        set
    }
}

impl Stop {
    pub fn new() -> Result<Self> {
        // SAFETY: The set is valid, and nothing else owns a new descriptor.
        unsafe {
            match libc::signalfd(-1, &block(), libc::SFD_CLOEXEC) {
                -1 => Err(Error::last_os_error()),
                fd => Ok(Self(OwnedFd::from_raw_fd(fd))),
            }
        }
    }

    /// Waits until `file` can be read, and gives false if a signal has come instead.
    pub fn wait_for(&self, file: &File) -> Result<bool> {
        let mut fds = [self.0.as_raw_fd(), file.as_raw_fd()].map(|fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        });
        // SAFETY: The array has two entries.
        match unsafe { libc::poll(fds.as_mut_ptr(), 2, -1) } {
            -1 => Err(Error::last_os_error()),
            _ => Ok(fds[0].revents == 0),
        }
    }
}
