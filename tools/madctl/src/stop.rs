// SPDX-License-Identifier: GPL-2.0

//! Waiting for input, or for the user to end the program.

use nix::{
    poll::{poll, PollFd, PollFlags, PollTimeout},
    sys::signal::Signal::{SIGINT, SIGTERM},
    sys::signalfd::SignalFd,
};
use std::{
    io::{Result, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    thread,
    time::Duration,
};

/// How long a program that was told to end may go without progress.
const GRACE: Duration = Duration::from_millis(500);

/// Waits until `fd` can be read, and tells whether that was within `wait`.
pub fn readable(fd: BorrowedFd<'_>, wait: Duration) -> bool {
    let timeout = PollTimeout::try_from(wait);
    let mut fds = [PollFd::new(fd, PollFlags::POLLIN)];
    poll(&mut fds, timeout.unwrap_or(PollTimeout::MAX)).is_ok_and(|ready| ready != 0)
}

/// What ended a wait.
#[derive(PartialEq)]
pub enum Woken {
    Input,
    Timeout,
    Signal,
}

/// Once this exists, SIGINT and SIGTERM ask the program to finish instead of ending it.
pub struct Stop(UnixStream);

impl Stop {
    /// A program that cannot finish is ended by `give_up`, on another thread. That happens at a
    /// second signal, or once `is_stuck` holds; it is asked at intervals after the first.
    pub fn new(
        mut is_stuck: impl FnMut() -> bool + Send + 'static,
        give_up: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        let set = SIGINT | SIGTERM;
        set.thread_block()?;
        let (signals, (ours, mut theirs)) = (SignalFd::new(&set)?, UnixStream::pair()?);
        thread::spawn(move || {
            while !matches!(signals.read_signal(), Ok(Some(_))) {}
            _ = theirs.write(&[0]);
            is_stuck();
            while !readable(signals.as_fd(), GRACE) && !is_stuck() {}
            // Its last words may be for a reader that has stalled too.
            nix::unistd::alarm::set(1);
            give_up();
            std::process::exit(1);
        });
        Ok(Self(ours))
    }

    /// Waits until `input` can be read, for at most `wait`.
    pub fn wait_for(&self, input: impl AsFd, wait: Duration) -> Result<Woken> {
        let mut fds = [self.0.as_fd(), input.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        poll(
            &mut fds,
            PollTimeout::try_from(wait).unwrap_or(PollTimeout::MAX),
        )?;
        Ok(match fds.map(|fd| fd.any() != Some(false)) {
            [true, _] => Woken::Signal,
            [_, true] => Woken::Input,
            _ => Woken::Timeout,
        })
    }
}
