// SPDX-License-Identifier: GPL-2.0

//! The commands in plain words, and the faults that they start.

use super::*;
use crate::fabric::counters::{Counter, PORT_COUNTERS};
use crate::fabric::port::State;
use std::time::Duration;

impl Fabric {
    fn try_say(&mut self, line: &str) -> crate::Result<String> {
        self.command(&shlex::split(line).unwrap())
    }

    pub(super) fn say(&mut self, line: &str) -> String {
        self.try_say(line).unwrap()
    }

    fn answers(&mut self, lid: u16, attribute: u16) -> bool {
        self.ask(lid, get(attribute, 0)).is_some()
    }

    fn wait(&mut self, millis: u64) {
        self.advance(self.now + Duration::from_millis(millis));
    }
}

#[test]
fn a_node_has_many_names() {
    let mut fabric = subnet();
    let shown = fabric.say("show tavor-1");
    assert_eq!(
        shown,
        "Ca 0x0002c90200000020 \"tavor-1\" hca1
  port 1 Active lid 2 lmc 0 guid 0x0002c90200000021 4xSDR to \"switch-b\" port 1\n"
    );
    for name in [
        "hca1",
        "TAVOR-1",
        "lid:2",
        "0x2c90200000021",
        "H-0002c90200000020",
    ] {
        assert_eq!(fabric.say(&format!("show {name}")), shown);
    }
    fabric.say("node add switch 'MF0;leaf7:Q/U1\x1b' 2");
    assert!(fabric.say("show leaf7").contains(r"U1\u{1b}"));
}

#[test]
fn a_refused_command_names_its_cause_and_changes_nothing() {
    let mut fabric = subnet();
    fabric.say("node add ca 'twin a' 1");
    fabric.say("node add ca 'twin b' 1");
    let before = fabric.snapshot();
    for (line, cause) in [
        ("link down nobody 1", "there is no node \"nobody\""),
        ("link down twin", "\"twin\" names 2 nodes"),
        (
            "link down switch-a 9",
            "has no port 9: its ports are 0 to 8",
        ),
        ("link flap switch-a 5", "port 5 has no cable"),
        (
            "link add switch-a 5 switch-b 1",
            "port 1 already has a cable",
        ),
        ("link add switch-a 5 switch-b 0", "is inside the switch"),
        ("link add switch-a 5 switch-a 5", "cabled to itself"),
        ("link slow switch-a 7 QDR", "4xQDR is not below"),
        ("link slow switch-a 7 3x", "expected a rate"),
        ("link lose switch-a 7 NaN", "expected a percentage"),
        ("node remove hca0", "a guest drives it"),
        ("node add ca x 1 --guid 0x2c90200000020", "is in use"),
        ("node lid node-1 49152", "expected a LID below 49152"),
        ("node mute node-1 --attribute Foo", "one of ClassPortInfo"),
        ("counter set node-1 1 Foo 1", "tavor counter list"),
        ("counter rise node-1 1 PortRcvErrors inf", "above 0"),
        ("fault clear 0", "there is no fault 0"),
        (
            "route node-1 lid:99",
            "ends at \"switch-a\", where there is no route",
        ),
        ("explode", "unrecognized subcommand"),
    ] {
        let error = fabric.try_say(line).unwrap_err().to_string();
        assert!(error.contains(cause), "{line}: {error}");
    }
    assert_eq!(
        (fabric.snapshot(), fabric.say("fault list")),
        (before, String::new())
    );
}

#[test]
fn nodes_and_links_come_and_go() {
    let mut fabric = subnet();
    assert_eq!(
        fabric.say("route hca0 switch-b"),
        "\"tavor-0\" port 1 -> \"switch-a\" port 1\n\"switch-a\" port 7 -> \"switch-b\" port 7\n"
    );
    fabric.say("link down switch-b");
    let links = fabric.snapshot().links;
    assert_eq!(links.iter().filter(|link| link.up).count(), 4);
    fabric.say("link up switch-b");

    fabric.say("link lose node-1 1 100");
    fabric.say("node remove node-1");
    assert_eq!(fabric.say("fault list"), "");
    let guid = fabric.say("node add ca new 2");
    fabric.say(&format!("link add {guid} 2 switch-a 2 --rate 2xHDR"));
    assert!(fabric
        .say("show switch-a")
        .contains("port 2 Init 2xHDR to \"new\" port 2"));
    // The last link has taken the removed one's index.
    fabric.say("link remove switch-a 8");
    let after = fabric.snapshot();
    assert_eq!((after.nodes.len(), after.links.len()), (10, 9));
    assert_eq!(fabric.port(end(SWITCH_B, 8)).state, State::Down);
    assert!(after.links.iter().all(|link| link.up));
    assert_eq!(fabric.trap_counts(end(SWITCH_A, 0)).pending, 1);
}

#[test]
fn a_host_does_not_join_two_subnets() {
    let mut fabric = subnet();
    for line in [
        "link remove switch-a 7",
        "link remove switch-a 8",
        "node add ca both 2",
        "link add both 1 switch-a 7",
        "link add both 2 switch-b 7",
    ] {
        fabric.say(line);
    }
    let near = fabric.snapshot().subnet(fabric.id(fabric.tavor(0)));
    assert_eq!((near.nodes.len(), near.links.len()), (6, 5));
    assert_eq!(near.nodes[5].ports.len(), 1);
}

#[test]
fn a_reset_node_forgets_its_configuration() {
    let mut fabric = subnet();
    fabric.say("node reset switch-b");
    let view = &fabric.snapshot().nodes[usize::from(SWITCH_B) - 1];
    assert_eq!((view.ports[0].lid, view.forwarding.len()), (0, 1));
    assert_eq!((view.ports[7].state, view.ports[7].link_downed), (2, 0));
    fabric.say("node reset node-1 1");
    let port = fabric.port(end(NODE_1, 1));
    assert_eq!((port.lid(), port.state), (0, State::Init));
}

#[test]
fn a_link_trains_at_the_best_rate_that_the_ports_and_the_faults_allow() {
    let (mut fabric, port) = (subnet(), end(SWITCH_A, 5));
    fabric.say("link add switch-a 5 switch-b 5 --rate 4xHDR");
    // The supported and active widths, the active speed, and the active and supported extended speeds.
    let rates = |fabric: &Fabric| [30, 31, 35, 62].map(|at| fabric.port(port).info(0)[at]);
    assert_eq!(rates(&fabric), [19, 2, 0x47, 0x47]);
    fabric.say("link slow switch-b 5 1xDDR");
    assert_eq!(rates(&fabric), [19, 1, 0x27, 0x07]);
    fabric.say("fault clear 0");
    fabric.edit_port(port, |info| (info[29], info[63]) = (16, 30));
    assert_eq!(rates(&fabric), [19, 2, 0x47, 0x47]);
    fabric.edit_port(port, |info| (info[32], info[63]) = (1, 0));
    assert_eq!(rates(&fabric), [19, 16, 0x47, 0x07]);
}

#[test]
fn a_link_flaps_as_often_as_it_is_told() {
    let (mut fabric, port) = (subnet(), end(NODE_1, 1));
    fabric.say("link flap node-1 1 --down-ms 100 --up-ms 200 --times 2");
    fabric.wait(0);
    let ups = [0; 7].map(|_| {
        let up = fabric.peer(port).is_some();
        fabric.wait(100);
        u8::from(up)
    });
    assert_eq!(ups, [0, 1, 1, 0, 1, 1, 1]);
    assert_eq!(
        fabric.port(port).counters.get(Counter::LinkDownedCounter),
        2
    );
    fabric.say("link flap node-1 1");
    fabric.wait(0);
    assert_eq!(fabric.say("fault list"), "1: link flap node-1 1 (hits 1)\n");
    fabric.say("fault clear");
    assert!(fabric.peer(port).is_some());
}

#[test]
fn a_seed_repeats_the_losses_whatever_else_is_sent() {
    let run = |seed: u64, noise: bool| {
        let mut fabric = subnet();
        fabric.say(&format!("fault seed {seed}"));
        fabric.say("link lose node-1 1 25%");
        fabric.say("node mute node-4 --share 50");
        let answered = [0; 400].map(|_| {
            _ = noise && fabric.answers(NODE_4, sma::NODE_INFO);
            fabric.answers(NODE_1, sma::NODE_INFO)
        });
        let lost = answered.iter().filter(|answered| !**answered).count();
        let errors = [end(NODE_1, 1), end(SWITCH_A, 2)]
            .map(|end| fabric.port(end).counters.get(Counter::PortRcvErrors));
        assert_eq!(errors[0] + errors[1], lost as u64);
        // A request or its answer is lost with a chance of 7 in 16.
        assert!((140..210).contains(&lost), "{lost}");
        answered
    };
    assert_eq!(run(7, false), run(7, true));
    assert_ne!(run(7, false), run(8, false));
}

#[test]
fn a_mute_switch_still_forwards() {
    let mut fabric = subnet();
    fabric.say("node mute switch-b --attribute SwitchInfo");
    assert!(!fabric.answers(SWITCH_B, sma::SWITCH_INFO));
    assert!(fabric.answers(SWITCH_B, sma::NODE_INFO));
    // PortCounters has the same ID in another class.
    let counters = request(class::PERFORMANCE, PORT_COUNTERS, 0, None);
    assert!(fabric.ask(SWITCH_B, counters).is_some());
    fabric.say("node mute switch-b --port 8");
    assert!(fabric.answers(SWITCH_B, sma::NODE_INFO));
    fabric.say("node mute switch-b");
    assert!(!fabric.answers(SWITCH_B, sma::NODE_INFO));
    assert!(fabric.answers(NODE_4, sma::NODE_INFO));
}

#[test]
fn a_delayed_answer_comes_when_it_is_due() {
    let mut fabric = subnet();
    fabric.say("node delay node-1 300");
    assert!(!fabric.answers(NODE_1, sma::NODE_INFO));
    for (millis, answers) in [(299, 0), (1, 1), (1000, 0)] {
        fabric.wait(millis);
        assert_eq!(fabric.packets().len(), answers);
    }
}

#[test]
fn a_counter_rises_at_its_rate_and_on_from_a_reset() {
    let mut fabric = subnet();
    let errors =
        |fabric: &Fabric| (fabric.port(end(NODE_1, 1)).counters).get(Counter::PortRcvErrors);
    fabric.say("counter rise node-1 1 portrcverrors 2.5");
    (0..100).for_each(|_| fabric.wait(20));
    assert_eq!(errors(&fabric), 5);
    fabric.say("counter set node-1 1 PortRcvErrors 0");
    fabric.wait(4000);
    fabric.say("fault clear");
    fabric.wait(4000);
    assert_eq!(errors(&fabric), 10);
}

#[test]
fn guids_and_lids_can_be_duplicated() {
    let mut fabric = subnet();
    let guids = |fabric: &mut Fabric, lid| {
        let info = fabric.ask(lid, get(sma::NODE_INFO, 0)).unwrap();
        [12, 20].map(|at| info.be64(at::DATA + at))
    };
    let ([node, port], own) = (guids(&mut fabric, NODE_1), guids(&mut fabric, NODE_4));
    fabric.say(&format!("node guid node-4 {node:#x}"));
    assert_eq!(guids(&mut fabric, NODE_4), [node, own[1]]);
    fabric.say(&format!("node guid node-4 {port:#x} --port 1"));
    assert_eq!(guids(&mut fabric, NODE_4), [node, port]);
    fabric.say("fault clear");
    assert_eq!(guids(&mut fabric, NODE_4), own);
    fabric.say("node lid node-4 5");
    assert_eq!(fabric.port(end(NODE_4, 1)).lid(), NODE_1);
    assert!(!fabric.answers(NODE_4, sma::NODE_INFO));
}
