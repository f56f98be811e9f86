// SPDX-License-Identifier: GPL-2.0

//! The table of senders, and the masking of keys.

use mad_proto::{
    address::Peer,
    keys,
    peers::{Peers, CAPACITY},
    wire::class,
};
use mad_sim::TestHeap;
use zerocopy::IntoBytes;

#[test]
fn a_new_flood_shows_among_old_floods_and_a_whole_subnet() {
    let peers = Peers::new(&TestHeap::default()).unwrap();
    for lid in 1..=2000 {
        (0..1000).for_each(|_| peers.count(Peer::Local(lid), class::SA));
    }
    let flooder = Peer::Global([7; 16]);
    for lid in 1..0xc000 {
        peers.count(Peer::Local(lid), class::CM);
        peers.count(flooder, class::SA);
    }
    let entries = (0..CAPACITY).filter_map(|index| peers.get(index));
    let (peer, class, packets) = entries.max_by_key(|entry| entry.2).unwrap();
    assert_eq!((peer, class), (flooder, class::SA));
    // Its first packets go uncounted, until the old floods have faded.
    assert!((0xb000..0xc000).contains(&packets), "{packets}");
    assert_eq!(peers.get(CAPACITY), None);
}

/// The bytes that masking clears in a filled packet with these fields.
fn cleared(class: u8, attribute: u16, fields: &[(usize, &[u8])]) -> Vec<usize> {
    let mut packet = [0xfe; 256];
    packet[..2].copy_from_slice(&[1, class]);
    packet[16..18].copy_from_slice(&attribute.to_be_bytes());
    for (at, bytes) in fields {
        packet[*at..][..bytes.len()].copy_from_slice(bytes);
    }
    let before = packet;
    keys::mask(&mut packet);
    (0..256).filter(|&at| packet[at] != before[at]).collect()
}

fn keys_at(starts: &[usize]) -> Vec<usize> {
    starts.iter().flat_map(|&at| at..at + 8).collect()
}

#[test]
fn keys_are_masked_and_nothing_else() {
    assert_eq!(cleared(class::SM_DIRECTED, 0x11, &[]), keys_at(&[24]));
    assert_eq!(cleared(class::SM, 0x15, &[]), keys_at(&[24, 64]));
    assert_eq!(cleared(class::SM, 0x20, &[]), keys_at(&[24, 72]));
    assert_eq!(cleared(class::SM, 2, &[(68, &[1, 0])]), keys_at(&[24, 88]));
    assert_eq!(cleared(class::SM, 2, &[(68, &[0, 128])]), keys_at(&[24]));
    assert_eq!(cleared(class::SA, 0x35, &[]), keys_at(&[36]));
    assert_eq!(cleared(class::PERFORMANCE, 0x12, &[]), []);
}

#[test]
fn f50_service_keys_and_the_keys_that_other_classes_set_are_masked() {
    assert_eq!(cleared(class::SA, 0x31, &[]), keys_at(&[36, 88, 96]));
    assert_eq!(cleared(class::SA, 0x3b, &[]), keys_at(&[36, 56, 64]));
    assert_eq!(cleared(class::BASEBOARD, 0x10, &[]), keys_at(&[24, 64]));
    assert_eq!(cleared(0x21, 0x12, &[]), keys_at(&[24, 64]));
    // A distance between records that is too short for the key hides none.
    assert_eq!(
        cleared(class::SA, 0x31, &[(44, &[0, 1])]),
        keys_at(&[36, 88, 96])
    );
}

#[test]
fn v17_a_whole_table_is_masked_like_its_segments() {
    let mut first = mad_sim::mad(class::SA, 0x92, 1);
    first.header.attribute.set(0x31);
    (first.rmpp.flags, first.rest[9]) = (1, 176 / 8);
    let mut table = vec![0xfe; 50 * 200];
    keys::Mask::of(&first).unwrap().apply(56, &mut table);
    for (at, &byte) in table.iter().enumerate() {
        assert_eq!(byte == 0, (32..48).contains(&(at % 176)), "byte {at}");
    }
    for (data, number) in table.chunks(200).zip(1..) {
        first.rmpp.segment.set(number);
        let mut packet = [&first.as_bytes()[..56], &[0xfe; 200]].concat();
        keys::mask(&mut packet);
        assert_eq!(&packet[56..], data);
    }
}

#[test]
fn keys_are_masked_in_every_record_of_a_table() {
    // Segment 2 of PortInfoRecords of 72 bytes starts 56 bytes into the third record.
    let fields: [(usize, &[u8]); 2] = [(26, &[1, 0, 0, 0, 0, 2]), (44, &[0, 9])];
    assert_eq!(
        cleared(class::SA, 0x12, &fields),
        keys_at(&[36, 76, 148, 220])
    );
}
