// SPDX-License-Identifier: GPL-2.0

//! The InformInfo records that the SA holds for a port, as far as the port can tell.
//!
//! They say how many Reports one event brings. The SA's table lists them all, but not where their
//! Reports go: that may be another QP, or an address that the port has lost. So only a record that
//! was seen being made from QP1 is sure to bring one.

use crate::{notice::Notice, report::REPEAT_WINDOW, sa::InformInfo, Millis};

/// The most records of other programs, and the most of their requests, that are kept track of.
const MAX_OTHERS: usize = 16;
const MAX_REQUESTS: usize = 8;
/// How long after it was sent a request may still take effect.
const REQUEST_LIFE: Millis = 60_000;

/// How packets travel between a port and the SA. OpenSM keeps a record for each.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct SaRoute {
    /// The partition's index at this port.
    pub pkey_index: u16,
    /// The service level.
    pub sl: u8,
}

/// Where a port is reached. A record from an earlier address may bring no Reports.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Home {
    /// Its base LID.
    pub lid: u32,
    /// The index of its default partition.
    pub pkey_index: u16,
}

/// How many Reports an event brings.
#[derive(Clone, Copy, Debug, Default)]
pub struct Copies {
    /// At least so many, with that of the port's own subscription.
    pub sure: u8,
    /// At most so many for other programs' records.
    pub others: u8,
    /// The port's own subscription may have left records behind, on other routes.
    pub has_leftovers: bool,
    /// The SA's table has yet to be read, so there may be any number.
    pub is_unchecked: bool,
    /// Changes whenever the records may have.
    pub version: u32,
}

/// Another program's record.
#[derive(Clone, Copy, PartialEq)]
struct Other {
    key: InformInfo,
    /// Known if it was seen being made.
    origin: Option<(Home, SaRoute)>,
}

/// What a QP knows of the SA's records for its port.
#[derive(Default)]
pub struct Records {
    others: [Option<Other>; MAX_OTHERS],
    /// Other programs' requests that have no response yet, by TID, and when each has lapsed.
    requests: [Option<(u64, Millis)>; MAX_REQUESTS],
    /// Until when requests that found no room may take effect.
    crowded_until: Millis,
    /// How many records of other programs have ended lately, and until when their Reports may come.
    ended: (u8, Millis),
    /// The same time for the port's own leftovers.
    leftovers_until: Millis,
    home: Home,
    version: u32,
    is_checked: bool,
    has_leftovers: bool,
    /// Something has changed that the SA's table should confirm.
    wants_check: bool,
    /// The routes of recent Reports.
    routes: [Option<SaRoute>; 4],
}

impl Records {
    /// Another program is sending a Set of InformInfo from this QP.
    pub fn requested(&mut self, tid: u64, now: Millis) {
        let until = now.saturating_add(REQUEST_LIFE);
        self.version = self.version.wrapping_add(1);
        let is_same = |request: &Option<(u64, _)>| request.is_some_and(|(own, _)| own == tid);
        let at = (self.requests.iter().position(is_same))
            .or_else(|| self.requests.iter().position(Option::is_none))
            .or_else(|| {
                let lapsed = |request: &Option<_>| request.is_some_and(|(_, until)| until <= now);
                // What it did is unknown until the table has been read.
                self.requests
                    .iter()
                    .position(lapsed)
                    .inspect(|_| self.doubt())
            });
        match at.and_then(|at| self.requests.get_mut(at)) {
            Some(request) => *request = Some((tid, until)),
            None => {
                self.crowded_until = until;
                self.doubt();
            }
        }
    }

    /// Whether the response with this TID is one for [`Self::answered`].
    pub fn awaits(&self, tid: u64) -> bool {
        self.requests.iter().flatten().any(|&(own, _)| own == tid)
    }

    /// The SA has answered such a request, with the InformInfo that it accepted if it did.
    pub fn answered(
        &mut self,
        tid: u64,
        accepted: Option<&InformInfo>,
        (home, route): (Home, SaRoute),
        now: Millis,
    ) {
        for request in &mut self.requests {
            request.take_if(|(own, _)| *own == tid);
        }
        (self.version, self.wants_check) = (self.version.wrapping_add(1), true);
        // A refusal may answer the repeat of a request that had its effect.
        let Some(info) = accepted.filter(|info| info.own_trap().is_none()) else {
            self.count_ended(now);
            return self.doubt();
        };
        let record = Some(Other {
            key: info.key(),
            origin: Some((home, route)),
        });
        let known = self.others.iter_mut().find(|other| **other == record);
        match (info.subscribes(), known) {
            (true, Some(_)) => {}
            (true, None) => match self.others.iter_mut().find(|other| other.is_none()) {
                Some(free) => *free = record,
                None => self.doubt(),
            },
            (false, Some(known)) => {
                *known = None;
                self.count_ended(now);
            }
            (false, None) => {
                self.count_ended(now);
                self.doubt();
            }
        }
    }

    /// How many Reports the event with this notice brings.
    pub fn copies(&self, notice: &Notice, now: Millis) -> Copies {
        let others = (self.others.iter().flatten()).filter(|other| other.key.covers(notice));
        let is_sure = |other: &&Other| {
            other.origin.is_some_and(|(home, _)| home == self.home) && !other.key.is_ambiguous()
        };
        let requests = self.requests.iter().flatten().count();
        let sure = match self.is_checked && requests == 0 {
            true => others.clone().filter(is_sure).count(),
            false => 0,
        };
        Copies {
            sure: (sure as u8).saturating_add(1),
            others: (others.count().saturating_add(requests) as u8).saturating_add(self.ended(now)),
            has_leftovers: self.has_leftovers || now < self.leftovers_until,
            is_unchecked: !self.is_checked,
            version: self.version,
        }
    }

    /// A notice has come by this route.
    pub(crate) fn heard_by(&mut self, route: SaRoute) {
        let fits = |slot: &&mut Option<SaRoute>| slot.is_none_or(|own| own == route);
        if let Some(slot) = self.routes.iter_mut().find(fits) {
            *slot = Some(route);
        }
    }

    /// The routes by which notices have come since the last call.
    pub(crate) fn take_routes(&mut self) -> impl Iterator<Item = SaRoute> {
        core::mem::take(&mut self.routes).into_iter().flatten()
    }

    /// Stops trusting what is known, until the SA's table has been read.
    pub(crate) fn doubt(&mut self) {
        self.version = self.version.wrapping_add(1);
        (self.is_checked, self.wants_check) = (false, true);
    }

    /// The port is subscribing, perhaps beside a record that it made by another route.
    pub(crate) fn expect_leftovers(&mut self) {
        self.has_leftovers = true;
    }

    /// The port is at this address now.
    pub(crate) fn set_home(&mut self, home: Home) {
        self.home = home;
    }

    /// Whether to read the SA's table before the usual time.
    pub(crate) fn wants_check(&self) -> bool {
        self.wants_check
    }

    /// The table is about to be read. Gives the version that [`Self::listed`] needs.
    pub(crate) fn begin_check(&mut self) -> u32 {
        self.wants_check = false;
        self.version
    }

    /// Takes the table that was asked for at `asked`, unless a record may have changed since.
    pub(crate) fn listed(
        &mut self,
        (version, asked): (u32, Millis),
        table: &[InformInfo],
        has_leftovers: bool,
        now: Millis,
    ) {
        if version != self.version {
            self.wants_check = true;
            return;
        }
        if self.has_leftovers {
            self.leftovers_until = now.saturating_add(REPEAT_WINDOW);
        }
        let mut is_changed = has_leftovers != self.has_leftovers;
        for request in &mut self.requests {
            is_changed |= request.take_if(|(_, until)| *until <= asked).is_some();
        }
        let others = table.iter().filter(|info| info.own_trap().is_none());
        let listed = |key| others.clone().filter(move |info| info.key() == key).count();

        // Of records that look alike, the one that is most likely gone is forgotten first.
        let home = self.home;
        let rank = |other: &Other| other.origin.map(|(made_at, _)| made_at == home);
        for least in [None, Some(false), Some(true)] {
            for at in 0..MAX_OTHERS {
                let other = self.others.get(at).copied().flatten();
                let Some(key) = other.filter(|other| rank(other) == least).map(|o| o.key) else {
                    continue;
                };
                if self.known(key) > listed(key) {
                    self.others.get_mut(at).and_then(Option::take);
                    self.count_ended(now);
                    is_changed = true;
                }
            }
        }
        let mut is_whole = self.crowded_until <= asked;
        for key in others.clone().map(InformInfo::key) {
            if is_whole && self.known(key) < listed(key) {
                let free = self.others.iter_mut().find(|other| other.is_none());
                is_whole = free
                    .map(|free| *free = Some(Other { key, origin: None }))
                    .is_some();
                is_changed = true;
            }
        }
        self.version = self.version.wrapping_add(is_changed.into());
        (self.is_checked, self.has_leftovers) = (is_whole, has_leftovers);
    }

    fn ended(&self, now: Millis) -> u8 {
        let (count, until) = self.ended;
        if now < until {
            count
        } else {
            0
        }
    }

    fn count_ended(&mut self, now: Millis) {
        self.ended = (
            self.ended(now).saturating_add(1),
            now.saturating_add(REPEAT_WINDOW),
        );
    }

    fn known(&self, key: InformInfo) -> usize {
        let others = self.others.iter().flatten();
        others.filter(|other| other.key == key).count()
    }
}
