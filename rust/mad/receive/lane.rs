// SPDX-License-Identifier: GPL-2.0

//! A serial, bounded queue for work that may wait long, so that the loop need not.

use crate::{
    fifo::{Fifo, Place},
    LANES,
};
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};
use mad_proto::{stats::Reason, Millis};
use rdma::os::{
    clock, task,
    work::{Chore, Work},
};

/// The most tasks that wait in a lane that is moving.
const MAX_TASKS: u64 = 16_384;
/// A lane whose first task has waited this long is slow. It then holds no more than the receive
/// queue would, because an answer that comes much later is of no use to the peer.
const PATIENCE: Millis = 1000;
/// The most tasks in one run of the work item.
const BATCH: usize = 16;

/// What a [`Lane`] does with its tasks.
pub(super) trait Server: Send + Sync + 'static {
    type Task: Send + Unpin;

    /// May sleep for long.
    fn serve(&self, task: Self::Task);
}

#[pin_data]
struct Backlog<S: Server> {
    #[pin]
    tasks: SpinLockIrq<Fifo<(Millis, S::Task)>>,
    server: S,
    /// The depth of the QP's receive queue.
    depth: u64,
}

impl<S: Server> Chore for Backlog<S> {
    fn run(&self) -> Option<Millis> {
        for _ in 0..BATCH {
            let (_, task) = self.tasks.lock().pop()?;
            self.server.serve(task);
            task::yield_if_needed();
        }
        Some(0)
    }
}

/// Dropping the last reference waits for the task that is being served, and discards the others.
pub(super) struct Lane<S: Server>(Arc<Work<Backlog<S>>>);

impl<S: Server> Clone for Lane<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: Server> Lane<S> {
    /// Makes one for a QP with a receive queue of this `depth`.
    pub(super) fn new(server: S, depth: u32) -> Result<Self> {
        let backlog = pin_init!(Backlog::<S> {
            tasks <- new_spinlock_irq!(Fifo::new()),
            server,
            depth: depth.into(),
        });
        Arc::try_pin_init(Work::on(Some(&LANES), backlog), GFP_KERNEL).map(Self)
    }

    /// Queues `task`, or drops it. May sleep.
    pub(super) fn push(&self, task: S::Task) -> Result<(), Reason> {
        let (place, now) = (Place::new().map_err(|_| Reason::NoMemory)?, clock::now());
        let mut tasks = self.0.tasks.lock();
        let is_slow =
            (tasks.front()).is_some_and(|(since, _)| now.saturating_sub(*since) >= PATIENCE);
        if tasks.len() >= if is_slow { self.0.depth } else { MAX_TASKS } {
            return Err(Reason::LaneFull);
        }
        let was_empty = tasks.is_empty();
        tasks.push(place, (now, task));
        drop(tasks);
        if was_empty {
            self.0.schedule(0);
        }
        Ok(())
    }
}
