// SPDX-License-Identifier: GPL-2.0

//! A port's subscriptions at the SA: one for each trap number, however many clients want it.

use crate::Millis;

/// The most trap numbers that one port subscribes to.
pub const MAX_PORT_TRAPS: usize = 64;

const FIRST_PAUSE: Millis = 500;
const LONGEST_PAUSE: Millis = 16_000;
/// How often to try ending a subscription. An SA that stays silent has probably lost it.
const FAREWELLS: u8 = 3;

/// What the SA is known to have.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
enum AtSa {
    #[default]
    Nothing,
    Unknown,
    Refused,
    /// The subscription, since this epoch.
    Subscribed(u64),
}

#[derive(Clone, Copy, Default)]
struct Entry {
    trap: u16,
    failures: u8,
    clients: u32,
    at_sa: AtSa,
    not_before: Millis,
}

impl Entry {
    fn is_used(&self) -> bool {
        self.clients != 0 || self.at_sa != AtSa::Nothing
    }

    fn needs_request(&self) -> bool {
        self.is_used() && (self.clients == 0 || !matches!(self.at_sa, AtSa::Subscribed(_)))
    }

    fn hurry(&mut self) {
        (self.failures, self.not_before) = (0, 0);
    }
}

/// An InformInfo to send.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Request {
    /// The trap number.
    pub trap: u16,
    /// Whether to begin the subscription, or to end it.
    pub subscribe: bool,
    renewals: u64,
}

/// What became of a [`Request`].
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Answer {
    /// The SA did it.
    Accepted,
    /// The SA answered with an error.
    Refused,
    /// There was no SA, or no answer.
    Missing,
}

/// What to do next.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Step {
    /// Send this, and pass its end to [`Subscriptions::answered`] before asking again.
    Send(Request),
    /// Ask again at this time, or after a change.
    Wait(Millis),
    /// There are no clients, and nothing is left at the SA.
    Done,
}

/// The port has [`MAX_PORT_TRAPS`] already.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Full;

/// The traps that a port's clients want, and what the SA knows of them.
pub struct Subscriptions {
    entries: [Entry; MAX_PORT_TRAPS],
    renewals: u64,
    epoch: u64,
}

impl Default for Subscriptions {
    fn default() -> Self {
        Self {
            entries: [Entry::default(); MAX_PORT_TRAPS],
            renewals: 0,
            epoch: 0,
        }
    }
}

impl Subscriptions {
    /// Counts a client of all these traps, or of none.
    pub fn add(&mut self, traps: &[u16]) -> Result<(), Full> {
        for (done, &trap) in traps.iter().enumerate() {
            let free = || self.entries.iter().position(|entry| !entry.is_used());
            let index = self.position(trap).or_else(free);
            let Some(entry) = index.and_then(|index| self.entries.get_mut(index)) else {
                self.remove(traps.get(..done).unwrap_or(&[]));
                return Err(Full);
            };
            if entry.clients == 0 {
                entry.hurry();
            }
            (entry.trap, entry.clients) = (trap, entry.clients.saturating_add(1));
        }
        Ok(())
    }

    /// Undoes [`Self::add`].
    pub fn remove(&mut self, traps: &[u16]) {
        for &trap in traps {
            if let Some(entry) = self.entry(trap) {
                entry.clients = entry.clients.saturating_sub(1);
                if entry.clients == 0 {
                    entry.hurry();
                    // Nobody hears Reports now, so a later client must not count on this epoch.
                    if entry.at_sa != AtSa::Nothing {
                        entry.at_sa = AtSa::Unknown;
                    }
                }
            }
        }
    }

    /// The SA may have changed, or have forgotten this port.
    pub fn renew(&mut self) {
        self.renewals = self.renewals.wrapping_add(1);
        for entry in (self.entries.iter_mut()).filter(|entry| entry.clients != 0) {
            entry.hurry();
            if entry.at_sa != AtSa::Nothing {
                entry.at_sa = AtSa::Unknown;
            }
        }
    }

    /// Decides what to do. A trap that keeps failing does not hold up the others.
    pub fn step(&mut self, now: Millis) -> Step {
        let is_used = self.entries.iter().any(Entry::is_used);
        let pending = (self.entries.iter_mut()).filter(|entry| entry.needs_request());
        match pending.min_by_key(|entry| entry.not_before) {
            Some(entry) if entry.not_before <= now => {
                if entry.at_sa != AtSa::Refused {
                    entry.at_sa = AtSa::Unknown;
                }
                Step::Send(Request {
                    trap: entry.trap,
                    subscribe: entry.clients != 0,
                    renewals: self.renewals,
                })
            }
            Some(entry) => Step::Wait(entry.not_before),
            None if is_used => Step::Wait(Millis::MAX),
            None => Step::Done,
        }
    }

    /// Takes the end of a request, and tells whether it is a new refusal.
    pub fn answered(&mut self, request: Request, answer: Answer, now: Millis) -> bool {
        self.epoch = self.epoch.saturating_add(1);
        let (epoch, is_stale) = (self.epoch, request.renewals != self.renewals);
        let Some(entry) = self.entry(request.trap).filter(|_| !is_stale) else {
            return false;
        };
        let before = entry.at_sa;
        match (request.subscribe, answer) {
            (true, Answer::Accepted) => entry.at_sa = AtSa::Subscribed(epoch),
            // An SA refuses to end a subscription that it does not have.
            (false, Answer::Accepted | Answer::Refused) => entry.at_sa = AtSa::Nothing,
            _ if request.subscribe != (entry.clients != 0) => {}
            _ => {
                let pause = FIRST_PAUSE.wrapping_shl(entry.failures.min(8).into());
                entry.not_before = now.saturating_add(pause.min(LONGEST_PAUSE));
                entry.failures = entry.failures.saturating_add(1);
                if answer == Answer::Refused {
                    entry.at_sa = AtSa::Refused;
                } else if !request.subscribe && entry.failures >= FAREWELLS {
                    entry.at_sa = AtSa::Nothing;
                }
            }
        }
        entry.at_sa == AtSa::Refused && before != AtSa::Refused
    }

    /// Once the SA has decided on all these traps and accepted some, a number that grows whenever
    /// one of them is accepted anew. Their client has a gap each time that it grows.
    pub fn epoch(&self, traps: &[u16]) -> Option<u64> {
        let mut latest = None;
        for &trap in traps {
            match self.entries.get(self.position(trap)?)?.at_sa {
                AtSa::Subscribed(epoch) => latest = latest.max(Some(epoch)),
                AtSa::Refused => {}
                AtSa::Nothing | AtSa::Unknown => return None,
            }
        }
        latest
    }

    fn position(&self, trap: u16) -> Option<usize> {
        (self.entries.iter()).position(|entry| entry.is_used() && entry.trap == trap)
    }

    fn entry(&mut self, trap: u16) -> Option<&mut Entry> {
        let index = self.position(trap)?;
        self.entries.get_mut(index)
    }
}
