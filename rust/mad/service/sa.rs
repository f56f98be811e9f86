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
    sa::{self, Attribute, InformInfo, InformInfoRecord, SaHeader},
    subscription::{Answer, MAX_LISTED},
    wire::{class, method, status, Header, Mad, Qp, BASE_VERSION, RMPP_HEADER_SIZE},
};
use rdma::os::lease::Lease;
use zerocopy::FromZeros;

/// Into how many attempts a deadline is divided.
const ATTEMPTS: u32 = 4;
const DATA_OFFSET: usize = RMPP_HEADER_SIZE + size_of::<SaHeader>();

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
        let response =
            request(method::SET, 0, info).and_then(|mad| self.call(mad, route, deadline));
        match response.map(|response| response.mad().header) {
            Ok(header) if header.status.get() == 0 && header.attribute.get() == InformInfo::ID => {
                Answer::Accepted
            }
            Ok(header) if is_refusal(header.status.get()) => Answer::Refused,
            _ => Answer::Missing,
        }
    }

    /// What the SA's records for this port ask for.
    pub(super) fn informs(&self, deadline: u32) -> Result<KVVec<InformInfo>> {
        let mut pattern = InformInfoRecord::new_zeroed();
        pattern.subscriber = self.qp.port().gid()?;
        let mad = request(method::GET_TABLE, InformInfoRecord::BY_SUBSCRIBER, &pattern)?;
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
            policy: Policy {
                redirect: true,
                back_off: true,
                deadline_ms,
            },
            ..AgentSpec::own(Handlers::Exchange(self.exchange.clone()), self.qp.port())
        };
        let agent = qp::register(&self.qp, &spec)?;
        let response = send(&agent, to, mad, deadline_ms).and_then(|()| self.exchange.wait());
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

fn send(agent: &Lease<Agent>, to: Recipient, mut mad: Mad, deadline_ms: u32) -> Result {
    mad.header.set_agent_id(agent.id());
    let mut buffer = Posted::own(agent, to, mad.as_bytes())?;
    buffer.set_timeout(deadline_ms.div_ceil(ATTEMPTS), const { ATTEMPTS - 1 });
    post(buffer)
}

/// A request about the records whose `components` are as in `record`.
fn request<A: Attribute>(method: u8, components: u64, record: &A) -> Result<Mad> {
    let mut mad = Mad::new_zeroed();
    mad.header = Header {
        base_version: BASE_VERSION,
        class: class::SA,
        class_version: sa::VERSION,
        method,
        attribute: A::ID.into(),
        ..Header::default()
    };
    let header = SaHeader {
        component_mask: components.into(),
        ..SaHeader::default()
    };
    let (headers, data) = mad
        .as_mut_bytes()
        .split_at_mut_checked(DATA_OFFSET)
        .ok_or(EINVAL)?;
    header.write_to_suffix(headers).map_err(|_| EINVAL)?;
    record.write_to_prefix(data).map_err(|_| EINVAL)?;
    Ok(mad)
}

/// Whether a status comes from an SA that has understood the request. The SM's port answers
/// "unsupported" while no SA runs there.
fn is_refusal(code: u16) -> bool {
    code & status::BUSY == 0 && ![0, 0x04, 0x08, status::UNSUPPORTED].contains(&code)
}
