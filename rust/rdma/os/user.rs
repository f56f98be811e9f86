// SPDX-License-Identifier: GPL-2.0

//! Reading user memory: without page faults, and structs that a process may give in part.

use crate::sys;
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    uaccess::{UserSlice, UserSliceReader},
};

/// Reads bytes, but gives `EFAULT` where that would wait for a page.
pub fn read_resident(from: &mut UserSliceReader, to: &mut [u8]) -> Result {
    // SAFETY: The call only raises a count of the calling task, which is lowered again below.
    unsafe { sys::rdma_helper_pagefault_disable() };
    let result = from.read_slice(to);
    // SAFETY: This task has raised the count above.
    unsafe { sys::rdma_helper_pagefault_enable() };
    result
}

/// Brings every page of `from` into memory. They may leave it again at once.
pub fn fault_in(mut from: UserSliceReader) -> Result {
    while !from.is_empty() {
        from.read_slice(&mut [0])?;
        // The last byte can lie in a page of its own.
        from.skip(from.len().min(PAGE_SIZE).saturating_sub(1))?;
        super::task::yield_if_needed();
    }
    Ok(())
}

/// Reads a struct that starts with its size. An older one must hold at least `oldest` bytes, and a
/// newer one only zeros in what this version does not know.
pub fn read_sized<T: FromBytes + IntoBytes>(from: UserPtr, oldest: usize) -> Result<T> {
    let size = UserSlice::new(from, size_of::<u32>())
        .reader()
        .read::<u32>()? as usize;
    if size < oldest {
        return Err(EINVAL);
    } else if size > PAGE_SIZE {
        return Err(E2BIG);
    }
    let (mut value, mut reader) = (T::new_zeroed(), UserSlice::new(from, size).reader());
    let known = size.min(size_of::<T>());
    reader.read_slice(value.as_mut_bytes().get_mut(..known).ok_or(EINVAL)?)?;
    while !reader.is_empty() {
        if reader.read::<u8>()? != 0 {
            return Err(E2BIG);
        }
    }
    Ok(value)
}
