// SPDX-License-Identifier: GPL-2.0

//! The arguments of ioctls that can grow.

use kernel::{prelude::*, uaccess::UserSlice};

/// Reads a struct that starts with its size. An older one must hold at least `oldest` bytes, and a
/// newer one only zeros in what this version does not know.
pub fn read_sized<T: FromBytes + IntoBytes>(from: UserPtr, oldest: usize) -> Result<T> {
    let size = UserSlice::new(from, size_of::<u32>())
        .reader()
        .read::<u32>()? as usize;
    if size < oldest {
        return Err(EINVAL);
    } else if size > kernel::page::PAGE_SIZE {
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
