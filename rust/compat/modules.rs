// SPDX-License-Identifier: GPL-2.0

//! What describes a loadable module.

use crate::{bindings, types::Opaque, ThisModule};

extern "C" {
    #[allow(improper_ctypes)]
    static __this_module: Opaque<bindings::module>;
}

/// The module that this copy of the crate is linked into.
pub const fn own_module() -> ThisModule {
    // SAFETY: `modpost` defines the symbol in each module, as that module.
    unsafe { ThisModule::from_ptr(__this_module.get()) }
}

/// A module's name and its `struct module`.
#[cfg(lacks_module_metadata)]
pub trait ModuleMetadata {
    /// The name.
    const NAME: &'static core::ffi::CStr;
    /// The module. An older `module!` leaves this out.
    const THIS_MODULE: ThisModule = own_module();
}

/// `module!`, for a kernel whose macro takes one `author`.
#[cfg(lacks_module_authors)]
#[doc(hidden)]
#[macro_export]
macro_rules! module_with_authors {
    (type: $type:ident, name: $name:tt, authors: [$author:tt $(,)?], $($rest:tt)*) => {
        $crate::macros::module! { type: $type, name: $name, author: $author, $($rest)* }
    };
    ($($all:tt)*) => {
        $crate::macros::module! { $($all)* }
    };
}
