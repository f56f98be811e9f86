// SPDX-License-Identifier: GPL-2.0

//! One post, from its arrival to its completion.

use super::{flow::Credit, record::Stopwatch};
use crate::{
    address::Destination,
    rmpp::{Layout, Sender},
    store::{Timed, Timer},
    wire::{class, Header},
    Millis,
};

/// The longest wait for an ACK.
const ACK_WAIT: u32 = 2000;

/// What a request does beyond plain retries. The default is nothing.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Policy {
    /// Follow ClassPortInfo redirects.
    pub redirect: bool,
    /// Retry after a Busy status too, with growing waits, until the deadline.
    pub back_off: bool,
    /// With either, the request ends this long after its post. 0 stands for the time that plain
    /// retries would take.
    pub deadline_ms: u32,
}

impl Policy {
    /// Follows redirects and backs off until the deadline.
    pub const fn patient(deadline_ms: u32) -> Self {
        Self {
            redirect: true,
            back_off: true,
            deadline_ms,
        }
    }

    /// A timeout and a number of retries that spread four attempts over the deadline.
    pub const fn attempts(&self) -> (u32, u32) {
        (self.deadline_ms.div_ceil(4), 3)
    }

    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        !self.redirect && !self.back_off
    }
}

/// What [`super::Engine::post`] needs to know of a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing<'a> {
    /// Its header.
    pub header: &'a Header,
    /// Where it goes. Needed only if it can be answered.
    pub destination: Destination,
    /// How long each attempt waits for a response. 0 expects none.
    pub timeout_ms: u32,
    /// How many more attempts may follow the first.
    pub retries: u32,
    /// Its segments, if the engine is to run RMPP for it.
    pub layout: Option<Layout>,
    /// It is part of an RMPP transfer, whoever runs that. RMPP has its own flow control.
    pub is_rmpp: bool,
    /// See [`Policy`].
    pub policy: Policy,
}

/// How a post ended.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Outcome {
    /// It was sent and, if it waited for that, answered.
    Success,
    /// No response or ACK came.
    TimedOut,
    /// It was cancelled, or its agent is unregistering.
    Cancelled,
    /// The RMPP transfer ended with this status.
    Aborted(u8),
    /// The device refused it after it had waited its turn, or has stopped sending.
    Refused,
    /// It was redirected too often.
    RedirectLoop,
    /// The device failed to send it.
    Failed {
        /// The completion status.
        status: u8,
        /// The device's own code.
        vendor: u32,
    },
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum State {
    /// In its flow's backlog, for want of a credit.
    Backlog,
    /// In its agent's ready list or in the bulk list, for want of room in the send queue.
    Queued,
    /// With the device, or waiting for a response or an ACK.
    Active,
    /// Decided. It joins the done list once the device has finished with it.
    Ended,
}

pub(super) struct OutgoingTransfer {
    pub(super) layout: Layout,
    pub(super) sender: Sender,
    /// When the ACK timer expires, in ms after the post. Probes come sooner. 0 while it is stopped.
    pub(super) ack_due: u32,
    /// How many windows it has had since it last went to the back of its flow.
    pub(super) streak: u8,
}

pub(super) struct Transaction<B> {
    pub(super) buffer: B,
    pub(super) tid: u64,
    pub(super) posted: Millis,
    pub(super) stopwatch: Stopwatch,
    pub(super) timer: Timer,
    pub(super) destination: Destination,
    pub(super) transfer: Option<OutgoingTransfer>,
    pub(super) state: State,
    /// It counts once the transaction has ended.
    pub(super) outcome: Outcome,
    pub(super) policy: Policy,
    /// The index of its agent.
    pub(super) agent: u32,
    pub(super) timeout_ms: u32,
    pub(super) retries: u32,
    pub(super) retries_left: u32,
    pub(super) retries_used: u32,
    /// How many of its packets the device has.
    pub(super) in_flight: u32,
    pub(super) class: u8,
    pub(super) is_response: bool,
    /// The index of its flow, if it is subject to flow control.
    pub(super) flow: Option<u32>,
    pub(super) credit: Option<Credit>,
    /// The redirects followed since it last went to its own destination.
    pub(super) hops: u8,
    /// Its timer ends a pause after a Busy, not a wait for an answer.
    pub(super) deferred: bool,
}

impl<B> Timed for Transaction<B> {
    #[inline]
    fn timer(&mut self) -> &mut Timer {
        &mut self.timer
    }
}

impl<B> Transaction<B> {
    #[inline]
    pub(super) fn new(buffer: B, agent: u32, post: &Outgoing<'_>, now: Millis) -> Self {
        let (class, is_response) = (post.header.class, post.header.is_response());
        Self {
            buffer,
            tid: post.header.tid.get(),
            posted: now,
            stopwatch: match post.timeout_ms != 0 && !is_response {
                true => Stopwatch::New,
                false => Stopwatch::Off,
            },
            timer: Timer::default(),
            destination: post.destination,
            transfer: None,
            state: State::Active,
            outcome: Outcome::Success,
            policy: Policy::default(),
            agent,
            timeout_ms: post.timeout_ms,
            retries: post.retries,
            retries_left: post.retries,
            retries_used: 0,
            in_flight: 0,
            class,
            is_response,
            flow: None,
            credit: None,
            hops: 0,
            deferred: false,
        }
    }

    /// Takes on a policy, if it is a request that is free to.
    pub(super) fn adopt(&mut self, policy: Policy) {
        // CM and SMPs have timing rules of their own, and neither is ever redirected or busy.
        let has_own_rules = self.class == class::CM || class::is_smp(self.class);
        if self.timeout_ms != 0 && !self.is_response && !has_own_rules {
            self.policy = policy;
            if policy.deadline_ms == 0 {
                let attempts = self.retries.saturating_add(1);
                self.policy.deadline_ms = self.timeout_ms.saturating_mul(attempts);
            }
        }
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        self.state == State::Ended
    }

    /// When it must end, whatever its state.
    #[inline]
    pub(super) fn deadline(&self) -> Option<Millis> {
        let deadline = self.posted.saturating_add(self.policy.deadline_ms.into());
        (!self.policy.is_plain()).then_some(deadline)
    }

    /// Its RMPP transfer, while some segment is unacknowledged.
    #[inline]
    pub(super) fn open_transfer(&mut self) -> Option<&mut OutgoingTransfer> {
        self.transfer.as_mut().filter(|t| !t.sender.is_complete())
    }

    /// Whether it has RMPP segments to send.
    pub(super) fn has_segments(&self) -> bool {
        self.transfer.as_ref().is_some_and(|t| t.sender.has_more())
    }

    /// How long it waits for an ACK.
    pub(super) fn ack_wait(&self) -> u32 {
        match self.timeout_ms {
            wait @ 1..=ACK_WAIT => wait,
            _ => ACK_WAIT,
        }
    }

    /// Makes its RMPP transfer, if it has one, begin again.
    pub(super) fn restart_transfer(&mut self) {
        if let Some(transfer) = &mut self.transfer {
            *transfer = OutgoingTransfer::new(transfer.layout, 1);
        }
    }
}

impl OutgoingTransfer {
    pub(super) fn new(layout: Layout, window: u32) -> Self {
        Self {
            layout,
            sender: Sender::new(layout.count(), window),
            ack_due: 0,
            streak: 0,
        }
    }
}
