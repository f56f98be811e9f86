// SPDX-License-Identifier: GPL-2.0

//! Address handles whose last send has ended, for an agent whose handlers must not block.
//!
//! Some drivers destroy a handle by a firmware command, so that is left to a work item.

use crate::{
    address::Ah,
    os::work::{Chore, Work},
};
use kernel::{
    new_spinlock,
    prelude::*,
    sync::{Arc, SpinLock, UniqueArc},
};
use mad_proto::Millis;

/// Handles gather for this long, so that a busy agent does not wake a worker for each.
const DELAY: Millis = 100;

/// Handles that are linked through themselves, so adding one needs no memory.
#[derive(Default)]
struct Chain(Option<Pin<UniqueArc<Ah>>>);

impl Drop for Chain {
    fn drop(&mut self) {
        while let Some(mut ah) = self.0.take() {
            self.0 = ah.next_unused.take();
        }
    }
}

#[pin_data]
pub(super) struct UnusedHandles {
    /// The handles, and whether the work item is due to run.
    #[pin]
    state: SpinLock<(Chain, bool)>,
}

impl UnusedHandles {
    /// Dropping the result destroys the handles that are left.
    pub(super) fn new() -> Result<Pin<KBox<Work<Self>>>> {
        let this = pin_init!(Self { state <- new_spinlock!((Chain::default(), false)) });
        KBox::try_pin_init(Work::new(this), GFP_KERNEL)
    }

    /// Drops a reference to a handle, without sleeping.
    pub(super) fn release(work: &Work<Self>, ah: Arc<Ah>) {
        if let Some(mut ah) = Arc::into_unique_or_drop(ah) {
            let (chain, is_due) = &mut *work.state.lock();
            ah.next_unused = chain.0.take();
            chain.0 = Some(ah);
            if !core::mem::replace(is_due, true) {
                work.schedule(DELAY);
            }
        }
    }

    /// Destroys the handles now. May sleep.
    pub(super) fn destroy(&self) {
        let chain = core::mem::take(&mut self.state.lock().0);
        drop(chain);
    }
}

impl Chore for UnusedHandles {
    fn run(&self) -> Option<Millis> {
        self.state.lock().1 = false;
        self.destroy();
        None
    }
}
