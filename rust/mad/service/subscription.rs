// SPDX-License-Identifier: GPL-2.0

//! Keeps a port subscribed at the SA to the notices that its agents want.

use super::sa::SaClient;
use crate::{
    agent::events,
    qp::{Agent, QpLease},
    HEAP,
};
use kernel::{new_mutex, prelude::*, sync::Mutex};
use mad_proto::{
    inform::SaRoute,
    journal::Fact,
    notice::Interest,
    sa::{InformInfo, DEFAULT_PKEY},
    stats::Event,
    subscription::{
        Answer, Check, InformRequest, PortSettings, Status, Step, Subscriptions, MAX_PORT_TRAPS,
    },
    Millis,
};
use rdma::{
    event::{PortEvent, PortObserver, PortWatch},
    os::{
        clock,
        lease::{Lease, Owner},
        memory::Kmalloc,
        random,
        work::{Chore, Work},
    },
};

/// How often to look at the port, because mthca and mlx4 raise no event when the SM changes.
const POLL: Millis = 2000;
/// How long a request to the SA may take, in milliseconds.
const DEADLINE: u32 = 4000;
/// How long a closing port may spend on ending its subscriptions.
const PARTING: Millis = 1000;

struct Subscriber {
    agent: Lease<Agent>,
    /// The latest epoch whose gap it has been told of.
    told: Option<u64>,
}

struct State {
    subscribers: KVVec<Subscriber>,
    traps: Subscriptions<Kmalloc>,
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
                    events::queue_gap(agent);
                }
                *told = epoch;
            }
        }
    }
}

#[pin_data]
struct Manager {
    qp: QpLease,
    sa: SaClient,
    #[pin]
    state: Mutex<State>,
}

impl Manager {
    fn send(&self, request: InformRequest) {
        let info = InformInfo::new(request.trap, request.subscribe);
        let answer = self.sa.inform(&info, request.route, DEADLINE);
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

    fn check(&self, check: Check) {
        let table = self.sa.informs(DEADLINE).ok();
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

    fn settings(&self) -> Result<PortSettings> {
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
            resets: self
                .qp
                .inspect(|engine| engine.counters.event(Event::Reset)),
        })
    }

    /// Ends what is left at the SA, for as long as that answers at once.
    fn part(&self) {
        let Ok(sa) = SaClient::new(&self.qp) else {
            return;
        };
        let end = clock::now().saturating_add(PARTING);
        for at in 0..MAX_PORT_TRAPS {
            let Some(trap) = self.state.lock().traps.at_sa(at) else {
                continue;
            };
            let left = end.saturating_sub(clock::now()) as u32;
            if sa.inform(&InformInfo::new(trap, false), None, left) == Answer::Missing {
                return;
            }
        }
    }
}

impl Chore for Manager {
    fn run(&self) -> Option<Millis> {
        let (settings, now) = (self.settings(), clock::now());
        let mut state = self.state.lock();
        if state.is_closed {
            return None;
        }
        if let Ok(settings) = settings {
            state.traps.attach(settings, &mut self.qp.records.lock());
        }
        state.tell_gaps();
        let step = state.traps.step(&mut self.qp.records.lock(), now);
        drop(state);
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

impl PortObserver for Renewer {
    fn changed(&self, event: PortEvent) {
        // After any other, the SA may be another one, or have forgotten the port.
        if matches!(
            event,
            PortEvent::Down | PortEvent::GidChange | PortEvent::DeviceFailure
        ) {
            return;
        }
        let mut state = self.0.state.lock();
        state.traps.renew(&mut self.0.qp.records.lock());
        self.0.schedule(0);
    }
}

/// The subscriptions of a port, from its first subscriber until it closes.
struct Service {
    _watch: Pin<KBox<PortWatch<Renewer>>>,
    manager: Owner<Work<Manager>>,
}

impl Service {
    #[inline(never)]
    fn new(qp: &QpLease) -> Result<Self> {
        let state = State {
            subscribers: KVVec::new(),
            traps: Subscriptions::new(&HEAP, random()).map_err(|_| ENOMEM)?,
            is_closed: false,
        };
        let sa = SaClient::new(qp)?;
        let manager = pin_init!(Manager {
            qp: qp.clone(),
            sa,
            state <- new_mutex!(state),
        });
        let manager = Owner::new(Work::new(manager))?;
        let _watch = PortWatch::new(qp.port(), Renewer(manager.clone()))?;
        Ok(Self { _watch, manager })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.manager.state.lock().is_closed = true;
        self.manager.part();
        self.manager.sa.cancel();
    }
}

fn traps_of(agent: &Agent) -> &[u16] {
    agent.interest.as_deref().map_or(&[], Interest::traps)
}

#[derive(Default)]
struct Standing {
    /// `None` until an agent subscribes.
    service: Option<Service>,
    is_closed: bool,
}

/// The agents of a QP that subscribe to notices. Every method may sleep.
#[pin_data]
pub(crate) struct Subscribers {
    #[pin]
    standing: Mutex<Standing>,
}

impl Subscribers {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self { standing <- new_mutex!(Standing::default()) })
    }

    /// Counts an agent among the clients of its traps, if it has any.
    pub(crate) fn join(&self, agent: &Lease<Agent>) -> Result {
        let (port, traps) = (agent.qp.port(), traps_of(agent));
        if traps.is_empty() {
            return Ok(());
        } else if !port.has_sa() || port.is_opa() {
            return Err(EOPNOTSUPP);
        }
        let mut standing = self.standing.lock();
        if standing.is_closed {
            return Err(ENODEV);
        }
        let manager = match &mut standing.service {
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

    /// Undoes [`Self::join`], if that succeeded. It does not wait for the SA.
    pub(crate) fn leave(&self, agent: &Agent) {
        if let Some(Service { manager, .. }) = &self.standing.lock().service {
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
    pub(crate) fn describe(&self, at: usize) -> Option<(u16, u32, Status)> {
        let standing = self.standing.lock();
        let state = standing.service.as_ref()?.manager.state.lock();
        state.traps.describe(at)
    }

    /// Ends the port's subscriptions, and takes no more.
    pub(crate) fn close(&self) {
        let mut standing = self.standing.lock();
        standing.is_closed = true;
        let service = standing.service.take();
        drop(standing);
        drop(service);
    }
}
