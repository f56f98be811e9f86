// SPDX-License-Identifier: GPL-2.0

//! Reports that listeners share.
//!
//! One event can reach a port several times. The SA repeats a Report until it is answered, with the
//! same TID. It also sends one Report for each of its records that asks for the event, each with a
//! TID of its own. Nothing in such a twin tells it from a second event of the same kind, so twins
//! are counted against the [`Records`] that the SA has for the port.

use crate::{
    address::Peer,
    inform::{Copies, Records, SaRoute},
    notice::Notice,
    store::{Heap, NoMemory},
    wire::{method, Header, Mad, HEADER_SIZE},
    Millis,
};
use zerocopy::IntoBytes;

/// How long a sender may go on repeating one.
pub(crate) const REPEAT_WINDOW: Millis = 30_000;
/// How many Reports a [`History`] holds.
pub const HISTORY: usize = 256;

/// Turns a Report into its ReportResp.
pub fn answer(header: &mut Header) {
    header.method = method::REPORT | method::RESPONSE;
    header.status.set(0);
}

/// What a Report adds to the earlier ones.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Novelty {
    /// It tells of a new event.
    New,
    /// It has arrived before. Nobody hears it.
    Repeat,
    /// It is another record's Report of a known event. Subscribers do not hear it.
    Twin,
    /// It may or may not tell of a new event. Subscribers get a gap notice in its place.
    Doubtful,
}

#[derive(Clone, Copy, Default)]
struct Seen {
    tid: u64,
    sender: u64,
    content: u64,
    until: Millis,
    route: SaRoute,
    /// If it was the first Report of its event, how many were expected then.
    expected: Option<Copies>,
}

/// The latest Reports that a QP has received.
pub struct History<H: Heap> {
    ring: H::Box<[Seen; HISTORY]>,
    oldest: usize,
}

impl<H: Heap> History<H> {
    /// An empty history.
    pub fn new(heap: &H) -> Result<Self, NoMemory> {
        Ok(Self {
            ring: heap.array()?,
            oldest: 0,
        })
    }

    /// Compares a Report with the earlier ones, and remembers it.
    pub fn judge(
        &mut self,
        report: &Mad,
        (sender, route): (Peer, SaRoute),
        records: &mut Records,
        now: Millis,
    ) -> Novelty {
        let notice = Notice::of(report);
        let data = report.as_bytes().get(HEADER_SIZE..).unwrap_or_default();
        let mut this = Seen {
            tid: report.header.tid.get(),
            sender: sender.digest() ^ (u64::from(report.header.class) << 56),
            content: digest(notice.as_ref().map_or(data, IntoBytes::as_bytes)),
            until: now.saturating_add(REPEAT_WINDOW),
            route,
            expected: None,
        };
        if self.alike(&this, now).any(|seen| seen.tid == this.tid) {
            return Novelty::Repeat;
        }
        let mut novelty = Novelty::New;
        if let Some(notice) = notice {
            if self.may_have_forgotten(&this, now) {
                return Novelty::Doubtful;
            }
            records.heard_by(route);
            let copies = records.copies(&notice, now);
            novelty = self.count(&this, copies, now);
            this.expected = (novelty == Novelty::New).then_some(copies);
        }
        if let Some(oldest) = self.ring.get_mut(self.oldest) {
            *oldest = this;
        }
        self.oldest = self.oldest.wrapping_add(1) % HISTORY;
        novelty
    }

    fn oldest_first(&self) -> impl DoubleEndedIterator<Item = &Seen> + Clone {
        let (newer, older) = self.ring.split_at_checked(self.oldest).unwrap_or_default();
        older.iter().chain(newer)
    }

    /// The recent Reports with the sender and the content of this one, newest first.
    fn alike<'a>(&'a self, this: &'a Seen, now: Millis) -> impl Iterator<Item = &'a Seen> + Clone {
        (self.oldest_first().rev())
            .take_while(move |seen| now < seen.until)
            .filter(|seen| (seen.content, seen.sender) == (this.content, this.sender))
    }

    /// Whether a burst is pushing out Reports early, and this one was made before most of those
    /// that are left. A sender numbers its Reports in the lower half of their TIDs.
    fn may_have_forgotten(&self, this: &Seen, now: Millis) -> bool {
        let is_later = |seen: &Seen| {
            (seen.sender, seen.tid >> 32) == (this.sender, this.tid >> 32) && seen.tid > this.tid
        };
        let mut older = self.oldest_first().take(HISTORY / 2).peekable();
        older.peek().is_some_and(|oldest| now < oldest.until) && older.any(is_later)
    }

    /// Counts this Report among those of the latest event with its content.
    fn count(&self, this: &Seen, copies: Copies, now: Millis) -> Novelty {
        let alike = self.alike(this, now);
        let mut firsts = (1_usize..).zip(alike.clone());
        let Some((earlier, then)) = firsts.find_map(|(n, seen)| Some((n, seen.expected?))) else {
            return Novelty::New;
        };
        if earlier < copies.sure.into() && then.version == copies.version {
            return Novelty::Twin;
        } else if copies.is_unchecked {
            return Novelty::Doubtful;
        }
        // Copies come late and out of order, so a record counts for a while after it has gone.
        let all = alike
            .clone()
            .filter_map(|seen| seen.expected)
            .chain([copies]);
        let others = all.clone().map(|copies| copies.others).max().unwrap_or(0);
        // The port's own records differ in their routes.
        let may_be_leftover = all.clone().any(|copies| copies.has_leftovers)
            && alike.clone().any(|seen| seen.route != this.route);
        match earlier <= others.into() || may_be_leftover {
            true => Novelty::Doubtful,
            false => Novelty::New,
        }
    }
}

/// Each step can be undone, so contents that differ in one word never collide.
fn digest(bytes: &[u8]) -> u64 {
    let words = bytes.chunks_exact(8).filter_map(|word| word.first_chunk());
    words.fold(0, |digest, word| {
        let product = (digest ^ u64::from_le_bytes(*word)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        product ^ (product >> 29)
    })
}
