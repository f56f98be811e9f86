// SPDX-License-Identifier: GPL-2.0

//! A client of the SA that knows nothing of the extensions.
//!
//! - `sa-client subscribe NODE SM_LID TRAP 1|0` begins or ends a subscription by itself.
//! - `sa-client flood NODE SM_LID` asks for the table of nodes without end, and waits for no answer.

use harness::{ensure, Context, Result, PATIENCE};
use ib_mad::sa::{self, InformInfo, NodeRecord};
use ib_mad::wire::{class, method};
use ib_mad::{Agent, Attribute, Message, Port, Registration};
use std::{path::PathBuf, thread, time::Duration};

fn main() -> Result<()> {
    let mut args = pico_args::Arguments::from_env();
    let (verb, node): (String, PathBuf) = (args.free_from_str()?, args.free_from_str()?);
    let found = Port::nodes("umad").into_iter().find(|own| own.1 == node);
    let port = found.context("there is no such node")?.0;
    let mut agent = Agent::register(&port, Registration::client(class::SA))?;
    let lid: u16 = args.free_from_str()?;
    if verb == "flood" {
        let query = Message::new(lid, sa::CLASS, method::GET_TABLE, NodeRecord::ID)?;
        let mut query = query.with_timeout(Duration::ZERO, 0);
        loop {
            agent.send(&mut query)?;
            thread::sleep(Duration::from_millis(1));
        }
    }
    ensure!(verb == "subscribe", "expected subscribe or flood");
    let (trap, subscribe): (u16, u8) = (args.free_from_str()?, args.free_from_str()?);
    // These fields differ from the core's own. From every LID, generic, of every type; then for
    // QP1, and from every kind of node.
    let info = [
        &[0; 16][..],
        &[0xff, 0xff, 0, 0, 0, 0, 1, subscribe, 0xff, 0xff],
        &trap.to_be_bytes(),
        &[0, 0, 1, 18, 0, 0xff, 0xff, 0xff],
    ];
    let set =
        Message::new(lid, sa::CLASS, method::SET, InformInfo::ID)?.with_data(&info.concat())?;
    agent.request(set.with_timeout(PATIENCE, 0))?.checked()?;
    Ok(())
}
