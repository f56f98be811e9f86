// SPDX-License-Identifier: GPL-2.0

//! Serves a vendor class on every port: a board of 16 notes, which any peer can read and write.
//!
//! The class is 0x40 in version 1, with the OUI 0x001405. A Set of attribute 0x10 replaces the note
//! that the modifier names, with up to 64 KiB. A Get or a Set is answered with that note, by RMPP.

#![forbid(unsafe_code)]

use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use mad_proto::{
    class_port_info::{ClassPortInfo, MoreCapabilities},
    registration::Claim,
    wire::{attribute, method, status, BASE_VERSION},
};
use rdma::{
    client::{Client, Registration, Slot},
    device::Device,
    os::lease::Lease,
    ulp::{Request, Responder, Server, Service},
};
use zerocopy::{FromZeros, IntoBytes};

module! {
    type: VendorServer,
    name: "vendor_server",
    description: "Sample: serves a vendor class with RMPP",
    license: "GPL",
}

const NAME: &CStr = c"vendor_server";
const CLASS: u8 = 0x40;
const VERSION: u8 = 1;
const OUI: u32 = 0x00_1405;
const NOTE: u16 = 0x10;
const NOTES: usize = 16;
const MAX_NOTE: usize = 64 << 10;
/// About a second.
const RESPONSE_TIME: u8 = 18;

/// The notes, which all ports share.
#[derive(Clone)]
struct Board(Arc<Mutex<[KVVec<u8>; NOTES]>>);

impl Board {
    fn serve_note(&self, request: &Request<'_>, responder: Responder<'_>) -> Result {
        let mut notes = self.0.lock();
        let note = notes.get_mut(request.header.modifier.get() as usize);
        let Some(note) = note.filter(|_| request.data.len() <= MAX_NOTE) else {
            return responder.refuse(status::INVALID);
        };
        if request.header.method == method::SET {
            let mut new = KVVec::new();
            new.extend_from_slice(request.data, GFP_KERNEL)?;
            *note = new;
        }
        responder.send_rmpp(note)
    }
}

impl Service for Board {
    fn serve(&self, request: &Request<'_>, responder: Responder<'_>) -> Result {
        match (request.header.attribute.get(), request.header.method) {
            (NOTE, _) => self.serve_note(request, responder),
            (attribute::CLASS_PORT_INFO, method::GET) => {
                let info = ClassPortInfo {
                    versions: [BASE_VERSION, VERSION],
                    more: MoreCapabilities::new(0, RESPONSE_TIME),
                    ..ClassPortInfo::new_zeroed()
                };
                responder.send(info.as_bytes())
            }
            _ => responder.refuse(status::UNSUPPORTED),
        }
    }
}

struct ServedDevice {
    _servers: KVec<Server<Board>>,
}

impl Client for ServedDevice {
    const NAME: &'static CStr = NAME;

    type Context = Board;

    fn slot() -> &'static Slot<Self> {
        static SLOT: Slot<ServedDevice> = Slot::new();
        &SLOT
    }

    fn add(board: &Board, device: &Lease<Device>) -> Result<Self> {
        let claim = Claim {
            class: CLASS,
            version: VERSION,
            oui: OUI,
            methods: (1 << method::GET) | (1 << method::SET),
            ..Claim::default()
        };
        let mut _servers = KVec::new();
        for port in device.mad_ports() {
            match Server::new(&port, NAME, claim, board.clone()) {
                Ok(server) => _servers.push(server, GFP_KERNEL)?,
                // The port may have no QP1, or another agent may serve the class there.
                Err(error) => dev_warn!(
                    port.log(),
                    "vendor_server: port {} is not served: {:?}\n",
                    port.number(),
                    error
                ),
            }
        }
        Ok(Self { _servers })
    }
}

struct VendorServer {
    _client: Registration<ServedDevice>,
}

impl kernel::Module for VendorServer {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let notes = new_mutex!(core::array::from_fn(|_| KVVec::new()));
        let board = Board(Arc::pin_init(notes, GFP_KERNEL)?);
        Registration::new(board).map(|_client| Self { _client })
    }
}
