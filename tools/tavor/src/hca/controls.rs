// SPDX-License-Identifier: GPL-2.0

//! What a test does to an HCA: hold or fail sends, break a QP, and make completions and commands late.
//!
//! A control names a QP as the wire does, so QP 1 is every QP that sends or receives for QP1, on either port.

use super::queue::{Entry, Event};
use super::{qp::State, Engine};
use crate::fabric::Fabric;
use std::collections::{HashMap, HashSet};
use std::time::Duration;

#[derive(Default)]
pub struct Controls {
    /// QPs that start no send.
    pub held: HashSet<u32>,
    /// QPs whose next send fails.
    pub failing: HashSet<u32>,
    /// How long after a send each QP reports its completion.
    pub delays: HashMap<u32, Duration>,
    /// How long the firmware takes over the next MAD of each class.
    pub slow_classes: HashMap<u8, Duration>,
    /// How long the command that is running is to take.
    command_time: Option<Duration>,
}

impl Controls {
    pub(super) fn begin_mad_command(&mut self, class: u8) {
        self.command_time = self.slow_classes.remove(&class);
    }
}

impl Engine {
    /// Reports the end of a command, now or when a control says.
    pub(super) fn report_command(&mut self, entry: Entry) {
        match self.controls.command_time.take() {
            Some(time) => self.resources.late_events.push((self.now + time, entry)),
            None => self.report(entry),
        }
    }

    /// Puts the QPs that receive for `qp` in the error state, as a fault in the card would. Returns whether there is one.
    pub fn break_qp(&mut self, qp: u32) -> bool {
        let mut numbers: Vec<_> = match qp {
            0 | 1 => self.special_qps(qp).collect(),
            _ => vec![qp],
        };
        numbers.retain(|&number| self.qp_state(number) != State::Reset);
        for &number in &numbers {
            self.raise(Event::QpFailed(number));
            self.fail_qp(number);
        }
        !numbers.is_empty()
    }

    /// Does the work that no doorbell announces: what a control has let go, and receives posted to a failed QP.
    pub fn advance(&mut self, fabric: &mut Fabric) {
        let now = fabric.now();
        self.now = now;
        let late = std::mem::take(&mut self.resources.late_events);
        for (due, entry) in late {
            match due <= now {
                true => self.report(entry),
                false => self.resources.late_events.push((due, entry)),
            }
        }
        let waiting = self.resources.qps.iter().filter(|(_, qp)| {
            qp.state == State::Error || !qp.sends.is_empty() || !qp.unreported.is_empty()
        });
        for number in waiting.map(|(&number, _)| number).collect::<Vec<_>>() {
            self.run_sends(fabric, number);
            self.report_sends(number);
        }
    }
}
