// SPDX-License-Identifier: GPL-2.0

//! Devices that are slow, that stall, and whose QPs fail.

use crate::rig::*;
use std::thread;

const RTS: u32 = 3;
const ERR: u32 = 6;
/// Longer than the 10 s after which our core takes a silent device for stalled.
const PAUSE: Duration = Duration::from_secs(12);

/// How often a QP of the port has been reset, and how many have been made anew.
fn repairs(rig: &Rig) -> [u32; 2] {
    [rig.get(Reg::Resets), rig.get(Reg::QpsCreated) - 2]
}

/// Asserts that a QP sends for an agent that was there before, and receives.
#[track_caller]
fn assert_works(rig: &Rig, agent: &Agent, qp: u32) {
    rig.settle(qp);
    let mad = Mad::new([class::SM, class::PERF][qp as usize], method::GET);
    let request = agent.send(&mad.with_tid(agent.tid(77)), Post::REQUEST);
    rig.inject(&rig.sent().mad.response());
    assert_answered(agent, request);
    wait_until("every receive is posted", || {
        rig.qp(qp).unwrap().receives == RECV_DEPTH
    });
}

/// V1: the completions of three replies wait in the CQ while the driver sleeps.
fn v1_a_slow_firmware_command_is_no_stall() {
    let rig = Rig::shaped(shape::MLX4);
    rig.force(HANDLED | REPLY);
    rig.set(Reg::ForcedDelay, PAUSE.as_millis() as u32);
    let stall = rig.stall();
    (0..3).for_each(|tid| assert_eq!(rig.answers_to(&get(tid)).len(), 1));
    rig.processed();
    rig.inject(&get(3).with_attr(FORCED));
    wait_until("the driver sleeps", || !rig.processed().is_empty());
    drop(stall);

    let answer = rig.sent_within(PAUSE + PATIENCE).expect("an answer").mad;
    assert_eq!((answer.tid(), answer.status()), (3, 0));
    rig.assert_quiet(1);
    rig.assert_counted("stalls", 0);
    rig.assert_counted("resets", 0);
    assert_eq!(repairs(&rig), [0, 0]);
}

/// D14, F6, and V2 to V5: whatever the driver, nothing is done to a stalled QP. The rig checks that
/// no slot is reused, and no address handle destroyed, while the device needs it.
fn v2_v3_v4_v5_a_stalled_qp_is_left_alone() {
    let stall_qp = |flags, qp: u32| {
        let (rig, mut log) = (Rig::shaped(flags), KernelLog::start());
        let agent = Agent::new(&rig, Registration::client(qp));
        let class = [class::SM, class::PERF][qp as usize];
        let mad = |low| Mad::new(class, method::GET).with_tid(agent.tid(low));
        let stall = rig.stall();
        let held = Vec::from_iter((0..SEND_DEPTH).map(|n| agent.send(&mad(n), Post::ONE_WAY)));
        let waiting = agent.send(&mad(SEND_DEPTH), Post::waiting(50, 2));
        // Only these drivers are known not to need the address handle of a send that they hold.
        let gives_up = rust_core() && flags != 0;
        if gives_up {
            (held.iter()).for_each(|_| assert_eq!(agent.completed().status, status::LOC_QP_OP_ERR));
        }
        if rust_core() {
            assert_completes(&agent, waiting, status::RESP_TIMEOUT_ERR);
            let late = agent.send(&mad(SEND_DEPTH), Post::waiting(50, 0));
            assert_completes(&agent, late, status::RESP_TIMEOUT_ERR);
            log.assert_one(&[&format!("{}: port 1 QP{qp}", rig.device.name()), "stalled"]);
        } else {
            thread::sleep(PAUSE);
        }
        assert_idle(&agent);
        assert_eq!(rig.get(Reg::Sent), SEND_DEPTH);

        drop(stall);
        if !gives_up {
            (held.iter()).for_each(|&it| assert_completes(&agent, it, status::SUCCESS));
        }
        if !rust_core() {
            assert_completes(&agent, waiting, status::RESP_TIMEOUT_ERR);
        }
        rig.await_completions(qp);
        assert_works(&rig, &agent, qp);
        rig.assert_counted("stalls", 1);
        if rust_core() {
            crate::madctl::assert_logged(&rig, serde_json::json!({"event": "stall", "qp": qp}));
        }
        rig.assert_counted("resets", 0);
        assert_eq!(repairs(&rig), [0, 0]);
    };
    thread::scope(|scope| {
        for (flags, qp) in [(shape::MLX5, 1), (shape::MLX4, 0), (0, 1)] {
            scope.spawn(move || stall_qp(flags, qp));
        }
    });
}

/// D14, V3: the agent has gone, and so has the address handle.
fn v3_a_send_that_was_given_up_is_never_posted_again() {
    let rig = Rig::shaped(shape::MLX4);
    let agent = Agent::new(&rig, Registration::client(1));
    let stall = rig.stall();
    rig.set(Reg::FailSend, 1_u32);
    (0..3).for_each(|tid| _ = agent.send(&get(tid), Post::ONE_WAY));
    if rust_core() {
        agent.unregister();
    }
    drop(stall);
    rig.await_completions(1);
    wait_until("QP1 sends", || rig.qp(1).unwrap().state == RTS);
    assert_eq!(rig.settle(1).len(), if rust_core() { 0 } else { 2 });
}

/// D14, V2, V4.
fn a_qp_in_error_is_reset_on_mlx4_and_made_anew_on_mlx5() {
    for (flags, expected) in [(shape::MLX4, [1, 0]), (shape::MLX5, [0, 1])] {
        for qp in [0, 1] {
            let (rig, mut log) = (Rig::shaped(flags), KernelLog::start());
            let agent = Agent::new(&rig, Registration::client(qp));
            let stall = rig.stall();
            let held = agent.send(&get(1), Post::ONE_WAY);
            rig.set(Reg::BreakQp, qp);
            drop(stall);
            assert_ne!(agent.completed().status, status::SUCCESS, "{held:?}");
            if rust_core() {
                rig.await_count("resets", 1);
                assert_works(&rig, &agent, qp);
                assert_eq!(repairs(&rig), expected);
            } else {
                assert_eq!(rig.qp(qp).unwrap().state, ERR);
            }
            log.assert_one(&["Fatal error", "on MAD QP"]);
        }
    }
}

/// D14, V5.
fn v5_a_qp_in_error_is_left_alone_on_other_drivers() {
    let (rig, mut log) = (Rig::new(), KernelLog::start());
    let agent = Agent::new(&rig, Registration::client(1));
    rig.set(Reg::BreakQp, 1_u32);
    for _ in 0..3 {
        let buffer = agent.send(&get(1), Post::ONE_WAY);
        assert_completes(&agent, buffer, status::WR_FLUSH_ERR);
    }
    rig.assert_quiet(0);
    assert_eq!((rig.qp(1).unwrap().state, repairs(&rig)), (ERR, [0, 0]));
    log.assert_one(&["Fatal error", "on MAD QP"]);
}

/// D14, V3: the QP that has halted is one that no change of state reaches.
fn v3_a_failed_send_on_qp1_of_mlx5_has_the_qp_made_anew() {
    let rig = Rig::shaped(shape::MLX5);
    let agent = Agent::new(&rig, Registration::client(1));
    rig.set(Reg::FailSend, 1_u32);
    let failed = agent.send(&get(1), Post::ONE_WAY);
    assert_completes(&agent, failed, status::LOC_PROT_ERR);
    if rust_core() {
        rig.await_count("resets", 1);
        assert_works(&rig, &agent, 1);
        assert_eq!(repairs(&rig), [0, 1]);
    } else {
        let next = agent.send(&get(2), Post::ONE_WAY);
        assert_completes(&agent, next, status::WR_FLUSH_ERR);
    }
}

/// V11.
fn v11_a_failed_cq_is_reported_and_replaced() {
    let (rig, mut log) = (Rig::shaped(shape::MLX4), KernelLog::start());
    let agent = Agent::new(&rig, Registration::client(1));
    rig.set(Reg::BreakCq, 1_u32);
    if rust_core() {
        rig.await_count("resets", 1);
        assert_works(&rig, &agent, 1);
        log.assert_one(&["Fatal error", "port 1 QP1", "its CQ"]);
    }
    assert_eq!(repairs(&rig), [0, rust_core().into()]);
}

/// F28.
fn f28_a_dead_adapter_gets_one_line_and_its_agents_can_leave() {
    for flags in [shape::MLX4, shape::MLX5] {
        let (rig, mut log) = (Rig::shaped(flags), KernelLog::start());
        let [stays, leaves] = [(); 2].map(|()| Agent::new(&rig, Registration::client(1)));
        rig.set(Reg::FailCommands, true);
        rig.set(Reg::BreakQp, 1_u32);
        if rust_core() {
            wait_until("three repairs fail", || rig.get(Reg::FailedCommands) >= 3);
        }
        let request = leaves.send(&get(leaves.tid(1)), Post::waiting(20, 2));
        assert_completes(&leaves, request, status::RESP_TIMEOUT_ERR);
        leaves.send(&get(leaves.tid(2)), Post::REQUEST);
        leaves.unregister();

        rig.set(Reg::FailCommands, false);
        if rust_core() {
            rig.await_count("resets", 1);
            assert_works(&rig, &stays, 1);
            log.assert_one(&[&format!("{}: port", rig.device.name()), "Fatal error"]);
            // The next outage has a line of its own.
            rig.set(Reg::BreakQp, 1_u32);
            rig.await_count("resets", 2);
        }
        log.assert_one(&["Fatal error"]);
    }
}

cases![
    v1_a_slow_firmware_command_is_no_stall,
    v2_v3_v4_v5_a_stalled_qp_is_left_alone,
    v3_a_send_that_was_given_up_is_never_posted_again,
    a_qp_in_error_is_reset_on_mlx4_and_made_anew_on_mlx5,
    v5_a_qp_in_error_is_left_alone_on_other_drivers,
    v3_a_failed_send_on_qp1_of_mlx5_has_the_qp_made_anew,
    v11_a_failed_cq_is_reported_and_replaced,
    f28_a_dead_adapter_gets_one_line_and_its_agents_can_leave,
];
