// SPDX-License-Identifier: GPL-2.0

//! Registration, and the routing of requests.

use super::{AgentRef, Engine, Environment, Outcome};
use crate::{
    registration::{Claim, Role},
    stats::{Counters, Event},
    store::{ArenaSlot, Handle, List, NoMemory, Spare},
    wire::{class, Mad},
};

/// The most agents on one QP.
pub const MAX_AGENTS: u32 = 65_536;
/// How many of them may be listeners.
pub const MAX_LISTENERS: u32 = 8192;
/// How many may own some requests.
pub const MAX_OWNERS: u32 = 8192;
/// How many slots one call of [`Engine::flush`] looks at.
const FLUSH_BATCH: u32 = 256;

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

impl Profile {
    /// How many requests it may have outstanding, so that their responses fit the receive queue.
    fn credits(&self, receive_depth: u32) -> u32 {
        match self.claim.map(|claim| claim.class) {
            _ if !self.receives => u32::MAX,
            None | Some(class::CM) => receive_depth / 4,
            Some(class::SA) => receive_depth / 32,
            Some(class::SM | class::SM_DIRECTED) => receive_depth.min(512) / 4,
            Some(_) => u32::MAX,
        }
    }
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
    /// Its entry in the table of claims.
    pub(super) claim: Option<u32>,
    /// How many more requests may start.
    pub(super) credits: u32,
    pub(super) outstanding: u32,
    /// Requests that wait for a credit.
    pub(super) backlog: List,
    /// MADs that wait for the send queue.
    pub(super) ready: List,
    pub(super) counters: Counters,
}

impl<C> Agent<C> {
    #[inline]
    pub(super) fn takes_responses_to(&self, id: u32) -> bool {
        self.id == id && self.receives && !self.closing
    }
}

pub(super) struct Claimant {
    pub(super) claim: Claim,
    /// The claim's key.
    key: u64,
    agent: u32,
}

/// The memory that one registration may need.
pub struct AgentPages<E: Environment> {
    agents: Spare<ArenaSlot<Agent<E::AgentRef>>, E::Heap, 4>,
    claims: Spare<ArenaSlot<Claimant>, E::Heap, 4>,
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
        if let Some(claim) = &claim {
            self.admit(claim)?;
            if !self.claims.has_room() {
                self.claims.grow(pages.claims).map_err(|_| Refusal::Limit)?;
            }
        }
        if self.agents.len() >= MAX_AGENTS {
            return Err(Refusal::Limit);
        }
        if !self.agents.has_room() {
            self.agents.grow(pages.agents).map_err(|_| Refusal::Limit)?;
        }
        let agent = Agent {
            client,
            id: profile.id,
            receives: profile.receives,
            rmpp: profile.rmpp,
            closing: false,
            claim: None,
            credits: profile.credits(self.config.receive_depth).max(1),
            outstanding: 0,
            backlog: List::EMPTY,
            ready: List::EMPTY,
            counters: Counters::default(),
        };
        let index = self.agents.insert(agent).map_err(|_| Refusal::Limit)?;
        self.agents.set_key(index, profile.id);
        if let Some(claim) = claim {
            self.add_claim(index, claim);
        }
        Ok(self.agents.handle(index))
    }

    /// Begins to unregister: the agent gets no more packets, and may post no more.
    ///
    /// Call [`Self::flush`] next. The engine drops the client with the agent's last completion.
    pub fn close(&mut self, agent: Handle) -> Option<()> {
        let index = self.agents.index(agent)?;
        let agent = self.agents.get_mut(index)?;
        agent.closing = true;
        let claim = agent.claim.take();
        if agent.outstanding == 0 {
            self.remove_agent(index);
        }
        if self.claims.remove(claim?)?.claim.role == Role::Listener {
            self.listeners = self.listeners.saturating_sub(1);
        }
        Some(())
    }

    #[cold]
    pub(super) fn remove_agent(&mut self, index: u32) {
        self.agents.remove(index);
    }

    /// Cancels some of a closed agent's sends. Start at `cursor` 0, and go on while there is one.
    pub fn flush(&mut self, agent: Handle, cursor: u32) -> Option<u32> {
        let agent = self.agents.index(agent)?;
        let end = cursor.saturating_add(FLUSH_BATCH);
        for index in cursor..end {
            if (self.transactions.get(index)).is_some_and(|t| t.agent == agent) {
                self.finish(index, Outcome::Cancelled);
            }
        }
        (end < self.transactions.capacity()).then_some(end)
    }

    /// Whether an agent without a receive handler is registered, as a driver's own are.
    pub fn has_send_only_agent(&self) -> bool {
        let mut agents = (0..self.agents.capacity()).filter_map(|index| self.agents.get(index));
        agents.any(|agent| !agent.receives && !agent.closing)
    }

    /// The agent with `id`, unless it is on another QP or is unregistering.
    pub fn client(&self, id: u32) -> Option<&E::AgentRef> {
        let agent = self.agents.get(self.agent_index(id)?)?;
        (!agent.closing).then_some(&agent.client)
    }

    /// After [`Refusal::Collision`], an agent that is in the way of `claim`, and the first method
    /// that both want.
    pub fn rival(&self, claim: &Claim) -> Option<(&E::AgentRef, u32)> {
        let rival = self.collision(claim)?;
        let method = (rival.claim.methods & claim.methods).trailing_zeros();
        Some((&self.agents.get(rival.agent)?.client, method))
    }

    fn collision(&self, claim: &Claim) -> Option<&Claimant> {
        let collides = |other: &Claimant| other.claim.collides(claim);
        (self.claims).get(self.claims.find(claim_key(claim.key()), collides)?)
    }

    /// The number of listeners.
    #[inline]
    pub fn listener_count(&self) -> u32 {
        self.listeners
    }

    /// Passes each listener that may have a copy of the request `mad` to `give`, which tells
    /// whether the listener wants it.
    pub fn for_each_listener(
        &mut self,
        mad: &Mad,
        pkey_index: u16,
        mut give: impl FnMut(&E::AgentRef) -> bool,
    ) {
        let claims = self.claims.candidates(claim_key(Claim::key_of(mad)));
        for (_, claimant) in claims.filter(|(_, claimant)| claimant.listens_to(mad)) {
            if let Some(agent) = self.agents.get_mut(claimant.agent) {
                if agent.client.may_receive(pkey_index) && give(&agent.client) {
                    agent.counters.count(Event::Received, 1);
                }
            }
        }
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
        let agent = self.agents.get_mut(index)?;
        agent.counters.count(Event::Received, 1);
        Some(agent.client.clone())
    }

    #[inline]
    pub(super) fn agent_index(&self, id: u32) -> Option<u32> {
        self.agents.find(id, |agent| agent.id == id)
    }

    /// The agent that the response `mad` is for.
    #[inline]
    pub(super) fn requester(&self, mad: &Mad) -> Option<u32> {
        let id = mad.header.agent_id();
        (self.agents).find(id, |agent| agent.takes_responses_to(id))
    }

    /// The owner of the request `mad`. An owner of the attribute goes before one of the method.
    #[inline(always)]
    pub(super) fn owner(&self, mad: &Mad) -> Option<u32> {
        let (wanted, mut owner) = (Claim::key_of(mad), None);
        for (_, Claimant { claim, key, agent }) in self.claims.candidates(claim_key(wanted)) {
            if *key == wanted && claim.role != Role::Listener && claim.covers(&mad.header) {
                owner = Some(*agent);
                if !claim.attributes.is_empty() {
                    break;
                }
            }
        }
        owner
    }

    /// Whether some listener wants the RMPP request `mad` put together.
    pub(super) fn has_rmpp_listener(&self, mad: &Mad, pkey_index: u16) -> bool {
        let found = self.claims.find(claim_key(Claim::key_of(mad)), |claimant| {
            claimant.listens_to(mad)
                && (self.agents.get(claimant.agent))
                    .is_some_and(|agent| agent.rmpp && agent.client.may_receive(pkey_index))
        });
        found.is_some()
    }

    fn admit(&self, claim: &Claim) -> Result<(), Refusal> {
        let owners = self.claims.len().saturating_sub(self.listeners);
        match claim.role {
            _ if self.collision(claim).is_some() => Err(Refusal::Collision),
            Role::Listener if self.listeners >= MAX_LISTENERS => Err(Refusal::Limit),
            Role::Owner | Role::Override if owners >= MAX_OWNERS => Err(Refusal::Limit),
            _ => Ok(()),
        }
    }

    fn add_claim(&mut self, agent: u32, claim: Claim) -> Option<()> {
        let key = claim.key();
        let index = self.claims.insert(Claimant { claim, key, agent }).ok()?;
        self.claims.set_key(index, claim_key(key));
        self.agents.get_mut(agent)?.claim = Some(index);
        if claim.role == Role::Listener {
            self.listeners = self.listeners.saturating_add(1);
        }
        Some(())
    }
}

impl Claimant {
    fn listens_to(&self, mad: &Mad) -> bool {
        self.claim.role == Role::Listener && self.claim.takes(mad)
    }
}

#[inline]
fn claim_key(key: u64) -> u32 {
    // Only local agents choose keys, so a plain multiplicative hash will do.
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u32
}
