// SPDX-License-Identifier: GPL-2.0

//! Registering and unregistering agents.

use super::{claims::PAGE_OF_CLAIMS, AgentRef, Engine, Environment, Outcome};
use crate::{
    invariant::Tally,
    registration::{Claim, Role},
    stats::{Counters, Event},
    store::{ArenaSlot, Handle, List, NoMemory, Spare},
    sure,
    wire::Mad,
};

/// The most agents on one QP.
pub const MAX_AGENTS: u32 = 65_536;
/// How many of them may be listeners.
pub const MAX_LISTENERS: u32 = 8192;
/// How many may own some requests.
pub const MAX_OWNERS: u32 = 8192;
pub(super) const PAGE_OF_AGENTS: usize = 4;

/// What an agent registers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Profile {
    /// The upper half of its TIDs. Never 0.
    pub id: u32,
    /// The requests that it receives.
    pub claim: Option<Claim>,
    /// Whether it has a receive handler.
    pub receives: bool,
    /// Whether the engine runs RMPP for it.
    pub rmpp: bool,
}

/// Why [`Engine::register`] changed nothing.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Refusal {
    /// Another agent owns some of the requests.
    Collision,
    /// The QP has as many agents of the kind as it may.
    Limit,
}

pub(super) struct Agent<C> {
    pub(super) client: C,
    pub(super) id: u32,
    pub(super) receives: bool,
    pub(super) rmpp: bool,
    pub(super) closing: bool,
    pub(super) claim: Option<Claim>,
    /// Its entries in the index of claims.
    pub(super) filings: List,
    /// How many requests it may have outstanding to one destination, if there is a limit.
    pub(super) request_limit: Option<u32>,
    /// Its posts whose completion has not been taken.
    pub(super) outstanding: u32,
    /// Those of them that have not ended.
    pub(super) unended: List,
    /// MADs that wait for the send queue.
    pub(super) ready: List,
    pub(super) counters: Counters,
}

impl<C: AgentRef> Agent<C> {
    #[inline]
    pub(super) fn takes_responses_to(&self, id: u32) -> bool {
        self.id == id && self.receives && !self.closing
    }

    pub(super) fn listens_to(&self, mad: &Mad, pkey_index: u16) -> bool {
        let listens = |claim: &Claim| claim.role == Role::Listener && claim.takes(mad);
        self.claim.as_ref().is_some_and(listens) && self.client.may_receive(pkey_index)
    }
}

/// How many agents of each kind there are, without those that are unregistering.
#[derive(Default)]
pub(super) struct Census {
    pub(super) listeners: u32,
    owners: u32,
    send_only: u32,
}

impl Census {
    /// Applies `change` to each count that includes `agent`.
    fn update<C>(&mut self, agent: &Agent<C>, change: fn(&mut u32, u32)) {
        let role = agent.claim.map(|claim| claim.role);
        change(&mut self.listeners, (role == Some(Role::Listener)).into());
        change(
            &mut self.owners,
            role.is_some_and(|role| role != Role::Listener).into(),
        );
        change(&mut self.send_only, (!agent.receives).into());
    }

    fn has_room_for(&self, claim: &Claim) -> bool {
        match claim.role {
            Role::Listener => self.listeners < MAX_LISTENERS,
            Role::Owner | Role::Override => self.owners < MAX_OWNERS,
        }
    }
}

/// The memory that one registration may need.
pub struct AgentPages<E: Environment> {
    agents: Spare<ArenaSlot<Agent<E::AgentRef>>, E::Heap, PAGE_OF_AGENTS>,
    claims: Spare<ArenaSlot<u32>, E::Heap, PAGE_OF_CLAIMS>,
}

impl<E: Environment> Engine<E> {
    /// Allocates what [`Self::register`] may need.
    pub fn agent_pages(heap: &E::Heap) -> Result<AgentPages<E>, NoMemory> {
        Ok(AgentPages {
            agents: Spare::new(heap)?,
            claims: Spare::new(heap)?,
        })
    }

    /// Adds an agent. Its claim must be valid.
    pub fn register(
        &mut self,
        client: E::AgentRef,
        profile: &Profile,
        pages: AgentPages<E>,
    ) -> Result<Handle, Refusal> {
        let claim = profile.claim.filter(|claim| claim.methods != 0);
        if claim.is_some_and(|claim| self.rival(&claim).is_some()) {
            return Err(Refusal::Collision);
        }
        if self.agents.len() >= MAX_AGENTS
            || claim.is_some_and(|claim| !self.census.has_room_for(&claim))
        {
            return Err(Refusal::Limit);
        }
        if claim.is_some_and(|claim| self.lacks_room_for(&claim)) {
            self.claims.grow(pages.claims).map_err(|_| Refusal::Limit)?;
        }
        if !self.agents.has_room() {
            self.agents.grow(pages.agents).map_err(|_| Refusal::Limit)?;
        }
        let request_limit = self.request_limit(profile.claim.map(|claim| claim.class));
        let agent = Agent {
            client,
            id: profile.id,
            receives: profile.receives,
            rmpp: profile.rmpp,
            closing: false,
            claim,
            filings: List::EMPTY,
            request_limit: request_limit.filter(|_| profile.receives),
            outstanding: 0,
            unended: List::EMPTY,
            ready: List::EMPTY,
            counters: Counters::default(),
        };
        self.census.update(&agent, u32::raise);
        let index = sure!(self.agents.insert(agent).ok(), Err(Refusal::Limit));
        self.agents.set_key(index, profile.id);
        if let Some(claim) = &claim {
            self.file(index, claim);
        }
        Ok(self.agents.handle(index))
    }

    /// Begins to unregister: the agent gets no more packets, and may post no more.
    ///
    /// Call [`Self::cancel_oldest`] next. The engine drops the client with the agent's last completion.
    pub fn close(&mut self, handle: Handle) {
        if let Some(agent) = self
            .agents
            .resolve_mut(handle)
            .filter(|agent| !agent.closing)
        {
            self.census.update(agent, u32::lower);
            (agent.closing, agent.claim) = (true, None);
            self.unfile(handle.index());
            self.remove_if_finished(handle.index());
        }
    }

    /// Cancels the oldest post of a closed agent that has not ended, and gives its handle.
    pub fn cancel_oldest(&mut self, agent: Handle) -> Option<Handle> {
        let index = self.agents.resolve(agent)?.unended.front()?;
        self.note_if_given_up(index);
        self.finish(index, Outcome::Cancelled);
        Some(self.transactions.handle(index))
    }

    /// Removes the agent at `index` if it is closed and has had its last completion.
    #[inline]
    pub(super) fn remove_if_finished(&mut self, index: u32) {
        let agent = sure!(self.agents.get(index));
        if agent.closing && agent.outstanding == 0 {
            self.agents.remove(index);
            self.agents.trim(index);
        }
    }

    /// Whether an agent without a receive handler is registered, as a driver's own are.
    pub fn has_send_only_agent(&self) -> bool {
        self.census.send_only != 0
    }

    /// The agent with `id`, unless it is on another QP or is unregistering.
    pub fn client(&self, id: u32) -> Option<&E::AgentRef> {
        let agent = sure!(self.agents.get(self.agent_index(id)?));
        (!agent.closing).then_some(&agent.client)
    }

    /// The agent that a local SMP goes to. A local response needs no outstanding request.
    pub fn local_recipient(&mut self, mad: &Mad) -> Option<E::AgentRef> {
        let index = match mad.header.is_response() {
            true => self.requester(mad),
            false => self.owner(mad),
        };
        self.deliver_to(index?)
    }

    /// Counts a delivery, and gives its recipient.
    #[inline]
    pub(super) fn deliver_to(&mut self, index: u32) -> Option<E::AgentRef> {
        let agent = sure!(self.agents.get_mut(index));
        agent.counters.count(Event::Received, 1);
        Some(agent.client.clone())
    }

    pub(super) fn agent_index(&self, id: u32) -> Option<u32> {
        self.agents.find(id, |_| true)
    }

    /// The agent that the response `mad` is for.
    pub(super) fn requester(&self, mad: &Mad) -> Option<u32> {
        let id = mad.header.agent_id();
        (self.agents).find(id, |agent| agent.takes_responses_to(id))
    }
}
