// SPDX-License-Identifier: GPL-2.0

//! A disk over SRP: device management, the SA client and the CM, all on the MAD layer.

use crate::{checks::Srp, Cluster};
use harness::{ensure, Result};
use tavor::{Action, Fault, Filter};

const CM_CLASS: u8 = 0x07;

/// Serves a disk from one HCA, and logs in, writes, reads and logs out from the other.
pub fn use_disk(c: &mut Cluster, target: usize) -> Result<()> {
    let srp = Srp::serve(c, target)?;
    srp.discover(c)?;
    let disk = srp.log_in(c)?;
    match srp.why_no_data(c) {
        Some(reason) => println!("{reason}"),
        None => _ = srp.write_and_read(c, &disk)?,
    }
    srp.finish(c, &disk)
}

pub fn a_disk_beside_the_sm(c: &mut Cluster) -> Result<()> {
    use_disk(c, 0)
}

pub fn a_disk_across_the_fabric_from_the_sm(c: &mut Cluster) -> Result<()> {
    use_disk(c, 1)
}

/// The CM leaves its retries to the MAD layer, and cancels them when the answer comes.
pub fn login_survives_a_lost_request_and_a_doubled_reply(c: &mut Cluster) -> Result<()> {
    let mut faults = Vec::new();
    for (action, attribute) in [(Action::Drop, 0x10), (Action::Double, 0x13)] {
        let filter = Filter {
            class: Some(CM_CLASS),
            attribute: Some(attribute),
            ..Filter::default()
        };
        faults.push(c.emu.add_fault(Fault {
            action,
            every: 1,
            limit: Some(1),
            filter,
        })?);
    }
    use_disk(c, 1)?;
    for fault in faults {
        ensure!(c.emu.fault_hits(fault)? == 1, "fault {fault} met no MAD");
    }
    Ok(())
}
