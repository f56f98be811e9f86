// SPDX-License-Identifier: GPL-2.0

//! How a MAD arrived, and address handles for sending one.

use crate::{device::Port, sys};
use core::ptr::{null_mut, NonNull};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::{Arc, UniqueArc},
};
use mad_proto::address::{Destination, Gids, Source};

pub use mad_proto::address::{Address, Global};

/// The size of a GRH.
///
/// # Examples
///
/// ```
/// use rdma::address::{Arrival, GRH_SIZE};
///
/// fn hop_limit(arrival: &Arrival) -> Option<u8> {
///     arrival.grh().map(|grh: &[u8; GRH_SIZE]| grh[7])
/// }
/// ```
pub const GRH_SIZE: usize = 40;

/// The work completion and the GRH of a received MAD.
///
/// # Examples
///
/// ```
/// use rdma::{address::Arrival, device::Port};
///
/// fn describe(port: &Port, arrival: &Arrival) -> Result {
///     let (lid, qp, sl) = (arrival.lid(), arrival.qp(), arrival.sl());
///     pr_info!("from LID {}, QP {}, at level {}\n", lid, qp, sl);
///     pr_info!("in partition {:#x}\n", port.pkey(arrival.pkey_index())?);
///     pr_info!("by path {} and port {}\n", arrival.path_bits(), arrival.switch_port());
///     if let Some(gids) = arrival.source().gids {
///         pr_info!("from GID {:x?}\n", gids.remote);
///     }
///     pr_info!("replies go to {:?}\n", arrival.reply_address(port)?);
///     Ok(())
/// }
/// ```
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Arrival {
    wc: sys::ib_wc,
    /// Zero if the packet had none.
    grh: [u8; GRH_SIZE],
    is_local: bool,
    /// The GRH's place may hold an IPv4 header.
    is_ethernet: bool,
}

// SAFETY: The pointers in the completion are never followed here.
unsafe impl Send for Arrival {}
// SAFETY: As above.
unsafe impl Sync for Arrival {}

impl Arrival {
    /// Copies a completion. `grh` counts only if the completion says that the packet had one.
    pub(crate) fn new(port: &Port, wc: &sys::ib_wc, grh: Option<&[u8; GRH_SIZE]>) -> Self {
        let has_grh = wc.wc_flags as u32 & sys::IB_WC_GRH != 0;
        Self {
            wc: *wc,
            grh: *grh.filter(|_| has_grh).unwrap_or(&[0; GRH_SIZE]),
            is_local: grh.is_none(),
            is_ethernet: port.is_ethernet(),
        }
    }

    /// The completion and the GRH, for C.
    #[doc(hidden)]
    #[inline]
    pub fn as_raw(&self) -> (*const sys::ib_wc, *const sys::ib_grh) {
        (&raw const self.wc, self.grh.as_ptr().cast())
    }

    /// Whether the MAD came from this node without touching the device.
    #[inline]
    #[doc(hidden)]
    pub fn is_local(&self) -> bool {
        self.is_local
    }

    /// The sender's LID.
    #[inline]
    pub fn lid(&self) -> u32 {
        self.wc.slid
    }

    /// The sender's QP.
    #[inline]
    pub fn qp(&self) -> u32 {
        self.wc.src_qp
    }

    /// The service level.
    #[inline]
    pub fn sl(&self) -> u8 {
        self.wc.sl
    }

    /// The low bits of the LID that it was sent to.
    #[inline]
    pub fn path_bits(&self) -> u8 {
        self.wc.dlid_path_bits
    }

    /// The partition.
    #[inline]
    pub fn pkey_index(&self) -> u16 {
        self.wc.pkey_index
    }

    /// On a switch, the port that it came in by.
    #[inline]
    pub fn switch_port(&self) -> u32 {
        self.wc.port_num
    }

    /// The GRH, if it had one.
    #[inline]
    pub fn grh(&self) -> Option<&[u8; GRH_SIZE]> {
        (self.wc.wc_flags as u32 & sys::IB_WC_GRH != 0).then_some(&self.grh)
    }

    /// The addresses, as the protocol compares them.
    #[inline]
    pub fn source(&self) -> Source {
        Source {
            lid: self.lid(),
            qp: self.qp(),
            path_bits: self.path_bits(),
            pkey_index: self.pkey_index(),
            gids: self.grh().and_then(|grh| self.gids(grh)),
        }
    }

    /// The GIDs. RoCE v2 over IPv4 puts an IP header in the second half of the GRH's place.
    #[cold]
    fn gids(&self, grh: &[u8; GRH_SIZE]) -> Option<Gids> {
        let is_ipv4 = match self.wc.wc_flags as u32 & sys::IB_WC_WITH_NETWORK_HDR_TYPE {
            // The guess below takes some pairs of InfiniBand GIDs for an IPv4 header.
            _ if !self.is_ethernet => false,
            // SAFETY: The function reads 40 bytes.
            0 => (unsafe { sys::ib_get_rdma_header_version(grh.as_ptr().cast()) }) == 4,
            _ => u32::from(self.wc.network_hdr_type) == sys::RDMA_NETWORK_IPV4,
        };
        let (rest, local) = grh.split_last_chunk::<16>()?;
        if !is_ipv4 {
            let (local, remote) = (*local, *rest.last_chunk()?);
            return Some(Gids { local, remote });
        }
        let (rest, local) = local.split_last_chunk()?;
        let mapped = |ip: &[u8; 4]| core::net::Ipv4Addr::from(*ip).to_ipv6_mapped().octets();
        Some(Gids {
            local: mapped(local),
            remote: mapped(rest.last_chunk()?),
        })
    }

    /// The address to reply to. With a GRH this may sleep, and fail.
    #[inline]
    pub fn reply_address(&self, port: &Port) -> Result<Address> {
        let global = self.grh().map(|_| {
            self.with_reply_attributes(port, |attributes| {
                let grh = &attributes.grh;
                Ok(Global {
                    // SAFETY: Any bytes are a valid GID.
                    gid: unsafe { grh.dgid.raw },
                    source_index: grh.sgid_index,
                    hop_limit: grh.hop_limit,
                    traffic_class: grh.traffic_class,
                    flow_label: grh.flow_label,
                })
            })
        });
        Ok(Address {
            lid: self.lid() as u16,
            sl: self.sl(),
            path_bits: self.path_bits(),
            global: global.transpose()?,
        })
    }

    fn with_reply_attributes<R>(
        &self,
        port: &Port,
        action: impl FnOnce(&mut sys::rdma_ah_attr) -> Result<R>,
    ) -> Result<R> {
        let mut attributes: sys::rdma_ah_attr = pin_init::zeroed();
        let ((wc, grh), device) = (self.as_raw(), port.raw_device());
        // SAFETY: The port is alive, and the pointers are to live values.
        to_result(unsafe {
            sys::ib_init_ah_attr_from_wc(device, port.number(), wc, grh, &raw mut attributes)
        })?;
        let result = action(&mut attributes);
        // SAFETY: The attributes were initialised above, and hold a reference to a GID.
        unsafe { sys::rdma_destroy_ah_attr(&raw mut attributes) };
        result
    }
}

/// Where a datagram goes: `struct ib_mad_datagram_addr`.
///
/// # Examples
///
/// ```
/// use mad_proto::wire::Mad;
/// use rdma::address::{Address, Datagram};
/// use rdma::agent::Endpoint;
///
/// /// Gives `None` if the MAD has to be posted instead.
/// fn try_send(agent: Endpoint<'_>, lid: u16, mad: &Mad) -> Option<Result> {
///     let address = Address { lid, ..Address::default() };
///     agent.send_datagram(&Datagram::to(&address, 1, 0)?, mad)
/// }
/// ```
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Datagram {
    /// The remote QP.
    pub qp: u32,
    /// The partition.
    pub pkey_index: u16,
    lid: u16,
    sl: u8,
    path_bits: u8,
}

static_assert!(size_of::<Datagram>() == size_of::<sys::ib_mad_datagram_addr>());

impl Datagram {
    /// For `qp` at `address`, unless that needs a GRH.
    #[inline]
    pub fn to(address: &Address, qp: u32, pkey_index: u16) -> Option<Self> {
        address.global.is_none().then_some(Self {
            qp,
            pkey_index,
            lid: address.lid,
            sl: address.sl,
            path_bits: address.path_bits,
        })
    }

    /// The address of its port.
    #[inline]
    #[doc(hidden)]
    pub fn address(&self) -> Address {
        Address {
            lid: self.lid,
            sl: self.sl,
            path_bits: self.path_bits,
            global: None,
        }
    }
}

/// An address handle. Making and dropping one may sleep.
///
/// # Invariants
///
/// The handle is valid, and is of the MAD layer's protection domain at `port`. That lasts while any
/// client has the port.
///
/// # Examples
///
/// ```
/// use kernel::sync::Arc;
/// use mad_proto::address::Gid;
/// use rdma::address::{Address, Ah, Global};
/// use rdma::agent::Endpoint;
///
/// fn through_router(agent: Endpoint<'_>, router: u16, gid: Gid) -> Result<Arc<Ah>> {
///     let global = Some(Global { gid, hop_limit: 8, ..Global::default() });
///     agent.ah(&Address { lid: router, global, ..Address::default() })
/// }
/// ```
pub struct Ah {
    raw: NonNull<sys::ib_ah>,
    port: Port,
    /// Links the handles that wait to be destroyed.
    pub(crate) next_unused: Option<Pin<UniqueArc<Ah>>>,
}

// SAFETY: A handle does not change while it is shared, and may be used and destroyed from any thread.
unsafe impl Send for Ah {}
// SAFETY: As above.
unsafe impl Sync for Ah {}

impl Ah {
    /// # Safety
    ///
    /// `pd` must be the MAD layer's protection domain at `port`.
    pub(crate) unsafe fn new(pd: *mut sys::ib_pd, port: &Port, address: &Address) -> Result<Self> {
        let mut attributes: sys::rdma_ah_attr = pin_init::zeroed();
        // SAFETY: The port is alive.
        attributes.type_ = unsafe { sys::rdma_helper_ah_type(port.raw_device(), port.number()) };
        attributes.port_num = port.number();
        attributes.sl = address.sl;
        let (dlid, src_path_bits) = (address.lid, address.path_bits);
        match attributes.type_ {
            sys::RDMA_AH_ATTR_TYPE_IB => {
                attributes.__bindgen_anon_1.ib = sys::ib_ah_attr {
                    dlid,
                    src_path_bits,
                }
            }
            sys::RDMA_AH_ATTR_TYPE_OPA => {
                attributes.__bindgen_anon_1.opa = sys::opa_ah_attr {
                    dlid: dlid.into(),
                    src_path_bits,
                    make_grd: false,
                }
            }
            _ => {}
        }
        if let Some(global) = &address.global {
            attributes.ah_flags = sys::IB_AH_GRH as u8;
            attributes.grh.dgid.raw = global.gid;
            attributes.grh.sgid_index = global.source_index;
            attributes.grh.hop_limit = global.hop_limit;
            attributes.grh.traffic_class = global.traffic_class;
            attributes.grh.flow_label = global.flow_label;
        }
        // SAFETY: The caller vouches for `pd`. This variant also finds a RoCE peer's MAC address.
        let raw = unsafe { sys::rdma_create_user_ah(pd, &raw mut attributes, null_mut()) };
        Self::own(raw, port)
    }

    /// # Safety
    ///
    /// As for [`Self::new`].
    pub(crate) unsafe fn reply(pd: *mut sys::ib_pd, port: &Port, to: &Arrival) -> Result<Self> {
        to.with_reply_attributes(port, |attributes| {
            // SAFETY: The caller vouches for `pd`.
            let raw = unsafe { sys::rdma_create_ah(pd, attributes, sys::RDMA_CREATE_AH_SLEEPABLE) };
            Self::own(raw, port)
        })
    }

    fn own(raw: *mut sys::ib_ah, port: &Port) -> Result<Self> {
        Ok(Self {
            raw: NonNull::new(from_err_ptr(raw)?).ok_or(ENOMEM)?,
            port: port.clone(),
            next_unused: None,
        })
    }

    /// The C handle.
    #[doc(hidden)]
    #[inline]
    pub fn as_raw(&self) -> *mut sys::ib_ah {
        self.raw.as_ptr()
    }

    #[inline]
    pub(crate) fn is_for(&self, port: &Port) -> bool {
        (self.port.raw_device(), self.port.number()) == (port.raw_device(), port.number())
    }

    /// Where a C handle leads. Works in any context.
    ///
    /// # Safety
    ///
    /// `raw` must be a valid handle.
    #[inline]
    #[doc(hidden)]
    pub unsafe fn destination(raw: *mut sys::ib_ah) -> Destination {
        let mut attributes: sys::rdma_ah_attr = pin_init::zeroed();
        // SAFETY: The caller vouches for the handle, which holds its source GID. Every member of
        // the unions is plain data that was zeroed above.
        unsafe {
            attributes.type_ = (*raw).type_;
            if sys::rdma_query_ah(raw, &raw mut attributes) != 0 {
                return Destination::Unknown;
            }
            if u32::from(attributes.ah_flags) & sys::IB_AH_GRH != 0 {
                return match (*raw).sgid_attr.as_ref() {
                    Some(source) => Destination::Global(Gids {
                        local: source.gid.raw,
                        remote: attributes.grh.dgid.raw,
                    }),
                    None => Destination::Unknown,
                };
            }
            let route = attributes.__bindgen_anon_1;
            let (lid, path_bits) = match attributes.type_ {
                sys::RDMA_AH_ATTR_TYPE_OPA => (route.opa.dlid, route.opa.src_path_bits),
                _ => (route.ib.dlid.into(), route.ib.src_path_bits),
            };
            Destination::Local { lid, path_bits }
        }
    }
}

impl Drop for Ah {
    fn drop(&mut self) {
        // SAFETY: By the invariant it is valid, and every send that used it held a reference.
        unsafe { sys::rdma_helper_destroy_ah(self.as_raw()) }
    }
}

/// The latest address handle, since the next send usually goes to the same port.
///
/// One with a GRH is never kept: it would pin a GID and, on RoCE, freeze a MAC address. Nor is one
/// of an OPA port, which freezes an MTU that the fabric manager may change.
#[derive(Default)]
#[doc(hidden)]
pub struct AhCache(Option<(Address, Arc<Ah>)>);

#[doc(hidden)]
impl AhCache {
    /// The handle for `address`, if it is the one kept.
    #[inline]
    pub fn get(&self, address: &Address) -> Option<Arc<Ah>> {
        let (kept, ah) = self.0.as_ref().filter(|_| address.global.is_none())?;
        let route = |address: &Address| (address.lid, address.sl, address.path_bits);
        (route(kept) == route(address)).then(|| ah.clone())
    }

    /// Keeps `ah` if it may be kept. Dropping the result may sleep.
    pub fn put(&mut self, address: &Address, ah: &Arc<Ah>) -> impl Sized {
        let stays_valid = address.global.is_none() && !ah.port.is_opa();
        stays_valid.then(|| self.0.replace((*address, ah.clone())))
    }
}
