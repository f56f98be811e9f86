// SPDX-License-Identifier: GPL-2.0

//! MADs that expect no response and need no completion: most responses, and the layer's own replies.
//!
//! They go from the caller's memory straight to a slot of the send queue. Whatever is out of the
//! ordinary gets `EAGAIN`, and is then posted like any other MAD.

use crate::{abi::observe, agent::Agent};
use kernel::prelude::*;
use mad_proto::{
    smi::{self, Outbound},
    wire::{class, Mad},
};
use rdma::{address::Datagram, os::clock, verbs::NoRoute};
use zerocopy::FromZeros;

impl Agent {
    /// Sends one. May sleep.
    #[inline]
    pub(crate) fn send_datagram(&self, to: &Datagram, mad: &Mad) -> Result {
        // An observer is to see every post and its completion.
        if self.qp.port().is_opa() || observe::is_on() {
            return Err(EAGAIN);
        }
        self.check_post(&mad.header, to.pkey_index)?;
        if mad.header.class == class::SM_DIRECTED {
            return self.send_directed(to, mad);
        }
        self.route(to, mad)
    }

    #[inline(never)]
    fn send_directed(&self, to: &Datagram, mad: &Mad) -> Result {
        let (port, mut copy) = (self.qp.port(), Mad::new_zeroed());
        copy.copy_from(mad);
        match smi::outbound(&mut copy, &port.node(), port.number()) {
            Ok(Outbound::Wire) => self.route(to, &copy),
            _ => Err(EAGAIN),
        }
    }

    fn route(&self, to: &Datagram, mad: &Mad) -> Result {
        match self.transmit(to, mad) {
            Err(NoRoute::Missing) => {
                self.qp.add_route(&to.address())?;
                self.transmit(to, mad).unwrap_or(Err(EAGAIN))
            }
            result => result.unwrap_or(Err(EAGAIN)),
        }
    }

    #[inline(never)]
    fn transmit(&self, to: &Datagram, mad: &Mad) -> Result<Result, NoRoute> {
        let (handle, mut result) = (self.handle(), Ok(Err(EAGAIN)));
        let mut state = self.qp.state.lock();
        state.engine.send_datagram(handle, |wire| {
            result = wire.send_datagram(to, handle, mad);
            result.ok()
        });
        if matches!(result, Ok(Ok(()))) {
            state.engine.time_response(&mad.header);
        }
        self.qp.follow_up(&mut state, clock::now());
        result
    }
}
