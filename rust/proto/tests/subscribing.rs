// SPDX-License-Identifier: GPL-2.0

//! The promise to subscribers, against a model of the SA: each event is heard once, or a gap notice
//! follows its loss.

use crate::sa_model::{foreign, report, Sa, Sender};
use fastrand::Rng;
use mad_proto::{
    address::Peer,
    inform::{Home, Records, SaRoute},
    notice::Notice,
    report::{History, Novelty},
    sa::InformInfo,
    subscription::{Answer, PortSettings, Status, Step, Subscriptions},
    wire::Mad,
    Millis,
};
use mad_sim::TestHeap;
use std::collections::HashMap;
use zerocopy::IntoBytes;

const TICK: Millis = 100;
const POLL: Millis = 2000;
/// A request is sent this often, a second apart.
const ATTEMPTS: u32 = 4;
const TWO_MINUTES: Millis = 120_000;
const TRAPS: [u16; 3] = [64, 65, 128];

/// A trap, and the port that it is about.
type Event = (u16, u32);

struct Subscriber {
    traps: Vec<u16>,
    told: Option<u64>,
    /// What it has heard, and when. `None` is a gap notice.
    heard: Vec<(Millis, Option<Event>)>,
}

/// A request on its way.
struct Call {
    what: Asked,
    from: Sender,
    due: Millis,
    attempts: u32,
}

#[derive(Debug)]
enum Asked {
    ByThePort(Step),
    ByAnother(u64, InformInfo),
}

/// One port, its subscribers, and the SA.
struct World {
    rng: Rng,
    now: Millis,
    /// The chance that a packet is lost.
    loss: f32,
    sa: Sa,
    port: PortSettings,
    /// A bit for each index of the port's partition table in which it can reach the SA.
    partitions: u8,
    traps: Subscriptions<TestHeap>,
    records: Records,
    history: History<TestHeap>,
    next_run: Millis,
    calls: Vec<Call>,
    subscribers: Vec<Subscriber>,
    events: Vec<(Millis, Event)>,
    checks: Vec<Millis>,
    novelties: [u32; 4],
    is_traced: bool,
}

impl World {
    fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            now: 1,
            loss: 0.0,
            sa: Sa::default(),
            port: PortSettings {
                is_active: true,
                lid: 2,
                sm_lid: 1,
                ..PortSettings::default()
            },
            partitions: 0xff,
            traps: Subscriptions::new(&TestHeap::default(), seed).unwrap(),
            records: Records::default(),
            history: History::new(&TestHeap::default()).unwrap(),
            next_run: 0,
            calls: Vec::new(),
            subscribers: Vec::new(),
            events: Vec::new(),
            checks: Vec::new(),
            novelties: [0; 4],
            is_traced: false,
        }
    }

    /// A world with a subscriber to every trap, which has had its first gap notice.
    fn subscribed(seed: u64) -> Self {
        let mut world = Self::new(seed);
        world.join(&TRAPS);
        world.pass(5000);
        assert_eq!(world.take_heard(), [None]);
        world
    }

    fn trace(&self, what: impl std::fmt::Debug) {
        if self.is_traced {
            println!("{} {what:?}", self.now);
        }
    }

    fn join(&mut self, traps: &[u16]) {
        self.traps.add(traps).unwrap();
        self.subscribers.push(Subscriber {
            traps: traps.into(),
            told: None,
            heard: Vec::new(),
        });
        self.next_run = 0;
    }

    fn leave(&mut self, index: usize) {
        self.traps.remove(&self.subscribers.remove(index).traps);
        self.next_run = 0;
    }

    /// The driver raises an event.
    fn alert(&mut self) {
        self.traps.renew(&mut self.records);
        self.next_run = 0;
    }

    /// The modules are unloaded without a word to the SA, and the subscribers come back.
    fn reload(&mut self) {
        self.traps = Subscriptions::new(&TestHeap::default(), self.now).unwrap();
        self.records = Records::default();
        self.history = History::new(&TestHeap::default()).unwrap();
        self.calls.clear();
        // That takes longer than the SA goes on repeating.
        self.sa.reports.clear();
        for subscriber in &mut self.subscribers {
            self.traps.add(&subscriber.traps).unwrap();
            subscriber.told = None;
        }
        self.next_run = 0;
    }

    fn sender(&self, qp: u32, route: Option<SaRoute>) -> Sender {
        Sender {
            lid: self.port.lid,
            qp,
            route: route.unwrap_or(self.port.route),
        }
    }

    fn call(&mut self, what: Asked, route: Option<SaRoute>) {
        let from = self.sender(1, route);
        self.calls.push(Call {
            what,
            from,
            due: self.now,
            attempts: 0,
        });
    }

    /// Another program on QP1 sends a Set.
    fn another_asks(&mut self, info: InformInfo) {
        let tid = self.rng.u64(..);
        self.records.requested(tid, self.now);
        self.call(Asked::ByAnother(tid, info), None);
    }

    fn happen(&mut self, event: Event) {
        self.trace(("event", event));
        self.events.push((self.now, event));
        self.sa.raise(report(event.0, event.1), self.now);
    }

    fn carries(&mut self, end: Sender) -> bool {
        (end.lid, end.qp) == (self.port.lid, 1)
            && self.partitions & (1 << end.route.pkey_index) != 0
            && self.rng.f32() >= self.loss
    }

    /// What the kernel's work item does, unless it is waiting for the SA.
    fn manage(&mut self) {
        let is_busy = (self.calls.iter()).any(|call| matches!(call.what, Asked::ByThePort(_)));
        if is_busy || self.now < self.next_run {
            return;
        }
        self.traps.attach(self.port, &mut self.records);
        for subscriber in &mut self.subscribers {
            let epoch = self.traps.epoch(&subscriber.traps);
            if epoch > subscriber.told {
                subscriber.heard.push((self.now, None));
                subscriber.told = epoch;
            }
        }
        match self.traps.step(&mut self.records, self.now) {
            step @ Step::Send(request) => self.call(Asked::ByThePort(step), request.route),
            step @ Step::Check(_) => {
                self.checks.push(self.now);
                self.call(Asked::ByThePort(step), None);
            }
            Step::Wait(until) => self.next_run = until.min(self.now + POLL),
            Step::Done => self.next_run = Millis::MAX,
        }
    }

    /// Makes the next attempt at a call, and tells whether the call goes on.
    fn attempt(&mut self, call: &mut Call) -> bool {
        let is_over = call.attempts == ATTEMPTS;
        (call.attempts, call.due) = (call.attempts + 1, self.now + 1000);
        call.from.lid = self.port.lid;
        let arrives = !is_over && self.now >= self.sa.starts && self.carries(call.from);
        let info = match call.what {
            Asked::ByThePort(Step::Send(request)) => {
                Some(InformInfo::new(request.trap, request.subscribe))
            }
            Asked::ByAnother(_, info) => Some(info),
            Asked::ByThePort(_) => None,
        };
        let is_accepted = arrives && info.is_none_or(|info| self.sa.set(call.from, &info));
        let is_answered = arrives && self.carries(call.from);
        self.trace((&call.what, arrives, is_answered));
        if !is_answered && !is_over {
            return true;
        }
        match call.what {
            Asked::ByThePort(Step::Send(request)) => {
                let answer = match (is_answered, is_accepted) {
                    (false, _) => Answer::Missing,
                    (true, false) => Answer::Refused,
                    (true, true) => Answer::Accepted,
                };
                self.traps.answered(request, answer, self.now);
            }
            Asked::ByThePort(Step::Check(check)) => {
                let table = is_answered.then(|| self.sa.table());
                self.traps
                    .checked(check, table.as_deref(), &mut self.records, self.now);
            }
            Asked::ByAnother(tid, info) if is_answered => {
                let home = Home {
                    lid: self.port.lid,
                    pkey_index: self.port.route.pkey_index,
                };
                self.records.answered(
                    tid,
                    is_accepted.then_some(&info),
                    (home, call.from.route),
                    self.now,
                );
            }
            _ => {}
        }
        false
    }

    /// What the kernel's receive path does.
    fn receive(&mut self, report: &Mad, route: SaRoute) {
        let from = (Peer::Local(self.port.sm_lid), route);
        let novelty = self
            .history
            .judge(report, from, &mut self.records, self.now);
        self.novelties[novelty as usize] += 1;
        let trap = Notice::of(report).unwrap().trap().unwrap();
        let about = u32::from_be_bytes(report.as_bytes()[84..88].try_into().unwrap());
        self.trace((novelty, trap, about, report.header.tid.get(), route));
        for subscriber in self
            .subscribers
            .iter_mut()
            .filter(|one| one.traps.contains(&trap))
        {
            match novelty {
                Novelty::New => subscriber.heard.push((self.now, Some((trap, about)))),
                Novelty::Doubtful => subscriber.heard.push((self.now, None)),
                Novelty::Repeat | Novelty::Twin => {}
            }
        }
    }

    fn pass(&mut self, time: Millis) {
        for _ in 0..time / TICK {
            self.manage();
            let mut calls = std::mem::take(&mut self.calls);
            calls.retain_mut(|call| self.now < call.due || self.attempt(call));
            self.calls = calls;
            let mut reports = std::mem::take(&mut self.sa.reports);
            reports.retain_mut(|one| {
                if self.now < one.due {
                    return true;
                }
                (one.attempts, one.due) = (one.attempts + 1, self.now + 500);
                let arrives = self.carries(one.to);
                if arrives {
                    self.receive(&one.report, one.to.route);
                }
                !(arrives && self.carries(one.to)) && one.attempts < 20
            });
            self.sa.reports = reports;
            self.now += TICK;
        }
    }

    /// What the first subscriber has heard since the last call.
    fn take_heard(&mut self) -> Vec<Option<Event>> {
        self.subscribers[0]
            .heard
            .drain(..)
            .map(|one| one.1)
            .collect()
    }

    /// Asserts that two events which look alike are heard as two, without a gap notice.
    #[track_caller]
    fn assert_exact(&mut self) {
        let event = (65, self.rng.u32(..));
        for _ in 0..2 {
            self.happen(event);
            self.pass(1000);
        }
        assert_eq!(self.take_heard(), [Some(event); 2]);
    }

    /// Asserts the promise for everything since the last call, and gives how many events each
    /// subscriber had to hear because no gap notice followed them.
    fn assert_promise(&mut self) -> usize {
        let (events, mut owed) = (std::mem::take(&mut self.events), 0);
        for subscriber in &mut self.subscribers {
            let heard = std::mem::take(&mut subscriber.heard);
            let mut unheard = HashMap::<Event, Vec<Millis>>::new();
            for &(time, event) in events
                .iter()
                .filter(|one| subscriber.traps.contains(&one.1 .0))
            {
                unheard.entry(event).or_default().push(time);
            }
            // Each notice stands for the latest event before it that has none yet.
            for &(time, event) in &heard {
                let Some(event) = event else { continue };
                let times = unheard.entry(event).or_default();
                let at = times.iter().rposition(|&happened| happened <= time);
                times.remove(at.unwrap_or_else(|| panic!("{event:?} was heard twice, at {time}")));
            }
            let last_gap = heard
                .iter()
                .rfind(|one| one.1.is_none())
                .map_or(0, |one| one.0);
            for (event, times) in unheard {
                let is_covered = times.iter().all(|&time| time <= last_gap);
                assert!(is_covered, "{event:?} of {times:?} was lost in silence");
            }
            owed += heard.iter().filter(|one| one.0 > last_gap).count();
        }
        owed
    }

    fn move_partition(&mut self, pkey_index: u16) {
        self.port.route.pkey_index = pkey_index;
        self.partitions |= 1 << pkey_index;
        self.alert();
    }

    /// One of the things that go wrong in a subnet.
    fn disturb(&mut self) {
        let trap = TRAPS[self.rng.usize(..TRAPS.len())];
        let kind = self.rng.u32(..12);
        self.trace(("disturbance", kind, trap));
        match kind {
            0 => self.sa.restart(self.now + self.rng.u64(..20_000)),
            1 => {
                self.sa.restart(self.now + self.rng.u64(..5000));
                self.port.sm_lid += 1;
                if self.rng.bool() {
                    self.alert();
                }
            }
            2 => {
                self.port.lid += 1;
                self.alert();
            }
            3 => self.port.route.sl = self.rng.u8(..3),
            4 => {
                self.partitions = self.rng.u8(..);
                let index = self.rng.u16(..3);
                self.move_partition(index);
            }
            5 => self.reload(),
            6 | 7 => {
                let info = foreign(trap, self.rng.u8(17..19), self.rng.u8(..3) != 0);
                self.another_asks(info);
            }
            8 => {
                _ = self
                    .sa
                    .set(self.sender(77, None), &foreign(trap, 19, self.rng.bool()))
            }
            9 => self.join(&[trap]),
            10 if !self.subscribers.is_empty() => {
                let index = self.rng.usize(..self.subscribers.len());
                self.leave(index);
            }
            _ => self.join(&TRAPS),
        }
    }
}

#[test]
fn f47_to_f49_the_promise_holds_through_restarts_failovers_moves_and_loss() {
    let (mut owed, mut novelties) = (0, [0; 4]);
    let number = |name, usual| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (first, seeds) = (number("FIRST_SEED", 0), number("SEEDS", 300));
    for seed in first..first + seeds {
        let run = || {
            let (mut world, mut owed) = (World::subscribed(seed), 0);
            world.is_traced = seeds == 1;
            for _ in 0..12 {
                world.loss = [0.0, 0.05, 0.25][world.rng.usize(..3)];
                let unrest = [0.0, 0.03, 0.2][world.rng.usize(..3)];
                for _ in 0..40 {
                    if world.rng.f32() < unrest {
                        world.disturb();
                    }
                    // Most events look like earlier ones. Some come in bursts that outrun the history.
                    let burst = if world.rng.u32(..500) == 0 { 400 } else { 0 };
                    for about in (0..burst).map(|n| n + 2).chain([world.rng.u32(..2)]) {
                        let trap = TRAPS[world.rng.usize(..TRAPS.len())];
                        world.happen((trap, about));
                    }
                    let pause = TICK << world.rng.u32(..6);
                    world.pass(pause);
                }
                world.loss = 0.0;
                world.pass(TWO_MINUTES);
                owed += world.assert_promise();
            }
            (owed, world.novelties)
        };
        let (more, seen) = std::panic::catch_unwind(run).unwrap_or_else(|_| panic!("seed {seed}"));
        owed += more;
        (novelties.iter_mut().zip(seen)).for_each(|(all, seen)| *all += seen);
    }
    // A gap notice after everything would also keep the promise.
    println!("{owed} notices came after the last gap; new, repeat, twin, doubtful: {novelties:?}");
    assert!(owed as u64 > 100 * seeds);
    assert!(novelties.iter().all(|&count| u64::from(count) > seeds));
}

#[test]
fn f47_a_silent_restart_gives_one_gap_within_two_minutes() {
    for seed in 0..50 {
        let mut world = World::subscribed(seed);
        world.pass(seed * 2000);
        world.sa.restart(world.now + seed * 400);
        world.happen((65, 1));
        world.pass(TWO_MINUTES);
        assert_eq!(world.take_heard(), [None], "seed {seed}");
        world.assert_exact();
    }
}

#[test]
fn f47_checks_are_single_queries_at_jittered_times_and_give_no_gap() {
    let mut first_checks = Vec::new();
    for seed in 0..20 {
        let mut world = World::subscribed(seed);
        world.checks.clear();
        world.pass(3_600_000);
        assert_eq!(world.take_heard(), []);
        assert!((40..=72).contains(&world.checks.len()));
        first_checks.push(world.checks[0]);

        world.leave(0);
        world.checks.clear();
        world.pass(3_600_000);
        assert!(world.checks.is_empty() && world.sa.records.is_empty());
    }
    first_checks.sort_unstable();
    first_checks.dedup();
    assert!(first_checks.len() > 15, "{first_checks:?}");
}

#[test]
fn f48_the_old_record_is_removed_where_it_can_be() {
    type Change = fn(&mut World);
    let moves: [(Change, usize); 4] = [
        (|world| world.move_partition(1), 1),
        (|world| world.port.route.sl = 2, 1),
        (|world| world.port.lid = 9, 2),
        (
            |world| {
                world.move_partition(1);
                world.pass(5000);
                world.port.route.pkey_index = 2;
                world.reload();
                // Only a Report shows where this record is.
                world.pass(5000);
                world.happen((64, 1));
            },
            1,
        ),
    ];
    for (change, records) in moves {
        let mut world = World::subscribed(0);
        change(&mut world);
        world.pass(10_000);
        world.assert_promise();
        assert_eq!(world.sa.records.len(), records * TRAPS.len());
        world.assert_exact();
    }
}

#[test]
fn f49_another_programs_record_doubles_nothing_and_hides_nothing() {
    let mut world = World::new(0);
    world.another_asks(foreign(65, 18, true));
    world.pass(TWO_MINUTES);
    world.join(&TRAPS);
    world.pass(5000);
    assert_eq!(world.take_heard(), [None]);
    world.assert_exact();
    for (trap, time, subscribe) in [(0xffff, 19, true), (65, 18, false), (0xffff, 19, false)] {
        world.another_asks(foreign(trap, time, subscribe));
        // The Reports of a record that has ended may come for a while.
        world.pass(if subscribe { TICK } else { 31_000 });
        world.assert_exact();
    }
}

#[test]
fn f56_a_subscription_waits_while_no_sa_runs() {
    let mut world = World::new(0);
    world.sa.restart(60_000);
    world.join(&[65]);
    world.pass(50_000);
    assert_eq!(world.traps.describe(0), Some((65, 1, Status::Waiting)));
    assert_eq!(world.take_heard(), []);
    world.pass(35_000);
    assert_eq!(world.traps.describe(0), Some((65, 1, Status::InForce)));
    assert_eq!(world.take_heard(), [None]);
}
