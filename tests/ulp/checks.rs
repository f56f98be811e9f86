// SPDX-License-Identifier: GPL-2.0

//! The checks. Each makes requests from port `a` to port `b`.

use kernel::{
    new_condvar, new_mutex,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, CondVar, Mutex,
    },
    time::Delta,
};
use mad_proto::{
    registration::{Claim, Filter, Role},
    sa::PathRecord,
    smp::{NodeDescription, NodeInfo},
    wire::{method, status, Header, Qp, BASE_VERSION, HEADER_SIZE, MAD_SIZE},
};
use rdma::{
    address::Arrival,
    agent::{Agent, Completed, Endpoint, Handler, Posted, Received, Registration, Shape},
    device::{GidKind, Port},
    ulp::{Request, Requester, Responder, Route, Server, Service, SmpRequester, Target},
};
use zerocopy::FromZeros;

type Check = fn(&Port, &Port) -> Result;

pub(crate) const ALL: [(&str, Check); 6] = [
    ("smps", smps),
    ("cancel_and_modify", cancel_and_modify),
    ("grh_and_partition", grh_and_partition),
    ("rmpp", rmpp),
    ("listener", listener),
    ("back_off", back_off),
];

const NAME: &CStr = c"ib_mad_ulp";
/// A time that no check outlasts.
const PATIENCE: Delta = Delta::from_secs(600);
const NOWHERE: u16 = 0x999;
const OUI: [u8; 4] = [0, 0x00, 0x14, 0x05];
/// The attributes of [`Peer`].
const ECHO: u16 = 0x10;
const HOW_IT_CAME: u16 = 0x11;
const BUSY_AT_FIRST: u16 = 0x12;

macro_rules! ensure {
    ($condition:expr) => {
        if !$condition {
            pr_info!("failed: {}\n", stringify!($condition));
            return Err(EPROTO);
        }
    };
}

fn lid(port: &Port) -> Result<u16> {
    Ok(port.status()?.lid.try_into()?)
}

fn claim() -> Claim {
    Claim {
        class: 0x41,
        version: 1,
        oui: u32::from_be_bytes(OUI),
        methods: 1 << method::GET,
        ..Claim::default()
    }
}

fn get(attribute: u16, data: &[u8]) -> Request<'_> {
    let header = Header {
        base_version: BASE_VERSION,
        class: claim().class,
        class_version: claim().version,
        method: method::GET,
        attribute: attribute.into(),
        ..Header::default()
    };
    Request {
        header,
        class_header: &OUI,
        data,
    }
}

/// Counts the requests that it has served.
struct Peer(Atomic<u32>);

impl Service for Peer {
    fn serve(&self, request: &Request<'_>, responder: Responder<'_>) -> Result {
        let (arrival, earlier) = (responder.arrival(), self.0.fetch_add(1, Relaxed));
        match request.header.attribute.get() {
            HOW_IT_CAME => responder.send(&[
                arrival.grh().is_some().into(),
                arrival.pkey_index() as u8,
                arrival.sl(),
            ]),
            BUSY_AT_FIRST if earlier == 0 => responder.refuse(status::BUSY),
            _ => responder.send(request.data),
        }
    }
}

fn connect(a: &Port, b: &Port) -> Result<(Requester, Server<Peer>, Target)> {
    let server = Server::new(b, NAME, claim(), Peer(Atomic::new(0)))?;
    Ok((Requester::new(a, NAME)?, server, Target::lid(lid(b)?)))
}

/// What an agent has heard: the attribute of each receive, and the result of each post.
#[pin_data]
struct Log {
    #[pin]
    entries: Mutex<KVec<Result<u16>>>,
    #[pin]
    grown: CondVar,
}

struct Logging(Arc<Log>);

impl Logging {
    fn register(port: &Port, claim: Option<Claim>) -> Result<Agent<Self>> {
        let log = pin_init!(Log {
            entries <- new_mutex!(KVec::new()),
            grown <- new_condvar!(),
        });
        let registration = Registration {
            claim,
            ..Registration::new(Qp::Gsi, NAME.to_bytes())
        };
        Agent::register(port, &registration, Self(Arc::pin_init(log, GFP_KERNEL)?))
    }

    fn add(&self, entry: Result<u16>) {
        if self.0.entries.lock().push(entry, GFP_KERNEL).is_ok() {
            self.0.grown.notify_all();
        }
    }

    fn wait_for(&self, index: usize) -> Result<u16> {
        let mut entries = self.0.entries.lock();
        while entries.len() <= index {
            self.0.grown.wait(&mut entries);
        }
        entries[index]
    }
}

impl Handler for Logging {
    fn received(&self, _: Endpoint<'_>, mad: Received, _: &Arrival, _: Option<u64>) {
        self.add(Ok(mad.mad().header.attribute.get()));
    }

    fn completed(&self, _: Endpoint<'_>, end: Completed<'_>) {
        self.add(end.result.map(|()| 0));
    }
}

fn smps(a: &Port, b: &Port) -> Result {
    let smps = SmpRequester::new(a, NAME, 0)?;
    for (route, port) in [
        (Route::Directed(&[]), a),
        (Route::Directed(&[1]), b),
        (Route::Lid(lid(b)?), b),
    ] {
        let node: NodeInfo = smps.get(route, 0, PATIENCE)?;
        ensure!(port.gid()?.ends_with(&node.port_guid.to_bytes()));
    }
    let name = NodeDescription::new_zeroed();
    ensure!(smps.set(Route::Directed(&[1]), 0, &name, PATIENCE).err() == Some(EOPNOTSUPP));
    ensure!(
        smps.get::<NodeInfo>(Route::Directed(&[1; 64]), 0, PATIENCE)
            .err()
            == Some(EINVAL)
    );
    let lost = smps.get::<NodeInfo>(Route::Lid(NOWHERE), 0, Delta::from_millis(40));
    ensure!(lost.err() == Some(ETIMEDOUT));
    Ok(())
}

fn post_to_nowhere(agent: Endpoint<'_>, tid: u64) -> Result<Posted> {
    let mut message = agent.create_atomic(&Shape {
        qp: 1,
        pkey_index: 0,
        base_version: BASE_VERSION,
        rmpp: false,
        header_len: HEADER_SIZE,
        data_len: MAD_SIZE - HEADER_SIZE,
        accounted: false,
    })?;
    *message.header() = get(ECHO, &[]).header;
    message.header().tid.set(tid);
    message.header().set_agent_id(agent.id());
    message.set_timeout(u32::try_from(PATIENCE.as_millis())?, 0);
    message.post_tracked(agent.ah(&Target::lid(NOWHERE).address)?, tid)
}

fn cancel_and_modify(a: &Port, _: &Port) -> Result {
    let agent = Logging::register(a, None)?;
    ensure!(!agent.endpoint().has_rmpp());
    let cancelled = post_to_nowhere(agent.endpoint(), 1)?;
    let hurried = post_to_nowhere(agent.endpoint(), 2)?;
    let left = post_to_nowhere(agent.endpoint(), 3)?;
    cancelled.cancel()?;
    ensure!(agent.handler().wait_for(0) == Err(ECANCELED));
    hurried.set_timeout(20)?;
    ensure!(agent.handler().wait_for(1) == Err(ETIMEDOUT));
    ensure!(cancelled.cancel() == Err(EINVAL) && hurried.set_timeout(20) == Err(EINVAL));
    drop(agent);
    ensure!(left.cancel() == Err(EINVAL));
    Ok(())
}

fn grh_and_partition(a: &Port, b: &Port) -> Result {
    let (requester, _server, by_lid) = connect(a, b)?;
    let source = a.gids().last().ok_or(ENOENT)?;
    ensure!(source.index == 1 && source.kind == GidKind::InfiniBand);
    let path = PathRecord {
        destination_gid: b.gid()?,
        source_gid: source.gid,
        destination_lid: lid(b)?.into(),
        source_lid: lid(a)?.into(),
        routing: [0, 0, 0, 2, 0],
        pkey: 0x8001.into(),
        service: 3.into(),
        ..PathRecord::new_zeroed()
    };
    let routed = Target::path(a, &path)?;
    ensure!(routed
        .address
        .global
        .is_some_and(|grh| grh.source_index == 1 && grh.hop_limit == 2));
    let mut by_gid = Target::gid(b.gid()?, 0);
    by_gid.address.lid = lid(b)?;
    let partition = u8::try_from(b.pkey_index(0x8001)?)?;
    ensure!(partition != 0);
    for (target, how) in [
        (by_lid, [0, 0, 0]),
        (by_gid, [1, 0, 0]),
        (routed, [1, partition, 3]),
    ] {
        let response = requester.call(&target, &get(HOW_IT_CAME, &[]), PATIENCE)?;
        ensure!(response.check()?.data().starts_with(&how));
    }
    Ok(())
}

fn rmpp(a: &Port, b: &Port) -> Result {
    let (requester, _server, target) = connect(a, b)?;
    let mut data = KVVec::new();
    for at in 0..20_000 {
        data.push((at % 251) as u8, GFP_KERNEL)?;
    }
    let response = requester.call(&target, &get(ECHO, &data), PATIENCE)?;
    ensure!(response.data() == &data[..] && response.class_header() == OUI);
    Ok(())
}

fn listener(a: &Port, b: &Port) -> Result {
    let (requester, _server, target) = connect(a, b)?;
    let filtered = Claim {
        attributes: Filter::new(&[HOW_IT_CAME]).ok_or(E2BIG)?,
        role: Role::Listener,
        ..claim()
    };
    let listener = Logging::register(b, Some(filtered))?;
    for attribute in [ECHO, HOW_IT_CAME] {
        requester
            .call(&target, &get(attribute, &[]), PATIENCE)?
            .check()?;
    }
    ensure!(listener.handler().wait_for(0) == Ok(HOW_IT_CAME));
    Ok(())
}

fn back_off(a: &Port, b: &Port) -> Result {
    let (requester, server, target) = connect(a, b)?;
    requester
        .call(&target, &get(BUSY_AT_FIRST, &[]), Delta::from_secs(20))?
        .check()?;
    ensure!(server.service().0.load(Relaxed) >= 2);
    Ok(())
}
