// SPDX-License-Identifier: GPL-2.0

//! Omni-Path ports: MADs of any length up to 2 KiB, and their directed routes.

use crate::rig::*;

fn opa_get(data: usize) -> Mad {
    get(1).with_base_version(OPA).with_data(data)
}

/// K14, D16.
fn an_opa_send_is_as_long_as_its_data() {
    let rig = Rig::shaped(shape::OPA);
    let agent = Agent::new(&rig, Registration::client(1));
    for data in [0, 100, 2024] {
        assert_eq!(agent.send(&opa_get(data), Post::ONE_WAY).pristine, 1);
        assert_eq!(rig.sent().mad, opa_get(data));
    }
    agent.send(&get(1).with_data(10), Post::ONE_WAY);
    assert_eq!(rig.sent().mad.len(), MAD_LEN);
    for mad in [opa_get(2025), get(1).with_data(233)] {
        assert_eq!(errno(agent.create(&mad, Post::ONE_WAY)), EINVAL);
    }
}

/// K17, D4, D16.
fn an_opa_receive_keeps_its_length_and_p_key_index() {
    let rig = Rig::shaped(shape::OPA);
    rig.set(Reg::ReplyPkeyIndex, 1_u32);
    let agent = Agent::new(&rig, get_server());
    for (mad, size) in [(opa_get(16), 2048), (opa_get(2024), 2048), (get(1), 256)] {
        rig.inject_as(
            Meta {
                pkey_index: 3,
                ..Meta::from_peer(&mad)
            },
            &mad,
        );
        let event = agent.received();
        let it = event.report;
        assert_eq!(
            (it.mad_len as usize, it.seg_size, it.pkey_index),
            (mad.len(), size, 3)
        );
        assert_eq!(event.mads[0][..mad.len()], mad[..]);
        assert_eq!(rig.processed()[0].meta.out_size, 2048);
    }
}

/// D16, U7, U9.
fn umad_carries_opa_mads_at_their_own_length() {
    let [a, b] = Rig::pair(shape::OPA, 0);
    let (client, id) = open_with(&a, Registration::client(1));
    let (server, _) = open_with(&b, get_server());
    client.send(id.to(b.lid(), 1).waiting(NEVER_MS, 0), &opa_get(12));
    let Record { header, mad } = server.receive();
    assert_eq!((header.length, mad.data()), (64 + 36, opa_get(12).data()));
    server.send(header, &mad.response().with_data(2024));
    assert_eq!(client.receive().mad, mad.response().with_data(2024));
    assert_eq!(
        errno(client.try_send(id.to(b.lid(), 1), &opa_get(2025))),
        EINVAL
    );
}

/// D16.
fn a_reply_takes_the_drivers_length_and_p_key_index() {
    let rig = Rig::shaped(shape::OPA);
    rig.force(HANDLED | REPLY);
    rig.set(Reg::ReplyLen, 700_u32);
    rig.set(Reg::ReplyPkeyIndex, 2_u32);
    for (mad, len) in [(opa_get(1000), 700), (get(1).with_data(232), 256)] {
        let mad = mad.with_attr(FORCED);
        rig.inject(&mad);
        let reply = rig.sent();
        assert_eq!(
            (reply.meta.pkey_index, reply.mad),
            (2, mad.response().with_len(len))
        );
    }
}

/// D8, D16.
fn an_opa_refusal_is_only_the_headers() {
    let rig = Rig::shaped(shape::OPA);
    let lid_routed = Mad::new(class::SM, method::GET)
        .with_base_version(OPA)
        .with_version(OPA);
    let directed = Mad::opa_directed(&[1]).with_hop_pointer(1);
    for (mad, len) in [
        (opa_get(500), 24),
        (lid_routed, 32),
        (directed, 176),
        (get(1), 256),
    ] {
        let [refusal] = &rig.answers_to(&mad)[..] else {
            panic!("not one answer to {mad:?}")
        };
        assert_eq!(
            (refusal.len(), refusal.status() & !RETURNING),
            (len, UNSUPPORTED)
        );
    }
}

/// S6.
fn opa_routes_follow_the_same_rules_at_other_offsets() {
    let rig = Rig::shaped(shape::OPA);
    let agent = Agent::new(
        &rig,
        Registration {
            version: OPA,
            ..Registration::server(class::DIRECTED, &[method::GET])
        },
    );
    let arriving = Mad::opa_directed(&[3, 4])
        .with_hop_pointer(2)
        .with_len(1000);
    assert_eq!(
        rig.answers_to(&arriving.clone().with_opa_dr_dlid(0xffff)),
        []
    );
    assert_idle(&agent);
    rig.inject(&arriving);
    assert_eq!(
        agent.received().mads[0][..1000],
        arriving.with_hop_pointer(3).with_bytes(106, &[1])[..]
    );

    let leaving = Mad::opa_directed(&[1, 4]).with_len(1000);
    agent.send(&leaving, Post::ONE_WAY);
    assert_eq!(rig.sent().mad, leaving.clone().with_hop_pointer(1));
    for bad in [Mad::opa_directed(&[2]), leaving.with_opa_dr_slid(0x1_0000)] {
        assert_eq!(
            errno(agent.try_send(&bad, Post::ONE_WAY)),
            EINVAL,
            "{bad:?}"
        );
    }
}

/// S4, S5, S6, D16.
fn a_local_opa_smp_has_its_real_length_both_ways() {
    let rig = Rig::shaped(shape::OPA);
    rig.force(HANDLED | REPLY);
    rig.set(Reg::ReplyLen, 900_u32);
    rig.set(Reg::ReplyPkeyIndex, 2_u32);
    let agent = Agent::new(&rig, Registration::client(0));
    agent.send(
        &Mad::opa_directed(&[]).with_attr(FORCED).with_len(500),
        Post::REQUEST,
    );
    let call = rig.processed()[0].meta;
    assert_eq!((call.len, call.out_size, call.slid), (500, 2048, 0xffff));
    let it = agent.received().report;
    assert_eq!((it.mad_len, it.seg_size, it.pkey_index), (900, 2048, 2));
}

/// K17, R2, R9.
fn opa_rmpp_uses_segments_of_two_kib() {
    let [a, b] = Rig::pair(shape::OPA, 0);
    a.set(Reg::Capture, true);
    let (client, id) = open_with(&a, Registration::client(1).with_rmpp());
    let (server, _) = open_with(
        &b,
        Registration::server(class::SA, &[method::SET]).with_rmpp(),
    );
    let message = Mad::new(class::SA, method::SET)
        .with_base_version(OPA)
        .with_rmpp_data(5000);
    client.send(id.to(b.lid(), 1), &message);
    let received = server.receive().mad;
    assert_eq!(received.data(), message.data());
    for segment in message.with_tid(received.tid()).segments() {
        assert_eq!(a.sent().mad, segment);
    }
}

cases![
    an_opa_send_is_as_long_as_its_data,
    an_opa_receive_keeps_its_length_and_p_key_index,
    umad_carries_opa_mads_at_their_own_length,
    a_reply_takes_the_drivers_length_and_p_key_index,
    an_opa_refusal_is_only_the_headers,
    opa_routes_follow_the_same_rules_at_other_offsets,
    a_local_opa_smp_has_its_real_length_both_ways,
    opa_rmpp_uses_segments_of_two_kib,
];
