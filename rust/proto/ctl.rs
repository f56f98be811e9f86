// SPDX-License-Identifier: GPL-2.0

//! The structs of `rdma/ib_mad_ctl.h`, which explains them. The kernel and `madctl` share these.

#![allow(missing_docs)]

use crate::{
    address,
    wire::{class, Header, Mad, OPA_VERSION},
};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

pub const LIST: u32 = 0x1be0;
pub const CAPTURE: u32 = 0x1be1;
pub const TOTALS: u32 = 0x1be2;
pub const SET_LIMIT: u32 = 0x1be3;
pub const DEL_LIMIT: u32 = 0x1be4;

/// The buckets of a histogram.
pub const BUCKETS: usize = 100;

/// The cursor after the last page.
pub const END: u64 = u64::MAX;
/// The room that a read needs, and the smallest capture buffer.
pub const MIN_BUFFER: usize = 4096;
pub const MAX_BUFFER: usize = 256 << 20;

/// A record of a listing.
pub trait Listed: zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::Immutable {
    const KIND: u32;
}

macro_rules! structs {
    ($($name:ident $(= $kind:literal)? { $($field:ident: $type:ty,)* })*) => {$(
        #[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }

        $(impl Listed for $name {
            const KIND: u32 = $kind;
        })?
    )*};
}

structs! {
    Place {
        device: u32,
        port: u32,
        qp: u32,
    }
    Address {
        flags: u32,
        lid: u32,
        gid: address::Gid,
    }
    List {
        size: u32,
        kind: u32,
        cursor: u64,
        records: u64,
        count: u32,
        record_size: u32,
        place: Place,
        reserved: u32,
    }
    Qp = 0 {
        place: Place,
        outstanding: u32,
        in_flight: u32,
        device_name: [u8; 64],
    }
    Agent = 1 {
        id: u32,
        flags: u32,
        pid: u32,
        name: [u8; 16],
        outstanding: u32,
        unread: u32,
        oldest_ms: u32,
        method_mask: [u64; 2],
        oui: u32,
        mgmt_class: u8,
        mgmt_class_version: u8,
        num_attrs: u16,
        attrs: [u16; 16],
        traps: [u16; 16],
        num_traps: u32,
        reserved: u32,
    }
    Counter = 2 {
        value: u64,
        agent: u32,
        name: [u8; 36],
    }
    Request = 3 {
        agent: u32,
        state: u32,
        header: Header,
        peer: Address,
        age_ms: u32,
        timeout_ms: u32,
        retries: u32,
        retries_used: u32,
        segments: u32,
        acked: u32,
        window: u32,
        idle_ms: u32,
        path: [u8; 64],
    }
    Reassembly = 4 {
        agent: u32,
        age_ms: u32,
        header: Header,
        peer: Address,
        segments: u32,
        received: u32,
        early: u32,
        window: u32,
    }
    Peer = 5 {
        packets: u64,
        peer: Address,
        mgmt_class: u32,
        reserved: u32,
    }
    Subscription = 6 {
        place: Place,
        state: u32,
        clients: u32,
        trap: u32,
        device_name: [u8; 64],
    }
    Subject {
        peer: Address,
        flags: u16,
        attr_id: u16,
        mgmt_class: u8,
        method: u8,
        hops: u8,
        reserved: u8,
        path: [u8; 64],
    }
    Entry = 7 {
        sequence: u64,
        first_ns: u64,
        last_ns: u64,
        count: u64,
        subject: Subject,
        event: [u8; 16],
        reason: [u8; 24],
        name: [u8; 16],
        pid: u32,
        values: [u32; 2],
        reserved: u32,
    }
    Latency = 8 {
        class: u32,
        stage: u32,
        sum_us: u64,
        buckets: [u64; BUCKETS],
    }
    Slow = 9 {
        time_ns: u64,
        subject: Subject,
        micros: u32,
        reserved: u32,
    }
    Limit = 10 {
        size: u32,
        flags: u32,
        place: Place,
        mgmt_class: u32,
        peer: Address,
        rate: u32,
        burst: u32,
        passed: u64,
        dropped: u64,
    }
    Capture {
        size: u32,
        flags: u32,
        buffer_size: u32,
        device: u32,
        port: u32,
        attr_id: u32,
        classes: ByteSet,
        methods: ByteSet,
        device_name: [u8; 64],
    }
    ByteSet {
        bits: [u8; 32],
    }
    Totals {
        size: u32,
        reserved: u32,
        captured: u64,
        lost: u64,
    }
    Packet {
        header_size: u16,
        length: u16,
        lost: u32,
        time_ns: u64,
        place: Place,
        flags: u32,
        agent: u32,
        peer_qp: u32,
        peer: Address,
        local_gid: address::Gid,
        pkey: u16,
        sl: u8,
        path_bits: u8,
        reserved: u32,
    }
}

impl Address {
    pub const HAS_LID: u32 = 1 << 0;
    pub const HAS_GID: u32 = 1 << 1;
}

impl From<address::Peer> for Address {
    fn from(peer: address::Peer) -> Self {
        let (flags, lid, gid) = match peer {
            address::Peer::Local(lid) => (Self::HAS_LID, lid, [0; 16]),
            address::Peer::Global(gid) => (Self::HAS_GID, 0, gid),
        };
        Self { flags, lid, gid }
    }
}

impl Agent {
    pub const RMPP: u32 = 1 << 0;
    pub const LISTENS: u32 = 1 << 1;
    pub const OVERRIDES: u32 = 1 << 2;
    pub const REDIRECTS: u32 = 1 << 3;
    pub const BACKS_OFF: u32 = 1 << 4;
    pub const HAS_BACKLOG: u32 = 1 << 5;
}

impl Request {
    /// The names of the values of `state`.
    pub const STATES: [&str; 6] = ["backlog", "queued", "sending", "waiting", "busy", "ending"];
}

impl Subscription {
    /// The names of the values of `state`.
    pub const STATES: [&str; 3] = ["waiting", "in-force", "refused"];
}

impl Subject {
    pub const HAS_CLASS: u16 = 1 << 0;
    pub const HAS_MAD: u16 = 1 << 1;
    pub const HAS_PATH: u16 = 1 << 2;

    /// A MAD, and whom it came from or went to.
    pub fn of(mad: &Mad, peer: Option<address::Peer>) -> Self {
        let header = &mad.header;
        let mut this = Self {
            peer: peer.map(Into::into).unwrap_or_default(),
            flags: Self::HAS_CLASS | Self::HAS_MAD,
            attr_id: header.attribute.get(),
            mgmt_class: header.class,
            method: header.method,
            ..Self::default()
        };
        if header.class == class::SM_DIRECTED {
            let start = if header.class_version == OPA_VERSION {
                40
            } else {
                128
            };
            let [_, hops] = header.class_specific;
            (this.flags, this.hops) = (this.flags | Self::HAS_PATH, hops.min(63));
            let ports = zerocopy::IntoBytes::as_bytes(mad).iter().skip(start);
            let hops = this.path.iter_mut().zip(ports).skip(1).take(hops.into());
            hops.for_each(|(to, from)| *to = *from);
        }
        this
    }

    /// Its directed path in one word, for hashing.
    pub(crate) fn path_digest(&self) -> u64 {
        let ports = self.path.iter().skip(1).take(self.hops.into());
        ports.fold(1, |digest, &port| {
            digest.wrapping_mul(257) ^ u64::from(port)
        })
    }
}

impl Latency {
    /// The names of the values of `class` and of `stage`.
    pub const CLASSES: [&str; 5] = ["sm", "sa", "perf", "cm", "other"];
    pub const STAGES: [&str; 4] = ["queue", "wire", "firmware", "server"];
}

impl Limit {
    pub const MATCH_CLASS: u32 = 1 << 0;
    pub const EACH_PEER: u32 = 1 << 1;
}

impl Capture {
    pub const MATCH_DEVICE: u32 = 1 << 0;
    pub const MATCH_PORT: u32 = 1 << 1;
    pub const MATCH_ATTR: u32 = 1 << 2;
    pub const SHOW_KEYS: u32 = 1 << 3;
    pub const MATCH_NAME: u32 = 1 << 4;
    pub const ALL_FLAGS: u32 = 0x1f;

    /// Whether a packet with this header at `place`, on the device with this name, is wanted.
    pub fn passes(&self, place: &Place, name: impl FnOnce() -> [u8; 64], header: &Header) -> bool {
        let matches = |flag, wanted: u32, actual| self.flags & flag == 0 || wanted == actual;
        // What follows the first zero is left over from earlier names.
        let has_name = || {
            name().split(|&byte| byte == 0).next()
                == self.device_name.split(|&byte| byte == 0).next()
        };
        (matches(Self::MATCH_DEVICE, self.device, place.device)
            || (self.flags & Self::MATCH_NAME != 0 && has_name()))
            && matches(Self::MATCH_PORT, self.port, place.port)
            && matches(
                Self::MATCH_ATTR,
                self.attr_id,
                header.attribute.get().into(),
            )
            && self.classes.contains(header.class)
            && self.methods.contains(header.method)
    }
}

impl ByteSet {
    /// The set of the values that `is_member` accepts.
    pub fn of(is_member: impl Fn(u8) -> bool) -> Self {
        let mut set = Self::default();
        for value in (0..=u8::MAX).filter(|&value| is_member(value)) {
            if let Some(byte) = set.bits.get_mut(usize::from(value / 8)) {
                *byte |= 1 << (value % 8);
            }
        }
        set
    }

    pub fn contains(&self, value: u8) -> bool {
        (self.bits.get(usize::from(value / 8))).is_some_and(|byte| byte & (1 << (value % 8)) != 0)
    }
}

impl Packet {
    pub const SENT: u32 = 1 << 0;
    pub const LOCAL: u32 = 1 << 1;
    pub const OPA: u32 = 1 << 2;
}
