// SPDX-License-Identifier: GPL-2.0

//! The kernel's own `kernel` crate, plus the items of the newest series that it lacks.
//!
//! Our other crates see this one under the name `kernel`. Each module here re-exports the kernel's
//! module of the same name, and adds stand-ins under `cfg(lacks_NAME)`. The file `probes` decides
//! which those are, and `tests/compat` tests each of them.

// Which imports are needed, or bring anything, depends on the kernel.
#![allow(unused_imports)]

pub use kernel::*;
use rdma_bindings as sys;

pub mod alloc;
pub mod bindings;
#[cfg(lacks_bitmap)]
pub mod bitmap;
pub mod device;
#[cfg(lacks_file)]
pub mod fs;
#[cfg(lacks_miscdevice)]
pub mod miscdevice;
mod modules;
pub mod prelude;
#[cfg(lacks_core_cstr)]
pub mod str;
pub mod sync;
pub mod task;
pub mod time;
pub mod types;
#[cfg(lacks_user_ptr)]
pub mod uaccess;

pub use modules::own_module;
#[cfg(lacks_module_metadata)]
pub use modules::ModuleMetadata;

/// Formatting.
#[cfg(lacks_fmt)]
pub mod fmt {
    pub use core::fmt::{Arguments, Debug, Display, Error, Formatter, Result, Write};
}

/// Traits for types that are plain bytes.
#[cfg(lacks_transmute)]
pub mod transmute {
    pub use kernel::types::{AsBytes, FromBytes};
}

/// Gives the pointer to a struct from one to its field. Both must be in one allocation.
#[cfg(lacks_container_of)]
#[macro_export]
macro_rules! container_of {
    ($field:expr, $type:ty, $($path:tt)*) => {{
        let field = $field;
        let container = field.byte_sub(::core::mem::offset_of!($type, $($path)*)).cast::<$type>();
        // This compiles only if the pointer has the field's type.
        let _ = ::core::ptr::eq(field, &raw const (*container).$($path)*);
        container
    }};
}
