// SPDX-License-Identifier: GPL-2.0

//! What `ib_umad` and `madctl` share of `rdma/ib_user_mad_ext.h`, which explains it.

#![allow(missing_docs)]

use zerocopy_derive::{FromBytes, IntoBytes};

pub const REGISTER_AGENT_EXT: u32 = 0x1bc1;

/// `struct ib_user_mad_reg_ext`, with its `struct ib_mad_filter`.
#[derive(Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct RegisterExt {
    pub size: u32,
    pub id: u32,
    pub qp: u32,
    pub flags: u32,
    pub method_mask: [u64; 2],
    pub oui: u32,
    pub class: u8,
    pub version: u8,
    pub rmpp_version: u8,
    pub reserved: u8,
    pub num_attrs: u32,
    pub num_traps: u32,
    pub attrs: [u16; 16],
    pub traps: [u16; 16],
    pub lids: [u16; 2],
    pub filter_reserved: u32,
    pub gids: [[u8; 16]; 2],
}
