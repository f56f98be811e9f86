// SPDX-License-Identifier: GPL-2.0

//! The driver's part in the receive path. What it may ask its firmware about, which can take a
//! minute, goes through a lane.

use super::{addresses::Outlet, lane::Server};
use crate::{
    buffer::Packet,
    service::{firmware, overhear, reply::Exit},
};
use kernel::prelude::*;
use mad_proto::{
    receive::{AfterDriver, Entrance, Processing, Routing},
    stats::Reason,
    wire::Mad,
};
use rdma::address::Arrival;

pub(super) enum Task {
    /// A packet to offer to the driver.
    Offer(Packet),
    /// A trap of the device's own. Only the firmware knows where the SM is.
    Trap(Packet),
    /// A copy of the SA's answer to a program's subscription. Likewise for the port's LID.
    Subscription(Packet),
}

#[derive(Clone)]
pub(super) struct Driver {
    pub(super) entrance: Entrance,
    pub(super) outlet: Outlet,
}

impl Driver {
    /// Acts on what the driver has `done` with a packet, and tells how that goes on, if it does.
    pub(super) fn follow(
        &self,
        arrival: &Arrival,
        done: &Processing,
        reply: &[u8],
    ) -> Result<Option<Routing>, Reason> {
        let (start, _) = Mad::ref_from_prefix(reply).map_err(|_| Reason::ReplyFailed)?;
        match self.entrance.after_driver(&arrival.source(), done, start) {
            AfterDriver::Done => Ok(None),
            AfterDriver::Reply { len, pkey_index } => {
                let exit = Exit {
                    pkey_index,
                    ..Exit::of(arrival)
                };
                self.outlet.reply(arrival, exit, reply, len).map(|()| None)
            }
            AfterDriver::Route(routing) => Ok(Some(routing)),
        }
    }

    fn offer(&self, packet: Packet) {
        let qp = &self.outlet.qp;
        let answer = firmware::ask(qp, qp.port().number(), &packet).map_err(|_| Reason::NoMemory);
        match answer.and_then(|(done, reply)| self.follow(packet.arrival(), &done, reply.bytes())) {
            Ok(None) => {}
            Ok(Some(routing)) => qp.hand_over(packet, routing),
            Err(reason) => qp.count_drop_of(0, reason, packet.subject()),
        }
    }
}

impl Server for Driver {
    type Task = Task;

    fn serve(&self, task: Task) {
        match task {
            // A port that is closing does not wait for the firmware to get through them all.
            _ if !self.outlet.replier.is_open() => {}
            Task::Offer(packet) => self.offer(packet),
            Task::Trap(packet) => self.outlet.replier.forward_trap(&packet),
            Task::Subscription(packet) => overhear::answer(&self.outlet.qp, &packet),
        }
    }
}
