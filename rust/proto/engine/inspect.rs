// SPDX-License-Identifier: GPL-2.0

//! What administrators can see of an engine. Each call reads one slot, so a listing of any length
//! can let go of the lock as often as it likes.

use super::{transaction::State, Engine, Environment};
use crate::{address::Peer, registration::Claim, rmpp::Sender, stats::Counters, sure, Millis};

/// An agent.
pub struct AgentView<'a, C> {
    /// The agent itself.
    pub client: &'a C,
    /// The requests that it receives.
    pub claim: Option<&'a Claim>,
    /// Its posts that have not completed.
    pub outstanding: u32,
    /// What has happened to it.
    pub counters: &'a Counters,
}

/// What a post is waiting for, in the order of [`crate::ctl::Request::STATES`].
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Phase {
    /// For flow control to let it start.
    Backlog,
    /// For room in the send queue.
    Queued,
    /// For the device.
    Sending,
    /// For a response or an ACK.
    Waiting,
    /// For the pause after a Busy to end.
    Busy,
    /// For its completion to be delivered.
    Ending,
}

/// A post that has not completed.
pub struct RequestView<'a, B> {
    /// What was posted.
    pub buffer: &'a B,
    /// The id of its agent.
    pub agent: u32,
    /// Where it went, if known.
    pub peer: Option<Peer>,
    /// What it is waiting for.
    pub phase: Phase,
    /// When it was posted.
    pub posted: Millis,
    /// When its wait ends.
    pub deadline: Option<Millis>,
    /// The timeout of each attempt.
    pub timeout_ms: u32,
    /// The retries that it was given.
    pub retries: u32,
    /// The retries so far.
    pub retries_used: u32,
    /// The state of its RMPP transfer.
    pub transfer: Option<&'a Sender>,
    /// When that transfer began to wait for the ACK that it still lacks.
    pub last_progress: Option<Millis>,
}

impl<E: Environment> Engine<E> {
    /// One more than the largest index for [`Self::agent_at`].
    pub fn agent_slots(&self) -> u32 {
        self.agents.slots()
    }

    /// One more than the largest index for [`Self::request_at`].
    pub fn request_slots(&self) -> u32 {
        self.transactions.slots()
    }

    /// The agent in slot `index`, if there is one.
    pub fn agent_at(&self, index: u32) -> Option<AgentView<'_, E::AgentRef>> {
        let agent = self.agents.get(index)?;
        Some(AgentView {
            client: &agent.client,
            claim: agent.claim.as_ref(),
            outstanding: agent.outstanding,
            counters: &agent.counters,
        })
    }

    /// The post in slot `index`, if there is one.
    pub fn request_at(&self, index: u32) -> Option<RequestView<'_, E::Buffer>> {
        let transaction = self.transactions.get(index)?;
        // Progress restarts the ACK timer and restores the retries.
        let waits =
            (transaction.retries.saturating_sub(transaction.retries_left)).saturating_add(1);
        let last_progress = (transaction.transfer.as_ref().filter(|t| t.ack_due != 0)).map(|t| {
            let waited = transaction.ack_wait().saturating_mul(waits);
            (transaction.posted).saturating_add(t.ack_due.saturating_sub(waited).into())
        });
        Some(RequestView {
            last_progress,
            buffer: &transaction.buffer,
            agent: sure!(self.agents.get(transaction.agent)).id,
            peer: transaction.destination.peer(),
            phase: match transaction.state {
                State::Backlog => Phase::Backlog,
                State::Queued => Phase::Queued,
                State::Active if transaction.in_flight != 0 => Phase::Sending,
                State::Active if transaction.deferred => Phase::Busy,
                State::Active => Phase::Waiting,
                State::Ended => Phase::Ending,
            },
            posted: transaction.posted,
            deadline: transaction.timer.deadline(),
            timeout_ms: transaction.timeout_ms,
            retries: transaction.retries,
            retries_used: transaction.retries_used,
            transfer: transaction.transfer.as_ref().map(|t| &t.sender),
        })
    }
}
