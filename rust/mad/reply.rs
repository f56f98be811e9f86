// SPDX-License-Identifier: GPL-2.0

//! The packets that the layer sends for itself: replies, RMPP control packets and local traps.

use crate::{abi, qp::MadQp};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use mad_proto::{
    rmpp::Control,
    stats::{Event, Reason},
    trap,
    wire::{Mad, Qp, BASE_VERSION, HEADER_SIZE},
};
use rdma::{
    address::{Address, Ah, AhCache, Arrival, Datagram},
    agent::{Agent, Completed, Endpoint, Handler, Received, Registration, Shape},
    device::Port,
};
use zerocopy::IntoBytes;

/// The most such packets that may wait for the send queue. A peer decides how many are needed.
const MAX_PENDING: u32 = 8192;

struct Pending(Atomic<u32>);

impl Handler for Pending {
    fn received(&self, _: Endpoint<'_>, _: Received, _: &Arrival, _: Option<u64>) {}

    fn completed(&self, _: Endpoint<'_>, _: Completed<'_>) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// Where a reply goes: back to where its request came from.
#[derive(Clone, Copy)]
pub(crate) struct ReturnPath<'a> {
    pub(crate) arrival: &'a Arrival,
    pub(crate) pkey_index: u16,
    /// On a switch, the port to leave by.
    pub(crate) exit_port: u32,
}

impl<'a> ReturnPath<'a> {
    pub(crate) fn new(arrival: &'a Arrival) -> Self {
        Self {
            arrival,
            pkey_index: arrival.pkey_index(),
            exit_port: arrival.switch_port(),
        }
    }
}

/// The layer's own agent on a QP.
pub(crate) struct Replier {
    handles: AhCache,
    agent: Agent<Pending>,
}

impl Replier {
    pub(crate) fn new(port: &Port, qp: Qp) -> Result<Self> {
        let registration = Registration::new(qp, b"ib_core");
        Ok(Self {
            handles: AhCache::default(),
            agent: Agent::register(port, &registration, Pending(Atomic::new(0)))?,
        })
    }

    /// The handle for `address`, which has no GRH.
    fn ah(
        &mut self,
        address: &Address,
        make: impl FnOnce(Endpoint<'_>) -> Result<Arc<Ah>>,
    ) -> Result<Arc<Ah>> {
        if let Some(ah) = self.handles.get(address) {
            return Ok(ah);
        }
        let ah = make(self.agent.endpoint())?;
        self.handles.put(address, &ah);
        Ok(ah)
    }

    fn reply(&mut self, path: ReturnPath<'_>, mad: &[u8]) -> Result {
        let (arrival, port) = (path.arrival, self.agent.endpoint().port());
        // A switch names the port to leave by, which a datagram cannot.
        if let (Ok(mad), None, 1..) = (Mad::ref_from_bytes(mad), arrival.grh(), port.number()) {
            let to = Datagram::to(&arrival.reply_address(port)?, arrival.qp(), path.pkey_index);
            if let Some(result) = to.and_then(|to| self.agent.endpoint().send_datagram(&to, mad)) {
                return result;
            }
        }
        let make = |endpoint: Endpoint<'_>| endpoint.reply_ah(arrival);
        // An OPA LID may not fit an `Address`.
        let ah = match arrival.grh().is_some() || port.is_opa() {
            true => make(self.agent.endpoint())?,
            false => self.ah(&arrival.reply_address(port)?, make)?,
        };
        self.send(ah, arrival.qp(), path.pkey_index, path.exit_port, mad)
    }

    fn send(&self, ah: Arc<Ah>, qp: u32, pkey_index: u16, exit_port: u32, mad: &[u8]) -> Result {
        let pending = &self.agent.handler().0;
        if pending.load(Relaxed) >= MAX_PENDING {
            return Err(ENOBUFS);
        }
        let mut message = self.agent.endpoint().create(&Shape {
            qp,
            pkey_index,
            base_version: mad.first().copied().unwrap_or(BASE_VERSION),
            rmpp: false,
            header_len: HEADER_SIZE,
            data_len: mad.len().checked_sub(HEADER_SIZE).ok_or(EINVAL)?,
            accounted: false,
        })?;
        message
            .bytes()
            .get_mut(..mad.len())
            .ok_or(EINVAL)?
            .copy_from_slice(mad);
        abi::set_switch_port(&mut message, exit_port);
        pending.add(1, Relaxed);
        message.post(ah, 0).inspect_err(|_| {
            pending.fetch_sub(1, Relaxed);
        })
    }
}

impl MadQp {
    /// Sends `mad` back along `path`. May sleep.
    pub(crate) fn reply(&self, path: ReturnPath<'_>, mad: &[u8]) {
        self.with_replier(|replier| replier.reply(path, mad));
    }

    /// Answers the RMPP packet `to`, which came by `arrival`. May sleep.
    pub(crate) fn reply_rmpp(&self, arrival: &Arrival, to: &Mad, control: Control) {
        self.reply(ReturnPath::new(arrival), control.answer(to).as_bytes());
    }

    /// Takes a trap that the device has raised to the SM. May sleep.
    pub(crate) fn forward_trap(&self, arrival: &Arrival, mad: &Mad) {
        // Asked each time, because mthca and mlx4 raise no event when the SM changes.
        let status = self.port().status().map_err(|_| Reason::TrapNoSm);
        let route = status.and_then(|s| Ok((s, trap::route(&mad.header, s.lid, s.sm_lid)?)));
        let (status, qp) = match route {
            Ok(route) => route,
            Err(reason) => return self.count_drop(0, reason),
        };
        let sm = Address {
            lid: status.sm_lid as u16,
            sl: status.sm_sl,
            ..Address::default()
        };
        let is_sent = self.with_replier(|replier| {
            let ah = replier.ah(&sm, |endpoint| endpoint.ah(&sm))?;
            replier.send(ah, qp as u32, arrival.pkey_index(), 0, mad.as_bytes())
        });
        (self.state.lock().engine.counters).count(Event::TrapForwarded, is_sent.into());
    }

    fn with_replier(&self, send: impl FnOnce(&mut Replier) -> Result) -> bool {
        let result = Option::as_mut(&mut self.replier.lock()).map_or(Err(ENODEV), send);
        result
            .inspect_err(|_| self.count_drop(0, Reason::ReplyFailed))
            .is_ok()
    }
}
