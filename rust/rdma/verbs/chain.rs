// SPDX-License-Identifier: GPL-2.0

//! Send work requests that go to the driver in one call, and so ring one doorbell.

use super::{QueuePair, Target, BATCH};
use crate::sys;
use core::ptr::{null, null_mut};
use kernel::prelude::*;

/// Up to [`BATCH`] requests. What they all share is written once.
pub(super) struct Chain {
    requests: KBox<[(sys::ib_ud_wr, sys::ib_sge); BATCH]>,
    len: usize,
}

impl Chain {
    pub(super) fn new(qp: &QueuePair) -> Result<Self> {
        let mut requests = KBox::<[(sys::ib_ud_wr, sys::ib_sge); BATCH]>::zeroed(GFP_KERNEL)?;
        for (request, sge) in requests.iter_mut() {
            sge.lkey = qp.lkey;
            (request.wr.sg_list, request.wr.num_sge) = (sge, 1);
            request.wr.opcode = sys::IB_WR_SEND;
            request.wr.send_flags = sys::IB_SEND_SIGNALED as c_int;
        }
        Ok(Self { requests, len: 0 })
    }

    #[inline(always)]
    pub(super) fn is_full(&self) -> bool {
        self.len >= BATCH
    }

    /// Adds a request for the `len` bytes at `dma`, unless the chain is full.
    #[inline(always)]
    pub(super) fn push(&mut self, id: u64, dma: u64, len: u16, target: &Target) {
        let Some([earlier @ .., (request, sge)]) = self.requests.get_mut(..=self.len) else {
            return;
        };
        (sge.addr, sge.length) = (dma, len.into());
        (request.wr.next, request.wr.__bindgen_anon_1.wr_id) = (null_mut(), id);
        (request.ah, request.remote_qpn, request.remote_qkey) = (target.ah, target.qp, target.qkey);
        (request.pkey_index, request.port_num) = (target.pkey_index, target.exit_port.into());
        if let [.., (previous, _)] = earlier {
            previous.wr.next = core::ptr::from_mut(request).cast();
        }
        self.len = self.len.wrapping_add(1);
    }

    /// Posts the chain, and empties it. An error comes with the ids that the driver did not take.
    ///
    /// # Safety
    ///
    /// The memory and the address handle of each request must be valid until its completion.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        qp: &QueuePair,
    ) -> Result<(), (Error, impl Iterator<Item = u64> + '_)> {
        let requests = self.requests.get(..core::mem::take(&mut self.len));
        let requests @ [(first, _), ..] = requests.unwrap_or(&[]) else {
            return Ok(());
        };
        let (first, mut refused) = (core::ptr::from_ref(first).cast(), null());
        let errno = match qp.port().operations().post_send {
            // SAFETY: The chain is valid during the call, and the caller vouches for the rest.
            Some(post) => unsafe { post(qp.as_raw(), first, &raw mut refused) },
            None => EOPNOTSUPP.to_errno(),
        };
        if errno == 0 {
            return Ok(());
        }
        let is_taken = move |(request, _): &&(sys::ib_ud_wr, _)| {
            !refused.is_null() && !core::ptr::eq(&request.wr, refused)
        };
        // SAFETY: `push` wrote this member of the union.
        let id = |(request, _): &(sys::ib_ud_wr, _)| unsafe { request.wr.__bindgen_anon_1.wr_id };
        let ids = requests.iter().skip_while(is_taken).map(id);
        Err((Error::from_errno(errno), ids))
    }
}
