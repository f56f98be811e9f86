// SPDX-License-Identifier: GPL-2.0

//! Requests of subnet management (IBA 14.2.1), and its attributes (IBA 14.2.5).

use crate::wire::{class, Mad};
use zerocopy::{
    byteorder::big_endian::{U16, U32, U64},
    IntoBytes as _,
};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

/// The most hops of a directed route.
pub const MAX_HOPS: usize = 63;
/// The size of an SMP's attribute.
pub const DATA_SIZE: usize = 64;
/// Where a directed SMP has its DrSLID and DrDLID, and its first hop.
const DIRECTED_LIDS: core::ops::Range<usize> = 32..36;
const FIRST_HOP: usize = 129;

/// Makes a request leave each node by the next of `ports`, unless they are too many.
#[must_use]
pub fn direct(smp: &mut Mad, ports: &[u8]) -> Option<()> {
    let path = smp
        .as_mut_bytes()
        .get_mut(FIRST_HOP..)?
        .get_mut(..MAX_HOPS)?;
    path.get_mut(..ports.len())?.copy_from_slice(ports);
    smp.as_mut_bytes().get_mut(DIRECTED_LIDS)?.fill(0xff);
    smp.header.class = class::SM_DIRECTED;
    smp.header.class_specific = [0, ports.len() as u8];
    Some(())
}

crate::attributes!(class::SM, 1: NodeDescription = 0x10, NodeInfo = 0x11, PortInfo = 0x15);

/// Text from a node, padded with zeros.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct NodeDescription(pub [u8; 64]);

/// Escapes all but printable ASCII, as the node chooses the bytes.
impl core::fmt::Display for NodeDescription {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        let text = self.0.split(|&byte| byte == 0).next().unwrap_or_default();
        core::fmt::Display::fmt(&text.escape_ascii(), f)
    }
}

/// What a node is, seen from the port by which the request came.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct NodeInfo {
    /// The base version and the class version.
    pub versions: [u8; 2],
    /// 1 for a CA, 2 for a switch and 3 for a router.
    pub kind: u8,
    /// How many ports it has.
    pub ports: u8,
    /// The GUID of the system that holds it.
    pub system_guid: U64,
    /// Its GUID.
    pub node_guid: U64,
    /// The GUID of that port.
    pub port_guid: U64,
    /// The size of its P_Key tables.
    pub partitions: U16,
    /// Its maker's number for the device.
    pub device_id: U16,
    /// The device's revision.
    pub revision: U32,
    /// The number of that port.
    pub local_port: u8,
    /// Its maker's OUI.
    pub vendor: [u8; 3],
}

impl NodeInfo {
    /// Whether it passes directed SMPs on.
    pub fn is_switch(&self) -> bool {
        self.kind == 2
    }
}

/// The state of the port that the modifier names.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct PortInfo {
    /// The key that guards the port.
    pub m_key: U64,
    /// The upper half of its GIDs.
    pub subnet_prefix: U64,
    /// Its base LID.
    pub lid: U16,
    /// Its SM's LID.
    pub sm_lid: U16,
    /// The capability mask.
    pub capabilities: U32,
    /// The diagnostic code.
    pub diagnostic: U16,
    /// The lease of the M_Key, in seconds.
    pub lease: U16,
    /// The port by which the request came.
    pub local_port: u8,
    /// The link widths that are enabled, supported and active.
    pub widths: [u8; 3],
    /// The supported speeds, and the logical state in the low four bits.
    pub speeds_and_state: u8,
    /// The rest, from the physical state on.
    pub rest: [u8; 31],
}

impl PortInfo {
    /// The logical state: 1 is down, 2 initializing, 3 armed and 4 active.
    pub fn state(&self) -> u8 {
        self.speeds_and_state & 0xf
    }

    /// Whether SMPs can cross its link.
    pub fn is_up(&self) -> bool {
        self.state() > 1
    }
}

const _: () = assert!(size_of::<NodeInfo>() == 40 && size_of::<PortInfo>() == 64);
