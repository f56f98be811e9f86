// SPDX-License-Identifier: GPL-2.0

//! Setting and removing limits on the rate of requests.

use super::list::find;
use crate::HEAP;
use kernel::prelude::*;
use mad_proto::{
    ctl::Limit,
    limit::{BadLimit, RateLimits},
};
use rdma::os::{random, task, user::read_sized};

fn read(argument: UserPtr) -> Result<Limit> {
    let limit = read_sized(argument, size_of::<Limit>())?;
    task::may_administer().then_some(limit).ok_or(EPERM)
}

/// Handles `IB_MAD_CTL_SET_LIMIT`.
pub(super) fn set(argument: UserPtr) -> Result {
    let limit = read(argument)?;
    let qp = find(&limit.place)?;
    // If the QP has a table already, this one is freed after unlocking.
    let mut spare = Some(RateLimits::new(&HEAP, random()).map_err(|_| ENOMEM)?);
    let result = qp.change_limits(|limits| {
        *limits = limits.take().or_else(|| spare.take());
        limits.as_mut().ok_or(BadLimit::Invalid)?.set(&limit)
    });
    result.map_err(|error| match error {
        BadLimit::Invalid => EINVAL,
        BadLimit::Full => ENOSPC,
    })
}

/// Handles `IB_MAD_CTL_DEL_LIMIT`.
pub(super) fn delete(argument: UserPtr) -> Result {
    let limit = read(argument)?;
    let qp = find(&limit.place)?;
    // An empty table is freed after unlocking.
    let unused = qp.change_limits(|limits| {
        let is_removed = limits.as_mut()?.remove(&limit);
        is_removed.then(|| limits.take_if(|limits| limits.is_empty()))
    });
    unused.map(drop).ok_or(ENOENT)
}
