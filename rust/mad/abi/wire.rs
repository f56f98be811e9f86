// SPDX-License-Identifier: GPL-2.0

//! Where the engine's packets meet the send queue.

use super::{observe, Posted};
use crate::log;
use kernel::{prelude::*, sync::Arc};
use mad_proto::{
    engine::{self, Transmission},
    stats::Reason,
    store::Handle,
    wire::{Mad, MAD_SIZE},
};
use rdma::{
    address::Datagram,
    os::clock,
    verbs::{NoRoute, QueuePair, SendQueue},
};

/// The engine's way to the device.
pub(crate) struct Wire {
    /// `None` while the driver has no QP. The engine is then paused.
    pub(crate) queue: Option<SendQueue>,
    pair: Arc<QueuePair>,
    /// The driver refused the last post.
    is_refusing: bool,
}

impl Wire {
    pub(crate) fn new(pair: Arc<QueuePair>) -> Self {
        Self {
            queue: None,
            pair,
            is_refusing: false,
        }
    }

    /// Sends a MAD of `agent` that has no buffer.
    pub(crate) fn send_datagram(
        &mut self,
        to: &Datagram,
        agent: Handle,
        mad: &Mad,
    ) -> Result<Result, NoRoute> {
        let queue = self.queue.as_mut().ok_or(NoRoute::Taken)?;
        let result = queue.post_datagram(to, agent.into(), |slot| {
            Mad::mut_from_prefix(slot).ok()?.0.copy_from(mad);
            Some(MAD_SIZE)
        })?;
        Ok(self.note(result))
    }

    /// Logs the first of a run of refusals.
    fn note(&mut self, result: Result) -> Result {
        if let (Err(error), false) = (result, self.is_refusing) {
            log::error(&self.pair, fmt!("ib_post_send failed: {:?}", error));
        }
        self.is_refusing = result.is_err();
        result
    }
}

impl engine::Wire<Posted> for Wire {
    type Error = Error;

    fn transmit(&mut self, buffer: &Posted, packet: Transmission) -> Result {
        let queue = self.queue.as_mut().ok_or(EIO)?;
        let target = buffer.target(packet.redirected);
        let fill = |slot: &mut [u8]| {
            let len = match packet.segment {
                Some(segment) => buffer.write_segment(segment, slot)?,
                None => buffer.write(slot)?,
            };
            if observe::is_on() {
                // SAFETY: The buffer is posted, so its address handle is alive.
                unsafe { observe::sent(buffer.agent(), target, slot.get(..len)?) };
            }
            Some(len)
        };
        // SAFETY: The engine neither completes nor redirects a buffer until the queue has given its
        // packets back, and until then the client or the route keeps the address handle alive.
        let result = unsafe { queue.post(target, packet.handle.into(), fill) };
        self.note(result)
    }

    fn first_mad<'a>(&self, buffer: &'a Posted) -> &'a Mad {
        buffer.mad()
    }

    fn micros(&self) -> u32 {
        clock::micros()
    }

    fn wall_time(&self) -> u64 {
        clock::wall_time()
    }

    fn dropped(&self, id: u32, reason: Reason) {
        if observe::is_on() {
            observe::dropped(&self.pair, id, reason);
        }
    }

    fn lmc(&self) -> u8 {
        self.pair.port().lmc()
    }
}
