// SPDX-License-Identifier: GPL-2.0

//! Finds the SRP targets that each port can reach, and logs them in the form of `ibsrpdm -c`.
//!
//! A target has a line for each partition that it shares with the port. The module looks again
//! whenever a port joins or leaves the subnet, or changes its capabilities.

#![forbid(unsafe_code)]

use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
    time::Delta,
};
use mad_proto::{
    notice::trap,
    sa::{ClassPortInfo, NodeRecord, PathRecord, PortInfoRecord},
    wire::class,
    Millis,
};
use rdma::{
    agent::Notices,
    client::{Client, Registration, Slot},
    device::{Device, Port},
    os::{
        lease::Lease,
        work::{Chore, Work},
    },
    ulp::{Heard, Query, Requester, Sa, Subscriber, Target},
};
use zerocopy::byteorder::big_endian::U64;
use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

module! {
    type: SrpDiscover,
    name: "srp_discover",
    description: "Sample: lists SRP targets by InfiniBand device management",
    license: "GPL",
}

const NAME: &CStr = c"srp_discover";
const DEADLINE: Delta = Delta::from_secs(10);
/// How long to wait after a scan has failed.
const PAUSE: Millis = 10_000;
/// OpenSM passes on trap 144 before it has read the port, so its tables lag behind its notices.
/// After a notice or a gap, scans follow each other with these pauses.
const FOLLOW_UPS: [Millis; 4] = [1000, 4000, 16_000, 64_000];
const IS_DEVICE_MANAGEMENT: u32 = 1 << 19;
const FULL_MEMBER: u16 = 0x8000;

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct IoUnitInfo {
    change_id: [u8; 2],
    slots: u8,
    flags: u8,
    /// Four bits for each slot, which are 1 if it holds a controller.
    states: [u8; 128],
}

impl IoUnitInfo {
    /// The slots, numbered from 1, that hold a controller.
    fn controllers(&self) -> impl Iterator<Item = u32> + '_ {
        let states = self.states.iter().flat_map(|pair| [pair >> 4, pair & 0xf]);
        (1..=self.slots.into())
            .zip(states)
            .filter_map(|(slot, state)| (state == 1).then_some(slot))
    }
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct ControllerProfile {
    guid: U64,
    ids_and_limits: [u8; 46],
    services: u8,
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct ServiceEntry {
    name: [u8; 40],
    id: U64,
}

impl ServiceEntry {
    /// The identifier extension in the name of an SRP service.
    fn extension(&self) -> Option<u64> {
        let digits = self.name.strip_prefix(b"SRP.T10:")?.get(..16)?;
        u64::from_str_radix(core::str::from_utf8(digits).ok()?, 16).ok()
    }
}

mad_proto::attributes!(class::DEVICE_MANAGEMENT, 1:
    IoUnitInfo = 0x10,
    ControllerProfile = 0x11,
    ServiceEntry = 0x12,
);

/// Logs a line about a port.
macro_rules! say {
    ($port:expr, $($text:tt)*) => {
        dev_info!($port.log(), "srp_discover: port {}: {}\n", $port.number(), fmt!($($text)*))
    };
}

struct Scanner {
    requester: Requester,
    /// The index in [`FOLLOW_UPS`] of the next pause.
    follow_up: Atomic<usize>,
}

impl Scanner {
    fn scan(&self) -> Result {
        let sa = self.requester.sa(DEADLINE)?;
        let offers = sa.get::<ClassPortInfo>(&Query::all())?.capabilities.get();
        let query = match offers & ClassPortInfo::MATCHES_CAPABILITIES {
            0 => Query::all(),
            _ => Query {
                modifier: PortInfoRecord::MATCH_CAPABILITIES,
                ..Query::by(
                    PortInfoRecord::BY_CAPABILITIES,
                    |port: &mut PortInfoRecord| port.capabilities.set(IS_DEVICE_MANAGEMENT),
                )
            },
        };
        let ports = sa.table(&query)?;
        let mut result = Ok(());
        say!(self.requester.port(), "scan begins");
        for port in ports.records()? {
            if port.capabilities.get() & IS_DEVICE_MANAGEMENT != 0 {
                // One unit that does not answer must not hide the others.
                result = result.and(self.list_port(&sa, &port));
            }
        }
        result
    }

    /// Lists the I/O unit at a port, in each partition in which the SA has a path to it.
    fn list_port(&self, sa: &Sa<'_>, port: &PortInfoRecord) -> Result {
        let (own, lid) = (self.requester.port(), port.lid.get());
        let by_lid = Query::by(NodeRecord::BY_LID, |node: &mut NodeRecord| {
            node.lid = port.lid
        });
        let node = match sa.get(&by_lid) {
            Err(error) if error == ENOENT => {
                say!(own, "LID {} has left the subnet", lid);
                return Ok(());
            }
            node => node?,
        };
        let (own_lid, mut result) = (own.status()?.lid.try_into()?, Ok(()));
        let pkeys = (0..=u16::MAX).map_while(|index| own.pkey(index).ok());
        // OpenSM gives the path of only one partition, unless it is asked for each.
        for pkey in pkeys.filter(|pkey| pkey & !FULL_MEMBER != 0) {
            let components = PathRecord::BY_LIDS | PathRecord::BY_PKEY;
            let query = Query::by(components, |path: &mut PathRecord| {
                path.source_lid.set(own_lid);
                path.destination_lid.set(lid);
                path.pkey.set(pkey);
            });
            let path = match sa.get(&query) {
                Err(error) if error == ENOENT => continue,
                path => path?,
            };
            match self.list_unit(&Target::path(own, &path)?, port, &node) {
                // The SA's tables lag behind a target that has just stopped.
                Err(error) if error == EOPNOTSUPP => {
                    say!(own, "LID {} no longer offers device management", lid);
                    break;
                }
                Err(error) if error == ETIMEDOUT => {
                    say!(own, "LID {} does not answer in partition {:04x}", lid, pkey);
                    result = Err(error);
                }
                listed => result = result.and(listed),
            }
        }
        result
    }

    fn list_unit(&self, unit: &Target, port: &PortInfoRecord, node: &NodeRecord) -> Result {
        for slot in self
            .requester
            .get::<IoUnitInfo>(unit, 0, DEADLINE)?
            .controllers()
        {
            let controller: ControllerProfile = self.requester.get(unit, slot, DEADLINE)?;
            for index in 0..u32::from(controller.services) {
                // The modifier names the controller, and the last and the first entry to read.
                let modifier = (slot << 16) | (index << 8) | index;
                let service: ServiceEntry = self.requester.get(unit, modifier, DEADLINE)?;
                let Some(extension) = service.extension() else {
                    continue;
                };
                say!(
                    self.requester.port(),
                    "id_ext={:016x},ioc_guid={:016x},dgid={:016x}{:016x},pkey={:04x},service_id={:016x}",
                    extension,
                    controller.guid.get(),
                    port.subnet_prefix.get(),
                    node.port_guid.get(),
                    unit.pkey,
                    service.id.get()
                );
            }
        }
        Ok(())
    }
}

impl Chore for Scanner {
    fn run(&self) -> Option<Millis> {
        let result = self.scan();
        match result {
            Ok(()) => say!(self.requester.port(), "scan ends"),
            Err(error) => say!(self.requester.port(), "scan failed: {:?}", error),
        }
        let follow_up = FOLLOW_UPS.get(self.follow_up.fetch_add(1, Relaxed));
        follow_up.copied().or(result.is_err().then_some(PAUSE))
    }
}

struct WatchedPort {
    _subscriber: Option<Subscriber>,
    scanner: Arc<Work<Scanner>>,
}

impl WatchedPort {
    fn new(port: &Port) -> Result<Self> {
        let scanner = Work::new::<core::convert::Infallible>(Scanner {
            requester: Requester::new(port, NAME)?,
            follow_up: Atomic::new(FOLLOW_UPS.len()),
        });
        let scanner = Arc::pin_init(scanner, GFP_KERNEL)?;
        let notices = Notices {
            traps: &[
                trap::GID_IN_SERVICE,
                trap::GID_OUT_OF_SERVICE,
                trap::LOCAL_CHANGE,
            ],
            ..Notices::default()
        };
        let work = scanner.clone();
        // The first thing heard is a gap, which starts the first scan.
        let subscriber = Subscriber::new(port, NAME, notices, move |heard| {
            match heard {
                Heard::Gap => say!(work.requester.port(), "subscribed"),
                Heard::Notice(notice) => {
                    say!(work.requester.port(), "trap {}", notice.number.get())
                }
            }
            work.follow_up.store(0, Relaxed);
            work.schedule(0);
        });
        let _subscriber = match subscriber {
            Err(error) if error == EOPNOTSUPP => {
                say!(
                    port,
                    "this ib_core has no subscriptions, so there is only one scan"
                );
                scanner.schedule(0);
                None
            }
            subscriber => Some(subscriber?),
        };
        Ok(Self {
            _subscriber,
            scanner,
        })
    }
}

impl Drop for WatchedPort {
    fn drop(&mut self) {
        self.scanner.requester.cancel();
    }
}

struct WatchedDevice {
    _ports: KVec<WatchedPort>,
}

impl Client for WatchedDevice {
    const NAME: &'static CStr = NAME;

    type Context = ();

    fn slot() -> &'static Slot<Self> {
        static SLOT: Slot<WatchedDevice> = Slot::new();
        &SLOT
    }

    fn add((): &(), device: &Lease<Device>) -> Result<Self> {
        let mut _ports = KVec::new();
        for port in device
            .mad_ports()
            .filter(|port| port.has_sa() && !port.is_opa())
        {
            _ports.push(WatchedPort::new(&port)?, GFP_KERNEL)?;
        }
        Ok(Self { _ports })
    }
}

struct SrpDiscover {
    _client: Registration<WatchedDevice>,
}

impl kernel::Module for SrpDiscover {
    fn init(_: &'static ThisModule) -> Result<Self> {
        Registration::new(()).map(|_client| Self { _client })
    }
}
