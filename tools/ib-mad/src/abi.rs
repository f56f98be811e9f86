// SPDX-License-Identifier: GPL-2.0

//! The structs and ioctls of `rdma/ib_user_mad.h` and `rdma/ib_user_mad_ext.h`.

#![allow(unsafe_code)]

use mad_proto::umad::{RegisterExt, REGISTER_AGENT_EXT};
use std::{fs::File, io, os::fd::AsRawFd, ptr};
use zerocopy::{big_endian as be, native_endian as ne, FromBytes};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

const REGISTER_AGENT2: u32 = libc::_IOWR::<Register2>(0x1b, 4) as u32;
const QUERY_FEATURES: u32 = 0x1bc0;
const SET_FLAGS: u32 = 0x1bc2;
const SEND_BATCH: u32 = 0x1bc3;
const RECV_BATCH: u32 = 0x1bc4;

pub const LISTEN: u32 = 1 << 16;
pub const OVERRIDE: u32 = 1 << 17;
pub const REDIRECT: u32 = 1 << 18;
pub const BACKOFF: u32 = 1 << 19;
const SEND_ERRORS: u32 = 1;
pub const MAX_BATCH: usize = 1024;

/// The size of a [`RecordHeader`].
pub const HEADER: usize = size_of::<RecordHeader>();

/// `struct ib_user_mad_hdr`, which precedes the MAD in every read and write.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned)]
#[repr(C)]
pub struct RecordHeader {
    pub id: ne::U32,
    pub status: ne::I32,
    pub timeout_ms: ne::U32,
    pub retries: ne::U32,
    pub length: ne::U32,
    pub qp: be::U32,
    pub qkey: be::U32,
    pub lid: be::U16,
    pub sl: u8,
    pub path_bits: u8,
    pub grh_present: u8,
    pub gid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub gid: [u8; 16],
    pub flow_label: be::U32,
    pub pkey_index: ne::U16,
    pub reserved: [u8; 6],
}

/// `struct ib_user_mad_reg_req2`.
#[derive(Default, FromBytes)]
#[repr(C)]
struct Register2 {
    id: u32,
    qp: u32,
    class: u8,
    version: u8,
    padding: u16,
    flags: u32,
    method_mask: [u64; 2],
    oui: u32,
    rmpp_version: u8,
    reserved: [u8; 3],
}

/// `struct ib_user_mad_batch`, and `struct ib_user_mad_vec`.
#[derive(FromBytes)]
#[repr(C)]
struct Batch(u32, u32, u64);
#[repr(C)]
struct Vector(u64, u32, u32);

/// # Safety
///
/// `argument` must be the struct of `command`, and each address in it valid for that command.
unsafe fn ioctl<T: FromBytes>(file: &File, command: u32, argument: &mut T) -> io::Result<usize> {
    // SAFETY: The kernel keeps within the command's struct, and any bytes are a valid `T`.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), command as _, ptr::from_mut(argument)) };
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// The `IB_MAD_FEATURE_*` bits. Linux's own `ib_umad` has none.
pub fn features(file: &File) -> io::Result<u32> {
    let mut argument = [8, 0];
    // SAFETY: These are the size and the one field of `struct ib_user_mad_features`.
    match unsafe { ioctl::<[u32; 2]>(file, QUERY_FEATURES, &mut argument) } {
        Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => Ok(0),
        result => result.map(|_| argument[1]),
    }
}

pub fn report_send_errors(file: &File) -> io::Result<()> {
    // SAFETY: These are the size and the one field of `struct ib_user_mad_flags`.
    unsafe { ioctl::<[u32; 2]>(file, SET_FLAGS, &mut [8, SEND_ERRORS]) }.map(drop)
}

/// Registers an agent and gives its id.
pub fn register_extended(file: &File, mut request: RegisterExt) -> io::Result<u32> {
    request.size = size_of::<RegisterExt>() as u32;
    // SAFETY: The struct is the command's, states its own size, and holds no address.
    unsafe { ioctl(file, REGISTER_AGENT_EXT, &mut request) }.map(|_| request.id)
}

/// The same without flags or filter, by the ioctl that Linux's own `ib_umad` has.
pub fn register_plain(file: &File, request: RegisterExt) -> io::Result<u32> {
    let mut plain = Register2 {
        qp: request.qp,
        class: request.class,
        version: request.version,
        method_mask: request.method_mask,
        oui: request.oui,
        rmpp_version: request.rmpp_version,
        ..Register2::default()
    };
    // SAFETY: The struct is the command's, and holds no address.
    unsafe { ioctl(file, REGISTER_AGENT2, &mut plain) }.map(|_| plain.id)
}

/// Writes records until one fails, and gives how many went.
pub fn send_batch<'a>(file: &File, records: impl Iterator<Item = &'a [u8]>) -> io::Result<usize> {
    let vector = |record: &[u8]| Vector(record.as_ptr() as u64, record.len() as u32, 0);
    let vectors: Vec<_> = records.take(MAX_BATCH).map(vector).collect();
    // SAFETY: The kernel only reads the vectors and the records, which outlive the call.
    unsafe { ioctl(file, SEND_BATCH, &mut batch(&vectors)) }
}

/// Reads a record into each `slot` bytes of `buffer`, and gives how many came.
pub fn receive_batch(file: &File, buffer: &mut [u8], slot: usize) -> io::Result<usize> {
    let vector = |room: &mut [u8]| Vector(room.as_mut_ptr() as u64, room.len() as u32, 0);
    let vectors: Vec<_> = buffer
        .chunks_mut(slot)
        .take(MAX_BATCH)
        .map(vector)
        .collect();
    // SAFETY: Each vector names a part of `buffer`, which is borrowed mutably during the call.
    unsafe { ioctl(file, RECV_BATCH, &mut batch(&vectors)) }
}

fn batch(vectors: &[Vector]) -> Batch {
    let size = size_of::<Batch>() as u32;
    Batch(size, vectors.len() as u32, vectors.as_ptr() as u64)
}

const _: () = assert!(HEADER == 64 && size_of::<Register2>() == 40);
