// SPDX-License-Identifier: GPL-2.0

//! `issmN`: a port announces a subnet manager while this file is open.

use kernel::{
    new_condvar, new_mutex,
    prelude::*,
    sync::{Arc, CondVar, Mutex},
};
use rdma::{device::Port, os::fops::Operations};

struct Seat {
    /// `None` once the device is removed.
    port: Option<Port>,
    is_taken: bool,
}

/// The right to be the subnet manager of a port, which one file has at a time.
#[pin_data]
pub(crate) struct SmSeat {
    #[pin]
    seat: Mutex<Seat>,
    #[pin]
    vacated: CondVar,
}

impl SmSeat {
    pub(crate) fn new(port: &Port) -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            seat <- new_mutex!(Seat { port: Some(port.clone()), is_taken: false }),
            vacated <- new_condvar!(),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Lets go of the port, and wakes those who wait for it.
    pub(crate) fn remove(&self) {
        let mut seat = self.seat.lock();
        // A device that only moves to another namespace must not keep announcing the holder.
        self.vacate(&mut seat);
        seat.port = None;
    }

    fn vacate(&self, seat: &mut Seat) {
        let was_taken = core::mem::take(&mut seat.is_taken);
        if let Some(port) = seat.port.as_ref().filter(|_| was_taken) {
            if let Err(error) = port.set_is_sm(false) {
                dev_notice!(
                    port.log(),
                    "cannot clear IsSM of port {}: {:?}\n",
                    port.number(),
                    error
                );
            }
        }
        self.vacated.notify_all();
    }
}

/// The file that holds a seat.
pub(crate) struct IssmFile(Arc<SmSeat>);

#[vtable]
impl Operations for IssmFile {
    type Node = SmSeat;

    fn open(node: &Arc<SmSeat>, may_block: bool) -> Result<Arc<Self>> {
        let file = Arc::new(Self(node.clone()), GFP_KERNEL)?;
        let mut seat = node.seat.lock();
        loop {
            let port = seat.port.as_ref().ok_or(ENXIO)?;
            if !port.is_visible() {
                return Err(EPERM);
            } else if !seat.is_taken {
                port.set_is_sm(true)?;
                seat.is_taken = true;
                return Ok(file);
            } else if !may_block {
                return Err(EAGAIN);
            } else if node.vacated.wait_interruptible(&mut seat) {
                return Err(ERESTARTSYS);
            }
        }
    }

    fn release(&self) {
        self.0.vacate(&mut self.0.seat.lock());
    }
}
