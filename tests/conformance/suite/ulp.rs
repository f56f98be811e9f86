// SPDX-License-Identifier: GPL-2.0

//! The Rust API for ULPs, by way of `tests/ulp` and the samples.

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

/// `samples/srp_discover`, on a subnet unlike OpenSM's.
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

fn a_module_in_safe_rust_reaches_each_part_of_the_api() {
    let [a, _b] = Rig::pair(0, 0);
    let mut log = KernelLog::start();
    let _module = TestModule::load("ib_mad_ulp");
    let extension = |on_c| if rust_core() { "Ok(())" } else { on_c };
    let results = [
        ("smps", "Ok(())"),
        ("cancel_and_modify", "Ok(())"),
        ("grh_and_partition", "Ok(())"),
        ("rmpp", "Ok(())"),
        ("listener", extension("Err(EOPNOTSUPP)")),
        ("back_off", extension("Err(EBUSY)")),
    ];
    let expected = results.map(|(name, result)| format!("ib_mad_ulp: check {name}: {result}"));
    let mut lines = log.lines_with("ib_mad_ulp: ");
    lines.retain(|line| line.contains(": check ") || line.contains(": failed: "));
    assert_eq!(lines, expected);

    for (event, name) in [(10_u32, "Down"), (13, "SmChange"), (17, "Reregister")] {
        a.set(Reg::Event, event);
        let line = format!("{}: ib_mad_ulp: event {name}", a.device.name());
        wait_until(name, || !log.lines_with(&line).is_empty());
    }
}

/// The class of `samples/vendor_server`, and its attribute.
const BOARD: u8 = 0x40;
const NOTE: u16 = 0x10;

fn the_sample_server_keeps_notes_of_any_length() {
    use ib_mad::{Agent, Message, Port, Registration};

    let [a, b] = Rig::pair(0, 0);
    let _sample = TestModule::load("vendor_server");
    let client = Registration::client(BOARD).with_oui(conformance::OUI);
    let port = Port::find(a.device.name()).unwrap();
    let mut client = Agent::register(&port, client.with_timeout(PATIENCE, 1)).unwrap();
    let message = |method, attribute| Message::new(b.lid(), (BOARD, 1), method, attribute).unwrap();
    let set = |number, text: &[u8]| {
        (message(method::SET, NOTE)
            .with_modifier(number)
            .with_rmpp_data(text))
        .unwrap()
    };
    let text = |len: usize| Vec::from_iter((0..len).map(|at| (at % 251) as u8));
    let notes = [0, 1, 216, 217, 64 << 10].map(text);
    for (number, note) in (0..).zip(&notes) {
        assert!(client.request(set(number, note)).unwrap().data() == note);
    }
    for (request, status) in [
        (set(1, &text((64 << 10) + 1)), 0x1c),
        (set(16, b"beyond the board"), 0x1c),
        (message(method::GET, 0x11), UNSUPPORTED),
    ] {
        assert_eq!(client.request(request).unwrap().status(), status);
    }
    let gets = (0..5).map(|number| message(method::GET, NOTE).with_modifier(number));
    for (response, note) in client.request_all(gets, 5).unwrap().into_iter().zip(&notes) {
        assert!(response.unwrap().checked().unwrap().data() == note);
    }
    let info = client.request(message(method::GET, attr::CLASS_PORT_INFO));
    assert_eq!(info.unwrap().data()[..8], [1, 1, 0, 0, 0, 0, 0, 18]);
}

fn a_peer_that_never_acknowledges_gets_only_its_share_of_a_server() {
    const SHARE: u64 = 64;
    let rig = Rig::new();
    let _sample = TestModule::load("vendor_server");
    for tid in 0..SHARE + 2 {
        let get = Mad::new(BOARD, method::GET).with_attr(NOTE).with_tid(tid);
        let slid = u32::from(PEER) + u32::from(tid > SHARE);
        rig.inject_as(
            Meta {
                slid,
                ..Meta::from_peer(&get)
            },
            &get,
        );
    }
    // RMPP sends each response several times.
    let mut statuses = std::collections::BTreeMap::new();
    while statuses.len() < SHARE as usize + 2 {
        let response = rig.sent().mad;
        statuses.insert(response.tid(), response.status());
    }
    statuses.retain(|_, status| *status != 0);
    assert_eq!(
        Vec::from_iter(statuses),
        [(SHARE, 1)],
        "only that one is Busy"
    );
}

cases![
    the_sample_filters_the_table_itself_if_the_sa_cannot,
    a_module_in_safe_rust_reaches_each_part_of_the_api,
    the_sample_server_keeps_notes_of_any_length,
    a_peer_that_never_acknowledges_gets_only_its_share_of_a_server,
];
