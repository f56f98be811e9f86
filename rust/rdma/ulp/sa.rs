// SPDX-License-Identifier: GPL-2.0

//! Queries of the subnet administrator.

use super::{Request, Requester, Response, Target};
use kernel::{prelude::*, time::Delta};
use mad_proto::{
    sa::{self, Attribute, SaHeader},
    wire::method,
};
use zerocopy::{FromBytes, IntoBytes};

/// The records that equal a pattern in some of their fields.
///
/// # Examples
///
/// ```
/// use mad_proto::sa::NodeRecord;
/// use rdma::ulp::Query;
///
/// fn node_with(lid: u16) -> Query<NodeRecord> {
///     Query::by(NodeRecord::BY_LID, |node: &mut NodeRecord| node.lid.set(lid))
/// }
/// ```
pub struct Query<A> {
    /// The pattern.
    pub record: A,
    /// The fields to compare.
    pub components: u64,
    /// The attribute modifier.
    pub modifier: u32,
}

impl<A: Attribute> Query<A> {
    /// Every record.
    pub fn all() -> Self {
        Self::by(0, |_| {})
    }

    /// The records whose `components` are as `fill` sets them.
    pub fn by(components: u64, fill: impl FnOnce(&mut A)) -> Self {
        let mut record = A::new_zeroed();
        fill(&mut record);
        Self {
            record,
            components,
            modifier: 0,
        }
    }
}

/// The answer to [`Sa::table`].
///
/// # Examples
///
/// ```
/// use mad_proto::sa::NodeRecord;
/// use rdma::ulp::{Query, Sa, Table};
///
/// fn highest_lid(sa: &Sa<'_>) -> Result<Option<u16>> {
///     let nodes: Table<NodeRecord> = sa.table(&Query::all())?;
///     let highest = nodes.records()?.map(|node| node.lid.get()).max();
///     Ok(highest)
/// }
/// ```
pub struct Table<A>(Response, core::marker::PhantomData<A>);

impl<A: Attribute> Table<A> {
    /// The records, or `EBADMSG` if they are too short.
    pub fn records(&self) -> Result<impl Iterator<Item = A> + '_> {
        let header = SaHeader::read_from_bytes(self.0.class_header()).map_err(|_| EBADMSG)?;
        sa::records(&header, self.0.data()).ok_or(EBADMSG)
    }
}

/// The SA, where the port knew it to be when [`Requester::sa`] was called.
///
/// # Examples
///
/// ```
/// use kernel::time::Delta;
/// use mad_proto::sa::Attribute;
/// use rdma::ulp::{Query, Requester, Sa};
///
/// const DELETE: u8 = 0x15;
///
/// /// Adds a record, reads it back and removes it, all in a partition of its own.
/// fn try_out<A: Attribute>(requester: &Requester, record: &Query<A>) -> Result<A> {
///     let sa: Sa<'_> = requester.sa(Delta::from_secs(10))?.by(0x8001, 0);
///     sa.set(record)?;
///     let stored = sa.get(record);
///     sa.call(DELETE, record)?.check()?;
///     stored
/// }
/// ```
pub struct Sa<'a> {
    requester: &'a Requester,
    target: Target,
    deadline: Delta,
}

impl Requester {
    /// Finds the SA, for requests that each have this deadline. It is `ENETDOWN` until an SM has
    /// made the port active.
    pub fn sa(&self, deadline: Delta) -> Result<Sa<'_>> {
        let target = Target {
            address: self.port().sa_address()?,
            pkey: sa::DEFAULT_PKEY,
        };
        Ok(Sa {
            requester: self,
            target,
            deadline,
        })
    }
}

impl Sa<'_> {
    /// The same SA, reached in another partition and at another service level.
    pub fn by(mut self, pkey: u16, sl: u8) -> Self {
        (self.target.pkey, self.target.address.sl) = (pkey, sl);
        self
    }

    /// The one record that matches, or `ENOENT`.
    pub fn get<A: Attribute>(&self, query: &Query<A>) -> Result<A> {
        self.call(method::GET, query)?.attribute()
    }

    /// Creates or changes a record, and gives what the SA made of it.
    pub fn set<A: Attribute>(&self, query: &Query<A>) -> Result<A> {
        self.call(method::SET, query)?.attribute()
    }

    /// Every record that matches.
    pub fn table<A: Attribute>(&self, query: &Query<A>) -> Result<Table<A>> {
        let response = self.call(method::GET_TABLE, query)?.check()?;
        Ok(Table(response, core::marker::PhantomData))
    }

    /// A request with any method, and its response whatever the status.
    pub fn call<A: Attribute>(&self, method: u8, query: &Query<A>) -> Result<Response> {
        let header = SaHeader {
            component_mask: query.components.into(),
            ..SaHeader::default()
        };
        let request = Request {
            class_header: header.as_bytes(),
            ..Request::new::<A>(method, query.modifier, query.record.as_bytes())
        };
        self.requester.call(&self.target, &request, self.deadline)
    }
}
