// SPDX-License-Identifier: GPL-2.0

//! Queue pairs and completion queues, as hardware keeps them.
//!
//! As on a real adapter, a work request holds its slot until its completion has been polled, and an
//! unsignalled send until a later completion has.

use crate::abi::{Meta, Reg};
use crate::network::State;
use crate::ring::Ring;
use crate::strict::Uses;
use crate::verbs::{Interrupt, QpHandle};
use crate::wire::{Buffer, SendRequest};
use kernel::prelude::*;
use rdma_bindings as ib;

/// Names a QP within its network.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct QpId {
    pub(crate) port: u32,
    pub(crate) qpn: u32,
}

pub(crate) struct Completion {
    pub(crate) qp: QpId,
    pub(crate) wr_id: u64,
    /// How many send slots polling it frees; 0 for a receive.
    pub(crate) sends: u32,
    pub(crate) meta: Meta,
}

pub(crate) struct Cq {
    pub(crate) entries: Ring<Completion>,
    pub(crate) interrupt: Interrupt,
    /// It has failed, and loses every completion.
    pub(crate) is_broken: bool,
}

pub(crate) struct Receive {
    pub(crate) wr_id: u64,
    pub(crate) buffer: Buffer,
}

pub(crate) struct Qp {
    pub(crate) handle: QpHandle,
    pub(crate) state: ib::ib_qp_state,
    pub(crate) qkey: u32,
    pub(crate) pkey_index: u16,
    pub(crate) signal_all: bool,
    pub(crate) send_cq: u32,
    pub(crate) recv_cq: u32,
    pub(crate) cap: ib::ib_qp_cap,
    /// Slots in use.
    pub(crate) sends: u32,
    pub(crate) recvs: u32,
    /// Sends since the last one that made a completion.
    pub(crate) unsignalled: u32,
    pub(crate) posted: Ring<Receive>,
    /// Send completions that a stall holds back.
    pub(crate) held: Ring<(Completion, Uses)>,
}

pub(crate) const SUCCESS: u32 = ib::IB_WC_SUCCESS;
pub(crate) const FLUSHED: u32 = ib::IB_WC_WR_FLUSH_ERR;

impl State {
    pub(crate) fn qp(&mut self, id: QpId) -> Result<&mut Qp> {
        self.port(id.port)?.qp(id.qpn)
    }

    /// Counts a queue's overrun, and gives the error for it.
    pub(crate) fn overrun(&mut self, port: u32) -> Result {
        self.port(port)?.count(Reg::Overruns);
        Err(ENOMEM)
    }

    fn complete(&mut self, cq: u32, completion: Completion) -> Result {
        let port = completion.qp.port;
        let cq = self.cq(cq)?;
        if cq.is_broken {
            return Ok(());
        }
        if !cq.entries.push(completion) {
            return self.overrun(port);
        }
        cq.interrupt.raise_if_armed();
        Ok(())
    }

    pub(crate) fn complete_receive(&mut self, id: QpId, wr_id: u64, meta: Meta) -> Result {
        let cq = self.qp(id)?.recv_cq;
        self.complete(
            cq,
            Completion {
                qp: id,
                wr_id,
                sends: 0,
                meta,
            },
        )
    }

    /// Ends a send that has taken a slot. An error makes a completion even if none was asked for.
    pub(crate) fn complete_send(
        &mut self,
        id: QpId,
        send: &SendRequest<'_>,
        status: u32,
    ) -> Result {
        let stalled = self.port(id.port)?.get(Reg::Stall) != 0;
        let qp = self.qp(id)?;
        qp.unsignalled += 1;
        if !send.signalled && !qp.signal_all && status == SUCCESS {
            return Ok(());
        }
        let sends = core::mem::take(&mut qp.unsignalled);
        let completion = Completion {
            qp: id,
            wr_id: send.wr_id,
            sends,
            meta: Meta::failed(status),
        };
        if stalled {
            qp.held.push((completion, send.uses));
            return Ok(());
        }
        let cq = qp.send_cq;
        self.complete(cq, completion)
    }

    /// Delivers the completions that a stall held back.
    pub(crate) fn end_stall(&mut self, port: u32) -> Result {
        *self.port(port)?.reg(Reg::Stall) = 0;
        for id in [0, 1].map(|qpn| QpId { port, qpn }) {
            while let Some((completion, _)) = self.qp(id).ok().and_then(|qp| qp.held.pop()) {
                let cq = self.qp(id)?.send_cq;
                self.complete(cq, completion)?;
            }
        }
        Ok(())
    }

    pub(crate) fn post_receive(&mut self, id: QpId, receive: Receive) -> Result {
        let qp = self.qp(id)?;
        if qp.state == ib::IB_QPS_RESET {
            return Err(EINVAL);
        }
        if qp.recvs >= qp.cap.max_recv_wr {
            return self.overrun(id.port);
        }
        qp.recvs += 1;
        if qp.state == ib::IB_QPS_ERR {
            return self.complete_receive(id, receive.wr_id, Meta::failed(FLUSHED));
        }
        qp.posted.push(receive);
        Ok(())
    }

    /// Takes the oldest completion, and frees the slots that it stands for.
    pub(crate) fn poll(&mut self, cq: u32) -> Option<(Completion, QpHandle)> {
        let cq = self.cq(cq).ok()?;
        let Some(completion) = cq.entries.pop() else {
            cq.interrupt.drained();
            return None;
        };
        let qp = self.qp(completion.qp).ok()?;
        match completion.sends {
            0 => qp.recvs -= 1,
            sends => qp.sends -= sends,
        }
        Some((completion, qp.handle))
    }

    pub(crate) fn set_state(&mut self, id: QpId, state: ib::ib_qp_state) -> Result {
        self.qp(id)?.state = state;
        match state {
            ib::IB_QPS_ERR => self.flush(id),
            ib::IB_QPS_RESET => self.forget(id),
            _ => Ok(()),
        }
    }

    /// Fails the posted receives, and the sends whose completions are still held.
    fn flush(&mut self, id: QpId) -> Result {
        let cq = self.qp(id)?.send_cq;
        while let Some((send, _)) = self.qp(id)?.held.pop() {
            self.complete(
                cq,
                Completion {
                    meta: Meta::failed(FLUSHED),
                    ..send
                },
            )?;
        }
        while let Some(receive) = self.qp(id)?.posted.pop() {
            self.complete_receive(id, receive.wr_id, Meta::failed(FLUSHED))?;
        }
        Ok(())
    }

    /// Discards the work requests, and the completions that have not been polled.
    fn forget(&mut self, id: QpId) -> Result {
        let qp = self.qp(id)?;
        qp.posted.retain(|_| false);
        qp.held.retain(|_| false);
        (qp.sends, qp.recvs, qp.unsignalled) = (0, 0, 0);
        for cq in [qp.send_cq, qp.recv_cq] {
            self.cq(cq)?
                .entries
                .retain(|completion| completion.qp != id);
        }
        Ok(())
    }
}

impl Meta {
    fn failed(status: u32) -> Self {
        Self {
            status,
            ..Self::default()
        }
    }
}
