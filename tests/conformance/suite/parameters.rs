// SPDX-License-Identifier: GPL-2.0

//! `ib_core`'s parameters. Setting them means unloading the whole stack, which this tests too.

use crate::rig::*;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

/// The stack, loaded with other queue sizes until this is dropped.
struct Reloaded;

impl Reloaded {
    fn with(send: i32, recv: i32) -> Self {
        reload(&format!("send_queue_size={send} recv_queue_size={recv}"));
        Self
    }
}

impl Drop for Reloaded {
    fn drop(&mut self) {
        reload("");
    }
}

fn reload(parameters: &str) {
    let script = format!("rmmod ib_mad_kagent ib_loopback ib_umad ib_core; modprobe ib_core {parameters}; modprobe ib_umad");
    assert!(Command::new("sh")
        .args(["-ec", &script])
        .status()
        .unwrap()
        .success());
    conformance::load_modules();
}

fn assert_sizes(send: u32, recv: u32) {
    for (name, size) in [("send", send), ("recv", recv)] {
        let path = format!("/sys/module/ib_core/parameters/{name}_queue_size");
        assert_eq!(text(&path), size.to_string());
        assert_eq!(
            std::fs::metadata(path).unwrap().permissions().mode() & 0o777,
            0o444
        );
    }
    let qp = Rig::new().qp(1).unwrap();
    assert_eq!((qp.send_depth, qp.recv_depth), (send, recv));
}

/// D3.
fn queue_sizes_are_read_only_and_clamped() {
    assert_sizes(SEND_DEPTH, RECV_DEPTH);
    let _stack = Reloaded::with(-1, 100_000);
    assert_sizes(64, 8192);
}

/// D3, D15, R5.
fn the_receive_queues_size_sets_the_window_and_the_request_limit() {
    let _stack = Reloaded::with(100_000, 1);
    assert_sizes(8192, 64);
    let rig = Rig::new();
    let agent = Agent::new(
        &rig,
        Registration::server(class::SA, &[method::SET]).with_rmpp(),
    );
    let first = Mad::new(class::SA, method::SET)
        .with_rmpp_data(300)
        .segments()
        .remove(0);
    assert_eq!(rig.answers_to(&first), [first.ack(1, 1 + 64 / 8)]);

    let query = |low| Mad::new(class::SA, method::GET).with_tid(agent.tid(low));
    (0..5).for_each(|low| _ = agent.send(&query(low), Post::REQUEST));
    assert_eq!(rig.settle(1).len(), 64 / 32);
}

cases![
    queue_sizes_are_read_only_and_clamped,
    the_receive_queues_size_sets_the_window_and_the_request_limit,
];
