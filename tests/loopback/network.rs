// SPDX-License-Identifier: GPL-2.0

//! The state of all the hardware of one open file, under one lock.

use crate::abi::{shape, Packet, Reg, Shape, PKEYS, REGS};
use crate::helpers::loopback_interrupts_were_on;
use crate::queues::{Cq, Qp};
use crate::ring::{slots, Ring};
use crate::trap::TrapAgent;
use core::sync::atomic::AtomicBool;
use kernel::sync::{new_condvar, new_mutex, new_spinlock_irq, CondVar, Mutex, SpinLockIrq};
use kernel::{alloc::VVec, prelude::*};

const MAX_PORTS: usize = 128;
const MAX_CQS: usize = 4 * MAX_PORTS;
pub(crate) const MAX_CAPTURED: usize = 1024;

const SUBNET_PREFIX: u64 = 0xfe80 << 48;
/// The length of a port's GID table.
pub(crate) const GIDS: u8 = 2;

#[pin_data]
pub(crate) struct Network {
    #[pin]
    pub(crate) state: SpinLockIrq<State>,
    /// Set once a register has been written that `process_mad` must look at for every MAD.
    pub(crate) watched: AtomicBool,
    /// Signalled when a packet is captured.
    #[pin]
    pub(crate) captured: CondVar,
    /// Keeps a QP from being destroyed while its event handler runs.
    #[pin]
    pub(crate) qp_events: Mutex<()>,
    /// The agent of the device that has [`shape::TRAPPING`].
    #[pin]
    pub(crate) trap_agent: Mutex<Option<TrapAgent>>,
}

impl Network {
    pub(crate) fn new() -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            state <- new_spinlock_irq!(State { ports: slots(MAX_PORTS)?, cqs: slots(MAX_CQS)? }),
            watched: AtomicBool::new(false),
            captured <- new_condvar!(),
            qp_events <- new_mutex!(()),
            trap_agent <- new_mutex!(None),
        })
    }
}

pub(crate) struct State {
    pub(crate) ports: VVec<Option<KBox<Port>>>,
    pub(crate) cqs: VVec<Option<Cq>>,
}

impl State {
    pub(crate) fn port(&mut self, index: u32) -> Result<&mut Port> {
        self.ports
            .get_mut(index as usize)
            .and_then(|slot| slot.as_deref_mut())
            .ok_or(ENODEV)
    }

    pub(crate) fn cq(&mut self, index: u32) -> Result<&mut Cq> {
        self.cqs
            .get_mut(index as usize)
            .and_then(Option::as_mut)
            .ok_or(ENOENT)
    }

    /// Finds `count` unused port numbers in a row.
    pub(crate) fn free_ports(&self, count: u32) -> Result<u32> {
        let mut runs = self.ports.windows(count.max(1) as usize);
        let first = runs
            .position(|run| run.iter().all(Option::is_none))
            .ok_or(ENOSPC)?;
        Ok(first as u32)
    }
}

pub(crate) struct Port {
    /// The device's number for the port.
    pub(crate) number: u32,
    /// The port whose QPs get this one's packets: itself, or port 0 of its switch.
    pub(crate) owner: u32,
    pub(crate) is_switch: bool,
    pub(crate) lmc: u32,
    pub(crate) guid: u64,
    pub(crate) regs: [u32; REGS],
    pub(crate) qps: [Option<Qp>; 2],
    pub(crate) sent: Ring<KBox<Packet>>,
    pub(crate) processed: Ring<KBox<Packet>>,
}

impl Port {
    /// Makes the port at `offset` from the first of a device.
    pub(crate) fn new(device: &Shape, offset: u32, node_guid: u64) -> Result<KBox<Self>> {
        let is_switch = device.flags & shape::SWITCH != 0;
        let index = device.first_port + offset;
        let number = offset + u32::from(!is_switch);
        let mut port = Self {
            number,
            owner: if is_switch { device.first_port } else { index },
            is_switch,
            lmc: device.lmc,
            guid: node_guid + u64::from(number),
            regs: [0; REGS],
            qps: [None, None],
            sent: Ring::new(MAX_CAPTURED)?,
            processed: Ring::new(MAX_CAPTURED)?,
        };
        // Far enough apart for any LMC.
        *port.reg(Reg::Lid) = (index + 1) << 7;
        *port.reg(Reg::Pkey0) = 0xffff;
        *port.reg(Reg::Pkey1) = 0x8001;
        *port.reg(Reg::Pkey2) = 0x8002;
        *port.reg(Reg::Pkey3) = 0x8003;
        if device.flags & shape::LIMITED_FIRST != 0 {
            *port.reg(Reg::Pkey0) = 0x7fff;
            *port.reg(Reg::Pkey2) = 0xffff;
        }
        Ok(KBox::new(port, GFP_KERNEL)?)
    }

    pub(crate) fn get(&self, reg: Reg) -> u32 {
        self.regs[reg as usize]
    }

    pub(crate) fn reg(&mut self, reg: Reg) -> &mut u32 {
        &mut self.regs[reg as usize]
    }

    /// Adds one to a counter, and returns it.
    pub(crate) fn count(&mut self, reg: Reg) -> u32 {
        *self.reg(reg) = self.get(reg).wrapping_add(1);
        self.get(reg)
    }

    /// Takes one from a running countdown, and tells whether that ended it.
    pub(crate) fn count_down(&mut self, reg: Reg) -> bool {
        let left = self.get(reg);
        *self.reg(reg) = left.saturating_sub(1);
        left == 1
    }

    /// Tells whether [`Reg::RefuseSends`] refuses a send, and counts it if so.
    pub(crate) fn refuses_send(&mut self) -> bool {
        if self.get(Reg::RefuseSends) == 0 {
            return false;
        }
        if loopback_interrupts_were_on() {
            *self.reg(Reg::RefusedInOneGo) = 0;
        }
        let run = self.count(Reg::RefusedInOneGo);
        *self.reg(Reg::MostRefusedInOneGo) = run.max(self.get(Reg::MostRefusedInOneGo));
        true
    }

    pub(crate) fn qp(&mut self, qpn: u32) -> Result<&mut Qp> {
        self.qps
            .get_mut(qpn as usize)
            .and_then(Option::as_mut)
            .ok_or(ENOENT)
    }

    pub(crate) fn pkeys(&self) -> &[u32] {
        &self.regs[Reg::Pkey0 as usize..][..PKEYS]
    }

    pub(crate) fn gid(&self, index: u8) -> [u8; 16] {
        let guid = self.guid | (u64::from(index) << 40);
        ((u128::from(SUBNET_PREFIX) << 64) | u128::from(guid)).to_be_bytes()
    }

    pub(crate) fn path_mask(&self) -> u32 {
        (1 << self.lmc) - 1
    }

    pub(crate) fn has_lid(&self, lid: u32) -> bool {
        lid & !self.path_mask() == self.get(Reg::Lid)
    }
}
