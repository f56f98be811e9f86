// SPDX-License-Identifier: GPL-2.0

//! An HCA: the [`Engine`] that all models share, behind one model's [`Firmware`].
//!
//! A model's folder knows that card's registers, commands and byte layouts, and turns them into the engine's terms.
//! The engine keeps the queues and memory regions, and moves the data.

mod controls;
mod datagram;
mod mailbox;
mod memory;
mod mlx4;
mod mlx5;
mod multicast;
pub mod pci;
mod qp;
mod queue;
mod receive;
mod reliable;
mod tavor;
mod work;

use crate::fabric::{Fabric, Origin, PortChange};
use crate::mad::{at, method, Mad};
use crate::topology::End;
use crate::{Card, Model};
pub use memory::GuestMemory;
pub use reliable::run_connected;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::{fmt, time::Duration};

/// The log of refusals keeps this many lines, so that a driver in a loop cannot fill the memory.
const MAX_REFUSALS: usize = 100;

/// What an HCA has done since the emulator started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// Distinct traps, whether asked for or caused by an event.
    pub traps_raised: u64,
    /// Traps that the firmware handed to QP0 or QP1, with their repeats.
    pub trap_deliveries: u64,
    /// Traps that are still repeating.
    pub traps_pending: u64,
    /// Traps that a TrapRepress has matched.
    pub traps_repressed: u64,
    /// Traps that the driver passed back to the firmware.
    pub mad_ifc_traps: u64,
    /// TrapRepresses that the driver passed to the firmware.
    pub mad_ifc_represses: u64,
    pub mad_ifc_calls: u64,
    pub mads_sent: u64,
    pub mads_received: u64,
    /// Datagrams that were lost because no receive was posted.
    pub receive_overruns: u64,
    /// Sends, RDMA reads and RDMA writes that this HCA completed as the requester.
    pub rc_messages: u64,
    pub rc_bytes: u64,
    /// Work requests for fast registration.
    pub fast_registrations: u64,
    pub ud_sent: u64,
    pub ud_received: u64,
    /// Work requests that failed, not counting flushes.
    pub error_completions: u64,
}

/// The side of a card that faces its driver. Registers are big-endian words.
trait Firmware: Send {
    fn read(&mut self, engine: &Engine, bar: u32, address: u64) -> u32;
    fn write(
        &mut self,
        engine: &mut Engine,
        fabric: &mut Fabric,
        bar: u32,
        address: u64,
        value: u32,
    );
    fn port_changed(&mut self, engine: &mut Engine, fabric: &Fabric, port: End, change: PortChange);
}

/// All that makes a model.
struct Design {
    pci: pci::Layout,
    format: queue::Format,
    /// The firmware as it is at power-on.
    firmware: fn(Card) -> Box<dyn Firmware>,
}

fn design(model: Model) -> &'static Design {
    match model {
        Model::Tavor => &tavor::DESIGN,
        Model::Mlx4 => &mlx4::DESIGN,
        Model::Mlx5 => &mlx5::DESIGN,
    }
}

/// What the driver has made. A reset clears it.
#[derive(Default)]
struct Resources {
    regions: memory::Regions,
    eqs: HashMap<u32, queue::EventQueue>,
    /// The EQ for each type of event.
    event_map: HashMap<u8, u32>,
    cqs: HashMap<u32, queue::CompletionQueue>,
    qps: HashMap<u32, qp::Qp>,
    /// The hardware number of each QP that receives for a port's QP0 or QP1, and which of the two it is.
    special: BTreeMap<u32, u32>,
    /// The QPs that are attached to each multicast group.
    groups: HashMap<multicast::Gid, Vec<u32>>,
    /// Connected QPs that have sends to carry out.
    busy: BTreeSet<u32>,
    /// The events that end slowed commands, and when each is due.
    late_events: Vec<(Duration, queue::Entry)>,
}

/// The part of an HCA that is the same in every model.
pub struct Engine {
    /// Port 1, and port 2 if there is one.
    ports: Vec<End>,
    format: &'static queue::Format,
    pub interrupts: pci::Interrupts,
    pub memory: GuestMemory,
    pub counts: Counts,
    pub controls: controls::Controls,
    /// What the driver has asked for that a card would not do.
    pub refusals: Vec<String>,
    now: Duration,
    resources: Resources,
}

impl Engine {
    /// The port that a command names.
    fn port(&self, number: u8) -> Option<End> {
        self.ports.iter().copied().find(|end| end.port == number)
    }

    /// The port of a QP. One that has been given none, because it never sends, counts as on the first.
    fn port_of(&self, qp: &qp::Qp) -> End {
        self.port(qp.attributes.port).unwrap_or(self.ports[0])
    }

    /// Forgets all that the driver has made, and takes the links down.
    fn reset(&mut self, fabric: &mut Fabric) {
        self.resources = Resources::default();
        self.interrupts.cause = 0;
        self.ports.iter().for_each(|&port| fabric.reset(port));
    }

    /// Logs a mistake of the driver's, or of the code that calls it.
    fn refuse(&mut self, what: impl fmt::Display) {
        if self.refusals.len() < MAX_REFUSALS {
            self.refusals.push(what.to_string());
        }
    }

    /// Hands a MAD from the driver to the firmware's SMA or PMA. Returns false if they discard it.
    fn mad_ifc(&mut self, fabric: &mut Fabric, port: End, origin: Origin, mad: &mut Mad) -> bool {
        self.counts.mad_ifc_calls += 1;
        self.counts.mad_ifc_traps += u64::from(mad[at::METHOD] == method::TRAP);
        self.counts.mad_ifc_represses += u64::from(mad[at::METHOD] == method::TRAP_REPRESS);
        self.controls.begin_mad_command(mad[at::CLASS]);
        fabric.answer(port, origin, mad)
    }
}

pub struct Hca {
    pub card: Card,
    pub config: pci::Config,
    pub engine: Engine,
    firmware: Box<dyn Firmware>,
}

impl Hca {
    pub fn new(card: Card, ports: Vec<End>) -> Self {
        let design = design(card.model);
        Self {
            card,
            config: pci::Config::new(&design.pci),
            engine: Engine {
                ports,
                format: &design.format,
                interrupts: pci::Interrupts::new(&design.pci),
                memory: GuestMemory::default(),
                counts: Counts::default(),
                controls: controls::Controls::default(),
                refusals: Vec::new(),
                now: Duration::ZERO,
                resources: Resources::default(),
            },
            firmware: (design.firmware)(card),
        }
    }

    pub fn layout(&self) -> &'static pci::Layout {
        &design(self.card.model).pci
    }

    pub fn reset(&mut self, fabric: &mut Fabric) {
        self.firmware = (design(self.card.model).firmware)(self.card);
        self.engine.reset(fabric);
    }

    /// Returns to the state before QEMU connected. The counts and the refusals stay.
    pub fn detach(&mut self, fabric: &mut Fabric) {
        let old = std::mem::replace(self, Self::new(self.card, self.engine.ports.clone())).engine;
        (self.engine.counts, self.engine.refusals) = (old.counts, old.refusals);
        self.engine.reset(fabric);
    }

    pub fn read(&mut self, bar: u32, address: u64) -> u32 {
        self.firmware.read(&self.engine, bar, address)
    }

    pub fn write(&mut self, fabric: &mut Fabric, bar: u32, address: u64, value: u32) {
        self.engine.now = fabric.now();
        (self.firmware).write(&mut self.engine, fabric, bar, address, value);
    }

    pub fn port_changed(&mut self, fabric: &Fabric, port: End, change: PortChange) {
        self.firmware
            .port_changed(&mut self.engine, fabric, port, change);
    }
}
