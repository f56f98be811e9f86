// SPDX-License-Identifier: GPL-2.0

//! Reading structs that a process may give in part.

use core::mem::MaybeUninit;
use kernel::{bindings, prelude::*, uaccess::UserSlice};

/// Reads as much of a `T` as the `len` bytes at `from` hold, right into `place`, and zeroes the rest.
#[inline(always)]
pub fn read_padded<T: FromBytes>(
    from: UserPtr,
    len: usize,
    place: &mut MaybeUninit<T>,
) -> Result<&mut T> {
    let (to, len) = (place.as_mut_ptr(), len.min(size_of::<T>()));
    // SAFETY: `len` bytes fit `place`, which is all that `copy_from_user` would check at run time
    // beyond this call. Every byte is written, and any bytes are a valid `T`.
    unsafe {
        if bindings::_copy_from_user(to.cast(), from.as_const_ptr(), len) != 0 {
            return Err(EFAULT);
        }
        if len < size_of::<T>() {
            (to.cast::<u8>().add(len)).write_bytes(0, size_of::<T>().wrapping_sub(len));
        }
        Ok(place.assume_init_mut())
    }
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
