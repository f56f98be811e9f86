// SPDX-License-Identifier: GPL-2.0

//! Reports that listeners share.

use crate::{
    address::Peer,
    wire::{method, Header},
    Millis,
};

/// How long a sender may go on repeating one.
const REPEAT_WINDOW: Millis = 30_000;

/// Turns a Report into its ReportResp.
pub fn answer(header: &mut Header) {
    header.method = method::REPORT | method::RESPONSE;
    header.status.set(0);
}

/// The latest Reports, so that listeners hear each once although its sender repeats it.
#[derive(Clone, Copy, Default)]
pub struct Seen {
    tid: u64,
    sender: u64,
    until: Millis,
}

impl Seen {
    /// The length of the history that [`Self::is_repeat`] should be given.
    pub const HISTORY: usize = 256;

    /// Whether `history` has this Report. If not, the Report replaces the oldest one there.
    pub fn is_repeat(history: &mut [Self], header: &Header, from: Peer, now: Millis) -> bool {
        let report = Self {
            tid: header.tid.get(),
            sender: from.digest() ^ (u64::from(header.class) << 56),
            until: now.saturating_add(REPEAT_WINDOW),
        };
        let same = |seen: &Self| (seen.tid, seen.sender) == (report.tid, report.sender);
        if history.iter().any(|seen| same(seen) && now < seen.until) {
            return true;
        }
        if let Some(oldest) = history.iter_mut().min_by_key(|seen| seen.until) {
            *oldest = report;
        }
        false
    }
}
