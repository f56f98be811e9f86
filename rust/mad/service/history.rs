// SPDX-License-Identifier: GPL-2.0

//! A port's events, for its journal.

use crate::qp::MadQp;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use mad_proto::journal::Fact;
use rdma::event::{PortEvent, PortObserver, PortWatch};

/// Notes the events of a port.
pub(crate) struct Witness {
    qp: Arc<MadQp>,
    sm_lid: Atomic<u32>,
}

/// Notes them in the journal of `qp`, until it is dropped.
pub(crate) type Watch = Pin<KBox<PortWatch<Witness>>>;

pub(crate) fn watch(qp: &Arc<MadQp>) -> Result<Watch> {
    PortWatch::new(
        qp.port(),
        Witness {
            qp: qp.clone(),
            sm_lid: Atomic::new(0),
        },
    )
}

impl PortObserver for Witness {
    fn changed(&self, event: PortEvent) {
        let name = match event {
            PortEvent::Down => "down",
            PortEvent::Active => "active",
            PortEvent::LidChange => "lid_change",
            PortEvent::PkeyChange => "pkey_change",
            PortEvent::SmChange => "sm_change",
            PortEvent::Reregister => "reregister",
            PortEvent::GidChange | PortEvent::DeviceFailure => return,
        };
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
            && event != PortEvent::SmChange
        {
            note("sm_change");
        }
    }
}
