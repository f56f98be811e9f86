// SPDX-License-Identifier: GPL-2.0

//! Path queries to a real SA.

use crate::endpoint::Client;
use crate::meter::Meter;
use conformance::mad::{class, method, Mad};
use conformance::umad::{open_node, Umad};
use conformance::Registration;
use std::path::Path;

const PATH_RECORD: u16 = 0x35;
/// The component mask's bits for the DLID and the SLID.
const BY_LIDS: u64 = 0x30;

/// Asks the SA at `lid`, from the second adapter, for the path from its port to itself, 64 at a time.
pub fn paths(meter: &Meter, lid: u32) {
    let lid = lid as u16;
    let query = Mad::new(class::SA, method::GET)
        .with_version(2)
        .with_attr(PATH_RECORD)
        .with_bytes(48, &BY_LIDS.to_be_bytes())
        .with_bytes(96, &lid.to_be_bytes().repeat(2));
    let umad = Umad(open_node(Path::new("/dev/infiniband/umad1"), 0).unwrap());
    let id = umad.agent(Registration::client(1));
    let mut header = id.to(lid, 1).waiting(60_000, 0);
    header.qkey = 0x8001_0000.into();
    let mut client = Client::on(umad, header, &query);
    meter.repeat(|ops| client.exchange(ops, 64));
}
