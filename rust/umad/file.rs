// SPDX-License-Identifier: GPL-2.0

//! An open `umadN`: its agents and its mailbox.
//!
//! The port's list of files is locked first, then `control`, then the host's list, then `state`.
//! Handlers take `state`, so it is never held while the MAD layer is called. User memory is touched
//! under no lock.

use crate::{
    abi::{RecordHeader, LONG_HEADER, SHORT_HEADER},
    device::OpenFiles,
    host::Host,
    mailbox::Mailbox,
    postman::Postman,
    quota::{Charge, Quota},
};
use kernel::{
    fs::File,
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        poll::{PollCondVarBox, PollTable},
        Arc, Mutex,
    },
    uaccess::{UserSliceReader, UserSliceWriter},
};
use rdma::{
    address::AhCache,
    agent::Agent,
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
pub(crate) struct Registered {
    pub(crate) agent: Owner<Agent<Postman>>,
    pub(crate) handles: AhCache,
    /// Whether the MAD layer runs RMPP for it.
    pub(crate) has_rmpp: bool,
    /// For the agent, and for its place among the owners or listeners.
    pub(crate) _charges: (Charge, Option<Charge>),
}

pub(crate) struct State {
    pub(crate) agents: [Option<KBox<Registered>>; MAX_AGENTS],
    pub(crate) mailbox: Mailbox,
    /// The device has been removed, or the file closed.
    pub(crate) is_shut: bool,
    pub(crate) reports_send_errors: bool,
}

impl State {
    /// The agent with the `id` that a user gave.
    pub(crate) fn agent(&mut self, id: u32) -> Option<&mut Registered> {
        get_nospec(&mut self.agents, id as usize)?.as_deref_mut()
    }
}

/// What a file shares with its agents' handlers.
#[pin_data]
pub(crate) struct Shared {
    #[pin]
    pub(crate) state: Mutex<State>,
    pub(crate) readable: PollCondVarBox,
    /// The size of a record's header. It does not change once an agent has been registered.
    header_size: Atomic<usize>,
    /// The index of the device and the number of the port, for tracing.
    pub(crate) origin: (u32, u32),
    pub(crate) quota: Arc<Quota>,
    pub(crate) host: Arc<Host>,
}

impl Shared {
    #[inline]
    pub(crate) fn header_size(&self) -> usize {
        self.header_size.load(Relaxed)
    }

    /// The header of a record for agent `id`, with a message of `len` bytes.
    pub(crate) fn header_for(&self, id: u32, len: usize) -> RecordHeader {
        let mut header = RecordHeader::default();
        (header.id, header.length) = (id, self.header_size().saturating_add(len) as u32);
        header
    }

    pub(crate) fn use_long_headers(&self, long: bool) {
        self.header_size
            .store(if long { LONG_HEADER } else { SHORT_HEADER }, Relaxed);
    }

    /// Changes the mailbox, and wakes readers if that gave them something.
    pub(crate) fn with_mailbox<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let had_unread = state.mailbox.has_unread();
        let result = change(&mut state);
        let wakes = !had_unread && state.mailbox.has_unread();
        drop(state);
        if wakes {
            self.readable.notify_all();
        }
        result
    }
}

/// What registering and unregistering change.
pub(crate) struct Control {
    /// `None` once the file is shut.
    pub(crate) port: Option<Port>,
    /// An agent has been registered, which fixes the size of headers.
    pub(crate) is_used: bool,
}

#[pin_data]
pub(crate) struct UmadFile {
    #[pin]
    pub(crate) control: Mutex<Control>,
    pub(crate) shared: Arc<Shared>,
    /// Limits its lines in the kernel log.
    #[pin]
    pub(crate) lines: RateLimit,
    node: Arc<Mutex<OpenFiles>>,
}

impl UmadFile {
    /// Unregisters every agent, lets go of the port, and wakes every reader.
    pub(crate) fn shut(&self) {
        let mut control = self.control.lock();
        let mut state = self.shared.state.lock();
        state.is_shut = true;
        let agents = core::mem::take(&mut state.agents);
        drop(state);
        self.shared.readable.notify_all();
        drop(agents);
        control.port = None;
        let empty = Mailbox::new(&self.shared.quota, None);
        let unread = core::mem::replace(&mut self.shared.state.lock().mailbox, empty);
        drop(unread);
    }

    fn new(node: &Arc<Mutex<OpenFiles>>, host: &Arc<Host>, quota: Quota) -> Result<Arc<Self>> {
        let quota = &Arc::new(quota, GFP_KERNEL_ACCOUNT)?;
        let origin = (node.lock().port.as_ref()).map(|port| (port.device_index(), port.number()));
        let shared = try_pin_init!(Shared {
            origin: origin.ok_or(ENXIO)?,
            state <- new_mutex!(State {
                agents: Default::default(),
                mailbox: Mailbox::new(quota, Cgroup::current()),
                is_shut: false,
                reports_send_errors: false,
            }),
            readable: PollCondVarBox::new(c"ib_umad::readable", kernel::static_lock_class!())?,
            header_size: Atomic::new(SHORT_HEADER),
            quota: quota.clone(),
            host: host.clone(),
        });
        let shared = Arc::try_pin_init(shared, GFP_KERNEL_ACCOUNT)?;
        let mut open = node.lock();
        let port = open.port.clone().ok_or(ENXIO)?;
        if !port.is_visible() {
            return Err(EPERM);
        }
        let file = pin_init!(Self {
            control <- new_mutex!(Control { port: Some(port), is_used: false }),
            shared,
            lines <- RateLimit::new(),
            node: node.clone(),
        });
        let file = Arc::pin_init(file, GFP_KERNEL_ACCOUNT)?;
        host.add(&file.shared)?;
        (open.files.push(file.clone(), GFP_KERNEL)).inspect_err(|_| host.remove(&file.shared))?;
        Ok(file)
    }
}

#[vtable]
impl Operations for UmadFile {
    type Node = Mutex<OpenFiles>;

    fn open(node: &Arc<Self::Node>, _may_block: bool) -> Result<Arc<Self>> {
        let host = node.lock().host.clone();
        let quota = host.tenants.lock().open()?;
        let membership = quota.membership();
        Self::new(node, &host, quota).inspect_err(|_| host.tenants.lock().close(membership))
    }

    fn release(&self) {
        self.shut();
        let Shared { host, quota, .. } = &*self.shared;
        host.remove(&self.shared);
        host.tenants.lock().close(quota.membership());
        self.node
            .lock()
            .files
            .retain(|file| !core::ptr::eq(&**file, self));
    }

    fn read(&self, to: UserSliceWriter, may_block: bool) -> Result<usize> {
        self.shared.read(to, may_block)
    }

    fn write(&self, from: UserSliceReader) -> Result<usize> {
        self.send(from)
    }

    fn poll(&self, file: &File, table: PollTable<'_>) -> u32 {
        table.register_wait(file, &self.shared.readable);
        match &*self.shared.state.lock() {
            state if state.is_shut => poll::ERROR,
            state if state.mailbox.has_unread() => poll::WRITABLE | poll::READABLE,
            _ => poll::WRITABLE,
        }
    }

    fn ioctl(&self, ioctl: Ioctl) -> Result<usize> {
        self.handle(ioctl)
    }
}
