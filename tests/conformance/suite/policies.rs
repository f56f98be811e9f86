// SPDX-License-Identifier: GPL-2.0

//! Redirection, back-off, and send errors in userspace.

use crate::extended::*;
use libc::{ECANCELED, ECOMM, ECONNABORTED, ELOOP, ETIMEDOUT};

const BUSY: u16 = 1;
const REDIRECTED: u16 = 2;
const ELSEWHERE: u16 = 0x123;
const QKEY: u32 = 0x1234_5678;

/// A port with one client of the SA.
struct Client {
    umad: Umad,
    id: AgentId,
    rig: Rig,
}

impl Client {
    fn new(flags: u32) -> Option<Self> {
        let rig = rig_for(
            0,
            Registration::client(1)
                .with_flags(REDIRECT | BACKOFF)
                .only(&[]),
        )?;
        let (umad, id) = open_with(&rig, Registration::client(1).with_flags(flags));
        Some(Self { umad, id, rig })
    }

    fn ask(&self, timeout_ms: u32, retries: u32) -> Mad {
        let request = Mad::new(class::SA, method::GET).with_tid(7);
        self.umad
            .send(self.id.to(PEER, 1).waiting(timeout_ms, retries), &request);
        self.rig.sent().mad
    }

    /// Plays the peer, whom `answer` makes answer each further packet, until a record comes.
    fn serve(&self, mut answer: impl FnMut(&Mad) -> Option<Mad>) -> Record {
        let start = Instant::now();
        loop {
            assert!(start.elapsed() < PATIENCE, "the request does not end");
            if let Some(record) = self.umad.try_receive() {
                return record;
            }
            let sent = self.rig.sent_within(Duration::from_millis(5));
            if let Some(response) = sent.and_then(|sent| answer(&sent.mad)) {
                self.rig.inject(&response);
            }
        }
    }
}

/// A ClassPortInfo that sends `request` to a QP of [`ELSEWHERE`], on SL 3 in partition 0x8002.
fn redirect(request: &Mad, qp: u32) -> Mad {
    (request
        .response()
        .with_status(REDIRECTED)
        .with_attr(attr::CLASS_PORT_INFO))
    .with_bytes(80, &(3u32 << 20).to_be_bytes())
    .with_bytes(84, &ELSEWHERE.to_be_bytes())
    .with_bytes(86, &[0x80, 0x02])
    .with_bytes(88, &qp.to_be_bytes())
    .with_bytes(92, &QKEY.to_be_bytes())
}

fn a_request_follows_a_redirect_to_a_lid_and_qp() {
    let Some(c) = Client::new(REDIRECT) else {
        return;
    };
    let request = c.ask(NEVER_MS, 0);
    c.rig.inject(&redirect(&request, 0x55));
    let Captured { meta, mad, .. } = c.rig.sent();
    assert_eq!(mad, request);
    assert_eq!(
        (meta.dlid, meta.dest_qp, meta.qkey, meta.sl, meta.pkey_index),
        (ELSEWHERE.into(), 0x55, QKEY, 3, 2)
    );
    let from = Meta {
        slid: ELSEWHERE.into(),
        src_qp: 0x55,
        pkey_index: 2,
        ..Meta::from_peer(&request)
    };
    c.rig.inject_as(from, &request.response());
    let record = c.umad.receive();
    assert_eq!(
        (record.header.lid.get(), record.mad),
        (ELSEWHERE, request.response())
    );
}

fn a_request_follows_a_redirect_to_a_gid() {
    let Some(c) = Client::new(REDIRECT) else {
        return;
    };
    let request = c.ask(NEVER_MS, 0);
    c.rig
        .inject(&redirect(&request, 1).with_bytes(64, &OTHER_GID));
    let sent = c.rig.sent();
    assert_eq!(
        (sent.meta.wc_flags & WITH_GRH, &sent.grh[24..]),
        (WITH_GRH, &OTHER_GID[..])
    );
    let route = Some(grh(OTHER_GID, c.rig.gid(0)));
    c.rig
        .inject_routed(Meta::from_peer(&request), route, &request.response());
    assert_eq!(c.umad.receive().mad, request.response());
}

fn a_redirect_loop_ends_in_eloop() {
    let Some(c) = Client::new(REDIRECT) else {
        return;
    };
    let request = c.ask(NEVER_MS, 0);
    for _hop in 0..4 {
        c.rig.inject(&redirect(&request, 1));
        assert_eq!(c.rig.sent().mad, request);
    }
    assert_eq!(c.rig.answers_to(&redirect(&request, 1)), []);
    assert_eq!(c.umad.receive().header.status, ELOOP as u32);
}

fn an_unusable_redirect_is_delivered() {
    let Some(c) = Client::new(REDIRECT) else {
        return;
    };
    // QP0, a multicast LID, and a partition that the port is not in.
    for (at, bytes) in [(90, [0, 0]), (84, [0xc0, 0]), (86, [0x80, 0x77])] {
        let answer = redirect(&c.ask(NEVER_MS, 0), 1).with_bytes(at, &bytes);
        assert_eq!(c.rig.answers_to(&answer), []);
        assert_eq!(c.umad.receive().mad, answer);
    }
}

fn others_see_redirects_and_busy_as_before() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, Registration::client(1));
    let c = Client { umad, id, rig };
    for status in [REDIRECTED, BUSY] {
        let answer = redirect(&c.ask(NEVER_MS, 3), 1).with_status(status);
        assert_eq!(c.rig.answers_to(&answer), []);
        assert_eq!(c.umad.receive().mad, answer);
    }
}

fn busy_is_retried_until_an_answer() {
    let Some(c) = Client::new(BACKOFF) else {
        return;
    };
    let request = c.ask(100, 1000);
    for _ in 0..3 {
        c.rig.inject(&request.response().with_status(BUSY));
        assert_eq!(c.rig.sent().mad, request);
    }
    c.rig.inject(&request.response());
    assert_eq!(c.umad.receive().mad, request.response());
}

fn lasting_busy_ends_by_the_deadline() {
    let Some(c) = Client::new(BACKOFF) else {
        return;
    };
    let busy = |request: &Mad| Some(request.response().with_status(BUSY));
    c.rig.inject(&busy(&c.ask(500, 1)).unwrap());
    let record = c.serve(busy);
    // On a host that stalls, the deadline may pass before the last Busy comes.
    let end = (record.header.status, record.mad.status());
    assert!(
        [(0, BUSY), (ETIMEDOUT as u32, 0)].contains(&end),
        "{record:?}"
    );
}

fn silence_is_retried_less_often_within_the_same_deadline() {
    let Some(c) = Client::new(BACKOFF) else {
        return;
    };
    let (start, mut retries) = (Instant::now(), 0);
    c.ask(20, 49);
    let record = c.serve(|_| {
        retries += 1;
        None
    });
    assert_eq!(record.header.status, ETIMEDOUT as u32);
    assert!(start.elapsed() > Duration::from_millis(900));
    assert!(retries < 25, "{retries} retries");
}

fn a_failed_send_reaches_only_a_file_that_asks() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, Registration::client(1));
    if !rust_umad() {
        return assert_eq!(errno(umad.set_flags(SEND_ERRORS)), ENOTTY);
    }
    assert_eq!(errno(umad.set_flags(2)), EINVAL);
    let fail = |tid| {
        rig.set(Reg::FailSend, 1u32);
        umad.send(id.to(PEER, 1), &get(tid));
    };
    let next = || {
        let record = umad.receive();
        (record.header.status as i32, record.mad.tid() as u32)
    };
    fail(1);
    umad.send(id.to(PEER, 1).waiting(1, 0), &get(2));
    assert_eq!(next(), (ETIMEDOUT, 2));

    umad.set_flags(SEND_ERRORS).unwrap();
    fail(3);
    assert_eq!(next(), (ECOMM, 3));

    let sender = umad.agent(Registration::client(1).with_rmpp()).to(PEER, 1);
    rig.settle(1);
    let message = Mad::new(class::SA, method::SET)
        .with_tid(4)
        .with_rmpp_data(600);
    umad.send(sender.waiting(NEVER_MS, 9), &message);
    rig.inject(&rig.sent().mad.control(rmpp::STOP, 1));
    assert_eq!(next(), (ECONNABORTED, 4));

    umad.send(id.to(PEER, 1).waiting(NEVER_MS, 0), &get(5));
    umad.unregister(id).unwrap();
    assert_eq!(next(), (ECANCELED, 5));
}

fn f52_an_aborted_request_ends_like_one_that_times_out() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, Registration::client(1).with_rmpp());
    let message = Mad::new(class::SA, method::SET).with_rmpp_data(600);
    for (tid, timeout, kind, code) in [
        (1, 0, rmpp::STOP, 1),
        (2, NEVER_MS, rmpp::STOP, 1),
        (3, NEVER_MS, rmpp::ABORT, 127),
    ] {
        umad.send(
            id.to(PEER, 1).waiting(timeout, 9),
            &message.clone().with_tid(tid),
        );
        rig.answers_to(&rig.sent().mad.control(kind, code));
        // The C module tells its writer nothing, and a write without a timeout awaits nothing.
        if rust_umad() && timeout != 0 {
            let Record { header, mad } = umad.receive();
            assert_eq!(
                (header.status as i32, mad.tid() as u32),
                (ETIMEDOUT, tid as u32)
            );
        }
        assert!(umad.receive_within(GLANCE).is_none());
    }
}

cases![
    a_request_follows_a_redirect_to_a_lid_and_qp,
    a_request_follows_a_redirect_to_a_gid,
    a_redirect_loop_ends_in_eloop,
    an_unusable_redirect_is_delivered,
    others_see_redirects_and_busy_as_before,
    busy_is_retried_until_an_answer,
    lasting_busy_ends_by_the_deadline,
    silence_is_retried_less_often_within_the_same_deadline,
    a_failed_send_reaches_only_a_file_that_asks,
    f52_an_aborted_request_ends_like_one_that_times_out,
];
