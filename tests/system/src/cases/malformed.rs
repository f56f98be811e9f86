// SPDX-License-Identifier: GPL-2.0

//! MADs that no node should send.

use crate::{mad::*, Cluster};
use harness::{ensure, Context, Result};

/// What is wrong, the QP, the MAD, and the counter of our core that it raises.
fn samples() -> Vec<(&'static str, u32, Mad, &'static str)> {
    let get = || Mad::new(PERFORMANCE, GET, CLASS_PORT_INFO);
    let smp = |class| Mad::new(class, GET, NODE_INFO).permissive();
    let cut = |length| {
        let mut mad = Mad::new(PERFORMANCE, SEND, 0);
        mad.bytes.truncate(length);
        mad
    };
    let cm = |method| Mad::new(CM, method, 0x10).with(2, &[2]);
    vec![
        ("half a header", 1, cut(16), "drop_short"),
        ("a header less one byte", 1, cut(23), "drop_short"),
        ("base version 2", 1, get().with(0, &[2]), "drop_bad_version"),
        (
            "base version 0",
            0,
            smp(SUBNET).with(0, &[0]),
            "drop_bad_version",
        ),
        ("an SMP on QP1", 1, smp(SUBNET), "drop_wrong_qp"),
        ("a GMP on QP0", 0, get(), "drop_wrong_qp"),
        ("a CM request by Get", 1, cm(GET), "drop_bad_cm"),
        (
            "200 hops",
            0,
            smp(DIRECTED).with(6, &[200, 200]),
            "drop_bad_route",
        ),
        (
            "a hop pointer past the path",
            0,
            smp(DIRECTED).with(6, &[9, 2]),
            "drop_bad_route",
        ),
        (
            "a class with no agent",
            1,
            Mad::new(0x0b, SEND, 0),
            "drop_no_agent",
        ),
        (
            "an answer to no request",
            1,
            Mad::new(0x0b, GET_RESP, 0),
            "drop_unmatched",
        ),
    ]
}

pub fn are_dropped_and_counted(c: &mut Cluster) -> Result<()> {
    c.emu.start_recording();
    for (name, qp, mad, counter) in samples() {
        let before = c.counter(1, counter)?;
        mad.inject(c, 1, qp, c.lid(0))?;
        round_trip(c, 1, qp).context(name)?;
        ensure!(recorded(c, mad.tid).is_empty(), "{name}: it was answered");
        c.expect_rise(1, counter, before, 1).context(name)?;
    }
    Ok(())
}
