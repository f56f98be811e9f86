// SPDX-License-Identifier: GPL-2.0

//! Cards that are slow, stuck or broken, under their real drivers.
//!
//! Most tests work on both HCAs at once. That costs no more time, and covers both variants of a ConnectX.

use crate::{cluster::ACTIVE, mad::*, Cluster};
use harness::{ensure, wait_for, Context, Result};
use std::time::Instant;
use tavor::Model;

const HCAS: [usize; 2] = [0, 1];
/// A class that nothing serves, so that the core itself answers a Get.
const UNSERVED: u8 = 0x0b;
/// From here on, LIDs lead nowhere. An answer to one is still recorded.
const UNUSED_LID: u16 = 0x1000;

/// What recovery can change on an HCA's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Health {
    stalls: u64,
    resets: u64,
    /// As the switch counts them, since a card's own counters start again when it does.
    link_losses: u8,
}

impl Health {
    fn read(c: &mut Cluster, hca: usize) -> Result<Self> {
        let (fabric, port) = (c.emu.snapshot(), c.emu.tavor(hca));
        let link = fabric.links.iter().find(|link| link.ends.contains(&port));
        let far = link.and_then(|link| link.ends.into_iter().find(|end| *end != port));
        let far = far.context("the HCA has no cable")?;
        let switch = fabric.nodes.iter().find(|node| node.guid == far.node);
        let far = switch.and_then(|node| node.ports.iter().find(|port| port.number == far.port));
        Ok(Self {
            stalls: c.counter(hca, "stalls")?.unwrap_or(0),
            resets: c.counter(hca, "resets")?.unwrap_or(0),
            link_losses: far.context("the cable has no far end")?.link_downed,
        })
    }

    fn of_both(c: &mut Cluster) -> Result<[Self; 2]> {
        Ok([Self::read(c, 0)?, Self::read(c, 1)?])
    }

    fn expect(self, c: &mut Cluster, hca: usize) -> Result<()> {
        let now = Self::read(c, hca)?;
        ensure!(now == self, "HCA {hca} has {now:?}, not {self:?}");
        Ok(())
    }
}

/// A request that the host has been given, and where its answer must go.
struct Request {
    tid: u64,
    lid: u16,
}

impl Request {
    /// Puts a Get in a QP, from `lid`. On QP0 and for the PMA, the answer needs a firmware command.
    fn inject(c: &Cluster, hca: usize, class: u8, lid: u16) -> Result<Self> {
        let (qp, attribute) = match class {
            SUBNET => (0, NODE_INFO),
            _ => (1, CLASS_PORT_INFO),
        };
        let mad = Mad::new(class, GET, attribute);
        mad.inject(c, hca, qp, lid)?;
        Ok(Self { tid: mad.tid, lid })
    }

    /// Where its answers have been sent.
    fn answers(&self, c: &Cluster) -> Vec<u16> {
        let answers = recorded_as(c, self.tid, GET_RESP);
        answers.iter().map(|answer| answer.dlid).collect()
    }

    fn wait_for_one_answer(&self, c: &Cluster) -> Result<()> {
        let answers = wait_for("an answer", || {
            Ok(Some(self.answers(c)).filter(|answers| !answers.is_empty()))
        })?;
        ensure!(
            answers == [self.lid],
            "the request from LID {} was answered to {answers:?}",
            self.lid
        );
        Ok(())
    }
}

/// A class whose Gets the host answers on this QP.
fn class_on(qp: u32) -> u8 {
    if qp == 0 {
        SUBNET
    } else {
        UNSERVED
    }
}

/// Asks until a QP answers. While it is being repaired, it loses requests.
fn wait_until_answering(c: &Cluster, hca: usize, qp: u32) -> Result<()> {
    let mut requests = Vec::new();
    wait_for(&format!("QP{qp} of HCA {hca} to answer again"), || {
        requests.extend(Request::inject(c, hca, class_on(qp), UNUSED_LID));
        Ok(requests
            .iter()
            .any(|request| !request.answers(c).is_empty())
            .then_some(()))
    })
}

/// Has a QP answer more requests than its send queue holds, so that completions that have stopped are found out.
fn run_laps(c: &Cluster, hca: usize, qp: u32) -> Result<()> {
    for _ in 0..5 {
        let batch = (0..32).map(|index| Request::inject(c, hca, class_on(qp), UNUSED_LID + index));
        for request in batch.collect::<Result<Vec<_>>>()? {
            request.wait_for_one_answer(c)?;
        }
    }
    Ok(())
}

fn wait_for_counter(c: &mut Cluster, hca: usize, name: &str, value: u64) -> Result<()> {
    wait_for(&format!("{name} of HCA {hca} to reach {value}"), || {
        Ok(c.counter(hca, name)?.filter(|&now| now >= value).map(drop))
    })
}

/// Three answers are sent just before the command, so their completions wait for longer than a stall takes.
pub fn v1_a_firmware_command_of_12_s_resets_nothing(c: &mut Cluster) -> Result<()> {
    const MILLIS: u32 = 12_000;
    c.emu.start_recording();
    let (before, start, mut requests) = (Health::of_both(c)?, Instant::now(), Vec::new());
    for hca in HCAS {
        c.emu.slow_command(hca, PERFORMANCE, MILLIS)?;
        for class in [UNSERVED, UNSERVED, UNSERVED, PERFORMANCE] {
            requests.push(Request::inject(c, hca, class, UNUSED_LID)?);
        }
    }
    requests
        .iter()
        .try_for_each(|request| request.wait_for_one_answer(c))?;
    ensure!(
        start.elapsed().as_millis() >= MILLIS.into(),
        "the command was not slowed"
    );
    for hca in HCAS {
        round_trip(c, hca, 1)?;
        before[hca].expect(c, hca)?;
    }
    Ok(())
}

pub fn an_answer_may_come_before_its_request_has_completed(c: &mut Cluster) -> Result<()> {
    let before = Health::of_both(c)?;
    for (qp, tool, class) in [
        (0, "smpquery NodeInfo", SUBNET),
        (1, "perfquery", PERFORMANCE),
    ] {
        c.emu.delay_completions(1, qp, 500)?;
        c.emu.start_recording();
        let lid = c.lid(0);
        c.diag(1, &format!("{tool} {lid}"))?;
        let mut sent = c.emu.stop_recording();
        sent.retain(|mad| {
            (mad.from, mad.class(), mad.method()) == (c.emu.tavor(1), Some(class), Some(GET))
        });
        let mut tids: Vec<_> = sent.iter().map(|mad| mad.tid()).collect();
        tids.dedup();
        ensure!(
            !sent.is_empty() && tids.len() == sent.len(),
            "{tool} sent the TIDs {tids:x?} in {} MADs",
            sent.len()
        );
    }
    before[1].expect(c, 1)
}

/// The stall is only counted (V5), so the link stays up (V4). Each MAD from before and after it leaves once and for
/// its own address (V3), and completions go on (V2).
pub fn f6_v2_v3_v4_v5_a_stalled_qp_is_left_alone(c: &mut Cluster) -> Result<()> {
    // The SM keeps its QP0.
    const STALLED: [(usize, u32); 3] = [(0, 1), (1, 0), (1, 1)];
    c.emu.start_recording();
    let (mut health, mut requests) = (Health::of_both(c)?, Vec::new());
    let mut ask_each = |c: &Cluster, lids: std::ops::Range<u16>| {
        for ((hca, qp), lid) in lids.flat_map(|lid| STALLED.map(|stalled| (stalled, lid))) {
            requests.push(Request::inject(c, hca, class_on(qp), UNUSED_LID + lid)?);
        }
        Result::<_>::Ok(())
    };
    for (hca, qp) in STALLED {
        c.emu.hold_sends(hca, qp, true)?;
        health[hca].stalls += 1;
    }
    ask_each(c, 0..4)?;
    for hca in HCAS {
        // The program's request fails, and it can leave although the card has its send.
        let query = format!("perfquery -C {} -t 200 {}", c.device(hca), c.lid(1 - hca));
        ensure!(
            !c.on(hca).run(&query)?.success(),
            "a held request was answered"
        );
    }
    for hca in HCAS {
        wait_for_counter(c, hca, "stalls", health[hca].stalls)?;
    }
    ask_each(c, 4..8)?;
    ensure!(
        requests.iter().all(|request| request.answers(c).is_empty()),
        "a held QP has sent"
    );

    c.emu.clear_faults();
    requests
        .iter()
        .try_for_each(|request| request.wait_for_one_answer(c))?;
    STALLED
        .iter()
        .try_for_each(|&(hca, qp)| run_laps(c, hca, qp))?;
    requests
        .iter()
        .try_for_each(|request| request.wait_for_one_answer(c))?;
    HCAS.into_iter()
        .try_for_each(|hca| health[hca].expect(c, hca))
}

/// On a ConnectX-5 no change of state may reach the QP that has halted, so QP1 is made anew.
pub fn v3_a_failed_send_does_not_halt_its_qp(c: &mut Cluster) -> Result<()> {
    c.emu.start_recording();
    for (hca, qp) in [(0, 1), (1, 0), (1, 1)] {
        let (mut health, errors) = (Health::read(c, hca)?, c.emu.counts(hca)?.error_completions);
        c.emu.fail_send(hca, qp)?;
        Request::inject(c, hca, class_on(qp), UNUSED_LID)?;
        wait_for("the send to fail", || {
            Ok((c.emu.counts(hca)?.error_completions > errors).then_some(()))
        })?;
        wait_until_answering(c, hca, qp)?;
        if qp == 1 && c.emu.card(hca).model == Model::Mlx5 {
            health.resets += 1;
            wait_for_counter(c, hca, "resets", health.resets)?;
        }
        run_laps(c, hca, qp)?;
        health.expect(c, hca)?;
    }
    Ok(())
}

/// The QP fails while the card holds sends, which the driver of a ConnectX-5 remembers through a reset.
/// On the debug kernel, the group's scan for leaks also checks that their completions are freed.
pub fn v2_a_qp1_in_error_is_repaired_with_the_link_up(c: &mut Cluster) -> Result<()> {
    c.emu.start_recording();
    for hca in HCAS {
        let mut health = Health::read(c, hca)?;
        c.emu.hold_sends(hca, 1, true)?;
        // When the firmware gets the last of these, the answers to the others have been posted.
        let commands = c.emu.counts(hca)?.mad_ifc_calls + 3;
        for _ in 0..3 {
            Request::inject(c, hca, PERFORMANCE, UNUSED_LID)?;
        }
        wait_for("the requests to reach the firmware", || {
            Ok((c.emu.counts(hca)?.mad_ifc_calls >= commands).then_some(()))
        })?;
        c.emu.fail_qp(hca, 1)?;
        health.resets += 1;
        wait_for_counter(c, hca, "resets", health.resets)?;
        c.emu.hold_sends(hca, 1, false)?;
        wait_until_answering(c, hca, 1)?;
        run_laps(c, hca, 1)?;
        health.expect(c, hca)?;
    }
    // The SA has stayed registered through all this.
    c.wait_for_master(0)
}

/// The drivers of the older cards take the link down with QP0. The SM then brings it up again.
pub fn v4_a_qp0_in_error_is_repaired(c: &mut Cluster) -> Result<()> {
    c.emu.start_recording();
    let mut health = Health::read(c, 1)?;
    c.emu.fail_qp(1, 0)?;
    health.resets += 1;
    wait_for_counter(c, 1, "resets", health.resets)?;
    health.link_losses += u8::from(c.emu.card(1).model != Model::Mlx5);
    wait_until_answering(c, 1, 0)?;
    c.wait_for_master(0)?;
    run_laps(c, 1, 0)?;
    health.expect(c, 1)
}

/// The RDMA core removes every client from a device that moves, but the driver's own agents stay.
pub fn v12_a_device_moves_to_another_network_namespace_and_back(c: &mut Cluster) -> Result<()> {
    let (device, lid) = (c.device(1), c.lid(0));
    let works = format!(
        "[[ $(saquery -C {device} NR {lid}) == *NodeRecord* ]] && smpquery -C {device} NodeInfo {lid}"
    );
    c.on(1).sh(&format!(
        "rdma system set netns exclusive
        ip netns attach home 1
        ip netns add away
        rdma dev set {device} netns away
        [[ ! -e /sys/class/infiniband/{device} ]]"
    ))?;
    c.on(1).wait_until(&format!(
        "ip netns exec away bash -c {}",
        harness::quote(&works)
    ))?;
    c.on(1).sh(&format!(
        "ip netns exec away rdma dev set {device} netns home
        ip netns delete away
        ip netns delete home"
    ))?;
    c.wait_for_master(0)?;
    c.on(1).wait_until(&works)?;
    ensure!(c.port(1).state == ACTIVE, "the port is not active");
    // The driver's agents, where it has any, work with the new QPs.
    crate::checks::forwarded_trap(c, 1, 0, 0)?;
    // This is refused until the kernel has finished with the other namespace.
    c.on(1).wait_until("rdma system set netns shared").map(drop)
}
