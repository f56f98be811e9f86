// SPDX-License-Identifier: GPL-2.0

//! The guest tells the plugin when to count by loading one of these into a register.

pub const START: u64 = u64::from_le_bytes(*b"MADstart");
pub const STOP: u64 = u64::from_le_bytes(*b"MADstop!");
