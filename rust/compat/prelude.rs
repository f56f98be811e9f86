// SPDX-License-Identifier: GPL-2.0

//! The prelude. Methods that the kernel's types lack come into scope here, as traits.

pub use kernel::prelude::*;

#[cfg(lacks_box_into_pin)]
pub use crate::alloc::BoxIntoPin as _;
#[cfg(lacks_box_zeroed)]
pub use crate::alloc::BoxZeroed as _;
#[cfg(lacks_vmalloc)]
pub use crate::alloc::VVec;
#[cfg(lacks_vec_methods)]
pub use crate::alloc::VecMethods as _;
#[cfg(lacks_vec_zeroed)]
pub use crate::alloc::VecZeroed as _;
#[cfg(lacks_device_from_raw)]
pub use crate::device::DeviceFromRaw as _;
#[cfg(lacks_module_authors)]
pub use crate::module_with_authors as module;
#[cfg(lacks_core_cstr)]
pub use crate::str::{CStr, CStrExt as _};
#[cfg(lacks_arc_as_ptr)]
pub use crate::sync::ArcAsPtr as _;
#[cfg(lacks_task_raw)]
pub use crate::task::TaskRaw as _;
#[cfg(lacks_task_tgid)]
pub use crate::task::TaskTgid as _;
#[cfg(lacks_opaque)]
pub use crate::types::OpaqueMethods as _;
#[cfg(lacks_user_ptr)]
pub use crate::uaccess::UserPtr;
#[cfg(lacks_device_print)]
pub use crate::{dev_dbg, dev_err, dev_info, dev_notice, dev_warn};
#[cfg(lacks_prelude_basics)]
pub use kernel::{build_error, ffi::*, fmt};
#[cfg(lacks_zerocopy)]
pub use {
    zerocopy::{FromBytes, IntoBytes},
    zerocopy_derive::{FromBytes, IntoBytes},
};

#[cfg(lacks_errnos)]
macro_rules! errnos {
    ($($name:ident)*) => {$(
        #[doc = concat!("`", stringify!($name), "`.")]
        pub const $name: Error =
            // SAFETY: `Error` holds a negative errno and has its size, so it has its layout.
            unsafe { core::mem::transmute::<i32, Error>(-(kernel::bindings::$name as i32)) };
    )*};
}

#[cfg(lacks_errnos)]
errnos! {
    EADDRINUSE EADDRNOTAVAIL EALREADY EBADMSG ECANCELED ECOMM ECONNABORTED ECONNREFUSED ECONNRESET
    EDEADLK EDQUOT EHOSTUNREACH EINPROGRESS ELOOP EMSGSIZE ENAMETOOLONG ENETDOWN ENETRESET
    ENETUNREACH ENOBUFS ENODATA ENOKEY ENOLINK ENOMSG ENOSYS ENOTCONN EOPNOTSUPP EOVERFLOW EPROTO
    EPROTONOSUPPORT EREMOTEIO ESHUTDOWN ESTALE ETIME ETIMEDOUT
}
