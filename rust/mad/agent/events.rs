// SPDX-License-Identifier: GPL-2.0

//! Running an agent's handlers: one at a time, and in the order of its events.
//!
//! They run from the agent's own work item, so that a slow one delays nobody else. The handlers of
//! an agent that has promised not to block run in the caller instead, if nothing is waiting.

use super::{
    copies::{Message, Ticket},
    handlers::Cause,
    queue::{Event, Queue, Waiting},
    Agent, AgentQp, EarlyRequest,
};
use crate::{
    buffer::{Ended, Packet, SharedPacket},
    fifo,
    observe::{self, trace},
};
use kernel::{
    new_condvar,
    prelude::*,
    sync::{new_spinlock_irq, Arc, CondVar, SpinLockIrq},
};
use mad_proto::{
    notice::Notice,
    sa::DEFAULT_PKEY,
    stats::Reason,
    wire::{MAD_SIZE, PERMISSIVE_LID},
    Millis,
};
use rdma::os::{lease::Lease, task, work::Chore};
use zerocopy::IntoBytes;

/// The most events in one run of the work item.
const BATCH: usize = 64;
/// When to try again if there is no memory for a gap notice.
const RETRY: Millis = 100;

/// The memory in which a packet waits for an agent.
pub(crate) type Place<Q> = fifo::Place<Waiting<Agent<Q>>>;

struct State<Q: AgentQp> {
    queue: Queue<Agent<Q>>,
    /// A [`Runner`] exists, or the work item is due to make one. The queue is empty otherwise.
    is_busy: bool,
    /// The agent, while the work item is due.
    due: Option<Lease<Agent<Q>>>,
    /// How many of the queue's events have been through their handlers.
    served: u64,
    /// How many of them the callers of [`flush`] wait for.
    awaited: u64,
    /// The agent is unregistering.
    is_closed: bool,
}

#[pin_data]
pub(super) struct Events<Q: AgentQp> {
    #[pin]
    state: SpinLockIrq<State<Q>>,
    #[pin]
    served: CondVar,
}

impl<Q: AgentQp> Events<Q> {
    pub(super) fn new() -> impl PinInit<Self> {
        const { assert!(Place::<Q>::SIZE <= Ticket::SIZE) };
        pin_init!(Self {
            state <- new_spinlock_irq!(State {
                queue: Queue::new(),
                is_busy: false,
                due: None,
                served: 0,
                awaited: 0,
                is_closed: false,
            }),
            served <- new_condvar!(),
        })
    }

    /// Notes that every event that has been taken has been through its handlers.
    fn note_served(&self, state: &mut State<Q>) {
        if core::mem::replace(&mut state.served, state.queue.taken) < state.awaited {
            self.served.notify_all();
        }
    }
}

impl<Q: AgentQp> Chore for Events<Q> {
    fn run(&self) -> Option<Millis> {
        let agent = self.state.lock().due.take()?;
        Runner::new(&agent).run_queued();
        None
    }
}

/// The sole right to run an agent's handlers. Dropping it leaves the rest to the work item.
pub(crate) struct Runner<'a, Q: AgentQp> {
    agent: &'a Lease<Agent<Q>>,
    /// How long that is to wait.
    pause: Millis,
}

impl<'a, Q: AgentQp> Runner<'a, Q> {
    /// For the caller who has set `is_busy`, or taken `due`.
    fn new(agent: &'a Lease<Agent<Q>>) -> Self {
        Self { agent, pause: 0 }
    }

    /// Takes the right, if nothing is running or waiting.
    fn claim(agent: &'a Lease<Agent<Q>>) -> Option<Self> {
        let was_busy = core::mem::replace(&mut agent.events.state.lock().is_busy, true);
        (!was_busy).then(|| Self::new(agent))
    }

    /// Likewise, if the agent's handlers may run in anyone's context.
    fn claim_nonblocking(agent: &'a Lease<Agent<Q>>) -> Option<Self> {
        agent.is_nonblocking.then(|| Self::claim(agent))?
    }

    /// Runs some of the events that wait. May sleep.
    fn run_queued(mut self) {
        let events = &self.agent.events;
        for _ in 0..BATCH {
            let mut state = events.state.lock();
            events.note_served(&mut state);
            let (event, is_closed) = (state.queue.pop(), state.is_closed);
            drop(state);
            match event {
                None => break,
                Some(event) if is_closed && event.is_unasked() => {}
                Some(event) => self.run(event),
            }
            if self.pause != 0 {
                break;
            }
            task::yield_if_needed();
        }
    }

    fn run(&mut self, event: Event<Agent<Q>>) {
        match event {
            Event::Unasked(packet) => self.receive(packet, Cause::None),
            Event::Copy(ticket) => {
                let packet = ticket.packet().clone();
                drop(ticket);
                self.receive(packet, Cause::None);
            }
            Event::Gap => match self.gap_notice() {
                Ok(notice) => self.receive(notice.into(), Cause::None),
                Err(_) => self.owe_gap(),
            },
            Event::Caused(packet, ended) => {
                self.receive(packet.into(), Cause::Ended(&ended));
                match ended.agent().id() == self.agent.id() {
                    true => self.complete(ended),
                    false => end(ended),
                }
            }
            Event::Early(packet, request) => self.receive(packet.into(), Cause::Early(&request)),
            Event::End(ended) => self.complete(ended),
        }
    }

    fn receive(&mut self, mut packet: SharedPacket, cause: Cause<'_, Agent<Q>>) {
        let agent = self.agent;
        if observe::is_on() {
            agent.trace(trace::AgentEvent::Received);
        }
        if !agent.only_reads && packet.has_other_readers() {
            let Ok(copy) = packet.try_clone() else {
                agent.qp.count_drop(agent.id(), Reason::NoMemory);
                return self.owe_gap();
            };
            packet = copy.into();
        }
        agent.c.received(packet, cause);
    }

    /// Runs the send handler, ahead of what waits. No response to the post may be among that.
    pub(crate) fn complete(&self, ended: Ended<Agent<Q>>) {
        if observe::is_on() {
            let (qp, id, header) = (self.agent.qp.pair(), self.agent.id(), &ended.mad().header);
            trace::completed(qp, id, header, ended.status(), ended.retries());
        }
        self.agent.c.completed(ended);
    }

    fn gap_notice(&self) -> Result<Packet> {
        let (qp, port) = (self.agent.qp.pair(), self.agent.qp.pair().port());
        let pkey_index = port.pkey_index(DEFAULT_PKEY).unwrap_or(0);
        let arrival = qp.local_arrival(port.number(), PERMISSIVE_LID, pkey_index, MAD_SIZE);
        Packet::new(port, &arrival, Notice::gap_report().as_bytes())
    }

    /// Arranges to tell a listener of a loss, when there may be memory again.
    fn owe_gap(&mut self) {
        if self.agent.hears_notices {
            self.agent.events.state.lock().queue.push_gap_first();
            self.pause = RETRY;
        }
    }
}

impl<Q: AgentQp> Drop for Runner<'_, Q> {
    fn drop(&mut self) {
        let events = &self.agent.events;
        let mut state = events.state.lock();
        events.note_served(&mut state);
        state.is_busy = !state.queue.is_empty();
        if state.is_busy {
            state.due = Some(self.agent.clone());
            events.schedule(self.pause);
        }
    }
}

/// Lets `add` add to an agent's queue, and sees that it runs. Works in any context.
fn queue<Q: AgentQp, R>(agent: &Lease<Agent<Q>>, add: impl FnOnce(&mut Queue<Agent<Q>>) -> R) -> R {
    let mut state = agent.events.state.lock();
    let result = add(&mut state.queue);
    if !state.is_busy && !state.queue.is_empty() {
        (state.is_busy, state.due) = (true, Some(agent.clone()));
        agent.events.schedule(0);
    }
    result
}

/// Gives `agent` a packet that answers none of its requests, or gives it back. May sleep.
pub(crate) fn receive<Q: AgentQp>(
    agent: &Lease<Agent<Q>>,
    packet: SharedPacket,
) -> Result<(), (Reason, SharedPacket)> {
    if let Some(mut runner) = Runner::claim_nonblocking(agent) {
        runner.run(Event::Unasked(packet));
        return Ok(());
    }
    let Ok(place) = Place::new() else {
        return Err((Reason::NoMemory, packet));
    };
    queue(agent, |queue| {
        if queue.room_for(&packet).is_none() {
            return Err((Reason::UnreadLimit, packet));
        }
        queue.push(place, Event::Unasked(packet));
        Ok(())
    })
}

/// Gives the agent of `request` its response and its completion. Gives `place` back if it was not
/// needed. May sleep.
pub(crate) fn respond<Q: AgentQp>(
    response: Packet,
    request: Ended<Agent<Q>>,
    place: Place<Q>,
) -> Option<Place<Q>> {
    let agent = request.agent().clone();
    let Some(mut runner) = Runner::claim_nonblocking(&agent) else {
        queue_caused(&agent, response, request, place);
        return None;
    };
    runner.run(Event::Caused(response, request));
    Some(place)
}

/// Gives the agent of a post its completion. May sleep.
pub(crate) fn end<Q: AgentQp>(ended: Ended<Agent<Q>>) {
    let agent = ended.agent().clone();
    let Some(mut runner) = Runner::claim_nonblocking(&agent) else {
        return queue_end(ended);
    };
    runner.run(Event::End(ended));
}

/// As [`end`], but it calls no handler, and works in any context. So do the next three.
pub(crate) fn queue_end<Q: AgentQp>(ended: Ended<Agent<Q>>) {
    queue(&ended.agent().clone(), |queue| queue.push_end(ended));
}

/// Queues a packet for `agent`, and the completion of the post that has brought it about.
pub(crate) fn queue_caused<Q: AgentQp>(
    agent: &Lease<Agent<Q>>,
    packet: Packet,
    cause: Ended<Agent<Q>>,
    place: Place<Q>,
) {
    queue(agent, |queue| {
        queue.push(place, Event::Caused(packet, cause))
    });
}

/// Queues a response whose request has yet to complete.
pub(crate) fn queue_early<Q: AgentQp>(
    agent: &Lease<Agent<Q>>,
    response: Packet,
    request: EarlyRequest,
    place: Place<Q>,
) {
    queue(agent, |queue| {
        queue.push(place, Event::Early(response, request))
    });
}

/// Queues a gap notice for a listener, if it hears notices.
pub(crate) fn queue_gap<Q: AgentQp>(listener: &Lease<Agent<Q>>) {
    if listener.hears_notices {
        queue(listener, Queue::push_gap);
    }
}

/// Queues a copy of `message` for a listener. May sleep.
pub(crate) fn queue_copy<Q: AgentQp>(
    listener: &Lease<Agent<Q>>,
    message: &Arc<Message>,
) -> Result<(), Reason> {
    let place = Place::new().map_err(|_| Reason::NoMemory)?;
    let queued = queue(listener, |queue| {
        let ticket = Ticket::new(message, queue.room_for(message.packet())?)?;
        queue.push(place, Event::Copy(ticket));
        Some(())
    });
    queued.ok_or(Reason::ListenerFull)
}

/// Begins to unregister: the agent hears no more of what it did not ask for. If its handlers are
/// idle, the caller gets the right to run them.
pub(crate) fn close<Q: AgentQp>(agent: &Lease<Agent<Q>>) -> Option<Runner<'_, Q>> {
    agent.events.state.lock().is_closed = true;
    Runner::claim(agent)
}

pub(crate) fn is_closed<Q: AgentQp>(agent: &Agent<Q>) -> bool {
    agent.events.state.lock().is_closed
}

/// Waits until all that is queued for the agent now has been through its handlers.
pub(crate) fn flush<Q: AgentQp>(agent: &Agent<Q>) {
    let mut state = agent.events.state.lock();
    let queued = state.queue.queued;
    state.awaited = queued;
    while state.served < queued {
        agent.events.served.wait(&mut state);
    }
}
