// SPDX-License-Identifier: GPL-2.0

//! A heap that can run out, and that measures what is done with it.

use mad_proto::store::{Heap, NoMemory};
use std::{
    cell::Cell,
    ops::{Deref, DerefMut},
};

thread_local! {
    /// The bytes that this thread has allocated and not freed.
    pub static HEAP_BYTES: Cell<usize> = const { Cell::new(0) };
    /// How often it has looked into an allocation: a measure of work that, unlike time, repeats.
    pub static HEAP_VISITS: Cell<u64> = const { Cell::new(0) };
}

/// The process's heap.
#[derive(Default)]
pub struct TestHeap {
    /// How many more allocations succeed. `None` is all.
    pub left: Cell<Option<u32>>,
}

impl TestHeap {
    fn allocate<T>(&self, value: T) -> Result<Measured<T>, NoMemory> {
        if let Some(left) = self.left.get() {
            self.left.set(Some(left.checked_sub(1).ok_or(NoMemory)?));
        }
        HEAP_BYTES.set(HEAP_BYTES.get() + size_of::<T>());
        Ok(Measured(Box::new(value)))
    }
}

impl Heap for TestHeap {
    type Box<T> = Measured<T>;

    fn value<T: Default>(&self) -> Result<Measured<T>, NoMemory> {
        self.allocate(T::default())
    }

    fn array<T: Default, const N: usize>(&self) -> Result<Measured<[T; N]>, NoMemory> {
        self.allocate(std::array::from_fn(|_| T::default()))
    }
}

/// An allocation.
pub struct Measured<T>(Box<T>);

impl<T> Deref for Measured<T> {
    type Target = T;

    fn deref(&self) -> &T {
        HEAP_VISITS.set(HEAP_VISITS.get() + 1);
        &self.0
    }
}

impl<T> DerefMut for Measured<T> {
    fn deref_mut(&mut self) -> &mut T {
        HEAP_VISITS.set(HEAP_VISITS.get() + 1);
        &mut self.0
    }
}

impl<T> Drop for Measured<T> {
    fn drop(&mut self) {
        HEAP_BYTES.set(HEAP_BYTES.get() - size_of::<T>());
    }
}
