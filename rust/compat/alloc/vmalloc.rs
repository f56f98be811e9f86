// SPDX-License-Identifier: GPL-2.0

//! `vmalloc` for modules. The kernel's allocator calls `vrealloc`, which is not exported.

use crate::sys;
use core::{alloc::Layout, ptr::NonNull};
use kernel::{
    alloc::{AllocError, Allocator, Flags, Vec},
    bindings,
    page::PAGE_SIZE,
};

/// Allocates whole pages, which need not be physically contiguous.
pub struct Vmalloc;

/// A vector in such pages.
pub type VVec<T> = Vec<T, Vmalloc>;

// SAFETY: Memory stays valid until it is passed back, and is aligned to a page, which is the most
// that is accepted. The old contents are carried over, and a failure leaves them in place.
unsafe impl Allocator for Vmalloc {
    unsafe fn realloc(
        old: Option<NonNull<u8>>,
        layout: Layout,
        old_layout: Layout,
        flags: Flags,
    ) -> Result<NonNull<[u8]>, AllocError> {
        let size = layout.size();
        let new = match size {
            0 => layout.align() as *mut u8,
            _ if layout.align() > PAGE_SIZE => return Err(AllocError),
            // SAFETY: `Flags` wraps one gfp mask and has its size. `__vmalloc` takes any size.
            _ => unsafe {
                let gfp = core::mem::transmute::<Flags, bindings::gfp_t>(flags);
                sys::__vmalloc_noprof(size, gfp).cast()
            },
        };
        let new = NonNull::new(new).ok_or(AllocError)?;
        if let Some(old) = old.filter(|_| old_layout.size() != 0) {
            // SAFETY: The caller promises that `old` came from here with `old_layout`, and gives it up.
            unsafe {
                old.copy_to_nonoverlapping(new, size.min(old_layout.size()));
                sys::vfree(old.as_ptr().cast());
            }
        }
        Ok(NonNull::slice_from_raw_parts(new, size))
    }
}
