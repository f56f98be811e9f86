// SPDX-License-Identifier: GPL-2.0

//! What the tests share: a port with the test as its peer, and ways to assert.

pub use conformance::kagent::{option, status, Agent, Buffer, Context, Post};
pub use conformance::loopback::*;
pub use conformance::mad::*;
pub use conformance::umad::{self, AgentId, Header, Record, Umad};
pub use conformance::{await_idle, wait_until, Registration, PATIENCE};
pub use libc::{EAGAIN, EFAULT, EINTR, EINVAL, EIO, ENODEV, ENOMEM, ENOSPC, EPROTONOSUPPORT};
pub use std::time::{Duration, Instant};

use harness::Stack;
use std::io::{Read, Seek};
use std::os::unix::{fs::OpenOptionsExt, thread::JoinHandleExt};
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::{fs, io, ops::Deref, sync::mpsc};

/// The default sizes of the hardware queues.
pub const SEND_DEPTH: u32 = 128;
pub const RECV_DEPTH: u32 = 512;
/// The data in an RMPP segment of the SA class.
pub const SEGMENT: usize = 200;
/// A timeout that no test outlasts.
pub const NEVER_MS: u32 = 600_000;
/// How long to watch for something that must not happen, where no fence can show it.
pub const GLANCE: Duration = Duration::from_millis(200);

/// The bits of `process_mad`'s result.
pub const HANDLED: u32 = 1;
pub const REPLY: u32 = 2;
pub const CONSUMED: u32 = 4;

pub const PEER_GID: [u8; 16] = ((0xfe80 << 112) | 0x7777_u128).to_be_bytes();
pub const OTHER_GID: [u8; 16] = ((0xfe80 << 112) | 0x8888_u128).to_be_bytes();

pub fn rust_core() -> bool {
    Stack::from_env().unwrap().rust_core()
}

pub fn rust_umad() -> bool {
    Stack::from_env().unwrap().rust_umad()
}

/// A device's first port, with its packets captured.
///
/// When it goes it checks that the MAD layer kept the hardware's rules, and left nothing behind.
pub struct Rig(Port);

impl Rig {
    /// A channel adapter with one port.
    pub fn new() -> Self {
        Self::shaped(0)
    }

    pub fn shaped(flags: u32) -> Self {
        Self::with_ports(flags, 1, 0)
    }

    pub fn with_ports(flags: u32, ports: u32, lmc: u32) -> Self {
        Self::on(&Network::new(), flags, ports, lmc)
    }

    pub fn on(network: &Network, flags: u32, ports: u32, lmc: u32) -> Self {
        let device = network.add(flags, ports, lmc);
        (1..=ports).for_each(|number| device.port(number).set(Reg::Capture, true));
        let port = device.port(u32::from(flags & shape::SWITCH == 0));
        port.set(Reg::Capture, true);
        Self(port)
    }

    /// Two devices with a cable between them, whose packets are not captured.
    pub fn pair(flags: u32, lmc: u32) -> [Self; 2] {
        let network = Network::new();
        let pair = [(); 2].map(|()| Self::on(&network, flags, 1, lmc));
        pair[0].connect(&pair[1]);
        pair.iter().for_each(|rig| rig.set(Reg::Capture, false));
        pair
    }

    /// Makes `process_mad` give `result` for the attribute [`FORCED`].
    pub fn force(&self, result: u32) {
        self.set(Reg::ForcedAttr, FORCED);
        self.set(Reg::ForcedResult, result);
    }

    /// Receives `mad`, and returns what the port sends because of it.
    #[track_caller]
    pub fn answers_to(&self, mad: &Mad) -> Vec<Mad> {
        self.inject(mad);
        self.settle(class::qp(mad.class()))
            .into_iter()
            .map(|packet| packet.mad)
            .collect()
    }

    /// Asserts that the port sends nothing more because of what a QP has received.
    #[track_caller]
    pub fn assert_quiet(&self, qp: u32) {
        let sent = self.settle(qp);
        assert!(sent.is_empty(), "unexpected packets: {sent:?}");
    }

    /// Asserts the value of one of our core's counters, or that the C core has none.
    #[track_caller]
    pub fn assert_counted(&self, name: &str, expected: u64) {
        let path = self.sysfs().join("mad").join(name);
        assert_eq!(path.exists(), rust_core(), "{path:?}");
        if rust_core() {
            assert_eq!(text(path), expected.to_string(), "counter {name}");
        }
    }

    /// Waits until one of our core's counters has this value.
    #[track_caller]
    pub fn await_count(&self, name: &str, expected: u64) {
        let path = self.sysfs().join("mad").join(name);
        wait_until(name, || text(&path) == expected.to_string());
    }

    /// Waits until the MAD layer has seen every send completion of a QP.
    pub fn await_completions(&self, qp: u32) {
        wait_until("the sends are reaped", || self.qp(qp).unwrap().sends == 0);
    }

    pub fn remove(&self) {
        assert_eq!(
            self.device.remove().unwrap(),
            0,
            "verbs objects left on the device"
        );
    }
}

/// The attribute for which [`Rig::force`] decides the driver's result.
pub const FORCED: u16 = 0xff42;

impl Deref for Rig {
    type Target = Port;

    fn deref(&self) -> &Port {
        &self.0
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !thread::panicking() && self.try_get(Reg::Lid).is_ok() {
            for reg in [
                Reg::Overruns,
                Reg::BadSends,
                Reg::Violations,
                Reg::AtomicCalls,
                Reg::CaptureLost,
            ] {
                assert_eq!(self.get(reg), 0, "{reg:?}");
            }
            self.remove();
        }
    }
}

/// The error number of a result, or 0.
pub fn errno<T>(result: io::Result<T>) -> i32 {
    result
        .err()
        .map_or(0, |error| error.raw_os_error().unwrap())
}

/// A file's text, without the line end.
#[track_caller]
pub fn text(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap().trim_end().to_owned()
}

/// The kernel's log, from the moment that this was made.
pub struct KernelLog(fs::File);

impl KernelLog {
    pub fn start() -> Self {
        let mut options = fs::File::options();
        let file = options.read(true).custom_flags(libc::O_NONBLOCK);
        let mut file = file.open("/dev/kmsg").unwrap();
        file.seek(io::SeekFrom::End(0)).unwrap();
        Self(file)
    }

    /// The lines that have come since the last call, and that contain `word`.
    pub fn lines_with(&mut self, word: &str) -> Vec<String> {
        let mut buffer = [0; 8192];
        let records = std::iter::from_fn(|| {
            let len = self.0.read(&mut buffer).ok()?;
            let record = String::from_utf8_lossy(&buffer[..len]);
            Some(record.split_once(';')?.1.lines().next()?.to_owned())
        });
        records.filter(|line| line.contains(word)).collect()
    }

    /// Asserts that exactly one new line has the first of `words`, and that it has the others too.
    #[track_caller]
    pub fn assert_one(&mut self, words: &[&str]) {
        let lines = self.lines_with(words[0]);
        let has_all = |line: &String| words.iter().all(|word| line.contains(word));
        assert!(
            lines.len() == 1 && has_all(&lines[0]),
            "{words:?} in {lines:?}"
        );
    }
}

/// A Get that no driver answers and no flow control holds back.
pub fn get(tid: u64) -> Mad {
    Mad::new(class::PERF, method::GET).with_tid(tid)
}

/// The registration that receives [`get`].
pub fn get_server() -> Registration {
    Registration::server(class::PERF, &[method::GET])
}

/// Opens a port with one agent.
pub fn open_with(port: &Port, wanted: Registration) -> (Umad, AgentId) {
    let umad = Umad::open(port);
    let id = umad.agent(wanted);
    (umad, id)
}

/// Asserts that no handler of `agent` has run since its last event was read.
#[track_caller]
pub fn assert_idle(agent: &Agent) {
    await_idle();
    let event = agent.event_within(Duration::ZERO);
    assert!(event.is_none(), "unexpected event: {event:?}");
}

/// Asserts that the next event is the completion of `buffer`, with this status.
#[track_caller]
pub fn assert_completes(agent: &Agent, buffer: Buffer, status: u32) {
    let report = agent.completed();
    assert_eq!(
        (report.id, report.status),
        (buffer.id, status),
        "buffer and status"
    );
}

/// Asserts that the next events are a response to `request`, then its successful completion.
#[track_caller]
pub fn assert_answered(agent: &Agent, request: Buffer) -> Vec<Mad> {
    let event = agent.received();
    assert_eq!(event.report.id, request.id, "the response's request");
    assert_completes(agent, request, status::SUCCESS);
    event.mads
}

/// A thread that sleeps in a system call.
pub struct Blocked<T>(JoinHandle<T>);

impl<T: Send + 'static> Blocked<T> {
    /// Returns once `call` has gone to sleep, or has ended.
    pub fn start(call: impl FnOnce() -> T + Send + 'static) -> Self {
        let (tell, told) = mpsc::channel();
        let thread = thread::spawn(move || {
            tell.send(fs::canonicalize("/proc/thread-self").unwrap())
                .unwrap();
            call()
        });
        let syscall = told.recv().unwrap().join("syscall");
        let calls = [
            libc::SYS_read,
            libc::SYS_ioctl,
            libc::SYS_openat,
            libc::SYS_ppoll,
            #[cfg(target_arch = "x86_64")]
            libc::SYS_poll,
        ];
        wait_until("the thread sleeps", || {
            let state = fs::read_to_string(&syscall).unwrap_or_default();
            thread.is_finished()
                || calls
                    .iter()
                    .any(|call| state.starts_with(&format!("{call} ")))
        });
        Self(thread)
    }

    #[track_caller]
    pub fn assert_waiting(&self) {
        thread::sleep(GLANCE);
        assert!(!self.0.is_finished(), "the call returned");
    }

    #[track_caller]
    pub fn finish(self) -> T {
        wait_until("the call returns", || self.0.is_finished());
        self.0.join().unwrap()
    }

    /// Signals the thread until its call ends.
    pub fn interrupt(self) -> T {
        extern "C" fn ignore(_: libc::c_int) {}

        // SAFETY: A zeroed `sigaction` is valid, and the handler does nothing.
        unsafe {
            let action = libc::sigaction {
                sa_sigaction: ignore as usize,
                ..std::mem::zeroed()
            };
            libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
        }
        wait_until("the signal ends the call", || {
            // SAFETY: The thread has not been joined, so its id is valid.
            unsafe { libc::pthread_kill(self.0.as_pthread_t(), libc::SIGUSR1) };
            self.0.is_finished()
        });
        self.finish()
    }
}
