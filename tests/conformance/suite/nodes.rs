// SPDX-License-Identifier: GPL-2.0

//! The device nodes: names and numbers, issm, namespaces and netlink.

use crate::netlink::query_chardev;
use crate::rig::*;
use conformance::umad::{node, node_name, open_node, CLASS_DIR};
use libc::{EOPNOTSUPP, O_NONBLOCK};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const IS_SM: u32 = 2;

fn number(port: &Port) -> u32 {
    node_name(port, "umad").unwrap()["umad".len()..]
        .parse()
        .unwrap()
}

fn device_number(path: PathBuf) -> (u32, u32) {
    let dev = fs::metadata(path).unwrap().rdev();
    (libc::major(dev), libc::minor(dev))
}

fn rdma(args: &[&str]) -> bool {
    Command::new("rdma")
        .args(args)
        .output()
        .unwrap()
        .status
        .success()
}

/// Runs `call` in a thread that has a network namespace of its own.
fn in_new_namespace<T: Send>(call: impl FnOnce() -> T + Send) -> T {
    let isolated = || {
        // SAFETY: The call takes no pointer, and affects only this thread.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
        call()
    };
    std::thread::scope(|scope| scope.spawn(isolated).join().unwrap())
}

/// U1, U15.
fn each_port_has_nodes_that_sysfs_describes() {
    let rig = Rig::with_ports(0, 2, 0);
    let class = Path::new(CLASS_DIR);
    assert_eq!(text(class.join("abi_version")), "5");
    let parent = |device: PathBuf| fs::canonicalize(device.join("device")).unwrap();
    for port in [1, 2].map(|number| rig.device.port(number)) {
        let n = number(&port);
        for (kind, minor) in [("umad", n), ("issm", 64 + n)] {
            let name = format!("{kind}{n}");
            assert_eq!(node_name(&port, kind).as_ref(), Some(&name));
            assert_eq!(device_number(node(&port, kind)), (231, minor));
            assert_eq!(parent(class.join(&name)), parent(rig.device.sysfs()));
            let uevent = text(class.join(&name).join("uevent"));
            assert!(
                uevent.contains(&format!("DEVNAME=infiniband/{name}")),
                "{uevent}"
            );
        }
    }
}

/// U1.
fn ibdev_follows_a_rename() {
    let rig = Rig::new();
    let ibdev = Path::new(CLASS_DIR)
        .join(node_name(&rig, "umad").unwrap())
        .join("ibdev");
    assert!(rdma(&["dev", "set", rig.device.name(), "name", "renamed"]));
    assert_eq!(text(ibdev), "renamed");
}

/// U1, U3.
fn a_removed_ports_number_is_used_again() {
    let [first, second] = [Rig::new(), Rig::new()];
    let (freed, path) = (number(&first), node(&first, "umad"));
    assert_eq!(number(&second), freed + 1);
    let umad = Umad::open(&first);
    first.remove();
    assert!(!path.exists());
    let still_open = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&umad.0));
    assert_eq!(errno(open_node(still_open.as_ref(), 0)), libc::ENXIO);
    assert_eq!(number(&Rig::new()), freed);
}

/// U1.
fn ports_beyond_the_first_64_get_another_major() {
    let rig = Rig::with_ports(shape::NO_QP1, 66, 0);
    let last = rig.device.port(66);
    assert!(number(&last) > 64);
    let numbers = ["umad", "issm"].map(|kind| device_number(node(&last, kind)));
    assert!(numbers[0] != numbers[1] && numbers.iter().all(|(major, _)| *major != 231));

    let (umad, id) = open_with(&last, Registration::client(0));
    umad.send(
        id.to(PERMISSIVE, 0),
        &Mad::directed(&[]).with_attr(attr::NODE_INFO),
    );
    assert_eq!(umad.receive().mad[100], 66, "the local port number");
    let _issm = open_node(&node(&last, "issm"), 0).unwrap();
    assert_eq!(last.get(Reg::CapMask), IS_SM);
}

/// U14.
fn issm_has_one_holder_who_sets_is_sm() {
    let rig = Rig::new();
    let path = node(&rig, "issm");
    let start_opening = || {
        let path = path.clone();
        Blocked::start(move || open_node(&path, 0))
    };
    let holder = open_node(&path, O_NONBLOCK).unwrap();
    assert_eq!(rig.get(Reg::CapMask), IS_SM);
    assert_eq!(errno(open_node(&path, O_NONBLOCK)), EAGAIN);
    assert_eq!(errno(start_opening().interrupt()), EINTR);
    let next = start_opening();
    next.assert_waiting();
    drop(holder);
    let holder = next.finish().unwrap();
    assert_eq!(rig.get(Reg::CapMask), IS_SM);
    drop(holder);
    assert_eq!(rig.get(Reg::CapMask), 0);
}

/// U13, U14.
fn removal_wakes_a_blocked_issm_open() {
    let rig = Rig::new();
    let path = node(&rig, "issm");
    let _holder = open_node(&path, 0).unwrap();
    let open = Blocked::start(move || errno(open_node(&path, 0)));
    rig.remove();
    if rust_umad() {
        assert_eq!(open.finish(), libc::ENXIO);
    } else {
        // It must go before the holder does, or the C module uses the device that is gone.
        open.assert_waiting();
        assert_eq!(open.interrupt(), EINTR);
    }
}

/// U3, U14.
fn only_a_namespace_that_sees_the_device_can_open_it() {
    let rig = Rig::new();
    let paths = ["umad", "issm"].map(|kind| node(&rig, kind));
    let open = || {
        paths
            .each_ref()
            .map(|path| errno(open_node(path, O_NONBLOCK)))
    };
    // The mode can change only once the last namespace has been cleaned up.
    let set_mode = |mode| wait_until(mode, || rdma(&["system", "set", "netns", mode]));
    set_mode("exclusive");
    let (inside, outside) = (in_new_namespace(open), open());
    set_mode("shared");
    assert_eq!((inside, outside), ([libc::EPERM; 2], [0; 2]));
    assert_eq!(in_new_namespace(open), [0; 2]);
}

/// U3.
fn opening_needs_no_capability() {
    let rig = Rig::new();
    let path = node(&rig, "umad");
    std::os::unix::fs::chown(&path, Some(1000), None).unwrap();
    // SAFETY: The call takes no pointer. The rig needs only the file that it has open.
    assert_eq!(unsafe { libc::setuid(1000) }, 0);
    let umad = Umad(open_node(&path, 0).unwrap());
    assert_eq!(errno(umad.register(Registration::client(0))), 0);
}

/// U2.
fn netlink_names_a_ports_nodes() {
    let rig = Rig::with_ports(shape::LAST_PORT_MUTE, 3, 0);
    let port = rig.device.port(2);
    let expected = |kind| {
        Ok((
            node_name(&port, kind).unwrap(),
            device_number(node(&port, kind)),
            5,
        ))
    };
    assert_eq!(
        query_chardev(&rig.device, Some(2), "umad"),
        expected("umad")
    );
    let issm = if rust_umad() {
        expected("issm")
    } else {
        Err(EOPNOTSUPP)
    };
    assert_eq!(query_chardev(&rig.device, Some(2), "issm"), issm);
    for (number, error) in [(Some(3), EOPNOTSUPP), (Some(4), EINVAL), (None, EINVAL)] {
        assert_eq!(
            query_chardev(&rig.device, number, "umad"),
            Err(error),
            "port {number:?}"
        );
    }
}

/// U2.
fn the_module_has_the_aliases_of_both_clients() {
    let aliases = Command::new("modinfo")
        .args(["-F", "alias", "ib_umad"])
        .output()
        .unwrap()
        .stdout;
    let mut aliases: Vec<_> = std::str::from_utf8(&aliases).unwrap().lines().collect();
    aliases.sort_unstable();
    assert_eq!(aliases, ["rdma-client-issm", "rdma-client-umad"]);
}

/// U15, U17.
fn libibumad_finds_the_port_and_queries_its_neighbour() {
    let [a, b] = Rig::pair(0, 0);
    let query = [
        "-C",
        a.device.name(),
        "-t",
        "30000",
        "-D",
        "portinfo",
        "0,1",
    ];
    let output = Command::new("smpquery").args(query).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout).replace('.', "");
    assert!(said.contains(&format!("\nLid:{}\n", b.lid())), "{output:?}");
}

cases![
    each_port_has_nodes_that_sysfs_describes,
    ibdev_follows_a_rename,
    a_removed_ports_number_is_used_again,
    ports_beyond_the_first_64_get_another_major,
    issm_has_one_holder_who_sets_is_sm,
    removal_wakes_a_blocked_issm_open,
    only_a_namespace_that_sees_the_device_can_open_it,
    opening_needs_no_capability,
    netlink_names_a_ports_nodes,
    the_module_has_the_aliases_of_both_clients,
    libibumad_finds_the_port_and_queries_its_neighbour,
];
