// SPDX-License-Identifier: GPL-2.0

//! Opening and closing ports.

use crate::{
    layer,
    observe::log,
    qp::{Loop, MadQp, Upkeep},
    receive::Dispatcher,
    service::{history, reply::Replier},
};
use kernel::{prelude::*, str::CString, sync::Arc};
use mad_proto::{
    stats::{Counters, Event, Reason},
    wire::Qp,
};
use rdma::{
    client::{Client, Slot},
    device::{Device, Port},
    os::{
        lease::{Lease, Owner},
        sysfs::{Folder, Numbers},
        worker::Worker,
    },
    verbs::{Depths, Pd, QueuePair},
};

kernel::sync::global_lock! {
    /// The devices that are on their way to another network namespace.
    // SAFETY: `ib_mad_init` initialises it before anything else in this crate runs.
    pub(crate) unsafe(uninit) static MOVING: Mutex<KVec<Ports>> = KVec::new();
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
        let mut moving = MOVING.lock();
        let is_same = |ports: &Ports| ports.device.index() == device.index();
        let place = moving.iter().position(is_same);
        let moved = place.and_then(|place| moving.remove(place).ok());
        drop(moving);
        let ports = match moved {
            Some(ports) => {
                ports.qps().for_each(RunningQp::reopen);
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
        ports.qps().rev().for_each(RunningQp::close);
        if (ports.qps()).any(|qp| qp.agents.inspect(|engine| engine.has_send_only_agent())) {
            let mut moving = MOVING.lock();
            if moving.reserve(1, GFP_KERNEL).is_ok() {
                // The room has just been made.
                let _ = moving.push_within_capacity(ports);
            }
        }
    }
}

/// The ports of a device that carry MADs. Dropping them waits for their agents.
pub(crate) struct Ports {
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

    fn qps(&self) -> impl DoubleEndedIterator<Item = &RunningQp> {
        self.ports.iter().flat_map(|port| port.qps.iter())
    }
}

struct OpenPort {
    _events: Option<history::Watch>,
    _counters: Folder<PortCounters>,
    qps: KVec<RunningQp>,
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
            let qp = RunningQp::new(&pd, kind, depths)?;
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

/// A QP in service. It is dropped in the order of the fields: the loop must outlast the agents,
/// because it delivers their last completions.
struct RunningQp {
    agents: Owner<Arc<MadQp>>,
    _loop: Worker<Loop<Dispatcher>>,
    upkeep: Upkeep,
    replier: Arc<Replier>,
}

impl RunningQp {
    // Not inlined, to keep the large values that it builds out of its caller's frame.
    #[inline(never)]
    fn new(pd: &Arc<Pd>, kind: Qp, depths: Depths) -> Result<Self> {
        let qp = MadQp::new(QueuePair::new(pd, kind, depths)?)?;
        let (agents, replier) = (Owner::of(qp.clone())?, Replier::new(&qp)?);
        let (dispatcher, upkeep) = (Dispatcher::new(&qp, &replier)?, Upkeep::new(&qp)?);
        let started =
            (replier.open(&agents)).and_then(|()| Loop::start(&qp, upkeep.clone(), dispatcher));
        let this = Self {
            _loop: started.inspect_err(|_| replier.close())?,
            agents,
            upkeep,
            replier,
        };
        layer::add(&this.agents)?;
        Ok(this)
    }

    /// Ends the layer's own use of the QP, and destroys the driver's. It may be closed already.
    fn close(&self) {
        layer::remove(&self.agents);
        self.upkeep.close();
        self.replier.close();
    }

    /// Undoes [`Self::close`]. The driver's agents depend on the port, so it stays in any case.
    fn reopen(&self) {
        let qp = &self.agents;
        if let Err(error) = self.replier.open(qp).and_then(|()| layer::add(qp)) {
            log::error(&qp.pair, fmt!("Couldn't open port for agents: {:?}", error));
        }
        self.upkeep.reopen();
    }
}

impl Drop for RunningQp {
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
        let values = (self.0.iter()).filter_map(|qp| qp.inspect(|engine| read(&engine.counters)));
        values.fold(0, u64::wrapping_add)
    }
}
