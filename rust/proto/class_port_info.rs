// SPDX-License-Identifier: GPL-2.0

//! ClassPortInfo (IBA 13.4.8.1), the attribute by which every class describes itself at a port.

use crate::address::Gid;
use zerocopy::byteorder::big_endian::{U16, U32};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

/// What a class supports at a port, where it is served, and where its traps go.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct ClassPortInfo {
    /// The base version and the class version.
    pub versions: [u8; 2],
    /// What the class offers.
    pub capabilities: U16,
    /// What else it offers, and how soon it responds.
    pub more: MoreCapabilities,
    /// Where requests should go instead.
    pub redirect: Place,
    /// Where traps go.
    pub trap: Place,
}

impl ClassPortInfo {
    /// The SA's capability to take [`crate::sa::PortInfoRecord::MATCH_CAPABILITIES`].
    pub const MATCHES_CAPABILITIES: u16 = 1 << 13;
}

/// CapabilityMask2 and RespTimeValue, which share a word.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct MoreCapabilities(U32);

impl MoreCapabilities {
    /// Joins the low 27 bits of `capabilities` and the low 5 of `response_time`.
    pub fn new(capabilities: u32, response_time: u8) -> Self {
        Self(((capabilities << 5) | u32::from(response_time & 0x1f)).into())
    }

    /// The second capability mask.
    pub fn capabilities(self) -> u32 {
        self.0.get() >> 5
    }

    /// A response takes at most 4.096 microseconds, times two to the power of this.
    pub fn response_time(self) -> u8 {
        self.0.get() as u8 & 0x1f
    }
}

/// A QP that a [`ClassPortInfo`] names.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Place {
    /// The GID of its port, or zeros if packets need no GRH.
    pub gid: Gid,
    /// The traffic class in 8 bits, the service level in 4, and the flow label in 20.
    pub class_level_flow: U32,
    /// The LID of its port.
    pub lid: U16,
    /// The partition.
    pub pkey: U16,
    /// Its number in the low 24 bits. For traps, the rest is the hop limit.
    pub qp: U32,
    /// Its Q_Key.
    pub qkey: U32,
}

/// Omni-Path's form of [`ClassPortInfo`].
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct OpaClassPortInfo {
    /// The base version and the class version.
    pub versions: [u8; 2],
    /// What the class offers.
    pub capabilities: U16,
    /// What else it offers, and how soon it responds.
    pub more: MoreCapabilities,
    /// Where requests should go instead.
    pub redirect: OpaPlace,
    /// Where traps go.
    pub trap: OpaPlace,
    /// The partition of traps.
    pub trap_pkey: U16,
    /// The partition of redirected requests.
    pub redirect_pkey: U16,
    /// The service level of traps in the top five bits, and reserved ones.
    pub trap_level: U32,
}

/// A QP that an [`OpaClassPortInfo`] names.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct OpaPlace {
    /// The GID of its port.
    pub gid: Gid,
    /// The traffic class and the flow label.
    pub class_flow: U32,
    /// The LID of its port.
    pub lid: U32,
    /// Its number in the low 24 bits. The rest has the service level, or for traps the hop limit.
    pub qp: U32,
    /// Its Q_Key.
    pub qkey: U32,
}

const _: () = assert!(size_of::<ClassPortInfo>() == 72 && size_of::<OpaClassPortInfo>() == 80);
