// SPDX-License-Identifier: GPL-2.0

//! Keeps the driver's QP in service: after a failed send, a fatal error, or a closed port.

use crate::{log, qp::MadQp};
use kernel::{
    fmt::Arguments,
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};
use mad_proto::{
    recovery::{Outage, Progress},
    Millis,
};
use rdma::{
    os::clock,
    verbs::{Alert, Failure, QueuePair, ReceiveQueue, Remedy, Trouble},
};

/// The life of the driver's QP. Once the QP's thread runs, only that uses this.
pub(crate) struct Recovery {
    qp: Arc<MadQp>,
    /// `None` while the driver has no QP.
    pub(crate) receives: Option<ReceiveQueue>,
    outage: Outage,
    /// The repair that waits for its time.
    due: Option<Remedy>,
}

impl Recovery {
    /// Creates the driver's QP for the first time.
    pub(crate) fn new(qp: Arc<MadQp>) -> Result<Self> {
        let mut this = Self {
            qp,
            receives: None,
            outage: Outage::default(),
            due: None,
        };
        if let Err(failure) = this.open() {
            log::failure(&this.qp.pair, failure);
            return Err(failure.1);
        }
        Ok(this)
    }

    pub(crate) fn is_repair_due(&self) -> bool {
        self.due.is_some()
    }

    /// Notes that a packet has gone in or out. That ends an outage, unless the packet is from before
    /// the failure, or nothing repairs this driver's QPs.
    pub(crate) fn note_traffic(&mut self) {
        if self.due.is_none() && self.qp.pair.remedy().is_some() {
            self.outage.end();
        }
    }

    /// Notes that the QP has failed. Only the first failure of an outage is logged.
    #[cold]
    pub(crate) fn fail(&mut self, cause: Arguments<'_>) {
        let alert = self.receives.as_ref().and_then(ReceiveQueue::alert);
        self.due = match (self.qp.pair.remedy(), alert) {
            (Some(_), Some(Alert::Cq)) => Some(Remedy::Recreate),
            (remedy, _) => remedy,
        };
        if self.due.is_some() {
            self.set_down(true);
        }
        if self.outage.begin() {
            let plan = match self.due {
                Some(Remedy::Reset) => "resetting it",
                Some(Remedy::Recreate) => "creating it anew",
                None => "reload the driver if it stays down",
            };
            log::error(
                &self.qp.pair,
                fmt!("Fatal error on MAD QP ({}); {}", cause, plan),
            );
        }
    }

    /// Acts on a fatal event, if the device has reported one.
    pub(crate) fn check_alert(&mut self) {
        let Some(receives) = &self.receives else {
            return;
        };
        match receives.alert() {
            None => {}
            Some(Alert::Cq) => self.fail(fmt!("its CQ has overrun or failed")),
            // An event can come later than the flushes that have had the QP repaired already. If the
            // QP has really failed again, new flushes show that.
            Some(Alert::Qp(_)) if clock::now() < self.outage.next_repair() => {
                receives.dismiss_alert()
            }
            Some(Alert::Qp(event)) => self.fail(fmt!("event {}", event)),
        }
    }

    /// Lets the send queue go on after a failed send, with what was flushed behind it first. The
    /// caller has paused the engine.
    #[cold]
    pub(crate) fn resume(&mut self, trouble: Option<Trouble>) {
        match (trouble, &self.receives) {
            (Some(Trouble::Halted(status)), Some(receives)) if self.due.is_none() => {
                if let Err(error) = receives.resume() {
                    self.fail(fmt!(
                        "a send failed with status {}, and ib_modify_qp to RTS: {:?}",
                        status,
                        error
                    ));
                }
            }
            (Some(Trouble::Flushing), _) => self.fail(fmt!("its sends are flushed")),
            _ => {}
        }
        let mut state = self.qp.state.lock();
        if !state.is_down {
            while let Some(done) = state.queue().and_then(|queue| queue.repost()) {
                state.report(done, clock::now());
            }
            state.engine.set_paused(false);
            state.engine.pump();
        }
    }

    /// Closes, opens or repairs the QP if that is due. Gives the time of the next attempt.
    pub(crate) fn tend(&mut self) -> Option<Millis> {
        if self.qp.is_closed.load(Relaxed) {
            self.close();
            (self.due, self.outage) = (None, Outage::default());
            return None;
        }
        if self.receives.is_none() && self.due.is_none() {
            self.reopen();
        }
        let remedy = self.due?;
        if clock::now() >= self.outage.next_repair() {
            self.repair(remedy);
        }
        self.due.map(|_| self.outage.next_repair())
    }

    /// Opens the QP of a port that was closed. If that fails, it is tried again like a repair.
    #[cold]
    fn reopen(&mut self) {
        if let Err(failure) = self.open() {
            log::failure(&self.qp.pair, failure);
            self.outage.begin();
            self.outage.attempted(clock::now());
            self.due = Some(Remedy::Recreate);
        }
    }

    /// What the device held is lost, as if on the wire.
    #[cold]
    fn repair(&mut self, remedy: Remedy) {
        let result = match (remedy, &mut self.receives) {
            (Remedy::Reset, Some(receives)) => reset(&self.qp, receives),
            _ => {
                self.close();
                self.open()
            }
        };
        self.outage.attempted(clock::now());
        match result {
            Ok(()) => {
                self.due = None;
                self.qp.count_reset();
                self.set_down(false);
            }
            Err(failure) => dev_dbg!(self.qp.port().log(), "no repair: {:?}\n", failure),
        }
    }

    fn open(&mut self) -> Result<(), Failure> {
        let (sends, receives) = QueuePair::open(&self.qp.pair, &self.qp.waker)?;
        self.receives = Some(receives);
        self.qp.state.lock().engine.wire.queue = Some(sends);
        self.set_down(false);
        Ok(())
    }

    fn close(&mut self) {
        self.set_down(true);
        let sends = self.qp.state.lock().engine.wire.queue.take();
        if let (Some(sends), Some(receives)) = (sends, self.receives.take()) {
            for lost in sends.close(receives) {
                self.qp.state.lock().report(lost, clock::now());
            }
        }
    }

    fn set_down(&self, is_down: bool) {
        let mut state = self.qp.state.lock();
        (state.is_down, state.progress) = (is_down, Progress::Idle);
        state.engine.set_paused(is_down);
        state.engine.pump();
    }
}

fn reset(qp: &MadQp, receives: &mut ReceiveQueue) -> Result<(), Failure> {
    let reset = receives.reset()?;
    let (mut state, mut slot) = (qp.state.lock(), 0);
    while let Some(lost) = (state.queue()).and_then(|queue| queue.reclaim(&reset, &mut slot)) {
        state.report(lost, clock::now());
    }
    drop(state);
    reset.restart()
}
