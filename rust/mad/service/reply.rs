// SPDX-License-Identifier: GPL-2.0

//! The packets that the layer sends for itself: replies, RMPP control packets and local traps.

use super::post::post;
use crate::{
    agent::{AgentQp, AgentSpec, Handlers},
    buffer::{Packet, Recipient},
    qp::{self, Agent, MadQp, Posted, QpLease},
};
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};
use mad_proto::{
    address::Peer,
    ctl::Subject,
    journal::Fact,
    notice::Notice,
    stats::{Event, Reason},
    trap,
};
use rdma::{
    address::{Address, Arrival},
    os::lease::{Lease, Owner},
    verbs::PdAh,
};

/// The most such packets that may wait for the send queue. A peer decides how many are needed.
const MAX_PENDING: u32 = 8192;
/// Where each class that has traps puts its notice.
const NOTICE_OFFSET: usize = 64;

/// How a reply leaves, beside the address that its request came from.
#[derive(Clone, Copy)]
pub(crate) struct Exit {
    pub(crate) pkey_index: u16,
    /// On a switch, the port to leave by.
    pub(crate) port: u32,
}

impl Exit {
    /// The way that a packet came in.
    pub(crate) fn of(arrival: &Arrival) -> Self {
        Self {
            pkey_index: arrival.pkey_index(),
            port: arrival.switch_port(),
        }
    }
}

/// The layer's own agent on a QP.
#[pin_data]
pub(crate) struct Replier {
    /// `None` while the port opens and closes.
    #[pin]
    agent: SpinLockIrq<Option<Owner<Agent>>>,
    qp: Arc<MadQp>,
}

impl Replier {
    /// Makes one that is closed.
    pub(crate) fn new(qp: &Arc<MadQp>) -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            agent <- new_spinlock_irq!(None),
            qp: qp.clone(),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Registers the agent on its `qp`. May sleep.
    pub(crate) fn open(&self, qp: &QpLease) -> Result {
        self.replace(Some(qp::register(
            qp,
            &AgentSpec::own(Handlers::Nobody, qp.port()),
        )?));
        Ok(())
    }

    /// Unregisters it. May sleep.
    pub(crate) fn close(&self) {
        self.replace(None);
    }

    fn replace(&self, agent: Option<Owner<Agent>>) {
        let old = core::mem::replace(&mut *self.agent.lock(), agent);
        old.into_iter().for_each(qp::unregister);
    }

    pub(crate) fn is_open(&self) -> bool {
        self.agent.lock().is_some()
    }

    /// Sends `mad` to where a packet came from. With a GRH, it may wait for that address.
    pub(crate) fn reply(&self, to: &Arrival, exit: Exit, mad: &[u8]) {
        self.send(|| self.qp.pair.reply_ah(to), to.qp(), exit, mad);
    }

    /// Takes a trap that the device has raised to the SM. May wait for the firmware.
    pub(crate) fn forward_trap(&self, packet: &Packet) {
        let (qp, mad) = (&self.qp, packet.mad());
        // Asked each time, because mthca and mlx4 raise no event when the SM changes.
        let status = qp.port().status().map_err(|_| Reason::TrapNoSm);
        let route = status.and_then(|s| Ok((s, trap::route(&mad.header, s.lid, s.sm_lid)?)));
        let (status, sm_qp) = match route {
            Ok(route) => route,
            Err(reason) => return qp.count_drop_of(0, reason, packet.subject()),
        };
        let sm = Address {
            lid: status.sm_lid as u16,
            sl: status.sm_sl,
            ..Address::default()
        };
        let exit = Exit {
            port: 0,
            ..Exit::of(packet.arrival())
        };
        if self.send(|| qp.pair.ah(&sm), sm_qp as u32, exit, mad.as_bytes()) {
            let data = mad.as_bytes().get(NOTICE_OFFSET..).unwrap_or_default();
            let number =
                Notice::read_from_prefix(data).map_or(0, |(notice, _)| notice.number.get());
            let fact = Fact {
                subject: Subject::of(mad, Some(Peer::Local(status.sm_lid))),
                values: [number.into(), 0],
                ..Fact::new("trap", "forwarded")
            };
            qp.record(Event::TrapForwarded, &fact);
        }
    }

    /// Sends `mad` unless the port is closing, and tells whether it has gone.
    fn send(
        &self,
        make_ah: impl FnOnce() -> Result<PdAh>,
        qp: u32,
        exit: Exit,
        mad: &[u8],
    ) -> bool {
        let agent = Option::as_deref(&self.agent.lock()).cloned();
        let result = agent.map(|agent| try_send(&agent, make_ah, qp, exit, mad));
        if let Some(Err((step, error))) = result {
            (self.qp).complain(fmt!("{} error {:?}, so a reply is lost", step, error));
        }
        let is_sent = result == Some(Ok(()));
        if !is_sent {
            self.qp.count_drop(0, Reason::ReplyFailed);
        }
        is_sent
    }
}

/// An error comes with the C layer's name for the step that has failed.
fn try_send(
    agent: &Lease<Agent>,
    make_ah: impl FnOnce() -> Result<PdAh>,
    qp: u32,
    exit: Exit,
    mad: &[u8],
) -> Result<(), (&'static str, Error)> {
    let slot = agent.handle().index();
    let outstanding = (agent.qp).inspect(|engine| Some(engine.agent_at(slot)?.outstanding));
    if outstanding >= Some(MAX_PENDING.saturating_add(agent.qp.pair.depths().send)) {
        return Err(("ib_post_send_mad", ENOBUFS));
    }
    let to = Recipient {
        ah: make_ah().map_err(|error| ("ib_create_ah_from_wc", error))?,
        qp,
        pkey_index: exit.pkey_index,
        exit_port: exit.port,
    };
    let buffer = Posted::own(agent, to, mad).map_err(|error| ("ib_create_send_mad", error))?;
    post(buffer).map_err(|error| ("ib_post_send_mad", error))
}
