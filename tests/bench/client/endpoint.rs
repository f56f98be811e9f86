// SPDX-License-Identifier: GPL-2.0

//! Clients and servers that do little but make system calls.

use conformance::batch::{self, Vector};
use conformance::loopback::Port;
use conformance::mad::{class, method, Mad, MAD_LEN};
use conformance::process::Process;
use conformance::umad::{AgentId, Header, Umad, HEADER_LEN};
use conformance::Registration;
use std::{mem::offset_of, time::Duration};

pub const RECORD_LEN: usize = HEADER_LEN + MAD_LEN;
/// A LID that no port has, so that requests to it stay outstanding.
pub const NOWHERE: u16 = 0xbeef;
/// A timeout that no round outlasts.
pub const LONG_MS: u32 = 600_000;

const METHOD: usize = HEADER_LEN + 3;
const LOW_TID: usize = HEADER_LEN + 12;

/// Opens a blocking file with one agent.
pub fn open(port: &Port, wanted: Registration) -> (Umad, AgentId) {
    let umad = Umad::open_plain(port, 0);
    let id = umad.agent(wanted);
    (umad, id)
}

/// Answers each Get of a class, by `read` and `write`.
pub fn serve(port: &Port, class: u8) -> Process {
    serve_after(port, class, || ())
}

/// The same, with some `work` before each answer.
pub fn serve_after(port: &Port, class: u8, work: impl Fn()) -> Process {
    let (umad, _) = open(port, Registration::server(class, &[method::GET]));
    let mut record = [0; RECORD_LEN];
    Process::looping(move || {
        umad.read(&mut record).unwrap();
        work();
        record[METHOD] = method::GET_RESP;
        umad.write(&record).unwrap();
    })
}

/// Answers each vendor Get, in batches of up to `window`.
pub fn serve_batches(port: &Port, window: u32) -> Process {
    let (umad, _) = open(port, Registration::server(class::VENDOR, &[method::GET]));
    let mut records = vec![0; window as usize * RECORD_LEN];
    let mut vectors = vectors(&mut records);
    Process::looping(|| {
        let count = umad.batch(batch::RECEIVE, &mut vectors).unwrap();
        for vector in &mut vectors[..count] {
            vector.bytes()[METHOD] = method::GET_RESP;
        }
        let sent = umad.batch(batch::SEND, &mut vectors[..count]).unwrap();
        assert_eq!(sent, count);
    })
}

fn vectors(records: &mut [u8]) -> Vec<Vector<'_>> {
    records.chunks_mut(RECORD_LEN).map(Vector::new).collect()
}

/// Sends one MAD again and again, each time with a new transaction id.
pub struct Client {
    pub umad: Umad,
    record: Vec<u8>,
    response: [u8; RECORD_LEN],
    tid: u32,
}

impl Client {
    /// `wanted` is the agent; `header` is completed with its id.
    pub fn new(port: &Port, wanted: Registration, header: Header, mad: &Mad) -> Self {
        let (umad, AgentId(id)) = open(port, wanted);
        Self::on(umad, Header { id, ..header }, mad)
    }

    /// For a file that already has the agent of `header`.
    pub fn on(umad: Umad, header: Header, mad: &Mad) -> Self {
        Self {
            umad,
            record: header.record(mad),
            response: [0; RECORD_LEN],
            tid: 0,
        }
    }

    /// For `mad` as a request to `lid`.
    pub fn asking(port: &Port, lid: u16, mad: &Mad) -> Self {
        let qp = class::qp(mad.class());
        let header = AgentId(0).to(lid, qp).waiting(LONG_MS, 0);
        Self::new(port, Registration::client(qp), header, mad)
    }

    /// For Gets of a class.
    pub fn getting(port: &Port, lid: u16, class: u8) -> Self {
        Self::asking(port, lid, &Mad::new(class, method::GET))
    }

    pub fn aim(&mut self, lid: u16) {
        put(&mut self.record, offset_of!(Header, lid), lid.to_be_bytes());
    }

    #[inline]
    pub fn set_timeout(&mut self, ms: u32) {
        let at = offset_of!(Header, timeout_ms);
        put(&mut self.record, at, ms.to_ne_bytes());
    }

    #[inline]
    pub fn send(&mut self) {
        self.tid += 1;
        put(&mut self.record, LOW_TID, self.tid.to_be_bytes());
        self.umad.write(&self.record).unwrap();
    }

    #[inline]
    pub fn receive(&mut self) {
        self.umad.read(&mut self.response).unwrap();
        check(&self.response);
    }

    /// Tells whether a response has come in time.
    pub fn receive_within(&mut self, wait: Duration) -> bool {
        let came = self.umad.poll(libc::POLLIN, wait) != 0;
        came.then(|| self.receive()).is_some()
    }

    /// Gets `count` responses, with up to `window` requests outstanding.
    pub fn exchange(&mut self, count: u32, window: u32) {
        let ahead = window.min(count);
        (0..ahead).for_each(|_| self.send());
        for _ in ahead..count {
            self.receive();
            self.send();
        }
        (0..ahead).for_each(|_| self.receive());
    }

    /// The same by the batch ioctls.
    pub fn exchange_batches(&mut self, count: u32, window: u32) {
        let (count, window) = (count as usize, window as usize);
        let mut buffers = [(); 2].map(|()| self.record.repeat(window));
        let [mut requests, mut responses] = buffers.each_mut().map(|records| vectors(records));
        let (mut sent, mut received) = (0, 0);
        while received < count {
            let room = (window - (sent - received)).min(count - sent);
            for request in &mut requests[..room] {
                self.tid += 1;
                put(request.bytes(), LOW_TID, self.tid.to_be_bytes());
            }
            sent += self.umad.batch(batch::SEND, &mut requests[..room]).unwrap();
            let came = self.umad.batch(batch::RECEIVE, &mut responses).unwrap();
            for response in &mut responses[..came] {
                check(response.bytes());
            }
            received += came;
        }
    }
}

#[inline(always)]
fn put<const N: usize>(record: &mut [u8], at: usize, bytes: [u8; N]) {
    *record[at..].first_chunk_mut().unwrap() = bytes;
}

/// Neither a timeout nor a refusal may pass for a response.
#[inline(always)]
fn check(record: &[u8]) {
    assert!(record[METHOD] == method::GET_RESP && record[HEADER_LEN + 5] == 0);
}
