// SPDX-License-Identifier: GPL-2.0

//! What the engine tells its journal and its histograms.

use super::{AgentRef, Engine, Environment, Outcome, Wire};
use crate::{
    address::Peer,
    ctl::{self, Subject},
    journal::{Fact, Program},
    latency::{Micros, Stage},
    limit::is_question,
    stats::{Event, Reason},
    sure,
    wire::{class, method, Header},
    Millis,
};

/// Which wait of a request is being timed, and since when.
#[derive(Clone, Copy)]
pub(super) enum Stopwatch {
    /// It expects no response.
    Off,
    /// It is being posted.
    New,
    /// It has to wait for its turn.
    Held(Micros),
    /// It has gone to the device.
    Sent(Micros),
}

impl<E: Environment> Engine<E> {
    /// Adds to the journal.
    pub fn note(&mut self, fact: &Fact) {
        self.journal.note(fact, self.wire.wall_time());
    }

    /// Counts a dropped packet, also against the agent with `id` if there is one.
    pub fn count_drop(&mut self, id: u32, reason: Reason) {
        self.count_drop_of(id, reason, Subject::default());
    }

    /// The same, for a packet that is still at hand.
    #[cold]
    pub fn count_drop_of(&mut self, id: u32, reason: Reason, subject: Subject) {
        self.wire.dropped(id, reason);
        self.counters.count_drop(reason);
        let mut program = Program::default();
        if let Some(index) = self.agent_index(id) {
            let agent = sure!(self.agents.get_mut(index));
            agent.counters.count_drop(reason);
            program = agent.client.program();
        }
        self.note(&Fact {
            subject,
            program,
            ..Fact::new("drop", reason.name())
        });
    }

    /// The MAD of a transaction, and where it went.
    fn subject(&self, index: u32) -> Subject {
        let transaction = sure!(self.transactions.get(index));
        let mad = self.wire.first_mad(&transaction.buffer);
        Subject::of(mad, transaction.destination.peer())
    }

    /// Notes a request of an agent that is going, if it has waited for half of its timeout. A program
    /// that keeps its own time may give up and exit just before the request would have timed out.
    pub(super) fn note_if_given_up(&mut self, index: u32) {
        let transaction = sure!(self.transactions.get(index));
        if let Stopwatch::Sent(since) = transaction.stopwatch {
            let waited_ms = self.wire.micros().wrapping_sub(since) / 1000;
            if waited_ms >= transaction.timeout_ms.div_ceil(2) {
                self.count(transaction.agent, Event::Timeout);
                self.note_failure(index, Outcome::TimedOut);
            }
        }
    }

    /// Notes a post that has just ended otherwise than its agent wanted.
    #[cold]
    pub(super) fn note_failure(&mut self, index: u32, outcome: Outcome) {
        let transaction = sure!(self.transactions.get(index));
        let is_unacknowledged =
            (transaction.transfer.as_ref()).is_some_and(|t| !t.sender.is_complete());
        let (event, reason, values) = match outcome {
            Outcome::TimedOut => match transaction.stopwatch {
                Stopwatch::Held(_) => ("timeout", "never_sent", [0; 2]),
                _ if is_unacknowledged => ("timeout", "no_ack", [0; 2]),
                _ => ("timeout", "no_response", [0; 2]),
            },
            Outcome::Aborted(status) => ("abort", "rmpp", [status.into(), 0]),
            Outcome::RedirectLoop => ("abort", "redirect_loop", [0; 2]),
            Outcome::Failed { status, vendor } => ("send-error", "failed", [status.into(), vendor]),
            _ => ("send-error", "refused", [0; 2]),
        };
        let program = sure!(self.agents.get(transaction.agent)).client.program();
        let subject = self.subject(index);
        self.note(&Fact {
            event,
            reason,
            subject,
            program,
            values,
        });
    }

    /// A post has been accepted. If it has not gone to the device, it waits from now on.
    #[inline]
    pub(super) fn time_post(&mut self, index: u32) {
        if let stopwatch @ Stopwatch::New = &mut sure!(self.transactions.get_mut(index)).stopwatch {
            *stopwatch = Stopwatch::Held(self.wire.micros());
        }
    }

    /// The device has taken a packet of a transaction.
    #[inline]
    pub(super) fn time_transmission(&mut self, index: u32) {
        let transaction = sure!(self.transactions.get_mut(index));
        let since = match transaction.stopwatch {
            Stopwatch::Off | Stopwatch::Sent(_) => return,
            Stopwatch::New => None,
            Stopwatch::Held(since) => Some(since),
        };
        let micros = self.wire.micros();
        transaction.stopwatch = Stopwatch::Sent(micros);
        let waited = since.map_or(0, |since| micros.wrapping_sub(since));
        self.latencies
            .count(transaction.class, Stage::Queue, waited);
    }

    /// A request has had its answer.
    #[inline]
    pub(super) fn time_answer(&mut self, index: u32, now: Millis) {
        let transaction = sure!(self.transactions.get_mut(index));
        let Stopwatch::Sent(since) = core::mem::replace(&mut transaction.stopwatch, Stopwatch::Off)
        else {
            return;
        };
        let micros = self.wire.micros().wrapping_sub(since);
        self.latencies.count(transaction.class, Stage::Wire, micros);
        if self.latencies.is_slow(micros, now) {
            self.note_slow(index, micros, now);
        }
    }

    #[cold]
    fn note_slow(&mut self, index: u32, micros: Micros, now: Millis) {
        let subject = self.subject(index);
        let slow = ctl::Slow {
            time_ns: self.wire.wall_time(),
            subject,
            micros,
            reserved: 0,
        };
        self.latencies.note_slow(&slow, now);
    }

    /// Whether the limits let a request through.
    #[inline]
    pub(super) fn is_within_limits(&mut self, header: &Header, from: Peer, now: Millis) -> bool {
        (self.limits.as_mut()).is_none_or(|limits| limits.admit(header, from, now))
    }

    /// A request goes to its owner.
    #[inline]
    pub(super) fn time_delivery(&mut self, header: &Header, now: Millis) {
        let is_answered = match header.class {
            class::CM => is_question(header),
            _ => !matches!(header.method, method::SEND | method::TRAP),
        };
        if is_answered {
            self.latencies
                .begin_serving(header, || self.wire.micros(), now);
        }
    }

    /// An agent sends a MAD, which may answer such a request.
    #[inline]
    pub(super) fn time_response(&mut self, header: &Header) {
        if header.is_response() || !is_question(header) {
            self.latencies.end_serving(header, || self.wire.micros());
        }
    }
}
