// SPDX-License-Identifier: GPL-2.0

//! The storm's clients. Each registers, asks, and then either waits for every outcome or leaves early.

use super::{nap, Link, Storm};
use crate::{dice::Dice, rig::*};
use std::collections::{HashMap, HashSet};
use std::thread;

const NOWHERE: u16 = 0xbeef;

/// A request for a server, for firmware or for nobody, and how to send it.
fn request(dice: &mut Dice, link: &Link, qp: u32) -> (Mad, Post) {
    let smp = Mad::new(class::SM, method::GET);
    let mad = match (qp, dice.below(4)) {
        (0, 0) => Mad::directed(&[]).with_attr(attr::NODE_INFO),
        (0, 1) => Mad::directed(&[1]).with_attr(attr::PORT_INFO),
        (0, 2) => smp.with_attr(FORCED),
        (0, _) => smp,
        (_, 0) => get(0).with_attr(FORCED),
        (_, 1) => get(0),
        (_, 2) => Mad::new(class::BOARD, method::GET),
        _ => Mad::new(class::SA, method::GET_TABLE),
    };
    let timeout_ms = dice.pick(&[1, 5, 20, 100, 300]);
    // A server would see a retry as out of order, so only requests to nobody have any.
    let (dlid, retries) = match mad.class() {
        class::DIRECTED => (PERMISSIVE, 0),
        _ if dice.below(6) == 0 => (NOWHERE, dice.below(2) as u32),
        _ => (link.server_lid, 0),
    };
    let context = match mad.class() {
        class::DIRECTED => Context::Process,
        _ => dice.pick(&[Context::Process, Context::Locked, Context::Timer]),
    };
    let how = Post::waiting(timeout_ms, retries);
    (
        mad,
        Post {
            dlid,
            context,
            ..how
        },
    )
}

/// An agent with an RMPP version may send only the classes that have RMPP.
fn requests(dice: &mut Dice, link: &Link) -> (Registration, Vec<(Mad, Post)>) {
    let mut wanted = Registration::client(dice.pick(&[0, 1, 1]));
    wanted.rmpp = (wanted.qp == 1 && dice.below(3) == 0).into();
    let count = 1 + dice.below(24);
    let all = std::iter::repeat_with(|| request(dice, link, wanted.qp));
    let fitting = all.filter(|(mad, _)| (mad.class() == class::SA) == (wanted.rmpp == 1));
    (wanted, fitting.take(count).collect())
}

pub fn module(storm: &Storm, dice: &mut Dice) -> Option<()> {
    let link = storm.link(dice);
    let (wanted, requests) = requests(dice, &link);
    let agent = link.unless_gone(Agent::register(&link.ports[0], wanted, 0))?;
    agent.pause(Duration::from_millis(dice.pick(&[0, 0, 0, 1])));
    let (mut posted, mut answered) = (Vec::new(), HashMap::new());
    for (low, (mad, how)) in (0..).zip(requests) {
        let buffer = link.unless_gone(agent.try_send(&mad.with_tid(agent.tid(low)), how))?;
        answered.insert(buffer.id, false);
        posted.push(buffer);
        if dice.below(4) == 0 {
            // Either comes too late for a request that has ended.
            let _ = agent.modify(Some(dice.pick(&posted)), dice.pick(&[0, 0, 10]));
        }
    }

    let leaves_early = dice.below(3) == 0;
    if leaves_early {
        nap(dice, 5);
        agent.unregister();
        storm.count("early exits");
    }
    let wait = if leaves_early {
        Duration::ZERO
    } else {
        PATIENCE
    };
    while !answered.is_empty() {
        let event = agent
            .event_within(wait)
            .expect("a completion for each post");
        storm.check_call(&event);
        let report = event.report;
        if report.is_receive == 1 {
            assert_eq!(answered.insert(report.id, true), Some(false), "{event:?}");
            continue;
        }
        match (answered.remove(&report.id), report.status) {
            (Some(true), status::SUCCESS) => storm.count("responses to modules"),
            (Some(false), status::RESP_TIMEOUT_ERR) => storm.count("timeouts"),
            (Some(_), status::WR_FLUSH_ERR) => storm.count("cancellations"),
            (was_answered, _) => panic!("{report:?}, with response: {was_answered:?}"),
        }
    }
    agent.unregister();
    assert!(agent.event_within(Duration::ZERO).is_none());
    Some(())
}

pub fn program(storm: &Storm, dice: &mut Dice) -> Option<()> {
    let link = storm.link(dice);
    let (wanted, requests) = requests(dice, &link);
    let umad = link.open(0)?;
    let id = link.unless_gone(umad.register(wanted))?;
    let send = |(tid, (mad, how)): (u64, &(Mad, Post))| {
        let header = id.to(how.dlid, wanted.qp);
        let header = header.waiting(how.timeout_ms as u32, how.retries);
        umad.try_send(header, &mad.clone().with_tid(tid))
    };
    let send_all = || (0..).zip(&requests).try_for_each(send);

    match dice.below(6) {
        0 => link.unless_gone(send_all())?,
        1 => thread::scope(|scope| {
            let writer = scope.spawn(send_all);
            nap(dice, 5);
            link.unless_gone(umad.unregister(id))?;
            match writer.join().unwrap() {
                Err(error) if error.raw_os_error() == Some(EIO) => Some(()),
                result => link.unless_gone(result),
            }
        })?,
        _ => {
            link.unless_gone(send_all())?;
            return read_outcomes(storm, &link, &umad, requests.len());
        }
    }
    storm.count("early exits");
    Some(())
}

/// Each request gives one record: its response, or its timeout.
fn read_outcomes(storm: &Storm, link: &Link, umad: &Umad, count: usize) -> Option<()> {
    let mut waiting = HashSet::<u32>::from_iter(0..count as u32);
    while !waiting.is_empty() {
        let Record { header, mad } = link.read(umad, PATIENCE)?.expect("an outcome");
        assert!(waiting.remove(&(mad.tid() as u32)), "{mad:?} twice");
        if header.status != 0 {
            assert_eq!(header.status, libc::ETIMEDOUT as u32);
            storm.count("timeouts");
        } else if mad.len() > MAD_LEN {
            assert!(mad.data() == super::servers::table(&mad).data());
            storm.count("long responses");
        } else {
            storm.count("responses to programs");
        }
    }
    assert!(link.read(umad, Duration::ZERO)?.is_none());
    Some(())
}
