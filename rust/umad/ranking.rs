// SPDX-License-Identifier: GPL-2.0

//! Which file holds most of the host's room for unsolicited messages, and so loses first.
//!
//! A file's rank is what it holds, rounded down to a step of about a tenth. The rank rises at once
//! with the file's backlog, but falls only when [`Ranking::make_room`] finds it too high. So a
//! reader that keeps up never takes the lock that all files share.

use crate::{
    file::OpenFile,
    unsolicited::{Kind, PerKind},
};
use kernel::{
    new_spinlock,
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{atomic::Relaxed, Arc, SpinLock},
};
use rdma::os::memory::NEVER_WAIT;

/// Keeps the four highest bits.
pub(crate) fn rank_of(bytes: usize) -> usize {
    bytes
        & !usize::MAX
            .wrapping_shr(bytes.leading_zeros())
            .wrapping_shr(4)
}

/// The files whose rank is not 0, by rank and then by address.
type RankedFiles = RBTree<(usize, usize), Arc<OpenFile>>;

#[pin_data]
pub(crate) struct Ranking {
    #[pin]
    files: SpinLock<PerKind<RankedFiles>>,
}

impl Ranking {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let this = pin_init!(Self { files <- new_spinlock!(PerKind::default()) });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Gives a file the rank of what it holds now.
    pub(crate) fn update(&self, file: &Arc<OpenFile>, kind: Kind) {
        let mut files = self.files.lock();
        let (files, state) = (files.of_mut(kind), file.state.lock());
        let rank = rank_of(state.as_ref().map_or(0, |state| state.mailbox.bytes(kind)));
        let old = files.remove_node(&(file.ranks.of(kind).xchg(0, Relaxed), file.key()));
        if rank == 0 {
            return;
        }
        // Without memory the file stays unranked, until its next message tries again.
        let node = old.map(|node| node.into_reservation());
        if let Some(node) = node.or_else(|| RBTreeNodeReservation::new(NEVER_WAIT).ok()) {
            files.insert(node.into_node((rank, file.key()), file.clone()));
            file.ranks.of(kind).store(rank, Relaxed);
        }
    }

    /// Takes one message from the file that holds most, if that ranks higher than one that holds
    /// `bytes`. Tells whether it has.
    pub(crate) fn make_room(&self, kind: Kind, bytes: usize) -> bool {
        while let Some((rank, file)) = self.highest(kind, rank_of(bytes)) {
            if file.evict(|mailbox| (mailbox.bytes(kind) >= rank).then(|| mailbox.evict(kind))?) {
                return true;
            }
            self.update(&file, kind);
        }
        false
    }

    fn highest(&self, kind: Kind, above: usize) -> Option<(usize, Arc<OpenFile>)> {
        let mut files = self.files.lock();
        let cursor = files.of_mut(kind).cursor_back()?;
        let (&(rank, _), file) = cursor.current();
        (rank > above).then(|| (rank, file.clone()))
    }
}
