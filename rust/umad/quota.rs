// SPDX-License-Identifier: GPL-2.0

//! How much a file, a process and a cgroup may ask of the MAD layer.
//!
//! Each gets only a part of what there is, so there is always some left for others, for a subnet
//! manager and for the kernel. The counts are for the whole host, and so hold for each QP too.

use kernel::{prelude::*, rbtree::RBTree, sync::Arc};
use mad_proto::engine::{MAX_AGENTS, MAX_BUFFERS, MAX_LISTENERS, MAX_OWNERS};
use rdma::os::{
    cgroup,
    memory::{self, Gauge},
    task,
};

#[derive(Clone, Copy)]
pub(crate) enum Resource {
    /// The memory of agents, of writes, and of their unread outcomes.
    Bytes,
    /// Writes whose outcome is pending or unread.
    Writes,
    Agents,
    Owners,
    Listeners,
}

impl Resource {
    /// How much there is, and how much of that one file may have.
    fn limits(self) -> (usize, usize) {
        match self {
            Self::Bytes => (memory::total() / 4, 384 << 20),
            Self::Writes => (MAX_BUFFERS as usize, 1 << 18),
            Self::Agents => (MAX_AGENTS as usize, usize::MAX),
            Self::Owners => (MAX_OWNERS as usize, usize::MAX),
            Self::Listeners => (MAX_LISTENERS as usize, usize::MAX),
        }
    }
}

/// In 32nds, what a process, its cgroup and all files together may have.
const SHARES: [usize; 3] = [24, 26, 28];
/// The same for an administrator's process, as long as it holds little.
const RESERVE: [usize; 3] = [2, 31, 31];

/// What someone holds.
struct Account([Gauge; 5]);

impl Account {
    const fn new() -> Self {
        Self([const { Gauge::new() }; 5])
    }

    fn of(&self, resource: Resource) -> &Gauge {
        #[expect(clippy::indexing_slicing, reason = "there is one for each resource")]
        &self.0[resource as usize]
    }
}

static ALL_FILES: Account = Account::new();

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Tenant {
    Process(u32),
    Cgroup(u64),
}

/// The accounts of those who have files open, and the number of those files.
pub(crate) struct Tenants(RBTree<Tenant, (Arc<Account>, usize)>);

impl Tenants {
    pub(crate) fn new() -> Self {
        Self(RBTree::new())
    }

    /// The quota for a file that the calling task opens. [`Self::close`] must follow.
    pub(crate) fn open(&mut self) -> Result<Quota> {
        let (process, cgroup) = (
            Tenant::Process(task::identity().0),
            Tenant::Cgroup(cgroup::id()),
        );
        Ok(Quota {
            file: Account::new(),
            process: self.join(process)?,
            cgroup: self.join(cgroup).inspect_err(|_| self.leave(process))?,
            tenants: [process, cgroup],
            is_administrator: task::is_administrator(),
        })
    }

    pub(crate) fn close(&mut self, tenants: Membership) {
        tenants.0.into_iter().for_each(|tenant| self.leave(tenant));
    }

    fn join(&mut self, tenant: Tenant) -> Result<Arc<Account>> {
        if let Some((account, files)) = self.0.get_mut(&tenant) {
            *files = files.wrapping_add(1);
            return Ok(account.clone());
        }
        let account = Arc::new(Account::new(), GFP_KERNEL)?;
        (self.0).try_create_and_insert(tenant, (account.clone(), 1), GFP_KERNEL)?;
        Ok(account)
    }

    fn leave(&mut self, tenant: Tenant) {
        match self.0.get_mut(&tenant) {
            Some((_, files @ 2..)) => *files = files.wrapping_sub(1),
            _ => drop(self.0.remove(&tenant)),
        }
    }
}

/// Whose a file is.
pub(crate) struct Membership([Tenant; 2]);

/// The accounts that one file draws on.
pub(crate) struct Quota {
    file: Account,
    process: Arc<Account>,
    cgroup: Arc<Account>,
    tenants: [Tenant; 2],
    is_administrator: bool,
}

impl Quota {
    pub(crate) fn membership(&self) -> Membership {
        Membership(self.tenants)
    }

    fn gauges(&self, resource: Resource) -> [&Gauge; 4] {
        [&self.file, &*self.process, &*self.cgroup, &ALL_FILES].map(|account| account.of(resource))
    }

    fn take(&self, resource: Resource, amount: usize) -> bool {
        let (gauges, (total, file)) = (self.gauges(resource), resource.limits());
        let take_within = |shares: [usize; 3]| {
            let [process, cgroup, all] = shares.map(|share| (total / 32).wrapping_mul(share));
            let limits = gauges.iter().zip([file, process, cgroup, all]);
            let taken = limits
                .take_while(|&(gauge, limit)| gauge.take(amount, limit))
                .count();
            if taken < gauges.len() {
                (gauges.iter().take(taken)).for_each(|gauge| gauge.give_back(amount));
            }
            taken == gauges.len()
        };
        take_within(SHARES) || (self.is_administrator && take_within(RESERVE))
    }

    fn give_back(&self, resource: Resource, amount: usize) {
        (self.gauges(resource).iter()).for_each(|gauge| gauge.give_back(amount));
    }
}

/// Memory, and perhaps one item of another resource, that count against a quota until dropped.
pub(crate) struct Charge {
    quota: Arc<Quota>,
    bytes: u32,
    item: Option<Resource>,
}

impl Charge {
    /// A charge of nothing, for [`Self::resize`].
    pub(crate) fn empty(quota: &Arc<Quota>) -> Self {
        Self {
            quota: quota.clone(),
            bytes: 0,
            item: None,
        }
    }

    pub(crate) fn new(quota: &Arc<Quota>, item: Resource, bytes: usize) -> Option<Self> {
        let mut charge = Self::empty(quota);
        charge.item = Some(quota.take(item, 1).then_some(item)?);
        charge.resize(bytes).then_some(charge)
    }

    /// Makes it count for `bytes`, if there is room. There always is for fewer.
    pub(crate) fn resize(&mut self, bytes: usize) -> bool {
        let (Ok(new), old) = (u32::try_from(bytes), self.bytes as usize) else {
            return false;
        };
        if bytes < old {
            self.quota.give_back(Resource::Bytes, old.abs_diff(bytes));
        } else if bytes > old && !self.quota.take(Resource::Bytes, old.abs_diff(bytes)) {
            return false;
        }
        self.bytes = new;
        true
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.resize(0);
        self.item.inspect(|&item| self.quota.give_back(item, 1));
    }
}
