// SPDX-License-Identifier: GPL-2.0

//! A client of the SA that knows nothing of the extensions.
//!
//! - `sa-client subscribe NODE SM_LID TRAP 1|0` begins or ends a subscription by itself.
//! - `sa-client flood NODE SM_LID` asks for the table of nodes without end, and waits for no answer.

use conformance::mad::{class, method, Mad};
use conformance::umad::{open_node, Umad};
use conformance::Registration;
use harness::{ensure, Context, Result, PATIENCE};
use std::{path::PathBuf, thread, time::Duration};

const INFORM_INFO: u16 = 3;
const NODE_RECORD: u16 = 0x11;

fn main() -> Result<()> {
    let mut args = pico_args::Arguments::from_env();
    let verb: String = args.free_from_str()?;
    let umad = Umad(open_node(&args.free_from_str::<PathBuf>()?, 0)?);
    let mut header = umad
        .agent(Registration::client(1))
        .to(args.free_from_str()?, 1);
    header.qkey = 0x8001_0000.into();
    let request = |method, attribute| {
        Mad::new(class::SA, method)
            .with_version(2)
            .with_attr(attribute)
    };
    if verb == "flood" {
        for tid in 1.. {
            umad.send(
                header,
                &request(method::GET_TABLE, NODE_RECORD).with_tid(tid),
            );
            thread::sleep(Duration::from_millis(1));
        }
    }
    ensure!(verb == "subscribe", "expected subscribe or flood");
    let trap: u16 = args.free_from_str()?;
    // From every LID, generic, of every type; then for QP1, and from every kind of node.
    let set = request(method::SET, INFORM_INFO)
        .with_bytes(
            72,
            &[0xff, 0xff, 0, 0, 0, 0, 1, args.free_from_str()?, 0xff, 0xff],
        )
        .with_bytes(82, &trap.to_be_bytes())
        .with_bytes(84, &[0, 0, 1, 18, 0, 0xff, 0xff, 0xff]);
    umad.send(header.waiting(60_000, 0), &set);
    let answer = umad.receive_within(PATIENCE).context("nothing came")?.mad;
    ensure!(
        answer.method() != method::SET && answer.status() == 0,
        "{answer:?}"
    );
    Ok(())
}
