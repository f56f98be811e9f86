// SPDX-License-Identifier: GPL-2.0

//! What `ib_umad` and the crate `ib-mad` share of `rdma/ib_user_mad.h` and
//! `rdma/ib_user_mad_ext.h`, which explain it. `ib_umad` checks the sizes against those headers.

#![allow(missing_docs)]

use crate::address::{Address, Global};
use zerocopy::byteorder::big_endian::{U16, U32};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const QUERY_FEATURES: u32 = 0x1bc0;
pub const REGISTER_AGENT_EXT: u32 = 0x1bc1;
pub const SET_FLAGS: u32 = 0x1bc2;
pub const SEND_BATCH: u32 = 0x1bc3;
pub const RECV_BATCH: u32 = 0x1bc4;

/// `struct ib_user_mad_hdr`, which precedes the MAD in every read and write.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct RecordHeader {
    pub id: u32,
    pub status: u32,
    pub timeout_ms: u32,
    pub retries: u32,
    pub length: u32,
    pub qp: U32,
    pub qkey: U32,
    pub lid: U16,
    pub sl: u8,
    pub path_bits: u8,
    pub grh_present: u8,
    pub gid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub gid: [u8; 16],
    pub flow_label: U32,
    pub pkey_index: u16,
    pub reserved: [u8; 6],
}

impl RecordHeader {
    pub fn address(&self) -> Address {
        Address {
            lid: self.lid.get(),
            sl: self.sl,
            path_bits: self.path_bits,
            global: (self.grh_present != 0).then(|| Global {
                gid: self.gid,
                source_index: self.gid_index,
                hop_limit: self.hop_limit,
                traffic_class: self.traffic_class,
                flow_label: self.flow_label.get(),
            }),
        }
    }

    pub fn set_address(&mut self, address: &Address) {
        (self.lid, self.sl, self.path_bits) = (address.lid.into(), address.sl, address.path_bits);
        if let Some(global) = &address.global {
            (self.grh_present, self.gid, self.gid_index) = (1, global.gid, global.source_index);
            (self.hop_limit, self.traffic_class) = (global.hop_limit, global.traffic_class);
            self.flow_label.set(global.flow_label);
        }
    }

    /// Whether both headers name the same port.
    pub fn has_peer_of(&self, other: &Self) -> bool {
        match (self.grh_present != 0, other.grh_present != 0) {
            (false, false) => self.lid == other.lid,
            (true, true) => self.gid == other.gid,
            _ => false,
        }
    }
}

/// `struct ib_user_mad_reg_req2`.
#[derive(Default, FromBytes)]
#[repr(C)]
pub struct Register2 {
    pub id: u32,
    pub qp: u32,
    pub class: u8,
    pub version: u8,
    pub padding: u16,
    pub flags: u32,
    pub method_mask: [u64; 2],
    pub oui: u32,
    pub rmpp_version: u8,
    pub reserved: [u8; 3],
}

/// `struct ib_user_mad_features` and `struct ib_user_mad_flags`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Bits {
    pub size: u32,
    pub bits: u32,
}

/// `struct ib_user_mad_batch`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Batch {
    pub size: u32,
    pub count: u32,
    pub vectors: u64,
}

/// `struct ib_user_mad_vec`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Vector {
    pub address: u64,
    pub len: u32,
    pub reserved: u32,
}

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
