// SPDX-License-Identifier: GPL-2.0

//! What the files of all ports share: their tenants' accounts, and the room for unread messages.

use crate::{file::Shared, quota::Tenants, unasked::Kind};
use kernel::{
    new_mutex,
    prelude::*,
    rbtree::RBTree,
    sync::{atomic::Relaxed, Arc, Mutex},
};
use rdma::{agent::Discard, os::task};

#[pin_data]
pub(crate) struct Host {
    #[pin]
    pub(crate) tenants: Mutex<Tenants>,
    /// Every open file, by its address. Their `state` is locked under this.
    #[pin]
    files: Mutex<RBTree<usize, Arc<Shared>>>,
}

fn address(file: &Shared) -> usize {
    core::ptr::from_ref(file) as usize
}

impl Host {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            tenants <- new_mutex!(Tenants::new()),
            files <- new_mutex!(RBTree::new()),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    pub(crate) fn add(&self, file: &Arc<Shared>) -> Result {
        (self.files.lock()).try_create_and_insert(address(file), file.clone(), GFP_KERNEL)?;
        Ok(())
    }

    pub(crate) fn remove(&self, file: &Shared) {
        self.files.lock().remove(&address(file));
    }

    /// Takes an eighth of its messages of this `kind` from the file that holds most, and brings the
    /// others down to that level. Does nothing, and tells so, if the caller's file would be above it
    /// with the bytes that it `wants` to hold. May sleep.
    #[cold]
    pub(crate) fn make_room(&self, kind: Kind, wants: usize) -> bool {
        let level_below = |most: usize| Some(most.saturating_sub(most / 8)).filter(|&l| wants <= l);
        // A flood of the fullest file must not have every file looked at for each packet.
        let fullest = &kind.limits().fullest;
        if level_below(fullest.load(Relaxed)).is_none() {
            return false;
        }
        let files = self.files.lock();
        let holdings = (files.values()).map(|file| file.state.lock().mailbox.of(kind).bytes);
        let most = holdings.max().unwrap_or(0);
        let level = level_below(most);
        fullest.store(level.unwrap_or(most), Relaxed);
        level.inspect(|&level| files.values().for_each(|file| trim(file, kind, level)));
        level.is_some()
    }
}

fn trim(file: &Shared, kind: Kind, level: usize) {
    loop {
        task::yield_if_needed();
        let mut state = file.state.lock();
        let Some(lost) = state.mailbox.of(kind).evict(level) else {
            return;
        };
        let agent = state
            .agent(lost.header.id)
            .map(|registered| registered.agent.clone());
        drop(state);
        agent.inspect(|agent| agent.endpoint().count_discard(Discard::UnreadLimit));
    }
}
