// SPDX-License-Identifier: GPL-2.0

//! Telling listeners of a request. They share one copy, which each takes in its own time.

use super::overhear::route_of;
use crate::{
    agent::{events, AgentQp, Message},
    buffer::SharedPacket,
    qp::{Agent, MadQp},
    HEAP,
};
use kernel::sync::Arc;
use mad_proto::{
    engine::{LISTENER_BATCH, MAX_LISTENERS},
    report::{History, Novelty},
    stats::Reason,
    sure,
    wire::{method, Mad},
};
use rdma::os::{clock, lease::Lease, memory::Kmalloc, task};

/// The batches that cover all who listen when a request comes. Newcomers cannot prolong its round.
const MAX_BATCHES: usize = MAX_LISTENERS as usize / LISTENER_BATCH + 1;

/// What a QP remembers for its listeners.
#[derive(Default)]
pub(crate) struct Listeners {
    /// Allocated when the first Report meets a listener.
    reports: Option<History<Kmalloc>>,
}

impl Listeners {
    /// Queues the copies, and tells whether any listener is there for this request. `is_whole` says
    /// that it is not just one packet of a transfer. May sleep.
    pub(crate) fn tell(&mut self, qp: &MadQp, packet: &SharedPacket, is_whole: bool) -> bool {
        let (mad, pkey_index) = (packet.mad(), packet.arrival().pkey_index());
        if !qp.find_listeners(mad) {
            return false;
        }
        if mad.header.method == method::REPORT && self.reports.is_none() {
            self.reports = History::new(&HEAP).ok();
        }
        let (mut novelty, mut message) = (None, None);
        for _ in 0..MAX_BATCHES {
            let mut chosen = [const { None }; LISTENER_BATCH];
            let mut places = chosen.iter_mut();
            let has_more = qp.visit_listeners(mad, pkey_index, |listener| {
                // A listener that wants whole messages never sees the packets of a transfer.
                let wants = (is_whole || !listener.has_rmpp)
                    && wants(
                        listener,
                        mad,
                        *novelty.get_or_insert_with(|| self.judge(qp, packet)),
                    );
                if wants {
                    *sure!(places.next()) = Some(listener.clone());
                }
                wants
            });
            for listener in chosen.iter().flatten() {
                let message = message.get_or_insert_with(|| Message::new(packet));
                give(listener, message, novelty == Some(Novelty::Doubtful));
            }
            task::yield_if_needed();
            if !has_more {
                break;
            }
        }
        if novelty == Some(Novelty::Repeat) {
            qp.count_drop_of(0, Reason::RepeatedReport, packet.subject());
        }
        novelty.is_some()
    }

    /// Compares a Report with the earlier ones, if there was memory for their history.
    fn judge(&mut self, qp: &MadQp, packet: &SharedPacket) -> Novelty {
        let (mad, arrival) = (packet.mad(), packet.arrival());
        let from = (arrival.source().peer(), route_of(arrival));
        match &mut self.reports {
            _ if mad.header.method != method::REPORT => Novelty::New,
            Some(history) => history.judge(mad, from, &mut qp.records.lock(), clock::now()),
            None => Novelty::Doubtful,
        }
    }
}

fn wants(listener: &Agent, mad: &Mad, novelty: Novelty) -> bool {
    match (novelty, &listener.interest) {
        (Novelty::Repeat, _) | (Novelty::Twin, Some(_)) => false,
        (_, interest) => interest.as_ref().is_none_or(|own| own.wants(mad)),
    }
}

/// A listener that has no room gets a gap notice. So does a subscriber if the Report `may_repeat`.
fn give(listener: &Lease<Agent>, message: &Result<Arc<Message>, Reason>, may_repeat: bool) {
    let message = message.as_ref().map_err(|&reason| reason);
    if may_repeat && listener.interest.is_some() {
        events::queue_gap(listener);
    } else if let Err(reason) = message.and_then(|message| events::queue_copy(listener, message)) {
        listener.qp.count_drop(listener.id(), reason);
        events::queue_gap(listener);
    }
}
