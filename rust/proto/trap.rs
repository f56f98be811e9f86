// SPDX-License-Identifier: GPL-2.0

//! Traps that the local device raises.
//!
//! A Tavor cannot send its own traps. It delivers them to its own QP with source LID 0, and repeats
//! each until it sees the TrapRepress. The MAD layer takes them to the SM.

use crate::{
    stats::Reason,
    wire::{class, method, Header, Qp},
};

/// Whether a packet from `slid` is the device's own trap, on a port where LID 0 means that.
#[inline]
pub fn is_local(header: &Header, slid: u32) -> bool {
    slid == 0 && header.method == method::TRAP
}

/// The QP by which a local trap goes to the SM at `sm_lid`, from a port that has `lid`.
pub fn route(header: &Header, lid: u32, sm_lid: u32) -> Result<Qp, Reason> {
    if header.class == class::SM_DIRECTED {
        Err(Reason::TrapDirected)
    } else if sm_lid == 0 || lid == 0 {
        // Sent from LID 0, the copy could come back looking like a new trap.
        Err(Reason::TrapNoSm)
    } else {
        Ok(Qp::of(header.class))
    }
}
