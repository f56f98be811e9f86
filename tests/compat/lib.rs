// SPDX-License-Identifier: GPL-2.0

//! Checks the items of `rust/compat`. An ioctl on `/dev/ib_mad_compat` names one check.

mod checks;

use kernel::{
    device::Device,
    fs::File,
    miscdevice::{MiscDevice, MiscDeviceOptions, MiscDeviceRegistration},
    prelude::*,
    sync::aref::ARef,
    uaccess::UserSlice,
};

module! {
    type: Module,
    name: "ib_mad_compat",
    authors: ["The ib-mad-rs contributors"],
    description: "Tests of the stand-ins for older kernels",
    license: "GPL",
}

struct Module {
    _device: Pin<KBox<MiscDeviceRegistration<Tester>>>,
}

impl kernel::Module for Module {
    fn init(_: &'static ThisModule) -> Result<Self> {
        // SAFETY: This runs once.
        unsafe { checks::COUNT.init() };
        let name = c"ib_mad_compat";
        let device = MiscDeviceRegistration::register(MiscDeviceOptions { name });
        KBox::pin_init(device, GFP_KERNEL).map(|_device| Self { _device })
    }
}

struct Tester(ARef<Device>);

#[vtable]
impl MiscDevice for Tester {
    type Ptr = Pin<KBox<Self>>;

    fn open(_: &File, misc: &MiscDeviceRegistration<Self>) -> Result<Self::Ptr> {
        Ok(KBox::pin(Self(misc.device().into()), GFP_KERNEL)?)
    }

    /// The argument is a name in 32 bytes, and bytes 8 to 15 take the check's answer. The result is
    /// the line of a failure, or 0.
    fn ioctl(this: Pin<&Self>, file: &File, _: u32, argument: usize) -> Result<isize> {
        let (address, mut name) = (UserPtr::from_addr(argument), [0; 32]);
        UserSlice::new(address, name.len())
            .reader()
            .read_slice(&mut name)?;
        let name = CStr::from_bytes_until_nul(&name).map_err(|_| EINVAL)?;
        match checks::run(name.to_bytes(), file, &this.0, address) {
            Ok(answer) => {
                let mut writer = UserSlice::new(address.wrapping_byte_add(8), 8).writer();
                writer.write(&answer).map(|()| 0)
            }
            Err(checks::Failure::Line(line)) => Ok(line as isize),
            Err(checks::Failure::Error(error)) => Err(error),
        }
    }
}
