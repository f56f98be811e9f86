// SPDX-License-Identifier: GPL-2.0

//! The opcodes that both cards have, under `ib_mthca`'s names.

pub const QUERY_DEV_LIM: u32 = 0x03;
pub const QUERY_FW: u32 = 0x04;
pub const QUERY_ADAPTER: u32 = 0x06;
pub const INIT_HCA: u32 = 0x07;
pub const CLOSE_HCA: u32 = 0x08;
pub const INIT_IB: u32 = 0x09;
pub const CLOSE_IB: u32 = 0x0a;
pub const SET_IB: u32 = 0x0c;
pub const SW2HW_MPT: u32 = 0x0d;
pub const HW2SW_MPT: u32 = 0x0f;
pub const MAP_EQ: u32 = 0x12;
pub const SW2HW_EQ: u32 = 0x13;
pub const HW2SW_EQ: u32 = 0x14;
pub const SW2HW_CQ: u32 = 0x16;
pub const HW2SW_CQ: u32 = 0x17;
pub const RST2INIT: u32 = 0x19;
pub const INIT2RTR: u32 = 0x1a;
pub const RTR2RTS: u32 = 0x1b;
pub const RTS2RTS: u32 = 0x1c;
pub const SQERR2RTS: u32 = 0x1d;
pub const ANY2ERR: u32 = 0x1e;
pub const RTS2SQD: u32 = 0x1f;
pub const SQD2RTS: u32 = 0x20;
pub const ANY2RST: u32 = 0x21;
pub const QUERY_QP: u32 = 0x22;
pub const CONF_SPECIAL_QP: u32 = 0x23;
pub const MAD_IFC: u32 = 0x24;
pub const READ_MGM: u32 = 0x25;
pub const WRITE_MGM: u32 = 0x26;
pub const MGID_HASH: u32 = 0x27;
pub const INIT2INIT: u32 = 0x2d;
pub const SYNC_TPT: u32 = 0x2f;
pub const NOP: u32 = 0x31;
pub const SQD2SQD: u32 = 0x38;
