// SPDX-License-Identifier: GPL-2.0

//! The hooks of `CONFIG_SECURITY_INFINIBAND`, which Debian's kernel leaves out.
//!
//! No policy is needed to see them run: they refuse a P_Key index that is not in the port's table,
//! and any SMP of an agent that they have not set up.

use crate::{flood::*, rig::*};

const BAD_INDEX: u32 = PKEYS as u32;

fn has_hooks() -> bool {
    text("/proc/kallsyms").contains(" ib_mad_enforce_security\t")
}

/// K4.
fn each_post_is_checked_with_its_p_key_index() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    let post = |pkey_index| {
        errno(agent.try_send(
            &get(1),
            Post {
                pkey_index,
                ..Post::ONE_WAY
            },
        ))
    };
    assert_eq!(
        [post(BAD_INDEX - 1), post(BAD_INDEX)],
        [0, if has_hooks() { EINVAL } else { 0 }]
    );
    assert_eq!(rig.settle(1).len(), if has_hooks() { 1 } else { 2 });
}

/// K4.
fn each_receive_is_checked_with_its_p_key_index() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, get_server());
    agent.send(&get(agent.tid(1)), Post::REQUEST);
    for mad in [get(1), rig.sent().mad.response()] {
        rig.inject_as(
            Meta {
                pkey_index: BAD_INDEX,
                ..Meta::from_peer(&mad)
            },
            &mad,
        );
        rig.assert_quiet(1);
        assert_eq!(
            agent.event_within(Duration::ZERO).is_none(),
            has_hooks(),
            "{mad:?}"
        );
    }
}

/// K4: the hooks keep QP0's agents on a list, which a missed clean-up corrupts.
fn qp0_agents_are_set_up_and_cleaned_up() {
    let rig = Rig::new();
    let wanted = Registration::server(class::SM, &[method::GET]);
    for _ in 0..3 {
        let agent = Agent::register(&rig, wanted, option::ECHO).unwrap();
        assert_eq!(errno(Agent::register(&rig, wanted, 0)), EINVAL);
        let mad = Mad::new(class::SM, method::GET);
        assert_eq!(rig.answers_to(&mad), [mad.response()]);
        agent.unregister();
    }
}

/// On the debug kernel, kmemleak then looks for what is left.
fn f20_10_000_refused_mads_leave_nothing_behind() {
    const MADS: u64 = 10_000;
    let rig = unrecorded(0);
    let (umad, _) = open_with(&rig, get_server());
    let request = get(1);
    let refused = Meta {
        pkey_index: BAD_INDEX,
        ..Meta::from_peer(&request)
    };
    (0..MADS).for_each(|_| rig.inject_as(refused, &request));
    drain(&rig);
    assert_eq!(umad.try_receive().is_none(), has_hooks());
    rig.assert_counted("drop_security", if has_hooks() { MADS } else { 0 });
    assert_serves(&rig);
}

cases![
    each_post_is_checked_with_its_p_key_index,
    each_receive_is_checked_with_its_p_key_index,
    qp0_agents_are_set_up_and_cleaned_up,
    f20_10_000_refused_mads_leave_nothing_behind,
];
