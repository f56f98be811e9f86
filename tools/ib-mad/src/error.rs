// SPDX-License-Identifier: GPL-2.0

//! What can go wrong.

use crate::{sa, wire::status, Extension};
use std::{io, path::PathBuf};

/// The result of this crate's functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its text is whole, and needs no source to be understood.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No port has a umad node.
    #[error("ib_umad is not loaded, or no port carries MADs")]
    NoPorts,
    /// No port has this name or GUID.
    #[error("there is no port {wanted:?}, only {}", known.join(", "))]
    NoSuchPort {
        /// What was asked for.
        wanted: String,
        /// The ports that there are.
        known: Vec<String>,
    },
    /// A device node or a file in sysfs cannot be used.
    #[error("cannot open {}: {cause}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// The loaded modules lack an extension.
    #[error("unsupported: {} needs the {module} of ib-mad-rs, but the kernel's own is loaded", extension.name())]
    Unsupported {
        /// The extension.
        extension: Extension,
        /// The module that would have to be replaced.
        module: &'static str,
    },
    /// Another agent owns one of the requests of a registration.
    #[error("another agent already serves some of these requests of class {0:#04x}")]
    Taken(u8),
    /// The process lacks this capability.
    #[error("this registration needs {0}")]
    Denied(&'static str),
    /// A limit of the kernel's is reached.
    #[error("there are too many {0} already")]
    Limit(&'static str),
    /// The port is a RoCE port, say, and so has no subnet manager.
    #[error("port {0} is not an InfiniBand port")]
    NotInfiniBand(String),
    /// The port does not know its subnet manager.
    #[error("no subnet manager has made port {0} active")]
    NoManager(String),
    /// The port's P_Key table lacks this key.
    #[error("port {0} is not in partition {1:#06x}")]
    NoPartition(String, u16),
    /// The device was removed, or its driver unloaded.
    #[error("port {0} has gone")]
    Gone(String),
    /// An argument cannot be right.
    #[error("{0}")]
    Invalid(&'static str),
    /// Data does not fit its message.
    #[error("{len} bytes do not fit a message with room for {room}")]
    TooLong {
        /// The size of the data.
        len: usize,
        /// The most that fits.
        room: usize,
    },
    /// A request ended without a response.
    #[error(transparent)]
    Failed(#[from] Failure),
    /// A response has this status.
    #[error("the peer answered with status {0:#06x}: {meaning}", meaning = meaning(*.0))]
    Status(u16),
    /// A message does not hold what it should.
    #[error("the peer sent {0}")]
    Malformed(&'static str),
    /// A system call failed for another reason.
    #[error("cannot {action}: {cause}")]
    System {
        /// What it was for.
        action: &'static str,
        /// The system's error.
        cause: io::Error,
    },
}

/// Why a send that the kernel had accepted came to nothing.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// No response or acknowledgement came.
    #[error("the peer did not answer in time")]
    TimedOut,
    /// The request was redirected five times in a row.
    #[error("the request was redirected too often")]
    Redirected,
    /// The device failed to send it.
    #[error("the device failed to send the MAD")]
    Device,
    /// The RMPP transfer was stopped or aborted.
    #[error("the RMPP transfer was stopped or aborted")]
    Aborted,
    /// Linux's own `ib_umad` reports only timeouts, and has said nothing for a minute too long.
    #[error("the kernel dropped the request without saying why")]
    Unreported,
    /// Any other error number.
    #[error("the send failed: {}", io::Error::from_raw_os_error(*.0))]
    Other(i32),
}

impl Failure {
    pub(crate) fn from_errno(errno: i32) -> Self {
        match errno {
            libc::ETIMEDOUT => Self::TimedOut,
            libc::ELOOP => Self::Redirected,
            libc::ECOMM => Self::Device,
            libc::ECONNABORTED => Self::Aborted,
            _ => Self::Other(errno),
        }
    }
}

/// IBA 13.4.7.
fn meaning(code: u16) -> &'static str {
    match code & 0x1c {
        _ if code & status::BUSY != 0 => "it is busy",
        _ if code & status::REDIRECT != 0 => "it redirects the request",
        status::BAD_VERSION => "it lacks this version of the class",
        status::BAD_METHOD => "it lacks this method",
        status::UNSUPPORTED => "it lacks this method for this attribute",
        status::INVALID => "a field or the modifier is invalid",
        _ => match code {
            0x0100 => "from an SA, this means that it is out of resources",
            0x0200 => "from an SA, this means that the request is invalid",
            sa::NO_RECORDS => "from an SA, this means that no record matches",
            sa::TOO_MANY_RECORDS => "from an SA, this means that several records match",
            0x0500 => "from an SA, this means that a GID is invalid",
            0x0600 => "from an SA, this means that the request names too few fields",
            0x0700 => "from an SA, this means that the request is denied",
            _ => "its class defines what that means",
        },
    }
}
