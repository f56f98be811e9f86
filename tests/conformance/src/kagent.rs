// SPDX-License-Identifier: GPL-2.0

//! Drives an agent inside the kernel (`ib_mad_kagent.ko`). `tests/kagent/kagent.h` has the details.

use crate::loopback::{Port, PEER};
use crate::mad::{class, rmpp, Mad};
use crate::{ioctl, unless_empty, Registration, PATIENCE};
use std::fs::File;
use std::io;
use std::time::Duration;
use zerocopy::FromZeros;
use zerocopy_derive::FromBytes;

const REGISTER: u32 = 0x4b01;
const UNREGISTER: u32 = 0x4b02;
const CREATE: u32 = 0x4b03;
const POST: u32 = 0x4b04;
const MODIFY: u32 = 0x4b05;
const FREE: u32 = 0x4b06;
const EVENT: u32 = 0x4b07;
const CLASSIFY: u32 = 0x4b08;
const RECLAIM: u32 = 0x4b09;
const PAUSE: u32 = 0x4b0a;
const RUNNING: u32 = 0x4b0b;
const CHURN: u32 = 0x4b14;

/// The most that one receive may hold, counting each segment whole.
const MAX_RECEIVE: usize = 64 << 10;

/// Options of [`Agent::register`].
pub mod option {
    pub const NO_SEND_HANDLER: u32 = 0x01;
    pub const NO_RECV_HANDLER: u32 = 0x02;
    /// Pass a registration request even for class 0.
    pub const ALWAYS_REQUEST: u32 = 0x04;
    /// Answer each request from the receive handler.
    pub const ECHO: u32 = 0x08;
    /// Sleep in the receive handler.
    pub const SLOW: u32 = 0x10;
    /// Send only by [`super::Agent::churn`].
    pub const CHURNING: u32 = 0x800;
    /// Register through `ib_mad_ext`.
    pub const EXTENDED: u32 = 0x100;
}

/// Values of `enum ib_wc_status`.
pub mod status {
    pub const SUCCESS: u32 = 0;
    pub const LOC_QP_OP_ERR: u32 = 2;
    pub const LOC_PROT_ERR: u32 = 4;
    pub const WR_FLUSH_ERR: u32 = 5;
    pub const REM_ABORT_ERR: u32 = 16;
    pub const RESP_TIMEOUT_ERR: u32 = 20;
}

/// Where the kernel makes a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Context {
    Process,
    /// With interrupts off, under a spinlock that the agent's handlers take.
    Locked,
    /// Likewise, in a timer.
    Timer,
}

/// How to create and post a send buffer.
#[derive(Clone, Copy, Debug)]
pub struct Post {
    pub context: Context,
    pub dlid: u16,
    /// Gives the address handle a GRH.
    pub dgid: Option<[u8; 16]>,
    pub path_bits: u32,
    pub pkey_index: u32,
    pub timeout_ms: i32,
    pub retries: u32,
    /// The base version for `ib_create_send_mad`, if not the MAD's own.
    pub base_version: Option<u8>,
    /// The send handler leaves the buffer for [`Agent::free`].
    pub keep: bool,
    /// The address handle is destroyed as soon as the post returns.
    pub drop_ah: bool,
}

impl Post {
    /// To [`PEER`], expecting no response.
    pub const ONE_WAY: Self = Self {
        context: Context::Process,
        dlid: PEER,
        dgid: None,
        path_bits: 0,
        pkey_index: 0,
        timeout_ms: 0,
        retries: 0,
        base_version: None,
        keep: false,
        drop_ah: false,
    };

    /// To [`PEER`], expecting a response for longer than any test takes.
    pub const REQUEST: Self = Self::waiting(600_000, 0);

    pub const fn waiting(timeout_ms: i32, retries: u32) -> Self {
        Self {
            timeout_ms,
            retries,
            ..Self::ONE_WAY
        }
    }
}

#[derive(FromBytes)]
#[repr(C)]
struct RegisterArgs {
    device: [u8; 64],
    methods: [u64; 2],
    port: u32,
    qp_type: u32,
    class: u32,
    version: u32,
    oui: u32,
    rmpp: u32,
    flags: u32,
    options: u32,
    hi_tid: u32,
    kernel_rmpp: u32,
}

#[derive(FromBytes)]
#[repr(C)]
struct CreateArgs {
    data: u64,
    dgid: [u8; 16],
    context: u32,
    options: u32,
    remote_qpn: u32,
    pkey_index: u32,
    rmpp_active: u32,
    hdr_len: u32,
    data_len: u32,
    base_version: u32,
    dlid: u32,
    path_bits: u32,
    timeout_ms: i32,
    retries: u32,
    buffer: Buffer,
}

/// A send buffer.
#[derive(Clone, Copy, Debug, FromBytes)]
#[repr(C)]
pub struct Buffer {
    pub id: u32,
    pub seg_count: u32,
    pub seg_size: u32,
    /// 1 if it came zeroed, with the fields that callers read set.
    pub pristine: u32,
}

#[derive(FromBytes)]
#[repr(C)]
struct PostArgs {
    context: u32,
    ids: [u32; 6],
    bad_id: u32,
}

#[derive(FromBytes)]
#[repr(C)]
struct EventArgs {
    data: u64,
    capacity: u32,
    wait_ms: u32,
    report: Report,
}

/// What a handler was given.
#[derive(Clone, Copy, Debug, FromBytes)]
#[repr(C)]
pub struct Report {
    pub is_receive: u32,
    /// The send buffer: 0 for none, `u32::MAX` for one of another agent.
    pub id: u32,
    pub status: u32,
    pub vendor_err: u32,
    pub retries: u32,
    pub mad_len: u32,
    pub seg_size: u32,
    pub segments: u32,
    pub src_qp: u32,
    pub slid: u32,
    pub sl: u32,
    pub path_bits: u32,
    pub pkey_index: u32,
    pub wc_flags: u32,
    pub vlan_id: u32,
    pub wc_on_stack: u32,
    /// The CPU on which the handler began.
    pub cpu: u32,
    /// How many other calls of the agent's handlers were running then.
    pub sends_running: u32,
    pub receives_running: u32,
    pub has_grh: u32,
    pub grh: [u8; 40],
}

/// One call of a handler.
#[derive(Debug)]
pub struct Event {
    pub report: Report,
    /// The segments of a receive.
    pub mads: Vec<Mad>,
}

/// What the exported helper functions say of a MAD header.
#[derive(Debug, FromBytes)]
#[repr(C)]
pub struct Classified {
    header: [u8; 24],
    pub is_response: u32,
    pub is_rmpp: u32,
    pub data_offset: u32,
}

pub struct Agent {
    file: File,
    qp: u32,
    pub hi_tid: u32,
    /// What `ib_mad_kernel_rmpp_agent` says.
    pub kernel_rmpp: bool,
}

impl Agent {
    /// `wanted.qp` is the `enum ib_qp_type`, whose first two values are QP0 and QP1.
    pub fn register(port: &Port, wanted: Registration, options: u32) -> io::Result<Self> {
        let file = File::open("/dev/ib_mad_kagent").expect("ib_mad_kagent.ko is loaded");
        let mut args = RegisterArgs {
            methods: wanted.method_words(),
            port: port.number,
            qp_type: wanted.qp,
            class: wanted.class.into(),
            version: wanted.version.into(),
            oui: wanted.oui,
            rmpp: wanted.rmpp.into(),
            flags: wanted.flags,
            options,
            ..FromZeros::new_zeroed()
        };
        let name = port.device.name().as_bytes();
        args.device[..name.len()].copy_from_slice(name);
        ioctl(&file, REGISTER, &mut args)?;
        Ok(Self {
            file,
            qp: wanted.qp,
            hi_tid: args.hi_tid,
            kernel_rmpp: args.kernel_rmpp != 0,
        })
    }

    #[track_caller]
    pub fn new(port: &Port, wanted: Registration) -> Self {
        Self::register(port, wanted, 0).unwrap()
    }

    /// Events stay readable afterwards.
    pub fn unregister(&self) {
        ioctl(&self.file, UNREGISTER, &mut ()).unwrap();
    }

    /// A transaction id whose responses come to this agent.
    pub fn tid(&self, low: u32) -> u64 {
        (u64::from(self.hi_tid) << 32) | u64::from(low)
    }

    /// Creates a buffer that holds `mad`: an RMPP one if that has the Active flag.
    pub fn create(&self, mad: &Mad, how: Post) -> io::Result<Buffer> {
        let hdr_len = class::data_offset(mad.class());
        let options = [how.keep, how.drop_ah, how.dgid.is_some()];
        let mut args = CreateArgs {
            data: mad.as_ptr() as u64,
            dgid: how.dgid.unwrap_or_default(),
            context: how.context as u32,
            options: options
                .iter()
                .rfold(0, |bits, &on| (bits << 1) | u32::from(on)),
            remote_qpn: self.qp,
            pkey_index: how.pkey_index,
            rmpp_active: (hdr_len > 24 && mad.rmpp_flags() & rmpp::ACTIVE != 0).into(),
            hdr_len: hdr_len as u32,
            data_len: mad.data().len() as u32,
            base_version: how.base_version.unwrap_or(mad.base_version()).into(),
            dlid: how.dlid.into(),
            path_bits: how.path_bits,
            timeout_ms: how.timeout_ms,
            retries: how.retries,
            buffer: Buffer::new_zeroed(),
        };
        ioctl(&self.file, CREATE, &mut args).map(|_| args.buffer)
    }

    /// Posts up to six buffers as one chain. An error comes with the id of the bad one.
    pub fn post(&self, chain: &[Buffer], context: Context) -> Result<(), (io::Error, u32)> {
        let mut args = PostArgs {
            context: context as u32,
            ids: [0; 6],
            bad_id: 0,
        };
        for (i, buffer) in chain.iter().enumerate() {
            args.ids[i] = buffer.id;
        }
        ioctl(&self.file, POST, &mut args)
            .map(drop)
            .map_err(|error| (error, args.bad_id))
    }

    /// Creates and posts.
    pub fn try_send(&self, mad: &Mad, how: Post) -> io::Result<Buffer> {
        let buffer = self.create(mad, how)?;
        self.post(&[buffer], how.context)
            .map(|()| buffer)
            .map_err(|(error, _)| error)
    }

    #[track_caller]
    pub fn send(&self, mad: &Mad, how: Post) -> Buffer {
        self.try_send(mad, how).unwrap()
    }

    /// Calls `ib_modify_mad` under the spinlock, with NULL for `None`.
    pub fn modify(&self, buffer: Option<Buffer>, timeout_ms: u32) -> io::Result<()> {
        let id = buffer.map_or(0, |buffer| buffer.id);
        ioctl(&self.file, MODIFY, &mut [id, timeout_ms]).map(drop)
    }

    pub fn cancel(&self, buffer: Buffer) -> io::Result<()> {
        self.modify(Some(buffer), 0)
    }

    /// Frees a buffer that is not posted, under the spinlock.
    pub fn free(&self, mut buffer: Buffer) {
        ioctl(&self.file, FREE, &mut buffer.id).unwrap();
    }

    /// Frees a buffer whose post succeeded, but which the MAD layer is known not to have taken.
    pub fn reclaim(&self, mut buffer: Buffer) {
        ioctl(&self.file, RECLAIM, &mut buffer.id).unwrap();
    }

    /// Posts `count` requests in a loop inside the kernel. With `cancel`, cancels each at once.
    pub fn churn(&self, count: u32, cancel: bool, dlid: u16, class: u8) {
        let mut args = [count, cancel.into(), dlid.into(), class.into()];
        ioctl(&self.file, CHURN, &mut args).unwrap();
    }

    /// Makes each call of a handler begin with a sleep. Zero wakes a handler that sleeps.
    pub fn pause(&self, sleep: Duration) {
        ioctl(&self.file, PAUSE, &mut (sleep.as_millis() as u32)).unwrap();
    }

    /// Whether a handler has been called, and has not returned.
    pub fn is_in_handler(&self) -> bool {
        ioctl(&self.file, RUNNING, &mut ()).unwrap() != 0
    }

    pub fn classify(&self, mad: &Mad) -> Classified {
        let mut args = Classified {
            header: *mad.first_chunk().unwrap(),
            ..FromZeros::new_zeroed()
        };
        ioctl(&self.file, CLASSIFY, &mut args).unwrap();
        args
    }

    /// The next call of a handler. A receive is read only now, then freed under the spinlock.
    pub fn event_within(&self, wait: Duration) -> Option<Event> {
        let mut data = vec![0; MAX_RECEIVE];
        let mut args = EventArgs {
            data: data.as_mut_ptr() as u64,
            capacity: data.len() as u32,
            wait_ms: wait.as_millis() as u32,
            report: Report::new_zeroed(),
        };
        unless_empty(ioctl(&self.file, EVENT, &mut args))?;
        let report = args.report;
        let segments = data
            .chunks(report.seg_size.max(1) as usize)
            .take(report.segments as usize);
        Some(Event {
            report,
            mads: segments.map(|bytes| Mad(bytes.to_vec())).collect(),
        })
    }

    /// The next event, which must be a receive.
    #[track_caller]
    pub fn received(&self) -> Event {
        let event = self.event_within(PATIENCE).expect("a receive");
        assert_eq!(event.report.is_receive, 1, "expected a receive: {event:?}");
        event
    }

    /// The next event, which must be a send completion.
    #[track_caller]
    pub fn completed(&self) -> Report {
        let event = self.event_within(PATIENCE).expect("a send completion");
        assert_eq!(
            event.report.is_receive, 0,
            "expected a send completion: {event:?}"
        );
        event.report
    }
}
