// SPDX-License-Identifier: GPL-2.0

//! Whatever sleeps delays only those who wait for it.
//!
//! Each obstacle outlasts the tests' patience, so nothing here depends on how fast the guest is.
//! The C core waits in all these cases, and `make bench` shows for how long.

use crate::{dice::Dice, flood::*, rig::*, tenants::Cgroup};
use conformance::{batch, process::Process};
use libc::ETIMEDOUT;
use std::{fs, sync::Arc};

/// How long an obstacle lasts, unless the test ends it.
const LONG: Duration = Duration::from_secs(3 * PATIENCE.as_secs());
/// More packets than may wait for the firmware, or for one agent.
const FLOOD: u32 = 40_000;

/// Firmware that sleeps over each MAD with the attribute [`FORCED`], until this is dropped.
struct Hang<'a>(&'a Rig);

impl<'a> Hang<'a> {
    /// Returns once the driver has gone to sleep over the MAD that `cause` brings to it.
    fn caused_by<T>(rig: &'a Rig, cause: impl FnOnce() -> T) -> (Self, T) {
        rig.force(HANDLED | REPLY);
        rig.set(Reg::ForcedDelay, LONG.as_millis() as u32);
        let (hang, result) = (Self(rig), cause());
        wait_until("the driver sleeps", || {
            rig.processed().iter().any(|call| call.mad.attr() == FORCED)
        });
        (hang, result)
    }

    fn over(rig: &'a Rig, mad: &Mad) -> Self {
        Self::caused_by(rig, || rig.inject(mad)).0
    }
}

impl Drop for Hang<'_> {
    fn drop(&mut self) {
        self.0.set(Reg::ForcedDelay, 0_u32);
    }
}

fn forced(class: u8) -> Mad {
    Mad::new(class, method::GET).with_attr(FORCED)
}

/// Asserts that new agents on a QP can come, ask, be asked, time out, cancel and go.
#[track_caller]
fn assert_unhindered(rig: &Rig, qp: u32) {
    // On QP0 both are SMInfo. On QP1 the client's class is one that firmware serves.
    let [asked, served] = [[class::SM; 2], [class::PERF, class::SA]][qp as usize];
    let (query, request) = (Mad::new(asked, method::GET), Mad::new(served, method::GET));
    let wanted = Registration::server(served, &[method::GET]);

    let module = Agent::new(rig, wanted);
    let ask = |low, how| module.send(&query.clone().with_tid(module.tid(low)), how);
    let answered = ask(1, Post::REQUEST);
    rig.inject(&rig.sent().mad.response());
    assert_answered(&module, answered);
    assert_completes(
        &module,
        ask(2, Post::waiting(10, 1)),
        status::RESP_TIMEOUT_ERR,
    );
    assert_eq!(rig.sent().mad, rig.sent().mad, "an attempt and its retry");
    let cancelled = ask(3, Post::REQUEST);
    rig.sent();
    module.cancel(cancelled).unwrap();
    assert_completes(&module, cancelled, status::WR_FLUSH_ERR);
    rig.inject(&request);
    assert_eq!(module.received().mads, [request.clone()]);
    Blocked::start(move || module.unregister()).finish();

    let (umad, id) = open_with(rig, wanted);
    umad.send(id.to(PEER, qp).waiting(NEVER_MS, 0), &query);
    let response = rig.sent().mad.response();
    rig.inject(&response);
    assert_eq!(umad.receive().mad, response);
    umad.send(id.to(PEER, qp).waiting(10, 0), &query);
    rig.sent();
    assert_eq!(umad.receive().header.status, ETIMEDOUT as u32);
    rig.inject(&request);
    assert_eq!(umad.receive().mad, request);
    Blocked::start(move || drop(umad)).finish();
}

/// K8, D6.
fn hung_firmware_delays_no_round_trip_and_no_timeout() {
    let rig = Rig::new();
    let directed = Mad::directed(&[1]).with_hop_pointer(1).with_attr(FORCED);
    let requests = [class::SM, class::PERF, 0x09, class::VENDOR_FIRMWARE, 0x21].map(forced);
    for request in requests.into_iter().chain([directed]) {
        let hang = Hang::over(&rig, &request);
        (0..2).for_each(|qp| assert_unhindered(&rig, qp));
        drop(hang);
        let answer = rig.sent().mad;
        assert_eq!((answer.class(), answer.attr()), (request.class(), FORCED));
    }
}

/// D6, D11: it counts as a response, but mthca and mlx4 give it to their firmware.
fn a_trap_repress_in_hung_firmware_delays_nobody() {
    let rig = Rig::new();
    let _hang = Hang::over(&rig, &forced(class::SM).with_method(method::TRAP_REPRESS));
    assert_unhindered(&rig, 0);
}

/// D6.
fn hung_firmware_on_one_qp_leaves_the_other_its_answers() {
    let rig = Rig::new();
    let _hang = Hang::over(&rig, &forced(class::PERF));
    let node_info = Mad::new(class::SM, method::GET).with_attr(attr::NODE_INFO);
    assert_eq!(rig.answers_to(&node_info)[0].status(), 0);
}

/// D6.
fn a_flood_behind_hung_firmware_is_bounded_and_delays_nobody() {
    let rig = Rig::new();
    let (server, _) = open_with(&rig, Registration::server(class::PERF, &[method::SEND]));
    let hang = Hang::over(&rig, &forced(class::PERF));
    rig.flood(&get(1).with_method(method::SEND), FLOOD);
    drain(&rig);
    assert_unhindered(&rig, 1);
    drop(hang);
    rig.sent();
    await_idle();
    let kept = unread(&server);
    assert!((RECV_DEPTH.into()..FLOOD.into()).contains(&kept), "{kept}");
}

/// S4: the sender itself calls the driver.
fn a_local_smp_in_hung_firmware_delays_only_its_sender() {
    let rig = Rig::new();
    let sender = Arc::new(Agent::new(&rig, Registration::client(0)));
    let (poster, smp) = (sender.clone(), Mad::directed(&[]).with_attr(FORCED));
    let (hang, post) = Hang::caused_by(&rig, || {
        Blocked::start(move || poster.send(&smp, Post::REQUEST))
    });
    assert_unhindered(&rig, 0);
    drop(hang);
    assert_answered(&sender, post.finish());
}

fn board(tid: u64) -> Mad {
    Mad::new(class::BOARD, method::SEND).with_tid(tid)
}

/// Returns once a handler of `agent` has gone to sleep because of `cause`.
fn put_to_sleep(agent: &Agent, cause: impl FnOnce()) {
    agent.pause(LONG);
    cause();
    wait_until("the handler sleeps", || agent.is_in_handler());
}

/// The owner of a kind of request, asleep over the first one.
fn sleeping_server(rig: &Rig, request: &Mad) -> Agent {
    let agent = Agent::new(
        rig,
        Registration::server(request.class(), &[request.method()]),
    );
    put_to_sleep(&agent, || rig.inject(request));
    agent
}

/// K7, K8: `ib_cm`'s handlers can wait for those of the SA client, so this is more than speed.
fn sleeping_handlers_delay_no_other_agent() {
    let rig = Rig::new();
    for (qp, class) in [(0, class::SM), (1, class::PERF)] {
        let _server = sleeping_server(&rig, &Mad::new(class, method::SET));
        // The others sleep in the completion of a send, or in a timeout.
        let clients = [(); 20].map(|()| Agent::new(&rig, Registration::client(qp)));
        for (client, timeout_ms) in clients.iter().zip([0, 1].into_iter().cycle()) {
            let mad = Mad::new(class, method::GET).with_tid(client.tid(1));
            put_to_sleep(client, || {
                _ = client.send(&mad, Post::waiting(timeout_ms, 0))
            });
            rig.sent();
        }
        assert_unhindered(&rig, qp);
        assert_eq!(rig.answers_to(&Mad::new(class, method::GET)).len(), 1);
        assert!(clients.iter().all(Agent::is_in_handler));
    }
}

/// K12, K13.
fn a_sleeping_agents_requests_are_still_retried_and_answered() {
    let rig = Rig::new();
    let agent = sleeping_server(&rig, &board(0));
    let silent = agent.send(&get(agent.tid(1)), Post::waiting(10, 2));
    (0..3).for_each(|_| assert_eq!(rig.sent().mad.tid(), agent.tid(1)));
    let answered = agent.send(&get(agent.tid(2)), Post::REQUEST);
    rig.await_count("timeouts", 1);
    assert_eq!(rig.answers_to(&rig.sent().mad.response()), []);
    // `ib_sa` cancels with no lock held, so it can meet a completion that is on its way.
    assert_eq!(
        [silent, answered].map(|it| errno(agent.cancel(it))),
        [EINVAL; 2]
    );

    agent.pause(Duration::ZERO);
    agent.received();
    assert_completes(&agent, silent, status::RESP_TIMEOUT_ERR);
    assert_answered(&agent, answered);
    assert_idle(&agent);
}

/// K8, F4: `ib_cm` takes all its messages as requests, and a lost one costs seconds.
fn a_sleeping_agent_misses_none_of_2_000_cm_messages() {
    let rig = unrecorded(0);
    let message = |tid| {
        board(tid)
            .with_class(class::CM)
            .with_attr(0x10 + tid as u16 % 7)
    };
    let agent = sleeping_server(&rig, &message(0));
    (1..2000).for_each(|tid| rig.inject(&message(tid)));
    drain(&rig);
    agent.pause(Duration::ZERO);
    (0..2000).for_each(|tid| assert_eq!(agent.received().mads, [message(tid)]));
}

/// K8, K10: `ib_sa` takes a successful completion to mean that it has seen the response.
fn a_flooded_sleeping_agent_loses_requests_and_no_response() {
    let rig = Rig::new();
    let agent = sleeping_server(&rig, &board(0));
    let request = agent.send(&get(agent.tid(1)), Post::REQUEST);
    let response = rig.sent().mad.response();
    rig.flood(&board(1), FLOOD);
    assert_eq!(rig.answers_to(&response), []);
    assert_unhindered(&rig, 1);

    agent.pause(Duration::ZERO);
    let kept = (0..).take_while(|_| agent.received().report.id != request.id);
    assert!(kept.count() < FLOOD as usize);
    assert_completes(&agent, request, status::SUCCESS);
}

/// K18.
fn unregistering_a_sleeping_agent_delays_only_the_caller() {
    let rig = Rig::new();
    let sleeper = Arc::new(sleeping_server(&rig, &board(0)));
    let leaver = sleeper.clone();
    let call = Blocked::start(move || leaver.unregister());
    call.assert_waiting();
    let (umad, _) = open_with(&rig, get_server());
    rig.inject(&get(1));
    assert_eq!(umad.receive().mad, get(1));
    Blocked::start(move || drop(umad)).finish();
    sleeper.pause(Duration::ZERO);
    call.finish();
}

/// A job that sends batches of requests which time out, and never reads.
fn careless_job(rig: &Rig) -> Process {
    let (umad, id) = open_with(rig, Registration::client(1));
    let (mut dice, mut tid) = (Dice(1), 0);
    let mut records = vec![id.to(PEER, 1).record(&get(0)); batch::MAX];
    Process::looping(move || {
        for record in &mut records {
            tid += 1;
            *record = (id.to(PEER, 1).waiting(20 + dice.below(20_000) as u32, 0)).record(&get(tid));
        }
        let mut vectors = Vec::from_iter(records.iter_mut().map(|it| batch::Vector::new(it)));
        umad.batch(batch::SEND, &mut vectors).unwrap();
    })
}

/// The job's timeouts must reach its file, and the port must answer, all within one of its sleeps.
fn v16_f33_a_job_that_its_cgroup_throttles_delays_only_itself() {
    let (rig, cgroup) = (unrecorded(0), Cgroup::new());
    let job = cgroup.within(|| careless_job(&rig));
    cgroup.throttle_at(2 << 10);
    let of_job = |file| format!("/proc/{}/{file}", job.id());
    let sleeps = || figure(of_job("status"), "voluntary_ctxt_switches:");
    let is_throttled_in_a_send = || {
        let stack = fs::read_to_string(of_job("stack")).unwrap();
        stack.contains("handle_over_high") && stack.contains("[ib_umad]")
    };
    wait_until("the port works while the job is throttled", || {
        let sleep = sleeps();
        if !is_throttled_in_a_send() {
            return false;
        }
        let timeouts = counter(&rig, "timeouts");
        wait_until("a request times out", || {
            counter(&rig, "timeouts") > timeouts
        });
        assert_serves(&rig);
        is_throttled_in_a_send() && sleeps() == sleep
    });
}

fn v18_refused_sends_end_a_few_at_a_time_with_interrupts_on_between() {
    const SENDS: u32 = 5000;
    let rig = unrecorded(0);
    let (umad, id) = open_with(&rig, Registration::client(1));
    let stall = rig.stall();
    let mut record = id.to(PEER, 1).record(&get(0));
    assert_eq!(write_many(&umad, &mut record, 0..SENDS), [(0, SENDS)]);
    rig.set(Reg::RefuseSends, true);
    drop(stall);
    // The last one's TID is taken for as long as it waits.
    wait_until("all have ended", || errno(umad.write(&record)) == EIO);
    let most = rig.get(Reg::MostRefusedInOneGo);
    assert!((1..=SENDS / 10).contains(&most), "{most} in one go");
}

cases![
    hung_firmware_delays_no_round_trip_and_no_timeout,
    a_trap_repress_in_hung_firmware_delays_nobody,
    hung_firmware_on_one_qp_leaves_the_other_its_answers,
    a_flood_behind_hung_firmware_is_bounded_and_delays_nobody,
    a_local_smp_in_hung_firmware_delays_only_its_sender,
    sleeping_handlers_delay_no_other_agent,
    a_sleeping_agents_requests_are_still_retried_and_answered,
    a_sleeping_agent_misses_none_of_2_000_cm_messages,
    a_flooded_sleeping_agent_loses_requests_and_no_response,
    unregistering_a_sleeping_agent_delays_only_the_caller,
    v16_f33_a_job_that_its_cgroup_throttles_delays_only_itself,
    v18_refused_sends_end_a_few_at_a_time_with_interrupts_on_between,
];
