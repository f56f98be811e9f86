// SPDX-License-Identifier: GPL-2.0

//! Offering a MAD to a driver that may ask its firmware.

use crate::{buffer::Packet, qp::MadQp};
use kernel::prelude::*;
use mad_proto::receive::{Processed, Processing};
use rdma::os::clock;

/// Offers `packet` to the driver, as arriving by port `number`. Gives what the driver did, and the
/// buffer that it has written any reply to. May sleep for as long as the firmware takes.
pub(crate) fn ask(qp: &MadQp, number: u32, packet: &Packet) -> Result<(Processing, Packet)> {
    let (arrival, start) = (packet.arrival(), clock::micros());
    let mut reply = Packet::new(qp.port(), arrival, &[])?;
    let done = (qp.pair).process_mad(number, arrival, packet.bytes(), reply.bytes_mut());
    if done.result == Processed::Replied {
        qp.time_firmware(
            packet.mad().header.class,
            clock::micros().wrapping_sub(start),
        );
    }
    Ok((done, reply))
}
