// SPDX-License-Identifier: GPL-2.0

//! Creating, posting and freeing buffers, and who owns them when.

use crate::rig::*;
use std::sync::Arc;

const CONTEXTS: [Context; 3] = [Context::Process, Context::Locked, Context::Timer];

fn table(len: usize) -> Mad {
    Mad::new(class::SA, method::GET_TABLE).with_rmpp_data(len)
}

/// K6, K7, K9, K14, K15.
fn the_send_calls_work_in_every_context() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1).with_rmpp());
    let plain = Mad::new(class::SA, method::GET).with_data(200);
    for (context, mad) in CONTEXTS
        .into_iter()
        .flat_map(|it| [(it, plain.clone()), (it, table(900))])
    {
        let mad = mad.with_tid(agent.tid(context as u32));
        let buffer = agent.send(
            &mad,
            Post {
                context,
                ..Post::REQUEST
            },
        );
        assert_eq!(buffer.pristine, 1);
        assert_eq!(rig.sent().mad.data(), &mad.data()[..200]);
        agent.cancel(buffer).unwrap();
        assert_completes(&agent, buffer, status::WR_FLUSH_ERR);
    }
}

/// K6: enough at once that any table of the MAD layer's has to grow.
fn thousands_of_requests_can_be_made_with_interrupts_off() {
    let rig = Rig::new();
    rig.set(Reg::Capture, false);
    let agent = Agent::new(&rig, Registration::client(1));
    let how = Post {
        context: Context::Locked,
        ..Post::REQUEST
    };
    let requests: Vec<_> = (0..3000)
        .map(|low| agent.send(&get(agent.tid(low)), how))
        .collect();
    requests
        .iter()
        .for_each(|&request| agent.cancel(request).unwrap());
    let mut ids: Vec<_> = requests
        .iter()
        .map(|_| agent.completed())
        .map(|it| (it.id, it.status))
        .collect();
    ids.sort_unstable();
    assert!(ids.into_iter().eq(requests
        .iter()
        .map(|request| (request.id, status::WR_FLUSH_ERR))));
}

/// K7, D9.
fn a_handler_can_answer_a_request() {
    let rig = Rig::new();
    let agent = Agent::register(&rig, get_server(), option::ECHO | option::SLOW).unwrap();
    rig.inject(&get(1));
    assert_eq!(rig.sent().mad, get(1).response());
    let mut kinds = [(); 2].map(|()| agent.event_within(PATIENCE).unwrap().report.is_receive);
    kinds.sort_unstable();
    assert_eq!(kinds, [0, 1]);
}

/// K14.
fn a_new_buffer_holds_nothing_of_an_old_one() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    for len in [232, 0, 232, 1] {
        let buffer = agent.send(&get(1).with_data(len), Post::ONE_WAY);
        assert_eq!(buffer.pristine, 1);
        assert_eq!(rig.sent().mad, get(1).with_data(len).with_len(MAD_LEN));
        assert_completes(&agent, buffer, status::SUCCESS);
    }
}

/// K14.
fn create_refuses_what_the_agent_cannot_send() {
    let rig = Rig::new();
    let sa = Registration::server(class::SA, &[]).with_rmpp();
    let own_rmpp = Registration {
        flags: Registration::USER_RMPP,
        ..sa
    };
    let too_long = Mad::new(class::SA, method::GET).with_data(201);
    for (wanted, mad) in [
        (Registration::client(1), too_long.clone()),
        (
            Registration::client(1),
            too_long.clone().with_base_version(OPA),
        ),
        (sa, too_long),
        (Registration::client(1), table(10)),
        (own_rmpp, table(10)),
    ] {
        assert_eq!(
            errno(Agent::new(&rig, wanted).create(&mad, Post::ONE_WAY)),
            EINVAL,
            "{mad:?}"
        );
    }
}

/// K14, K15, R2.
fn an_rmpp_buffer_has_as_many_segments_as_its_data_needs() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1).with_rmpp());
    for (len, count) in [(0, 1), (1, 1), (200, 1), (201, 2), (400, 2), (100_000, 500)] {
        let buffer = agent.create(&table(len), Post::ONE_WAY).unwrap();
        assert_eq!(
            (buffer.seg_count, buffer.seg_size, buffer.pristine),
            (count, 200, 1)
        );
        agent.free(buffer);
    }
}

/// K9.
fn a_failed_post_has_no_completion_and_can_be_tried_again() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    let buffer = agent.create(&get(1), Post::ONE_WAY).unwrap();
    rig.set(Reg::FailPost, 1_u32);
    let (error, bad) = agent.post(&[buffer], Context::Locked).unwrap_err();
    assert_eq!((error.raw_os_error(), bad), (Some(EIO), buffer.id));
    rig.assert_quiet(1);
    assert_idle(&agent);

    agent.post(&[buffer], Context::Locked).unwrap();
    assert_completes(&agent, buffer, status::SUCCESS);
}

/// K9, K23.
fn a_chain_is_sent_in_order_up_to_its_first_bad_buffer() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1).with_rmpp());
    let good = |tid| Mad::new(class::SA, method::GET).with_tid(tid);
    let chain =
        [good(0), good(1), get(2), good(3)].map(|mad| agent.create(&mad, Post::ONE_WAY).unwrap());
    let (error, bad) = agent.post(&chain, Context::Process).unwrap_err();
    assert_eq!((error.raw_os_error(), bad), (Some(EINVAL), chain[2].id));
    chain[..2]
        .iter()
        .for_each(|&buffer| assert_completes(&agent, buffer, status::SUCCESS));
    let sent: Vec<_> = rig.settle(1).into_iter().map(|packet| packet.mad).collect();
    assert_eq!(sent, [good(0), good(1)]);
}

/// K9: the CM posts its last message again for each duplicate that it gets.
fn a_completed_buffer_can_be_posted_again() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::client(1));
    let buffer = agent
        .create(
            &get(1),
            Post {
                keep: true,
                ..Post::waiting(10, 0)
            },
        )
        .unwrap();
    for _ in 0..3 {
        agent.post(&[buffer], Context::Locked).unwrap();
        assert_completes(&agent, buffer, status::RESP_TIMEOUT_ERR);
    }
    assert_eq!(rig.settle(1).len(), 3);
}

/// K22, K23.
fn an_agent_may_send_any_class_and_tid_if_it_has_a_send_handler() {
    let rig = Rig::new();
    let mad = Mad::new(0x99, method::SET).with_tid(0xff00_0000_1234_5678);
    let agent = Agent::new(&rig, get_server());
    agent.send(&mad, Post::ONE_WAY);
    assert_eq!(rig.sent().mad, mad);

    let mute = Registration::server(class::DEVICE, &[method::GET]);
    let mute = Agent::register(&rig, mute, option::NO_SEND_HANDLER).unwrap();
    assert_eq!(errno(mute.try_send(&mad, Post::ONE_WAY)), EINVAL);
}

/// K16, K17, K18, D4.
fn a_receive_outlives_its_agent_and_device() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, get_server());
    let header = grh(PEER_GID, rig.gid(0));
    // With a VLAN, as RoCE has.
    let meta = Meta {
        sl: 3,
        path_bits: 2,
        pkey_index: 1,
        src_qp: 9,
        wc_flags: 0x20,
        vlan_id: 42,
        ..Meta::from_peer(&get(1))
    };
    rig.inject_routed(meta, Some(header), &get(1).with_data(232));
    // These go through every receive buffer.
    (0..RECV_DEPTH + 10).for_each(|_| rig.inject(&Mad::new(class::PERF, method::SEND)));
    rig.assert_quiet(1);
    rig.remove();

    let event = agent.received();
    let it = event.report;
    assert_eq!(event.mads, [get(1).with_data(232)]);
    assert_eq!(
        (it.id, it.mad_len, it.seg_size, it.status),
        (0, 256, 256, status::SUCCESS)
    );
    assert_eq!(
        (it.slid, it.src_qp, it.sl, it.path_bits, it.pkey_index),
        (PEER.into(), 9, 3, 2, 1)
    );
    assert_eq!(
        (it.wc_flags, it.vlan_id, it.grh),
        (0x20 | WITH_GRH, 42, header)
    );
}

/// K11, K18.
fn unregister_flushes_every_request() {
    let rig = Rig::new();
    let agent = Agent::new(&rig, Registration::server(class::SA, &[method::GET]));
    let query = |low| Mad::new(class::SA, method::GET).with_tid(agent.tid(low));
    // Flow control holds some of these back.
    let requests: Vec<_> = (0..40)
        .map(|low| agent.send(&query(low), Post::REQUEST))
        .collect();
    agent.unregister();
    for _ in &requests {
        assert_eq!(
            agent.event_within(Duration::ZERO).unwrap().report.status,
            status::WR_FLUSH_ERR
        );
    }
    rig.settle(1);
    rig.inject(&query(0).response());
    assert_eq!(
        rig.answers_to(&query(0)),
        [query(0).response().with_status(UNSUPPORTED)]
    );
    assert_idle(&agent);
}

fn start_unregistering(agent: &Arc<Agent>) -> Blocked<()> {
    let agent = agent.clone();
    let call = Blocked::start(move || agent.unregister());
    call.assert_waiting();
    call
}

/// K18.
fn unregister_waits_for_the_hardware() {
    let rig = Rig::new();
    let agent = Arc::new(Agent::new(&rig, Registration::client(1)));
    let stall = rig.stall();
    let request = agent.send(&get(agent.tid(1)), Post::REQUEST);
    let call = start_unregistering(&agent);
    assert_idle(&agent);
    drop(stall);
    call.finish();
    assert_completes(&agent, request, status::WR_FLUSH_ERR);
}

/// K18.
fn unregister_waits_until_every_buffer_is_freed() {
    let rig = Rig::new();
    let agent = Arc::new(Agent::new(&rig, Registration::client(1)));
    let unposted = agent.create(&get(1), Post::ONE_WAY).unwrap();
    let kept = agent.send(
        &get(2),
        Post {
            keep: true,
            ..Post::ONE_WAY
        },
    );
    assert_completes(&agent, kept, status::SUCCESS);
    let call = start_unregistering(&agent);
    agent.free(unposted);
    call.assert_waiting();
    agent.free(kept);
    call.finish();
}

/// K18.
fn unregister_waits_for_a_running_handler() {
    let rig = Rig::new();
    let agent = Agent::register(&rig, get_server(), option::SLOW).unwrap();
    (0..4).for_each(|tid| rig.inject(&get(tid)));
    agent.received();
    agent.unregister();
    while agent.event_within(Duration::ZERO).is_some() {}
    assert!(
        agent.event_within(GLANCE).is_none(),
        "a handler ran after unregister"
    );
}

cases![
    the_send_calls_work_in_every_context,
    thousands_of_requests_can_be_made_with_interrupts_off,
    a_handler_can_answer_a_request,
    a_new_buffer_holds_nothing_of_an_old_one,
    create_refuses_what_the_agent_cannot_send,
    an_rmpp_buffer_has_as_many_segments_as_its_data_needs,
    a_failed_post_has_no_completion_and_can_be_tried_again,
    a_chain_is_sent_in_order_up_to_its_first_bad_buffer,
    a_completed_buffer_can_be_posted_again,
    an_agent_may_send_any_class_and_tid_if_it_has_a_send_handler,
    a_receive_outlives_its_agent_and_device,
    unregister_flushes_every_request,
    unregister_waits_for_the_hardware,
    unregister_waits_until_every_buffer_is_freed,
    unregister_waits_for_a_running_handler,
];
