// SPDX-License-Identifier: GPL-2.0

//! The Rust API for ULPs, by way of `samples/srp_discover`, on a subnet unlike OpenSM's.

use crate::{module::TestModule, rig::*};
use std::process::Command;

const UNIT: u16 = 0x33;
const IS_DEVICE_MANAGEMENT: u32 = 1 << 19;
const NO_RECORDS: u16 = 0x300;
/// Those of the port's partitions in which the SA has a path to the unit.
const PARTITIONS: [u16; 2] = [0xffff, 0x8001];

/// Four PortInfoRecords, of which the last has device management.
fn port_table(query: &Mad) -> Vec<Mad> {
    assert_eq!(
        (query.modifier(), &query[48..56]),
        (0, &[0; 8][..]),
        "a query for all ports"
    );
    let last = 56 + 3 * 72;
    let table = query.response().with_rmpp_data(0).with_len(last + 72);
    (table.with_bytes(44, &[0, 9]))
        .with_bytes(last, &UNIT.to_be_bytes())
        .with_bytes(last + 12, &[0xfe, 0x80])
        .with_bytes(last + 24, &IS_DEVICE_MANAGEMENT.to_be_bytes())
        .segments()
}

/// Plays an SA that cannot match capabilities, and a unit with a controller in its second slot.
/// Only the second service of that is for SRP.
fn answers(sent: &Captured) -> Vec<Mad> {
    let (request, response) = (&sent.mad, sent.mad.response());
    let to = if request.class() == class::SA {
        PEER
    } else {
        UNIT
    };
    assert_eq!(sent.meta.dlid, u32::from(to));
    vec![
        match (request.class(), request.attr(), request.modifier()) {
            (class::SA, ..) if request.rmpp_type() != 0 => return Vec::new(),
            (class::SA, 0x12, _) => return port_table(request),
            (class::SA, 0x11, _) => response.with_bytes(80, &[0xaa; 8]),
            (class::SA, 0x35, _)
                if !PARTITIONS
                    .iter()
                    .any(|key| request[106..108] == key.to_be_bytes()) =>
            {
                response.with_bytes(4, &NO_RECORDS.to_be_bytes())
            }
            (class::SA, ..) => response,
            (class::DEVICE, 0x10, 0) => response.with_bytes(66, &[3, 0, 0x01, 0x01]),
            (class::DEVICE, 0x11, 2) => response.with_bytes(64, &[0xbb; 8]).with_bytes(118, &[2]),
            (class::DEVICE, 0x12, 0x2_0000) => response.with_bytes(64, b"Another service"),
            (class::DEVICE, 0x12, 0x2_0101) => {
                (response.with_bytes(104, &[0xdd; 8])).with_bytes(64, b"SRP.T10:CCCCCCCCCCCCCCCC")
            }
            _ => panic!("unexpected request: {request:?}"),
        },
    ]
}

fn the_sample_filters_the_table_itself_if_the_sa_cannot() {
    let targets = PARTITIONS.map(|pkey| {
        format!(
            "id_ext=cccccccccccccccc,ioc_guid=bbbbbbbbbbbbbbbb,\
            dgid=fe80000000000000aaaaaaaaaaaaaaaa,pkey={pkey:04x},service_id=dddddddddddddddd"
        )
    });
    let rig = Rig::shaped(shape::SA);
    rig.set(Reg::SmLid, PEER);
    let _sample = TestModule::load("srp_discover");
    let mut log = String::new();
    wait_until("the scan ends", || {
        while let Some(sent) = rig.sent_within(GLANCE) {
            answers(&sent).iter().for_each(|mad| rig.inject(mad));
        }
        log = String::from_utf8_lossy(&Command::new("dmesg").output().unwrap().stdout).into();
        log.contains("scan ends")
    });
    let found: Vec<_> = log
        .lines()
        .take_while(|line| !line.contains("scan ends"))
        .filter_map(|line| Some(&line[line.find("id_ext=")?..]))
        .collect();
    assert_eq!(found, targets);
}

cases![the_sample_filters_the_table_itself_if_the_sa_cannot];
