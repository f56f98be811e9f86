// SPDX-License-Identifier: GPL-2.0

//! Keeps a port subscribed at the SA to the notices that its agents want.

use crate::{agent::Agent, listener};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    time::Delta,
};
use mad_proto::{
    notice::Interest,
    sa::{InformInfo, DEFAULT_PKEY},
    subscription::{Answer, Request, Step, Subscriptions},
    Millis,
};
use rdma::{
    device::{Port, PortStatus},
    event::{SaObserver, SaWatch},
    os::{
        clock,
        lease::{Lease, Owner},
        work::{Chore, Work},
    },
    ulp::{Query, Requester},
};

/// How often to look at the port, because mthca and mlx4 raise no event when the SM changes.
const POLL: Millis = 2000;
const DEADLINE: Delta = Delta::from_secs(4);

struct Subscriber {
    agent: Lease<Agent>,
    /// The latest epoch whose gap it has been told of.
    told: Option<u64>,
}

struct State {
    subscribers: KVVec<Subscriber>,
    traps: KBox<Subscriptions>,
    status: Option<PortStatus>,
    /// Exists while there is anything to keep at the SA. Dropping it waits for the QP's thread.
    requester: Option<Arc<Requester>>,
    is_closed: bool,
}

#[pin_data]
struct Manager {
    port: Port,
    #[pin]
    state: Mutex<State>,
}

impl Manager {
    fn requester(&self) -> Result<Arc<Requester>> {
        let mut state = self.state.lock();
        if state.requester.is_none() && !state.is_closed {
            let requester = Requester::new(&self.port, c"ib_core")?;
            state.requester = Some(Arc::new(requester, GFP_KERNEL)?);
        }
        state.requester.clone().ok_or(ECANCELED)
    }

    fn send(&self, request: Request) {
        let query = Query::by(0, |record| {
            *record = InformInfo::new(request.trap, request.subscribe);
        });
        let result = (self.requester()).and_then(|requester| requester.sa(DEADLINE)?.set(&query));
        let answer = match result {
            Ok(_) => Answer::Accepted,
            Err(error) if [EREMOTEIO, ENOENT, EOPNOTSUPP].contains(&error) => Answer::Refused,
            Err(_) => Answer::Missing,
        };
        if (self.state.lock().traps).answered(request, answer, clock::now()) {
            dev_warn!(
                self.port.log(),
                "port {}: the SA refuses to report trap {}\n",
                self.port.number(),
                request.trap
            );
        }
    }

    /// Tells each subscriber whose traps the SA has accepted anew that it may have missed some.
    fn tell_gaps(&self, state: &mut State) -> Result {
        for Subscriber { agent, told } in &mut state.subscribers {
            let epoch = state.traps.epoch(traps_of(agent));
            if epoch <= *told {
                continue;
            }
            let pkey_index = self.port.pkey_index(DEFAULT_PKEY)?;
            if agent.c.check_security(pkey_index).is_ok() {
                listener::give_gap(agent);
            }
            *told = epoch;
        }
        Ok(())
    }
}

impl Chore for Manager {
    fn run(&self) -> Option<Millis> {
        let (status, now) = (self.port.status().ok(), clock::now());
        let mut state = self.state.lock();
        if state.is_closed {
            return None;
        }
        if status.is_some() && core::mem::replace(&mut state.status, status) != status {
            state.traps.renew();
        }
        // A gap that cannot be told now is told at the next poll.
        let _ = self.tell_gaps(&mut state);
        let step = state.traps.step(now);
        let unused = state.requester.take_if(|_| step == Step::Done);
        drop(state);
        drop(unused);
        match step {
            Step::Send(request) => {
                self.send(request);
                Some(0)
            }
            Step::Wait(until) => Some(until.saturating_sub(now).min(POLL)),
            Step::Done => None,
        }
    }
}

struct Renewer(Lease<Work<Manager>>);

impl SaObserver for Renewer {
    fn register_again(&self) {
        self.0.state.lock().traps.renew();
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
    fn new(port: &Port) -> Result<Self> {
        let state = State {
            subscribers: KVVec::new(),
            traps: KBox::new(Subscriptions::default(), GFP_KERNEL)?,
            status: None,
            requester: None,
            is_closed: false,
        };
        let manager = Owner::new(Work::new(pin_init!(Manager {
            port: port.clone(),
            state <- new_mutex!(state),
        })))?;
        let _watch = SaWatch::new(port, Renewer(manager.clone()))?;
        Ok(Self { _watch, manager })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let mut state = self.manager.state.lock();
        state.is_closed = true;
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
        none => &none.insert(Service::new(port)?).manager,
    };
    let mut state = manager.state.lock();
    state.subscribers.reserve(1, GFP_KERNEL)?;
    state.traps.add(traps).map_err(|_| ENOSPC)?;
    let (agent, told) = (agent.clone(), None);
    (state.subscribers).push(Subscriber { agent, told }, GFP_KERNEL)?;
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
