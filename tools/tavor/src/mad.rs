// SPDX-License-Identifier: GPL-2.0

//! Datagrams, and the layout of the MADs inside them (IBA volume 1, chapters 13 and 14).

use crate::bytes::Fields;

pub type Mad = [u8; 256];

/// The attribute data of an SMP.
pub type Block = [u8; 64];

pub const PERMISSIVE_LID: u16 = 0xffff;
pub const FIRST_MULTICAST_LID: u16 = 0xc000;
pub const DEFAULT_PKEY: u16 = 0xffff;
pub const GSI_QKEY: u32 = 0x8001_0000;
pub const GRH_SIZE: usize = 40;

/// The attribute that every class but the SM's has.
pub const CLASS_PORT_INFO: u16 = 0x01;

/// The bit of the method that marks a response.
pub const RESPONSE: u8 = 0x80;

/// The bit of a directed SMP's status that marks the way back.
pub const RETURNING: u16 = 0x8000;

/// Byte offsets in a MAD.
pub mod at {
    pub const BASE_VERSION: usize = 0;
    pub const CLASS: usize = 1;
    pub const CLASS_VERSION: usize = 2;
    pub const METHOD: usize = 3;
    pub const STATUS: usize = 4;
    pub const HOP_POINTER: usize = 6;
    pub const HOP_COUNT: usize = 7;
    pub const TID: usize = 8;
    pub const ATTRIBUTE: usize = 16;
    pub const MODIFIER: usize = 20;
    pub const M_KEY: usize = 24;
    pub const RMPP_TYPE: usize = 25;
    pub const RMPP_FLAGS: usize = 26;
    pub const DR_SLID: usize = 32;
    pub const DR_DLID: usize = 34;
    pub const DATA: usize = 64;
    pub const INITIAL_PATH: usize = 128;
    pub const RETURN_PATH: usize = 192;
}

pub mod class {
    pub const SM: u8 = 0x01;
    pub const ADMINISTRATION: u8 = 0x03;
    pub const PERFORMANCE: u8 = 0x04;
    pub const MELLANOX: u8 = 0x0a;
    pub const CONGESTION: u8 = 0x21;
    pub const PING: u8 = 0x32;
    pub const SYSSTAT: u8 = 0x33;
    pub const SM_DIRECTED: u8 = 0x81;

    pub fn is_sm(class: u8) -> bool {
        matches!(class, SM | SM_DIRECTED)
    }

    /// SA, device management, device administration, BIS and the second vendor range.
    pub fn has_rmpp(class: u8) -> bool {
        matches!(class, 0x03 | 0x06 | 0x10 | 0x12 | 0x30..=0x4f)
    }
}

pub mod method {
    pub const GET: u8 = 0x01;
    pub const SET: u8 = 0x02;
    pub const TRAP: u8 = 0x05;
    pub const TRAP_REPRESS: u8 = 0x07;
    pub const GET_RESPONSE: u8 = 0x81;
}

/// Why an agent refuses a request; the value is the response's status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    BadVersion = 0x04,
    Unsupported = 0x0c,
    BadValue = 0x1c,
}

/// A version 1 MAD with no data.
pub fn new(class: u8, method: u8, attribute: u16, tid: u64) -> Mad {
    let mut mad = [0; 256];
    mad.put(at::BASE_VERSION, &[1, class, 1, method]);
    mad.put64(at::TID, tid);
    mad.put16(at::ATTRIBUTE, attribute);
    mad
}

/// An unreliable datagram.
#[derive(Clone, Debug, Default)]
pub struct Packet {
    pub slid: u16,
    pub dlid: u16,
    pub sl: u8,
    pub grh: Option<[u8; GRH_SIZE]>,
    pub pkey: u16,
    pub solicited: bool,
    pub dest_qp: u32,
    pub qkey: u32,
    pub source_qp: u32,
    pub immediate: Option<u32>,
    pub payload: Vec<u8>,
}

impl Packet {
    /// A datagram between two QP0s or two QP1s, in the default partition.
    pub fn management(qp: u32, slid: u16, dlid: u16, payload: &[u8]) -> Self {
        Self {
            slid,
            dlid,
            pkey: DEFAULT_PKEY,
            dest_qp: qp,
            qkey: if qp == 0 { 0 } else { GSI_QKEY },
            source_qp: qp,
            payload: payload.to_vec(),
            ..Self::default()
        }
    }

    pub fn is_smp(&self) -> bool {
        self.dest_qp == 0
    }

    pub fn is_directed(&self) -> bool {
        self.is_smp()
            && self.payload.len() == size_of::<Mad>()
            && self.payload[at::CLASS] == class::SM_DIRECTED
    }

    pub fn is_multicast(&self) -> bool {
        (FIRST_MULTICAST_LID..PERMISSIVE_LID).contains(&self.dlid)
    }

    /// Bytes from the LRH to the ICRC, which is what the port counters count.
    pub fn wire_size(&self) -> usize {
        8 + self.grh.map_or(0, |grh| grh.len())
            + 12
            + 8
            + self.payload.len().next_multiple_of(4)
            + 4
    }
}

/// Whether two P_Keys may talk: the same partition, and at least one full member.
pub fn pkeys_match(a: u16, b: u16) -> bool {
    a & 0x7fff != 0 && (a ^ b) & 0x7fff == 0 && (a | b) & 0x8000 != 0
}
