// SPDX-License-Identifier: GPL-2.0

//! `serve PORT NAME` serves one ServiceRecord beside OpenSM, on the SM's port.
//!
//! If OpenSM's `sa_key` is not the default, put it in the environment as `SA_KEY`.

use anyhow::{bail, Context};
use ib_mad::{sa::ServiceRecord, zerocopy::FromZeros, Port, SaServer};
use std::env;

fn main() -> anyhow::Result<()> {
    let [_, port, name] = &env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: serve PORT NAME");
    };
    let key = env::var("SA_KEY").unwrap_or("1".into());
    let key = key.trim().to_lowercase();
    let key = match key.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => key.parse(),
    };
    let port = Port::find(port)?;
    let mut service = ServiceRecord {
        gid: port.gid()?,
        pkey: 0xffff.into(),
        lease: u32::MAX.into(),
        ..ServiceRecord::new_zeroed()
    };
    let room = service.name.get_mut(..name.len());
    (room.context("a name has at most 64 bytes")?).copy_from_slice(name.as_bytes());

    let mut server = SaServer::<ServiceRecord>::open(&port, key.context("bad SA_KEY")?)?;
    println!("serving");
    match server.serve(|query| {
        let fields = [
            (ServiceRecord::BY_ID, query.like.id == service.id),
            (ServiceRecord::BY_GID, query.like.gid == service.gid),
            (ServiceRecord::BY_PKEY, query.like.pkey == service.pkey),
            (ServiceRecord::BY_NAME, query.like.name == service.name),
        ];
        let matches = fields.iter().all(|&(by, same)| same || query.by & by == 0);
        Vec::from_iter(matches.then_some(service))
    })? {}
}
