// SPDX-License-Identifier: GPL-2.0

//! An agent's file: registering, sending and receiving.

use crate::{
    abi::{self, RecordHeader, HEADER},
    message::Patience,
    wire::{class, method, Qp, HEADER_SIZE, OPA_MAD_SIZE},
    Error, Extension, Failure, Message, Port, Registration, Result,
};
use mad_proto::registration::Role;
use nix::poll::{poll, PollFd, PollFlags, PollTimeout};
use std::{
    collections::VecDeque,
    fs::File,
    io::{self, ErrorKind, Read, Write},
    os::fd::{AsFd, BorrowedFd},
    os::unix::fs::OpenOptionsExt,
    time::{Duration, Instant},
};
use zerocopy::FromBytes;

/// Room for a record of one packet. The kernel tells the size of a longer one.
const SLOT: usize = HEADER + OPA_MAD_SIZE;

/// What an agent receives.
#[derive(Clone, Debug)]
pub enum Event {
    /// A request, or the response to one of its own.
    Received(Message),
    /// One of its sends has failed. The message has that send's common header, and no data.
    Failed(Message, Failure),
}

impl Event {
    fn parse(mut record: Vec<u8>) -> Self {
        match header_of(&record).status as i32 {
            0 => Self::Received(Message::from_record(record)),
            errno => {
                record.truncate(HEADER + HEADER_SIZE);
                Self::Failed(Message::from_record(record), Failure::from_errno(errno))
            }
        }
    }
}

fn header_of(record: &[u8]) -> RecordHeader {
    RecordHeader::read_from_prefix(record).map_or_else(|_| Default::default(), |read| read.0)
}

/// A registered agent with a file of its own. Dropping it cancels its sends.
///
/// In an event loop, wait until [`AsFd::as_fd`] is readable, and call [`Self::receive_within`] with
/// no wait until it gives `None`. Do so after [`Self::request`] and its kin too: they set aside what
/// else arrives, and the descriptor does not show that.
#[derive(Debug)]
pub struct Agent {
    file: File,
    port: Port,
    id: u32,
    features: u32,
    pub(crate) registration: Registration,
    last_tid: u32,
    buffer: Vec<u8>,
    pub(crate) set_aside: VecDeque<Event>,
}

impl Agent {
    /// Opens a port and registers there.
    pub fn register(port: &Port, registration: Registration) -> Result<Self> {
        let (request, path) = (registration.request()?, port.node()?);
        let mut options = File::options();
        let options = options
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK);
        let file = (options.open(&path)).map_err(|cause| Error::File { path, cause })?;
        let failed = |cause| explain(port, "register", cause);
        let features = abi::features(&file).map_err(failed)?;
        (registration.extensions()).try_for_each(|extension| extension.require(features))?;
        let subscribes = !registration.traps.is_empty();
        if subscribes || class::is_smp(registration.class) {
            port.require_infiniband()?;
        }
        if registration.send_errors {
            abi::report_send_errors(&file).map_err(failed)?;
        }
        let id = match features {
            0 => abi::register_plain(&file, request),
            _ => abi::register_extended(&file, request),
        };
        let id = id.map_err(|cause| match cause.raw_os_error().unwrap_or(0) {
            libc::EADDRINUSE => Error::Taken(registration.class),
            // Linux's own modules say no more than this, and the request is known to be valid.
            libc::EINVAL if !registration.methods.is_empty() => Error::Taken(registration.class),
            libc::EPERM if registration.role == Role::Override => Error::Denied("CAP_NET_ADMIN"),
            libc::EPERM if registration.role == Role::Listener => Error::Denied("CAP_NET_RAW"),
            libc::ENOSPC if subscribes => Error::Limit("subscriptions or listeners"),
            libc::ENOSPC => Error::Limit("agents"),
            libc::EOPNOTSUPP if subscribes => Error::NotInfiniBand(port.to_string()),
            _ => failed(cause),
        })?;
        Ok(Self {
            file,
            port: port.clone(),
            id,
            features,
            registration,
            last_tid: 0,
            buffer: vec![0; SLOT],
            set_aside: VecDeque::new(),
        })
    }

    /// Its port.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// Whether the loaded modules have an extension.
    pub fn supports(&self, extension: Extension) -> bool {
        self.features & extension as u32 != 0
    }

    /// Fills in what depends on the agent.
    pub(crate) fn prepare(&mut self, message: &mut Message) -> Result<()> {
        let (own, patience) = (&self.registration, message.patience);
        let start = message.start_mut();
        let mad = &mut start.mad;
        if Qp::of(mad.header.class) != Qp::of(own.class) {
            return Err(Error::Invalid("SMPs and other MADs need separate agents"));
        }
        if class::has_oui(mad.header.class) && mad.oui() == 0 {
            if own.oui == 0 {
                return Err(Error::Invalid(
                    "a MAD of a class from 0x30 to 0x4f needs an OUI",
                ));
            }
            mad.rest[..4].copy_from_slice(&own.oui.to_be_bytes());
        }
        let is_request = !mad.header.is_response();
        if is_request {
            self.last_tid = self.last_tid.wrapping_add(1);
            mad.header.tid.set(self.last_tid.into());
        }
        let is_answered = mad.header.method != method::SEND || mad.header.class == class::BASEBOARD;
        let patience = patience.unwrap_or(match is_request && is_answered {
            true => own.patience,
            false => Patience {
                timeout_ms: 0,
                ..own.patience
            },
        });
        start.record = RecordHeader {
            id: self.id,
            status: 0,
            timeout_ms: patience.timeout_ms,
            retries: patience.retries,
            ..start.record
        };
        Ok(())
    }

    /// Sends a message, and gives a request a new [`Message::tid`]. What becomes of it is an [`Event`].
    pub fn send(&mut self, message: &mut Message) -> Result<()> {
        self.prepare(message)?;
        self.write(message)
    }

    pub(crate) fn write(&self, message: &Message) -> Result<()> {
        let result = (&self.file).write(message.record());
        result.map(drop).map_err(|cause| self.send_error(cause))
    }

    /// Sends up to 1,024 messages by one system call, and gives how many went. It stops at one that
    /// the kernel refuses, which is an error only if it is the first.
    pub fn send_batch(&mut self, messages: &mut [Message]) -> Result<usize> {
        Extension::Batch.require(self.features)?;
        let mut batch = messages.iter_mut().take(abi::MAX_BATCH);
        batch.try_for_each(|message| self.prepare(message))?;
        self.write_batch(messages.iter())
    }

    pub(crate) fn write_batch<'a>(&self, all: impl Iterator<Item = &'a Message>) -> Result<usize> {
        abi::send_batch(&self.file, all.map(Message::record)).map_err(|e| self.send_error(e))
    }

    fn send_error(&self, cause: io::Error) -> Error {
        match cause.raw_os_error().unwrap_or(0) {
            libc::ENOBUFS => Error::Limit("pending sends"),
            libc::EINVAL => Error::Invalid(
                "the kernel refused the MAD's address, route or length, or is sending its like already",
            ),
            // A driver that refuses a send may say this too.
            libc::EIO if self.port.node().is_ok() => Error::System {
                action: "send",
                cause,
            },
            _ => explain(&self.port, "send", cause),
        }
    }

    /// Waits for the next event.
    pub fn receive(&mut self) -> Result<Event> {
        loop {
            if let Some(event) = self.receive_within(Duration::MAX)? {
                return Ok(event);
            }
        }
    }

    /// Waits for the next event, for at most `wait`.
    pub fn receive_within(&mut self, wait: Duration) -> Result<Option<Event>> {
        match self.set_aside.pop_front() {
            None => Ok(self.fetch(1, wait)?.pop()),
            event => Ok(event),
        }
    }

    /// Waits for the next event for at most `wait`, and takes up to `max` by one system call.
    pub fn receive_batch(&mut self, max: usize, wait: Duration) -> Result<Vec<Event>> {
        Extension::Batch.require(self.features)?;
        match self.set_aside.len() {
            0 if max != 0 => self.fetch(max, wait),
            len => Ok(self.set_aside.drain(..len.min(max)).collect()),
        }
    }

    /// Takes up to `max` events from the kernel, and none only once `wait` has passed.
    pub(crate) fn fetch(&mut self, max: usize, wait: Duration) -> Result<Vec<Event>> {
        let start = Instant::now();
        loop {
            match self.read(max.min(abi::MAX_BATCH)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result.map_err(|cause| explain(&self.port, "receive", cause)),
            }
            let left = wait.saturating_sub(start.elapsed());
            if left.is_zero() {
                return Ok(Vec::new());
            }
            let timeout = PollTimeout::try_from(left.as_nanos().div_ceil(1_000_000));
            let mut fds = [PollFd::new(self.file.as_fd(), PollFlags::POLLIN)];
            match poll(&mut fds, timeout.unwrap_or(PollTimeout::MAX)) {
                Ok(_) | Err(nix::Error::EINTR) => {}
                Err(errno) => return Err(explain(&self.port, "wait", errno.into())),
            }
        }
    }

    fn read(&mut self, max: usize) -> io::Result<Vec<Event>> {
        if self.buffer.len() < max * SLOT {
            self.buffer.resize(max * SLOT, 0);
        }
        let event = |slot: &[u8]| {
            let len = (header_of(slot).length as usize).clamp(HEADER + HEADER_SIZE, SLOT);
            Event::parse(slot[..len].into())
        };
        let result = if max > 1 && self.supports(Extension::Batch) {
            abi::receive_batch(&self.file, &mut self.buffer[..max * SLOT], SLOT)
                .map(|count| self.buffer.chunks(SLOT).take(count).map(event).collect())
        } else {
            (self.file.read(&mut self.buffer))
                .map(|len| vec![Event::parse(self.buffer[..len].into())])
        };
        match result {
            Err(error) if error.raw_os_error() == Some(libc::ENOSPC) => self.read_long(),
            result => result,
        }
    }

    /// Reads the record whose header is at the start of the buffer, and which did not fit there.
    fn read_long(&mut self) -> io::Result<Vec<Event>> {
        let mut header = header_of(&self.buffer);
        loop {
            let mut record = vec![0; header.length as usize];
            match self.file.read(&mut record) {
                Ok(len) => {
                    record.truncate(len);
                    return Ok(vec![Event::parse(record)]);
                }
                // A longer one has come before it.
                Err(error) if error.raw_os_error() == Some(libc::ENOSPC) => {
                    header = header_of(&record);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Answers each request with what `answer` gives, until that fails or the port goes.
    ///
    /// A response that is lost or cannot be sent is left for the peer to ask for again.
    pub fn serve<E: From<Error>>(
        &mut self,
        mut answer: impl FnMut(&Message) -> Result<Option<Message>, E>,
    ) -> Result<std::convert::Infallible, E> {
        loop {
            let request = match self.receive()? {
                Event::Received(message) if !message.header().is_response() => message,
                _ => continue,
            };
            if let Some(mut response) = answer(&request)? {
                self.prepare(&mut response)?;
                // A peer can cause a refusal, by repeating a request whose table is on its way.
                _ = self.write(&response);
            }
        }
    }
}

impl AsFd for Agent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn explain(port: &Port, action: &'static str, cause: io::Error) -> Error {
    match cause.raw_os_error() {
        Some(libc::EIO | libc::ENODEV | libc::EPIPE) => Error::Gone(port.to_string()),
        _ => Error::System { action, cause },
    }
}
