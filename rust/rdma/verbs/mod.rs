// SPDX-License-Identifier: GPL-2.0

//! The special QPs, with send and receive buffers that are mapped for DMA once.
//!
//! A driver has only ever had to support what the C MAD layer asks of these QPs: one CQ for both
//! queues, on completion vector 0, and one work request in each post. This module asks for no more,
//! except for the [`Remedy`] of a driver that is known to support it.

mod dma;
mod hardware;
mod receive;
mod send;

pub use hardware::{Alert, Failure, Remedy, Reset, Step};
pub use receive::{NoPacket, ReceiveQueue, Reception, BATCH};
pub use send::{SendDone, SendQueue, Target, Trouble};

use crate::{
    address::{Address, Ah, Arrival, GRH_SIZE},
    device::Port,
    sys,
};
use core::ptr::{null, null_mut, NonNull};
use kernel::{error::from_err_ptr, prelude::*, sync::Arc, types::Opaque};
use mad_proto::{receive::Processing, wire::Qp};

/// A protection domain.
pub struct Pd {
    raw: NonNull<sys::ib_pd>,
    port: Port,
}

// SAFETY: Verbs objects may be used and destroyed from any thread.
unsafe impl Send for Pd {}
// SAFETY: As above, and drivers do their own locking.
unsafe impl Sync for Pd {}

impl Pd {
    /// Allocates one for `port`.
    pub fn new(port: &Port) -> Result<Arc<Self>> {
        // SAFETY: The port is alive, and the name is a static C string.
        let raw = unsafe { sys::__ib_alloc_pd(port.raw_device(), 0, c"ib_core".as_char_ptr()) };
        let pd = Self {
            raw: non_null(raw)?,
            port: port.clone(),
        };
        Ok(Arc::new(pd, GFP_KERNEL)?)
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: The domain is alive, and is freed only if no QP or address handle is left in it.
        // One is left when the driver has refused to destroy it.
        unsafe {
            if sys::rdma_helper_pd_is_used(self.raw.as_ptr()) {
                let (log, number) = (self.port.log(), self.port.number());
                dev_err!(log, "Couldn't close port {}: its PD is in use\n", number);
            } else {
                sys::ib_dealloc_pd_user(self.raw.as_ptr(), null_mut());
            }
        }
    }
}

/// The sizes of a QP's queues.
#[derive(Clone, Copy)]
pub struct Depths {
    /// The send queue's.
    pub send: u32,
    /// The receive queue's.
    pub receive: u32,
}

/// QP0 or QP1 of a port, as its agents know it.
///
/// The driver's QP comes with [`Self::open`], and may be replaced while agents are registered. They
/// read `ib_mad_agent.qp` without a lock, so they get a stand-in that lasts as long as this does.
pub struct QueuePair {
    stand_in: Opaque<sys::ib_qp>,
    kind: Qp,
    depths: Depths,
    pd: Arc<Pd>,
}

// SAFETY: The stand-in is plain data, and its pointers may be used from any thread.
unsafe impl Send for QueuePair {}
// SAFETY: Nothing writes to the stand-in after `new`.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    /// Makes one that is not yet open.
    pub fn new(pd: &Arc<Pd>, kind: Qp, depths: Depths) -> Result<Arc<Self>> {
        let stand_in = Opaque::new(sys::ib_qp {
            device: pd.port.raw_device(),
            pd: pd.raw.as_ptr(),
            port: pd.port.number(),
            qp_num: kind as u32,
            qp_type: qp_type(kind),
            ..pin_init::zeroed()
        });
        let this = Self {
            stand_in,
            kind,
            depths,
            pd: pd.clone(),
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    /// The stand-in. It names the QP's device, domain, port, number and type, but takes no verbs.
    #[inline]
    pub fn as_raw(&self) -> *mut sys::ib_qp {
        self.stand_in.get()
    }

    /// Which QP it is.
    #[inline]
    pub fn kind(&self) -> Qp {
        self.kind
    }

    /// The sizes of its queues.
    pub fn depths(&self) -> Depths {
        self.depths
    }

    /// Its port.
    #[inline]
    pub fn port(&self) -> &Port {
        &self.pd.port
    }

    /// Makes an address handle for this QP. May sleep.
    pub fn ah(&self, address: &Address) -> Result<PdAh> {
        // SAFETY: Only the MAD layer can create a special QP, so this is its domain.
        unsafe { Ah::new(self.pd.raw.as_ptr(), self.port(), address) }.map(|ah| self.keep(ah))
    }

    /// Makes the address handle for a reply. May sleep.
    pub fn reply_ah(&self, to: &Arrival) -> Result<PdAh> {
        // SAFETY: As in `ah`.
        unsafe { Ah::reply(self.pd.raw.as_ptr(), self.port(), to) }.map(|ah| self.keep(ah))
    }

    fn keep(&self, ah: Ah) -> PdAh {
        let _pd = self.pd.clone();
        PdAh { ah, _pd }
    }

    /// Makes up the arrival by port `number` of a MAD of `len` bytes that never left the node.
    pub fn local_arrival(&self, number: u32, slid: u16, pkey_index: u16, len: usize) -> Arrival {
        let wc = sys::ib_wc {
            opcode: sys::IB_WC_RECV,
            byte_len: len.saturating_add(GRH_SIZE) as u32,
            qp: self.as_raw(),
            slid: slid.into(),
            pkey_index,
            port_num: number,
            ..pin_init::zeroed()
        };
        Arrival::new(self.port(), &wc, None)
    }

    /// Offers a MAD to the driver, as arriving by port `number`. May sleep.
    ///
    /// Both buffers must hold [`Port::mad_size`] bytes. `reply` should be zeroed.
    pub fn process_mad(
        &self,
        number: u32,
        arrival: &Arrival,
        mad: &[u8],
        reply: &mut [u8],
    ) -> Processing {
        let (wc, grh) = arrival.as_raw();
        // SAFETY: The completion is part of `arrival`.
        let mut wc = unsafe { *wc };
        // Drivers follow the one, and on OPA they read as much of the MAD as the other says.
        wc.qp = self.as_raw();
        wc.byte_len = wc.byte_len.min(mad.len().saturating_add(GRH_SIZE) as u32);
        let grh = if arrival.is_local() { null() } else { grh };
        // SAFETY: The completion is as it has to be, and the GRH is null or part of `arrival`.
        unsafe { self.port().process_mad(number, &wc, grh, mad, reply) }
    }
}

/// An address handle of the MAD layer's own. It keeps its domain alive, which inside ib_core a lease
/// on the port does not. Dropping it may sleep.
pub struct PdAh {
    ah: Ah,
    _pd: Arc<Pd>,
}

impl PdAh {
    /// The C handle.
    #[inline]
    pub fn as_raw(&self) -> *mut sys::ib_ah {
        self.ah.as_raw()
    }

    /// Whether it can be used on `port`.
    pub fn is_for(&self, port: &Port) -> bool {
        self.ah.is_for(port)
    }
}

/// The C name of a QP's type.
pub fn qp_type(qp: Qp) -> sys::ib_qp_type {
    match qp {
        Qp::Smi => sys::IB_QPT_SMI,
        Qp::Gsi => sys::IB_QPT_GSI,
    }
}

fn non_null<T>(raw: *mut T) -> Result<NonNull<T>> {
    NonNull::new(from_err_ptr(raw)?).ok_or(ENOMEM)
}
