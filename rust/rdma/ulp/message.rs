// SPDX-License-Identifier: GPL-2.0

//! Requests and responses as plain bytes, however many packets carry them.

use crate::agent::{Endpoint, Outgoing, Received, Shape};
use kernel::prelude::*;
use mad_proto::{
    sa::{self, Attribute},
    wire::{class, status, Header, BASE_VERSION, MAD_SIZE, RMPP_HEADER_SIZE},
};

/// A request of any size.
///
/// # Examples
///
/// ```
/// use mad_proto::wire::method;
/// use rdma::ulp::Request;
/// use zerocopy_derive::{FromBytes, Immutable, IntoBytes};
///
/// #[derive(FromBytes, Immutable, IntoBytes)]
/// #[repr(C)]
/// struct Note;
/// mad_proto::attributes!(0x40, 1: Note = 0x10);
///
/// /// A vendor's class header is a reserved byte and its OUI.
/// fn write_note(number: u32, text: &[u8]) -> Request<'_> {
///     let request = Request::new::<Note>(method::SET, number, text);
///     Request { class_header: &[0, 0x00, 0x14, 0x05], ..request }
/// }
/// ```
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// The common header. A requester fills in the TID.
    pub header: Header,
    /// What lies between the RMPP header and the data, such as an SA header or an OUI.
    pub class_header: &'a [u8],
    /// The attribute. RMPP carries it if one MAD cannot.
    pub data: &'a [u8],
}

impl<'a> Request<'a> {
    /// A request about attribute `A`.
    pub fn new<A: Attribute>(method: u8, modifier: u32, data: &'a [u8]) -> Self {
        let header = Header {
            base_version: BASE_VERSION,
            class: A::CLASS,
            class_version: A::VERSION,
            method,
            attribute: A::ID.into(),
            modifier: modifier.into(),
            ..Header::default()
        };
        Self {
            header,
            class_header: &[],
            data,
        }
    }

    /// Whether one MAD cannot hold it.
    pub(super) fn is_long(&self) -> bool {
        class::attribute_offset(self.header.class).saturating_add(self.data.len()) > MAD_SIZE
    }

    /// Makes the message for a remote QP and a partition. A response is made in the same way.
    pub(super) fn encode<'e>(
        &self,
        agent: Endpoint<'e>,
        (qp, pkey_index): (u32, u16),
        rmpp: bool,
    ) -> Result<Outgoing<'e>> {
        let header_len = class::attribute_offset(self.header.class);
        if rmpp && !class::has_rmpp(self.header.class) {
            return Err(EMSGSIZE);
        }
        let mut message = agent.create(&Shape {
            qp,
            pkey_index,
            base_version: self.header.base_version,
            rmpp,
            header_len,
            data_len: self.data.len(),
            accounted: false,
        })?;
        *message.header() = self.header;
        let (headers, data) = (message.bytes().split_at_mut_checked(header_len)).ok_or(EINVAL)?;
        let place = headers.get_mut(RMPP_HEADER_SIZE..).unwrap_or_default();
        (place.get_mut(..self.class_header.len()).ok_or(EINVAL)?)
            .copy_from_slice(self.class_header);

        let mut rest = self.data;
        let mut fill = |to: &mut [u8]| {
            to.copy_from_slice(rest.get(..to.len()).ok_or(EINVAL)?);
            rest = rest.get(to.len()..).ok_or(EINVAL)?;
            Ok(())
        };
        match rmpp {
            true => message.fill_segments(fill)?,
            false => fill(data)?,
        }
        Ok(message)
    }
}

/// A whole response, however many packets carried it.
///
/// # Examples
///
/// ```
/// use mad_proto::sa::ClassPortInfo;
/// use rdma::ulp::Response;
///
/// fn describe(response: Response) -> Result {
///     let response = response.check()?;
///     pr_info!("{} bytes after {:x?}\n", response.data().len(), response.class_header());
///     let info: ClassPortInfo = response.attribute()?;
///     pr_info!("capabilities {:#x}\n", info.more.capabilities());
///     Ok(())
/// }
/// ```
pub struct Response {
    /// The common header.
    pub header: Header,
    bytes: KVVec<u8>,
}

impl Response {
    pub(super) fn new(received: &Received) -> Result<Self> {
        let mut bytes = KVVec::with_capacity(received.size(), GFP_KERNEL)?;
        for piece in received.pieces() {
            bytes.extend_from_slice(piece, GFP_KERNEL)?;
        }
        let header = received.mad().header;
        Ok(Self { header, bytes })
    }

    /// What lies between the RMPP header and the data.
    pub fn class_header(&self) -> &[u8] {
        let end = class::attribute_offset(self.header.class);
        self.bytes.get(RMPP_HEADER_SIZE..end).unwrap_or(&[])
    }

    /// What follows the headers.
    pub fn data(&self) -> &[u8] {
        let start = class::attribute_offset(self.header.class);
        self.bytes.get(start..).unwrap_or(&[])
    }

    /// Turns a status into an error: `EBUSY`, `EOPNOTSUPP` for a version, method or attribute that
    /// the peer lacks, `ENOENT` if the SA has no such record, and otherwise `EREMOTEIO`.
    pub fn check(self) -> Result<Self> {
        match self.header.plain_status() {
            0 => Ok(self),
            code if code & status::BUSY != 0 => Err(EBUSY),
            status::BAD_VERSION | status::BAD_METHOD | status::UNSUPPORTED => Err(EOPNOTSUPP),
            sa::NO_RECORDS if self.header.class == class::SA => Err(ENOENT),
            _ => Err(EREMOTEIO),
        }
    }

    /// The attribute, after [`Self::check`]. Another or a shorter one is `EBADMSG`.
    pub fn attribute<A: Attribute>(self) -> Result<A> {
        let this = self.check()?;
        match A::read_from_prefix(this.data()) {
            Ok((value, _)) if this.header.attribute.get() == A::ID => Ok(value),
            _ => Err(EBADMSG),
        }
    }
}
