// SPDX-License-Identifier: GPL-2.0

//! Sending to an address that a packet names. With a GRH, resolving that can take a second, so it is
//! done in a lane.

use super::lane::{Lane, Server};
use crate::{
    buffer::Packet,
    qp::MadQp,
    service::{
        redirect,
        reply::{Exit, Replier},
    },
};
use kernel::{prelude::*, sync::Arc};
use mad_proto::{receive::Routing, stats::Reason, store::Handle};
use rdma::address::Arrival;

enum Task {
    /// A reply, with the arrival of its request, and its length.
    Reply(Packet, usize, Exit),
    /// A response that redirects the request with this handle.
    Redirect(Packet, Handle, Routing),
}

struct Resolver {
    qp: Arc<MadQp>,
    replier: Arc<Replier>,
}

impl Server for Resolver {
    type Task = Task;

    fn serve(&self, task: Task) {
        match task {
            Task::Reply(reply, len, exit) => {
                let mad = mad_proto::sure!(reply.bytes().get(..len));
                self.replier.reply(reply.arrival(), exit, mad);
            }
            Task::Redirect(response, request, routing) => {
                if redirect::follow(&self.qp, request, &response).is_err() {
                    self.qp.hand_over(response, routing.not_redirected());
                }
            }
        }
    }
}

/// Sends without waiting for anything slow.
#[derive(Clone)]
pub(super) struct Outlet {
    pub(super) qp: Arc<MadQp>,
    pub(super) replier: Arc<Replier>,
    lane: Lane<Resolver>,
}

impl Outlet {
    pub(super) fn new(qp: &Arc<MadQp>, replier: &Arc<Replier>) -> Result<Self> {
        let resolver = Resolver {
            qp: qp.clone(),
            replier: replier.clone(),
        };
        Ok(Self {
            qp: qp.clone(),
            replier: replier.clone(),
            lane: Lane::new(resolver, qp.pair.depths().receive)?,
        })
    }

    /// Sends the first `len` of `bytes` to where a packet came from.
    pub(super) fn reply(
        &self,
        to: &Arrival,
        exit: Exit,
        bytes: &[u8],
        len: usize,
    ) -> Result<(), Reason> {
        let mad = bytes.get(..len).ok_or(Reason::ReplyFailed)?;
        if to.grh().is_none() {
            self.replier.reply(to, exit, mad);
            return Ok(());
        }
        let reply = Packet::new(self.qp.port(), to, mad).map_err(|_| Reason::ReplyFailed)?;
        self.lane.push(Task::Reply(reply, len, exit))
    }

    /// Follows a redirect. If its address cannot be used, the response comes back to the loop.
    pub(super) fn redirect(
        &self,
        response: Packet,
        request: Handle,
        routing: Routing,
    ) -> Result<(), Reason> {
        self.lane.push(Task::Redirect(response, request, routing))
    }
}
