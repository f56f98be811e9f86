// SPDX-License-Identifier: GPL-2.0

//! Races, in a guest whose two CPUs really run at once.
//!
//! In the storm, each actor is a thread that does one kind of thing again and again, with choices
//! from a seed of its own. The seeds fix those choices, and the scheduler how they interleave.

mod clients;
mod servers;

use crate::{dice::Dice, madctl::MADCTL, rig::*};
use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

const SEED: u64 = 0x5eed;
/// The storm lasts this long, and on a slow guest until each of [`DEEDS`] has been done often enough.
const LENGTH: Duration = Duration::from_secs(45);
const LONGEST: Duration = Duration::from_secs(600);

/// What a storm must have had in it, and how often at least.
const DEEDS: [(&str, u32); 10] = [
    ("responses to modules", 100),
    ("responses to programs", 100),
    ("long responses", 10),
    ("timeouts", 20),
    ("cancellations", 20),
    ("early exits", 10),
    ("captures", 2),
    ("unpluggings", 5),
    ("handlers on CPU 0", 50),
    ("handlers on CPU 1", 50),
];

/// Two adapters and their cable. Clients use the first port, and servers the second.
struct Link {
    ports: [Port; 2],
    nodes: [PathBuf; 2],
    server_lid: u16,
    /// Set before the adapters are removed.
    is_going: AtomicBool,
}

impl Link {
    fn new() -> Arc<Self> {
        let ports = <[Port; 2]>::from(Network::new().cabled_pair());
        ports[1].set(Reg::ForcedAttr, FORCED);
        ports[1].set(Reg::ForcedResult, HANDLED | REPLY);
        ports[1].set(Reg::ForcedDelay, 1_u32);
        Arc::new(Self {
            nodes: ports.each_ref().map(|port| umad::node(port, "umad")),
            server_lid: ports[1].lid(),
            is_going: AtomicBool::new(false),
            ports,
        })
    }

    /// Only removal excuses an error.
    #[track_caller]
    fn unless_gone<T>(&self, result: io::Result<T>) -> Option<T> {
        match result {
            Err(_) if self.is_going.load(SeqCst) => None,
            result => Some(result.unwrap()),
        }
    }

    /// A child that is being started shares our files for a moment, so a server's closed file may
    /// still own its methods.
    #[track_caller]
    fn when_free<T>(&self, mut register: impl FnMut() -> io::Result<T>) -> Option<T> {
        let mut result = Err(io::ErrorKind::InvalidInput.into());
        wait_until("the methods are free", || {
            result = register();
            !matches!(&result, Err(error) if error.raw_os_error() == Some(EINVAL))
        });
        self.unless_gone(result)
    }

    fn open(&self, side: usize) -> Option<Umad> {
        let file = self.unless_gone(umad::open_node(&self.nodes[side], libc::O_NONBLOCK))?;
        // By now the node may belong to the next link.
        (!self.is_going.load(SeqCst)).then_some(Umad(file))
    }

    /// The next record, if one comes in time.
    fn read(&self, umad: &Umad, wait: Duration) -> Option<Option<Record>> {
        if umad.poll(libc::POLLIN, wait) == 0 {
            return Some(None);
        }
        let mut buffer = [0; 4096];
        let len = self.unless_gone(umad.read(&mut buffer))?;
        Some(Some(Record::parse(&buffer[..len])))
    }

    fn unplug(&self, first: usize) {
        self.is_going.store(true, SeqCst);
        for port in [&self.ports[first], &self.ports[1 - first]] {
            let faults = [
                Reg::Overruns,
                Reg::BadSends,
                Reg::Violations,
                Reg::AtomicCalls,
            ];
            assert_eq!(faults.map(|reg| port.get(reg)), [0; 4], "{faults:?}");
            assert_eq!(port.device.remove().unwrap(), 0, "verbs objects left");
        }
    }
}

struct Storm {
    /// The first link stays, and the second is replaced again and again.
    links: Mutex<[Arc<Link>; 2]>,
    done: Mutex<BTreeMap<&'static str, u32>>,
    is_over: AtomicBool,
}

/// Gives `None` if its link has gone from under it.
type Actor = fn(&Storm, &mut Dice) -> Option<()>;

impl Storm {
    fn link(&self, dice: &mut Dice) -> Arc<Link> {
        self.links.lock().unwrap()[dice.below(2)].clone()
    }

    fn count(&self, deed: &'static str) {
        *self.done.lock().unwrap().entry(deed).or_default() += 1;
    }

    fn has_had_enough(&self) -> bool {
        let done = self.done.lock().unwrap();
        DEEDS
            .iter()
            .all(|(deed, least)| done.get(deed) >= Some(least))
    }

    /// K8.
    fn check_call(&self, event: &conformance::kagent::Event) {
        let report = &event.report;
        assert_eq!((report.sends_running, report.receives_running), (0, 0));
        self.count(["handlers on CPU 0", "handlers on CPU 1"][report.cpu as usize]);
    }
}

fn nap(dice: &mut Dice, most_ms: usize) {
    thread::sleep(Duration::from_micros(dice.below(1000 * most_ms) as u64));
}

/// Holds back a port's completions for a moment, and now and then replaces a link.
fn plug(storm: &Storm, dice: &mut Dice) -> Option<()> {
    for _ in 0..4 {
        nap(dice, 400);
        let link = storm.link(dice);
        let _stall = link.ports[dice.below(2)].stall();
        nap(dice, 20);
    }
    let new = Link::new();
    let old = std::mem::replace(&mut storm.links.lock().unwrap()[1], new);
    old.unplug(dice.below(2));
    storm.count("unpluggings");
    Some(())
}

/// Captures on all ports, and meanwhile lists what the layer holds.
fn observe(storm: &Storm, dice: &mut Dice) -> Option<()> {
    let mut command = Command::new(MADCTL);
    command.args(["monitor", "-w", "/tmp/storm.pcapng"]);
    let mut monitor = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut messages = BufReader::new(monitor.stderr.take().unwrap()).lines();
    assert_eq!(messages.next().unwrap().unwrap(), "madctl: capturing");
    nap(dice, 2000);
    let words = dice.pick(&["agent show", "stat show", "latency show", "log"]);
    let listing = Command::new(MADCTL)
        .args(words.split(' '))
        .output()
        .unwrap();
    // SAFETY: The call takes no pointer, and the child has not been waited for.
    unsafe { libc::kill(monitor.id() as i32, libc::SIGINT) };
    let messages = Vec::from_iter(messages.map(Result::unwrap));
    assert!(monitor.wait().unwrap().success(), "{messages:?}");
    assert!(listing.status.success(), "{listing:?}");
    storm.count("captures");
    nap(dice, 2000);
    Some(())
}

/// K8, K9, K10, K18, U11, U13, F8, F10, F31.
fn a_storm_of_everything_at_once() {
    let actors: [Actor; 10] = [
        clients::module,
        clients::module,
        clients::program,
        clients::program,
        |storm, dice| servers::module(storm, dice, 0),
        |storm, dice| servers::module(storm, dice, 1),
        |storm, dice| servers::program(storm, dice, 0),
        |storm, dice| servers::program(storm, dice, 1),
        plug,
        observe,
    ];
    let storm = &Storm {
        links: Mutex::new([Link::new(), Link::new()]),
        done: Mutex::default(),
        is_over: AtomicBool::new(false),
    };
    thread::scope(|scope| {
        let start = |(seed, act): (u64, Actor)| {
            scope.spawn(move || {
                let mut dice = Dice(seed);
                while !storm.is_over.load(SeqCst) {
                    act(storm, &mut dice);
                }
            })
        };
        let (threads, began) = (
            Vec::from_iter((SEED..).zip(actors).map(start)),
            Instant::now(),
        );
        // An actor ends early only by a panic.
        while !threads.iter().any(|thread| thread.is_finished())
            && began.elapsed()
                < if storm.has_had_enough() {
                    LENGTH
                } else {
                    LONGEST
                }
        {
            thread::sleep(GLANCE);
        }
        storm.is_over.store(true, SeqCst);
    });
    println!("{:#?}", storm.done.lock().unwrap());
    assert!(storm.has_had_enough());
    for link in storm.links.lock().unwrap().iter() {
        link.ports.iter().for_each(crate::flood::assert_serves);
        link.unplug(0);
    }
}

/// V22: OpenSM's reader runs before its agents are registered.
fn f31_what_can_be_read_during_a_registration_can_be_answered() {
    let rig = crate::flood::unrecorded(0);
    let umad = Umad::open(&rig);
    let (request, parked) = (Mad::new(class::BOARD, method::GET), Mutex::new(()));
    let mut answers = 0;
    thread::scope(|scope| {
        let rounds = scope.spawn(|| {
            for _ in 0..300 {
                let id = umad.agent(Registration::server(class::BOARD, &[method::GET]));
                thread::sleep(Duration::from_millis(1));
                let _reader = parked.lock().unwrap();
                umad.unregister(id).unwrap();
                while umad.try_receive().is_some() {}
            }
        });
        for tid in (0..).take_while(|_| !rounds.is_finished()) {
            rig.inject(&request.clone().with_tid(tid));
            let _reading = parked.lock().unwrap();
            if let Some(Record { header, mad }) = umad.try_receive() {
                umad.send(header, &mad.response());
                answers += 1;
            }
        }
    });
    assert!(answers > 0);
}

cases![
    a_storm_of_everything_at_once,
    f31_what_can_be_read_during_a_registration_can_be_answered,
];
