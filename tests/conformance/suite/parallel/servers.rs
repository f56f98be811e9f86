// SPDX-License-Identifier: GPL-2.0

//! The storm's servers. Each registers, answers for a while, and leaves while requests still come.

use super::{Link, Storm};
use crate::{dice::Dice, extended::*};
use std::collections::HashMap;
use std::sync::Arc;

/// Checks that each client's requests of one class and attribute come in the order of their TIDs.
#[derive(Default)]
struct Streams(HashMap<(u64, u8, u16), u64>);

impl Streams {
    fn check(&mut self, mad: &Mad) {
        let before = self
            .0
            .insert((mad.tid() >> 32, mad.class(), mad.attr()), mad.tid());
        assert!(before < Some(mad.tid()), "{mad:?} after {before:x?}");
    }
}

/// One of the links, and the time at which to leave it.
fn visit(storm: &Storm, dice: &mut Dice, link: usize) -> (Arc<Link>, Instant) {
    let stay = Duration::from_millis(dice.pick(&[1, 30, 300, 1000]));
    (
        storm.links.lock().unwrap()[link].clone(),
        Instant::now() + stay,
    )
}

pub fn table(response: &Mad) -> Mad {
    response.clone().with_rmpp_data(10 * SEGMENT)
}

pub fn module(storm: &Storm, dice: &mut Dice, link: usize) -> Option<()> {
    let (link, end) = visit(storm, dice, link);
    let wanted = Registration::server(class::BOARD, &[method::GET]);
    let agent = link.when_free(|| Agent::register(&link.ports[1], wanted, option::ECHO))?;
    agent.pause(Duration::from_millis(dice.pick(&[0, 0, 1])));
    let mut streams = Streams::default();
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        if let Some(event) = agent.event_within(left) {
            storm.check_call(&event);
            event.mads.iter().for_each(|mad| streams.check(mad));
        }
    }
    Some(())
}

pub fn program(storm: &Storm, dice: &mut Dice, link: usize) -> Option<()> {
    let (link, end) = visit(storm, dice, link);
    let (umad, listener) = (link.open(1)?, link.open(1)?);
    link.unless_gone(listener.register_ext(get_server().with_flags(LISTEN).only(&[])))?;
    let sa = Registration::server(class::SA, &[method::GET_TABLE]).with_rmpp();
    for wanted in [
        get_server(),
        sa,
        Registration::server(class::SM, &[method::GET]),
    ] {
        link.when_free(|| umad.register(wanted))?;
    }
    let mut streams = Streams::default();
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        let Some(Record { header, mad }) = link.read(&umad, left)? else {
            continue;
        };
        // A table whose client has left comes back as a timeout.
        if header.status == 0 {
            streams.check(&mad);
            let response = match mad.class() {
                class::SA => table(&mad.response()),
                _ => mad.response(),
            };
            link.unless_gone(umad.try_send(header, &response))?;
        }
    }
    Some(())
}
