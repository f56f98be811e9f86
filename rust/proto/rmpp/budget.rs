// SPDX-License-Identifier: GPL-2.0

//! The limits on reassembly, how much of them is in use, and who loses when one is met.

use super::Message;
use crate::{
    address::Peer,
    invariant::Tally,
    store::{hash, Heap, List, NoMemory},
};

/// The requests of all peers share this many accounts, by hash.
const PEER_ACCOUNTS: usize = 64;

/// An amount of reassembly.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Unfinished transfers.
    pub transfers: usize,
    /// The memory that their segments occupy.
    pub bytes: usize,
}

impl Usage {
    /// For the responses of a QP, and again for its requests. The host's memory may allow less:
    /// see [`Message::reserve`].
    pub const QP: Self = Self {
        transfers: 16_384,
        bytes: 288 << 20,
    };
    /// Finished transfers that are remembered. Past this the oldest are forgotten early.
    pub const FINISHED: u32 = 65_536;

    fn add(&mut self, more: Self) {
        self.transfers.raise(more.transfers);
        self.bytes.raise(more.bytes);
    }

    fn subtract(&mut self, less: Self) {
        self.transfers.lower(less.transfers);
        self.bytes.lower(less.bytes);
    }
}

/// The limit that has been met.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Shortage {
    Transfers,
    Bytes,
    /// The memory that all QPs share.
    Host,
}

/// Whom a transfer counts against.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Account {
    Responses,
    Requests(u8),
}

impl Account {
    pub(super) fn new(is_response: bool, peer: Peer, seed: u64) -> Self {
        match is_response {
            true => Self::Responses,
            false => Self::Requests((hash(seed, peer.digest(), 0) as usize % PEER_ACCOUNTS) as u8),
        }
    }
}

/// The unfinished transfers of one account.
#[derive(Clone, Copy, Default)]
pub(super) struct Holding {
    held: Usage,
    /// The first has gone longest without progress.
    pub(super) by_progress: List,
}

/// What the unfinished transfers of one QP use.
pub(super) struct Budgets<H: Heap> {
    responses: Holding,
    peers: H::Box<[Holding; PEER_ACCOUNTS]>,
    /// The sum over `peers`.
    requests: Usage,
}

impl<H: Heap> Budgets<H> {
    pub(super) fn new(heap: &H) -> Result<Self, NoMemory> {
        Ok(Self {
            responses: Holding::default(),
            peers: heap.array()?,
            requests: Usage::default(),
        })
    }

    #[inline]
    pub(super) fn of(&mut self, account: Account) -> &mut Holding {
        match account {
            Account::Responses => &mut self.responses,
            #[expect(clippy::indexing_slicing, reason = "the remainder is below the length")]
            Account::Requests(peer) => &mut self.peers[usize::from(peer) % PEER_ACCOUNTS],
        }
    }

    /// All the memory that has been reserved.
    pub(super) fn bytes(&self) -> usize {
        self.requests.bytes.wrapping_add(self.responses.held.bytes)
    }

    /// Takes `more` from the QP's limits and from the host's memory, or from neither.
    #[inline]
    pub(super) fn charge<M: Message>(
        &mut self,
        account: Account,
        more: Usage,
    ) -> Result<(), Shortage> {
        let is_response = account == Account::Responses;
        let mut sum = if is_response {
            self.responses.held
        } else {
            self.requests
        };
        sum.add(more);
        // A QP cannot make room on another. So its requests leave free as much as they hold, and
        // its responses, which this node has asked for, a little.
        let spare = if is_response {
            sum.bytes / 16
        } else {
            sum.bytes
        };
        if sum.transfers > Usage::QP.transfers {
            return Err(Shortage::Transfers);
        } else if sum.bytes > Usage::QP.bytes {
            return Err(Shortage::Bytes);
        } else if !M::reserve(more.bytes, spare) {
            return Err(Shortage::Host);
        }
        if !is_response {
            self.requests = sum;
        }
        self.of(account).held.add(more);
        Ok(())
    }

    pub(super) fn refund<M: Message>(&mut self, account: Account, less: Usage) {
        if account != Account::Responses {
            self.requests.subtract(less);
        }
        self.of(account).held.subtract(less);
        M::unreserve(less.bytes);
    }

    /// The transfer that must go so that `account` can have more: a stalled one if there is any, and
    /// otherwise the slowest of the account that holds most.
    pub(super) fn loser(
        &self,
        account: Account,
        shortage: Shortage,
        is_stalled: impl Fn(u32) -> bool,
    ) -> Option<u32> {
        let wants_response = account == Account::Responses;
        let peers = self.peers.iter().map(|peer| (peer, !wants_response));
        let all = peers.chain([(&self.responses, wants_response)]);
        let ranked = all.filter_map(|(Holding { held, by_progress }, shares_limits)| {
            let index = by_progress.front()?;
            let is_stalled = is_stalled(index);
            let amount = match shortage {
                Shortage::Transfers => held.transfers,
                Shortage::Bytes | Shortage::Host => held.bytes,
            };
            (shares_limits || (is_stalled && shortage == Shortage::Host))
                .then_some((is_stalled, amount, index))
        });
        ranked.max().map(|(_, _, index)| index)
    }
}
