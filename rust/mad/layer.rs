// SPDX-License-Identifier: GPL-2.0

//! The host's open QPs, on which agents register.

use crate::{
    agent::AgentSpec,
    qp::{self, Agent, MadQp, QpLease},
    service::subscription::Subscribers,
    sys,
};
use kernel::{prelude::*, sync::Arc};
use mad_proto::wire::Qp;
use rdma::os::lease::Owner;

kernel::sync::global_lock! {
    // SAFETY: `ib_mad_init` initialises it before anything else in this crate runs.
    pub(crate) unsafe(uninit) static OPEN_QPS: Mutex<KVec<OpenQp>> = KVec::new();
}

/// A QP that takes new agents.
#[derive(Clone)]
pub(crate) struct OpenQp {
    pub(crate) qp: QpLease,
    pub(crate) subscribers: Arc<Subscribers>,
}

impl OpenQp {
    fn is(&self, qp: &MadQp) -> bool {
        core::ptr::eq::<MadQp>(&**self.qp, qp)
    }
}

/// Lets agents register on `qp`.
pub(crate) fn add(qp: &QpLease) -> Result {
    let open = OpenQp {
        qp: qp.clone(),
        subscribers: Arc::pin_init(Subscribers::new(), GFP_KERNEL)?,
    };
    Ok(OPEN_QPS.lock().push(open, GFP_KERNEL)?)
}

/// Undoes [`add`], if that has been done, and ends the subscriptions of `qp`.
pub(crate) fn remove(qp: &MadQp) {
    let mut qps = OPEN_QPS.lock();
    let place = qps.iter().position(|open| open.is(qp));
    let open = place.and_then(|place| qps.remove(place).ok());
    drop(qps);
    open.inspect(|open| open.subscribers.close());
}

/// Finds a QP. `device` is only compared.
pub(crate) fn find(device: *mut sys::ib_device, port: u32, kind: Qp) -> Result<OpenQp> {
    let mut error = ENODEV;
    for open in OPEN_QPS.lock().iter() {
        if (open.qp.port().raw_device(), open.qp.port().number()) == (device, port) {
            if open.qp.kind() == kind {
                return Ok(open.clone());
            }
            error = EPROTONOSUPPORT;
        }
    }
    Err(error)
}

/// Registers an agent. A collision with another agent's claim is `EADDRINUSE`.
pub(crate) fn register(
    device: *mut sys::ib_device,
    port: u32,
    kind: Qp,
    spec: &AgentSpec,
) -> Result<Owner<Agent>> {
    let open = find(device, port, kind);
    if !spec.is_valid(kind) && open.as_ref().err() != Some(&EPROTONOSUPPORT) {
        return Err(EINVAL);
    }
    let open = open?;
    let agent = qp::register(&open.qp, spec)?;
    if let Err(error) = open.subscribers.join(&agent) {
        qp::unregister(agent);
        return Err(error);
    }
    Ok(agent)
}

/// Cancels the agent's sends, and waits for its handlers and until its buffers are freed.
pub(crate) fn unregister(agent: Owner<Agent>) {
    if agent.interest.is_some() {
        let open = OPEN_QPS
            .lock()
            .iter()
            .find(|open| open.is(&agent.qp))
            .cloned();
        open.inspect(|open| open.subscribers.leave(&agent));
    }
    qp::unregister(agent);
}
