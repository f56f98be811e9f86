// SPDX-License-Identifier: GPL-2.0

//! MADs as bytes, with names for their fields. Nothing is validated: tests need bad MADs too.

use std::fmt;
use std::ops::{Deref, DerefMut};

pub mod class {
    pub const SM: u8 = 0x01;
    pub const SA: u8 = 0x03;
    pub const PERF: u8 = 0x04;
    pub const BOARD: u8 = 0x05;
    pub const DEVICE: u8 = 0x06;
    pub const CM: u8 = 0x07;
    /// A vendor class without an OUI, which Mellanox's drivers offer to their firmware.
    pub const VENDOR_FIRMWARE: u8 = 0x0a;
    /// The first vendor class that has an OUI and RMPP.
    pub const VENDOR: u8 = 0x30;
    pub const DIRECTED: u8 = 0x81;

    /// The QP that carries a class.
    pub fn qp(class: u8) -> u32 {
        u32::from(class != SM && class != DIRECTED)
    }

    /// Where the data starts: after the headers that each RMPP segment repeats.
    pub fn data_offset(class: u8) -> usize {
        match class {
            SA => 56,
            DEVICE | 0x10 | 0x12 => 64,
            0x30..=0x4f => 40,
            _ => 24,
        }
    }
}

pub mod method {
    pub const GET: u8 = 0x01;
    pub const SET: u8 = 0x02;
    pub const SEND: u8 = 0x03;
    pub const TRAP: u8 = 0x05;
    pub const REPORT: u8 = 0x06;
    pub const TRAP_REPRESS: u8 = 0x07;
    pub const GET_TABLE: u8 = 0x12;
    pub const GET_MULTI: u8 = 0x14;
    /// The bit that marks a response.
    pub const RESPONSE: u8 = 0x80;
    pub const GET_RESP: u8 = 0x81;
}

pub mod attr {
    pub const CLASS_PORT_INFO: u16 = 0x01;
    pub const NOTICE: u16 = 0x02;
    pub const NODE_INFO: u16 = 0x11;
    pub const PORT_INFO: u16 = 0x15;
    /// The loopback's SMA leaves this to the agents, as real ones do.
    pub const SM_INFO: u16 = 0x20;
}

pub mod rmpp {
    pub const DATA: u8 = 1;
    pub const ACK: u8 = 2;
    pub const STOP: u8 = 3;
    pub const ABORT: u8 = 4;

    pub const ACTIVE: u8 = 1;
    pub const FIRST: u8 = 2;
    pub const LAST: u8 = 4;
}

pub const MAD_LEN: usize = 256;
pub const OPA_MAD_LEN: usize = 2048;
/// The base version of OPA MADs, and the class version of OPA SMPs.
pub const OPA: u8 = 0x80;
pub const PERMISSIVE: u16 = 0xffff;
/// The status bit of a directed-route SMP on its way back.
pub const RETURNING: u16 = 0x8000;
/// The status for an unsupported method or attribute.
pub const UNSUPPORTED: u16 = 0x000c;

/// One MAD, or a whole RMPP message.
#[derive(Clone, PartialEq, Eq)]
pub struct Mad(pub Vec<u8>);

macro_rules! fields {
    ($($get:ident, $with:ident: $type:ty = $at:expr;)*) => {$(
        pub fn $get(&self) -> $type {
            <$type>::from_be_bytes(*self[$at..].first_chunk().unwrap())
        }

        pub fn $with(self, value: $type) -> Self {
            self.with_bytes($at, &value.to_be_bytes())
        }
    )*};
}

impl Mad {
    fields! {
        base_version, with_base_version: u8 = 0;
        class, with_class: u8 = 1;
        version, with_version: u8 = 2;
        method, with_method: u8 = 3;
        status, with_status: u16 = 4;
        hop_pointer, with_hop_pointer: u8 = 6;
        hop_count, with_hop_count: u8 = 7;
        tid, with_tid: u64 = 8;
        attr, with_attr: u16 = 16;
        modifier, with_modifier: u32 = 20;
        m_key, with_m_key: u64 = 24;
        dr_slid, with_dr_slid: u16 = 32;
        dr_dlid, with_dr_dlid: u16 = 34;
        opa_dr_slid, with_opa_dr_slid: u32 = 32;
        opa_dr_dlid, with_opa_dr_dlid: u32 = 36;
        rmpp_version, with_rmpp_version: u8 = 24;
        rmpp_type, with_rmpp_type: u8 = 25;
        rmpp_flags, with_rmpp_flags: u8 = 26;
        rmpp_status, with_rmpp_status: u8 = 27;
        segment, with_segment: u32 = 28;
        payload_len, with_payload_len: u32 = 32;
        window, with_window: u32 = 32;
        oui, with_oui: u32 = 36;
    }

    /// A MAD of class version 1 for attribute SMInfo, which no driver answers.
    pub fn new(class: u8, method: u8) -> Self {
        let mad = Self(vec![0; MAD_LEN]).with_bytes(0, &[1, class, 1, method]);
        match class {
            0x30..=0x4f => mad.with_oui(crate::OUI),
            _ => mad,
        }
        .with_attr(attr::SM_INFO)
    }

    /// A Get that leaves by these ports, with both ends permissive.
    pub fn directed(path: &[u8]) -> Self {
        Self::new(class::DIRECTED, method::GET)
            .with_hop_count(path.len() as u8)
            .with_dr_slid(PERMISSIVE)
            .with_dr_dlid(PERMISSIVE)
            .with_bytes(129, path)
    }

    /// The OPA form of [`Mad::directed`].
    pub fn opa_directed(path: &[u8]) -> Self {
        Self::new(class::DIRECTED, method::GET)
            .with_base_version(OPA)
            .with_version(OPA)
            .with_hop_count(path.len() as u8)
            .with_opa_dr_slid(u32::MAX)
            .with_opa_dr_dlid(u32::MAX)
            .with_bytes(41, path)
    }

    pub fn with_bytes(mut self, at: usize, bytes: &[u8]) -> Self {
        self[at..at + bytes.len()].copy_from_slice(bytes);
        self
    }

    /// Cut short, or padded with zeros.
    pub fn with_len(mut self, len: usize) -> Self {
        self.0.resize(len, 0);
        self
    }

    /// With `len` bytes after the class's headers, in a pattern that shows misplaced segments.
    pub fn with_data(self, len: usize) -> Self {
        let offset = class::data_offset(self.class());
        let mut mad = self.with_len(offset);
        mad.0.extend((0..len).map(|i| (i % 251 + 1) as u8));
        mad
    }

    /// What follows the class's headers.
    pub fn data(&self) -> &[u8] {
        &self[class::data_offset(self.class())..]
    }

    /// An RMPP message with `len` bytes of data.
    pub fn with_rmpp_data(self, len: usize) -> Self {
        self.with_bytes(24, &[1, rmpp::DATA, rmpp::ACTIVE])
            .with_data(len)
    }

    /// The return path of a directed-route SMP, from hop 0.
    pub fn return_path(&self) -> &[u8] {
        &self[if self.version() == OPA { 104 } else { 192 }..][..64]
    }

    /// The answer to this request, with the same contents.
    pub fn response(&self) -> Self {
        let method = match self.method() {
            method::SET => method::GET_RESP,
            method => method | method::RESPONSE,
        };
        let status = if self.class() == class::DIRECTED {
            RETURNING
        } else {
            0
        };
        self.clone().with_method(method).with_status(status)
    }

    /// The packets of this RMPP message.
    pub fn segments(&self) -> Vec<Self> {
        let size = if self.base_version() == OPA {
            OPA_MAD_LEN
        } else {
            MAD_LEN
        };
        let offset = class::data_offset(self.class());
        let count = self.data().len().div_ceil(size - offset).max(1);
        let mut chunks = self.data().chunks(size - offset);
        let segment = |number| {
            let chunk = chunks.next().unwrap_or_default();
            let (mut flags, mut payload) = (rmpp::ACTIVE, 0);
            if number == 1 {
                flags |= rmpp::FIRST;
                payload = count * (offset - 36) + self.data().len();
            }
            if number == count {
                flags |= rmpp::LAST;
                payload = offset - 36 + chunk.len();
            }
            Self([&self[..offset], chunk].concat())
                .with_len(size)
                .with_rmpp_flags(flags)
                .with_segment(number as u32)
                .with_payload_len(payload as u32)
        };
        (1..=count).map(segment).collect()
    }

    /// An RMPP control packet that answers this one.
    pub fn control(&self, kind: u8, status: u8) -> Self {
        Self(self[..class::data_offset(self.class())].to_vec())
            .with_len(MAD_LEN)
            .with_method(self.method() ^ method::RESPONSE)
            .with_bytes(24, &[1, kind, rmpp::ACTIVE, status])
            .with_segment(0)
            .with_window(0)
    }

    /// An ACK of this packet's transfer up to `segment`, which allows sending up to `window`.
    pub fn ack(&self, segment: u32, window: u32) -> Self {
        self.control(rmpp::ACK, 0)
            .with_segment(segment)
            .with_window(window)
    }
}

impl Deref for Mad {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Mad {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

/// The length, then the start in hexadecimal words, without trailing zeros.
impl fmt::Debug for Mad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes:", self.len())?;
        let end = self
            .iter()
            .rposition(|&byte| byte != 0)
            .map_or(0, |last| last + 1);
        for (i, byte) in self[..end.min(MAD_LEN)].iter().enumerate() {
            write!(f, "{}{byte:02x}", if i % 4 == 0 { " " } else { "" })?;
        }
        Ok(())
    }
}
