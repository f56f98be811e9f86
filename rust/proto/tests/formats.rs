// SPDX-License-Identifier: GPL-2.0

//! Headers and attributes, against literal bytes.

use mad_proto::{
    address::Peer,
    redirect::Redirect,
    report::{self, History, Novelty},
    rmpp::{Control, Layout, MAX_PAYLOAD},
    stats::Reason,
    trap,
    wire::{class, refuse, validate, Mad, Qp},
};
use mad_sim::{mad, Post};
use zerocopy::{FromZeros, IntoBytes};

/// A MAD that starts with `bytes`.
fn from_bytes(bytes: &[u8]) -> Mad {
    let mut mad = Mad::new_zeroed();
    mad.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
    mad
}

const VENDOR_SEGMENT: &[u8] = b"\x01\x30\x02\x81\x00\x0c\x05\x06\x00\x11\x22\x33\x44\x55\x66\x77\
    \x00\x35\x00\x00\x0a\x0b\x0c\x0d\x01\x01\xfb\x00\x00\x00\x00\x01\x00\x00\x01\xb8\xee\x00\x14\x05data";

#[test]
fn fields_are_big_endian_and_where_iba_puts_them() {
    let mut mad = from_bytes(VENDOR_SEGMENT);
    let (header, rmpp) = (mad.header, mad.rmpp);
    assert_eq!(
        (header.class, header.class_version, header.method),
        (0x30, 2, 0x81)
    );
    assert_eq!((header.status.get(), header.attribute.get()), (0x0c, 0x35));
    assert_eq!(
        (header.agent_id(), header.modifier.get()),
        (0x0011_2233, 0x0a0b_0c0d)
    );
    assert_eq!((rmpp.segment.get(), rmpp.length_or_window.get()), (1, 440));
    assert_eq!((mad.oui(), mad.is_rmpp()), (0x1405, true));
    mad.header.set_agent_id(0x00aa_bbcc);
    assert_eq!(&mad.as_bytes()[8..16], b"\x00\xaa\xbb\xcc\x44\x55\x66\x77");
    mad.header.class = 0x09;
    assert_eq!(
        (mad.oui(), mad.is_rmpp(), mad.as_bytes().len()),
        (0, false, 256)
    );
}

#[test]
fn k21_responses_are_known_by_method_or_baseboard_modifier() {
    for (class, method, modifier, expected) in [
        (3, 0x01, 1, false),
        (3, 0x81, 0, true),
        (1, 0x05, 0, false),
        (1, 0x07, 0, true),
        (5, 0x03, 2, false),
        (5, 0x03, 1, true),
    ] {
        let mut header = mad(class, method, 0).header;
        header.modifier.set(modifier);
        assert_eq!(header.is_response(), expected, "{header:?}");
    }
}

#[test]
fn r1_only_these_classes_have_rmpp() {
    let offsets = (0..=255).map(|class| (class, class::data_offset(class)));
    let expected = [(3, 56), (6, 64), (0x10, 64), (0x12, 64)].into_iter();
    let expected = expected.chain((0x30..0x50).map(|class| (class, 40)));
    assert!(offsets.filter(|&(_, offset)| offset != 24).eq(expected));
}

#[test]
fn d5_validation_names_the_fault() {
    // Base version, class, method, attribute, length, QP, and whether the port is Omni-Path.
    for (case, expected) in [
        ((1, 3, 1, 0, 24, Qp::Gsi, false), Ok(())),
        ((1, 3, 1, 0, 23, Qp::Gsi, false), Err(Reason::Short)),
        ((0, 3, 1, 0, 256, Qp::Gsi, true), Err(Reason::BadVersion)),
        (
            (0x80, 3, 1, 0, 256, Qp::Gsi, false),
            Err(Reason::BadVersion),
        ),
        ((0x80, 3, 1, 0, 2048, Qp::Gsi, true), Ok(())),
        ((1, 0x81, 1, 0, 256, Qp::Smi, false), Ok(())),
        ((1, 0x81, 1, 0, 256, Qp::Gsi, false), Err(Reason::WrongQp)),
        ((1, 1, 1, 0, 256, Qp::Gsi, false), Err(Reason::WrongQp)),
        ((1, 3, 1, 0, 256, Qp::Smi, false), Err(Reason::WrongQp)),
        ((1, 7, 3, 0x10, 256, Qp::Gsi, false), Ok(())),
        ((1, 7, 1, 1, 256, Qp::Gsi, false), Ok(())),
        ((1, 7, 1, 0x10, 256, Qp::Gsi, false), Err(Reason::BadCm)),
    ] {
        let (version, class, method, attribute, len, qp, opa) = case;
        let mut header = from_bytes(&[version, class, 1, method]).header;
        header.attribute.set(attribute);
        assert_eq!(validate(&header, len, qp, opa), expected, "{case:?}");
    }
}

#[test]
fn d8_only_get_and_set_are_refused_with_a_reply() {
    for (request, reply, len) in [
        ([1, 4, 1, 1, 0xff, 0xff], [1, 4, 1, 0x81, 0x00, 0x0c], 256),
        ([1, 0x81, 1, 2, 0, 0], [1, 0x81, 1, 0x81, 0x80, 0x0c], 256),
        (
            [0x80, 4, 0x80, 1, 0, 0],
            [0x80, 4, 0x80, 0x81, 0x00, 0x0c],
            24,
        ),
        (
            [0x80, 1, 0x80, 1, 0, 0],
            [0x80, 1, 0x80, 0x81, 0x00, 0x0c],
            32,
        ),
        (
            [0x80, 0x81, 0x80, 1, 0, 0],
            [0x80, 0x81, 0x80, 0x81, 0x80, 0x0c],
            176,
        ),
    ] {
        let mut header = from_bytes(&request).header;
        assert_eq!(refuse(&mut header), Some(len));
        assert_eq!(header.as_bytes()[..6], reply);
    }
    assert!((0..=255)
        .filter(|&method| refuse(&mut mad(4, method, 0).header).is_some())
        .eq(1..=2));
}

#[test]
fn a_local_trap_goes_to_a_known_sm_by_the_qp_of_its_class() {
    let header = |class| mad(class, 5, 0).header;
    assert!(trap::is_local(&header(1), 0));
    assert!(!trap::is_local(&header(1), 1) && !trap::is_local(&mad(1, 7, 0).header, 0));
    assert_eq!(trap::route(&header(1), 2, 1), Ok(Qp::Smi));
    assert_eq!(trap::route(&header(4), 2, 1), Ok(Qp::Gsi));
    assert_eq!(trap::route(&header(0x81), 2, 1), Err(Reason::TrapDirected));
    assert_eq!(trap::route(&header(1), 2, 0), Err(Reason::TrapNoSm));
    assert_eq!(trap::route(&header(1), 0, 1), Err(Reason::TrapNoSm));
}

#[test]
fn f14_payload_lengths_count_from_the_end_of_the_rmpp_header() {
    // The flags and the payload length of each segment.
    let cases: [(usize, &[(u8, u32)]); 7] = [
        (0, &[(7, 20)]),
        (1, &[(7, 21)]),
        (199, &[(7, 219)]),
        (200, &[(7, 220)]),
        (201, &[(3, 241), (5, 21)]),
        (400, &[(3, 440), (5, 220)]),
        (401, &[(3, 461), (1, 0), (5, 21)]),
    ];
    for (len, segments) in cases {
        let post = Post::new(1, mad(class::SA, 0x92, 0)).carrying(vec![1; len]);
        assert_eq!(post.layout().unwrap().count() as usize, segments.len());
        for (number, (flags, length)) in (1..).zip(segments) {
            let expected = [[1, 1, *flags, 0], [0, 0, 0, number], length.to_be_bytes()];
            assert_eq!(
                post.segment(number.into()).rmpp.as_bytes(),
                expected.as_flattened()
            );
        }
    }
}

#[test]
fn an_impossible_layout_is_refused() {
    assert_eq!(Layout::new(2048, 56, 1993).unwrap().count(), 2);
    assert!(Layout::new(256, 56, MAX_PAYLOAD).is_some());
    for (headers, payload) in [
        (56, MAX_PAYLOAD + 1),
        (56, usize::MAX),
        (24, 1),
        (256, 1),
        (300, 1),
    ] {
        assert_eq!(Layout::new(256, headers, payload), None);
    }
}

#[test]
fn r6_an_ack_copies_the_headers_and_no_data() {
    let ack = Control::Ack {
        segment: 1,
        window: 65,
    }
    .answer(&from_bytes(VENDOR_SEGMENT));
    let mut expected = from_bytes(&VENDOR_SEGMENT[..40]);
    expected.as_mut_bytes()[3] = 0x01;
    expected.as_mut_bytes()[24..36].copy_from_slice(&[1, 2, 0xf9, 0, 0, 0, 0, 1, 0, 0, 0, 65]);
    assert_eq!(ack.as_bytes(), expected.as_bytes());
}

fn redirect(class: u8, offset: usize, change: impl FnOnce(&mut [u8])) -> Option<Redirect> {
    let mut mad = mad(class, 0x81, 0);
    let info = &mut mad.as_mut_bytes()[offset..];
    info[8..24].fill(0xfe);
    info[24..40]
        .copy_from_slice(b"\x12\x34\x56\x78\x00\x09\x80\x01\xee\x00\x01\x02\x80\x01\x00\x00");
    change(info);
    Redirect::parse(&mad)
}

#[test]
fn a_redirect_is_read_at_the_data_offset_of_its_class() {
    let expected = Redirect {
        lid: Some(9),
        gid: Some([0xfe; 16]),
        sl: 3,
        traffic_class: 0x12,
        flow_label: 0x4_5678,
        pkey: Some(0x8001),
        qp: 0x102,
        qkey: 0x8001_0000,
    };
    for (class, offset) in [(3, 56), (4, 64), (5, 64), (6, 64), (9, 24), (0x30, 40)] {
        assert_eq!(redirect(class, offset, |_| {}), Some(expected));
    }
    let bare = redirect(3, 56, |info| info[8..32].fill(0)).unwrap();
    assert_eq!((bare.lid, bare.gid, bare.pkey), (None, None, None));
}

#[test]
fn a_redirect_to_qp0_or_to_a_group_is_unusable() {
    for (bytes, value) in [(33..36, 0), (33..36, 0xff), (28..29, 0xc0), (8..9, 0xff)] {
        assert_eq!(redirect(3, 56, |info| info[bytes].fill(value)), None);
    }
}

#[test]
fn a_report_is_answered_and_its_repeats_are_known_for_30_s() {
    let mut header = from_bytes(&[1, 3, 2, 6, 0xff, 0xff]).header;
    report::answer(&mut header);
    assert_eq!(header.as_bytes()[..6], [1, 3, 2, 0x86, 0, 0]);

    let mut history = History::new(&mad_sim::TestHeap::default()).unwrap();
    let mut is_repeat = |tid, lid, now| {
        let (from, records) = (
            (Peer::Local(lid), Default::default()),
            &mut Default::default(),
        );
        history.judge(&mad(3, 6, tid), from, records, now) == Novelty::Repeat
    };
    assert!((0..255).all(|tid| !is_repeat(tid, 1, 0)));
    assert!(!is_repeat(0, 2, 1));
    assert!((0..255).all(|tid| is_repeat(tid, 1, 29_999)));
    assert!(!is_repeat(0, 1, 30_000));
}
