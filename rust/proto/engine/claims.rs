// SPDX-License-Identifier: GPL-2.0

//! Which agents a request is for.

use super::{Engine, Environment};
use crate::{
    registration::{Claim, Role},
    stats::Event,
    store::{hash, ListKind},
    sure,
    wire::Mad,
};

/// One page has room for the headings of any claim.
pub(super) const PAGE_OF_CLAIMS: usize = 32;
/// How many listeners one call of [`Engine::visit_listeners`] looks at.
pub const LISTENER_BATCH: usize = 32;

/// Where a claim is filed among those of its class, version and OUI. With these, finding a request's
/// owner looks at no more claims than there are methods.
#[derive(Clone, Copy)]
enum Heading {
    Listeners,
    /// The owners of whole methods.
    Methods,
    /// The owners of this attribute.
    Attribute(u16),
    /// The owners of any attributes.
    Attributes,
}

/// The headings that a claim is filed under.
fn headings(claim: &Claim) -> impl Iterator<Item = Heading> + '_ {
    let (first, attributes) = match claim.attributes.ids() {
        _ if claim.role == Role::Listener => (Heading::Listeners, &[][..]),
        [] => (Heading::Methods, &[][..]),
        ids => (Heading::Attributes, ids),
    };
    let rest = attributes.iter().map(|&id| Heading::Attribute(id));
    core::iter::once(first).chain(rest)
}

impl<E: Environment> Engine<E> {
    /// After [`super::Refusal::Collision`], an agent that is in the way of `claim`, and the first
    /// method that both want.
    pub fn rival(&self, claim: &Claim) -> Option<(&E::AgentRef, u32)> {
        if claim.role == Role::Listener {
            return None;
        }
        let under = |heading| {
            let mut others = self.filed(claim.key(), heading);
            others.find(|(_, other)| other.collides(claim))
        };
        let of_attribute = match claim.attributes.ids() {
            [] => under(Heading::Attributes),
            ids => ids.iter().find_map(|&id| under(Heading::Attribute(id))),
        };
        let (index, rival) = of_attribute.or_else(|| under(Heading::Methods))?;
        let method = (rival.methods & claim.methods).trailing_zeros();
        Some((&sure!(self.agents.get(index)).client, method))
    }

    /// Starts a round of the listeners to the class of the request `mad`, and tells whether there
    /// are any. An engine has one round at a time.
    #[inline]
    pub fn find_listeners(&mut self, mad: &Mad) -> bool {
        let first = || {
            let key = self.claim_key(Claim::key_of(mad), Heading::Listeners);
            self.claims.find(key, |_| true)
        };
        self.next_listener = (self.census.listeners != 0).then(first).flatten();
        self.next_listener.is_some()
    }

    /// Goes on with that round, and tells whether to call it again. Agents may come and go between
    /// calls. Each listener that may have a copy is passed to `give`, which tells whether it wants one.
    #[must_use]
    pub fn visit_listeners(
        &mut self,
        mad: &Mad,
        pkey_index: u16,
        mut give: impl FnMut(&E::AgentRef) -> bool,
    ) -> bool {
        for _ in 0..LISTENER_BATCH {
            let Some(entry) = self.next_listener else {
                break;
            };
            self.next_listener = self.claims.next_twin(entry);
            let agent = sure!(self.agents.get_mut(*sure!(self.claims.get(entry))));
            if agent.listens_to(mad, pkey_index) && give(&agent.client) {
                agent.counters.count(Event::Received, 1);
            }
        }
        self.next_listener.is_some()
    }

    /// Whether some listener wants the RMPP request `mad` put together.
    pub(super) fn has_rmpp_listener(&self, mad: &Mad, pkey_index: u16) -> bool {
        (self.filed(Claim::key_of(mad), Heading::Listeners)).any(|(index, _)| {
            let agent = sure!(self.agents.get(index));
            agent.rmpp && agent.listens_to(mad, pkey_index)
        })
    }

    /// The owner of the request `mad`. An owner of the attribute goes before one of the method.
    pub(super) fn owner(&self, mad: &Mad) -> Option<u32> {
        let under = |heading| {
            let mut claims = self.filed(Claim::key_of(mad), heading);
            claims.find(|(_, claim)| claim.role != Role::Listener && claim.takes(mad))
        };
        let of_attribute = under(Heading::Attribute(mad.header.attribute.get()));
        of_attribute
            .or_else(|| under(Heading::Methods))
            .map(|(index, _)| index)
    }

    /// Whether [`Self::file`] needs another page for `claim`.
    pub(super) fn lacks_room_for(&self, claim: &Claim) -> bool {
        let needed = self
            .claims
            .len()
            .saturating_add(headings(claim).count() as u32);
        self.claims.capacity() < needed
    }

    /// Files the claim of the agent at `index`.
    pub(super) fn file(&mut self, index: u32, claim: &Claim) {
        for heading in headings(claim) {
            let entry = sure!(self.claims.insert(index).ok());
            self.claims
                .set_key(entry, self.claim_key(claim.key(), heading));
            let filings = &mut sure!(self.agents.get_mut(index)).filings;
            self.claims.push_back(filings, ListKind::Owner, entry);
        }
    }

    /// Undoes that.
    pub(super) fn unfile(&mut self, index: u32) {
        let filings = &mut sure!(self.agents.get_mut(index)).filings;
        while let Some(entry) = self.claims.pop_front(filings, ListKind::Owner) {
            if self.next_listener == Some(entry) {
                self.next_listener = self.claims.next_twin(entry);
            }
            self.claims.remove(entry);
            self.claims.trim(entry);
        }
    }

    /// The agents under a heading, with their claims. Others may be among them by chance.
    #[inline]
    fn filed(&self, key: u64, heading: Heading) -> impl Iterator<Item = (u32, &Claim)> {
        let entries = self.claims.candidates(self.claim_key(key, heading));
        entries.filter_map(|(_, &index)| {
            let agent = sure!(self.agents.get(index));
            Some((index, sure!(agent.claim.as_ref())))
        })
    }

    #[inline]
    fn claim_key(&self, key: u64, heading: Heading) -> u32 {
        let heading = match heading {
            Heading::Attribute(id) => id.into(),
            Heading::Attributes => 1 << 16,
            Heading::Methods => 2 << 16,
            Heading::Listeners => 3 << 16,
        };
        hash(self.config.seed, key, heading)
    }
}
