// SPDX-License-Identifier: GPL-2.0

//! Hearing of devices as they come and go.

use crate::{
    device::Device,
    lease::{Lease, Owner},
    sys,
};
use core::{cell::UnsafeCell, ptr::NonNull};
use kernel::{
    error::{from_result, to_result},
    prelude::*,
    sync::atomic::{Acquire, AtomicFlag, Release},
    types::Opaque,
};

/// A module's state for one device. Dropping it must drop every lease on the device.
///
/// # Examples
///
/// ```
/// use rdma::client::{Client, Slot};
/// use rdma::{device::Device, os::lease::Lease, ulp::Requester};
///
/// struct Mine(Requester);
///
/// impl Client for Mine {
///     const NAME: &'static CStr = c"mine";
///     type Context = ();
///
///     fn slot() -> &'static Slot<Self> {
///         static SLOT: Slot<Mine> = Slot::new();
///         &SLOT
///     }
///
///     fn add((): &(), device: &Lease<Device>) -> Result<Self> {
///         let port = device.mad_ports().next().ok_or(EOPNOTSUPP)?;
///         Requester::new(&port, Self::NAME).map(Self)
///     }
/// }
/// ```
pub trait Client: Sized + Send + Sync + 'static {
    /// The client's name.
    const NAME: &'static CStr;
    /// A second name under which netlink may ask for a [`Self::char_device`].
    #[doc(hidden)]
    const ALIAS: Option<&'static CStr> = None;
    /// The ABI version of its character devices, if it has any.
    #[doc(hidden)]
    const ABI_VERSION: Option<u64> = None;

    /// What all devices share.
    type Context: Send + Sync;

    /// A `static` for the RDMA core to keep. Its callbacks have no other way to find the client.
    fn slot() -> &'static Slot<Self>;

    /// Takes up a device, or declines it with `EOPNOTSUPP`.
    fn add(context: &Self::Context, device: &Lease<Device>) -> Result<Self>;

    /// The character device of a port, for `rdma` netlink.
    #[doc(hidden)]
    fn char_device(&self, _port: u32, _by_alias: bool) -> Result<&kernel::device::Device> {
        Err(EOPNOTSUPP)
    }
}

/// The place of a [`Client`] while it is registered.
///
/// # Invariants
///
/// Only the holder of `taken` writes to the other fields, and only while nothing is registered.
///
/// # Examples
///
/// ```
/// use rdma::client::{Client, Slot};
///
/// const fn value_of_the_static<T: Client>() -> Slot<T> {
///     Slot::new()
/// }
/// ```
pub struct Slot<T: Client> {
    taken: AtomicFlag,
    client: Opaque<sys::ib_client>,
    alias: Opaque<sys::ib_client>,
    context: UnsafeCell<Option<T::Context>>,
}

// SAFETY: The invariant rules out races, and the context is `Send` and `Sync`.
unsafe impl<T: Client> Sync for Slot<T> {}

/// Dropped in this order, so that the client gives up its leases before the device waits for them.
struct Added<T> {
    client: T,
    _device: Owner<Device>,
}

impl<T: Client> Default for Slot<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Client> Slot<T> {
    /// An empty slot.
    pub const fn new() -> Self {
        Self {
            taken: AtomicFlag::new(false),
            client: pin_init::zeroed(),
            alias: pin_init::zeroed(),
            context: UnsafeCell::new(None),
        }
    }
}

/// A registered client. Dropping it removes every device from the client.
///
/// # Examples
///
/// ```
/// use rdma::client::{Client, Registration};
///
/// struct MyModule<T: Client>(Registration<T>);
///
/// impl<T: Client<Context = ()>> kernel::Module for MyModule<T> {
///     fn init(_: &'static ThisModule) -> Result<Self> {
///         Registration::new(()).map(Self)
///     }
/// }
/// ```
pub struct Registration<T: Client> {
    slot: &'static Slot<T>,
    has_client: bool,
    has_alias: bool,
}

impl<T: Client> Registration<T> {
    /// Registers the client, and adds the devices that exist.
    pub fn new(context: T::Context) -> Result<Self> {
        let slot = T::slot();
        if slot.taken.xchg(true, Acquire) {
            return Err(EBUSY);
        }
        let mut this = Self {
            slot,
            has_client: false,
            has_alias: false,
        };
        let (client, alias) = (slot.client.get(), slot.alias.get());
        // SAFETY: This holds `taken`, and each part is written before it is registered. The slot
        // is static, and `drop` unregisters what was registered.
        unsafe {
            *slot.context.get() = Some(context);
            (*client).name = T::NAME.as_char_ptr();
            (*client).add = Some(Self::add);
            (*client).remove = Some(Self::remove);
            if T::ABI_VERSION.is_some() {
                (*client).get_nl_info = Some(Self::describe::<false>);
            }
            to_result(sys::ib_register_client(client))?;
            this.has_client = true;
            if let Some(name) = T::ALIAS {
                (*alias).name = name.as_char_ptr();
                (*alias).get_nl_info = Some(Self::describe::<true>);
                to_result(sys::ib_register_client(alias))?;
                this.has_alias = true;
            }
        }
        Ok(this)
    }

    /// # Safety
    ///
    /// For the RDMA core alone, like the functions below.
    unsafe extern "C" fn add(raw: *mut sys::ib_device) -> c_int {
        from_result(|| {
            let slot = T::slot();
            // SAFETY: The context does not change while the client is registered.
            let context = unsafe { &*slot.context.get() }.as_ref().ok_or(ENODEV)?;
            // SAFETY: The owner is dropped before `remove` returns, or before this fails.
            let device = unsafe { Device::new(NonNull::new(raw).ok_or(ENODEV)?) };
            let device = Owner::of(device)?;
            let added = Added {
                client: T::add(context, &device)?,
                _device: device,
            };
            let added = KBox::into_raw(KBox::new(added, GFP_KERNEL)?);
            // SAFETY: The device is being added to this client.
            unsafe { sys::ib_set_client_data(raw, slot.client.get(), added.cast()) };
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// See [`Self::add`].
    unsafe extern "C" fn remove(_raw: *mut sys::ib_device, added: *mut c_void) {
        // SAFETY: The core removes only a device whose `add` succeeded, and so stored this box.
        drop(unsafe { KBox::from_raw(added.cast::<Added<T>>()) });
    }

    /// # Safety
    ///
    /// See [`Self::add`].
    unsafe extern "C" fn describe<const BY_ALIAS: bool>(
        raw: *mut sys::ib_device,
        _own_data: *mut c_void,
        answer: *mut sys::ib_client_nl_info,
    ) -> c_int {
        // SAFETY: The core holds the device's client lock, and `answer` is ours to fill. The alias
        // is added after the client and removed before it, so the client's data is there for both,
        // unless it declined the device.
        from_result(|| unsafe {
            let added = sys::rdma_helper_client_data(raw, T::slot().client.get());
            let added = added.cast::<Added<T>>().as_ref().ok_or(EOPNOTSUPP)?;
            let port = (*answer).port;
            if !(sys::rdma_helper_start_port(raw)..=sys::rdma_helper_end_port(raw)).contains(&port)
            {
                return Err(EINVAL);
            }
            let device = added.client.char_device(port, BY_ALIAS)?;
            (*answer).cdev = core::ptr::from_ref(device).cast_mut().cast();
            (*answer).abi = T::ABI_VERSION.unwrap_or(0);
            Ok(0)
        })
    }
}

impl<T: Client> Drop for Registration<T> {
    fn drop(&mut self) {
        // SAFETY: The flags say what is registered. Unregistering waits for every callback, after
        // which this, as the holder of `taken`, may write the context.
        unsafe {
            if self.has_alias {
                sys::ib_unregister_client(self.slot.alias.get());
            }
            if self.has_client {
                sys::ib_unregister_client(self.slot.client.get());
            }
            *self.slot.context.get() = None;
        }
        self.slot.taken.store(false, Release);
    }
}
