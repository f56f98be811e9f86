// SPDX-License-Identifier: GPL-2.0

//! Opening and closing ports.

use crate::{
    abi::{OwnAgent, LAYER},
    ctl::ControlFile,
    history, log,
    qp::MadQp,
    worker::Worker,
};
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
        thread::Thread,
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
    /// The devices that are on their way to another network namespace.
    moving: KVec<Ports>,
    pub(crate) client: Option<Registration<MadDevice>>,
    pub(crate) control: Option<Misc<ControlFile>>,
}

impl Layer {
    pub(crate) const fn new() -> Self {
        Self {
            qps: KVec::new(),
            ids: Ids::after(0),
            moving: KVec::new(),
            client: None,
            control: None,
        }
    }
}

/// The MAD layer's state for one device.
pub(crate) struct MadDevice(Option<Ports>);

impl Client for MadDevice {
    const NAME: &'static CStr = c"mad";

    type Context = Depths;

    fn slot() -> &'static Slot<Self> {
        static SLOT: Slot<MadDevice> = Slot::new();
        &SLOT
    }

    fn add(depths: &Depths, device: &Lease<Device>) -> Result<Self> {
        let mut layer = LAYER.lock();
        let is_same = |ports: &Ports| ports.device.index() == device.index();
        let place = layer.moving.iter().position(is_same);
        let moved = place.and_then(|place| layer.moving.remove(place).ok());
        drop(layer);
        let ports = match moved {
            Some(ports) => {
                ports.qps().for_each(OpenQp::reopen);
                ports
            }
            None => Ports::new(device, *depths)?,
        };
        Ok(Self(Some(ports)))
    }
}

impl Drop for MadDevice {
    /// Closes the ports. The RDMA core has removed every other client by now, and a driver
    /// unregisters its own agents before its device. So if those are still there, the device is
    /// only moving to another network namespace, and is about to be added again. They then keep
    /// their place, and the PD in which the driver has address handles.
    fn drop(&mut self) {
        let Some(ports) = self.0.take() else {
            return;
        };
        // QP1 closes first, because the link goes down with QP0.
        ports.qps().rev().for_each(OpenQp::close);
        if (ports.qps()).any(|qp| qp.agents.state.lock().engine.has_send_only_agent()) {
            let mut layer = LAYER.lock();
            if layer.moving.reserve(1, GFP_KERNEL).is_ok() {
                // The room has just been made.
                let _ = layer.moving.push_within_capacity(ports);
            }
        }
    }
}

/// The ports of a device that carry MADs. Dropping them waits for their agents.
struct Ports {
    ports: KVec<OpenPort>,
    device: Owner<Device>,
}

impl Ports {
    fn new(device: &Lease<Device>, depths: Depths) -> Result<Self> {
        #[expect(unsafe_code)]
        // SAFETY: `MadDevice` drops this when the client is removed, unless the driver's agents show
        // that the device is not being unregistered. Another removal then follows.
        let device = unsafe { device.detach() }?;
        let ports = KVec::new();
        let mut this = Self { ports, device };
        for port in this.device.mad_ports() {
            let open = OpenPort::new(&port, depths).inspect_err(|error| {
                dev_err!(
                    port.log(),
                    "Couldn't open port {}: {:?}\n",
                    port.number(),
                    error
                );
            })?;
            this.ports.push(open, GFP_KERNEL)?;
        }
        match this.ports.is_empty() {
            true => Err(EOPNOTSUPP),
            false => Ok(this),
        }
    }

    fn qps(&self) -> impl DoubleEndedIterator<Item = &OpenQp> {
        self.ports.iter().flat_map(|port| port.qps.iter())
    }
}

struct OpenPort {
    _events: Option<history::Watch>,
    _counters: Folder<PortCounters>,
    qps: KVec<OpenQp>,
}

impl OpenPort {
    fn new(port: &Port, depths: Depths) -> Result<Self> {
        if !port.has_standard_mad_size() {
            return Err(EINVAL);
        }
        let pd = Pd::new(port).inspect_err(|error| {
            let (log, number) = (port.log(), port.number());
            dev_err!(
                log,
                "port {}: Couldn't create ib_mad PD: {:?}\n",
                number,
                error
            );
        })?;
        let (mut qps, mut counted) = (KVec::new(), KVec::new());
        for kind in [Qp::Smi, Qp::Gsi].into_iter().filter(|&qp| port.has_qp(qp)) {
            let qp = OpenQp::new(&pd, kind, depths)?;
            counted.push(Arc::clone(&qp.agents), GFP_KERNEL)?;
            qps.push(qp, GFP_KERNEL)?;
        }
        let _events = counted.last().map(history::watch).transpose()?;
        let counters = Arc::new(PortCounters(counted), GFP_KERNEL)?;
        Ok(Self {
            _events,
            _counters: Folder::new(port, c"mad", PortCounters::names(), counters)?,
            qps,
        })
    }
}

/// A QP in service. It is dropped in the order of the fields: the thread must outlast the agents,
/// because it delivers their last completions.
struct OpenQp {
    agents: Owner<Arc<MadQp>>,
    thread: Option<Thread<Worker>>,
}

impl OpenQp {
    // Not inlined, to keep the large values that it builds out of its caller's frame.
    #[inline(never)]
    fn new(pd: &Arc<Pd>, kind: Qp, depths: Depths) -> Result<Self> {
        let qp = MadQp::new(QueuePair::new(pd, kind, depths)?)?;
        let worker = Worker::new(qp.clone())?;
        let mut this = Self {
            agents: Owner::of(qp.clone())?,
            thread: None,
        };
        this.admit_agents()?;

        let port = qp.port();
        let (device, number) = (port.device_index(), port.number());
        let name = CString::try_from_fmt(fmt!("ib_mad/{}:{}:{}", device, number, kind as u8))?;
        // The C layer's worker runs at -20. QP1 stays behind, so that SMPs go first.
        let nice = if kind == Qp::Smi { -20 } else { -10 };
        let thread = (this.thread).insert(Thread::spawn(&name, nice, &qp.waker, worker)?);
        if kind == Qp::Smi {
            thread.make_urgent()?;
        }
        Ok(this)
    }

    /// Lets agents register, beginning with the layer's own.
    fn admit_agents(&self) -> Result {
        let qp = &self.agents;
        LAYER.lock().qps.push(Lease::clone(qp), GFP_KERNEL)?;
        let replier = OwnAgent::register(&qp.pair)?;
        *qp.replier.lock() = Some(replier);
        Ok(())
    }

    /// Ends the layer's own use of the QP, and destroys the driver's. It may be closed already.
    fn close(&self) {
        let qp: &Arc<MadQp> = &self.agents;
        LAYER.lock().qps.retain(|other| !Arc::ptr_eq(other, qp));
        // The thread takes these locks, and dropping an agent waits for the thread.
        let subscriptions = qp.subscriptions.lock().take();
        drop(subscriptions);
        if self.thread.is_some() {
            qp.set_closed(true);
        }
        let replier = qp.replier.lock().take();
        drop(replier);
    }

    /// Undoes [`Self::close`]. The driver's agents depend on the port, so it stays in any case.
    fn reopen(&self) {
        if let Err(error) = self.admit_agents() {
            log::error(
                &self.agents.pair,
                fmt!("Couldn't open port for agents: {:?}", error),
            );
        }
        self.agents.set_closed(false);
    }
}

impl Drop for OpenQp {
    fn drop(&mut self) {
        self.close();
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
