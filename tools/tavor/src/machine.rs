// SPDX-License-Identifier: GPL-2.0

//! The fabric and its HCAs together, under one lock.

use crate::fabric::{Event, Fabric};
use crate::hca::{self, Counts, Hca};
use crate::mad::Packet;
use crate::{Error, Result, Topology};
use serde::{Deserialize, Serialize};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A datagram to put straight into an HCA's QP0 or QP1, well-formed or not.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Injection {
    /// 0 or 1.
    pub qp: u32,
    pub slid: u16,
    pub bytes: Vec<u8>,
}

pub struct Machine {
    pub fabric: Fabric,
    pub hcas: Vec<Hca>,
}

impl Machine {
    pub fn new(topology: &Topology) -> Self {
        let fabric = Fabric::new(topology);
        let hca = |(hca, card)| Hca::new(card, fabric.hca_ports(hca));
        Self {
            hcas: topology.cards().into_iter().enumerate().map(hca).collect(),
            fabric,
        }
    }

    /// Does all that can be done by the time `now`.
    pub fn settle(&mut self, now: Duration) {
        self.fabric.advance(now);
        for hca in &mut self.hcas {
            hca.engine.advance(&mut self.fabric);
        }
        while let Some((hca, port, event)) = self.fabric.next_event() {
            match event {
                // Datagrams are unreliable: the sender is not told of a loss.
                Event::Packet(packet) => {
                    let _ = self.hcas[hca]
                        .engine
                        .receive(&mut self.fabric, port, &packet);
                }
                Event::PortChange(change) => {
                    self.hcas[hca].port_changed(&self.fabric, port, change)
                }
            }
        }
        hca::run_connected(&mut self.hcas, &mut self.fabric);
    }

    pub fn inject(&mut self, hca: usize, injection: &Injection) -> Result<()> {
        let Injection { qp, slid, bytes } = injection;
        if *qp > 1 {
            return Err(Error::new(format!("MADs go to QP 0 or 1, not {qp}")));
        }
        let port = self.fabric.tavor(hca);
        let packet = Packet::management(*qp, *slid, self.fabric.port(port).lid(), bytes);
        (self.hcas[hca]
            .engine
            .receive(&mut self.fabric, port, &packet))
        .map_err(|loss| Error::new(format!("HCA {hca} dropped the packet for QP{qp}: {loss}")))
    }

    pub fn take_refusals(&mut self) -> Vec<String> {
        let logs = self.hcas.iter_mut().map(|hca| &mut hca.engine.refusals);
        (logs.enumerate())
            .flat_map(|(hca, log)| log.drain(..).map(move |line| format!("HCA {hca}: {line}")))
            .collect()
    }

    pub fn counts(&self, hca: usize) -> Counts {
        let mut counts = self.hcas[hca].engine.counts;
        for port in self.fabric.hca_ports(hca) {
            let traps = self.fabric.trap_counts(port);
            counts.traps_raised += traps.raised;
            counts.trap_deliveries += traps.deliveries;
            counts.traps_pending += traps.pending;
            counts.traps_repressed += traps.repressed;
        }
        counts
    }
}

/// A [`Machine`] that threads share, on the real clock.
pub struct Shared {
    machine: Mutex<Machine>,
    start: Instant,
}

impl Shared {
    pub fn new(topology: &Topology) -> Self {
        Self {
            machine: Mutex::new(Machine::new(topology)),
            start: Instant::now(),
        }
    }

    /// Runs `action`, and all that follows from it.
    pub fn with<T>(&self, action: impl FnOnce(&mut Machine) -> T) -> T {
        let mut machine = self.machine.lock().unwrap_or_else(PoisonError::into_inner);
        let now = self.start.elapsed();
        machine.fabric.advance(now);
        let result = action(&mut machine);
        machine.settle(now);
        result
    }
}
