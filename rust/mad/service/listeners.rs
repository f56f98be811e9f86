// SPDX-License-Identifier: GPL-2.0

//! Telling listeners of a request. They share one copy, which each takes in its own time.

use super::overhear::route_of;
use crate::{
    agent::{events, AgentQp, Message},
    buffer::SharedPacket,
    qp::{Agent, MadQp},
    HEAP,
};
use kernel::prelude::*;
use mad_proto::{
    report::{History, Novelty},
    stats::Reason,
    wire::method,
};
use rdma::os::{clock, lease::Lease, memory::Kmalloc, task};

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
        let count = qp.inspect(|engine| engine.listener_count());
        if count == 0 {
            return false;
        }
        let (mad, mut chosen) = (packet.mad(), KVVec::<Lease<Agent>>::new());
        if chosen.reserve(count as usize, GFP_KERNEL).is_err() {
            qp.count_drop(0, Reason::NoMemory);
        }
        if mad.header.method == method::REPORT && self.reports.is_none() {
            self.reports = History::new(&HEAP).ok();
        }
        let mut novelty = None;
        qp.for_each_listener(mad, packet.arrival().pkey_index(), |listener| {
            // A listener that wants whole messages never sees the packets of a transfer.
            if listener.has_rmpp && !is_whole {
                return false;
            }
            let wants = match (
                *novelty.get_or_insert_with(|| self.judge(qp, packet)),
                &listener.interest,
            ) {
                (Novelty::Repeat, _) | (Novelty::Twin, Some(_)) => false,
                (_, interest) => interest.as_ref().is_none_or(|own| own.wants(mad)),
            };
            let mut choose = || chosen.push_within_capacity(listener.clone());
            wants
                && choose()
                    .inspect_err(|_| events::queue_gap(listener))
                    .is_ok()
        });
        if novelty == Some(Novelty::Repeat) {
            qp.count_drop_of(0, Reason::RepeatedReport, packet.subject());
        }
        if !chosen.is_empty() {
            give(&chosen, packet, novelty == Some(Novelty::Doubtful));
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

/// A listener that has no room gets a gap notice. So does a subscriber if the Report `may_repeat`.
fn give(listeners: &[Lease<Agent>], packet: &SharedPacket, may_repeat: bool) {
    let message = Message::new(packet);
    for listener in listeners {
        let message = message.as_ref().map_err(|&reason| reason);
        if may_repeat && listener.interest.is_some() {
            events::queue_gap(listener);
        } else if let Err(reason) =
            message.and_then(|message| events::queue_copy(listener, message))
        {
            listener.qp.count_drop(listener.id(), reason);
            events::queue_gap(listener);
        }
        task::yield_if_needed();
    }
}
