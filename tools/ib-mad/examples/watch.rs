// SPDX-License-Identifier: GPL-2.0

//! `watch [PORT]` says which ports join and leave the subnet.

use ib_mad::notice::{trap, Heard};
use ib_mad::{sa::NodeRecord, Port, Sa, Subscription};
use std::io::{stdout, Write};
use std::net::Ipv6Addr;

fn main() -> anyhow::Result<()> {
    let port = Port::find(&std::env::args().nth(1).unwrap_or_default())?;
    let traps = [trap::GID_IN_SERVICE, trap::GID_OUT_OF_SERVICE];
    let mut notices = Subscription::open(&port, &traps)?;
    let mut sa = Sa::open(&port)?;
    loop {
        match notices.receive()? {
            // Whatever happened before a gap has to be read from the SA.
            Heard::Gap => match sa.all::<NodeRecord>() {
                Ok(ports) => writeln!(stdout(), "subscribed, with {} ports", ports.len())?,
                Err(error) => writeln!(stdout(), "subscribed, but no table came: {error}")?,
            },
            Heard::Notice(notice) => {
                if let (Some(trap), Some(gid)) = (notice.trap(), notice.gid()) {
                    writeln!(stdout(), "trap {trap} about GID {}", Ipv6Addr::from(gid))?;
                }
            }
        }
    }
}
