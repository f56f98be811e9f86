// SPDX-License-Identifier: GPL-2.0

//! An open `umadN`: its agents, its pending writes and its mailbox.
//!
//! `registering` is locked first, then the host's ranking, then `state`. Handlers take the last two,
//! so those are spinlocks, and the MAD layer is never called under them. User memory is touched
//! under no lock.

use crate::{
    abi::{LONG_HEADER, SHORT_HEADER},
    handler::FileHandler,
    mailbox::Mailbox,
    pending::PendingWrites,
    quota::{Charge, Membership, Quota, Tenants},
    ranking::Ranking,
    record::Record,
    unsolicited::{Kind, PerKind},
};
use kernel::{
    fs::File,
    new_mutex, new_spinlock,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{
        atomic::{Atomic, Relaxed},
        poll::{PollCondVarBox, PollTable},
        Arc, Mutex, SpinLock,
    },
    uaccess::{UserSliceReader, UserSliceWriter},
};
use rdma::{
    address::AhCache,
    agent::{Agent, Discard},
    device::Port,
    os::{
        cgroup::Cgroup,
        fops::{poll, Ioctl, Operations},
        get_nospec,
        lease::Owner,
        ratelimit::RateLimit,
    },
};

/// The most agents of one file.
pub(crate) const MAX_AGENTS: usize = 32;

/// One of a file's agents. A write holds a lease on it.
pub(crate) struct FileAgent {
    pub(crate) agent: Owner<Agent<FileHandler>>,
    pub(crate) handles: AhCache,
    /// Whether the MAD layer runs RMPP for it.
    pub(crate) has_rmpp: bool,
    /// For the agent, and for its place among the owners or listeners.
    pub(crate) _charges: (Charge, Option<Charge>),
}

/// What a file has until it is closed, or its device is removed.
pub(crate) struct FileState {
    pub(crate) agents: [Option<KBox<FileAgent>>; MAX_AGENTS],
    pub(crate) pending: PendingWrites,
    pub(crate) mailbox: Mailbox,
    pub(crate) port: Port,
    pub(crate) reports_send_errors: bool,
}

impl FileState {
    /// The agent with the `id` that a user gave.
    pub(crate) fn agent(&mut self, id: u32) -> Option<&mut FileAgent> {
        get_nospec(&mut self.agents, id as usize)?.as_deref_mut()
    }
}

#[pin_data]
pub(crate) struct OpenFile {
    /// Held while an agent comes or goes. It tells whether the file has ever had one.
    #[pin]
    pub(crate) registering: Mutex<bool>,
    #[pin]
    pub(crate) state: SpinLock<Option<FileState>>,
    pub(crate) readable: PollCondVarBox,
    /// The size of a record's header. It does not change once an agent has been registered.
    header_size: Atomic<usize>,
    /// The index of the device and the number of the port, for tracing.
    pub(crate) origin: (u32, u32),
    pub(crate) quota: Arc<Quota>,
    /// Pays for unread responses.
    pub(crate) cgroup: Option<Cgroup>,
    pub(crate) ranking: Arc<Ranking>,
    /// Its places in `ranking`. They change only under that lock and `state` together.
    pub(crate) ranks: PerKind<Atomic<usize>>,
    /// Limits its lines in the kernel log.
    #[pin]
    pub(crate) log_limit: RateLimit,
}

impl OpenFile {
    fn new(port: Port, quota: Quota, ranking: &Arc<Ranking>) -> Result<Arc<Self>> {
        let this = try_pin_init!(Self {
            origin: (port.device_index(), port.number()),
            registering <- new_mutex!(false),
            state <- new_spinlock!(Some(FileState {
                agents: Default::default(),
                pending: PendingWrites::new(),
                mailbox: Mailbox::default(),
                port,
                reports_send_errors: false,
            })),
            readable: PollCondVarBox::new(c"ib_umad::readable", kernel::static_lock_class!())?,
            header_size: Atomic::new(SHORT_HEADER),
            quota: Arc::new(quota, GFP_KERNEL_ACCOUNT)?,
            cgroup: Cgroup::current(),
            ranking: ranking.clone(),
            ranks: PerKind(Kind::ALL.map(|_| Atomic::new(0))),
            log_limit <- RateLimit::new(),
        });
        Arc::try_pin_init(this, GFP_KERNEL_ACCOUNT)
    }

    /// Tells it from every other file.
    pub(crate) fn key(&self) -> usize {
        core::ptr::from_ref(self) as usize
    }

    pub(crate) fn port(&self) -> Option<Port> {
        self.with_state(|state| state.port.clone())
    }

    pub(crate) fn header_size(&self) -> usize {
        self.header_size.load(Relaxed)
    }

    /// The size of a record with a message of `len` bytes.
    pub(crate) fn record_size(&self, len: usize) -> usize {
        self.header_size().saturating_add(len)
    }

    pub(crate) fn use_long_headers(&self, long: bool) {
        let size = if long { LONG_HEADER } else { SHORT_HEADER };
        self.header_size.store(size, Relaxed);
    }

    /// Runs `action` under the spinlock, unless the file has been shut. Wakes readers if that has
    /// given them something.
    pub(crate) fn with_state<R>(&self, action: impl FnOnce(&mut FileState) -> R) -> Option<R> {
        let mut guard = self.state.lock();
        let state = (*guard).as_mut()?;
        let was_empty = !state.mailbox.has_unread();
        let result = action(state);
        let wakes = was_empty && state.mailbox.has_unread();
        drop(guard);
        if wakes {
            self.readable.notify_all();
        }
        Some(result)
    }

    /// Discards the record that `choose` takes from the mailbox. Tells whether there was one.
    pub(crate) fn evict(&self, choose: impl FnOnce(&mut Mailbox) -> Option<Record>) -> bool {
        let record = self.with_state(|state| choose(&mut state.mailbox));
        let lost = record.flatten();
        lost.map(|lost| self.discard(lost, Discard::UnreadLimit))
            .is_some()
    }

    /// Frees a record that has left the mailbox unread, and counts it against its agent.
    pub(crate) fn discard(&self, record: Record, why: Discard) {
        let agent = self.with_state(|state| Some(state.agent(record.header.id)?.agent.clone()));
        if let Some((agent, mad)) = agent.flatten().zip(record.message()) {
            agent.endpoint().count_discard_of(why, mad);
        }
    }
}

/// Wakes every reader of a file, unregisters its agents, and lets go of its port.
fn shut(file: &Arc<OpenFile>) {
    let _registering = file.registering.lock();
    let state = file.state.lock().take();
    file.readable.notify_all();
    drop(state);
    for kind in Kind::ALL {
        if file.ranks.of(kind).load(Relaxed) != 0 {
            file.ranking.update(file, kind);
        }
    }
}

/// The port behind a umad node and the files that are open on it, until the port is removed.
type Attached = Option<(Port, RBTree<usize, Arc<OpenFile>>)>;

#[pin_data]
pub(crate) struct PortFiles {
    #[pin]
    attached: Mutex<Attached>,
    tenants: Arc<Tenants>,
    ranking: Arc<Ranking>,
}

impl PortFiles {
    pub(crate) fn new(
        port: &Port,
        tenants: &Arc<Tenants>,
        ranking: &Arc<Ranking>,
    ) -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            attached <- new_mutex!(Some((port.clone(), RBTree::new()))),
            tenants: tenants.clone(),
            ranking: ranking.clone(),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Cuts every file off from the port.
    pub(crate) fn remove(&self) {
        let attached = self.attached.lock().take();
        if let Some((_, files)) = attached {
            files.values().for_each(shut);
        }
    }
}

/// What the descriptor of an [`OpenFile`] holds.
pub(crate) struct UmadFile {
    file: Arc<OpenFile>,
    port_files: Arc<PortFiles>,
    _memberships: [Membership; 2],
}

#[vtable]
impl Operations for UmadFile {
    type Node = PortFiles;

    fn open(node: &Arc<PortFiles>, _may_block: bool) -> Result<Arc<Self>> {
        let port = node.attached.lock().as_ref().map(|(port, _)| port.clone());
        let port = port.ok_or(ENXIO)?;
        if !port.is_visible() {
            return Err(EPERM);
        }
        // A full cgroup can make these allocations wait, so they come before the port's lock.
        let (quota, memberships) = Quota::for_caller(&node.tenants)?;
        let file = OpenFile::new(port, quota, &node.ranking)?;
        let entry = RBTreeNode::new(file.key(), file.clone(), GFP_KERNEL_ACCOUNT)?;
        let this = Self {
            file,
            port_files: node.clone(),
            _memberships: memberships,
        };
        let this = Arc::new(this, GFP_KERNEL_ACCOUNT)?;
        (*node.attached.lock())
            .as_mut()
            .ok_or(ENXIO)?
            .1
            .insert(entry);
        Ok(this)
    }

    fn release(&self) {
        shut(&self.file);
        if let Some((_, files)) = &mut *self.port_files.attached.lock() {
            files.remove(&self.file.key());
        }
    }

    fn read(&self, to: UserSliceWriter, may_block: bool) -> Result<usize> {
        self.file.read(to, may_block)
    }

    fn write(&self, from: UserSliceReader) -> Result<usize> {
        self.file.write(from)
    }

    fn poll(&self, file: &File, table: PollTable<'_>) -> u32 {
        table.register_wait(file, &self.file.readable);
        match self.file.with_state(|state| state.mailbox.has_unread()) {
            None => poll::ERROR,
            Some(true) => poll::WRITABLE | poll::READABLE,
            Some(false) => poll::WRITABLE,
        }
    }

    fn ioctl(&self, ioctl: Ioctl) -> Result<usize> {
        crate::ioctl::handle(&self.file, ioctl)
    }
}
