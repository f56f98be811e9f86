// SPDX-License-Identifier: GPL-2.0

//! The headers that all MADs share (IBA 13.4), and the first checks on a received one.

use crate::stats::Reason;
use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The size of an InfiniBand MAD.
pub const MAD_SIZE: usize = 256;
/// The largest Omni-Path MAD.
pub const OPA_MAD_SIZE: usize = 2048;
/// The size of [`Header`].
pub const HEADER_SIZE: usize = 24;
/// The size of [`Header`] and [`RmppHeader`] together.
pub const RMPP_HEADER_SIZE: usize = 36;
/// The base version of InfiniBand MADs.
pub const BASE_VERSION: u8 = 1;
/// The base version of Omni-Path MADs, and the class version of its SMPs.
pub const OPA_VERSION: u8 = 0x80;
/// The LID that every port accepts.
pub const PERMISSIVE_LID: u16 = 0xffff;

/// Management classes.
pub mod class {
    /// Subnet management, routed by LID.
    pub const SM: u8 = 0x01;
    /// Subnet administration.
    pub const SA: u8 = 0x03;
    /// Performance management.
    pub const PERFORMANCE: u8 = 0x04;
    /// Baseboard management.
    pub const BASEBOARD: u8 = 0x05;
    /// Device management.
    pub const DEVICE_MANAGEMENT: u8 = 0x06;
    /// Communication management.
    pub const CM: u8 = 0x07;
    /// Device administration.
    pub const DEVICE_ADMINISTRATION: u8 = 0x10;
    /// Boot information service.
    pub const BOOT_INFORMATION: u8 = 0x12;
    /// Subnet management, by directed route.
    pub const SM_DIRECTED: u8 = 0x81;

    /// Whether the class travels on QP0.
    #[inline]
    pub const fn is_smp(class: u8) -> bool {
        matches!(class, SM | SM_DIRECTED)
    }

    /// Whether the class is a vendor's, with an OUI in each MAD.
    #[inline]
    pub const fn has_oui(class: u8) -> bool {
        matches!(class, 0x30..=0x4f)
    }

    /// The size of the headers that every RMPP segment repeats, or of the common header.
    #[inline]
    pub const fn data_offset(class: u8) -> usize {
        // Every packet asks several times, and kernel code may not use jump tables.
        #[allow(clippy::indexing_slicing)] // A `u8` cannot miss a table of 256.
        const OFFSETS: &[u8; 256] = &{
            let (mut offsets, mut class) = ([0; 256], 0);
            while class < offsets.len() {
                offsets[class] = match class as u8 {
                    SA => 56,
                    DEVICE_MANAGEMENT | DEVICE_ADMINISTRATION | BOOT_INFORMATION => 64,
                    class if has_oui(class) => 40,
                    _ => super::HEADER_SIZE as u8,
                };
                class += 1;
            }
            offsets
        };
        #[allow(clippy::indexing_slicing)] // Likewise.
        let offset = OFFSETS[class as usize];
        offset as usize
    }

    /// Where the attribute starts, after whatever headers the class has.
    pub const fn attribute_offset(class: u8) -> usize {
        match class {
            CM | 0x09..=0x0f => super::HEADER_SIZE,
            _ if has_rmpp(class) => data_offset(class),
            _ => 64,
        }
    }

    /// Whether the class has an RMPP header.
    #[inline]
    pub const fn has_rmpp(class: u8) -> bool {
        data_offset(class) > super::HEADER_SIZE
    }
}

/// Methods.
pub mod method {
    /// Reads an attribute.
    pub const GET: u8 = 0x01;
    /// Writes an attribute.
    pub const SET: u8 = 0x02;
    /// A datagram that needs no response.
    pub const SEND: u8 = 0x03;
    /// An event, sent to its manager.
    pub const TRAP: u8 = 0x05;
    /// An event, passed on to a subscriber.
    pub const REPORT: u8 = 0x06;
    /// Stops a repeating trap.
    pub const TRAP_REPRESS: u8 = 0x07;
    /// Reads every matching SA record.
    pub const GET_TABLE: u8 = 0x12;
    /// The bit that marks a response.
    pub const RESPONSE: u8 = 0x80;
    /// Answers [`GET`] and [`SET`].
    pub const GET_RESPONSE: u8 = GET | RESPONSE;
}

/// Bits and values of the status field.
pub mod status {
    /// The responder discarded the request for now.
    pub const BUSY: u16 = 0x0001;
    /// The response is a ClassPortInfo that names another address.
    pub const REDIRECT: u16 = 0x0002;
    /// The responder lacks this version of the class.
    pub const BAD_VERSION: u16 = 0x0004;
    /// The responder lacks this method.
    pub const BAD_METHOD: u16 = 0x0008;
    /// The responder lacks this method and attribute.
    pub const UNSUPPORTED: u16 = 0x000c;
    /// A field of the attribute, or the modifier, is invalid.
    pub const INVALID: u16 = 0x001c;
    /// A directed SMP is on its way back.
    pub const RETURNING: u16 = 0x8000;
}

/// Attributes that all classes share.
pub mod attribute {
    /// SMInfo, in the SM's classes.
    pub const SM_INFO: u16 = 0x0020;
    /// What a class supports at a port, and where it is served.
    pub const CLASS_PORT_INFO: u16 = 0x0001;
    /// The content of a Trap or a Report.
    pub const NOTICE: u16 = 0x0002;
    /// A subscription to notices.
    pub const INFORM_INFO: u16 = 0x0003;
    /// In the CM's class, the reply to a connection request.
    pub const CM_REP: u16 = 0x0013;
}

/// The common MAD header.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    /// [`BASE_VERSION`] or [`OPA_VERSION`].
    pub base_version: u8,
    /// See [`class`].
    pub class: u8,
    /// The version of the class.
    pub class_version: u8,
    /// See [`method`].
    pub method: u8,
    /// See [`status`].
    pub status: U16,
    /// In a directed SMP, the hop pointer and the hop count.
    pub class_specific: [u8; 2],
    /// The transaction id. The upper half names the agent that made the request.
    pub tid: U64,
    /// What the MAD is about.
    pub attribute: U16,
    /// Zero.
    pub reserved: U16,
    /// Selects among the instances of the attribute.
    pub modifier: U32,
}

impl Header {
    /// Whether the MAD answers another, and so is routed by its TID.
    #[inline]
    pub fn is_response(&self) -> bool {
        self.method & method::RESPONSE != 0
            || self.method == method::TRAP_REPRESS
            || (self.class == class::BASEBOARD && self.modifier.get() & 1 != 0)
    }

    /// The header of the response to this request, with status 0.
    pub fn response(mut self) -> Self {
        match self.method {
            method::SET => self.method = method::GET_RESPONSE,
            method::TRAP => self.method = method::TRAP_REPRESS,
            method::SEND if self.class == class::BASEBOARD => self.modifier |= 1,
            _ => self.method |= method::RESPONSE,
        }
        self.status.set(0);
        self
    }

    /// The status, without the direction bit of a directed SMP.
    pub fn plain_status(&self) -> u16 {
        match self.class {
            class::SM_DIRECTED => self.status.get() & !status::RETURNING,
            _ => self.status.get(),
        }
    }

    /// The id of the agent that began the transaction.
    #[inline]
    pub fn agent_id(&self) -> u32 {
        (self.tid.get() >> 32) as u32
    }

    /// Marks the transaction as begun by agent `id`.
    #[inline]
    pub fn set_agent_id(&mut self, id: u32) {
        self.tid
            .set((u64::from(id) << 32) | (self.tid.get() & 0xffff_ffff));
    }
}

/// The RMPP header (IBA 13.6.2). [`crate::rmpp`] gives it meaning.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned)]
#[repr(C)]
pub struct RmppHeader {
    /// 1.
    pub version: u8,
    /// DATA, ACK, STOP or ABORT.
    pub kind: u8,
    /// The response time in the upper five bits, and the flags.
    pub flags: u8,
    /// Why a transfer is stopped or aborted.
    pub status: u8,
    /// The number of this segment, or of the last one received in order.
    pub segment: U32,
    /// The payload length in DATA, or the last segment of the window in an ACK.
    pub length_or_window: U32,
}

/// An InfiniBand MAD, or the first 256 bytes of an Omni-Path one.
#[derive(Clone, Debug, FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Mad {
    /// The common header.
    pub header: Header,
    /// An RMPP header in the classes that have one, and data in the others.
    pub rmpp: RmppHeader,
    /// The class's own header, and data.
    pub rest: [u8; MAD_SIZE - RMPP_HEADER_SIZE],
}

impl Mad {
    /// The vendor's OUI, or 0 in a class that has none.
    #[inline]
    pub fn oui(&self) -> u32 {
        let [_, a, b, c, ..] = self.rest;
        match class::has_oui(self.header.class) {
            true => u32::from_be_bytes([0, a, b, c]),
            false => 0,
        }
    }

    /// Whether the packet is part of an RMPP transfer.
    #[inline]
    pub fn is_rmpp(&self) -> bool {
        self.rmpp.is_active() && class::has_rmpp(self.header.class)
    }
}

/// The special QPs of a port.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Qp {
    /// QP0, for subnet management.
    Smi = 0,
    /// QP1, for every other class.
    Gsi = 1,
}

impl Qp {
    /// The QP that carries `class`.
    #[inline]
    pub const fn of(class: u8) -> Self {
        match class::is_smp(class) {
            true => Self::Smi,
            false => Self::Gsi,
        }
    }
}

/// Checks a packet of `len` bytes that arrived on `qp`.
#[inline]
pub fn validate(header: &Header, len: usize, qp: Qp, opa_port: bool) -> Result<(), Reason> {
    if len < HEADER_SIZE {
        Err(Reason::Short)
    } else if header.base_version != BASE_VERSION
        && !(opa_port && header.base_version == OPA_VERSION)
    {
        Err(Reason::BadVersion)
    } else if Qp::of(header.class) != qp {
        Err(Reason::WrongQp)
    } else if header.class == class::CM
        && header.method != method::SEND
        && header.attribute.get() != attribute::CLASS_PORT_INFO
    {
        Err(Reason::BadCm)
    } else {
        Ok(())
    }
}

/// Turns a request that nobody serves into its reply, and gives the reply's length.
///
/// Only Get and Set have one.
pub fn refuse(header: &mut Header) -> Option<usize> {
    if !matches!(header.method, method::GET | method::SET) {
        return None;
    }
    header.method = method::GET_RESPONSE;
    header.status.set(match header.class {
        class::SM_DIRECTED => status::UNSUPPORTED | status::RETURNING,
        _ => status::UNSUPPORTED,
    });
    Some(match (header.base_version, header.class) {
        (OPA_VERSION, class::SM_DIRECTED) => 176,
        (OPA_VERSION, class::SM) => 32,
        (OPA_VERSION, _) => HEADER_SIZE,
        _ => MAD_SIZE,
    })
}
