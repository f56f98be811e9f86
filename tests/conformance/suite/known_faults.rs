// SPDX-License-Identifier: GPL-2.0

//! Faults of the C modules that `Documentation/compatibility.md` lists, and no other test shows.

use crate::extended::*;
use conformance::umad::{node, open_node};

/// K16.
fn a_local_smps_completion_outlives_the_handler() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(0));
    let query = Mad::directed(&[]).with_attr(attr::NODE_INFO);
    let to_itself = Post {
        dlid: PERMISSIVE,
        ..Post::REQUEST
    };
    agent.send(&query.with_tid(agent.tid(1)), to_itself);
    assert_eq!(agent.received().report.wc_on_stack != 0, !rust_core());
}

/// U14. This crashes the C module, so there it runs only if `CRASH` is set.
fn the_holder_of_issm_may_close_after_removal_while_another_waits() {
    if !rust_umad() && std::env::var_os("CRASH").is_none() {
        return;
    }
    let rig = Rig::new();
    let path = node(&rig, "issm");
    let holder = open_node(&path, 0).unwrap();
    let open = Blocked::start(move || errno(open_node(&path, 0)));
    rig.remove();
    drop(holder);
    assert_eq!(open.finish(), libc::ENXIO);
}

/// K19.
fn a_second_program_can_hear_reports_only_as_a_listener() {
    let rig = Rig::new();
    let (_first, second) = (open_with(&rig, reports(0)), Umad::open(&rig));
    assert_eq!(errno(second.register(reports(0))), EINVAL);
    let listens = second.register(reports(LISTEN)).is_ok();
    assert_eq!(listens, rust_core() && rust_umad());
}

cases![
    a_local_smps_completion_outlives_the_handler,
    the_holder_of_issm_may_close_after_removal_while_another_waits,
    a_second_program_can_hear_reports_only_as_a_listener,
];
