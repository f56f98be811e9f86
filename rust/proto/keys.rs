// SPDX-License-Identifier: GPL-2.0

//! Where MADs carry keys. Captures, listeners and tracepoints all mask by this one table.

use crate::wire::{attribute::NOTICE, class, Mad, OPA_VERSION};
use core::ops::Range;
use zerocopy::{FromBytes, IntoBytes};

const CONGESTION: u8 = 0x21;
/// The trap that quotes a wrong M_Key, which may be right elsewhere.
const BAD_M_KEY: [u8; 2] = 256u16.to_be_bytes();
/// Where the SA's header gives the distance between records, in units of 8 bytes.
const SA_STRIDE: usize = 44;
/// Where the attribute of an Omni-Path directed SMP starts.
const OPA_DIRECTED_DATA: usize = 176;

/// The key in the header of a class.
fn header_key(class: u8) -> Option<Range<usize>> {
    match class {
        class::SA => Some(36..44),
        // The vendor classes are those of NVIDIA's VS_Key, AM_Key and N2N_Key.
        class::SM | class::SM_DIRECTED | class::BASEBOARD | CONGESTION | 0x0a..=0x0c => {
            Some(24..32)
        }
        _ => None,
    }
}

/// The key in an attribute, and for the SA's records their size in a table.
fn attribute_key(class: u8, attribute: u16) -> Option<(Range<usize>, usize)> {
    Some(match (class, attribute) {
        (class::SM | class::SM_DIRECTED, 0x15) => (0..8, 0), // PortInfo
        (class::SM | class::SM_DIRECTED, 0x20) => (8..16, 0), // SMInfo
        (class::SM | class::SM_DIRECTED | class::SA, NOTICE) => (24..32, 80),
        (class::SA, 0x12) => (4..12, 72),      // PortInfoRecord
        (class::SA, 0x18) => (12..20, 32),     // SMInfoRecord
        (class::SA, 0x31) => (32..48, 176),    // ServiceRecord
        (class::SA, 0x3b) => (0..16, 80),      // ServiceAssociationRecord
        (class::BASEBOARD, 0x10) => (0..8, 0), // BKeyInfo
        (CONGESTION, 0x12) => (0..8, 0),       // CongestionKeyInfo
        // Their notices quote a wrong key among the details.
        (class::BASEBOARD | CONGESTION, NOTICE) => (10..64, 0),
        _ => return None,
    })
}

/// Where the keys of one message lie.
#[derive(Clone, Debug)]
pub struct Mask {
    header: Range<usize>,
    /// Where the first record starts, the distance to each next one, and the key within each.
    start: usize,
    stride: usize,
    key: Range<usize>,
}

impl Mask {
    /// The mask of the message that `mad` starts or is a segment of, if its class has keys.
    pub fn of(mad: &Mad) -> Option<Self> {
        let (header, bytes) = (&mad.header, mad.as_bytes());
        let mut mask = Self {
            header: header_key(header.class)?,
            start: class::attribute_offset(header.class),
            stride: usize::MAX,
            key: 0..0,
        };
        let Some((key, size)) = attribute_key(header.class, header.attribute.get()) else {
            return Some(mask);
        };
        let quotes_no_key = header.attribute.get() == NOTICE
            && (class::is_smp(header.class) || header.class == class::SA)
            && !bytes.get(mask.start..)?.get(4..)?.starts_with(&BAD_M_KEY);
        if header.base_version == OPA_VERSION {
            // Omni-Path lays these attributes out differently, so all but the route goes.
            mask.start = match (header.class, header.class_version) {
                (class::SM_DIRECTED, OPA_VERSION) => OPA_DIRECTED_DATA,
                _ => mask.header.end,
            };
            mask.key = 0..usize::MAX;
        } else if !quotes_no_key {
            if header.class == class::SA {
                let words = u16::from_be_bytes(*bytes.get(SA_STRIDE..)?.first_chunk()?);
                match usize::from(words).saturating_mul(8) {
                    stride if stride >= key.end => mask.stride = stride,
                    _ if mad.is_rmpp() => mask.stride = size,
                    _ => {}
                }
            }
            mask.key = key;
        }
        Some(mask)
    }

    /// Zeroes the keys in `bytes`, which lie at `offset` in the whole message. There the headers
    /// stand once, and the records of a table run on from one segment into the next.
    pub fn apply(&self, offset: usize, bytes: &mut [u8]) {
        for (byte, at) in bytes.iter_mut().zip(offset..) {
            let in_record = (at.checked_sub(self.start)).and_then(|at| at.checked_rem(self.stride));
            if self.header.contains(&at) || in_record.is_some_and(|at| self.key.contains(&at)) {
                *byte = 0;
            }
        }
    }
}

/// Zeroes the keys in one packet, which must be padded to the size of a MAD.
pub fn mask(packet: &mut [u8]) -> Option<()> {
    let (mad, _) = Mad::ref_from_prefix(packet).ok()?;
    let (mask, headers) = (Mask::of(mad)?, class::data_offset(mad.header.class));
    let earlier = match mad.is_rmpp() {
        true => mad.rmpp.segment.get().saturating_sub(1) as usize,
        false => 0,
    };
    let (head, data) = packet.split_at_mut_checked(headers)?;
    mask.apply(0, head);
    mask.apply(
        earlier.saturating_mul(data.len()).saturating_add(headers),
        data,
    );
    Some(())
}
