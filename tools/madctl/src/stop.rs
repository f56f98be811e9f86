// SPDX-License-Identifier: GPL-2.0

//! Waiting for input, or for the user to end the program.

use nix::{
    poll::{poll, PollFd, PollFlags, PollTimeout},
    sys::{
        signal::Signal::{SIGINT, SIGTERM},
        signalfd::SignalFd,
    },
    Result,
};
use std::{fs::File, os::fd::AsFd};

/// Once this exists, SIGINT and SIGTERM wait here instead of ending the program.
pub struct Stop(SignalFd);

impl Stop {
    pub fn new() -> Result<Self> {
        let signals = SIGINT | SIGTERM;
        signals.thread_block()?;
        SignalFd::new(&signals).map(Self)
    }

    /// Waits until `file` can be read, and gives false if a signal has come instead.
    pub fn wait_for(&self, file: &File) -> Result<bool> {
        let mut fds = [self.0.as_fd(), file.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        poll(&mut fds, PollTimeout::NONE)?;
        Ok(fds[0].any() == Some(false))
    }
}
