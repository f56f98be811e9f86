// SPDX-License-Identifier: GPL-2.0

//! Devices in other network namespaces.

use crate::{
    madctl::{is_supported, MADCTL},
    rig::*,
};
use std::process::Command;

fn succeeds(line: &str) -> bool {
    let output = Command::new("sh").args(["-c", line]).output().unwrap();
    output.status.success()
}

/// A network namespace, while each device is in only one.
struct Namespace;

impl Namespace {
    fn new() -> Self {
        // The mode can change only once the namespaces of earlier tests have been cleaned up.
        wait_until("exclusive", || succeeds("rdma system set netns exclusive"));
        assert!(succeeds("ip netns add moving"));
        Self
    }

    fn take(&self, rig: &Rig) {
        let name = rig.device.name();
        assert!(succeeds(&format!("rdma dev set {name} netns moving")));
    }

    /// Ends the namespace, whose devices the kernel then brings home.
    fn end(self, rig: &Rig) {
        drop(self);
        wait_until("the device is back", || {
            umad::node_name(rig, "umad").is_some()
        });
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        succeeds("ip netns del moving");
        wait_until("shared", || succeeds("rdma system set netns shared"));
    }
}

/// D10, V12. The C core frees the port under the driver's agent, so there the driver has none.
fn v12_a_device_moves_with_its_drivers_agents() {
    let rig = Rig::shaped(shape::MLX4 | if rust_core() { shape::TRAPPING } else { 0 });
    rig.set(Reg::SmLid, PEER);
    rig.force(HANDLED | REPLY);
    let assert_works = |qps_created| {
        wait_until("the QPs are made", || {
            rig.get(Reg::QpsCreated) == qps_created
        });
        rig.assert_quiet(1);
        let sent = rig.answers_to(&Mad::new(class::SM, method::GET).with_attr(FORCED));
        let traps = sent
            .iter()
            .filter(|mad| mad.method() == method::TRAP)
            .count();
        assert_eq!((traps, sent.len() - traps), (rust_core().into(), 1));
    };
    let (umad, id) = open_with(&rig, Registration::client(1));
    umad.send(id.to(PEER, 1).waiting(NEVER_MS, 0), &get(1));
    rig.sent();

    let namespace = Namespace::new();
    namespace.take(&rig);
    assert_eq!(errno(umad.try_send(id.to(PEER, 1), &get(2))), EIO);
    assert_works(4);
    namespace.end(&rig);
    assert_works(6);
    let (server, _) = open_with(&rig, get_server());
    rig.inject(&get(3));
    assert_eq!(server.receive().mad, get(3));
}

/// K21, F25.
fn f25_a_response_does_not_cross_namespaces() {
    let (asking, answered) = (Rig::new(), Rig::new());
    let namespace = Namespace::new();
    namespace.take(&answered);
    let agent = Agent::new(&asking, Registration::client(1));
    let request = agent.send(&get(agent.tid(1)), Post::REQUEST);
    let response = asking.sent().mad.response();
    assert_eq!(answered.answers_to(&response), []);
    if rust_core() {
        asking.assert_quiet(1);
        assert_idle(&agent);
        asking.inject(&response);
    }
    assert_answered(&agent, request);
    namespace.end(&answered);
}

fn the_log_and_the_histograms_show_only_in_the_devices_namespace() {
    if !is_supported("log") {
        return;
    }
    let (rig, namespace) = (Rig::new(), Namespace::new());
    namespace.take(&rig);
    rig.inject(&get(1).with_base_version(9));
    rig.answers_to(&Mad::new(class::SM, method::GET).with_attr(attr::NODE_INFO));
    rig.settle(1);
    for words in ["log", "latency show", "metrics"] {
        let shown = format!("{MADCTL} {words} | grep -w {}", rig.device.name());
        let inside = format!("ip netns exec moving {shown}");
        assert!(succeeds(&inside) && !succeeds(&shown), "{words}");
    }
    namespace.end(&rig);
}

cases![
    the_log_and_the_histograms_show_only_in_the_devices_namespace,
    v12_a_device_moves_with_its_drivers_agents,
    f25_a_response_does_not_cross_namespaces,
];
