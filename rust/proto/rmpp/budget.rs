// SPDX-License-Identifier: GPL-2.0

//! The limits on reassembly, and how much of them is in use.

use crate::{address::Peer, stats::Reason, store::hash};

/// Peers share this many budgets, by hash.
const PEER_BUDGETS: usize = 64;

/// An amount of reassembly.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// Unfinished transfers.
    pub transfers: usize,
    /// The memory that their segments occupy.
    pub bytes: usize,
}

impl Limits {
    /// For the responses of a QP, and again for its requests.
    pub const QP: Self = Self {
        transfers: 16_384,
        bytes: 288 << 20,
    };
    /// For the requests of one peer. That leaves room for the others.
    pub const PEER: Self = Self {
        transfers: 4096,
        bytes: 256 << 20,
    };
    /// Finished transfers that are remembered. Past this the oldest are forgotten early.
    pub const FINISHED: u32 = 65_536;

    /// The sum of both, unless it is more than `limit`.
    #[inline(always)]
    fn plus(self, more: Self, limit: Self) -> Result<Self, Reason> {
        // Both are at most a limit, so the sums cannot wrap.
        let sum = Self {
            transfers: self.transfers.wrapping_add(more.transfers),
            bytes: self.bytes.wrapping_add(more.bytes),
        };
        let fits = sum.transfers <= limit.transfers && sum.bytes <= limit.bytes;
        fits.then_some(sum).ok_or(Reason::RmppLimit)
    }

    fn subtract(&mut self, less: Self) {
        self.transfers = self.transfers.saturating_sub(less.transfers);
        self.bytes = self.bytes.saturating_sub(less.bytes);
    }
}

/// The budgets that one transfer draws on.
#[derive(Clone, Copy)]
pub(super) enum Account {
    Responses,
    /// That of all requests, and this one of the peers'.
    Requests(u8),
}

impl Account {
    pub(super) fn new(is_response: bool, peer: Peer, seed: u64) -> Self {
        match is_response {
            true => Self::Responses,
            false => Self::Requests((hash(seed, peer.digest(), 0) as usize % PEER_BUDGETS) as u8),
        }
    }
}

/// What the unfinished transfers of one QP use.
pub(super) struct Budgets {
    responses: Limits,
    requests: Limits,
    peers: [Limits; PEER_BUDGETS],
}

impl Budgets {
    pub(super) fn new() -> Self {
        Self {
            responses: Limits::default(),
            requests: Limits::default(),
            peers: [Limits::default(); PEER_BUDGETS],
        }
    }

    /// Takes `more` from every budget of the account, or from none.
    #[inline(always)]
    pub(super) fn charge(&mut self, account: Account, more: Limits) -> Result<(), Reason> {
        match account {
            Account::Responses => self.responses = self.responses.plus(more, Limits::QP)?,
            Account::Requests(peer) => {
                let all = self.requests.plus(more, Limits::QP)?;
                let own = (self.peers.get_mut(usize::from(peer))).ok_or(Reason::RmppLimit)?;
                (*own, self.requests) = (own.plus(more, Limits::PEER)?, all);
            }
        }
        Ok(())
    }

    pub(super) fn refund(&mut self, account: Account, less: Limits) {
        match account {
            Account::Responses => self.responses.subtract(less),
            Account::Requests(peer) => {
                self.requests.subtract(less);
                if let Some(own) = self.peers.get_mut(usize::from(peer)) {
                    own.subtract(less);
                }
            }
        }
    }
}
