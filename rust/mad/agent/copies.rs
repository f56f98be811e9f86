// SPDX-License-Identifier: GPL-2.0

//! The memory of the messages that wait for listeners.

use crate::buffer::{Packet, SharedPacket};
use kernel::{prelude::*, sync::Arc};
use mad_proto::stats::Reason;
use rdma::os::memory::Pool;

/// What waits for all listeners of the host.
static WAITING: Pool = Pool::part_of_memory(32);

/// A message that listeners wait for. It counts once, however many they are.
pub(crate) struct Message(SharedPacket);

impl Message {
    /// With its own allocation.
    fn memory(packet: &Packet) -> usize {
        packet.memory().saturating_add(size_of::<[usize; 2]>())
    }

    /// May sleep.
    pub(crate) fn new(packet: &SharedPacket) -> Result<Arc<Self>, Reason> {
        if !WAITING.take(Self::memory(packet), 0) {
            return Err(Reason::ListenerFull);
        }
        Arc::new(Self(packet.clone()), GFP_KERNEL).map_err(|_| Reason::NoMemory)
    }

    pub(super) fn packet(&self) -> &SharedPacket {
        &self.0
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        WAITING.give_back(Self::memory(&self.0));
    }
}

/// One listener's hold on a message.
pub(super) struct Ticket(Arc<Message>);

impl Ticket {
    /// What its place in the listener's queue occupies, at most.
    pub(super) const SIZE: usize = 64;

    /// A listener that is behind leaves as much of the pool free as is `waiting` for it.
    pub(super) fn new(message: &Arc<Message>, waiting: usize) -> Option<Self> {
        (WAITING.take(Self::SIZE, waiting)).then(|| Self(message.clone()))
    }

    pub(super) fn packet(&self) -> &SharedPacket {
        self.0.packet()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        WAITING.give_back(Self::SIZE);
    }
}
