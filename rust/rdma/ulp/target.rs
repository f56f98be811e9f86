// SPDX-License-Identifier: GPL-2.0

//! Where a request goes.

use crate::{
    address::{Address, Global},
    device::Port,
};
use kernel::prelude::*;
use mad_proto::{
    address::Gid,
    sa::{self, PathRecord},
};

/// The hop limit that Linux gives an IP packet.
const HOP_LIMIT: u8 = 64;

/// QP1 of another port.
///
/// # Examples
///
/// ```
/// use core::net::Ipv4Addr;
/// use mad_proto::sa::PathRecord;
/// use rdma::device::{GidEntry, Port};
/// use rdma::ulp::Target;
///
/// fn in_storage_partition(lid: u16) -> Target {
///     Target { pkey: 0x8001, ..Target::lid(lid) }
/// }
///
/// fn over_roce(own: &GidEntry, peer: Ipv4Addr) -> Target {
///     Target::gid(peer.to_ipv6_mapped().octets(), own.index)
/// }
///
/// fn as_the_sa_says(port: &Port, path: &PathRecord) -> Result<Target> {
///     Target::path(port, path)
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The port.
    pub address: Address,
    /// The partition to reach it in.
    pub pkey: u16,
}

impl Target {
    /// The port with this LID, in the default partition.
    pub fn lid(lid: u16) -> Self {
        Self {
            address: Address {
                lid,
                ..Address::default()
            },
            pkey: sa::DEFAULT_PKEY,
        }
    }

    /// The RoCE port with this GID, reached from an entry of [`Port::gids`], whose kind decides
    /// the framing. On InfiniBand, set the LID too.
    pub fn gid(gid: Gid, source_index: u8) -> Self {
        let mut target = Self::lid(0);
        target.address.global = Some(Global {
            gid,
            source_index,
            hop_limit: HOP_LIMIT,
            ..Global::default()
        });
        target
    }

    /// The end of a path that the SA has given, and that starts at `port`. It has a GRH if the path
    /// leaves the subnet or the port needs one, and is `ENOENT` if the port then lacks its GID.
    pub fn path(port: &Port, path: &PathRecord) -> Result<Self> {
        let [a, b, c, hop_limit, traffic_class] = path.routing;
        let mut target = Self::lid(path.destination_lid.get());
        (target.pkey, target.address.sl) = (path.pkey.get(), path.sl());
        let base_bits = u8::MAX.checked_shl(port.lmc().into()).unwrap_or(0);
        target.address.path_bits = path.source_lid.get() as u8 & !base_bits;
        if hop_limit > 1 || port.needs_grh() {
            let source = port.gids().find(|entry| entry.gid == path.source_gid);
            target.address.global = Some(Global {
                gid: path.destination_gid,
                source_index: source.ok_or(ENOENT)?.index,
                hop_limit,
                traffic_class,
                flow_label: u32::from_be_bytes([0, a & 0xf, b, c]),
            });
        }
        Ok(target)
    }
}
