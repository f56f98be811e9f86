// SPDX-License-Identifier: GPL-2.0

//! A port's subscriptions at the SA: one for each trap number, however many clients want it.
//!
//! An SA can lose a subscription without a sign, so its table is checked now and then. The table
//! also shows leftovers: records that the port made by an earlier [`SaRoute`]. OpenSM ends a record
//! only for a request that comes by the same route, so a leftover is tried on each route known.

use crate::{
    inform::{Home, Records, SaRoute},
    invariant::Tally,
    sa::{Attribute, InformInfo},
    store::{hash, Heap, NoMemory},
    wire::{status, Header},
    Millis,
};

/// The most trap numbers that one port subscribes to.
pub const MAX_PORT_TRAPS: usize = 64;
/// The most records of one port that a check can take.
pub const MAX_LISTED: usize = 256;
/// The shortest and the longest time between two checks while nothing changes.
pub const CHECK_INTERVAL: (Millis, Millis) = (50_000, 90_000);

/// How many former routes are remembered. A byte has a bit for each.
const ROUTES: usize = 8;
const FIRST_PAUSE: Millis = 500;
const LONGEST_PAUSE: Millis = 16_000;
/// How often to try ending a subscription. An SA that stays silent has probably lost it.
const FAREWELLS: u8 = 3;
/// The pause before a failed check is made again.
const SECOND_CHECK: Millis = 2000;
/// The least time between two checks that other programs' requests bring about.
const CHECK_SPACING: Millis = 1000;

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
struct WantedTrap {
    trap: u16,
    failures: u8,
    clients: u32,
    at_sa: AtSa,
    not_before: Millis,
    /// The last check found more than one record.
    has_leftovers: bool,
    /// A bit for each of the former routes on which that has been ended.
    cleared: u8,
    /// An SA that tells routes apart less finely may then have ended the subscription itself.
    is_disturbed: bool,
}

impl WantedTrap {
    fn is_used(&self) -> bool {
        self.clients != 0 || self.at_sa != AtSa::Nothing
    }

    fn is_subscribed(&self) -> bool {
        matches!(self.at_sa, AtSa::Subscribed(_))
    }

    fn needs_request(&self) -> bool {
        self.is_used() && (self.clients == 0 || !self.is_subscribed())
    }

    fn hurry(&mut self) {
        (self.failures, self.not_before) = (0, 0);
    }

    /// Stops counting on what the SA has said of it.
    fn forget(&mut self) {
        self.hurry();
        self.is_disturbed = false;
        if self.at_sa != AtSa::Nothing {
            self.at_sa = AtSa::Unknown;
        }
    }
}

/// What the SM has told a port. Any change may mean that notices were lost.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct PortSettings {
    /// Whether the port may carry more than SMPs.
    pub is_active: bool,
    /// Its base LID.
    pub lid: u32,
    /// The upper half of its GIDs.
    pub subnet_prefix: u64,
    /// The SM's LID.
    pub sm_lid: u32,
    /// The route to the SA.
    pub route: SaRoute,
    /// How often its QP1 has been reset.
    pub resets: u64,
}

/// An InformInfo to send.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct InformRequest {
    /// The trap number.
    pub trap: u16,
    /// Whether to begin the subscription, or to end it.
    pub subscribe: bool,
    /// The route to send it by, if that is not the present one.
    pub route: Option<SaRoute>,
    renewals: u64,
}

/// What became of a [`InformRequest`].
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Answer {
    /// The SA did it.
    Accepted,
    /// The SA answered with an error.
    Refused,
    /// There was no SA, or no answer.
    Missing,
}

impl Answer {
    /// What the response with this `header` amounts to.
    pub fn of(header: &Header) -> Self {
        match header.status.get() {
            0 if header.attribute.get() == InformInfo::ID => Self::Accepted,
            // The SM's port says that it lacks the version, the method or the attribute while no SA
            // runs there.
            0 | 0x04 | 0x08 | status::UNSUPPORTED => Self::Missing,
            code if code & status::BUSY != 0 => Self::Missing,
            _ => Self::Refused,
        }
    }
}

/// A query for the port's InformInfoRecords.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Check {
    renewals: u64,
    version: u32,
    asked: Millis,
}

/// What to do next.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Step {
    /// Send this, and pass its end to [`Subscriptions::answered`] before asking again.
    Send(InformRequest),
    /// Read the SA's table, and pass it to [`Subscriptions::checked`] before asking again.
    Check(Check),
    /// Ask again at this time, or after a change.
    Wait(Millis),
    /// There are no clients, and nothing is left at the SA.
    Done,
}

/// How a subscription stands. The values are those of `rdma/ib_mad_ctl.h`.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Status {
    /// No SA has answered yet.
    Waiting,
    /// The SA has accepted it.
    InForce,
    /// The SA has refused it, and is asked again.
    Refused,
}

/// The port has [`MAX_PORT_TRAPS`] already.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Full;

/// The traps that a port's clients want, and what the SA knows of them.
pub struct Subscriptions<H: Heap> {
    entries: H::Box<[WantedTrap; MAX_PORT_TRAPS]>,
    attachment: Option<PortSettings>,
    /// The other routes that the port has used or heard notices by, in a ring.
    routes: [Option<SaRoute>; ROUTES],
    next_route: usize,
    renewals: u64,
    epoch: u64,
    /// When the next check is due, and how soon [`Records`] may ask for one.
    next_check: Millis,
    earliest_check: Millis,
    has_missed_check: bool,
    seed: u64,
}

impl<H: Heap> Subscriptions<H> {
    /// No subscriptions. Ports with different seeds make their checks at different times.
    pub fn new(heap: &H, seed: u64) -> Result<Self, NoMemory> {
        let mut this = Self {
            entries: heap.array()?,
            attachment: None,
            routes: Default::default(),
            next_route: 0,
            renewals: 0,
            epoch: 0,
            next_check: 0,
            earliest_check: 0,
            has_missed_check: false,
            seed,
        };
        // A subnet starts with this route, so a leftover of an earlier boot is most likely there.
        this.add_route(SaRoute::default());
        Ok(this)
    }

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
                (entry.has_leftovers, entry.cleared, self.next_check) = (false, 0, 0);
            }
            entry.trap = trap;
            entry.clients.raise(1);
        }
        Ok(())
    }

    /// Undoes [`Self::add`].
    pub fn remove(&mut self, traps: &[u16]) {
        for &trap in traps {
            if let Some(entry) = self.entry(trap) {
                entry.clients.lower(1);
                if entry.clients == 0 {
                    // Nobody hears Reports now, so a later client must not count on this epoch.
                    entry.forget();
                }
            }
        }
    }

    /// The SA may have changed, or have forgotten this port.
    pub fn renew(&mut self, records: &mut Records) {
        records.doubt();
        self.renewals = self.renewals.wrapping_add(1);
        (self.next_check, self.has_missed_check) = (0, false);
        for entry in (self.entries.iter_mut()).filter(|entry| entry.clients != 0) {
            entry.forget();
            (entry.has_leftovers, entry.cleared) = (false, 0);
        }
    }

    /// Takes the port's state, and renews if that has changed.
    pub fn attach(&mut self, attachment: PortSettings, records: &mut Records) {
        let before = self.attachment.replace(attachment);
        if before != Some(attachment) {
            if let Some(before) = before.filter(|before| before.route != attachment.route) {
                self.add_route(before.route);
            }
            records.set_home(Home {
                lid: attachment.lid,
                pkey_index: attachment.route.pkey_index,
            });
            self.renew(records);
        }
    }

    /// Decides what to do. A trap that keeps failing does not hold up the others.
    pub fn step(&mut self, records: &mut Records, now: Millis) -> Step {
        for route in records.take_routes() {
            if self.attachment.is_some_and(|own| own.route != route) {
                self.add_route(route);
            }
        }
        let leftover = self.next_leftover();
        if leftover.is_none() {
            for entry in self.entries.iter_mut().filter(|entry| entry.is_disturbed) {
                entry.forget();
                self.next_check = 0;
            }
        }
        let pending = (self.entries.iter_mut()).filter(|entry| entry.needs_request());
        let mut until = Millis::MAX;
        match pending.min_by_key(|entry| entry.not_before) {
            Some(entry) if entry.not_before <= now => {
                if entry.at_sa != AtSa::Refused {
                    entry.at_sa = AtSa::Unknown;
                }
                if entry.clients != 0 {
                    records.expect_leftovers();
                }
                return Step::Send(InformRequest {
                    trap: entry.trap,
                    subscribe: entry.clients != 0,
                    route: None,
                    renewals: self.renewals,
                });
            }
            Some(entry) => until = entry.not_before,
            None => {}
        }
        if let Some(request) = leftover {
            return Step::Send(request);
        }
        if self.entries.iter().any(WantedTrap::is_subscribed) {
            let mut due = self.next_check;
            if records.wants_check() {
                due = due.min(self.earliest_check);
            }
            if due <= now {
                self.next_check = Millis::MAX;
                return Step::Check(Check {
                    renewals: self.renewals,
                    version: records.begin_check(),
                    asked: now,
                });
            }
            until = until.min(due);
        }
        if self.entries.iter().any(WantedTrap::is_used) {
            return Step::Wait(until);
        }
        // Nothing follows the port's state from now on.
        self.renew(records);
        Step::Done
    }

    /// Takes the end of a request, and gives the trap's status if the log should have it.
    pub fn answered(
        &mut self,
        request: InformRequest,
        answer: Answer,
        now: Millis,
    ) -> Option<Status> {
        self.epoch = self.epoch.saturating_add(1);
        let (epoch, is_stale) = (self.epoch, request.renewals != self.renewals);
        if let Some(route) = request.route {
            self.cleared(request.trap, route, answer);
            return None;
        }
        let is_news = !self.entries.iter().any(|entry| entry.failures != 0);
        let entry = self.entry(request.trap).filter(|_| !is_stale)?;
        match (request.subscribe, answer) {
            (true, Answer::Accepted) => {
                (entry.at_sa, entry.failures) = (AtSa::Subscribed(epoch), 0)
            }
            // An SA refuses to end a subscription that it does not have.
            (false, Answer::Accepted | Answer::Refused) => {
                (entry.at_sa, entry.failures) = (AtSa::Nothing, 0);
            }
            _ if request.subscribe != (entry.clients != 0) => {}
            _ => {
                let pause = FIRST_PAUSE.wrapping_shl(entry.failures.min(8).into());
                entry.not_before = now.saturating_add(pause.min(LONGEST_PAUSE));
                entry.failures = entry.failures.saturating_add(1);
                if answer == Answer::Refused {
                    let before = core::mem::replace(&mut entry.at_sa, AtSa::Refused);
                    return (before != AtSa::Refused).then_some(Status::Refused);
                } else if request.subscribe {
                    entry.at_sa = AtSa::Unknown;
                    return is_news.then_some(Status::Waiting);
                } else if entry.failures >= FAREWELLS {
                    (entry.at_sa, entry.failures) = (AtSa::Nothing, 0);
                }
            }
        }
        None
    }

    /// Takes the port's records, or `None` if the SA did not give them. Tells whether it has lost a
    /// subscription.
    pub fn checked(
        &mut self,
        check: Check,
        table: Option<&[InformInfo]>,
        records: &mut Records,
        now: Millis,
    ) -> bool {
        if check.renewals != self.renewals {
            return false;
        }
        let (least, most) = CHECK_INTERVAL;
        let jitter = Millis::from(hash(self.seed, now, 0)).checked_rem(most.saturating_sub(least));
        let interval = least.saturating_add(jitter.unwrap_or(0));
        // A client that has come meanwhile has asked for a check already.
        self.next_check = self.next_check.min(now.saturating_add(interval));
        self.earliest_check = now.saturating_add(CHECK_SPACING);
        let has_missed_check = core::mem::take(&mut self.has_missed_check);
        let wanted = self.entries.iter_mut().filter(|entry| entry.clients != 0);
        let Some(table) = table else {
            if has_missed_check {
                // Reports may not have got through either.
                wanted
                    .filter(|e| e.is_subscribed())
                    .for_each(WantedTrap::forget);
                records.doubt();
                records.begin_check();
            } else {
                self.has_missed_check = true;
                self.next_check = self.next_check.min(now.saturating_add(SECOND_CHECK));
            }
            return false;
        };
        let (mut has_lost, mut has_leftovers) = (false, false);
        for entry in wanted {
            let is_its = |info: &&InformInfo| info.own_trap() == Some(entry.trap);
            let count = table.iter().filter(is_its).count();
            entry.has_leftovers = count > 1;
            has_leftovers |= entry.has_leftovers;
            if count == 0 && entry.is_subscribed() {
                entry.forget();
                has_lost = true;
            }
        }
        records.listed((check.version, check.asked), table, has_leftovers, now);
        has_lost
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

    /// The trap in one of the [`MAX_PORT_TRAPS`] places, how many clients it has, and its status.
    pub fn describe(&self, index: usize) -> Option<(u16, u32, Status)> {
        let entry = self.entries.get(index).filter(|entry| entry.clients != 0)?;
        let status = match entry.at_sa {
            AtSa::Subscribed(_) => Status::InForce,
            AtSa::Refused => Status::Refused,
            AtSa::Nothing | AtSa::Unknown => Status::Waiting,
        };
        Some((entry.trap, entry.clients, status))
    }

    /// The trap in one of those places, if the SA may have a record of it.
    pub fn at_sa(&self, index: usize) -> Option<u16> {
        let entry = self.entries.get(index)?;
        (entry.at_sa != AtSa::Nothing).then_some(entry.trap)
    }

    fn add_route(&mut self, route: SaRoute) {
        if self.routes.contains(&Some(route)) {
            return;
        }
        let at = self.routes.iter().position(Option::is_none);
        let at = at.unwrap_or(self.next_route);
        self.next_route = at.wrapping_add(1) % ROUTES;
        if let Some(slot) = self.routes.get_mut(at) {
            *slot = Some(route);
        }
        for entry in self.entries.iter_mut() {
            entry.cleared &= !bit(at);
        }
    }

    /// The next attempt at ending a leftover.
    fn next_leftover(&self) -> Option<InformRequest> {
        let present = self.attachment?.route;
        let entries = self.entries.iter();
        (entries.filter(|entry| entry.has_leftovers && entry.is_subscribed())).find_map(|entry| {
            let mut routes = self.routes.iter().enumerate();
            let (_, &route) = routes.find(|&(at, route)| {
                route.is_some_and(|route| route != present) && entry.cleared & bit(at) == 0
            })?;
            Some(InformRequest {
                trap: entry.trap,
                subscribe: false,
                route,
                renewals: self.renewals,
            })
        })
    }

    /// Takes the end of such an attempt.
    fn cleared(&mut self, trap: u16, route: SaRoute, answer: Answer) {
        let at = self.routes.iter().position(|own| *own == Some(route));
        if let Some(entry) = self.entry(trap) {
            entry.cleared |= at.map_or(0, bit);
            entry.is_disturbed = entry.is_subscribed();
        }
        // A route that leads nowhere is not tried for other traps, unless a notice comes by it.
        if answer == Answer::Missing {
            at.and_then(|at| self.routes.get_mut(at)?.take());
        }
    }

    fn position(&self, trap: u16) -> Option<usize> {
        (self.entries.iter()).position(|entry| entry.is_used() && entry.trap == trap)
    }

    fn entry(&mut self, trap: u16) -> Option<&mut WantedTrap> {
        let index = self.position(trap)?;
        self.entries.get_mut(index)
    }
}

fn bit(at: usize) -> u8 {
    1_u8.wrapping_shl(at as u32)
}
