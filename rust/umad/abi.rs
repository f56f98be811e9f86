// SPDX-License-Identifier: GPL-2.0

//! The structs of `rdma/ib_user_mad.h` and `rdma/ib_user_mad_ext.h`, as plain bytes.

use crate::sys;
use kernel::{
    ioctl::{_IO, _IOW, _IOWR},
    prelude::*,
    uaccess::UserSlice,
};
pub(crate) use mad_proto::umad::{
    Batch, Bits, RecordHeader, Register2, RegisterExt, Vector, QUERY_FEATURES, RECV_BATCH,
    REGISTER_AGENT_EXT, SEND_BATCH, SET_FLAGS,
};
pub(crate) use rdma::os::user::read_sized;

const MAGIC: u32 = 0x1b;
pub(crate) const REGISTER_AGENT: u32 = _IOWR::<Register>(MAGIC, 1);
pub(crate) const UNREGISTER_AGENT: u32 = _IOW::<u32>(MAGIC, 2);
pub(crate) const ENABLE_PKEY: u32 = _IO(MAGIC, 3);
pub(crate) const REGISTER_AGENT2: u32 = _IOWR::<Register2>(MAGIC, 4);

/// The size of a [`RecordHeader`] without the fields from `pkey_index` on.
pub(crate) const SHORT_HEADER: usize = size_of::<sys::ib_user_mad_hdr_old>();
pub(crate) const LONG_HEADER: usize = size_of::<RecordHeader>();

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

static_assert!(LONG_HEADER == size_of::<sys::ib_user_mad_hdr>());
static_assert!(size_of::<Register>() == 28);
static_assert!(size_of::<Register2>() == size_of::<sys::ib_user_mad_reg_req2>());
static_assert!(size_of::<RegisterExt>() == size_of::<sys::ib_user_mad_reg_ext>());
static_assert!(size_of::<Bits>() == size_of::<sys::ib_user_mad_features>());
static_assert!(size_of::<Batch>() == size_of::<sys::ib_user_mad_batch>());
static_assert!(size_of::<Vector>() == size_of::<sys::ib_user_mad_vec>());

/// The address and the length of the buffer that a vector names.
pub(crate) fn buffer(vector: &Vector) -> Result<(UserPtr, usize)> {
    let address = UserPtr::from_addr(vector.address.try_into()?);
    let buffer = (address, vector.len as usize);
    (vector.reserved == 0).then_some(buffer).ok_or(EINVAL)
}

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
