// SPDX-License-Identifier: GPL-2.0

//! `transfer [--sa] BYTES [LID]` sends one RMPP message from the guest's first port to `LID`, or without
//! one receives and checks it. It then stays until it is killed, so that the peer can finish.
//! The class is a vendor's, or version 1 of the SA's.

use conformance::mad::{class, method, Mad};
use conformance::umad::{open_node, Umad};
use conformance::Registration;
use harness::{ensure, Context, Result, PATIENCE};
use std::path::Path;

fn main() -> Result<()> {
    let mut args = pico_args::Arguments::from_env();
    let class = match args.contains("--sa") {
        true => class::SA,
        false => class::VENDOR,
    };
    let message = Mad::new(class, method::SET).with_rmpp_data(args.free_from_str()?);
    let umad = Umad(open_node(Path::new("/dev/infiniband/umad0"), 0)?);
    if let Some(lid) = args.opt_free_from_str()? {
        let id = umad.agent(Registration::client(1).with_rmpp());
        let mut header = id.to(lid, 1).waiting(0, 30);
        header.qkey = 0x8001_0000.into();
        umad.send(header, &message);
    } else {
        umad.agent(Registration::server(class, &[method::SET]).with_rmpp());
        println!("listening");
        let record = umad.receive_within(PATIENCE).context("nothing came")?;
        ensure!(record.mad.data() == message.data(), "the data differs");
        println!("intact");
    }
    loop {
        std::thread::park();
    }
}
