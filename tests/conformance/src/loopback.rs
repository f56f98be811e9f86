// SPDX-License-Identifier: GPL-2.0

//! The controls of the loopback HCA (`ib_loopback.ko`).

#[path = "../../loopback/abi.rs"]
mod abi;

pub use abi::{mark, shape, Meta, QpInfo, Reg, DECLINED, GRH_LEN, MAX_MAD, PKEYS, REGS, WITH_GRH};

use crate::mad::{class, method, Mad};
use crate::{ioctl, unless_empty, PATIENCE};
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use zerocopy::FromZeros;
use zerocopy_derive::{FromBytes, IntoBytes};

/// The LID of the peer that a test plays by injecting and capturing.
pub const PEER: u16 = 0x777;

/// Marks the requests by which [`Port::settle`] follows the receive queue.
const FENCE_TID: u64 = 0xfe9c_e000_0000_0000;

/// A set of devices, which go when the last handle on any of them does.
#[derive(Clone)]
pub struct Network(Arc<File>);

impl Default for Network {
    fn default() -> Self {
        Self::new()
    }
}

impl Network {
    pub fn new() -> Self {
        Self(Arc::new(
            File::open("/dev/ib_loopback").expect("ib_loopback.ko is loaded"),
        ))
    }

    /// Adds a device with `flags` from [`shape`]. Its ports have no cables yet.
    pub fn add(&self, flags: u32, ports: u32, lmc: u32) -> Device {
        let mut shape = abi::Shape {
            flags,
            ports,
            lmc,
            ..FromZeros::new_zeroed()
        };
        ioctl(&*self.0, abi::ADD_DEVICE, &mut shape).expect("adding a loopback device");
        Device {
            network: self.clone(),
            shape,
        }
    }

    /// Adds two one-port adapters, and cables them together.
    pub fn cabled_pair(&self) -> (Port, Port) {
        let (a, b) = (self.add(0, 1, 0).port(1), self.add(0, 1, 0).port(1));
        a.connect(&b);
        (a, b)
    }
}

#[derive(Clone)]
pub struct Device {
    network: Network,
    shape: abi::Shape,
}

impl Device {
    /// The name that the device was registered with.
    pub fn name(&self) -> &str {
        std::str::from_utf8(&self.shape.name)
            .unwrap()
            .trim_end_matches('\0')
    }

    pub fn sysfs(&self) -> PathBuf {
        PathBuf::from("/sys/class/infiniband").join(self.name())
    }

    /// A port by the device's own numbering: from 1, or from 0 on a switch.
    pub fn port(&self, number: u32) -> Port {
        let first = u32::from(self.shape.flags & shape::SWITCH == 0);
        assert!(
            (first..=self.shape.ports).contains(&number),
            "no port {number}"
        );
        Port {
            device: self.clone(),
            number,
            index: self.shape.first_port + number - first,
        }
    }

    /// Unregisters the device, and returns how many PDs, CQs, QPs and AHs were left on it.
    pub fn remove(&self) -> io::Result<u32> {
        ioctl(
            &*self.network.0,
            abi::REMOVE_DEVICE,
            &mut self.shape.clone(),
        )
    }
}

/// A captured packet.
#[derive(Clone, Debug)]
pub struct Captured {
    pub meta: Meta,
    pub grh: [u8; GRH_LEN],
    pub mad: Mad,
}

impl Meta {
    /// How `mad` arrives from [`PEER`].
    pub fn from_peer(mad: &Mad) -> Self {
        let qp = class::qp(mad.class());
        Self {
            src_qp: qp,
            dest_qp: qp,
            slid: PEER.into(),
            ..Self::default()
        }
    }
}

#[derive(Clone)]
pub struct Port {
    pub device: Device,
    /// The device's number for the port.
    pub number: u32,
    index: u32,
}

/// Holds back a port's send completions until it is dropped.
#[must_use]
pub struct Stall<'a>(&'a Port);

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        // This fails only if the device is gone, which has ended the stall.
        let _ = self.0.access(abi::WRITE, Reg::Stall, 0);
    }
}

impl Port {
    fn call<T: zerocopy::FromBytes>(&self, cmd: u32, arg: &mut T) -> io::Result<u32> {
        ioctl(&*self.device.network.0, cmd, arg)
    }

    fn access(&self, cmd: u32, reg: Reg, value: u32) -> io::Result<u32> {
        let mut access = abi::Access {
            port: self.index,
            reg: reg as u32,
            value,
        };
        self.call(cmd, &mut access).map(|_| access.value)
    }

    /// Fails once the device has been removed.
    pub fn try_get(&self, reg: Reg) -> io::Result<u32> {
        self.access(abi::READ, reg, 0)
    }

    pub fn get(&self, reg: Reg) -> u32 {
        self.try_get(reg).unwrap()
    }

    pub fn set(&self, reg: Reg, value: impl Into<u32>) {
        self.access(abi::WRITE, reg, value.into()).unwrap();
    }

    pub fn lid(&self) -> u16 {
        self.get(Reg::Lid) as u16
    }

    /// An entry of the GID table, which has two.
    pub fn gid(&self, index: u32) -> [u8; 16] {
        let text = fs::read_to_string(self.sysfs().join(format!("gids/{index}"))).unwrap();
        text.trim().parse::<std::net::Ipv6Addr>().unwrap().octets()
    }

    pub fn sysfs(&self) -> PathBuf {
        self.device.sysfs().join(format!("ports/{}", self.number))
    }

    pub fn connect(&self, other: &Port) {
        self.set(Reg::Peer, other.index + 1);
        other.set(Reg::Peer, self.index + 1);
    }

    pub fn stall(&self) -> Stall<'_> {
        self.set(Reg::Stall, true);
        Stall(self)
    }

    /// `ENOENT` if the MAD layer has not created that QP.
    pub fn qp(&self, qpn: u32) -> io::Result<QpInfo> {
        let mut info = QpInfo {
            port: self.index,
            qpn,
            ..QpInfo::default()
        };
        self.call(abi::QUERY_QP, &mut info).map(|_| info)
    }

    fn packet(&self, meta: Meta, grh: Option<[u8; GRH_LEN]>, mad: &[u8]) -> abi::Packet {
        let mut packet = abi::Packet {
            port: self.index,
            meta,
            ..FromZeros::new_zeroed()
        };
        packet.meta.len = mad.len() as u32;
        packet.data[..mad.len()].copy_from_slice(mad);
        if let Some(grh) = grh {
            packet.grh = grh;
            packet.meta.wc_flags |= WITH_GRH;
        }
        packet
    }

    /// Receives any bytes with any completion. `ENOBUFS` if no receive is posted.
    pub fn try_inject(&self, meta: Meta, grh: Option<[u8; GRH_LEN]>, mad: &[u8]) -> io::Result<()> {
        self.call(abi::INJECT, &mut self.packet(meta, grh, mad))
            .map(drop)
    }

    /// Receives `count` copies of `mad` from [`PEER`], as fast as receives are posted.
    pub fn flood(&self, mad: &Mad, mut count: u32) {
        let mut packet = self.packet(Meta::from_peer(mad), None, mad);
        while count > 0 {
            packet.repeats = count - 1;
            crate::wait_until("a receive is posted", || {
                self.call(abi::INJECT, &mut packet).is_ok()
            });
            count = packet.repeats;
        }
    }

    /// Like [`Port::try_inject`], but waits for a receive to be posted.
    pub fn inject_routed(&self, meta: Meta, grh: Option<[u8; GRH_LEN]>, mad: &[u8]) {
        crate::wait_until("a receive is posted", || {
            match self.try_inject(meta, grh, mad) {
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => false,
                result => result.map(|()| true).unwrap(),
            }
        });
    }

    pub fn inject_as(&self, meta: Meta, mad: &[u8]) {
        self.inject_routed(meta, None, mad);
    }

    /// Receives `mad` from [`PEER`].
    pub fn inject(&self, mad: &Mad) {
        self.inject_as(Meta::from_peer(mad), mad);
    }

    fn captured(&self, cmd: u32, wait: Duration) -> Option<Captured> {
        let wait_ms = wait.as_millis() as u32;
        let mut packet = abi::Packet {
            port: self.index,
            wait_ms,
            ..FromZeros::new_zeroed()
        };
        unless_empty(self.call(cmd, &mut packet))?;
        let mad = Mad(packet.data[..packet.meta.len as usize].to_vec());
        Some(Captured {
            meta: packet.meta,
            grh: packet.grh,
            mad,
        })
    }

    /// The next packet that the port sends within `wait`. Needs [`Reg::Capture`].
    pub fn sent_within(&self, wait: Duration) -> Option<Captured> {
        self.captured(abi::NEXT_SENT, wait)
    }

    #[track_caller]
    pub fn sent(&self) -> Captured {
        self.sent_within(PATIENCE).expect("a packet on the wire")
    }

    /// What `process_mad` has seen since the last call. Needs [`Reg::Capture`].
    pub fn processed(&self) -> Vec<Captured> {
        std::iter::from_fn(|| self.captured(abi::NEXT_PROCESSED, Duration::ZERO))
            .filter(|call| call.mad.len() < 16 || call.mad.tid() != FENCE_TID)
            .collect()
    }

    /// Waits until the MAD layer has dealt with all that a QP has received, and returns what the
    /// port sent before then. This is how a test shows that something did not happen.
    ///
    /// It queues a request that nobody serves behind those packets, and waits for its refusal.
    /// The request is one that firmware might answer, so it takes the slowest way through the layer.
    #[track_caller]
    pub fn settle(&self, qp: u32) -> Vec<Captured> {
        // On two CPUs the refusal could overtake a send that the packet before it has only queued.
        crate::await_idle();
        let class = if qp == 0 {
            class::SM
        } else {
            class::VENDOR_FIRMWARE
        };
        self.inject(
            &Mad::new(class, method::GET)
                .with_version(0x7f)
                .with_attr(DECLINED)
                .with_tid(FENCE_TID),
        );
        let mut before = Vec::new();
        loop {
            let packet = self.sent();
            if packet.mad.tid() == FENCE_TID {
                crate::await_idle();
                return before;
            }
            before.push(packet);
        }
    }
}

/// A global route header, with hop limit 1.
pub fn grh(source: [u8; 16], destination: [u8; 16]) -> [u8; GRH_LEN] {
    let start = [0x60, 0, 0, 0, 0, 0, 0x1b, 1];
    [&start[..], &source, &destination]
        .concat()
        .try_into()
        .unwrap()
}
