// SPDX-License-Identifier: GPL-2.0

//! The requests that the layer itself makes of the SA, to keep a port's subscriptions.

use super::post::post;
use crate::{
    agent::{AgentSpec, Exchange, Handlers},
    buffer::{Recipient, SharedPacket},
    qp::{self, Agent, Posted, QpLease},
};
use kernel::{prelude::*, sync::Arc};
use mad_proto::{
    engine::Policy,
    inform::SaRoute,
    rmpp,
    sa::{self, InformInfo, InformInfoRecord, SaHeader, DATA_OFFSET},
    subscription::{Answer, MAX_LISTED},
    wire::{method, Mad, Qp, RMPP_HEADER_SIZE},
};
use rdma::os::lease::Lease;
use zerocopy::FromZeros;

/// Makes one request at a time, and waits for its response. Each has a deadline in milliseconds.
pub(super) struct SaClient {
    qp: QpLease,
    exchange: Arc<Exchange>,
}

impl SaClient {
    pub(super) fn new(qp: &QpLease) -> Result<Self> {
        Ok(Self {
            qp: qp.clone(),
            exchange: Exchange::new()?,
        })
    }

    /// Ends the request that is waiting, and all later ones.
    pub(super) fn cancel(&self) {
        self.exchange.cancel();
    }

    /// Makes or ends a subscription, by the port's default route unless another is given.
    pub(super) fn inform(
        &self,
        info: &InformInfo,
        route: Option<SaRoute>,
        deadline: u32,
    ) -> Answer {
        let response = self.call(sa::request(method::SET, 0, info), route, deadline);
        response.map_or(Answer::Missing, |response| {
            Answer::of(&response.mad().header)
        })
    }

    /// What the SA's records for this port ask for.
    pub(super) fn informs(&self, deadline: u32) -> Result<KVVec<InformInfo>> {
        let mut pattern = InformInfoRecord::new_zeroed();
        pattern.subscriber = self.qp.port().gid()?;
        let mad = sa::request(method::GET_TABLE, InformInfoRecord::BY_SUBSCRIBER, &pattern);
        let response = self.call(mad, None, deadline)?;
        if response.mad().header.status.get() != 0 {
            return Err(EREMOTEIO);
        }
        let header = response
            .bytes()
            .get(RMPP_HEADER_SIZE..DATA_OFFSET)
            .ok_or(EBADMSG)?;
        let header = SaHeader::read_from_bytes(header).map_err(|_| EBADMSG)?;
        let (data, mut infos) = (response.data(DATA_OFFSET)?, KVVec::new());
        let records = sa::records::<InformInfoRecord>(&header, &data).ok_or(EBADMSG)?;
        for record in records.filter(|record| record.subscriber == pattern.subscriber) {
            if infos.len() == MAX_LISTED {
                return Err(E2BIG);
            }
            infos.push(record.info, GFP_KERNEL)?;
        }
        Ok(infos)
    }

    /// An agent exists for each request, so that an idle port has none.
    fn call(&self, mad: Mad, route: Option<SaRoute>, deadline_ms: u32) -> Result<SharedPacket> {
        if deadline_ms == 0 {
            return Err(ETIMEDOUT);
        }
        let to = self.find_sa(route)?;
        let spec = AgentSpec {
            rmpp_version: rmpp::VERSION,
            policy: Policy::patient(deadline_ms),
            ..AgentSpec::own(Handlers::Exchange(self.exchange.clone()), self.qp.port())
        };
        let agent = qp::register(&self.qp, &spec)?;
        let response = send(&agent, to, mad).and_then(|()| self.exchange.wait());
        qp::unregister(agent);
        response
    }

    fn find_sa(&self, route: Option<SaRoute>) -> Result<Recipient> {
        let port = self.qp.port();
        let mut address = port.sa_address()?;
        address.sl = route.map_or(address.sl, |route| route.sl);
        let pkey = route.map_or(Ok(sa::DEFAULT_PKEY), |route| port.pkey(route.pkey_index))?;
        Ok(Recipient {
            pkey_index: port.pkey_index(pkey)?,
            ah: self.qp.pair.ah(&address)?,
            qp: Qp::Gsi as u32,
            exit_port: port.number(),
        })
    }
}

fn send(agent: &Lease<Agent>, to: Recipient, mut mad: Mad) -> Result {
    mad.header.set_agent_id(agent.id());
    let mut buffer = Posted::own(agent, to, mad.as_bytes())?;
    let (timeout_ms, retries) = agent.policy.attempts();
    buffer.set_timeout(timeout_ms, retries);
    post(buffer)
}
