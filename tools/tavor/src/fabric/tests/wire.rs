// SPDX-License-Identifier: GPL-2.0

use super::*;
use crate::fabric::{wire::HOLD, Action, Fault, Filter};

/// Sends RMPP DATA segments 1 to 6 to Tavor 1, each followed by an ACK, and returns the segments as they arrive.
fn transfer(fabric: &mut Fabric, action: Action, every: u32, limit: Option<u32>) -> Vec<u8> {
    let filter = Filter {
        class: Some(3),
        rmpp_type: Some(1),
        ..Filter::default()
    };
    fabric
        .add_rule(Fault {
            action,
            every,
            limit,
            filter,
        })
        .unwrap();
    for (segment, kind) in (1..=6).flat_map(|segment| [(segment, 1), (segment, 2)]) {
        let mut mad = request(3, 0x11, 0, None);
        mad.put(24, &[1, kind, 1, 0, 0, 0, 0, segment]);
        fabric.post(TAVOR_1, &mad);
    }
    fabric.advance(fabric.now() + HOLD);
    let (data, acks): (Vec<_>, Vec<_>) = fabric
        .packets()
        .into_iter()
        .partition(|(_, packet)| packet.payload[at::RMPP_TYPE] == 1);
    assert_eq!(acks.len(), 6);
    data.iter().map(|(_, packet)| packet.payload[31]).collect()
}

#[test]
fn faults_act_on_every_nth_match() {
    for (action, every, limit, expected, hits) in [
        (Action::Drop, 3, None, &[1, 2, 4, 5][..], 2),
        (Action::Drop, 1, Some(2), &[3, 4, 5, 6], 2),
        (Action::Double, 4, None, &[1, 2, 3, 4, 4, 5, 6], 1),
        (Action::Reorder, 3, None, &[1, 2, 4, 3, 5, 6], 2),
        (Action::Reorder, 1, None, &[2, 1, 4, 3, 6, 5], 6),
    ] {
        let mut fabric = subnet();
        assert_eq!(transfer(&mut fabric, action, every, limit), expected);
        assert_eq!(fabric.faults.hits(0), Ok(hits));
    }
}

#[test]
fn a_recording_shows_where_each_mad_went() {
    let mut fabric = subnet();
    fabric.wire.start_recording();
    for lid in [SWITCH_B, 99] {
        fabric.ask(lid, get(sma::NODE_INFO, 0));
    }
    let (tavor, switch) = (fabric.id(fabric.tavor(0)), fabric.id(end(SWITCH_B, 0)));
    let records = fabric.wire.stop_recording();
    let seen: Vec<_> = records
        .iter()
        .map(|record| (record.from, record.to, record.bytes[at::METHOD]))
        .collect();
    assert_eq!(
        seen,
        [
            (tavor, Some(switch), 0x01),
            (switch, Some(tavor), 0x81),
            (tavor, None, 0x01)
        ]
    );
}
