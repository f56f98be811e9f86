// SPDX-License-Identifier: GPL-2.0

//! Keeps a port subscribed at the SA to the notices that its agents want.

use crate::{abi::Packet, agent::Agent, listener, qp::MadQp};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    time::Delta,
};
use mad_proto::{
    inform::{Home, SaRoute},
    journal::Fact,
    notice::Interest,
    report::{History, Novelty},
    sa::{InformInfo, InformInfoRecord, DEFAULT_PKEY},
    stats::Event,
    subscription::{
        Answer, Check, InformRequest, PortSettings, Status, Step, Subscriptions, MAX_LISTED,
        MAX_PORT_TRAPS,
    },
    wire::{attribute, class, method, Header, Mad},
    Millis,
};
use rdma::{
    address::Arrival,
    event::{SaObserver, SaWatch},
    os::{
        clock,
        lease::{Lease, Owner},
        memory::Kmalloc,
        random,
        work::{Chore, Work},
    },
    ulp::{Query, Requester},
};
use zerocopy::{FromBytes, IntoBytes};

/// How often to look at the port, because mthca and mlx4 raise no event when the SM changes.
const POLL: Millis = 2000;
const DEADLINE: Delta = Delta::from_secs(4);
/// How long a closing port may spend on ending its subscriptions.
const PARTING: Millis = 1000;
/// The name of the agents that make the port's own requests.
const NAME: &CStr = c"ib_core";

struct Subscriber {
    agent: Lease<Agent>,
    /// The latest epoch whose gap it has been told of.
    told: Option<u64>,
}

struct State {
    subscribers: KVVec<Subscriber>,
    traps: KBox<Subscriptions>,
    /// Exists while there is anything to keep at the SA. Dropping it waits for the QP's thread.
    requester: Option<Arc<Requester>>,
    is_closed: bool,
}

impl State {
    /// Tells each subscriber whose traps the SA has accepted anew that it may have missed some.
    fn tell_gaps(&mut self) {
        for Subscriber { agent, told } in &mut self.subscribers {
            let epoch = self.traps.epoch(traps_of(agent));
            if epoch > *told {
                let pkey_index = agent.qp.port().pkey_index(DEFAULT_PKEY).unwrap_or(0);
                if agent.c.check_security(pkey_index).is_ok() {
                    listener::give_gap(agent);
                }
                *told = epoch;
            }
        }
    }
}

#[pin_data]
struct Manager {
    qp: Arc<MadQp>,
    #[pin]
    state: Mutex<State>,
}

impl Manager {
    fn requester(&self) -> Result<Arc<Requester>> {
        let mut state = self.state.lock();
        if state.requester.is_none() && !state.is_closed {
            let requester = Requester::new(self.qp.port(), NAME)?;
            state.requester = Some(Arc::new(requester, GFP_KERNEL)?);
        }
        state.requester.clone().ok_or(ECANCELED)
    }

    fn set(&self, info: InformInfo, route: Option<SaRoute>, deadline: Delta) -> Answer {
        let result = self.requester().and_then(|requester| {
            let mut sa = requester.sa(deadline)?;
            if let Some(route) = route {
                sa = sa.by(self.qp.port().pkey(route.pkey_index)?, route.sl);
            }
            sa.set(&Query::by(0, |record| *record = info))
        });
        match result {
            Ok(_) => Answer::Accepted,
            Err(error) if [EREMOTEIO, ENOENT].contains(&error) => Answer::Refused,
            // This includes "unsupported", which the SM's port answers while no SA runs there.
            Err(_) => Answer::Missing,
        }
    }

    fn send(&self, request: InformRequest) {
        let info = InformInfo::new(request.trap, request.subscribe);
        let answer = self.set(info, request.route, DEADLINE);
        let mut state = self.state.lock();
        let news = state.traps.answered(request, answer, clock::now());
        let (log, number) = (self.qp.port().log(), self.qp.port().number());
        let news = news.filter(|_| !state.is_closed);
        if let Some(status) = news {
            let reason = if status == Status::Refused {
                "refused"
            } else {
                "waiting"
            };
            let values = [request.trap.into(), 0];
            self.qp.note(&Fact {
                values,
                ..Fact::new("subscription", reason)
            });
        }
        match news {
            Some(Status::Refused) => dev_warn!(
                log,
                "port {}: the SA refuses to report trap {}\n",
                number,
                request.trap
            ),
            Some(_) => dev_info!(log, "port {}: subscriptions wait for an SA\n", number),
            None => {}
        }
    }

    /// What the SA's records for this port ask for.
    fn read_table(&self) -> Result<KVVec<InformInfo>> {
        let gid = self.qp.port().gid()?;
        let query = Query::by(
            InformInfoRecord::BY_SUBSCRIBER,
            |record: &mut InformInfoRecord| record.subscriber = gid,
        );
        let table = self.requester()?.sa(DEADLINE)?.table(&query)?;
        let mut infos = KVVec::new();
        for record in table.records()?.filter(|record| record.subscriber == gid) {
            if infos.len() == MAX_LISTED {
                return Err(E2BIG);
            }
            infos.push(record.info, GFP_KERNEL)?;
        }
        Ok(infos)
    }

    fn check(&self, check: Check) {
        let table = self.read_table().ok();
        let mut state = self.state.lock();
        let mut records = self.qp.records.lock();
        let has_lost = (state.traps).checked(check, table.as_deref(), &mut records, clock::now());
        drop(records);
        if has_lost {
            self.qp.note(&Fact::new("subscription", "lost"));
            let port = self.qp.port();
            dev_info!(
                port.log(),
                "port {}: the SA has lost subscriptions, which are made again\n",
                port.number()
            );
        }
    }

    fn attachment(&self) -> Result<PortSettings> {
        let (port, status) = (self.qp.port(), self.qp.port().status()?);
        Ok(PortSettings {
            is_active: status.is_active,
            lid: status.lid,
            subnet_prefix: status.subnet_prefix,
            sm_lid: status.sm_lid,
            route: SaRoute {
                pkey_index: port.pkey_index(DEFAULT_PKEY).unwrap_or(0),
                sl: status.sm_sl,
            },
            resets: self.qp.state.lock().engine.counters.event(Event::Reset),
        })
    }

    /// Ends what is left at the SA, for as long as that answers at once.
    fn part(&self) {
        let end = clock::now().saturating_add(PARTING);
        for at in 0..MAX_PORT_TRAPS {
            let Some(trap) = self.state.lock().traps.at_sa(at) else {
                continue;
            };
            let left = Delta::from_millis(end.saturating_sub(clock::now()) as i64);
            if self.set(InformInfo::new(trap, false), None, left) == Answer::Missing {
                return;
            }
        }
    }
}

impl Chore for Manager {
    fn run(&self) -> Option<Millis> {
        let (attachment, now) = (self.attachment(), clock::now());
        let mut state = self.state.lock();
        if state.is_closed {
            return None;
        }
        if let Ok(attachment) = attachment {
            state.traps.attach(attachment, &mut self.qp.records.lock());
        }
        state.tell_gaps();
        let step = state.traps.step(&mut self.qp.records.lock(), now);
        let unused = state.requester.take_if(|_| step == Step::Done);
        drop(state);
        drop(unused);
        match step {
            Step::Send(request) => self.send(request),
            Step::Check(check) => self.check(check),
            Step::Wait(until) => return Some(until.saturating_sub(now).min(POLL)),
            Step::Done => return None,
        }
        Some(0)
    }
}

struct Renewer(Lease<Work<Manager>>);

impl SaObserver for Renewer {
    fn register_again(&self) {
        let mut state = self.0.state.lock();
        state.traps.renew(&mut self.0.qp.records.lock());
        self.0.schedule(0);
    }
}

/// The subscriptions of a port, from its first subscriber until it closes.
pub(crate) struct Service {
    _watch: Pin<KBox<SaWatch<Renewer>>>,
    manager: Owner<Work<Manager>>,
}

impl Service {
    #[inline(never)]
    fn new(qp: &Arc<MadQp>) -> Result<Self> {
        let state = State {
            subscribers: KVVec::new(),
            traps: KBox::new(Subscriptions::new(random()), GFP_KERNEL)?,
            requester: None,
            is_closed: false,
        };
        let manager = Owner::new(Work::new(pin_init!(Manager {
            qp: qp.clone(),
            state <- new_mutex!(state),
        })))?;
        let _watch = SaWatch::new(qp.port(), Renewer(manager.clone()))?;
        Ok(Self { _watch, manager })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.manager.state.lock().is_closed = true;
        self.manager.part();
        let state = self.manager.state.lock();
        (state.requester.as_ref()).inspect(|requester| requester.cancel());
    }
}

fn traps_of(agent: &Agent) -> &[u16] {
    agent.interest.as_deref().map_or(&[], Interest::traps)
}

/// Counts an agent among the clients of its traps, if it has any. May sleep.
pub(crate) fn join(agent: &Lease<Agent>) -> Result {
    let (port, traps) = (agent.qp.port(), traps_of(agent));
    if traps.is_empty() {
        return Ok(());
    } else if !port.has_sa() || port.is_opa() {
        return Err(EOPNOTSUPP);
    }
    let mut service = agent.qp.subscriptions.lock();
    let manager = match &mut *service {
        Some(service) => &service.manager,
        none => &none.insert(Service::new(&agent.qp)?).manager,
    };
    let mut state = manager.state.lock();
    state.subscribers.reserve(1, GFP_KERNEL)?;
    state.traps.add(traps).map_err(|_| ENOSPC)?;
    let (agent, told) = (agent.clone(), None);
    (state.subscribers).push(Subscriber { agent, told }, GFP_KERNEL)?;
    // The manager may be waiting for the SA, which this client need not.
    state.tell_gaps();
    manager.schedule(0);
    Ok(())
}

/// Undoes [`join`], if that succeeded. It does not wait for the SA.
pub(crate) fn leave(agent: &Lease<Agent>) {
    if agent.interest.is_none() {
        return;
    }
    if let Some(Service { manager, .. }) = &*agent.qp.subscriptions.lock() {
        let mut state = manager.state.lock();
        let before = state.subscribers.len();
        (state.subscribers).retain(|subscriber| subscriber.agent.id() != agent.id());
        if state.subscribers.len() != before {
            state.traps.remove(traps_of(agent));
            manager.schedule(0);
        }
    }
}

/// See [`Subscriptions::describe`].
pub(crate) fn describe(qp: &MadQp, at: usize) -> Option<(u16, u32, Status)> {
    let service = qp.subscriptions.lock();
    let state = service.as_ref()?.manager.state.lock();
    state.traps.describe(at)
}

#[inline(always)]
fn is_inform_info(header: &Header, method: u8) -> bool {
    (header.attribute.get(), header.class, header.method)
        == (attribute::INFORM_INFO, class::SA, method)
}

fn route_of(arrival: &Arrival) -> SaRoute {
    SaRoute {
        pkey_index: arrival.pkey_index(),
        sl: arrival.sl(),
    }
}

/// Takes note if an agent is about to subscribe by itself. Works in any context.
#[inline(always)]
pub(crate) fn overhear_request(agent: &Agent, header: &Header) {
    #[cold]
    fn note(agent: &Agent, tid: u64) {
        let identity = &agent.identity;
        if identity.pid != 0 || !identity.name.starts_with(NAME.to_bytes_with_nul()) {
            agent.qp.records.lock().requested(tid, clock::now());
        }
    }
    if is_inform_info(header, method::SET) {
        note(agent, header.tid.get());
    }
}

/// Takes note if a packet is the SA's answer to such a request. May sleep.
#[inline(always)]
pub(crate) fn overhear_response(qp: &MadQp, arrival: &Arrival, mad: &Mad) {
    #[cold]
    fn note(qp: &MadQp, arrival: &Arrival, mad: &Mad) {
        let (tid, port) = (mad.header.tid.get(), qp.port());
        if !qp.records.lock().awaits(tid) {
            return;
        }
        let home = Home {
            lid: port.status().map_or(0, |status| status.lid),
            pkey_index: port.pkey_index(DEFAULT_PKEY).unwrap_or(0),
        };
        let data = mad.as_bytes().get(class::data_offset(class::SA)..);
        let info = data.and_then(|data| Some(InformInfo::read_from_prefix(data).ok()?.0));
        let accepted = info.filter(|_| mad.header.status.get() == 0);
        (qp.records.lock()).answered(
            tid,
            accepted.as_ref(),
            (home, route_of(arrival)),
            clock::now(),
        );
    }
    if is_inform_info(&mad.header, method::GET_RESPONSE) {
        note(qp, arrival, mad);
    }
}

/// Compares a Report with the earlier ones, if there was memory for their history.
pub(crate) fn judge(
    qp: &MadQp,
    history: Option<&mut History<Kmalloc>>,
    report: &Packet,
    now: Millis,
) -> Novelty {
    let from = (report.arrival().source().peer(), route_of(report.arrival()));
    history.map_or(Novelty::Doubtful, |history| {
        history.judge(report.mad(), from, &mut qp.records.lock(), now)
    })
}
