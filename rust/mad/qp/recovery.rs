// SPDX-License-Identifier: GPL-2.0

//! Keeps the driver's QP in service: after a failed send, a fatal error, or a closed port.
//!
//! The loop notices what is wrong. Mending it takes firmware commands, so for that the loop lends
//! the device to a work item, and goes on with timers and completions meanwhile.

use super::MadQp;
use crate::{observe::log, LANES};
use kernel::{
    fmt::Arguments,
    new_mutex,
    prelude::*,
    sync::{
        atomic::{AtomicFlag, Relaxed},
        Arc, Mutex, MutexGuard,
    },
};
use mad_proto::{
    journal::Fact,
    recovery::{Outage, Progress},
    stats::Event,
    Millis,
};
use rdma::{
    os::{
        clock,
        work::{Chore, Work},
    },
    verbs::{Alert, Failure, QueuePair, ReceiveQueue, Remedy, Trouble},
};

#[pin_data]
struct Mender {
    #[pin]
    device: Mutex<Recovery>,
    /// The work item has the device, or is about to take it.
    is_lent: AtomicFlag,
}

impl Chore for Mender {
    fn run(&self) -> Option<Millis> {
        let mut device = self.device.lock();
        device.mend();
        self.is_lent.store(false, Relaxed);
        device.qp.waker.wake();
        None
    }
}

/// The driver's QP, as the port and the loop share it.
#[derive(Clone)]
pub(crate) struct Upkeep(Arc<Work<Mender>>);

impl Upkeep {
    /// Creates the driver's QP for the first time.
    pub(crate) fn new(qp: &Arc<MadQp>) -> Result<Self> {
        let mut device = Recovery {
            qp: qp.clone(),
            receives: None,
            outage: Outage::default(),
            due: None,
            halted_by: None,
        };
        if let Err(failure) = device.open() {
            log::failure(&qp.pair, failure);
            return Err(failure.1);
        }
        let mender = pin_init!(Mender {
            device <- new_mutex!(device),
            is_lent: AtomicFlag::new(false),
        });
        Arc::try_pin_init(Work::on(Some(&LANES), mender), GFP_KERNEL).map(Self)
    }

    /// Destroys the driver's QP, if it has one. May sleep.
    pub(crate) fn close(&self) {
        let mut device = self.0.device.lock();
        device.close();
        (device.due, device.outage) = (None, Outage::default());
        device.qp.waker.wake();
    }

    /// Undoes [`Self::close`]. If that fails, it is tried again like a repair. May sleep.
    pub(crate) fn reopen(&self) {
        let mut device = self.0.device.lock();
        if let Err(failure) = device.open() {
            log::failure(&device.qp.pair, failure);
            device.outage.begin();
            device.outage.attempted(clock::now());
            device.due = Some(Remedy::Recreate);
        }
        device.qp.waker.wake();
    }

    /// The device, for one turn of the loop, unless it is being mended.
    pub(super) fn device(&self) -> Option<MutexGuard<'_, Recovery>> {
        (!self.0.is_lent.load(Relaxed)).then(|| self.0.device.lock())
    }

    /// Ends the loop's turn with the device.
    pub(super) fn mend_if_due(&self, device: MutexGuard<'_, Recovery>) {
        if device.halted_by.is_some() || device.is_repair_due() {
            self.0.is_lent.store(true, Relaxed);
            self.0.schedule(0);
        }
    }
}

/// The life of the driver's QP.
pub(super) struct Recovery {
    qp: Arc<MadQp>,
    /// `None` while the driver has no QP.
    pub(super) receives: Option<ReceiveQueue>,
    outage: Outage,
    /// The repair that waits for its time.
    due: Option<Remedy>,
    /// The status of a failed send, until the send queue has been told to go on.
    halted_by: Option<u32>,
}

/// What the loop calls. None of it waits for the device.
impl Recovery {
    /// When the QP is to be repaired, if it has failed.
    pub(super) fn next_repair(&self) -> Option<Millis> {
        self.due.map(|_| self.outage.next_repair())
    }

    fn is_repair_due(&self) -> bool {
        self.next_repair().is_some_and(|at| at <= clock::now())
    }

    /// Notes that a packet has gone in or out. That ends an outage, unless the packet is from before
    /// the failure, or nothing repairs this driver's QPs.
    pub(super) fn note_traffic(&mut self) {
        if self.due.is_none() && self.qp.pair.remedy().is_some() {
            self.outage.end();
        }
    }

    /// Notes that the QP has failed. Only the first failure of an outage is logged.
    #[cold]
    pub(super) fn fail(&mut self, cause: Arguments<'_>) {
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
    pub(super) fn check_alert(&mut self) {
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

    /// Asks for a wake-up at the next completion, and tells whether to go on at once.
    pub(super) fn arm(&mut self) -> bool {
        let missed = self.receives.as_ref().map(ReceiveQueue::arm);
        missed.unwrap_or(Ok(false)).unwrap_or_else(|error| {
            let was_down = self.due.is_some();
            self.fail(fmt!(
                "Failed to request completion notification: {:?}",
                error
            ));
            self.due.is_some() && !was_down
        })
    }

    /// Notes that a send has failed or been flushed. The caller has paused the engine.
    #[cold]
    pub(super) fn halt(&mut self, trouble: Option<Trouble>) {
        match trouble {
            Some(Trouble::Halted(status)) if self.due.is_none() => {
                self.halted_by = Some(status);
                return;
            }
            Some(Trouble::Flushing) => self.fail(fmt!("its sends are flushed")),
            _ => {}
        }
        self.send_again();
    }

    /// Lets the engine go on, with what was flushed first, unless the QP has failed.
    fn send_again(&self) {
        let mut state = self.qp.state.lock();
        if !state.is_down {
            while let Some(done) = state.queue().and_then(|queue| queue.repost()) {
                state.report(done, clock::now());
            }
            state.engine.set_paused(false);
        }
    }

    fn set_down(&self, is_down: bool) {
        let mut state = self.qp.state.lock();
        (state.is_down, state.progress) = (is_down, Progress::Idle);
        state.engine.set_paused(is_down);
    }
}

/// What waits for the device.
impl Recovery {
    fn mend(&mut self) {
        let halted_by = self.halted_by.take().filter(|_| self.due.is_none());
        if let (Some(status), Some(receives)) = (halted_by, &self.receives) {
            if let Err(error) = receives.resume() {
                self.fail(fmt!(
                    "a send failed with status {}, and ib_modify_qp to RTS: {:?}",
                    status,
                    error
                ));
            }
            self.send_again();
        }
        if let Some(remedy) = self.due.filter(|_| self.is_repair_due()) {
            self.repair(remedy);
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
                let values = [self.qp.kind() as u32, 0];
                (self.qp).record(
                    Event::Reset,
                    &Fact {
                        values,
                        ..Fact::new("reset", "")
                    },
                );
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
