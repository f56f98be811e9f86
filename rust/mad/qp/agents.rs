// SPDX-License-Identifier: GPL-2.0

//! What agents ask of their QP: to join it, to post, and to leave.

use super::{
    state::{ended, Registered},
    Agent, Kernel, MadQp, Posted, QpLease,
};
use crate::{
    agent::{events, AgentSpec},
    buffer::Chain,
    observe::{log, trace::AgentEvent},
    HEAP,
};
use kernel::prelude::*;
use mad_proto::{
    ctl::Subject,
    engine::{Engine, PostError, Profile, Refusal},
    journal::{Fact, Program},
    stats::Event,
    store::Handle,
    wire::Mad,
};
use rdma::os::{
    clock,
    lease::{Lease, Owner},
    task,
};

/// The most posts that unregistering cancels with interrupts off.
const CANCEL_BATCH: usize = 64;

/// Registers an agent whose `spec` is valid. A collision with another's claim is `EADDRINUSE`.
pub(crate) fn register(qp: &QpLease, spec: &AgentSpec) -> Result<Owner<Agent>> {
    let agent = Agent::new(qp, spec)?;
    let profile = Profile {
        id: agent.id(),
        claim: spec.claim,
        receives: spec.handlers.receives(),
        rmpp: agent.has_rmpp,
    };
    let pages = Engine::<Kernel>::agent_pages(&HEAP).map_err(|_| ENOMEM)?;
    let mut state = qp.state.lock();
    match state
        .engine
        .register(Registered(agent.clone()), &profile, pages)
    {
        Ok(handle) => {
            // Stored under the lock, since the first packet may bring a handler that posts.
            agent.set_handle(handle);
            drop(state);
            agent.trace(AgentEvent::Created);
            Ok(agent)
        }
        Err(Refusal::Collision) => {
            let rival = (spec.claim.as_ref()).and_then(|claim| state.engine.rival(claim));
            let rival = rival.map(|(rival, method)| (rival.program, method));
            drop(state);
            qp.count_refusal("has_owner", agent.program, agent.class.0);
            if let Some((owner, method)) = rival.filter(|_| qp.refusal_lines.allows()) {
                log_collision(&agent, &owner, method);
            }
            Err(EADDRINUSE)
        }
        Err(Refusal::Limit) => {
            drop(state);
            qp.count_refusal("limit", agent.program, agent.class.0);
            Err(ENOSPC)
        }
    }
}

fn log_collision(agent: &Agent, owner: &Program, method: u32) {
    let (class, version) = agent.class;
    log::error(
        &agent.qp.pair,
        fmt!(
            "Method {} already in use in class {:#04x} version {}: {} has it, and {} is refused",
            method,
            class,
            version,
            log::Named(owner),
            log::Named(&agent.program)
        ),
    );
}

/// Cancels the agent's sends, and waits for its handlers and until its buffers are freed.
///
/// If its handlers are idle, the cancelled sends complete in the caller, which then waits for nobody.
pub(crate) fn unregister(agent: Owner<Agent>) {
    agent.trace(AgentEvent::Unregistered);
    let (qp, handle) = (&agent.qp, agent.handle());
    qp.state.lock().engine.close(handle);
    let runner = events::close(&agent);
    let mut has_more = true;
    while has_more {
        let mut cancelled = Chain::new();
        let mut state = qp.state.lock();
        has_more = (0..CANCEL_BATCH).all(|_| {
            let post = state.engine.cancel_oldest(handle);
            // The loop completes a post that the device still holds.
            if let Some(completion) = post.and_then(|post| state.engine.take_completion(post)) {
                cancelled.push(ended(completion), 0);
            }
            post.is_some()
        });
        state.follow_up(&qp.waker, clock::now());
        drop(state);
        while let Some(ended) = cancelled.pop() {
            match &runner {
                Some(runner) => runner.complete(ended),
                None => events::queue_end(ended),
            }
        }
        task::yield_if_needed();
    }
    drop(runner);
    while qp.reassembler.lock().forget_agent(agent.id()) {
        task::yield_if_needed();
    }
}

impl MadQp {
    /// Counts an agent that `program` could not register. `class` is 0 if it is not known.
    pub(crate) fn count_refusal(&self, reason: &'static str, program: Program, class: u8) {
        let mut fact = Fact::new("refused", reason);
        fact.program = program;
        if class != 0 {
            (fact.subject.flags, fact.subject.mgmt_class) = (Subject::HAS_CLASS, class);
        }
        self.record(Event::AgentRefused, &fact);
    }

    /// Sends a buffer of `agent` to the wire, now or when its turn comes. Works in any context,
    /// unless the buffer is the layer's own.
    pub(crate) fn post(&self, agent: &Agent, mut buffer: Posted) -> Result {
        let header = buffer.mad().header;
        let (outgoing, now) = (
            buffer.describe(&header, agent.rmpp_version != 0)?,
            clock::now(),
        );
        let mut state = self.state.lock();
        match state.engine.post(agent.handle(), buffer, &outgoing, now) {
            Ok(handle) => {
                (state.engine.buffer(handle)).inspect(|buffer| buffer.set_handle(handle));
                state.follow_up(&self.waker, now);
                Ok(())
            }
            Err((buffer, error)) => {
                drop(state);
                drop(buffer);
                Err(match error {
                    PostError::Closed => ENODEV,
                    PostError::NoRoom => ENOMEM,
                    PostError::Wire(error) => error,
                })
            }
        }
    }

    /// Whether a post would go straight to the device.
    pub(crate) fn can_send_at_once(&self) -> bool {
        let state = self.state.lock();
        !state.is_down
            && !state.engine.has_queued()
            && state.engine.in_flight() < self.pair.depths().send
    }

    /// Gives the post that `find` names a new timeout, or cancels it with 0. Both closures run under
    /// the lock that keeps a post from completing, and `changed` only if it had not yet ended.
    pub(crate) fn modify(
        &self,
        find: impl FnOnce() -> Handle,
        timeout_ms: u32,
        changed: impl FnOnce(),
    ) -> Result {
        let (mut state, now) = (self.state.lock(), clock::now());
        if !state.engine.modify(find(), timeout_ms, now) {
            return Err(EINVAL);
        }
        changed();
        state.follow_up(&self.waker, now);
        Ok(())
    }

    /// The agent that a local SMP goes to.
    pub(crate) fn local_recipient(&self, smp: &Mad) -> Option<Lease<Agent>> {
        Some(self.state.lock().engine.local_recipient(smp)?.0)
    }
}
