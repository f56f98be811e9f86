// SPDX-License-Identifier: GPL-2.0

//! The packets that the layer sends for itself: replies, RMPP control packets and local traps.

use crate::{
    abi::{OwnAgent, Recipient},
    qp::MadQp,
};
use kernel::prelude::*;
use mad_proto::{rmpp::Control, stats::Reason, trap, wire::Mad};
use rdma::{
    address::{Address, Arrival, Datagram},
    verbs::PdAh,
};
use zerocopy::IntoBytes;

/// The most such packets that may wait for the send queue. A peer decides how many are needed.
const MAX_PENDING: u32 = 8192;

/// The C layer's name for a step that has failed, and its error.
type Failed = (&'static str, Error);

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

impl MadQp {
    /// Sends `mad` back along `path`. May sleep.
    pub(crate) fn reply(&self, path: ReturnPath<'_>, mad: &[u8]) {
        let (arrival, port) = (path.arrival, self.port());
        self.send_own(|own| {
            // A switch names the port to leave by, which a datagram cannot.
            if let (Ok(mad), None, 1..) = (Mad::ref_from_bytes(mad), arrival.grh(), port.number()) {
                let back = arrival.reply_address(port).ok();
                let to = back.and_then(|back| Datagram::to(&back, arrival.qp(), path.pkey_index));
                match to.map(|to| own.agent().send_datagram(&to, mad)) {
                    Some(result) if result != Err(EAGAIN) => {
                        return result.map_err(|error| ("ib_post_send_mad", error));
                    }
                    _ => {}
                }
            }
            let to = Recipient {
                ah: self.own_ah(own, || self.pair.reply_ah(arrival))?,
                qp: arrival.qp(),
                pkey_index: path.pkey_index,
                exit_port: path.exit_port,
            };
            own.post(to, mad)
        });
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
            Err(reason) => return self.count_drop_of(0, reason, arrival, mad.as_bytes()),
        };
        let sm = Address {
            lid: status.sm_lid as u16,
            sl: status.sm_sl,
            ..Address::default()
        };
        let is_sent = self.send_own(|own| {
            let to = Recipient {
                ah: self.own_ah(own, || self.pair.ah(&sm))?,
                qp: qp as u32,
                pkey_index: arrival.pkey_index(),
                exit_port: 0,
            };
            own.post(to, mad.as_bytes())
        });
        if is_sent {
            self.count_trap(mad, status.sm_lid);
        }
    }

    /// Makes the address handle for one more packet, unless too many are waiting.
    fn own_ah(&self, own: &OwnAgent, make: impl FnOnce() -> Result<PdAh>) -> Result<PdAh, Failed> {
        let slot = own.agent().handle().index();
        let pending = (self.state.lock().engine.agent_at(slot)).map(|agent| agent.outstanding);
        if pending >= Some(MAX_PENDING) {
            return Err(("ib_post_send_mad", ENOBUFS));
        }
        make().map_err(|error| ("ib_create_ah_from_wc", error))
    }

    /// Runs `send` unless the port is closing, and tells whether a packet has gone.
    fn send_own(&self, send: impl FnOnce(&OwnAgent) -> Result<(), Failed>) -> bool {
        let result = Option::as_ref(&self.replier.lock()).map(send);
        if let Some(Err((step, error))) = result {
            self.complain(fmt!("{} error {:?}, so a reply is lost", step, error));
        }
        let is_sent = result == Some(Ok(()));
        if !is_sent {
            self.count_drop(0, Reason::ReplyFailed);
        }
        is_sent
    }
}
