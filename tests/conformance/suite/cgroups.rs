// SPDX-License-Identifier: GPL-2.0

//! Who pays for what a file holds.

use crate::{flood::*, rig::*};
use std::{fs, path::PathBuf, process::Command};

const ROOT: &str = "/sys/fs/cgroup";

/// A memory cgroup with no process in it.
struct Cgroup(PathBuf);

impl Cgroup {
    /// Makes one, and runs `open` inside it.
    fn opening<T>(open: impl FnOnce() -> T) -> (Self, T) {
        let root = PathBuf::from(ROOT);
        if !root.join("cgroup.procs").exists() {
            let mount = Command::new("mount")
                .args(["-t", "cgroup2", "none", ROOT])
                .status();
            assert!(mount.unwrap().success());
        }
        fs::write(root.join("cgroup.subtree_control"), "+memory").unwrap();
        let own = root.join(std::process::id().to_string());
        fs::create_dir(&own).unwrap();
        fs::write(own.join("cgroup.procs"), "0").unwrap();
        let opened = open();
        fs::write(root.join("cgroup.procs"), "0").unwrap();
        (Self(own), opened)
    }

    fn kib(&self) -> u64 {
        text(self.0.join("memory.current")).parse::<u64>().unwrap() >> 10
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        fs::remove_dir(&self.0).unwrap();
    }
}

fn unread_requests_are_charged_and_stop_past_the_cgroups_limit() {
    const FLOOD: u64 = 8000;
    let rig = unrecorded(shape::OPA);
    let (cgroup, (umad, id)) = Cgroup::opening(|| open_with(&rig, get_server()));
    fs::write(cgroup.0.join("memory.max"), "2M").unwrap();
    let request = get(1);
    (0..FLOOD).for_each(|_| rig.inject(&request));
    drain(&rig);
    let charged = cgroup.kib();
    assert!((9 << 10..11 << 10).contains(&charged), "{charged} KiB");
    let dropped = counter(&rig, "drop_unread_limit");
    assert_serves(&rig);

    // What the file is owed still comes.
    rig.set(Reg::Capture, true);
    umad.send(id.to(PEER, 1).waiting(NEVER_MS, 0), &request);
    let response = rig.sent().mad.response();
    rig.answers_to(&response);
    (dropped..FLOOD).for_each(|_| assert_eq!(umad.receive().mad.method(), method::GET));
    assert_eq!(umad.receive().mad, response);
    wait_until("the charge is returned", || cgroup.kib() < 2 << 10);
}

fn an_unread_table_is_charged() {
    let [a, b] = Rig::pair(0, 0);
    let (cgroup, (client, id)) =
        Cgroup::opening(|| open_with(&a, Registration::client(1).with_rmpp()));
    let sa = Registration::server(class::SA, &[method::GET_TABLE]).with_rmpp();
    let (server, sa) = open_with(&b, sa);
    let query = Mad::new(class::SA, method::GET_TABLE);
    client.send(id.to(b.lid(), 1).waiting(NEVER_MS, 0), &query);
    let table = server.receive().mad.response().with_rmpp_data(0);
    server.send(sa.to(a.lid(), 1).waiting(0, 10), &table.with_len(1 << 20));
    assert_ne!(client.poll(libc::POLLIN, PATIENCE), 0);
    assert!(cgroup.kib() > 1536, "{} KiB", cgroup.kib());
}

cases![
    unread_requests_are_charged_and_stop_past_the_cgroups_limit,
    an_unread_table_is_charged,
];
