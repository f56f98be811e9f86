// SPDX-License-Identifier: GPL-2.0

//! `madctl notice watch`: a listener with a trap filter, on a umad node.

use crate::{
    cli::{Link, Watch},
    decode,
    kernel::{ioctl, require_core},
    output::{Printer, Row},
    sysfs::{self, Node},
};
use anyhow::{anyhow, ensure, Context, Result};
use mad_proto::{
    notice::trap,
    umad::{RegisterExt, REGISTER_AGENT_EXT},
    wire::{class, method, MAD_SIZE},
};
use std::{fs::File, io::Read, time::UNIX_EPOCH};

/// From `rdma/ib_user_mad_ext.h`.
const LISTEN: u32 = 1 << 16;
const GAP_LID: [u8; 2] = [0xff; 2];
/// The size of `struct ib_user_mad_hdr`, and where it has the sender's LID.
const RECORD_HEADER: usize = 64;
const RECORD_LID: usize = 28;

/// The first active InfiniBand port of `link`, or else its first one that may yet become active.
fn choose(link: Option<&Link>) -> Result<Node> {
    let mut nodes = sysfs::nodes("umad");
    ensure!(
        !nodes.is_empty(),
        "ib_umad is not loaded, or no port carries MADs"
    );
    let says = |node: &Node, name, text| {
        sysfs::port_attribute(&node.device, node.port, name).is_some_and(|own| own == text)
    };
    nodes.retain(|node| {
        link.is_none_or(|link| link.covers(&node.device, node.port))
            && says(node, "link_layer", "InfiniBand")
    });
    (nodes
        .into_iter()
        .min_by_key(|node| !says(node, "state", "4: ACTIVE")))
    .with_context(|| match link {
        Some(link) => format!("there is no InfiniBand link {link}"),
        None => "there is no InfiniBand port".into(),
    })
}

fn subscribe(node: &Node, options: &Watch) -> Result<File> {
    let mut registration = RegisterExt {
        qp: 1,
        flags: LISTEN,
        method_mask: [1 << method::REPORT, 0],
        class: class::SA,
        version: 2,
        num_traps: options.trap.len() as u32,
        lids: options.lid.unwrap_or_default(),
        gids: (options.gid.map(|gids| gids.map(|gid| gid.octets()))).unwrap_or_default(),
        ..RegisterExt::default()
    };
    let traps = registration.traps.get_mut(..options.trap.len());
    (traps.context("at most 16 traps can be watched at once")?).copy_from_slice(&options.trap);
    let path = node.path.display();
    let file = File::open(&node.path).with_context(|| format!("cannot open {path}"))?;
    // SAFETY: The argument holds no address.
    let result = unsafe { ioctl(&file, REGISTER_AGENT_EXT, &mut registration) };
    result.map_err(|error| match error.raw_os_error() {
        Some(libc::ENOTTY) => {
            anyhow!("this needs the ib_umad of ib-mad-rs, but the kernel's own is loaded")
        }
        Some(libc::ENOKEY) => {
            anyhow!("the SA reports traps 256 to 259 only to holders of the SM_Key")
        }
        Some(libc::ENOSPC) => anyhow!("the port has too many subscriptions already"),
        Some(libc::EOPNOTSUPP) => anyhow!("the port has no SA to subscribe at"),
        _ => anyhow!("cannot subscribe to those traps: {error}"),
    })?;
    Ok(file)
}

pub fn watch(options: &Watch, mut out: Printer) -> Result<()> {
    require_core()?;
    let node = choose(options.link.as_ref())?;
    let link = format!("{}/{}", node.device, node.port);
    let mut file = subscribe(&node, options)?;
    let (mut record, mut seen) = ([0; RECORD_HEADER + 8 * MAD_SIZE], 0);
    while options.count.is_none_or(|count| seen < count) {
        let len = (file.read(&mut record)).with_context(|| format!("lost {link}"))?;
        let mad = decode::to_mad(record.get(RECORD_HEADER..len).unwrap_or_default());
        let (mut row, notice) = (Row::default(), decode::notice_in(&mad));
        row.time(UNIX_EPOCH.elapsed()?).text("link", &link);
        if record[RECORD_LID..][..2] == GAP_LID && notice.trap() == Some(trap::GAP) {
            row.text("event", "subscribed");
        } else {
            row.notice(&notice);
            seen += 1;
        }
        out.line(&row)?;
        out.flush()?;
    }
    Ok(())
}
