// SPDX-License-Identifier: GPL-2.0

//! The ioctls of `rdma/ib_user_mad.h` and `rdma/ib_user_mad_ext.h`.

#![allow(unsafe_code)]

pub use mad_proto::umad::RecordHeader;

use mad_proto::umad::{
    Batch, Bits, Register2, RegisterExt, Vector, QUERY_FEATURES, RECV_BATCH, REGISTER_AGENT_EXT,
    SEND_BATCH, SET_FLAGS,
};
use std::{fs::File, io, os::fd::AsRawFd, ptr};
use zerocopy::FromBytes;

const REGISTER_AGENT2: u32 = libc::_IOWR::<Register2>(0x1b, 4) as u32;

pub const LISTEN: u32 = 1 << 16;
pub const OVERRIDE: u32 = 1 << 17;
pub const REDIRECT: u32 = 1 << 18;
pub const BACKOFF: u32 = 1 << 19;
const SEND_ERRORS: u32 = 1;
pub const MAX_BATCH: usize = 1024;

/// The size of a [`RecordHeader`].
pub const HEADER: usize = size_of::<RecordHeader>();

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
    let mut argument = bits(0);
    // SAFETY: The struct is the command's, states its own size, and holds no address.
    match unsafe { ioctl(file, QUERY_FEATURES, &mut argument) } {
        Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => Ok(0),
        result => result.map(|_| argument.bits),
    }
}

pub fn report_send_errors(file: &File) -> io::Result<()> {
    // SAFETY: The struct is the command's, states its own size, and holds no address.
    unsafe { ioctl(file, SET_FLAGS, &mut bits(SEND_ERRORS)) }.map(drop)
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
    let vector = |record: &[u8]| vector(record.as_ptr(), record.len());
    let vectors: Vec<_> = records.take(MAX_BATCH).map(vector).collect();
    // SAFETY: The kernel only reads the vectors and the records, which outlive the call.
    unsafe { ioctl(file, SEND_BATCH, &mut batch(&vectors)) }
}

/// Reads a record into each `slot` bytes of `buffer`, and gives how many came.
pub fn receive_batch(file: &File, buffer: &mut [u8], slot: usize) -> io::Result<usize> {
    let vector = |room: &mut [u8]| vector(room.as_mut_ptr(), room.len());
    let vectors: Vec<_> = buffer
        .chunks_mut(slot)
        .take(MAX_BATCH)
        .map(vector)
        .collect();
    // SAFETY: Each vector names a part of `buffer`, which is borrowed mutably during the call.
    unsafe { ioctl(file, RECV_BATCH, &mut batch(&vectors)) }
}

fn bits(bits: u32) -> Bits {
    let size = size_of::<Bits>() as u32;
    Bits { size, bits }
}

fn vector(start: *const u8, len: usize) -> Vector {
    Vector {
        address: start as u64,
        len: len as u32,
        reserved: 0,
    }
}

fn batch(vectors: &[Vector]) -> Batch {
    Batch {
        size: size_of::<Batch>() as u32,
        count: vectors.len() as u32,
        vectors: vectors.as_ptr() as u64,
    }
}
