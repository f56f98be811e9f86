// SPDX-License-Identifier: GPL-2.0

//! IB devices and their ports.

use crate::{
    lease::{Lease, Owner},
    sys,
};
use core::ptr::NonNull;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
};
use mad_proto::{
    address::{Address, Gid, Global},
    receive::{Processed, Processing},
    smi,
    wire::{Qp, MAD_SIZE, OPA_MAD_SIZE},
};

/// A registered device. Its removal waits for every [`Lease`] on it, and so for every [`Port`].
///
/// # Invariants
///
/// The pointer is to a device that its driver has registered, and has not finished unregistering.
///
/// # Examples
///
/// ```
/// use rdma::{device::Device, os::lease::Lease};
///
/// fn list(device: &Lease<Device>) {
///     for port in device.mad_ports() {
///         pr_info!("device {} has port {}\n", device.index(), port.number());
///     }
/// }
/// ```
pub struct Device(NonNull<sys::ib_device>);

// SAFETY: The RDMA core's functions on a device may be called from any thread.
unsafe impl Send for Device {}
// SAFETY: As above, and they do their own locking.
unsafe impl Sync for Device {}

impl Device {
    /// # Safety
    ///
    /// The invariant must hold for as long as the result exists.
    pub(crate) unsafe fn new(raw: NonNull<sys::ib_device>) -> Self {
        Self(raw)
    }
}

impl Lease<Device> {
    /// Another owner of the device, whose leases the client's removal does not wait for. A move to
    /// another network namespace removes every client and adds it again, and this can outlast that.
    ///
    /// # Safety
    ///
    /// The result must be dropped before the driver has finished unregistering the device.
    #[doc(hidden)]
    pub unsafe fn detach(&self) -> Result<Owner<Device>> {
        Owner::of(Device(self.0))
    }

    /// The number that netlink knows the device by.
    pub fn index(&self) -> u32 {
        // SAFETY: The device is alive, and its index is fixed since registration.
        unsafe { (*self.0.as_ptr()).index }
    }

    /// The ports that carry MADs.
    pub fn mad_ports(&self) -> impl Iterator<Item = Port> + '_ {
        let raw = self.0.as_ptr();
        // SAFETY: The device is registered.
        let numbers = unsafe { sys::rdma_helper_start_port(raw)..=sys::rdma_helper_end_port(raw) };
        let ports = numbers.map(move |number| {
            // SAFETY: `port_data` has an entry for each port, fixed since registration.
            let fixed = unsafe { &(*(*raw).port_data.add(number as usize)).immutable };
            Port {
                device: self.clone(),
                number,
                capabilities: fixed.core_cap_flags,
                mad_size: fixed.max_mad_size,
            }
        });
        ports.filter(|port| port.has(sys::RDMA_CORE_CAP_IB_MAD))
    }
}

#[inline]
fn capability_for(qp: Qp) -> u32 {
    match qp {
        Qp::Smi => sys::RDMA_CORE_CAP_IB_SMI,
        Qp::Gsi => sys::RDMA_CORE_CAP_IB_CM,
    }
}

/// Whether a device has port `number`, and that port has no such QP. It need not carry MADs.
///
/// # Safety
///
/// `raw` must be a registered device.
#[inline]
#[doc(hidden)]
pub unsafe fn lacks_qp(raw: *mut sys::ib_device, number: u32, qp: Qp) -> bool {
    // SAFETY: The device is registered, and `port_data` has an entry for each port in this range.
    unsafe {
        (sys::rdma_helper_start_port(raw)..=sys::rdma_helper_end_port(raw)).contains(&number)
            && (*(*raw).port_data.add(number as usize))
                .immutable
                .core_cap_flags
                & capability_for(qp)
                == 0
    }
}

/// A port that carries MADs. It keeps its device from being removed.
///
/// # Examples
///
/// ```
/// use mad_proto::wire::Qp;
/// use rdma::device::Port;
///
/// fn describe(port: &Port) -> Result {
///     let name = port.device_name();
///     let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
///     pr_info!("{:?} is device {}\n", core::str::from_utf8(name), port.device_index());
///     dev_info!(port.log(), "GID {:x?}, LMC {}\n", port.gid()?, port.lmc());
///     dev_info!(port.log(), "MADs of up to {} bytes\n", port.mad_size());
///     Ok(())
/// }
///
/// fn is_plain_infiniband(port: &Port) -> bool {
///     let is_other = port.is_ethernet() || port.is_opa() || port.needs_grh();
///     port.has_qp(Qp::Smi) && port.has_sa() && !is_other
/// }
///
/// fn is_full_member(port: &Port, pkey: u16) -> Result<bool> {
///     Ok(port.pkey(port.pkey_index(pkey)?)? & 0x8000 != 0)
/// }
///
/// fn announce_device_management(port: &Port) -> Result {
///     port.set_capabilities(rdma_bindings::IB_PORT_DEVICE_MGMT_SUP, true)
/// }
/// ```
#[derive(Clone)]
pub struct Port {
    device: Lease<Device>,
    number: u32,
    capabilities: u32,
    mad_size: u32,
}

/// What the SM has told a port.
///
/// # Examples
///
/// ```
/// use rdma::device::{Port, PortStatus};
///
/// fn hosts_the_sm(port: &Port) -> Result<bool> {
///     let PortStatus { is_active, lid, sm_lid, .. } = port.status()?;
///     Ok(is_active && lid == sm_lid)
/// }
/// ```
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct PortStatus {
    /// Whether it may carry more than SMPs.
    pub is_active: bool,
    /// Its base LID, or 0.
    pub lid: u32,
    /// The SM's LID, or 0.
    pub sm_lid: u32,
    /// The service level towards the SM.
    pub sm_sl: u8,
    /// The upper half of its GIDs.
    pub subnet_prefix: u64,
}

/// How packets with a GID are framed.
///
/// # Examples
///
/// ```
/// use rdma::device::{GidKind, Port};
///
/// fn can_cross_ip_routers(port: &Port) -> bool {
///     port.gids().any(|entry| entry.kind == GidKind::RoceV2)
/// }
/// ```
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum GidKind {
    /// As InfiniBand's.
    InfiniBand,
    /// In Ethernet frames.
    RoceV1,
    /// In UDP, which IP routers pass on.
    RoceV2,
}

/// An entry of a port's GID table.
///
/// # Examples
///
/// ```
/// use core::net::Ipv4Addr;
/// use rdma::device::{GidEntry, GidKind, Port};
///
/// fn entry_of(port: &Port, own: Ipv4Addr) -> Option<GidEntry> {
///     let gid = own.to_ipv6_mapped().octets();
///     port.gids().find(|entry| entry.gid == gid && entry.kind == GidKind::RoceV2)
/// }
/// ```
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct GidEntry {
    /// Its place in the table, by which an address names its source.
    pub index: u8,
    /// The GID. On RoCE v2 it is an IP address, and one of IPv4 is mapped into IPv6.
    pub gid: Gid,
    /// The framing.
    pub kind: GidKind,
}

impl Port {
    /// The C device.
    #[inline]
    #[doc(hidden)]
    pub fn raw_device(&self) -> *mut sys::ib_device {
        self.device.0.as_ptr()
    }

    /// The port number. A switch has only port 0.
    #[inline]
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The name that the device had when this was called, padded with zeros.
    pub fn device_name(&self) -> [u8; 64] {
        // SAFETY: The device is alive. A rename may be under way, which can only mix two names.
        let mut name = unsafe { (&raw const (*self.raw_device()).name).read_volatile() };
        let [.., last] = &mut name;
        *last = 0;
        name
    }

    /// The number that netlink knows the device by.
    pub fn device_index(&self) -> u32 {
        self.device.index()
    }

    /// The device, for `dev_warn!` and the like.
    pub fn log(&self) -> &kernel::device::Device {
        // SAFETY: The device is alive while `self` is, and embeds this one.
        unsafe {
            kernel::device::Device::from_raw(
                (&raw mut (*self.raw_device()).__bindgen_anon_1).cast(),
            )
        }
    }

    #[inline]
    fn has(&self, capability: u32) -> bool {
        self.capabilities & capability != 0
    }

    /// Whether the port has this QP.
    #[inline]
    pub fn has_qp(&self, qp: Qp) -> bool {
        self.has(capability_for(qp))
    }

    /// Whether its subnet has an SA.
    pub fn has_sa(&self) -> bool {
        self.has(sys::RDMA_CORE_CAP_IB_SA)
    }

    /// Whether every packet needs a GRH, as on a virtual function.
    pub fn needs_grh(&self) -> bool {
        self.has(sys::RDMA_CORE_CAP_IB_GRH_REQUIRED)
    }

    /// Whether its packets travel in Ethernet frames.
    #[inline]
    pub fn is_ethernet(&self) -> bool {
        self.has(sys::RDMA_CORE_CAP_ETH_AH)
    }

    /// Whether it is an Omni-Path port.
    #[inline]
    pub fn is_opa(&self) -> bool {
        self.has(sys::RDMA_CORE_CAP_OPA_MAD)
    }

    /// The size of its largest MAD.
    #[inline]
    pub fn mad_size(&self) -> usize {
        match self.is_opa() {
            true => OPA_MAD_SIZE,
            false => MAD_SIZE,
        }
    }

    /// Whether the driver agrees with [`Self::mad_size`], as it must for its buffers to fit ours.
    #[doc(hidden)]
    pub fn has_standard_mad_size(&self) -> bool {
        self.mad_size as usize == self.mad_size()
    }

    /// Whether a trap from LID 0 is the device's own, for the MAD layer to take to the SM.
    ///
    /// On RoCE every LID is 0. OPA drivers send their own traps, and mlx5's firmware does.
    #[doc(hidden)]
    pub fn raises_local_traps(&self) -> bool {
        self.has(sys::RDMA_CORE_CAP_PROT_IB)
            && !self.is_opa()
            && self.operations().driver_id != sys::RDMA_DRIVER_MLX5
    }

    /// The node, as directed routes see it.
    #[doc(hidden)]
    pub fn node(&self) -> smi::Node {
        smi::Node {
            is_switch: self.number == 0,
            // SAFETY: The device is alive, and its port count is fixed since registration.
            last_port: unsafe { (*self.raw_device()).phys_port_cnt },
            has_sma: self.operations().process_mad.is_some(),
            is_opa: self.is_opa(),
        }
    }

    #[inline]
    pub(crate) fn operations(&self) -> &sys::ib_device_ops {
        // SAFETY: The device is alive, and its operations are fixed since registration.
        unsafe { &(*self.raw_device()).ops }
    }

    /// Whether the calling task's network namespace can see the device.
    #[doc(hidden)]
    pub fn is_visible(&self) -> bool {
        // SAFETY: The device is alive.
        unsafe { sys::rdma_helper_visible(self.raw_device()) }
    }

    /// Whether a network namespace that sees this port's device sees the other's too.
    #[doc(hidden)]
    pub fn shares_namespace_with(&self, other: &Self) -> bool {
        // SAFETY: Both devices are alive. Their namespaces are only compared.
        unsafe { sys::rdma_helper_same_netns(self.raw_device(), other.raw_device()) }
    }

    /// Asks the driver for the port's state. May sleep.
    pub fn status(&self) -> Result<PortStatus> {
        let mut attributes: sys::ib_port_attr = pin_init::zeroed();
        // SAFETY: The device is alive, and `attributes` is valid to write.
        to_result(unsafe {
            sys::ib_query_port(self.raw_device(), self.number, &raw mut attributes)
        })?;
        Ok(PortStatus {
            is_active: attributes.state == sys::IB_PORT_ACTIVE,
            lid: attributes.lid,
            sm_lid: attributes.sm_lid,
            sm_sl: attributes.sm_sl,
            subnet_prefix: attributes.subnet_prefix,
        })
    }

    /// Where the SA is now. It is `ENETDOWN` until an SM has made the port active. May sleep.
    #[doc(hidden)]
    pub fn sa_address(&self) -> Result<Address> {
        /// The lower half of the GID by which a port that needs a GRH reaches the SA.
        const WELL_KNOWN_GUID: u128 = 0x0200_0000_0000_0002;

        if !self.has_sa() || self.is_opa() {
            return Err(EOPNOTSUPP);
        }
        let status = self.status()?;
        if !status.is_active || status.sm_lid == 0 {
            return Err(ENETDOWN);
        }
        Ok(Address {
            lid: status.sm_lid.try_into()?,
            sl: status.sm_sl,
            path_bits: 0,
            global: self.needs_grh().then(|| Global {
                gid: ((u128::from(status.subnet_prefix) << 64) | WELL_KNOWN_GUID).to_be_bytes(),
                ..Global::default()
            }),
        })
    }

    /// How many low bits of its LID select a path.
    pub fn lmc(&self) -> u8 {
        let mut lmc = 0;
        // SAFETY: The device is alive, and `lmc` is valid to write.
        unsafe { sys::ib_get_cached_lmc(self.raw_device(), self.number, &raw mut lmc) };
        lmc
    }

    /// The index of a partition in the port's table. A full membership goes before a limited one.
    pub fn pkey_index(&self, pkey: u16) -> Result<u16> {
        let mut index = 0;
        // SAFETY: The device is alive, and `index` is valid to write.
        to_result(unsafe {
            sys::ib_find_cached_pkey(self.raw_device(), self.number, pkey, &raw mut index)
        })?;
        Ok(index)
    }

    /// The entry at an index of the port's partition table, or `EINVAL` beyond its end.
    pub fn pkey(&self, index: u16) -> Result<u16> {
        let mut pkey = 0;
        // SAFETY: The device is alive, and `pkey` is valid to write.
        to_result(unsafe {
            sys::ib_get_cached_pkey(self.raw_device(), self.number, index.into(), &raw mut pkey)
        })?;
        Ok(pkey)
    }

    /// The port's first GID.
    pub fn gid(&self) -> Result<Gid> {
        let mut gid = [0_u64; 2];
        // SAFETY: The device is alive, and `gid` has the size and the alignment of an `ib_gid`.
        to_result(unsafe {
            sys::rdma_query_gid(self.raw_device(), self.number, 0, (&raw mut gid).cast())
        })?;
        Ok(zerocopy::transmute!(gid))
    }

    /// The entries of the port's GID table that are in use and that an address can name.
    pub fn gids(&self) -> impl Iterator<Item = GidEntry> + '_ {
        (0..=u8::MAX).filter_map(|index| {
            // SAFETY: The device is alive. The entry does not change while its reference is held.
            let (gid, kind) = unsafe {
                let entry = sys::rdma_get_gid_attr(self.raw_device(), self.number, index.into());
                let entry = from_err_ptr(entry.cast_mut()).ok()?;
                let fields = ((*entry).gid.raw, (*entry).gid_type);
                sys::rdma_put_gid_attr(entry);
                fields
            };
            let kind = match kind {
                sys::IB_GID_TYPE_ROCE => GidKind::RoceV1,
                sys::IB_GID_TYPE_ROCE_UDP_ENCAP => GidKind::RoceV2,
                _ => GidKind::InfiniBand,
            };
            Some(GidEntry { index, gid, kind })
        })
    }

    /// Sets or clears the capability that announces a subnet manager. May sleep.
    #[doc(hidden)]
    pub fn set_is_sm(&self, is_sm: bool) -> Result {
        self.set_capabilities(sys::IB_PORT_SM, is_sm)
    }

    /// Sets or clears bits of the capability mask by which the port announces its services. They
    /// are the `IB_PORT_*` constants of `rdma_bindings`. May sleep.
    pub fn set_capabilities(&self, bits: u32, is_offered: bool) -> Result {
        let mut change: sys::ib_port_modify = pin_init::zeroed();
        match is_offered {
            true => change.set_port_cap_mask = bits,
            false => change.clr_port_cap_mask = bits,
        }
        // SAFETY: The device is alive, and `change` is valid.
        to_result(unsafe {
            sys::ib_modify_port(self.raw_device(), self.number, 0, &raw mut change)
        })
    }

    /// Offers a MAD to the driver, as arriving by port `number`. May sleep.
    ///
    /// # Safety
    ///
    /// `wc` must name a live QP, and count no more than a GRH and `mad`. `grh` must be null or valid.
    pub(crate) unsafe fn process_mad(
        &self,
        number: u32,
        wc: &sys::ib_wc,
        grh: *const sys::ib_grh,
        mad: &[u8],
        reply: &mut [u8],
    ) -> Processing {
        let mut out = Processing {
            result: Processed::Passed,
            is_unclear: false,
            len: self.mad_size(),
            pkey_index: wc.pkey_index,
        };
        let Some(process) = self.operations().process_mad else {
            return out;
        };
        let exists = number == self.number || (self.number == 0 && number <= self.node().last_port);
        if mad.len().min(reply.len()) < out.len || !exists {
            out.result = Processed::Failed;
            return out;
        }
        out.pkey_index = 0;
        // SAFETY: The port exists, the buffers have the size that the driver expects, and the
        // caller vouches for the rest.
        let result = unsafe {
            process(
                self.raw_device(),
                0,
                number,
                wc,
                grh,
                mad.as_ptr().cast(),
                reply.as_mut_ptr().cast(),
                &raw mut out.len,
                &raw mut out.pkey_index,
            )
        };
        let has = |bit| result as u32 & bit != 0;
        out.is_unclear = result as u32 > sys::IB_MAD_RESULT_SUCCESS | sys::IB_MAD_RESULT_CONSUMED;
        out.result = match () {
            () if !has(sys::IB_MAD_RESULT_SUCCESS) => Processed::Failed,
            () if has(sys::IB_MAD_RESULT_CONSUMED) => Processed::Consumed,
            () if has(sys::IB_MAD_RESULT_REPLY) => Processed::Replied,
            () => Processed::Passed,
        };
        out
    }
}
