// SPDX-License-Identifier: GPL-2.0

//! An InfiniBand adapter for tests and benchmarks, whose ports are cabled back to back.
//!
//! It has only what a MAD layer uses. A program makes devices, and plays tricks with them, through
//! `/dev/ib_loopback`: see [`abi`].

#[allow(dead_code, unreachable_pub)] // Shared with userspace.
mod abi;
mod device;
mod helpers;
mod network;
mod queues;
mod ring;
mod sma;
mod strict;
mod trap;
mod verbs;
mod wire;

use abi::{Access, Packet, QpInfo, Reg, Shape, WITH_GRH};
use core::sync::atomic::Ordering::Relaxed;
use device::{Device, MAX_QUEUE};
use kernel::fs::File;
use kernel::miscdevice::{MiscDevice, MiscDeviceOptions, MiscDeviceRegistration};
use kernel::prelude::*;
use kernel::sync::{aref::ARef, new_mutex, Arc, CondVarTimeoutResult, Mutex};
use kernel::uaccess::UserSlice;
use network::{Network, Port};
use queues::QpId;
use ring::Ring;
use wire::Frame;

module! {
    type: Loopback,
    name: "ib_loopback",
    description: "InfiniBand loopback adapter for tests",
    license: "GPL",
}

struct Loopback {
    _control: Pin<KBox<MiscDeviceRegistration<Control>>>,
}

impl kernel::Module for Loopback {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let name = c"ib_loopback";
        let control = MiscDeviceRegistration::register(MiscDeviceOptions { name });
        KBox::pin_init(control, GFP_KERNEL).map(|_control| Self { _control })
    }
}

impl Drop for Loopback {
    fn drop(&mut self) {
        // SAFETY: A module's exit may sleep.
        unsafe { helpers::loopback_end_probe() };
    }
}

/// One open file.
#[pin_data]
struct Control {
    #[pin]
    devices: Mutex<KVec<Device>>,
    network: Arc<Network>,
    parent: ARef<kernel::device::Device>,
}

/// Runs `f` on a copy of an ioctl's argument, and copies that back.
fn with_argument<T>(user: usize, f: impl FnOnce(&mut T) -> Result) -> Result
where
    T: FromBytes + IntoBytes,
{
    let (mut reader, mut writer) =
        UserSlice::new(UserPtr::from_addr(user), size_of::<T>()).reader_writer();
    let mut argument = zeroed_box::<T>(GFP_KERNEL)?;
    reader.read_slice(argument.as_mut_bytes())?;
    f(&mut argument)?;
    writer.write_slice(argument.as_mut_bytes())
}

/// Allocates a zeroed value without building it on the stack.
fn zeroed_box<T: FromBytes>(flags: kernel::alloc::Flags) -> Result<KBox<T>> {
    let memory = KBox::<T>::new_uninit(flags | __GFP_ZERO)?;
    // SAFETY: The memory is zeroed, and any bytes are a value of a `FromBytes` type.
    Ok(unsafe { memory.assume_init() })
}

#[vtable]
impl MiscDevice for Control {
    type Ptr = Pin<KBox<Self>>;

    fn open(_: &File, misc: &MiscDeviceRegistration<Self>) -> Result<Self::Ptr> {
        let control = try_pin_init!(Self {
            devices <- new_mutex!(KVec::new()),
            network: Arc::pin_init(Network::new(), GFP_KERNEL)?,
            parent: misc.device().into(),
        });
        KBox::pin_init(control, GFP_KERNEL)
    }

    fn ioctl(this: Pin<&Self>, _: &File, cmd: u32, user: usize) -> Result<isize> {
        let mut leaked = 0;
        match cmd {
            abi::ADD_DEVICE => with_argument(user, |shape| this.add_device(shape)),
            abi::REMOVE_DEVICE => with_argument(user, |shape| {
                this.remove_device(shape).map(|count| leaked = count)
            }),
            abi::READ => with_argument(user, |access| this.read(access)),
            abi::WRITE => with_argument(user, |access| this.write(access)),
            abi::INJECT => with_argument(user, |packet| this.inject(packet)),
            abi::NEXT_SENT => with_argument(user, |out| this.take(out, |port| &mut port.sent)),
            abi::NEXT_PROCESSED => {
                with_argument(user, |out| this.take(out, |port| &mut port.processed))
            }
            abi::QUERY_QP => with_argument(user, |info| this.query_qp(info)),
            _ => Err(ENOTTY),
        }?;
        Ok(leaked as isize)
    }
}

impl Control {
    fn add_device(&self, shape: &mut Shape) -> Result {
        let mut devices = self.devices.lock();
        // `Device` is a transparent wrapper of `struct device`.
        let parent = core::ptr::from_ref(&*self.parent).cast_mut().cast();
        let device = Device::new(&self.network, *shape, parent)?;
        *shape = device.shape();
        Ok(devices.push(device, GFP_KERNEL)?)
    }

    fn remove_device(&self, shape: &Shape) -> Result<u32> {
        let mut devices = self.devices.lock();
        let index = devices
            .iter()
            .position(|device| device.ports().start == shape.first_port);
        Ok(devices.remove(index.ok_or(ENODEV)?)?.unregister())
    }

    fn read(&self, access: &mut Access) -> Result {
        let mut state = self.network.state.lock();
        access.value = *state
            .port(access.port)?
            .regs
            .get(access.reg as usize)
            .ok_or(EINVAL)?;
        Ok(())
    }

    fn write(&self, &mut Access { port, reg, value }: &mut Access) -> Result {
        if reg == Reg::BreakQp as u32 {
            return self.network.break_qp(QpId { port, qpn: value });
        }
        if reg == Reg::BreakCq as u32 {
            return self.network.break_cq(QpId { port, qpn: value });
        }
        if reg == Reg::Event as u32 {
            let devices = self.devices.lock();
            let device = devices.iter().find(|device| device.ports().contains(&port));
            let number = self.network.state.lock().port(port)?.number;
            return device.ok_or(ENODEV)?.raise_port_event(number, value);
        }
        if sma::WATCHED.iter().any(|&watched| reg == watched as u32) {
            self.network.watched.store(true, Relaxed);
        }
        let mut state = self.network.state.lock();
        if reg == Reg::Stall as u32 && value == 0 {
            return state.end_stall(port);
        }
        *state.port(port)?.regs.get_mut(reg as usize).ok_or(EINVAL)? = value;
        Ok(())
    }

    fn inject(&self, packet: &mut Packet) -> Result {
        let frame = Frame {
            grh: (packet.meta.wc_flags & WITH_GRH != 0).then_some(&packet.grh),
            parts: &[packet.data.get(..packet.meta.len as usize).ok_or(EINVAL)?],
        };
        let receive = || {
            self.network
                .state
                .lock()
                .receive(packet.port, packet.meta, &frame)
        };
        receive()?;
        let done = (0..packet.repeats.min(MAX_QUEUE))
            .take_while(|_| receive().is_ok())
            .count();
        packet.repeats -= done as u32;
        Ok(())
    }

    /// Waits for the oldest packet of one of a port's captures.
    fn take(&self, out: &mut Packet, capture: fn(&mut Port) -> &mut Ring<KBox<Packet>>) -> Result {
        let mut left = kernel::time::msecs_to_jiffies(out.wait_ms);
        let mut state = self.network.state.lock();
        loop {
            if let Some(mut packet) = capture(state.port(out.port)?).pop() {
                out.as_mut_bytes().copy_from_slice(packet.as_mut_bytes());
                return Ok(());
            }
            if left == 0 {
                return Err(EAGAIN);
            }
            left = match self
                .network
                .captured
                .wait_interruptible_timeout(&mut state, left)
            {
                CondVarTimeoutResult::Woken { jiffies } => jiffies,
                CondVarTimeoutResult::Timeout => 0,
                CondVarTimeoutResult::Signal { .. } => return Err(ERESTARTSYS),
            };
        }
    }

    fn query_qp(&self, info: &mut QpInfo) -> Result {
        let mut state = self.network.state.lock();
        let qp = state.qp(QpId {
            port: info.port,
            qpn: info.qpn,
        })?;
        *info = QpInfo {
            state: qp.state,
            qkey: qp.qkey,
            pkey_index: qp.pkey_index.into(),
            send_depth: qp.cap.max_send_wr,
            recv_depth: qp.cap.max_recv_wr,
            sends: qp.sends,
            receives: qp.posted.len() as u32,
            recv_cq: qp.recv_cq,
            ..*info
        };
        Ok(())
    }
}
