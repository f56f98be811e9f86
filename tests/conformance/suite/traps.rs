// SPDX-License-Identifier: GPL-2.0

//! Traps that an adapter hands to its own port with source LID 0, for the host to send to the SM.

use crate::rig::*;

const SM_LID: u16 = 0x55;

fn trap(class: u8) -> Mad {
    let mad = Mad::new(class, method::TRAP)
        .with_attr(attr::NOTICE)
        .with_data(232);
    mad.with_tid(0x0102_0304_0506_0708)
        .with_m_key(0x1122_3344_5566_7788)
}

fn managed(flags: u32) -> Rig {
    let rig = Rig::shaped(flags);
    rig.set(Reg::SmLid, SM_LID);
    rig
}

/// Raises a trap. Returns what is sent, and whether the driver saw it.
fn raise(rig: &Rig, mad: &Mad) -> (Vec<Captured>, bool) {
    rig.inject_as(
        Meta {
            slid: 0,
            ..Meta::from_peer(mad)
        },
        mad,
    );
    (
        rig.settle(class::qp(mad.class())),
        !rig.processed().is_empty(),
    )
}

/// D11.
fn the_core_sends_a_local_trap_to_the_sm_once() {
    let rig = managed(0);
    for (count, class) in (1..).zip([class::SM, class::PERF]) {
        // The SM moves, and no event says so.
        let (lid, sl) = (u32::from(SM_LID) + count, count);
        rig.set(Reg::SmLid, lid);
        rig.set(Reg::SmSl, sl);
        let agent = Agent::new(&rig, Registration::server(class, &[method::TRAP]));
        let (sent, driver_saw) = raise(&rig, &trap(class));
        let agent_saw = agent.event_within(Duration::ZERO).is_some();
        assert_eq!((driver_saw, agent_saw), (!rust_core(), !rust_core()));

        let qp = class::qp(class);
        let sent = sent
            .into_iter()
            .map(|Captured { meta, mad, .. }| (meta.src_qp, meta.dest_qp, meta.dlid, meta.sl, mad));
        assert_eq!(
            Vec::from_iter(sent),
            Vec::from_iter(rust_core().then(|| (qp, qp, lid, sl, trap(class))))
        );
        rig.assert_counted("traps_forwarded", count.into());
    }
}

/// D11.
fn a_local_trap_is_dropped_while_no_sm_is_known() {
    let rig = Rig::new();
    let (sent, driver_saw) = raise(&rig, &trap(class::SM));
    assert_eq!((sent.len(), driver_saw), (0, !rust_core()));
    rig.assert_counted("drop_trap_no_sm", 1);
}

/// D11, S4.
fn a_directed_local_trap_never_reaches_the_driver() {
    let rig = managed(0);
    let directed = Mad::directed(&[])
        .with_method(method::TRAP)
        .with_hop_pointer(1);
    let (sent, driver_saw) = raise(&rig, &directed);
    assert_eq!((sent.len(), driver_saw), (0, !rust_core()));

    let agent = Agent::new(&rig, Registration::client(0));
    let posted = agent.send(&directed.with_dr_slid(0), Post::ONE_WAY);
    assert_completes(&agent, posted, status::SUCCESS);
    assert_eq!(rig.processed().len(), usize::from(!rust_core()));
    rig.assert_quiet(0);
    rig.assert_counted("drop_trap_directed", 2);
}

/// D11.
fn opa_and_mlx5_drivers_keep_their_local_traps() {
    for flags in [shape::OPA, shape::MLX5] {
        let (sent, driver_saw) = raise(&managed(flags), &trap(class::SM));
        assert_eq!((sent.len(), driver_saw), (0, true), "shape {flags:#x}");
    }
}

/// D11, K20.
fn a_trap_from_the_fabric_goes_to_its_agent() {
    let rig = managed(0);
    let agent = Agent::new(&rig, Registration::server(class::SM, &[method::TRAP]));
    assert_eq!(rig.answers_to(&trap(class::SM)), []);
    assert_eq!(agent.received().mads, [trap(class::SM)]);
}

/// D6, D11.
fn the_sms_trap_repress_reaches_the_driver() {
    let rig = managed(0);
    raise(&rig, &trap(class::SM));
    let repress = trap(class::SM).with_method(method::TRAP_REPRESS);
    assert_eq!(rig.answers_to(&repress), []);
    assert_eq!(rig.processed().pop().map(|call| call.mad), Some(repress));
}

/// D11.
fn an_sm_on_the_same_port_gets_the_local_trap_once() {
    let rig = Rig::new();
    rig.set(Reg::SmLid, rig.lid());
    let agent = Agent::new(&rig, Registration::server(class::SM, &[method::TRAP]));
    raise(&rig, &trap(class::SM));
    assert_eq!(
        agent.received().report.slid,
        if rust_core() { rig.lid().into() } else { 0 }
    );
    rig.assert_quiet(0);
    assert_idle(&agent);
}

cases![
    the_core_sends_a_local_trap_to_the_sm_once,
    a_local_trap_is_dropped_while_no_sm_is_known,
    a_directed_local_trap_never_reaches_the_driver,
    opa_and_mlx5_drivers_keep_their_local_traps,
    a_trap_from_the_fabric_goes_to_its_agent,
    the_sms_trap_repress_reaches_the_driver,
    an_sm_on_the_same_port_gets_the_local_trap_once,
];
