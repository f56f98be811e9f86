// SPDX-License-Identifier: GPL-2.0

//! HCAs with two ports, and more than two HCAs.

use super::faults::{lid, node};
use crate::{cluster::ACTIVE, dump::number, Cluster};
use harness::{ensure, wait_for, Result};
use tavor::{Hosts, Model, Topology};

const HOSTS: [&str; 4] = ["wren", "lark", "kite", "rook"];
/// The HCAs whose second port has a cable: one of each model.
const CABLED_TWICE: [usize; 3] = [0, 1, 2];

/// A ConnectX-5, a ConnectX-3 and a Tavor with a cable to each of two switches, and a ConnectX-3 with one free port.
pub fn four_hcas() -> Result<Topology> {
    let topology = Topology::parse(
        r#"Switch 8 "oak"
        [1] "wren"[1]
        [2] "lark"[2]
        [3] "kite"[1]
        [4] "rook"[1]
        [8] "elm"[8]
        Switch 8 "elm"
        [1] "wren"[2]
        [2] "lark"[1]
        [3] "kite"[2]
        [4] "store"[1]
        [8] "oak"[8]
        Ca 1 "store"
        [1] "elm"[4]
        Ca 2 "rook"
        [1] "oak"[4]
        Ca 2 "kite"
        [1] "oak"[3]
        [2] "elm"[3]
        Ca 2 "lark"
        [1] "elm"[2]
        [2] "oak"[2]
        Ca 2 "wren"
        [1] "oak"[1]
        [2] "elm"[1]"#,
    )?;
    let models = [Model::Mlx5, Model::Mlx4, Model::Tavor, Model::Mlx4];
    Ok(topology.with_hosts(&Hosts {
        cards: models.map(Into::into).into(),
        names: HOSTS.map(Into::into).into(),
        count: None,
    })?)
}

/// Waits until the guest's kernel shows a port in this state.
fn wait_for_state(c: &mut Cluster, hca: usize, port: u8, state: &str) -> Result<()> {
    let file = format!("/sys/class/infiniband/{}/ports/{port}/state", c.device(hca));
    c.on(hca)
        .wait_until(&format!("grep {state} {file}"))
        .map(drop)
}

pub fn the_hcas_replace_the_named_hosts(c: &mut Cluster) -> Result<()> {
    for (hca, name) in HOSTS.into_iter().enumerate() {
        let command = format!("ibstat {}", c.device(hca));
        let text = c.on(hca).sh(&command)?;
        let guid = format!("Node GUID: {:#018x}", node(c, name)?.guid);
        let is_it = text.contains(&guid) && text.contains("Number of ports: 2");
        ensure!(is_it, "HCA {hca} is not {name}:\n{text}");
    }
    wait_for_state(c, 3, 2, "DOWN")
}

/// A second port has its own address, QP0, QP1 and counters.
pub fn a_second_port_asks_and_answers(c: &mut Cluster) -> Result<()> {
    let store = lid(c, "store")?;
    for hca in CABLED_TWICE {
        let port = c.ports(hca)[1];
        let own = port.lid;
        let text = c.diag(3, &format!("smpquery nodeinfo {own}"))?;
        let shown = (number(&text, "LocalPort")?, number(&text, "PortGuid")?);
        ensure!(shown == (2, port.guid), "{text}");
        let text = c.diag(3, &format!("perfquery {own} 2"))?;
        ensure!(number(&text, "PortSelect")? == 2, "{text}");

        c.emu.start_recording();
        c.diag(hca, &format!("smpquery -P 2 nodedesc {store}"))?;
        let text = c.diag(hca, &format!("saquery -P 2 NodeRecord {store}"))?;
        ensure!(text.contains("store"), "{text}");
        let (wire, guid) = (c.emu.stop_recording(), c.emu.tavor(hca).node);
        for qp in 0..2 {
            let has_left = wire.iter().any(|mad| {
                (mad.from.node, mad.from.port, mad.source_qp, mad.slid) == (guid, 2, qp, own)
            });
            ensure!(has_left, "QP{qp} of HCA {hca} port 2 sent nothing");
        }
    }
    Ok(())
}

pub fn a_second_port_loses_its_link_alone(c: &mut Cluster) -> Result<()> {
    for hca in CABLED_TWICE {
        c.emu.command(&format!("link down hca{hca} 2"))?;
        wait_for_state(c, hca, 2, "DOWN")?;
        wait_for_state(c, hca, 1, "ACTIVE")?;
    }
    for hca in CABLED_TWICE {
        c.emu.command(&format!("link up hca{hca} 2"))?;
    }
    c.wait_for_master(0)?;
    (CABLED_TWICE.into_iter()).try_for_each(|hca| wait_for_state(c, hca, 2, "ACTIVE"))
}

/// Joins, multicasts and datagrams. Each interface has a network namespace, so that a ping must cross the fabric.
pub fn ipoib_runs_on_second_ports(c: &mut Cluster) -> Result<()> {
    c.on(0).sh("modprobe ib_ipoib")?;
    for hca in CABLED_TWICE {
        let script = format!(
            "port=$(grep -lx 1 /sys/class/infiniband/{}/device/net/*/dev_port)
            interface=$(basename ${{port%/*}})
            ip netns add hca{hca}
            ip link set $interface netns hca{hca}
            ip -n hca{hca} address add 192.0.2.1{hca}/24 dev $interface
            ip -n hca{hca} link set $interface up",
            c.device(hca)
        );
        c.on(hca).sh(&script)?;
    }
    for hca in CABLED_TWICE {
        let (before, next) = (c.ports(hca)[1].packets_received, (hca + 1) % 3);
        let ping = format!("ip netns exec hca{hca} ping 192.0.2.1{next}");
        c.on(hca).wait_until(&format!("{ping} -c 1"))?;
        c.on(hca).sh(&format!("{ping} -A -c 10 -w 120"))?;
        let came = c.ports(hca)[1].packets_received - before;
        ensure!(came >= 10, "port 2 of HCA {hca} has had {came} packets");
    }
    c.on(0).sh("rmmod ib_ipoib; ip -all netns delete").map(drop)
}

/// For [`super::test_bed`], where port 2 of HCA 0 leads to a subnet that the first SM cannot reach.
pub fn a_second_sm_runs_the_subnet_of_port_2(c: &mut Cluster) -> Result<()> {
    ensure!(lid(c, "plane-2")? == 0, "the first SM has reached it");
    let script = format!(
        "mkdir /run/plane-2
        OSM_CACHE_DIR=/run/plane-2 exec opensm -F /out/opensm0.conf -g {:#x}",
        c.ports(0)[1].guid
    );
    let sm = c.on(0).spawn("opensm-plane-2", &script)?;
    sm.wait_for_log("SUBNET UP")?;
    wait_for("the hosts' second ports", || {
        Ok((node(c, "store-2")?.ports[1].state == ACTIVE).then_some(()))
    })?;
    for (port, near, far) in [(1, "leaf-a", "plane-2"), (2, "plane-2", "leaf-a")] {
        let text = c.diag(0, &format!("saquery -P {port} NodeRecord"))?;
        ensure!(text.contains(near) && !text.contains(far), "{text}");
    }
    c.on(0).stop(&sm)
}
