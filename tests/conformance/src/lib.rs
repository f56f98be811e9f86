// SPDX-License-Identifier: GPL-2.0

//! What a program in the guest needs to exercise the MAD layer: the loopback HCA's controls, a
//! raw umad client and a kernel agent. It shares no code with the stack under test.
//!
//! A call whose failure a test may expect returns a `Result`; the others panic.
//!
//! ```no_run
//! use conformance::{loopback::Network, mad::*, umad::Umad, Registration};
//!
//! conformance::load_modules();
//! let (a, b) = Network::new().cabled_pair();
//! let (client, server) = (Umad::open(&a), Umad::open(&b));
//! let id = client.agent(Registration::client(1));
//! server.agent(Registration::server(class::PERF, &[method::GET]));
//! client.send(id.to(b.lid(), 1), &Mad::new(class::PERF, method::GET).with_tid(7));
//! assert_eq!(server.receive().mad.tid() as u32, 7);
//! ```

pub mod batch;
pub mod extensions;
pub mod kagent;
pub mod loopback;
pub mod mad;
pub mod process;
pub mod umad;

use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

/// How long to wait for something that must happen, on however slow a machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// The OUI that vendor MADs and registrations have unless told otherwise.
pub const OUI: u32 = 0x001405;

/// Loads the loopback HCA and the kernel agent from where the harness puts them, if need be.
pub fn load_modules() {
    for name in ["ib_loopback", "ib_mad_kagent"] {
        if !Path::new("/dev").join(name).exists() {
            let module = format!("/modules/tests/{name}.ko");
            assert!(
                Path::new(&module).exists(),
                "no {module}: this runs only in a guest"
            );
            assert!(Command::new("insmod")
                .arg(&module)
                .status()
                .unwrap()
                .success());
        }
    }
}

/// Waits until `done` holds.
#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Waits until no other task can run. The kernel has then done all the work that it had queued,
/// on whichever threads, except for work that has gone to sleep.
#[track_caller]
pub fn await_idle() {
    wait_until("no other task can run", || {
        let load = std::fs::read_to_string("/proc/loadavg").unwrap();
        load.contains(" 1/")
    });
}

/// Issues an ioctl whose argument is `arg`, which must be as large as the command expects.
fn ioctl<T: zerocopy::FromBytes>(file: &impl AsRawFd, cmd: u32, arg: &mut T) -> io::Result<u32> {
    // SAFETY: Each caller in this crate passes the structure of its command, and `FromBytes` makes
    // whatever the kernel writes there valid.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), cmd.into(), std::ptr::from_mut(arg)) };
    u32::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// Turns `EAGAIN` into `None`, and panics on other errors.
#[track_caller]
fn unless_empty<T>(result: io::Result<T>) -> Option<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
        result => Some(result.unwrap()),
    }
}

/// What an agent asks for, in userspace or in the kernel.
#[derive(Clone, Copy, Debug, Default)]
pub struct Registration {
    pub qp: u32,
    /// 0 for an agent that takes no requests.
    pub class: u8,
    pub version: u8,
    pub oui: u32,
    /// Bit N stands for method N.
    pub methods: u128,
    pub rmpp: u8,
    pub flags: u32,
}

impl Registration {
    /// The flag by which an agent does RMPP itself.
    pub const USER_RMPP: u32 = 1;

    /// An agent that sends, and gets only responses.
    pub fn client(qp: u32) -> Self {
        Self {
            qp,
            ..Self::default()
        }
    }

    /// An agent that gets requests with these methods, in version 1 of a class.
    pub fn server(class: u8, methods: &[u8]) -> Self {
        Self {
            class,
            version: 1,
            oui: OUI,
            methods: methods.iter().fold(0, |mask, method| mask | (1 << method)),
            ..Self::client(mad::class::qp(class))
        }
    }

    /// The same, with RMPP done by the kernel.
    pub fn with_rmpp(self) -> Self {
        Self { rmpp: 1, ..self }
    }

    fn method_words(&self) -> [u64; 2] {
        [self.methods as u64, (self.methods >> 64) as u64]
    }
}
