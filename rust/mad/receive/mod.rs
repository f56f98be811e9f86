// SPDX-License-Identifier: GPL-2.0

//! Carries out what [`mad_proto::receive`] decides about each packet. This file runs in the QP's
//! loop, and passes whatever may wait long to a lane.

mod addresses;
mod driver;
mod lane;
mod stray;

use crate::{
    agent::events,
    buffer::{Packet, SharedPacket},
    observe::{self, trace},
    qp::{Agent, MadQp, Receiver},
    service::{
        listeners::Listeners,
        overhear,
        reply::{Exit, Replier},
    },
};
use addresses::Outlet;
use driver::{Driver, Task};
use kernel::{prelude::*, sync::Arc};
use lane::Lane;
use mad_proto::{
    engine::Verdict,
    receive::{Entrance, Routing, Screened},
    rmpp::Control,
    stats::Reason,
    wire::{Mad, MAD_SIZE},
};
use rdma::{address::Arrival, os::lease::Lease, verbs::Reception};

/// The receive path of one QP.
pub(crate) struct Dispatcher {
    firmware: Lane<Driver>,
    driver: Driver,
    listeners: Listeners,
    /// Where the driver may write a reply to what the loop offers it.
    reply: KVec<u8>,
    /// See [`MadQp::route`].
    spare: Option<events::Place<MadQp>>,
    qp: Arc<MadQp>,
}

impl Dispatcher {
    pub(crate) fn new(qp: &Arc<MadQp>, replier: &Arc<Replier>) -> Result<Self> {
        let port = qp.port();
        let driver = Driver {
            entrance: Entrance {
                qp: qp.kind(),
                node: port.node(),
                raises_local_traps: port.raises_local_traps(),
                is_ethernet: port.is_ethernet(),
            },
            outlet: Outlet::new(qp, replier)?,
        };
        Ok(Self {
            firmware: Lane::new(driver.clone(), qp.pair.depths().receive)?,
            driver,
            listeners: Listeners::default(),
            reply: KVec::zeroed(port.mad_size(), GFP_KERNEL)?,
            spare: None,
            qp: qp.clone(),
        })
    }

    /// Takes the packet of `len` bytes in a receive `buffer` as far as the driver, and on if that
    /// declines it at once.
    fn admit(&mut self, arrival: &Arrival, buffer: &mut [u8], len: usize) -> Result<(), Reason> {
        let (qp, entrance, source) = (&self.qp, &self.driver.entrance, arrival.source());
        let (mad, _) = Mad::mut_from_prefix(buffer).map_err(|_| Reason::Short)?;
        qp.peers.count(source.peer(), mad.header.class);
        let number = match entrance.node.is_switch {
            true => arrival.switch_port(),
            false => qp.port().number(),
        };
        let (screened, header) = (entrance.screen(mad, len, &source, number), mad.header);
        if screened == Err(Reason::BadVersion) {
            qp.complain(fmt!(
                "MAD received with unsupported base version {} from LID {}",
                header.base_version,
                source.lid
            ));
        }
        let bytes = buffer.get(..len).unwrap_or(buffer);
        let copy = || Packet::new(qp.port(), arrival, bytes).map_err(|_| Reason::NoMemory);
        match screened? {
            Screened::LocalTrap => self.firmware.push(Task::Trap(copy()?)),
            Screened::PassOn { exit_port, len } => {
                let exit = Exit {
                    port: exit_port.into(),
                    ..Exit::of(arrival)
                };
                self.driver.outlet.reply(arrival, exit, buffer, len)
            }
            Screened::ForFirmware => self.firmware.push(Task::Offer(copy()?)),
            Screened::ForDriver => {
                if overhear::is_answer(qp, &header) {
                    // If this is lost, the subscription shows when the SA's table is next read.
                    let _ = copy().and_then(|copy| self.firmware.push(Task::Subscription(copy)));
                }
                self.reply.fill(0);
                let done =
                    (qp.pair).process_mad(qp.port().number(), arrival, buffer, &mut self.reply);
                if let Some(routing) = self.driver.follow(arrival, &done, &self.reply)? {
                    let packet = copy()?;
                    self.route(packet, routing);
                }
                Ok(())
            }
        }
    }

    /// Gives a packet that answers none of its requests to `agent`.
    fn give(&self, agent: &Lease<Agent>, packet: SharedPacket) {
        if let Err((reason, packet)) = events::receive(agent, packet) {
            self.qp.count_drop_of(agent.id(), reason, packet.subject());
        }
    }

    /// Answers a request that no agent owns, where the protocol wants an answer.
    fn answer_unowned(&self, packet: SharedPacket, routing: &Routing, is_heard: bool) {
        let subject = packet.subject();
        if !is_heard {
            self.qp.count_drop_of(0, Reason::NoAgent, subject);
        }
        let answer = || {
            let mut packet = packet.into_first().map_err(|_| Reason::ReplyFailed)?;
            let len = packet.first().len();
            let Some((len, pkey_index)) = routing.answer_unowned(packet.mad_mut(), len, is_heard)
            else {
                return Ok(());
            };
            let exit = Exit {
                pkey_index,
                ..Exit::of(packet.arrival())
            };
            (self.driver.outlet).reply(packet.arrival(), exit, packet.bytes(), len)
        };
        answer().unwrap_or_else(|reason| self.qp.count_drop_of(0, reason, subject));
    }
}

impl Receiver for Dispatcher {
    fn receive(
        &mut self,
        Reception {
            arrival,
            buffer,
            len,
        }: Reception<'_>,
    ) {
        if observe::is_on() {
            trace::received(&self.qp.pair, arrival, buffer.get(..len).unwrap_or(buffer));
        }
        if let Err(reason) = self.admit(arrival, buffer, len) {
            self.qp.count_drop_in(reason, arrival, buffer);
        }
    }

    fn route(&mut self, packet: Packet, routing: Routing) {
        let Some((packet, verdict)) = self.qp.route(packet, &routing, &mut self.spare) else {
            return;
        };
        match verdict {
            Verdict::Consumed => {}
            Verdict::Stray => stray::pass_on(&self.qp, packet),
            Verdict::Response { agent, .. } => self.give(&agent, packet.into()),
            Verdict::Reply(control) => self.answer(&packet, control),
            Verdict::Request(owner) => {
                let (is_whole, packet) = (routing.is_whole(packet.mad()), packet.into());
                let is_heard = self.listeners.tell(&self.qp, &packet, is_whole);
                match owner {
                    Some(owner) => self.give(&owner, packet),
                    None => self.answer_unowned(packet, &routing, is_heard),
                }
            }
            Verdict::Segment(segment) => {
                let reply = |to: &Packet, control| self.answer(to, control);
                if let Some(message) = self.qp.reassemble(packet, routing.source(), segment, reply)
                {
                    // A whole message is no segment, so this goes one call deep.
                    let routing = routing.reassembled(message.arrival().source());
                    self.route(message, routing);
                }
            }
            Verdict::Redirect(request) => {
                let subject = packet.subject();
                if let Err(reason) = self.driver.outlet.redirect(packet, request, routing) {
                    self.qp.count_drop_of(0, reason, subject);
                }
            }
        }
    }

    fn answer(&self, packet: &Packet, control: Control) {
        let (arrival, mad) = (packet.arrival(), control.answer(packet.mad()));
        let sent = (self.driver.outlet).reply(arrival, Exit::of(arrival), mad.as_bytes(), MAD_SIZE);
        sent.unwrap_or_else(|reason| self.qp.count_drop_of(0, reason, packet.subject()));
    }
}
