// SPDX-License-Identifier: GPL-2.0

//! The nodes of each port, and what happens to open files when a device goes.

use crate::{
    file::{PortFiles, UmadFile},
    issm::{IssmFile, SmSeat},
    quota::Tenants,
    ranking::Ranking,
    sys,
};
use kernel::{
    bitmap::BitmapVec,
    new_mutex,
    prelude::*,
    str::CString,
    sync::{Arc, Mutex},
};
use mad_proto::wire::Qp;
use rdma::{
    client::{Client, Slot},
    device::{Device, Port},
    os::{
        cdev::{Class, Node, Region},
        fops::Operations,
        lease::Lease,
    },
};

const CLASS: &CStr = c"infiniband_mad";
const MAJOR: u32 = 231;
/// The ports that get minors under [`MAJOR`], and the rest. Each takes one for umad and one for issm.
const FIXED_PORTS: u32 = 64;
const DYNAMIC_PORTS: u32 = 8192 - FIXED_PORTS;

/// What all ports share. It hands out the N of `umadN`, and the device numbers that go with it.
#[pin_data]
pub(crate) struct Host {
    tenants: Arc<Tenants>,
    ranking: Arc<Ranking>,
    class: Arc<Class>,
    fixed: Region,
    dynamic: Region,
    #[pin]
    used: Mutex<BitmapVec>,
}

fn failed(step: &'static str) -> impl Fn(&Error) {
    move |error| pr_err!("couldn't {}: {:?}\n", step, error)
}

impl Host {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let this = try_pin_init!(Self {
            tenants: Tenants::new()?,
            ranking: Ranking::new()?,
            fixed: Region::new(CLASS, Some(MAJOR), 2 * FIXED_PORTS).inspect_err(failed("register device number"))?,
            dynamic: Region::new(CLASS, None, 2 * DYNAMIC_PORTS).inspect_err(failed("register dynamic device number"))?,
            class: Arc::new(Class::new(CLASS, sys::IB_USER_MAD_ABI_VERSION).inspect_err(failed("create class infiniband_mad"))?, GFP_KERNEL)?,
            used <- new_mutex!(BitmapVec::new((FIXED_PORTS + DYNAMIC_PORTS) as usize, GFP_KERNEL)?),
        });
        Arc::try_pin_init(this, GFP_KERNEL)
    }
}

/// The N of one port, which is free again when this is dropped.
struct Number {
    value: u32,
    host: Arc<Host>,
}

impl Number {
    fn take(host: &Arc<Host>) -> Result<Self> {
        let mut used = host.used.lock();
        let value = used.next_zero_bit(0).ok_or(ENOSPC)?;
        used.set_bit(value);
        Ok(Self {
            value: value as u32,
            host: host.clone(),
        })
    }

    /// Creates the node whose name starts with `prefix`, in the first or the `second` half of a region.
    fn node<T: Operations>(
        &self,
        prefix: &str,
        second: bool,
        port: &Port,
        shared: Arc<T::Node>,
    ) -> Result<Node<T>> {
        let (region, ports, minor) = match self.value.checked_sub(FIXED_PORTS) {
            None => (&self.host.fixed, FIXED_PORTS, self.value),
            Some(minor) => (&self.host.dynamic, DYNAMIC_PORTS, minor),
        };
        let number = region.number(minor.saturating_add(if second { ports } else { 0 }))?;
        let name = CString::try_from_fmt(fmt!("{}{}", prefix, self.value))?;
        Node::new(&self.host.class, port, &name, number, shared)
    }
}

impl Drop for Number {
    fn drop(&mut self) {
        self.host.used.lock().clear_bit(self.value as usize);
    }
}

/// What the nodes of a port share with its files. Dropping it cuts them off from the port.
struct PortLink {
    files: Arc<PortFiles>,
    seat: Arc<SmSeat>,
}

impl Drop for PortLink {
    fn drop(&mut self) {
        self.seat.remove();
        self.files.remove();
    }
}

/// Dropped in the order of its fields: the nodes first, so that no file opens on a dying port.
struct UmadPort {
    port: u32,
    issm: Option<Node<IssmFile>>,
    umad: Node<UmadFile>,
    _link: PortLink,
    _number: Number,
}

impl UmadPort {
    fn new(host: &Arc<Host>, port: &Port) -> Result<Self> {
        let number = Number::take(host)?;
        let link = PortLink {
            files: PortFiles::new(port, &host.tenants, &host.ranking)?,
            seat: SmSeat::new(port)?,
        };
        let issm = || number.node("issm", true, port, link.seat.clone());
        Ok(Self {
            port: port.number(),
            umad: number.node("umad", false, port, link.files.clone())?,
            issm: port.has_qp(Qp::Smi).then(issm).transpose()?,
            _link: link,
            _number: number,
        })
    }
}

/// The module's state for one device.
pub(crate) struct UmadDevice(KVec<UmadPort>);

impl Client for UmadDevice {
    const NAME: &'static CStr = c"umad";
    const ALIAS: Option<&'static CStr> = Some(c"issm");
    const ABI_VERSION: Option<u64> = Some(sys::IB_USER_MAD_ABI_VERSION as u64);

    type Context = Arc<Host>;

    fn slot() -> &'static Slot<Self> {
        static SLOT: Slot<UmadDevice> = Slot::new();
        &SLOT
    }

    fn add(host: &Arc<Host>, device: &Lease<Device>) -> Result<Self> {
        let mut ports = KVec::new();
        for port in device.mad_ports() {
            ports.push(UmadPort::new(host, &port)?, GFP_KERNEL)?;
        }
        (!ports.is_empty()).then_some(Self(ports)).ok_or(EOPNOTSUPP)
    }

    fn char_device(&self, port: u32, is_issm: bool) -> Result<&kernel::device::Device> {
        let port = self
            .0
            .iter()
            .find(|own| own.port == port)
            .ok_or(EOPNOTSUPP)?;
        match is_issm {
            true => port.issm.as_ref().map(Node::device).ok_or(EOPNOTSUPP),
            false => Ok(port.umad.device()),
        }
    }
}
