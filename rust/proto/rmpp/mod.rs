// SPDX-License-Identifier: GPL-2.0

//! The reliable multi-packet protocol (IBA 13.6).

mod budget;
mod reassembler;
mod sender;
mod transfer;

pub use budget::Usage;
pub(crate) use reassembler::TOTAL_TIME;
pub use reassembler::{Message, Reassembler, Reassembly, Segment, SegmentFate};
pub use sender::{Acked, Sender};

use crate::wire::{class, method, Mad, RmppHeader, RMPP_HEADER_SIZE};
use zerocopy::{FromZeros, IntoBytes};

/// The only version of the protocol.
pub const VERSION: u8 = 1;
/// The largest payload that is sent or reassembled.
pub const MAX_PAYLOAD: usize = 96 << 20;

/// Packet types.
pub mod kind {
    /// A segment.
    pub const DATA: u8 = 1;
    /// Acknowledges segments and sets the window.
    pub const ACK: u8 = 2;
    /// The receiver wants no more.
    pub const STOP: u8 = 3;
    /// Either side gives up.
    pub const ABORT: u8 = 4;
}

/// Flags.
pub mod flag {
    /// The rest of the header counts.
    pub const ACTIVE: u8 = 1;
    /// The first segment.
    pub const FIRST: u8 = 2;
    /// The last segment.
    pub const LAST: u8 = 4;
    pub(super) const ALL: u8 = 7;
}

/// The status of STOP and ABORT packets.
pub mod code {
    /// The receiver is out of resources. This is the only status of a STOP.
    pub const NO_RESOURCES: u8 = 1;
    /// The transfer took too long.
    pub const TOO_LONG: u8 = 118;
    /// The First flag and the segment number disagree.
    pub const BAD_SEGMENT: u8 = 120;
    /// The packet type is unknown.
    pub const BAD_TYPE: u8 = 121;
    /// An ACK's window ends before its segment.
    pub const WINDOW_TOO_SMALL: u8 = 122;
    /// An ACK names a segment that cannot have been sent.
    pub const SEGMENT_TOO_BIG: u8 = 123;
    /// The status does not suit the packet type.
    pub const BAD_STATUS: u8 = 124;
    /// The version is unknown.
    pub const BAD_VERSION: u8 = 125;
    /// No reason is given. This is the last status of an ABORT.
    pub const UNSPECIFIED: u8 = 127;
}

/// What a packet with the Active flag says.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum RmppPacket {
    /// It is a segment.
    Data,
    /// The peer has every segment up to `segment`, and takes more up to `window`.
    Ack {
        /// The last segment received in order.
        segment: u32,
        /// The last segment that may be sent.
        window: u32,
    },
    /// The peer ended the transfer with this status.
    End(u8),
    /// It is a faulty segment, to be answered by an ABORT with this status.
    BadData(u8),
    /// It is another faulty packet. That also ends the send that it belongs to.
    BadControl(u8),
}

impl RmppHeader {
    /// Whether the header counts.
    #[inline]
    pub fn is_active(&self) -> bool {
        self.flags & flag::ACTIVE != 0
    }

    /// Checks an active header.
    #[inline]
    pub fn parse(&self) -> RmppPacket {
        let (segment, window) = (self.segment.get(), self.length_or_window.get());
        match (self.kind, self.status) {
            _ if self.version != VERSION => RmppPacket::BadControl(code::BAD_VERSION),
            (kind::DATA, 0) if (segment == 1) == (self.flags & flag::FIRST != 0) => {
                RmppPacket::Data
            }
            (kind::DATA, 0) => RmppPacket::BadData(code::BAD_SEGMENT),
            (kind::DATA, _) => RmppPacket::BadData(code::BAD_STATUS),
            (kind::ACK, 0) if window < segment => RmppPacket::BadControl(code::WINDOW_TOO_SMALL),
            (kind::ACK, 0) => RmppPacket::Ack { segment, window },
            (kind::STOP, code::NO_RESOURCES)
            | (kind::ABORT, code::TOO_LONG..=code::UNSPECIFIED) => RmppPacket::End(self.status),
            (kind::ACK..=kind::ABORT, _) => RmppPacket::BadControl(code::BAD_STATUS),
            _ => RmppPacket::BadControl(code::BAD_TYPE),
        }
    }
}

/// A packet that answers a peer's RMPP packet.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Control {
    /// See [`RmppPacket::Ack`].
    Ack {
        /// The last segment received in order.
        segment: u32,
        /// The last segment that may be sent.
        window: u32,
    },
    /// There is no room for the transfer.
    Stop,
    /// Ends the transfer with this status.
    Abort(u8),
}

impl Control {
    /// The ACK by which a requester, its request delivered, asks for the response.
    pub const TURN_AROUND: Self = Self::Ack {
        segment: 0,
        window: 1,
    };

    /// Makes the packet, from the headers of the one that it answers.
    pub fn answer(self, to: &Mad) -> Mad {
        let mut mad = Mad::new_zeroed();
        let headers = class::data_offset(to.header.class);
        if let Some((own, theirs)) =
            (mad.as_mut_bytes().get_mut(..headers)).zip(to.as_bytes().get(..headers))
        {
            own.copy_from_slice(theirs);
        }
        let (kind, status, segment, window) = match self {
            Self::Ack { segment, window } => (kind::ACK, 0, segment, window),
            Self::Stop => (kind::STOP, code::NO_RESOURCES, 0, 0),
            Self::Abort(status) => (kind::ABORT, status, 0, 0),
        };
        mad.header.method ^= method::RESPONSE;
        mad.rmpp = RmppHeader {
            version: VERSION,
            kind,
            flags: to.rmpp.flags & !flag::ALL | flag::ACTIVE,
            status,
            segment: segment.into(),
            length_or_window: window.into(),
        };
        mad
    }
}

/// How a payload is cut into segments.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Layout {
    count: u32,
    /// The bytes of each segment after the RMPP header. Payload lengths count these.
    span: u16,
    /// The unused bytes of the last segment.
    pad: u16,
}

impl Layout {
    /// Cuts `payload` bytes into MADs of `mad_size` that each start with `headers` bytes.
    pub fn new(mad_size: usize, headers: usize, payload: usize) -> Option<Self> {
        let room = mad_size.checked_sub(headers).filter(|&room| room > 0)?;
        let count = payload.div_ceil(room).max(1);
        let pad = count.checked_mul(room)?.checked_sub(payload)?;
        (headers >= RMPP_HEADER_SIZE && payload <= MAX_PAYLOAD).then_some(Self {
            count: count.try_into().ok()?,
            span: mad_size.checked_sub(RMPP_HEADER_SIZE)?.try_into().ok()?,
            pad: pad.try_into().ok()?,
        })
    }

    /// The number of segments.
    #[inline]
    pub fn count(&self) -> u32 {
        self.count
    }

    /// Makes `header` that of segment `number`, counted from 1.
    #[inline]
    pub fn mark(&self, header: &mut RmppHeader, number: u32) {
        let (first, last) = (number == 1, number == self.count);
        let spanned = match (first, last) {
            (_, true) => 1,
            (true, false) => self.count,
            (false, false) => 0,
        };
        let length = spanned.saturating_mul(self.span.into());
        header.flags = header.flags & !flag::ALL
            | flag::ACTIVE
            | if first { flag::FIRST } else { 0 }
            | if last { flag::LAST } else { 0 };
        header.segment.set(number);
        header.length_or_window = length.saturating_sub(self.pad.into()).into();
    }
}

/// The length of a message, headers counted once, whose final segment is `last`.
fn message_len(last: &Mad, mad_size: usize) -> usize {
    let headers = class::data_offset(last.header.class);
    let room = mad_size.saturating_sub(headers);
    let span = mad_size.saturating_sub(RMPP_HEADER_SIZE);
    // A payload length that is out of range means no padding.
    let pad = span.saturating_sub(last.rmpp.length_or_window.get() as usize);
    let payload = room.saturating_mul(last.rmpp.segment.get() as usize);
    headers.saturating_add(payload.saturating_sub(pad))
}
