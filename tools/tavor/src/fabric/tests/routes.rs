// SPDX-License-Identifier: GPL-2.0

use super::*;

/// A directed Get(NodeInfo) as a driver's SMI would send it.
fn directed(dr_slid: u16, path: &[u8], dr_dlid: u16) -> Mad {
    let mut smp = request(class::SM_DIRECTED, sma::NODE_INFO, 0, None);
    smp.put(
        at::HOP_POINTER,
        &[u8::from(dr_slid == PERMISSIVE_LID), path.len() as u8],
    );
    smp.put16(at::DR_SLID, dr_slid);
    smp.put16(at::DR_DLID, dr_dlid);
    smp.put(at::INITIAL_PATH + 1, path);
    smp
}

fn pure(path: &[u8]) -> Mad {
    directed(PERMISSIVE_LID, path, PERMISSIVE_LID)
}

/// The LID of the node whose NodeInfo this is, and the port by which it was asked.
fn responder(fabric: &Fabric, info: Mad) -> (u16, u8) {
    (
        fabric.by_guid[&info.be64(at::DATA + 12)] as u16 + 1,
        info[at::DATA + 36],
    )
}

#[test]
fn a_directed_route_needs_no_lids_and_records_its_way_back() {
    let mut fabric = powered();
    let reply = fabric.ask(PERMISSIVE_LID, pure(&[1, 8, 2])).unwrap();
    assert_eq!(responder(&fabric, reply), (NODE_4, 1));
    assert_eq!(
        (reply.be16(at::STATUS), reply[at::HOP_POINTER]),
        (RETURNING, 1)
    );
    assert_eq!(reply[at::RETURN_PATH..][..5], [0, 1, 8, 1, 0]);
}

#[test]
fn a_tavor_gets_a_directed_smp_before_its_own_smi_step() {
    let mut fabric = powered();
    fabric.post(PERMISSIVE_LID, &pure(&[1, 7, 1]));
    let [(1, packet)] = &fabric.packets()[..] else {
        panic!("it did not arrive once");
    };
    assert_eq!(packet.payload[at::HOP_POINTER], 3);
    assert_eq!(packet.payload[at::RETURN_PATH..][..4], [0, 1, 7, 0]);
}

#[test]
fn bad_directed_routes_are_discarded() {
    let mut fabric = powered();
    // An empty port, a missing port, port 0, through a CA, and too many hops.
    for path in [&[1, 5][..], &[1, 9], &[1, 0], &[1, 2, 1], &[1; 64]] {
        fabric.post(PERMISSIVE_LID, &pure(path));
        assert!(fabric.packets().is_empty(), "{path:?}");
    }
}

#[test]
fn routes_may_begin_and_end_with_a_lid_routed_part() {
    let mut fabric = subnet();
    for (dlid, smp, expected) in [
        (
            SWITCH_B,
            directed(TAVOR_0, &[], PERMISSIVE_LID),
            (SWITCH_B, 7),
        ),
        (NODE_4, directed(TAVOR_0, &[], PERMISSIVE_LID), (NODE_4, 1)),
        (
            SWITCH_B,
            directed(TAVOR_0, &[8], PERMISSIVE_LID),
            (SWITCH_A, 8),
        ),
        (
            SWITCH_B,
            directed(TAVOR_0, &[8, 2], PERMISSIVE_LID),
            (NODE_1, 1),
        ),
        (
            PERMISSIVE_LID,
            directed(PERMISSIVE_LID, &[1], NODE_4),
            (NODE_4, 1),
        ),
        (SWITCH_A, directed(TAVOR_0, &[8], NODE_1), (NODE_1, 1)),
    ] {
        let reply = fabric.ask(dlid, smp).unwrap();
        assert_eq!(responder(&fabric, reply), expected);
        assert_eq!(reply[at::HOP_POINTER], u8::from(dlid == PERMISSIVE_LID));
    }
}

#[test]
fn lid_routes_follow_the_tables_and_fail_in_silence() {
    let mut fabric = subnet();
    let reply = fabric.ask(NODE_4, get(sma::NODE_INFO, 0)).unwrap();
    assert_eq!(responder(&fabric, reply), (NODE_4, 1));
    assert_eq!(fabric.ask(99, get(sma::NODE_INFO, 0)), None);

    fabric
        .set_plugged(fabric.id(end(SWITCH_B, 7)), false)
        .unwrap();
    assert_eq!(fabric.ask(NODE_4, get(sma::NODE_INFO, 0)), None);
    assert_eq!(fabric.trace(fabric.tavor(0), NODE_1), Some(end(NODE_1, 1)));
}

#[test]
fn a_forwarding_loop_ends() {
    let mut fabric = subnet();
    fabric.local(end(SWITCH_B, 0), set(sma::LINEAR_TABLE, 0, [7; 64]));
    assert_eq!(fabric.ask(NODE_4, get(sma::NODE_INFO, 0)), None);
}

#[test]
fn only_smps_pass_a_link_that_is_not_active() {
    let mut fabric = subnet();
    fabric.edit_port(end(NODE_1, 1), |info| info[32] = 1);
    assert!(fabric.ask(NODE_1, get(sma::NODE_INFO, 0)).is_some());
    assert_eq!(
        fabric.ask(NODE_1, request(class::PERFORMANCE, 1, 0, None)),
        None
    );
}

#[test]
fn multicast_follows_its_table_and_arrives_once() {
    let mut fabric = subnet();
    let send = |fabric: &mut Fabric| {
        fabric.send(
            fabric.tavor(0),
            Packet {
                dlid: 0xc021,
                dest_qp: 0xff_ffff,
                ..Packet::default()
            },
        );
        fabric
            .packets()
            .iter()
            .map(|(hca, _)| *hca)
            .collect::<Vec<_>>()
    };
    assert_eq!(send(&mut fabric), [0]);
    let mut table = [0; 64];
    table.put16(2, 0b1_1000_0010);
    for switch in [SWITCH_A, SWITCH_B] {
        fabric.local(end(switch, 0), set(sma::MULTICAST_TABLE, 1, table));
    }
    assert_eq!(send(&mut fabric), [0, 1]);
    assert_eq!(
        fabric.snapshot().nodes[2].multicast,
        [(0xc021, vec![1, 7, 8])]
    );
}

#[test]
fn no_mad_upsets_a_node() {
    let (mut fabric, mut seed) = (subnet(), 1u64);
    let mut random = |choices: &[u8]| {
        seed = seed
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        *choices
            .get((seed >> 33) as usize % (choices.len() + 1))
            .unwrap_or(&((seed >> 56) as u8))
    };
    let mut answered = 0;
    for round in 0..100_000 {
        if round % 100 == 0 {
            fabric = subnet();
        }
        let mut mad: Mad = std::array::from_fn(|_| random(&[0, 0, 0, 0, 0, 1, 2, 7, 255]));
        mad.put(0, &[1, random(&[1, 4, 0x81]), 1, random(&[1, 2, 2, 7])]);
        mad.put(at::ATTRIBUTE, &[0, 0x10 + random(&[]) % 14]);
        let dlid = [SWITCH_A, SWITCH_B, NODE_1, PERMISSIVE_LID][usize::from(random(&[]) % 4)];
        answered += usize::from(fabric.ask(dlid, mad).is_some());
    }
    assert!(answered > 5000, "only {answered} reached an agent");
}

#[test]
fn the_emulator_answers_on_a_replaced_hosts_third_port() {
    let text = "Switch 3 \"s\"\n[1] \"a\"[1]\n[2] \"b\"[1]\n[3] \"b\"[3]
        Ca 1 \"a\"\n[1] \"s\"[1]\nCa 3 \"b\"\n[1] \"s\"[2]\n[3] \"s\"[3]\n";
    let mut fabric = Fabric::new(&Topology::parse(text).unwrap());
    fabric.set_enabled(fabric.tavor(0), true);
    assert_eq!(fabric.hca_ports(1).len(), 2);
    let mut smp = request(class::SM_DIRECTED, sma::NODE_INFO, 0, None);
    smp.put(at::HOP_POINTER, &[1, 2]);
    smp.put(at::DR_SLID, &[0xff; 4]);
    smp.put(at::INITIAL_PATH, &[0, 1, 3]);
    let info = fabric.ask(PERMISSIVE_LID, smp).unwrap();
    let (ports, local_port) = (info[at::DATA + 3], info[at::DATA + 36]);
    assert_eq!((ports, local_port), (3, 3));
}
