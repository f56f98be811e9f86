// SPDX-License-Identifier: GPL-2.0

//! Subnet administration (IBA 15): its records, a client, and a server for one attribute.

pub use mad_proto::sa::*;

use crate::{
    wire::{class, method},
    Agent, Error, Gid, Message, Port, Registration, Result,
};
use std::{
    convert::Infallible,
    marker::PhantomData,
    os::fd::{AsFd, BorrowedFd},
};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

/// The SA's class, and its version.
pub const CLASS: (u8, u8) = (class::SA, VERSION);
/// The method that removes a record.
pub const DELETE: u8 = 0x15;
/// The status with which the SA answers a Get that matches more than one record.
pub const TOO_MANY_RECORDS: u16 = 0x0400;

crate::attributes!(class::SA, 2: LinkRecord = 0x20, ServiceRecord = 0x31);

/// One direction of a link.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct LinkRecord {
    /// The LID of the port, or of the switch, at its start.
    pub from_lid: U16,
    /// The number of that port.
    pub from_port: u8,
    /// The number of the port at its end.
    pub to_port: u8,
    /// The LID there.
    pub to_lid: U16,
}

/// A service that a port offers.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct ServiceRecord {
    /// The service's id.
    pub id: U64,
    /// The port's GID.
    pub gid: Gid,
    /// Its partition.
    pub pkey: U16,
    /// Zero.
    pub reserved: U16,
    /// For how many seconds more the record stands. The largest value is for ever.
    pub lease: U32,
    /// The key that guards the record.
    pub key: [u8; 16],
    /// Text, padded with zeros.
    pub name: [u8; 64],
    /// What the service defines.
    pub data: [u8; 64],
}

impl ServiceRecord {
    /// The component mask that compares `id`.
    pub const BY_ID: u64 = 1 << 0;
    /// The component mask that compares `gid`.
    pub const BY_GID: u64 = 1 << 1;
    /// The component mask that compares `pkey`.
    pub const BY_PKEY: u64 = 1 << 2;
    /// The component mask that compares `name`.
    pub const BY_NAME: u64 = 1 << 6;
}

/// A client of the SA. It looks up the SA's address for each query, and so follows a failover.
///
/// A query compares the fields of `like` that the component mask `by` names.
#[derive(Debug)]
pub struct Sa {
    agent: Agent,
    key: u64,
}

impl Sa {
    /// A client with the default timeout and no SM_Key.
    pub fn open(port: &Port) -> Result<Self> {
        Agent::register(port, Registration::client(class::SA)).map(Self::from)
    }

    /// Makes its queries trusted ones.
    pub fn with_key(self, key: u64) -> Self {
        Self { key, ..self }
    }

    /// A query of any method, for [`Agent::send`] or [`Agent::request_all`].
    pub fn query<A: Attribute>(&self, method: u8, like: &A, by: u64) -> Result<Message> {
        if A::CLASS != class::SA {
            return Err(Error::Invalid(
                "the SA has only the attributes of its own class",
            ));
        }
        let mut query = Message::carrying(self.agent.port().sa_address()?, method, like)?;
        query.edit_sa_header(|header| header.component_mask.set(by));
        query.with_key(self.key)
    }

    /// Its agent.
    pub fn agent(&mut self) -> &mut Agent {
        &mut self.agent
    }

    fn ask<A: Attribute>(&mut self, method: u8, like: &A, by: u64) -> Result<Message> {
        let query = self.query(method, like, by)?;
        self.agent.request(query)?.checked()
    }

    /// The one record that matches, if any does.
    pub fn get<A: Attribute>(&mut self, like: &A, by: u64) -> Result<Option<A>> {
        match self.ask(method::GET, like, by) {
            Err(Error::Status(NO_RECORDS)) => Ok(None),
            response => response?.value().map(Some),
        }
    }

    /// Every record that matches.
    pub fn table<A: Attribute>(&mut self, like: &A, by: u64) -> Result<Vec<A>> {
        match self.ask(method::GET_TABLE, like, by) {
            Err(Error::Status(NO_RECORDS)) => Ok(Vec::new()),
            response => response?.table(),
        }
    }

    /// A whole table.
    pub fn all<A: Attribute>(&mut self) -> Result<Vec<A>> {
        self.table(&A::new_zeroed(), 0)
    }

    /// Adds or changes a record, and gives it as the SA has it.
    pub fn set<A: Attribute>(&mut self, record: &A, by: u64) -> Result<A> {
        self.ask(method::SET, record, by)?.value()
    }

    /// Removes a record.
    pub fn delete<A: Attribute>(&mut self, record: &A, by: u64) -> Result<()> {
        self.ask(DELETE, record, by).map(drop)
    }
}

/// For a client with another timeout, or with extensions.
impl From<Agent> for Sa {
    fn from(agent: Agent) -> Self {
        Self { agent, key: 0 }
    }
}

impl AsFd for Sa {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.agent.as_fd()
    }
}

/// What a client asks of an [`SaServer`].
#[derive(Debug)]
pub struct Query<A> {
    /// The record to compare with.
    pub like: A,
    /// The component mask, which names the fields to compare.
    pub by: u64,
    /// Whether the query has the SM_Key.
    pub is_trusted: bool,
    /// Who asks, and in which partition.
    pub from: crate::Address,
}

/// Answers the Gets and GetTables for `A` on the SM's port, while the SA there serves all else.
#[derive(Debug)]
pub struct SaServer<A> {
    agent: Agent,
    key: u64,
    attribute: PhantomData<A>,
}

impl<A: Attribute> SaServer<A> {
    /// Takes the attribute over, which needs `CAP_NET_ADMIN`. The SA never sees these queries, so
    /// the server checks their SM_Key against `key`, which is OpenSM's `sa_key`.
    pub fn open(port: &Port, key: u64) -> Result<Self> {
        let queries = Registration::server(CLASS, &[method::GET, method::GET_TABLE]);
        Ok(Self {
            agent: Agent::register(port, queries.overriding(&[A::ID]))?,
            key,
            attribute: PhantomData,
        })
    }

    /// Answers each query with the records that `matches` gives, until the port goes.
    pub fn serve(&mut self, mut matches: impl FnMut(&Query<A>) -> Vec<A>) -> Result<Infallible> {
        let key = self.key;
        (self.agent).serve(|request| Self::respond(key, request, &mut matches))
    }

    /// The response to one request, for an event loop. One with a wrong key gets none.
    pub fn answer(
        &self,
        request: &Message,
        matches: impl FnOnce(&Query<A>) -> Vec<A>,
    ) -> Result<Option<Message>> {
        Self::respond(self.key, request, matches)
    }

    /// Its agent.
    pub fn agent(&mut self) -> &mut Agent {
        &mut self.agent
    }

    fn respond(
        key: u64,
        request: &Message,
        matches: impl FnOnce(&Query<A>) -> Vec<A>,
    ) -> Result<Option<Message>> {
        let header = request.sa_header();
        let header = header.filter(|header| [0, key].contains(&header.sm_key.get()));
        let (Some(header), Ok(like)) = (header, request.value()) else {
            return Ok(None);
        };
        let records = matches(&Query {
            like,
            by: header.component_mask.get(),
            is_trusted: header.sm_key != 0,
            from: request.peer(),
        });
        let reply = request.reply();
        Ok(Some(match (request.header().method, &records[..]) {
            (method::GET_TABLE, _) => reply.with_table(&records)?,
            (_, []) => reply.with_status(NO_RECORDS),
            (_, [record]) => reply.with_data(record.as_bytes())?,
            _ => reply.with_status(TOO_MANY_RECORDS),
        }))
    }
}

impl<A> AsFd for SaServer<A> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.agent.as_fd()
    }
}
