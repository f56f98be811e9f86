// SPDX-License-Identifier: GPL-2.0

//! Reliable connections: sends, RDMA writes and RDMA reads.
//!
//! A message moves in one step or not at all. It needs a route in each direction, and QPs that agree on each other's
//! LID, number, partition and PSN, so a connection manager that got one of those wrong is found out.

use super::memory::Right;
use super::qp::{Attributes, Qp, State, Transport};
use super::work::{self, Remote, Send, Syndrome, Work, MAX_MESSAGE};
use super::{queue::Event, receive::Received, Engine, Hca};
use crate::bytes::LOW_24;
use crate::fabric::Fabric;
use crate::mad::pkeys_match;
use crate::topology::End;
use std::time::Duration;

/// The LRH, BTH and ICRC of each packet.
const HEADERS: usize = 24;
const RETRY_FOR_EVER: u8 = 7;
/// The longest wait that a responder can ask for when it has no receive.
const RNR_WAIT: Duration = Duration::from_micros(655_360);

struct Request {
    from: End,
    slid: u16,
    dlid: u16,
    source_qp: u32,
    dest_qp: u32,
    pkey: u16,
    psn: u32,
    packets: u32,
    send: Send,
    remote: Option<Remote>,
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
        for number in std::mem::take(&mut hcas[from].engine.resources.busy) {
            while let Some(request) = hcas[from].engine.next_request(fabric, number) {
                let outcome = request
                    .map_err(Stall::Failed)
                    .and_then(|request| exchange(hcas, from, fabric, &request));
                let outcome = match outcome {
                    Ok(length) => Ok(length),
                    Err(stall) => match hcas[from].engine.give_up(number, stall, fabric.now()) {
                        Some(syndrome) => Err(syndrome),
                        None => {
                            hcas[from].engine.resources.busy.insert(number);
                            break;
                        }
                    },
                };
                hcas[from].engine.finish_send(number, outcome);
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
    let near = request.from;
    let far = fabric.carry(near, request.dlid, 0, 0);
    let far = far.filter(|&far| fabric.carry(far, request.slid, 0, 0) == Some(near));
    let (far, to) =
        (far.and_then(|far| Some((far, fabric.hca_at(far)?)))).ok_or(Stall::Unanswered)?;
    let reply = hcas[to].engine.respond(fabric, far, request)?;
    for (port, lid, data) in [
        (near, request.dlid, &request.data),
        (far, request.slid, &reply),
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
    hcas[from].engine.accept(request, &reply)?;
    Ok(request.length)
}

impl Qp {
    /// How long a send may go on failing in this way; `None` is for ever.
    fn patience(&self, stall: &Stall) -> Option<Duration> {
        let Attributes {
            ack_timeout: timeout,
            retries,
            rnr_retries,
            ..
        } = self.attributes;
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
            && self.attributes.remote_lid == request.slid
            && self.attributes.remote_qp == request.source_qp
            && self.receive_psn == request.psn
            && pkeys_match(pkey, request.pkey)
    }
}

impl Engine {
    fn next_request(&mut self, fabric: &Fabric, number: u32) -> Option<Result<Request, Syndrome>> {
        let ready = self.start_send(number);
        let qp = self.resources.qps.get(&number);
        let qp = qp.filter(|qp| ready && qp.transport == Transport::Reliable)?;
        Some(self.build_request(fabric, number, qp, qp.sends.front()?))
    }

    fn build_request(
        &self,
        fabric: &Fabric,
        number: u32,
        qp: &Qp,
        send: &Send,
    ) -> Result<Request, Syndrome> {
        let remote = match send.work {
            Work::Message { .. } => None,
            Work::Write(remote) | Work::Read(remote) => Some(remote),
            _ => return Err(Syndrome::LocalOperation),
        };
        let (reading, segments) = (matches!(send.work, Work::Read(_)), &send.segments);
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
        let from = self.port_of(qp);
        Ok(Request {
            from,
            slid: fabric.port(from).source_lid(qp.attributes.path_bits.into()),
            dlid: qp.attributes.remote_lid,
            source_qp: number,
            dest_qp: qp.attributes.remote_qp,
            pkey: fabric.pkey(from, qp.attributes.pkey_index),
            psn: qp.send_psn,
            packets: length.div_ceil(128 << qp.attributes.mtu).max(1) as u32,
            send: send.clone(),
            remote,
            data,
            length,
        })
    }

    /// The responder's side. Returns the data of an RDMA read.
    fn respond(&mut self, fabric: &Fabric, port: End, request: &Request) -> Result<Vec<u8>, Stall> {
        let (number, immediate) = (request.dest_qp, request.send.immediate);
        let has_receive = self.next_receive(number).is_some();
        let is_expected = self.resources.qps.get(&number).is_some_and(|qp| {
            let pkey = fabric.pkey(port, qp.attributes.pkey_index);
            self.port_of(qp) == port && qp.expects(request, pkey)
        });
        let qp = self.resources.qps.get_mut(&number).filter(|_| is_expected);
        let qp = qp.ok_or(Stall::Unanswered)?;
        let needs_receive = request.remote.is_none() || immediate.is_some();
        if needs_receive && !has_receive {
            return Err(Stall::NoReceive);
        }
        qp.receive_psn = (qp.receive_psn + request.packets) & LOW_24;
        let pd = qp.attributes.pd;
        if !std::mem::replace(&mut qp.established, true) && qp.state == State::ReadyToReceive {
            self.raise(Event::Established(number));
        }

        let invalidated = match request.send.work {
            Work::Message { invalidate } => invalidate,
            _ => None,
        };
        let freed = invalidated.map_or(Some(()), |key| self.resources.regions.invalidate(key, pd));
        let Some(reply) = freed.and_then(|()| self.rdma(request)) else {
            self.raise(Event::AccessError(number));
            self.fail_qp(number);
            return Err(Stall::Failed(Syndrome::RemoteAccess));
        };
        if needs_receive {
            let received = Received {
                length: request.length,
                source_qp: request.source_qp,
                slid: request.slid,
                immediate,
                invalidated,
                by_rdma: request.remote.is_some(),
                solicited: request.send.solicited,
                ..Received::default()
            };
            let data = if received.by_rdma {
                &[][..]
            } else {
                &request.data
            };
            self.finish_receive(number, data, received)
                .map_err(|syndrome| match syndrome {
                    Syndrome::LocalLength => Stall::Failed(Syndrome::RemoteInvalidRequest),
                    _ => Stall::Failed(Syndrome::RemoteOperation),
                })?;
        }
        Ok(reply)
    }

    /// Does the RDMA part of a request, if it has one. `None` is an access error.
    fn rdma(&self, request: &Request) -> Option<Vec<u8>> {
        let Some(Remote { key, address }) = request.remote.filter(|_| request.length > 0) else {
            return Some(Vec::new());
        };
        let qp = self.resources.qps.get(&request.dest_qp)?;
        let (at, allows) = (qp.pointer(key, address), qp.attributes);
        match request.send.work {
            Work::Read(_) => {
                (allows.remote_read).then(|| self.read(at, request.length, Right::RemoteRead))?
            }
            _ => (allows.remote_write)
                .then(|| self.write(at, &request.data, Right::RemoteWrite))?
                .map(|()| Vec::new()),
        }
    }

    /// The requester's side of an answered request.
    fn accept(&mut self, request: &Request, reply: &[u8]) -> Result<(), Stall> {
        let number = request.source_qp;
        self.resources
            .qps
            .entry(number)
            .and_modify(|qp| qp.send_psn = (qp.send_psn + request.packets) & LOW_24);
        if let Some(qp) = self
            .resources
            .qps
            .get(&number)
            .filter(|_| !reply.is_empty())
        {
            self.scatter(qp, &request.send.segments, reply)
                .map_err(Stall::Failed)?;
        }
        self.counts.rc_messages += 1;
        self.counts.rc_bytes += request.length as u64;
        Ok(())
    }

    /// The error with which a stalled send ends, once its retries would have run out.
    fn give_up(&mut self, number: u32, stall: Stall, now: Duration) -> Option<Syndrome> {
        let qp = self.resources.qps.get_mut(&number)?;
        let waited = now - *qp.stalled.get_or_insert(now);
        (waited >= qp.patience(&stall)?).then_some(match stall {
            Stall::Unanswered => Syndrome::RetriesExceeded,
            Stall::NoReceive => Syndrome::RnrRetriesExceeded,
            Stall::Failed(syndrome) => syndrome,
        })
    }
}
