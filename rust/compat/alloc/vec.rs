// SPDX-License-Identifier: GPL-2.0

//! The methods that shorten a vector, or fill it without allocating.

use core::fmt;
use kernel::{
    alloc::{AllocError, Allocator, Flags},
    prelude::*,
    types::ScopeGuard,
};

/// The vector was full. This holds the element.
pub struct PushError<T>(pub T);

impl<T> fmt::Debug for PushError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PushError")
    }
}

impl<T> From<PushError<T>> for Error {
    fn from(_: PushError<T>) -> Self {
        EINVAL
    }
}

/// The index was past the end.
#[derive(Debug)]
pub struct RemoveError;

impl From<RemoveError> for Error {
    fn from(_: RemoveError) -> Self {
        EINVAL
    }
}

/// Methods of `Vec`. Only `resize` can change the capacity.
pub trait VecMethods<T> {
    /// Appends an element if there is room for it.
    fn push_within_capacity(&mut self, value: T) -> Result<(), PushError<T>>;

    /// Takes the last element.
    fn pop(&mut self) -> Option<T>;

    /// Takes an element, and keeps the order of the others.
    fn remove(&mut self, index: usize) -> Result<T, RemoveError>;

    /// Drops the elements from `len` on.
    fn truncate(&mut self, len: usize);

    /// Drops all elements.
    fn clear(&mut self) {
        self.truncate(0);
    }

    /// Drops the elements that `keep` refuses, and keeps the order of the others.
    fn retain(&mut self, keep: impl FnMut(&mut T) -> bool);

    /// Takes all elements, in order. Those that are not asked for are dropped with the iterator.
    fn drain_all(&mut self) -> impl Iterator<Item = T>;

    /// Cuts the vector to `len`, or fills it up to that with copies of `value`.
    fn resize(&mut self, len: usize, value: T, flags: Flags) -> Result<(), AllocError>
    where
        T: Clone;
}

impl<T, A: Allocator> VecMethods<T> for Vec<T, A> {
    #[inline]
    fn push_within_capacity(&mut self, value: T) -> Result<(), PushError<T>> {
        let Some(place) = self.spare_capacity_mut().first_mut() else {
            return Err(PushError(value));
        };
        place.write(value);
        // SAFETY: The element after the last is within the capacity, and has just been written.
        unsafe { self.set_len(self.len() + 1) };
        Ok(())
    }

    #[inline]
    fn pop(&mut self) -> Option<T> {
        let last = self.len().checked_sub(1)?;
        // SAFETY: The last element is valid. It leaves the vector, so it is read only this once.
        unsafe {
            self.set_len(last);
            Some(self.as_ptr().add(last).read())
        }
    }

    fn remove(&mut self, index: usize) -> Result<T, RemoveError> {
        let tail = self.get_mut(index..).filter(|tail| !tail.is_empty());
        tail.ok_or(RemoveError)?.rotate_left(1);
        self.pop().ok_or(RemoveError)
    }

    #[inline]
    fn truncate(&mut self, len: usize) {
        if let Some(tail) = self.get_mut(len..).map(core::ptr::from_mut) {
            // SAFETY: The tail's elements are valid. They leave the vector, so they are dropped once.
            unsafe {
                self.set_len(len);
                tail.drop_in_place();
            }
        }
    }

    fn retain(&mut self, mut keep: impl FnMut(&mut T) -> bool) {
        let mut kept = 0;
        for index in 0..self.len() {
            if keep(&mut self[index]) {
                self.swap(kept, index);
                kept += 1;
            }
        }
        self.truncate(kept);
    }

    #[inline]
    fn drain_all(&mut self) -> impl Iterator<Item = T> {
        let unread = 0..self.len();
        // SAFETY: An empty vector is valid. The iterator owns the elements from here on.
        unsafe { self.set_len(0) };
        let take = |(vector, unread): &mut (&mut Self, core::ops::Range<usize>)| {
            // SAFETY: Each index comes once, and was an element's. The vector stays borrowed.
            (unread.next()).map(|index| unsafe { vector.as_ptr().add(index).read() })
        };
        let drop_rest = move |mut rest| while take(&mut rest).is_some() {};
        let mut rest = ScopeGuard::new_with_data((self, unread), drop_rest);
        core::iter::from_fn(move || take(&mut rest))
    }

    fn resize(&mut self, len: usize, value: T, flags: Flags) -> Result<(), AllocError>
    where
        T: Clone,
    {
        self.truncate(len);
        self.extend_with(len - self.len(), value, flags)
    }
}
