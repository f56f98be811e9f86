// SPDX-License-Identifier: GPL-2.0

//! The rules of the pickiest real drivers. The C MAD layer keeps them all, and it is the only user
//! of the special QPs that those drivers have ever had.

use crate::abi::{shape, Reg};
use crate::device::Hca;
use crate::network::State;
use crate::queues::QpId;
use kernel::prelude::*;

/// What the device reads of a send, by address, until the send completes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Uses {
    pub(crate) buffer: usize,
    pub(crate) ah: usize,
}

impl State {
    /// Counts and logs a broken rule, and gives the error with which to refuse the call.
    pub(crate) fn require(&mut self, port: u32, is_kept: bool, rule: &str) -> Result {
        if is_kept {
            return Ok(());
        }
        if self.port(port)?.count(Reg::Violations) == 1 {
            pr_err!("the MAD layer broke a rule: {}\n", rule);
        }
        Err(EINVAL)
    }

    /// Whether a send of the QP that has yet to complete is such a one.
    pub(crate) fn holds_send(&mut self, id: QpId, is_it: impl Fn(&Uses) -> bool) -> bool {
        (self.qp(id)).is_ok_and(|qp| qp.held.iter().any(|(_, uses)| is_it(uses)))
    }
}

impl Hca {
    /// mthca and mlx4 can reset a QP. irdma never leaves the reset state, and mlx5 resets only the
    /// receiving half of QP1.
    pub(crate) fn can_reset(&self) -> bool {
        self.has(shape::MLX4)
    }

    /// rxe, for one, looks a send's address handle up when the packet leaves.
    pub(crate) fn check_ah_is_unused(&self, port: u32, ah: usize) {
        if !self.has(shape::MLX4 | shape::MLX5) {
            let (mut state, port) = (self.network().state.lock(), self.port_index(port));
            let is_used = (0..2).any(|qpn| state.holds_send(QpId { port, qpn }, |it| it.ah == ah));
            // The handle goes in any case.
            let _ = state.require(port, !is_used, "an address handle outlives its sends");
        }
    }
}
