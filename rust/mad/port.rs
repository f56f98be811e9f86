// SPDX-License-Identifier: GPL-2.0

//! Opening and closing ports.

use crate::{abi::LAYER, ctl::ControlFile, qp::MadQp, reply::Replier, worker::Worker};
use kernel::{prelude::*, str::CString, sync::Arc};
use mad_proto::{
    ids::Ids,
    stats::{Counters, Event, Reason},
    wire::Qp,
};
use rdma::{
    client::{Client, Registration, Slot},
    device::{Device, Port},
    os::{
        lease::{Lease, Owner},
        memory::Kmalloc,
        misc::Misc,
        sysfs::{Folder, Numbers},
        thread::{Thread, Waker},
    },
    verbs::{Depths, Pd, QueuePair},
};

/// An agent's hold on its QP. The port does not close while there is one.
pub(crate) type QpLease = Lease<Arc<MadQp>>;

/// What the whole host shares.
pub(crate) struct Layer {
    /// The QPs that take new agents.
    pub(crate) qps: KVec<QpLease>,
    pub(crate) ids: Ids<Kmalloc>,
    pub(crate) client: Option<Registration<MadDevice>>,
    pub(crate) control: Option<Misc<ControlFile>>,
}

impl Layer {
    pub(crate) const fn new() -> Self {
        Self {
            qps: KVec::new(),
            ids: Ids::after(0),
            client: None,
            control: None,
        }
    }
}

/// The MAD layer's state for one device.
pub(crate) struct MadDevice {
    _ports: KVec<OpenPort>,
}

impl Client for MadDevice {
    const NAME: &'static CStr = c"mad";

    type Context = Depths;

    fn slot() -> &'static Slot<Self> {
        static SLOT: Slot<MadDevice> = Slot::new();
        &SLOT
    }

    fn add(depths: &Depths, device: &Lease<Device>) -> Result<Self> {
        let mut ports = KVec::new();
        for port in device.mad_ports() {
            let open = OpenPort::new(&port, *depths).inspect_err(|error| {
                dev_err!(
                    port.log(),
                    "cannot open port {} for MADs: {:?}\n",
                    port.number(),
                    error
                );
            })?;
            ports.push(open, GFP_KERNEL)?;
        }
        match ports.is_empty() {
            true => Err(EOPNOTSUPP),
            false => Ok(Self { _ports: ports }),
        }
    }
}

struct OpenPort {
    _counters: Folder<PortCounters>,
    _qps: KVec<OpenQp>,
}

impl OpenPort {
    fn new(port: &Port, depths: Depths) -> Result<Self> {
        if !port.has_standard_mad_size() {
            return Err(EINVAL);
        }
        let pd = Pd::new(port)?;
        let (mut qps, mut counted) = (KVec::new(), KVec::new());
        for kind in [Qp::Smi, Qp::Gsi].into_iter().filter(|&qp| port.has_qp(qp)) {
            let qp = OpenQp::new(&pd, kind, depths)?;
            counted.push(Arc::clone(&qp.agents), GFP_KERNEL)?;
            qps.push(qp, GFP_KERNEL)?;
        }
        let counters = Arc::new(PortCounters(counted), GFP_KERNEL)?;
        Ok(Self {
            _counters: Folder::new(port, c"mad", PortCounters::names(), counters)?,
            _qps: qps,
        })
    }
}

/// A QP in service. It closes in the order of the fields: the thread must outlast the agents,
/// because it delivers their last completions.
struct OpenQp {
    agents: Owner<Arc<MadQp>>,
    thread: Option<Thread<Worker>>,
}

impl OpenQp {
    // Not inlined, to keep the large values that it builds out of its caller's frame.
    #[inline(never)]
    fn new(pd: &Arc<Pd>, kind: Qp, depths: Depths) -> Result<Self> {
        let waker = Waker::new()?;
        let (pair, send, mut receive) = QueuePair::create(pd, kind, depths, &waker)?;
        let qp = MadQp::new(pair, kind, send, depths, waker.clone())?;
        let mut this = Self {
            agents: Owner::new::<Error>(Ok(qp.clone()))?,
            thread: None,
        };
        LAYER.lock().qps.push(this.agents.clone(), GFP_KERNEL)?;
        *qp.replier.lock() = Some(Replier::new(qp.port(), kind)?);
        receive.refill()?;

        let port = qp.port();
        let (device, number) = (port.device_index(), port.number());
        let name = CString::try_from_fmt(fmt!("ib_mad/{}:{}:{}", device, number, kind as u8))?;
        let worker = Worker::new(qp.clone(), receive)?;
        // The C layer's worker runs at -20. QP1 stays behind, so that SMPs go first.
        let nice = if kind == Qp::Smi { -20 } else { -10 };
        let thread = this
            .thread
            .insert(Thread::spawn(&name, nice, &waker, worker)?);
        if kind == Qp::Smi {
            thread.make_urgent()?;
        }
        Ok(this)
    }
}

impl Drop for OpenQp {
    fn drop(&mut self) {
        let qp: &Arc<MadQp> = &self.agents;
        LAYER.lock().qps.retain(|other| !Arc::ptr_eq(other, qp));
        // The thread takes this lock, and dropping the agent waits for the thread.
        let replier = qp.replier.lock().take();
        drop(replier);
        let subscriptions = qp.subscriptions.lock().take();
        drop(subscriptions);
    }
}

/// The counters of a port's QPs, summed for sysfs.
struct PortCounters(KVec<Arc<MadQp>>);

impl PortCounters {
    fn names() -> impl Iterator<Item = Result<CString>> {
        let events = Event::ALL.iter().map(|event| ("", event.name()));
        let drops = Reason::ALL.iter().map(|reason| ("drop_", reason.name()));
        Iterator::chain(events, drops)
            .map(|(prefix, name)| CString::try_from_fmt(fmt!("{}{}", prefix, name)))
    }
}

impl Numbers for PortCounters {
    fn read(&self, index: usize) -> u64 {
        let read = |counters: &Counters| {
            let events = Event::ALL.iter().map(|&event| counters.event(event));
            let drops = Reason::ALL.iter().map(|&reason| counters.drops(reason));
            Iterator::chain(events, drops).nth(index)
        };
        let values = (self.0.iter()).filter_map(|qp| read(&qp.state.lock().engine.counters));
        values.fold(0, u64::wrapping_add)
    }
}
