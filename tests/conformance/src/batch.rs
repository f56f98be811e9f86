// SPDX-License-Identifier: GPL-2.0

//! The batch ioctls of `rdma/ib_user_mad_ext.h`.

use crate::umad::Umad;
use std::{io, marker::PhantomData, os::fd::AsRawFd};

pub const SEND: u32 = 0x1bc3;
pub const RECEIVE: u32 = 0x1bc4;
/// The most buffers that one call takes.
pub const MAX: usize = 1024;

/// `struct ib_user_mad_vec`: a buffer that is lent to the kernel.
#[repr(C)]
pub struct Vector<'a> {
    address: u64,
    len: u32,
    pub reserved: u32,
    buffer: PhantomData<&'a mut [u8]>,
}

impl<'a> Vector<'a> {
    pub fn new(buffer: &'a mut [u8]) -> Self {
        Self {
            address: buffer.as_mut_ptr() as u64,
            len: buffer.len() as u32,
            reserved: 0,
            buffer: PhantomData,
        }
    }

    /// A buffer at an address where nothing is mapped.
    pub fn unmapped(len: u32) -> Self {
        Self {
            address: 8,
            len,
            reserved: 0,
            buffer: PhantomData,
        }
    }

    /// The buffer's bytes. Panics for an unmapped one.
    #[inline]
    pub fn bytes(&mut self) -> &mut [u8] {
        assert_ne!(self.address, 8);
        // SAFETY: The address is that of the slice which `new` borrowed for as long as `self` lives.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.len as usize) }
    }
}

impl Umad {
    /// One [`SEND`] or [`RECEIVE`], which returns how many records it moved.
    pub fn batch(&self, command: u32, vectors: &mut [Vector<'_>]) -> io::Result<usize> {
        self.batch_sized(command, vectors, 16, 0)
    }

    /// The same, with a struct that claims `size` bytes, and has `tail` after its known fields.
    pub fn batch_sized(
        &self,
        command: u32,
        vectors: &mut [Vector<'_>],
        size: u32,
        tail: u64,
    ) -> io::Result<usize> {
        assert!(size <= 24 && matches!(command, SEND | RECEIVE));
        let count = vectors.len() as u64;
        let words = [
            u64::from(size) | (count << 32),
            vectors.as_ptr() as u64,
            tail,
        ];
        // SAFETY: `words` holds `size` bytes, and each vector is borrowed memory or unmapped.
        let result = unsafe { libc::ioctl(self.0.as_raw_fd(), command.into(), &words) };
        usize::try_from(result).map_err(|_| io::Error::last_os_error())
    }
}
