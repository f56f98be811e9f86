// SPDX-License-Identifier: GPL-2.0

//! Reading structs that a process may give in part.

use core::mem::MaybeUninit;
use kernel::{
    prelude::*,
    uaccess::{UserSlice, UserSliceReader},
};

/// Reads as much of a `T` as there is, right into `place`, and zeroes the rest.
#[inline(always)]
pub fn read_padded<T: FromBytes>(
    mut from: UserSliceReader,
    place: &mut MaybeUninit<T>,
) -> Result<&mut T> {
    // SAFETY: These are the bytes of `place`, which need not be initialised.
    let bytes =
        unsafe { core::slice::from_raw_parts_mut(place.as_mut_ptr().cast(), size_of::<T>()) };
    let (start, rest) = bytes.split_at_mut(from.len().min(size_of::<T>()));
    from.read_raw(start)?;
    rest.fill(MaybeUninit::new(0));
    // SAFETY: Every byte has been written, and any bytes are a valid `T`.
    Ok(unsafe { place.assume_init_mut() })
}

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
