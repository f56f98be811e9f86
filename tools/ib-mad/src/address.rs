// SPDX-License-Identifier: GPL-2.0

//! Where a message goes.

use crate::{abi::RecordHeader, Error, Result};
use mad_proto::address::{self, Global};
use std::fmt;

/// The Q_Key of QP1.
const QKEY: u32 = 0x8001_0000;

/// A peer. A LID converts into the address of its QP1, on SL 0 and with the first P_Key.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Address {
    /// The peer's LID.
    pub lid: u16,
    /// The peer's QP. An SMP goes to QP0 whatever this says.
    pub qp: u32,
    /// The service level.
    pub sl: u8,
    /// The low bits of this port's LID.
    pub path_bits: u8,
    /// The partition: see [`Port::pkey_index`](crate::Port::pkey_index).
    pub pkey_index: u16,
    /// The global route, for RoCE or another subnet.
    pub global: Option<Global>,
}

impl From<u16> for Address {
    fn from(lid: u16) -> Self {
        Self {
            lid,
            qp: 1,
            sl: 0,
            path_bits: 0,
            pkey_index: 0,
            global: None,
        }
    }
}

impl Address {
    pub(crate) fn of(header: RecordHeader) -> Self {
        let port = header.address();
        Self {
            lid: port.lid,
            qp: header.qp.get(),
            sl: port.sl,
            path_bits: port.path_bits,
            pkey_index: header.pkey_index,
            global: port.global,
        }
    }

    pub(crate) fn header(&self) -> RecordHeader {
        let mut header = RecordHeader {
            qp: self.qp.into(),
            qkey: if self.qp == 0 { 0 } else { QKEY }.into(),
            pkey_index: self.pkey_index,
            ..RecordHeader::default()
        };
        header.set_address(&address::Address {
            lid: self.lid,
            sl: self.sl,
            path_bits: self.path_bits,
            global: self.global,
        });
        header
    }
}

/// A directed route: the port by which an SMP leaves each node. The default ends at the local node.
#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
pub struct Route(Vec<u8>);

impl Route {
    pub(crate) const TOO_LONG: Error = Error::Invalid("a directed route has at most 63 hops");

    /// The route through these ports, of which there can be 63.
    pub fn new(ports: &[u8]) -> Result<Self> {
        match ports.len() {
            ..=crate::smp::MAX_HOPS => Ok(Self(ports.into())),
            _ => Err(Self::TOO_LONG),
        }
    }

    /// The route that goes on through `port` of this one's last node.
    pub fn then(&self, port: u8) -> Result<Self> {
        Self::new(&[self.ports(), &[port]].concat())
    }

    /// Its ports.
    pub fn ports(&self) -> &[u8] {
        &self.0
    }
}

/// As `smpquery -D` takes it: `0,1,7`.
impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("0")?;
        self.0.iter().try_for_each(|port| write!(f, ",{port}"))
    }
}

/// Where a request goes. A LID, an [`Address`] and a [`Route`] convert into it.
#[derive(Clone, Copy, Debug)]
pub enum Destination<'a> {
    /// By LID or GID.
    Address(Address),
    /// By directed route, for SMPs alone.
    Route(&'a Route),
}

impl From<u16> for Destination<'_> {
    fn from(lid: u16) -> Self {
        Self::Address(lid.into())
    }
}

impl From<Address> for Destination<'_> {
    fn from(address: Address) -> Self {
        Self::Address(address)
    }
}

impl<'a> From<&'a Route> for Destination<'a> {
    fn from(route: &'a Route) -> Self {
        Self::Route(route)
    }
}
