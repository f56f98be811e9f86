// SPDX-License-Identifier: GPL-2.0

//! Where the engine's packets meet the send queue.

use super::Posted;
use crate::observe::{self, log, trace};
use kernel::{prelude::*, sync::Arc};
use mad_proto::{
    engine::{self, Transmission},
    stats::Reason,
    wire::Mad,
};
use rdma::{
    os::clock,
    verbs::{QueuePair, SendQueue},
};

/// The engine's way to the device.
pub(crate) struct Wire {
    /// `None` while the driver has no QP. The engine is then paused.
    pub(super) queue: Option<SendQueue>,
    pair: Arc<QueuePair>,
    /// The driver refused the last post.
    is_refusing: bool,
}

impl Wire {
    pub(super) fn new(pair: Arc<QueuePair>) -> Self {
        Self {
            queue: None,
            pair,
            is_refusing: false,
        }
    }
}

impl engine::Wire<Posted> for Wire {
    type Error = Error;

    fn transmit(&mut self, buffer: &Posted, packet: Transmission) -> Result {
        let queue = self.queue.as_mut().ok_or(EIO)?;
        let (pair, target) = (&self.pair, buffer.target(packet.redirected));
        let fill = |slot: &mut [u8]| {
            let len = buffer.write(packet.segment, slot)?;
            if observe::is_on() {
                // SAFETY: The buffer is posted, so its address handle is alive.
                unsafe { trace::sent(pair, buffer.agent().id(), target, slot.get(..len)?) };
            }
            Some(len)
        };
        // SAFETY: The engine neither completes nor redirects a buffer until the queue has given its
        // packets back, and until then the client or the route keeps the address handle alive.
        let result = unsafe { queue.post(target, packet.handle.into(), fill) };
        // Only the first of a run of refusals is logged.
        if let (Err(error), false) = (result, self.is_refusing) {
            log::error(pair, fmt!("ib_post_send failed: {:?}", error));
        }
        self.is_refusing = result.is_err();
        result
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
            trace::dropped(&self.pair, id, reason);
        }
    }

    fn lmc(&self) -> u8 {
        self.pair.port().lmc()
    }
}
