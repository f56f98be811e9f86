// SPDX-License-Identifier: GPL-2.0

//! Reliable connections: sends, RDMA writes and RDMA reads.
//!
//! A message moves in one step or not at all. It needs a route in each direction, and QPs that agree on each other's
//! LID, number, partition and PSN, so a connection manager that got one of those wrong is found out.

use super::memory::Right;
use super::qp::{at, Qp, State, Transport};
use super::queue::{event, event_about};
use super::work::{self, opcode, Received, Send, Syndrome, MAX_MESSAGE, SEGMENT};
use super::Hca;
use crate::bytes::Fields;
use crate::fabric::Fabric;
use crate::mad::pkeys_match;
use std::time::Duration;

/// The LRH, BTH and ICRC of each packet.
const HEADERS: usize = 24;
const REMOTE_READ: u8 = 0x80;
const REMOTE_WRITE: u8 = 0x40;
const RETRY_FOR_EVER: u8 = 7;
/// The longest wait that a responder can ask for when it has no receive.
const RNR_WAIT: Duration = Duration::from_micros(655_360);

struct Request {
    slid: u16,
    dlid: u16,
    source_qp: u32,
    dest_qp: u32,
    pkey: u16,
    psn: u32,
    packets: u32,
    send: Send,
    /// The key and address of an RDMA operation.
    remote: Option<(u32, u64)>,
    data: Vec<u8>,
    length: usize,
}

/// Why a message did not move.
enum Stall {
    Unanswered,
    NoReceive,
    Failed(Syndrome),
}

/// Carries out every connected send that can be, on all HCAs.
pub fn run_connected(hcas: &mut [Hca], fabric: &mut Fabric) {
    for from in 0..hcas.len() {
        for number in std::mem::take(&mut hcas[from].context.busy) {
            while let Some(request) = hcas[from].next_request(fabric, number) {
                let outcome = request
                    .map_err(Stall::Failed)
                    .and_then(|request| exchange(hcas, from, fabric, &request));
                let outcome = match outcome {
                    Ok(length) => Ok(length),
                    Err(stall) => match hcas[from].give_up(number, stall, fabric.now()) {
                        Some(syndrome) => Err(syndrome),
                        None => {
                            hcas[from].context.busy.insert(number);
                            break;
                        }
                    },
                };
                hcas[from].finish_send(number, outcome);
            }
        }
    }
}

/// Takes a request to its responder and the answer back, and returns the message's length.
fn exchange(
    hcas: &mut [Hca],
    from: usize,
    fabric: &mut Fabric,
    request: &Request,
) -> Result<usize, Stall> {
    let port = hcas[from].port;
    let to = fabric.carry(port, request.dlid, 0, 0);
    let to = to.filter(|&to| fabric.carry(hcas[to].port, request.slid, 0, 0) == Some(from));
    let to = to.ok_or(Stall::Unanswered)?;
    let reply = hcas[to].respond(fabric, request)?;
    for (port, lid, data) in [
        (port, request.dlid, &request.data),
        (hcas[to].port, request.slid, &reply),
    ] {
        let packets = if data.is_empty() {
            1
        } else {
            request.packets as usize
        };
        fabric.carry(
            port,
            lid,
            packets as u64,
            (data.len() + packets * HEADERS) as u64,
        );
    }
    hcas[from].accept(request, &reply)?;
    Ok(request.length)
}

impl Qp {
    /// How long a send may go on failing in this way; `None` is for ever.
    fn patience(&self, stall: &Stall) -> Option<Duration> {
        let (timeout, retries) = (
            self.context[at::ACK_TIMEOUT] >> 3,
            self.context[at::RETRIES] & 7,
        );
        let rnr_retries = self.context[at::RNR_RETRIES] >> 5;
        match stall {
            Stall::Unanswered => (timeout != 0)
                .then(|| Duration::from_nanos(4096 << timeout) * (u32::from(retries) + 1)),
            Stall::NoReceive => {
                (rnr_retries != RETRY_FOR_EVER).then(|| RNR_WAIT * rnr_retries.into())
            }
            Stall::Failed(_) => Some(Duration::ZERO),
        }
    }

    fn expects(&self, request: &Request, pkey: u16) -> bool {
        self.transport == Transport::Reliable
            && self.can_receive()
            && self.context.be16(at::REMOTE_LID) == request.slid
            && self.context.be24(at::REMOTE_QP) == request.source_qp
            && self.context.be24(at::RECEIVE_PSN) == request.psn
            && pkeys_match(pkey, request.pkey)
    }
}

impl Hca {
    fn next_request(&self, fabric: &Fabric, number: u32) -> Option<Result<Request, Syndrome>> {
        let (qp, send) = self
            .next_send(number)
            .filter(|(qp, _)| qp.transport == Transport::Reliable)?;
        Some(self.build_request(fabric, number, qp, send))
    }

    fn build_request(
        &self,
        fabric: &Fabric,
        number: u32,
        qp: &Qp,
        send: &Send,
    ) -> Result<Request, Syndrome> {
        let (remote, segments) = match send.opcode {
            opcode::SEND | opcode::SEND_IMMEDIATE => send.split(0)?,
            opcode::RDMA_WRITE | opcode::RDMA_WRITE_IMMEDIATE | opcode::RDMA_READ => {
                send.split(SEGMENT)?
            }
            _ => return Err(Syndrome::LocalOperation),
        };
        let reading = send.opcode == opcode::RDMA_READ;
        let data = if reading {
            Vec::new()
        } else {
            self.gather(qp, segments)?
        };
        let length = if reading {
            work::capacity(segments)
        } else {
            data.len()
        };
        if length > MAX_MESSAGE {
            return Err(Syndrome::LocalLength);
        }
        Ok(Request {
            slid: fabric
                .port(self.port)
                .source_lid(qp.context[at::PATH_BITS].into()),
            dlid: qp.context.be16(at::REMOTE_LID),
            source_qp: number,
            dest_qp: qp.context.be24(at::REMOTE_QP),
            pkey: fabric.pkey(self.port, qp.pkey_index()),
            psn: qp.context.be24(at::SEND_PSN),
            packets: length.div_ceil(128 << (qp.context[at::MTU] >> 5)).max(1) as u32,
            send: send.clone(),
            remote: (!remote.is_empty()).then(|| (remote.be32(8), remote.be64(0))),
            data,
            length,
        })
    }

    /// The responder's side. Returns the data of an RDMA read.
    fn respond(&mut self, fabric: &Fabric, request: &Request) -> Result<Vec<u8>, Stall> {
        let (number, immediate) = (request.dest_qp, request.send.immediate());
        let qp = self.context.qps.get_mut(&number);
        let qp = qp.filter(|qp| qp.expects(request, fabric.pkey(self.port, qp.pkey_index())));
        let qp = qp.ok_or(Stall::Unanswered)?;
        let needs_receive = request.remote.is_none() || immediate.is_some();
        if needs_receive && qp.receives.is_empty() {
            return Err(Stall::NoReceive);
        }
        qp.advance_psn(at::RECEIVE_PSN, request.packets);
        if !std::mem::replace(&mut qp.established, true) && qp.state == State::ReadyToReceive {
            self.report(&event_about(event::COMMUNICATION_ESTABLISHED, number));
        }

        let Some(reply) = self.rdma(request) else {
            self.report(&event_about(event::ACCESS_ERROR, number));
            self.fail_qp(number);
            return Err(Stall::Failed(Syndrome::RemoteAccess));
        };
        if needs_receive {
            let received = Received {
                length: request.length,
                source_qp: request.source_qp,
                slid: request.slid,
                immediate,
                by_rdma: request.remote.is_some(),
                solicited: request.send.solicited(),
                ..Received::default()
            };
            let data = if received.by_rdma {
                &[][..]
            } else {
                &request.data
            };
            self.finish_receive(number, data, &received)
                .map_err(|syndrome| match syndrome {
                    Syndrome::LocalLength => Stall::Failed(Syndrome::RemoteInvalidRequest),
                    _ => Stall::Failed(Syndrome::RemoteOperation),
                })?;
        }
        Ok(reply)
    }

    /// Does the RDMA part of a request, if it has one. `None` is an access error.
    fn rdma(&self, request: &Request) -> Option<Vec<u8>> {
        let Some((key, address)) = request.remote.filter(|_| request.length > 0) else {
            return Some(Vec::new());
        };
        let qp = self.context.qps.get(&request.dest_qp)?;
        let (at, allows) = (qp.pointer(key, address), |right| {
            qp.context[at::REMOTE_RIGHTS] & right != 0
        });
        match request.send.opcode {
            opcode::RDMA_READ => {
                allows(REMOTE_READ).then(|| self.read(at, request.length, Right::RemoteRead))?
            }
            _ => allows(REMOTE_WRITE)
                .then(|| self.write(at, &request.data, Right::RemoteWrite))?
                .map(|()| Vec::new()),
        }
    }

    /// The requester's side of an answered request.
    fn accept(&mut self, request: &Request, reply: &[u8]) -> Result<(), Stall> {
        let number = request.source_qp;
        self.context
            .qps
            .entry(number)
            .and_modify(|qp| qp.advance_psn(at::SEND_PSN, request.packets));
        if let Some(qp) = self.context.qps.get(&number).filter(|_| !reply.is_empty()) {
            let (_, segments) = request.send.split(SEGMENT).map_err(Stall::Failed)?;
            self.scatter(qp, segments, reply).map_err(Stall::Failed)?;
        }
        self.counts.rc_messages += 1;
        self.counts.rc_bytes += request.length as u64;
        Ok(())
    }

    /// The error with which a stalled send ends, once its retries would have run out.
    fn give_up(&mut self, number: u32, stall: Stall, now: Duration) -> Option<Syndrome> {
        let qp = self.context.qps.get_mut(&number)?;
        let waited = now - *qp.stalled.get_or_insert(now);
        (waited >= qp.patience(&stall)?).then_some(match stall {
            Stall::Unanswered => Syndrome::RetriesExceeded,
            Stall::NoReceive => Syndrome::RnrRetriesExceeded,
            Stall::Failed(syndrome) => syndrome,
        })
    }
}
