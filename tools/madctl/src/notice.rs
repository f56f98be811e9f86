// SPDX-License-Identifier: GPL-2.0

//! `madctl notice`: the ports' subscriptions, and a listener with a trap filter on a umad node.

use crate::{
    cli::{At, Watch},
    kernel::{require_core, Control},
    output::{padded, Printer, Row},
};
use anyhow::{ensure, Result};
use ib_mad::{notice::Heard, Agent, Port, Registration};
use mad_proto::{
    ctl::{Place, Subscription},
    subscription::Status,
};
use std::time::{Duration, UNIX_EPOCH};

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
        let exists = Port::new(&link.device, link.port.unwrap_or(1))
            .attribute("state")
            .is_ok();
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

fn subscribe(port: &Port, options: &Watch) -> Result<ib_mad::Subscription> {
    let [first_lid, last_lid] = options.lid.unwrap_or_default();
    let [first, last] = (options.gid.map(|gids| gids.map(|gid| gid.octets()))).unwrap_or_default();
    let registration = Registration::notices(&options.trap).about_lids(first_lid..=last_lid);
    Ok(Agent::register(port, registration.about_gids(first..=last))?.into())
}

pub fn watch(options: &Watch, mut out: Printer) -> Result<()> {
    require_core()?;
    let port = Port::find(
        &options
            .link
            .as_ref()
            .map_or(String::new(), ToString::to_string),
    )?;
    let link = format!("{}/{}", port.device, port.number);
    let (mut notices, mut seen) = (subscribe(&port, options)?, 0);
    // A container may have the umad node alone.
    let (control, mut said) = (Control::open("CAP_NET_ADMIN").ok(), Vec::new());
    while options.count.is_none_or(|count| seen < count) {
        let Some(heard) = notices.receive_within(LOOK)? else {
            if let Some(control) = &control {
                let now = hindrances(control, &link, &options.trap)?;
                for line in now.iter().filter(|line| !said.contains(*line)) {
                    eprintln!("madctl: {port}: {line}");
                }
                said = now;
            }
            continue;
        };
        let mut row = Row::default();
        row.time(UNIX_EPOCH.elapsed()?).text("link", &link);
        if let Heard::Notice(notice) = heard {
            row.notice(&notice);
            seen += 1;
        } else {
            row.text("event", "subscribed");
        }
        out.line(&row)?;
        out.flush()?;
    }
    Ok(())
}
