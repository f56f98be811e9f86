// SPDX-License-Identifier: GPL-2.0

//! What the layer adds to a QP's journal and histograms, beside what the engine does.

use crate::{agent::Agent, qp::MadQp};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use mad_proto::{
    address::Peer,
    ctl::Subject,
    journal::{Fact, Program},
    latency::{Micros, Stage},
    notice::Notice,
    stats::{Event, Reason},
    wire::{class, Header, Mad},
};
use rdma::{
    address::Arrival,
    event::{SaObserver, SaWatch},
    os::clock,
};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

impl MadQp {
    /// Adds to the journal.
    #[cold]
    pub(crate) fn note(&self, fact: &Fact) {
        self.state.lock().engine.note(fact);
    }

    /// Counts a dropped packet of any length, also against the agent with `id` unless that is 0.
    #[cold]
    #[inline(never)]
    pub(crate) fn count_drop_of(&self, id: u32, reason: Reason, arrival: &Arrival, bytes: &[u8]) {
        let mut mad = Mad::new_zeroed();
        (mad.as_mut_bytes().iter_mut().zip(bytes)).for_each(|(to, from)| *to = *from);
        let subject = Subject::of(&mad, Some(arrival.source().peer()));
        self.state.lock().engine.count_drop_of(id, reason, subject);
    }

    /// Counts a repair of the QP.
    pub(crate) fn count_reset(&self) {
        self.count(Event::Reset);
        self.note(&Fact {
            values: [self.kind as u32, 0],
            ..Fact::new("reset", "")
        });
    }

    /// Counts a trap of the device's own that has gone to the SM.
    pub(crate) fn count_trap(&self, trap: &Mad, sm_lid: u32) {
        // Each class that has traps puts its notice here.
        let notice = trap
            .as_bytes()
            .get(64..)
            .and_then(|data| Notice::read_from_prefix(data).ok());
        self.count(Event::TrapForwarded);
        self.note(&Fact {
            subject: Subject::of(trap, Some(Peer::Local(sm_lid))),
            values: [
                notice.map_or(0, |(notice, _)| notice.number.get().into()),
                0,
            ],
            ..Fact::new("trap", "forwarded")
        });
    }

    /// Counts the time since [`start_firmware`], if the driver has answered.
    #[inline]
    pub(crate) fn time_firmware(&self, started: Option<(u8, Micros)>) {
        if let Some((class, since)) = started {
            let micros = clock::micros().wrapping_sub(since);
            self.state
                .lock()
                .engine
                .latencies
                .count(class, Stage::Firmware, micros);
        }
    }
}

impl Agent {
    /// Counts an agent that could not be registered.
    #[cold]
    pub(crate) fn count_refusal(&self, reason: &'static str) {
        let mut fact = Fact::new("refused", reason);
        fact.program = Program {
            pid: self.identity.pid,
            name: self.identity.name,
        };
        if let (class @ 1.., _) = self.class {
            (fact.subject.flags, fact.subject.mgmt_class) = (Subject::HAS_CLASS, class);
        }
        self.qp.count(Event::AgentRefused);
        self.qp.note(&fact);
    }
}

/// Reads the clock, if this is a request that firmware may answer.
#[inline]
pub(crate) fn start_firmware(header: &Header) -> Option<(u8, Micros)> {
    let may_answer = !header.is_response() && !matches!(header.class, class::SA | class::CM);
    may_answer.then(|| (header.class, clock::micros()))
}

/// Notes the events of a port.
pub(crate) struct Witness {
    qp: Arc<MadQp>,
    sm_lid: Atomic<u32>,
}

/// Notes them in the journal of `qp`, until it is dropped.
pub(crate) type Watch = Pin<KBox<SaWatch<Witness>>>;

pub(crate) fn watch(qp: &Arc<MadQp>) -> Result<Watch> {
    SaWatch::new(
        qp.port(),
        Witness {
            qp: qp.clone(),
            sm_lid: Atomic::new(0),
        },
    )
}

impl SaObserver for Witness {
    fn register_again(&self) {}

    fn port_event(&self, name: &'static str) {
        let status = self.qp.port().status();
        let values @ [_, sm_lid] = status.map_or([0; 2], |status| [status.lid, status.sm_lid]);
        let note = |reason| {
            self.qp.note(&Fact {
                values,
                ..Fact::new("port", reason)
            })
        };
        note(name);
        // mthca and mlx4 raise no event for a new SM, but that SM causes others.
        if sm_lid != 0
            && ![0, sm_lid].contains(&self.sm_lid.xchg(sm_lid, Relaxed))
            && name != "sm_change"
        {
            note("sm_change");
        }
    }
}
