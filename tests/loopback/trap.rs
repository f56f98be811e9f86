// SPDX-License-Identifier: GPL-2.0

//! A driver's own agent, which sends a trap from inside `process_mad`, as hfi1's does.

use core::ptr::{self, NonNull};
use kernel::error::{from_err_ptr, to_result};
use kernel::prelude::*;
use rdma_bindings as ib;

/// Base version, class, class version and method of a LID-routed trap.
const TRAP: [u8; 4] = [1, 0x01, 1, 0x05];

/// A registered send-only agent on QP0. Like mlx4 it keeps an address handle in the MAD layer's PD,
/// and destroys that only after unregistering.
pub(crate) struct TrapAgent(NonNull<ib::ib_mad_agent>, Option<NonNull<ib::ib_ah>>);

// SAFETY: Any thread may send through an agent, or unregister it.
unsafe impl Send for TrapAgent {}

/// # Safety
///
/// `buffer` is from [`TrapAgent::send`], and is not posted.
unsafe fn free(buffer: *mut ib::ib_mad_send_buf) {
    // SAFETY: The buffer and its address handle, if it has one, are ours.
    unsafe {
        if !(*buffer).ah.is_null() {
            ib::rdma_destroy_ah_user((*buffer).ah, 0, ptr::null_mut());
        }
        ib::ib_free_send_mad(buffer);
    }
}

/// # Safety
///
/// Only the MAD layer may call it, for a [`TrapAgent`].
unsafe extern "C" fn sent(_: *mut ib::ib_mad_agent, wc: *mut ib::ib_mad_send_wc) {
    // SAFETY: The completion hands back a buffer that `send` posted.
    unsafe { free((*wc).send_buf) };
}

impl TrapAgent {
    /// # Safety
    ///
    /// `device` is registered, and stays so until the agent is dropped.
    pub(crate) unsafe fn register(device: *mut ib::ib_device, port: u32) -> Result<Self> {
        let (request, context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: The device is registered, and an agent that only sends needs no more.
        let agent = from_err_ptr(unsafe {
            ib::ib_register_mad_agent(
                device,
                port,
                ib::IB_QPT_SMI,
                request,
                0,
                Some(sent),
                None,
                context,
                0,
            )
        })?;
        let mut this = Self(NonNull::new(agent).ok_or(EINVAL)?, None);
        this.1 = NonNull::new(this.create_ah(1)?);
        Ok(this)
    }

    fn create_ah(&self, lid: u16) -> Result<*mut ib::ib_ah> {
        let agent = self.0.as_ptr();
        let mut attr: ib::rdma_ah_attr = pin_init::zeroed();
        attr.type_ = ib::RDMA_AH_ATTR_TYPE_IB;
        attr.__bindgen_anon_1.ib.dlid = lid;
        // SAFETY: The agent is registered, so its QP names a live PD.
        unsafe {
            attr.port_num = (*agent).port_num.into();
            from_err_ptr(ib::rdma_create_ah((*(*agent).qp).pd, &mut attr, 0))
        }
    }

    pub(crate) fn send(&self, sm_lid: u16) -> Result {
        let agent = self.0.as_ptr();
        // SAFETY: The agent is registered. The new buffer has 256 bytes, and is ours until posted.
        unsafe {
            let gfp = kernel::bindings::GFP_ATOMIC;
            let buffer = from_err_ptr(ib::ib_create_send_mad(agent, 0, 0, 0, 24, 232, gfp, 1))?;
            (*buffer).mad.cast::<[u8; 4]>().write(TRAP);
            self.create_ah(sm_lid)
                .and_then(|ah| {
                    (*buffer).ah = ah;
                    to_result(ib::ib_post_send_mad(buffer, ptr::null_mut()))
                })
                .inspect_err(|_| free(buffer))
        }
    }
}

impl Drop for TrapAgent {
    fn drop(&mut self) {
        // SAFETY: The agent is registered, and its handler frees every buffer.
        unsafe { ib::ib_unregister_mad_agent(self.0.as_ptr()) };
        if let Some(ah) = self.1 {
            // SAFETY: The handle is ours, and the device is still registered.
            unsafe { ib::rdma_destroy_ah_user(ah.as_ptr(), 0, ptr::null_mut()) };
        }
    }
}
