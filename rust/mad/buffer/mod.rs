// SPDX-License-Identifier: GPL-2.0

//! Send buffers and received messages, in the layouts that `rdma/ib_mad.h` shares with its users.

mod ended;
mod message;
mod packet;
mod posted;
mod segments;
mod send;

pub(crate) use ended::{Chain, Ended};
pub(crate) use packet::{Packet, SharedPacket};
pub(crate) use posted::{Posted, Recipient, Reroute};
pub(crate) use send::{BufferSpec, SendBuffer, Sender};

use kernel::prelude::*;

/// Creates the slab caches. Every send buffer's agent is to be an `A`.
pub(crate) fn create_caches<A: Sender>() -> Result {
    packet::create_caches()?;
    message::create_cache()?;
    send::create_cache::<A>()
}

/// Destroys those of the caches that exist.
///
/// # Safety
///
/// No packet or send buffer may exist or be made.
pub(crate) unsafe fn destroy_caches() {
    for cache in [
        &packet::PLAIN,
        &packet::LARGE,
        &message::BLOCKS,
        &send::BUFFERS,
    ] {
        // SAFETY: Those are the caches' only objects.
        unsafe { cache.destroy() };
    }
}
