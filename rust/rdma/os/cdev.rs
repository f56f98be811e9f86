// SPDX-License-Identifier: GPL-2.0

//! Character devices that belong to a port, and appear under `/dev/infiniband`.

use super::fops::{Operations, Vtable};
use crate::{device::Port, sys};
use core::ptr::{null, null_mut, NonNull};
use kernel::{
    bindings, container_of,
    error::to_result,
    prelude::*,
    sync::Arc,
    types::{Opaque, ScopeGuard},
};

/// A range of device numbers.
pub struct Region {
    first: bindings::dev_t,
    count: u32,
}

impl Region {
    /// Reserves minors from 0 under `major`, or under any free major.
    pub fn new(name: &'static CStr, major: Option<u32>, count: u32) -> Result<Self> {
        let mut first = major.unwrap_or(0) << bindings::MINORBITS;
        // SAFETY: `name` is a C string, and `first` is valid to write.
        to_result(unsafe {
            match major {
                Some(_) => bindings::register_chrdev_region(first, count, name.as_char_ptr()),
                None => bindings::alloc_chrdev_region(&raw mut first, 0, count, name.as_char_ptr()),
            }
        })?;
        Ok(Self { first, count })
    }

    /// The device number of `minor`.
    pub fn number(&self, minor: u32) -> Result<bindings::dev_t> {
        (self.first.checked_add(minor))
            .filter(|_| minor < self.count)
            .ok_or(ENOSPC)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: `new` reserved this range.
        unsafe { bindings::unregister_chrdev_region(self.first, self.count) }
    }
}

/// Everything that a registered class points to.
struct Tables {
    class: bindings::class,
    abi_version: u32,
    version: bindings::class_attribute,
    device: [bindings::device_attribute; 2],
    lists: [[*mut bindings::attribute; 3]; 2],
    groups: [bindings::attribute_group; 2],
    group_lists: [[*const bindings::attribute_group; 2]; 2],
}

/// A sysfs class with an `abi_version`, whose devices each show their `ibdev` and `port`.
///
/// # Invariants
///
/// The class in the tables is registered.
pub struct Class(KBox<Opaque<Tables>>);

// SAFETY: The tables do not change once registered, and the driver core works from any thread.
unsafe impl Send for Class {}
// SAFETY: As above.
unsafe impl Sync for Class {}

impl Class {
    /// Registers the class.
    pub fn new(name: &'static CStr, abi_version: u32) -> Result<Self> {
        let tables = KBox::new(Opaque::<Tables>::zeroed(), GFP_KERNEL)?;
        // SAFETY: Zero is valid for every field, and nothing else has the box yet.
        let t = unsafe { &mut *tables.get() };
        let [ibdev, port] = &mut t.device;
        t.abi_version = abi_version;
        t.version.show = Some(Self::show_version);
        // SAFETY: The attributes are valid, and not yet registered.
        unsafe {
            sys::rdma_helper_set_show(ibdev, Some(PortDevice::show::<true>));
            sys::rdma_helper_set_show(port, Some(PortDevice::show::<false>));
        }
        let name_it = |attribute: &mut bindings::attribute, name: &'static CStr| {
            (attribute.name, attribute.mode) = (name.as_char_ptr(), 0o444);
            // SAFETY: The attribute is valid, and not yet registered.
            unsafe { sys::rdma_helper_sysfs_attr_init(attribute) };
            core::ptr::from_mut(attribute)
        };
        let version = name_it(&mut t.version.attr, c"abi_version");
        let (ibdev, port) = (
            name_it(&mut ibdev.attr, c"ibdev"),
            name_it(&mut port.attr, c"port"),
        );
        t.lists = [[version, null_mut(), null_mut()], [ibdev, port, null_mut()]];
        for ((group, list), groups) in
            (t.groups.iter_mut().zip(&mut t.lists)).zip(&mut t.group_lists)
        {
            // SAFETY: The group is valid, and not yet registered.
            unsafe { sys::rdma_helper_set_attrs(group, list.as_mut_ptr()) };
            *groups = [group, null()];
        }
        let [of_class, of_devices] = &mut t.group_lists;
        t.class.name = name.as_char_ptr();
        t.class.class_groups = of_class.as_mut_ptr();
        t.class.dev_groups = of_devices.as_mut_ptr();
        t.class.devnode = Some(Self::path);
        // SAFETY: The tables are complete, and stay in place until `drop` unregisters the class.
        to_result(unsafe { bindings::class_register(&raw const t.class) })?;
        Ok(Self(tables))
    }

    fn as_raw(&self) -> *const bindings::class {
        // SAFETY: The box is alive.
        unsafe { &raw const (*self.0.get()).class }
    }

    /// # Safety
    ///
    /// `class` must be that of a `Class`, and `page` a sysfs buffer.
    unsafe extern "C" fn show_version(
        class: *const bindings::class,
        _attribute: *const bindings::class_attribute,
        page: *mut c_char,
    ) -> isize {
        // SAFETY: The tables outlive the attribute, and the format takes one `u32`.
        unsafe {
            let version = (*container_of!(class.cast_mut(), Tables, class)).abi_version;
            bindings::sysfs_emit(page, c"%u\n".as_char_ptr(), version) as isize
        }
    }

    /// # Safety
    ///
    /// `device` must be a named device.
    unsafe extern "C" fn path(device: *const bindings::device, _mode: *mut u16) -> *mut c_char {
        let format = c"infiniband/%s".as_char_ptr();
        // SAFETY: The format takes one C string, which the name is.
        unsafe { bindings::kasprintf(bindings::GFP_KERNEL, format, (*device).kobj.name) }
    }
}

impl Drop for Class {
    fn drop(&mut self) {
        // SAFETY: By the invariant it is registered. Each of its nodes held a reference to it.
        unsafe { bindings::class_unregister(self.as_raw()) }
    }
}

/// A device and the port that it stands for.
#[repr(C)]
struct PortDevice {
    device: Opaque<bindings::device>,
    /// Valid while the device is registered, because its [`Node`] holds the port.
    ib_device: *mut sys::ib_device,
    port: u32,
}

impl PortDevice {
    /// # Safety
    ///
    /// `device` must be that of a registered `PortDevice`, and `page` a sysfs buffer.
    unsafe extern "C" fn show<const NAME: bool>(
        device: *mut bindings::device,
        _attribute: *mut bindings::device_attribute,
        page: *mut c_char,
    ) -> isize {
        // SAFETY: The device is the first field, and each format takes the argument given.
        unsafe {
            let this = &*device.cast::<Self>();
            let name = sys::rdma_helper_device_name(this.ib_device);
            (match NAME {
                true => bindings::sysfs_emit(page, c"%s\n".as_char_ptr(), name),
                false => bindings::sysfs_emit(page, c"%u\n".as_char_ptr(), this.port),
            }) as isize
        }
    }
}

/// Freed with the device's last reference. The cdev holds one, and so each open file does.
#[repr(C)]
struct NodeBody<T: Operations> {
    port_device: PortDevice,
    cdev: Opaque<bindings::cdev>,
    shared: Arc<T::Node>,
    class: Arc<Class>,
}

/// A device node. Dropping it removes the node, while files that are open stay open.
///
/// # Invariants
///
/// The body is registered, and this holds one reference to its device.
pub struct Node<T: Operations> {
    body: NonNull<NodeBody<T>>,
    _port: Port,
}

// SAFETY: The driver core works from any thread, and the shared state is `Send` and `Sync`.
unsafe impl<T: Operations> Send for Node<T> {}
// SAFETY: As above.
unsafe impl<T: Operations> Sync for Node<T> {}

impl<T: Operations> Node<T> {
    const OPERATIONS: &'static bindings::file_operations = &bindings::file_operations {
        open: Some(Self::open),
        ..Vtable::<T>::WITHOUT_OPEN
    };

    /// Creates the node `name` with device `number`, beside the port's IB device.
    pub fn new(
        class: &Arc<Class>,
        port: &Port,
        name: &CStr,
        number: bindings::dev_t,
        shared: Arc<T::Node>,
    ) -> Result<Self> {
        let body = NodeBody::<T> {
            port_device: PortDevice {
                device: Opaque::zeroed(),
                ib_device: port.raw_device(),
                port: port.number(),
            },
            cdev: Opaque::zeroed(),
            shared,
            class: class.clone(),
        };
        let body = NonNull::from(KBox::leak(KBox::new(body, GFP_KERNEL)?));
        // SAFETY: The body is alive until the device's last reference goes, and nothing else knows
        // it before `cdev_device_add`. The port keeps the IB device, and so its parent, alive.
        unsafe {
            let (device, cdev) = (
                body.as_ref().port_device.device.get(),
                body.as_ref().cdev.get(),
            );
            bindings::device_initialize(device);
            (*device).release = Some(Self::free);
            let reference = ScopeGuard::new(move || bindings::put_device(device));
            (*device).class = body.as_ref().class.as_raw();
            (*device).parent = (*port.raw_device()).__bindgen_anon_1.dev.parent;
            (*device).devt = number;
            to_result(bindings::dev_set_name(
                device,
                c"%s".as_char_ptr(),
                name.as_char_ptr(),
            ))?;
            bindings::cdev_init(cdev, Self::OPERATIONS);
            (*cdev).owner = Self::OPERATIONS.owner;
            to_result(bindings::cdev_device_add(cdev, device))?;
            reference.dismiss();
        }
        Ok(Self {
            body,
            _port: port.clone(),
        })
    }

    /// The node's device.
    pub fn device(&self) -> &kernel::device::Device {
        // SAFETY: By the invariant, this holds a reference to the device.
        unsafe { kernel::device::Device::from_raw(self.body.as_ref().port_device.device.get()) }
    }

    /// # Safety
    ///
    /// For the VFS alone.
    unsafe extern "C" fn open(inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: Only a body's cdev has these operations, and the VFS holds a reference to it.
        unsafe {
            let cdev = sys::rdma_helper_inode_cdev(inode).cast::<Opaque<bindings::cdev>>();
            Vtable::<T>::open(
                &(*container_of!(cdev, NodeBody<T>, cdev)).shared,
                inode,
                file,
            )
        }
    }

    /// # Safety
    ///
    /// For the driver core alone.
    unsafe extern "C" fn free(device: *mut bindings::device) {
        // SAFETY: The device starts a body that `new` leaked, and its last reference has gone.
        drop(unsafe { KBox::from_raw(device.cast::<NodeBody<T>>()) });
    }
}

impl<T: Operations> Drop for Node<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant, the body is registered and this holds a reference.
        unsafe {
            let device = self.body.as_ref().port_device.device.get();
            bindings::cdev_device_del(self.body.as_ref().cdev.get(), device);
            bindings::put_device(device);
        }
    }
}
