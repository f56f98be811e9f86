// SPDX-License-Identifier: GPL-2.0

//! How much a file, a process and a cgroup may ask of the MAD layer.
//!
//! Each gets only a part of what there is, so there is always some left for others, for a subnet
//! manager and for the kernel. The counts are for the whole host, and so hold for each QP too.

use kernel::{
    new_mutex,
    prelude::*,
    rbtree::RBTree,
    sync::{Arc, Mutex},
};
use mad_proto::{
    engine::{MAX_AGENTS, MAX_BUFFERS, MAX_LISTENERS, MAX_OWNERS},
    invariant::Tally,
};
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
struct TenantAccount([Gauge; 5]);

impl TenantAccount {
    const fn new() -> Self {
        Self([const { Gauge::new() }; 5])
    }

    fn of(&self, resource: Resource) -> &Gauge {
        #[expect(clippy::indexing_slicing, reason = "there is one for each resource")]
        &self.0[resource as usize]
    }
}

static ALL_FILES: TenantAccount = TenantAccount::new();

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Tenant {
    Process(u32),
    Cgroup(u64),
}

/// The accounts of those who have files open, and the number of those files.
#[pin_data]
pub(crate) struct Tenants {
    #[pin]
    accounts: Mutex<RBTree<Tenant, (Arc<TenantAccount>, usize)>>,
}

impl Tenants {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let this = pin_init!(Self { accounts <- new_mutex!(RBTree::new()) });
        Arc::pin_init(this, GFP_KERNEL)
    }
}

/// Keeps a tenant's account open for one file.
pub(crate) struct Membership(Arc<Tenants>, Tenant);

impl Membership {
    fn new(tenants: &Arc<Tenants>, tenant: Tenant) -> Result<(Arc<TenantAccount>, Self)> {
        let mut accounts = tenants.accounts.lock();
        let account = if let Some((account, files)) = accounts.get_mut(&tenant) {
            files.raise(1);
            account.clone()
        } else {
            let account = Arc::new(TenantAccount::new(), GFP_KERNEL)?;
            accounts.try_create_and_insert(tenant, (account.clone(), 1), GFP_KERNEL)?;
            account
        };
        Ok((account, Self(tenants.clone(), tenant)))
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let mut accounts = self.0.accounts.lock();
        match accounts.get_mut(&self.1) {
            Some((_, files @ 2..)) => files.lower(1),
            _ => drop(accounts.remove(&self.1)),
        }
    }
}

/// The accounts that one file draws on.
pub(crate) struct Quota {
    file: TenantAccount,
    process: Arc<TenantAccount>,
    cgroup: Arc<TenantAccount>,
    is_administrator: bool,
}

impl Quota {
    /// The quota for a file that the calling task opens, and what the file holds until it closes.
    pub(crate) fn for_caller(tenants: &Arc<Tenants>) -> Result<(Self, [Membership; 2])> {
        let (process, in_process) = Membership::new(tenants, Tenant::Process(task::identity().0))?;
        let (cgroup, in_cgroup) = Membership::new(tenants, Tenant::Cgroup(cgroup::id()))?;
        let quota = Self {
            file: TenantAccount::new(),
            process,
            cgroup,
            is_administrator: task::is_administrator(),
        };
        Ok((quota, [in_process, in_cgroup]))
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

/// One item of a resource, and its memory, that count against a quota until dropped.
pub(crate) struct Charge {
    quota: Arc<Quota>,
    bytes: u32,
    item: Resource,
}

impl Charge {
    pub(crate) fn new(quota: &Arc<Quota>, item: Resource, bytes: usize) -> Option<Self> {
        let mut charge = quota.take(item, 1).then(|| Self {
            quota: quota.clone(),
            bytes: 0,
            item,
        })?;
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
        self.quota.give_back(Resource::Bytes, self.bytes as usize);
        self.quota.give_back(self.item, 1);
    }
}
