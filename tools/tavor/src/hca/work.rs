// SPDX-License-Identifier: GPL-2.0

//! Send requests, as the models decode them: running them, moving their data, and completing them.

use super::datagram::Destination;
use super::memory::{Pointer, Region, Right};
use super::qp::{Qp, State, Transport};
use super::queue::{Completed, Completion};
use super::Engine;
use crate::bytes::Fields;
use crate::fabric::Fabric;

/// Requests are made of segments of this size. Every model's data segment has a length, a key and an address.
pub const SEGMENT: usize = 16;
pub const MAX_MESSAGE: usize = 1 << 30;

const INLINE: u32 = 1 << 31;

/// Why a request failed; the value is the completion's syndrome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    LocalLength = 0x01,
    LocalOperation = 0x02,
    LocalProtection = 0x04,
    Flushed = 0x05,
    Bind = 0x06,
    RemoteInvalidRequest = 0x12,
    RemoteAccess = 0x13,
    RemoteOperation = 0x14,
    RetriesExceeded = 0x15,
    RnrRetriesExceeded = 0x16,
}

/// Memory at the other end of a connection.
#[derive(Clone, Copy)]
pub struct Remote {
    pub key: u32,
    pub address: u64,
}

impl Remote {
    /// Reads the segment that every model has for this.
    pub fn parse(segment: &[u8]) -> Self {
        Self {
            key: segment.be32(8),
            address: segment.be64(0),
        }
    }
}

/// What a send request asks for.
#[derive(Clone)]
pub enum Work {
    /// The data are a whole packet. Unless `keep_slid` is set, the card fills in the source LID.
    Packet {
        keep_slid: bool,
    },
    Datagram(Destination),
    /// A send on a connection, which may invalidate one of the responder's keys.
    Message {
        invalidate: Option<u32>,
    },
    Write(Remote),
    Read(Remote),
    /// Fast registration under this key.
    Register(u32, Region),
    Invalidate(u32),
    /// The driver itself moves a key to a domain, and registers a program's memory under it or leaves it free.
    HandOver {
        key: u32,
        pd: u32,
        region: Option<Region>,
    },
    Nothing,
    /// The request makes no sense, and fails in its turn.
    Malformed(Syndrome),
}

#[derive(Clone)]
pub struct Send {
    /// What the completion names the request by.
    pub id: u32,
    /// The card's own opcode, for the completion.
    pub opcode: u8,
    pub work: Work,
    pub signalled: bool,
    pub solicited: bool,
    pub immediate: Option<u32>,
    /// The data segments and inline segments.
    pub segments: Vec<u8>,
    /// If this request fails, the driver makes up the completion of the next one, as a Tavor's does within a chain.
    pub chained: bool,
}

/// How many bytes a scatter list holds.
pub fn capacity(segments: &[u8]) -> usize {
    segments
        .chunks_exact(SEGMENT)
        .map(|segment| segment.be32(0) as usize)
        .sum()
}

fn segment_pointer(qp: &Qp, segment: &[u8]) -> Pointer {
    qp.pointer(segment.be32(4), segment.be64(8))
}

impl Engine {
    /// Queues the requests that a doorbell has announced, and runs those that can run.
    pub(super) fn post_sends(&mut self, fabric: &mut Fabric, number: u32, sends: Vec<Send>) {
        let state = self.qp_state(number);
        if matches!(state, State::Reset | State::Init | State::ReadyToReceive) {
            self.refuse(format_args!("a send on QP {number:#x} in state {state:?}"));
        }
        if let Some(qp) = self.resources.qps.get_mut(&number) {
            qp.sends.extend(sends);
        }
        self.run_sends(fabric, number);
    }

    /// Sends a QP's datagrams. Connected sends involve two HCAs, and are left to [`super::run_connected`].
    pub(super) fn run_sends(&mut self, fabric: &mut Fabric, number: u32) {
        self.flush(number);
        while self.start_send(number) {
            let qp = &self.resources.qps[&number];
            if qp.transport == Transport::Reliable {
                self.resources.busy.insert(number);
                return;
            }
            let port = self.port_of(qp);
            match self.build_datagram(fabric, number, qp, &qp.sends[0]) {
                Ok(packet) => {
                    self.finish_send(number, Ok(packet.payload.len()));
                    match self.wire_number(number) {
                        0 | 1 => self.counts.mads_sent += 1,
                        _ => self.counts.ud_sent += 1,
                    }
                    fabric.send(port, packet);
                }
                Err(syndrome) => self.finish_send(number, Err(syndrome)),
            }
        }
    }

    /// Whether a QP has a send that needs the wire and may run now. Requests before it that need no wire are done.
    pub(super) fn start_send(&mut self, number: u32) -> bool {
        let name = self.wire_number(number);
        while !self.controls.held.contains(&name) {
            let resources = &mut self.resources;
            let qp = (resources.qps.get(&number)).filter(|qp| qp.state == State::ReadyToSend);
            let Some((qp, send)) = qp.and_then(|qp| Some((qp, qp.sends.front()?))) else {
                break;
            };
            if self.controls.failing.remove(&name) {
                self.fail_send(number, Syndrome::LocalOperation);
                break;
            }
            let (regions, pd) = (&mut resources.regions, qp.attributes.pd);
            let done = match &send.work {
                Work::Register(key, region) => {
                    self.counts.fast_registrations += 1;
                    regions.register(*key, pd, region.clone())
                }
                Work::HandOver { key, pd, region } => regions.hand_over(*key, *pd).and_then(|()| {
                    (region.clone()).map_or(Some(()), |region| regions.register(*key, *pd, region))
                }),
                Work::Invalidate(key) => regions.invalidate(*key, pd),
                Work::Nothing => Some(()),
                &Work::Malformed(syndrome) => {
                    self.finish_send(number, Err(syndrome));
                    break;
                }
                _ => return true,
            };
            self.finish_send(number, done.map(|()| 0).ok_or(Syndrome::Bind));
        }
        false
    }

    pub(super) fn gather(&self, qp: &Qp, mut segments: &[u8]) -> Result<Vec<u8>, Syndrome> {
        let mut data = Vec::new();
        while segments.len() >= SEGMENT {
            let length = (segments.be32(0) & !INLINE) as usize;
            if data.len() + length > MAX_MESSAGE {
                return Err(Syndrome::LocalLength);
            }
            if segments.be32(0) & INLINE == 0 {
                let part = self.read(segment_pointer(qp, segments), length, Right::Local);
                data.extend(part.ok_or(Syndrome::LocalProtection)?);
                segments = &segments[SEGMENT..];
            } else {
                data.extend(
                    segments
                        .get(4..4 + length)
                        .ok_or(Syndrome::LocalOperation)?,
                );
                segments = &segments[(4 + length).next_multiple_of(SEGMENT)..];
            }
        }
        Ok(data)
    }

    pub(super) fn scatter(
        &self,
        qp: &Qp,
        segments: &[u8],
        mut data: &[u8],
    ) -> Result<(), Syndrome> {
        for segment in segments.chunks_exact(SEGMENT) {
            let (part, rest) = data.split_at(data.len().min(segment.be32(0) as usize));
            self.write(segment_pointer(qp, segment), part, Right::LocalWrite)
                .ok_or(Syndrome::LocalProtection)?;
            data = rest;
        }
        data.is_empty().then_some(()).ok_or(Syndrome::LocalLength)
    }

    /// Completes a QP's first send, with the length that it moved or the reason that it failed.
    pub(super) fn finish_send(&mut self, number: u32, outcome: Result<usize, Syndrome>) {
        match outcome {
            Ok(length) => drop(self.complete_send(number, Ok(length))),
            Err(syndrome) => {
                // Retries run out when the fabric or the peer fails, through no fault of this driver's.
                if !matches!(
                    syndrome,
                    Syndrome::RetriesExceeded | Syndrome::RnrRetriesExceeded
                ) {
                    self.refuse(format_args!("a send on QP {number:#x}: {syndrome:?}"));
                }
                self.fail_send(number, syndrome);
            }
        }
    }

    /// Fails a QP's first send. That ends a connection, but stops only the send queue of another QP.
    fn fail_send(&mut self, number: u32, syndrome: Syndrome) {
        let state = match self.resources.qps.get(&number).map(|qp| qp.transport) {
            Some(Transport::Reliable) => State::Error,
            _ => State::SendError,
        };
        self.set_state(number, state);
        self.counts.error_completions += 1;
        self.complete_send(number, Err(syndrome));
        self.flush(number);
    }

    pub(super) fn flush_sends(&mut self, number: u32) {
        while self.complete_send(number, Err(Syndrome::Flushed)).is_some() {}
    }

    fn complete_send(&mut self, number: u32, outcome: Result<usize, Syndrome>) -> Option<()> {
        let delay = self.controls.delays.get(&self.wire_number(number));
        let due = self.now + delay.copied().unwrap_or_default();
        let qp = self.resources.qps.get_mut(&number)?;
        let send = qp.sends.pop_front()?;
        qp.stalled = None;
        if outcome.is_err() && send.chained {
            while qp.sends.pop_front().is_some_and(|send| send.chained) {}
        }
        if outcome.is_err() || send.signalled {
            let completion = Completion {
                qp: number,
                id: send.id,
                of: Completed::Send {
                    opcode: send.opcode,
                },
                outcome,
            };
            qp.unreported.push_back((due, completion));
        }
        self.report_sends(number);
        Some(())
    }

    /// Hands the driver the completions of a QP's sends, in order, as far as they are due.
    pub(super) fn report_sends(&mut self, number: u32) {
        while let Some(qp) = self.resources.qps.get_mut(&number) {
            let Some(&(_, completion)) = qp.unreported.front().filter(|(due, _)| *due <= self.now)
            else {
                break;
            };
            qp.unreported.pop_front();
            let cq = qp.attributes.send_cq;
            self.push_completion(cq, &completion);
        }
    }
}
