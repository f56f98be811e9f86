// SPDX-License-Identifier: GPL-2.0

//! Where the engine's packets meet the send queue.

use super::{observe, Posted};
use kernel::prelude::*;
use mad_proto::{
    engine::{self, Transmission},
    stats::Reason,
    store::Handle,
    wire::{Mad, MAD_SIZE},
};
use rdma::{
    address::Datagram,
    verbs::{NoRoute, SendQueue, BATCH},
};

/// The engine's way to the device.
pub(crate) struct Wire {
    pub(crate) queue: SendQueue,
    /// The QP has failed, and could not be reset.
    pub(crate) is_dead: bool,
}

impl Wire {
    pub(crate) fn new(queue: SendQueue) -> Self {
        Self {
            queue,
            is_dead: false,
        }
    }

    /// Sends a MAD of `agent` that has no buffer.
    #[inline(always)]
    pub(crate) fn send_datagram(
        &mut self,
        to: &Datagram,
        agent: Handle,
        mad: &Mad,
    ) -> Result<Result, NoRoute> {
        if self.is_dead {
            return Ok(Err(EIO));
        }
        self.queue.post_datagram(to, agent.into(), |slot| {
            Mad::mut_from_prefix(slot).ok()?.0.copy_from(mad);
            Some(MAD_SIZE)
        })
    }

    #[inline(always)]
    fn stage_with(
        &mut self,
        buffer: &Posted,
        packet: &Transmission,
        write: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Result {
        if self.is_dead {
            return Err(EIO);
        }
        let (target, tag) = (buffer.target(packet.redirected), packet.handle.into());
        // SAFETY: The engine neither completes nor redirects a buffer while the device has a packet
        // of it, and until then the client or the route keeps the address handle alive.
        unsafe {
            self.queue.stage(target, tag, |slot| {
                let len = write(slot)?;
                if observe::is_on() {
                    observe::sent(buffer.agent(), target, slot.get(..len)?);
                }
                Some(len)
            })
        }
    }
}

static_assert!(engine::BURST as usize <= BATCH);

impl engine::Wire<Posted> for Wire {
    type Error = Error;

    #[inline(always)]
    fn transmit(&mut self, buffer: &Posted, packet: Transmission) -> Result {
        self.stage_with(buffer, &packet, |slot| buffer.write(slot))?;
        self.queue.flush().map_err(|refused| refused.error)
    }

    #[inline(always)]
    fn stage(&mut self, buffer: &Posted, packet: Transmission) -> Result {
        let segment = packet.segment.ok_or(EINVAL)?;
        self.stage_with(buffer, &packet, |slot| buffer.write_segment(segment, slot))
    }

    fn flush(&mut self) -> Result<(), (Error, u32)> {
        (self.queue.flush()).map_err(|refused| (refused.error, refused.count))
    }

    fn dropped(&self, id: u32, reason: Reason) {
        if observe::is_on() {
            observe::dropped(self.queue.qp(), id, reason);
        }
    }

    fn lmc(&self) -> u8 {
        self.queue.qp().port().lmc()
    }
}
