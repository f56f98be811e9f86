// SPDX-License-Identifier: GPL-2.0

//! What nodes send and receive.

use mad_proto::{
    address::Source,
    engine::Policy,
    rmpp::{kind, Layout, Message, VERSION},
    wire::{class, method, Header, Mad, MAD_SIZE},
};
use zerocopy::{FromZeros, IntoBytes};

/// The memory that a received packet is charged with.
pub const FOOTPRINT: usize = 512;

/// A MAD of version 1 that is otherwise zero.
pub fn mad(class: u8, method: u8, tid: u64) -> Mad {
    let mut mad = Mad::new_zeroed();
    mad.header = Header {
        base_version: 1,
        class,
        class_version: 1,
        method,
        tid: tid.into(),
        ..Header::default()
    };
    mad
}

/// Bytes that differ from segment to segment, and from `seed` to `seed`.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let byte =
        |i: usize| ((i as u64 ^ (seed << 24)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    (0..len).map(byte).collect()
}

/// A MAD on the wire.
#[derive(Clone, Debug)]
pub struct Packet {
    pub source: Source,
    pub to: u32,
    pub mad: Mad,
}

impl Packet {
    pub fn new(from: u32, to: u32, mad: Mad) -> Self {
        let source = Source {
            lid: from,
            qp: 1,
            ..Source::default()
        };
        Self { source, to, mad }
    }

    /// The response that echoes this request with `status`.
    pub fn response(&self, status: u16) -> Self {
        let header = &self.mad.header;
        let mut mad = mad(
            header.class,
            header.method | method::RESPONSE,
            header.tid.get(),
        );
        mad.header.status.set(status);
        Self::new(self.to, self.source.lid, mad)
    }

    /// The RMPP type, status, segment number, and length or window.
    pub fn rmpp(&self) -> (u8, u8, u32, u32) {
        let rmpp = &self.mad.rmpp;
        (
            rmpp.kind,
            rmpp.status,
            rmpp.segment.get(),
            rmpp.length_or_window.get(),
        )
    }
}

/// A send buffer.
#[derive(Clone, Debug)]
pub struct Post {
    pub mad: Mad,
    /// What RMPP carries, if the engine is to run it.
    pub payload: Option<Vec<u8>>,
    pub to: u32,
    pub redirected_to: u32,
    pub timeout_ms: u32,
    pub retries: u32,
    pub policy: Policy,
    /// Its number among the posts of its node, which [`crate::Node::try_post`] fills in.
    pub serial: usize,
}

impl Post {
    /// Sends `mad` once, and expects nothing.
    pub fn new(to: u32, mad: Mad) -> Self {
        Self {
            mad,
            payload: None,
            to,
            redirected_to: 0,
            timeout_ms: 0,
            retries: 0,
            policy: Policy::default(),
            serial: 0,
        }
    }

    pub fn waiting(mut self, timeout_ms: u32, retries: u32) -> Self {
        (self.timeout_ms, self.retries) = (timeout_ms, retries);
        self
    }

    pub fn carrying(mut self, payload: Vec<u8>) -> Self {
        self.payload = Some(payload);
        self
    }

    pub fn with_policy(mut self, redirect: bool, back_off: bool, deadline_ms: u32) -> Self {
        self.policy = Policy {
            redirect,
            back_off,
            deadline_ms,
        };
        self
    }

    pub fn layout(&self) -> Option<Layout> {
        let headers = class::data_offset(self.mad.header.class);
        Some(Layout::new(MAD_SIZE, headers, self.payload.as_ref()?.len()).unwrap())
    }

    /// Segment `number` of the payload.
    pub fn segment(&self, number: u32) -> Mad {
        let mut mad = self.mad.clone();
        (mad.rmpp.version, mad.rmpp.kind) = (VERSION, kind::DATA);
        let layout = self.layout().unwrap();
        assert!(
            (1..=layout.count()).contains(&number),
            "no segment {number}"
        );
        layout.mark(&mut mad.rmpp, number);
        let room = &mut mad.as_mut_bytes()[class::data_offset(self.mad.header.class)..];
        let mut chunks = self.payload.as_ref().unwrap().chunks(room.len());
        let data = chunks.nth(number as usize - 1).unwrap_or_default();
        room[..data.len()].copy_from_slice(data);
        mad
    }
}

/// A received message.
#[derive(Debug)]
pub struct Segments {
    pub first: Packet,
    /// What follows the headers, in all segments.
    pub payload: Vec<u8>,
}

impl From<Packet> for Segments {
    fn from(first: Packet) -> Self {
        let payload = first.mad.as_bytes()[class::data_offset(first.mad.header.class)..].to_vec();
        Self { first, payload }
    }
}

thread_local! {
    /// The memory that the reassemblers of this thread's nodes have left between them.
    pub static HOST_MEMORY: std::cell::Cell<usize> = const { std::cell::Cell::new(usize::MAX / 2) };
}

impl Message for Segments {
    fn mad(&self) -> &Mad {
        &self.first.mad
    }

    fn mad_size(&self) -> usize {
        MAD_SIZE
    }

    fn footprint(&self) -> usize {
        FOOTPRINT
    }

    fn reserve(bytes: usize, spare: usize) -> bool {
        let fits = bytes + spare <= HOST_MEMORY.get();
        HOST_MEMORY.set(HOST_MEMORY.get() - if fits { bytes } else { 0 });
        fits
    }

    fn unreserve(bytes: usize) {
        HOST_MEMORY.set(HOST_MEMORY.get() + bytes);
    }

    fn append(&mut self, segment: Self) {
        self.payload.extend_from_slice(&segment.payload);
    }

    fn set_len(&mut self, len: usize) {
        let len = len - class::data_offset(self.first.mad.header.class);
        assert!(len <= self.payload.len(), "the length exceeds the segments");
        self.payload.truncate(len);
    }
}
