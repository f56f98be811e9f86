// SPDX-License-Identifier: GPL-2.0

//! Limits on the rate of requests that reach a QP's agents.
//!
//! Each request moves a time forward by its share of a second, and is dropped if that time would
//! run further ahead of the clock than a burst allows.

use crate::{
    address::Peer,
    ctl::{Address, Limit},
    store::{hash, Heap, NoMemory},
    wire::{class, method, Header},
    Millis,
};
use zerocopy::IntoBytes;

/// The most limits on one QP.
pub const MAX_LIMITS: usize = 32;
/// The highest rate, and the largest burst.
pub const MAX_RATE: u32 = 10_000_000;

/// The peers that limits for each peer keep track of.
const SETS: usize = 256;
const WAYS: usize = 4;
const NANOS_PER_MILLI: u64 = 1_000_000;

/// The attributes of the CM's messages that start an exchange: REQ, DREQ, SIDR_REQ and LAP.
const CM_REQUESTS: [u16; 4] = [0x10, 0x15, 0x17, 0x19];

/// Whether a MAD that is not a response asks for one. Most of the CM's are answers in all but name.
#[inline]
pub fn is_question(header: &Header) -> bool {
    header.class != class::CM || CM_REQUESTS.contains(&header.attribute.get())
}

#[derive(Clone, Copy, Default)]
struct Tracked {
    key: u64,
    /// Until when its requests so far have used up its rate, in nanoseconds.
    until: u64,
}

#[derive(Clone, Copy, Default)]
struct Rule {
    limit: Limit,
    until: u64,
}

/// Why a limit cannot be set.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum BadLimit {
    /// A field is out of range, or contradicts another.
    Invalid,
    /// The QP has [`MAX_LIMITS`] already.
    Full,
}

/// The limits of one QP.
pub struct RateLimits<H: Heap> {
    rules: H::Box<[Option<Rule>; MAX_LIMITS]>,
    peers: H::Box<[[Tracked; WAYS]; SETS]>,
    seed: u64,
}

impl Limit {
    fn is_valid(&self) -> bool {
        let peer = match self.peer.flags {
            0 => Address::default(),
            Address::HAS_LID => Peer::Local(self.peer.lid).into(),
            _ => Peer::Global(self.peer.gid).into(),
        };
        self.flags & !(Self::MATCH_CLASS | Self::EACH_PEER) == 0
            && peer.as_bytes() == self.peer.as_bytes()
            && (self.flags & Self::EACH_PEER == 0 || peer.flags == 0)
            && self.mgmt_class
                <= if self.flags & Self::MATCH_CLASS == 0 {
                    0
                } else {
                    0xff
                }
            && (1..=MAX_RATE).contains(&self.rate)
            && (1..=MAX_RATE).contains(&self.burst)
    }

    fn has_scope_of(&self, other: &Self) -> bool {
        (self.flags, self.mgmt_class) == (other.flags, other.mgmt_class)
            && self.peer.as_bytes() == other.peer.as_bytes()
    }

    fn covers(&self, class: u8, peer: &Address) -> bool {
        (self.flags & Self::MATCH_CLASS == 0 || self.mgmt_class == class.into())
            && (self.peer.flags == 0 || self.peer.as_bytes() == peer.as_bytes())
    }

    /// Takes one request out of the allowance that lasts `until` then, if there is one left.
    fn spend(&mut self, until: &mut u64, now: u64) -> bool {
        let cost = (1000 * NANOS_PER_MILLI)
            .checked_div(self.rate.into())
            .unwrap_or(0);
        let next = now.max(*until).saturating_add(cost);
        let passes = next.saturating_sub(now) <= cost.saturating_mul(self.burst.into());
        let counter = if passes {
            &mut self.passed
        } else {
            &mut self.dropped
        };
        *counter = counter.wrapping_add(1);
        if passes {
            *until = next;
        }
        passes
    }
}

impl<H: Heap> RateLimits<H> {
    /// No limits. `seed` is a secret.
    pub fn new(heap: &H, seed: u64) -> Result<Self, NoMemory> {
        Ok(Self {
            rules: heap.array()?,
            peers: heap.array()?,
            seed,
        })
    }

    /// Adds a limit, or replaces the one for the same requests.
    pub fn set(&mut self, limit: &Limit) -> Result<(), BadLimit> {
        if !limit.is_valid() {
            return Err(BadLimit::Invalid);
        }
        let at = self
            .position(limit)
            .or_else(|| self.rules.iter().position(Option::is_none));
        let limit = Limit {
            passed: 0,
            dropped: 0,
            ..*limit
        };
        *at.and_then(|at| self.rules.get_mut(at))
            .ok_or(BadLimit::Full)? = Some(Rule { limit, until: 0 });
        // What a peer has used of another rate says nothing about this one.
        self.seed = self.seed.wrapping_add(1);
        self.peers.as_flattened_mut().fill(Tracked::default());
        Ok(())
    }

    /// Removes the limit for the same requests as this one, and tells whether there was one.
    pub fn remove(&mut self, limit: &Limit) -> bool {
        let at = self.position(limit);
        at.and_then(|at| self.rules.get_mut(at)?.take()).is_some()
    }

    /// Whether there is no limit.
    pub fn is_empty(&self) -> bool {
        self.rules.iter().all(Option::is_none)
    }

    /// The limit in one of the [`MAX_LIMITS`] places, if there is one.
    pub fn get(&self, at: usize) -> Option<Limit> {
        self.rules.get(at)?.map(|rule| rule.limit)
    }

    /// Whether a request may go on.
    ///
    /// A peer's own limit replaces those for each peer. Limits that peers share come last, so that
    /// what a peer sends beyond its own does not use them up.
    pub fn admit(&mut self, header: &Header, from: Peer, now: Millis) -> bool {
        // A Report that the SA gave up on would be a notice lost in silence.
        if header.method == method::REPORT || !is_question(header) {
            return true;
        }
        let (now, address) = (now.saturating_mul(NANOS_PER_MILLI), from.into());
        let mut has_own = false;
        for (is_own, is_each) in [(true, false), (false, true), (false, false)] {
            for (at, rule) in self.rules.iter_mut().enumerate() {
                let Some(Rule { limit, until }) = rule else {
                    continue;
                };
                let scope = (limit.peer.flags != 0, limit.flags & Limit::EACH_PEER != 0);
                if scope != (is_own, is_each)
                    || !limit.covers(header.class, &address)
                    || (is_each && has_own)
                {
                    continue;
                }
                has_own |= is_own;
                let tracked = is_each.then(|| track(&mut self.peers, self.seed, from, at));
                if !limit.spend(tracked.flatten().unwrap_or(until), now) {
                    return false;
                }
            }
        }
        true
    }

    fn position(&self, limit: &Limit) -> Option<usize> {
        (self.rules.iter()).position(|rule| rule.is_some_and(|rule| rule.limit.has_scope_of(limit)))
    }
}

/// A peer's allowance under one rule. A newcomer replaces the peer that has used least of its own.
fn track(
    sets: &mut [[Tracked; WAYS]; SETS],
    seed: u64,
    peer: Peer,
    rule: usize,
) -> Option<&mut u64> {
    // Inverted, because a free place has the key 0.
    let key = !(peer.digest() ^ (rule as u64).wrapping_shl(48));
    let set = sets.get_mut(hash(seed, key, 0) as usize % SETS)?;
    let tracked = set
        .iter_mut()
        .min_by_key(|tracked| (tracked.key != key, tracked.until))?;
    if tracked.key != key {
        *tracked = Tracked { key, until: 0 };
    }
    Some(&mut tracked.until)
}
