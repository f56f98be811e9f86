// SPDX-License-Identifier: GPL-2.0

//! MADs and RMPP messages.

use crate::{
    abi::{RecordHeader, HEADER},
    sa::{self, SaHeader},
    wire::{self, class, method, status, Header, Mad, MAD_SIZE, PERMISSIVE_LID, RMPP_HEADER_SIZE},
    Address, Attribute, Destination, Error, Result, Route,
};
use mad_proto::{rmpp, smp};
use std::{fmt, time::Duration};
use zerocopy::{FromBytes, FromZeros, IntoBytes};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

#[derive(FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned)]
#[repr(C, packed)]
pub(crate) struct Start {
    pub(crate) record: RecordHeader,
    pub(crate) mad: Mad,
}

/// How long each attempt at a send waits, and how many more follow the first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patience {
    pub(crate) timeout_ms: u32,
    pub(crate) retries: u32,
}

impl Patience {
    pub(crate) fn new(timeout: Duration, retries: u32) -> Self {
        // The kernel takes both as an `int`, and a timeout of 0 for no wish to be answered.
        const MAX: u32 = i32::MAX as u32;
        Self {
            timeout_ms: timeout.as_nanos().div_ceil(1_000_000).min(MAX.into()) as u32,
            retries: retries.min(MAX),
        }
    }
}

/// A MAD or a whole RMPP message, with the address of its peer.
///
/// ```
/// use ib_mad::{smp::PortInfo, Message, Route};
///
/// let request = Message::get::<PortInfo>(&Route::new(&[1, 7])?)?.with_modifier(3);
/// assert_eq!(request.header().class_specific, [0, 2]);
/// # Ok::<(), ib_mad::Error>(())
/// ```
#[derive(Clone)]
pub struct Message {
    /// What is written or was read, padded with zeros to hold at least a [`Start`].
    record: Vec<u8>,
    /// The length of the MAD, without the padding.
    len: usize,
    pub(crate) patience: Option<Patience>,
}

impl Message {
    pub(crate) fn from_record(mut record: Vec<u8>) -> Self {
        let len = record.len().saturating_sub(HEADER);
        record.resize(HEADER + len.max(MAD_SIZE), 0);
        Self {
            record,
            len,
            patience: None,
        }
    }

    /// Any bytes, such as those of an Omni-Path MAD. The kernel judges them when they are sent.
    pub fn from_bytes(to: Address, mad: &[u8]) -> Self {
        Self::from_record([to.header().as_bytes(), mad].concat())
    }

    /// A MAD of zeros. With a [`Route`], `class` is that of subnet management.
    pub fn new<'a>(
        to: impl Into<Destination<'a>>,
        (class, version): (u8, u8),
        method: u8,
        attribute: u16,
    ) -> Result<Self> {
        let mut mad = Mad::new_zeroed();
        mad.header = Header {
            base_version: wire::BASE_VERSION,
            class,
            class_version: version,
            method,
            attribute: attribute.into(),
            ..Header::default()
        };
        let mut address = match to.into() {
            Destination::Address(address) => address,
            Destination::Route(route) if class::is_smp(class) => {
                smp::direct(&mut mad, route.ports()).ok_or(Route::TOO_LONG)?;
                PERMISSIVE_LID.into()
            }
            Destination::Route(_) => return Err(Error::Invalid("only an SMP can be directed")),
        };
        if class::is_smp(class) {
            address.qp = 0;
        }
        Ok(Self::from_bytes(address, mad.as_bytes()))
    }

    /// A Get of `A`.
    pub fn get<'a, A: Attribute>(to: impl Into<Destination<'a>>) -> Result<Self> {
        Self::new(to, (A::CLASS, A::VERSION), method::GET, A::ID)
    }

    /// A request with any method that carries `value`.
    pub fn carrying<'a, A: Attribute>(
        to: impl Into<Destination<'a>>,
        method: u8,
        value: &A,
    ) -> Result<Self> {
        Self::new(to, (A::CLASS, A::VERSION), method, A::ID)?.with_data(value.as_bytes())
    }

    /// The response to this request, with status 0 and data of zeros. It never holds an SM_Key.
    pub fn reply(&self) -> Self {
        let mut reply = Self::from_bytes(self.peer(), self.mad().as_bytes());
        let Mad { header, rmpp, .. } = &mut reply.start_mut().mad;
        *header = header.response();
        if class::has_rmpp(header.class) {
            rmpp.zero();
        }
        reply.data_mut().fill(0);
        reply.edit_sa_header(|header| header.sm_key.set(0));
        reply.with_status(0)
    }

    /// Sets the attribute modifier.
    pub fn with_modifier(mut self, modifier: u32) -> Self {
        self.start_mut().mad.header.modifier.set(modifier);
        self
    }

    /// Sets the status of a response.
    pub fn with_status(mut self, code: u16) -> Self {
        let header = &mut self.start_mut().mad.header;
        let returns = header.class == class::SM_DIRECTED && header.is_response();
        (header.status).set(code | if returns { status::RETURNING } else { 0 });
        self
    }

    /// Sets the SM_Key of an SA MAD, or the key after the common header of a class without RMPP,
    /// such as an SMP's M_Key.
    pub fn with_key(mut self, key: u64) -> Result<Self> {
        let at = match self.header().class {
            class::SA => RMPP_HEADER_SIZE,
            class::CM => return Err(Error::Invalid("this class has no key")),
            class if class::has_rmpp(class) => return Err(Error::Invalid("this class has no key")),
            _ => wire::HEADER_SIZE,
        };
        self.start_mut().mad.as_mut_bytes()[at..][..8].copy_from_slice(&key.to_be_bytes());
        Ok(self)
    }

    /// Overrides the agent's timeout and retries. With a timeout of zero, no response is awaited.
    pub fn with_timeout(mut self, timeout: Duration, retries: u32) -> Self {
        self.patience = Some(Patience::new(timeout, retries));
        self
    }

    /// Puts `data` after the headers of the class.
    pub fn with_data(mut self, data: &[u8]) -> Result<Self> {
        let (len, room) = (data.len(), self.data().len());
        let to = self.data_mut().get_mut(..len);
        (to.ok_or(Error::TooLong { len, room })?).copy_from_slice(data);
        Ok(self)
    }

    /// Makes it an RMPP message with exactly this data.
    pub fn with_rmpp_data(mut self, data: &[u8]) -> Result<Self> {
        let (class, len, room) = (self.header().class, data.len(), rmpp::MAX_PAYLOAD);
        if !class::has_rmpp(class) {
            return Err(Error::Invalid("this class has no RMPP"));
        } else if len > room {
            return Err(Error::TooLong { len, room });
        }
        self.start_mut().mad.rmpp = wire::RmppHeader {
            version: rmpp::VERSION,
            kind: rmpp::kind::DATA,
            flags: rmpp::flag::ACTIVE,
            ..Default::default()
        };
        self.record.truncate(HEADER + class::data_offset(class));
        self.record.extend_from_slice(data);
        Ok(Self {
            patience: self.patience,
            ..Self::from_record(self.record)
        })
    }

    /// Makes it an SA table of these records.
    pub fn with_table<A: Attribute>(mut self, records: &[A]) -> Result<Self> {
        let stride = size_of::<A>().next_multiple_of(8).max(8);
        let mut data = vec![0; stride * records.len()];
        for (slot, record) in data.chunks_mut(stride).zip(records) {
            slot[..size_of::<A>()].copy_from_slice(record.as_bytes());
        }
        self.edit_sa_header(|header| header.attribute_offset.set((stride / 8) as u16));
        self.with_rmpp_data(&data)
    }

    /// Who sent it, or where it goes.
    pub fn peer(&self) -> Address {
        Address::of(self.start().record)
    }

    /// Its first 256 bytes, padded with zeros.
    pub fn mad(&self) -> &Mad {
        &self.start().mad
    }

    /// The common header.
    pub fn header(&self) -> &Header {
        &self.mad().header
    }

    /// The half of the transaction id that is the program's. Sending a request sets it.
    pub fn tid(&self) -> u32 {
        self.header().tid.get() as u32
    }

    /// The status, without the direction bit of a directed SMP.
    pub fn status(&self) -> u16 {
        self.header().plain_status()
    }

    /// Turns a status into [`Error::Status`].
    pub fn checked(self) -> Result<Self> {
        match self.status() {
            0 => Ok(self),
            code => Err(Error::Status(code)),
        }
    }

    /// All of it.
    pub fn bytes(&self) -> &[u8] {
        &self.record()[HEADER..]
    }

    /// All of it, for fields that no method sets.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.record[HEADER..][..self.len]
    }

    fn data_range(&self) -> std::ops::Range<usize> {
        let class = self.header().class;
        let start = class::attribute_offset(class).min(self.len);
        match class::is_smp(class) {
            true => start..self.len.min(start + smp::DATA_SIZE),
            false => start..self.len,
        }
    }

    /// What follows the headers of the class.
    pub fn data(&self) -> &[u8] {
        &self.bytes()[self.data_range()]
    }

    fn data_mut(&mut self) -> &mut [u8] {
        let range = self.data_range();
        &mut self.bytes_mut()[range]
    }

    fn expect<A: Attribute>(&self) -> Result<()> {
        let Header {
            class, attribute, ..
        } = *self.header();
        let is_smp = class::is_smp(class) && class::is_smp(A::CLASS);
        let is_it = (is_smp || class == A::CLASS) && attribute.get() == A::ID;
        (is_it.then_some(())).ok_or(Error::Malformed("another attribute than was expected"))
    }

    /// The attribute that it carries.
    pub fn value<A: Attribute>(&self) -> Result<A> {
        self.expect::<A>()?;
        let value = A::read_from_prefix(self.data()).ok().map(|read| read.0);
        value.ok_or(Error::Malformed("too few bytes for the attribute"))
    }

    /// The records of the SA table that it carries.
    pub fn table<A: Attribute>(&self) -> Result<Vec<A>> {
        self.expect::<A>()?;
        let header = (self.sa_header()).ok_or(Error::Invalid("only the SA's class has tables"))?;
        if header.attribute_offset == 0 && !self.mad().is_rmpp() {
            return Ok(Vec::new());
        }
        let records = sa::records(&header, self.data()).map(Iterator::collect);
        records.ok_or(Error::Malformed("a table whose records are too short"))
    }

    /// The SA's header, if it is of that class.
    pub fn sa_header(&self) -> Option<SaHeader> {
        let header = SaHeader::read_from_prefix(&self.mad().rest).ok()?.0;
        (self.header().class == class::SA).then_some(header)
    }

    pub(crate) fn edit_sa_header(&mut self, edit: impl FnOnce(&mut SaHeader)) {
        if let Some(mut header) = self.sa_header() {
            edit(&mut header);
            self.start_mut().mad.rest[..size_of::<SaHeader>()].copy_from_slice(header.as_bytes());
        }
    }

    pub(crate) fn record(&self) -> &[u8] {
        &self.record[..HEADER + self.len]
    }

    pub(crate) fn start(&self) -> &Start {
        let start = Start::ref_from_prefix(&self.record);
        start.expect("a record is padded to this size").0
    }

    pub(crate) fn start_mut(&mut self) -> &mut Start {
        let start = Start::mut_from_prefix(&mut self.record).ok();
        start.expect("a record is padded to this size").0
    }
}

/// Shows no data, which may hold keys.
impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Message").field("peer", &self.peer()))
            .field("header", self.header())
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{sa::NodeRecord, smp::NodeInfo};

    #[test]
    fn a_message_of_any_class_and_length_can_be_read_and_answered() {
        for class in 0..=u8::MAX {
            for len in [0, 1, 23, 24, 37, 55, 56, 64, 127, 256, 2048] {
                let mut bytes = vec![0xff; len];
                bytes.iter_mut().take(2).for_each(|byte| *byte = class);
                let message = Message::from_bytes(1.into(), &bytes);
                assert_eq!(message.bytes(), bytes);
                assert!(message.value::<NodeInfo>().is_err());
                assert!(message.table::<NodeRecord>().is_err());
                assert!(message.reply().data().iter().all(|&byte| byte == 0));
            }
        }
    }

    #[test]
    fn data_cannot_overwrite_the_route_of_an_smp() {
        let route = Route::new(&[9; 63]).unwrap();
        assert!(route.then(1).is_err());
        let smp = Message::get::<NodeInfo>(&route).unwrap();
        let error = smp.clone().with_data(&[1; 65]).unwrap_err();
        assert!(matches!(error, Error::TooLong { len: 65, room: 64 }));
        assert_eq!(smp.reply().bytes()[129..192], [9; 63]);
        assert_eq!(smp.reply().bytes()[3..5], [0x81, 0x80]);
    }

    #[test]
    fn a_reply_does_not_echo_the_sm_key() {
        let query = Message::get::<NodeRecord>(1).unwrap().with_key(7).unwrap();
        assert_eq!(query.bytes()[36..44], 7u64.to_be_bytes());
        assert_eq!(query.reply().bytes()[36..44], [0; 8]);
    }
}
