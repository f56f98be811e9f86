// SPDX-License-Identifier: GPL-2.0

//! Typed attributes, and those of subnet administration (IBA 15.2).

use crate::{
    address::Gid,
    notice::Notice,
    wire::{attribute, class, Header, Mad, BASE_VERSION, MAD_SIZE, RMPP_HEADER_SIZE},
};
use zerocopy::{
    byteorder::big_endian::{U16, U32, U64},
    FromZeros as _, IntoBytes as _,
};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

pub use crate::class_port_info::ClassPortInfo;

/// The class version of the SA.
pub const VERSION: u8 = 2;
/// The partition in which the SA is reached.
pub const DEFAULT_PKEY: u16 = 0xffff;
/// The status with which the SA answers a Get that matches nothing.
pub const NO_RECORDS: u16 = 0x0300;

/// Where the record of an SA MAD begins.
pub const DATA_OFFSET: usize = RMPP_HEADER_SIZE + size_of::<SaHeader>();

/// A struct with the layout that an attribute has on the wire.
pub trait Attribute: zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::Immutable {
    /// Its management class.
    const CLASS: u8;
    /// The version of that class.
    const VERSION: u8;
    /// Its attribute id.
    const ID: u16;
}

/// Implements [`Attribute`]: `attributes!(class, version: Type = id, ...)`.
#[macro_export]
macro_rules! attributes {
    ($class:expr, $version:literal: $($type:ty = $id:expr),+ $(,)?) => {$(
        impl $crate::sa::Attribute for $type {
            const CLASS: u8 = $class;
            const VERSION: u8 = $version;
            const ID: u16 = $id;
        }
    )+};
}

attributes!(class::SA, 2:
    ClassPortInfo = attribute::CLASS_PORT_INFO,
    InformInfo = attribute::INFORM_INFO,
    NodeRecord = 0x11,
    PortInfoRecord = 0x12,
    PathRecord = 0x35,
    InformInfoRecord = 0xf3,
);

/// What follows the RMPP header in an SA MAD.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct SaHeader {
    /// Proves that the sender is trusted, or is 0.
    pub sm_key: U64,
    /// The distance between the records of a table, in units of 8 bytes.
    pub attribute_offset: U16,
    /// Zero.
    pub reserved: U16,
    /// The fields of the record that a query compares.
    pub component_mask: U64,
}

/// A subscription to notices, or its end (IBA 13.4.8.3).
#[derive(Clone, Copy, Debug, Eq, FromBytes, Immutable, IntoBytes, PartialEq)]
#[repr(C)]
pub struct InformInfo {
    gid: Gid,
    lids: [U16; 2],
    reserved: U16,
    is_generic: u8,
    subscribe: u8,
    kind: U16,
    trap: U16,
    qp_and_response_time: U32,
    producer: U32,
}

impl InformInfo {
    /// An SA tells the subscriptions of one port apart only by their fields, and does not count
    /// them. With a response time that is seldom used, ours are not those of other programs.
    const RESPONSE_TIME: u32 = 21;
    const ANY_PRODUCER: u32 = 0xff_ffff;

    /// Asks for a generic trap from every source to be reported to QP1, or no longer.
    pub fn new(trap: u16, subscribe: bool) -> Self {
        Self {
            gid: [0; 16],
            lids: [U16::MAX_VALUE, U16::ZERO],
            reserved: U16::ZERO,
            is_generic: 1,
            subscribe: subscribe.into(),
            kind: U16::MAX_VALUE,
            trap: trap.into(),
            qp_and_response_time: U32::new(0x100 | Self::RESPONSE_TIME),
            producer: U32::new(Self::ANY_PRODUCER),
        }
    }

    /// Whether it begins a subscription.
    pub fn subscribes(&self) -> bool {
        self.subscribe != 0
    }

    /// The fields that name a subscription. An SA shows its QP only to holders of the SM_Key.
    pub fn key(&self) -> Self {
        Self {
            reserved: U16::ZERO,
            subscribe: 0,
            qp_and_response_time: U32::new(self.qp_and_response_time.get() & 0x1f),
            producer: U32::new(self.producer.get() & Self::ANY_PRODUCER),
            ..*self
        }
    }

    /// Its trap, if [`Self::new`] made it.
    pub fn own_trap(&self) -> Option<u16> {
        let trap = self.trap.get();
        (self.key() == Self::new(trap, false).key()).then_some(trap)
    }

    /// Whether it asks for a generic notice.
    pub fn covers(&self, notice: &Notice) -> bool {
        let [first, last] = self.lids.map(U16::get);
        let has_issuer = match self.gid == [0; 16] {
            true => {
                first == u16::MAX || (first..=last.max(first)).contains(&notice.issuer_lid.get())
            }
            false => self.gid == notice.issuer_gid,
        };
        let [a, b, c] = notice.producer;
        let producers = [Self::ANY_PRODUCER, u32::from_be_bytes([0, a, b, c])];
        has_issuer
            && self.is_generic != 0
            && [u16::MAX, u16::from(notice.kind & 0x7f)].contains(&self.kind.get())
            && (notice.trap()).is_some_and(|trap| [u16::MAX, trap].contains(&self.trap.get()))
            && producers.contains(&self.key().producer.get())
    }

    /// Whether it names one LID without the end of a range. That covers the LID, but OpenSM takes
    /// it for an empty range.
    pub fn is_ambiguous(&self) -> bool {
        let [first, last] = self.lids.map(U16::get);
        self.gid == [0; 16] && first != u16::MAX && last < first
    }
}

/// A subscription that the SA holds.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct InformInfoRecord {
    /// The port that made it.
    pub subscriber: Gid,
    /// Its number among that port's, and a reserved field.
    pub number: [u8; 8],
    /// What it asks for.
    pub info: InformInfo,
}

impl InformInfoRecord {
    /// The component mask that compares `subscriber`.
    pub const BY_SUBSCRIBER: u64 = 1 << 0;
}

/// A way from one port to another.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct PathRecord {
    /// The service that it is for.
    pub service_id: U64,
    /// The GID of its end.
    pub destination_gid: Gid,
    /// The GID of its start.
    pub source_gid: Gid,
    /// The LID of its end.
    pub destination_lid: U16,
    /// The LID of its start.
    pub source_lid: U16,
    /// The flow label, the hop limit and the traffic class.
    pub routing: [u8; 5],
    /// Whether it is reversible, in the top bit, and how many paths a query wants.
    pub paths: u8,
    /// Its partition.
    pub pkey: U16,
    /// The QoS class, and the service level in the low four bits.
    pub service: U16,
    /// The MTU, the rate, the lifetime of packets and the preference.
    pub rest: [u8; 10],
}

impl PathRecord {
    /// The component mask that compares both LIDs.
    pub const BY_LIDS: u64 = (1 << 4) | (1 << 5);
    /// The component mask that compares `pkey`.
    pub const BY_PKEY: u64 = 1 << 13;

    /// The service level.
    pub fn sl(&self) -> u8 {
        (self.service.get() & 0xf) as u8
    }
}

/// A port, and the node that it belongs to.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct NodeRecord {
    /// The port's base LID.
    pub lid: U16,
    /// A reserved field, and NodeInfo's versions.
    pub versions: [u8; 4],
    /// 1 for a CA, 2 for a switch and 3 for a router.
    pub kind: u8,
    /// How many ports the node has.
    pub ports: u8,
    /// The GUID of the system that holds the node.
    pub system_guid: U64,
    /// The node's GUID.
    pub node_guid: U64,
    /// The port's GUID.
    pub port_guid: U64,
    /// The rest of NodeInfo.
    pub rest: [u8; 12],
    /// Text from the node, padded with zeros.
    pub description: [u8; 64],
}

impl NodeRecord {
    /// The component mask that compares `lid`.
    pub const BY_LID: u64 = 1 << 0;
}

/// A port's PortInfo.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct PortInfoRecord {
    /// The LID of the port, or of its switch.
    pub lid: U16,
    /// The port's number.
    pub port: u8,
    /// Options of the query.
    pub options: u8,
    /// The M_Key, which only trusted queries get.
    pub m_key: U64,
    /// The upper half of the port's GIDs.
    pub subnet_prefix: U64,
    /// PortInfo's own LID, and the SM's.
    pub lids: [U16; 2],
    /// The capability mask.
    pub capabilities: U32,
    /// The rest of PortInfo.
    pub rest: [u8; 40],
}

impl PortInfoRecord {
    /// The component mask that compares `capabilities`.
    pub const BY_CAPABILITIES: u64 = 1 << 7;
    /// The modifier with which a port needs only the given capabilities, and may have more.
    pub const MATCH_CAPABILITIES: u32 = 1 << 31;
}

/// A request of one packet, about the records whose `components` are as in `record`.
pub fn request<A: Attribute>(method: u8, components: u64, record: &A) -> Mad {
    const { assert!(size_of::<A>() <= MAD_SIZE - DATA_OFFSET) };
    let mut mad = Mad::new_zeroed();
    mad.header = Header {
        base_version: BASE_VERSION,
        class: A::CLASS,
        class_version: A::VERSION,
        method,
        attribute: A::ID.into(),
        ..Header::default()
    };
    let header = SaHeader {
        component_mask: components.into(),
        ..SaHeader::default()
    };
    let rest = mad.as_mut_bytes().iter_mut().skip(RMPP_HEADER_SIZE);
    (rest.zip(header.as_bytes().iter().chain(record.as_bytes())))
        .for_each(|(to, from)| *to = *from);
    mad
}

/// The records in the data of a table. An SA that sends shorter ones than `A` gives `None`.
pub fn records<'a, A: Attribute + 'a>(
    header: &SaHeader,
    data: &'a [u8],
) -> Option<impl Iterator<Item = A> + 'a> {
    let stride = usize::from(header.attribute_offset.get()).saturating_mul(8);
    // An empty table may give any offset.
    (stride >= size_of::<A>() || data.is_empty()).then(|| {
        (data.chunks(stride.max(1))).filter_map(|bytes| Some(A::read_from_prefix(bytes).ok()?.0))
    })
}
