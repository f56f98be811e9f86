// SPDX-License-Identifier: GPL-2.0

//! `madctl notice`: the ports' subscriptions, and a listener with a trap filter on a umad node.

use crate::{
    cli::{At, Link, Watch},
    decode,
    kernel::{ioctl, require_core, Control},
    output::{padded, Printer, Row},
    stop,
    sysfs::{self, Node},
};
use anyhow::{anyhow, ensure, Context, Result};
use mad_proto::{
    ctl::{Place, Subscription},
    notice::trap,
    subscription::Status,
    umad::{RegisterExt, REGISTER_AGENT_EXT},
    wire::{class, method, MAD_SIZE},
};
use std::{
    fs::File,
    io::Read,
    os::fd::AsFd,
    time::{Duration, UNIX_EPOCH},
};

/// From `rdma/ib_user_mad_ext.h`.
const LISTEN: u32 = 1 << 16;
const GAP_LID: [u8; 2] = [0xff; 2];
/// The size of `struct ib_user_mad_hdr`, and where it has the sender's LID.
const RECORD_HEADER: usize = 64;
const RECORD_LID: usize = 28;

/// How often `watch` looks at its subscriptions.
const LOOK: Duration = Duration::from_secs(1);

/// The subscriptions of every port, each with its link.
pub fn subscriptions(control: &Control) -> Result<Vec<(String, Subscription)>> {
    let all = control.list::<Subscription>(Place::default())?.into_iter();
    let link = |one: &Subscription| format!("{}/{}", padded(&one.device_name), one.place.port);
    Ok(all.map(|one| (link(&one), one)).collect())
}

/// The name of a subscription's state.
pub fn state(subscription: &Subscription) -> &'static str {
    (Subscription::STATES.get(subscription.state as usize)).unwrap_or(&"unknown")
}

/// Those of a link's subscriptions to `traps` that are in this state.
pub fn traps_in(
    all: &[(String, Subscription)],
    link: &str,
    traps: &[u16],
    state: Status,
) -> Vec<String> {
    let is_so = |trap: &&u16| {
        (all.iter()).any(|(own, one)| {
            own == link && (one.trap, one.state) == ((**trap).into(), state as u32)
        })
    };
    traps.iter().filter(is_so).map(u16::to_string).collect()
}

pub fn list(at: &At) -> Result<Vec<Row>> {
    let mut all = subscriptions(&Control::open("CAP_NET_ADMIN")?)?;
    if let Some(link) = &at.link {
        let exists = sysfs::port_attribute(&link.device, link.port.unwrap_or(1), "state").is_some();
        all.retain(|(_, one)| link.covers(&padded(&one.device_name), one.place.port));
        ensure!(exists || !all.is_empty(), "there is no link {link}");
    }
    all.sort_by_key(|(_, one)| (one.place.device, one.place.port, one.trap));
    let row = |(link, one): (String, Subscription)| {
        let mut row = Row::default();
        row.text("link", link).trap(one.trap as u16);
        row.text("state", state(&one))
            .number("clients", one.clients);
        row
    };
    Ok(all.into_iter().map(row).collect())
}

/// What keeps a link's subscriptions to `traps` from being in force.
fn hindrances(control: &Control, link: &str, traps: &[u16]) -> Result<Vec<String>> {
    let all = subscriptions(control)?;
    let causes = [
        (Status::Waiting, "waiting for an SA to report"),
        (Status::Refused, "the SA has refused to report"),
    ];
    let say = |(state, cause)| {
        let traps = traps_in(&all, link, traps, state);
        (!traps.is_empty()).then(|| format!("{cause} trap {}", traps.join(",")))
    };
    Ok(causes.into_iter().filter_map(say).collect())
}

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
    // A container may have the umad node alone.
    let (control, mut said) = (Control::open("CAP_NET_ADMIN").ok(), Vec::new());
    while options.count.is_none_or(|count| seen < count) {
        if let Some(control) = control
            .as_ref()
            .filter(|_| !stop::readable(file.as_fd(), LOOK))
        {
            let now = hindrances(control, &link, &options.trap)?;
            for line in now.iter().filter(|line| !said.contains(*line)) {
                eprintln!("madctl: {}: {line}", link.escape_default());
            }
            said = now;
            continue;
        }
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
