// SPDX-License-Identifier: GPL-2.0

//! A client of `/dev/infiniband/umadN` that adds nothing to the system calls.

use crate::loopback::Port;
use crate::mad::{Mad, OPA_MAD_LEN};
use crate::{ioctl, unless_empty, Registration, PATIENCE};
use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::{Path, PathBuf};
use std::time::Duration;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes as _, IntoBytes as _};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

pub const REGISTER_AGENT: u32 = 0xc01c_1b01;
pub const UNREGISTER_AGENT: u32 = 0x4004_1b02;
pub const ENABLE_PKEY: u32 = 0x1b03;
pub const REGISTER_AGENT2: u32 = 0xc028_1b04;

pub const CLASS_DIR: &str = "/sys/class/infiniband_mad";
pub const HEADER_LEN: usize = size_of::<Header>();
/// The length of the header on a file that has not enabled P_Key indexes.
pub const OLD_HEADER_LEN: usize = 56;

/// `struct ib_user_mad_hdr`.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub id: u32,
    pub status: u32,
    pub timeout_ms: u32,
    pub retries: u32,
    pub length: u32,
    pub qpn: U32,
    pub qkey: U32,
    pub lid: U16,
    pub sl: u8,
    pub path_bits: u8,
    pub grh_present: u8,
    pub gid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub gid: [u8; 16],
    pub flow_label: U32,
    pub pkey_index: u16,
    pub reserved: [u8; 6],
}

impl Header {
    /// The same, for a send that expects a response.
    pub fn waiting(self, timeout_ms: u32, retries: u32) -> Self {
        Self {
            timeout_ms,
            retries,
            ..self
        }
    }

    /// The bytes to write in order to send `mad`.
    pub fn record(&self, mad: &[u8]) -> Vec<u8> {
        [self.as_bytes(), mad].concat()
    }
}

/// `struct ib_user_mad_reg_req`.
#[derive(Default, FromBytes)]
#[repr(C)]
struct Request {
    id: u32,
    methods: [u32; 4],
    qpn: u8,
    class: u8,
    version: u8,
    oui: [u8; 3],
    rmpp: u8,
}

/// `struct ib_user_mad_reg_req2`.
#[derive(Debug, Default, FromBytes)]
#[repr(C)]
pub struct Request2 {
    pub id: u32,
    pub qpn: u32,
    pub class: u8,
    pub version: u8,
    pub reserved: u16,
    pub flags: u32,
    pub methods: [u64; 2],
    pub oui: u32,
    pub rmpp: u8,
    pub padding: [u8; 3],
}

impl From<Registration> for Request2 {
    fn from(wanted: Registration) -> Self {
        let Registration {
            qp: qpn,
            class,
            version,
            oui,
            rmpp,
            flags,
            ..
        } = wanted;
        let methods = wanted.method_words();
        Self {
            qpn,
            class,
            version,
            flags,
            methods,
            oui,
            rmpp,
            ..Self::default()
        }
    }
}

/// An agent's number within its file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AgentId(pub u32);

impl AgentId {
    /// The header for a send by this agent.
    pub fn to(self, lid: u16, qp: u32) -> Header {
        Header {
            id: self.0,
            lid: lid.into(),
            qpn: qp.into(),
            ..Header::default()
        }
    }
}

/// What one read returns.
#[derive(Clone, Debug)]
pub struct Record {
    pub header: Header,
    pub mad: Mad,
}

impl Record {
    pub fn parse(bytes: &[u8]) -> Self {
        let (header, mad) = Header::read_from_prefix(bytes).expect("a whole header");
        Self {
            header,
            mad: Mad(mad.to_vec()),
        }
    }
}

/// The name in [`CLASS_DIR`] of a port's "umad" or "issm" device.
pub fn node_name(port: &Port, kind: &str) -> Option<String> {
    let says = |name: &str, file, expected: &str| {
        let path = Path::new(CLASS_DIR).join(name).join(file);
        fs::read_to_string(path).is_ok_and(|text| text.trim_end() == expected)
    };
    let entries = fs::read_dir(CLASS_DIR).expect("ib_umad.ko is loaded");
    entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .find(|name| {
            name.starts_with(kind)
                && says(name, "ibdev", port.device.name())
                && says(name, "port", &port.number.to_string())
        })
}

/// The path of a port's "umad" or "issm" device.
pub fn node(port: &Port, kind: &str) -> PathBuf {
    Path::new("/dev/infiniband").join(node_name(port, kind).expect("a device node for the port"))
}

/// One `open`, for reading and writing. Unlike the standard library's, a signal ends it.
pub fn open_node(path: &Path, flags: i32) -> io::Result<File> {
    let path = CString::new(path.as_os_str().as_encoded_bytes())?;
    // SAFETY: The path ends with a NUL.
    match unsafe { libc::open(path.as_ptr(), libc::O_RDWR | libc::O_CLOEXEC | flags) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: The descriptor is new, so nothing else owns it.
        fd => Ok(unsafe { File::from_raw_fd(fd) }),
    }
}

pub struct Umad(pub File);

impl Umad {
    /// Opens a port as libibumad does: non-blocking, with P_Key indexes.
    pub fn open(port: &Port) -> Self {
        let umad = Self::open_plain(port, libc::O_NONBLOCK);
        umad.enable_pkey().unwrap();
        umad
    }

    /// Opens a port with these flags, and no ioctl.
    pub fn open_plain(port: &Port, flags: i32) -> Self {
        Self(open_node(&node(port, "umad"), flags).unwrap())
    }

    pub fn enable_pkey(&self) -> io::Result<()> {
        ioctl(&self.0, ENABLE_PKEY, &mut ()).map(drop)
    }

    /// Registers with the first ioctl, which has no flags.
    pub fn register_old(&self, wanted: Registration) -> io::Result<AgentId> {
        let [_, oui @ ..] = wanted.oui.to_be_bytes();
        let mut request = Request {
            id: u32::MAX,
            methods: std::array::from_fn(|i| (wanted.methods >> (32 * i)) as u32),
            qpn: wanted.qp as u8,
            class: wanted.class,
            version: wanted.version,
            oui,
            rmpp: wanted.rmpp,
        };
        ioctl(&self.0, REGISTER_AGENT, &mut request).map(|_| AgentId(request.id))
    }

    pub fn register_raw(&self, request: &mut Request2) -> io::Result<AgentId> {
        ioctl(&self.0, REGISTER_AGENT2, request).map(|_| AgentId(request.id))
    }

    pub fn register(&self, wanted: Registration) -> io::Result<AgentId> {
        self.register_raw(&mut wanted.into())
    }

    #[track_caller]
    pub fn agent(&self, wanted: Registration) -> AgentId {
        self.register(wanted).unwrap()
    }

    pub fn unregister(&self, mut agent: AgentId) -> io::Result<()> {
        ioctl(&self.0, UNREGISTER_AGENT, &mut agent.0).map(drop)
    }

    /// One `write`.
    pub fn write(&self, record: &[u8]) -> io::Result<usize> {
        (&self.0).write(record)
    }

    /// One `read`.
    pub fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        (&self.0).read(buffer)
    }

    /// One `poll` for `events`, which returns those that came.
    pub fn poll(&self, events: i16, wait: Duration) -> i16 {
        let mut entry = libc::pollfd {
            fd: self.0.as_raw_fd(),
            events,
            revents: 0,
        };
        // SAFETY: `entry` is an array of the one element that the count promises.
        let ready = unsafe { libc::poll(&mut entry, 1, wait.as_millis() as i32) };
        assert!(ready >= 0, "poll: {}", io::Error::last_os_error());
        entry.revents
    }

    pub fn try_send(&self, header: Header, mad: &[u8]) -> io::Result<()> {
        self.write(&header.record(mad))
            .map(|count| assert_eq!(count, HEADER_LEN + mad.len()))
    }

    #[track_caller]
    pub fn send(&self, header: Header, mad: &[u8]) {
        self.try_send(header, mad).unwrap();
    }

    /// The next record if there is one, of whatever length. The file must be non-blocking.
    #[track_caller]
    pub fn try_receive(&self) -> Option<Record> {
        let mut buffer = vec![0; HEADER_LEN + OPA_MAD_LEN];
        let mut result = self.read(&mut buffer);
        if result
            .as_ref()
            .is_err_and(|error| error.raw_os_error() == Some(libc::ENOSPC))
        {
            buffer.resize(Record::parse(&buffer).header.length as usize, 0);
            result = self.read(&mut buffer);
        }
        unless_empty(result).map(|len| Record::parse(&buffer[..len]))
    }

    #[track_caller]
    pub fn receive_within(&self, wait: Duration) -> Option<Record> {
        (self.poll(libc::POLLIN, wait) != 0).then(|| self.try_receive())?
    }

    #[track_caller]
    pub fn receive(&self) -> Record {
        self.receive_within(PATIENCE).expect("a record to read")
    }
}
