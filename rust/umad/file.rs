// SPDX-License-Identifier: GPL-2.0

//! An open `umadN`: its agents, and how their packets reach its mailbox.
//!
//! The port's list of files is locked first, then `control`, then `state`. Handlers take only
//! `state`, so it is never held while user memory is touched or the MAD layer is called.

use crate::{
    abi::{RecordHeader, LONG_HEADER, SHORT_HEADER},
    device::OpenFiles,
    mailbox::Mailbox,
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
    uaccess::UserSliceWriter,
};
use rdma::{
    address::{AhCache, Arrival},
    agent::{Agent, Completed, Discard, Endpoint, Handler, Received},
    device::Port,
    os::{
        cgroup::Cgroup,
        fops::{poll, Ioctl, Operations},
        lease::Owner,
        random,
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
}

pub(crate) struct State {
    pub(crate) agents: [Option<KBox<Registered>>; MAX_AGENTS],
    pub(crate) mailbox: Mailbox,
    /// The device has been removed, or the file closed.
    pub(crate) is_shut: bool,
    pub(crate) reports_send_errors: bool,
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
}

impl Shared {
    #[inline]
    pub(crate) fn header_size(&self) -> usize {
        self.header_size.load(Relaxed)
    }

    pub(crate) fn use_long_headers(&self, long: bool) {
        self.header_size
            .store(if long { LONG_HEADER } else { SHORT_HEADER }, Relaxed);
    }

    /// Changes the mailbox, and wakes readers if that gave them something.
    #[inline(always)]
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
        self.shared.state.lock().mailbox = Mailbox::new(0, None);
    }
}

#[vtable]
impl Operations for UmadFile {
    type Node = Mutex<OpenFiles>;

    fn open(node: &Arc<Self::Node>, _may_block: bool) -> Result<Arc<Self>> {
        let origin = (node.lock().port.as_ref()).map(|port| (port.device_index(), port.number()));
        let shared = try_pin_init!(Shared {
            origin: origin.ok_or(ENXIO)?,
            state <- new_mutex!(State {
                agents: Default::default(),
                mailbox: Mailbox::new(random(), Cgroup::current()),
                is_shut: false,
                reports_send_errors: false,
            }),
            readable: PollCondVarBox::new(c"ib_umad::readable", kernel::static_lock_class!())?,
            header_size: Atomic::new(SHORT_HEADER),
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
            node: node.clone(),
        });
        let file = Arc::pin_init(file, GFP_KERNEL_ACCOUNT)?;
        open.files.push(file.clone(), GFP_KERNEL)?;
        Ok(file)
    }

    fn release(&self) {
        self.shut();
        self.node
            .lock()
            .files
            .retain(|file| !core::ptr::eq(&**file, self));
    }

    fn read(&self, to: UserSliceWriter, may_block: bool) -> Result<usize> {
        self.shared.read(to, may_block)
    }

    fn write_at(&self, from: UserPtr, len: usize) -> Result<usize> {
        self.shared.write(from, len)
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

/// Takes the packets of agent number `id` to its file.
pub(crate) struct Postman {
    pub(crate) shared: Arc<Shared>,
    pub(crate) id: u32,
    /// The cookie of the latest request to be answered, whose completion has nothing left to do.
    pub(crate) answered: Atomic<u64>,
}

impl Handler for Postman {
    fn received(
        &self,
        agent: Endpoint<'_>,
        mad: Received,
        arrival: &Arrival,
        request: Option<u64>,
    ) {
        let mut header = RecordHeader::default();
        header.id = self.id;
        header.length = self.shared.header_size().saturating_add(mad.size()) as u32;
        (header.qp, header.pkey_index) = (arrival.qp().into(), arrival.pkey_index());
        match arrival.reply_address(agent.port()) {
            Ok(address) => header.set_address(&address),
            // A response is owed to its caller even if it could not be replied to.
            Err(_) if request.is_some() => {}
            Err(_) => return agent.count_discard(Discard::BadAddress),
        }
        request.inspect(|&cookie| self.answered.store(cookie, Relaxed));
        let (request, buffer) = (request.map(Into::into), agent.port().mad_size());
        let result = (self.shared)
            .with_mailbox(|state| state.mailbox.receive(&header, mad, request, buffer));
        if let Err(why) = result {
            agent.count_discard(why);
        }
    }

    fn backlog(&self) -> Option<(u32, mad_proto::Millis)> {
        Some(self.shared.state.lock().mailbox.backlog())
    }

    fn completed(&self, _agent: Endpoint<'_>, end: Completed<'_>) {
        if end.cookie == self.answered.load(Relaxed) {
            return;
        }
        self.shared.with_mailbox(|state| match end.result {
            // Only an agent that follows redirects can meet ELOOP, and it must hear of it.
            Err(error) if state.reports_send_errors || error == ETIMEDOUT || error == ELOOP => {
                state.mailbox.fail(end.cookie.into(), end.header, error);
            }
            _ => state.mailbox.end(end.cookie.into()),
        });
    }
}
