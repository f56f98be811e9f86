// SPDX-License-Identifier: GPL-2.0

//! The structs of `rdma/ib_user_mad.h` and `rdma/ib_user_mad_ext.h`, as plain bytes.

use crate::sys;
use kernel::{
    ioctl::{_IO, _IOW, _IOWR},
    prelude::*,
    uaccess::UserSlice,
};
pub(crate) use mad_proto::umad::{RegisterExt, REGISTER_AGENT_EXT};
use rdma::address::{Address, Global};
pub(crate) use rdma::os::user::read_sized;
use zerocopy::byteorder::big_endian::{U16, U32};
use zerocopy_derive::{Immutable, KnownLayout};

const MAGIC: u32 = 0x1b;
pub(crate) const REGISTER_AGENT: u32 = _IOWR::<Register>(MAGIC, 1);
pub(crate) const UNREGISTER_AGENT: u32 = _IOW::<u32>(MAGIC, 2);
pub(crate) const ENABLE_PKEY: u32 = _IO(MAGIC, 3);
pub(crate) const REGISTER_AGENT2: u32 = _IOWR::<Register2>(MAGIC, 4);
pub(crate) const QUERY_FEATURES: u32 = _IO(MAGIC, 0xc0);
pub(crate) const SET_FLAGS: u32 = _IO(MAGIC, 0xc2);
pub(crate) const SEND_BATCH: u32 = _IO(MAGIC, 0xc3);
pub(crate) const RECV_BATCH: u32 = _IO(MAGIC, 0xc4);

/// The size of a [`RecordHeader`] without the fields from `pkey_index` on.
pub(crate) const SHORT_HEADER: usize = size_of::<sys::ib_user_mad_hdr_old>();
pub(crate) const LONG_HEADER: usize = size_of::<RecordHeader>();

/// `struct ib_user_mad_hdr`, which precedes the MAD in every read and write.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub(crate) struct RecordHeader {
    pub(crate) id: u32,
    pub(crate) status: u32,
    pub(crate) timeout_ms: u32,
    pub(crate) retries: u32,
    pub(crate) length: u32,
    pub(crate) qp: U32,
    qkey: U32,
    lid: U16,
    sl: u8,
    path_bits: u8,
    grh_present: u8,
    gid_index: u8,
    hop_limit: u8,
    traffic_class: u8,
    gid: [u8; 16],
    flow_label: U32,
    pub(crate) pkey_index: u16,
    pub(crate) reserved: [u8; 6],
}

impl RecordHeader {
    #[inline]
    pub(crate) fn address(&self) -> Address {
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

    #[inline]
    pub(crate) fn set_address(&mut self, address: &Address) {
        (self.lid, self.sl, self.path_bits) = (address.lid.into(), address.sl, address.path_bits);
        if let Some(global) = &address.global {
            (self.grh_present, self.gid, self.gid_index) = (1, global.gid, global.source_index);
            (self.hop_limit, self.traffic_class) = (global.hop_limit, global.traffic_class);
            self.flow_label.set(global.flow_label);
        }
    }

    /// Whether both headers name the same port.
    pub(crate) fn has_peer_of(&self, other: &Self) -> bool {
        match (self.grh_present != 0, other.grh_present != 0) {
            (false, false) => self.lid == other.lid,
            (true, true) => self.gid == other.gid,
            _ => false,
        }
    }
}

/// `struct ib_user_mad_reg_req`.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Register {
    id: u32,
    /// An array of the caller's `unsigned long`.
    pub(crate) method_mask: [u8; 16],
    pub(crate) qp: u8,
    pub(crate) class: u8,
    pub(crate) version: u8,
    pub(crate) oui: [u8; 3],
    pub(crate) rmpp_version: u8,
    padding: u8,
}

/// `struct ib_user_mad_reg_req2`.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Register2 {
    id: u32,
    pub(crate) qp: u32,
    pub(crate) class: u8,
    pub(crate) version: u8,
    padding: u16,
    pub(crate) flags: u32,
    pub(crate) method_mask: [u64; 2],
    pub(crate) oui: u32,
    pub(crate) rmpp_version: u8,
    reserved: [u8; 3],
}

/// `struct ib_user_mad_features` and `struct ib_user_mad_flags`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct Bits {
    size: u32,
    pub(crate) bits: u32,
}

/// `struct ib_user_mad_batch`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct Batch {
    size: u32,
    pub(crate) count: u32,
    pub(crate) vectors: u64,
}

/// `struct ib_user_mad_vec`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct Vector {
    address: u64,
    len: u32,
    reserved: u32,
}

impl Vector {
    #[inline]
    pub(crate) fn buffer(&self) -> Result<(UserPtr, usize)> {
        let buffer = (
            UserPtr::from_addr(self.address.try_into()?),
            self.len as usize,
        );
        (self.reserved == 0).then_some(buffer).ok_or(EINVAL)
    }
}

static_assert!(LONG_HEADER == size_of::<sys::ib_user_mad_hdr>());
static_assert!(size_of::<Register>() == 28);
static_assert!(size_of::<Register2>() == size_of::<sys::ib_user_mad_reg_req2>());
static_assert!(size_of::<RegisterExt>() == size_of::<sys::ib_user_mad_reg_ext>());
static_assert!(size_of::<Bits>() == size_of::<sys::ib_user_mad_features>());
static_assert!(size_of::<Batch>() == size_of::<sys::ib_user_mad_batch>());
static_assert!(size_of::<Vector>() == size_of::<sys::ib_user_mad_vec>());

/// Reads a struct of `N` bytes.
pub(crate) fn read<T: FromBytes, const N: usize>(from: UserPtr) -> Result<T> {
    let bytes: [u8; N] = UserSlice::new(from, N).reader().read()?;
    T::read_from_bytes(&bytes).map_err(|_| EINVAL)
}

/// Writes one field of a struct.
pub(crate) fn write_field(to: UserPtr, offset: usize, value: u32) -> Result {
    UserSlice::new(to.wrapping_byte_add(offset), size_of::<u32>())
        .writer()
        .write(&value)
}
