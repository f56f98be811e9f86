// SPDX-License-Identifier: GPL-2.0

//! The ids of agents, which are unique on the host.

use crate::HEAP;
use kernel::prelude::*;
use mad_proto::ids::Ids;
use rdma::os::memory::Kmalloc;

kernel::sync::global_lock! {
    // SAFETY: `ib_mad_init` initialises it before anything else in this crate runs.
    pub(crate) unsafe(uninit) static IDS: Mutex<Ids<Kmalloc>> = Ids::after(0);
}

/// An id that nobody else gets while this exists. Making and dropping it may sleep.
pub(super) struct Id(u32);

impl Id {
    pub(super) fn new() -> Result<Self> {
        IDS.lock().take(&HEAP).map(Self).map_err(|_| ENOMEM)
    }

    pub(super) fn get(&self) -> u32 {
        self.0
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        IDS.lock().release(self.0);
    }
}

/// Whether some agent has `id`. May sleep.
pub(crate) fn is_taken(id: u32) -> bool {
    IDS.lock().is_taken(id)
}
