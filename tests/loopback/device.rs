// SPDX-License-Identifier: GPL-2.0

//! Registers devices with ib_core, and answers its questions about them and their ports.

use crate::abi::{shape, Reg, Shape, MAX_MAD, PKEYS};
use crate::helpers::{loopback_alloc_device, loopback_make_switch};
use crate::network::{Network, Port, GIDS};
use crate::queues::QpId;
use crate::trap::TrapAgent;
use crate::{sma, verbs};
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::types::Opaque;
use rdma_bindings as ib;

/// The key of all memory.
pub(crate) const LOCAL_DMA_LKEY: u32 = 0x100b;
pub(crate) const MAX_SGE: usize = 4;
pub(crate) const MAX_QUEUE: u32 = 1 << 16;

const CAP_MAD: u32 = 0x01;
const CAP_SMI: u32 = 0x02;
const CAP_CM: u32 = 0x04;
const CAP_SA: u32 = 0x10;
const CAP_OPA_MAD: u32 = 0x20;
const CAP_GRH_REQUIRED: u32 = 0x8000;
/// InfiniBand's protocol and addresses.
const CAP_IB: u32 = 0x0010_1000;

/// What ib_core allocates for each device.
#[repr(C)]
pub(crate) struct Hca {
    ib: Opaque<ib::ib_device>,
    /// Kept alive by the [`Device`], which outlasts every call of the device's operations.
    network: NonNull<Network>,
    pub(crate) shape: Shape,
    /// The PDs, CQs, QPs and AHs that exist.
    pub(crate) objects: AtomicU32,
}

pub(crate) fn errno(result: Result) -> c_int {
    result.map_or_else(Error::to_errno, |()| 0)
}

impl Hca {
    /// # Safety
    ///
    /// `device` is one of this module's, and is not dropped during `'a`.
    pub(crate) unsafe fn of<'a>(device: *mut ib::ib_device) -> &'a Self {
        // SAFETY: `Device::new` allocated it as the first field of an `Hca`, and set the others.
        unsafe { &*device.cast() }
    }

    pub(crate) fn network(&self) -> &Network {
        // SAFETY: The `Device` of this `Hca` holds a reference to the network.
        unsafe { self.network.as_ref() }
    }

    pub(crate) fn has(&self, flag: u32) -> bool {
        self.shape.flags & flag != 0
    }

    pub(crate) fn mad_size(&self) -> usize {
        if self.has(shape::OPA) {
            MAX_MAD
        } else {
            256
        }
    }

    /// The network's number for the port that has the QPs of the device's port `number`.
    pub(crate) fn port_index(&self, number: u32) -> u32 {
        match self.has(shape::SWITCH) {
            true => self.shape.first_port,
            false if (1..=self.shape.ports).contains(&number) => self.shape.first_port + number - 1,
            false => u32::MAX,
        }
    }

    fn with_port(&self, number: u32, f: impl FnOnce(&mut Port) -> Result) -> c_int {
        errno(
            self.network()
                .state
                .lock()
                .port(self.port_index(number))
                .and_then(f),
        )
    }

    fn capabilities(&self, number: u32) -> u32 {
        if self.has(shape::LAST_PORT_MUTE) && number == self.shape.ports {
            return CAP_IB;
        }
        let optional = [
            (CAP_SMI, !self.has(shape::NO_QP0)),
            (CAP_CM, !self.has(shape::NO_QP1)),
            (CAP_SA, self.has(shape::SA)),
            (CAP_OPA_MAD, self.has(shape::OPA)),
            (CAP_GRH_REQUIRED, self.has(shape::GRH_REQUIRED)),
        ];
        optional
            .iter()
            .filter(|(_, on)| *on)
            .fold(CAP_IB | CAP_MAD, |caps, (cap, _)| caps | cap)
    }
}

/// An allocated device, with its ports in the network. Dropping it undoes everything.
pub(crate) struct Device {
    raw: NonNull<ib::ib_device>,
    network: Arc<Network>,
    registered: bool,
}

// SAFETY: Any thread may unregister and free an `ib_device`.
unsafe impl Send for Device {}

impl Device {
    /// The caller keeps others from adding devices to `network` meanwhile.
    pub(crate) fn new(
        network: &Arc<Network>,
        mut shape: Shape,
        parent: *mut kernel::bindings::device,
    ) -> Result<Self> {
        static SERIAL: AtomicU32 = AtomicU32::new(1);

        if !(1..=127).contains(&shape.ports) || shape.lmc > 7 {
            return Err(EINVAL);
        }
        shape.first_port = network.state.lock().free_ports(port_count(&shape))?;
        let raw = NonNull::new(loopback_alloc_device(size_of::<Hca>())).ok_or(ENOMEM)?;
        let hca = raw.cast::<Hca>().as_ptr();
        // SAFETY: The allocation is a zeroed `Hca` that nothing else knows of.
        unsafe {
            (&raw mut (*hca).network).write(NonNull::from(&**network));
            (&raw mut (*hca).shape).write(shape);
        }
        let mut device = Self {
            raw,
            network: network.clone(),
            registered: false,
        };

        let guid = (2 << 56) | (u64::from(SERIAL.fetch_add(1, Relaxed)) << 8);
        for offset in 0..port_count(&shape) {
            let port = Port::new(&shape, offset, guid)?;
            network.state.lock().ports[(shape.first_port + offset) as usize] = Some(port);
        }
        // SAFETY: The device is not registered, so it is still ours alone; `parent` is the control
        // device, which outlives its open files.
        unsafe {
            describe(&mut *raw.as_ptr(), &shape, guid);
            (*(*raw.as_ptr()).__bindgen_anon_1.dev).parent = parent;
            if shape.flags & shape::SWITCH != 0 {
                to_result(loopback_make_switch(raw.as_ptr()))?;
            }
            to_result(ib::ib_register_device(
                raw.as_ptr(),
                c"loop%d".as_char_ptr(),
                ptr::null_mut(),
            ))?;
        }
        device.registered = true;
        if device.hca().has(shape::TRAPPING) {
            // SAFETY: The device is registered, and `unregister` drops the agent first.
            let agent = unsafe { TrapAgent::register(raw.as_ptr(), 1) }?;
            let earlier = network.trap_agent.lock().replace(agent);
            drop(earlier);
        }
        Ok(device)
    }

    fn hca(&self) -> &Hca {
        // SAFETY: `raw` is ours, and is freed only when `self` is dropped.
        unsafe { Hca::of(self.raw.as_ptr()) }
    }

    /// The shape, with its returned fields.
    pub(crate) fn shape(&self) -> Shape {
        Shape {
            // SAFETY: The device is allocated, and its name is plain bytes.
            name: unsafe { (*self.raw.as_ptr()).name },
            ..self.hca().shape
        }
    }

    /// The network's numbers for its ports.
    pub(crate) fn ports(&self) -> core::ops::Range<u32> {
        let shape = &self.hca().shape;
        shape.first_port..shape.first_port + port_count(shape)
    }

    pub(crate) fn raise_port_event(&self, port_num: u32, kind: ib::ib_event_type) -> Result {
        let port_events = ib::IB_EVENT_PORT_ACTIVE..=ib::IB_EVENT_SM_CHANGE;
        let later = ib::IB_EVENT_CLIENT_REREGISTER..=ib::IB_EVENT_GID_CHANGE;
        let external = self.hca().has(shape::SWITCH) && port_num != 0;
        if external || !(port_events.contains(&kind) || later.contains(&kind)) {
            return Err(EINVAL);
        }
        let mut event = ib::ib_event {
            device: self.raw.as_ptr(),
            event: kind,
            ..pin_init::zeroed()
        };
        event.element.port_num = port_num;
        // SAFETY: The event names a registered device, and is copied.
        unsafe { ib::ib_dispatch_event(&event) };
        Ok(())
    }

    /// Returns how many objects the device's users left behind.
    pub(crate) fn unregister(&mut self) -> u32 {
        if core::mem::take(&mut self.registered) {
            for port in self.ports() {
                // The MAD layer waits for its sends.
                let _ = self.network.state.lock().end_stall(port);
            }
            if self.hca().has(shape::TRAPPING) {
                let agent = self.network.trap_agent.lock().take();
                drop(agent);
            }
            // SAFETY: The device was registered until now.
            unsafe { ib::ib_unregister_device(self.raw.as_ptr()) };
        }
        let left = self.hca().objects.load(Relaxed);
        for (port, qpn) in self.ports().flat_map(|port| [(port, 0), (port, 1)]) {
            // SAFETY: The device is not registered. It is usual for the QP not to exist.
            let _ = unsafe { self.network.clear_up(QpId { port, qpn }) };
        }
        left
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.unregister();
        for index in self.ports() {
            let port = self.network.state.lock().ports[index as usize].take();
            drop(port);
        }
        // SAFETY: The device is allocated and not registered.
        unsafe { ib::ib_dealloc_device(self.raw.as_ptr()) };
    }
}

fn port_count(shape: &Shape) -> u32 {
    shape.ports + u32::from(shape.flags & shape::SWITCH != 0)
}

fn describe(device: &mut ib::ib_device, shape: &Shape, guid: u64) {
    const DESCRIPTION: &[u8] = b"loopback HCA";

    device.node_type = if shape.flags & shape::SWITCH != 0 {
        2
    } else {
        1
    };
    device.node_guid = guid.to_be();
    device.node_desc[..DESCRIPTION.len()].copy_from_slice(DESCRIPTION);
    device.phys_port_cnt = shape.ports;
    device.num_comp_vectors = 2;
    device.local_dma_lkey = LOCAL_DMA_LKEY;

    let ops = &mut device.ops;
    ops.owner = kernel::own_module().as_ptr().cast();
    ops.query_device = Some(query_device);
    ops.get_port_immutable = Some(get_port_immutable);
    ops.query_port = Some(query_port);
    ops.modify_port = Some(modify_port);
    ops.query_gid = Some(query_gid);
    ops.query_pkey = Some(query_pkey);
    verbs::install(ops);
    if shape.flags & shape::NO_PROCESS_MAD == 0 {
        ops.process_mad = Some(sma::process_mad);
    }
    if shape.flags & shape::NO_QUERY_AH != 0 {
        ops.query_ah = None;
    }
    if shape.flags & shape::MLX5 != 0 {
        ops.driver_id = ib::RDMA_DRIVER_MLX5;
    }
    if shape.flags & shape::MLX4 != 0 {
        ops.driver_id = ib::RDMA_DRIVER_MLX4;
    }
}

/// # Safety
///
/// The arguments are what ib_core promises to `query_device`.
unsafe extern "C" fn query_device(
    _: *mut ib::ib_device,
    attr: *mut ib::ib_device_attr,
    _: *mut ib::ib_udata,
) -> c_int {
    // SAFETY: ib_core passes zeroed attributes to fill in.
    let attr = unsafe { &mut *attr };
    attr.kernel_cap_flags = ib::IBK_LOCAL_DMA_LKEY.into();
    #[allow(clippy::as_underscore)] // Older series have signed fields.
    {
        attr.max_qp_wr = MAX_QUEUE as _;
        attr.max_cqe = MAX_QUEUE as _;
        attr.max_send_sge = MAX_SGE as _;
    }
    attr.max_recv_sge = 1;
    attr.max_pkeys = PKEYS as u16;
    0
}

/// # Safety
///
/// The arguments are what ib_core promises to `get_port_immutable`.
unsafe extern "C" fn get_port_immutable(
    device: *mut ib::ib_device,
    number: u32,
    immutable: *mut ib::ib_port_immutable,
) -> c_int {
    // SAFETY: ib_core passes our device, and a structure to fill in.
    let (hca, immutable) = unsafe { (Hca::of(device), &mut *immutable) };
    immutable.pkey_tbl_len = PKEYS as c_int;
    immutable.gid_tbl_len = GIDS.into();
    immutable.core_cap_flags = hca.capabilities(number);
    if immutable.core_cap_flags & CAP_MAD != 0 {
        immutable.max_mad_size = hca.mad_size() as u32;
    }
    0
}

/// # Safety
///
/// The arguments are what ib_core promises to `query_port`.
unsafe extern "C" fn query_port(
    device: *mut ib::ib_device,
    number: u32,
    attr: *mut ib::ib_port_attr,
) -> c_int {
    const LINK_UP: u8 = 5;

    // SAFETY: ib_core passes our device, and zeroed attributes to fill in.
    let (hca, attr) = unsafe { (Hca::of(device), &mut *attr) };
    hca.with_port(number, |port| {
        attr.state = ib::IB_PORT_ACTIVE;
        attr.phys_state = LINK_UP;
        attr.max_mtu = ib::IB_MTU_4096;
        attr.active_mtu = attr.max_mtu;
        (attr.active_width, attr.active_speed) = (1, 1);
        attr.gid_tbl_len = GIDS.into();
        attr.pkey_tbl_len = PKEYS as u16;
        attr.port_cap_flags = port.get(Reg::CapMask);
        attr.lid = port.get(Reg::Lid);
        attr.lmc = port.lmc as u8;
        attr.sm_lid = port.get(Reg::SmLid);
        attr.sm_sl = port.get(Reg::SmSl) as u8;
        Ok(())
    })
}

/// # Safety
///
/// The arguments are what ib_core promises to `modify_port`.
unsafe extern "C" fn modify_port(
    device: *mut ib::ib_device,
    number: u32,
    _: c_int,
    change: *mut ib::ib_port_modify,
) -> c_int {
    // SAFETY: ib_core passes our device, and the change that its caller asked for.
    let (hca, change) = unsafe { (Hca::of(device), &*change) };
    hca.with_port(number, |port| {
        let mask = port.reg(Reg::CapMask);
        *mask = (*mask | change.set_port_cap_mask) & !change.clr_port_cap_mask;
        Ok(())
    })
}

/// # Safety
///
/// The arguments are what ib_core promises to `query_gid`.
unsafe extern "C" fn query_gid(
    device: *mut ib::ib_device,
    number: u32,
    index: c_int,
    gid: *mut ib::ib_gid,
) -> c_int {
    // SAFETY: ib_core passes our device, and a GID to fill in.
    let (hca, gid) = unsafe { (Hca::of(device), &mut *gid) };
    hca.with_port(number, |port| {
        gid.raw = port.gid(index as u8);
        Ok(())
    })
}

/// # Safety
///
/// The arguments are what ib_core promises to `query_pkey`.
unsafe extern "C" fn query_pkey(
    device: *mut ib::ib_device,
    number: u32,
    index: u16,
    pkey: *mut u16,
) -> c_int {
    // SAFETY: ib_core passes our device, and a P_Key to fill in.
    let (hca, pkey) = unsafe { (Hca::of(device), &mut *pkey) };
    hca.with_port(number, |port| {
        *pkey = *port.pkeys().get(usize::from(index)).ok_or(EINVAL)? as u16;
        Ok(())
    })
}
