// SPDX-License-Identifier: GPL-2.0

//! The SA's notices.

pub use mad_proto::notice::{trap, Notice};

use crate::{wire::PERMISSIVE_LID, Agent, Event, Port, Registration, Result};
use std::{
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

/// What a subscriber hears.
#[derive(Clone, Copy, Debug)]
pub enum Heard {
    /// The subscription stands, and earlier notices may have been missed. Read the state that you
    /// follow from the SA now.
    Gap,
    /// A notice.
    Notice(Notice),
}

/// A subscription that the kernel shares among programs, and renews when the SM changes.
#[derive(Debug)]
pub struct Subscription(Agent);

impl Subscription {
    /// Subscribes to up to 16 traps. A [`Heard::Gap`] comes once the SA has accepted them.
    pub fn open(port: &Port, traps: &[u16]) -> Result<Self> {
        Agent::register(port, Registration::notices(traps)).map(Self)
    }

    /// Waits for the next notice or gap.
    pub fn receive(&mut self) -> Result<Heard> {
        loop {
            if let Some(heard) = self.receive_within(Duration::MAX)? {
                return Ok(heard);
            }
        }
    }

    /// The same, for at most `wait`.
    pub fn receive_within(&mut self, wait: Duration) -> Result<Option<Heard>> {
        let start = Instant::now();
        while let Some(event) = self
            .0
            .receive_within(wait.saturating_sub(start.elapsed()))?
        {
            let Event::Received(report) = event else {
                continue;
            };
            if let Some(notice) = Notice::of(report.mad()) {
                let is_gap =
                    report.peer().lid == PERMISSIVE_LID && notice.trap() == Some(trap::GAP);
                return Ok(Some(if is_gap {
                    Heard::Gap
                } else {
                    Heard::Notice(notice)
                }));
            }
        }
        Ok(None)
    }
}

/// For an agent of [`Registration::notices`] with ranges.
impl From<Agent> for Subscription {
    fn from(agent: Agent) -> Self {
        Self(agent)
    }
}

impl AsFd for Subscription {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
