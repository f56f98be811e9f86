// SPDX-License-Identifier: GPL-2.0

//! Where MADs carry management keys, so that a capture can leave them out.

use crate::wire::{attribute, class, Mad, OPA_VERSION};
use core::ops::Range;
use zerocopy::FromBytes;

const CONGESTION_CLASS: u8 = 0x21;
/// Attributes of SMPs, and the SA's records of them.
const PORT_INFO: u16 = 0x15;
const SM_INFO: u16 = 0x20;
const PORT_INFO_RECORD: u16 = 0x12;
const SM_INFO_RECORD: u16 = 0x18;
/// Where the attribute starts.
const SMP_DATA: usize = 64;
const SA_DATA: usize = class::data_offset(class::SA);
/// The trap that quotes a wrong M_Key, which may be right elsewhere.
const BAD_M_KEY: [u8; 2] = 256u16.to_be_bytes();

/// Zeroes every M_Key and SM_Key in a packet, and the keys of the classes that follow the M_Key's
/// pattern. The packet must be padded to the size of a MAD.
pub fn mask(packet: &mut [u8]) -> Option<()> {
    let (mad, _) = Mad::ref_from_prefix(packet).ok()?;
    let (header, is_rmpp, segment) = (mad.header, mad.is_rmpp(), mad.rmpp.segment.get());
    let (own_key, data) = match header.class {
        class::SM | class::SM_DIRECTED => (24..32, SMP_DATA),
        class::SA => (36..44, SA_DATA),
        // The vendor classes are those of NVIDIA's VS_Key, AM_Key and N2N_Key.
        class::BASEBOARD | CONGESTION_CLASS | 0x0a..=0x0c => return clear(packet, 24..32),
        _ => return Some(()),
    };
    let end = own_key.end;
    clear(packet, own_key)?;

    let key = match (header.class == class::SA, header.attribute.get()) {
        (_, attribute::NOTICE) => 24..32,
        (false, PORT_INFO) => 0..8,
        (false, SM_INFO) => 8..16,
        (true, PORT_INFO_RECORD) => 4..12,
        (true, SM_INFO_RECORD) => 12..20,
        _ => return Some(()),
    };
    if header.base_version == OPA_VERSION {
        // Omni-Path lays these attributes out differently, so all that follows the key goes.
        return clear(packet, end..packet.len());
    }
    let (head, data) = packet.split_at_mut_checked(data)?;
    if header.attribute.get() == attribute::NOTICE && data.get(4..6)? != BAD_M_KEY {
        return Some(());
    }
    // The records of a table run on from one segment into the next.
    let words = u16::from_be_bytes(*head.get(44..)?.first_chunk()?);
    let (stride, before) = match is_rmpp && words != 0 {
        true => (
            usize::from(words).saturating_mul(8),
            (segment.saturating_sub(1) as usize).saturating_mul(data.len()),
        ),
        false => (usize::MAX, 0),
    };
    for (at, byte) in data.iter_mut().enumerate() {
        if key.contains(&before.saturating_add(at).checked_rem(stride)?) {
            *byte = 0;
        }
    }
    Some(())
}

fn clear(packet: &mut [u8], range: Range<usize>) -> Option<()> {
    packet.get_mut(range).map(|key| key.fill(0))
}
