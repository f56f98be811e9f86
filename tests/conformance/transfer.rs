// SPDX-License-Identifier: GPL-2.0

//! `transfer [--sa] BYTES [LID]` sends one RMPP message from the guest's first port to `LID`, or without
//! one receives and checks it. It then stays until it is killed, so that the peer can finish.
//! The class is a vendor's, or version 1 of the SA's.

use harness::{bail, ensure, Context, Result, PATIENCE};
use ib_mad::wire::{class, method};
use ib_mad::{Agent, Event, Message, Port, Registration};
use std::time::Duration;

fn main() -> Result<()> {
    let mut args = pico_args::Arguments::from_env();
    let class = match args.contains("--sa") {
        true => class::SA,
        false => 0x30,
    };
    let len: usize = args.free_from_str()?;
    let data: Vec<_> = (0..len).map(|at| (at % 251) as u8).collect();
    let to: Option<u16> = args.opt_free_from_str()?;
    let registration = match to {
        Some(_) => Registration::client(class).with_timeout(Duration::ZERO, 30),
        None => Registration::server((class, 1), &[method::SET]),
    };
    let mut nodes = Port::nodes("umad").into_iter();
    let (port, _) = (nodes.find(|node| node.1.ends_with("umad0"))).context("there is no umad0")?;
    let mut agent = Agent::register(&port, registration.with_oui(conformance::OUI))?;
    if let Some(lid) = to {
        agent.send(&mut Message::new(lid, (class, 1), method::SET, 0)?.with_rmpp_data(&data)?)?;
    } else {
        println!("listening");
        let Some(Event::Received(message)) = agent.receive_within(PATIENCE)? else {
            bail!("nothing came");
        };
        ensure!(message.data() == data, "the data differs");
        println!("intact");
    }
    loop {
        std::thread::park();
    }
}
